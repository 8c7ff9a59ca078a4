"""CR3: the jackknife over clusters, with one scoring step in place of each refit."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import compress

import numpy as np
from statsmodels.tools.sm_exceptions import InvalidTestWarning

from milr_stats._support import Array, warn
from milr_stats.fitting.setup import Setup
from milr_stats.likelihood.engine.blocks import Block, LocalBlocks
from milr_stats.likelihood.engine.derivatives import Level
from milr_stats.likelihood.engine.identification import invert_information
from milr_stats.likelihood.engine.likelihood import Likelihood, Point

# A cluster that leaves less than this share of the information on something holds all of it.
_NOTHING_LEFT = 1e-8
# Where the likelihood does not add over bags, a cluster's share takes a pass over all the data. So
# many of the most influential get one. The rest hold too little for its precise size to matter.
_MOST_PASSES = 200


def jackknife(
    setup: Setup, likelihood: Likelihood, theta: Array, clusters: Array
) -> tuple[Array, int]:
    """Return (G − 1)/G × Σ d dᵀ, and G. Without cluster g the fit moves by d = (F − F_g)⁻¹ u_g."""
    kind = "expected" if likelihood.unit.has_expected_information else "observed"
    everything = likelihood.evaluate(theta, Level[kind.upper()])
    values, vectors = np.linalg.eigh(invert_information(getattr(everything, kind)))
    root = vectors * np.sqrt(np.maximum(values, 0))
    # No cluster moves a parameter off the edge of its range in one step.
    root[likelihood.parameters.is_folded & (theta == 0)] = 0
    moves, alone = [], 0
    for score, information in _shares(setup, likelihood, theta, clusters, everything, kind, root):
        # In units of the whole information, what the others hold lies between zero and one.
        left, directions = np.linalg.eigh(np.eye(len(theta)) - root.T @ information @ root)
        steps = (root @ directions)[:, left > _NOTHING_LEFT]
        moves.append(steps @ (score @ steps / left[left > _NOTHING_LEFT]))
        alone += bool((left <= _NOTHING_LEFT).any())
    if (count := len(moves)) < 2:
        raise ValueError("Cluster-robust errors need at least two clusters; check the groups.")
    if alone:
        warn(
            f"In {alone} of {count} clusters lies all the information on some term, such as a "
            "dummy for that cluster. The errors of such terms are too small; the others hold.",
            InvalidTestWarning,
        )
    return (count - 1) / count * np.transpose(moves) @ np.array(moves), count


def _shares(
    setup: Setup,
    likelihood: Likelihood,
    theta: Array,
    clusters: Array,
    everything: Point,
    kind: str,
    root: Array,
) -> Iterator[tuple[Array, Array]]:
    """Yield the score and the information of each cluster that has any weight."""
    whole = Block.of(setup.sample("cov_type='CR3'"))
    weights, level = whole.outcome.weights, Level[kind.upper()]
    slight = np.zeros(clusters.max() + 1, dtype=bool)
    if not likelihood.is_divisible and len(slight) > _MOST_PASSES:
        unit, scores = likelihood.unit, likelihood.scores(theta)
        copies, owners = unit.weights(weights), unit.of_units(clusters)
        leverages = np.bincount(owners, copies * ((scores @ root) ** 2).sum(axis=1))
        slight[np.argsort(leverages)[:-_MOST_PASSES]] = True
        for units in compress(_members(owners), slight):
            if copies[units].any():
                yield (
                    copies[units] @ scores[units],
                    (scores[units].T * copies[units]) @ scores[units],
                )
    for bags in compress(_members(clusters), ~slight):
        if not weights[bags].any():
            continue
        if likelihood.is_divisible:
            own = likelihood.on(LocalBlocks.split(whole.take(bags), likelihood.n_logits))
            point = own.evaluate(theta, level)
            yield point.score, getattr(point, kind)
        else:
            rest = likelihood.with_outcome(weights=weights * (clusters != clusters[bags[0]]))
            point = rest.evaluate(theta, level)
            yield everything.score - point.score, getattr(everything, kind) - getattr(point, kind)


def _members(clusters: Array) -> list[Array]:
    return np.split(np.argsort(clusters, kind="stable"), np.bincount(clusters).cumsum()[:-1])
