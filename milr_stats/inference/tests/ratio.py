"""Likelihood-ratio and score tests."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
from scipy import stats

from milr_stats._support import Array
from milr_stats.fitting.fit import Fit
from milr_stats.fitting.solvers.newton import Estimate, newton
from milr_stats.fitting.solvers.objective import Constraint, Objective
from milr_stats.inference.tests.adjustments import calibrated
from milr_stats.inference.tests.refit import BEATEN, refit, warn_of_local_optimum
from milr_stats.likelihood.engine.identification import invert_information


@dataclass(frozen=True)
class ChiSquareTest:
    """The outcome of a chi-square test.

    Attributes
    ----------
    name : str
    statistic : float
    df : int
    pvalue : float
        From the chi-square distribution, unless a survey's design or widened inference adjusts it.
    """

    name: str
    statistic: float
    df: int
    adjusted_pvalue: float | None = field(default=None, kw_only=True)

    @property
    def pvalue(self) -> float:
        if self.adjusted_pvalue is not None:
            return self.adjusted_pvalue
        return float(stats.chi2.sf(self.statistic, self.df))

    def __repr__(self) -> str:
        return (
            f"<{self.name}: statistic={self.statistic:.4f}, df={self.df}, pvalue={self.pvalue:.4g}>"
        )


def likelihood_ratio(
    fit: Fit, restricted_value: float, restricted_theta: Array, df: int
) -> ChiSquareTest:
    """Test against a restricted fit. If that is the better one, the full fit climbs on from it."""
    full, profiled = fit.details.value, fit.likelihood.profiled
    if restricted_value > full + BEATEN:
        warn_of_local_optimum(
            restricted_value - full, "The test uses a higher maximum found from there."
        )
        full = newton(fit.objective, restricted_theta).value
    statistic = float(2 * (profiled(full) - profiled(restricted_value)))
    return ChiSquareTest("Likelihood-ratio test", max(statistic, 0.0), df)


def constraint_ratio(fit: Fit, constraint: Constraint) -> ChiSquareTest:
    """Test a constraint by the likelihood ratio, under the fit's own inference."""
    return calibrated(fit, plain_ratio(fit, constraint), constraint)


def plain_ratio(fit: Fit, constraint: Constraint) -> ChiSquareTest:
    restricted = refit(fit.objective, constraint, [fit.theta])
    return likelihood_ratio(fit, restricted.value, restricted.theta, len(constraint.values))


def score_statistic(restricted: Estimate) -> float:
    """Return Uᵀ F⁻¹ U."""
    score, information = restricted.point[1:3]
    return float(np.abs(score @ invert_information(information) @ score))


def score_test(fit: Fit, constraint: Constraint) -> ChiSquareTest:
    restricted = refit(Objective(fit.likelihood), constraint, [fit.theta])
    if not fit.details.firth and (excess := restricted.value - fit.details.value) > BEATEN:
        warn_of_local_optimum(excess, "The score test does not depend on it.")
    return ChiSquareTest("Score test", score_statistic(restricted), len(constraint.values))
