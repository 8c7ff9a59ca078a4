"""The table of a fit's parameters, and of contrasts among them, by any method."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
from statsmodels.tools.sm_exceptions import ConvergenceWarning

from milr_stats._support import Array, listing, warn
from milr_stats.fitting.fit import Fit
from milr_stats.fitting.solvers.newton import newton
from milr_stats.fitting.solvers.objective import Objective
from milr_stats.frames.bags.sample import Sample
from milr_stats.inference.intervals.estimand import Estimand, Profiled, critical_value, infer
from milr_stats.inference.intervals.irregular import irregular, open_ended
from milr_stats.inference.intervals.profile import Profile
from milr_stats.inference.tests import ratio
from milr_stats.inference.tests.maxima import near_rivals
from milr_stats.inference.tests.refit import BEATEN, constraint_on, unit_rows, warn_of_local_optimum
from milr_stats.inference.widening.integrated import is_quick
from milr_stats.likelihood.engine.identification import invert_information
from milr_stats.likelihood.engine.threads import serial_blas

METHODS = ("wald", "widened", "profile", "score", "bootstrap")
COLUMNS = ["coef", "std_err", "z", "pvalue", "ci_lower", "ci_upper"]


def standard_errors(fit: Fit) -> Array:
    """Return those of `params`; NaN after a penalty, and for an extra at its bound."""
    if (cov := fit.predictor.cov) is None:
        return np.full(len(fit.theta), np.nan)
    with np.errstate(invalid="ignore"):
        errors = np.sqrt(np.diag(fit.parameters.covariance(cov, fit.theta)))
    at_zero = fit.parameters.transformed_by("square") & (fit.theta == 0)
    return np.where(fit.at_bound | at_zero, np.nan, errors)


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
    estimand = _linear(fit, np.eye(count))
    at_p, df = parameters.position("p"), fit.df_of_t
    if at_p is not None and df is not None:
        df = np.min(fit.predictor.variances(unit_rows([at_p], count), 0.0, df)[1])
    # An extra at its bound has no Wald interval.
    stuck = np.flatnonzero(fit.at_bound & ~parameters.is_of_rule)
    unknown = Profiled(stuck, lambda _: dict.fromkeys(COLUMNS[2:], np.nan * stuck))
    needed = positions[parameters.can_be_zero[positions]] if tests_only else positions
    wanted = [one for one in irregular(fit, method, df) if np.isin(one.rows, needed).any()]
    found = infer(fit, replace(estimand, profiled=[unknown, *wanted]), method)
    # The draws know nothing of an edge, nor of a unit's parameters, whose intervals are their own.
    own = fit.with_an_edge | (np.arange(count) >= count - len(parameters.of_unit))
    table = found.table(alpha, parameters.reported_ends, own)
    # Past its bound the likelihood is flat, so an end there is no end.
    limits = np.where(parameters.is_attention, parameters.bounds / parameters.scale, np.inf)
    unbounded = open_ended(fit, alpha)
    for end, side in (("ci_lower", -1), ("ci_upper", 1)):
        ran = unbounded & (side * fit.theta > 0)
        table.loc[ran | (side * table[end] >= limits), end] = side * np.inf
    errors = standard_errors(fit)
    if "mixed" in fit.traits:
        # As elsewhere, z is the ratio of the two columns before it.
        plain = ~parameters.transformed_by("sinh") & table["z"].notna()
        table.loc[plain, "z"] = (params / errors)[plain]
    table.loc[~parameters.can_be_zero, ["z", "pvalue"]] = np.nan
    return table.assign(coef=params, std_err=errors)[COLUMNS].iloc[positions]


def contrast_table(fit: Fit, matrix: Array, alpha: float) -> pd.DataFrame:
    """Return the table of `matrix` @ params, which involves coefficients only."""
    if (cov := fit.predictor.cov) is None:
        values = matrix @ fit.parameters.to_linear(fit.theta)
        return pd.DataFrame({"coef": values}).reindex(columns=COLUMNS)
    if (np.count_nonzero(matrix, axis=1) == 1).all():
        # Against the baseline, these are the parameters themselves or their negatives.
        table = parameter_table(fit, alpha, None, np.abs(matrix).argmax(axis=1))
        flipped = -table[["coef", "z", "ci_upper", "ci_lower"]].to_numpy()
        if matrix.sum() < 0:
            table[["coef", "z", "ci_lower", "ci_upper"]] = flipped
        return table
    estimand = _linear(fit, matrix)
    errors = np.sqrt(np.diag(matrix @ fit.parameters.linear_covariance(cov) @ matrix.T))
    return infer(fit, estimand).table(alpha).assign(coef=estimand.values, std_err=errors)[COLUMNS]


def _linear(fit: Fit, matrix: Array) -> Estimand:
    """Return `matrix` @ the parameters on the linear scale."""
    parameters = fit.parameters
    gradients = parameters.gradient_in_theta(matrix)
    # Runaways and p have profiles, and the others cannot be zero.
    testable = parameters.can_be_zero & ~parameters.transformed_by("sinh")
    testable[list(fit.ending.unbounded)] = False
    tested = ~(matrix[:, ~testable] != 0).any(axis=1)
    return Estimand(
        matrix @ parameters.to_linear(fit.theta),
        gradients,
        at_draws=lambda thetas: [parameters.to_linear(thetas) @ matrix.T],
        ratio_tests=partial(ratio.pvalues_of_zero, fit, matrix, tested),
        linear=True,
    )


def keep_usual_tables(fit: Fit, with_rows: bool) -> None:
    """Have the fit remember what its tables need of the rows, while it can."""
    parameter_table(fit, 0.05)
    if not with_rows and isinstance(fit.setup.rows, Sample) and is_quick(fit.likelihood):
        parameter_table(fit, 0.05, "widened")
    if "draws" in fit.memo:
        ratio.either_sign(fit)


@serial_blas()
def inverted_intervals(fit: Fit, method: str, alpha: float, positions: Array) -> Array:
    """Return the ends, shape (n, 2), of what the "profile" or the "score" test accepts."""
    by_score = method == "score"
    objective = Objective(fit.likelihood) if by_score else fit.objective
    centre, critical = newton(objective, fit.theta), critical_value(alpha, None)
    cov = invert_information(centre.point.expected) if centre.converged else None
    rivals = near_rivals(fit, -np.inf if by_score else critical**2 / 2)
    ends, highest = np.zeros((len(fit.theta), 2)), -np.inf
    for at in positions:
        row = fit.parameters.gradient_in_theta(unit_rows([at], len(fit.theta)))[0]
        direction = row / (length := np.linalg.norm(row))
        profile = Profile.along(objective, centre.theta, centre.value, direction, cov)
        profile.by_score = by_score
        profile.visit(rivals @ direction, rivals)
        ends[at], highest = length * profile.ends(critical), max(highest, profile.highest)
    if highest > centre.value + BEATEN:
        warn_of_local_optimum(highest - centre.value, "These intervals surround the lower maximum.")
    ends = fit.parameters.reported_ends(ends)[positions]
    if (unbounded := np.isinf(ends).any(axis=1)).any():
        names = np.array(fit.setup.param_names, dtype=object)[positions[unbounded]]
        warn(
            f"The {method} interval of {listing(names)} is unbounded: the data do not rule out "
            "arbitrarily large effects.",
            ConvergenceWarning,
        )
    return ends


def inverted_pvalues(fit: Fit, method: str, positions: Array) -> Array:
    """Test each parameter for zero, by the test that a "profile" or "score" interval inverts."""
    test = ratio.score_test if method == "score" else ratio.plain_ratio
    parameters, pvalues = fit.parameters, np.full(len(positions), np.nan)
    for row in np.flatnonzero(parameters.can_be_zero[positions]):
        zero = constraint_on(parameters, unit_rows([positions[row]], len(parameters)), np.zeros(1))
        pvalues[row] = test(fit, zero).pvalue
    return pvalues


def percentile_pvalues(replicates: pd.DataFrame) -> Array:
    """Return twice the smaller share on one side of zero, with one more replicate there."""
    rarer = np.minimum((replicates <= 0).sum(), (replicates >= 0).sum())
    return np.minimum(2 * (rarer + 1) / (replicates.count() + 1), 1).to_numpy()
