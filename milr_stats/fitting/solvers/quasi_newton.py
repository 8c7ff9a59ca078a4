"""Penalised fits that are too wide for an information matrix."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy import optimize

from milr_stats._support import Array
from milr_stats.fitting.solvers.newton import Estimate
from milr_stats.likelihood.engine.basis import Basis
from milr_stats.likelihood.engine.derivatives import Level
from milr_stats.likelihood.engine.likelihood import Likelihood, Point
from milr_stats.likelihood.engine.parameters import Parameters
from milr_stats.likelihood.penalties.elastic_net import Penalty


def centring(likelihood: Likelihood, penalty: Penalty) -> Parameters:
    """Centre the columns on the fitted bags, or one that is rare there mimics the intercept."""
    basis, parameters = likelihood.basis, likelihood.parameters
    end = len(penalty.means) - len(parameters.extras)
    means = penalty.means[:end].reshape(-1, len(basis.scale))
    centred = Basis(np.ones_like(basis.scale), means, basis.intercept, np.sign(basis.level))
    unscaled = tuple(replace(extra, scale=1.0) for extra in parameters.of_rule)
    return replace(
        parameters, basis=centred, n_logits=len(means), of_rule=unscaled, size_of_logit=1.0
    )


def quasi_newton(
    likelihood: Likelihood,
    centred: Parameters,
    penalty: Penalty,
    start: Array,
    tol: float,
    maxiter: int,
) -> Estimate:
    """L-BFGS-B. Under an L1 term each parameter is split in two, so that zeros stay exact."""
    nobs, size = likelihood.moments.nobs, len(start)
    unit = np.where(penalty.idle, 0, np.sqrt(nobs / (penalty.curvature + penalty.l2)))
    split = bool(penalty.l1.any())

    def to_theta(x: Array) -> Array:
        return centred.to_linear(unit * (x[:size] - x[size:] if split else x))

    def loss(x: Array) -> tuple[float, Array]:
        theta = to_theta(x)
        point = likelihood.evaluate(theta, Level.SCORE)
        value = penalty.l2 @ theta**2 / 2 - point.value
        gradient = unit * centred.gradient_in_theta(penalty.l2 * theta - point.score)
        if split:
            cost = np.tile(unit * penalty.l1, 2)
            value, gradient = value + cost @ x, cost + np.concatenate([gradient, -gradient])
        return value / nobs, gradient / nobs

    x = np.divide(centred.from_linear(start), unit, out=np.zeros(size), where=unit > 0)
    found = optimize.minimize(
        loss,
        np.maximum(np.concatenate([x, -x]), 0) if split else x,
        jac=True,
        method="L-BFGS-B",
        bounds=optimize.Bounds(0, np.inf) if split else None,
        options={"gtol": tol, "ftol": 0, "maxiter": 10 * maxiter},
    )
    # Rounding in the value stops the line search at a gradient near 1e-8.
    slack = np.where(found.x > 0, found.jac, np.minimum(found.jac, 0)) if split else found.jac
    converged = bool(np.abs(slack).max() <= max(tol, 1e-6))
    return Estimate(to_theta(found.x), Point(-found.fun * nobs), converged, found.nit)
