"""The inner folds of a blend, and the scale on which their losses are compared."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from milr_stats._support import Array
from milr_stats.fitting.tuning.ridge import tuning_folds
from milr_stats.likelihood.families import Family, Outcome

# About the standard error of the difference between two fits' mean log losses, times √n.
_NOISE = 0.5


@dataclass(frozen=True, eq=False)
class Folds:
    """Each of the `masks` marks one fold's held-out bags."""

    family: Family
    outcome: Outcome
    masks: list[Array]

    @classmethod
    def of(
        cls, family: Family, outcome: Outcome, groups: Array | None, rng: np.random.Generator
    ) -> Folds:
        strata = family.class_codes(outcome)
        if not family.categorical:
            # Events and censored times are spread evenly, but one censored unit cannot be.
            units = np.arange(len(strata)) if groups is None else groups
            strata = strata * (len(np.unique(units[(strata == 0) & (outcome.weights > 0)])) > 1)
        return cls(family, outcome, tuning_folds(outcome.changed(labels=strata), rng, groups))

    @property
    def noise(self) -> float:
        """The difference in loss that chance alone gives between two equally good fits."""
        return float(_NOISE / np.sqrt(np.sum(self.masks)))

    @property
    def held_out_weight(self) -> float:
        return float((self.masks @ self.outcome.weights).sum())

    def comparable(self, losses: Array) -> Array:
        """Put mean log losses on the scale of `members_`.

        That of a normal of variance 1 becomes log RMSE, which is the loss at the best variance. A
        partial likelihood grows with the risk sets, so it is measured from that of equal risks.
        """
        if self.family.categorical:
            return losses
        if not self.family.additive:
            return losses - self._loss_of_equal_risks
        return np.log(np.maximum(2 * losses - np.log(2 * np.pi), 1e-12)) / 2

    def partial_loss(self, risks: Array) -> float:
        """Return the mean loss that the held-out bags add to a partial likelihood at `risks`.

        It is the criterion of Verweij and van Houwelingen (1993), as in `held_out_loss`.
        """
        outcome = self.outcome
        parts = [outcome, *(outcome.changed(weights=outcome.weights * ~m) for m in self.masks)]
        whole, *others = (p.total(self.family.loglike(risks, p, np.empty(0))) for p in parts)
        return float(np.sum(others - whole) / self.held_out_weight)

    def out_of_fold(self, by_fold: list[Array]) -> Array:
        """Take each bag's risk from the fold that held it out, less that fold's training mean.

        A bag that no fold held out gets NaN.
        """
        found = np.full_like(by_fold[0], np.nan)
        for mask, risks in zip(self.masks, by_fold, strict=True):
            mean = np.average(risks, 1, self.outcome.weights * ~mask, keepdims=True)
            found[:, mask] = (risks - mean)[:, mask]
        return found

    @cached_property
    def _loss_of_equal_risks(self) -> float:
        return self.partial_loss(np.zeros((1, len(self.outcome.labels))))
