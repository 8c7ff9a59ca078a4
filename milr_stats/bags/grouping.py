"""Which rows form which bag."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from milr_stats._frames import warn_of_lookalikes
from milr_stats._records import Record
from milr_stats._support import Array, counted, listing
from milr_stats.bags.layout import Layout


@dataclass(frozen=True, eq=False)
class Grouping(Record):
    """Bags in order of first appearance.

    `order` lists the caller's rows so that each bag's are adjacent, or is None if they already are.
    """

    ids: pd.Index
    layout: Layout
    order: Array | None

    @classmethod
    def of(cls, codes: Array, ids: pd.Index) -> Grouping:
        """Group rows by their positions in `ids`, which must be numbered as they first appear."""
        adjacent = bool((codes[1:] >= codes[:-1]).all())
        order = None if adjacent else _stable_order(codes)
        return cls(ids, Layout(np.bincount(codes, minlength=len(ids))), order)

    def grouped(self, values: Any) -> Any:
        """Put rows, on the first axis, in bag order."""
        return values if self.order is None else values[self.order]

    def ungrouped(self, values: Any) -> Any:
        """Put rows in bag order back in the caller's order."""
        if self.order is None:
            return values
        places = np.empty_like(self.order)
        places[self.order] = np.arange(len(places))
        return values[places]

    @cached_property
    def codes(self) -> Array:
        """The position of each row's bag, in the caller's order."""
        return self.ungrouped(self.layout.expand(np.arange(self.layout.n_bags)))

    def one_per_bag(self, values: pd.Series, what: str) -> pd.Series:
        """Reduce a value given on a bag's rows, perhaps on only some of them, to one a bag."""
        codes, distinct = pd.factorize(values)
        codes = self.grouped(codes)
        chosen = self.layout.max(codes)
        clashes = self.layout.max((codes != self.layout.expand(chosen)) & (codes >= 0))
        if clashes.any():
            bag = int(clashes.argmax())
            found = pd.unique(codes[slice(*self.layout.bounds[bag : bag + 2])])
            others = f" ({counted(clashes.sum(), 'bag')} in all)" if clashes.sum() > 1 else ""
            raise ValueError(
                f"Bag {listing([self.ids[bag]])} has conflicting {what}: "
                f"{listing(distinct[found[found >= 0]])}{others}. A bag has just one, so correct "
                "its rows, or give separate bags separate ids."
            )
        return pd.Series(distinct.array.take(chosen, allow_fill=True), name=values.name)


def _stable_order(codes: Array) -> Array:
    # Sorting unique keys is several times faster than a stable argsort.
    keys = codes.astype(np.int64) * len(codes) + np.arange(len(codes))
    keys.sort()
    return keys % len(codes)


def factorize_ids(ids: pd.Series, role: str = "bags") -> tuple[Array, pd.Index]:
    """Number the ids as they first appear. A missing or blank one gets −1."""
    codes, distinct = pd.factorize(ids)
    if not isinstance(distinct.dtype, pd.StringDtype):
        distinct = pd.Index(np.asarray(distinct), tupleize_cols=False).infer_objects()
    if distinct.dtype.kind == "O":
        blank = np.asarray(distinct.astype(str).str.strip() == "")
        if blank.any():
            codes = np.where((codes < 0) | blank[codes], -1, (np.cumsum(~blank) - 1)[codes])
            distinct = pd.Index(distinct[~blank].tolist(), tupleize_cols=False)
        warn_of_lookalikes(distinct, "bag ids" if role == "bags" else f"ids in {role}", ids=True)
    # Empty rows turn a column of whole numbers into floats.
    if (
        distinct.dtype.kind == "f"
        and (np.abs(distinct) < 2**53).all()
        and (distinct % 1 == 0).all()
    ):
        distinct = distinct.astype(np.int64)
    return codes, distinct.rename(ids.name)


def factorize_columns(parts: Iterable[pd.Series], role: str) -> tuple[Array, pd.Index]:
    """Do likewise for ids of one column or several."""
    levels = [factorize_ids(part, role) for part in parts]
    if len(levels) == 1:
        return levels[0]
    codes = levels[0][0]
    for more, distinct in levels[1:]:
        whole = (codes >= 0) & (more >= 0)
        codes, pairs = np.full(len(codes), -1), (codes * len(distinct) + more)[whole]
        codes[whole] = pd.factorize(pairs)[0]
    # Each new id is one more than the largest before it.
    first = np.flatnonzero(np.diff(np.maximum.accumulate(codes), prepend=-1))
    return codes, pd.MultiIndex.from_arrays([distinct[at[first]] for at, distinct in levels])
