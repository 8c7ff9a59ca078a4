"""The bags' average prediction, as a variable is set to one value after another."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special, stats

from milr_stats._support import Array, listing, with_progress
from milr_stats.fitting.fit import Fit
from milr_stats.frames.bags.columns import ASSAY
from milr_stats.frames.bags.sample import Sample, Spec
from milr_stats.frames.formula.expressions import BAG_SIZE
from milr_stats.frames.values import plain
from milr_stats.inference.effects.averages import delta_errors
from milr_stats.inference.effects.changes import design_at
from milr_stats.inference.effects.population import population_mean, population_mean_at
from milr_stats.inference.tests.adjustments import spread_of
from milr_stats.likelihood.engine.blocks import Block
from milr_stats.likelihood.engine.derivatives import BlockState
from milr_stats.likelihood.engine.products import dense
from milr_stats.likelihood.families import Cox
from milr_stats.prediction.batches import logits_at, pieces
from milr_stats.prediction.mixed import MixedPredictor
from milr_stats.prediction.predictor import Predictor

# A number with no more values than this is shown at each of them.
_FEW = 6
_MOST_LEVELS = 40


class Curves(NamedTuple):
    """`values` (n_groups, n_points, n_means, 3) holds each estimate and the ends of its interval.

    Hazards are relative to the first group's, at the `reference` point.
    """

    points: list[Any]
    is_factor: bool
    groups: list[Any]
    values: Array
    reference: Any = None


def effect_curves(fit: Fit, name: Any, by: Any, n_points: int, alpha: float) -> Curves:
    """Average over the fitted bags, with `name` and `by` held on all their instances."""
    spec, family = fit.setup.spec, fit.predictor.family
    sample = fit.setup.sample("A plot of an effect")
    if by == name:
        raise ValueError(f"by must be another variable than {name!r}.")
    column, points, is_factor = _variable(sample, spec, name)
    if not points:
        # The outermost values would give most of the axis to a few instances.
        low, high = column.quantile([0.01, 0.99])
        low, high = (low, high) if low < high else (column.min(), column.max())
        points = list(np.linspace(low, high, n_points))
    groups: list[Any] = [None]
    if by is not None:
        other, groups, _ = _variable(sample, spec, by)
        groups = groups or list(other.quantile([0.1, 0.5, 0.9], "nearest").unique())
    pairs = [(point, group) for group, point in product(groups, points)]
    reference = None
    if isinstance(family, Cox):
        reference = points[0] if is_factor else column.quantile(0.5, "nearest")
        pairs.append((reference, groups[0]))
    settings = [{name: point} | ({} if by is None else {by: group}) for point, group in pairs]

    # Without the assay, the mean is the probability of being truly positive.
    columns = {key: values for key, values in sample.columns.items() if key not in ASSAY}
    fit = fit.for_errors_of("effects")
    values = _with_intervals(fit, replace(sample, columns=columns), settings, alpha)
    shape = len(groups), len(points), -1, 3
    return Curves(points, is_factor, groups, values.reshape(shape), reference)


def _variable(sample: Sample, spec: Spec, name: Any) -> tuple[pd.Series, list[Any], bool]:
    """Return a variable, its values unless it is continuous, and whether it is a factor."""
    design = spec.design
    known = spec.names if design is None else [c for c in design.columns if c != BAG_SIZE]
    if name not in known:
        raise ValueError(
            f"{name!r} is not a variable of the model. Use one of {listing(known, 20)}."
        )
    if design is None:
        column, factors = pd.Series(dense(sample.exog[:, [known.index(name)]])[:, 0]), []
    else:
        column, factors = pd.DataFrame(sample.frame)[name].dropna(), design.factors
    distinct = list(column.drop_duplicates().sort_values())
    coded = [f.levels for f in factors if f.levels is not None and f.columns == (name,)]
    is_factor = plain(column).dtype.kind not in "iuf" or len(distinct) in map(len, coded)
    if is_factor and len(distinct) > _MOST_LEVELS:
        raise ValueError(
            f"{name!r} has {len(distinct):,} levels; a plot has room for {_MOST_LEVELS}."
        )
    distinct = next((list(levels) for levels in coded if set(levels) == set(distinct)), distinct)
    return column, distinct if is_factor or len(distinct) <= _FEW else [], is_factor


def _with_intervals(fit: Fit, sample: Sample, settings: list[dict], alpha: float) -> Array:
    """Return estimates and ends, a row for each setting and mean, formed on an unbounded scale."""
    predictor, family = fit.predictor, fit.predictor.family

    def at(setting: dict[Any, Any]) -> Sample:
        return replace(sample, exog=design_at(sample, fit.setup.spec, setting))

    mixed = predictor if isinstance(predictor, MixedPredictor) else None
    average = partial(population_mean, fit) if mixed else partial(_average, predictor)
    average_at = partial(population_mean_at, fit) if mixed else partial(_average_at, predictor)
    found = np.concatenate([average(at(setting)) for setting in settings])
    means, gradients = found[:, 0], found[:, 1:]
    link: Any
    if family.categorical:
        means = np.clip(means, 1e-300, 1 - 1e-16)
        link, unlink, rates = special.logit, special.expit, means * (1 - means)
    elif family.ratio is not None:
        link, unlink, rates = np.log, np.exp, means
    else:
        link, unlink, rates = np.positive, np.positive, np.ones(len(means))

    def relative(values: Array) -> Array:
        """Take the last setting from the others, where only ratios have a meaning."""
        return values[..., :-1] - values[..., -1:] if isinstance(family, Cox) else values

    def at_draws(thetas: Array) -> Array:
        each = with_progress(settings, "Band", len(settings), None)
        drawn = np.hstack([average_at(at(setting), thetas) for setting in each])
        return relative(link(np.clip(drawn, 1e-300, 1 - 1e-16) if family.categorical else drawn))

    centre = relative(link(means))
    ends = np.full((len(centre), 2), np.nan)
    if predictor.cov is not None:
        errors = delta_errors(relative(gradients.T / rates).T, predictor.cov)
        df: Any = fit.df_of_t
        if mixed and df is not None:
            errors, df = mixed.errors(gradients / rates[:, None], 0, True)
        reach = (stats.norm if df is None else stats.t(df)).isf(alpha / 2)
        ends = centre[:, None] + np.outer(reach * errors, [-1, 1])
        if (spread := spread_of(fit, at_draws)) is not None:
            ends = spread.widen(ends, alpha)
    with np.errstate(over="ignore"):
        return unlink(np.column_stack([centre, ends]))


def _average(predictor: Predictor, sample: Sample) -> Array:
    """Return a row for each mean: the average of `predict`, then its gradient in `theta`."""
    family, kernel, scale = predictor.family, predictor.kernel, predictor.parameters.scale

    def totals(block: Block) -> Array:
        block = block if kernel is None else replace(block, rows=kernel.features(block.rows))
        with np.errstate(all="ignore"):
            state = BlockState(block, predictor.rule, family, predictor.values)
            values, slopes = family.linked(state.pooled.logits, state.extra)
            (means, rates), weights = family.unlinked(values, block.outcome), block.outcome.weights
            gradients = np.array(
                [state.gradient(row) for row in (weights * rates)[:, None] * slopes]
            )
        # A unit's parameters come last, and move no prediction.
        gradients = np.pad(gradients, ((0, 0), (0, len(scale) - gradients.shape[1])))
        return np.column_stack([means @ weights, gradients / scale])

    return np.sum(list(predictor.blocks(sample).map(totals)), axis=0) / sample.weights.sum()


def _average_at(predictor: Predictor, sample: Sample, thetas: Array) -> Array:
    """Return the averages alone, shape (M, n_means), at each row of `thetas`."""
    family, values = predictor.family, predictor.parameters.values(thetas)
    totals: Any = 0.0
    for piece in (piece for block in predictor.blocks(sample).blocks for piece in pieces(block)):
        logits = logits_at(piece, predictor.rule, family, values)
        totals += piece.outcome.total(family.means(logits, piece.outcome, values.family))
    return totals / sample.weights.sum()
