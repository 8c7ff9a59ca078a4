"""Intervals for the outcome of a new bag, beside those for its mean."""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy import stats

from milr_stats._support import Array, check_level
from milr_stats.likelihood.families import Exponential
from milr_stats.likelihood.families.glm import COUNTS
from milr_stats.prediction.intervals import Prediction


class ObservationPrediction(Prediction):
    """A `Prediction` of numbers, which also has intervals for a new observation.

    Those are the family's own quantiles, with the variance of the predicted mean added to its
    variance. For a Gaussian response they are those of `OLS`.
    """

    _family: Exponential
    _df: float

    @classmethod
    def of(cls, means: Prediction, family: Exponential, df: float) -> ObservationPrediction:
        """`df` is the number of degrees of freedom behind the family's scale."""
        both = cls.__new__(cls)
        vars(both).update(vars(means), _family=family, _df=df)
        return both

    def conf_int(self, alpha: float = 0.05, obs: bool = False) -> pd.DataFrame:
        """Return intervals of level 1 − `alpha` for the mean, or with `obs` for an observation."""
        if not obs:
            return super().conf_int(alpha)
        check_level(alpha)
        means = self.predicted
        with np.errstate(all="ignore"):
            ends = self._quantiles(means.to_numpy()[:, None], self.se.to_numpy()[:, None], alpha)
        return pd.DataFrame(ends, means.index)

    def _quantiles(self, mean: Array, se: Array, alpha: float) -> Array:
        family, levels = self._family, np.array([alpha / 2, 1 - alpha / 2])
        unit = family.glm.variance(mean[:, 0])[:, None]
        variance = family.scale * unit + se**2
        if family.distribution[0] in COUNTS:
            excess = np.maximum(variance - mean, 1e-9 * mean)
            return stats.nbinom.ppf(levels, mean**2 / excess, mean / (mean + excess))
        # The scale is an estimate too, so go as far into the tails as Student's t does.
        scores = stats.t.ppf(levels, self._df)
        if family.distribution[0] == "Gaussian":
            return mean + scores * np.sqrt(variance)
        return family.glm.get_distribution(mean, variance / unit).ppf(stats.norm.cdf(scores))

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return the columns for the mean, then ``obs_ci_lower`` and ``obs_ci_upper``."""
        lower, upper = self.conf_int(alpha, obs=True).to_numpy().T
        return super().summary_frame(alpha).assign(obs_ci_lower=lower, obs_ci_upper=upper)
