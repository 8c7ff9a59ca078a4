"""SVM-light with bags: `instance:bag:label index:value ...` on each line."""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np
import pandas as pd

from milr_stats.io._long import any_positive, is_binary, long_frame, shared_label
from milr_stats.io._text import MISSING, as_ids, as_labels, excerpt, numbers, read_lines, unfinished

_HEAD = re.compile(r"[^:]+:([^:]+):([^:]+)")
_PAIR = re.compile(r"([0-9]{1,9}):(.+)")


def read_svmlight(file: Path) -> pd.DataFrame:
    everything = read_lines(file)
    lines: list[int] = []
    ids, labels, rows, columns, cells = [], [], [], [], []
    for line, text in everything:
        if not (words := text.partition("#")[0].split()):
            continue
        bag, label = _head(words[0], line)
        # A line may stop after any feature, so only its line break shows that it is whole.
        if line == len(everything):
            raise unfinished(line)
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
    matrix = np.zeros((len(lines), last - first + 1))
    values = numbers(cells, lambda at: f"feature {columns[at]} on line {lines[rows[at]]}")
    matrix[rows, np.array(columns) - first] = values
    features = pd.DataFrame(matrix, columns=[f"x{index}" for index in range(first, last + 1)])
    bags, own = as_ids(ids), as_labels(labels)
    combine = any_positive if is_binary(own) else shared_label
    return long_frame(bags, combine(bags, own), features)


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
