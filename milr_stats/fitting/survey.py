"""A survey's sampling units and strata, and the spread of totals that follows from them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from milr_stats._records import Record
from milr_stats._support import Array, listing
from milr_stats.fitting.setup import Setup, clusters_of


@dataclass(frozen=True, eq=False)
class SurveyDesign(Record):
    """`units` numbers the bags by sampling unit, and `strata` numbers those units by stratum.

    A bag that is its own unit may stand for several `copies` of it. `totals` sums the likelihood's
    terms, under their weights, into one copy of each unit. A unit whose sampling weights are all
    zero still counts, so that such weights pick out a domain of the survey.
    """

    units: Array
    strata: Array
    copies: Array
    totals: sparse.csr_array

    @classmethod
    def of(cls, setup: Setup, groups: Any, strata: Any) -> SurveyDesign:
        sample = setup.sample("A design with strata")
        if strata is None:
            return cls._within(setup, groups, np.zeros(len(sample.labels), dtype=np.intp))
        return cls._within(setup, groups, clusters_of(setup, strata, "strata"), strata)

    def regrouped(self, setup: Setup, groups: Any) -> SurveyDesign:
        """Return the design with other units, or with None the bags, in the same strata."""
        return self._within(setup, groups, self.strata[self.units])

    @classmethod
    def _within(cls, setup: Setup, groups: Any, layers: Array, strata: Any = None) -> SurveyDesign:
        """`layers` numbers the bags by stratum; the caller's `strata` name those in an error."""
        sample, unit, bags = (
            setup.sample("A design with strata"),
            setup.unit,
            np.arange(len(layers)),
        )
        frequencies = sample.columns.get("freq_weights", np.ones(len(bags)))
        if groups is None:
            units = bags if unit.codes is None else unit.codes
            copies = unit.of_units(frequencies)
        else:
            # Units may be numbered afresh in each stratum.
            units = pd.factorize(layers * len(bags) + clusters_of(setup, groups), sort=True)[0]
            copies = 1.0 * (np.bincount(units, frequencies) > 0)
        of_units = np.zeros(len(copies), dtype=np.intp)
        of_units[units] = layers
        if (lonely := np.isin(layers, np.flatnonzero(np.bincount(of_units, copies) == 1))).any():
            if strata is None:
                raise ValueError(
                    "Design-based errors need at least two units in each stratum. Check the groups."
                )
            raise ValueError(
                f"The stratum {listing(sample.bag_values(strata, 'strata')[lonely].unique())} has "
                "only one sampling unit, so its spread cannot be estimated. Merge it with a "
                "similar stratum."
            )
        places, weights = unit.of_units(units), unit.weights(sample.weights)
        shares = weights / np.where(copies > 0, copies, 1)[places]
        totals = sparse.csr_array((shares, (places, np.arange(len(places)))))
        return cls(units, of_units, copies, totals)

    @property
    def _sizes(self) -> Array:
        return np.bincount(self.strata, self.copies)

    @property
    def n_units(self) -> int:
        return round(self.copies.sum())

    @property
    def n_strata(self) -> int:
        return int(np.count_nonzero(self._sizes))

    def meat(self, scores: Array) -> Array:
        """Return Σ_h n_h / (n_h − 1) Σ (z − z̄_h)(z − z̄_h)ᵀ over the units' totals z of `scores`."""
        totals, sizes = self.totals @ scores, np.maximum(self._sizes, 2)[self.strata]
        members = sparse.csr_array((self.copies / sizes, (self.strata, np.arange(len(sizes)))))
        centred = totals - (members @ totals)[self.strata]
        return (centred.T * (self.copies * sizes / (sizes - 1))) @ centred

    def resampled(self, rng: np.random.Generator) -> Array:
        """Return a factor for each bag's weight: n_h − 1 draws of units a stratum (Rao and Wu)."""
        order, sizes = np.argsort(self.strata, kind="stable"), np.rint(self._sizes).astype(np.intp)
        slots = order.repeat(np.rint(self.copies[order]).astype(np.intp))
        layers = np.arange(len(sizes)).repeat(np.maximum(sizes - 1, 0))
        drawn = slots[(sizes.cumsum() - sizes)[layers] + rng.integers(sizes[layers])]
        factors = np.bincount(drawn, (sizes / np.maximum(sizes - 1, 1))[layers], len(self.copies))
        return (factors / np.where(self.copies > 0, self.copies, 1))[self.units]
