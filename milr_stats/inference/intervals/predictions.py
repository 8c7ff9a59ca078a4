"""Predictions with their standard errors and intervals."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy import stats

from milr_stats._records import Record
from milr_stats._support import Array, check_choice, check_level
from milr_stats.fitting.fit import Fit
from milr_stats.frames.bags.columns import ASSAY
from milr_stats.frames.bags.sample import Sample
from milr_stats.inference.intervals.estimand import PROBABILITY, Estimand, Estimates, Range, infer
from milr_stats.inference.intervals.widened import in_force
from milr_stats.likelihood.engine.derivatives import BlockState
from milr_stats.likelihood.families import Binomial, Exponential, Family, Outcome
from milr_stats.likelihood.families.glm import COUNTS
from milr_stats.prediction.mixed import MixedPredictor
from milr_stats.prediction.predictor import by_class


@dataclass(frozen=True, eq=False)
class Unlink(Record):
    """From the scale of the intervals to a `family`'s means, or to its `linear` predictor."""

    family: Family
    linear: bool = False
    assay: dict[str, Array] = field(default_factory=dict)

    def __call__(self, values: Array) -> tuple[Array, Array | float]:
        """Return the predictions, and their slopes."""
        if self.linear:
            return self.family.linear(values)
        return self.family.unlinked(values, Outcome(np.empty(0), np.empty(0), self.assay))


class Prediction:
    """Predictions with delta-method errors. Intervals are formed on the link scale.

    With more than two classes, the index gains a level for the class.

    Attributes
    ----------
    predicted, se : Series
    """

    def __init__(self, estimates: Estimates, index: pd.Index, unlink: Unlink) -> None:
        self._estimates, self._index, self._unlink = estimates, index, unlink

    @property
    def predicted(self) -> pd.Series:
        return pd.Series(self._unlink(self._estimates.values)[0], self._index, name="predicted")

    @property
    def se(self) -> pd.Series:
        slope = self._unlink(self._estimates.values)[1]
        return pd.Series(np.abs(slope) * self._estimates.errors, self._index, name="se")

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return intervals of level 1 − `alpha`, in the columns 0 and 1."""
        ends = self._estimates.table(alpha)[["ci_lower", "ci_upper"]].to_numpy().T
        predicted, slope = self._unlink(self._estimates.values)
        with np.errstate(all="ignore"):
            ends = np.where(slope < 0, ends[::-1], ends)
            (low, low_slope), (high, high_slope) = map(self._unlink, ends)
            # Past a predictor of zero, an inverse link has gone through infinity, and a square root
            # through a mean of zero.
            slack = 1e-9 * np.abs(predicted)
            is_number = isinstance(self._unlink.family, Exponential) and not self._unlink.linear
            low = np.where((low > predicted + slack) | (low_slope * slope < 0), -np.inf, low)
            high = np.where((high < predicted - slack) | (high_slope * slope < 0), np.inf, high)
        if is_number and self._unlink.family.link[0] not in ("Identity", "Log"):  # type: ignore[attr-defined]
            low = np.where((predicted > 0) & ~(low > 0) & np.isfinite(ends[0]), 0, low)
            high = np.where(np.isnan(high) & np.isfinite(ends[1]), np.inf, high)
        return pd.DataFrame(np.column_stack([low, high]), self._index)

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return the columns ``predicted``, ``se``, ``ci_lower`` and ``ci_upper``."""
        ends = self.conf_int(alpha).to_numpy()
        columns = {"predicted": self.predicted.to_numpy(), "se": self.se.to_numpy()}
        return pd.DataFrame(
            {**columns, "ci_lower": ends[:, 0], "ci_upper": ends[:, 1]}, self._index
        )


class MixedPrediction(Prediction):
    """Predictions under random intercepts. `se` includes the error of a known cluster's effect.

    Attributes
    ----------
    random_effects : Series
        Whether each row has its cluster's own effect, or is integrated over a new one's.
    """

    random_effects: pd.Series

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return ``predicted``, ``se``, ``ci_lower``, ``ci_upper`` and ``random_effects``."""
        return super().summary_frame(alpha).assign(random_effects=self.random_effects.to_numpy())


class ObservationPrediction(Prediction):
    """A `Prediction` of numbers, which also has intervals for a new observation.

    Those are the family's own quantiles, with the variance of the predicted mean added to its
    variance. For a Gaussian response they are those of `OLS`.
    """

    _family: Exponential
    _df: float
    _weights: Array | float = 1.0

    @classmethod
    def of(
        cls, means: Prediction, family: Exponential, df: float, weights: Array | float = 1.0
    ) -> ObservationPrediction:
        """The family's scale has `df` degrees of freedom, and is divided by `weights`."""
        both = cls.__new__(cls)
        vars(both).update(vars(means), _family=family, _df=df, _weights=weights)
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
        unit, weights = family.glm.variance(mean[:, 0])[:, None], np.reshape(self._weights, (-1, 1))
        variance = family.scale * unit / weights + se**2
        if family.distribution[0] in COUNTS:
            # A weighted count is the mean of so many.
            mean, variance = weights * mean, weights**2 * variance
            excess = np.maximum(variance - mean, 1e-9 * mean)
            return stats.nbinom.ppf(levels, mean**2 / excess, mean / (mean + excess)) / weights
        # The scale is an estimate too, so go as far into the tails as Student's t does.
        scores = stats.t.ppf(levels, self._df)
        if family.distribution[0] == "Gaussian":
            return mean + scores * np.sqrt(variance)
        return family.glm.get_distribution(mean, variance / unit).ppf(stats.norm.cdf(scores))

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return the columns for the mean, then ``obs_ci_lower`` and ``obs_ci_upper``."""
        lower, upper = self.conf_int(alpha, obs=True).to_numpy().T
        return super().summary_frame(alpha).assign(obs_ci_lower=lower, obs_ci_upper=upper)


def predict(fit: Fit, sample: Sample, which: str) -> Prediction:
    """Predict for a sample's bags or instances, under the fit's own inference."""
    predictor, classes, grouping = fit.predictor, fit.setup.spec.classes, sample.grouping
    check_choice("which", which, ("mean", "linear", "instance", *(("true",) if classes else ())))
    if which == "mean" and predictor.estimated_assay(sample):
        fit.check("An interval for a pool's reading")
    linear, singly, family = which == "linear", which == "instance", predictor.family
    index, shown = sample.index if singly else grouping.ids, np.zeros(1, dtype=np.intp)
    if classes and (fit.setup.spec.multinomial if linear else not classes.binary):
        shown = np.arange(len(classes.others)) if linear else classes.shown
        index = by_class(index, classes.coded[1:] if linear else classes.index)
    rows = np.arange(len(index) // len(shown))
    rows = grouping.ungrouped(rows) if singly else rows
    order = (rows[:, None] * len(shown) + shown).ravel()
    columns = getattr(predictor.outcome(sample, which), "columns", {})
    assay = {side: columns[side] for side in ASSAY if side in columns}

    if not isinstance(predictor, MixedPredictor):
        estimates = infer(fit, _of_bags(fit, sample, len(shown), linear, singly)).take(order)
        return Prediction(estimates, index, Unlink(family, linear, assay))
    # An integrated probability has no link of its own, so its interval is on the logit.
    scale = family if linear or isinstance(family, Exponential) else Binomial()
    estimates = infer(fit, _of_clusters(predictor, sample, linear, singly)).take(order)
    found, words = (
        MixedPrediction(estimates, index, Unlink(scale, linear, assay)),
        predictor.treatments(sample),
    )
    found.random_effects = pd.Series(
        (words[grouping.codes] if singly else words).repeat(len(shown)), index
    )
    return found


def _of_bags(fit: Fit, sample: Sample, count: int, linear: bool, singly: bool) -> Estimand:
    """Return `count` linked means or logits for each bag or row, in the engine's order."""
    predictor, family = in_force(fit), fit.predictor.family
    centred = predictor.centres_means and not linear

    def with_variances(state: BlockState) -> Array:
        logits, cov = state.pooled.logits, predictor.covariances(state)
        if linear:
            return np.dstack([logits.T, np.einsum("icc->ic", cov)[:, : len(logits)]])
        values, slopes = family.linked(logits, state.extra)
        variances = np.einsum("jci,icd,jdi->ij", slopes, cov, slopes, optimize=True)
        return np.dstack([values.T, variances])

    found = predictor.per_bag(sample, with_variances, (count, 2), singly, centred).reshape(-1, 2)
    return Estimand(found[:, 0], variances=found[:, 1], means=True)


def _of_clusters(predictor: MixedPredictor, sample: Sample, linear: bool, singly: bool) -> Estimand:
    """Return the same under random intercepts, with the errors of known clusters' effects."""
    found, family = predictor.estimates(sample, singly, linear), predictor.family
    found = found.reshape(-1, found.shape[-1])
    estimand = Estimand(found[:, 0], found[:, 2:], own_errors=found[:, 1], means=True)
    if linear or not isinstance(family, Exponential):
        return estimand if linear else estimand.linked(PROBABILITY)

    def link(means: Array) -> Array:
        return family.glm.link(means) / family.size_of_logit

    return estimand.linked(
        Range(
            link,
            lambda linked: family.unlinked(linked, None)[0],
            lambda means: family.unlinked(link(means), None)[1],
        )
    )
