"""Stratified folds of whole bags."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from milr_stats._support import Array, check_count
from milr_stats.fitting.setup import Setup, clusters_of
from milr_stats.frames.bags.sample import Sample
from milr_stats.likelihood.engine.likelihood import Likelihood
from milr_stats.likelihood.families import Outcome

# With fewer, such as the arms of a trial, a fold could not both learn from groups and hold one out.
_FEWEST_PATIENTS = 4


def kept_whole(setup: Setup, groups: Any) -> Array | None:
    """Number the bags by what no fold may cut: the caller's `groups`, or else `patients_of`."""
    return patients_of(setup) if groups is None else clusters_of(setup, groups)


def patients_of(setup: Setup) -> Array | None:
    """Number the bags by the part of their id to which the outcome belongs, if there is one.

    Under ``bags=["patient", "image"]`` that is the patient, if no patient's images differ in their
    outcome. Of the single columns and the leading ones together, the coarsest such part is taken.
    """
    sample = setup.rows
    if not isinstance(sample, Sample) or not isinstance(ids := sample.grouping.ids, pd.MultiIndex):
        return None
    table, live = pd.DataFrame(np.transpose(ids.codes)), sample.weights > 0
    parts = [[at] for at in table] + [list(range(end)) for end in range(2, ids.nlevels)]
    outcomes = np.column_stack([sample.labels, sample.columns.get("status", sample.labels)])[live]
    classes = setup.family.class_codes(setup.outcome("A fold"))[live]
    for codes in sorted((table.groupby(part).ngroup().to_numpy() for part in parts), key=np.max):
        _, first, owners = np.unique(codes[live], return_index=True, return_inverse=True)
        if (
            _FEWEST_PATIENTS <= len(first) < len(owners)
            and (outcomes[first][owners] == outcomes).all()
            and np.unique(classes[first], return_counts=True)[1].min() > 1
        ):
            return codes if setup.unit.codes is None else _linked(codes, setup.unit.codes)
    return None


def _linked(codes: Array, others: Array) -> Array:
    """Number the smallest groups of bags that cut neither numbering."""
    count = len(codes)
    links = sparse.coo_array((np.ones(count), (codes, count + others)), (2 * count, 2 * count))
    return pd.factorize(connected_components(links, directed=False)[1][codes])[0]


def stratified_folds(
    labels: Array, n_folds: int, rng: np.random.Generator, clusters: Array | None = None
) -> Array:
    """Return each bag's fold. Classes are spread evenly, and a cluster stays in one fold."""
    check_count("n_folds", n_folds, least=2)
    n_units = len(labels) if clusters is None else clusters.max() + 1
    if n_folds > n_units:
        unit = "bags" if clusters is None else "clusters"
        raise ValueError(f"n_folds={n_folds} is more than the {n_units} {unit}; use fewer folds.")
    if clusters is not None:
        return _cluster_folds(labels, n_folds, rng, clusters)
    folds = np.empty(len(labels), dtype=np.intp)
    folds[np.lexsort((rng.random(len(labels)), labels))] = np.arange(len(labels)) % n_folds
    return folds


def _cluster_folds(labels: Array, n_folds: int, rng: np.random.Generator, clusters: Array) -> Array:
    """Give each cluster, largest first, to the fold that has least of its classes."""
    shares = np.zeros((clusters.max() + 1, labels.max() + 1))
    np.add.at(shares, (clusters, labels), 1 / np.bincount(labels)[labels])
    loads, folds = np.zeros((n_folds, shares.shape[1])), np.empty(len(shares), dtype=np.intp)
    for cluster in np.lexsort((rng.random(len(shares)), -np.bincount(clusters))):
        folds[cluster] = np.argmin(loads @ shares[cluster] + 1e-9 * loads.sum(axis=1))
        loads[folds[cluster]] += shares[cluster]
    return folds[clusters]


def folds_of_units(
    likelihood: Likelihood,
    outcome: Outcome,
    n_folds: int,
    rng: np.random.Generator,
    clusters: Array | None = None,
) -> Array:
    """Return `weighted_folds` that keep whole the `clusters`, or else the likelihood's units."""
    classes = likelihood.family.class_codes(outcome)
    units = likelihood.unit.codes if clusters is None else clusters
    return weighted_folds(classes, outcome.weights, n_folds, rng, units)


def weighted_folds(
    labels: Array,
    weights: Array,
    n_folds: int,
    rng: np.random.Generator,
    units: Array | None = None,
) -> Array:
    """Return folds for tuning a fit. A bag of weight zero is in none, and gets −1."""
    live = weights > 0
    units = None if units is None else np.unique(units[live], return_inverse=True)[1]
    held = labels[live] if units is None else np.unique([labels[live], units], axis=1)[0]
    if np.unique(held, return_counts=True)[1].min() < 2:
        raise ValueError(
            f"A class has only one {'bag' if units is None else 'group'}, so it cannot be both "
            "learnt from and held out. Give alpha as a number, or merge that class with another."
        )
    folds = np.full(len(labels), -1)
    most = live.sum() if units is None else units.max() + 1
    folds[live] = stratified_folds(labels[live], min(n_folds, int(most)), rng, units)
    return folds
