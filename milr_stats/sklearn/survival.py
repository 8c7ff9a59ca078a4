"""A scikit-learn estimator of bags' survival, in the conventions of scikit-survival."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.optimize import minimize_scalar
from sklearn.utils.validation import check_is_fitted

from milr_stats._support import Array, listing
from milr_stats.fitting.tuning.concordance import concordance
from milr_stats.frames.bags.labels import SAME_TIME, tied
from milr_stats.frames.values import numeric, to_pandas
from milr_stats.likelihood.families import Cox, Outcome
from milr_stats.prediction.survival import Baseline
from milr_stats.sklearn.base import BagEstimator
from milr_stats.sklearn.per_bag import bag_weights, check_same_order, group_codes
from milr_stats.sklearn.search import MIRRORED_RULES, RULES, Candidates

_COX = Cox(ties="efron")
# The partial likelihood curves about three times as sharply as log loss.
_ALPHAS = 10.0 ** np.arange(0, -6.1, -0.5)
# In sampled bags the minimum is left to the fits for rare instances, which saves time.
_GRID = Candidates(_COX, MIRRORED_RULES, _ALPHAS, _ALPHAS[[4, 6]], sampled_rules=RULES)


class MILSurvival(BagEstimator, stored_as="MILSurvival"):
    """A multiple-instance model of survival that tunes itself by inner cross-validation.

    It fits ridge-penalised Cox models, with Efron's ties, over kernels, pooling rules and
    penalties, and averages their log hazard ratios with weights from the held-out partial
    likelihood. The held-out risks then give the scale of the average, and the baseline hazard.
    Features need no scaling.

    Parameters
    ----------
    kernel : {"auto", "linear", "rbf"}
        "auto" tries both, and a linear model on features with compressed tails. When nine in ten
        values are zero, as in text, it uses the last alone.
    pooling : Aggregate, Geometric or Attention, optional
        Use this rule alone. By default the mean of the instances, their smooth maximum and
        minimum at p = 1 and 5, and `Attention`.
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
    unique_times_ : ndarray
        The training bags' distinct times, in order.
    members_ : DataFrame
        The blended fits: ``kernel``, ``pooling``, ``alpha``, ``cv_loss`` and ``weight``. The loss
        is the negative cross-validated log partial likelihood of a bag, less that of equal risks:
        below zero, a fit does better than no model.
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
        """Learn from bags with a time each, at which they had the event or were censored.

        Parameters
        ----------
        X : list of n_bags arrays, each of shape (n_instances, n_features)
            Dense or sparse; or pairs of such an array and the bag's covariates.
        y : structured array or DataFrame, with two fields
            The event (True or 1; False or 0 if censored) and the time. They may have any names,
            and either order.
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
        events, times = _events_and_times(y)
        bags, covariates, times, weights = self._read(X, covariates, times, sample_weight)
        units = np.arange(len(times)) if groups is None else group_codes(groups, weights)
        if len(np.unique(units[events * weights > 0])) < 2:
            raise ValueError(
                f"Fewer than two {'bags' if groups is None else 'groups'} have an event, so none "
                "can be both learnt from and held out. The event is True or 1, and censoring 0."
            )
        outcome = Outcome(times, weights / weights.mean(), {"status": events})
        members, fitted = self._learn(bags, outcome, _GRID, None, covariates, groups)
        # The fitted risks order their own bags too well, and would bias new bags' curves. Among
        # many bags, where that bias is least, the folds hold out only some.
        held_out = np.sum([m.weight * np.asarray(m.held_out) for m in members], axis=0)
        scored = ~np.isnan(held_out[0])
        slope = _calibration_slope(held_out[:, scored], outcome.take(scored))
        baseline = _baseline(slope * np.where(scored, held_out, fitted), outcome)
        self._learnt = replace(self._learnt, link=(slope, baseline))
        return self

    @property
    def unique_times_(self) -> Array:
        check_is_fitted(self, "_learnt")
        _, baseline = self._learnt.link
        return baseline.times[0].copy()

    def _risks(self, predictors: Array) -> Array:
        slope, _ = self._learnt.link
        return slope * predictors[0]

    def predict(self, X: Any, covariates: Any = None) -> Array:
        """Return each bag's risk: its log hazard ratio to the average training bag."""
        return self._risks(self._predictors(X, covariates, pooled=True)[0])

    def predict_survival_function(
        self, X: Any, covariates: Any = None, *, return_array: bool = False
    ) -> Array:
        """Return each bag's probability of lasting past a time.

        Parameters
        ----------
        X, covariates
            As in `predict`.
        return_array : bool, default False
            Return the probabilities at ``unique_times_``, and not functions.

        Returns
        -------
        ndarray, shape (n_bags,) or (n_bags, n_times)
            A step function for each bag. Call it with any times, or draw its ``x`` and ``y`` with
            ``plt.step(..., where="post")``. Past the last training time it stays level.
        """
        risks, times = self.predict(X, covariates), self.unique_times_
        _, baseline = self._learnt.link
        with np.errstate(over="ignore"):
            curves = np.exp(-np.exp(risks[:, None] + baseline.log_hazards[0]))
        return curves if return_array else np.array([SurvivalCurve(times, row) for row in curves])

    def score(self, X: Any, y: Any, sample_weight: Any = None, covariates: Any = None) -> float:
        """Return Harrell's concordance of `predict`. A pair weighs the product of its weights."""
        check_same_order(X=X, y=y, sample_weight=sample_weight, covariates=covariates)
        (events, times), risks = _events_and_times(y), self.predict(X, covariates)
        weights = bag_weights(sample_weight, times, len(risks))
        if np.isnan(found := concordance(risks, Outcome(times, weights, {"status": events}))):
            raise ValueError(
                "No bag is seen to outlast another's event, so there is no concordance. Score more "
                "bags, or use folds that each hold some events."
            )
        return found

    def instance_scores(self, X: Any, covariates: Any = None) -> list[Array]:
        """Return, for each bag, the risk of each of its instances on its own."""
        predictors, ends = self._predictors(X, covariates, pooled=False)
        return np.split(self._risks(predictors), ends)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags


@dataclass(frozen=True, eq=False)
class SurvivalCurve:
    """A step function that is one before the first of `x`, and `y` from each of them on."""

    x: Array
    y: Array

    def __call__(self, times: Any) -> Any:
        steps = np.searchsorted(self.x * (1 - SAME_TIME), times, side="right")
        return np.where(np.isnan(times), np.nan, np.append(1, self.y)[steps])[()]


def _calibration_slope(risks: Array, outcome: Outcome) -> float:
    """Return the Cox coefficient of held-out risks, by which the blend is multiplied.

    An average over heavy penalties orders the bags well, but understates their differences. A
    standard normal prior on the log keeps the slope positive, and near one without a signal.
    """

    def loss(log_slope: float) -> float:
        loglikes = _COX.loglike(np.exp(log_slope) * risks, outcome, np.empty(0))
        return log_slope**2 / 2 - float(outcome.total(loglikes))

    with np.errstate(all="ignore"):
        return float(np.exp(minimize_scalar(loss, bounds=(-3, 3), method="bounded").x))


def _baseline(risks: Array, outcome: Outcome) -> Baseline:
    """Return the cumulative hazard at a risk of zero, at every time of a bag that has weight."""
    counted = outcome.weights > 0
    sets, log_hazards = _COX.baseline(risks[:, counted], outcome.take(counted))
    return Baseline(None, [sets.times[::-1]], [log_hazards[::-1]])


def _events_and_times(y: Any) -> tuple[Array, Array]:
    """The event is the field that holds only 0 and 1. If both do: a boolean one, or the first."""
    y = to_pandas(y)
    if not isinstance(y, pd.DataFrame):
        y = pd.DataFrame(y) if np.ndim(y) in (1, 2) else pd.DataFrame()
    if y.shape[1] != 2:
        raise ValueError(
            "y must hold an event and a time for each bag: a structured array with those two "
            "fields, or a frame such as data[['died', 'days']]."
        )
    fields = [column.infer_objects() for _, column in y.items()]
    values = [numeric(field, str(field.name), "Give numbers, or booleans.") for field in fields]
    for field, found in zip(fields, values, strict=True):
        if len(wrong := np.flatnonzero(~np.isfinite(found) | (found < 0))):
            raise ValueError(
                f"Bag {wrong[0]} has {found[wrong[0]]:g} for {field.name!r} in y, which must be "
                "finite and not negative. Correct it, or drop the bag."
            )
    binary = [at for at in (0, 1) if np.isin(values[at], (0, 1)).all()]
    if not binary:
        raise ValueError(
            f"Neither of y's fields, {listing(y.columns)}, is an event. Code it True or 1 for a "
            "bag that had the event, and False or 0 for a censored one."
        )
    event = min(binary, key=lambda at: fields[at].dtype.kind != "b")
    return values[event], tied(values[1 - event])
