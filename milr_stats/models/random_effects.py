"""What results say of their random intercepts."""

from __future__ import annotations

import numpy as np
import pandas as pd

from milr_stats._support import Array
from milr_stats.fitting.fit import Fit
from milr_stats.frames.bags.clusters import levels_of
from milr_stats.inference.intervals.widened import in_force
from milr_stats.likelihood.units.few_clusters import ErrorParts
from milr_stats.prediction.mixed import MixedPredictor


class OfRandomEffects:
    """Part of `LikelihoodResults`: what only a fit with random intercepts has."""

    _fit: Fit

    @property
    def random_effects(self) -> pd.DataFrame:
        """Each cluster's effect given the data and the estimates: its ``mean`` and ``sd``.

        With two levels, the index has the level's name and then the cluster, and an inner
        cluster's effect is what it adds to the outer one's. Crossed levels have the mode as their
        ``mean``, as in lme4.
        """
        if not isinstance(mixed := self._fit.predictor, MixedPredictor):
            raise AttributeError("Only a model with a term such as (1 | site) has random effects.")
        levels, size, parts = levels_of(self._fit.setup.spec), mixed.family.size_of_logit, {}
        for level in mixed.levels:
            name = levels[level.place].name
            table = pd.DataFrame({"mean": level.mean, "sd": level.sd}, level.ids.rename(name))
            parts[name] = size * table
        if len(parts) == 1:
            return parts[name]
        names = np.repeat(list(parts), [len(part) for part in parts.values()])
        both = pd.concat(parts.values())
        return both.set_axis(pd.MultiIndex.from_arrays([names, both.index], names=["level", "id"]))


def few_clusters(fit: Fit, matrix: Array) -> tuple[ErrorParts, Array] | None:
    """Return what allows a test of `matrix` @ params for few clusters, and its gradients.

    Without random intercepts there is none.
    """
    if not isinstance(predictor := in_force(fit), MixedPredictor):
        return None
    rates = fit.parameters.rates(fit.theta)
    return predictor.error_parts, fit.parameters.gradient_in_theta(matrix * rates)
