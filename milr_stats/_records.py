"""How a dataclass of any layer joins the saved format."""

from __future__ import annotations

import dataclasses
from typing import Any, ClassVar

#: The library's records, by tag.
RECORDS: dict[str, type[Record]] = {}


class Record:
    """Base of the dataclasses that are saved, as a tag and their fields.

    ``class Sample(Record, tag="Rows", unsaved=("source",))`` keeps an earlier name as its tag, and
    comes back with `source` at its default. The tag and the fields are the file format: whoever
    changes them adds a step to `saving/upgrades/`.
    """

    _tag: ClassVar[str]
    _unsaved: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, tag: str | None = None, unsaved: tuple[str, ...] = ()) -> None:
        super().__init_subclass__()
        cls._tag, cls._unsaved = tag or cls.__name__, cls._unsaved + unsaved
        # Another process could not rebuild a user's subclass from a tag.
        if cls.__module__.startswith("milr_stats."):
            if RECORDS.get(cls._tag, cls).__module__ != cls.__module__:
                raise TypeError(f"Two records have the tag {cls._tag!r}; give one of them tag=.")
            RECORDS[cls._tag] = cls


def taken_apart(record: Any) -> tuple[str, dict[str, Any]]:
    """Return a record's tag and the keywords that build it again."""
    names = [field.name for field in dataclasses.fields(record) if field.init]
    if RECORDS.get(record._tag) is not type(record):
        raise TypeError(f"Only the library's own classes can be saved, not {record!r}.")
    return record._tag, {n: getattr(record, n) for n in names if n not in record._unsaved}
