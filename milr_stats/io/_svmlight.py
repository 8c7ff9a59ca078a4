"""SVM-light with bags: `instance:bag:label index:value ...` on each line."""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np
import pandas as pd

from milr_stats._support import Array
from milr_stats.io._long import bag_label, check_size, long_frame
from milr_stats.io._text import (
    MISSING,
    as_ids,
    as_labels,
    check_last_word,
    cut_short,
    excerpt,
    numbers,
    read_lines,
)

_HEAD = re.compile(r"[^:]+:([^:]+):([^:]+)")
_PAIR = re.compile(r"([0-9]+):(.+)")


def read_svmlight(file: Path) -> pd.DataFrame:
    everything = read_lines(file)
    lines: list[int] = []
    ids, labels, rows, columns, cells = [], [], [], [], []
    for line, text in everything:
        if not (words := text.partition("#")[0].split()):
            continue
        bag, label = _head(words[0], line)
        pairs = _pairs(words[1:], line)
        rows += [len(lines)] * len(pairs)
        columns += list(pairs)
        cells += list(pairs.values())
        lines.append(line)
        ids.append(bag)
        labels.append(label)
    if not cells:
        raise ValueError("it has no index:value pairs. Check that it is whole and is SVM-light.")

    first, last = min(1, min(columns)), max(columns)
    check_size(len(lines), last, f"the index {last} on line {lines[rows[columns.index(last)]]}")
    if lines[-1] == len(everything):
        if _stops_early(np.array(rows), np.array(columns), len(lines)):
            raise cut_short(lines[-1], f"lacks feature {last}, which every other line has,")
        if not pairs:
            check_last_word(labels, lines[-1])
    matrix = np.zeros((len(lines), last - first + 1))
    values = numbers(cells, lambda at: f"feature {columns[at]} on line {lines[rows[at]]}")
    matrix[rows, np.array(columns) - first] = values
    names = [f"x{index}" for index in range(first, last + 1)]
    features, bags = pd.DataFrame(matrix, columns=names, copy=False), as_ids(ids)
    return long_frame(bags, bag_label(bags, as_labels(labels)), features)


def _stops_early(rows: Array, columns: Array, n_lines: int) -> bool:
    """Whether the last line alone lacks the last feature, in a file where that is no accident."""
    earlier = n_lines - 1
    if not np.array_equal(rows[columns == columns.max()], np.arange(earlier)):
        return False
    is_dense = (rows < earlier).sum() == earlier * len(np.unique(columns))
    # In a whole sparse file, one line in n is the odd one out by chance: allow that 1 time in 20.
    return earlier >= (2 if is_dense else 20)


def _head(word: str, line: int) -> tuple[str, str]:
    match = _HEAD.fullmatch(word)
    if not match or match[1] == MISSING:
        raise ValueError(
            f"line {line} starts with {excerpt(word)}, not instance:bag:label. Check that the "
            "file is whole and is SVM-light with bag ids; a comment starts with #."
        )
    return match[1], match[2]


def _pairs(words: list[str], line: int) -> dict[int, str]:
    pairs: dict[int, str] = {}
    for word in words:
        if not (match := _PAIR.fullmatch(word)):
            raise ValueError(
                f"line {line} has {excerpt(word)} where index:value belongs, as in 3:0.5. "
                "Correct it."
            )
        if (index := int(match[1])) in pairs:
            raise ValueError(f"line {line} gives feature {index} twice. Remove one.")
        pairs[index] = match[2]
    return pairs
