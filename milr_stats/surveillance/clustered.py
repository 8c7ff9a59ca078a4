"""The prevalence of the whole catch, where clusters differ in risk.

It is Σ share of the individuals × the cluster's own prevalence. The interval is a gamma interval
for that sum, from the spread between clusters. A stratum uses its own
pools alone.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import special, stats

from milr_stats._support import Array
from milr_stats.frames.bags.layout import Layout
from milr_stats.surveillance.estimates import likelihood_of_all_infected, point_estimate
from milr_stats.surveillance.tallies import Tallies

# Of the test for too many positive pairs. It is fixed, so that intervals of all levels are nested.
_PAIRS_LEVEL = 0.05
# A cluster is saturated if a prevalence of 1 has this share of its highest likelihood.
_SATURATED_LIKELIHOOD = 0.5


class Catch(NamedTuple):
    """For each stratum: its prevalence with the interval's ends, and its saturated clusters."""

    estimates: Array
    saturated: Array


@dataclass(frozen=True, eq=False)
class ClusteredStrata:
    """Strata whose pools fall into clusters.

    Attributes
    ----------
    strata : Layout
        A row for each cluster of each stratum. With counts, a row stands for several like ones.
    tallies : Tallies
        The pools of each row, as a stratum of their own.
    """

    strata: Layout
    tallies: Tallies

    def estimate(self, plain: Array, estimator: str, alpha: float) -> Catch:
        """Extend `plain`, the estimates and intervals that take the pools as independent."""
        caught = self.tallies.individuals
        infected = self._infected(self.strata.expand(plain[:, 0]), estimator)
        total = self._total(caught)
        centre = (self._total(infected) / total).clip(0, 1)
        lower, upper = self._gamma_interval(infected, caught, centre * total, alpha) / total
        # Nothing bounds a saturated cluster's prevalence, so the upper end takes it as 1.
        saturated = self._saturated(infected)
        unseen = self._total(saturated * np.maximum(caught - infected, 0)) / total
        lower = np.minimum(np.minimum(lower, plain[:, 1]), centre)
        upper = np.clip(np.maximum(upper, plain[:, 2]) + unseen, centre, 1)
        return Catch(np.column_stack([centre, lower, upper]), self._total(1 * saturated))

    def _total(self, values: Array) -> Array:
        return self.strata.sum(self.strata.counted(values))

    def _infected(self, plain: Array, estimator: str) -> Array:
        """Estimate each cluster's infected individuals. `plain` is its stratum's prevalence.

        False positives act as a further load of log(Se / (Se + Sp − 1)) on every pool. They are
        counted as infections and then taken off, which may leave less than zero: to cut each
        cluster's estimate at zero would bias their sum.
        """
        tallies, clusters = self.tallies, self.tallies.strata
        size, sensitivity, specificity = tallies.kinds[:, tallies.kind]
        fully_specific = np.vstack([tallies.kinds[:2], np.ones_like(tallies.kinds[2])])
        apparent, caught = replace(tallies, kinds=fully_specific), tallies.individuals
        found, positive = np.zeros(clusters.n_bags), clusters.sum(tallies.positives) > 0
        found[positive] = _finite_estimate(apparent, np.flatnonzero(positive), estimator)

        # A positive pool holds at least one infected individual. Where no pool of the cluster is
        # negative, it holds at least the number expected at the stratum's prevalence.
        risk = clusters.expand(np.where(clusters.sum(tallies.negatives) == 0, plain, 0))
        with np.errstate(divide="ignore", invalid="ignore"):
            per_pool = np.fmax(size * risk / -np.expm1(size * np.log1p(-risk)), 1)
        least = clusters.sum(tallies.positives / sensitivity * per_pool)
        infected = np.maximum(found * caught, least)

        false_load = np.log(sensitivity / (sensitivity - (1 - specificity)))
        false_rate = clusters.sum(tallies.pools * false_load) / caught
        return infected - (caught - infected) * np.expm1(false_rate)

    def _gamma_interval(self, infected: Array, caught: Array, total: Array, alpha: float) -> Array:
        """Return the ends of the interval for each stratum's `total` of infected individuals."""
        residuals = infected - caught * self.strata.expand(total / self._total(caught))
        df = np.maximum(self.strata.instances - 1, 1)
        # Student's t allows for a variance that is estimated from few clusters.
        few = (stats.t.isf(alpha / 2, df) / stats.norm.isf(alpha / 2)) ** 2
        variance = few * (df + 1) / df * self._total(residuals**2)
        # At most the compound Poisson variance, by which one positive pool is one Poisson event.
        variance = np.minimum(variance, self._total(infected**2))
        # Risks are skewed, so the upper end allows for one more cluster like the worst.
        worst = np.maximum(self.strata.max(residuals), 0)
        lower = _gamma_quantile(alpha / 2, total, variance)
        return np.array([lower, _gamma_quantile(1 - alpha / 2, total + worst, variance + worst**2)])

    def _saturated(self, infected: Array) -> Array:
        """Mark clusters with three or more positive pools, and no negatives but the assay's misses.

        Two positives of two are common by chance, so such pairs count only where a stratum has
        more of them than its other clusters' prevalence explains.
        """
        tallies, caught = self.tallies, self.tallies.individuals
        positives, pools = map(tallies.strata.sum, (tallies.positives, tallies.pools))
        saturated = positives > 2
        if saturated.any():
            candidates = tallies.take(np.flatnonzero(saturated))
            saturated[saturated] = likelihood_of_all_infected(candidates) >= _SATURATED_LIKELIHOOD

        pairs = (pools == 2) & (positives == 2)
        others = ~(saturated | pairs)
        risk = self._total(others * infected) / np.maximum(self._total(others * caught), 1)
        size, sensitivity, specificity = tallies.kinds[:, tallies.kind]
        clean = tallies.strata.expand(self.strata.expand(1 - risk.clip(0, 1))) ** size
        reads_positive = sensitivity * (1 - clean) + (1 - specificity) * clean
        chances = np.multiply.reduceat(reads_positive**tallies.pools, tallies.strata.bounds[:-1])
        expected = self._total((pools == 2) * chances)
        unexplained = stats.poisson.sf(self._total(1 * pairs) - 1, expected) < _PAIRS_LEVEL
        return saturated | (pairs & self.strata.expand(unexplained))


def _finite_estimate(tallies: Tallies, chosen: Array, estimator: str) -> Array:
    """Estimate these strata. Where the likeliest prevalence is 1, Firth's takes its place."""
    if not len(chosen):
        return np.zeros(0)
    found = point_estimate(tallies.take(chosen), estimator)
    if estimator == "mle":
        found[found == 1] = _finite_estimate(tallies, chosen[found == 1], "firth")
    return found


def _gamma_quantile(level: float, mean: Array, variance: Array) -> Array:
    spread = (mean > 0) & (variance > (1e-8 * mean) ** 2)
    with np.errstate(divide="ignore", invalid="ignore"):
        shape = np.where(spread, mean**2 / variance, 1)
    return np.where(spread, mean * special.gammaincinv(shape, level) / shape, mean)
