"""Average marginal effects on the bags' mean outcome."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from milr_stats._support import Array
from milr_stats.fitting.fit import Fit
from milr_stats.inference.effects.averages import average_means, average_means_at
from milr_stats.inference.effects.changes import changes
from milr_stats.inference.tests.adjustments import spread_of
from milr_stats.inference.widening.draws import Spread
from milr_stats.likelihood.engine.likelihood import Likelihood
from milr_stats.likelihood.families.cox import Cox, LogHazard


def marginal_effects(fit: Fit, **options: Any) -> tuple[pd.Index, Array, Spread | None]:
    """Return the effects' names, and for each mean and effect its value and gradient in `theta`.

    Under widened inference their distribution comes third, mean by mean.
    """
    sample, predictor = fit.setup.sample("get_margeff()"), fit.predictor
    basis = fit.parameters.basis
    family = LogHazard() if isinstance(predictor.family, Cox) else predictor.family

    def on(rows: Array) -> Likelihood:
        blocks = predictor.blocks(replace(sample, exog=rows))
        # The changed designs come centred.
        blocks = blocks.transform(lambda block: replace(block, shift=None))
        return replace(fit.likelihood, blocks=blocks, family=family)

    def effects(average: Callable[[Likelihood, Array], Array], at: Array) -> dict[str, Array]:
        return {
            change.name: (average(on(change.after), at) - average(on(change.before), at))
            / change.distance
            for change in changes(sample, fit.setup.spec, basis, **options)
        }

    def at_draws(thetas: Array) -> Array:
        return np.dstack(list(effects(average_means_at, thetas).values())).reshape(len(thetas), -1)

    if not (found := effects(average_means, fit.theta)):
        raise ValueError("The model has no covariates, and so no marginal effects.")
    return pd.Index(list(found)), np.stack(list(found.values()), axis=1), spread_of(fit, at_draws)
