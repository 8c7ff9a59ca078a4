"""What a fit with random intercepts adds to a plain one: effects, and the errors' parts."""

from __future__ import annotations

from dataclasses import fields, replace
from typing import Any

import numpy as np

from milr_stats.fitting.fit import Fit
from milr_stats.frames.bags.clusters import cluster_column, levels_of
from milr_stats.likelihood.engine.derivatives import BlockState
from milr_stats.likelihood.engine.products import dense
from milr_stats.likelihood.families.free_scale import FreeScale
from milr_stats.likelihood.units.clusters import ClusterState
from milr_stats.likelihood.units.crossed import Crossed
from milr_stats.likelihood.units.effects import modal_effects, posterior_effects
from milr_stats.likelihood.units.few_clusters import ErrorParts
from milr_stats.likelihood.units.laplace import Expansion
from milr_stats.prediction.mixed import CrossedPredictor, MixedPredictor
from milr_stats.prediction.predictor import Predictor

# A cluster's log-likelihood that is in doubt by this much could move an estimate visibly.
_UNSETTLED = 1e-3


def with_random_effects(fit: Fit) -> Fit:
    sample, unit, ending = fit.setup.sample("A fit"), fit.setup.unit, fit.ending
    (state,) = fit.likelihood.per_unit(fit.theta, lambda state: state)
    ids = [sample.columns[cluster_column(level).name] for level in levels_of(fit.setup.spec)]
    plain = {field.name: getattr(fit.predictor, field.name) for field in fields(Predictor)}
    plain["error_parts"] = ErrorParts(*[np.empty(0)] * 3)
    with np.errstate(all="ignore"):
        if isinstance(unit, Crossed):
            predictor = _crossed(fit, plain, state.expansion, [one[unit.live] for one in ids])
        else:
            levels = posterior_effects(state, fit.parameters, fit.theta, ids)
            predictor = MixedPredictor(**plain, levels=levels)
    if isinstance(state, ClusterState) and state.doubt > _UNSETTLED and not ending.unbounded:
        trouble = (
            f"The quadrature did not settle: a cluster's log-likelihood is in doubt by "
            f"{state.doubt:.1g}. The spread is too large for these clusters, which may each hold "
            "one outcome alone. Fit fewer levels, or use cov_type='cluster' without them."
        )
        ending = replace(ending, converged=False, trouble=trouble)
    predictor = replace(predictor, error_parts=_error_parts(fit, predictor))
    return replace(fit, predictor=predictor, ending=ending).with_details(use_t=True)


def _crossed(
    fit: Fit, plain: dict[str, Any], expansion: Expansion, ids: list[Any]
) -> MixedPredictor:
    crossing, levels = expansion.crossing, modal_effects(expansion, fit.parameters, ids)
    information = np.bincount(crossing.cell, expansion.bags.expected)
    return CrossedPredictor(**plain, levels=levels, cells=crossing.cells, information=information)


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
