"""The caller's features, read a slab at a time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from milr_stats._support import Array, listing
from milr_stats.frames.bags.rows import Rows
from milr_stats.frames.values import (
    column,
    distinct_values,
    is_dask,
    numeric,
    own_index,
    plain,
    refuse_numbers_as_text,
    to_pandas,
    warn_of_lookalikes,
)
from milr_stats.inference.screening.matching import Matcher, is_anndata

# Values that are brought into memory, or turned from columns into rows, at one time.
_SLAB = 2_000_000
# Each block of rows costs a pass over a matrix that is stored by columns.
_MOST_ROW_BLOCKS = 16
_KINDS = "column names, a frame, a dense or sparse matrix, or an AnnData"


class Slab(NamedTuple):
    """An array or CSR of the rows from `first` on. The features' `columns` lie `within` it."""

    first: int
    matrix: Any
    within: slice
    columns: slice


@dataclass(frozen=True, eq=False)
class Factor:
    """The `codes` of the sample's rows, with −1 for missing. `positions` order the table."""

    names: pd.Index
    positions: Array
    codes: Array


@dataclass(frozen=True, eq=False)
class Features:
    """A `matrix` of `n_values` stored numbers, in which `places` are the sample's rows."""

    names: pd.Index
    positions: Array
    matrix: Any
    places: Array
    n_values: int

    @property
    def _is_csc(self) -> bool:
        return (
            not isinstance(self.matrix, pd.DataFrame)
            and getattr(self.matrix, "format", "") == "csc"
        )

    def _runs(self, whole: slice, count: int, n_values: int = 0) -> Iterator[slice]:
        """Split some of `count` rows or columns into runs that fit a slab."""
        step = max(count * max(n_values, _SLAB) // max(self.n_values, 1), 1)
        for start in range(whole.start, whole.stop, step):
            yield slice(start, min(start + step, whole.stop))

    def _by_columns(self, columns: slice) -> Iterator[tuple[slice, Any]]:
        for run in self._runs(columns, len(self.names)):
            yield (
                run,
                self.matrix[:, run] if sparse.issparse(self.matrix) else _read(self.matrix, run),
            )

    def slabs(self, columns: slice) -> Iterator[Slab]:
        if isinstance(self.matrix, pd.DataFrame):
            for run in self._runs(columns, len(self.names)):
                values = self.matrix.iloc[:, run].to_numpy(float, na_value=np.nan)
                yield Slab(0, values, slice(None), run)
        elif self._is_csc:
            for run, part in self._by_columns(columns):
                yield Slab(0, part.tocsr(), slice(None), run)
        else:
            first = 0
            for block in self.row_blocks():
                yield Slab(first, block, columns, columns)
                first += block.shape[0]

    def row_blocks(self) -> Iterator[Any]:
        """Yield all the columns of successive rows, as arrays or CSR."""
        matrix, (n_rows, width) = self.matrix, self.matrix.shape
        if isinstance(matrix, np.ndarray) or (sparse.issparse(matrix) and not self._is_csc):
            yield matrix
            return
        least = self.n_values // _MOST_ROW_BLOCKS if self._is_csc else 0
        for rows in self._runs(slice(0, n_rows), n_rows, least):
            if isinstance(matrix, pd.DataFrame):
                yield matrix.iloc[rows].to_numpy(float, na_value=np.nan)
            elif sparse.issparse(matrix):
                yield matrix[rows].tocsr()
            elif self._is_csc:
                parts = [part[rows] for _, part in self._by_columns(slice(0, width))]
                yield sparse.hstack(parts).tocsr()
            else:
                yield _read(matrix, rows) if hasattr(matrix, "group") else np.asarray(matrix[rows])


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


def read_features(
    matcher: Matcher, features: Any, layer: str | None, by: Any
) -> tuple[Features | None, list[Factor]]:
    """Return the numeric features, if there are any, and the factors."""
    if is_anndata(features):
        matrix = _checked(_layer(features, layer))
        return _of_matrix(matrix, matcher.cells(features.obs, by), features.var_names), []
    if layer is not None:
        raise TypeError("layer= names a layer of an AnnData. Pass one as the features.")
    indexed, features = own_index(features) is not None, to_pandas(features)
    if isinstance(features, str | list | tuple | pd.Index) or _is_text(features):
        features, indexed = _named(matcher.rows, features), False
    features = features.to_frame() if isinstance(features, pd.Series) else features
    if is_dask(features) or len(getattr(features, "shape", ())) != 2:
        raise TypeError(f"features must be {_KINDS}, with a column for each feature.")
    places = matcher.places(features, indexed)
    if isinstance(features, pd.DataFrame):
        return _of_frame(features, places)
    return _of_matrix(_checked(features), places, pd.RangeIndex(features.shape[1])), []


def _layer(adata: Any, layer: str | None) -> Any:
    layers = [name for name in adata.layers if name is not None]
    choices = f"Its layers are {listing(layers)}." if layers else "It has no layers."
    if layer is not None:
        if layer not in layers:
            raise ValueError(f"The AnnData has no layer {layer!r}. {choices}")
        return adata.layers[layer]
    try:
        matrix = adata.X
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        if not (adata.isbacked and adata.is_view):
            raise
        raise ValueError(
            "anndata cannot read this view of a file. Pass the whole AnnData, with the model made "
            "from the view's obs: the cells are matched by name."
        ) from error
    if matrix is None:
        raise ValueError(f"The AnnData has no X. Name the counts with layer=. {choices}")
    return matrix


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


def _checked(matrix: Any) -> Any:
    if is_dask(matrix):
        raise TypeError(
            "screen() cannot read a lazy matrix. Load it, with adata.to_memory() or .compute(), or "
            "open the file with read_h5ad(..., backed='r')."
        )
    if np.dtype(matrix.dtype).kind not in "biuf":
        raise TypeError(
            f"A matrix of features must hold real numbers, but this is a {type(matrix).__name__} "
            f"of {matrix.dtype}. Convert it, or pass a frame."
        )
    return matrix


def _of_matrix(matrix: Any, places: Array, names: pd.Index) -> Features | None:
    n_values = matrix.shape[0] * matrix.shape[1]
    if sparse.issparse(matrix):
        matrix, n_values = matrix if matrix.format == "csc" else matrix.tocsr(), matrix.nnz
    elif hasattr(matrix, "group"):  # a sparse matrix in an AnnData's file
        n_values = matrix.group["data"].shape[0]
    elif np.ma.is_masked(matrix):
        matrix = matrix.astype(float).filled(np.nan)
    elif isinstance(matrix, np.ndarray):
        matrix = np.asarray(matrix)
    return Features(names, np.arange(len(names)), matrix, places, n_values) if len(names) else None


def _of_frame(frame: pd.DataFrame, places: Array) -> tuple[Features | None, list[Factor]]:
    factors, is_number = [], np.ones(frame.shape[1], dtype=bool)
    frame = frame.copy(deep=False)
    for at in [at for at, dtype in enumerate(frame.dtypes) if dtype.kind not in "biuf"]:
        name, values = frame.columns[at], plain(frame.iloc[places, at])
        values = values.astype(float) if values.isna().all() else values
        is_text = pd.api.types.infer_dtype(values) in ("string", "mixed", "mixed-integer")
        if values.dtype == "category" or is_text:
            factors.append(_factor(values, name, at))
            is_number[at] = False
        else:
            numbers = np.full(len(frame), np.nan)
            numbers[places] = numeric(values, name)
            frame.isetitem(at, numbers)
    if not is_number.any():
        return None, factors
    frame = frame if is_number.all() else frame.iloc[:, is_number]
    return Features(frame.columns, np.flatnonzero(is_number), frame, places, frame.size), factors


def _factor(values: pd.Series, name: Any, position: int) -> Factor:
    if values.dtype != "category":
        refuse_numbers_as_text(values.dropna(), name, " A factor needs .astype('category').")
    levels = distinct_values(values)
    warn_of_lookalikes(levels, f"levels of {name!r}")
    names = pd.Index([f"{name}[{level}]" for level in levels])
    return Factor(names, np.full(len(levels), position), pd.Index(levels).get_indexer(values))
