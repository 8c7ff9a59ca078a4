"""Ridge fits of many dense rows and columns, such as embeddings, in few passes over them.

L-BFGS works on whitened columns. In large bags it works on each bag's key rows and a mean of the
rest, or on a sample of the rows, and a pass over all rows checks each such climb. Products are in
the rows' own precision, but the last checks are in float64.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg, optimize
from scipy.sparse.linalg import LinearOperator

from milr_stats._support import Array
from milr_stats.fitting.solvers.key_rows import STRIDE, FullPass, KeyRows
from milr_stats.fitting.solvers.newton import Estimate
from milr_stats.fitting.solvers.quasi_newton import centring
from milr_stats.likelihood.engine.blocks import LocalBlocks
from milr_stats.likelihood.engine.derivatives import BlockState, Level
from milr_stats.likelihood.engine.likelihood import Likelihood, Point
from milr_stats.likelihood.engine.parameters import Parameters
from milr_stats.likelihood.penalties.elastic_net import Penalty

# Whitening costs the cube of the width, which repays itself between these.
_WIDTHS = range(51, 3_001)
# The slope per bag down to which checks are in float32, and the one that counts as converged.
_SINGLE_TOL, _DOUBLE_TOL = 1e-4, 1e-6
# Key rows that account for this much of the score can be followed for long; with too little, they
# save no work.
_NEARLY_ALL, _TOO_LITTLE = 0.99, 0.5
# Otherwise, the steps between two looks at which rows matter.
_KEY_STEPS = 15
_MOST_ROUNDS, _MOST_POOR_ROUNDS = 40, 4
# Under attention, samples take over from key rows at this slope; or after the first rounds, if the
# key rows do not hold most of the score.
_KEYS_FOUND, _FIRST_ROUNDS, _MOST = 5e-3, 4, 0.9
_SAMPLE_STEPS = 25
# A sample that needs this much damping, against the ridge, is too small.
_TOO_DAMPED = 0.3
# What float32 may do to a bag's log-likelihood.
_ROUNDING = 1e-6


def is_large(likelihood: Likelihood) -> bool:
    """Whether a ridge fit of this likelihood belongs here."""
    blocks = likelihood.blocks
    return (
        isinstance(blocks, LocalBlocks)
        and blocks.is_large
        and likelihood.unit.codes is None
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
    centred, single = centring(likelihood, penalty), likelihood.in_place()
    sampled = likelihood.rule.has_design and has_large_bags(likelihood)
    kind = _SamplingClimber if sampled else _Climber
    climber = kind(likelihood, penalty, centred, KeyRows(likelihood), 10 * maxiter)
    tol = max(tol, _DOUBLE_TOL if sampled else _SINGLE_TOL)
    here = climber.climb(single, climber.look(single, start), tol)
    if final:
        # Samples need many more checks, so float32 has taken them as far as it can.
        here = climber.look(likelihood, here.theta) if sampled else here
        here = climber.climb(likelihood, here, tol := _DOUBLE_TOL)
    return Estimate(
        here.theta, Point(climber.height(here)), climber.slope(here) <= tol, climber.steps
    )


@dataclass(eq=False)
class _Climber:
    likelihood: Likelihood
    penalty: Penalty
    centred: Parameters
    keys: KeyRows
    most_steps: int
    steps: int = 0

    def look(self, whole: Likelihood, theta: Array) -> FullPass:
        self.keys.note(seen := FullPass.at(whole, theta))
        return seen

    def climb(self, whole: Likelihood, here: FullPass, tol: float) -> FullPass:
        """`whole` is the likelihood of all the rows, in the precision that checks each step."""
        if has_large_bags(self.likelihood):
            here = self.on_some_rows(whole, here, tol)
        if self.slope(here) <= tol:
            return here
        return self.look(whole, here.theta + self._step(whole, here, tol, self.most_steps))

    def on_some_rows(self, whole: Likelihood, here: FullPass, tol: float) -> FullPass:
        """Climb on the key rows, for as long as that helps."""
        poor_rounds = 0
        for done in range(_MOST_ROUNDS):
            if (slope := self.slope(here)) <= tol or self.steps >= self.most_steps:
                break
            partly = (covered := self.keys.choose(here)) < _NEARLY_ALL
            if self.has_better_way(done, covered):
                break
            # Past this, the rows that were left out would decide.
            enough = max(tol / 2, slope * (1 - covered) / 1.5)
            keys = self.keys.likelihood(here, averaged=partly).in_place()
            step = self._step(keys, here, enough, _KEY_STEPS if partly else 6 * _KEY_STEPS)
            for length in (1, 0.3):
                there = self.look(whole, here.theta + length * step)
                if self._rise(here.theta, here.point, there.theta, there.point) > 0:
                    here = there
                    break
            # A step that fails has shown which rows were missing, so the next may do better.
            poor_rounds += here is not there or covered < _TOO_LITTLE
            if poor_rounds == _MOST_POOR_ROUNDS:
                break
        return here

    def has_better_way(self, rounds: int, covered: float) -> bool:
        """Whether to leave key rows that, after these `rounds`, hold this part of the score."""
        return False

    def _step(self, likelihood: Likelihood, here: FullPass, tol: float, steps: int) -> Array:
        """Return where L-BFGS leads from `here`.

        A likelihood of key rows is tilted to have the score of all the rows there. A point that it
        cannot improve is then a maximum for all the rows.
        """
        theta, known = here.theta, here.point
        nobs, steps = likelihood.moments.nobs, min(steps, self.most_steps - self.steps)
        if steps <= 0:
            return np.zeros_like(theta)
        whole = likelihood.blocks.n_rows == likelihood.moments.n_rows  # type: ignore[attr-defined]
        first = known if whole else likelihood.evaluate(theta, Level.SCORE)
        tilt = known.score - first.score

        def loss(x: Array) -> tuple[float, Array]:
            step = self._from_white(x)
            point = likelihood.evaluate(theta + step, Level.SCORE) if x.any() else first
            tilted = Point(point.value - first.value + tilt @ step, point.score + tilt)
            rise = self._rise(theta, known._replace(value=0.0), theta + step, tilted)
            return -rise / nobs, -self._white_slopes(theta + step, tilted.score)

        options = {"gtol": tol, "ftol": 0, "maxiter": steps, "maxcor": 30, "maxls": 10}
        found = optimize.minimize(loss, 0 * theta, jac=True, method="L-BFGS-B", options=options)
        self.steps += found.nit
        return self._from_white(found.x)

    def _rise(self, start: Array, before: Point, end: Array, after: Point) -> float:
        """Return the gain in the objective; where rounding would hide it, from the two scores."""
        gain, smooth = after.value - before.value, (before.score + after.score) @ (end - start) / 2
        hidden = abs(gain - smooth) < _ROUNDING * self.likelihood.moments.nobs
        return (smooth if hidden else gain) - self.penalty.value(end) + self.penalty.value(start)

    def height(self, seen: FullPass) -> float:
        return seen.point.value - self.penalty.value(seen.theta)

    def slope(self, seen: FullPass) -> float:
        return float(np.abs(self._white_slopes(seen.theta, seen.point.score)).max())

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


@dataclass(eq=False)
class _SamplingClimber(_Climber):
    """For attention, whose weights spread over more rows, and whose likelihood is nearly flat.

    Each round climbs on an importance sample, damped as far as the last rounds fell short of what
    their samples promised (Levenberg and Marquardt).
    """

    damping: float = 0.0

    def has_better_way(self, rounds: int, covered: float) -> bool:
        return rounds >= _FIRST_ROUNDS and covered < _MOST

    def on_some_rows(self, whole: Likelihood, here: FullPass, tol: float) -> FullPass:
        # While the weights are even, a sample would miss the rare rows that a mean of them holds.
        if not self.steps:
            here = super().on_some_rows(whole, here, max(tol, _KEYS_FOUND))
        for _ in range(_MOST_ROUNDS):
            if self.slope(here) <= tol or self.steps >= self.most_steps:
                break
            step, promised = self._damped_step(self.keys.sampled(here), here)
            there = self.look(whole, here.theta + step)
            rise = self._rise(here.theta, here.point, there.theta, there.point)
            if not rise > promised / 4:
                self.damping = 3 * self.damping + 0.1
            elif rise > 0.6 * promised:
                self.damping /= 3
            if self.damping > _TOO_DAMPED and self.keys.widen():
                self.damping = 0.0
            here = there if rise > 0 else here
        return here

    def _damped_step(self, sample: Likelihood, here: FullPass) -> tuple[Array, float]:
        """Return where L-BFGS leads on the tilted `sample`, and the gain that it promises."""
        theta, known, penalty = here.theta, here.point._replace(value=0.0), self.penalty
        ridge = penalty.l2 + 1e-3 * penalty.curvature
        damping, single = self.damping * ridge, sample.in_place()
        root = self._inverse_root(sample, theta, ridge + damping)
        first = single.evaluate(theta, Level.SCORE)
        tilt = known.score - first.score
        # In these units L-BFGS's first trial, of length one, is a step of Fisher scoring.
        slopes = self.centred.gradient_in_theta(known.score - penalty.l2 * theta)
        size = float(np.linalg.norm(root.T @ slopes))

        def loss(x: Array) -> tuple[float, Array]:
            move = size * (root @ x)
            step = self.centred.to_linear(move)
            point = single.evaluate(theta + step, Level.SCORE) if x.any() else first
            tilted = Point(point.value - first.value + tilt @ step, point.score + tilt)
            rise = self._rise(theta, known, theta + step, tilted) - damping @ move**2 / 2
            slopes = self.centred.gradient_in_theta(tilted.score - penalty.l2 * (theta + step))
            return -rise / size**2, root.T @ (damping * move - slopes) / size

        steps = min(_SAMPLE_STEPS, self.most_steps - self.steps)
        gtol = np.abs(root.T @ slopes).max() / size / 10
        options = {"gtol": gtol, "ftol": 0, "maxiter": steps, "maxcor": steps, "maxls": 10}
        found = optimize.minimize(loss, 0 * theta, jac=True, method="L-BFGS-B", options=options)
        self.steps += max(found.nit, 1)
        return self.centred.to_linear(size * (root @ found.x)), -found.fun * size**2

    def _inverse_root(self, sample: Likelihood, theta: Array, ridge: Array) -> LinearOperator:
        """Return R, where R Rᵀ is the inverse of the expected information plus the `ridge`.

        That information has a rank for each bag, so R is a scaling and a term of that rank.
        """
        factor = self.centred.gradient_in_theta(
            sample.per_bag(theta, _root_information) / sample.scale
        )
        scale = ~self.penalty.idle / np.sqrt(ridge)
        _, singular, axes = linalg.svd(factor * scale, full_matrices=False)
        shrinkage = 1 - 1 / np.hypot(1, singular)

        def shrunk(x: Array) -> Array:
            return x - (shrinkage * (axes @ x)) @ axes

        return LinearOperator(
            (len(theta),) * 2, lambda x: scale * shrunk(x), lambda x: shrunk(scale * x), dtype=float
        )


def _root_information(state: BlockState) -> Array:
    """Return rows whose outer products add up to about the information on the bags' logits."""
    roots = np.sqrt(np.abs(state.terms.weight) * state.outcome.weights)
    return np.vstack([state.combined(roots * own[:, None]) for own in np.eye(len(roots))])
