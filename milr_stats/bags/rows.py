"""The caller's rows, and how further arguments are matched to them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from milr_stats._frames import column, to_pandas
from milr_stats._support import Array, counted, listing
from milr_stats.bags.grouping import factorize_ids


@dataclass(frozen=True, eq=False)
class Rows:
    """Every row that was given, before any is left out.

    `index` is None for bare arrays. `codes` gives each row's place in `ids`, or −1.
    """

    n_rows: int
    index: pd.Index | None
    frame: pd.DataFrame | None
    codes: Array
    ids: pd.Index

    @classmethod
    def of(cls, n_rows: int, index: pd.Index | None, frame: pd.DataFrame | None, bags: Any) -> Rows:
        """`bags` is a column name, an id for each row, or None to make each row a bag."""
        bags = to_pandas(bags)
        if bags is None:
            ids = pd.RangeIndex(n_rows) if index is None else index
            return cls(n_rows, index, frame, np.arange(n_rows), ids)
        if index is None and isinstance(bags, pd.Series) and len(bags) == n_rows:
            index = bags.index
        unnumbered = cls(n_rows, index, frame, np.arange(0), pd.Index([]))
        return cls(n_rows, index, frame, *factorize_ids(unnumbered.match(bags, "bags")))

    @cached_property
    def labels(self) -> pd.Index:
        return pd.RangeIndex(self.n_rows) if self.index is None else self.index

    def match(self, value: Any, role: str, bag_order: pd.Index | None = None) -> pd.Series:
        """Return one value for each row, on a fresh index.

        `value` is a column name, a value for each row, or a Series indexed by row label or by
        bag id. With `bag_order` it may also be a plain array with a value for each of those bags.
        """
        value = to_pandas(value)
        if np.isscalar(value):
            if self.frame is None:
                raise ValueError(
                    f"{role}={value!r} can name a column only in a model made by from_formula. "
                    "Pass the values themselves."
                )
            return column(self.frame, value, role).reset_index(drop=True)
        if isinstance(value, pd.DataFrame) and value.shape[1] == 1:
            value = value.iloc[:, 0]
        if isinstance(value, pd.Series):
            return self._match_series(value, role)
        if np.ndim(value) == 2 and np.shape(value)[1] == 1:
            value = np.asarray(value)[:, 0]
        if np.ndim(value) != 1:
            raise ValueError(f"{role} must be one column, but has shape {np.shape(value)}.")
        series = pd.Series(value, copy=False)
        if len(series) == self.n_rows:
            return series
        if bag_order is not None and len(series) == len(bag_order):
            return self._by_bag(series.set_axis(bag_order))
        raise ValueError(
            f"{role} has {counted(len(series), 'value')} for {counted(self.n_rows, 'row')}. "
            "Give one for each row, or a Series indexed by bag id."
        )

    def _match_series(self, series: pd.Series, role: str) -> pd.Series:
        index, full_length = series.index, len(series) == self.n_rows
        named_as_ids = index.name is not None and index.name == self.ids.name
        if full_length and index.equals(self.labels) and not (named_as_ids and self.index is None):
            return series.reset_index(drop=True)
        has_ids = len(self.ids) > 0 and index.is_unique and self.ids.is_unique
        has_bags = has_ids and (index.get_indexer(self.ids) >= 0).all()
        if has_ids and named_as_ids:
            return self._by_bag(series)
        if self.index is None and full_length and not (has_bags and len(self.ids) == self.n_rows):
            return series.reset_index(drop=True)
        has_rows = (
            self.index is not None and index.is_unique and self.index.is_unique
        ) and self.index.isin(index).all()
        if has_rows and (
            not has_bags or len(self.ids) < self.n_rows == len(series) or self.ids is self.index
        ):
            return series.reindex(self.index).reset_index(drop=True)
        if has_bags and not has_rows:
            return self._by_bag(series)
        if has_bags:
            raise ValueError(
                f"The index of {role} could hold row labels or bag ids. Make it a column of the "
                "data, or name its index after the bag column."
            )
        absent = f" It lacks the bags {listing(self.ids.difference(index, sort=False), 3)}."
        raise ValueError(
            f"The index of {role} matches neither the data's rows nor its bag ids."
            f"{absent if has_ids else ''} Align it with one of them, or pass .to_numpy() to "
            "match rows by position."
        )

    def _by_bag(self, series: pd.Series) -> pd.Series:
        places = np.append(series.index.get_indexer(self.ids), -1)[self.codes]
        return pd.Series(series.array.take(places, allow_fill=True), name=series.name)

    def selected(self, subset: Any) -> Array:
        """Mark the rows that `subset`, a mask or a list of index labels, selects."""
        subset = to_pandas(subset)
        positions = pd.Series(np.arange(self.n_rows), self.labels)
        try:
            chosen = np.atleast_1d(positions.loc[subset])
        except (KeyError, IndexError, pd.errors.IndexingError) as error:
            raise ValueError(
                f"subset must be a boolean mask for the rows, or labels of the index: {error}"
            ) from error
        by_label = not isinstance(subset, slice) and pd.api.types.infer_dtype(subset) != "boolean"
        if by_label and self.labels[chosen].has_duplicates:
            raise ValueError(
                "subset names index labels that stand for several rows; pass a boolean mask."
            )
        return np.bincount(chosen, minlength=self.n_rows) > 0

    def check_ids(self, used: Array) -> None:
        """Refuse rows that are in use but have no bag id."""
        orphans = used & (self.codes < 0)
        if orphans.any():
            raise ValueError(
                f"No bag id on {counted(orphans.sum(), 'row')}, at index "
                f"{listing(self.labels[orphans][:3])}. Fill the ids in (with .ffill() if only a "
                "bag's first row has one), or drop those rows."
            )
