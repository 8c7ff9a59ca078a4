"""The likelihood of all the bags, in the solvers' coordinates."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np

from milr_stats._support import Array
from milr_stats.frames.bags.layout import Layout
from milr_stats.likelihood.engine.basis import Basis
from milr_stats.likelihood.engine.batched import block_totals
from milr_stats.likelihood.engine.blocks import Block, Blocks, LocalBlocks
from milr_stats.likelihood.engine.bulk import centre_and_scale
from milr_stats.likelihood.engine.derivatives import BlockState, Level
from milr_stats.likelihood.engine.moments import Moments, measure
from milr_stats.likelihood.engine.parameters import Parameters
from milr_stats.likelihood.engine.products import Copies, InPlace, cross_product, dense
from milr_stats.likelihood.engine.unit import BAGS, Unit, UnitState
from milr_stats.likelihood.families import Family, Outcome
from milr_stats.likelihood.pooling import Rule
from milr_stats.likelihood.pooling.sized import as_means

# A design up to this many cells is centred once; a larger one on use, and only if it must be.
_COPY_CELLS = 1_000_000
_OFF_CENTRE, _FAR_OFF_CENTRE = 3, 30
# With fewer rows in a pass, threads mostly wait for the interpreter.
_LONG_ROWS = 100_000
# The curvature that holds an extra at its bound: a slope of one there moves it 1e-4 past.
_WALL = 1e4
# Of a standardised slope, as in Gelman et al. (2008). An intercept gets four times as much.
_PRIOR_SD = 2.5


class Point(NamedTuple):
    """A value with as many derivatives as were asked for; the others are None."""

    value: float
    score: Any = None
    expected: Any = None
    observed: Any = None

    def less_quadratic(self, strength: Array, distance: Array) -> Point:
        """Subtract ½ Σ strength × distance², where the distance moves with the parameters."""
        pull = strength * distance
        return Point(
            self.value - float(pull @ distance) / 2,
            None if self.score is None else self.score - pull,
            *(None if matrix is None else matrix + np.diag(strength) for matrix in self[2:]),
        )


@dataclass(frozen=True, eq=False)
class Likelihood:
    """Blocks of bags under a model. `moments` describes the data that it was first built on."""

    blocks: Blocks
    rule: Rule
    family: Family
    basis: Basis
    moments: Moments
    unit: Unit = BAGS

    @classmethod
    def of(
        cls, blocks: Blocks, rule: Rule, family: Family, unit: Unit = BAGS, centre: bool = True
    ) -> Likelihood:
        """Measure the blocks and choose coordinates. Sparse designs need `centre=False`."""
        moments = measure(blocks, family)
        intercept, shift = moments.intercept, np.zeros_like(moments.mean)
        small = moments.n_rows * len(shift) <= _COPY_CELLS
        mean, scale = centre_and_scale(blocks, moments)
        far = (np.abs(mean) > _OFF_CENTRE * np.minimum(moments.sd, scale)) & (moments.sd > 0)
        absorbed = intercept is not None or not family.takes_intercept
        if absorbed and centre and (small or far.any()):
            shift = np.where(np.arange(len(shift)) == intercept, 0, mean)
        level = 1.0 if intercept is None else float(moments.mean[intercept])
        basis = Basis(scale, shift, intercept, level, moments.reach / scale)
        return cls(blocks, rule, family.fitted_to(moments.response), basis, moments, unit).on(
            blocks
        )

    @classmethod
    def in_memory(cls, whole: Block, rule: Rule, family: Family, unit: Unit = BAGS) -> Likelihood:
        blocks = LocalBlocks.split(whole, family.n_logits, is_divisible(family, unit))
        return cls.of(blocks, rule, family, unit, centre=isinstance(whole.rows, np.ndarray))

    def on(self, blocks: Blocks) -> Likelihood:
        """Return the likelihood of blocks of the user's rows, in these coordinates."""
        if self.basis.shift.any():
            small = self.moments.n_rows * len(self.basis.shift) <= _COPY_CELLS
            blocks = blocks.transform(partial(_shifted, shift=self.basis.shift, copy=small))
        return replace(self, blocks=blocks)

    @cached_property
    def parameters(self) -> Parameters:
        family, extras = self.family, (self.rule.extras, self.unit.extras)
        return Parameters(self.basis, family.n_logits, family.extras, *extras, family.size_of_logit)

    @property
    def n_logits(self) -> int:
        return self.family.n_logits

    @property
    def n_params(self) -> int:
        return len(self.parameters)

    @property
    def scale(self) -> Array:
        return self.parameters.scale

    @property
    def is_slope(self) -> Array:
        return self.parameters.is_slope

    @property
    def is_linear(self) -> bool:
        """Whether the bags' predictors are linear in the coefficients."""
        single = self.moments.n_instances == self.moments.n_bags
        return self.rule.linear or single or not self.parameters.n_coefficients

    @property
    def is_divisible(self) -> bool:
        return is_divisible(self.family, self.unit)

    @property
    def is_one_long_block(self) -> bool:
        """Whether the family keeps so many rows together that threads should each take a pass."""
        return not self.family.additive and self.moments.n_rows > _LONG_ROWS

    @cached_property
    def is_concave(self) -> bool:
        if not self.is_linear or self.unit.codes is not None:
            return False
        return all(self.blocks.map(partial(_is_concave, self.family)))

    @cached_property
    def summands(self) -> Blocks:
        """The blocks that are summed: a linear rule needs only the bags' mean rows."""
        linear = self.rule.linear
        return self.blocks.transform(Block.mean_rows, keep=True) if linear else self.blocks

    @cached_property
    def gram(self) -> Array:
        """The mean outer product of the scaled rows of `summands`."""
        total, mass = self.summands.sum(_gram)
        return total / mass / np.outer(self.basis.scale, self.basis.scale)

    def evaluate(self, theta: Array, level: Level) -> Point:
        task = self._at(theta, methodcaller("totals", level), self.unit)
        return self.point(theta, *self.summands.sum(task))

    def point(self, theta: Array, value: float, score: Any, *matrices: Any) -> Point:
        """Turn the sum of the blocks' `totals` into a point in `theta`."""
        scale = self.scale
        scaled = (
            None if matrix is None else matrix / scale / scale[:, None] for matrix in matrices
        )
        point = Point(float(value), None if score is None else score / scale, *scaled)
        if not self.parameters.extras:
            return point
        past = self._past_bounds(theta)
        return point.less_quadratic(_WALL * (past != 0), past) if past.any() else point

    def _past_bounds(self, theta: Array) -> Array:
        return theta - np.clip(theta, -self.parameters.bounds, self.parameters.bounds)

    def values(self, thetas: Array) -> Array:
        """Return the log-likelihood at each row of `thetas`; −∞ where it is impossible."""
        model = self.rule, self.family, self.unit, self.parameters.values(thetas)
        (totals,) = self.summands.sum(partial(_batch, model))
        totals = totals - _WALL / 2 * (self._past_bounds(thetas) ** 2).sum(axis=1)
        return np.where(np.isnan(totals), -np.inf, totals)

    def profiled(self, value: Any) -> Any:
        """Turn values of the log-likelihood into ones with an estimated dispersion maximised out.

        Their differences are what tests and intervals compare. The form, −n/2 × log(deviance), is
        exact for a Gaussian response. Other values come back as they are.
        """
        if self.family.dispersion is None or self.unit.codes is not None:
            return value
        return -self.moments.nobs / 2 * np.log(np.maximum(self.deviance(value), 1e-300))

    def deviance(self, value: Any) -> Any:
        """Return the deviance of one of statsmodels' families, at values of the log-likelihood."""
        return 2 * (self.family.dispersion or 1) * (self._saturated - value)

    @cached_property
    def _saturated(self) -> float:
        return float(self.blocks.sum(partial(_saturated, self.family))[0])

    def evaluate_some(self, theta: Array, active: Array, level: Level) -> Point:
        """Evaluate with derivatives in the `active` parameters only. Other coefficients are 0."""
        end, width = self.parameters.n_coefficients, len(self.basis.scale)
        used = np.unique(active[active < end] % width) if (active < end).any() else np.arange(1)
        kept = np.flatnonzero(self.parameters.each(np.isin(np.arange(width), used), True))
        point = (self if len(used) == width else self.with_columns(used)).evaluate(
            theta[kept], level
        )
        inside = np.searchsorted(kept, active)
        matrices = (None if m is None else m[np.ix_(inside, inside)] for m in point[2:])
        return Point(point.value, point.score[inside], *matrices)

    def sum(self, theta: Array, task: Callable[[BlockState], tuple[Any, ...]]) -> tuple[Any, ...]:
        """Add a task's results over the blocks at `theta`, each bag standing alone."""
        return self.summands.sum(self._at(theta, task, BAGS))

    def per_bag(self, theta: Array, task: Callable[[BlockState], Array]) -> Array:
        """Join a task's results, whose first axis counts bags."""
        return np.concatenate(self.summands.map(self._at(theta, task, BAGS)))

    def per_unit(self, theta: Array, task: Callable[[UnitState], Any]) -> list[Any]:
        """Return a task's result for the units of each block."""
        return self.summands.map(self._at(theta, task, self.unit))

    def _at(self, theta: Array, task: Callable[[Any], Any], unit: Unit) -> Callable[[Block], Any]:
        return partial(_run, task, unit, (self.rule, self.family, self.parameters.values(theta)))

    def bag_logits(self, theta: Array) -> Array:
        """Return the bag logits, shape (K, n_bags)."""
        return self.per_bag(theta, lambda state: state.pooled.logits.T).T

    def loglikes(self, theta: Array) -> Array:
        """Return the log-likelihood of one copy of each unit."""
        return np.concatenate(self.per_unit(theta, methodcaller("loglikes")))

    def scores(self, theta: Array) -> Array:
        """Return the score of one copy of each unit, shape (n_units, n_params)."""
        return np.concatenate(self.per_unit(theta, lambda s: dense(s.scores()))) / self.scale

    def null_start(self, turn: int = 0) -> Array:
        """Return zero slopes, with intercepts that give about the observed responses.

        Each extra is at its start of this `turn`, or at its first if it has too few.
        """
        moments, basis, family = self.moments, self.basis, self.family
        theta = np.zeros((self.n_logits, len(basis.scale)))
        logits = family.common_logit(self.rule, family.start(moments.response), moments.mean_size)
        logits = logits - moments.offset_mean / family.size_of_logit
        if basis.intercept is not None:
            theta[:, basis.intercept] = logits * np.sign(basis.level)
        extras = [
            extra.starts[turn if turn < len(extra.starts) else 0] - extra.location * logits[0]
            for extra in self.parameters.extras
        ]
        return np.append(theta, extras)

    def prior(self) -> tuple[Array, Array]:
        """Return the mean and standard deviation, in `theta`, of a vague normal prior."""
        sd = np.minimum(self.moments.sd, self.basis.scale)
        slopes = _PRIOR_SD * self.basis.scale / np.where(sd > 0, sd, self.basis.scale / 4)
        extras = [extra.prior_sd * (4 if extra.location else 1) for extra in self.parameters.extras]
        parameters = self.parameters
        # Log size is not centred, so the intercept must be free to offset its coefficient.
        rises = parameters.each(0 * sd, extras) / parameters.scale * np.log(self.moments.mean_size)
        is_level = parameters.each(sd == 0, [extra.location for extra in parameters.extras])
        offset = is_level * rises[parameters.is_of_size].max(initial=0)
        return self.null_start(), parameters.each(slopes, extras) + offset

    def with_outcome(self, **per_bag: Array) -> Likelihood:
        """Return the likelihood under other `weights`, `labels` or columns, sharing the rows."""
        return replace(self, blocks=self.blocks.transform(partial(_with_outcome, per_bag)))

    def with_columns(self, columns: Array) -> Likelihood:
        """Return the likelihood of some columns, fit for `evaluate` only."""
        tail = np.broadcast_to(self.basis.tail, len(self.basis.scale))[columns]
        basis = Basis(self.basis.scale[columns], self.basis.shift[columns], tail=tail)
        blocks = self.summands.transform(partial(_columns, columns, self.rule.has_design))
        return replace(self, blocks=blocks, basis=basis)

    def in_place(self) -> Likelihood:
        """Return a likelihood of dense rows that copies none. It is fit for values and scores only.

        With float32 rows it has their precision, unless centring them would cost too much of it.
        """
        if (np.abs(self.basis.shift) > _FAR_OFF_CENTRE * self.basis.scale).any():
            return self
        return replace(self, blocks=self.blocks.transform(_in_place))

    def copies(self, weights: Array) -> Likelihood:
        """Return a sum of copies, each with a row of `weights` and coefficients of its own.

        Within a class, they go copy by copy. It is fit for values and scores only.
        """
        scale = np.tile(self.basis.scale, len(weights))
        blocks = self.summands.transform(partial(_copies, weights, self.family.additive))
        return replace(self, blocks=blocks, basis=Basis(scale, np.zeros_like(scale)))

    def intercept_only(self) -> Likelihood:
        """Return the null model: the same rule, offset, weights, assay and units.

        A family that takes no intercept gets a column of zeros, whose coefficient is idle.
        """
        task = partial(_constant, float(self.family.takes_intercept), self.unit.codes is None)
        blocks = self.blocks.transform(task, keep=True)
        if isinstance(blocks, LocalBlocks) and len(blocks.blocks) > 1:
            whole = Block.joined(blocks.blocks)
            whole = _tallied(whole) if self.family.categorical else whole
            blocks = LocalBlocks.split(whole, self.n_logits)
        # Equal instances say nothing of a rule's parameters, so the null model takes their mean.
        rule = as_means(self.rule) if self.rule.extras else self.rule
        null = Likelihood.of(blocks, rule, self.family, self.unit, False)
        return replace(null, family=self.family)

    def of_instances(self) -> Likelihood:
        """Return the likelihood with each instance as a bag, fit for prediction only."""
        return replace(self, blocks=self.blocks.transform(Block.singly))


def is_divisible(family: Family, unit: Unit) -> bool:
    """Whether the log-likelihood is the sum of those of any parts into which the bags are cut."""
    return family.additive and unit.codes is None


def _run(task: Callable[[Any], Any], unit: Unit, model: tuple[Any, ...], block: Block) -> Any:
    # A trial step may overflow; the line search sees the value and steps back.
    with np.errstate(all="ignore"):
        return task(unit.state(block, *model))


def _batch(model: tuple[Any, ...], block: Block) -> tuple[Array]:
    with np.errstate(all="ignore"):
        return (block_totals(block, *model),)


def _is_concave(family: Family, block: Block) -> bool:
    return family.is_concave(block.outcome)


def _saturated(family: Any, block: Block) -> tuple[Array]:
    return (block.outcome.total(family.saturated(block.outcome)),)


def _with_outcome(per_bag: dict[str, Array], block: Block) -> Block:
    parts = {name: values[block.bags] for name, values in per_bag.items()}
    return replace(block, outcome=block.outcome.changed(**parts))


def _shifted(block: Block, shift: Array, copy: bool) -> Block:
    lazy = replace(block, shift=shift)
    return replace(block, rows=lazy.design()) if copy else lazy


def _columns(columns: Array, rule_reads: bool, block: Block) -> Block:
    if rule_reads and block.rule_rows is None:
        block = replace(block, rule_rows=block.rows)
    rows = block.rows
    rows = rows.take(columns, axis=1) if isinstance(rows, np.ndarray) else rows[:, columns]
    if block.shift is None:
        return replace(block, rows=rows)
    return replace(block, rows=rows - block.shift[columns], shift=None)


def _in_place(block: Block) -> Block:
    shift = np.zeros(block.rows.shape[1]) if block.shift is None else block.shift
    return replace(block, rows=InPlace(block.rows, shift), shift=None)


def _copies(weights: Array, additive: bool, block: Block) -> Block:
    outcomes = [block.outcome.changed(weights=row[block.bags]) for row in weights]
    if not additive:
        # Each copy has risk sets of its own.
        strata = block.outcome.columns.get("strata", np.zeros(block.layout.n_bags)).astype(np.intp)
        outcomes = [o.changed(strata=strata * len(weights) + at) for at, o in enumerate(outcomes)]
    return Block(
        Copies(block.design(), len(weights)),
        Layout.joined([block.layout] * len(weights)),
        Outcome.joined(outcomes),
        None if block.offset is None else np.tile(block.offset, len(weights)),
    )


def _constant(level: float, may_merge: bool, block: Block) -> Block:
    layout = block.layout
    if may_merge and block.offset is None and not layout.singletons:
        # A bag's rows are now all alike, so one with a count does for them.
        layout = Layout(np.ones_like(layout.sizes), layout.instances.astype(float))
    rows = np.full((layout.n_rows, 1), level)
    return replace(block, rows=rows, layout=layout, shift=None, rule_rows=None)


def _tallied(null: Block) -> Block:
    """Merge a null model's bags of one class and size, if nothing else tells them apart."""
    layout, outcome = null.layout, null.outcome
    if not layout.singletons or null.offset is not None or outcome.columns:
        return null
    kinds = layout.instances * (outcome.labels.max() + 2) + outcome.labels
    _, first, kind = np.unique(kinds, return_index=True, return_inverse=True)
    merged = null.take(first)
    return replace(
        merged, outcome=merged.outcome.changed(weights=np.bincount(kind, outcome.weights))
    )


def _gram(block: Block) -> tuple[Array, float]:
    design, weights = block.design(), block.row_weights()
    plain = isinstance(design, np.ndarray) and (weights == 1).all()
    total = np.dot(design.T, design) if plain else cross_product(design, weights)
    return total, float(weights.sum())
