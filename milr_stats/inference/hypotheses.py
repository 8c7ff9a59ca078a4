"""Likelihood-ratio and score tests."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import stats

from milr_stats._support import Array
from milr_stats.engine.identification import invert_information
from milr_stats.inference.refit import BEATEN, Fitted, refit, warn_of_local_optimum
from milr_stats.solvers.newton import Estimate, newton
from milr_stats.solvers.objective import Constraint


@dataclass(frozen=True)
class ChiSquareTest:
    """The outcome of a chi-square test.

    Attributes
    ----------
    name : str
    statistic : float
    df : int
    pvalue : float
    """

    name: str
    statistic: float
    df: int

    @property
    def pvalue(self) -> float:
        return float(stats.chi2.sf(self.statistic, self.df))

    def __repr__(self) -> str:
        return (
            f"<{self.name}: statistic={self.statistic:.4f}, df={self.df}, pvalue={self.pvalue:.4g}>"
        )


def likelihood_ratio(
    fitted: Fitted, restricted_value: float, restricted_theta: Array, df: int
) -> ChiSquareTest:
    """Test against a restricted fit. If that is the better one, the full fit climbs on from it."""
    full = fitted.value
    if restricted_value > full + BEATEN:
        warn_of_local_optimum(
            restricted_value - full, "The test uses a higher maximum found from there."
        )
        full = newton(fitted.objective, restricted_theta).value
    return ChiSquareTest("Likelihood-ratio test", max(2 * (full - restricted_value), 0.0), df)


def constraint_ratio(fitted: Fitted, constraint: Constraint) -> ChiSquareTest:
    restricted = refit(fitted.objective, constraint, [fitted.theta])
    return likelihood_ratio(fitted, restricted.value, restricted.theta, len(constraint.values))


def score_statistic(restricted: Estimate) -> float:
    """Return Uᵀ F⁻¹ U."""
    score, information = restricted.point[1:3]
    return float(np.abs(score @ invert_information(information) @ score))


def score_test(fitted: Fitted, constraint: Constraint) -> ChiSquareTest:
    restricted = refit(fitted.without_firth(), constraint, [fitted.theta])
    if not fitted.objective.firth and restricted.value > fitted.value + BEATEN:
        warn_of_local_optimum(
            restricted.value - fitted.value, "The score test does not depend on it."
        )
    return ChiSquareTest("Score test", score_statistic(restricted), len(constraint.values))
