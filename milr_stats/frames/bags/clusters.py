"""The columns that a formula's random intercepts read."""

from __future__ import annotations

from dataclasses import replace

from milr_stats.frames.bags.columns import Column
from milr_stats.frames.bags.request import Request
from milr_stats.frames.bags.sample import Spec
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
