"""An unpenalised fit by any method, and the verdict on it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from milr_stats._support import Array, check_choice, check_count
from milr_stats.engine.derivatives import Level
from milr_stats.engine.identification import undetermined
from milr_stats.engine.threads import serial_blas
from milr_stats.solvers.newton import MAXITER, Estimate, newton
from milr_stats.solvers.objective import Objective
from milr_stats.solvers.other_solvers import METHOD_OPTIONS, run_method
from milr_stats.solvers.search import find_maximum, restart, warm_start

_OTHER_MAXITER = 10_000
# Another method has converged if Newton's can raise its log-likelihood by no more than this.
_SHORTFALL = 1e-5


def check_method(method: str, options: dict[str, Any], maxiter: Any, n_starts: Any) -> None:
    check_choice("method", method, list(METHOD_OPTIONS))
    allowed = METHOD_OPTIONS[method]
    if unknown := [name for name in options if name not in allowed]:
        extra = f" Method {method!r} also takes {', '.join(allowed)}." if allowed else ""
        raise TypeError(f"fit() got an unknown keyword {unknown[0]!r}; see help(model.fit).{extra}")
    if maxiter is not None:
        check_count("maxiter", maxiter, least=0)
    if n_starts is not None:
        check_count("n_starts", n_starts)
        if method != "newton" and n_starts > 1:
            raise ValueError(f"Method {method!r} climbs from one start; n_starts needs 'newton'.")


@serial_blas()
def maximize(
    objective: Objective,
    method: str,
    start: Array | None,
    maxiter: int | None,
    n_starts: int | None,
    rng: np.random.Generator,
    options: dict[str, Any],
) -> tuple[Estimate, Array]:
    """Return the estimate, and a mark on each parameter that runs away."""
    if method == "newton":
        maxiter = MAXITER if maxiter is None else maxiter
        if start is None:
            found = find_maximum(objective, rng, n_starts=n_starts, maxiter=maxiter)
        else:
            found = newton(objective, start, maxiter)
            found = restart(objective, found, (n_starts or 1) - 1, rng, maxiter, anchor=start)
        return judged(objective, found)
    if start is None:
        paper = method == "qn-simplex"
        start = np.zeros(objective.likelihood.n_params) if paper else warm_start(objective)
    maxiter = _OTHER_MAXITER if maxiter is None else maxiter
    theta, iterations = run_method(method, objective, start, maxiter, rng, options)
    point = objective.evaluate(theta, Level.EXPECTED)
    # These methods cannot tell a maximum from a plateau, so Newton's method has the last word.
    probe, runaway = judged(objective, newton(objective, theta))
    converged = probe.converged and probe.value - point.value < _SHORTFALL
    return Estimate(theta, point, converged, -1 if iterations is None else iterations), runaway


def judged(objective: Objective, found: Estimate) -> tuple[Estimate, Array]:
    """Withdraw `converged` from an estimate that runs away, and mark the parameters that do."""
    if objective.is_bounded and found.converged:
        return found, np.zeros(len(found.theta), dtype=bool)
    runaway = undetermined(objective.likelihood, found.point.expected)
    return replace(found, converged=found.converged and not runaway.any()), runaway
