"""A fit without its statsmodels face. Every task of inference or reporting starts from one."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from statsmodels.tools.sm_exceptions import PerfectSeparationWarning

from milr_stats._compatibility import check_task
from milr_stats._support import Array, warn
from milr_stats.fitting.bounds import held_at_bounds
from milr_stats.fitting.records import Ending, Inference, Shrinkage, Smoothing
from milr_stats.fitting.setup import Setup
from milr_stats.fitting.solvers.objective import Objective
from milr_stats.fitting.trouble import without_errors
from milr_stats.likelihood.engine.derivatives import Level
from milr_stats.likelihood.engine.identification import invert_information
from milr_stats.likelihood.engine.likelihood import Likelihood
from milr_stats.likelihood.engine.parameters import Parameters
from milr_stats.likelihood.families import Outcome
from milr_stats.likelihood.penalties.jeffreys import Jeffreys
from milr_stats.prediction.predictor import Predictor

Details = TypeVar("Details")


@dataclass(frozen=True, eq=False)
class Fit:
    """`details` says how it was fitted. Read it as `mle`, `penalty` or `smoothing`.

    `memo` holds what inference has worked out from the rows, and is saved with the fit.
    """

    setup: Setup
    predictor: Predictor
    ending: Ending
    details: Inference | Shrinkage | Smoothing
    memo: dict[Any, Any] = field(default_factory=dict)

    def remembered(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        if key not in self.memo:
            self.memo[key] = compute()
        return self.memo[key]

    def _details(self, kind: type[Details], made_by: str) -> Details:
        if not isinstance(self.details, kind):
            raise AttributeError(f"Only the results of {made_by} have this.")
        return self.details

    @property
    def mle(self) -> Inference:
        return self._details(Inference, "fit()")

    @property
    def penalty(self) -> Shrinkage:
        return self._details(Shrinkage, "fit_regularized()")

    @property
    def smoothing(self) -> Smoothing:
        return self._details(Smoothing, "a Gaussian process")

    @property
    def is_mle(self) -> bool:
        """Whether it is by maximum likelihood, with or without Firth's correction."""
        return isinstance(self.details, Inference)

    @property
    def theta(self) -> Array:
        return self.predictor.theta

    @property
    def parameters(self) -> Parameters:
        return self.predictor.parameters

    @cached_property
    def likelihood(self) -> Likelihood:
        """The model's likelihood, at the dispersion that this fit estimated."""
        likelihood, family = self.setup.likelihood, self.predictor.family
        return likelihood if family == likelihood.family else replace(likelihood, family=family)

    @property
    def objective(self) -> Objective:
        """What an unpenalised fit maximised. `mle.value` is its value at `theta`."""
        return Objective(self.likelihood, [Jeffreys()] * self.mle.firth)

    @property
    def traits(self) -> set[str]:
        """What the table of combinations knows of the fit."""
        own = {Shrinkage: {"penalised"}, Smoothing: {"process"}}.get(type(self.details), set())
        return self.setup.traits | own

    def check(self, task: str) -> None:
        """Refuse a task that the table of combinations rules out for this fit."""
        check_task(task, self.traits)

    @property
    def at_bound(self) -> Array:
        """Marks the extras that would have gone further, and so have no standard error."""
        return np.abs(self.theta) >= self.parameters.bounds

    @property
    def with_an_edge(self) -> Array:
        """Marks the extras that may be zero and no less."""
        parameters = self.parameters
        own = [extra.profiled or extra.transform == "magnitude" for extra in parameters.extras]
        return parameters.each(np.zeros(len(parameters.basis.scale), bool), own)

    @property
    def df_resid_inference(self) -> float:
        """The degrees of freedom of t and F: clusters less strata, or else bags less parameters."""
        if not self.is_mle or self.mle.n_clusters is None:
            return self.setup.nobs - len(self.theta)
        return self.mle.n_clusters - self.mle.n_strata

    @property
    def df_of_t(self) -> float | None:
        """The same, or None if tests are normal."""
        return self.df_resid_inference if self.is_mle and self.mle.use_t else None

    @property
    def inference(self) -> str:
        """The method in force: "wald" for the plain covariance, or "widened"."""
        return self.mle.method if self.is_mle else "wald"

    def with_details(self, **changes: Any) -> Fit:
        """Return an unpenalised fit with other `details`. It shares the `memo`."""
        return replace(self, details=replace(self.mle, **changes))

    def inside_bounds(self) -> Fit:
        """Return the fit with a rule's parameter at its bound, and not in the wall behind it."""
        theta = self.parameters.inside(self.theta)
        if (theta == self.theta).all():
            return self
        return replace(self, predictor=replace(self.predictor, theta=theta))

    @property
    def is_robust(self) -> bool:
        """Whether the covariance is a sandwich."""
        return self.is_mle and self.mle.cov_type != "nonrobust"

    @property
    def profiled_rate(self) -> float:
        """The slope of `Likelihood.profiled` at the fit: Pearson's scale over the deviance's."""
        return self.profiled_rate_at(self.mle.value)

    def profiled_rate_at(self, value: float) -> float:
        likelihood, scale = self.likelihood, self.likelihood.family.dispersion
        if scale is None or likelihood.unit.codes is not None:
            return 1.0
        return likelihood.moments.nobs * scale / max(likelihood.deviance(value), 1e-300)

    @property
    def model_cov(self) -> Array:
        """The covariance of `theta` that the likelihood ratio implies, whatever the `cov_type`."""

        def compute() -> Array:
            point = self.likelihood.evaluate(self.parameters.inside(self.theta), Level.EXPECTED)
            information = held_at_bounds(point.expected, self.parameters, self.theta)
            return invert_information(self.profiled_rate * information)

        return self.remembered("model-based", compute)

    @property
    def has_model_cov(self) -> bool:
        return self.setup.rows is not None or "model-based" in self.memo

    def design_effects(self, gradients: Array) -> Array:
        """Return the factor, one or more, by which a sandwich inflates each quantity's variance."""
        if not self.is_robust:
            return np.ones(len(gradients))
        robust, plain = (
            np.einsum("ik,ik->i", gradients @ cov, gradients)
            for cov in (self.predictor.cov, self.model_cov)
        )
        return np.fmax(robust / np.maximum(plain, 1e-300), 1)

    def for_errors_of(self, what: str) -> Fit:
        """Return the fit from which `what` take their errors. If it separated, those are NaN."""
        if not self.ending.separated:
            return self
        warn(without_errors(what), PerfectSeparationWarning)
        unknown = replace(self.predictor, cov=np.full((len(self.theta),) * 2, np.nan))
        return replace(self.with_details(method="wald"), predictor=unknown)

    def fitted(self, task: str) -> tuple[Array, Outcome, Array]:
        """Return the fitted bags' logits, their outcome, and the family's extras."""
        logits = self.predictor.logits(self.setup.sample(task))
        return logits, self.setup.outcome(task), self.predictor.values.family


def fit_of(results: Any) -> Fit:
    """Return what lies behind a user's results."""
    if not isinstance(fit := getattr(results, "_fit", None), Fit):
        raise TypeError(f"Pass the results of a milr_stats fit, not a {type(results).__name__}.")
    return fit
