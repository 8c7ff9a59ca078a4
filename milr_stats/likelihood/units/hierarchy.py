"""From a formula's random intercepts to their unit."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from milr_stats._support import listing
from milr_stats.frames.bags.clusters import are_crossed, cluster_column, levels_of
from milr_stats.frames.bags.sample import Spec
from milr_stats.likelihood.families import Exponential, Family
from milr_stats.likelihood.families.free_scale import FreeScale
from milr_stats.likelihood.pooling import Rule
from milr_stats.likelihood.units.clusters import Clusters, Nest, RandomIntercepts
from milr_stats.likelihood.units.crossed import Crossed
from milr_stats.likelihood.units.crossing import Crossing


def clustered_family(spec: Spec, family: Family) -> Family:
    """Return the family with its scale as a parameter, where random intercepts need that."""
    if levels_of(spec) and isinstance(family, Exponential) and family.dispersion is not None:
        return FreeScale(family.distribution, family.link)
    return family


def clustered_unit(spec: Spec, rows: Any, rule: Rule, family: Family) -> RandomIntercepts:
    levels, live = levels_of(spec), np.flatnonzero(rows.weights > 0)
    names = [level.name for level in levels]
    ids = [rows.columns[cluster_column(level).name][live] for level in levels]
    codes = [pd.factorize(one)[0] for one in ids]
    for name, own, values in zip(names, codes, ids, strict=True):
        if not own.any():
            raise ValueError(
                f"(1 | {name}) has a single cluster, {listing(values[:1])}, whose effect cannot be "
                "told from the intercept. Leave the term out."
            )
        if isinstance(family, FreeScale) and own.max() + 1 == rows.weights.sum():
            raise ValueError(
                f"Each cluster in (1 | {name}) has one bag, so its effect cannot be told from the "
                "residual. Leave the term out."
            )
    if are_crossed(spec, rows):
        crossed = Crossed(Crossing(np.array(codes)), live, len(rows.weights), names)
        return crossed.budgeted(rows.grouping.layout, rule)
    by_depth = np.argsort([own.max() for own in codes], kind="stable")
    outer, inner = codes[by_depth[0]], codes[by_depth[-1]]
    if len(levels) == 2 and inner.max() == outer.max():
        both = " and ".join(f"(1 | {name})" for name in names)
        raise ValueError(f"{both} are the same clusters. Leave one out.")
    unit = Clusters(Nest.of(live, outer, inner), rows.weights, names, by_depth.argsort().tolist())
    return unit.budgeted(rows.grouping.layout, rule)
