"""A fit without its statsmodels face. Every task of inference or reporting starts from one."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import stats
from statsmodels.tools.sm_exceptions import PerfectSeparationWarning

from milr_stats._compatibility import check_task
from milr_stats._support import Array, warn
from milr_stats.fitting.records import Ending, Shrinkage, Smoothing
from milr_stats.fitting.setup import Setup
from milr_stats.fitting.solvers.objective import Objective
from milr_stats.fitting.trouble import without_errors
from milr_stats.frames.bags.sample import Sample
from milr_stats.inference.widening.draws import Draws
from milr_stats.inference.widening.integrated import draw, is_quick
from milr_stats.inference.widening.roughness import is_rough
from milr_stats.likelihood.engine.likelihood import Likelihood
from milr_stats.likelihood.engine.parameters import Parameters
from milr_stats.likelihood.families import Outcome
from milr_stats.likelihood.penalties.jeffreys import Jeffreys
from milr_stats.prediction.predictor import Predictor


@dataclass(frozen=True, eq=False)
class Fit:
    """`details` is one of the records `Inference`, `Shrinkage` and `Smoothing`."""

    setup: Setup
    predictor: Predictor
    ending: Ending
    details: Any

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
        """What an unpenalised fit maximised. `details.value` is its value at `theta`."""
        return Objective(self.likelihood, [Jeffreys()] * self.details.firth)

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
    def df_resid_inference(self) -> float:
        """The degrees of freedom of t and F: clusters less strata, or else bags less parameters."""
        n_clusters = getattr(self.details, "n_clusters", None)
        if n_clusters is None:
            return self.setup.nobs - len(self.theta)
        return n_clusters - self.details.n_strata

    @property
    def df_of_t(self) -> float | None:
        """The same, or None if tests are normal."""
        return self.df_resid_inference if getattr(self.details, "use_t", False) else None

    @property
    def inference(self) -> str:
        """The method in force: "wald", or "widened" by the `draws`."""
        return getattr(self.details, "method", "wald")

    def under_inference(self, asked: str, seed: int) -> Fit:
        """Return an unpenalised fit with "auto", "wald" or "widened" inference in force."""
        cov = self.predictor.cov
        clustered = self.details.cov_type != "nonrobust" and self.details.n_clusters is not None
        if clustered and cov is not None:
            # Few clusters can make a sandwich small by chance, so judge by its upper 95% limit.
            cov = cov * self.df_resid_inference / stats.chi2.ppf(0.05, self.df_resid_inference)
        rough = is_rough(self.likelihood, self.theta, cov, self.ending.decisive)
        method = asked if asked != "auto" else "widened" if rough else "wald"
        return self.with_details(method=method, rough=rough, seed=seed)

    def with_details(self, **changes: Any) -> Fit:
        """Return an unpenalised fit with other `details`, and with any draws already made."""
        changes.setdefault("draws", vars(self).get("draws", self.details.draws))
        return replace(self, details=replace(self.details, **changes))

    @cached_property
    def draws(self) -> Draws:
        """An unpenalised fit's draws from the integrated likelihood."""
        if self.details.draws is not None:
            return self.details.draws
        if self.setup.rows is None:
            self.setup.sample("Widening")
        sandwich = None if self.details.cov_type == "nonrobust" else self.predictor.cov
        rng = np.random.default_rng(self.details.seed)
        maxima = [self.theta, *map(np.array, self.ending.rivals[:3])]
        return draw(self.likelihood, maxima, sandwich, rng, self._weighting_effect)

    @property
    def _weighting_effect(self) -> float:
        """Kish's design effect of unequal sampling weights, which a sandwich may well miss."""
        rows = self.setup.rows
        if not (self.setup.is_survey and isinstance(rows, Sample)):
            return 1.0
        weights, copies = rows.columns["sampling_weights"], rows.columns.get("freq_weights")
        return float(
            np.average((weights / np.average(weights, weights=copies)) ** 2, weights=copies)
        )

    def for_errors_of(self, what: str) -> Fit:
        """Return the fit from which `what` take their errors. If it separated, those are NaN."""
        if not self.ending.separated:
            return self
        warn(without_errors(what), PerfectSeparationWarning)
        unknown = replace(self.predictor, cov=np.full((len(self.theta),) * 2, np.nan))
        return replace(self.with_details(method="wald"), predictor=unknown)

    def lasting_draws(self, with_rows: bool) -> Draws | None:
        """Return the draws to store. If the rows are to go, quick ones are made while they can."""
        last_chance = not with_rows and isinstance(self.setup.rows, Sample)
        if self.inference == "widened" or (last_chance and is_quick(self.likelihood)):
            return self.draws
        return self.details.draws

    def fitted(self, task: str) -> tuple[Array, Outcome, Array]:
        """Return the fitted bags' logits, their outcome, and the family's extras."""
        logits = self.predictor.logits(self.setup.sample(task))
        return logits, self.setup.outcome(task), self.predictor.values.family


def fit_of(results: Any) -> Fit:
    """Return what lies behind a user's results."""
    if not isinstance(fit := getattr(results, "_fit", None), Fit):
        raise TypeError(f"Pass the results of a milr_stats fit, not a {type(results).__name__}.")
    return fit
