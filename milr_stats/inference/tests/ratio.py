"""Likelihood-ratio and score tests."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy import linalg, stats

from milr_stats._support import Array
from milr_stats.fitting.fit import Fit
from milr_stats.fitting.solvers.newton import newton
from milr_stats.fitting.solvers.objective import Constraint, Objective
from milr_stats.inference.intervals.estimand import Estimand, Estimates, infer
from milr_stats.inference.intervals.widened import draws_of
from milr_stats.inference.tests.adjustments import ratio_pvalue
from milr_stats.inference.tests.maxima import for_ratio_tests
from milr_stats.inference.tests.refit import BEATEN, refit, score_statistic, warn_of_local_optimum
from milr_stats.likelihood.engine.identification import constant_direction
from milr_stats.likelihood.engine.threads import serial_blas

# On noise, the search adds up to about two to the mean likelihood ratio for each slope that can
# cause bumps. Conceding three gives a test that is safe without any draws, though weak.
_CONCEDED = 3
# A coefficient that the draws do not find at the first level, and that safe test does at the
# second, fits with either sign.
_USUAL, _BEYOND_DOUBT = 0.05, 0.001
# Up to this many rows × passes × coefficients², a table tests each by the likelihood ratio. Beyond,
# it tests those whose p-values lie between these, where another could change a verdict.
_ALL_TESTED, _BORDERLINE = 1_000_000, (0.005, 0.1)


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
    if (excess := restricted_value - fit.details.value) > BEATEN:
        warn_of_local_optimum(excess, "The test uses a higher maximum found from there.")
    statistic = _statistic(fit, restricted_value, restricted_theta)
    return ChiSquareTest("Likelihood-ratio test", statistic, df)


def _statistic(fit: Fit, restricted_value: float, restricted_theta: Array) -> float:
    full, profiled = fit.details.value, fit.likelihood.profiled
    if restricted_value > full + BEATEN:
        full = newton(fit.objective, restricted_theta).value
    return max(float(2 * (profiled(full) - profiled(restricted_value))), 0.0)


def constraint_ratio(fit: Fit, constraint: Constraint) -> ChiSquareTest:
    """Test a constraint by the likelihood ratio, under the fit's own inference."""
    return calibrated(fit, plain_ratio(fit, constraint), constraint)


def plain_ratio(fit: Fit, constraint: Constraint) -> ChiSquareTest:
    restricted = refit(fit.objective, constraint, [fit.theta])
    return likelihood_ratio(fit, restricted.value, restricted.theta, len(constraint.values))


def score_test(fit: Fit, constraint: Constraint) -> ChiSquareTest:
    restricted = refit(Objective(fit.likelihood), constraint, [fit.theta])
    pinned = np.abs(constraint.free).sum(axis=1) < 1e-9
    if (fit.with_an_edge & pinned & (np.abs(restricted.theta) < 1e-9)).any():
        fit.check("The score test of alpha = 0")
    if not fit.details.firth and (excess := restricted.value - fit.details.value) > BEATEN:
        warn_of_local_optimum(excess, "The score test does not depend on it.")
    return ChiSquareTest("Score test", score_statistic(restricted), len(constraint.values))


def calibrated(fit: Fit, test: ChiSquareTest, constraint: Constraint) -> ChiSquareTest:
    """Return a likelihood-ratio test that allows for the fit's design, units and roughness."""
    pvalue = ratio_pvalue(fit, test.statistic, constraint, test.df)
    if fit.inference == "widened":
        pvalue = _widened(fit, test, pvalue, constraint)
    return test if pvalue == test.pvalue else replace(test, adjusted_pvalue=pvalue)


def _widened(fit: Fit, test: ChiSquareTest, pvalue: float, constraint: Constraint) -> float:
    """Raise a p-value to that of the draws; for one coefficient, to that of its table.

    Draws can lie on both sides of a hypothesis that is plainly false, as when a slope fits with
    either sign. So the p-value is not raised past one that allows for any search.
    """
    parameters, count = fit.parameters, len(fit.theta)
    # These are tested at an edge, of which the draws know nothing.
    own = fit.with_an_edge | (np.arange(count) >= count - len(parameters.of_unit))
    rows, values = constraint.fixed, constraint.values
    if np.abs(rows[:, own]).sum() > 1e-9:
        others = linalg.null_space(rows[:, own].T).T
        rows, values = others @ rows, others @ values
    if not len(rows):
        return pvalue
    safe = safe_pvalue(fit, test.statistic, test.df)
    if test.df == 1 and not fit.details.legacy:
        found = infer(fit, _gaps(fit, rows, values))
        # Wald's test of a runaway or of p is void.
        void = (
            fit.ending.separated or np.abs(rows[:, parameters.transformed_by("sinh")]).sum() > 1e-9
        )
        found = replace(found, ratio_pvalues=np.array([pvalue]))
        drawn = float(found.drawn_pvalues[0])
        if drawn > _USUAL and safe < _BEYOND_DOUBT:
            return max(pvalue, safe)
        return max(pvalue, drawn) if void else float(found.table(_USUAL)["pvalue"].iloc[0])
    df = None if fit.details.n_clusters is None else fit.df_resid_inference
    return float(np.maximum(pvalue, np.fmin(draws_of(fit).joint_pvalue(rows, values, df), safe)))


def safe_pvalue(fit: Fit, statistic: Any, df: int) -> Any:
    """Return a p-value that allows for any search among key instances, without the draws' help."""
    draws = draws_of(fit)
    return stats.chi2.sf(statistic / draws.dispersion, df + _CONCEDED * draws.n_rough)


def _gaps(fit: Fit, rows: Array, values: Array) -> Estimand:
    def gaps(thetas: Array) -> Array:
        return thetas @ rows.T - values

    return Estimand(gaps(fit.theta), rows, at_draws=lambda thetas: [gaps(thetas)], linear=True)


def pvalues_of_zero(fit: Fit, matrix: Array, tested: Array, found: Estimates) -> Array:
    """Test the rows of `matrix` @ params for a widened table, where that could change it."""

    @serial_blas()
    def compute() -> Array:
        pvalues, likelihood = np.full(len(matrix), np.nan), fit.likelihood
        usual = np.maximum(found.wald_pvalues, found.drawn_pvalues)
        work = likelihood.moments.n_rows * likelihood.unit.passes * len(matrix) ** 2
        wanted = (work < _ALL_TESTED) | ((_BORDERLINE[0] < usual) & (usual < _BORDERLINE[1]))
        rows = np.flatnonzero(tested & (wanted | found.collapsed(0.0)))
        full = for_ratio_tests(fit) if len(rows) else fit
        for at in rows:
            zero = Constraint.of(fit.parameters.gradient_in_theta(matrix[[at]]), np.zeros(1))
            best = refit(full.objective, zero, [fit.theta])
            pvalues[at] = ratio_pvalue(fit, _statistic(full, best.value, best.theta), zero)
            if best.value > full.details.value + BEATEN:
                fit.memo["beaten"] = True
        return pvalues

    key = "ratios", tuple(np.flatnonzero(matrix).tolist())
    if fit.details.legacy or (fit.setup.rows is None and key not in fit.memo):
        return np.full(len(matrix), np.nan)
    return fit.remembered(key, compute)


def either_sign(fit: Fit) -> list[str]:
    """Name the slopes of a widened fit that are surely not zero, but whose sign is in doubt."""

    def compute() -> list[str]:
        rows = fit.parameters.gradient_in_theta(np.eye(len(fit.theta)))
        found, names = infer(fit, _gaps(fit, rows, np.zeros(len(rows))), "widened"), []
        with np.errstate(all="ignore"):
            steep = safe_pvalue(fit, (found.values / found.errors) ** 2, 1) < _BEYOND_DOUBT
        for at in np.flatnonzero(fit.parameters.is_slope & steep & (found.drawn_pvalues > _USUAL)):
            zero = Constraint.of(rows[[at]], np.zeros(1))
            value = refit(Objective(fit.likelihood), zero, [fit.theta]).value
            top, restricted = fit.likelihood.profiled(np.array([fit.details.value, value]))
            if safe_pvalue(fit, 2 * (top - restricted), 1) < _BEYOND_DOUBT:
                names.append(fit.setup.param_names[at])
        return names

    if fit.details.legacy or (fit.setup.rows is None and "either sign" not in fit.memo):
        return []
    return fit.remembered("either sign", compute)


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
