"""statsmodels' optimisers and the paper's own, run in the solvers' coordinates."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import optimize
from statsmodels.base.model import LikelihoodModel

from milr_stats._support import Array
from milr_stats.fitting.solvers.objective import Objective
from milr_stats.likelihood.engine.derivatives import Level

#: Each method with defaults for the options that it takes, tight enough to publish from.
METHOD_OPTIONS: dict[str, dict[str, Any]] = {
    "newton": {},
    "qn-simplex": {"gtol": 1e-7},
    "bfgs": {"gtol": 1e-8},
    "lbfgs": {"pgtol": 1e-9, "factr": 10, "m": 12, "maxfun": 100_000},
    "cg": {"gtol": 1e-8},
    "ncg": {"avextol": 1e-9},
    "nm": {"xtol": 1e-8, "ftol": 1e-13, "maxfun": None},
    "powell": {"xtol": 1e-8, "ftol": 1e-13, "maxfun": None},
    "basinhopping": {"niter": 20, "T": 1.0, "stepsize": 0.5},
    "minimize": {"min_method": "BFGS"},
}


class _AsModel(LikelihoodModel):
    """An objective in the form that statsmodels' optimisers take."""

    def __init__(self, objective: Objective) -> None:
        super().__init__(np.zeros(2))
        self.objective = objective
        self.per_bag = 2 / objective.likelihood.moments.nobs

    def loglike(self, params: Array) -> float:
        return self.per_bag * self.objective.evaluate(params, Level.VALUE).value

    def score(self, params: Array) -> Array:
        return self.per_bag * self.objective.evaluate(params, Level.SCORE).score

    def hessian(self, params: Array) -> Array:
        return -self.per_bag * self.objective.evaluate(params, Level.OBSERVED).observed


def run_method(
    method: str,
    objective: Objective,
    start: Array,
    maxiter: int,
    rng: np.random.Generator,
    options: dict[str, Any],
) -> tuple[Array, int | None]:
    """Return where the method stops, and its number of iterations if it reports one."""
    options = METHOD_OPTIONS[method] | options
    if method == "qn-simplex":
        return quasi_newton_simplex(objective, start, maxiter, **options)
    if method == "basinhopping":
        options["seed"] = rng
    fit = _AsModel(objective).fit(
        start, method, maxiter, disp=False, skip_hessian=True, warn_convergence=False, **options
    )
    return np.atleast_1d(fit.params), fit.mle_retvals.get("iterations")


def quasi_newton_simplex(
    objective: Objective, start: Array, maxiter: int, gtol: float
) -> tuple[Array, int]:
    """BFGS from an identity matrix, with step lengths from a one-dimensional Nelder–Mead search.

    This is the solver of He, Wang, Gu and Wang (2010).
    """
    nobs = objective.likelihood.moments.nobs

    def loss(length: Array, theta: Array, direction: Array) -> float:
        return -objective.evaluate(theta + length[0] * direction, Level.VALUE).value / nobs

    theta, inverse = start, np.eye(len(start))
    score = objective.evaluate(theta, Level.SCORE).score / nobs
    for iteration in range(maxiter):
        if np.abs(score).max() <= gtol:
            return theta, iteration
        direction = inverse @ score
        options = {"initial_simplex": [[0.0], [1.0]], "xatol": 1e-2, "fatol": np.inf, "maxiter": 60}
        found = optimize.minimize(loss, [0.0], (theta, direction), "Nelder-Mead", options=options)
        step = found.x[0] * direction
        if not step.any():
            return theta, iteration
        theta = theta + step
        previous, score = score, objective.evaluate(theta, Level.SCORE).score / nobs
        change = previous - score
        # Where the surface is not concave, the update would lose positive definiteness.
        if (bend := step @ change) > 0:
            moved = inverse @ change
            inverse += (bend + change @ moved) / bend**2 * np.outer(step, step)
            inverse -= (np.outer(moved, step) + np.outer(step, moved)) / bend
    return theta, maxiter
