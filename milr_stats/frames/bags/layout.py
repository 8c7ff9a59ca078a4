"""Reductions over bags whose rows are adjacent."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from milr_stats._records import Record
from milr_stats._support import Array


@dataclass(frozen=True, eq=False)
class Layout(Record):
    """Where each bag lies in a run of rows. Methods act on the last axis.

    Parameters
    ----------
    sizes : ndarray of int, shape (n_bags,)
        The number of rows in each bag, all positive.
    counts : ndarray, shape (n_rows,), optional
        The number of identical instances that each row stands for, all positive.
    """

    sizes: Array
    counts: Array | None = None

    @cached_property
    def bounds(self) -> Array:
        """Each bag's first row, then the number of rows."""
        return np.concatenate([[0], np.cumsum(self.sizes)]).astype(np.intp)

    @property
    def n_bags(self) -> int:
        return len(self.sizes)

    @cached_property
    def n_rows(self) -> int:
        return int(self.bounds[-1])

    @cached_property
    def singletons(self) -> bool:
        """Whether every bag holds one row."""
        return self.n_rows == self.n_bags

    @cached_property
    def single_instances(self) -> bool:
        """Whether every bag holds one instance."""
        return self.singletons and (self.counts is None or bool((self.counts == 1).all()))

    @cached_property
    def instances(self) -> Array:
        """The number of instances in each bag."""
        return self.sizes if self.counts is None else self.sum(self.counts)

    @cached_property
    def membership(self) -> sparse.csr_array:
        """Marks each bag's rows, shape (n_bags, n_rows)."""
        index = np.int32 if self.n_rows < 2**31 else np.int64
        parts = np.arange(self.n_rows, dtype=index), self.bounds.astype(index)
        return sparse.csr_array((np.ones(self.n_rows, bool), *parts), (self.n_bags, self.n_rows))

    def sum(self, values: Array) -> Array:
        return self._reduce(np.add, values)

    def counted(self, values: Array) -> Array:
        """Multiply each row's value by its count."""
        return values if self.counts is None else values * self.counts

    def mean(self, values: Array) -> Array:
        """Return each bag's mean over its instances."""
        return self.sum(self.counted(values)) / self.instances

    def max(self, values: Array) -> Array:
        return self._reduce(np.maximum, values)

    def _reduce(self, operation: np.ufunc, values: Array) -> Array:
        return values if self.singletons else operation.reduceat(values, self.bounds[:-1], -1)

    def expand(self, values: Array) -> Array:
        """Repeat each bag's value on its rows."""
        return values if self.singletons else values.repeat(self.sizes, -1)

    def softmax(self, values: Array) -> tuple[Array, Array]:
        """Return each bag's log-sum-exp over its instances, and each row's share of that sum."""
        top = self.max(values)
        shares = self.counted(np.exp(values - self.expand(top)))
        total = self.sum(shares)
        log_total = top + np.log(total)
        shares /= self.expand(total)
        return log_total, shares

    def log_total(self, values: Array) -> Array:
        """Return each bag's log-sum-exp over its instances."""
        top = self.max(values)
        return top + np.log(self.sum(self.counted(np.exp(values - self.expand(top)))))

    def take(self, bags: Array) -> tuple[Layout, Array]:
        """Return the layout of the bags at these positions, and their rows."""
        taken = Layout(self.sizes[bags])
        moves = self.bounds[bags] - taken.bounds[:-1]
        rows = np.arange(taken.n_rows) + taken.expand(moves)
        return taken if self.counts is None else Layout(taken.sizes, self.counts[rows]), rows

    def between(self, first: int, last: int) -> tuple[Layout, slice]:
        """Return the layout of a run of bags, and its rows."""
        rows = slice(self.bounds[first], self.bounds[last])
        counts = None if self.counts is None else self.counts[rows]
        return Layout(self.sizes[first:last], counts), rows

    @classmethod
    def joined(cls, layouts: list[Layout]) -> Layout:
        counts = [layout.counts for layout in layouts if layout.counts is not None]
        sizes = np.concatenate([layout.sizes for layout in layouts])
        return cls(sizes, np.concatenate(counts) if counts else None)
