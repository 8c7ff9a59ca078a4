"""Predictions with their standard errors and intervals."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy import stats

from milr_stats._support import Array, check_level
from milr_stats.inference.widening.draws import Spread


def critical_value(alpha: float, df: float | None) -> float:
    """Return the standard errors in half an interval: Student's on `df`, or else the normal's."""
    return float(stats.norm.isf(alpha / 2) if df is None else stats.t.isf(alpha / 2, df))


class Prediction:
    """Predictions with delta-method errors. Intervals are formed on the link scale.

    They are widened if the fit's are. With more than two classes, the index gains a level for the
    class.

    Attributes
    ----------
    predicted, se : Series
    """

    # What the pickles of 0.1.0 lack.
    _drawn: Spread | None = None
    _df_of_t: float | None = None

    def __init__(
        self,
        centre: Array,
        spread: Array,
        index: pd.Index,
        unlink: Callable[[Array], tuple],
        drawn: Spread | None = None,
        df: float | None = None,
    ) -> None:
        self._df_of_t, self._drawn = df, drawn
        self._centre, self._spread, self._index, self._unlink = centre, spread, index, unlink

    @property
    def predicted(self) -> pd.Series:
        return pd.Series(self._unlink(self._centre)[0], self._index, name="predicted")

    @property
    def se(self) -> pd.Series:
        slope = self._unlink(self._centre)[1]
        return pd.Series(np.abs(slope) * self._spread, self._index, name="se")

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return intervals of level 1 − `alpha`, in the columns 0 and 1."""
        check_level(alpha)
        predicted, slope = self._unlink(self._centre)
        reach = critical_value(alpha, self._df_of_t) * self._spread
        ends = self._centre[:, None] + np.outer(reach, [-1, 1])
        ends = (ends if self._drawn is None else self._drawn.widen(ends, alpha)).T
        with np.errstate(all="ignore"):
            low, high = (self._unlink(end)[0] for end in np.where(slope < 0, ends[::-1], ends))
        # An inverse link passes through infinity where the predictor crosses zero.
        slack = 1e-9 * np.abs(predicted)
        low = np.where(low > predicted + slack, -np.inf, low)
        high = np.where(high < predicted - slack, np.inf, high)
        return pd.DataFrame(np.column_stack([low, high]), self._index)

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return the columns ``predicted``, ``se``, ``ci_lower`` and ``ci_upper``."""
        ends = self.conf_int(alpha).to_numpy()
        columns = {"predicted": self.predicted.to_numpy(), "se": self.se.to_numpy()}
        return pd.DataFrame(
            {**columns, "ci_lower": ends[:, 0], "ci_upper": ends[:, 1]}, self._index
        )


def by_class(index: pd.Index, classes: pd.Index) -> pd.MultiIndex:
    """Return the index with each entry repeated for each class."""
    levels = [index.get_level_values(at).repeat(len(classes)) for at in range(index.nlevels)]
    tiled = classes[np.tile(np.arange(len(classes)), len(index))]
    return pd.MultiIndex.from_arrays([*levels, tiled], names=[*index.names, "class"])
