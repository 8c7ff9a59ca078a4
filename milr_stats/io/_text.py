"""Lines and values of the text formats."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from milr_stats._support import Array

MISSING = "?"
_NO_NUMBER = (MISSING, "NaN", "nan")


def read_lines(file: Path) -> list[tuple[int, str]]:
    """Return each line's number and stripped text. After a final line break the last is empty."""
    text = file.read_text(encoding="utf-8-sig")
    if not text.strip():
        raise ValueError("it is empty. Fetch or write it again.")
    return [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1)]


def excerpt(text: str) -> str:
    return repr(text if len(text) <= 40 else text[:40] + "…")


def cut_short(line: int, sign: str) -> ValueError:
    """The error for a last line that has no line break, and a further sign of being cut."""
    return ValueError(
        f"line {line} {sign} and ends without a line break, so the file seems cut off there. "
        "Fetch it again, or add the line break if the line is whole."
    )


def check_last_word(column: Any, line: int) -> None:
    """Refuse a file that stops at what is only the start of a word that other lines have."""
    *others, last = column
    is_new_word = last not in others and not is_number([last])[0]
    if is_new_word and (last in "+-" or any(other.startswith(last) for other in others)):
        raise cut_short(line, f"stops at {excerpt(last)}")


def is_number(cells: Any) -> Array:
    return np.asarray(pd.notna(pd.to_numeric(np.asarray(cells, dtype=object), errors="coerce")))


def numbers(cells: Any, place: Callable[[int], str]) -> Array:
    """Convert text to floats. `place` says where in the file a cell is, given its position."""
    cells = np.asarray(cells, dtype=object)
    readable = is_number(cells)
    for at in np.flatnonzero(~readable):
        if cells[at] not in _NO_NUMBER:
            raise ValueError(
                f"{place(int(at))} has {excerpt(cells[at])} where a number belongs. Correct it, "
                "or write ? for a missing value."
            )
    # pandas decides what is a number, but only float() always rounds the last digit correctly.
    return np.where(readable, cells, np.nan).astype(float)


def as_labels(cells: Any, missing: str = MISSING) -> pd.Series:
    """Return numbers if every label looks like one, and text otherwise."""
    labels = pd.Series(cells, dtype=object)
    labels = labels.mask(labels.isna() | labels.isin([missing, "NaN", "nan", ""]))
    if is_number(labels.dropna()).all():
        return labels.astype(float)
    return pd.Series(labels.tolist())


def as_ids(cells: Any) -> pd.Series:
    """Return whole numbers only if nothing is lost, so that 7 and 007 stay two bags."""
    ids = pd.Series(list(cells))
    return ids.astype(np.int64) if ids.str.fullmatch(r"0|-?[1-9][0-9]{0,17}").all() else ids
