"""Each bag's sum of x and of exp(p x), for many features, in a pass over the rows for each."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from milr_stats._support import Array
from milr_stats.inference.screening.depth import Sequenced
from milr_stats.inference.screening.features import Slab
from milr_stats.inference.screening.groups import Members
from milr_stats.likelihood.engine.threads import map_in_order

# Values that are worked on together: few enough to stay in the cache.
_CHUNK = 100_000
# exp() of this stays finite when it is summed over a bag, and then centred.
_LARGEST_EXPONENT = 450.0
# A variance below this share of the mean square is rounding.
_CONSTANT = 1e-12
# Standard deviations from zero, within which features need no centring before exp().
_OFF_CENTRE = 10
# A bag whose mean square is so many times that of nine in ten others does not set the scale.
_OUTLYING = 1e6


class _Chunk:
    """Some rows of a slab, in order of their bags. Sparse or dense, `values` are what it stores."""

    def __init__(self, slab: Slab, members: Members, some: Array, cells: Sequenced | None) -> None:
        self.some, codes, places = some, members.codes[some], members.places[some]
        counts = None if members.counts is None else members.counts[some]
        bounds = np.concatenate([[0], 1 + np.flatnonzero(codes[1:] != codes[:-1]), [len(codes)]])
        self.bags, self.is_sparse = codes[bounds[:-1]], sparse.issparse(slab.matrix)
        if self.is_sparse:
            values, columns_of, ends, width = _stored(slab.matrix, slab.within, places - slab.first)
            self._lengths = np.diff(ends)
            self._counts = None if counts is None else self.of_rows(counts)
            # Repeated entries of a row add up as it is made dense, so a bag can pose as one row.
            # The constructor would copy these.
            self._adder = sparse.csr_array((len(self.bags), width))
            self._adder.indices, self._adder.indptr = columns_of, ends[bounds]
        else:
            values = slab.matrix[places - slab.first, slab.within]
            weights = np.ones(len(some)) if counts is None else counts
            self._adder = sparse.csr_array((weights, np.arange(len(some)), bounds))
        if cells is not None and cells.units is not None:
            values = cells.counts(values, self.of_rows(cells.units[places]))
        self.values = values.astype(float, copy=self.is_sparse)

    def of_rows(self, per_row: Array) -> Array:
        """Return, for each value, that of its row."""
        return per_row.repeat(self._lengths) if self.is_sparse else per_row[:, None]

    def of_features(self, per_feature: Array) -> Array:
        """Return, for each value, that of its feature."""
        return per_feature.take(self._adder.indices, mode="wrap") if self.is_sparse else per_feature

    def totals(self, values: Array) -> Array:
        """Sum numbers shaped like `values` over each bag's instances."""
        if not self.is_sparse:
            return self._adder @ values
        self._adder.data = values if self._counts is None else values * self._counts
        return self._adder.toarray()


def _stored(slab: Any, columns: slice, rows: Array) -> tuple[Array, Array, Array, int]:
    """Return the data, indices and index pointer of part of a CSR matrix, and its width."""
    width = len(range(slab.shape[1])[columns])
    if width == slab.shape[1] and slab.has_canonical_format and (np.diff(rows) == 1).all():
        ends = slab.indptr[rows[0] : rows[-1] + 2]
        return (
            slab.data[ends[0] : ends[-1]],
            slab.indices[ends[0] : ends[-1]],
            ends - ends[0],
            width,
        )
    part = slab[rows] if width == slab.shape[1] else slab[rows][:, columns]
    if not slab.has_canonical_format:
        part.sum_duplicates()
    return part.data, part.indices, part.indptr, width


class Sums:
    """Some `columns` in one group of instances. `add` has to see every slab, and then `settle`.

    Tables have a row for each bag and a column for each feature. Dense measurements are summed
    from an `origin` near them, which keeps the digits of their variance.
    """

    def __init__(self, members: Members, columns: slice, cells: Sequenced | None) -> None:
        self.members, self.columns, self.cells = members, columns, cells
        width = columns.stop - columns.start
        self.sums, self.squares = (np.zeros((len(members.bags), width)) for _ in range(2))
        self.origin, self._has_origin = np.zeros(width), np.full(width, cells is not None)
        #: The number of instances that lack a value; None if there are none.
        self.missing: Array | None = None

    def add(self, slab: Slab) -> None:
        own = _among(slab.columns, self.columns)
        needed = not (self._has_origin[own].all() or sparse.issparse(slab.matrix))
        if needed and len(rows := self.members.places[self._inside(slab)[:9]] - slab.first):
            first = np.nan_to_num(slab.matrix[rows, slab.within].astype(float), posinf=0, neginf=0)
            self.origin[own], self._has_origin[own] = np.median(first, axis=0), True
        task = partial(self._moments, self.origin[own])
        for bags, (sums, squares, missing) in self.over_chunks(task, slab):
            self.sums[bags, own] += sums
            self.squares[bags, own] += squares
            if missing is not None:
                self.missing = np.zeros_like(self.sums) if self.missing is None else self.missing
                self.missing[bags, own] += missing

    @staticmethod
    def _moments(origin: Array, chunk: _Chunk) -> tuple[Any, ...]:
        values, missing = chunk.values, None
        if not chunk.is_sparse:
            values -= origin
        if np.isnan(sums := chunk.totals(values)).any():
            missing = chunk.totals((absent := np.isnan(values)) * 1.0)
            sums = chunk.totals(values := np.where(absent, 0, values))
        return sums, chunk.totals(np.square(values, out=values)), missing

    def settle(self, whole_bags: bool) -> None:
        """Find each feature's `mean`, and the `scale` that standardises it: zero if constant."""
        sizes = self.members.sizes[:, None]
        if self.missing is not None:
            sizes = sizes * (self.missing == 0) if whole_bags else sizes - self.missing
        #: The number of instances that count, in one column if all features agree.
        self.sizes, squares, self.squares = sizes, self.squares, np.empty(0)
        self.largest = np.sqrt(squares.max(axis=0))
        squares /= np.where(sizes > 0, sizes, np.inf)
        usual = np.quantile(squares, 0.9, axis=0, method="lower")
        counted = (sizes > 0) & ((squares <= _OUTLYING * usual) | (usual == 0))
        over_bags = partial(np.einsum, "i,ij,ij->j", self.members.copies)
        total = np.maximum(over_bags(counted, np.broadcast_to(sizes, counted.shape)), 1e-300)
        self.mean = over_bags(counted, self.sums) / total
        square = over_bags(counted, np.multiply(squares, sizes, out=squares)) / total
        varies = square - self.mean**2 > _CONSTANT * square
        self.scale = varies / np.sqrt(np.where(varies, square - self.mean**2, 1))

    def _inside(self, slab: Slab) -> Array:
        rows = self.members.places - slab.first
        return np.flatnonzero((rows >= 0) & (rows < slab.matrix.shape[0]))

    def over_chunks(self, task: Callable[[_Chunk], Any], slab: Slab) -> Iterator[tuple[Any, Any]]:
        """Yield the bags of each chunk of the group's rows in a slab, and the task's result."""
        members, matrix, inside = self.members, slab.matrix, self._inside(slab)
        width = slab.columns.stop - slab.columns.start
        filled = matrix.nnz / np.prod(matrix.shape, dtype=float) if sparse.issparse(matrix) else 1
        # A chunk costs as much again for each of its bags as a dense row would.
        cost = width * (filled + len(members.bags) / len(members.places))
        step = max(int(max(_CHUNK, 8 * width) / cost), 1)

        def run(start: int) -> tuple[Array | slice, Any]:
            with np.errstate(all="ignore"):
                chunk = _Chunk(slab, members, inside[start : start + step], self.cells)
                low, high = chunk.bags[0], chunk.bags[-1] + 1
                bags = slice(low, high) if high - low == len(chunk.bags) else chunk.bags
                return bags, task(chunk)

        return map_in_order(run, range(0, len(inside), step), threaded=True)


class Tails:
    """Each bag's mean of exp(p x), for some `columns` of settled `sums`, with x standardised.

    Each instance's values are first multiplied by its one of `factors`, if there are any.
    """

    def __init__(self, sums: Sums, columns: slice, p: Array, factors: Array | None) -> None:
        self._sums, self._columns, self._factors = sums, columns, factors
        self.own = own = _among(columns, sums.columns)
        mean, self._scale = sums.mean[own], sums.scale[own]
        centre = mean * (np.abs(mean) * self._scale > _OFF_CENTRE)
        self._off_centre, self._centre = (mean - centre) * self._scale, centre + sums.origin[own]
        largest = sums.largest[own] * (1 if factors is None else factors.max())
        self._reach = ((largest + np.abs(centre)) * self._scale).max()
        shape = len(sums.members.bags), len(mean)
        self._tilted = {one: np.zeros(shape) for one in p[p != 0]}
        #: The zeros that a sparse matrix does not store.
        self._zeros: Array | None = None

    def add(self, slab: Slab) -> None:
        own = _among(slab.columns, self._columns)
        if self._zeros is None and sparse.issparse(slab.matrix):
            self._zeros = np.tile(self._sums.members.sizes[:, None], len(self._scale))
        task = partial(self._exponentials, self._centre[own], self._scale[own])
        for bags, (totals, stored) in self._sums.over_chunks(task, slab):
            for p, part in totals.items():
                self._tilted[p][bags, own] += part
            if self._zeros is not None:
                self._zeros[bags, own] -= stored

    def _exponentials(self, centre: Array, scale: Array, chunk: _Chunk) -> tuple[Any, ...]:
        values, totals, last = chunk.values, {}, 0.0
        if self._factors is not None:
            values *= chunk.of_rows(self._factors[chunk.some])
        if centre.any():
            values -= chunk.of_features(centre)
        values *= chunk.of_features(scale)
        sizes = sorted({abs(p) for p in self._tilted})
        if self._reach > (limit := _LARGEST_EXPONENT / sizes[-1]):
            np.clip(values, -limit, limit, out=values)
        known = None if self._sums.missing is None else ~np.isnan(values)
        rising, spare = np.empty_like(values), np.empty_like(values)

        def total(terms: Array) -> Array:
            return chunk.totals(terms if known is None else np.where(known, terms, 0))

        for size in sizes:
            if size == 3 * last:  # as in the default p; a cube costs less than exp()
                rising *= np.square(rising, out=spare)
            else:
                np.exp(values if size == 1 else size * values, out=rising)
            if size in self._tilted:
                totals[size] = total(rising)
            if -size in self._tilted:
                totals[-size] = total(np.reciprocal(rising, out=spare))
            last = size
        if not chunk.is_sparse:
            return totals, None
        spare.fill(1)
        return totals, chunk.totals(spare)

    def levels(self, p: float, bags: Array, features: Array, sizes: Array) -> Array:
        """Return numbers above zero, features by bags, that rise with the aggregate function."""
        features = features - self.own.start
        totals = self._tilted[p].T[features][:, bags]
        if self._zeros is not None:
            at_zero = bounded_exp(-p * self._centre[features] * self._scale[features])
            totals += self._zeros.T[features][:, bags] * at_zero[:, None]
        totals *= np.exp(-p * self._off_centre[features, None])
        return totals / sizes if p > 0 else sizes / totals


def bounded_exp(exponents: Array) -> Array:
    return np.exp(np.clip(exponents, -_LARGEST_EXPONENT, _LARGEST_EXPONENT))


def _among(part: slice, whole: slice) -> slice:
    return slice(part.start - whole.start, part.stop - whole.start)
