"""The maxima that a fit's search met, and the plain likelihood's maximum after a Firth fit."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pandas as pd

from milr_stats._support import Array, generator
from milr_stats.fitting.fit import Fit
from milr_stats.fitting.solvers.objective import Objective
from milr_stats.fitting.solvers.search import find_maximum


def near_rivals(fit: Fit, within: float) -> Array:
    """Return the `theta` of each other maximum that is at most this much lower, highest first."""
    ended = fit.ending
    thetas = np.reshape(ended.rivals, (len(ended.rivals), len(fit.theta)))
    return thetas[np.array(ended.shortfalls) <= within]


def maxima_table(fit: Fit) -> pd.DataFrame:
    thetas = np.vstack([fit.theta, near_rivals(fit, np.inf)])
    shortfalls = np.array([0, *fit.ending.shortfalls])
    top = fit.mle.value if fit.mle.firth else fit.ending.llf
    values = np.column_stack([top - shortfalls, fit.parameters.to_params(thetas)])
    return pd.DataFrame(values, columns=["llf", *fit.setup.param_names])


def for_ratio_tests(fit: Fit) -> Fit:
    """Return the fit whose maximum a likelihood-ratio test is to compare.

    Firth's penalty is half the log determinant of the information. When instances compete for
    their bags, that is far larger at any slope than at none, whatever the labels, so the penalised
    ratio finds effects in noise. The plain likelihood has a supremum even under separation, and
    takes its place. The estimate stays Firth's, as a finite start for restricted fits.
    """
    setup = fit.setup
    if not fit.mle.firth or setup.rule.linear:
        return fit
    if setup.moments.n_instances == setup.moments.n_bags:
        return fit
    top = find_maximum(
        Objective(fit.likelihood),
        generator(None),
        starts=[fit.theta, *near_rivals(fit, np.inf)],
        n_starts=fit.mle.n_starts,
    ).value
    plain = fit.with_details(firth=False, value=top)
    return replace(plain, ending=replace(fit.ending, llf=top))
