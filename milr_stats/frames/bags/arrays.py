"""Design matrices that are given directly: arrays, frames and sparse matrices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from milr_stats._support import Array, listing
from milr_stats.frames.values import as_frame, numeric, to_pandas

# A larger design is used in place, as statsmodels uses any.
_COPY_BYTES = 8_000_000


def as_matrix(exog: Any) -> tuple[Any, pd.DataFrame | None]:
    """Return an array or CSR array, and the frame behind it if there is one.

    It is float64, unless it is a large array of float32.
    """
    exog = to_pandas(exog)
    if sparse.issparse(exog):
        matrix = sparse.csr_array(exog, dtype=float, copy=8 * exog.nnz <= _COPY_BYTES)
        if not matrix.has_canonical_format:
            matrix = matrix.copy()
            matrix.sum_duplicates()
        return matrix, None
    if isinstance(exog, pd.Series | pd.DataFrame):
        # Holding this copy-on-write view is what keeps the caller's later edits away.
        frame = as_frame(pd.DataFrame(exog))
        if len(frame.columns) and all(
            isinstance(t, pd.SparseDtype) and t.fill_value == 0 for t in frame.dtypes
        ):
            return as_matrix(frame.sparse.to_coo())[0], frame
        if all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in frame.dtypes):
            return frame.to_numpy(dtype=float), frame
        return np.column_stack([numeric(frame[name], name) for name in frame]), frame
    masked = isinstance(exog, np.ma.MaskedArray)
    array = np.ma.filled(exog.astype(float), np.nan) if masked else np.asarray(exog)
    array = array[:, None] if array.ndim == 1 else array
    if array.ndim != 2 or array.shape[1] == 0:
        raise ValueError(
            f"exog must have a row for each instance and a column for each term, not the shape "
            f"{array.shape}. For a list of bags, use milr_stats.io.from_bags."
        )
    if array.dtype.kind not in "biuf":
        return as_matrix(pd.DataFrame(array).rename(columns=lambda at: f"x{at + 1}"))[0], None
    large = array.nbytes > _COPY_BYTES
    return array if large and array.dtype == np.float32 else array.astype(
        float, copy=not large
    ), None


def default_names(matrix: Any) -> list[str]:
    """Name columns as statsmodels does: const, x1, x2 and so on."""
    names = [f"x{at + 1}" for at in range(matrix.shape[1])]
    first = matrix[:200] if isinstance(matrix, np.ndarray) else matrix[:20].toarray()
    for at in np.flatnonzero((first == 1).all(axis=0)):
        values = matrix[:, at] if isinstance(matrix, np.ndarray) else matrix[:, [at]].toarray()
        if (values == 1).all():
            return [*names[:at], "const", *names[at:-1]]
    return names


def missing_rows(matrix: Any, names: Sequence[str], labels: pd.Index) -> dict[str, Array]:
    """Return the rows in which each incomplete column is NaN, and refuse infinities."""
    with np.errstate(all="ignore"):
        suspect = ~np.isfinite(matrix @ np.ones(matrix.shape[1], matrix.dtype))
    rows = np.flatnonzero(suspect)
    if not len(rows):
        return {}
    cells = sparse.coo_array(matrix[rows])
    if (infinite := np.isinf(cells.data)).any():
        at = infinite.argmax()
        raise ValueError(
            f"{names[cells.col[at]]!r} is infinite ({cells.data[at]}) at index "
            f"{listing([labels[rows[cells.row[at]]]])}. Correct the value, or set it to NaN."
        )
    absent = np.isnan(cells.data)
    at_rows, at_columns = rows[cells.row[absent]], cells.col[absent]
    gaps = {}
    # Past the first few columns, only the rows matter.
    for place, at in enumerate(np.unique(at_columns)[:9]):
        chosen = at_rows[at_columns == at] if place < 8 else at_rows
        gaps[names[at]] = np.bincount(chosen, minlength=matrix.shape[0]) > 0
    return gaps
