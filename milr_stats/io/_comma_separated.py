"""Lines of values with commas between, in UCI's order or the MILL toolkit's. Both use `.data`."""

from __future__ import annotations

import csv
import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from milr_stats._support import Array, counted
from milr_stats.io._long import bag_label, is_binary, long_frame, shared_label
from milr_stats.io._text import (
    MISSING,
    as_ids,
    as_labels,
    check_last_word,
    cut_short,
    excerpt,
    is_number,
    numbers,
    read_lines,
)

_ORDER = {"uci": "bag,instance,features...,label", "mill": "instance,bag,label,features..."}
_POSITIONS = {"uci": (0, -1, slice(2, -1)), "mill": (1, 2, slice(3, None))}  # bag, label, features
_LAYOUT_REMEDY = (
    f"Each line needs {' or '.join(_ORDER.values())} with commas between, and no header."
)
#: The start of a line such as a;1;0,5;2,5, whose first comma lies inside a number.
_DECIMAL_COMMA = re.compile(r"[^,\";\s]*[;\s][^,\"]*[;\s][-+]?\d+,\d+([eE][-+]?\d+)?[;\s]+[^,\s]")
_MISSING_CELLS = [MISSING, "", "NaN", "nan"]


def read_comma_separated(file: Path, layout: str | None = None) -> pd.DataFrame:
    """Read in the given layout, or else in the only one that fits."""
    everything = read_lines(file)
    rows = _rows(everything)
    lines, cells = list(rows), np.array(list(rows.values()), dtype=object)
    if lines[-1] == len(everything):
        _check_last_line(cells[:, -1], lines[-1])
    if not any(cells[:, -1]):
        raise ValueError("every line ends with a comma. Remove it, or write ? for a missing value.")
    # Only UCI closes a line with a full stop, but a file may write all its numbers as "1.".
    if all(row[-1].endswith(".") and not row[2].endswith(".") for row in cells):
        layout = layout or "uci"
    if layout:
        return _frame(cells, lines, layout)

    frames, verdicts = {}, {}
    for name in _ORDER:
        try:
            frame = _frame(cells, lines, name)
            _check_plausible(frame, name)
        except ValueError as error:
            verdicts[name] = str(error)
        else:
            frames[name], verdicts[name] = (
                frame,
                f"it has {counted(frame['bag'].nunique(), 'bag')}.",
            )
    if len(frames) == 1 and _is_evident(cells, *frames):
        return frames.popitem()[1]
    raise ValueError(
        "its layout is not clear. Correct the file, or say which it has with format=."
        + "".join(f"\nAs format={name!r} ({_ORDER[name]}): {verdicts[name]}" for name in _ORDER)
    )


def _check_plausible(frame: pd.DataFrame, layout: str) -> None:
    """In the wrong layout, the instances' names pass for bags and a feature for the label."""
    labels = frame["label"].dropna()
    if labels.dtype.kind in "if":
        found = set(labels)
        are_classes = is_binary(labels) or found <= set(range(len(found) + 1))
    else:
        are_classes = layout == "uci"  # MILL's classes are numbers
    if frame["bag"].is_unique and not are_classes:
        raise ValueError("every bag has one instance, and the labels do not look like classes.")


def _is_evident(cells: Array, layout: str) -> bool:
    """Whether the only layout that fits is more than an accident of a fault in the other."""
    bag_at, label_at, _ = _POSITIONS[layout]
    n_bags, n_rival_bags = len(set(cells[:, bag_at])), len(set(cells[:, 1 - bag_at]))
    labels_agree = len({(row[bag_at], row[label_at]) for row in cells}) == n_bags
    if labels_agree and n_bags < len(cells):
        return True
    return n_rival_bags in (1, len(cells)) and (n_bags > 1 or len(cells) == 1)


def _frame(cells: Array, lines: list[int], layout: str) -> pd.DataFrame:
    bag_at, label_at, features_at = _POSITIONS[layout]
    labels = [label.removesuffix(".").strip() for label in cells[:, label_at]]
    if _has_header(cells, labels):
        raise ValueError(
            f"x1 on line {lines[0]} has {excerpt(cells[0, features_at][0])} and the label is "
            f"{excerpt(labels[0])}, like a header. Delete the line, or use pandas.read_csv."
        )
    names = cells[:, 1 - bag_at]
    if any(names) and not all(names):  # as in a spreadsheet's row of totals
        raise ValueError(
            f"line {lines[list(names).index('')]} names no instance. Name it, or delete it."
        )
    for line, bag, label in zip(lines, cells[:, bag_at], labels, strict=True):
        if bag in (MISSING, ""):
            raise ValueError(f"line {line} has no bag id. Give it one.")
        if not label:
            raise ValueError(f"line {line} has no label. Add it, or write ? if it is unknown.")
    features = {
        f"x{at}": _feature(values, f"x{at}", lines, may_be_nominal=layout == "uci")
        for at, values in enumerate(cells.T[features_at], 1)
    }
    ids, combine = as_ids(cells[:, bag_at]), shared_label if layout == "uci" else bag_label
    return long_frame(ids, combine(ids, as_labels(labels)), pd.DataFrame(features))


def _has_header(cells: Array, labels: list[str]) -> bool:
    first, (label, *others) = cells[0], labels
    if list(first) == [str(at) for at in range(len(first))]:  # as pandas names columns
        return True
    if not others or label in others or label in _MISSING_CELLS or is_number([label])[0]:
        return False
    return bool(
        label.lower() in ("class", "label")
        or is_number([other for other in others if other not in _MISSING_CELLS]).all()
        or not (is_number(first).any() or (cells[1:] == first).any())
    )


def _check_last_line(last_values: Array, line: int) -> None:
    """A cut in the last value leaves the line its width, but may show against the other lines."""
    *others, last = last_values
    if last.endswith("."):
        return
    if all(other.endswith(".") for other in others):
        raise cut_short(line, "has no closing full stop")
    check_last_word(last_values, line)


def _rows(everything: list[tuple[int, str]]) -> dict[int, list[str]]:
    texts = {line: text for line, raw in everything if (text := raw.partition("|")[0].strip())}
    rows = {line: _split(text, line) for line, text in texts.items() if text[0] not in "#%"}
    if not rows:
        raise ValueError(f"it has only comments. {_LAYOUT_REMEDY}")
    first = next(iter(rows))
    if _DECIMAL_COMMA.match(texts[first]):
        raise ValueError(
            f"line {first}, {excerpt(texts[first])}, has decimal commas. {_LAYOUT_REMEDY} Or use "
            "pandas.read_csv with sep= and decimal=','."
        )
    if (width := len(rows[first])) < 4:
        raise ValueError(f"line {first} has only {counted(width, 'value')}. {_LAYOUT_REMEDY}")
    for line, text in texts.items():
        if line not in rows and text.count(",") == width - 1:
            raise ValueError(
                f"line {line}, {excerpt(text)}, could be a comment or an instance. Start a "
                "comment with |, or put the bag id in double quotes."
            )
        if line in rows and len(rows[line]) != width:
            raise ValueError(
                f"line {line} has {counted(len(rows[line]), 'value')} where line {first} has "
                f"{width}. The file is cut off or malformed: fetch it again, or correct the line."
            )
    return rows


def _split(text: str, line: int) -> list[str]:
    # pandas.read_csv would pad a short line, which is the very sign of a cut.
    closing = "." if text.endswith('".') else ""
    try:
        values = next(csv.reader([text.removesuffix(closing)], skipinitialspace=True, strict=True))
    except csv.Error as error:
        raise ValueError(
            f"line {line} has an unclosed or misplaced quote ({error}). The file is cut off or "
            "malformed: fetch it again, or correct the line."
        ) from error
    values[-1] += closing
    return [value.strip() for value in values]


def _feature(cells: Array, name: str, lines: list[int], may_be_nominal: bool) -> Any:
    """With no header to say so, a feature is nominal only if none of its values is a number."""
    absent = np.isin(cells, _MISSING_CELLS)
    if not may_be_nominal or absent.all() or is_number([c.replace(",", ".") for c in cells]).any():
        return numbers(np.where(absent, MISSING, cells), lambda at: f"{name} on line {lines[at]}")
    return pd.Categorical(np.where(absent, np.nan, cells).tolist())
