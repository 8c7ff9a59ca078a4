"""UCI's C4.5 layout: `bag,instance,features...,label.` on each line."""

from __future__ import annotations

import csv
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from milr_stats._support import Array, counted
from milr_stats.io._long import long_frame, shared_label
from milr_stats.io._text import (
    MISSING,
    as_ids,
    as_labels,
    excerpt,
    is_number,
    numbers,
    read_lines,
    unfinished,
)

_LAYOUT = "Each line needs bag,instance,features...,label with commas between, and no header."


def read_uci(file: Path) -> pd.DataFrame:
    everything = read_lines(file)
    rows = _rows(everything)
    lines, cells = list(rows), np.array(list(rows.values()), dtype=object)
    # A lone line has no other to show how many values it should have.
    closed = len(lines) > 1 and all(label.endswith(".") for label in cells[:, -1])
    if lines[-1] == len(everything) and not closed:
        raise unfinished(lines[-1])
    labels = [label.removesuffix(".").strip() for label in cells[:, -1]]
    for line, bag, label in zip(lines, cells[:, 0], labels, strict=True):
        if bag in (MISSING, ""):
            raise ValueError(f"line {line} has no bag id. Give it one.")
        if not label:
            raise ValueError(f"line {line} has no label. Add it, or write ? if it is unknown.")
    features = {
        f"x{at}": _feature(values, f"x{at}", lines) for at, values in enumerate(cells.T[2:-1], 1)
    }
    ids = as_ids(cells[:, 0])
    return long_frame(ids, shared_label(ids, as_labels(labels)), pd.DataFrame(features))


def _rows(everything: list[tuple[int, str]]) -> dict[int, list[str]]:
    texts = {line: text for line, raw in everything if (text := raw.partition("|")[0].strip())}
    rows = {line: _split(text, line) for line, text in texts.items() if text[0] not in "#%"}
    if not rows:
        raise ValueError(f"it has only comments. {_LAYOUT}")
    first = next(iter(rows))
    if (width := len(rows[first])) < 4:
        raise ValueError(f"line {first} has only {counted(width, 'value')}. {_LAYOUT}")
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


def _feature(cells: Array, name: str, lines: list[int]) -> Any:
    """With no header to say so, a feature is nominal only if none of its values is a number."""
    absent = np.isin(cells, [MISSING, "", "NaN", "nan"])
    if absent.all() or is_number(cells).any():
        return numbers(np.where(absent, MISSING, cells), lambda at: f"{name} on line {lines[at]}")
    return pd.Categorical(np.where(absent, np.nan, cells).tolist())
