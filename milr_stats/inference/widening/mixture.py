"""Mixtures of normal distributions, which guide the sampler."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from milr_stats._support import Array

# A refitted component counts its old shape as this many points for each dimension.
_INERTIA = 8
# A component that explains less than this share of the points is not worth its cost.
_LEAST_SHARE = 0.02


@dataclass(frozen=True, eq=False)
class Mixture:
    """Components with `shares` (C,), `means` (C, d) and `covariances` (C, d, d)."""

    shares: Array
    means: Array
    covariances: Array

    @cached_property
    def _roots(self) -> Array:
        return np.linalg.cholesky(self.covariances).transpose(0, 2, 1)

    @cached_property
    def _whiteners(self) -> Array:
        return np.linalg.inv(self._roots)

    @cached_property
    def _log_heights(self) -> Array:
        return np.log(self.shares) - np.log(np.einsum("cii->ci", self._roots)).sum(axis=1)

    def density(self, points: Array) -> tuple[Array, Array]:
        """Return the log density up to a constant, and each component's part of it, (C, M)."""
        white = (points - self.means[:, None]) @ self._whiteners
        logs = self._log_heights[:, None] - np.einsum("cmd,cmd->cm", white, white) / 2
        top = logs.max(axis=0)
        parts = np.exp(logs - top)
        total = parts.sum(axis=0)
        return top + np.log(total), parts / total

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        """Return independent draws."""
        nowhere = np.zeros((count, self.means.shape[1]))
        return self.step(nowhere, np.ones((len(self.shares), count)), np.ones(count), rng)

    def step(self, points: Array, parts: Array, sizes: Array, rng: np.random.Generator) -> Array:
        """Move points by a kernel that is reversible for the mixture.

        A point picks a component by its `parts`, and goes to m + √(1 − size²) (x − m) + size ε,
        with ε from that component (preconditioned Crank–Nicolson). Size one draws afresh.
        """
        odds = np.where(sizes < 1, parts, self.shares[:, None]).cumsum(axis=0)
        chosen = (rng.random(len(points)) * odds[-1] > odds).sum(axis=0)
        noise = (rng.standard_normal(points.shape) @ self._roots)[chosen, np.arange(len(points))]
        means, sizes = self.means[chosen], sizes[:, None]
        return means + np.sqrt(1 - sizes**2) * (points - means) + sizes * noise

    def refitted(self, points: Array) -> Mixture:
        """Take one step of expectation–maximisation towards the points."""
        parts = self.density(points)[1]
        used = parts.mean(axis=1) >= min(_LEAST_SHARE, parts.mean(axis=1).max())
        parts, inertia = parts[used], _INERTIA * points.shape[1]
        counts = parts.sum(axis=1)
        means = parts @ points / counts[:, None]
        centred = points - means[:, None]
        scatter = (centred * parts[:, :, None]).transpose(0, 2, 1) @ centred
        scatter += inertia * self.covariances[used]
        return Mixture(counts / counts.sum(), means, scatter / (counts + inertia)[:, None, None])

    def joined(self, other: Mixture, share: float) -> Mixture:
        """Return the mixture in which `other` has this share."""
        return Mixture(
            np.concatenate([(1 - share) * self.shares, share * other.shares]),
            np.concatenate([self.means, other.means]),
            np.concatenate([self.covariances, other.covariances]),
        )
