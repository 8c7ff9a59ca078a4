"""A fit that can be repeated under constraints."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from statsmodels.tools.sm_exceptions import ConvergenceWarning

from milr_stats._support import Array, generator, warn
from milr_stats.solvers.newton import Estimate
from milr_stats.solvers.objective import Constraint, Objective
from milr_stats.solvers.search import find_maximum

#: A log-likelihood that exceeds the fit's by more than this is a better maximum, not rounding.
BEATEN = 1e-5


@dataclass(frozen=True, eq=False)
class Fitted:
    """An objective with its estimate `theta` and its `value` there."""

    objective: Objective
    theta: Array
    value: float

    def constraint(self, matrix: Array, values: Array) -> Constraint:
        """Express matrix @ params = values in the solvers' coordinates."""
        return Constraint.of(self.objective.likelihood.basis.gradient_in_theta(matrix), values)

    def without_firth(self) -> Objective:
        return replace(self.objective, firth=False)


def refit(objective: Objective, constraint: Constraint, starts: Sequence[Array]) -> Estimate:
    """Search for the maximum under a constraint as thoroughly as the fit itself was."""
    return find_maximum(replace(objective, constraint=constraint), generator(None), starts=starts)


def warn_of_local_optimum(excess: float, consequence: str) -> None:
    warn(
        f"A restricted fit beats the full one by {excess:.3g} in log-likelihood, so the full fit "
        f"was a local optimum. {consequence} Refit with a larger n_starts.",
        ConvergenceWarning,
    )


def unit_rows(positions: Sequence[int] | Array, n_params: int) -> Array:
    """Return the constraint matrix that picks out these parameters."""
    return (np.asarray(positions)[:, None] == np.arange(n_params)).astype(float)
