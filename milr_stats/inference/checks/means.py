"""Whether the bags' means fit clearly better than the rule."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy import stats

from milr_stats._support import Array
from milr_stats.fitting.covariance import Sandwich
from milr_stats.fitting.solvers.newton import LOOSE, Estimate, newton
from milr_stats.fitting.solvers.objective import Objective
from milr_stats.frames.bags.sample import Sample
from milr_stats.likelihood.engine.likelihood import Likelihood
from milr_stats.likelihood.pooling import Geometric

# The one-sided level at which Vuong's test has to agree with the likelihood ratio.
_VUONG_LEVEL = 0.025
_MOST_STEPS = 20


def fit_means(likelihood: Likelihood) -> tuple[Likelihood, Estimate]:
    """Fit the same terms, family and units to the bags' mean rows."""
    means = replace(likelihood, rule=Geometric())
    return means, newton(Objective(means), means.null_start(), _MOST_STEPS, LOOSE)


def lead_is_clear(differences: Array, weights: Array, sandwich: Sandwich, df: float) -> bool:
    """Apply Vuong's (1989) test to the bags' differences in log-likelihood, under any clusters."""
    differences = np.where(weights > 0, differences, 0)
    centred = differences - np.average(differences, weights=weights)
    if isinstance(sandwich.setup.rows, Sample):
        variance = sandwich.spread(centred[:, None]).item()
    else:
        variance = weights ** (1 + sandwich.setup.is_survey) @ centred**2
    return bool(weights @ differences > stats.t.isf(_VUONG_LEVEL, df) * np.sqrt(variance))
