"""One pass over the data: counts, and the centre and spread of each column."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from milr_stats._records import Record
from milr_stats._support import Array
from milr_stats.likelihood.engine.blocks import Block, Blocks
from milr_stats.likelihood.families.family import Family, ResponseSummary

_CHUNK_ROWS, _CHUNK_CELLS = 2048, 80_000


@dataclass(frozen=True, eq=False)
class Moments(Record):
    """A parameter-sized description of the data. All but the counts follow the bags' weights.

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
    n_instances: int
    response_mean: float = 0.0
    response_sd: float = 1.0
    response_size: float = 1.0

    @property
    def response(self) -> ResponseSummary:
        return ResponseSummary(
            self.class_totals, self.response_mean, self.response_sd, self.response_size
        )

    @property
    def nobs(self) -> float:
        return float(self.class_totals.sum())

    @property
    def intercept(self) -> int | None:
        """The constant column, if there is one; a column of ones comes first."""
        constant = np.flatnonzero((self.sd == 0) & (self.mean != 0))
        ones = constant[np.isclose(self.mean[constant], 1)]
        return next((int(found[0]) for found in (ones, constant) if len(found)), None)


def measure(blocks: Blocks, family: Family) -> Moments:
    """Measure the blocks. Deviations from a typical row keep the digits of a calendar year."""
    typical = np.quantile(blocks.map(_typical_row), 0.5, axis=0, method="lower")
    pivot, middle = typical[:-1], typical[-1]
    counts, totals, (mass, case_mass), offset, responses, powers = blocks.sum(
        partial(_sums, pivot=pivot, middle=middle, family=family)
    )
    lead, square, size = responses / totals.sum()
    first, case, second, fourth = powers / mass
    mean = pivot + first
    variance = second - first**2
    constant = variance <= np.maximum(1e-13 * second, (1e-15 * mean) ** 2)
    with np.errstate(divide="ignore", invalid="ignore"):
        reach = np.where(constant, np.abs(mean), np.sqrt(fourth / second))
    return Moments(
        n_bags=int(counts[0]),
        n_rows=int(counts[1]),
        class_totals=totals,
        mean_size=mass / totals.sum(),
        offset_mean=offset / mass,
        mean=mean,
        sd=np.sqrt(np.where(constant, 0, variance)),
        reach=np.where(reach > 0, reach, 1),
        case_mean=case + pivot * case_mass / mass,
        n_instances=int(counts[2]),
        response_mean=float(middle + lead),
        response_sd=float(np.sqrt(max(square - lead**2, 0))),
        response_size=float(size),
    )


def _typical_row(block: Block) -> Array:
    """Return a median of some rows, and then a response."""
    response = block.outcome.labels[block.outcome.weights.argmax()]
    if not isinstance(block.rows, np.ndarray):
        return np.append(np.zeros(block.rows.shape[1]), response)
    some = np.sort(block.rows[:: max(1, block.layout.n_rows // 31)], axis=0)
    return np.append(some[len(some) // 2] - (0 if block.shift is None else block.shift), response)


def _sums(block: Block, pivot: Array, middle: float, family: Family) -> tuple[Any, ...]:
    layout, outcome = block.layout, block.outcome
    # Rows in float32 are converted a few at a time, by the subtraction below.
    narrow = block.rows.dtype == np.float32 and block.shift is None
    design = block.rows if narrow else block.design()
    chunk = max(1, _CHUNK_CELLS // design.shape[1]) if narrow else _CHUNK_ROWS
    weights = layout.counted(
        layout.expand(np.stack([outcome.weights, outcome.weights * (outcome.labels > 0)]))
    )
    powers = np.zeros((4, design.shape[1]))
    if isinstance(design, np.ndarray):
        # Narrow rows are subtracted faster from a whole array than from a broadcast one.
        pivots = np.empty_like(design[:chunk], dtype=float)
        pivots[:] = pivot
        for first in range(0, layout.n_rows, chunk):
            rows = slice(first, first + chunk)
            deviations = design[rows] - pivots[: layout.n_rows - first]
            # One by one, since BLAS copies the matrix to multiply it by several vectors.
            powers[:2] += [np.dot(row, deviations) for row in weights[:, rows]]
            for power in powers[2:]:
                power += np.dot(weights[0, rows], np.square(deviations, out=deviations))
    else:
        powers[:] = *(weights @ design), weights[0] @ design.power(2), weights[0] @ design.power(4)
    totals = np.bincount(family.class_codes(outcome), outcome.weights, family.n_classes)
    offset = np.zeros(1) if block.offset is None else block.offset @ weights[0]
    counts = np.array([layout.n_bags, layout.n_rows, layout.instances.sum()])
    responses = (outcome.labels - middle) ** np.array([[1], [2]]) @ outcome.weights
    sizes = outcome.columns.get("trials", outcome.columns.get("var_weights", 1.0))
    responses = np.append(responses, np.sum(sizes * outcome.weights))
    return counts, totals, weights.sum(axis=1), offset, responses, powers
