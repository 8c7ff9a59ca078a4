"""One pass over the data: counts, and the centre and spread of each column."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from milr_stats._support import Array
from milr_stats.engine.blocks import Block, Blocks

_CHUNK_ROWS = 2048


@dataclass(frozen=True, eq=False)
class Moments:
    """A parameter-sized description of the data. All but the first two count bags' frequencies.

    `reach` is the size of a column's influential deviations, √(Σd⁴ / Σd²). It is one for a
    dummy however rare, whereas the standard deviation vanishes. `case_mean` is the mean of the
    column times the indicator of a non-baseline bag; it tells columns apart when fits are compared.
    """

    n_bags: int
    n_rows: int
    class_totals: Array
    mean_size: float
    offset_mean: Array
    mean: Array
    sd: Array
    reach: Array
    case_mean: Array

    @property
    def nobs(self) -> float:
        return float(self.class_totals.sum())

    @property
    def intercept(self) -> int | None:
        """The constant column, if there is one; a column of ones comes first."""
        constant = np.flatnonzero((self.sd == 0) & (self.mean != 0))
        ones = constant[np.isclose(self.mean[constant], 1)]
        return next((int(found[0]) for found in (ones, constant) if len(found)), None)


def measure(blocks: Blocks, n_logits: int, pivot: Array | None = None) -> Moments:
    """Measure the blocks. Deviations from a typical row keep the digits of a calendar year."""
    if pivot is None:
        pivot = np.quantile(blocks.map(_typical_row), 0.5, axis=0, method="lower")
    n_bags, n_rows, totals, mass, offset, case_mass, powers = blocks.sum(
        partial(_sums, pivot=pivot, n_classes=n_logits + 1)
    )
    first, case, second, fourth = powers / mass
    mean = pivot + first
    variance = second - first**2
    constant = variance <= np.maximum(1e-13 * second, (1e-15 * mean) ** 2)
    with np.errstate(divide="ignore", invalid="ignore"):
        reach = np.where(constant, np.abs(mean), np.sqrt(fourth / second))
    return Moments(
        n_bags=n_bags,
        n_rows=n_rows,
        class_totals=totals,
        mean_size=mass / totals.sum(),
        offset_mean=offset / mass,
        mean=mean,
        sd=np.sqrt(np.where(constant, 0, variance)),
        reach=np.where(reach > 0, reach, 1),
        case_mean=case + pivot * case_mass / mass,
    )


def _typical_row(block: Block) -> Array:
    if not isinstance(block.rows, np.ndarray):
        return np.zeros(block.rows.shape[1])
    some = np.sort(block.rows[:: max(1, block.layout.n_rows // 31)], axis=0)
    return some[len(some) // 2] - (0 if block.shift is None else block.shift)


def _sums(block: Block, pivot: Array, n_classes: int) -> tuple[Any, ...]:
    layout, outcome, design = block.layout, block.outcome, block.design()
    weights = layout.expand(np.stack([outcome.weights, outcome.weights * (outcome.labels > 0)]))
    powers = np.zeros((4, design.shape[1]))
    if isinstance(design, np.ndarray):
        for first in range(0, layout.n_rows, _CHUNK_ROWS):
            rows = slice(first, first + _CHUNK_ROWS)
            deviations = design[rows] - pivot
            powers[:2] += weights[:, rows] @ deviations
            for power in powers[2:]:
                power += weights[0, rows] @ np.square(deviations, out=deviations)
    else:
        powers[:] = *(weights @ design), weights[0] @ design.power(2), weights[0] @ design.power(4)
    totals = np.bincount(outcome.labels, outcome.weights, n_classes)
    offset = np.zeros(1) if block.offset is None else block.offset @ weights[0]
    return layout.n_bags, layout.n_rows, totals, weights[0].sum(), offset, weights[1].sum(), powers
