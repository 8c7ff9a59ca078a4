"""Whether features are counts from sequencing, perhaps rescaled, and each cell's depth."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from milr_stats._support import Array
from milr_stats.inference.screening.counts import FEWEST_GENES
from milr_stats.inference.screening.features import Features
from milr_stats.likelihood.engine.threads import map_in_order

#: What undoes each usual transformation of counts, up to a factor for each cell.
_INVERSES: tuple[Callable[[Array], Array], ...] = (
    np.positive,
    np.expm1,
    lambda values: np.exp2(values) - 1,
    lambda values: 10**values - 1,
    np.square,
)
# The transformation is told from about so many values, and then checked on all.
_SAMPLE = 20_000
# Values that are checked together: few enough to stay in the cache.
_CHUNK = 200_000
# A count is within this of a whole number. Beyond the largest, rounding in a file could exceed it.
_TOLERANCE, _LARGEST_CHECKED = 0.05, 50
# A cell's least value is tried as each count up to this.
_LARGEST_LEAST = 12
# The share of values, and of cells, that must come out whole.
_MOST = 0.8


class _Nonzero(NamedTuple):
    """The values of some rows, as floats and without zeros or NaN, laid out as in CSR."""

    data: Array
    indptr: Array


@dataclass(frozen=True, eq=False)
class Sequenced:
    """Counts, with a depth for each of the features' rows. One that was `given` is not refined.

    Where they were rescaled, `inverse` of a value is the count times its row's one of `units`.
    """

    depths: Array
    given: bool = False
    inverse: Callable[[Array], Array] = np.positive
    units: Array | None = None

    def counts(self, values: Array, units: Array) -> Array:
        return np.rint(self.inverse(values) / units)


def sequenced(features: Features) -> Sequenced | None:
    """Return the counts behind the features, or None if they are other measurements."""
    rows = _nonzero(next(features.row_blocks()), _SAMPLE)
    if (rows.data < 0).any():
        return None
    if _whole(rows.data):
        totals = _over_rows(_total, features)
        # Zeros and ones say what is present, and are no counts.
        return Sequenced(totals[0]) if np.isfinite(totals[0]).all() and totals[1].any() else None
    if len(features.names) < FEWEST_GENES:
        return None
    for inverse in _INVERSES:
        if _are_multiples(rows, inverse):
            totals, units, whole = _over_rows(partial(_unscaled, inverse), features)
            if whole.mean() >= _MOST and np.isfinite(totals).all():
                return Sequenced(totals, False, inverse, units.astype(np.float32))
    return None


def mostly_zero(features: Features) -> bool:
    """Whether the first rows look like single cells' expression: mostly zero, never negative."""
    rows = _nonzero(next(features.row_blocks()), _SAMPLE)
    size = (len(rows.indptr) - 1) * len(features.names)
    return len(rows.data) < size / 2 and rows.data.min(initial=0) >= 0


def detected(features: Features) -> Array:
    """Count each row's values above zero, which follow its depth through most transformations."""
    return _over_rows(
        lambda rows: [_by_row(np.add, rows, (rows.data > 0).astype(np.float32))], features
    )[0]


def _nonzero(block: Any, n_values: int, start: int = 0) -> _Nonzero:
    """Return the rows from `start` on that hold about so many values."""
    stop = min(start + _n_rows(block, n_values), block.shape[0])
    if sparse.issparse(block) and block.has_canonical_format:
        ends = block.indptr[start : stop + 1]
        if (values := block.data[ends[0] : ends[-1]]).min(initial=1) > 0:
            kind = np.promote_types(values.dtype, np.float32)
            return _Nonzero(values.astype(kind, copy=False), ends - ends[0])
    rows = sparse.csr_array(block[start:stop].astype(np.promote_types(block.dtype, np.float32)))
    rows.sum_duplicates()
    rows.data[np.isnan(rows.data)] = 0
    rows.eliminate_zeros()
    return _Nonzero(rows.data, rows.indptr)


def _n_rows(block: Any, n_values: int) -> int:
    return max(n_values * block.shape[0] // max(block.size, 1), 1)


def _over_rows(task: Callable[[_Nonzero], Any], features: Features) -> Array:
    """Join the task's results for each chunk of rows, which have a column for each row."""

    def run(block: Any, start: int) -> Array:
        with np.errstate(all="ignore"):
            return np.array(task(_nonzero(block, _CHUNK, start)), dtype=float)

    found: list[Array] = []
    for block in features.row_blocks():
        starts = range(0, block.shape[0], _n_rows(block, _CHUNK))
        found += map_in_order(partial(run, block), starts, threaded=True)
    return np.hstack(found)


def _by_row(reduction: np.ufunc, rows: _Nonzero, values: Array, empty: float = 0) -> Array:
    found, filled = np.full(len(rows.indptr) - 1, empty, dtype=float), np.diff(rows.indptr) > 0
    found[filled] = reduction.reduceat(values, rows.indptr[:-1][filled])
    return found


def _whole(values: Array) -> bool:
    return bool((values == np.rint(values)).all())


def _total(rows: _Nonzero) -> tuple[Array, Array]:
    """Return each row's total, or NaN if these are not counts, and whether any count exceeds 1."""
    totals = _by_row(np.add, rows, rows.data)
    valid = _whole(rows.data) and rows.data.min(initial=0) >= 0
    return totals if valid else totals * np.nan, totals > np.diff(rows.indptr)


def _multiples(rows: _Nonzero, inverse: Callable[[Array], Array]) -> tuple[Array, Array]:
    """Return the values as multiples of the least in their row, and that least."""
    values = inverse(rows.data)
    least = _by_row(np.minimum, rows, values, empty=1).astype(values.dtype)
    return values / least.repeat(np.diff(rows.indptr)), least


def _is_fraction(multiples: Array) -> Array:
    return (np.abs(multiples - np.rint(multiples)) > _TOLERANCE) & (multiples < _LARGEST_CHECKED)


def _are_multiples(rows: _Nonzero, inverse: Callable[[Array], Array]) -> bool:
    with np.errstate(all="ignore"):
        multiples, least = _multiples(rows, inverse)
    telling = multiples[(multiples > 1 + _TOLERANCE) & (multiples < _LARGEST_CHECKED)]
    # Steps of one size in all cells, such as halves, are a scale of measurement.
    on_a_grid = inverse is np.positive and len(np.unique(least)) < _LARGEST_LEAST
    enough = len(telling) >= FEWEST_GENES and not on_a_grid
    return enough and _is_fraction(telling).mean() <= 1 - _MOST


def _unscaled(inverse: Callable[[Array], Array], rows: _Nonzero) -> tuple[Array, Array, Array]:
    """Return each row's total count, the value of one count, and whether all came out whole."""
    multiples, least = _multiples(rows, inverse)
    counts = 1.0 - _by_row(np.logical_or, rows, _is_fraction(multiples))
    for row in np.flatnonzero(counts == 0):  # the few cells with no count of one
        own = multiples[slice(*rows.indptr[row : row + 2])]
        fits = ~_is_fraction(np.outer(np.arange(2, _LARGEST_LEAST + 1), own)).any(axis=1)
        counts[row] = 2 + fits.argmax() if fits.any() else 0
    whole, counts = (counts > 0) & (least > 0), np.maximum(counts, 1)
    return np.rint(_by_row(np.add, rows, multiples) * counts), least / counts, whole
