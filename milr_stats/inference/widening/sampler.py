"""Draws from a rough density of which only batched values are known.

Particles are tempered from a guiding mixture to the density (sequential Monte Carlo), which weighs
its modes against each other. They then go on as Metropolis chains, under a guide refitted to them.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from milr_stats._support import Array
from milr_stats.inference.widening.mixture import Mixture

#: Enough for a batch to repay NumPy's overheads, and to notice a mode with 2% of the mass.
N_CHAINS = 200
# The first stage chooses among this many draws, so that it often reaches the density at once.
_FIRST_DRAWS = 4 * N_CHAINS
# A stage goes as far as leaves this effective number of particles.
_SURVIVORS = N_CHAINS / 2
_MOVES_PER_STAGE = 2
# Complete separation in ten dimensions takes about eight.
_MAX_STAGES = 20
# Refits grow rarer, so that the later steps are those of a fixed Markov chain.
_REFITS = (0, 3, 7, 15)
# The first guide keeps this share, since a refitted one forgets what it has not yet met.
_DEFENCE = 0.15
# Local steps are sized for this rate, near the best for a random walk in a few dimensions.
_ACCEPTANCE = 0.35


class _Particles:
    """Points that follow guide^(1 − power) × density^power."""

    def __init__(
        self, log_density: Callable[[Array], Array], guide: Mixture, rng: np.random.Generator
    ) -> None:
        self.log_density, self.rng = log_density, rng
        self.points = guide.draw(_FIRST_DRAWS, rng)
        self.values = log_density(self.points)
        self.follow(guide)
        self.step_size, self.fresh_share = 0.6, 0.5

    def follow(self, guide: Mixture) -> None:
        self.guide = guide
        heights, self.parts = guide.density(self.points)
        self.excess = self.values - heights

    def temper(self, room: float) -> float:
        """Raise the power by as much of `room` as the particles bear, and return what is left."""
        rises = room * 0.7 ** np.arange(60)
        weights = np.exp(rises[:, None] * (self.excess - self.excess.max()))
        bearable = weights.sum(axis=1) ** 2 >= _SURVIVORS * (weights**2).sum(axis=1)
        # If most particles are impossible, no rise is bearable; the least one weeds them out.
        at = bearable.argmax() if bearable.any() else -1
        totals = weights[at].cumsum()
        marks = (np.arange(N_CHAINS) + self.rng.random()) / N_CHAINS
        kept = np.searchsorted(totals, marks * totals[-1])
        self.points, self.values = self.points[kept], self.values[kept]
        self.excess, self.parts = self.excess[kept], self.parts[:, kept]
        return room - rises[at]

    def move(self, power: float = 1.0) -> None:
        """Take a Metropolis step. Proposals are reversible for the guide, which so drops out."""
        fresh = np.roll(
            np.arange(N_CHAINS) < self.fresh_share * N_CHAINS, self.rng.integers(N_CHAINS)
        )
        sizes = np.where(fresh, 1, self.step_size)
        points = self.guide.step(self.points, self.parts, sizes, self.rng)
        values = self.log_density(points)
        heights, parts = self.guide.density(points)
        excess = values - heights
        taken = power * (self.excess - excess) < self.rng.standard_exponential(N_CHAINS)
        self.points = np.where(taken[:, None], points, self.points)
        self.values = np.where(taken, values, self.values)
        self.excess = np.where(taken, excess, self.excess)
        self.parts = np.where(taken, parts, self.parts)
        self.step_size = min(self.step_size * np.exp(taken[~fresh].mean() - _ACCEPTANCE), 0.95)
        # A fresh draw that is taken does the work of about three local steps.
        self.fresh_share = np.clip(3 * taken[fresh].mean(), 0.15, 0.85)


def run_chains(
    log_density: Callable[[Array], Array], guide: Mixture, n_steps: int, rng: np.random.Generator
) -> Array:
    """Return the chains after the first fifth of `n_steps`, shape (steps, N_CHAINS, d).

    `log_density` takes points (M, d) to values (M,), and −∞ marks what is impossible.
    """
    particles, room = _Particles(log_density, guide, rng), 1.0
    for _ in range(_MAX_STAGES):
        room, seen = particles.temper(room), []
        for _ in range(_MOVES_PER_STAGE):
            particles.move(1 - room)
            seen.append(particles.points)
        if room == 0:
            break
    fitted = guide
    for step in range(n_steps):
        if step in _REFITS:
            recent = np.concatenate(seen[len(seen) // 3 :][:: 1 + len(seen) // 8])
            fitted = fitted.refitted(recent).refitted(recent)
            particles.follow(fitted.joined(guide, _DEFENCE))
        particles.move()
        seen.append(particles.points)
    return np.array(seen[_MOVES_PER_STAGE + n_steps // 5 :])
