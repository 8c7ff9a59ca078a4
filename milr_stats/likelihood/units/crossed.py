"""Crossed random intercepts, which join all the bags in one integral."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from milr_stats._compatibility import check_task
from milr_stats._support import Array
from milr_stats.likelihood.engine.blocks import Block
from milr_stats.likelihood.engine.derivatives import Level
from milr_stats.likelihood.engine.parameters import Values
from milr_stats.likelihood.families import Family
from milr_stats.likelihood.pooling import Rule
from milr_stats.likelihood.units.clusters import Clusters, Nest, RandomIntercepts, made_positive
from milr_stats.likelihood.units.crossing import Crossing
from milr_stats.likelihood.units.laplace import Expansion, approximate, shifting, with_shifts

# A step towards the mode that ends the climb, in logits. It leaves about its square, and draws
# weigh whole points against each other, for which errors of 0.01 are no matter.
_LAST_STEP, _LAST_DRAWING_STEP = 1e-6, 0.05


class Crossed(RandomIntercepts):
    """`crossing` is that of the bags at the positions `live`, whose frequencies are not zero.

    No set of bags is independent of the rest, so `codes` leaves folds free to cut anywhere, and
    the state has no terms for units.
    """

    # Each of the four or so looks at the bags on the way to a mode brings derivatives with it.
    drawing_cost, climbing_cost = 15, 50

    def __init__(self, crossing: Crossing, live: Array, n_bags: int, names: list[str]) -> None:
        super().__init__(names)
        self.crossing, self.live, self.codes = crossing, live, np.arange(n_bags)

    def _of_live(self, block: Block) -> Block:
        return block if len(self.live) == block.layout.n_bags else block.take(self.live)

    def state(self, block: Block, rule: Rule, family: Family, values: Values) -> CrossedState:
        return CrossedState(self.crossing, self._of_live(block), (rule, family, values))

    def totals_at(self, block: Block, rule: Rule, family: Family, values: Values) -> Array:
        block, mode = self._of_live(block), np.zeros(self.crossing.n_effects)
        totals = np.empty(len(values.unit))
        for at, one in enumerate(map(Values._make, zip(*values, strict=True))):
            # The last draw's mode is a good start, as long as the deviations keep their signs.
            bags_at = shifting(block, rule, family, one)
            totals[at], mode = approximate(
                self.crossing, bags_at, np.abs(one.unit), mode, _LAST_DRAWING_STEP
            )
        return totals


class CrossedState:
    """All the bags at given values, and at the mode of their effects."""

    def __init__(
        self, crossing: Crossing, block: Block, model: tuple[Rule, Family, Values]
    ) -> None:
        self._crossing, self._block, self._model = crossing, block, model
        start, sds = np.zeros(crossing.n_effects), model[2].unit
        self._value, self._mode = approximate(
            crossing, shifting(block, *model), sds, start, _LAST_STEP
        )

    @cached_property
    def expansion(self) -> Expansion:
        return Expansion(self._crossing, self._block, self._model, self._mode)

    def totals(self, level: Level) -> tuple[Any, ...]:
        if level == Level.VALUE:
            return self._value, None, None, None
        try:
            if np.isfinite(self._value):
                return self._with_derivatives(level)
        except np.linalg.LinAlgError:
            pass
        # A wild trial step, from which the line search turns back.
        unknown = np.full([sum(part.size for part in self._model[2])] * 2, np.nan)
        return -np.inf, unknown[0], unknown, unknown

    def _with_derivatives(self, level: Level) -> tuple[Any, ...]:
        score = self.expansion.score()
        if level == Level.SCORE:
            return self._value, score, None, None
        observed = self.expansion.information()
        if not np.isfinite(observed).all():
            raise np.linalg.LinAlgError
        expected = made_positive(observed)
        return self._value, score, expected, observed if level > Level.EXPECTED else None

    def error(self) -> float:
        """Estimate by how much the exact log-likelihood exceeds Laplace's.

        With one level held at its mode the other splits into clusters, which quadrature integrates.
        """
        crossing, (rule, family, values), error = self._crossing, self._model, 0.0
        for level, codes in enumerate(crossing.codes):
            sds = np.where(np.arange(2) == level, values.unit, 0)
            block = with_shifts(self._block, family, crossing.shifts(values.unit - sds, self._mode))
            laplace = CrossedState(crossing, block, (rule, family, values._replace(unit=sds)))
            nest = Nest.of(np.arange(len(codes)), codes, codes)
            alone = Clusters(nest, block.outcome.weights, ["level"], [0])
            exact = alone.state(block, rule, family, values._replace(unit=sds[[level]]))
            error += exact.totals(Level.VALUE)[0] - laplace.totals(Level.VALUE)[0]
        return error

    def loglikes(self) -> Any:
        check_task("model.loglikeobs()", {"crossed"})

    def scores(self) -> Any:
        check_task("model.score_obs()", {"crossed"})

    def unit_weights(self) -> Array:
        return self._block.outcome.weights
