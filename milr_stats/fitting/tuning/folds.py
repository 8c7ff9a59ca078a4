"""Stratified folds of whole bags."""

from __future__ import annotations

import numpy as np

from milr_stats._support import Array, check_count
from milr_stats.likelihood.engine.likelihood import Likelihood
from milr_stats.likelihood.families import Outcome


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
