"""From format 1 to format 2. Each file here holds the steps for one layer's records.

A step takes a record as plain data, a dict of its fields with its tag under "@", and edits it in
place. The records inside it have been upgraded already. Steps build no objects of the library, so
they stay true when the classes change again.
"""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeAlias

Fields: TypeAlias = dict[str, Any]
Step: TypeAlias = Callable[[Fields], None]

TAG = "@"
_STEPS: dict[str, list[Step]] = defaultdict(list)


def upgrades(*tags: str) -> Callable[[Step], Step]:
    """Declare a step for the records that had these tags in format 1.

    Several steps for one tag run in the order of their files' names, then of their lines.
    """

    def declare(step: Step) -> Step:
        for tag in tags:
            _STEPS[tag].append(step)
        return step

    return declare


def record(tag: str, /, **fields: Any) -> Fields:
    """Write a record as plain data."""
    return {TAG: tag, **fields}


def mapping(entries: dict[Any, Any]) -> Fields:
    """Write a dict as plain data. ``dict(saved["items"])`` reads one."""
    return record("dict", items=list(entries.items()))


def upgraded(value: Any) -> Any:
    """Return plain data of format 1 in format 2."""
    if type(value) in (list, tuple):
        return type(value)(map(upgraded, value))
    if not isinstance(value, dict):
        return value
    fields = {name: upgraded(field) for name, field in value.items()}
    for step in _all_steps().get(value[TAG], ()):
        step(fields)
    return fields


@functools.cache
def _all_steps() -> dict[str, list[Step]]:
    for layer in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{layer.name}")
    return _STEPS
