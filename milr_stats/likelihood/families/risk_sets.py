"""Who is at risk at each time, and sums over them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from milr_stats._support import Array
from milr_stats.likelihood.families.outcome import Outcome


@dataclass(frozen=True, eq=False)
class RiskSets:
    """Bags grouped into moments: the distinct times of each stratum, the latest first.

    `moment` is each bag's, and `times` and `strata` are each moment's. `present` and `failing`
    hold the weights of the bags that leave, and that fail, at each moment: (n_moments, n_bags).
    `failures` sums the latter. Methods act on the first axis.
    """

    moment: Array
    times: Array
    strata: Array
    present: sparse.csr_array
    failing: sparse.csr_array
    failures: Array

    @classmethod
    def of(cls, outcome: Outcome) -> RiskSets:
        times, bags = outcome.labels, np.arange(len(outcome.labels))
        strata = outcome.columns.get("strata", np.zeros(len(times), dtype=np.intp))
        order = np.lexsort((-times, strata))
        times, strata = times[order], strata[order]
        fresh = np.append(True, (times[1:] != times[:-1]) | (strata[1:] != strata[:-1]))
        moment = np.empty_like(bags)
        moment[order] = fresh.cumsum() - 1
        present, failing = (
            sparse.csr_array((outcome.weights * share, (moment, bags)))
            for share in (1.0, events(outcome))
        )
        return cls(moment, times[fresh], strata[fresh], present, failing, failing.sum(axis=1))

    def at_risk(self, values: Array) -> Array:
        """Return the weighted sum, for each moment, over the bags that have lasted until it."""
        return _running_sums(self.present @ values, self.strata)

    def so_far(self, by_moment: Array) -> Array:
        """Return the sum, for each moment, over it and the earlier ones of its stratum."""
        return _running_sums(by_moment[::-1], self.strata[::-1])[::-1]

    def slots(self, efron: bool) -> tuple[Array, Array, Array]:
        """Return the terms of the partial likelihood: their moments, fractions and weights.

        Breslow has one for all the failures of a moment. Efron has one for each failure, and takes
        a growing fraction of the failing bags out of the risk set. With weights that are not
        frequencies, each of those terms has the mean weight.
        """
        if not efron:
            count = 1 * (self.failures > 0)
        elif (self.failing.data % 1 == 0).all():
            count = self.failures.astype(np.intp)
        else:
            count = (self.failing > 0).sum(axis=1)
        moments = np.arange(len(count)).repeat(count)
        turns = np.arange(len(moments)) - (count.cumsum() - count)[moments]
        return moments, turns / count[moments], self.failures[moments] / count[moments]


def events(outcome: Outcome) -> Array:
    """Return one for a bag that failed and zero for a censored one."""
    return outcome.columns.get("status", np.ones(len(outcome.labels)))


def _running_sums(values: Array, strata: Array) -> Array:
    if strata[0] == strata[-1]:
        return values.cumsum(axis=0)
    # By doubling. Subtracting the earlier strata from one running sum would lose small risk sets.
    sums, reach = values.copy(), 1
    while len(same := np.flatnonzero(strata[reach:] == strata[:-reach])):
        sums[same + reach] += sums[same]
        reach *= 2
    return sums
