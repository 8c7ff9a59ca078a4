"""The results of a generalised linear model."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from statsmodels.genmod import families

from milr_stats._support import check_choice
from milr_stats.frames.bags.sample import Sample
from milr_stats.frames.bags.tables import NewData
from milr_stats.inference.checks.deviance import misfits
from milr_stats.inference.intervals.predictions import ObservationPrediction, Prediction
from milr_stats.likelihood.families import Exponential
from milr_stats.likelihood.families.free_dispersion import FreeDispersion
from milr_stats.models.likelihood_results import LikelihoodResults


class GLMResults(LikelihoodResults, stored_as="GLMResults"):
    """The results of `MIGLM`: `LikelihoodResults`, with the statistics of statsmodels' `GLM`.

    Attributes
    ----------
    deviance, null_deviance, pearson_chi2 : float
    scale : float
        `pearson_chi2` over `df_resid` for a measurement or for overdispersed counts; else one.
    llnull : float
        At the null model's own scale, as in `OLS`. `GLM` keeps the full model's.
    """

    _LAZY: ClassVar[tuple[str, ...]] = (*LikelihoodResults._LAZY, "_misfits")

    def get_prediction(self, exog: Any = None, *, which: str = "mean", **data: Any) -> Prediction:
        """Predict with standard errors and intervals; see `LikelihoodResults.get_prediction`.

        A number's mean comes with an interval for a new observation too: ``obs_ci_lower`` and
        ``obs_ci_upper`` in ``summary_frame()``, or ``conf_int(obs=True)``. That is left out with
        random intercepts. The observation has the bag's ``var_weights``, or else a weight of one.
        """
        means, family = (
            super().get_prediction(exog, which=which, **data),
            self._fit.predictor.family,
        )
        if which != "mean" or not isinstance(family, Exponential) or self._fit.parameters.of_unit:
            return means
        family = replace(family.at(self._fit.predictor.values.family), scale=self.scale)
        if "var_weights" not in self._spec.sources:
            return ObservationPrediction.of(means, family, self.df_resid)
        weights = self._apply(_var_weights, NewData(exog, **data), lazy=False)
        return ObservationPrediction.of(means, family, self.df_resid, weights)

    @property
    def family(self) -> Any:
        """The statsmodels family, with its link."""
        predictor = self._fit.predictor
        if isinstance(own := predictor.family, FreeDispersion):
            # statsmodels' negative binomial divides by its alpha.
            alpha = max(predictor.values.family.item() ** 2, 1e-8)
            return families.NegativeBinomial(own.glm.link, alpha, check_link=False)
        return self.model.family

    @property
    def mu(self) -> pd.Series:
        """The fitted means, shape (n_bags,)."""
        return self.fittedvalues

    @cached_property
    def _misfits(self) -> dict[str, float]:
        return misfits(self._fit)

    def _misfit(self, name: str) -> float:
        self._fit.check("deviance")
        return self._misfits[name]

    @property
    def deviance(self) -> float:
        """The sum of the squared deviance residuals; for a Gaussian response, that of squares."""
        return self._misfit("deviance")

    @property
    def null_deviance(self) -> float:
        """The deviance of an intercept alone, under the same rule, offset and exposure."""
        return self._misfit("null_deviance")

    @property
    def pearson_chi2(self) -> float:
        """The sum of the squared Pearson residuals."""
        return self._misfit("pearson_chi2")

    @property
    def resid_deviance(self) -> pd.Series:
        """`resid_dev`, under the name that `GLM` gives it."""
        return self.resid_dev

    @property
    def prsquared(self) -> float:
        """The share of the null deviance explained: R² if Gaussian, and McFadden's if binomial.

        Where bags are not independent there is no deviance, and numbers get Cox and Snell's.
        """
        if self._misfits:
            return 1 - self.deviance / self.null_deviance
        return self.pseudo_rsquared("mcf" if self._fit.setup.family.categorical else "cs")

    def pseudo_rsquared(self, kind: str = "cs") -> float:
        """Return a pseudo R-squared from `llf` and `llnull`.

        Parameters
        ----------
        kind : {"cs", "mcf"}
            Cox and Snell's, or McFadden's. A measurement has no McFadden's, which would depend on
            its units.
        """
        check_choice("kind", kind, ("cs", "mcf"))
        if kind == "cs":
            return float(-np.expm1(2 * (self.llnull - self.llf) / self.nobs))
        self._fit.check("McFadden's R-squared")
        return 1 - self.llf / self.llnull

    def rate_ratios(self, alpha: float = 0.05, **options: Any) -> pd.DataFrame:
        """Return exp(params) under the log link: the factors on an instance's rate or mean.

        The arguments and the table are those of `odds_ratios`. The first column is ``rate_ratio``
        for counts and ``mean_ratio`` for measurements.
        """
        self._fit.check("rate_ratios()")
        return self._ratios(alpha, options)

    def hazard_ratios(self, alpha: float = 0.05, **options: Any) -> pd.DataFrame:
        """Return exp(params) under the cloglog link, as `odds_ratios` does under the logit."""
        self._fit.check("hazard_ratios()")
        return self._ratios(alpha, options)


def _var_weights(sample: Sample) -> Any:
    return sample.columns.get("var_weights", 1.0)
