"""Averages under random intercepts: over the population of clusters, or within a known one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse, stats
from scipy.special import expit, logit, roots_hermitenorm

from milr_stats._support import Array
from milr_stats.fitting.fit import Fit
from milr_stats.frames.bags.clusters import cluster_column, levels_of
from milr_stats.frames.bags.columns import ASSAY
from milr_stats.frames.bags.sample import Sample
from milr_stats.inference.effects.averages import average_means_at
from milr_stats.inference.effects.changes import changes
from milr_stats.inference.effects.prevalence import groups_of, warn_of_missing_counts
from milr_stats.inference.tests.adjustments import spread_of
from milr_stats.inference.widening.draws import Spread
from milr_stats.likelihood.engine.blocks import Block
from milr_stats.prediction.intervals import by_class

# The draws only place the tails of an effect, for which this many nodes will do.
_NODES_AT_DRAWS = 3


def _without(sample: Sample, names: list[str]) -> Sample:
    return replace(sample, columns={n: v for n, v in sample.columns.items() if n not in names})


def _with_ids(sample: Sample, fit: Fit) -> Sample:
    """Put the clusters' columns in the frame, which is all of the data that a loaded fit has."""
    frame: Any = sample.frame
    frame = frame.copy(deep=False)
    for level in levels_of(fit.setup.spec):
        ids = sample.columns[cluster_column(level).name]
        several = len(level.columns) > 1
        parts = pd.MultiIndex.from_tuples(ids.categories) if several else ids.categories
        for at, name in enumerate(level.columns):
            frame[name] = parts.get_level_values(at)[ids.codes[sample.grouping.codes]]
    return replace(sample, frame=frame)


def mixed_prevalence(fit: Fit, by: Any, alpha: float) -> Any:
    """Use a level's own effects if every group lies in one of its clusters; else integrate."""
    predictor: Any = fit.predictor
    classes: Any = fit.setup.spec.classes
    if classes.binary:
        warn_of_missing_counts(fit.setup)
    sample = fit.setup.sample("prevalence()")
    groups, index = np.zeros(len(sample.index), dtype=np.intp), pd.Index(["all"])
    if by is not None:
        groups, index = groups_of(_with_ids(sample, fit), by)
    clusters = pd.DataFrame(sample.grouping.layout.expand(predictor.positions(sample)).T)
    spanned = clusters.groupby(groups).nunique().max().to_numpy() > 1
    sample = _without(sample, np.array(predictor.columns)[spanned].tolist())

    rows, weights = predictor.estimates(sample, singly=True), Block.of(sample).row_weights()
    sums = sparse.csr_array((weights, (groups, np.arange(len(groups)))), (len(index), len(groups)))
    with np.errstate(all="ignore"):
        means = (sums @ rows.reshape(len(rows), -1)) / sums.sum(axis=1)[:, None]
        means = means.reshape(len(index), *rows.shape[1:])
        shares = means[..., 0]
        errors, df = predictor.errors(means[..., 2:], means[..., 1], fit.details.use_t)
        reach = stats.t.isf(alpha / 2, df) * errors / (shares * (1 - shares))
        table = np.dstack([shares, errors, *(expit(logit(shares) + s * reach) for s in (-1, 1))])
    words = predictor.treatments(sample)[sample.weights > 0][0]
    if not classes.binary:
        table = table[:, classes.shown]
        index = classes.index if by is None else by_class(index, classes.index)
    columns = pd.Index(["prevalence", "se", "ci_lower", "ci_upper"])
    found = pd.DataFrame(table.reshape(-1, 4), index, columns)
    alone = by is None and classes.binary
    found = found.iloc[0].rename(words) if alone else found.rename_axis(columns=words)
    found.attrs["random_effects"] = words
    return found


def population_mean(fit: Fit, sample: Sample) -> Array:
    """Return a row for each mean: its average over the bags and any cluster, then its gradient."""
    predictor: Any = fit.predictor
    found = predictor.estimates(_without(sample, predictor.columns))
    # An assay's reading is linear in the true mean.
    sensitivity, specificity = (sample.columns.get(name, 1.0) for name in ASSAY)
    shares = sample.weights / sample.weights.sum()
    average = np.tensordot(shares * (sensitivity + specificity - 1), found, 1)
    average[:, 0] += np.sum(shares * (1 - specificity))
    return np.delete(average, 1, axis=1)


def population_mean_at(fit: Fit, sample: Sample, thetas: Array) -> Array:
    """Return the averages alone, (M, n_means), at each row of `thetas` but the fitted spreads."""
    predictor: Any = fit.predictor
    (nodes, shares), total = roots_hermitenorm(_NODES_AT_DRAWS), np.zeros(())
    for z, share in zip(nodes, shares / shares.sum(), strict=True):
        shifts = np.full(len(sample.labels), z * np.linalg.norm(predictor.values.unit))
        blocks = predictor.fixed.blocks(predictor.shifted(sample, shifts))
        total = total + share * average_means_at(replace(fit.likelihood, blocks=blocks), thetas)
    return total


def population_effects(fit: Fit, **options: Any) -> tuple[pd.Index, Array, Spread | None]:
    """Return what `marginal_effects` does, for the mean over the population of clusters."""
    sample, basis = fit.setup.sample("get_margeff()"), fit.parameters.basis

    def effects(mean: Callable[[Sample], Array]) -> dict[str, Array]:
        def on(centred: Array) -> Array:
            return mean(replace(sample, exog=centred + basis.shift))

        return {
            change.name: (on(change.after) - on(change.before)) / change.distance
            for change in changes(sample, fit.setup.spec, basis, **options)
        }

    def at_draws(thetas: Array) -> Array:
        found = effects(partial(population_mean_at, fit, thetas=thetas))
        return np.dstack(list(found.values())).reshape(len(thetas), -1)

    if not (found := effects(partial(population_mean, fit))):
        raise ValueError("The model has no covariates, and so no marginal effects.")
    return pd.Index(list(found)), np.stack(list(found.values()), axis=1), spread_of(fit, at_draws)
