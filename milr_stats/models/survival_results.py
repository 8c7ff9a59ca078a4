"""The results of a proportional-hazards model."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from milr_stats._support import Array, check_choice, listing
from milr_stats.fitting.tuning.concordance import concordance
from milr_stats.frames.bags.sample import Sample
from milr_stats.frames.bags.tables import NewData
from milr_stats.frames.values import doubt
from milr_stats.inference.checks.hazards import hazards_test, schoenfeld_residuals
from milr_stats.inference.intervals.predictions import Prediction
from milr_stats.models.likelihood_results import LikelihoodResults
from milr_stats.prediction.survival import Baseline, checked_times

# What `PHReg` calls the kinds of prediction.
_OWN_NAMES = {"lhr": "linear", "hr": "mean"}
# A log hazard ratio past which a square of the ratio leaves the range of floats.
_LARGEST_LOG_RATIO = 300


class PHRegResults(LikelihoodResults, stored_as="PHRegResults"):
    """The results of `MIPHReg`: `LikelihoodResults`, with hazards and survival curves.

    `llf` is the log partial likelihood. The baseline hazard outlives ``remove_data``, and with it
    the times of failure.
    """

    _LAZY: ClassVar[tuple[str, ...]] = (*LikelihoodResults._LAZY, "_baseline", "concordance")

    def get_prediction(self, exog: Any = None, *, which: str = "linear", **data: Any) -> Prediction:
        """Predict the log hazard ratio, or with ``which="mean"`` the ratio, with intervals.

        Both are against a linear predictor of zero, so centre the covariates on the bag to compare
        with. The rest is as in `LikelihoodResults.get_prediction`.
        """
        if (kind := _OWN_NAMES.get(which, which)) != "linear":
            self._warn_if_far("A hazard ratio")
        return super().get_prediction(exog, which=kind, **data)

    @cached_property
    def _baseline(self) -> Baseline:
        return Baseline.of(self._fit.predictor, self._fit.setup.sample("The baseline hazard"))

    @cached_property
    def concordance(self) -> float:
        """Harrell's C on the fitted bags, within strata. `cross_validate` gives an honest one."""
        logits, outcome, _ = self._fit.fitted("concordance")
        return concordance(logits[0], outcome)

    @property
    def martingale_residuals(self) -> pd.Series:
        """Each bag's status less its cumulative hazard while at risk. They sum to zero."""
        return self.resid_response

    @property
    def schoenfeld_residuals(self) -> pd.DataFrame:
        """Each failed bag's covariates less the mean of those at risk, shape (n_bags, n_columns).

        A censored bag has NaN. A bag's covariates are its instances', weighted as the rule does.
        """
        return schoenfeld_residuals(self._fit)

    @property
    def baseline_cumulative_hazard(self) -> list[list[Array]]:
        """For each stratum: its times of failure, and the cumulative hazard and survival at each.

        They are for a linear predictor of zero. Each includes the failures at its own time, so
        they come one step earlier than `PHReg`'s. Under Efron's ties they are Efron's estimates.
        """
        self._warn_if_far("The baseline hazard")
        with np.errstate(over="ignore"):
            hazards = [np.exp(logs) for logs in self._baseline.log_hazards]
        pairs = zip(self._baseline.times, hazards, strict=True)
        return [[times.copy(), hazard, np.exp(-hazard)] for times, hazard in pairs]

    @property
    def baseline_cumulative_hazard_function(self) -> dict[Any, Callable[[Any], Array]]:
        """`baseline_cumulative_hazard` as a function of time, by stratum; under 0 without any."""
        self._warn_if_far("The baseline hazard")
        baseline = self._baseline
        names = [0] if baseline.strata is None else baseline.strata
        return {name: partial(_hazard, baseline, at) for at, name in enumerate(names)}

    def _warn_if_far(self, what: str) -> None:
        """Name the covariate that puts the bags out of a float's reach from a predictor of zero."""
        means = self._fit.setup.moments.mean
        parts = np.asarray(self.params)[: len(means)] * means
        if abs(parts.sum()) > _LARGEST_LOG_RATIO:
            at = np.abs(parts).argmax()
            doubt(
                f"{what} rests on a bag whose covariates are all zero, but "
                f"{self._spec.names[at]!r} lies near {means[at]:.4g}, so it may underflow or "
                "overflow. Centre that covariate, as with center(). survival_function() is right "
                "as it is."
            )

    def hazard_ratios(self, alpha: float = 0.05, **options: Any) -> pd.DataFrame:
        """Return exp(params), the factors on an instance's hazard.

        The arguments and the table are those of `odds_ratios`, with ``hazard_ratio`` first.
        """
        return self._ratios(alpha, options)

    def hazards_test(self) -> pd.DataFrame:
        """Test that each term's effect stays the same over time, as R's ``cox.zph`` does.

        It is the score test of a coefficient that changes in step with the Kaplan–Meier curve, and
        follows the fit's `cov_type`.

        Returns
        -------
        DataFrame, shape (n_terms + 1, 3)
            ``statistic``, ``df`` and ``pvalue`` for each term, and for ``all`` of them together.
        """
        return hazards_test(self._fit)

    def survival_function(self, exog: Any = None, times: Any = None, **data: Any) -> pd.DataFrame:
        """Return each bag's probability of lasting past each time.

        Parameters
        ----------
        exog, **data
            As in `predict`. With strata, new bags need theirs.
        times : array_like, optional
            By default zero and every time at which a fitted bag failed. Past the last of those a
            curve stays level.

        Returns
        -------
        DataFrame, shape (n_times, n_bags)
            Its ``plot(drawstyle="steps-post")`` draws the curves.
        """
        if times is None:
            times = np.unique(np.concatenate([[0], *self._baseline.times]))
        times = pd.Index(checked_times(times, "times"), name="time")

        def curves(sample: Sample) -> pd.DataFrame:
            hazards = self._baseline.hazards(self._fit.predictor, sample, times.to_numpy()[None])
            return pd.DataFrame(np.exp(-hazards.T), times, sample.grouping.ids)

        return self._apply(curves, NewData(exog, **data), lazy=False)

    def predict(
        self,
        exog: Any = None,
        *,
        which: str = "linear",
        pred_type: str | None = None,
        endog: Any = None,
        **data: Any,
    ) -> Any:
        """Predict for each bag; by default its log hazard ratio, as `PHReg` does.

        Parameters
        ----------
        exog, **data
            As in `LikelihoodResults.predict`. ``strata`` matter to "cumhaz" and "surv" only.
        which : {"linear", "mean", "cumhaz", "surv"}
            The pooled predictor, its exponential, the cumulative hazard, or the survival.
        pred_type : {"lhr", "hr", "cumhaz", "surv"}, optional
            The same, under statsmodels' names.
        endog : float or Series, optional
            The time for "cumhaz" and "surv": one for all bags, or one for each, indexed by bag id.
            The fitted bags have their own by default.

        Returns
        -------
        Series, shape (n_bags,)
        """
        kind = _OWN_NAMES.get(pred_type or which, pred_type or which)
        check_choice("which", kind, ("linear", "mean", "cumhaz", "surv"))
        if kind in ("linear", "mean"):
            if endog is not None:
                raise ValueError("A hazard ratio is the same at all times; leave endog out.")
            if kind == "mean":
                self._warn_if_far("A hazard ratio")
            return super().predict(exog, which=kind, **data)
        if endog is None and exog is not None:
            raise ValueError(f"{kind!r} needs a time for the new bags: pass endog=.")

        def at_times(sample: Sample) -> pd.Series:
            times = sample.labels if endog is None else _by_bag(endog, sample.grouping.ids)
            hazards = self._baseline.hazards(self._fit.predictor, sample, times[:, None])[:, 0]
            return pd.Series(hazards if kind == "cumhaz" else np.exp(-hazards), sample.grouping.ids)

        return self._apply(at_times, NewData(exog, **data), lazy=False)

    @property
    def fittedvalues(self) -> pd.Series:
        """The fitted log hazard ratios, shape (n_bags,)."""
        return self.predict()


def _hazard(baseline: Baseline, stratum: int, times: Any) -> Array:
    values = checked_times(np.ravel(times) if np.ndim(times) > 1 else times, "times")
    with np.errstate(over="ignore"):
        return np.exp(baseline.log_at(stratum, values.reshape(np.shape(times))))


def _by_bag(endog: Any, ids: pd.Index) -> Array:
    if np.ndim(endog) == 0:
        return checked_times(endog, "endog")
    if not isinstance(endog, pd.Series):
        # Unless the bags come in sorted order, a bare array could list them either way.
        is_clear = len(endog) == len(ids) and ids.is_monotonic_increasing
        endog = pd.Series(endog, ids) if is_clear else None
    # A column of the long data is on row labels, which can pass for bag ids.
    if endog is None or len(endog) != len(ids) or not ids.isin(endog.index).all():
        raise ValueError(
            f"endog must be one time, or one for each of the {len(ids)} bags ({listing(ids, 3)}), "
            "in a Series by bag id, as from data.groupby(bags)[time].first(). For several times "
            "use survival_function()."
        )
    return checked_times(endog.reindex(ids), "endog")
