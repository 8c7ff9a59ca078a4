"""The likelihood of each stratum's pools as a function of one prevalence p.

Positions are u = log λ with λ = −log(1 − p), on which a rare trait is as easy as a common one. A
pool of m reads positive with probability π = Se − (Se + Sp − 1) exp(−mλ).
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import sparse

from milr_stats._support import Array
from milr_stats.frames.bags.layout import Layout

#: From a prevalence of 1e-14, which counts as 0. A test's statistic hardly turns within a step.
GRID = np.arange(np.log(1e-14), np.log(30), 0.2)
# Where even the smallest pool is truly negative with probability exp(−30), p counts as 1.
_SATURATED = 30


@dataclass(frozen=True, eq=False)
class Tallies:
    """Cells of like pools, stratum by stratum.

    `kinds` has the rows size, sensitivity and specificity; `kind` is each cell's column there.
    """

    strata: Layout
    positives: Array
    negatives: Array
    kind: Array
    kinds: Array

    def take(self, strata: Array) -> Tallies:
        layout, cells = self.strata.take(strata)
        used, kind = np.unique(self.kind[cells], return_inverse=True)
        counts = self.positives[cells], self.negatives[cells]
        return Tallies(layout, *counts, kind, self.kinds[:, used])

    def distinct(self) -> tuple[Tallies, Array]:
        """Merge the strata that are one cell with the same counts, and say where each went."""
        first, several = self.strata.bounds[:-1], self.strata.sizes > 1
        keys = {"kind": self.kind[first], "own": np.where(several, first, -1)}
        keys |= {"positives": self.positives[first], "negatives": self.negatives[first]}
        codes = pd.DataFrame(keys).groupby(list(keys), sort=False).ngroup().to_numpy()
        return self.take(np.unique(codes, return_index=True)[1]), codes

    @cached_property
    def pools(self) -> Array:
        """The number of pools in each cell."""
        return self.positives + self.negatives

    @cached_property
    def individuals(self) -> Array:
        """The number of individuals in each stratum."""
        return self.strata.sum(self.pools * self.kinds[0, self.kind])

    @cached_property
    def reach(self) -> Array:
        """Marks, for each stratum, the points of `GRID` at which p does not yet count as 1."""
        smallest = -self.strata.max(-self.kinds[0, self.kind])
        return np.log(_SATURATED / smallest)[:, None] >= GRID

    def at(self, u: Array) -> Curves:
        """Evaluate each stratum at a position of its own."""

        def total(if_positive: Array, if_negative: Array) -> Array:
            return self.strata.sum(self.positives * if_positive + self.negatives * if_negative)

        return Curves(self.kinds[:, self.kind], self.strata.expand(np.exp(u)), total)

    @cached_property
    def on_grid(self) -> Curves:
        """Every stratum at every point of `GRID`. Like pools are evaluated once for all strata."""
        places, shape = (self.kind, self.strata.bounds), (self.strata.n_bags, self.kinds.shape[1])
        positives = sparse.csr_array((self.positives, *places), shape)
        negatives = sparse.csr_array((self.negatives, *places), shape)

        def total(if_positive: Array, if_negative: Array) -> Array:
            return positives @ if_positive + negatives @ if_negative

        return Curves(self.kinds[:, :, None], np.exp(GRID), total)


class Curves:
    """The log-likelihood and its statistics in λ. `total` adds a term for each pool by stratum."""

    def __init__(self, kinds: Array, rate: Array, total: Callable[[Array, Array], Array]) -> None:
        self._size, self._sensitivity, specificity = kinds
        self._span, self._total = self._sensitivity + specificity - 1, total
        self._load = self._size * rate
        self._reads_positive = (1 - specificity) - self._span * np.expm1(-self._load)

    @cached_property
    def loglike(self) -> Array:
        missed, clean = np.log(1 - self._sensitivity), np.log(self._span) - self._load
        return self._total(np.log(self._reads_positive), np.logaddexp(missed, clean))

    @cached_property
    def _pulls(self) -> tuple[Array, Array]:
        """a = π′/π and b = π′/(1 − π): a pool's score is a if it reads positive, and else −b."""
        # The cap keeps b from 0/0 under a perfect assay.
        clean = self._span * np.exp(-np.minimum(self._load, 200))
        slope = self._size * clean
        return slope / self._reads_positive, slope / (1 - self._sensitivity + clean)

    @cached_property
    def score(self) -> Array:
        up, down = self._pulls
        return self._total(up, -down)

    @cached_property
    def information(self) -> Array:
        return self._weighted(1)

    def _weighted(self, values: Array | float) -> Array:
        """Add values over the pools, each times its information ab."""
        terms = self._pulls[0] * self._pulls[1] * values
        return self._total(terms, terms)

    @cached_property
    def firth_score(self) -> Array:
        """The score less the information times the first-order bias of p.

        For binomial counts that bias is −Σ v π″/π′ / 2I² in derivatives by p, v being a pool's
        information; here π″/π′ = −(m − 1)/(1 − p), whatever the assay.
        """
        return self.score - self._weighted(self._size - 1) / (2 * self.information)

    @cached_property
    def standardised_score(self) -> Array:
        return self.score / np.sqrt(self.information)

    @cached_property
    def skewness(self) -> Array:
        """The score's skewness: a pool's third moment is π a³ − (1 − π) b³ = ab (a − b)."""
        up, down = self._pulls
        return self._weighted(up - down) / self.information**1.5
