"""Reductions over bags whose rows are adjacent."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from milr_stats._support import Array


@dataclass(frozen=True, eq=False)
class Layout:
    """Where each bag lies in a run of rows. Methods act on the last axis.

    Parameters
    ----------
    sizes : ndarray of int, shape (n_bags,)
        The number of instances in each bag, all positive.
    """

    sizes: Array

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
        """Whether every bag holds one instance."""
        return self.n_rows == self.n_bags

    @cached_property
    def membership(self) -> sparse.csr_array:
        """Marks each bag's rows, shape (n_bags, n_rows)."""
        index = np.int32 if self.n_rows < 2**31 else np.int64
        parts = np.arange(self.n_rows, dtype=index), self.bounds.astype(index)
        return sparse.csr_array((np.ones(self.n_rows, bool), *parts), (self.n_bags, self.n_rows))

    def sum(self, values: Array) -> Array:
        return self._reduce(np.add, values)

    def max(self, values: Array) -> Array:
        return self._reduce(np.maximum, values)

    def _reduce(self, operation: np.ufunc, values: Array) -> Array:
        return values if self.singletons else operation.reduceat(values, self.bounds[:-1], -1)

    def expand(self, values: Array) -> Array:
        """Repeat each bag's value on its rows."""
        return values if self.singletons else values.repeat(self.sizes, -1)

    def softmax(self, values: Array) -> tuple[Array, Array]:
        """Return each bag's log-sum-exp, and each row's share of that sum."""
        top = self.max(values)
        shares = np.exp(values - self.expand(top))
        total = self.sum(shares)
        shares /= self.expand(total)
        return top + np.log(total), shares

    def first_max(self, values: Array) -> Array:
        """Mark one row in each bag: the first that holds its largest value."""
        countdown = np.arange(self.n_rows, 0, -1)
        ranks = np.where(values == self.expand(self.max(values)), countdown, 0)
        return countdown == self.expand(self.max(ranks))

    def take(self, bags: Array) -> tuple[Layout, Array]:
        """Return the layout of the bags at these positions, and their rows."""
        taken = Layout(self.sizes[bags])
        moves = self.bounds[bags] - taken.bounds[:-1]
        return taken, np.arange(taken.n_rows) + taken.expand(moves)
