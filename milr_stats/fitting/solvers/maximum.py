"""An unpenalised fit by any method, and the verdict on it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from milr_stats._support import Array, check_choice, check_count
from milr_stats.fitting.solvers.newton import MAXITER, Estimate, newton
from milr_stats.fitting.solvers.objective import Constraint, Objective
from milr_stats.fitting.solvers.other_solvers import METHOD_OPTIONS, run_method
from milr_stats.fitting.solvers.search import (
    find_maximum,
    further_restarts,
    restart,
    rivals,
    warm_start,
)
from milr_stats.likelihood.engine.derivatives import Level
from milr_stats.likelihood.engine.identification import invert_information, undetermined
from milr_stats.likelihood.engine.threads import serial_blas
from milr_stats.likelihood.pooling import Geometric

_OTHER_MAXITER = 10_000
# Another method has converged if Newton's can raise its log-likelihood by no more than this.
_SHORTFALL = 1e-5
# A change in the log-likelihood that counts as none, and a Wald statistic that suggests one.
_LEVEL, _VAGUE = 1e-7, 1e-4


@dataclass(frozen=True, eq=False)
class Search:
    """How to look for the maximum. `start` is a `theta`, and `options` are the method's own."""

    rng: np.random.Generator
    method: str = "newton"
    start: Array | None = None
    maxiter: int | None = None
    n_starts: int | None = None
    options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_choice("method", method := self.method, list(METHOD_OPTIONS))
        allowed = METHOD_OPTIONS[method]
        if unknown := [name for name in self.options if name not in allowed]:
            extra = f" Method {method!r} also takes {', '.join(allowed)}." if allowed else ""
            raise TypeError(
                f"fit() got an unknown keyword {unknown[0]!r}; see help(model.fit).{extra}"
            )
        if self.maxiter is not None:
            check_count("maxiter", self.maxiter, least=0)
        if self.n_starts is not None:
            check_count("n_starts", self.n_starts)
            if method != "newton" and self.n_starts > 1:
                raise ValueError(
                    f"Method {method!r} climbs from one start; n_starts needs 'newton'."
                )


@serial_blas()
def maximize(objective: Objective, search: Search) -> tuple[Estimate, Array]:
    """Return the estimate, and a mark on each parameter that runs away.

    The estimate's `others` are the lower maxima that the search met.
    """
    method, start, maxiter, rng = search.method, search.start, search.maxiter, search.rng
    if method == "newton":
        maxiter = MAXITER if maxiter is None else maxiter
        if start is None:
            found = find_maximum(objective, rng, n_starts=search.n_starts, maxiter=maxiter)
            found = _no_lower_than_the_means(objective, found, maxiter)
            found = found if search.n_starts else further_restarts(objective, found, rng, maxiter)
        else:
            found = newton(objective, start, maxiter)
            found = restart(
                objective, found, (search.n_starts or 1) - 1, rng, maxiter, anchor=start
            )
        found = _at_bound_if_level(objective, found, maxiter)
        return checked_for_runaway(objective, replace(found, others=rivals(objective, found)))
    if start is None:
        paper = method == "qn-simplex"
        start = np.zeros(objective.likelihood.n_params) if paper else warm_start(objective)
    maxiter = _OTHER_MAXITER if maxiter is None else maxiter
    theta, iterations = run_method(method, objective, start, maxiter, rng, search.options)
    point = objective.evaluate(theta, Level.EXPECTED)
    # These methods cannot tell a maximum from a plateau, so Newton's method has the last word.
    probe, runaway = checked_for_runaway(objective, newton(objective, theta))
    converged = probe.converged and probe.value - point.value < _SHORTFALL
    return Estimate(theta, point, converged, -1 if iterations is None else iterations), runaway


def _no_lower_than_the_means(objective: Objective, found: Estimate, maxiter: int) -> Estimate:
    """A rule with parameters includes the means, so climb from their fit if that is higher."""
    likelihood = objective.likelihood
    if not likelihood.parameters.is_of_rule.any() or likelihood.unit.codes is not None:
        return found
    means = replace(likelihood, rule=Geometric())
    lower = newton(Objective(means), means.null_start(), maxiter)
    if not lower.value > found.value:
        return found
    return newton(objective, np.pad(lower.theta, (0, len(likelihood.rule.extras))), maxiter)


def _at_bound_if_level(objective: Objective, found: Estimate, maxiter: int) -> Estimate:
    """Move a rule's parameters to their bounds, where the likelihood is no lower there.

    A climb stalls short of a bound once the extreme instances have all the weight, as they soon do
    at the sparse end of a skewed column.
    """
    parameters = objective.likelihood.parameters
    if not (parameters.of_rule and maxiter) or objective.constraint is not None:
        return found
    variances = np.diag(invert_information(found.point.expected))
    level = parameters.is_of_rule & (found.theta != 0) & (found.theta**2 < _VAGUE * variances)
    held = parameters.is_of_rule & (np.abs(found.theta) >= parameters.bounds)
    for at in np.flatnonzero(level & ~held):
        fixed = held | (np.arange(len(held)) == at)
        ends = np.where(fixed, np.copysign(parameters.bounds, found.theta), found.theta)
        constraint = Constraint.of(np.eye(len(ends))[fixed], ends[fixed])
        there = newton(replace(objective, constraint=constraint), ends, maxiter)
        if there.converged and there.value > found.value - _LEVEL:
            theta, held = np.where(fixed, ends, there.theta), fixed
            found = replace(there, theta=theta, others=found.others)
    return found


def checked_for_runaway(objective: Objective, found: Estimate) -> tuple[Estimate, Array]:
    """Withdraw `converged` from an estimate that runs away, and mark the parameters that do."""
    if objective.is_bounded and found.converged:
        return found, np.zeros(len(found.theta), dtype=bool)
    runaway = undetermined(objective.likelihood, found.point.expected)
    return replace(found, converged=found.converged and not runaway.any()), runaway
