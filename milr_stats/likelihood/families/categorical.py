"""What the families of classes share: everything that follows from the class probabilities."""

from __future__ import annotations

import numpy as np
from scipy.special import expit, logsumexp

from milr_stats._support import Array
from milr_stats.likelihood.families.family import Family
from milr_stats.likelihood.families.outcome import Outcome


class Categorical(Family):
    """A family that has `log_probabilities`."""

    def loglike(self, logits: Array, outcome: Outcome, extra: Array) -> Array:
        log_p = self.log_probabilities(logits, outcome, extra)
        return log_p[..., outcome.labels, np.arange(len(outcome.labels))]

    def unlinked(self, values: Array, outcome: Outcome | None) -> tuple[Array, Array]:
        return expit(values), expit(values) * expit(-values)

    def means(self, logits: Array, outcome: Outcome | None, extra: Array) -> Array:
        return np.exp(self.log_probabilities(logits, outcome, extra))

    def residuals(self, kind: str, logits: Array, outcome: Outcome, extra: Array) -> Array:
        log_p, labels = self.log_probabilities(logits, outcome, extra), outcome.labels
        observed = np.arange(len(log_p))[:, None] == labels
        if kind == "response":
            return np.where(observed, -np.expm1(log_p), -np.exp(log_p))
        if kind == "pearson":
            log_odds = log_p - log_of_the_rest(log_p)
            return np.where(observed, 1, -1) * np.exp(np.where(observed, -log_odds, log_odds) / 2)
        loglikes = log_p[labels, np.arange(len(labels))]
        return (self.direction(log_p, labels) * np.sqrt(np.maximum(-2 * loglikes, 0)))[None]

    def direction(self, log_p: Array, labels: Array) -> Array:
        """Return the sign of each deviance residual: negative for the baseline."""
        return np.where(labels > 0, 1, -1)

    def log_tails(self, logits: Array, outcome: Outcome, extra: Array) -> Array:
        log_p = self.log_probabilities(logits, outcome, extra)
        sides = np.sign(np.arange(len(log_p))[:, None] - outcome.labels)
        return np.array([logsumexp(np.where(sides == s, log_p, -np.inf), 0) for s in (-1, 0, 1)])

    def draw(
        self, logits: Array, outcome: Outcome, extra: Array, rng: np.random.Generator
    ) -> dict[str, Array]:
        below = np.exp(self.log_probabilities(logits, outcome, extra)).cumsum(axis=0)[:-1]
        return {"labels": (rng.random(logits.shape[1]) >= below).sum(axis=0)}


def log_of_the_rest(log_p: Array) -> Array:
    """Return log(1 − P) for each class, from the others, so that a P near one keeps its digits."""
    return np.array([logsumexp(np.delete(log_p, c, 0), axis=0) for c in range(len(log_p))])
