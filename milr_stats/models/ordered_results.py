"""The results of a model of ordered classes."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from milr_stats.models.likelihood_results import LikelihoodResults

# What `OrderedModel` calls the kinds of prediction.
_OWN_NAMES = {"prob": "mean", "linpred": "linear"}


class OrderedResults(LikelihoodResults, stored_as="OrderedResults"):
    """The results of `MIOrderedModel`: `LikelihoodResults`, with the `thresholds`."""

    @property
    def thresholds(self) -> pd.Series:
        """The cuts between the classes, on the scale of the linear predictor."""
        names = [extra.name for extra in self._fit.parameters.of_family]
        return pd.Series(self.model.transform_threshold_params(self.params)[1:-1], names)

    @property
    def resid_prob(self) -> pd.Series:
        """The probability of a lower class than the bag's own, less that of a higher one."""
        tails = np.exp(self._fit.predictor.family.log_tails(*self._fit.fitted("A residual")))
        return pd.Series(tails[0] - tails[2], self.model.bag_ids)

    def predict(self, exog: Any = None, *, which: str = "mean", **data: Any) -> Any:
        """Predict for each bag.

        Parameters
        ----------
        exog, **data
            As in `LikelihoodResults.predict`.
        which : {"mean", "cumprob", "linear", "class"}
            Each class's probability, that of it or a lower one, the pooled predictor, or the
            likeliest class. statsmodels' "prob" and "linpred" stand for "mean" and "linear".

        Returns
        -------
        Series or DataFrame, shape (n_bags,) or (n_bags, n_classes)
        """
        if which == "cumprob":
            return super().predict(exog, **data).cumsum(axis=1)
        return super().predict(exog, which=_OWN_NAMES.get(which, which), **data)
