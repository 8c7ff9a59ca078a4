"""Class probabilities averaged over bags, for marginal effects and prevalence."""

from __future__ import annotations

from typing import Any

import numpy as np

from milr_stats._support import Array
from milr_stats.engine.derivatives import BlockState
from milr_stats.engine.likelihood import Likelihood
from milr_stats.pooling.rule import log_probabilities


def mean_probabilities(likelihood: Likelihood, theta: Array) -> Array:
    """Return a row for each class: its mean label probability, then the gradient in `theta`."""
    totals, gradients, mass = likelihood.sum(theta, _totals)
    return np.column_stack([totals, gradients / likelihood.scale]) / mass


def _totals(state: BlockState) -> tuple[Array, Array, float]:
    outcome, logits = state.outcome, state.pooled.logits
    truth = np.exp(log_probabilities(logits))
    weights = outcome.weights
    if outcome.sensitivity is not None:
        weights = weights * (outcome.sensitivity + outcome.specificity - 1)
    own = np.eye(len(truth))[:, 1:, None]
    gradients = [
        state.gradient(weights * truth[c] * (own[c] - truth[1:])) for c in range(len(truth))
    ]
    totals = np.exp(outcome.log_probabilities(logits)) @ outcome.weights
    return totals, np.array(gradients), outcome.weights.sum()


def delta_errors(gradients: Array, cov: Any) -> Array:
    """Return the standard error of each quantity whose gradient is a row."""
    return np.sqrt(np.maximum(((gradients @ cov) * gradients).sum(axis=-1), 0))
