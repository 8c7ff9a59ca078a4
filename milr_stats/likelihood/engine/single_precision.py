"""The log-likelihood at many points, several times faster and good to about 1e-3: for samplers.

Rules and families run unchanged. They are handed float32 logits whose memory has the batch as its
last axis, so that a sum within bags is one sparse product.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise

import numpy as np
from scipy import sparse

from milr_stats._support import Array
from milr_stats.frames.bags.layout import Layout
from milr_stats.likelihood.engine.blocks import Block, Blocks
from milr_stats.likelihood.engine.likelihood import Likelihood
from milr_stats.likelihood.engine.parameters import Values
from milr_stats.likelihood.engine.predictors import Designs, Predictors
from milr_stats.likelihood.engine.products import Matrix
from milr_stats.likelihood.engine.threads import map_in_order
from milr_stats.likelihood.families import Family
from milr_stats.likelihood.pooling import Rule

# Instance logits that are held at a time, and the narrowest batch that fills vector registers.
_CELLS, _NARROWEST = 130_000, 16
# Between the last two, a sum of exponentials loses nothing that matters by clipping at the first.
_REACH, _SMALLEST, _LARGEST = 85, 1e-28, 1e36


class _BatchLayout(Layout):
    """A layout whose sums are quick for batches, shape (M, K, n_rows)."""

    @cached_property
    def _summing(self) -> sparse.csr_array:
        return self.membership.astype(np.float32)

    @cached_property
    def pieces(self) -> list[tuple[Layout, slice]]:
        """Runs of whole bags, with their rows, in which the narrowest batch stays in the cache."""
        marks = np.linspace(0, self.n_rows, 1 + -(-self.n_rows * _NARROWEST // _CELLS))
        runs = (self.between(*run) for run in pairwise(np.unique(self.bounds.searchsorted(marks))))
        return [(_BatchLayout(run.sizes, run.counts), rows) for run, rows in runs]

    def counted(self, values: Array) -> Array:
        return values if self.counts is None else values * self.counts.astype(values.dtype)

    def sum(self, values: Array) -> Array:
        if self.singletons or values.ndim == 1:
            return super().sum(values)
        totals = self._summing @ values.T.reshape(self.n_rows, -1)
        return totals.reshape(self.n_bags, *values.T.shape[1:]).T

    def log_total(self, values: Array) -> Array:
        # Subtracting each bag's maximum would cost more than all the rest, and is seldom needed.
        totals = self.sum(self.counted(_exp(values)))
        logs = np.log(totals)
        if not _SMALLEST < totals.min() <= totals.max() < _LARGEST:
            unsafe = ~((totals > _SMALLEST) & (totals < _LARGEST)).all(axis=(1, 2))
            values = np.ascontiguousarray(values[unsafe])
            top = self.max(values)
            terms = _exp(values - self.expand(np.nan_to_num(top)))
            logs[unsafe] = top + np.log(super().sum(self.counted(terms)))
        return logs


def _exp(values: Array) -> Array:
    """An exponential that underflows takes ten times as long, so the arguments are clipped."""
    clipped = values.clip(-_REACH, _REACH)
    return np.exp(clipped, out=clipped)


def _product(coefficients: Array, design: Matrix) -> Array:
    """Return the predictors (M, K, n_rows), with the batch last in memory."""
    count, n_logits, width = coefficients.shape
    batch = np.ascontiguousarray(coefficients.T.reshape(width, n_logits * count))
    return (design @ batch).reshape(-1, n_logits, count).T


@dataclass(frozen=True, eq=False)
class _Model:
    """What travels to the blocks. An `intercept` is added after pooling, to keep its digits."""

    rule: Rule
    family: Family
    intercept: int | None
    level: float
    threaded: bool

    def each(self, task: Callable[[Array, Array], Array], block: Block, values: Values) -> Array:
        """Apply `task` to the batch in parts: their bag logits (m, K, n_bags), and their extras."""
        count, n_logits, _ = values.coefficients.shape
        coefficients, added = values.coefficients.astype(np.float32), np.zeros((count, 1, 1), "f")
        if self.intercept is not None:
            added = self.level * values.coefficients[..., [self.intercept]]
            added = added.astype(np.float32 if self.family.categorical else float)
            coefficients[..., self.intercept] = 0
        assert isinstance(block.layout, _BatchLayout)
        pieces = [block.part(run, rows, slice(0)) for run, rows in block.layout.pieces]
        cells = n_logits * max(block.layout.n_bags, *(piece.layout.n_rows for piece in pieces))
        step = max(_CELLS // cells, min(_NARROWEST, 1 + 40 * _CELLS // cells))
        narrow = values._replace(coefficients=coefficients, rule=values.rule.astype(np.float32))

        def of_part(first: int) -> Array:
            some, pooled = slice(first, first + step), []
            batch = Values(*(part[some] for part in narrow))
            with np.errstate(all="ignore"):
                for piece in pieces:
                    designs = Designs.of(piece, self.rule, piece.rows)
                    logits, rule = Predictors.of(
                        piece, self.rule, self.family, batch, designs, _product
                    )
                    pooled.append(self.family.pool_values(rule, logits, piece.layout))
                joined = np.add(np.concatenate(pooled, axis=-1), added[some], order="C")
                return task(joined, batch.family)

        parts = map_in_order(of_part, range(0, count, step), self.threaded)
        return np.concatenate(list(parts), dtype=float)

    def totals(self, values: Values, block: Block) -> tuple[Array]:
        def total(logits: Array, extra: Array) -> Array:
            extra = extra.astype(logits.dtype)
            return block.outcome.total(self.family.loglike(logits, block.outcome, extra))

        return (self.each(total, block, values),)

    def sums(self, values: Values, block: Block) -> tuple[Array, int]:
        sums = self.each(lambda logits, _: logits.sum(axis=-1, dtype=float), block, values)
        return sums, block.layout.n_bags


@dataclass(frozen=True, eq=False)
class SinglePrecision:
    """A likelihood's batched values. It holds a copy of the design, of half the size."""

    likelihood: Likelihood

    @cached_property
    def _model(self) -> _Model:
        likelihood, basis = self.likelihood, self.likelihood.basis
        intercept = None if likelihood.rule.on_probabilities else basis.intercept
        threaded = likelihood.is_one_long_block
        return _Model(likelihood.rule, likelihood.family, intercept, basis.level, threaded)

    @cached_property
    def _blocks(self) -> Blocks:
        # glibc returns freed temporaries to the system, and faults them in again, until it has seen
        # a larger array freed. This one is never touched. Without it, a widened `NoisyOr` fit of
        # 60 bags of 30 makes 65,000 page faults for 1,200, and takes twice as long.
        np.empty(30_000_000, np.uint8)
        return self.likelihood.summands.transform(_single)

    def values(self, thetas: Array) -> Array:
        """Return the log-likelihood at each row of `thetas`; −∞ if impossible or out of bounds."""
        likelihood, parameters = self.likelihood, self.likelihood.parameters
        if likelihood.unit.codes is None:
            (totals,) = self._blocks.sum(partial(self._model.totals, parameters.values(thetas)))
        else:
            totals = likelihood.values(thetas)
        inside = (np.abs(thetas) <= parameters.bounds).all(axis=1)
        return np.where(inside & np.isfinite(totals), totals, -np.inf)

    def levels(self, thetas: Array) -> Array:
        """Return the logit (M, K) that equal instances need to give the bags' mean logit."""
        likelihood = self.likelihood
        sums, count = self._blocks.sum(
            partial(self._model.sums, likelihood.parameters.values(thetas))
        )
        with np.errstate(all="ignore"):
            size = likelihood.moments.mean_size
            levels = likelihood.family.common_logit(likelihood.rule, sums / count, size)
        return np.where(np.isfinite(levels), levels, 0)


def _single(block: Block) -> Block:
    layout = _BatchLayout(block.layout.sizes, block.layout.counts)
    own = None if block.rule_rows is None else block.rule_rows.astype(np.float32)
    rows = block.design().astype(np.float32)
    return replace(block, rows=rows, layout=layout, shift=None, rule_rows=own)
