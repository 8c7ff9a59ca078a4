"""Predictions with their standard errors and intervals."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from scipy.special import expit, logsumexp

from milr_stats._support import Array, check_level
from milr_stats.bags.labels import Classes


class Prediction:
    """Predictions with delta-method errors. A probability's interval is formed on its logit.

    With more than two classes, the index gains a level for the class.

    Attributes
    ----------
    predicted, se : Series
    """

    def __init__(
        self,
        logits: Array,
        cov: Array,
        index: pd.Index,
        classes: Classes,
        linear: bool,
        sensitivity: Array | None,
        specificity: Array | None,
    ) -> None:
        self._linear = linear
        self._floor = 0.0 if specificity is None else 1 - specificity
        self._span = 1.0 if sensitivity is None else sensitivity - self._floor
        if linear or classes.binary:
            shown, variances = classes.coded[1:], np.einsum("icc->ic", cov)
        else:
            shown = classes.index
            logits, variances = _one_against_the_rest(logits, cov, classes.shown)
        self._centre, self._spread = logits.ravel(), np.sqrt(np.maximum(variances, 0)).ravel()
        self._index = index if classes.binary else _by_class(index, shown)

    def _link(self, logits: Array) -> Array:
        return logits if self._linear else self._floor + self._span * expit(logits)

    @property
    def predicted(self) -> pd.Series:
        return pd.Series(self._link(self._centre), self._index, name="predicted")

    @property
    def se(self) -> pd.Series:
        slope = 1 if self._linear else self._span * expit(self._centre) * expit(-self._centre)
        return pd.Series(slope * self._spread, self._index, name="se")

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return intervals of level 1 − `alpha`, in the columns 0 and 1."""
        check_level(alpha)
        reach = stats.norm.isf(alpha / 2) * self._spread
        ends = [self._link(self._centre + side * reach) for side in (-1, 1)]
        return pd.DataFrame(np.column_stack(ends), self._index)

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return the columns ``predicted``, ``se``, ``ci_lower`` and ``ci_upper``."""
        ends = self.conf_int(alpha).to_numpy()
        columns = {"predicted": self.predicted.to_numpy(), "se": self.se.to_numpy()}
        return pd.DataFrame(
            {**columns, "ci_lower": ends[:, 0], "ci_upper": ends[:, 1]}, self._index
        )


def _one_against_the_rest(logits: Array, cov: Array, codes: Array) -> tuple[Array, Array]:
    """Return the logit of each class's probability, and its variance, both (n, n_classes)."""
    padded = np.column_stack([np.zeros(len(logits)), logits])
    centres, variances = [], []
    for code in codes:
        rest = np.where(np.arange(len(codes)) == code, -np.inf, padded)
        total = logsumexp(rest, axis=1)
        gradient = (np.eye(len(codes))[code] - np.exp(rest - total[:, None]))[:, 1:]
        centres.append(padded[:, code] - total)
        variances.append(np.einsum("ic,icd,id->i", gradient, cov, gradient))
    return np.column_stack(centres), np.column_stack(variances)


def _by_class(index: pd.Index, classes: pd.Index) -> Any:
    levels = [index.get_level_values(at).repeat(len(classes)) for at in range(index.nlevels)]
    tiled = classes[np.tile(np.arange(len(classes)), len(index))]
    return pd.MultiIndex.from_arrays([*levels, tiled], names=[*index.names, "class"])
