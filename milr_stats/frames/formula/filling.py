"""Whether a function of the caller's fills a missing value in. Only what it returns is used.

A comparison with NaN is false without a word, so np.where(x > 0, 1, 0) has a value for an unknown
x, as x.fillna(0) has. But comparisons make a function constant over ranges of x. A value for a
missing x therefore stands only if the function is no step function, and gives it to no range.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

_MAGNITUDES = np.geomspace(1e-4, 1e6, 400)
_TRIAL_NUMBERS = [*-_MAGNITUDES[::-1], *_MAGNITUDES]
_TRIAL_TEXTS = [f"level {at}" for at in range(100)]
# A step function has fewer distinct values than this share of the trials.
_STEP_SHARE = 0.1
# The other inputs are held at so many rows in turn, since one may hide x, as a factor of 0 does.
_HELD_ROWS = 3

Inputs = dict[Any, pd.Series]


def fills(function: Callable[[Inputs], Any], inputs: Inputs, name: Any) -> bool:
    """Whether `function` of the `inputs` provides for the gaps in the one that has this `name`."""
    if (trials := _trials(inputs[name])) is None:
        return False
    gaps = [values.isna().to_numpy() for key, values in inputs.items() if key != name]
    rows = np.argsort(sum(gaps, np.zeros(len(inputs[name]))), kind="stable")[:_HELD_ROWS]
    for row in rows:
        held = {k: v.iloc[[row] * len(trials)].reset_index(drop=True) for k, v in inputs.items()}
        try:
            with np.errstate(all="ignore"):
                results = pd.DataFrame(np.asarray(function(held | {name: trials.copy()})))
        except Exception:
            return False
        if len(results) == len(trials) and _is_filled(results.iloc[0], results.iloc[1:].dropna()):
            return True
    return False


def _trials(column: pd.Series) -> pd.Series | None:
    """Return a missing value, then many others of the column's kind; None if it has too few."""
    if column.dtype.kind == "f":
        return pd.Series([np.nan, *_TRIAL_NUMBERS], dtype=column.dtype, name=column.name)
    seen = column.dropna().unique().tolist()[: len(_TRIAL_TEXTS)]
    if not all(isinstance(value, str) for value in seen):
        return None
    return pd.Series([np.nan, *dict.fromkeys(seen + _TRIAL_TEXTS)], name=column.name)


def _is_filled(at_gap: pd.Series, elsewhere: pd.DataFrame) -> bool:
    if at_gap.isna().any() or (elsewhere == at_gap).all(axis=1).sum() > 1:
        return False
    # A single value elsewhere makes it an indicator of the gap.
    n_values = len(elsewhere.drop_duplicates())
    return n_values <= 1 or n_values > _STEP_SHARE * len(elsewhere)
