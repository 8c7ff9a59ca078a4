"""What the reader must know of stages, whose pools cut across the bags."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd

from milr_stats._support import Array, listing
from milr_stats.frames.bags.columns import ASSAY

_RESULT = re.compile(r"(stages\[\d+\])\.result")


def stage_names(columns: Iterable[str]) -> list[str]:
    """Return the stages whose results are among these columns."""
    return [found[1] for name in columns if (found := _RESULT.fullmatch(name))]


def spread_results(columns: Mapping[str, pd.Series], index: pd.Index) -> dict[str, pd.Series]:
    """Put each stage's result and assay on all the rows of its pool, so they outlive any one."""
    spread = {}
    for stage in stage_names(columns):
        if (ids := columns.get(f"{stage}.bags")) is None:
            continue
        if (orphans := (columns[f"{stage}.result"].notna() & ids.isna()).to_numpy()).any():
            raise ValueError(
                f"{stage} has a result but no pool id at index {listing(index[orphans], 3)}. Fill "
                "the ids in, or blank those results."
            )
        for name in {f"{stage}.{part}" for part in ("result", *ASSAY)}.intersection(columns):
            pools = columns[name].groupby(ids, observed=True)
            if (clashes := pools.nunique() > 1).any():
                pool = clashes.idxmax()
                raise ValueError(
                    f"Pool {listing([pool])} has conflicting values of {name}: "
                    f"{listing(pools.get_group(pool).dropna().unique())}. Correct its rows. If ids "
                    "start afresh in each plate or pool, name both columns, as in "
                    "bags=['plate', 'row']."
                )
            spread[name] = pools.transform("first")
    return spread


def has_result(columns: Mapping[str, pd.Series]) -> Array:
    """Return the positions of the rows that some stage has tested."""
    tested = [columns[f"{stage}.result"].notna() for stage in stage_names(columns)]
    return np.flatnonzero(np.any(tested, axis=0))


def with_connected(lost: Array, bags: Array, columns: Mapping[str, pd.Series]) -> Array:
    """Extend a mask of rows to all whom tests connect with them."""
    groupings = [bags]
    for stage in stage_names(columns):
        if (ids := columns.get(f"{stage}.bags")) is not None:
            groupings.append(np.where(columns[f"{stage}.result"].isna(), -1, ids.cat.codes))
    while True:
        joined = np.any([np.isin(ids, ids[lost & (ids >= 0)]) for ids in groupings], axis=0)
        if (joined == lost).all():
            return lost
        lost = joined
