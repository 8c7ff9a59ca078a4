"""What can still be said of the parameters that ran away in a separated fit."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy import stats

from milr_stats._support import Array, generator
from milr_stats.fitting.fit import Fit
from milr_stats.fitting.solvers.search import find_maximum
from milr_stats.frames.bags.sample import Sample
from milr_stats.inference.intervals.profile import closed_end
from milr_stats.inference.tests.maxima import near_rivals
from milr_stats.inference.tests.refit import constraint_on, unit_rows

# Rows × parameters × runaways. Each runaway takes some fifty climbs, too many for a summary of
# more than this.
_MOST_WORK = 300_000
# A short search for the test. If it falls short, the p-value of the draws is the larger and counts.
_MOST_STARTS, _MAXITER = 4, 25


def one_sided_rows(fit: Fit, alpha: float) -> Array:
    """Return each runaway's likelihood-ratio p-value and profile interval, shape (n, 3).

    Where those would ignore a robust covariance, or cannot be had quickly, the row says nothing.
    """
    setup, positions = fit.setup, np.array(fit.ending.unbounded)
    work = setup.moments.n_rows * len(fit.theta) * len(positions)
    ends, pvalues = np.tile([-np.inf, np.inf], (len(fit.theta), 1)), np.full(len(positions), np.nan)
    if isinstance(setup.rows, Sample) and fit.details.cov_type == "nonrobust" and work < _MOST_WORK:
        for row, at in enumerate(positions):
            ends[at], pvalues[row] = closed_end(fit, alpha, at), _pvalue_of_zero(fit, at)
    return np.column_stack([pvalues, fit.parameters.reported_ends(ends)[positions]])


def _pvalue_of_zero(fit: Fit, position: int) -> float:
    if not fit.parameters.can_be_zero[position]:
        return np.nan
    zero = constraint_on(fit.parameters, unit_rows([position], len(fit.theta)), np.zeros(1))
    starts = [fit.theta, *near_rivals(fit, np.inf)[:_MOST_STARTS]]
    objective = replace(fit.objective, constraint=zero)
    found = find_maximum(
        objective, generator(None), starts=starts, n_starts=_MOST_STARTS, maxiter=_MAXITER
    )
    top, restricted = fit.likelihood.profiled(np.array([fit.details.value, found.value]))
    return float(stats.chi2.sf(2 * (top - restricted), 1))
