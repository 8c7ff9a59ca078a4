"""Whether the bags' means fit clearly better than the rule."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy import stats

from milr_stats._support import Array
from milr_stats.fitting.fit import Fit
from milr_stats.fitting.solvers.newton import LOOSE, newton
from milr_stats.fitting.solvers.objective import Objective
from milr_stats.likelihood.engine.derivatives import Level
from milr_stats.likelihood.engine.likelihood import Likelihood
from milr_stats.likelihood.pooling import Geometric

# If the rule holds, the means gain no more than a fit of as many slopes does on noise.
_LEVEL = 0.005
# Vuong's statistic has to agree, since that bound takes the bags as independent.
_ERRORS = 2.0
# Large data are first tried on about this many rows, but no fewer bags than this for a parameter.
_TRIAL_ROWS, _TRIAL_BAGS = 10_000, 20
_MOST_STEPS = 20


def gain_of_means(fit: Fit) -> float | None:
    """Return how much higher the means' log-likelihood is, if that is beyond chance."""
    setup = fit.setup
    if setup.rows is None or not fit.ending.converged or setup.unit.codes is not None:
        return None
    likelihood, moments = fit.likelihood, setup.moments
    if likelihood.is_linear or setup.rule.extras:
        return None
    stride = min(moments.n_rows // _TRIAL_ROWS, moments.n_bags // (_TRIAL_BAGS * len(fit.theta)))
    if stride > 2:
        some = replace(
            likelihood, blocks=likelihood.blocks.thinned(stride, likelihood.is_divisible)
        )
        if _means(some)[2] < some.evaluate(fit.theta, Level.VALUE).value:
            return None
    means, theta, value = _means(likelihood)
    own = likelihood.evaluate(fit.theta, Level.VALUE).value
    gain = float(likelihood.profiled(value) - likelihood.profiled(own))
    if not 2 * gain > stats.chi2.isf(_LEVEL, likelihood.is_slope.sum()):
        return None
    differences = means.loglikes(theta) - likelihood.loglikes(fit.theta)
    return gain if value - own > _ERRORS * _error_of_total(fit, differences) else None


def _means(likelihood: Likelihood) -> tuple[Likelihood, Array, float]:
    means = replace(likelihood, rule=Geometric(), family=likelihood.family.under(Geometric()))
    found = newton(Objective(means), means.null_start(), _MOST_STEPS, LOOSE)
    return means, found.theta, found.value


def _error_of_total(fit: Fit, values: Array) -> float:
    """Return the standard error of the bags' weighted sum, under the fit's clusters."""
    weights = fit.likelihood.per_bag(fit.theta, lambda state: state.outcome.weights)
    values = np.where(weights > 0, values, 0)
    values -= np.average(values, weights=weights)
    if (clusters := fit.details.clusters) is not None:
        return float(np.linalg.norm(np.bincount(clusters, weights * values)))
    return float(np.sqrt(weights ** (1 + fit.setup.is_survey) @ values**2))
