"""Weka's relational ARFF: a row for each bag, with its instances inside one quoted value."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from milr_stats._support import Array, counted, listing
from milr_stats.io._arff_header import Attribute, read_header, split_values, without_comment
from milr_stats.io._long import long_frame
from milr_stats.io._text import (
    MISSING,
    as_ids,
    as_labels,
    excerpt,
    numbers,
    read_lines,
    unfinished,
)


def read_arff(file: Path) -> pd.DataFrame:
    everything = read_lines(file)
    content = ((line, text) for line, raw in everything if (text := without_comment(raw)))
    attributes = read_header(content)
    id_at, bag_at, label_at = _roles(attributes)
    rows = {line: _row(text, attributes, line, f"line {line}") for line, text in content}
    if not rows:
        raise ValueError("it has no bags after @data, so it is cut off. Fetch it again.")
    lines, bags = np.array(list(rows)), np.array(list(rows.values()), dtype=object)
    if lines[-1] == len(everything):
        _check_last_value(attributes[-1], bags[:, -1], lines[-1])
    outer = {at: _column(a, bags[:, at], lines) for at, a in enumerate(attributes) if at != bag_at}
    _check_ids(attributes[id_at], bags[:, id_at], lines)

    inner = attributes[bag_at].inner
    members = [_instances(row[bag_at], inner, line) for line, row in rows.items()]
    owner = np.repeat(np.arange(len(members)), [len(bag) for bag in members])
    cells = np.array([instance for bag in members for instance in bag], dtype=object)
    features = [_column(a, cells[:, at], lines[owner]) for at, a in enumerate(inner)]
    features += [
        values.iloc[owner].reset_index(drop=True)
        for at, values in outer.items()
        if at not in (id_at, label_at)
    ]
    ids, labels = as_ids(bags[owner, id_at]), as_labels(bags[owner, label_at])
    return long_frame(ids, labels, pd.concat(features, axis=1))


def _roles(attributes: list[Attribute]) -> tuple[int, int, int]:
    """Return the positions of the id, the instances and the label."""
    bags = [at for at, attribute in enumerate(attributes) if attribute.inner]
    others = [at for at, attribute in enumerate(attributes) if attribute.kind != "relational"]
    if len(bags) != 1 or len(others) < 2 or len(others) + 1 != len(attributes):
        raise ValueError(
            f"it declares {listing(a.name for a in attributes) or 'nothing'}, where a bag id, one "
            "relational attribute and a class are needed. For flat ARFF, with a row for each "
            "instance, use scipy.io.arff.loadarff."
        )
    named = [at for at in others if attributes[at].name.lower() in ("class", "label")]
    label_at = (named or others)[-1]
    return next(at for at in others if at != label_at), bags[0], label_at


def _row(text: str, attributes: list[Attribute], line: int, place: str) -> list[str]:
    if text.startswith("{") or text.endswith("}"):
        raise ValueError(
            f"{place} is sparse or has a weight in braces, and neither is supported. Save the "
            "file with every value written out and no weights."
        )
    values = split_values(text, line)
    if len(values) != len(attributes):
        raise ValueError(
            f"{place} has {counted(len(values), 'value')} where the header declares "
            f"{len(attributes)}. The file is cut off or malformed: fetch it again, or correct "
            "the line."
        )
    return values


def _instances(text: str, attributes: list[Attribute], line: int) -> list[list[str]]:
    rows = [row.strip() for row in text.split("\n") if row.strip()]
    if not rows or (text == MISSING and len(attributes) > 1):
        raise ValueError(f"the bag on line {line} has no instances. Remove it, and its id.")
    return [
        _row(row, attributes, line, f"instance {at} on line {line}")
        for at, row in enumerate(rows, 1)
    ]


def _column(attribute: Attribute, cells: Array, lines: Array) -> pd.Series:
    def place(at: int) -> str:
        return f"attribute {attribute.name!r} on line {lines[at]}"

    values: Any
    if attribute.kind == "numeric":
        values = numbers(cells, place)
    elif attribute.kind == "text":
        values = [np.nan if cell == MISSING else cell for cell in cells]
    else:
        levels = [level for level in attribute.levels if level != MISSING]
        codes = pd.Index(levels).get_indexer(pd.Index(cells))
        if (strange := (codes < 0) & (cells != MISSING)).any():
            at = int(strange.argmax())
            raise ValueError(
                f"{place(at)} has {excerpt(cells[at])}, which is not among its declared values "
                f"{listing(levels)}. Correct the line or the header, or fetch the file again if "
                "it is cut off."
            )
        values = pd.Categorical.from_codes(codes, pd.Index(levels))
    return pd.Series(values, name=attribute.name)


def _check_last_value(attribute: Attribute, cells: Array, line: int) -> None:
    """With no line break after it, a value is only known to be whole if no other extends it."""
    last = cells[-1]
    extended = any(level != last and level.startswith(last) for level in attribute.levels)
    if extended or attribute.kind in ("numeric", "text"):
        raise unfinished(line)


def _check_ids(attribute: Attribute, ids: Array, lines: Array) -> None:
    seen: dict[str, int] = {}
    for bag, line in zip(ids, lines, strict=True):
        if bag.strip() in (MISSING, ""):
            raise ValueError(f"the bag on line {line} has no id. Give it one.")
        if seen.setdefault(bag, line) != line:
            raise ValueError(
                f"lines {seen[bag]} and {line} both hold the bag {bag!r}. Give each its own id, "
                "or remove one."
            )
    # The declared ids are the only sign of a cut that falls between two lines.
    if absent := [bag for bag in attribute.levels if bag not in seen]:
        raise ValueError(
            f"the header declares {counted(len(attribute.levels), 'bag')}, but there is no row "
            f"for {listing(absent, 3)}. If the file is cut off, fetch it again. If it is a subset "
            f"on purpose, such as a fold, change the type of {attribute.name!r} from the list in "
            "braces to: string"
        )
