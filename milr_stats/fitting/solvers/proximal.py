"""Penalised fits: proximal Newton on an active set, and quasi-Newton where that is too wide."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy import linalg
from scipy.linalg import lapack

from milr_stats._support import Array
from milr_stats.fitting.solvers.large_ridge import is_large, is_single, large_ridge
from milr_stats.fitting.solvers.newton import Estimate, newton
from milr_stats.fitting.solvers.objective import Objective
from milr_stats.fitting.solvers.quasi_newton import centring, quasi_newton
from milr_stats.likelihood.engine.derivatives import Level
from milr_stats.likelihood.engine.likelihood import Likelihood, Point
from milr_stats.likelihood.engine.threads import serial_blas
from milr_stats.likelihood.penalties.elastic_net import Penalty
from milr_stats.likelihood.penalties.term import Ridge

#: Tolerances on the optimality conditions, per bag: for a result, and for a cross-validation fit.
FINAL, ROUGH = 1e-9, 1e-5
#: Up to this many parameters, Newton's method beats quasi-Newton even for a rough fit.
NARROW = 50

_MOST_NEWTON_PARAMS = 600
_JITTER = 1e-9
MAXITER = 300


@serial_blas()
def solve(
    likelihood: Likelihood, penalty: Penalty, start: Array, tol: float, maxiter: int = MAXITER
) -> Estimate:
    """Climb from `start`. The estimate's value is the penalised log-likelihood."""
    if penalty.l1.any():
        return _proximal_newton(likelihood, penalty, start, tol, maxiter)
    objective = Objective(likelihood, [Ridge(penalty.l2)])
    if len(start) <= NARROW:
        found = newton(objective, start, maxiter, tol=tol**2 * likelihood.moments.nobs)
    else:
        large, final = is_large(likelihood), tol < ROUGH
        if large:
            found = large_ridge(likelihood, penalty, start, maxiter, final, tol)
        else:
            centred = centring(likelihood, penalty)
            found = quasi_newton(likelihood, centred, penalty, start, tol, maxiter)
        # Rows in float32 have fewer digits than Newton's method would add, at great cost.
        if final and len(start) <= _MOST_NEWTON_PARAMS and not (large and is_single(likelihood)):
            found = newton(objective, found.theta, maxiter)
    return replace(found, theta=np.where(penalty.idle, 0, found.theta))


def _worst_violation(penalty: Penalty, theta: Array, score: Array, nobs: float) -> float:
    """Return the largest violation, per bag and per standard deviation of its column."""
    return float((penalty.violations(theta, score) / np.sqrt(10 * penalty.curvature * nobs)).max())


def _proximal_newton(
    likelihood: Likelihood, penalty: Penalty, theta: Array, tol: float, maxiter: int
) -> Estimate:
    nobs, centred = likelihood.moments.nobs, centring(likelihood, penalty)
    point = likelihood.evaluate(theta, Level.SCORE)
    value = point.value - penalty.value(theta)
    for iteration in range(maxiter + 1):
        pull = centred.gradient_in_theta(point.score)
        converged = _worst_violation(penalty, theta, pull, nobs) <= tol
        if converged or iteration == maxiter:
            break
        active = _active_set(penalty, theta, pull)
        if len(active) > _MOST_NEWTON_PARAMS:
            return quasi_newton(
                likelihood, centring(likelihood, penalty), penalty, theta, tol, maxiter
            )
        curvature = _curvature(likelihood, penalty, theta, active)
        smooth_score = (point.score - penalty.l2 * theta)[active]
        step = np.zeros_like(theta)
        target = _lasso_quadratic(curvature, smooth_score, penalty.l1[active], theta[active])
        step[active] = target - theta[active]
        promised = smooth_score @ step[active] - penalty.l1 @ (np.abs(theta + step) - np.abs(theta))
        here, reach = np.abs(centred.from_linear(np.array([theta, step]))).max(axis=1)
        length = min(1.0, (4 + here) / max(reach, 1e-300))
        for _ in range(40):
            trial = theta + length * step
            reached = likelihood.evaluate(trial, Level.SCORE)
            rise = reached.value - penalty.value(trial) - value
            if rise >= 1e-4 * length * promised - 1e-13 * (1 + abs(value) + here):
                break
            length /= 3
        else:
            break
        theta, point, value = trial, reached, value + rise
    return Estimate(theta, Point(value), converged, iteration)


def _active_set(penalty: Penalty, theta: Array, score: Array) -> Array:
    """Return the non-zero parameters, and the zeros that most want to move."""
    moving = (theta != 0) | ((penalty.l1 == 0) & ~penalty.idle)
    urge = np.where(moving, 0, penalty.violations(theta, score) / np.sqrt(penalty.curvature))
    entering = np.argsort(-urge)[: max(10, moving.sum() // 2)]
    moving[entering[urge[entering] > 0]] = True
    return np.flatnonzero(moving)


def _curvature(likelihood: Likelihood, penalty: Penalty, theta: Array, active: Array) -> Array:
    """Return a positive definite curvature on the active set: the true one where possible."""
    observed = likelihood.evaluate_some(theta, active, Level.OBSERVED).observed
    # The jitter lets collinear columns share the active set.
    curvature = observed + np.diag(penalty.l2[active] + _JITTER * penalty.curvature[active])
    if not lapack.dpotrf(curvature)[1]:
        return curvature
    # Mirroring the negative curvatures leaves a saddle quickly, and keeps Newton's step elsewhere.
    metric = _metric(likelihood, penalty, active)
    values, vectors = linalg.eigh(curvature, metric)
    vectors = metric @ vectors
    return (vectors * np.maximum(np.abs(values), _JITTER)) @ vectors.T


def _metric(likelihood: Likelihood, penalty: Penalty, active: Array) -> Array:
    """Measure steps on centred and scaled columns, so that dense and sparse designs climb alike."""
    # An extra falls in no class, and has no mean.
    classes = active // len(likelihood.basis.scale)
    absorbs = ~likelihood.is_slope[active, None] & (classes[:, None] == classes)
    shifts = absorbs * penalty.means[active] * np.sign(likelihood.basis.level)
    centred = np.eye(len(active)) + shifts
    return (centred.T * penalty.curvature[active]) @ centred


def _lasso_quadratic(curvature: Array, score: Array, l1: Array, start: Array) -> Array:
    """Maximise the quadratic model less Σ l1 |x| exactly, by moving between sign patterns."""
    linear = score + curvature @ start
    x = start.copy()
    signs = np.where(x != 0, np.sign(x), np.sign(score))
    inside = np.ones(len(x), dtype=bool)
    for _ in range(10 * len(x) + 10):
        target = np.zeros_like(x)
        if inside.any():
            system = curvature[np.ix_(inside, inside)], (linear - l1 * signs)[inside]
            target[inside] = lapack.dposv(*system)[1]
        crossing = np.flatnonzero(inside & (l1 > 0) & (target * signs < 0))
        if len(crossing):
            reached = x[crossing] / (x[crossing] - target[crossing])
            x += reached.min() * (target - x)
            leaving = crossing[reached == reached.min()]
            x[leaving], inside[leaving] = 0, False
            continue
        x = target
        pull = linear - curvature @ x
        urge = np.where(inside, 0, np.abs(pull) - l1 * (1 + 1e-12))
        if urge.max() <= 0:
            break
        entering = urge.argmax()
        inside[entering], signs[entering] = True, np.sign(pull[entering])
    return x
