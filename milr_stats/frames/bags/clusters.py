"""The columns that a formula's random intercepts read."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from milr_stats._support import Array
from milr_stats.frames.bags.columns import Column
from milr_stats.frames.bags.request import Request
from milr_stats.frames.bags.sample import Sample, Spec
from milr_stats.frames.formula.parsing import Cluster


def cluster_column(cluster: Cluster) -> Column:
    """New data may lack it: their clusters are then all new."""
    return Column(f"clusters in (1 | {cluster.name})", "bag", "ids", prediction="optional")


def with_clusters(request: Request, clusters: tuple[Cluster, ...]) -> Request:
    given = {
        cluster_column(one): list(one.columns) if len(one.columns) > 1 else one.columns[0]
        for one in clusters
    }
    return replace(request, given=request.given | given)


def levels_of(spec: Spec) -> tuple[Cluster, ...]:
    """Return the levels of random intercepts, in the formula's order."""
    return () if spec.design is None else spec.design.clusters


def are_crossed(spec: Spec, rows: Any) -> bool:
    """Whether there are two levels, and neither has each of its clusters in one of the other's."""
    if len(levels := levels_of(spec)) < 2 or not isinstance(rows, Sample):
        return False
    one, other = (
        rows.columns[cluster_column(level).name].codes[rows.weights > 0] for level in levels
    )
    return not (_lies_within(one, other) or _lies_within(other, one))


def _lies_within(inner: Array, outer: Array) -> bool:
    homes = np.empty(int(inner.max()) + 1, dtype=np.intp)
    homes[inner] = outer
    return bool((homes[inner] == outer).all())
