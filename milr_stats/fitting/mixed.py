"""What a fit with random intercepts adds to a plain one: effects, and the errors' parts."""

from __future__ import annotations

from dataclasses import fields, replace
from operator import methodcaller
from typing import Any

import numpy as np
from statsmodels.tools.sm_exceptions import ConvergenceWarning

from milr_stats._support import warn
from milr_stats.fitting.fit import Fit
from milr_stats.fitting.records import Ending
from milr_stats.frames.bags.clusters import cluster_column, levels_of
from milr_stats.likelihood.engine.derivatives import BlockState
from milr_stats.likelihood.engine.products import dense
from milr_stats.likelihood.families.free_scale import FreeScale
from milr_stats.likelihood.units.crossed import Crossed, CrossedState
from milr_stats.likelihood.units.effects import modal_effects, posterior_effects
from milr_stats.likelihood.units.few_clusters import ErrorParts
from milr_stats.prediction.mixed import CrossedPredictor, MixedPredictor
from milr_stats.prediction.predictor import Predictor

# A cluster's log-likelihood that is in doubt by this much could move an estimate visibly.
_UNSETTLED = 1e-3
# In standard errors. With this bias a 95% interval covers 83% of the time.
_MOST_BIAS = 1.0
# The change in a deviation, in logits, over which that is measured.
_BIAS_STEP = 0.02


def with_random_effects(fit: Fit) -> Fit:
    sample = fit.setup.sample("A fit")
    (state,) = fit.likelihood.per_unit(fit.theta, lambda state: state)
    ids = [sample.columns[cluster_column(level).name] for level in levels_of(fit.setup.spec)]
    shared = {field.name: getattr(fit.predictor, field.name) for field in fields(Predictor)}
    shared["error_parts"] = ErrorParts(*[np.empty(0)] * 3)
    describe = _crossed if isinstance(state, CrossedState) else _nested
    with np.errstate(all="ignore"):
        predictor, ending = describe(fit, state, ids, shared)
    predictor = replace(predictor, error_parts=_error_parts(fit, predictor))
    return replace(fit, predictor=predictor, ending=ending).with_details(use_t=True)


def _nested(
    fit: Fit, state: Any, ids: list[Any], shared: dict[str, Any]
) -> tuple[MixedPredictor, Ending]:
    levels, ending = posterior_effects(state, fit.parameters, fit.theta, ids), fit.ending
    if state.doubt > _UNSETTLED and not ending.unbounded:
        trouble = (
            f"The quadrature did not settle: a cluster's log-likelihood is in doubt by "
            f"{state.doubt:.1g}. The spread is too large for these clusters, which may each hold "
            "one outcome alone. Fit fewer levels, or use cov_type='cluster' without them."
        )
        ending = replace(ending, converged=False, trouble=trouble)
    return MixedPredictor(**shared, levels=levels), ending


def _crossed(
    fit: Fit, state: Any, ids: list[Any], shared: dict[str, Any]
) -> tuple[MixedPredictor, Ending]:
    unit: Any = fit.setup.unit
    levels = modal_effects(state.expansion, fit.parameters, [one[unit.live] for one in ids])
    cells, ending = unit.crossing.cells, fit.ending
    information = np.bincount(unit.crossing.cell, state.expansion.bags.expected)
    if ending.converged and (trouble := _laplace_trouble(fit, state)):
        warn(trouble, ConvergenceWarning)
        ending = replace(ending, trouble=" ".join(filter(None, [ending.trouble, trouble])))
    return CrossedPredictor(**shared, levels=levels, cells=cells, information=information), ending


def _laplace_trouble(fit: Fit, state: CrossedState) -> str | None:
    """Say so if a Newton step on the exact likelihood would move a deviation far.

    The step is the deviation's variance times the slope, along its profile, of Laplace's error.
    """
    along = np.asarray(fit.predictor.cov)[-2:]
    if not (np.isfinite(along).all() and (variances := along[:, -2:].diagonal()).min() > 0):
        return None
    steps = _BIAS_STEP * along / variances[:, None]
    nearby = [fit.likelihood.per_unit(fit.theta + step, methodcaller("error")) for step in steps]
    slopes = (np.ravel(nearby) - state.error()) / _BIAS_STEP
    biases = np.nan_to_num(np.abs(slopes) * np.sqrt(variances))
    if biases.max() < _MOST_BIAS:
        return None
    names = [level.name for level in levels_of(fit.setup.spec)]
    poor, other = (names[at] for at in np.argsort(-biases))
    return (
        f"Laplace's approximation is poor here: quadrature would move sd({poor}) by about "
        f"{biases.max():.1f} standard errors. Each {poor} says too little, as with few positives. "
        f"Keep (1 | {poor}) alone, which is integrated exactly, and use fixed terms for {other}."
    )


def _error_parts(fit: Fit, predictor: MixedPredictor) -> ErrorParts:
    """Split the information of the linear model that approximates the fit, at its effects."""
    unit: Any = fit.setup.unit
    parameters, crossed = fit.parameters, isinstance(unit, Crossed)
    rows = predictor.per_bag(fit.setup.sample("A fit"), _linearised, (1 + len(parameters),))
    rows = np.nan_to_num(rows[unit.live if crossed else unit.nest.bags].T)
    weights, rows = np.abs(rows[0]), rows[1:] / parameters.scale[:, None]
    rows[[parameters.position(extra.name) for extra in parameters.extras if extra.location]] = -1
    nobs = fit.setup.nobs if isinstance(predictor.family, FreeScale) else None
    if crossed:
        return ErrorParts.of_crossed(rows, weights, unit.crossing, predictor.values.unit, nobs)
    nest, (outer, inner) = unit.nest, np.ravel(unit.sds(predictor.values))
    levels = [(nest.inners, inner), (nest.outers, outer)]
    return ErrorParts.of(rows, weights, levels if unit.depths[1:] else [(nest.inners, outer)], nobs)


def _linearised(state: BlockState) -> Any:
    slopes = dense(state.combined(np.ones((1, state.layout.n_bags))))
    return np.column_stack([state.terms.weight[0] * state.outcome.weights, slopes])
