"""A model's rows on Dask workers: blocks built from the partitions, and sums over clusters."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from milr_stats._support import Array
from milr_stats.frames.bags.partitions import Partitions, from_dask
from milr_stats.frames.bags.request import Request
from milr_stats.frames.bags.rows import factorize_ids
from milr_stats.frames.bags.sample import DataSummary, Sample, Spec
from milr_stats.frames.bags.tables import FormulaData
from milr_stats.frames.dask_tasks import computed, on_each, persisted
from milr_stats.frames.values import column_names, held_doubts
from milr_stats.likelihood.engine.blocks import Block, LocalBlocks
from milr_stats.likelihood.engine.dask_blocks import RemoteBlocks
from milr_stats.likelihood.engine.likelihood import Likelihood


@dataclass(frozen=True, eq=False)
class RemoteSample(Partitions):
    """Partitions with their `blocks`. The `hashes` are taken at once, to outlive the cluster."""

    blocks: RemoteBlocks
    hashes: tuple[int, ...]

    def fingerprint(self, spec: Spec) -> tuple[int, ...]:
        return self.hashes

    def cluster_scores(
        self, groups: Any, likelihood: Likelihood, theta: Array
    ) -> tuple[Array, int]:
        """Return the score of each cluster that has weight, and how many were sampled in all."""
        shell = replace(likelihood, blocks=LocalBlocks([], likelihood.n_logits))
        totals = self._by_cluster(groups, partial(_weighted_scores, shell, theta))
        return totals[totals[:, 0] > 0, 1:], len(totals)

    def cluster_sizes(self, groups: Any) -> Array:
        return self._by_cluster(groups, _ones)[:, 0]

    def _by_cluster(self, groups: Any, task: Callable[[Sample], Array]) -> Array:
        """Add up a task's rows, one for each bag. A cluster may span partitions."""
        samples = self.samples(*column_names(groups, self.frame.columns))
        totals = pd.concat(computed(on_each(partial(_cluster_totals, groups, task), samples)))
        return totals.groupby(factorize_ids(totals.index.to_series(), "groups")[0]).sum().to_numpy()


def read_remote(given: FormulaData, request: Request) -> tuple[Spec, DataSummary, RemoteSample]:
    spec, summary, partitions, samples = from_dask(given, request)
    tasks = on_each(partial(_blocks, spec), samples), on_each(partial(_hashes, spec), samples)
    done = persisted([*tasks[0], *tasks[1]])
    found = filter(None, computed(done[len(samples) :]))
    hashes = tuple(sum(parts) % 2**64 for parts in zip(*found, strict=True))
    blocks = RemoteBlocks(done[: len(samples)])
    return spec, summary, RemoteSample(**vars(partitions), blocks=blocks, hashes=hashes)


def _blocks(spec: Spec, sample: Sample | None) -> LocalBlocks:
    if sample is None:
        return LocalBlocks([], spec.n_logits)
    return LocalBlocks.split(Block.of(sample), spec.n_logits)


def _hashes(spec: Spec, sample: Sample | None) -> tuple[int, ...]:
    return () if sample is None else sample.fingerprint(spec)


def _weighted_scores(shell: Likelihood, theta: Array, sample: Sample) -> Array:
    """Return each bag's weight, then its weighted score."""
    scores = shell.on(LocalBlocks.split(Block.of(sample), shell.n_logits)).scores(theta)
    return np.column_stack([_ones(sample), scores]) * sample.weights[:, None]


def _ones(sample: Sample) -> Array:
    return np.ones((len(sample.labels), 1))


def _cluster_totals(
    groups: Any, task: Callable[[Sample], Array], sample: Sample | None
) -> pd.DataFrame | None:
    if sample is None:
        return None
    # Look-alike clusters are looked for once all the partitions' are together.
    with held_doubts():
        clusters = sample.bag_values(groups, "groups").to_numpy()
    present = np.broadcast_to(sample.columns.get("freq_weights", 1) > 0, clusters.shape)
    return pd.DataFrame(task(sample))[present].groupby(clusters[present], sort=False).sum()
