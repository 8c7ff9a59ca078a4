"""Saved models and results: versioned plain data, rebuilt through one stable function."""

from __future__ import annotations

import hashlib
import inspect
import os
import pickle
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Self

from milr_stats.saving import plain_data
from milr_stats.saving.upgrades import upgraded

FORMAT_VERSION = 4
# Under protocol 5, NumPy 1.26 cannot read the arrays that NumPy 2 writes.
_PROTOCOL = 4


class Storable:
    """A model or results. `_parts` returns the keywords that `_set_parts` takes."""

    _stored_as: ClassVar[str]

    def __init_subclass__(cls, stored_as: str | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if stored_as is not None:
            cls._stored_as = stored_as
            plain_data.BUILDERS[stored_as] = cls._restore

    def _parts(self, with_rows: bool = True) -> dict[str, Any]:
        raise NotImplementedError

    def _set_parts(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError

    @classmethod
    def _restore(cls, **parts: Any) -> Self:
        restored = cls.__new__(cls)
        restored._set_parts(**parts)
        return restored

    def __reduce__(self) -> tuple[Any, ...]:
        return sealed(self)

    def __deepcopy__(self, memo: Any = None) -> Self:
        # The parts are never changed, so a copy can share them.
        return self._restore(**self._parts())

    __copy__ = __deepcopy__


class Estimator:
    """A scikit-learn estimator, whose options and fitted attributes are saved as plain data.

    A user's subclass is pickled by name as usual; what it has learnt seals itself.
    """

    _stored_as: ClassVar[str]
    _FITTED = ("_learnt", "classes_", "n_features_in_")

    def __init_subclass__(cls, stored_as: str | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if stored_as is not None:
            cls._stored_as = f"sklearn.{stored_as}"
            plain_data.BUILDERS[cls._stored_as] = cls._restore

    def _parts(self) -> dict[str, Any]:
        ours = (*inspect.signature(type(self)).parameters, *self._FITTED)
        return {name: value for name, value in vars(self).items() if name in ours}

    @classmethod
    def _restore(cls, **parts: Any) -> Self:
        # Through the constructor, so that an option added since has its default.
        restored = cls()
        vars(restored).update(parts)
        return restored

    def __reduce_ex__(self, protocol: Any) -> Any:
        if "_stored_as" not in vars(type(self)):
            return super().__reduce_ex__(protocol)
        ours = self._parts()
        # Such as metadata requests, which are scikit-learn's to pickle.
        others = {name: value for name, value in vars(self).items() if name not in ours}
        return (*sealed(self), others or None)


def sealed(value: Any) -> tuple[Any, ...]:
    """Return what `__reduce__` should, for `value` to be pickled as versioned plain data."""
    saved = plain_data.encode(value)
    try:
        plain_data.decode(saved)
    except Exception as error:
        raise ValueError(
            f"This cannot be saved, because it could not be loaded again ({error!r}). Give the "
            "data's index, ids and columns plain types, or save with remove_data=True."
        ) from error
    payload = pickle.dumps(saved, _PROTOCOL)
    return _rebuild, (FORMAT_VERSION, hashlib.sha256(payload).digest(), payload)


class Refused(ValueError):
    """Saved data that this release must not read."""


def _rebuild(version: int, digest: bytes, payload: bytes) -> Any:
    """The one name that saved files refer to, as ``milr_stats._rebuild``. It must never move."""
    return unsealed(version, digest, payload, unpickle=pickle.loads)


_rebuild.__module__ = "milr_stats"


def unsealed(version: int, digest: bytes, payload: bytes, unpickle: Callable[[bytes], Any]) -> Any:
    """Check what `sealed` wrote, bring it up to the present format, and build it."""
    if version > FORMAT_VERSION:
        raise Refused(
            f"It was saved in format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade milr_stats."
        )
    if version < 1 or hashlib.sha256(payload).digest() != digest:
        raise Refused("It is damaged: its checksum does not match. Restore it from a copy.")
    return plain_data.decode(upgraded(unpickle(payload), version, FORMAT_VERSION))


def save(stored: Storable, target: Any) -> None:
    """Write beside the target, then swap, so that an interruption leaves the old file whole."""
    if hasattr(target, "write"):
        pickle.dump(stored, target, _PROTOCOL)
        return
    path = Path(os.path.realpath(target))
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot save {os.fspath(target)!r}: its folder does not exist.")
    draft = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with draft.open("xb") as file:
            if path.exists():
                draft.chmod(path.stat().st_mode)
            pickle.dump(stored, file, _PROTOCOL)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)
