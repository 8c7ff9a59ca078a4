"""Features on which a ridge fit is the posterior mode of a Gaussian process."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from milr_stats._records import Record
from milr_stats._support import MOST_CELLS, Array, check_count
from milr_stats.frames.bags.layout import Layout
from milr_stats.likelihood.engine.products import Matrix, dense

# The kernel matrix of the inducing points is decomposed, at a cost that grows with its cube.
_MOST_INDUCING = 5_000
_CHUNK_ROWS = 4096


def check_inducing(count: int, n_rows: int) -> None:
    check_count("n_inducing", count)
    if count > _MOST_INDUCING or min(count, n_rows) * n_rows > MOST_CELLS:
        raise ValueError(
            f"n_inducing={count:,} is past the limit of {_MOST_INDUCING:,} points, or of "
            f"{MOST_CELLS:,} for points times instances. Lower it."
        )


@dataclass(frozen=True, eq=False)
class InducingPoints(Record):
    """Some instances, in the units in which distances are measured: (x − centre) × `inverse_sd`."""

    centre: Array
    inverse_sd: Array
    points: Array

    @classmethod
    def choose(
        cls,
        rows: Matrix,
        layout: Layout,
        mean: Array,
        sd: Array,
        count: int,
        rng: np.random.Generator,
    ) -> InducingPoints:
        """Draw instances from the bags in turn, so that large bags do not take them all."""
        turns = np.arange(layout.n_rows) - layout.expand(layout.bounds[:-1])
        shuffled = np.lexsort((rng.random(layout.n_rows), layout.expand(np.arange(layout.n_bags))))
        chosen = shuffled[np.argsort(turns + rng.random(layout.n_rows))[:count]]
        inverse_sd = np.divide(1, sd, out=np.zeros_like(sd), where=sd > 0)
        return cls(mean, inverse_sd, (dense(rows[chosen]) - mean) * inverse_sd)

    @property
    def typical_distance(self) -> float:
        """The root mean square distance between two standardised instances."""
        return float(np.sqrt(2 * (np.count_nonzero(self.inverse_sd) or 1)))

    def squared_distances(self, scaled: Array) -> Array:
        lengths = np.einsum("ij,ij->i", scaled, scaled)[:, None]
        own = np.einsum("ij,ij->i", self.points, self.points)
        return np.maximum(lengths + own - 2 * scaled @ self.points.T, 0)


@dataclass(frozen=True, eq=False)
class KernelMap(Record):
    """φ(x) = K_ZZ^(−1/2) k(Z, x) for k = exp(−d² / 2ℓ²), in the eigenvectors of K_ZZ."""

    inducing: InducingPoints
    length_scale: float
    projection: Array

    @classmethod
    def of(cls, inducing: InducingPoints, length_scale: float) -> KernelMap:
        kernel = np.exp(inducing.squared_distances(inducing.points) / (-2 * length_scale**2))
        values, vectors = np.linalg.eigh(kernel)
        kept = values > 1e-9 * values[-1]
        return cls(inducing, length_scale, vectors[:, kept] / np.sqrt(values[kept]))

    def features(self, rows: Matrix) -> Array:
        """Return a column of ones, then φ."""
        inducing = self.inducing
        out = np.ones((rows.shape[0], 1 + self.projection.shape[1]))
        for first in range(0, len(out), _CHUNK_ROWS):
            chunk = slice(first, first + _CHUNK_ROWS)
            scaled = (dense(rows[chunk]) - inducing.centre) * inducing.inverse_sd
            kernel = np.exp(inducing.squared_distances(scaled) / (-2 * self.length_scale**2))
            out[chunk, 1:] = kernel @ self.projection
        return out


def unexplained_variance(features: Array) -> Array:
    """Return the share of each instance's prior variance that the inducing points miss."""
    return np.maximum(1 - np.einsum("ij,ij->i", features[:, 1:], features[:, 1:]), 0)
