"""The centre and spread of columns without their tails.

A few extreme values set a skewed column's mean and standard deviation. Its coefficient may still
be set by all the other values, and is then thousands of standard units from zero.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np

from milr_stats._support import Array
from milr_stats.likelihood.engine.blocks import Block, Blocks
from milr_stats.likelihood.engine.moments import Moments
from milr_stats.likelihood.engine.products import dense

# Values are winsorised at this many median deviations: 6.7 standard deviations of a normal column.
_WINSORISED_AT = 10
# A column is heavy-tailed if that divides its spread by more than this.
_HEAVY = 5
#: Differences below this share of a column's spread are ties, blurred by rounding.
TIED = 1e-9
_FEWEST_DEVIATIONS = 10
_SAMPLED_CELLS = 50_000


class Bulk(NamedTuple):
    """The `mean`, `sd` and `reach` of winsorised columns; NaN where too few values differ."""

    mean: Array
    sd: Array
    reach: Array

    @classmethod
    def of(cls, deviations: Array, spread: Array) -> Bulk:
        """Measure `deviations` from a median, in columns whose whole `spread` is known.

        Ties with the median do not count, so a dummy has no tail however rare it is.
        """
        sizes = np.sort(np.abs(deviations), axis=0)
        differing = (sizes > TIED * spread).sum(axis=0)
        typical = sizes[-1 - differing // 2, np.arange(len(spread))]
        limit = np.where(differing < _FEWEST_DEVIATIONS, np.nan, _WINSORISED_AT * typical)
        clipped = np.clip(deviations, -limit, limit)
        squares = np.square(clipped)
        reach = np.sqrt(np.square(squares).sum(axis=0) / squares.sum(axis=0))
        return cls(clipped.mean(axis=0), clipped.std(axis=0), reach)


def without_tails(spread: Array, of_bulk: Array) -> Array:
    """Return each column's `spread`, or that of its bulk where it is heavy-tailed."""
    return np.where(spread > _HEAVY * of_bulk, of_bulk, spread)


def centre_and_scale(blocks: Blocks, moments: Moments) -> tuple[Array, Array]:
    """Return the columns' means and reaches; those of the bulk for a heavy-tailed column."""
    stride = 1 + moments.n_rows * len(moments.mean) // _SAMPLED_CELLS
    rows = np.vstack(blocks.map(partial(_some_rows, stride)))
    if len(rows) < _FEWEST_DEVIATIONS:
        return moments.mean, moments.reach
    median = np.sort(rows, axis=0)[len(rows) // 2]
    bulk = Bulk.of(rows - median, moments.reach)
    scale = without_tails(moments.reach, bulk.reach)
    return np.where(scale < moments.reach, median + bulk.mean, moments.mean), scale


def _some_rows(stride: int, block: Block) -> Array:
    weighed = block.layout.expand(block.outcome.weights > 0)[stride // 2 :: stride]
    rows = dense(block.rows[stride // 2 :: stride])[weighed].astype(float, copy=False)
    return rows if block.shift is None else rows - block.shift
