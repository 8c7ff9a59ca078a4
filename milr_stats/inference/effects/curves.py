"""The bags' average prediction, as a variable is set to one value after another."""

from __future__ import annotations

from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from milr_stats._support import Array, listing
from milr_stats.fitting.fit import Fit
from milr_stats.frames.bags.columns import ASSAY
from milr_stats.frames.bags.sample import Sample, Spec
from milr_stats.frames.formula.expressions import BAG_SIZE
from milr_stats.frames.values import plain
from milr_stats.inference.effects.averages import Average, as_estimand, of_any_cluster
from milr_stats.inference.effects.changes import design_at
from milr_stats.inference.intervals.estimand import POSITIVE, PROBABILITY, REAL, Estimand, infer
from milr_stats.likelihood.engine.products import dense
from milr_stats.likelihood.families import Cox

# A number with no more values than this is shown at each of them.
_MOST_VALUES_SHOWN = 6
_MOST_LEVELS = 40


class EffectCurves(NamedTuple):
    """`values` (n_groups, n_points, n_means, 3) holds each estimate and the ends of its interval.

    Hazards are relative to the first group's, at the `reference` point.
    """

    points: list[Any]
    is_factor: bool
    groups: list[Any]
    values: Array
    reference: Any = None


def effect_curves(
    fit: Fit, name: Any, by: Any, n_points: int, alpha: float, singly: bool = False
) -> EffectCurves:
    """Average over the fitted bags or, `singly`, instances, with `name` and `by` held on all."""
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
    values = _with_intervals(
        fit, of_any_cluster(fit, replace(sample, columns=columns)), settings, alpha, singly
    )
    shape = len(groups), len(points), -1, 3
    return EffectCurves(points, is_factor, groups, values.reshape(shape), reference)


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
    return column, distinct if is_factor or len(distinct) <= _MOST_VALUES_SHOWN else [], is_factor


def _with_intervals(
    fit: Fit, sample: Sample, settings: list[dict], alpha: float, singly: bool
) -> Array:
    """Return estimates and ends, a row for each setting and mean."""
    family = fit.predictor.family

    def at(setting: dict[Any, Any]) -> Average:
        changed = replace(sample, exog=design_at(sample, fit.setup.spec, setting))
        return Average.of(fit, changed, singly=singly)

    span = PROBABILITY if family.categorical else REAL if family.ratio is None else POSITIVE
    rows = np.concatenate([at(setting).at(fit.theta) for setting in settings])
    estimand = as_estimand(rows).linked(span)
    if isinstance(family, Cox):
        estimand = _relative(estimand)
    ends = infer(fit, estimand).table(alpha)[["ci_lower", "ci_upper"]]
    with np.errstate(over="ignore"):
        return span.unlink(np.column_stack([estimand.values, ends]))


def _relative(logs: Estimand) -> Estimand:
    """Take the last setting from the others, where only ratios have a meaning."""
    gradients = np.asarray(logs.gradients)
    return Estimand(logs.values[:-1] - logs.values[-1], gradients[:-1] - gradients[-1])
