"""The instances that are screened together, such as the cells of one type, and their bags."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from statsmodels.tools.sm_exceptions import MissingDataError, ValueWarning

from milr_stats._compatibility import Unsupported
from milr_stats._support import Array, counted, listing, warn
from milr_stats.frames.bags.layout import Layout
from milr_stats.frames.bags.sample import Sample, Spec
from milr_stats.frames.values import distinct_values
from milr_stats.likelihood.engine.blocks import Block
from milr_stats.likelihood.engine.products import dense


@dataclass(frozen=True, eq=False)
class Members:
    """The instances of one group. `bags` are its bags' positions among the model's.

    `block` has the formula's row and the outcome of each bag. For each instance, `places` has its
    position among the rows, and `codes` that of its bag among `bags`, in rising order.
    """

    bags: Array
    block: Block
    places: Array
    codes: Array
    counts: Array | None

    @property
    def copies(self) -> Array:
        return self.block.outcome.columns.get("freq_weights", np.ones(len(self.bags)))

    @cached_property
    def sizes(self) -> Array:
        return self.totals(np.ones(len(self.codes)))

    def totals(self, values: Array) -> Array:
        """Sum a value for each instance over each bag."""
        weighted = values if self.counts is None else values * self.counts
        return np.bincount(self.codes, weighted, len(self.bags)).astype(float)


def groups_of(
    spec: Spec, sample: Sample, by: pd.Series | None, missing: str | None, min_cells: int
) -> dict[Any, Members]:
    """Return the instances of each level of `by`, a categorical with a value for each row."""
    grouping, whole = sample.grouping, Block.of(sample)
    bags = grouping.layout.expand(np.arange(grouping.layout.n_bags))
    places, used = grouping.grouped(np.arange(len(bags))), sample.weights > 0
    counts = sample.columns["counts"].astype(float) if "counts" in sample.columns else None
    codes, levels = np.zeros(len(bags), dtype=np.intp), {None: 0}
    if by is not None:
        codes, known = by.cat.codes.to_numpy()[places], by.cat.categories
        order = distinct_values(pd.Series(known, dtype=object))
        positions = known.get_indexer(pd.Index(order, tupleize_cols=False))
        levels = dict(zip(order, positions, strict=True))
        if (lacking := codes < 0).any():
            used = used & ~_lost(grouping.layout.max(lacking), lacking, missing)
    groups: dict[Any, Members] = {}
    for level, code in levels.items():
        own = np.flatnonzero((codes == code) & used[bags])
        sizes = np.bincount(bags[own], None if counts is None else counts[own], len(used))
        if len(own := own[sizes[bags[own]] >= min_cells]):
            is_first = np.diff(bags[own], prepend=-1) > 0
            present, within = bags[own][is_first], is_first.cumsum() - 1
            rows = _bag_rows(spec, whole, own, own[is_first], within, by is not None)
            block = Block(rows, Layout(np.ones_like(present)), whole.outcome.take(present))
            found = Members(
                present, block, places[own], within, None if counts is None else counts[own]
            )
            if whole.offset is not None:
                offset = np.array([found.totals(one[own]) / found.sizes for one in whole.offset])
                found = replace(found, block=replace(block, offset=offset))
            groups[level] = found
    if not groups:
        raise ValueError(f"No bag has min_cells={min_cells} instances to screen. Lower it.")
    return groups


def _lost(incomplete: Array, lacking: Array, missing: str | None) -> Array:
    """Mark the bags that rows without a level cost, or refuse those rows."""
    message = f"by is missing on {counted(lacking.sum(), 'row')}"
    whole_bags = missing == "drop_bags"
    if lacking.all() or not (missing == "drop" or (whole_bags and not incomplete.all())):
        raise MissingDataError(f"{message}. Fill it in, or pass missing='drop'.")
    warn(f"{message}, which are left out{' with their bags' * whole_bags}.", ValueWarning)
    return incomplete & whole_bags


def _bag_rows(
    spec: Spec, whole: Block, own: Array, firsts: Array, within: Array, split: bool
) -> Array:
    """Return the design's rows `firsts`, which must be those of all their bags' `own` instances."""
    rows = np.asarray(dense(whole.rows[firsts]), dtype=float)

    def varies(at: int) -> bool:
        gaps = dense(whole.rows[:, at : at + 1])[own, 0] - rows[within, at]
        return bool(np.abs(gaps).max() > 1e-10 * np.abs(rows[:, at]).max())

    if varying := [
        term for term, columns in spec.term_columns.items() if any(map(varies, columns))
    ]:
        remedy = "and level of by" if split else "or screen within a factor's levels with by="
        raise Unsupported(
            f"screen() adjusts for terms that are the same throughout a bag, but these vary within "
            f"bags: {listing(varying)}. Use their means over each bag, {remedy}."
        )
    return rows
