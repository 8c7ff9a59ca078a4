"""The proportional-hazards model."""

from __future__ import annotations

from typing import Any

from milr_stats._support import check_choice
from milr_stats.fitting import reference
from milr_stats.frames.bags.columns import DOMAINS
from milr_stats.frames.bags.labels import Response
from milr_stats.frames.bags.request import Request
from milr_stats.likelihood.families import Cox, Outcome
from milr_stats.likelihood.families.risk_sets import RiskSets
from milr_stats.likelihood.pooling import Rule
from milr_stats.models.base import DEFAULT_RULE
from milr_stats.models.linear import LinearModel
from milr_stats.models.survival_results import PHRegResults


class MIPHReg(LinearModel, stored_as="MIPHReg"):
    """Multiple-instance Cox regression: each bag has a time, at which it failed or was censored.

    Parameters
    ----------
    endog : array_like, shape (n_instances,)
        Each row's bag time, which may be zero. Times that differ only by rounding are tied.
    exog : array_like or sparse matrix, shape (n_instances, n_columns)
        Without a constant, since the baseline hazard takes its place. A formula's is dropped.
    bags, pooling, offset, counts, freq_weights, sampling_weights, missing
        As in `MILogit`.
    status : array_like, optional
        1 for a bag that failed and 0 for a censored one; given as `endog` is. By default all
        failed.
    entry : array_like, optional
        The time at which each bag came under observation; given as `endog` is. It is at risk after
        that, and up to its own time.
    strata : array_like, optional
        Groups of bags with baseline hazards of their own; given as `endog` is.
    ties : {"efron", "breslow"}
        Efron's is the default, as in R. Breslow's, the default of `PHReg`, pulls the slopes towards
        zero where many times are tied.
    """

    _TAKES_INTERCEPT = False
    _RESULTS = PHRegResults

    def __init__(
        self,
        endog: Any,
        exog: Any,
        bags: Any,
        *,
        status: Any = None,
        entry: Any = None,
        strata: Any = None,
        ties: str = "efron",
        pooling: Rule = DEFAULT_RULE,
        offset: Any = None,
        counts: Any = None,
        freq_weights: Any = None,
        sampling_weights: Any = None,
        missing: str | None = None,
    ) -> None:
        check_choice("ties", ties, ("breslow", "efron"))
        request = Request.to_fit(
            Response("time", domain=DOMAINS["not negative"]),
            bags,
            missing,
            status=status,
            entry=entry,
            strata=strata,
            offset=offset,
            counts=counts,
            freq_weights=freq_weights,
            sampling_weights=sampling_weights,
        )
        self._enter(endog, exog, request, pooling, Cox(ties))
        if entry is not None or strata is not None:
            _check_risk_sets(self._setup.outcome("A Cox model"))

    def predict(self, params: Any, exog: Any = None, *, which: str = "linear", **data: Any) -> Any:
        """Predict each bag's log hazard ratio at `params`, or with ``which="mean"`` the ratio."""
        return super().predict(params, exog, which=which, **data)

    def fit_reference(self) -> Any:
        """Fit statsmodels' own `PHReg` to the bags' mean rows, for use in `compare`.

        A weighted bag is repeated, and an offset is averaged.
        """
        return reference.fit_reference(self._setup, reference.proportional_hazards)


def _check_risk_sets(outcome: Outcome) -> None:
    if not RiskSets.of(outcome).compares.any():
        raise ValueError(
            "No bag fails while another bag is at risk, so there is nothing to compare. A bag is "
            "at risk from its entry to its time, within its stratum: check entry and strata."
        )
