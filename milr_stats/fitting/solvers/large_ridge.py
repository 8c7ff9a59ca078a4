"""Ridge fits of many dense rows and columns, such as embeddings, in few passes over them.

L-BFGS works on whitened columns. Once a few rows of each bag carry its slope, it works on those
alone, and a pass over all rows checks each such climb. Products are in the rows' own precision
until the last steps, which are in float64.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg, optimize

from milr_stats._support import Array
from milr_stats.fitting.solvers.key_rows import STRIDE, FullPass, KeyRows
from milr_stats.fitting.solvers.newton import Estimate
from milr_stats.fitting.solvers.quasi_newton import centring
from milr_stats.likelihood.engine.blocks import LocalBlocks
from milr_stats.likelihood.engine.derivatives import Level
from milr_stats.likelihood.engine.likelihood import Likelihood, Point
from milr_stats.likelihood.engine.parameters import Parameters
from milr_stats.likelihood.penalties.elastic_net import Penalty

# Whitening costs the cube of the width, which repays itself between these.
_WIDTHS = range(51, 3_001)
# The slope per bag at which float32 stops a line search, and the one that counts as converged.
_SINGLE_TOL, _DOUBLE_TOL = 1e-4, 1e-6
# Key rows that account for less of the score than this lead astray; with nearly all, they can be
# followed for long.
_ENOUGH, _NEARLY_ALL = 0.5, 0.99
# Steps between two looks at which rows matter: on the key rows, and on all.
_KEY_STEPS, _FULL_STEPS = 15, 6
_MOST_ROUNDS = 40


def is_large(likelihood: Likelihood) -> bool:
    """Whether a ridge fit of this likelihood belongs here."""
    blocks = likelihood.blocks
    return (
        isinstance(blocks, LocalBlocks)
        and blocks.is_large
        and likelihood.is_divisible
        and not likelihood.rule.linear
        and len(likelihood.basis.scale) in _WIDTHS
    )


def has_large_bags(likelihood: Likelihood) -> bool:
    """Whether, besides, the bags are large enough for key rows to save work."""
    moments = likelihood.moments
    return is_large(likelihood) and moments.n_rows >= 4 * STRIDE * moments.n_bags


def is_single(likelihood: Likelihood) -> bool:
    """Whether the rows are in float32."""
    return any(likelihood.blocks.map(lambda block: block.rows.dtype == np.float32))


def large_ridge(
    likelihood: Likelihood, penalty: Penalty, start: Array, maxiter: int, final: bool, tol: float
) -> Estimate:
    """Climb from `start` to about `tol`, or to a `final` result that is checked in float64."""
    climber = _Climber(likelihood, penalty, centring(likelihood, penalty), 10 * maxiter)
    found = climber.climb(start, max(tol, _SINGLE_TOL), Likelihood.in_place)
    return climber.climb(found.theta, _DOUBLE_TOL, lambda exact: exact) if final else found


@dataclass(eq=False)
class _Climber:
    likelihood: Likelihood
    penalty: Penalty
    centred: Parameters
    most_steps: int
    steps: int = 0

    def climb(
        self, theta: Array, tol: float, computed: Callable[[Likelihood], Likelihood]
    ) -> Estimate:
        """`computed` says in what precision."""
        whole, keys = computed(self.likelihood), KeyRows(self.likelihood)
        rounds = _MOST_ROUNDS if has_large_bags(self.likelihood) else 0
        here = FullPass.at(whole, theta)
        keys.note(here)
        for _ in range(rounds):
            if (slope := self._slope(theta, here.point)) <= tol or self.steps >= self.most_steps:
                break
            if (covered := keys.choose(here)) < _ENOUGH:
                step = self._step(whole, theta, here.point, tol, _FULL_STEPS)
            else:
                # Past this, the rows that were left out would decide.
                enough = max(tol / 2, slope * (1 - covered) / 3)
                steps = _KEY_STEPS if covered < _NEARLY_ALL else 6 * _KEY_STEPS
                step = self._step(computed(keys.likelihood()), theta, here.point, enough, steps)
            for length in (1, 0.4, 0.15):
                keys.note(there := FullPass.at(whole, theta + length * step))
                if self._value(theta + length * step, there.point) > self._value(theta, here.point):
                    theta, here = theta + length * step, there
                    break
            else:
                break
        point = here.point
        if self._slope(theta, point) > tol:
            theta = theta + self._step(whole, theta, point, tol, self.most_steps)
            point = whole.evaluate(theta, Level.SCORE)
        converged = self._slope(theta, point) <= tol
        return Estimate(theta, Point(self._value(theta, point)), converged, self.steps)

    def _step(
        self, likelihood: Likelihood, theta: Array, known: Point, tol: float, steps: int
    ) -> Array:
        """Return where L-BFGS leads from `theta`, at which all the rows give `known`.

        A likelihood of key rows is tilted to have that score there. A point that it cannot improve
        is then a maximum for all the rows.
        """
        nobs, steps = likelihood.moments.nobs, min(steps, self.most_steps - self.steps)
        if steps <= 0:
            return np.zeros_like(theta)
        whole = likelihood.blocks.n_rows == likelihood.moments.n_rows  # type: ignore[attr-defined]
        first = known if whole else likelihood.evaluate(theta, Level.SCORE)
        tilt = known.score - first.score

        def loss(x: Array) -> tuple[float, Array]:
            step = self._from_white(x)
            point = likelihood.evaluate(theta + step, Level.SCORE) if x.any() else first
            value = self._value(theta + step, point) + tilt @ step
            return -value / nobs, -self._white_slopes(theta + step, point.score + tilt)

        options = {"gtol": tol, "ftol": 0, "maxiter": steps, "maxcor": 30}
        found = optimize.minimize(loss, 0 * theta, jac=True, method="L-BFGS-B", options=options)
        self.steps += found.nit
        return self._from_white(found.x)

    def _value(self, theta: Array, point: Point) -> float:
        return point.value - self.penalty.value(theta)

    def _slope(self, theta: Array, point: Point) -> float:
        return float(np.abs(self._white_slopes(theta, point.score)).max())

    def _from_white(self, x: Array) -> Array:
        return self.centred.to_linear(self._whitened(x, "T"))

    def _white_slopes(self, theta: Array, score: Array) -> Array:
        gradient = self.centred.gradient_in_theta(score - self.penalty.l2 * theta)
        return self._whitened(gradient, "N") / self.likelihood.moments.nobs

    def _whitened(self, vector: Array, transposed: str) -> Array:
        """Apply L⁻¹ or L⁻ᵀ to each class's coefficients, and only a scale to the extras."""
        penalty, end = self.penalty, self.centred.n_coefficients
        by_class = vector[:end].reshape(-1, len(self._root)).T
        solved = linalg.solve_triangular(self._root, by_class, transposed, True, check_finite=False)
        extras = vector[end:] / np.sqrt((penalty.curvature + penalty.l2)[end:])
        return np.append(solved.T, extras) * ~penalty.idle * np.sqrt(self.likelihood.moments.nobs)

    @cached_property
    def _root(self) -> Array:
        """L, where L Lᵀ is a guess at the curvature: the columns' covariance, plus the ridge."""
        width = len(self.likelihood.basis.scale)
        sd, l2 = np.sqrt(self.penalty.curvature[:width]), self.penalty.l2[:width]
        live = ~self.penalty.idle[:width]
        guess = self.likelihood.blocks.correlations * np.outer(sd * live, sd * live)  # type: ignore[attr-defined]
        # A little more on the diagonal, since the sample's smallest variances are too small.
        np.fill_diagonal(guess, 1.001 * sd**2 + l2)
        return linalg.cholesky(guess, lower=True, overwrite_a=True)
