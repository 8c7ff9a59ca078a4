"""Cache-sized blocks of whole bags. Everything that the engine computes adds over them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import pairwise
from typing import Any, Protocol

import numpy as np

from milr_stats._support import Array
from milr_stats.frames.bags.layout import Layout
from milr_stats.likelihood.engine.products import Matrix, bag_sums, dense, stacked
from milr_stats.likelihood.engine.progress import count_pass
from milr_stats.likelihood.engine.threads import map_in_order
from milr_stats.likelihood.families.outcome import Outcome

_DENSE_ROWS = 16_384
_SPARSE_ROWS = 65_536
# Dense rows past this are far larger than the cache, and are cut into blocks that fit it.
_LARGE_CELLS, _BLOCK_CELLS = 10_000_000, 800_000
# Enough rows to whiten the columns by, for each column.
_ROWS_PER_COLUMN = 10
# A bag of this many times the median size would cost a subsample more than it tells.
_OUTSIZE = 1000
# A lighter pass is over before threads have repaid their start.
_THREADED_WORK = 2e8


@dataclass(frozen=True, eq=False)
class Block:
    """Adjacent bags with their rows.

    `offset` is (1 or K, n_rows). `shift` is subtracted from the rows on use, so that a large
    design is centred without a copy. `first` is the position of the first bag among all.
    `rule_rows` is the design of a rule that has one of its own.
    """

    rows: Matrix
    layout: Layout
    outcome: Outcome
    offset: Array | None = None
    shift: Array | None = None
    first: int = 0
    rule_rows: Matrix | None = None

    @classmethod
    def of(cls, sample: Any) -> Block:
        """Return all the bags of a `Sample`."""
        columns, layout, offset = sample.columns, sample.grouping.layout, sample.offset
        if "counts" in columns:
            layout = Layout(layout.sizes, columns["counts"].astype(float))
        if "exposure" in columns:
            offset = np.log(columns["exposure"])[None] + (0 if offset is None else offset)
        per_bag = {
            name: getattr(values, "codes", values)
            for name, values in columns.items()
            if values.shape == (layout.n_bags,)
        }
        outcome = Outcome(sample.labels, sample.weights, per_bag)
        if not sample.n_rule_columns:
            return cls(sample.exog, layout, outcome, offset)
        own = sample.exog[:, -sample.n_rule_columns :]
        # Only differences within a bag matter. Those from the point of its range that is nearest
        # zero keep the digits of a calendar year, and of small values beside an extreme one.
        own = own - layout.expand(np.clip(0, -layout.max(-own.T), layout.max(own.T))).T
        return cls(sample.model_rows, layout, outcome, offset, rule_rows=own)

    @classmethod
    def joined(cls, parts: list[Block]) -> Block:
        offsets = [part.offset for part in parts if part.offset is not None]
        return cls(
            stacked([part.rows for part in parts]),
            Layout.joined([part.layout for part in parts]),
            Outcome.joined([part.outcome for part in parts]),
            np.hstack(offsets) if offsets else None,
            parts[0].shift,
            rule_rows=None if parts[0].rule_rows is None else stacked([p.rule_rows for p in parts]),
        )

    @property
    def bags(self) -> slice:
        return slice(self.first, self.first + self.layout.n_bags)

    def design(self) -> Matrix:
        """Return the shifted rows in float64, whatever they are stored in."""
        if self.shift is not None:
            return np.subtract(dense(self.rows), self.shift, order="C")
        return self.rows.astype(float, copy=False) if _is_dense(self) else self.rows

    def row_weights(self) -> Array:
        """Return how many instances each row stands for in all."""
        return self.layout.counted(self.layout.expand(self.outcome.weights))

    def take(self, bags: Array) -> Block:
        return self.part(*self.layout.take(bags), bags)

    def between(self, first: int, last: int) -> Block:
        """Return a run of bags. Dense rows are viewed, not copied."""
        run = self.part(*self.layout.between(first, last), slice(first, last))
        return replace(run, first=int(first))

    def part(self, layout: Layout, rows: Array | slice, bags: Array | slice) -> Block:
        """Return these rows and these bags' outcome, under the `layout` that they have."""
        offset = None if self.offset is None else self.offset[:, rows]
        own = None if self.rule_rows is None else self.rule_rows[rows]
        return Block(self.rows[rows], layout, self.outcome.take(bags), offset, self.shift, 0, own)

    def singly(self) -> Block:
        """Make each instance a bag, weighted by its bag's weight and trials, with no columns."""
        layout, weights = self.layout, self.row_weights()
        if "trials" in self.outcome.columns:
            weights = weights * layout.expand(self.outcome.columns["trials"])
        alone = Outcome(layout.expand(self.outcome.labels), weights)
        return replace(self, layout=Layout(np.ones(layout.n_rows, dtype=np.intp)), outcome=alone)

    def mean_rows(self) -> Block:
        """Replace each bag with its mean row."""
        layout = self.layout
        if layout.single_instances:
            return self
        rows = bag_sums(self.design(), layout, layout.counted(layout.expand(1 / layout.instances)))
        offset = None if self.offset is None else layout.mean(self.offset)
        return Block(
            rows, Layout(np.ones_like(layout.sizes)), self.outcome, offset, None, self.first
        )


class Blocks(Protocol):
    """Blocks in memory or on a cluster."""

    def sum(self, task: Callable[[Block], tuple[Any, ...]]) -> tuple[Any, ...]:
        """Add the task's tuples over the blocks, in a fixed order."""

    def map(self, task: Callable[[Block], Any]) -> list[Any]:
        """Return the task's result for each block."""

    def transform(self, task: Callable[[Block], Block], keep: bool = False) -> Blocks:
        """Return new blocks. `keep` says that they are small, and worth storing."""

    def thinned(self, stride: int, divisible: bool = True) -> Blocks:
        """Return about one bag in `stride`."""


@dataclass(frozen=True, eq=False)
class LocalBlocks:
    """Blocks in this process."""

    blocks: list[Block]
    n_logits: int

    def __sizeof__(self) -> int:
        # Dask reads this to decide what to spill to disk.
        return sum(8 * b.layout.n_rows * (b.rows.shape[1] + 1) for b in self.blocks)

    @classmethod
    def split(cls, whole: Block, n_logits: int, divisible: bool = True) -> LocalBlocks:
        """Cut between bags, where that is `divisible`."""
        size = _DENSE_ROWS if _is_dense(whole) else _SPARSE_ROWS
        size //= max(1, n_logits // 3)
        bounds, n_rows = whole.layout.bounds, whole.layout.n_rows
        if _is_large(whole, n_rows):
            size = min(size, max(_BLOCK_CELLS // whole.rows.shape[1], 1))
        if n_rows and not divisible:
            # One block would be converted whole at every pass, so do that once.
            return cls([replace(whole, rows=whole.rows.astype(float, copy=False))], n_logits)
        if 0 < n_rows <= size:
            return cls([whole], n_logits)
        cuts = np.searchsorted(bounds, np.linspace(0, n_rows, -(-n_rows // size) + 1))
        return cls([whole.between(*run) for run in pairwise(np.unique(cuts))], n_logits)

    def sum(self, task: Callable[[Block], tuple[Any, ...]]) -> tuple[Any, ...]:
        return add_tuples(self._results(task))

    def map(self, task: Callable[[Block], Any]) -> list[Any]:
        return list(self._results(task))

    def _results(self, task: Callable[[Block], Any]) -> Iterator[Any]:
        count_pass()
        return map_in_order(task, self.blocks, threaded=self._work > _THREADED_WORK)

    @cached_property
    def n_rows(self) -> int:
        return sum(block.layout.n_rows for block in self.blocks)

    @property
    def is_large(self) -> bool:
        return bool(self.blocks) and _is_large(self.blocks[0], self.n_rows)

    @cached_property
    def correlations(self) -> Array:
        """Those of the columns of dense rows, from a sample; zero for a constant."""
        stride = max(1, self.n_rows // (_ROWS_PER_COLUMN * self.blocks[0].rows.shape[1]))
        rows = np.vstack([block.rows[::stride] for block in self.blocks], dtype=float)
        rows -= rows[0].copy()
        rows -= rows.mean(axis=0)
        products = rows.T @ rows
        lengths = np.sqrt(np.diag(products)) + 1e-150
        return products / lengths / lengths[:, None]

    @cached_property
    def _work(self) -> int:
        """The cost of a pass: products of columns, plus about 400 a row for the pooling."""
        shapes = (block.rows.shape for block in self.blocks)
        return sum(rows * (400 + (columns * self.n_logits) ** 2) for rows, columns in shapes)

    def transform(self, task: Callable[[Block], Block], keep: bool = False) -> LocalBlocks:
        return replace(self, blocks=[task(block) for block in self.blocks])

    def thinned(self, stride: int, divisible: bool = True) -> LocalBlocks:
        if not self.blocks:
            return self
        chosen = np.zeros(sum(block.layout.n_bags for block in self.blocks), dtype=bool)
        chosen[self._shuffled_bags[::stride]] = True
        parts = [block.take(np.flatnonzero(chosen[block.bags])) for block in self.blocks]
        return LocalBlocks.split(Block.joined(parts), self.n_logits, divisible)

    @cached_property
    def _shuffled_bags(self) -> Array:
        """In random order, since a stride could fall in step with the data's own."""
        sizes = np.concatenate([block.layout.sizes for block in self.blocks])
        order = np.random.default_rng(0).permutation(len(sizes))
        return order[sizes[order] <= _OUTSIZE * np.median(sizes)]


def _is_dense(block: Block) -> bool:
    return isinstance(block.rows, np.ndarray)


def _is_large(block: Block, n_rows: int) -> bool:
    return _is_dense(block) and n_rows * block.rows.shape[1] > _LARGE_CELLS


def add_tuples(parts: Iterable[tuple[Any, ...]]) -> tuple[Any, ...]:
    """Add tuples item by item. None, and the empty tuple, count as nothing."""

    def add(left: tuple[Any, ...], right: tuple[Any, ...]) -> tuple[Any, ...]:
        if not left or not right:
            return left or right
        return tuple(None if a is None else a + b for a, b in zip(left, right, strict=True))

    return reduce(add, parts, ())
