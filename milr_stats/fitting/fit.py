"""A fit without its statsmodels face. Every task of inference or reporting starts from one."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from milr_stats._support import Array
from milr_stats.engine.likelihood import Likelihood
from milr_stats.engine.parameters import Parameters
from milr_stats.families import Outcome
from milr_stats.fitting.records import Ending
from milr_stats.fitting.setup import Setup
from milr_stats.prediction.predictor import Predictor
from milr_stats.solvers.objective import Objective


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
        return Objective(self.likelihood, firth=self.details.firth)

    @property
    def at_bound(self) -> Array:
        """Marks the extras that would have gone further, and so have no standard error."""
        return np.abs(self.theta) >= self.parameters.bounds

    def fitted(self, task: str) -> tuple[Array, Outcome, Array]:
        """Return the fitted bags' logits, their outcome, and the family's extras."""
        logits = self.predictor.logits(self.setup.sample(task))
        return logits, self.setup.outcome(task), self.predictor.values.family


def fit_of(results: Any) -> Fit:
    """Return what lies behind a user's results."""
    if not isinstance(fit := getattr(results, "_fit", None), Fit):
        raise TypeError(f"Pass the results of a milr_stats fit, not a {type(results).__name__}.")
    return fit
