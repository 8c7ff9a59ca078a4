"""Blocks that live on Dask workers. Only the tasks' small results travel."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from operator import methodcaller
from typing import Any

from milr_stats.frames.dask_tasks import computed, on_each, persisted
from milr_stats.likelihood.engine.blocks import Block, add_tuples


@dataclass(frozen=True, eq=False)
class RemoteBlocks:
    """A lazy `LocalBlocks` for each partition. Dask rebuilds any that a lost worker held."""

    parts: list[Any]

    def _call(self, method: str, argument: Any) -> list[Any]:
        return on_each(methodcaller(method, argument), self.parts)

    def sum(self, task: Callable[[Block], tuple[Any, ...]]) -> tuple[Any, ...]:
        return add_tuples(computed(self._call("sum", task)))

    def map(self, task: Callable[[Block], Any]) -> list[Any]:
        return [item for part in computed(self._call("map", task)) for item in part]

    def transform(self, task: Callable[[Block], Block], keep: bool = False) -> RemoteBlocks:
        parts = self._call("transform", task)
        return RemoteBlocks(persisted(parts) if keep else parts)

    def thinned(self, stride: int, divisible: bool = True) -> RemoteBlocks:
        return RemoteBlocks(persisted(self._call("thinned", stride)))
