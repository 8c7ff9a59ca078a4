"""The caller's names that a formula uses, in a form that can travel to workers."""

from __future__ import annotations

import copy
import importlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import patsy
from scipy import special

from milr_stats._records import Record

_INERT = ContextVar("formulas are inert", default=False)


@contextmanager
def inert_formulas() -> Iterator[None]:
    """Let no formula run or import anything, as while a file is being opened."""
    token = _INERT.set(True)
    try:
        yield
    finally:
        _INERT.reset(token)


def check_may_run() -> None:
    if _INERT.get():
        raise RuntimeError("A formula is code, and may not run while its file is being opened.")


@dataclass(frozen=True)
class Unavailable(Record):
    """Stands for something of the caller's that was not saved with a formula."""

    reason: str


@dataclass(frozen=True)
class Importable(Record, tag="import"):
    """A module of a saved formula, or a `name` in one. Importing runs code, so it waits for use."""

    module: str
    name: str | None

    def imported(self) -> Any:
        check_may_run()
        try:
            found = importlib.import_module(self.module)
            return found if self.name is None else getattr(found, self.name)
        except (ImportError, AttributeError):
            return Unavailable(f"from the module {self.module!r}")


class Namespace(dict[str, Any]):
    """Names and their values.

    SciPy's ufuncs are pickled by name. They do not know their module, so pickle may credit one to
    the script that imported it, where a worker cannot find it.
    """

    @classmethod
    def of(cls, names: Iterable[str], environment: Mapping[str, Any]) -> Namespace:
        """Take copies, so that later edits by the caller do not change the formula."""
        found = cls()
        for name in (name for name in names if name in environment):
            value = environment[name]
            # An imported bs() gives way to the library's own.
            if not (name in patsy.builtins.__all__ and value is getattr(patsy.builtins, name)):
                found[name] = value
                # A module cannot be copied, nor can an object that holds a file or a lock.
                with suppress(Exception):
                    found[name] = value if callable(value) else copy.deepcopy(value)
        return found

    def __getitem__(self, name: str) -> Any:
        value = super().__getitem__(name)
        return value.imported() if isinstance(value, Importable) else value

    def supply(self, environment: Mapping[str, Any]) -> None:
        """Take the caller's own for what was not saved, or was saved by its name alone."""
        wanted = [k for k, value in self.items() if isinstance(value, Unavailable | Importable)]
        self.update(Namespace.of(wanted, environment))

    def __reduce__(self) -> tuple[Any, ...]:
        names = {id(value): name for name, value in vars(special).items() if callable(value)}
        by_name = {key: names[id(value)] for key, value in self.items() if id(value) in names}
        return _restored, ({k: v for k, v in self.items() if k not in by_name}, by_name)


def _restored(values: dict[str, Any], by_name: dict[str, str]) -> Namespace:
    return Namespace(values | {key: getattr(special, name) for key, name in by_name.items()})
