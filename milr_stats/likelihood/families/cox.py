"""Survival times under proportional hazards: Cox's partial likelihood."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import numpy as np
from scipy import sparse

from milr_stats._support import Array
from milr_stats.likelihood.families.family import Coupling, Family, Response, Terms
from milr_stats.likelihood.families.outcome import Outcome
from milr_stats.likelihood.families.risk_sets import RiskSets, events


class _Plan(NamedTuple):
    """The risk sets, and the partial likelihood's terms. `totals` sums those by moment."""

    sets: RiskSets
    moments: Array
    fractions: Array
    totals: sparse.csr_array


@dataclass(frozen=True)
class Cox(Family):
    """The response is a time, and the columns "status" and "strata" go with it.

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

    def fitted_to(self, response: Response) -> Self:
        if not response.class_totals[1]:
            raise ValueError(
                "There are no events: status is 0 in every bag. It must be 1 for a bag that failed."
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

    def _risks(self, logits: Array, plan: _Plan) -> tuple[Array, Array, Array]:
        """For logits (n_bags, M), return them less their largest, e, and the terms' sums."""
        logits = logits - logits.max(axis=0)
        risks, sets = np.exp(logits), plan.sets
        sums = sets.at_risk(risks)[plan.moments]
        if self.ties == "efron":
            sums -= plan.fractions[:, None] * (sets.failing @ risks)[plan.moments]
        return logits, risks, sums

    def _loglike(self, logits: Array, sums: Array, outcome: Outcome) -> Array:
        sets, totals = (plan := self._plan(outcome)).sets, plan.totals
        mean_logs = totals @ np.log(sums) / np.maximum(sets.failures, 1e-300)[:, None]
        return events(outcome)[:, None] * (logits - mean_logs[sets.moment])

    def loglike(self, logits: Array, outcome: Outcome, extra: Array) -> Array:
        columns = np.ascontiguousarray(logits.reshape(-1, logits.shape[-1]).T, dtype=float)
        columns, _, sums = self._risks(columns, self._plan(outcome))
        return self._loglike(columns, sums, outcome).T.reshape(*logits.shape[:-2], -1)

    def terms(self, logits: Array, outcome: Outcome, extra: Array) -> Terms:
        sets, moments, fractions, totals = plan = self._plan(outcome)
        logits, risks, sums = self._risks(logits.T, plan)
        failed, own, fractions = events(outcome)[:, None], sets.moment, fractions[:, None]

        def exposed(by_term: Array) -> Array:
            """Sum over the terms whose risk set holds each bag, by its share in them."""
            leaving = (totals @ (fractions * by_term))[own]
            return risks * (sets.so_far(totals @ by_term)[own] - failed * leaving)

        def means(jacobian: Array) -> Array:
            """The mean row of each term's risk set."""
            tilted = risks * jacobian
            leaving = fractions * (sets.failing @ tilted)[moments] if self.ties == "efron" else 0
            return (sets.at_risk(tilted)[moments] - leaving) / sums

        def information(jacobian: Array) -> Array:
            rows = means(jacobian)
            return (rows.T * totals.sum(axis=0)) @ rows

        def scores(jacobian: Array) -> Array:
            # Score residuals (Lin and Wei 1989) measure each row from its risk sets' means.
            rows = means(jacobian)
            at_failure = totals @ rows / np.maximum(sets.failures, 1e-300)[:, None]
            return exposed(rows / sums) - failed * at_failure[own]

        hazards = exposed(1 / sums)
        return Terms(
            self._loglike(logits, sums, outcome)[:, 0],
            (failed - hazards).T,
            hazards.T,
            coupling=Coupling(information, scores),
        )

    def unlinked(self, values: Array, outcome: Outcome | None) -> tuple[Array, Array]:
        return np.exp(values), np.exp(values)

    def baseline(self, logits: Array, outcome: Outcome) -> tuple[RiskSets, Array]:
        """Return the risk sets, and the log cumulative hazard at each moment for a logit of 0."""
        plan = self._plan(outcome)
        sums = self._risks(logits.T, plan)[2][:, 0]
        with np.errstate(divide="ignore"):
            return plan.sets, np.log(plan.sets.so_far(plan.totals @ (1 / sums))) - logits.max()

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
        sets, log_hazards = self.baseline(logits, outcome)
        earlier = np.where(np.diff(sets.strata, append=-1) == 0, np.roll(log_hazards, -1), -np.inf)
        now, before = (np.exp(log[sets.moment] + logits[0]) for log in (log_hazards, earlier))
        failed = events(outcome) > 0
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


class LogHazard(Cox):
    """Its mean is the log hazard ratio, whose changes do not depend on the covariates' origin."""

    def unlinked(self, values: Array, outcome: Outcome | None) -> tuple[Array, Array]:
        return values, np.ones_like(values)
