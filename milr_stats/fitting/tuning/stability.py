"""Stability selection: penalised fits to random halves of the bags."""

from __future__ import annotations

from functools import partial

import numpy as np

from milr_stats._support import Array, run_tasks
from milr_stats.fitting.tuning.folds import folds_of_units
from milr_stats.fitting.tuning.path import Penalized
from milr_stats.likelihood.families.outcome import Outcome


def nonzero_in_halves(
    problem: Penalized,
    outcome: Outcome,
    clusters: Array | None,
    alpha: float,
    nrep: int,
    rng: np.random.Generator,
    n_jobs: int | None,
    progress: bool | None,
) -> Array:
    """Mark the non-zero coefficients in each fit, shape (nrep, n_params).

    The halves are stratified, keep the `clusters` whole, and come in complementary pairs.
    """
    split = partial(folds_of_units, problem.likelihood, outcome, 2, rng, clusters)
    splits = [split() for _ in range(-(-nrep // 2))]
    halves = [folds == side for folds in splits for side in (0, 1)][:nrep]
    task = partial(_nonzero, problem, outcome.weights, alpha)
    return np.array(run_tasks(task, halves, n_jobs=n_jobs, progress=progress, title="Half-samples"))


def _nonzero(problem: Penalized, weights: Array, alpha: float, half: Array) -> Array:
    return problem.reweighted(weights * half).approach(alpha).theta != 0
