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
from milr_stats.formula.factors import Value

# Rows that are tried alone, for each input and for the result: its two ends and its quartiles.
_RANKS = np.linspace(0, 1, 5)


def is_proven_rowwise(value: Value, namespace: Mapping[str, Any]) -> bool:
    factor = value.factor
    return factor.is_column or factor.expression(namespace).is_rowwise(factor.statistics or {})


def telling_rows(value: Value, frame: pd.DataFrame) -> Array:
    """Return the positions of rows that span the range of each input and of the result."""
    ranks = (_RANKS * (len(frame) - 1)).astype(int)
    # The first few inputs are enough of a matrix, which may have thousands.
    spanned = [_order(frame[name])[ranks] for name in value.factor.columns[:10]]
    return np.unique([*spanned, _order(_table(value)[0])[ranks]])


def holds_on_parts(value: Value, frame: pd.DataFrame, namespace: Mapping[str, Any]) -> bool:
    """Whether every row keeps its value in other company, and telling rows do so alone."""
    frame, whole = frame[list(value.factor.columns)], _table(value)
    everyone = np.arange(len(frame))
    parts = [np.array([row, row]) for row in telling_rows(value, frame)]
    parts += [everyone[::2], everyone[1::2][::-1], *np.array_split(_order(whole[0]), 2)]
    # Far above rounding, even in float32.
    slack = 0 if value.numbers is None else 1e-6 * np.nan_to_num(whole.std().to_numpy())
    for rows in filter(len, parts):
        try:
            found = _table(value.factor.evaluate(frame.iloc[rows], namespace)).to_numpy()
        except ValueError:
            return False
        wanted = whole.to_numpy()[rows]
        if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
            return False
        if not np.all(
            found == wanted if value.numbers is None else np.isclose(found, wanted, 1e-9, slack)
        ):
            return False
    return True


def _table(value: Value) -> pd.DataFrame:
    if value.labels is None:
        return pd.DataFrame(value.numbers)
    return pd.DataFrame(value.labels.to_numpy(dtype=object), dtype=object)


def _order(values: pd.Series) -> Array:
    """Sort numbers and dates; anything else is only grouped, since it may have no order."""
    if values.dtype == np.float64:
        return np.argsort(values.to_numpy())
    return np.argsort(pd.factorize(values, sort=values.dtype.kind in "iufmM")[0])
