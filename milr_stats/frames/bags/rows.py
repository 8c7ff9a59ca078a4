"""The caller's rows: which form which bag, and how further arguments are matched to them."""

from __future__ import annotations

import numbers
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from milr_stats._records import Record
from milr_stats._support import Array, counted, listing
from milr_stats.frames.bags.columns import DOMAINS, Column
from milr_stats.frames.bags.layout import Layout
from milr_stats.frames.values import (
    column,
    column_names,
    comes_from,
    numeric,
    own_index,
    refuse_lookalikes,
    refuse_missing_codes,
    to_pandas,
    warn_of_lookalikes,
    warn_of_missing_codes,
)

# These name levels, each with a result of its own: "AA" may stand beside "Aa", and "N/A" too.
_LEVELS = ("strata", "by")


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
        if isinstance(values.dtype, np.dtype) and values.dtype.kind in "biuf":
            # The usual case, the same number on every row, needs no hashing.
            on_rows = self.grouped(values.to_numpy())
            first = on_rows[self.layout.bounds[:-1]]
            if (self.layout.expand(first) == on_rows).all():
                return pd.Series(first, name=values.name)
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


def number_ids(ids: pd.Series) -> tuple[Array, pd.Index]:
    """Number the ids as they first appear. A missing or blank one gets −1."""
    codes, distinct = pd.factorize(ids)
    if not isinstance(distinct.dtype, pd.StringDtype):
        distinct = pd.Index(np.asarray(distinct), tupleize_cols=False).infer_objects()
    if distinct.dtype.kind == "O":
        blank = np.asarray(distinct.astype(str).str.strip() == "")
        if blank.any():
            codes = np.where((codes < 0) | blank[codes], -1, (np.cumsum(~blank) - 1)[codes])
            distinct = pd.Index(distinct[~blank].tolist(), tupleize_cols=False)
    # Empty rows turn a column of whole numbers into floats.
    if (
        distinct.dtype.kind == "f"
        and (np.abs(distinct) < 2**53).all()
        and (distinct % 1 == 0).all()
    ):
        distinct = distinct.astype(np.int64)
    return codes, distinct.rename(ids.name)


def factorize_ids(ids: pd.Series, role: str = "bags") -> tuple[Array, pd.Index]:
    """Number the ids, and refuse two spellings of what may be one id."""
    codes, distinct = number_ids(ids)
    if distinct.dtype.kind == "O":
        _check_spellings(distinct, role)
    return codes, distinct


def factorize_columns(parts: Collection[pd.Series], role: str) -> tuple[Array, pd.Index]:
    """Do likewise for ids of one column or several."""
    if len(parts) == 1:
        return factorize_ids(next(iter(parts)), role)
    levels = [number_ids(part) for part in parts]
    codes = levels[0][0]
    for more, distinct in levels[1:]:
        whole = (codes >= 0) & (more >= 0)
        codes, pairs = np.full(len(codes), -1), (codes * len(distinct) + more)[whole]
        codes[whole] = pd.factorize(pairs)[0]
    # Each new id is one more than the largest before it.
    first = np.flatnonzero(np.diff(np.maximum.accumulate(codes), prepend=-1))
    ids = pd.MultiIndex.from_arrays([distinct[at[first]] for at, distinct in levels])
    _check_spellings(ids, role)
    return codes, ids


def _check_spellings(distinct: pd.Index, role: str) -> None:
    (warn_of_lookalikes if role in _LEVELS else refuse_lookalikes)(distinct, _described(role))


def check_ids(ids: pd.Index | pd.Series, role: str) -> None:
    """Refuse a code for a missing value among the ids in use, since it would join their rows."""
    if isinstance(ids, pd.Series):
        ids = ids.cat.categories[ids.dropna().cat.codes.unique()]
    check = warn_of_missing_codes if role in _LEVELS else partial(refuse_missing_codes, ids=True)
    check(ids, _described(role))


def _described(role: str) -> str:
    return "bag ids" if role == "bags" else f"ids in {role}"


def take_rows(values: Any, kept: Any) -> Any:
    return values if kept.all() else values[kept]


def _has_column(frame: pd.DataFrame | None, values: pd.Series) -> bool:
    def agree(found: pd.Series, n_rows: int) -> bool:
        one, other = (side.iloc[:n_rows].astype(object) for side in (found, values))
        return one.set_axis(other.index).equals(other)

    columns = () if frame is None else frame.items()
    return any(agree(found, 10) and agree(found, len(values)) for _, found in columns)


@dataclass(frozen=True, eq=False)
class Rows:
    """Every row that was given, before any is left out.

    `index` is None for bare arrays. `codes` gives each row's place in `ids`, or −1. Categorical
    ids may sort in a `custom_order`.
    """

    n_rows: int
    index: pd.Index | None
    frame: pd.DataFrame | None
    codes: Array
    ids: pd.Index
    custom_order: bool = False

    @classmethod
    def of(cls, n_rows: int, index: pd.Index | None, frame: pd.DataFrame | None, bags: Any) -> Rows:
        """`bags` gives ids in one column or several, or is None to make each row a bag."""
        if bags is None:
            ids = pd.RangeIndex(n_rows) if index is None else index
            return cls(n_rows, index, frame, np.arange(n_rows), ids)
        if index is None and own_index(bags) is not None and len(bags) == n_rows:
            index = own_index(bags)
        parts = cls(n_rows, index, frame, np.arange(0), pd.Index([]))._parts(bags, "bags", False)
        orders = [part.cat.categories for part in parts.values() if part.dtype == "category"]
        custom = not all(order.is_monotonic_increasing for order in orders)
        return cls(n_rows, index, frame, *factorize_columns(parts.values(), "bags"), custom)

    @cached_property
    def labels(self) -> pd.Index:
        return pd.RangeIndex(self.n_rows) if self.index is None else self.index

    @property
    def columns(self) -> Any:
        return () if self.frame is None else self.frame.columns

    def values(self, declared: Column, value: Any) -> Any:
        """Return a declared input for each row, on a fresh index."""
        name, per_bag = declared.name, declared.per == "bag"
        if declared.holds == "ids":
            return self.categorical(value, name, per_bag)
        if isinstance(value, numbers.Real):
            parts = {name: np.full(self.n_rows, float(value))}
        else:
            found, remedy = self._parts(value, name, per_bag), DOMAINS[declared.holds].from_labels
            parts = {key: numeric(part, part.name or name, remedy) for key, part in found.items()}
        if declared.by_class:
            return pd.DataFrame(parts, copy=False)
        if len(parts) > 1:
            raise ValueError(f"{name} must be one column, but has {len(parts)}.")
        return pd.Series(*parts.values(), copy=False)

    def categorical(self, value: Any, role: str, per_bag: bool = False) -> pd.Series:
        codes, distinct = factorize_columns(self._parts(value, role, per_bag).values(), role)
        return pd.Series(pd.Categorical.from_codes(codes, distinct.to_flat_index()))

    def _parts(self, value: Any, role: str, per_bag: bool) -> dict[Any, pd.Series]:
        """Match each column of an input that may have several."""
        # Texts that number neither the rows nor the bags can only be names, if misspelt ones.
        odd = isinstance(value, list | tuple) and len(value) not in (self.n_rows, len(self.ids))
        if names := column_names(value, value[:1] if odd and len(value) < 10 else self.columns):
            return {name: self.match(name, role) for name in names}
        indexed, value = own_index(value) is not None, to_pandas(value)
        value = value.to_frame(index=False) if isinstance(value, pd.MultiIndex) else value
        if isinstance(value, pd.DataFrame):
            return {k: self._match(part, indexed, role, per_bag) for k, part in value.items()}
        if np.ndim(value[:1] if isinstance(value, list) else value) == 2:
            frame = pd.DataFrame(value).add_prefix(f"{role} ")
            return {k: self._match(part, False, role, per_bag) for k, part in frame.items()}
        return {role: self._match(value, indexed, role, per_bag)}

    def match(self, value: Any, role: str, per_bag: bool = False) -> pd.Series:
        """Return one value for each row, on a fresh index.

        `value` is a column name, a value for each row, or a Series indexed by row label or by
        bag id. With `per_bag` it may be a bare array that lists the bags, if their order is not
        in doubt.
        """
        return self._match(to_pandas(value), own_index(value) is not None, role, per_bag)

    def _match(self, value: Any, indexed: bool, role: str, per_bag: bool) -> pd.Series:
        if np.isscalar(value):
            if self.frame is None:
                raise ValueError(
                    f"{role}={value!r} can name a column only in a model made by from_formula. "
                    "Pass the values themselves."
                )
            return column(self.frame, value, role).reset_index(drop=True)
        if isinstance(value, pd.DataFrame) and value.shape[1] == 1:
            value = value.iloc[:, 0]
        if indexed and isinstance(value, pd.Series):
            return self._match_series(value, role)
        if np.ndim(value) == 2 and np.shape(value)[1] == 1:
            value = np.asarray(value)[:, 0]
        if np.ndim(value) != 1:
            raise ValueError(f"{role} must be one column, but has shape {np.shape(value)}.")
        series = pd.Series(value, copy=isinstance(value, np.ndarray))
        if len(series) == self.n_rows:
            return series
        if len(series) != len(self.ids) or not per_bag:
            raise ValueError(
                f"{role} has {counted(len(series), 'value')} for {counted(self.n_rows, 'row')}. "
                "Give one for each row, or a Series indexed by bag id."
            )
        matched = self._by_bag(series.set_axis(self.ids))
        is_sorted = self.ids.is_monotonic_increasing and not self.custom_order
        # The order is also settled if it cannot matter, or if a column of the data says the same.
        if is_sorted or series.nunique(dropna=False) == 1 or _has_column(self.frame, matched):
            return matched
        raise ValueError(
            f"{role} has {counted(len(series), 'value')} for {counted(self.n_rows, 'row')}, so one "
            f"for each bag: either as the bags first appear ({listing(self.ids, 3)}), or sorted, "
            "as groupby gives them. Give one for each row, or a Series indexed by bag id."
        )

    def _match_series(self, series: pd.Series, role: str) -> pd.Series:
        index, full_length = series.index, len(series) == self.n_rows
        named_as_ids = None not in index.names and index.names == self.ids.names
        if full_length and index.equals(self.labels) and not (named_as_ids and self.index is None):
            return series.reset_index(drop=True)
        has_ids = len(self.ids) > 0 and index.is_unique and self.ids.is_unique
        has_ids = has_ids and index.nlevels == self.ids.nlevels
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
        # A value for each row, numbered afresh, holds any small integer bag ids by chance.
        if has_bags and not has_rows and not len(self.ids) < self.n_rows == len(series):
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
        subset = np.asarray(subset) if comes_from(subset, "polars", "pyarrow") else subset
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

    def group(self, used: Array) -> Grouping:
        """Group the rows in use, and refuse those that have no bag id."""
        orphans = used & (self.codes < 0)
        if orphans.any():
            raise ValueError(
                f"No bag id on {counted(orphans.sum(), 'row')}, at index "
                f"{listing(self.labels[orphans][:3])}. Fill the ids in (with .ffill() if only a "
                "bag's first row has one), or drop those rows."
            )
        if used.all():
            return Grouping.of(self.codes, self.ids)
        codes, bags = pd.factorize(self.codes[used])
        return Grouping.of(codes, self.ids[bags])
