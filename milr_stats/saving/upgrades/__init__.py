"""From each format to the next. A file here holds the steps that lead out of one format.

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
_STEPS: dict[tuple[int, str], list[Step]] = defaultdict(list)


def upgrades(version: int, *tags: str) -> Callable[[Step], Step]:
    """Declare a step for the records that had these tags in this format.

    Several steps for one tag run in the order of their lines.
    """

    def declare(step: Step) -> Step:
        for tag in tags:
            _STEPS[version, tag].append(step)
        return step

    return declare


def record(tag: str, /, **fields: Any) -> Fields:
    """Write a record as plain data."""
    return {TAG: tag, **fields}


def mapping(entries: dict[Any, Any]) -> Fields:
    """Write a dict as plain data. ``dict(saved["items"])`` reads one."""
    return record("dict", items=list(entries.items()))


def upgraded(value: Any, version: int, target: int) -> Any:
    """Return plain data of one format in a later one."""
    for old in range(version, target):
        value = _in_next_format(old, value)
    return value


def _in_next_format(version: int, value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_in_next_format(version, part) for part in value)
    if not isinstance(value, dict):
        return value
    fields = {name: _in_next_format(version, field) for name, field in value.items()}
    for step in _all_steps().get((version, value[TAG]), ()):
        step(fields)
    return fields


@functools.cache
def _all_steps() -> dict[tuple[int, str], list[Step]]:
    for steps in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{steps.name}")
    return _STEPS
