"""A quick search for a ridge penalty, for when many models have to be tuned."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from milr_stats._support import Array
from milr_stats.fitting.tuning.folds import weighted_folds
from milr_stats.fitting.tuning.held_out import held_out_fits
from milr_stats.fitting.tuning.path import Penalized
from milr_stats.likelihood.families.outcome import Outcome

#: Alphas for features whose variances sum to about one.
ALPHAS = 10.0 ** np.arange(-1, -6.1, -0.5)
TUNING_TOL = 2e-4

_N_FOLDS = 5
# This many held-out bags tell models apart, so large data need fewer folds.
_ENOUGH_BAGS = 300
#: A held-out loss this far above the least so far has turned up for good.
TURNED_UP = 0.02


def tuning_folds(
    outcome: Outcome, rng: np.random.Generator, clusters: Array | None = None
) -> list[Array]:
    """Return a mask of held-out bags for each fold that is worth running.

    `clusters` has an integer code for each bag, and bags that share one share a fold.
    """
    folds = weighted_folds(outcome.labels, outcome.weights, _N_FOLDS, rng, clusters)
    masks = [folds == fold for fold in range(folds.max() + 1)]
    return masks[: -(-_ENOUGH_BAGS // int(masks[0].sum()))]


def ridge_losses(
    problem: Penalized, outcome: Outcome, masks: list[Array], alphas: Array, tol: float = TUNING_TOL
) -> Array:
    """Return the mean held-out log loss at each alpha; infinite once it has clearly turned up."""
    return ridge_fits(problem, outcome, masks, alphas, tol)[0]


def ridge_fits(
    problem: Penalized, outcome: Outcome, masks: list[Array], alphas: Array, tol: float
) -> tuple[Array, list[Sequence[Array]]]:
    """Return those losses, and at each alpha that was reached, each fold's `theta`."""
    mass = [outcome.weights[mask].sum() for mask in masks]
    losses, fits = np.full(len(alphas), np.inf), []
    for at, (by_fold, thetas) in enumerate(held_out_fits(problem, outcome, masks, alphas, tol)):
        losses[at] = np.average(by_fold, weights=mass)
        fits.append(thetas)
        if losses[at] > losses.min() + TURNED_UP:
            break
    return losses, fits
