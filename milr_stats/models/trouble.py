"""Putting a fit's trouble into words."""

from __future__ import annotations

import numpy as np
from statsmodels.tools.sm_exceptions import ConvergenceWarning, PerfectSeparationWarning

from milr_stats._support import Array, listing, warn
from milr_stats.bags.sample import Sample
from milr_stats.inference.records import Ending
from milr_stats.models.base import BagModel
from milr_stats.solvers.newton import Estimate


def ending(
    model: BagModel, method: str, found: Estimate, llf: float, runaway: Array | None = None
) -> Ending:
    """Record how a fit ended, and warn if that was badly."""
    converged = bool(found.converged and np.isfinite(found.theta).all() and np.isfinite(llf))
    trouble, category = None, ConvergenceWarning
    if runaway is not None and runaway.any():
        names = np.array(model._spec.param_names, dtype=object)[runaway]
        firth = "fit(firth=True), " if model._spec.n_logits == 1 else ""
        trouble = (
            f"Separation: the data set no bound on {listing(names)}, so these estimates and "
            f"their standard errors mean nothing. {_empty_cells(model)}Use {firth}"
            "fit_regularized() or fewer terms."
        )
        category = PerfectSeparationWarning
    elif not converged:
        trouble = (
            "The fit did not converge, so its estimates are not a maximum. Raise maxiter"
            f"{'' if method in ('newton', 'proximal') else ' or use the default method'}."
        )
    if trouble and model._warns:
        warn(trouble, category)
    return Ending(method, float(llf), converged, int(found.iterations), trouble)


def _empty_cells(model: BagModel) -> str:
    """Name the factor levels that never occur with some class."""
    design, sample, classes = model._spec.design, model._rows, model._spec.classes.coded
    if design is None or not isinstance(sample, Sample):
        return ""
    codes = sample.grouping.codes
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
