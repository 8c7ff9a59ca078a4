"""From a formula's random intercepts to their unit."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from milr_stats._support import Array, listing
from milr_stats.frames.bags.clusters import cluster_column, levels_of
from milr_stats.frames.bags.layout import Layout
from milr_stats.frames.bags.sample import Spec
from milr_stats.likelihood.families import Exponential, Family
from milr_stats.likelihood.families.free_scale import FreeScale
from milr_stats.likelihood.pooling import Rule
from milr_stats.likelihood.units.clusters import Clusters, Nest


def clustered_family(spec: Spec, family: Family) -> Family:
    """Return the family with its scale as a parameter, where random intercepts need that."""
    if levels_of(spec) and isinstance(family, Exponential) and family.dispersion is not None:
        return FreeScale(family.distribution, family.link)
    return family


def clustered_unit(spec: Spec, rows: Any, rule: Rule, family: Family) -> Clusters:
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
    by_depth = np.argsort([own.max() for own in codes], kind="stable")
    outer, inner = codes[by_depth[0]], codes[by_depth[-1]]
    if len(levels) == 2:
        _check_nested(outer, inner, names, ids)
    order = np.lexsort((inner, outer))
    firsts = np.flatnonzero(np.diff(inner[order], prepend=-1))
    inners = Layout(np.diff(firsts, append=len(order)))
    nest = Nest(live[order], inners, Layout(np.bincount(outer[order][firsts])))
    unit = Clusters(nest, rows.weights, names, by_depth.argsort().tolist())
    return unit.budgeted(rows.grouping.layout, rule)


def _check_nested(outer: Array, inner: Array, names: list[str], ids: list[Any]) -> None:
    """`names` and `ids` are in the formula's order."""
    homes = np.empty(inner.max() + 1, dtype=np.intp)
    homes[inner] = outer
    both = " and ".join(f"(1 | {name})" for name in names)
    if (homes[inner] != outer).any():
        # The level with fewer ids need not be the outer one, if its ids start afresh.
        ways = [way for way in ((0, 1), (1, 0)) if _start_afresh(*(ids[at] for at in way))]
        ways = ways or [(0, 1), (1, 0)]
        remedies = ", or ".join(
            f"(1 | {names[big]}/{names[small]}) if {names[small]} is numbered afresh in each "
            f"{names[big]}"
            for big, small in ways
        )
        big, small = ways[0]
        spread = pd.Series(ids[big].codes).groupby(ids[small], observed=True).nunique()
        raise ValueError(
            f"{both} are crossed: {names[small]} {listing([spread.idxmax()])} occurs in more than "
            f"one {names[big]}. Only nested levels are available. Write {remedies}. If they truly "
            "cross, make one a fixed factor with C()."
        )
    if inner.max() == outer.max():
        raise ValueError(f"{both} are the same clusters. Leave one out.")


def _start_afresh(outer: Any, inner: Any) -> bool:
    """Whether each outer cluster holds just the first so many of the inner ids."""
    ranks = pd.Series(pd.factorize(np.asarray(inner), sort=True)[0]).groupby(outer.codes)
    return bool((ranks.max() + 1 == ranks.nunique()).all())
