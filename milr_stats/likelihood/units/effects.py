"""What the data say of each cluster's effect."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from milr_stats._records import Record
from milr_stats._support import Array
from milr_stats.likelihood.engine.parameters import Parameters
from milr_stats.likelihood.units.clusters import ClusterState, Patch
from milr_stats.likelihood.units.laplace import Expansion


@dataclass(frozen=True, eq=False)
class Effects(Record):
    """The posterior of one level's effects at the estimate, in the engine's logits.

    `place` is the level's in the formula. `mean` and `sd` are of a cluster's own effect. `total`
    adds that of any outer cluster, which is at the position `parent`, and `slopes` are its
    derivatives in `theta`, a row for each cluster.
    """

    place: int
    ids: pd.Index
    parent: Array
    mean: Array
    sd: Array
    total: Array
    total_sd: Array
    slopes: Array


def posterior_effects(
    state: ClusterState, parameters: Parameters, theta: Array, ids: list[pd.Categorical]
) -> tuple[Effects, ...]:
    """Return the levels from the outside in. `ids` has each bag's, in the formula's order."""
    unit, sds = state.unit, np.ravel(state.unit.sds(parameters.values(theta)))
    inners, outers = unit.nest.inners, unit.nest.outers
    found = [_of_patch(state, patch, sds, parameters) for patch in state.patches]
    places = np.concatenate([patch.places for patch in state.patches])
    orders = places.argsort(), outers.take(places)[1].argsort()
    heads = unit.nest.bags[inners.bounds[:-1]]
    firsts, numbers = (heads[outers.bounds[:-1]], heads), np.arange(outers.n_bags)
    levels = []
    for depth, place in enumerate(np.argsort(unit.depths).tolist()):
        table = np.hstack([one[depth] for one in found])[:, orders[depth]]
        names = ids[place].categories[ids[place].codes[firsts[depth]]]
        parent = outers.expand(numbers) if depth else numbers
        (mean, sd, total, total_sd), slopes = table[:4], table[4:].T / parameters.scale
        levels.append(Effects(place, names, parent, mean, sd, total, total_sd, slopes))
    return tuple(levels)


def modal_effects(
    expansion: Expansion, parameters: Parameters, ids: list[pd.Categorical]
) -> tuple[Effects, ...]:
    """Return crossed levels in the formula's order, by the normal approximation at their mode."""
    crossing, variances, levels = expansion.crossing, expansion.precision.moments()[0], []
    for place, sd in enumerate(expansion.sds):
        own = crossing.levels == place
        mean, spread = sd * expansion.effects[own], np.abs(sd) * np.sqrt(variances[own])
        slopes = sd * expansion.moves[own]
        slopes[:, place - 2] += expansion.effects[own]
        firsts = np.unique(crossing.codes[place], return_index=True)[1]
        names, numbers = ids[place].categories[ids[place].codes[firsts]], np.arange(len(mean))
        levels.append(
            Effects(place, names, numbers, mean, spread, mean, spread, slopes / parameters.scale)
        )
    return tuple(levels)


def _of_patch(
    state: ClusterState, patch: Patch, sds: Array, parameters: Parameters
) -> tuple[Array, Array]:
    """Return the numbers of `Effects` as rows, for the outer and for the inner clusters."""
    outers, moments, grid = patch.nest.outers, state.moments(patch), patch.grid
    weights, nodes = patch.weights, patch.nodes
    outer, inner = sds[:, None, None, None] * nodes

    def described(effect: Array) -> list[Array]:
        mean = (weights * effect).sum(axis=(0, 1))
        return [mean, np.sqrt((weights * (effect - mean) ** 2).sum(axis=(0, 1)))]

    # A posterior mean moves by its covariance with the score; σ z also moves by z as σ does.
    between = outers.expand(moments.between)
    of_outers = (moments.between * grid.outer_weights * sds[0] * grid.outer).sum(axis=1)
    pulls = weights * (outer + inner)
    of_inners = (moments.within * pulls).sum(axis=(1, 2)) + (between * pulls.sum(axis=0)).sum(
        axis=1
    )
    first = outers.bounds[:-1]
    for at, depth in enumerate(state.unit.depths, len(parameters) - len(parameters.of_unit)):
        mean = described(nodes[depth])[0]
        of_inners[at] += mean
        of_outers[at] += 0 if depth else mean[first]
    return (
        np.vstack([np.array(described(outer) * 2)[:, first], of_outers]),
        np.vstack([*described(inner), *described(outer + inner), of_inners]),
    )
