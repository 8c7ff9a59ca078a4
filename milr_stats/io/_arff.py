"""Weka's relational ARFF: a row for each bag, with its instances inside one quoted value."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from statsmodels.tools.sm_exceptions import ValueWarning

from milr_stats._support import Array, counted, listing, warn
from milr_stats.io._arff_syntax import Attribute, read_header, read_row, tokens
from milr_stats.io._long import long_frame
from milr_stats.io._text import MISSING, as_ids, as_labels, excerpt, numbers, read_lines

_LABEL_NAMES = ("class", "label")


def read_arff(file: Path) -> pd.DataFrame:
    content = ((line, words) for line, text in read_lines(file) if (words := tokens(text)))
    attributes = read_header(content)
    id_at, bag_at, label_at = _roles(attributes)
    rows = {line: read_row(words, attributes, f"line {line}") for line, words in content}
    if not rows:
        raise ValueError("it has no bags after @data, so it is cut off. Fetch it again.")
    lines, bags = np.array(list(rows)), np.array(list(rows.values()), dtype=object)
    outer = {at: _column(a, bags[:, at], lines) for at, a in enumerate(attributes) if at != bag_at}
    _check_ids(bags[:, id_at], lines)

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
    ids, labels = as_ids(bags[owner, id_at]), as_labels(bags[owner, label_at], missing="")
    frame = long_frame(ids, labels, pd.concat(features, axis=1))
    doubts = _absent_bags(attributes[id_at], bags[:, id_at]) + _other_labels(
        attributes, bag_at, label_at
    )
    if doubts:
        warn(f"{file} was read.{doubts}", ValueWarning)
    return frame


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
    named = [at for at in others if attributes[at].name.lower() in _LABEL_NAMES]
    label_at = (named or others)[-1]
    return next(at for at in others if at != label_at), bags[0], label_at


def _instances(text: str | None, attributes: list[Attribute], line: int) -> list[list[str | None]]:
    rows = [words for row in re.split(r"[\r\n]", text or "") if (words := tokens(row))]
    if not rows:
        raise ValueError(f"the bag on line {line} has no instances. Remove it.")
    return [
        read_row(words, attributes, f"instance {at} on line {line}")
        for at, words in enumerate(rows, 1)
    ]


def _column(attribute: Attribute, cells: Array, lines: Array) -> pd.Series:
    def place(at: int) -> str:
        return f"attribute {attribute.name!r} on line {lines[at]}"

    values: Any
    if attribute.kind == "numeric":
        values = numbers(np.where(pd.isna(cells), MISSING, cells), place)
    elif attribute.kind == "text":
        values = [np.nan if cell is None else cell for cell in cells]
    else:
        levels = attribute.levels
        codes = pd.Index(levels).get_indexer(pd.Index(cells))
        if (strange := (codes < 0) & pd.notna(cells)).any():
            at = int(strange.argmax())
            raise ValueError(
                f"{place(at)} has {excerpt(cells[at])}, which is not among its declared values "
                f"{listing(levels)}. Correct the line or the header, or fetch the file again if "
                "it is cut off."
            )
        values = pd.Categorical.from_codes(codes, pd.Index(levels))
    return pd.Series(values, name=attribute.name)


def _check_ids(ids: Array, lines: Array) -> None:
    seen: dict[str, int] = {}
    for bag, line in zip(ids, lines, strict=True):
        if bag is None or not bag.strip():
            raise ValueError(f"the bag on line {line} has no id. Give it one.")
        if seen.setdefault(bag, line) != line:
            raise ValueError(
                f"lines {seen[bag]} and {line} both hold the bag {bag!r}. Give each its own id, "
                "or remove one."
            )


def _absent_bags(attribute: Attribute, ids: Array) -> str:
    """A fold keeps the whole set's header, and so does a file cut between two lines."""
    if not (absent := pd.Index(attribute.levels).difference(list(ids), sort=False).tolist()):
        return ""
    return (
        f" Its header declares {counted(len(attribute.levels), 'bag')}, but there is no row for "
        f"{listing(absent, 3)}. That is usual in a fold; a whole data set may be cut off."
    )


def _other_labels(attributes: list[Attribute], bag_at: int, label_at: int) -> str:
    """ARFF cannot mark several labels, and one taken for a feature gives the answer away."""
    label = attributes[label_at]
    alike = [a.name for a in attributes[bag_at + 1 : label_at] if a.levels == label.levels]
    if not alike or label.name.lower() in _LABEL_NAMES:
        return ""
    return (
        f" The column 'label' is its last attribute, {label.name!r}. If {listing(alike, 3)} are "
        "labels too, keep them out of the features."
    )
