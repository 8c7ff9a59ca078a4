"""The likelihood of all the bags, in the solvers' coordinates."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from milr_stats._support import Array
from milr_stats.bags.layout import Layout
from milr_stats.engine.basis import Basis
from milr_stats.engine.blocks import Block, Blocks, LocalBlocks
from milr_stats.engine.derivatives import BlockState, Level
from milr_stats.engine.moments import Moments, measure
from milr_stats.engine.products import Copies, cross_product, dense
from milr_stats.families.outcome import Outcome
from milr_stats.pooling import Rule

# A design up to this many cells is centred once; a larger one on use, and only if it must be.
_COPY_CELLS = 1_000_000
_OFF_CENTRE = 3


class Point(NamedTuple):
    """A value with as many derivatives as were asked for; the others are None."""

    value: float
    score: Any = None
    expected: Any = None
    observed: Any = None


@dataclass(frozen=True, eq=False)
class Likelihood:
    """Blocks of bags under a rule. `moments` describes the data that it was first built on."""

    blocks: Blocks
    rule: Rule
    basis: Basis
    moments: Moments

    @classmethod
    def of(cls, blocks: Blocks, rule: Rule, n_logits: int, centre: bool = True) -> Likelihood:
        """Measure the blocks and choose coordinates. Sparse designs need `centre=False`."""
        moments = measure(blocks, n_logits)
        intercept, shift = moments.intercept, np.zeros_like(moments.mean)
        small = moments.n_rows * len(shift) <= _COPY_CELLS
        far = (np.abs(moments.mean) > _OFF_CENTRE * moments.sd) & (moments.sd > 0)
        if intercept is not None and centre and (small or far.any()):
            shift = np.where(np.arange(len(shift)) == intercept, 0, moments.mean)
        level = 1.0 if intercept is None else float(moments.mean[intercept])
        return cls.in_basis(blocks, rule, Basis(moments.reach, shift, intercept, level), moments)

    @classmethod
    def in_basis(cls, blocks: Blocks, rule: Rule, basis: Basis, moments: Moments) -> Likelihood:
        """Put blocks of the user's rows in coordinates that were chosen before."""
        if basis.shift.any():
            small = moments.n_rows * len(basis.shift) <= _COPY_CELLS
            blocks = blocks.transform(partial(_shifted, shift=basis.shift, copy=small))
        return cls(blocks, rule, basis, moments)

    @classmethod
    def in_memory(cls, whole: Block, rule: Rule, n_logits: int) -> Likelihood:
        blocks = LocalBlocks.split(whole, n_logits)
        return cls.of(blocks, rule, n_logits, centre=isinstance(whole.rows, np.ndarray))

    @property
    def n_logits(self) -> int:
        return len(self.moments.class_totals) - 1

    @property
    def n_params(self) -> int:
        return self.n_logits * len(self.basis.scale)

    @property
    def is_linear(self) -> bool:
        """Whether the bag logits are linear in the coefficients."""
        return self.rule.linear or self.moments.n_rows == self.moments.n_bags

    @cached_property
    def scale(self) -> Array:
        return np.tile(self.basis.scale, self.n_logits)

    @cached_property
    def is_slope(self) -> Array:
        """Marks the parameters other than intercepts."""
        return np.tile(np.arange(len(self.basis.scale)) != self.basis.intercept, self.n_logits)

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
        value, score, *matrices = self.sum(theta, partial(BlockState.totals, level=level))
        if score is None:
            return Point(float(value))
        scale = self.scale
        scaled = (
            None if matrix is None else matrix / scale / scale[:, None] for matrix in matrices
        )
        return Point(float(value), score / scale, *scaled)

    def evaluate_some(self, theta: Array, active: Array, level: Level) -> Point:
        """Evaluate with derivatives in the `active` parameters only. The others must be zero."""
        by_class = theta.reshape(self.n_logits, -1)
        classes, columns = np.divmod(active, by_class.shape[1])
        used, places = np.unique(columns, return_inverse=True)
        point = self.with_columns(used).evaluate(by_class[:, used].ravel(), level)
        inside = classes * len(used) + places
        matrices = (None if m is None else m[np.ix_(inside, inside)] for m in point[2:])
        return Point(point.value, point.score[inside], *matrices)

    def sum(self, theta: Array, task: Callable[[BlockState], tuple[Any, ...]]) -> tuple[Any, ...]:
        """Add a task's results over the blocks at `theta`."""
        return self.summands.sum(self._at(theta, task))

    def per_bag(self, theta: Array, task: Callable[[BlockState], Array]) -> Array:
        """Join a task's results, whose first axis counts bags."""
        return np.concatenate(self.summands.map(self._at(theta, task)))

    def _at(self, theta: Array, task: Callable[[BlockState], Any]) -> Callable[[Block], Any]:
        return partial(_run, task, self.rule, self.basis.coefficients(theta))

    def bag_logits(self, theta: Array) -> Array:
        """Return the bag logits, shape (K, n_bags)."""
        return self.per_bag(theta, lambda state: state.pooled.logits.T).T

    def loglikes(self, theta: Array) -> Array:
        """Return the log-likelihood of one copy of each bag."""
        return self.per_bag(theta, lambda state: state.terms.loglike)

    def scores(self, theta: Array) -> Array:
        """Return the score of one copy of each bag, shape (n_bags, n_params)."""
        return self.per_bag(theta, lambda s: dense(s.combined(s.terms.residual))) / self.scale

    def null_start(self) -> Array:
        """Return zero slopes, with intercepts that give about the observed class shares."""
        moments, basis = self.moments, self.basis
        theta = np.zeros((self.n_logits, len(basis.scale)))
        if basis.intercept is not None:
            totals = moments.class_totals + 0.5
            logits = self.rule.common_logit(np.log(totals[1:] / totals[0]), moments.mean_size)
            theta[:, basis.intercept] = (logits - moments.offset_mean) * np.sign(basis.level)
        return theta.ravel()

    def with_outcome(self, **per_bag: Array) -> Likelihood:
        """Return the likelihood under other `weights` or `labels`, sharing the rows."""

        def changed(block: Block) -> Block:
            parts = {name: values[block.bags] for name, values in per_bag.items()}
            return replace(block, outcome=replace(block.outcome, **parts))

        return replace(self, blocks=self.blocks.transform(changed))

    def with_columns(self, columns: Array) -> Likelihood:
        """Return the likelihood of some columns, fit for `evaluate` only."""
        basis = Basis(self.basis.scale[columns], self.basis.shift[columns])
        blocks = self.summands.transform(partial(_columns, columns=columns))
        return replace(self, blocks=blocks, basis=basis)

    def copies(self, weights: Array) -> Likelihood:
        """Return a sum of copies, each with a row of `weights` and parameters of its own.

        Within a class, the parameters go copy by copy. It is fit for values and scores only.
        """
        scale = np.tile(self.basis.scale, len(weights))
        blocks = self.summands.transform(partial(_copies, weights=weights))
        return replace(self, blocks=blocks, basis=Basis(scale, np.zeros_like(scale)))

    def intercept_only(self) -> Likelihood:
        """Return the null model: the same rule, offset, weights and assay."""
        ones = self.blocks.transform(_ones, keep=True)
        return Likelihood.of(ones, self.rule, self.n_logits, centre=False)

    def of_instances(self) -> Likelihood:
        """Return the likelihood with each instance as a bag, fit for prediction only."""
        return replace(self, blocks=self.blocks.transform(Block.singly))


def _run(task: Callable[[BlockState], Any], rule: Rule, coefficients: Array, block: Block) -> Any:
    # A trial step may overflow; the line search sees the value and steps back.
    with np.errstate(all="ignore"):
        return task(BlockState(block, rule, coefficients))


def _shifted(block: Block, shift: Array, copy: bool) -> Block:
    lazy = replace(block, shift=shift)
    return replace(block, rows=lazy.design()) if copy else lazy


def _columns(block: Block, columns: Array) -> Block:
    rows = block.rows
    rows = rows.take(columns, axis=1) if isinstance(rows, np.ndarray) else rows[:, columns]
    return replace(
        block, rows=rows if block.shift is None else rows - block.shift[columns], shift=None
    )


def _copies(block: Block, weights: Array) -> Block:
    return Block(
        Copies(block.design(), len(weights)),
        Layout(np.tile(block.layout.sizes, len(weights))),
        Outcome.joined([replace(block.outcome, weights=row[block.bags]) for row in weights]),
        None if block.offset is None else np.tile(block.offset, len(weights)),
    )


def _ones(block: Block) -> Block:
    return replace(block, rows=np.ones((block.layout.n_rows, 1)), shift=None)


def _gram(block: Block) -> tuple[Array, float]:
    design, weights = block.design(), block.outcome.weights
    if (weights == 1).all():
        return dense(design.T @ design), block.layout.n_rows
    return cross_product(design, block.layout.expand(weights)), float(weights @ block.layout.sizes)
