"""Each bag's mean of x and of exp(p x), for many features, in two passes over their rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from milr_stats._support import Array
from milr_stats.likelihood.engine.threads import map_in_order

# Values that are worked on together: few enough to stay in the cache.
_CHUNK = 100_000
# exp() of this stays finite when it is summed over a bag, and then centred.
_LARGEST_EXPONENT = 450.0
# A variance below this share of the mean square is rounding.
_CONSTANT = 1e-12
# Standard deviations from zero, within which features need no centring before exp().
_OFF_CENTRE = 10


@dataclass(frozen=True, eq=False)
class Members:
    """The instances of one group. `bags` are its bags' positions among the model's.

    For each row, `places` has its position among the features' rows, and `codes` that of its bag
    among `bags`, in rising order. `copies` are the bags' frequencies.
    """

    bags: Array
    copies: Array
    places: Array
    codes: Array
    counts: Array | None

    @property
    def sizes(self) -> Array:
        return np.bincount(self.codes, self.counts, len(self.bags)).astype(float)


class _Chunk:
    """Some rows of a slab, in order of their bags. Sparse or dense, `values` are what it stores."""

    def __init__(
        self, slab: Any, columns: slice, rows: Array, codes: Array, counts: Array | None
    ) -> None:
        bounds = np.concatenate([[0], 1 + np.flatnonzero(codes[1:] != codes[:-1]), [len(codes)]])
        self.bags, self.is_sparse = codes[bounds[:-1]], sparse.issparse(slab)
        if self.is_sparse:
            values, columns_of, ends, width = _stored(slab, columns, rows)
            self.values = values.astype(float)
            self._counts = None if counts is None else counts.repeat(np.diff(ends))
            # Repeated entries of a row add up as it is made dense, so a bag can pose as one row.
            # The constructor would copy these.
            self._adder = sparse.csr_array((len(self.bags), width))
            self._adder.indices, self._adder.indptr = columns_of, ends[bounds]
        else:
            self.values = slab[rows, columns].astype(float, copy=False)
            weights = np.ones(len(rows)) if counts is None else counts
            self._adder = sparse.csr_array((weights, np.arange(len(rows)), bounds))

    def spread(self, per_feature: Array) -> Array:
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


class Pools:
    """Some features in one group. `measure` has to see every slab, then `settle`, then `tilt`.

    Tables have a row for each bag and a column for each feature. `advance` is told of the rows
    times the features that are done.
    """

    def __init__(
        self,
        members: Members,
        width: int,
        p: Array,
        whole_bags: bool,
        advance: Callable[[int], None],
    ) -> None:
        self._advance = advance
        self.members, self._p, self._whole_bags = members, p[p != 0], whole_bags
        self._sums, self._squares, self._zeros = np.zeros((3, len(members.bags), width))
        self._origin: Array | None = None
        #: The number of instances that lack a value; None if there are none.
        self.missing: Array | None = None

    def measure(self, first: int, slab: Any, columns: slice) -> None:
        if self._origin is None and not sparse.issparse(slab):
            # Any value near the others keeps the digits of their variance.
            own = self.members.places - first
            for row in own[(own >= 0) & (own < len(slab))][:1]:
                self._origin = np.nan_to_num(slab[row, columns].astype(float), posinf=0, neginf=0)
        for bags, (sums, squares, stored, missing) in self._each(
            self._moments, first, slab, columns
        ):
            self._sums[bags] += sums
            self._squares[bags] += squares
            self._zeros[bags] -= 0 if stored is None else stored
            if missing is not None:
                self.missing = np.zeros_like(self._sums) if self.missing is None else self.missing
                self.missing[bags] += missing

    def _moments(self, chunk: _Chunk) -> tuple[Any, ...]:
        values, missing = chunk.values, None
        if self._origin is not None:
            values -= self._origin
        if np.isnan(sums := chunk.totals(values)).any():
            missing = chunk.totals((absent := np.isnan(values)) * 1.0)
            sums = chunk.totals(values := np.where(absent, 0, values))
        squares = chunk.totals(np.square(values, out=values))
        if not chunk.is_sparse:
            return sums, squares, None, missing
        values.fill(1)
        return sums, squares, chunk.totals(values), missing

    @property
    def infinite(self) -> Array:
        return np.isinf(self._squares)

    def settle(self) -> None:
        """Standardise each feature over its instances. A constant one becomes zero."""
        sizes = self.members.sizes[:, None]
        self._zeros += sizes * (self._origin is None)
        if self.missing is not None:
            sizes = sizes * (self.missing == 0) if self._whole_bags else sizes - self.missing
        #: The number of instances that count, in one column if all features agree.
        self.sizes, copies = sizes, self.members.copies
        for table in () if self.missing is None else (self._sums, self._squares):
            table *= sizes > 0
        total = np.maximum(copies @ sizes, 1e-300)
        mean, square = copies @ self._sums / total, copies @ self._squares / total
        varies = square - mean**2 > _CONSTANT * square
        self._scale = varies / np.sqrt(np.where(varies, square - mean**2, 1))
        #: Each bag's mean of the standardised feature.
        self.means = (self._sums / np.where(sizes > 0, sizes, 1) - mean) * self._scale
        centre = mean * (np.abs(mean) * self._scale > _OFF_CENTRE)
        self._reach = ((np.sqrt(self._squares.max(axis=0)) + np.abs(centre)) * self._scale).max()
        self._off_centre = (mean - centre) * self._scale
        self._centre = centre if self._origin is None else centre + self._origin
        zeros, self._sums, self._squares, self._zeros = self._zeros, *[np.empty(0)] * 3
        self._tilted = {p: zeros * self._exp(-p * centre * self._scale) for p in self._p}

    @staticmethod
    def _exp(exponents: Array) -> Array:
        return np.exp(np.clip(exponents, -_LARGEST_EXPONENT, _LARGEST_EXPONENT))

    def tilt(self, first: int, slab: Any, columns: slice) -> None:
        if len(self._p):
            task = partial(self._exponentials, self._centre.any())
            for bags, totals in self._each(task, first, slab, columns):
                for p, part in totals.items():
                    self._tilted[p][bags] += part

    def _exponentials(self, centre: bool, chunk: _Chunk) -> dict[float, Array]:
        values, totals, last = chunk.values, {}, 0.0
        if centre:
            values -= chunk.spread(self._centre)
        values *= chunk.spread(self._scale)
        if self._reach > (limit := _LARGEST_EXPONENT / np.abs(self._p).max()):
            np.clip(values, -limit, limit, out=values)
        known = None if self.missing is None else ~np.isnan(values)
        rising, spare = np.empty_like(values), np.empty_like(values)

        def total(terms: Array) -> Array:
            return chunk.totals(terms if known is None else np.where(known, terms, 0))

        for size in sorted(set(np.abs(self._p).tolist())):
            if size == 3 * last:  # as in the default p; a cube costs less than exp()
                rising *= np.square(rising, out=spare)
            else:
                np.exp(values if size == 1 else size * values, out=rising)
            if size in self._tilted:
                totals[size] = total(rising)
            if -size in self._tilted:
                totals[-size] = total(np.reciprocal(rising, out=spare))
            last = size
        return totals

    def levels(self, p: float, bags: Array, features: Array) -> Array:
        """Return numbers above zero, features by bags, that rise with the aggregate function."""
        if p == 0:
            return self._exp(self.means.T[features][:, bags])
        sizes = self.sizes[bags, features[0] if self.sizes.shape[1] > 1 else 0]
        totals = self._tilted[p].T[features][:, bags]
        totals *= np.exp(-p * self._off_centre[features, None])
        return totals / sizes if p > 0 else sizes / totals

    def _each(
        self, task: Callable[[_Chunk], Any], first: int, slab: Any, columns: slice
    ) -> Iterator[tuple[Array | slice, Any]]:
        """Yield the bags of each chunk of the group's rows in a slab, and the task's result."""
        members, (n_rows, n_columns) = self.members, slab.shape
        inside = np.flatnonzero((members.places >= first) & (members.places < first + n_rows))
        width = len(range(n_columns)[columns])
        filled = width * (slab.nnz / (n_rows * n_columns) if sparse.issparse(slab) else 1)
        # A chunk costs as much again for each of its bags as a dense row would.
        cost = filled + width * len(members.bags) / len(members.places)
        step = max(int(max(_CHUNK, 8 * width) / cost), 1)

        def run(start: int) -> tuple[Array | slice, Any]:
            some = inside[start : start + step]
            counts = None if members.counts is None else members.counts[some]
            chunk = _Chunk(slab, columns, members.places[some] - first, members.codes[some], counts)
            low, high = chunk.bags[0], chunk.bags[-1] + 1
            with np.errstate(all="ignore"):
                return slice(low, high) if high - low == len(chunk.bags) else chunk.bags, task(
                    chunk
                )

        starts = range(0, len(inside), step)
        for start, found in zip(starts, map_in_order(run, starts, threaded=True), strict=True):
            self._advance(min(step, len(inside) - start) * width)
            yield found
