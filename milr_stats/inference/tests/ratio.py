"""Likelihood-ratio and score tests."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np
from scipy import linalg, stats

from milr_stats._support import Array
from milr_stats.fitting.fit import Fit
from milr_stats.fitting.jackknife import rests_on_one_cluster
from milr_stats.fitting.solvers.newton import newton
from milr_stats.fitting.solvers.objective import Constraint, Objective
from milr_stats.frames.bags.sample import Sample
from milr_stats.inference.intervals.irregular import runaways, signed_root
from milr_stats.inference.intervals.widened import in_force
from milr_stats.inference.tests.reference_distribution import upper_tail
from milr_stats.inference.tests.refit import BEATEN, met_higher, refit, score_statistic
from milr_stats.inference.widening.roughness import searched_df
from milr_stats.likelihood.engine.identification import constant_direction
from milr_stats.prediction.mixed import MixedPredictor


@dataclass(frozen=True)
class ChiSquareTest:
    """The outcome of a chi-square test.

    Attributes
    ----------
    name : str
    statistic : float
    df : int
    pvalue : float
        From the chi-square distribution, corrected for any clusters, weights or robust errors. In a
        widened fit, a likelihood-ratio test has the p-value of `wald_test`.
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
    if (excess := restricted_value - (top := fit.mle.value)) > BEATEN:
        met_higher(
            fit, restricted_theta, excess, "The test uses a higher maximum found from there."
        )
        top = newton(fit.objective, restricted_theta).value
    statistic = 2 * (fit.likelihood.profiled(top) - fit.likelihood.profiled(restricted_value))
    return ChiSquareTest("Likelihood-ratio test", max(float(statistic), 0.0), df)


def constraint_ratio(fit: Fit, constraint: Constraint) -> ChiSquareTest:
    """Test a constraint by the likelihood ratio, under the fit's own inference."""
    return calibrated(fit, plain_ratio(fit, constraint), constraint)


def plain_ratio(fit: Fit, constraint: Constraint) -> ChiSquareTest:
    restricted = refit(fit.objective, constraint, [fit.theta])
    return likelihood_ratio(fit, restricted.value, restricted.theta, len(constraint.values))


def profile_test(fit: Fit, constraint: Constraint) -> ChiSquareTest:
    """Return the test that a profile interval inverts, which is never widened."""
    return _allowing_for_sandwich(fit, plain_ratio(fit, constraint), constraint)


def score_test(fit: Fit, constraint: Constraint) -> ChiSquareTest:
    restricted = refit(Objective(fit.likelihood), constraint, [fit.theta])
    pinned = np.abs(constraint.free).sum(axis=1) < 1e-9
    if (fit.with_an_edge & pinned & (np.abs(restricted.theta) < 1e-9)).any():
        fit.check("The score test of alpha = 0")
    if not fit.mle.firth and (excess := restricted.value - fit.mle.value) > BEATEN:
        met_higher(fit, restricted.theta, excess, "The score test does not depend on it.")
    test = ChiSquareTest("Score test", score_statistic(restricted), len(constraint.values))
    if not fit.is_robust:
        return test
    # A score is taken at the restricted fit, and so is its variance.
    tail = upper_tail(fit, constraint, restricted=restricted.theta)
    rate = (
        fit.profiled_rate_at(restricted.value)
        if isinstance(fit.setup.rows, Sample)
        else fit.profiled_rate
    )
    return replace(test, adjusted_pvalue=float(tail(rate * test.statistic)))


def _allowing_for_sandwich(fit: Fit, test: ChiSquareTest, constraint: Constraint) -> ChiSquareTest:
    if not fit.is_robust:
        return test
    return replace(test, adjusted_pvalue=float(upper_tail(fit, constraint)(test.statistic)))


def calibrated(fit: Fit, test: ChiSquareTest, constraint: Constraint) -> ChiSquareTest:
    """Return a likelihood-ratio test with the p-value that the fit's table would give."""
    if rests_on_one_cluster(fit, constraint.fixed).any():
        return replace(test, adjusted_pvalue=np.nan)
    parameters, widened = fit.parameters, fit.inference == "widened"
    rows = parameters.gradient_in_linear(constraint.fixed)
    sizes = np.linalg.norm(parameters.gradient_in_theta(np.eye(len(parameters))), axis=1)
    involved = np.abs(rows).max(axis=0) * sizes > 1e-6
    runaway = np.flatnonzero(involved & runaways(fit))
    # Without the rows or the model's own covariance, a sandwich has no design effects to give.
    by_wald = widened or (fit.is_robust and not fit.has_model_cov)
    if by_wald and not len(runaway) and not (involved & fit.with_an_edge).any():
        name = f"{test.name}, with Wald's p-value"
        return replace(test, name=name, adjusted_pvalue=_wald_pvalue(fit, constraint))
    is_a_row = len(runaway) == involved.sum() == 1 and not constraint.values.any()
    if is_a_row and (curve := signed_root(fit, int(runaway[0]))) is not None:
        return replace(test, adjusted_pvalue=curve.pvalue)
    df, restricted = test.df, None
    if widened and (involved & (parameters.is_slope | parameters.is_of_rule)).any():
        df += searched_df(fit.likelihood, fit.theta, constraint.fixed, fit.ending.unbounded)
    if len(runaway) and fit.is_robust and fit.setup.rows is not None:
        restricted = refit(fit.objective, constraint, [fit.theta], hurried=True).theta
    pvalue = float(upper_tail(fit, constraint, df, restricted)(test.statistic))
    return test if pvalue == test.pvalue else replace(test, adjusted_pvalue=pvalue)


def _wald_pvalue(fit: Fit, constraint: Constraint) -> float:
    """Return the p-value of `wald_test`, which measures each parameter as it is reported."""
    parameters, rows, predictor = fit.parameters, constraint.fixed, in_force(fit)
    gaps = parameters.to_params(fit.theta) - parameters.to_params(constraint.values @ rows)
    gaps = rows @ parameters.from_linear(gaps / parameters.rates(fit.theta))
    statistic, count = gaps @ np.linalg.solve(rows @ predictor.cov @ rows.T, gaps), len(rows)
    if (df := fit.df_of_t) is None:
        return float(stats.chi2.sf(statistic, count))
    if isinstance(predictor, MixedPredictor):
        df = predictor.error_parts.of_all(rows)[1]
    return float(stats.f.sf(statistic / count, count, df))


def no_slopes(fit: Fit) -> Constraint:
    """Return the hypothesis that all the rows have the same linear predictor."""
    parameters, setup = fit.parameters, fit.setup
    if parameters.basis.intercept is None and setup.k_constant:
        slopes = linalg.null_space(np.array([constant_direction(fit.likelihood)])).T
        rows = np.kron(np.eye(parameters.n_logits), slopes)
        rows = np.pad(rows, ((0, 0), (0, len(parameters.extras))))
    else:
        rows = np.eye(len(parameters))[parameters.is_slope]
    return Constraint.of(rows, np.zeros(len(rows)))
