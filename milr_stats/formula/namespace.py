"""The caller's names that a formula uses, in a form that can travel to workers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from scipy import special


@dataclass(frozen=True)
class Unavailable:
    """Stands for something of the caller's that was not saved with a formula."""

    reason: str


class Namespace(dict[str, Any]):
    """Names and their values.

    SciPy's ufuncs are pickled by name. They do not know their module, so pickle may credit one to
    the script that imported it, where a worker cannot find it.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        names = {id(value): name for name, value in vars(special).items() if callable(value)}
        by_name = {key: names[id(value)] for key, value in self.items() if id(value) in names}
        return _restored, ({k: v for k, v in self.items() if k not in by_name}, by_name)


def _restored(values: dict[str, Any], by_name: dict[str, str]) -> Namespace:
    return Namespace(values | {key: getattr(special, name) for key, name in by_name.items()})
