"""Average marginal effects on the bags' mean outcome."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from milr_stats._support import Array
from milr_stats.fitting.fit import Fit
from milr_stats.fitting.jackknife import rests_on_one_cluster
from milr_stats.inference.effects.averages import Average, as_estimand, of_any_cluster
from milr_stats.inference.effects.changes import changes
from milr_stats.inference.intervals.estimand import Estimates, infer
from milr_stats.likelihood.families.cox import Cox, LogHazard


def marginal_effects(fit: Fit, **options: Any) -> tuple[pd.Index, Estimates]:
    """Return the effects' names, and the effects on each of the family's means in turn."""
    sample = of_any_cluster(fit, fit.setup.sample("get_margeff()"))
    family = LogHazard() if isinstance(fit.predictor.family, Cox) else None

    def on(rows: Array) -> Array:
        average = Average.of(fit, replace(sample, exog=rows), centred=True, family=family)
        return average.at(fit.theta)

    effects = {
        change.name: (on(change.after) - on(change.before)) / change.distance
        for change in changes(sample, fit.setup.spec, fit.parameters.basis, **options)
    }
    if not effects:
        raise ValueError("The model has no covariates, and so no marginal effects.")
    rows = np.concatenate(np.stack(list(effects.values()), axis=1))
    # Through the link, every effect depends a little on every coefficient.
    rows[rests_on_one_cluster(fit, rows[:, 2:], share=0.25), 1:] = np.nan
    return pd.Index(list(effects)), infer(fit, as_estimand(rows))
