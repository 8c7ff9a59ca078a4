"""Ways to see the features, for a blend. Each gives a column of ones, then unit total variance."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from milr_stats._records import Record
from milr_stats._support import Array
from milr_stats.frames.bags.layout import Layout
from milr_stats.likelihood.engine.kernel import InducingPoints, KernelMap
from milr_stats.likelihood.engine.products import Matrix, dense, side_by_side

# As shares of the typical distance between instances.
_LENGTH_SCALES = (0.5, 0.25)
# The variance of a row's total, against one for all the columns that it sums.
_TOTAL_VARIANCE = 1 / 8


@dataclass(frozen=True, eq=False)
class Compression(Record, tag="sklearn.Compression"):
    """Tames long tails: square roots of sparse features, which keep zeros, and else asinh(z).

    With a `typical_total`, one more column is log(1 + the row's total / that). A ridge cannot see
    what hundreds of rare columns share, as it pulls each towards zero on its own.
    """

    mean: Array
    inverse_sd: Array
    typical_total: float | None = None

    @classmethod
    def of(cls, rows: Matrix) -> Compression:
        if not sparse.issparse(rows) or rows.min() < 0:
            return cls(*_standardizer(rows))
        totals = rows.sum(axis=1)
        # Rows that were scaled to sum to one differ by rounding alone.
        varies = totals.std() > 1e-3 * totals.mean()
        return cls(*_standardizer(rows), float(totals[totals > 0].mean()) if varies else None)

    def __call__(self, rows: Matrix) -> Matrix:
        if not sparse.issparse(rows):
            return np.arcsinh((rows - self.mean) * self.inverse_sd)
        roots = rows.sign() * abs(rows).sqrt()
        if self.typical_total is None:
            return roots
        return side_by_side([roots, np.log1p(abs(rows).sum(axis=1) / self.typical_total)[:, None]])


@dataclass(frozen=True, eq=False)
class View:
    """Perhaps a `compression`, then either a `kernel` or a `scale` for each column."""

    name: str
    compression: Compression | None
    scale: Array | None = None
    kernel: KernelMap | None = None

    @property
    def n_features(self) -> int:
        """The number of columns after the ones."""
        return len(np.asarray(self.scale if self.kernel is None else self.kernel.projection.T))

    def features(self, rows: Matrix) -> Matrix:
        rows = rows if self.compression is None else self.compression(rows)
        if self.kernel is not None:
            return self.kernel.features(rows)
        ones = np.ones((rows.shape[0], 1))
        return side_by_side(
            [sparse.csr_array(ones) if sparse.issparse(rows) else ones, rows * self.scale]
        )

    def on_inputs(self, coefficients: Array) -> Array:
        """Fold the scale, or the kernel's projection, into coefficients of the features."""
        slopes = coefficients[..., 1 : 1 + self.n_features]
        slopes = slopes * self.scale if self.kernel is None else slopes @ self.kernel.projection.T
        return np.concatenate([coefficients[..., :1], slopes], axis=-1)


def learn_views(
    rows: Matrix, layout: Layout, kind: str, n_inducing: int, rng: np.random.Generator
) -> list[View]:
    """`kind` is "linear", "rbf" or "auto", which only compresses sparse features."""
    views, compression = [], Compression.of(rows)
    if kind == "linear" or (kind == "auto" and not sparse.issparse(rows)):
        views.append(_linear("linear", None, rows))
    if kind == "linear":
        return views
    compressed = compression(rows)
    if kind == "auto":
        views.append(_linear("compressed", compression, compressed))
    if kind == "rbf" or not sparse.issparse(rows):
        mean, inverse_sd = _standardizer(compressed)
        # Dense columns keep their compressed spread, so that mere spikes count for less.
        sd = np.divide(1, inverse_sd, out=0 * mean, where=inverse_sd > 0)
        unit = sd if sparse.issparse(rows) else (sd > 0) * np.sqrt(sd @ sd / np.count_nonzero(sd))
        inducing = InducingPoints.choose(compressed, layout, mean, unit, n_inducing, rng)
        for share in _LENGTH_SCALES:
            kernel = KernelMap.of(inducing, share * inducing.typical_distance)
            views.append(View(f"rbf({share})", compression, kernel=kernel))
    return views


def _linear(name: str, compression: Compression | None, rows: Matrix) -> View:
    inverse_sd = _standardizer(rows)[1]
    scale = inverse_sd / np.sqrt(np.count_nonzero(inverse_sd))
    if compression is not None and compression.typical_total is not None:
        scale[-1] = inverse_sd[-1] * np.sqrt(_TOTAL_VARIANCE)
    return View(name, compression, scale)


def _standardizer(rows: Matrix) -> tuple[Array, Array]:
    """Return the columns' means, and the inverses of their spreads: zero for a constant."""
    mean = rows.mean(axis=0)
    variance = rows.power(2).mean(axis=0) - mean**2 if sparse.issparse(rows) else rows.var(axis=0)
    varies = np.ravel(dense(rows.max(axis=0)) > dense(rows.min(axis=0))) & (variance > 0)
    if not varies.any():
        raise ValueError("Every feature is constant, so there is nothing to learn from.")
    return mean, varies / np.sqrt(np.where(varies, variance, 1))
