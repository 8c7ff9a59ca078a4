"""The cluster as the unit: bags that share a normal intercept, which is integrated out."""

from __future__ import annotations

import math
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from milr_stats._support import Array
from milr_stats.frames.bags.layout import Layout
from milr_stats.likelihood.engine.blocks import Block, add_tuples
from milr_stats.likelihood.engine.derivatives import Level
from milr_stats.likelihood.engine.parameters import Values
from milr_stats.likelihood.engine.predictors import Predictors
from milr_stats.likelihood.engine.unit import Unit
from milr_stats.likelihood.families import Family
from milr_stats.likelihood.pooling import Rule
from milr_stats.likelihood.pooling.extra import Extra
from milr_stats.likelihood.units.at_nodes import CELLS, derivatives_at_nodes
from milr_stats.likelihood.units.quadrature import Curve, Grid, Mode, find_mode, integrate

# Nodes for each level, tried in turn. Two levels cost the square, and so stop earlier.
_LADDER = (5, 8, 12, 18, 28, 44, 72, 120, 200)
_MOST_NESTED = 72
# An outer cluster has settled when more nodes move its log-likelihood by less than this for each
# inner one. The finer value is kept, and is about a hundred times closer still.
_SETTLED = 1e-6
# The search stays on the first rung, where the log-likelihood is about this far out.
_SKETCH_ERROR = 1e-2
# Draws weigh whole points against each other, for which errors of 0.01 are no matter.
_DRAWING_NODES = {1: (5, 1), 2: (3, 3)}
# A node of less weight adds nothing, and may lie where the derivatives overflow.
_NEGLIGIBLE = 1e-30
# Restarts are bought with this many predictors at nodes, a few seconds' work in all.
_RESTART_WORK = 5e5
# A hasty search for the mode takes three steps of three values each.
_MODE_PASSES = 9


class Nest(NamedTuple):
    """Bags in cluster order. `inners` lays them out, and `outers` lays out the inner clusters."""

    bags: Array
    inners: Layout
    outers: Layout

    @classmethod
    def of(cls, bags: Array, outer: Array, inner: Array) -> Nest:
        """Order the bags at these positions by the numbers of their clusters."""
        order = np.lexsort((inner, outer))
        firsts = np.flatnonzero(np.diff(inner[order], prepend=-1))
        inners = Layout(np.diff(firsts, append=len(order)))
        return cls(bags[order], inners, Layout(np.bincount(outer[order][firsts])))

    def take(self, chosen: Array) -> tuple[Nest, Array]:
        """Return these outer clusters, and the positions of their inner clusters."""
        outers, at = self.outers.take(chosen)
        inners, bags = self.inners.take(at)
        return Nest(self.bags[bags], inners, outers), at


class RandomIntercepts(Unit):
    """What nested and crossed levels share. Their `names` are in the formula's order."""

    noun = "cluster"
    has_expected_information = False
    precision = 1e-7
    # A climb takes about ten steps. One that goes on is running away, where integrals are dearest.
    most_steps = 25
    #: How often the bags are evaluated for one draw, and for one step of the search.
    drawing_cost: float
    climbing_cost: float

    def __init__(self, names: list[str]) -> None:
        # Zero is a stationary point whatever the data, so the search must start away from it.
        self.extras = tuple(
            Extra(f"sd({name})", "magnitude", (0.5,), scaled=True) for name in names
        )

    def budgeted(self, layout: Layout, rule: Rule) -> Self:
        """Tell the search and the draws what a pass over these bags costs."""
        cells = layout.n_rows if rule.on_probabilities else layout.n_bags
        # Plain passes are in single precision, and ten times as quick.
        self.passes = 10 * (1 + self.drawing_cost * cells / layout.n_rows)
        # Further maxima come from instances that differ within a bag.
        smooth = rule.linear or layout.singletons
        self.most_restarts = 0 if smooth else max(_RESTART_WORK // (cells * self.climbing_cost), 2)
        return self


class Clusters(RandomIntercepts):
    """One level of random intercepts or two nested ones. The outer clusters are the units.

    A bag's frequency repeats it inside its cluster. Any factor by which a task multiplies the
    weights of a cluster's bags, as the bootstrap does, repeats the whole cluster. `depths` says,
    for each of the `names` in the formula's order, whether it is outer (0) or inner (1).
    """

    def __init__(self, nest: Nest, frequencies: Array, names: list[str], depths: list[int]) -> None:
        super().__init__(names)
        self.nest, self.frequencies, self.depths = nest, frequencies, depths
        nested = [(count, count) for count in _LADDER if count <= _MOST_NESTED]
        self.ladder = nested if len(names) == 2 else [(count, 1) for count in _LADDER]
        self.drawing_cost = _MODE_PASSES + math.prod(_DRAWING_NODES[len(names)])
        self.climbing_cost = math.prod(self.ladder[0])
        self.codes: Array = np.zeros(len(frequencies), dtype=np.intp)
        numbers = np.arange(nest.outers.n_bags)
        self.codes[nest.bags] = nest.inners.expand(nest.outers.expand(numbers))

    def sketch(self) -> Clusters | None:
        if len(self.ladder) == 1:
            return None
        rough = copy(self)
        rough.ladder, rough.precision = self.ladder[:1], _SKETCH_ERROR
        return rough

    def weights(self, of_bags: Array) -> Array:
        return np.bincount(self.codes, of_bags) / np.bincount(self.codes, self.frequencies)

    def sds(self, values: Values) -> tuple[Array, Array]:
        """Return the outer and the inner deviation, each of shape (..., 1)."""
        outer, *inner = (values.unit[..., [at]] for at in np.argsort(self.depths))
        return outer, inner[0] if inner else 0 * outer

    def block(self, whole: Block, nest: Nest) -> Block:
        """Return a nest's bags, weighted by their frequencies."""
        own = whole.take(nest.bags)
        return replace(own, outcome=own.outcome.changed(weights=self.frequencies[nest.bags]))

    def state(self, block: Block, rule: Rule, family: Family, values: Values) -> ClusterState:
        return ClusterState(self, block, rule, family, values)

    def totals_at(self, block: Block, rule: Rule, family: Family, values: Values) -> Array:
        own, outers = self.block(block, self.nest), self.nest.outers
        step, loglikes = max(1, CELLS // own.layout.n_rows), []
        for first in range(0, len(values.unit), step):
            some = Values(*(part[first : first + step] for part in values))
            curve, sds = _curve(own, self.nest.inners, rule, family, some), self.sds(some)
            mode = find_mode(curve, outers, *sds, hasty=True)
            grid = integrate(curve, outers, sds, mode, _DRAWING_NODES[len(self.depths)])
            loglikes.append(grid.loglikes)
        return np.concatenate(loglikes) @ self.weights(block.outcome.weights)


def _curve(block: Block, inners: Layout, rule: Rule, family: Family, values: Values) -> Curve:
    """Return the inner clusters' log-likelihoods as a function of their shifts."""
    layout, (logits, rule) = block.layout, Predictors.of(block, rule, family, values)
    if not rule.on_probabilities:
        logits = family.pool_values(rule, logits, layout)

    def at(shifts: Array) -> Array:
        shifts = inners.expand(shifts)[..., None, :]
        if rule.on_probabilities:
            pooled = family.pool_values(rule, logits + layout.expand(shifts), layout)
        else:
            pooled = logits + shifts
        return inners.sum(family.loglike(pooled, block.outcome, values.family) * weights)

    step, weights = max(1, CELLS // logits.size), block.outcome.weights
    return lambda shifts: np.concatenate(
        [at(shifts[first : first + step]) for first in range(0, len(shifts), step)]
    )


@dataclass(frozen=True, eq=False)
class Patch:
    """The outer clusters at the positions `places`, which settled on the same number of nodes."""

    places: Array
    nest: Nest
    grid: Grid

    @property
    def weights(self) -> Array:
        """The posterior weight of each pair of nodes, shape (Q₂, Q₁, n_inners)."""
        return self.grid.inner_weights * self.nest.outers.expand(self.grid.outer_weights)

    @property
    def nodes(self) -> Array:
        """z₁ and z₂ at each pair, shape (2, Q₂, Q₁, n_inners)."""
        outer = self.nest.outers.expand(self.grid.outer)
        return np.array(np.broadcast_arrays(outer, self.grid.inner))


class PatchScores(NamedTuple):
    """A patch's scores, and what they are made of. Parameters are on the first axis.

    `within` (P, Q₂, Q₁, n_inners) is an inner cluster's score at the nodes, less its mean given the
    outer node. `between` (P, Q₁, n_outers) is an outer one's given that node, less its `scores`.
    `information` is the posterior mean of that at the nodes.
    """

    scores: Array
    within: Array
    between: Array
    information: Array | None


class ClusterState:
    """All the clusters at given values. `doubt` is the most by which any had yet to settle."""

    def __init__(
        self, unit: Clusters, block: Block, rule: Rule, family: Family, values: Values
    ) -> None:
        self.unit, self._whole, self._model = unit, block, (rule, family, values)
        self._copies = unit.weights(block.outcome.weights)
        self._loglikes, self.doubt = np.empty(len(self._copies)), 0.0
        self.patches = list(self._settle())

    def _settle(self) -> Iterator[Patch]:
        """Give more nodes to the outer clusters whose log-likelihoods still move."""
        unit, nest, sds = self.unit, self.unit.nest, self.unit.sds(self._model[2])
        ladder, places = unit.ladder, np.arange(len(self._copies))
        curve = _curve(unit.block(self._whole, nest), nest.inners, *self._model)
        mode, last = find_mode(curve, nest.outers, *sds), np.full(len(places), np.inf)
        for count in ladder:
            grid = integrate(curve, nest.outers, sds, mode, count)
            # Rounding alone moves a huge value, such as that of a wild trial step.
            moves = np.abs(grid.loglikes - last) - 1e-12 * np.abs(grid.loglikes)
            done, last = (
                (moves < _SETTLED * nest.outers.sizes) | (count == ladder[-1]),
                grid.loglikes,
            )
            if not done.any():
                continue
            self._loglikes[places[done]] = last[done]
            self.doubt = max(self.doubt, float(moves[done].max()))
            part, at = nest.take(np.flatnonzero(done))
            own = (a[..., i] for a, i in zip(grid, (done, at, done, at, done), strict=True))
            yield Patch(places[done], part, Grid(*own))
            if done.all():
                return
            (nest, at), places, last = nest.take(np.flatnonzero(~done)), places[~done], last[~done]
            mode = Mode(mode.outer[~done], mode.inner[at], mode.information[at])
            curve = _curve(unit.block(self._whole, nest), nest.inners, *self._model)

    def moments(self, patch: Patch, level: Level = Level.SCORE) -> PatchScores:
        """Differentiate under the integral: a score is the posterior mean of the nodes'."""
        outers, grid, weights = patch.nest.outers, patch.grid, patch.weights
        nodes = patch.nodes[self.unit.depths]
        centres = (nodes * weights).sum(axis=(1, 2), keepdims=True)
        nodes = np.where(weights < _NEGLIGIBLE, centres, nodes)
        scores, information = derivatives_at_nodes(
            self.unit.block(self._whole, patch.nest),
            patch.nest.inners,
            self._model,
            nodes.reshape(len(nodes), -1, outers.n_rows),
            (weights * outers.expand(self._copies[patch.places])).reshape(-1, outers.n_rows),
            level,
        )
        scores = scores.reshape(-1, *weights.shape)
        of_inners = (scores * grid.inner_weights).sum(axis=1)
        of_outers = outers.sum(of_inners)
        means = (of_outers * grid.outer_weights).sum(axis=1)
        return PatchScores(
            means, scores - of_inners[:, None], of_outers - means[:, None], information
        )

    def _derivatives(self, patch: Patch, level: Level) -> tuple[Array, Array | None]:
        # Louis (1982): the information is its mean at the nodes, less the variance of their score.
        found, copies = self.moments(patch, level), self._copies[patch.places]
        if (information := found.information) is not None:
            for deviations, weights in (
                (found.within, patch.weights * patch.nest.outers.expand(copies)),
                (found.between, patch.grid.outer_weights * copies),
            ):
                flat = deviations.reshape(len(deviations), -1)
                information = information - (flat * weights.ravel()) @ flat.T
        return found.scores @ copies, information

    def totals(self, level: Level) -> tuple[Any, ...]:
        value = float(self._loglikes @ self._copies)
        if level == Level.VALUE:
            return value, None, None, None
        score, observed = add_tuples(self._derivatives(patch, level) for patch in self.patches)
        if observed is None:
            return value, score, None, None
        if not np.isfinite(observed).all():
            return -np.inf, score, observed, observed
        return value, score, made_positive(observed), observed if level > Level.EXPECTED else None

    def loglikes(self) -> Array:
        return self._loglikes

    def scores(self) -> Array:
        order = np.concatenate([patch.places for patch in self.patches]).argsort()
        return np.hstack([self.moments(patch).scores for patch in self.patches]).T[order]

    def unit_weights(self) -> Array:
        return self._copies


def made_positive(matrix: Array) -> Array:
    """Turn any negative curvature over, in units that do not depend on the columns'."""
    scale = np.sqrt(np.abs(np.diag(matrix))) + 1e-150
    spectrum, axes = np.linalg.eigh(matrix / scale / scale[:, None])
    return (axes * np.abs(spectrum)) @ axes.T * scale * scale[:, None]
