"""Wald's intervals and tests, widened by a fit's draws."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy import linalg, stats

from milr_stats._support import Array
from milr_stats.fitting.fit import Fit
from milr_stats.fitting.solvers.objective import Constraint
from milr_stats.frames.bags.clusters import levels_of
from milr_stats.inference.intervals.deviations import ratio_pvalue
from milr_stats.inference.widening.draws import Spread
from milr_stats.likelihood.engine.derivatives import Level
from milr_stats.likelihood.engine.identification import constant_direction, invert_information

if TYPE_CHECKING:
    from milr_stats.inference.tests.ratio import ChiSquareTest

# On noise, the search adds up to about two to the mean likelihood ratio for each slope that can
# cause bumps. Conceding three gives a test that is safe without any draws, though weak.
_CONCEDED = 3


def spread_of(fit: Fit, quantity: Callable[[Array], Array]) -> Spread | None:
    """Return the distribution of any n quantities, or None if the fit keeps Wald's inference.

    `quantity` takes thetas (M, n_params) to values (M, n), on the scale of the Wald intervals.
    The result has ``widen(ends, alpha)``, and ``pvalues()`` of which the larger is to be reported.
    """
    if fit.inference != "widened":
        return None
    draws = fit.draws.halved()
    with np.errstate(all="ignore"):
        return draws.spread(quantity(draws.thetas), fit.df_of_t)


def widened_contrasts(fit: Fit, wald: pd.DataFrame, matrix: Array, alpha: float) -> pd.DataFrame:
    """Widen the Wald table of `matrix` @ params, which involves coefficients only."""
    draws = fit.draws
    spread = draws.spread(fit.parameters.to_linear(draws.thetas) @ matrix.T, fit.df_of_t)
    return _table(wald, spread.ends(alpha), spread.pvalues())


def widened_parameters(fit: Fit, wald: pd.DataFrame, alpha: float) -> pd.DataFrame:
    """Widen the Wald table of all the parameters, but for a unit's, whose intervals are its own."""
    draws, parameters = fit.draws, fit.parameters
    spread = draws.spread(parameters.to_linear(draws.thetas), fit.df_of_t)
    # An extra at its bound has no Wald interval. The estimate stands in for it.
    wald, stuck = wald.copy(), fit.at_bound & wald["ci_lower"].isna().to_numpy()
    for end in ("ci_lower", "ci_upper"):
        wald.loc[stuck, end] = wald["coef"][stuck]
    wald.loc[stuck & parameters.can_be_zero, "pvalue"] = 0.0
    widened = _table(wald, parameters.reported_ends(spread.ends(alpha)), spread.pvalues())
    own = len(parameters) - len(parameters.of_unit)
    return pd.concat([widened[:own], wald[own:]]) if parameters.of_unit else widened


def _table(wald: pd.DataFrame, ends: Array, pvalues: Array) -> pd.DataFrame:
    return wald.assign(
        pvalue=np.maximum(wald["pvalue"], pvalues),
        ci_lower=np.minimum(wald["ci_lower"], ends[:, 0]),
        ci_upper=np.maximum(wald["ci_upper"], ends[:, 1]),
    )


def calibrated(fit: Fit, test: ChiSquareTest, constraint: Constraint) -> ChiSquareTest:
    """Return a likelihood-ratio test that allows for a survey's design, and for a rough fit."""
    if fit.setup.is_survey:
        test = replace(test, adjusted_pvalue=_design_pvalue(fit, test.statistic, constraint))
    if levels_of(fit.setup.spec):
        test = replace(test, adjusted_pvalue=ratio_pvalue(fit, test.statistic, constraint))
    return _widened_test(fit, test, constraint) if fit.inference == "widened" else test


def _design_pvalue(fit: Fit, statistic: float, constraint: Constraint) -> float:
    """Refer the statistic to Σ λ χ²₁, with λ the design effects, by Satterthwaite's F.

    This is Rao and Scott's second-order correction.
    """
    rows, information = (
        constraint.fixed,
        fit.likelihood.evaluate(fit.theta, Level.EXPECTED).expected,
    )
    naive = rows @ invert_information(information) @ rows.T
    effects = invert_information(naive) @ rows @ fit.predictor.cov @ rows.T
    total = np.trace(effects)
    with np.errstate(all="ignore"):
        df = total**2 / np.trace(effects @ effects)
        return float(stats.f.sf(statistic / total, df, fit.df_resid_inference))


def _widened_test(fit: Fit, test: ChiSquareTest, constraint: Constraint) -> ChiSquareTest:
    """Raise the p-value of a likelihood-ratio test to that of the draws.

    Draws can lie on both sides of a hypothesis that is plainly false, as when a slope fits with
    either sign. So the p-value is never raised past one that allows for any search.
    """
    # A unit's parameters are tested at an edge, of which the draws know nothing.
    of_unit = constraint.fixed[:, len(fit.parameters) - len(fit.parameters.of_unit) :]
    others = (
        linalg.null_space(of_unit.T).T if np.abs(of_unit).sum() > 1e-9 else np.eye(len(of_unit))
    )
    if not len(others):
        return test
    draws, clustered = fit.draws, fit.details.n_clusters is not None
    df = fit.df_resid_inference if clustered else None
    joint = draws.joint_pvalue(others @ constraint.fixed, others @ constraint.values, df)
    safe = stats.chi2.sf(test.statistic / draws.dispersion, test.df + _CONCEDED * draws.n_rough)
    return replace(test, adjusted_pvalue=float(np.maximum(test.pvalue, np.fmin(joint, safe))))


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
