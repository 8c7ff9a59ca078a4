"""A model's rows on Dask workers: blocks built from the partitions."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from milr_stats.frames.bags.partitions import Partitions, from_dask
from milr_stats.frames.bags.request import Request
from milr_stats.frames.bags.sample import DataSummary, Sample, Spec
from milr_stats.frames.bags.tables import FormulaData
from milr_stats.frames.dask_tasks import computed, on_each, persisted
from milr_stats.likelihood.engine.blocks import Block, LocalBlocks
from milr_stats.likelihood.engine.dask_blocks import RemoteBlocks


@dataclass(frozen=True, eq=False)
class RemoteSample(Partitions):
    """Partitions with their `blocks`. The `hashes` are taken at once, to outlive the cluster."""

    blocks: RemoteBlocks
    hashes: tuple[int, ...]

    def fingerprint(self, spec: Spec) -> tuple[int, ...]:
        return self.hashes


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
