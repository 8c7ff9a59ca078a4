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

LONELY = ("adjust", "certainty")


@dataclass(frozen=True, eq=False)
class SurveyDesign(Record):
    """`units` numbers the bags by sampling unit, and `strata` numbers those units by stratum.

    A bag that is its own unit may stand for several `copies` of it. `totals` sums the likelihood's
    terms, under their weights, into one copy of each unit. A unit whose sampling weights are all
    zero still counts in the spread, so that such weights pick out a domain of the survey, but not
    in the degrees of freedom. `lonely` says what is done with a stratum of one unit.
    """

    units: Array
    strata: Array
    copies: Array
    totals: sparse.csr_array
    lonely: str | None = None

    @classmethod
    def of(cls, setup: Setup, groups: Any, strata: Any, lonely: str | None = None) -> SurveyDesign:
        layers = np.zeros(len(setup.sample("A design with strata").labels), dtype=np.intp)
        layers = layers if strata is None else clusters_of(setup, strata, "strata")
        return cls._within(setup, groups, layers, lonely, strata)

    def regrouped(self, setup: Setup, groups: Any) -> SurveyDesign:
        """Return the design with other units, or with None the bags, in the same strata."""
        return self._within(setup, groups, self.strata[self.units], self.lonely)

    @classmethod
    def _within(
        cls, setup: Setup, groups: Any, layers: Array, lonely: str | None, strata: Any = None
    ) -> SurveyDesign:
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
        alone = np.isin(layers, np.flatnonzero(np.bincount(of_units, copies) == 1))
        if lonely is None and alone.any():
            if strata is None:
                raise ValueError(
                    "Design-based errors need at least two units in each stratum. Check the groups."
                )
            raise ValueError(
                f"The stratum {listing(sample.bag_values(strata, 'strata')[alone].unique())} has "
                "only one sampling unit, so its spread cannot be estimated. Merge it with a "
                "similar stratum, or add to cov_kwds 'lonely': 'adjust', which errs on the safe "
                "side, or 'lonely': 'certainty', if the unit was sure to be sampled."
            )
        places, weights = unit.of_units(units), unit.weights(sample.weights)
        shares = weights / np.where(copies > 0, copies, 1)[places]
        totals = sparse.csr_array((shares, (places, np.arange(len(places)))))
        design = cls(units, of_units, copies, totals, lonely)
        if design.n_units <= design.n_strata:
            where = "" if design.n_strata == 1 else " in each stratum"
            raise ValueError(
                f"Only one sampling unit has any weight{where}, so no degrees of freedom are left "
                "for design-based errors. Check the weights and groups, or take a wider domain."
            )
        return design

    @property
    def _sizes(self) -> Array:
        return np.bincount(self.strata, self.copies)

    @property
    def _weighted(self) -> Array:
        return self.totals.sum(axis=1) > 0

    @property
    def n_units(self) -> int:
        """The number of units that have any weight."""
        return round(self.copies[self._weighted].sum())

    @property
    def n_strata(self) -> int:
        """The number of strata that have any weight."""
        return len(np.unique(self.strata[self._weighted]))

    def meat(self, scores: Array) -> Array:
        """Return Σ_h n_h / (n_h − 1) Σ (z − z̄_h)(z − z̄_h)ᵀ over the units' totals z of `scores`.

        A lonely unit adds nothing, or under "adjust" is measured from the mean of all units.
        """
        totals, sizes = self.totals @ scores, self._sizes[self.strata]
        shares = self.copies / np.where(sizes > 0, sizes, 1)
        members = sparse.csr_array((shares, (self.strata, np.arange(len(sizes)))))
        centres = (members @ totals)[self.strata]
        if self.lonely == "adjust":
            centres[sizes == 1] = np.average(totals, axis=0, weights=self.copies)
        centred, factors = totals - centres, sizes / np.where(sizes > 1, sizes - 1, 1)
        return (centred.T * (self.copies * factors)) @ centred

    def resampled(self, rng: np.random.Generator) -> Array:
        """Return a factor for each bag's weight: n_h − 1 draws of units a stratum (Rao and Wu)."""
        order, sizes = np.argsort(self.strata, kind="stable"), np.rint(self._sizes).astype(np.intp)
        slots = order.repeat(np.rint(self.copies[order]).astype(np.intp))
        layers = np.arange(len(sizes)).repeat(np.maximum(sizes - 1, 0))
        drawn = slots[(sizes.cumsum() - sizes)[layers] + rng.integers(sizes[layers])]
        factors = np.bincount(drawn, (sizes / np.maximum(sizes - 1, 1))[layers], len(self.copies))
        if (alone := sizes[self.strata] == 1).any():
            # A factor of 0 or 2 has the variance that "adjust" gives a lonely unit.
            factors[alone] = 2 * rng.integers(2, size=alone.sum()) if self.lonely == "adjust" else 1
        return (factors / np.where(self.copies > 0, self.copies, 1))[self.units]
