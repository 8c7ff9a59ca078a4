"""What can still be said of the parameters that ran away in a separated fit."""

from __future__ import annotations

import numpy as np

from milr_stats._support import Array
from milr_stats.bags.sample import Sample
from milr_stats.fitting.fit import Fit
from milr_stats.inference.intervals import inverted_intervals
from milr_stats.inference.tables import inverted_pvalues

# Rows × parameters × runaways. Each runaway takes some hundred climbs, too many for a summary of
# more than this.
_MOST_WORK = 300_000


def one_sided_rows(fit: Fit, alpha: float) -> Array:
    """Return each runaway's likelihood-ratio p-value and profile interval, shape (n, 3).

    Where those would ignore a robust covariance, or cannot be had quickly, the row says nothing.
    """
    setup, positions = fit.setup, np.array(fit.ending.unbounded)
    work = setup.moments.n_rows * len(fit.theta) * len(positions)
    ends, pvalues = np.tile([-np.inf, np.inf], (len(fit.theta), 1)), np.full(len(positions), np.nan)
    if isinstance(setup.rows, Sample) and fit.details.cov_type == "nonrobust" and work < _MOST_WORK:
        ends[positions] = inverted_intervals(fit, "profile", alpha, positions.tolist())
        pvalues = inverted_pvalues(fit, "profile", positions)
    return np.column_stack([pvalues, fit.parameters.reported_ends(ends)[positions]])
