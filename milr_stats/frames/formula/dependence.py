"""Whether a factor's value on one row depends on other rows, as that of x.rank() does.

Arithmetic, comparisons and NumPy's functions are cleared by reading the code. Anything else, such
as a function of the caller's, has to give the same values on parts of the rows as on the whole.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from milr_stats._support import Array
from milr_stats.frames.formula.factors import Factor, Value

# Rows that are tried alone, for each input and for the result: its two ends and its quartiles.
_TELLING_QUANTILES = np.linspace(0, 1, 5)


def is_proven_rowwise(value: Value, namespace: Mapping[str, Any]) -> bool:
    factor = value.factor
    return factor.is_column or factor.expression(namespace).is_rowwise(factor.statistics or {})


def telling_rows(value: Value, frame: pd.DataFrame) -> Array:
    """Return the positions of rows that span the range of each input and of the result."""
    ranks = (_TELLING_QUANTILES * (len(frame) - 1)).astype(int)
    # The first few inputs are enough of a matrix, which may have thousands.
    keys = [_sort_key(frame[name]) for name in value.factor.columns[:10]]
    keys.append(_sort_key(pd.Series(_cells(value)[:, 0])))
    return np.unique([np.argpartition(key, ranks)[ranks] for key in keys])


def holds_on_parts(
    value: Value, frame: pd.DataFrame, namespace: Mapping[str, Any], bags: Array | None = None
) -> bool:
    """Whether every row keeps its value in other company, and telling rows do so alone.

    Given each row's code in `bags`, the parts consist of whole bags.
    """
    frame, whole = frame[list(value.factor.columns)], _cells(value)
    telling = telling_rows(value, frame)
    if bags is None:
        # Twice, since some functions squeeze a single row to a number.
        parts = [np.array([row, row]) for row in telling]
        parts += [np.arange(0, len(frame), 2), np.arange(1, len(frame), 2)[::-1]]
    else:
        masks = [*(bags == bags[row] for row in telling), bags % 2 == 0, bags % 2 == 1]
        parts = [np.flatnonzero(mask) for mask in masks]
    # Far above rounding, even in float32.
    with np.errstate(all="ignore"):
        slack = 1e-6 * np.nan_to_num(whole[telling].std(axis=0)) if value.labels is None else None
    for rows in filter(len, parts):
        try:
            found, wanted = _cells(value.factor.evaluate(frame.iloc[rows], namespace)), whole[rows]
        except ValueError:
            return False
        if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
            return False
        if not (found == wanted).all() and (
            slack is None or not np.allclose(found, wanted, 1e-9, slack)
        ):
            return False
    return True


def holds_on_copies(
    factor: Factor, frame: pd.DataFrame, counts: Array, namespace: Mapping[str, Any]
) -> bool:
    """Whether every row keeps its value when the rows are repeated by their counts."""
    wanted = _cells(factor.evaluate(frame, namespace)).repeat(counts.astype(np.intp), axis=0)
    found = _cells(factor.evaluate(factor.instances(frame, counts), namespace))
    if found.shape != wanted.shape or object in (found.dtype, wanted.dtype):
        return np.array_equal(found, wanted)
    return np.allclose(found, wanted, 1e-9, 1e-12, equal_nan=True)


def _cells(value: Value) -> Array:
    if value.labels is None:
        return np.asarray(value.numbers)
    return value.labels.to_numpy(dtype=object, na_value=None)[:, None]


def _sort_key(values: pd.Series) -> Array:
    """Order numbers and dates; anything else is only grouped, since it may have no order."""
    if values.dtype == np.float64:
        return values.to_numpy()
    return pd.factorize(values, sort=values.dtype.kind in "iufmM")[0]
