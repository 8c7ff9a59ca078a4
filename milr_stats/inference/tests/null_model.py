"""The model without covariates."""

from __future__ import annotations

import numpy as np

from milr_stats.fitting.solvers.newton import Estimate, newton
from milr_stats.fitting.solvers.objective import Objective
from milr_stats.likelihood.engine.likelihood import Likelihood
from milr_stats.likelihood.penalties.term import Ridge


def null_fit(likelihood: Likelihood) -> tuple[Likelihood, Estimate]:
    """Fit intercepts alone, under the same rule, offset, weights, assay and units."""
    null = likelihood.intercept_only()
    # A family without an intercept has a column of zeros in its place, which any ridge holds.
    idle = null.parameters.each(np.array([1.0 - null.family.takes_intercept]), 0)
    objective = Objective(null, [Ridge(idle)] if idle.any() else [])
    return null, newton(objective, null.null_start(), tol=1e-12)
