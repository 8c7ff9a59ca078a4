"""A scikit-learn regressor of bags."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score

from milr_stats._support import Array
from milr_stats.frames.values import numeric
from milr_stats.likelihood.families import Outcome
from milr_stats.likelihood.families.glm import Exponential
from milr_stats.sklearn.base import BagEstimator
from milr_stats.sklearn.per_bag import check_same_order
from milr_stats.sklearn.search import MIRRORED_RULES, Candidates

# Squared error curves more sharply than log loss, so it takes a larger alpha to reach no slope.
_ALPHAS = 10.0 ** np.arange(1, -6.1, -0.5)
_GRID = Candidates(
    Exponential(("Gaussian",), ("Identity",)), MIRRORED_RULES, _ALPHAS, _ALPHAS[[7, 9]]
)


class MILRegressor(RegressorMixin, BagEstimator, stored_as="MILRegressor"):
    """A multiple-instance regressor that tunes itself by inner cross-validation.

    It fits ridge-penalised least squares over kernels, pooling rules and penalties, and averages
    the predictions with weights from the held-out error. Neither features nor response need
    scaling.

    Parameters
    ----------
    kernel : {"auto", "linear", "rbf"}
        "auto" tries both, and a linear model on features with compressed tails. When nine in ten
        values are zero, as in text, it uses the last alone.
    pooling : Aggregate, Geometric or Attention, optional
        Use this rule alone, on the response in standard deviations. By default the mean of the
        instances, their smooth maximum and minimum at p = 1 and 5, and `Attention`.
    n_inducing : int, default 400
        Instances that the RBF kernel is built on; at most 5,000.
    random_state : int, optional
        Seeds the inner folds, the inducing points and the samples of large bags. None is a fixed
        seed.
    progress : bool, optional
        Show a bar; by default only when the bags are large.

    Attributes
    ----------
    n_features_in_ : int
    members_ : DataFrame
        The blended fits: ``kernel``, ``pooling``, ``alpha``, ``cv_loss`` and ``weight``. The loss
        is the log of the held-out root mean square error, in standard deviations of the response.
    """

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        covariates: Any = None,
        groups: Any = None,
    ) -> Self:
        """Learn from bags with a number each.

        Parameters
        ----------
        X : list of n_bags arrays, each of shape (n_instances, n_features)
            Dense or sparse; or pairs of such an array and the bag's covariates.
        y : array_like, shape (n_bags,)
        sample_weight : array_like, shape (n_bags,), optional
        covariates : array_like or DataFrame, shape (n_bags, n_covariates), optional
            Numbers that describe the whole bag, such as age. They enter linearly, and prediction
            then needs them too.
        groups : array_like, shape (n_bags,), optional
            Bags with the same id, such as a patient's, stay together in the inner folds.
        """
        check_same_order(
            X=X, y=y, sample_weight=sample_weight, covariates=covariates, groups=groups
        )
        bags, covariates, y, weights = self._read(X, covariates, y, sample_weight)
        y = numeric(y, "y")
        if len(lacking := np.flatnonzero(~np.isfinite(y))):
            raise ValueError(
                f"Bag {lacking[0]} has the response {y[lacking[0]]}; correct it or drop the bag."
            )
        mean = float(np.average(y, weights=weights))
        sd = float(np.sqrt(np.average((y - mean) ** 2, weights=weights)))
        if not sd > 1e-14 * abs(mean):
            raise ValueError(f"Every bag has the response {mean:g}; a fit needs it to vary.")
        outcome = Outcome((y - mean) / sd, weights / weights.mean())
        self._learn(bags, outcome, _GRID, (mean, sd), covariates, groups)
        return self

    def _in_units(self, predictors: Array) -> Array:
        mean, sd = self._learnt.link
        return mean + sd * predictors[0]

    def predict(self, X: Any, covariates: Any = None) -> Array:
        """Return the predicted response of each bag, shape (n_bags,)."""
        return self._in_units(self._predictors(X, covariates, pooled=True)[0])

    def score(self, X: Any, y: Any, sample_weight: Any = None, covariates: Any = None) -> float:
        """Return the R² of `predict`."""
        check_same_order(X=X, y=y, sample_weight=sample_weight, covariates=covariates)
        return float(r2_score(y, self.predict(X, covariates), sample_weight=sample_weight))

    def instance_scores(self, X: Any, covariates: Any = None) -> list[Array]:
        """Return, for each bag, the prediction for each of its instances on its own."""
        predictors, ends = self._predictors(X, covariates, pooled=False)
        return np.split(self._in_units(predictors), ends)
