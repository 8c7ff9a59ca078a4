"""The table of a fit's parameters, and of contrasts among them, by any method."""

from __future__ import annotations

from operator import attrgetter
from typing import Any

import numpy as np
import pandas as pd
from scipy import optimize
from statsmodels.tools.sm_exceptions import ConvergenceWarning

from milr_stats._support import Array, listing, warn
from milr_stats.fitting.fit import Fit
from milr_stats.fitting.jackknife import without_clustered_error
from milr_stats.fitting.solvers.newton import newton
from milr_stats.fitting.solvers.objective import Constraint, Objective
from milr_stats.frames.bags.sample import Sample
from milr_stats.inference.intervals.estimand import Estimand, Profiled, critical_value, infer
from milr_stats.inference.intervals.irregular import profiled_rows
from milr_stats.inference.intervals.profile import Profile
from milr_stats.inference.intervals.widened import in_force
from milr_stats.inference.tests import ratio
from milr_stats.inference.tests.maxima import near_rivals
from milr_stats.inference.tests.reference_distribution import upper_tail
from milr_stats.inference.tests.refit import BEATEN, HIGHER, constraint_on, met_higher, unit_rows
from milr_stats.inference.widening.integrated import is_quick
from milr_stats.likelihood.engine.identification import invert_information
from milr_stats.likelihood.engine.threads import serial_blas

METHODS = ("wald", "widened", "profile", "score", "bootstrap")
COLUMNS = ["coef", "std_err", "z", "pvalue", "ci_lower", "ci_upper"]


def standard_errors(fit: Fit, method: str | None = None) -> Array:
    """Return those of `params`; NaN after a penalty, and for an extra at its bound."""
    if (cov := in_force(fit, method).cov) is None:
        return np.full(len(fit.theta), np.nan)
    with np.errstate(invalid="ignore"):
        errors = np.sqrt(np.diag(fit.parameters.covariance(cov, fit.theta)))
    at_zero = fit.parameters.transformed_by("square") & (fit.theta == 0)
    return np.where(fit.at_bound | at_zero | without_clustered_error(fit), np.nan, errors)


def parameter_table(
    fit: Fit,
    alpha: float,
    method: str | None = None,
    positions: Array | None = None,
    tests_only: bool = False,
) -> pd.DataFrame:
    """Return the table by position, under "wald", "widened" or the fit's own inference.

    With `tests_only`, no interval is traced for a parameter that has no test.
    """
    parameters, count = fit.parameters, len(fit.theta)
    positions = np.arange(count) if positions is None else positions
    params = parameters.to_params(fit.theta)
    if fit.predictor.cov is None:
        return pd.DataFrame({"coef": params[positions]}, positions).reindex(columns=COLUMNS)
    # What has a test is tested as reported, as by `t_test`. The rest have intervals on their links.
    signed, linear = parameters.can_be_zero, parameters.to_linear(fit.theta)
    rates = np.where(signed, parameters.rates(fit.theta), 1)
    estimand = Estimand(
        np.where(signed, params, linear), parameters.gradient_in_theta(np.diag(rates))
    )
    stuck = np.flatnonzero(fit.at_bound & ~signed)
    unknown = Profiled(stuck, lambda _: dict.fromkeys(COLUMNS[2:], np.nan))
    needed = positions[signed[positions]] if tests_only else positions
    wanted = [one for one in profiled_rows(fit, method) if np.isin(one.rows, needed).any()]
    table = infer(fit, estimand, method).table(
        alpha,
        lambda ends: np.where(signed[:, None], ends, parameters.reported_ends(ends)),
        [unknown, *wanted],
    )
    errors = standard_errors(fit, method)
    if "mixed" in fit.traits:
        # As elsewhere, z is the ratio of the two columns before it.
        plain = ~profiled_marks(fit, method)
        table.loc[plain, "z"] = params[plain] / errors[plain]
    table.loc[~signed, ["z", "pvalue"]] = np.nan
    table.loc[without_clustered_error(fit)] = np.nan
    return table.assign(coef=params, std_err=errors)[COLUMNS].iloc[positions]


def profiled_marks(fit: Fit, method: str | None = None) -> Array:
    """Mark the parameters whose rows of that table come from their profile likelihoods."""
    marks = np.zeros(len(fit.theta), dtype=bool)
    if fit.is_mle and method in (None, "wald", "widened"):
        for rows, _ in profiled_rows(fit, method):
            marks[rows] = True
    return marks


def profiled_names(fit: Fit, method: str | None = None) -> list[Any]:
    return np.array(fit.setup.param_names, dtype=object)[profiled_marks(fit, method)].tolist()


def contrast_table(fit: Fit, matrix: Array, alpha: float) -> pd.DataFrame:
    """Return the table of `matrix` @ params, which involves coefficients only."""
    values = matrix @ fit.parameters.to_linear(fit.theta)
    if (cov := in_force(fit).cov) is None:
        return pd.DataFrame({"coef": values}).reindex(columns=COLUMNS)
    if (np.count_nonzero(matrix, axis=1) == 1).all():
        # Against the baseline, these are the parameters themselves or their negatives.
        table = parameter_table(fit, alpha, None, np.abs(matrix).argmax(axis=1))
        flipped = -table[["coef", "z", "ci_upper", "ci_lower"]].to_numpy()
        if matrix.sum() < 0:
            table[["coef", "z", "ci_lower", "ci_upper"]] = flipped
        return table
    found = infer(fit, Estimand(values, fit.parameters.gradient_in_theta(matrix)))
    errors = np.sqrt(np.diag(matrix @ fit.parameters.linear_covariance(cov) @ matrix.T))
    table = found.table(alpha).assign(std_err=errors)
    table.loc[without_clustered_error(fit, matrix)] = np.nan
    return table.assign(coef=values)[COLUMNS]


def keep_usual_tables(fit: Fit, with_rows: bool) -> None:
    """Have the fit remember what its tables and tests need of the rows, while it can."""
    parameter_table(fit, 0.05)
    parameter_table(fit, 0.05, "wald")
    if fit.is_robust and fit.setup.rows is not None:
        fit.design_effects(np.eye(len(fit.theta)))
    if not with_rows and isinstance(fit.setup.rows, Sample) and is_quick(fit.likelihood):
        parameter_table(fit, 0.05, "widened")
    # Saving changes no estimate.
    fit.memo.pop(HIGHER, None)


@serial_blas()
def inverted_intervals(fit: Fit, method: str, alpha: float, positions: Array) -> Array:
    """Return the ends, shape (n, 2), of what the "profile" or the "score" test accepts."""
    by_score = method == "score"
    objective = Objective(fit.likelihood) if by_score else fit.objective
    centre = newton(objective, fit.theta)
    cov = invert_information(centre.point.expected) if centre.converged else None
    ends, highest = np.zeros((len(fit.theta), 2)), centre
    unknown = without_clustered_error(fit)
    ends[unknown] = np.nan
    for at in positions[~unknown[positions]]:
        row = fit.parameters.gradient_in_theta(unit_rows([at], len(fit.theta)))[0]
        direction = row / (length := np.linalg.norm(row))
        critical = _critical_root(fit, direction, alpha)
        rivals = near_rivals(fit, -np.inf if by_score else critical**2 / 2)
        profile = Profile.along(objective, centre.theta, centre.value, direction, cov)
        profile.by_score = by_score
        profile.visit(rivals @ direction, rivals)
        ends[at] = length * profile.ends(critical)
        highest = max(highest, profile.highest or centre, key=attrgetter("value"))
    if highest.value > centre.value + BEATEN:
        met_higher(
            fit,
            highest.theta,
            highest.value - centre.value,
            "These intervals surround the lower maximum.",
        )
    ends = fit.parameters.reported_ends(ends)[positions]
    if (unbounded := np.isinf(ends).any(axis=1)).any():
        names = np.array(fit.setup.param_names, dtype=object)[positions[unbounded]]
        warn(
            f"The {method} interval of {listing(names)} is unbounded: the data do not rule out "
            "arbitrarily large effects.",
            ConvergenceWarning,
        )
    return ends


def _critical_root(fit: Fit, direction: Array, alpha: float) -> float:
    """Return the root of the statistic at which a test rejects, allowing for any sandwich."""
    if not fit.is_robust or direction[fit.with_an_edge].any():
        return critical_value(alpha, None) * np.sqrt(fit.design_effects(direction[None]).item())
    tail = upper_tail(fit, Constraint.of(direction[None], np.zeros(1)))
    return float(np.exp(optimize.brentq(lambda log: tail(np.exp(2 * log)) - alpha, -50, 50)))


def inverted_pvalues(fit: Fit, method: str, positions: Array) -> Array:
    """Test each parameter for zero, by the test that a "profile" or "score" interval inverts."""
    test = ratio.score_test if method == "score" else ratio.profile_test
    parameters, pvalues = fit.parameters, np.full(len(positions), np.nan)
    for row in np.flatnonzero(parameters.can_be_zero[positions]):
        zero = constraint_on(parameters, unit_rows([positions[row]], len(parameters)), np.zeros(1))
        pvalues[row] = test(fit, zero).pvalue
    return pvalues


def percentile_pvalues(replicates: pd.DataFrame) -> Array:
    """Return twice the smaller share on one side of zero, with one more replicate there."""
    rarer = np.minimum((replicates <= 0).sum(), (replicates >= 0).sum())
    return np.minimum(2 * (rarer + 1) / (replicates.count() + 1), 1).to_numpy()
