"""Sums over the clusters of a robust covariance, in memory or on Dask workers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from milr_stats._support import Array
from milr_stats.fitting.remote import RemoteSample
from milr_stats.fitting.setup import Setup
from milr_stats.frames.bags.rows import factorize_ids
from milr_stats.frames.bags.sample import Sample
from milr_stats.frames.dask_tasks import computed, on_each
from milr_stats.frames.values import column_names, held_doubts, own_index, to_pandas
from milr_stats.likelihood.engine.blocks import Block, LocalBlocks
from milr_stats.likelihood.engine.derivatives import Level
from milr_stats.likelihood.engine.likelihood import Likelihood, Point
from milr_stats.likelihood.engine.products import dense


@dataclass(frozen=True, eq=False)
class LocalClusters:
    """`codes` numbers the bags. Sums are for the clusters that are `weighted`, in that order."""

    setup: Setup
    codes: Array

    @cached_property
    def weighted(self) -> Array:
        """The clusters that have any weight."""
        return np.flatnonzero(np.bincount(self.codes, self.setup.sample("Clustering").weights))

    @property
    def n_sampled(self) -> int:
        return len(self.weighted)

    def crossed_with(self, other: LocalClusters) -> LocalClusters:
        return replace(self, codes=pd.factorize(self.codes * len(self.codes) + other.codes)[0])

    def members(self, codes: Array, chosen: Array) -> list[Array]:
        """Return the places in `codes`, of bags or of units, of each `chosen` cluster."""
        order, bounds = np.argsort(codes, kind="stable"), np.append(0, np.bincount(codes).cumsum())
        return [order[bounds[code] : bounds[code + 1]] for code in self.weighted[chosen]]

    def of_units(self, scores: Array) -> Array:
        """Add up any scores, given for one copy of each unit."""
        unit = self.setup.unit
        weights, codes = (
            unit.weights(self.setup.sample("Clustering").weights),
            unit.of_units(self.codes),
        )
        totals = sparse.csr_array((weights, (codes, np.arange(len(codes)))))
        return dense(totals @ scores)[self.weighted]

    def scores(self, likelihood: Likelihood, theta: Array) -> Array:
        return self.of_units(likelihood.scores(theta))

    def totals(self, likelihood: Likelihood, task: Callable[[Block], Array]) -> Array:
        """Add up a task's number for each bag."""
        return np.bincount(self.codes, _per_bag(task, likelihood))[self.weighted]

    def shares(
        self, likelihood: Likelihood, theta: Array, whole: Point, level: Level, chosen: Array
    ) -> Iterator[tuple[Array, Array]]:
        """Yield the score and information that each `chosen` cluster adds to the `whole`."""
        block = Block.of(self.setup.sample("Clustering"))
        for bags in self.members(self.codes, chosen):
            if likelihood.is_divisible:
                yield _share(likelihood, theta, level, block.take(bags))
            else:
                weights = block.outcome.weights * (self.codes != self.codes[bags[0]])
                point = likelihood.with_outcome(weights=weights).evaluate(theta, level)
                yield whole.score - point.score, information(whole) - information(point)


@dataclass(frozen=True, eq=False)
class RemoteClusters:
    """The same for the columns `names` of a Dask frame. A cluster may span partitions."""

    rows: RemoteSample
    names: tuple[Any, ...]

    @cached_property
    def _weights(self) -> pd.Series:
        return self._sum(partial(_cluster_totals, _bag_weights))[0]

    @cached_property
    def weighted(self) -> pd.Index:
        return self._weights.index[self._weights > 0]

    @property
    def n_sampled(self) -> int:
        """Those outside a survey's domain count too."""
        return len(self._weights)

    def crossed_with(self, other: RemoteClusters) -> RemoteClusters:
        return replace(self, names=self.names + other.names)

    def scores(self, likelihood: Likelihood, theta: Array) -> Array:
        task = partial(_weighted_scores, _shell(likelihood), theta)
        return self._sum(partial(_cluster_totals, task)).reindex(self.weighted).to_numpy()

    def totals(self, likelihood: Likelihood, task: Callable[[Block], Array]) -> Array:
        of_bags = partial(_of_sample, task, _shell(likelihood))
        return self._sum(partial(_cluster_totals, of_bags))[0].reindex(self.weighted).to_numpy()

    def shares(
        self, likelihood: Likelihood, theta: Array, whole: Point, level: Level, chosen: Array
    ) -> Iterator[tuple[Array, Array]]:
        ids, count = self.weighted[chosen], len(theta)
        task = partial(_cluster_shares, partial(_share, _shell(likelihood), theta, level), ids)
        for row in self._sum(task).reindex(ids).to_numpy():
            yield row[:count], row[count:].reshape(count, count)

    def _sum(self, task: Callable[[Sample, Array], pd.DataFrame | None]) -> pd.DataFrame:
        """Add up the partitions' tables, each indexed by cluster."""
        samples = self.rows.samples(*self.names)
        parts = pd.concat(computed(on_each(partial(_in_partition, self.names, task), samples)))
        codes, ids = factorize_ids(parts.index.to_series(), "groups")
        return parts.groupby(codes).sum().set_axis(ids)


Clusters = LocalClusters | RemoteClusters


def columns_of(groups: Any, setup: Setup) -> dict[str, Any]:
    """Split the caller's `groups` into its columns, by name."""
    if np.isscalar(groups):
        return {str(groups): groups}
    if isinstance(groups, list | tuple) and 0 < len(groups) < setup.moments.n_bags:
        # Too short to hold each bag's id, it lists names or columns.
        if names := column_names(groups, groups[:1] if isinstance(groups[0], str) else ()):
            return {str(name): name for name in names}
        if all(np.ndim(one) == 1 and len(one) > len(groups) for one in groups):
            return {f"column {at}": one for at, one in enumerate(groups)}
    indexed, table = own_index(groups) is not None, to_pandas(groups)
    if isinstance(table, pd.MultiIndex):
        indexed, table = False, table.to_frame(index=False)
    elif np.ndim(table[:1] if isinstance(table, list) else table) != 2:
        return {"groups": groups}
    elif not isinstance(table, pd.DataFrame):
        table = pd.DataFrame(table).add_prefix("column ")
    return {str(name): one if indexed else one.to_numpy() for name, one in table.items()}


def information(point: Point) -> Array:
    """Return the observed information if it was asked for, and else the expected."""
    return point.expected if point.observed is None else point.observed


def _share(likelihood: Likelihood, theta: Array, level: Level, part: Block) -> tuple[Array, Array]:
    point = _on(likelihood, part).evaluate(theta, level)
    return point.score, information(point)


def _on(likelihood: Likelihood, block: Block) -> Likelihood:
    return likelihood.on(LocalBlocks.split(block, likelihood.n_logits))


def _shell(likelihood: Likelihood) -> Likelihood:
    return replace(likelihood, blocks=LocalBlocks([], likelihood.n_logits))


def _per_bag(task: Callable[[Block], Array], likelihood: Likelihood) -> Array:
    return np.concatenate(likelihood.summands.map(task))


def _of_sample(task: Callable[[Block], Array], shell: Likelihood, sample: Sample) -> Array:
    return _per_bag(task, _on(shell, Block.of(sample)))


def _bag_weights(sample: Sample) -> Array:
    return sample.weights


def _weighted_scores(shell: Likelihood, theta: Array, sample: Sample) -> Array:
    return _on(shell, Block.of(sample)).scores(theta) * sample.weights[:, None]


def _in_partition(names: tuple[Any, ...], task: Callable[..., Any], sample: Sample | None) -> Any:
    if sample is None:
        return None
    # Look-alike clusters are looked for once all the partitions' are together.
    with held_doubts():
        ids = sample.bag_values(list(names) if names[1:] else names[0], "groups").to_numpy()
    return task(sample, ids)


def _cluster_totals(task: Callable[[Sample], Array], sample: Sample, ids: Array) -> pd.DataFrame:
    present = np.broadcast_to(sample.columns.get("freq_weights", 1) > 0, ids.shape)
    return pd.DataFrame(task(sample))[present].groupby(ids[present], sort=False).sum()


def _cluster_shares(
    share: Callable[[Block], tuple[Array, Array]], chosen: pd.Index, sample: Sample, ids: Array
) -> pd.DataFrame | None:
    whole, places = Block.of(sample), chosen.get_indexer(pd.Index(ids, tupleize_cols=False))
    here = np.unique(places[places >= 0])
    rows = [np.append(*share(whole.take(np.flatnonzero(places == at)))) for at in here]
    return pd.DataFrame(rows, chosen[here]) if rows else None
