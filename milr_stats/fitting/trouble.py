"""Putting a fit's trouble into words."""

from __future__ import annotations

import numpy as np
from statsmodels.tools.sm_exceptions import ConvergenceWarning, PerfectSeparationWarning

from milr_stats._support import Array, listing, warn
from milr_stats.bags.sample import Sample
from milr_stats.fitting.records import Ending
from milr_stats.fitting.setup import Setup
from milr_stats.solvers.newton import Estimate


def ending(
    setup: Setup, method: str, found: Estimate, llf: float, runaway: Array | None = None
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
        names = [setup.param_names[at] for at in unbounded]
        firth = (
            "fit(firth=True), " if setup.family.categorical and setup.family.n_classes == 2 else ""
        )
        trouble = (
            f"Separation: the data set no bound on {listing(names)}, so these estimates and "
            f"their standard errors mean nothing. {_empty_cells(setup)}Use {firth}"
            "fit_regularized() or fewer terms."
        )
    elif not converged:
        trouble = (
            "The fit did not converge, so its estimates are not a maximum. Raise maxiter"
            f"{'' if method in ('newton', 'proximal') else ' or use the default method'}."
        )
    return Ending(method, float(llf), converged, int(found.iterations), trouble, unbounded)


def _prevalence_at_edge(setup: Setup, unbounded: tuple[int, ...]) -> bool:
    """Whether an imperfect assay puts a lone prevalence at 0 or 1, which is no fault of the fit."""
    alone = len(setup.parameters) == 1 and unbounded == (setup.parameters.basis.intercept,)
    return alone and "sensitivity" in setup.spec.sources


def warn_of_trouble(ended: Ending) -> None:
    if ended.trouble and not ended.converged:
        warn(ended.trouble, PerfectSeparationWarning if ended.unbounded else ConvergenceWarning)


def _empty_cells(setup: Setup) -> str:
    """Name the factor levels that never occur with some class."""
    design, sample = setup.spec.design, setup.rows
    if design is None or setup.spec.classes is None or not isinstance(sample, Sample):
        return ""
    codes, classes = sample.grouping.codes, setup.spec.classes.coded
    sentences = []
    for factor in design.factors:
        if factor.levels is not None:
            mass = np.zeros((len(factor.levels), len(classes)))
            cells = design.values(factor, sample.frame), sample.labels[codes]
            np.add.at(mass, cells, sample.weights[codes])
            sentences += [
                f"Level {listing([factor.levels[level]])} of {factor.code!r} never occurs with "
                f"the class {listing(classes[mass[level] == 0])}. "
                for level in np.flatnonzero((mass == 0).any(axis=1))
            ]
    return "".join(sentences[:5])
