"""The caller's features, matched to the model's rows and read a slab at a time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from milr_stats._support import Array, counted, listing
from milr_stats.frames.bags.rows import Rows, take_rows
from milr_stats.frames.bags.sample import Sample
from milr_stats.frames.values import (
    column,
    comes_from,
    distinct_values,
    is_dask,
    numeric,
    own_index,
    plain,
    refuse_numbers_as_text,
    to_pandas,
    warn_of_lookalikes,
)

# Values that are brought into memory, or turned from columns into rows, at one time.
_SLAB = 2_000_000
_KINDS = "column names, a frame, a dense or sparse matrix, or an AnnData"


@dataclass(frozen=True, eq=False)
class Features:
    """A `matrix` of `n_values` stored numbers, in which `places` are the sample's rows."""

    matrix: Any
    names: pd.Index
    places: Array
    n_values: int

    @property
    def by_columns(self) -> bool:
        return isinstance(self.matrix, pd.DataFrame) or getattr(self.matrix, "format", "") == "csc"

    @property
    def widest(self) -> int:
        """How many columns may be asked for at one time."""
        width = len(self.names)
        return max(width * _SLAB // max(self.n_values, 1), 1) if self.by_columns else width

    def slabs(self, columns: slice) -> Iterator[tuple[int, Any, slice]]:
        """Yield the first row of each slab, the slab as an array or CSR, and its `columns`."""
        matrix, n_rows = self.matrix, self.matrix.shape[0]
        if isinstance(matrix, pd.DataFrame):
            yield 0, matrix.iloc[:, columns].to_numpy(float, na_value=np.nan), slice(None)
        elif self.by_columns:
            part = matrix[:, columns] if sparse.issparse(matrix) else _read(matrix, columns)
            yield 0, part.tocsr(), slice(None)
        elif isinstance(matrix, np.ndarray) or sparse.issparse(matrix):
            yield 0, matrix, columns
        else:
            step = max(n_rows * _SLAB // max(self.n_values, 1), 1)
            for first in range(0, n_rows, step):
                rows = slice(first, min(first + step, n_rows))
                slab = _read(matrix, rows) if hasattr(matrix, "group") else np.asarray(matrix[rows])
                yield first, slab, columns


def _read(matrix: Any, run: slice) -> Any:
    """Read rows of CSR, or columns of CSC, from the three arrays in an AnnData's file.

    anndata's own indexing leans on SciPy's internals, and fails with some pairs of releases.
    """
    group, count = matrix.group, run.stop - run.start
    ends = group["indptr"][run.start : run.stop + 1]
    parts = group["data"][ends[0] : ends[-1]], group["indices"][ends[0] : ends[-1]], ends - ends[0]
    if matrix.format == "csc":
        return sparse.csc_array(parts, (matrix.shape[0], count))
    return sparse.csr_array(parts, (count, matrix.shape[1]))


def rows_of(sample: Sample) -> tuple[Rows, Array]:
    """Return the rows that the model was given, and a mask of those that it kept."""
    if sample.source is not None and sample.kept is not None:
        return sample.source, sample.kept
    grouping, count = sample.grouping, len(sample.index)
    rows = Rows(count, sample.index, sample.frame, grouping.codes, grouping.ids)
    return rows, np.ones(count, dtype=bool)


def read_features(sample: Sample, features: Any) -> list[Features]:
    """Return the features in order, in as many parts as there are ways of storing them."""
    rows, kept = rows_of(sample)
    if comes_from(features, "anndata") and hasattr(features, "var_names"):
        if (matrix := features.X) is None:
            raise ValueError("The AnnData has no X. Pass one of its layers instead.")
        return [_of_matrix(matrix, _cells(rows, kept, features.obs_names), features.var_names)]
    indexed, features = own_index(features) is not None, to_pandas(features)
    if isinstance(features, str | list | tuple | pd.Index) or _is_text(features):
        features, indexed = _named(rows, features), False
    features = features.to_frame() if isinstance(features, pd.Series) else features
    if is_dask(features) or len(getattr(features, "shape", ())) != 2:
        raise TypeError(f"features must be {_KINDS}, with a column for each feature.")
    if indexed:
        places = rows.match(pd.Series(np.arange(len(features)), features.index), "features")
        if (lacking := places.isna().to_numpy() & kept).any():
            bags = rows.ids[pd.unique(rows.codes[lacking])]
            raise ValueError(f"features has no row for the bags {listing(bags, 3)}. Add them.")
    elif features.shape[0] == rows.n_rows:
        places = np.arange(rows.n_rows)
    else:
        raise ValueError(
            f"features has {counted(features.shape[0], 'row')}, but the model was given "
            f"{rows.n_rows:,}. Give a row for each of those, any that it dropped included."
        )
    places = take_rows(np.asarray(places), kept).astype(np.intp)
    if isinstance(features, pd.DataFrame):
        return list(_of_frame(features, places))
    return [_of_matrix(features, places, pd.RangeIndex(features.shape[1]))]


def _is_text(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "OU"


def _named(rows: Rows, names: Any) -> pd.DataFrame:
    names = [names] if isinstance(names, str) else list(names)
    if not all(map(pd.api.types.is_hashable, names)):
        raise TypeError(f"features must be {_KINDS}. Turn nested lists into an array.")
    if rows.frame is None:
        raise ValueError("Only a model made by from_formula has columns to name. Pass a frame.")
    for name in [name for name in names if name not in rows.columns][:1]:
        column(rows.frame, name, "features")
    return rows.frame[names]


def _cells(rows: Rows, kept: Array, names: pd.Index) -> Array:
    """Find the rows among an AnnData's cells. Those always have names, which are text."""
    labels, in_turn = rows.labels.astype(str), np.flatnonzero(kept)
    if labels.equals(names):
        return in_turn
    named = names.get_indexer(labels[kept]) if names.is_unique and labels.is_unique else None
    named = None if named is None or (named < 0).any() else named
    unlabelled = rows.labels.equals(pd.RangeIndex(len(names)))
    if named is not None and not unlabelled:
        return named
    if unlabelled and (named is None or rows.index is None):
        return in_turn
    raise ValueError(
        f"The AnnData's cells ({listing(names[:3])}, …) cannot be matched for certain to the "
        f"model's rows ({listing(rows.labels[:3])}, …). Make the model from its obs, or pass its "
        "X to match by position."
    )


def _of_matrix(matrix: Any, places: Array, names: pd.Index) -> Features:
    if is_dask(matrix) or np.dtype(matrix.dtype).kind not in "biuf":
        raise TypeError(
            f"A matrix of features must hold real numbers, in memory or in a file, but this is a "
            f"{type(matrix).__name__} of {matrix.dtype}. Convert it, or pass a frame."
        )
    if sparse.issparse(matrix):
        matrix = matrix if matrix.format == "csc" else matrix.tocsr()
        return Features(matrix, names, places, matrix.nnz)
    if hasattr(matrix, "group"):  # a sparse matrix in an AnnData's file
        return Features(matrix, names, places, matrix.group["data"].shape[0])
    if np.ma.is_masked(matrix):
        matrix = matrix.astype(float).filled(np.nan)
    matrix = np.asarray(matrix) if isinstance(matrix, np.ndarray) else matrix
    return Features(matrix, names, places, matrix.shape[0] * matrix.shape[1])


def _of_frame(frame: pd.DataFrame, places: Array) -> Iterator[Features]:
    is_number = [dtype.kind in "biuf" for dtype in frame.dtypes]
    for numbers, run in groupby(range(frame.shape[1]), is_number.__getitem__):
        positions = list(run)
        if numbers:
            part = frame.iloc[:, positions[0] : positions[-1] + 1]
            yield Features(part, part.columns, places, part.size)
        else:
            yield from (_of_column(frame.iloc[:, at], places) for at in positions)


def _of_column(values: pd.Series, places: Array) -> Features:
    """Return a factor as a column for each level. A missing value is missing in all of them."""
    name, values = values.name, plain(values.iloc[places])
    in_turn = np.arange(len(places))
    values = values.astype(float) if values.isna().all() else values
    if values.dtype != "category":
        if pd.api.types.infer_dtype(values) not in ("string", "mixed", "mixed-integer"):
            return _of_matrix(numeric(values, name)[:, None], in_turn, pd.Index([name]))
        refuse_numbers_as_text(values.dropna(), name, " A factor needs .astype('category').")
    levels = distinct_values(values)
    warn_of_lookalikes(levels, f"levels of {name!r}")
    codes, width = pd.Index(levels).get_indexer(values), len(levels)
    matrix = sparse.csr_array((np.where(codes < 0, 0.0, 1), (in_turn, np.maximum(codes, 0))))
    if (codes < 0).any():
        gaps = sparse.csr_array(np.where(codes < 0, np.nan, 0)[:, None])
        matrix = matrix + gaps @ sparse.csr_array(np.ones((1, width)))
    return _of_matrix(matrix, in_turn, pd.Index([f"{name}[{level}]" for level in levels]))
