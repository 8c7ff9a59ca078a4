"""How the risk may vary between clusters.

A cluster's position u = log λ, as in `tallies`, is its stratum's location plus a random offset.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from milr_stats._support import Array

_OFFSETS = np.arange(-70, 25, 0.02)
_LOCATIONS = np.arange(-45, 35, 0.25)


@dataclass(frozen=True, eq=False)
class Risks:
    """Log-normal λ whose log has standard deviation `sd`, or gamma λ with that of λ / mean."""

    sd: float
    gamma: bool = False

    @cached_property
    def _cumulative(self) -> Array:
        if self.gamma:
            return special.gammainc(self.sd**-2, np.exp(_OFFSETS) / self.sd**2)
        return special.ndtr(_OFFSETS / self.sd)

    def _masses(self, locations: Array, grid: Array) -> Array:
        edges = (grid[:-1] + grid[1:]) / 2 - locations[:, None]
        return np.diff(np.interp(edges, _OFFSETS, self._cumulative), prepend=0, append=1)

    @cached_property
    def _mean_logits(self) -> Array:
        grid = np.arange(_LOCATIONS[0] - 15, 4, 0.1)
        means = self._masses(_LOCATIONS, grid) @ -np.expm1(-np.exp(grid))
        return special.logit(np.minimum(means, 1 - 1e-15))

    def masses(self, logits: Array, grid: Array) -> Array:
        """Return the share of clusters nearest each position, for each logit of mean prevalence."""
        return self._masses(np.interp(logits, self._mean_logits, _LOCATIONS), grid)
