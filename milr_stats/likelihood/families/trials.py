"""Successes in several trials of each bag."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import stats

from milr_stats._support import Array
from milr_stats.likelihood.families.binomial import Binomial
from milr_stats.likelihood.families.deviances import saturated_poisson
from milr_stats.likelihood.families.family import ResponseSummary, Terms
from milr_stats.likelihood.families.outcome import Outcome


@dataclass(frozen=True)
class Trials(Binomial):
    """The label counts the successes in the column "trials". The mean is one trial's chance."""

    @property
    def traits(self) -> set[str]:
        return super().traits | {"trials"}

    def fitted_to(self, response: ResponseSummary) -> Self:
        if not 0 < response.mean < response.size * (1 - 1e-14):
            raise ValueError(
                f"{'Every' if response.mean else 'No'} trial is a success: there is one class "
                "only. For a prevalence from pools that all read alike, use pooled_prevalence()."
            )
        return self

    def class_codes(self, outcome: Outcome) -> Array:
        return np.zeros(len(outcome.labels), dtype=np.intp)

    def start(self, response: ResponseSummary) -> Array:
        shares = np.array([response.size - response.mean, response.mean])
        return super().start(response._replace(class_totals=shares * response.class_totals.sum()))

    def deviances(self, logits: Array, outcome: Outcome) -> Array:
        """Return each bag's deviance, in a form whose rounding does not grow with the trials."""
        tallies = outcome.tallies()
        some = np.where(tallies > 0, tallies, 1)
        log_p = self.log_probabilities(logits, outcome, np.empty(0))
        excess = log_p + np.log(outcome.columns["trials"] / some)
        halves = np.where(tallies > 0, some * (np.expm1(excess) - excess), np.exp(excess))
        return 2 * halves.sum(axis=-2)

    def loglike(self, logits: Array, outcome: Outcome, extra: Array) -> Array:
        return outcome.derived("saturated", _saturated) - self.deviances(logits, outcome) / 2

    def terms(self, logits: Array, outcome: Outcome, extra: Array) -> Terms:
        # The derivatives are those of the single trials, added up.
        (failures, successes), single = outcome.tallies(), Binomial(self.link, self.on_instances)
        lost, won = (single.terms(logits, side, extra) for side in outcome.derived("sides", _sides))
        return Terms(
            self.loglike(logits, outcome, extra),
            failures * lost.residual + successes * won.residual,
            (failures + successes) * won.weight,
            None if won.excess is None else failures * lost.excess + successes * won.excess,
        )

    def residuals(self, kind: str, logits: Array, outcome: Outcome, extra: Array) -> Array:
        """As in `GLM`, the response is the share of successes."""
        (failures, successes), trials = outcome.tallies(), outcome.columns["trials"]
        against, towards = np.exp(self.log_probabilities(logits, outcome, extra))
        response = (successes * against - failures * towards)[None] / trials
        if kind == "deviance":
            return np.sign(response) * np.sqrt(self.deviances(logits, outcome))
        variance = np.maximum(against * towards / trials, 1e-300)
        return response / np.sqrt(variance) if kind == "pearson" else response

    def count_moments(self, logits: Array, outcome: Outcome) -> tuple[Any, ...]:
        """Return the successes less their mean, their variance V, and V′ and V″ in that mean."""
        (failures, successes), trials = outcome.tallies(), outcome.columns["trials"]
        against, towards = np.exp(self.log_probabilities(logits, outcome, np.empty(0)))
        errors = successes * against - failures * towards
        return errors, trials * against * towards, against - towards, -2 / trials

    def _frozen(self, logits: Array, outcome: Outcome, extra: Array) -> Any:
        trials = outcome.columns["trials"].astype(np.int64)
        return stats.binom(trials, self.means(logits, outcome, extra)[0])

    def log_tails(self, logits: Array, outcome: Outcome, extra: Array) -> Array:
        frozen, successes = self._frozen(logits, outcome, extra), outcome.labels
        at = self.loglike(logits, outcome, extra)
        return np.array([frozen.logcdf(successes - 1), at, frozen.logsf(successes)])

    def draw(
        self, logits: Array, outcome: Outcome, extra: Array, rng: np.random.Generator
    ) -> dict[str, Array]:
        return {"labels": self._frozen(logits, outcome, extra).rvs(random_state=rng)}


def _saturated(outcome: Outcome) -> Array:
    tallies = outcome.tallies()
    return saturated_poisson(tallies).sum(axis=0) - saturated_poisson(tallies.sum(axis=0))


def _sides(outcome: Outcome) -> list[Outcome]:
    return [outcome.changed(labels=np.full(len(outcome.labels), label)) for label in (0, 1)]
