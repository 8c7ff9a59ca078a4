"""Intervals for an estimated sensitivity or specificity that lies at or near one."""

from __future__ import annotations

from functools import partial

import numpy as np
from scipy import stats
from scipy.special import expit

from milr_stats._support import Array
from milr_stats.fitting.fit import Fit
from milr_stats.inference.intervals.region import Region

# With a larger error of the logit, Wald's interval spans odds of 2,500 to 1 and says nothing.
_VAGUE = 2.0


def near_perfect(fit: Fit) -> Array:
    """Return the positions of the assay's parameters that Wald's interval does not serve."""
    parameters, cov = fit.parameters, fit.predictor.cov
    if cov is None or not fit.ending.converged:
        return np.zeros(0, dtype=np.intp)
    rates = np.array([extra.transform == "probability" for extra in parameters.extras])
    rates = parameters.each(np.zeros(len(parameters.basis.scale), dtype=bool), rates)
    return np.flatnonzero(rates & (fit.at_bound | (np.diag(cov) > _VAGUE**2)))


def profile_ends(fit: Fit, alpha: float) -> Array:
    """Return the likelihood-ratio interval of each parameter that is `near_perfect`."""
    positions, drop = near_perfect(fit), stats.chi2.isf(alpha, 1) / 2
    ends = [Region(fit).extremes(partial(_entry, at), drop) for at in positions]
    reach = np.maximum(fit.parameters.bounds, np.abs(fit.theta))[positions, None]
    return expit(np.clip(np.reshape(ends, (-1, 2)), -reach, reach))


def _entry(position: int, theta: Array) -> tuple[float, Array]:
    return theta[position], np.eye(len(theta))[position]
