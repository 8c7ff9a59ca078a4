"""Bags that come as a list of matrices."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from milr_stats._support import counted, listing
from milr_stats.frames.bags.arrays import as_matrix
from milr_stats.frames.bags.layout import Layout
from milr_stats.frames.values import comes_from, to_pandas


class BagList(NamedTuple):
    """Float arrays or CSR arrays of one width. `columns` names them if any bag was a frame."""

    matrices: list[Any]
    columns: list[Any] | None = None

    @property
    def layout(self) -> Layout:
        return Layout(np.array([matrix.shape[0] for matrix in self.matrices]))

    @property
    def n_features(self) -> int:
        return int(self.matrices[0].shape[1])

    def stacked(self, as_sparse: bool = False) -> Any:
        """Return a float64 copy of all the rows."""
        if as_sparse:
            parts = [sparse.csr_array(matrix) for matrix in self.matrices]
            return sparse.vstack(parts, format="csr", dtype=float)
        parts = [part.toarray() if sparse.issparse(part) else part for part in self.matrices]
        return np.vstack(parts, dtype=float)


def read_bags(
    bags: Iterable[Any], columns: Sequence[Any] | None = None, reorder: bool = False
) -> BagList:
    """Check each bag, and copy none that is an array of floats.

    Frames must have `columns`, by default those of the first one; in any order if `reorder`.
    """
    whole_table = isinstance(bags, pd.DataFrame) or comes_from(bags, "polars", "pyarrow", "scipy")
    if whole_table or isinstance(bags, Mapping | str) or not isinstance(bags, Iterable):
        raise NotAList(
            f"The bags must be a list of 2-D arrays, one a bag, not {type(bags).__name__}; see "
            "milr_stats.io.to_bags."
        )
    matrices: list[Any] = []
    for at, given in enumerate(bags):
        if isinstance(bag := to_pandas(given), pd.DataFrame):
            columns = list(bag.columns) if columns is None else columns
            bag = _in_order(bag, list(columns), reorder, at)
        matrices.append(_matrix(bag, at))
        if matrices[-1].shape[1] != matrices[0].shape[1]:
            raise ValueError(
                f"Bag {at} has {counted(matrices[-1].shape[1], 'feature')} where bag 0 has "
                f"{matrices[0].shape[1]}. Give every bag the same features."
            )
    if not matrices:
        raise ValueError("The list of bags is empty. Give at least one bag.")
    return BagList(matrices, None if columns is None else list(columns))


class NotAList(TypeError, ValueError):
    """A wrong type to `io.from_bags`; scikit-learn expects a ValueError for any bad X."""


def _in_order(bag: pd.DataFrame, columns: list[Any], reorder: bool, at: int) -> pd.DataFrame:
    if list(bag.columns) == columns:
        return bag
    if reorder and len(set(columns)) == bag.shape[1] and set(bag.columns) == set(columns):
        return bag[columns]
    raise ValueError(
        f"Bag {at} has the columns {listing(bag.columns)}, not {listing(columns)}. Give every bag "
        f"the same columns{'' if reorder else ' in the same order'}."
    )


def _matrix(bag: Any, at: int) -> Any:
    try:
        matrix = _floats(bag)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"Bag {at} is not a table of real numbers ({error}). Convert its values, and give "
            "every instance the same features."
        ) from error
    if matrix.ndim != 2 or 0 in matrix.shape:
        raise ValueError(
            f"Bag {at} has the shape {matrix.shape}, not (instances, features) with at least one "
            "of each. Drop an empty bag; use reshape(1, -1) for one instance, or reshape(-1, 1) "
            "for one feature."
        )
    return matrix


def _floats(bag: Any) -> Any:
    if isinstance(bag, pd.DataFrame):
        if bag.size and all(dtype.kind in "biuf" for dtype in bag.dtypes):
            return as_matrix(bag)[0]
        return bag.astype("Float64").to_numpy(dtype=float, na_value=np.nan)
    if np.iscomplexobj(bag):
        raise TypeError("it is complex")
    if sparse.issparse(bag):
        return as_matrix(bag)[0]
    if isinstance(bag, np.ndarray) and bag.dtype.kind == "f" and not np.ma.isMaskedArray(bag):
        return np.asarray(bag)
    return np.asarray(np.ma.asarray(bag, dtype=float).filled(np.nan))
