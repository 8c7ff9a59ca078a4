"""Repeating a fit under constraints."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from dataclasses import replace

import numpy as np
from statsmodels.tools.sm_exceptions import ConvergenceWarning

from milr_stats._support import Array, generator, listing, warn
from milr_stats.fitting.fit import Fit
from milr_stats.fitting.solvers.newton import MAXITER, Estimate
from milr_stats.fitting.solvers.objective import Constraint, Objective
from milr_stats.fitting.solvers.search import find_maximum
from milr_stats.frames.bags.sample import Sample
from milr_stats.likelihood.engine.blocks import LocalBlocks
from milr_stats.likelihood.engine.identification import invert_information
from milr_stats.likelihood.engine.parameters import Parameters

#: A log-likelihood that exceeds the fit's by more than this is a better maximum, not rounding.
BEATEN = 1e-5
#: The key, in a fit's memo, of a point that is higher than its estimate.
HIGHER = "higher"
#: Climbs to infinity use every iteration that they are given, and gain nothing in the later ones.
HURRIED_MAXITER = 25
# Rows × parameters: 8 MB.
_WORTH_FETCHING = 1_000_000


def constraint_on(parameters: Parameters, matrix: Array, values: Array) -> Constraint:
    """Express matrix @ params = values in the solvers' coordinates."""
    matrix, values = np.array(matrix, dtype=float), np.array(values, dtype=float)
    for at, extra in enumerate(parameters.extras, parameters.n_coefficients):
        for row in np.flatnonzero(matrix[:, at]) if extra.transform != "identity" else ():
            with np.errstate(all="ignore"):
                fixed = parameters.unreported(
                    np.full(len(parameters), values[row] / matrix[row, at])
                )
            if np.count_nonzero(matrix[row]) > 1 or not abs(fixed[at]) <= extra.bound:
                raise ValueError(
                    f"A hypothesis can only set {listing([extra.name])} to a value in its range."
                )
            matrix[row, at], values[row] = 1, fixed[at]
    return Constraint.of(parameters.gradient_in_theta(matrix), values)


def refit(
    objective: Objective, constraint: Constraint, starts: Sequence[Array], hurried: bool = False
) -> Estimate:
    """Search for the maximum under a constraint: as thoroughly as the fit was, unless `hurried`."""
    likelihood = objective.likelihood
    size = likelihood.moments.n_rows * likelihood.n_params
    if not isinstance(likelihood.blocks, LocalBlocks) and size <= _WORTH_FETCHING:
        # Hundreds of passes would each wait for the cluster.
        fetched = LocalBlocks(likelihood.blocks.map(copy), likelihood.n_logits)
        objective = objective.on(replace(likelihood, blocks=fetched))
    # Under quadrature, every further start would climb to infinity for seconds.
    n_starts = 1 if hurried and likelihood.unit.precision else None
    return find_maximum(
        replace(objective, constraint=constraint),
        generator(None),
        starts=starts,
        n_starts=n_starts,
        maxiter=HURRIED_MAXITER if hurried else MAXITER,
    )


def met_higher(fit: Fit, theta: Array | None, excess: float, consequence: str) -> None:
    """Leave a higher point for the results to move to, unless the caller limited the search."""
    movable = fit.mle.searched_freely and fit.ending.converged
    if theta is not None and movable and isinstance(fit.setup.rows, Sample):
        fit.memo[HIGHER] = theta
    elif consequence:
        warn(
            f"A restricted fit beats the full one by {excess:.3g} in log-likelihood, so the full "
            f"fit was a local optimum. {consequence} Refit with a larger n_starts.",
            ConvergenceWarning,
        )


def unit_rows(positions: Sequence[int] | Array, n_params: int) -> Array:
    """Return the constraint matrix that picks out these parameters."""
    return (np.asarray(positions)[:, None] == np.arange(n_params)).astype(float)


def score_statistic(restricted: Estimate) -> float:
    """Return Uᵀ F⁻¹ U."""
    score, information = restricted.point[1:3]
    return float(np.abs(score @ invert_information(information) @ score))
