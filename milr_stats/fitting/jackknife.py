"""CR3: the jackknife over clusters, with one scoring step in place of each refit."""

from __future__ import annotations

from collections.abc import Iterator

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


def jackknife(
    setup: Setup, likelihood: Likelihood, theta: Array, clusters: Array
) -> tuple[Array, int]:
    """Return (G − 1)/G × Σ d dᵀ, and G. Without cluster g the fit moves by d = (F − F_g)⁻¹ u_g."""
    kind = "expected" if likelihood.unit.has_expected_information else "observed"
    everything = likelihood.evaluate(theta, Level[kind.upper()])
    values, vectors = np.linalg.eigh(invert_information(getattr(everything, kind)))
    root = vectors * np.sqrt(np.maximum(values, 0))
    moves, alone = [], 0
    for score, information in _shares(setup, likelihood, theta, clusters, everything, kind):
        # In units of the whole information, what the others hold lies between zero and one.
        left, directions = np.linalg.eigh(np.eye(len(theta)) - root.T @ information @ root)
        steps = (root @ directions)[:, left > _NOTHING_LEFT]
        moves.append(steps @ (score @ steps / left[left > _NOTHING_LEFT]))
        alone += left[0] <= _NOTHING_LEFT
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
) -> Iterator[tuple[Array, Array]]:
    """Yield the score and the information of each cluster that has any weight."""
    whole = Block.of(setup.sample("cov_type='CR3'"))
    weights, level = whole.outcome.weights, Level[kind.upper()]
    order = np.argsort(clusters, kind="stable")
    for bags in np.split(order, np.bincount(clusters).cumsum()[:-1]):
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
