"""The profile likelihood of the aggregate function's p."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import optimize, stats

from milr_stats._support import Array
from milr_stats.fitting.dispersion import reported_loglike
from milr_stats.fitting.solvers.maximum import checked_for_runaway
from milr_stats.fitting.solvers.newton import Estimate, newton
from milr_stats.fitting.solvers.objective import Objective
from milr_stats.fitting.solvers.search import find_maximum
from milr_stats.inference.intervals.profile import SMOOTH, Profile
from milr_stats.likelihood.engine.likelihood import Likelihood
from milr_stats.likelihood.engine.threads import serial_blas
from milr_stats.likelihood.pooling import Aggregate

DEFAULT_GRID = (0.1, 0.2, 0.5, 1, 2, 3, 5, 10, 20, 50, 100, 500)


@dataclass(frozen=True, eq=False, repr=False)
class ProfileP:
    """The likelihood as a function of p, with the coefficients refitted at each value.

    Attributes
    ----------
    table : DataFrame
        Indexed by p, with the columns ``llf`` and ``converged``.
    best_p : float
    llf : float
        The log-likelihood at `best_p`.
    interval : tuple of float
        The values of p that a likelihood-ratio test does not reject. An end is 0 or infinite
        where the grid's own end is not rejected.
    at_boundary : bool
        Whether `best_p` is an end of the grid, so that the maximum may lie beyond it.
    alpha : float
    """

    table: pd.DataFrame
    best_p: float
    llf: float
    interval: tuple[float, float]
    alpha: float

    @property
    def at_boundary(self) -> bool:
        return self.best_p in self.table.index[[0, -1]]

    def __repr__(self) -> str:
        edge = " (an end of the grid)" if self.at_boundary else ""
        low, high = self.interval
        interval = f"{100 * (1 - self.alpha):g}% interval {low:.3g} to {high:.3g}"
        return f"<Profile of p: best {self.best_p:.3g}{edge}, {interval}>"


@serial_blas()
def profile_p(
    likelihood: Likelihood, rule: Aggregate, grid: Array, alpha: float, rng: np.random.Generator
) -> ProfileP:
    def at(p: float) -> Objective:
        return Objective(replace(likelihood, rule=replace(rule, p=float(p))))

    def level(fit: Estimate) -> float:
        if likelihood.family.dispersion is None:
            return fit.value
        return float(likelihood.profiled(fit.value) + constant)

    fits: list[Estimate] = []
    for p in grid:
        fits.append(find_maximum(at(p), rng, starts=[fit.theta for fit in fits[-1:]]))
    # What makes a value with the dispersion maximised out the fit's own log-likelihood.
    first = replace(likelihood, rule=replace(rule, p=float(grid[0])))
    constant = reported_loglike(first, fits[0].theta, first.n_params) - first.profiled(
        fits[0].value
    )
    # A maximum found late may also be the highest at the values of p before it.
    for k in reversed(range(len(grid) - 1)):
        fits[k] = max(fits[k], newton(at(grid[k]), fits[k + 1].theta), key=lambda fit: fit.value)
    values = np.array([level(fit) for fit in fits])

    def near(p: float, top: float = np.inf) -> Profile:
        """Return the profile that starts from the grid's fits on both sides of p."""
        right = int(np.clip(np.searchsorted(grid, p), 1, len(grid) - 1))
        branches = [{grid[k]: fits[k].theta} for k in (right - 1, right)]
        return Profile(at, 0.0, top, branches, SMOOTH, error=p)

    top = int(values.argmax())
    best_p, best = float(grid[top]), fits[top]
    if 0 < top < len(grid) - 1:
        found = optimize.minimize_scalar(
            lambda log_p: -near(np.exp(log_p)).fit(np.exp(log_p)).value,
            bounds=np.log(grid[[top - 1, top + 1]]),
        )
        if -found.fun > best.value:
            best_p = float(np.exp(found.x))
            best = near(best_p).fit(best_p)

    critical, llf = stats.norm.isf(alpha / 2), level(best)
    inside = [best_p, *grid[values >= llf - critical**2 / 2]]
    ends = [0.0, np.inf]
    for side, edge in enumerate((min(inside), max(inside))):
        for beyond in grid[grid > edge][:1] if side else grid[grid < edge][-1:]:
            profile = near((edge + beyond) / 2, best.value)
            end = profile.crossing(critical, edge, beyond, beyond)
            ends[side] = end if np.isfinite(end) else float(beyond)
    converged = [
        checked_for_runaway(at(p), fit)[0].converged for p, fit in zip(grid, fits, strict=True)
    ]
    table = pd.DataFrame({"llf": values, "converged": converged}, pd.Index(grid, name="p"))
    return ProfileP(table, best_p, llf, (ends[0], ends[1]), alpha)
