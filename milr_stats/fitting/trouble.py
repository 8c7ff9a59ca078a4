"""Putting a fit's trouble into words."""

from __future__ import annotations

import numpy as np
from statsmodels.tools.sm_exceptions import ConvergenceWarning, PerfectSeparationWarning

from milr_stats._compatibility import refusal
from milr_stats._support import Array, listing, warn
from milr_stats.fitting.records import Ending
from milr_stats.fitting.separation import empty_cells, idle_levels
from milr_stats.fitting.setup import Setup
from milr_stats.fitting.solvers.newton import MAXITER, Estimate

BLURRED = (
    "The counts are so large that rounding blurs the integral over the random intercepts, and "
    "these errors cannot be trusted. Fit the counts' logarithm as a Gaussian response, or make the "
    "clusters a factor with C()."
)


def ending(
    setup: Setup,
    method: str,
    found: Estimate,
    llf: float,
    runaway: Array | None = None,
    maxiter: int | None = None,
) -> Ending:
    """Record how a fit ended."""
    converged = bool(found.converged and np.isfinite(found.theta).all() and np.isfinite(llf))
    trouble, unbounded = None, () if runaway is None else tuple(np.flatnonzero(runaway).tolist())
    if _prevalence_at_edge(setup, unbounded):
        converged = True
        trouble = (
            "The assay's errors explain these results, so the prevalence is estimated at the end "
            "of its range. The intercept and its error mean nothing; report prevalence()."
        )
    elif unbounded:
        trouble = _separation(setup, found.theta, unbounded)
    elif not converged:
        advice = _advice(setup, method, found, MAXITER if maxiter is None else maxiter)
        trouble = f"The fit did not converge, so its estimates are not a maximum. {advice}"
    profiled = setup.likelihood.profiled if found.others else float
    return Ending(
        method,
        float(llf),
        converged,
        int(found.iterations),
        trouble,
        unbounded,
        rivals=tuple(tuple(other.theta.tolist()) for other in found.others),
        shortfalls=tuple(float(profiled(found.value) - profiled(o.value)) for o in found.others),
    )


def _advice(setup: Setup, method: str, found: Estimate, maxiter: int) -> str:
    """Ask for more iterations only where the solver ran out of them."""
    if method != "newton":
        return f"Raise maxiter{'' if method == 'proximal' else ' or use the default method'}."
    if maxiter <= found.iterations and maxiter < setup.unit.most_steps:
        return "Raise maxiter."
    return (
        "More iterations would not help. Look for extreme values in the data, or try "
        "start_params= or a simpler model."
    )


def _prevalence_at_edge(setup: Setup, unbounded: tuple[int, ...]) -> bool:
    """Whether an imperfect assay puts a lone prevalence at 0 or 1, which is no fault of the fit."""
    alone = len(setup.parameters) == 1 and unbounded == (setup.parameters.basis.intercept,)
    return alone and "sensitivity" in setup.spec.sources


def warn_of_trouble(ended: Ending) -> None:
    if ended.trouble and not ended.converged:
        warn(ended.trouble, PerfectSeparationWarning if ended.unbounded else ConvergenceWarning)


def _separation(setup: Setup, theta: Array, unbounded: tuple[int, ...]) -> str:
    names = listing(setup.param_names[at] for at in unbounded)
    firth = not refusal("firth=True", setup.traits)
    penalties = f"{'fit(firth=True), ' if firth else ''}fit_regularized() or "
    remedy = f"{'' if refusal('fit_regularized()', setup.traits) else penalties}fewer terms."
    causes = empty_cells(setup)
    if idle := idle_levels(setup, theta, unbounded):
        causes += [*idle, "Such a level can fall without limit, as other instances take its place."]
        remedy = f"each level's share of the bag as a covariate, {remedy}"
    return (
        f"Separation: the data set no bound on {names}, so these estimates and their standard "
        f"errors mean nothing. {''.join(f'{cause} ' for cause in causes)}One-sided intervals "
        "exist, as do likelihood-ratio tests: see conf_int(method='profile') and anova(). For "
        f"finite estimates use {remedy}"
    )


def without_errors(what: str) -> str:
    return (
        f"The fit separated, so {what} have no standard errors or intervals: the usual ones would "
        "shrink to nothing as the estimates run away. Its summary() gives the cause and remedies."
    )
