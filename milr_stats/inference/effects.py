"""Average marginal effects on the bags' mean outcome."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from milr_stats._support import Array
from milr_stats.fitting.fit import Fit
from milr_stats.inference.averages import average_means
from milr_stats.inference.changes import changes


def marginal_effects(fit: Fit, **options: Any) -> tuple[pd.Index, Array]:
    """Return the effects' names, and for each mean and effect its value and gradient in `theta`."""
    sample, predictor = fit.setup.sample("get_margeff()"), fit.predictor
    if predictor.estimated_assay(sample):
        raise NotImplementedError(
            "get_margeff() is of a pool's reading, and would ignore the error of the estimated "
            "assay. Use odds_ratios() or prevalence(by=...), or refit with the assay as numbers."
        )
    basis = fit.parameters.basis
    # The changed designs come centred. A hazard ratio is against the user's own zero.
    origin = 0 if predictor.centres_means else basis.shift

    def mean(rows: Array) -> Array:
        blocks = predictor.blocks(replace(sample, exog=rows + origin))
        blocks = blocks.transform(lambda block: replace(block, shift=None))
        return average_means(replace(fit.likelihood, blocks=blocks), fit.theta)

    found = {
        change.name: (mean(change.after) - mean(change.before)) / change.distance
        for change in changes(sample, fit.setup.spec, basis, **options)
    }
    if not found:
        raise ValueError("The model has no covariates, and so no marginal effects.")
    return pd.Index(list(found)), np.stack(list(found.values()), axis=1)
