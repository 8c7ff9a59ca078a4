"""Who is at risk at each time, and sums over them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from milr_stats._support import Array
from milr_stats.likelihood.families.outcome import Outcome


@dataclass(frozen=True, eq=False)
class RiskSets:
    """Bags grouped into moments: the distinct times of each stratum, the latest first.

    `moment` is each bag's, and `times` and `strata` are each moment's. Under delayed entry, a bag
    is at risk from its own moment up to, but not at, the one that is its `stop`. `present` and
    `failing` hold the weights of the bags that leave, and that fail, at each moment:
    (n_moments, n_bags). `failures` sums the latter. Methods act on the first axis.
    """

    outcome: Outcome
    moment: Array
    stop: Array | None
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
        times, layers = times[order], strata[order]
        fresh = np.append(True, (times[1:] != times[:-1]) | (layers[1:] != layers[:-1]))
        moment, stop = np.empty_like(bags), None
        moment[order] = fresh.cumsum() - 1
        times, layers = times[fresh], layers[fresh]
        if "entry" in outcome.columns:
            # Complex numbers sort by their real part, and then by the imaginary one.
            stop = np.searchsorted(layers - 1j * times, strata - 1j * outcome.columns["entry"])
        present, failing = (
            sparse.csr_array((outcome.weights * share, (moment, bags)))
            for share in (1.0, events(outcome))
        )
        # A copy, since the outcome holds these sets and a cycle would keep both alive.
        known = outcome.changed()
        return cls(known, moment, stop, times, layers, present, failing, failing.sum(axis=1))

    @cached_property
    def _tree(self) -> tuple[sparse.csr_array, sparse.csr_array]:
        """Mark the nodes of a binary tree that lie above each moment, and that tile each bag's.

        Sums through them only add. Taking away the bags yet to enter would lose small risk sets.
        """
        count, size = len(self.times), 1 << (len(self.times) - 1).bit_length()
        leaves, bags = np.arange(count), np.arange(len(self.moment))
        low, high = self.moment + size, np.asarray(self.stop) + size
        above, tiles = [], []
        for level in range(size.bit_length()):
            above.append([leaves, (leaves + size) >> level])
            left, right = (low < high) & (low % 2 == 1), (low < high) & (high % 2 == 1)
            tiles += [[bags[left], low[left]], [bags[right], high[right] - 1]]
            low, high = (low + 1) // 2, high // 2
        return _marks(above, (count, 2 * size)), _marks(tiles, (len(bags), 2 * size))

    def at_risk(self, values: Array) -> Array:
        """Return the weighted sum, for each moment, over the bags that are at risk at it."""
        if self.stop is None:
            return _running_sums(self.present @ values, self.strata)
        above, tiles = self._tree
        return above @ (tiles.T @ (values.T * self.outcome.weights).T)

    @property
    def compares(self) -> Array:
        """Marks the moments at which a bag fails while another is at risk."""
        weights = self.outcome.weights
        n_at_risk = self.at_risk(1 / np.where(weights > 0, weights, np.inf))
        return (self.failures > 0) & (n_at_risk.round() > 1)

    def while_at_risk(self, by_moment: Array) -> Array:
        """Return the sum, for each bag, over the moments at which it is at risk."""
        if self.stop is None:
            return self.so_far(by_moment)[self.moment]
        above, tiles = self._tree
        return tiles @ (above.T @ by_moment)

    def so_far(self, by_moment: Array) -> Array:
        """Return the sum, for each moment, over it and the earlier ones of its stratum."""
        return _running_sums(by_moment[::-1], self.strata[::-1])[::-1]

    def slots(self, efron: bool) -> tuple[Array, Array, Array]:
        """Return the terms of the partial likelihood: their moments, fractions and weights.

        Breslow has one for all the failures of a moment. Efron has one for each failure, and takes
        a growing fraction of the failing bags out of the risk set. With weights that are not
        frequencies, each of those terms has the mean weight.
        """
        count = self._failed_copies() if efron else 1 * (self.failures > 0)
        moments = np.arange(len(count)).repeat(count)
        turns = np.arange(len(moments)) - (count.cumsum() - count)[moments]
        return moments, turns / count[moments], self.failures[moments] / count[moments]

    def _failed_copies(self) -> Array:
        """Count the bags that fail at each moment. A sampling weight makes no copies."""
        outcome = self.outcome
        copies, failed = outcome.weights, outcome.weights * events(outcome) > 0
        if "sampling_weights" in outcome.columns:
            copies = outcome.columns.get("freq_weights", np.ones(1))
        copies = failed if (copies * failed % 1).any() else copies * failed
        return np.bincount(self.moment, copies).astype(np.intp)


def events(outcome: Outcome) -> Array:
    """Return one for a bag that failed and zero for a censored one."""
    return outcome.columns.get("status", np.ones(len(outcome.labels)))


def _marks(places: list[list[Array]], shape: tuple[int, int]) -> sparse.csr_array:
    rows, columns = np.hstack(places)
    return sparse.csr_array((np.ones(len(rows)), (rows, columns)), shape)


def _running_sums(values: Array, strata: Array) -> Array:
    if strata[0] == strata[-1]:
        return values.cumsum(axis=0)
    # By doubling. Subtracting the earlier strata from one running sum would lose small risk sets.
    sums, reach = values.copy(), 1
    while len(same := np.flatnonzero(strata[reach:] == strata[:-reach])):
        sums[same + reach] += sums[same]
        reach *= 2
    return sums
