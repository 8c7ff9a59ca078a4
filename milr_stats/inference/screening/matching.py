"""Which of the caller's rows or cells is which of the model's."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from milr_stats._support import Array, counted, listing
from milr_stats.frames.bags.rows import Rows, take_rows
from milr_stats.frames.bags.sample import Sample, Spec
from milr_stats.frames.values import comes_from, own_index


def is_anndata(features: Any) -> bool:
    return comes_from(features, "anndata") and hasattr(features, "var_names")


class Matcher:
    """Holds the `rows` that the model was given, and a mask of those that it `kept`."""

    def __init__(self, spec: Spec, sample: Sample) -> None:
        self._bag_columns = () if spec.bags is None else spec.bags.columns
        if sample.source is not None and sample.kept is not None:
            self.rows, self.kept = sample.source, sample.kept
        else:
            grouping, count = sample.grouping, len(sample.index)
            self.rows = Rows(count, sample.index, sample.frame, grouping.codes, grouping.ids)
            self.kept = np.ones(count, dtype=bool)

    def check_index(self, value: Any, role: str) -> None:
        """Refuse row numbers that are not the model's, lest they be read as bag ids."""
        rows, index = self.rows, own_index(value)
        if index is None or index.dtype.kind not in "iu" or index.names == rows.ids.names != [None]:
            return
        by_position = rows.index is None and len(index) == rows.n_rows
        if not (by_position or rows.labels.isin(index).all()):
            raise ValueError(
                f"The index of {role} ({listing(index[:3])}, …) does not hold the labels of the "
                f"model's rows ({listing(rows.labels[:3])}, …). Give it the data's index, or pass "
                ".to_numpy() to match by position. If it holds bag ids, name it after their column."
            )

    def places(self, features: Any, indexed: bool) -> Array:
        """Find the kept rows in a frame or a matrix."""
        rows, count = self.rows, features.shape[0]
        if indexed:
            self.check_index(features, "features")
            places = rows.match(pd.Series(np.arange(count), features.index), "features")
            if (lacking := places.isna().to_numpy() & self.kept).any():
                bags = rows.ids[pd.unique(rows.codes[lacking])]
                raise ValueError(f"features has no row for the bags {listing(bags, 3)}. Add them.")
            return take_rows(places.to_numpy(), self.kept).astype(np.intp)
        if count != rows.n_rows:
            raise ValueError(
                f"features has {counted(count, 'row')}, but the model was given "
                f"{rows.n_rows:,}. Give a row for each of those, any that it dropped included."
            )
        return np.flatnonzero(self.kept)

    def cells(self, obs: pd.DataFrame, by: Any) -> Array:
        """Find the kept rows among an AnnData's cells. Those always have names, which are text."""
        rows, names = self.rows, obs.index
        labels, places = rows.labels.astype(str), np.flatnonzero(self.kept)
        if not labels.equals(names):
            unique = names.is_unique and labels.is_unique
            named = names.get_indexer(labels[self.kept]) if unique else np.array([-1])
            has_names = (named >= 0).all()
            unlabelled = rows.labels.equals(pd.RangeIndex(len(names)))
            if has_names and not unlabelled:
                places = named
            elif not unlabelled or (has_names and rows.index is not None):
                raise ValueError(
                    f"The AnnData's cells ({listing(names[:3])}, …) cannot be matched for certain "
                    f"to the model's rows ({listing(rows.labels[:3])}, …). Make the model from its "
                    "obs, or pass its X to match by position."
                )
        # Row numbers survive no merge, so what both tables say of a cell has to agree.
        shared = [name for name in rows.columns if name in obs.columns]
        telling = [name for name in shared if name in self._bag_columns]
        if rows.labels.dtype.kind in "iu":
            also = [by] if isinstance(by, str) and by in shared else []
            telling = telling + also if telling else shared
        for name in telling:
            assert rows.frame is not None
            if not _agree(take_rows(rows.frame[name], self.kept), obs[name].iloc[places]):
                raise ValueError(
                    f"The model's rows and the AnnData's cells disagree on {name!r}, so they are "
                    "not in the same order, as after a merge. Keep the cells' names, with "
                    "adata.obs.join(clinical.set_index(...), on=...), and make the model from that."
                )
        return places

    def values(self, value: Any, role: str, obs: pd.DataFrame | None, cells: Array | None) -> Any:
        """Check a value for each row, or take a column that only `obs` has, at these `cells`."""
        if obs is None or not isinstance(value, str) or value in self.rows.columns:
            self.check_index(value, role)
            return value
        if value not in obs.columns:
            raise ValueError(f"{role}={value!r} is a column of neither the model's data nor obs.")
        places = np.full(self.rows.n_rows, -1)
        places[self.kept] = cells
        return obs[value].array.take(places, allow_fill=True)


def _agree(ours: pd.Series, theirs: pd.Series) -> bool:
    """Whether two columns hold the same values, or one merely recodes the other."""
    (codes, levels), (other_codes, other_levels) = pd.factorize(ours), pd.factorize(theirs)
    known = (codes >= 0) & (other_codes >= 0)
    pairs = np.divmod(
        np.unique(codes[known] * len(other_levels) + other_codes[known]), len(other_levels) or 1
    )
    texts = [
        pd.Index(np.asarray(side)).astype(str).str.removesuffix(".0")[at]
        for side, at in zip((levels, other_levels), pairs, strict=True)
    ]
    if texts[0].isin(texts[1]).all():
        return texts[0].equals(texts[1])
    return texts[0].is_unique or texts[1].is_unique
