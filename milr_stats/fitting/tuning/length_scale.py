"""Choosing a Gaussian process's length scale and penalty."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pandas as pd

from milr_stats._support import Array
from milr_stats.fitting.tuning.path import Penalized
from milr_stats.fitting.tuning.ridge import ALPHAS, ridge_losses, tuning_folds
from milr_stats.likelihood.engine.blocks import Block
from milr_stats.likelihood.engine.kernel import InducingPoints, KernelMap
from milr_stats.likelihood.engine.likelihood import Likelihood
from milr_stats.likelihood.engine.threads import serial_blas
from milr_stats.likelihood.families import Family
from milr_stats.likelihood.pooling import Rule

_MOST_DOUBLINGS = 4


def kernel_problem(whole: Block, rule: Rule, family: Family, kernel: KernelMap) -> Penalized:
    """Return the ridge problem whose solution is the posterior mode."""
    features = replace(whole, rows=kernel.features(whole.rows))
    return Penalized.of(Likelihood.in_memory(features, rule, family), 0, standardize=False)


@serial_blas()
def tune_kernel(
    whole: Block,
    rule: Rule,
    family: Family,
    inducing: InducingPoints,
    length_scale: float | None,
    alpha: float | None,
    rng: np.random.Generator,
    clusters: Array | None = None,
) -> pd.DataFrame:
    """Halve, then double, the length scale while the held-out loss falls. None is tuned."""
    masks = tuning_folds(whole.outcome, rng, clusters)
    alphas = ALPHAS if alpha is None else np.array([alpha])

    def losses(scale: float) -> Array:
        problem = kernel_problem(whole, rule, family, KernelMap.of(inducing, scale))
        return ridge_losses(problem, whole.outcome, masks, alphas)

    first = length_scale or inducing.typical_distance / 2
    tried = {first: losses(first)}
    for factor in () if length_scale else (0.5, 2):
        for scale in first * factor ** np.arange(1, _MOST_DOUBLINGS + 1):
            best = np.min(list(tried.values()))
            tried[scale] = losses(scale)
            if tried[scale].min() > best - 1e-4:
                break
    rows = [(scale, alphas[found.argmin()], found.min()) for scale, found in sorted(tried.items())]
    return pd.DataFrame(rows, columns=["length_scale", "alpha", "cv_loss"]).set_index(
        "length_scale"
    )
