"""Safeguarded Newton ascent to the nearest maximum."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack

from milr_stats._support import Array
from milr_stats.fitting.solvers.objective import Objective
from milr_stats.likelihood.engine.derivatives import Level
from milr_stats.likelihood.engine.likelihood import Point

#: Tolerances on twice the gain that a Newton step predicts.
TIGHT, LOOSE = 1e-19, 1e-4
MAXITER = 200

_SMALLEST_STEP = 2e-9
# Of the largest parameter, which is an intercept far from zero if anything is.
_ROUNDING = 1e-14
_FIRST_RADIUS = 4.0
_NO_GAIN = 1e-11
# Over steps this short the curvature changes by about 0.1%, and by 3%.
_NEARLY_THERE, _CLOSE = 1e-3, 0.03
# A kept curvature is good enough while each step is this many times shorter than the last.
_SHRINKING = 10
_APPROACH_STEPS = 8
# A gain for each parameter, and a step, that the estimate from a subsample stays within.
_NEAR_GAIN, _NEAR_STEP = 20, 0.5


@dataclass(frozen=True, eq=False)
class Estimate:
    """Where a solver stopped. `point.observed` may date from a slightly earlier step.

    `others` are where a search's other climbs ended.
    """

    theta: Array
    point: Point
    converged: bool
    iterations: int
    others: tuple[Estimate, ...] = ()

    @property
    def value(self) -> float:
        return self.point.value


def newton(
    objective: Objective,
    start: Array,
    maxiter: int = MAXITER,
    tol: float = TIGHT,
    last_step: float = _SMALLEST_STEP,
    frugal: bool = False,
) -> Estimate:
    """Climb from `start`, with a step limit, a line search and a way off saddle points.

    A step no longer than `last_step` is taken unchecked, and ends the climb. A `frugal` climb
    keeps one curvature for as long as each step is far shorter than the last.
    """
    theta = objective.feasible(start)
    point = objective.evaluate(theta, Level.OBSERVED)
    free = None if objective.constraint is None else objective.constraint.free
    if not np.isfinite(point.value) or not (theta if free is None else free).size:
        return Estimate(theta, point, bool(np.isfinite(point.value)), 0)
    maxiter = int(min(maxiter, objective.likelihood.unit.most_steps))
    radius, last_size, stalls = _FIRST_RADIUS, np.inf, 0
    # A step is short only if it hardly moves even the extreme values of a heavy-tailed column.
    tails = objective.likelihood.parameters.tails
    level = Level.OBSERVED

    def ended(converged: bool, iterations: int, step: Array | float = 0.0) -> Estimate:
        stale = level == Level.SCORE
        expected = objective.evaluate(theta, Level.EXPECTED).expected if stale else point.expected
        return Estimate(theta + step, point._replace(expected=expected), converged, iterations)

    for iteration in range(maxiter + 1):
        step, concave = _direction(point, free)
        gain, size = float(point.score @ step), float(np.abs(step * tails).max())
        rounding = _ROUNDING * float(np.abs(theta * tails).max())
        final = size <= max(last_step if concave else _SMALLEST_STEP, rounding)
        # An integral's errors, which grow with the counts, keep the last steps from shrinking.
        noise = gain < objective.likelihood.unit.precision and last_size / 2 < size < _NEARLY_THERE
        if gain <= tol or final or noise:
            escape = None if concave else _escape(objective, theta, point, free)
            if escape is None:
                return ended(True, iteration, step if final else 0.0)
            step, gain, size = escape, 0.0, float(np.abs(escape * tails).max())
        # Steps that gain nothing yet do not shrink are heading for infinity.
        stalls = stalls + 1 if gain < _NO_GAIN and size > max(0.9 * last_size, 1e-6) else 0
        if iteration == maxiter or (stalls == 3 and not objective.is_bounded):
            break
        # The instances' curvature is the costly part, and hardly changes in the last steps.
        kept = size < (min(_CLOSE, last_size / _SHRINKING) if frugal else _NEARLY_THERE)
        if not (kept and concave):
            level = Level.OBSERVED
        else:
            level = Level.EXPECTED if size < _NEARLY_THERE else Level.SCORE
        last_size = size
        longest = min(1.0, radius / np.abs(step).max())
        found = _line_search(objective, theta, point, step, gain, longest, level)
        if found is None:
            break
        length, reached = found
        if length == longest < 1:
            radius *= 2
        theta = theta + length * step
        # What was not worked out again is kept.
        point = Point(*reached[: level + 1], *point[level + 1 :])
    return ended(False, iteration)


def approach(objective: Objective, start: Array, maxiter: int = MAXITER) -> Array:
    """Return a point near a maximum, by Fisher scoring.

    Far from the top its steps are as good as Newton's, and on many rows they cost half as much.
    """
    theta = objective.feasible(start)
    free = None if objective.constraint is None else objective.constraint.free
    point = objective.evaluate(theta, Level.EXPECTED)
    for _ in range(min(maxiter, _APPROACH_STEPS) if np.isfinite(point.value) else 0):
        step, _ = _direction(point._replace(observed=point.expected), free)
        gain, size = float(point.score @ step), float(np.abs(step).max())
        if gain < _NEAR_GAIN * len(theta) and size < _NEAR_STEP:
            return theta + step
        longest = min(1.0, _FIRST_RADIUS / size)
        found = _line_search(objective, theta, point, step, gain, longest, Level.EXPECTED)
        if found is None:
            break
        theta, point = theta + found[0] * step, found[1]
    return theta


def _direction(point: Point, free: Array | None) -> tuple[Array, bool]:
    """Return Newton's step where the surface is concave, and else one closer to Fisher's."""
    score, expected, observed = point[1:]
    if free is not None:
        score, expected, observed = score @ free, free.T @ expected @ free, free.T @ observed @ free
    _, step, failed = lapack.dposv(observed, score)
    concave = not failed
    for share in (0.25, 0.6, 1.0):
        if failed:
            _, step, failed = lapack.dposv(observed + share * (expected - observed), score)
    if failed or not np.abs(step).max() < 1e12:
        # Saturated probabilities leave no curvature at all in some direction.
        jitter = 1e-12 * max(np.trace(expected), 1.0)
        _, step, failed = lapack.dposv(expected + jitter * np.eye(len(score)), score)
        step = score if failed else step
    return (step if free is None else free @ step), concave


def _escape(objective: Objective, theta: Array, point: Point, free: Array | None) -> Array | None:
    """Return a step that climbs off a saddle point, if there is one."""
    observed = point.observed if free is None else free.T @ point.observed @ free
    direction = np.linalg.eigh(observed)[1][:, 0]
    direction = direction if free is None else free @ direction
    for length in (0.5, -0.5, 0.02, -0.02):
        if objective.evaluate(theta + length * direction, Level.VALUE).value > point.value + 1e-8:
            return length * direction
    return None


def _line_search(
    objective: Objective,
    theta: Array,
    point: Point,
    step: Array,
    gain: float,
    length: float,
    level: Level,
) -> tuple[float, Point] | None:
    """Backtrack until the value rises. The first trial mostly does, so it brings derivatives."""
    # An intercept far from zero rounds every residual, and so the value.
    rounding = (
        1e-13 * (1 + abs(point.value) + float(np.abs(theta).max()))
        + objective.likelihood.unit.precision
    )
    for attempt in range(40):
        trial = objective.evaluate(theta + length * step, Level.VALUE if attempt else level)
        rise = trial.value - point.value
        if rise >= 1e-4 * length * gain - rounding:
            return length, objective.evaluate(theta + length * step, level) if attempt else trial
        # The top of the parabola through what is known, kept within bounds.
        shrink = 0.5 * length * gain / (length * gain - rise) if np.isfinite(rise) else 0.0
        length *= min(max(shrink, 0.1), 0.5)
    return None
