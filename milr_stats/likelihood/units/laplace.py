"""Laplace's approximation over all crossed effects at once (Bates et al. 2015).

The log-likelihood is the *peak* Σ ℓ − |z|² / 2 at the mode of z, plus the *volume* −½ log det H.
As in lme4, the precision H is built on the bags' expected information. That is never negative,
whereas under an imperfect assay the observed one can make H singular and the volume infinite.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from milr_stats._support import Array
from milr_stats.frames.bags.layout import Layout
from milr_stats.likelihood.engine.blocks import Block
from milr_stats.likelihood.engine.derivatives import BlockState, Level
from milr_stats.likelihood.engine.parameters import Values
from milr_stats.likelihood.engine.predictors import Designs, Predictors
from milr_stats.likelihood.engine.products import dense
from milr_stats.likelihood.families import Family
from milr_stats.likelihood.families.family import Terms
from milr_stats.likelihood.pooling import Rule
from milr_stats.likelihood.pooling.rule import Pooled
from milr_stats.likelihood.units.crossing import Crossing, Precision

_MOST_STEPS = 200
# Steps of the differences, in logits: central ones of a bag's information, and forward ones of the
# volume's score.
_WEIGHT_STEP, _SCORE_STEP = 1e-4, 1e-5


class Shifted(NamedTuple):
    """The bags at given shifts, with their frequencies as `weights`.

    `rate` and `bend` are the first two derivatives of a bag's logit in its shift. `row_bends` are
    the slopes of the rate in the instances' logits, and None if the rule commutes with a shift.
    """

    terms: Terms
    weights: Array
    rate: Array | float = 1.0
    bend: Array | float = 0.0
    row_bends: Array | None = None

    @classmethod
    def through(cls, pooled: Pooled, layout: Layout, terms: Terms, weights: Array) -> Shifted:
        """Follow a shift through a rule that pools probabilities."""
        slopes, rate = pooled.slopes, layout.sum(pooled.slopes)
        instance, bag, cross = pooled.curvature(np.ones_like(rate))
        bends = np.zeros_like(slopes) if instance is None else instance
        if bag is not None:
            bends = bends + slopes * layout.expand(bag * rate)
        if cross is not None:
            bends = bends + slopes * layout.expand(layout.sum(cross)) + cross * layout.expand(rate)
        return cls(terms, weights, rate[0], layout.sum(bends)[0], bends)

    @property
    def slope(self) -> Array:
        return self.weights * self.terms.residual[0] * self.rate

    @property
    def expected(self) -> Array:
        return self.weights * self.terms.weight[0] * self.rate**2

    @property
    def observed(self) -> Array:
        excess = 0 if self.terms.excess is None else self.terms.excess[0] * self.rate**2
        return self.expected + self.weights * (excess - self.terms.residual[0] * self.bend)


def with_shifts(block: Block, family: Family, shifts: Array) -> Block:
    """Add each bag's shift to its rows' offset."""
    offset = family.size_of_logit * block.layout.expand(shifts)[None]
    return replace(block, offset=offset if block.offset is None else offset + block.offset)


def shifting(
    block: Block, rule: Rule, family: Family, values: Values
) -> Callable[[Array], Shifted]:
    """Return the bags as a function of their shifts."""
    (logits, rule), layout, outcome = (
        Predictors.of(block, rule, family, values),
        block.layout,
        block.outcome,
    )
    if not rule.on_probabilities:
        logits = family.pool_values(rule, logits, layout)

    def at(shifts: Array) -> Shifted:
        if not rule.on_probabilities:
            return Shifted(family.terms(logits + shifts, outcome, values.family), outcome.weights)
        pooled = family.pool(rule, logits + layout.expand(shifts), layout)
        terms = family.terms(pooled.logits, outcome, values.family)
        return Shifted.through(pooled, layout, terms, outcome.weights)

    return at


def approximate(
    crossing: Crossing,
    bags_at: Callable[[Array], Shifted],
    sds: Array,
    start: Array,
    last_step: float,
) -> tuple[float, Array]:
    """Return the log-likelihood and the mode; −∞ and the `start` if no mode is found.

    Newton's method climbs until it has taken a step that is shorter than `last_step`.
    """
    effects, step, height, last = start, np.zeros_like(start), -np.inf, False
    try:
        for _ in range(_MOST_STEPS):
            trial = effects + step
            bags = bags_at(crossing.shifts(sds, trial))
            reached = float(bags.terms.loglike @ bags.weights - trial @ trial / 2)
            if last and np.isfinite(reached):
                value = reached - Precision(crossing, sds, bags.expected).log_determinant() / 2
                return (value, trial) if np.isfinite(value) else (-np.inf, start)
            pull = sds[crossing.levels] * (crossing.membership @ bags.slope) - trial
            if np.isfinite(reached + pull.sum()) and reached >= height - 1e-12 * abs(height):
                effects, height, step = trial, reached, _curvature(crossing, sds, bags).solve(pull)
                last = np.abs(step).max() * max(np.abs(sds).max(), 1) < last_step
            elif step.any():
                step = step / 2
            else:
                break
    except np.linalg.LinAlgError:
        pass
    return -np.inf, start


def _curvature(crossing: Crossing, sds: Array, bags: Shifted) -> Precision:
    """Return the integrand's curvature, or where that is not concave one that leads uphill."""
    observed = bags.observed
    own = Precision(crossing, sds, observed)
    if observed.min() >= 0 or np.isfinite(own.log_determinant()):
        return own
    return Precision(crossing, sds, np.maximum(observed, 0))


class Expansion:
    """The derivatives of the approximation in the flattened values, given the mode `effects`."""

    def __init__(
        self, crossing: Crossing, block: Block, model: tuple[Rule, Family, Values], effects: Array
    ) -> None:
        self.crossing, self.effects, self._block, self._model = crossing, effects, block, model
        rule, family, values = model
        self.sds, layout, weights = values.unit, block.layout, block.outcome.weights
        shifts = crossing.shifts(self.sds, effects)
        self.state = state = BlockState(with_shifts(block, family, shifts), *model)
        self.bags = (
            Shifted.through(state.pooled, layout, state.terms, weights)
            if rule.on_probabilities
            else Shifted(state.terms, weights)
        )
        #: Each bag's two effects, which are the slopes of its shift in the deviations.
        self._own = effects[crossing.places]

    @cached_property
    def precision(self) -> Precision:
        return Precision(self.crossing, self.sds, self.bags.expected)

    def _chained(self, on_predictors: Array, on_rate: Array) -> tuple[Array, Array]:
        """Return the slopes of a function of each bag's predictors and rate, the effects held.

        They are those in the values, (n_bags, n_params), and those in the bag's shift.
        """
        state, bags = self.state, self.bags
        slopes = dense(state.combined(on_predictors))
        if bags.row_bends is not None:
            (sums,) = state.bag_sums(bags.row_bends * state.layout.expand(on_rate))
            slopes[:, : state.n_columns] += dense(sums)
        in_shift = on_predictors[0] * bags.rate + on_rate * bags.bend
        slopes[:, -2:] = (in_shift * self._own).T
        return slopes, in_shift

    @cached_property
    def _mixed_slopes(self) -> Array:
        """The derivatives of each bag's slope in its shift, shape (n_bags, n_params)."""
        terms, bags = self.bags.terms, self.bags
        information = terms.weight if terms.excess is None else terms.weight + terms.excess
        if (extra := terms.extra) is not None:
            cross = extra.cross if extra.cross_excess is None else extra.cross + extra.cross_excess
            information = np.vstack([information, cross])
        on_rate = bags.weights * terms.residual[0]
        return self._chained(-information * bags.weights * bags.rate, on_rate)[0]

    @cached_property
    def _pulls(self) -> Array:
        """The peak's second derivatives in the effects and the values."""
        levels, membership = self.crossing.levels, self.crossing.membership
        pulls = self.sds[levels, None] * (membership @ self._mixed_slopes)
        pulls[np.arange(len(levels)), levels - 2] += membership @ self.bags.slope
        return pulls

    @cached_property
    def moves(self) -> Array:
        """The slopes of the mode in the values, shape (n_effects, n_params)."""
        return Precision(self.crossing, self.sds, self.bags.observed).solve(self._pulls)

    def _weight_slopes(self) -> Array:
        """Return the slopes of the family's information in the bag logit and in its extras."""
        state = self.state

        def weight(step: Array) -> Array:
            logits, extra = state.pooled.logits + step[0], state.extra + step[1:]
            return state.family.terms(logits, state.outcome, extra).weight[0]

        steps = _WEIGHT_STEP * np.eye(1 + len(state.extra))
        return np.array([weight(step) - weight(-step) for step in steps]) / (2 * _WEIGHT_STEP)

    @cached_property
    def _volume_score(self) -> Array:
        # log det H rises by the variance of a bag's shift for each unit of its information.
        crossing, bags, sds = self.crossing, self.bags, self.sds
        variances, covariances = self.precision.moments()
        with_shift = sds[:, None] * variances[crossing.places] + sds[::-1, None] * covariances
        weights = sds @ with_shift * bags.weights * bags.rate
        slopes, in_shift = self._chained(
            weights * bags.rate * self._weight_slopes(), 2 * weights * bags.terms.weight[0]
        )
        in_effects = sds[crossing.levels] * (crossing.membership @ in_shift)
        rise = slopes.sum(axis=0) + in_effects @ self.moves
        rise[-2:] += 2 * with_shift @ bags.expected
        return -rise / 2

    def score(self) -> Array:
        score = self.state.totals(Level.SCORE)[1]
        score[-2:] = self._own @ self.bags.slope
        return score + self._volume_score

    def information(self) -> Array:
        """Return the observed information: the peak's exactly, and the volume's by differences."""
        peak = self.state.totals(Level.OBSERVED)[3]
        peak[-2:] = -self._own @ self._mixed_slopes
        peak[:, -2:] = peak[-2:].T
        peak -= self._pulls.T @ self.moves
        # Along the peak's own axes, a direction that is flat takes no error from the steep ones.
        reach = self._reach()
        axes = np.linalg.eigh(peak / reach / reach[:, None])[1].T
        changes = np.array([self._moved(_SCORE_STEP * axis / reach)._volume_score for axis in axes])
        total = peak - (axes * reach).T @ (changes - self._volume_score) / _SCORE_STEP
        return (total + total.T) / 2

    def _reach(self) -> Array:
        """Return the most by which a unit of each value moves an instance's logit or score."""
        rule, _, values = self._model
        designs = Designs.of(self._block, rule, self.state.design)
        of_rule = np.ones(len(values.rule))
        if designs.rule is not None:
            of_rule = np.abs(dense(designs.rule)).max(axis=0)[designs.columns]
        of_columns = np.abs(dense(designs.model)).max(axis=0)
        reach = np.concatenate([of_columns, np.ones(len(values.family)), of_rule, np.ones(2)])
        return np.where(reach > 0, reach, 1)

    def _moved(self, step: Array) -> Expansion:
        """Return the expansion a short step away, where the mode is known to first order."""
        rule, family, values = self._model
        parts = np.split(step, np.cumsum([part.size for part in values[:-1]]))
        moved = Values(*(value + part for value, part in zip(values, parts, strict=True)))
        effects = self.effects + self.moves @ step
        return Expansion(self.crossing, self._block, (rule, family, moved), effects)
