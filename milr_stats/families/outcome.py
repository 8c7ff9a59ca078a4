"""The likelihood of the bags' labels, given their logits."""

from __future__ import annotations

from dataclasses import dataclass, fields
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import log_expit

from milr_stats._support import Array
from milr_stats.pooling.rule import log_probabilities


class LabelTerms(NamedTuple):
    """Each bag's log-likelihood and its derivatives in the bag logits, for one copy of the bag.

    `loglike` is (n_bags,) and the others (K, n_bags). With one logit, `weight` is the expected
    information and `excess` what the observed one adds. With more, `weight` holds the
    probabilities P, and both kinds of information are diag(P) − P Pᵀ.
    """

    loglike: Array
    residual: Array
    weight: Array
    excess: Array | None = None


@dataclass(frozen=True, eq=False)
class Outcome:
    """What is known of each bag: its class (0 is the baseline), frequency and assay."""

    labels: Array
    weights: Array
    sensitivity: Array | None = None
    specificity: Array | None = None

    def take(self, bags: Array | slice) -> Outcome:
        parts = (getattr(self, field.name) for field in fields(self))
        return Outcome(*(None if part is None else part[bags] for part in parts))  # type: ignore[arg-type]

    @classmethod
    def joined(cls, outcomes: list[Outcome]) -> Outcome:
        parts = ([getattr(one, field.name) for one in outcomes] for field in fields(cls))
        return cls(*(None if part[0] is None else np.concatenate(part) for part in parts))  # type: ignore[arg-type]

    @cached_property
    def _signs(self) -> Array:
        return 2.0 * self.labels - 1

    def log_probabilities(self, logits: Array) -> Array:
        """Return the log probability of each label, shape (K + 1, n_bags)."""
        return label_log_probabilities(logits, self.sensitivity, self.specificity)

    def terms(self, logits: Array) -> LabelTerms:
        if self.sensitivity is not None:
            return self._assay_terms(logits)
        if len(logits) == 1:
            margins = self._signs * logits
            odds = np.exp(-np.abs(margins))
            likelier = 1 / (1 + odds)
            rarer = odds * likelier
            loglike = np.minimum(margins, 0) - np.log1p(odds)
            wrong = np.where(margins > 0, rarer, likelier)
            return LabelTerms(loglike[0], self._signs * wrong, rarer * likelier)
        log_p = log_probabilities(logits)
        observed = self.labels, np.arange(len(self.labels))
        residual = -np.exp(log_p)
        probabilities = -residual[1:]
        residual[observed] += 1
        return LabelTerms(log_p[observed], residual[1:], probabilities)

    def _assay_terms(self, logits: Array) -> LabelTerms:
        log_p = self.log_probabilities(logits)
        loglike = np.where(self.labels == 1, log_p[1], log_p[0])
        log_slope = self._log_slope(logits)
        residual = self._signs * np.exp(log_slope - loglike)
        expected = np.exp(2 * log_slope - log_p.sum(axis=0))
        observed = residual * (residual + np.tanh(logits / 2))
        return LabelTerms(loglike, residual, expected, observed - expected)

    def _log_slope(self, logits: Array) -> Array:
        """Return the log of the slope of P(label 1) in the bag logit."""
        log_slope = log_expit(logits) + log_expit(-logits)
        if self.sensitivity is None:
            return log_slope
        return log_slope + np.log(self.sensitivity + self.specificity - 1)

    def weight_rate(self, logits: Array) -> Array:
        """Return the slope of the log expected information in the logit of a binary bag."""
        against, towards = np.exp(self._log_slope(logits) - self.log_probabilities(logits))
        return against - towards - 2 * np.tanh(logits / 2)

    def draw_labels(self, logits: Array, rng: np.random.Generator) -> Array:
        """Draw one label for each bag."""
        below = np.exp(self.log_probabilities(logits)).cumsum(axis=0)[:-1]
        return (rng.random(logits.shape[1]) >= below).sum(axis=0)


def label_log_probabilities(
    logits: Array, sensitivity: Array | None, specificity: Array | None
) -> Array:
    """Return the log probability of each label, through an imperfect assay if there is one."""
    truth = log_probabilities(logits)
    if sensitivity is None or specificity is None:
        return truth
    with np.errstate(divide="ignore"):
        if_negative = np.log([specificity, 1 - specificity])
        if_positive = np.log([1 - sensitivity, sensitivity])
    return np.logaddexp(if_negative + truth[0], if_positive + truth[1])
