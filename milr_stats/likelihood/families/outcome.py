"""What is known of each bag."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from milr_stats._support import Array


@dataclass(frozen=True, eq=False)
class Outcome:
    """Each bag's response, its weight, and its further `columns`, such as an assay or a status.

    The response is a number, or the code of a class with 0 for the baseline.
    """

    labels: Array
    weights: Array
    columns: dict[str, Array] = field(default_factory=dict)
    _derived: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    def take(self, bags: Array | slice) -> Outcome:
        columns = {name: values[bags] for name, values in self.columns.items()}
        return Outcome(self.labels[bags], self.weights[bags], columns)

    def changed(self, **per_bag: Array) -> Outcome:
        """Return the outcome with other `labels`, `weights` or columns."""
        columns = {"labels": self.labels, "weights": self.weights} | self.columns | per_bag
        return Outcome(columns.pop("labels"), columns.pop("weights"), columns)

    @classmethod
    def joined(cls, outcomes: list[Outcome]) -> Outcome:
        return cls(
            np.concatenate([one.labels for one in outcomes]),
            np.concatenate([one.weights for one in outcomes]),
            {n: np.concatenate([one.columns[n] for one in outcomes]) for n in outcomes[0].columns},
        )

    def total(self, values: Array) -> Array:
        """Sum over bags, on the last axis. One without weight adds nothing, even if impossible."""
        total = values @ self.weights
        if np.isfinite(total).all():
            return total
        return np.where(self.weights > 0, values, 0) @ self.weights

    def tallies(self) -> Array:
        """Return each bag's failures and successes among its trials, shape (2, n_bags)."""
        return np.array([self.columns["trials"] - self.labels, self.labels])

    def single_trials(self) -> tuple[Array, Array, Array]:
        """Return bags, labels and weights in which a bag of trials stands once for each class."""
        bags = np.arange(len(self.labels))
        if "trials" not in self.columns:
            return bags, self.labels, self.weights
        labels = np.arange(2).repeat(len(bags))
        return np.tile(bags, 2), labels, (self.tallies() * self.weights).ravel()

    def derived(self, key: Hashable, compute: Callable[[Outcome], Any]) -> Any:
        """Return what a family works out from the outcome alone, computing it only once."""
        if key not in self._derived:
            self._derived[key] = compute(self)
        return self._derived[key]
