"""A quick search for a ridge penalty, for when many models have to be tuned."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from milr_stats._support import Array
from milr_stats.estimation.outcome import Outcome
from milr_stats.selection.alpha import held_out_logits
from milr_stats.selection.folds import weighted_folds
from milr_stats.selection.path import Penalized

#: Alphas for features whose variances sum to about one.
ALPHAS = 10.0 ** np.arange(-1, -6.1, -0.5)
TUNING_TOL = 2e-4

_N_FOLDS = 5
# This many held-out bags tell models apart, so large data need fewer folds.
_ENOUGH_BAGS = 300
_PATIENCE = 2


@dataclass(frozen=True, eq=False)
class Tuned:
    """The best alpha, its loss, and the logits of the held-out bags in the order of the folds."""

    alpha: float
    loss: float
    logits: Array


def tuning_folds(outcome: Outcome, rng: np.random.Generator) -> list[Array]:
    """Return a mask of held-out bags for each fold that is worth running."""
    folds = weighted_folds(outcome.labels, outcome.weights, _N_FOLDS, rng)
    masks = [folds == fold for fold in range(folds.max() + 1)]
    return masks[: -(-_ENOUGH_BAGS // int(masks[0].sum()))]


def held_out(outcome: Outcome, masks: list[Array]) -> Outcome:
    return Outcome.joined([outcome.take(mask) for mask in masks])


def tune_ridge(
    problem: Penalized,
    weights: Array,
    masks: list[Array],
    alphas: Array,
    loss_of: Callable[[Array], float],
) -> Tuned:
    """Lower alpha until the loss of the held-out logits has stopped falling."""
    paths = [held_out_logits(problem, weights, mask, alphas, TUNING_TOL) for mask in masks]
    best, waited = Tuned(float(alphas[0]), np.inf, np.empty(0)), 0
    for alpha, parts in zip(alphas, zip(*paths, strict=True), strict=True):
        logits = np.hstack(parts)
        loss = loss_of(logits)
        waited = 0 if loss < best.loss - 1e-3 else waited + 1
        if loss < best.loss:
            best = Tuned(float(alpha), loss, logits)
        if waited == _PATIENCE:
            break
    return best
