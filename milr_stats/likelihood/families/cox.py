"""Survival times under proportional hazards: Cox's partial likelihood."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import numpy as np
from scipy import sparse

from milr_stats._support import Array
from milr_stats.likelihood.families.family import Coupling, Family, ResponseSummary, Terms
from milr_stats.likelihood.families.outcome import Outcome
from milr_stats.likelihood.families.risk_sets import RiskSets, events

# Efron's likelihood has a term for each failure, and each term is an entry in several arrays.
_MOST_FAILURES = 20_000_000
# Terms, over all of a batch of logits, that are held at a time.
_CELLS = 4_000_000


class _Plan(NamedTuple):
    """The risk sets, and the partial likelihood's terms. `totals` sums those by moment."""

    sets: RiskSets
    moments: Array
    fractions: Array
    totals: sparse.csr_array


class Risks:
    """The partial likelihood at logits (n_bags, M). Bags, or terms, are on the first axis.

    `logits` are less their largest, `risks` are their exponentials, and `sums` adds those up over
    each term's risk set.
    """

    def __init__(self, plan: _Plan, logits: Array) -> None:
        self.sets, self.moments, fractions, self.totals = plan
        self._fractions, self._tied = fractions[:, None], fractions.any()
        self.failed, self.logits = events(self.sets.outcome)[:, None], logits - logits.max(axis=0)
        self.risks = np.exp(self.logits)
        self.sums = self._over_sets(self.risks)

    def _over_sets(self, values: Array) -> Array:
        sums = self.sets.at_risk(values)[self.moments]
        if self._tied:
            sums -= self._fractions * (self.sets.failing @ values)[self.moments]
        return sums

    def loglikes(self) -> Array:
        return self.failed * (self.logits - self.at_failure(np.log(self.sums)))

    def at_failure(self, by_term: Array) -> Array:
        """Average over the terms of each bag's own moment."""
        means = self.totals @ by_term / np.maximum(self.sets.failures, 1e-300)[:, None]
        return means[self.sets.moment]

    def exposed(self, by_term: Array | float) -> Array:
        """Sum over the terms whose risk set holds each bag, by its share of their risk."""
        shares = by_term / self.sums
        leaving = (self.totals @ (self._fractions * shares))[self.sets.moment]
        return self.risks * (self.sets.while_at_risk(self.totals @ shares) - self.failed * leaving)

    def means(self, jacobian: Array) -> Array:
        """Return the mean row of each term's risk set."""
        return self._over_sets(self.risks * jacobian) / self.sums

    def squared_means(self, jacobian: Array, by_term: Array | float = 1.0) -> Array:
        """Return the weighted sum, over the terms, of the outer products of `means`."""
        rows = self.means(jacobian)
        return ((rows * by_term).T * self.totals.sum(axis=0)) @ rows

    def from_means(self, jacobian: Array, by_term: Array | float = 1.0) -> Array:
        """Return what measures each row's score from its risk sets' means (Lin and Wei 1989)."""
        rows = self.means(jacobian) * by_term
        return self.exposed(rows) - self.failed * self.at_failure(rows)


@dataclass(frozen=True)
class Cox(Family):
    """The response is a time, and the columns "status", "entry" and "strata" go with it.

    With e = exp(s), R the sum of e over a risk set and E that over its failures,
    ℓ = Σ_failures s − Σ_terms weight × log(R − fraction × E); see `RiskSets.slots`.
    """

    ties: str = "breslow"

    title: ClassVar[str] = "proportional hazards"
    additive: ClassVar[bool] = False
    takes_intercept: ClassVar[bool] = False
    categorical: ClassVar[bool] = False

    @property
    def n_classes(self) -> int:
        return 2

    @property
    def ratio(self) -> str:
        return "hazard_ratio"

    @property
    def traits(self) -> set[str]:
        return super().traits | {"cox"}

    @property
    def tasks(self) -> list[str]:
        return ["A Cox model"]

    def fitted_to(self, response: ResponseSummary) -> Self:
        if not response.class_totals[1]:
            raise ValueError(
                "There are no events: status is 0 in every bag. It must be 1 for a bag that failed."
            )
        if self.ties == "efron" and response.class_totals[1] > _MOST_FAILURES:
            raise ValueError(
                f"Efron's ties take a term for each of the {response.class_totals[1]:,.0f} "
                f"failures, past the limit of {_MOST_FAILURES:,}. Use ties='breslow', or if "
                "freq_weights are not copies of bags, pass them as sampling_weights=."
            )
        return self

    def class_codes(self, outcome: Outcome) -> Array:
        return events(outcome).astype(np.intp)

    def _plan(self, outcome: Outcome) -> _Plan:
        def compute(known: Outcome) -> _Plan:
            sets = RiskSets.of(known)
            moments, fractions, weights = sets.slots(self.ties == "efron")
            cells = weights, (moments, np.arange(len(moments)))
            return _Plan(
                sets, moments, fractions, sparse.csr_array(cells, (len(sets.times), len(moments)))
            )

        return outcome.derived(self, compute)

    def risks(self, logits: Array, outcome: Outcome) -> Risks:
        """Return the partial likelihood's sums at logits (M, n_bags)."""
        return Risks(self._plan(outcome), np.ascontiguousarray(logits.T, dtype=float))

    def loglike(self, logits: Array, outcome: Outcome, extra: Array) -> Array:
        rows = logits.reshape(-1, logits.shape[-1])
        step = max(1, _CELLS // (1 + len(self._plan(outcome).moments)))
        parts = (rows[first : first + step] for first in range(0, len(rows), step))
        found = np.hstack([self.risks(part, outcome).loglikes() for part in parts])
        return found.T.reshape(*logits.shape[:-2], -1)

    def terms(self, logits: Array, outcome: Outcome, extra: Array) -> Terms:
        risks = self.risks(logits, outcome)
        hazards = risks.exposed(1.0)
        return Terms(
            risks.loglikes()[:, 0],
            (risks.failed - hazards).T,
            hazards.T,
            coupling=Coupling(risks.squared_means, risks.from_means),
        )

    def unlinked(self, values: Array, outcome: Outcome | None) -> tuple[Array, Array]:
        with np.errstate(over="ignore"):
            return np.exp(values), np.exp(values)

    def baseline(self, logits: Array, outcome: Outcome) -> tuple[RiskSets, Array]:
        """Return the risk sets, and the log cumulative hazard at each moment for a logit of 0."""
        risks = self.risks(logits, outcome)
        with np.errstate(divide="ignore"):
            return risks.sets, np.log(risks.sets.so_far(_steps(risks))) - logits.max()

    def residuals(self, kind: str, logits: Array, outcome: Outcome, extra: Array) -> Array:
        """The response residual is the martingale one: failures less those expected."""
        terms, failed = self.terms(logits, outcome, extra), events(outcome)
        if kind == "response":
            return terms.residual
        expected = np.maximum(terms.weight, 1e-300)
        if kind == "pearson":
            return terms.residual / np.sqrt(expected)
        squares = -2 * (terms.residual + failed * np.log(expected))
        return np.sign(terms.residual) * np.sqrt(np.maximum(squares, 0))

    def log_tails(self, logits: Array, outcome: Outcome, extra: Array) -> Array:
        """A failure lies in the step of the survival curve at its time, a censored time past it."""
        risks, failed = self.risks(logits, outcome), events(outcome) > 0
        sets, steps = risks.sets, _steps(risks)
        now = risks.risks[:, 0] * sets.while_at_risk(steps)
        before = np.maximum(now - risks.risks[:, 0] * steps[sets.moment], 0)
        start, stop = np.where(failed, before, now), np.where(failed, now, np.inf)
        with np.errstate(divide="ignore"):
            return np.array(
                [np.log(-np.expm1(-start)), np.log(-np.expm1(start - stop)) - start, -stop]
            )

    def draw(
        self, logits: Array, outcome: Outcome, extra: Array, rng: np.random.Generator
    ) -> dict[str, Array]:
        """Deal each stratum's times and statuses out again, earliest first.

        A failure goes to a bag at risk with probability in proportion to its hazard, and a
        censored time to any of them alike: the partial likelihood's own experiment.
        """
        if "entry" in outcome.columns:
            return _drawn_after_entry(self.risks(logits, outcome), rng)
        sets, failed = self._plan(outcome).sets, events(outcome)
        turns = np.lexsort((-failed, outcome.labels, sets.strata[sets.moment]))
        strata, count = sets.strata[sets.moment], len(turns)
        # Sorting by Gumbel noise orders bags as repeated weighted draws would.
        queues = [
            iter(np.lexsort((key, strata)).tolist())
            for key in (rng.random(count), -logits[0] - rng.gumbel(size=count))
        ]
        dealt = np.full(count, -1)
        for turn in turns.tolist():
            dealt[next(bag for bag in queues[int(failed[turn])] if dealt[bag] < 0)] = turn
        return {"labels": outcome.labels[dealt], "status": failed[dealt]}


def _steps(risks: Risks) -> Array:
    """Return the hazard at each moment of a bag whose risk is one."""
    return risks.totals @ (1 / risks.sums[:, 0])


def _drawn_after_entry(risks: Risks, rng: np.random.Generator) -> dict[str, Array]:
    """Draw from the fitted hazard, since a time cannot be dealt to a bag that has yet to enter.

    A censored bag keeps its time of censoring, and a failed one draws a later one from the
    censored bags' hazard (Davison and Hinkley 1997).
    """
    sets, count = risks.sets, len(risks.failed)
    failed = risks.failed[:, 0] > 0
    censoring = sets.present @ ~failed / np.maximum(sets.at_risk(np.ones(count)), 1e-300)

    def first_event(steps: Array, before: Array, rates: Array | float) -> Array:
        """Return a moment below `before`, which is to say later; perhaps past the stratum's end."""
        totals = np.append(0, steps[::-1].cumsum())
        reached = totals[len(steps) - before] + rng.exponential(size=count) / rates
        return len(steps) - np.searchsorted(totals, reached, side="right")

    last = np.searchsorted(sets.strata, sets.strata[sets.moment])
    leaving = np.where(failed, first_event(censoring, sets.moment + 1, 1.0), sets.moment)
    leaving = np.maximum(leaving, last)
    failing = first_event(_steps(risks), np.asarray(sets.stop), risks.risks[:, 0] + 1e-300)
    return {
        "labels": sets.times[np.maximum(failing, leaving)],
        "status": 1.0 * (failing >= leaving),
    }


class LogHazard(Cox):
    """Its mean is the log hazard ratio, whose changes do not depend on the covariates' origin."""

    def unlinked(self, values: Array, outcome: Outcome | None) -> tuple[Array, Array]:
        return values, np.ones_like(values)
