"""Samples of the rows of large bags, on which a blend can be tuned in bounded time and memory."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import sparse

from milr_stats._support import Array
from milr_stats.frames.bags.layout import Layout
from milr_stats.frames.bags.lists import BagList
from milr_stats.likelihood.engine.products import Matrix, dense, side_by_side
from milr_stats.sklearn.views import View

# Up to this many rows, all are used; the largest classic data set has a quarter of them.
_ORDINARY_ROWS = 30_000
# The rows for a view that is costly to search. No bag is cut below the second number.
_FEW_ROWS, _FEWEST_PER_BAG = 10_000, 50
# The rows, and their bytes, for a linear view: a rare key instance must not be sampled away.
_MANY_ROWS, _MANY_BYTES = 300_000, 400_000_000


class Thinned(NamedTuple):
    """The `chosen` rows of each of the `bags`. In `layout` their counts stand for the others."""

    bags: BagList
    chosen: list[Array | slice]
    layout: Layout

    @classmethod
    def few(cls, bags: BagList, rng: np.random.Generator) -> Thinned:
        n_rows = bags.layout.n_rows
        return cls._of(bags, n_rows if n_rows <= _ORDINARY_ROWS else _FEW_ROWS, rng)

    @classmethod
    def many(cls, bags: BagList, rng: np.random.Generator) -> Thinned:
        size = sum((m.data if sparse.issparse(m) else m).nbytes for m in bags.matrices)
        fitting = _MANY_BYTES * bags.layout.n_rows // max(size, 1)
        return cls._of(bags, min(_MANY_ROWS, fitting), rng)

    @classmethod
    def _of(cls, bags: BagList, n_rows: int, rng: np.random.Generator) -> Thinned:
        sizes = bags.layout.sizes
        kept = np.minimum(sizes, max(_cap(sizes, n_rows), _FEWEST_PER_BAG))
        chosen: list[Array | slice] = [
            np.sort(rng.choice(size, count, replace=False)) if count < size else slice(None)
            for size, count in zip(sizes, kept, strict=True)
        ]
        counts = (sizes / kept).repeat(kept) if (kept < sizes).any() else None
        return cls(bags, chosen, Layout(kept, counts))

    @property
    def is_whole(self) -> bool:
        return self.layout.counts is None

    def means(self) -> Thinned:
        """Return the bags with one row each: the mean of all their rows, chosen or not."""
        rows = [matrix.mean(axis=0, dtype=float)[None] for matrix in self.bags.matrices]
        return Thinned(
            BagList(rows), [slice(None)] * len(rows), Layout(np.ones_like(self.layout.sizes))
        )

    def rows(self, as_sparse: bool) -> Matrix:
        parts = [matrix[rows] for matrix, rows in zip(self.bags.matrices, self.chosen, strict=True)]
        return BagList(parts).stacked(as_sparse)

    def with_covariates(self, features: Matrix, covariates: Array | None) -> Matrix:
        if covariates is None:
            return features
        return side_by_side([features, covariates.repeat(self.layout.sizes, axis=0)])

    def features(self, view: View, as_sparse: bool, covariates: Array | None) -> Matrix:
        """Return a linear view's features, in float32 if the bags are, with no other copy."""
        if as_sparse:
            return self.with_covariates(view.features(self.rows(as_sparse)), covariates)
        matrices, bounds, end = self.bags.matrices, self.layout.bounds, 1 + view.n_features
        covariates = np.empty((len(matrices), 0)) if covariates is None else covariates
        dtype = np.result_type(np.float32, *{matrix.dtype for matrix in matrices})
        out = np.empty((self.layout.n_rows, end + covariates.shape[1]), dtype)
        for at, (matrix, rows) in enumerate(zip(matrices, self.chosen, strict=True)):
            part = out[bounds[at] : bounds[at + 1]]
            part[:, :end], part[:, end:] = view.features(dense(matrix[rows])), covariates[at]
        return out


def _cap(sizes: Array, n_rows: int) -> int:
    """Return the largest size to which bags can be cut and keep at most `n_rows` in all."""
    rising = np.sort(sizes)
    # Keeping the first k bags whole leaves this much for each of the others.
    shares = (n_rows - (rising.cumsum() - rising)) // np.arange(len(sizes), 0, -1)
    return int(shares.max())
