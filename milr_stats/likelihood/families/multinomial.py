"""Several classes without an order: the baseline-category logit."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from milr_stats._support import Array
from milr_stats.likelihood.families.categorical import Categorical, log_of_the_rest
from milr_stats.likelihood.families.family import Linked, ResponseSummary, Terms
from milr_stats.likelihood.families.outcome import Outcome
from milr_stats.likelihood.pooling.rule import log_probabilities


@dataclass(frozen=True)
class Multinomial(Categorical):
    """A logit against the baseline for each other class, of `size` classes in all."""

    size: int

    title: ClassVar[str] = "multinomial"

    @property
    def n_logits(self) -> int:
        return self.size - 1

    @property
    def n_classes(self) -> int:
        return self.size

    @property
    def has_logits(self) -> bool:
        return True

    @property
    def ratio(self) -> str:
        return "odds_ratio"

    @property
    def traits(self) -> set[str]:
        return super().traits | {"multinomial", *["several logits"] * (self.size > 2)}

    @property
    def tasks(self) -> list[str]:
        return ["A multinomial model"]

    def start(self, response: ResponseSummary) -> Array:
        totals = response.class_totals + 0.5
        return np.log(totals[1:] / totals[0])

    def log_probabilities(self, logits: Array, outcome: Outcome | None, extra: Array) -> Array:
        return log_probabilities(logits)

    def terms(self, logits: Array, outcome: Outcome, extra: Array) -> Terms:
        log_p = log_probabilities(logits)
        observed = outcome.labels, np.arange(len(outcome.labels))
        residual = -np.exp(log_p)
        probabilities = -residual[1:]
        residual[observed] = -np.expm1(log_p[observed])
        weight = probabilities if self.size > 2 else np.exp(log_p.sum(axis=0, keepdims=True))
        return Terms(log_p[observed], residual[1:], weight)

    def weight_rate(self, logits: Array, outcome: Outcome) -> Array:
        """Return the slope of the log information in the bag logit, for two classes."""
        return -np.tanh(logits / 2)

    def linked(self, logits: Array, extra: Array) -> Linked:
        """Return the logit of each class against the rest."""
        log_p = log_probabilities(logits)
        rest = log_of_the_rest(log_p)
        own = np.eye(self.size, dtype=bool)[:, 1:, None]
        # Its slope is one in its own logit, and minus another class's share of the rest in theirs.
        shares = np.exp(np.where(own, 0, log_p[1:] - rest[:, None]))
        return Linked(log_p - rest, np.where(own, 1, -shares))
