"""The columns of a coefficient table that depend on the method of inference."""

from __future__ import annotations

import numpy as np
import pandas as pd

from milr_stats._support import Array
from milr_stats.fitting.fit import Fit
from milr_stats.inference.tests import ratio
from milr_stats.inference.tests.refit import constraint_on, unit_rows

METHODS = ("wald", "widened", "profile", "score", "bootstrap")


def inverted_pvalues(fit: Fit, method: str, positions: Array) -> Array:
    """Test each parameter for zero, by the test that a "profile" or "score" interval inverts."""
    test = ratio.score_test if method == "score" else ratio.plain_ratio
    parameters, pvalues = fit.parameters, np.full(len(positions), np.nan)
    for row in np.flatnonzero(parameters.can_be_zero[positions]):
        zero = constraint_on(parameters, unit_rows([positions[row]], len(parameters)), np.zeros(1))
        pvalues[row] = test(fit, zero).pvalue
    return pvalues


def percentile_pvalues(replicates: pd.DataFrame) -> Array:
    """Return twice the smaller share on one side of zero, with one more replicate there."""
    rarer = np.minimum((replicates <= 0).sum(), (replicates >= 0).sum())
    return np.minimum(2 * (rarer + 1) / (replicates.count() + 1), 1).to_numpy()
