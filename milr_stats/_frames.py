"""Users' tables and columns, turned into the few plain types that the rest of the code knows."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types
from statsmodels.tools.sm_exceptions import ValueWarning

from milr_stats._support import Array, listing, warn

_NUMBER_LIKE = re.compile(r"[\s$€£<>=≤≥~]*[-+−]?[.,]?\d[\d.,'\s]*([eE][-+]?\d+)?\s*%?\s*")
_NUMERIC_KINDS = ("integer", "floating", "mixed-integer-float", "decimal", "empty")
_COPY_ON_WRITE = int(pd.__version__.partition(".")[0]) >= 3


def comes_from(value: Any, *packages: str) -> bool:
    """Whether a value belongs to an optional package, without importing it."""
    return type(value).__module__.partition(".")[0] in packages


def is_dask(value: Any) -> bool:
    return comes_from(value, "dask", "dask_expr")


def to_pandas(value: Any) -> Any:
    """Convert polars and Arrow containers, and leave anything else alone."""
    if comes_from(value, "polars", "pyarrow"):
        return (value.collect() if hasattr(value, "collect") else value).to_pandas()
    return value


def as_frame(data: Any) -> pd.DataFrame:
    """Return a frame that later edits by the caller do not reach."""
    data = to_pandas(data)
    if isinstance(data, Mapping):
        return pd.DataFrame(data)
    if not isinstance(data, pd.DataFrame):
        raise TypeError(
            f"A formula needs a DataFrame with a row for each instance, not {type(data).__name__}."
        )
    if data.columns.has_duplicates:
        repeated = data.columns[data.columns.duplicated()].unique()
        raise ValueError(f"The data repeat the column names {listing(repeated)}; rename them.")
    return data.copy(deep=not _COPY_ON_WRITE)


def column(frame: pd.DataFrame, name: Any, role: str) -> pd.Series:
    if name not in frame.columns:
        raise ValueError(
            f"The data have no column {name!r} for {role}. They have {listing(frame.columns)}."
        )
    return frame[name]


def plain(values: Any) -> pd.Series:
    """Return values on a fresh index, as int64, float64 or bool wherever they are such.

    Blank text counts as missing. Other text, categoricals and dates keep their type.
    """
    if isinstance(values, np.ndarray) and values.dtype.kind in "SU":
        values = values.astype(str).astype(object)
    series = pd.Series(values, copy=False).reset_index(drop=True)
    dtype = series.dtype
    if dtype in (np.float64, np.int64, np.bool_):
        return series
    if isinstance(dtype, pd.ArrowDtype) and dtype.type is type(pd.CategoricalDtype()).type:
        dtype = (series := series.astype(object)).dtype
    if isinstance(dtype, pd.CategoricalDtype):
        return series.cat.remove_categories(_blanks(dtype.categories))
    kind = types.infer_dtype(series, skipna=True)
    if kind in ("string", "mixed", "mixed-integer") and (blanks := _blanks(series.unique())):
        series = series.mask(series.isin(blanks))
        kind = types.infer_dtype(series, skipna=True)
    complete = not series.isna().any()
    if kind == "boolean":
        return series.astype(bool) if complete else series.astype(object).mask(series.isna())
    if kind == "integer" and complete:
        return series.astype(np.int64)
    if kind in _NUMERIC_KINDS:
        return pd.Series(series.to_numpy(dtype=float, na_value=np.nan), name=series.name)
    return series


def _blanks(values: Any) -> list[str]:
    return [value for value in values.tolist() if isinstance(value, str) and not value.strip()]


def refuse_numbers_as_text(values: Any, name: str, remedy: str = "") -> None:
    """Raise if a text column's distinct values, or its rows, mostly look like numbers."""
    counts = pd.Series(values).value_counts()
    sample = counts.iloc[:2000]
    numeric = np.array([bool(_NUMBER_LIKE.fullmatch(str(value))) for value in sample.index])
    if not numeric.any() or max(numeric.mean(), np.average(numeric, weights=sample)) <= 0.5:
        return
    distinct = counts.index.astype(object)
    unreadable = distinct[pd.isna(pd.to_numeric(distinct, errors="coerce"))]
    cause = (
        f"because of {listing(unreadable, 3)}"
        if len(unreadable)
        else "such as " + listing(distinct[:2])
    )
    raise ValueError(
        f"Column {name!r} holds numbers as text, {cause}. Convert it with pandas.to_numeric, "
        f"or read the file with decimal=',' or na_values=[...].{remedy}"
    )


def numeric(values: Any, name: str) -> Array:
    """Return a float array with NaN for missing values, or name what is not a number."""
    series = plain(values)
    if series.dtype.kind in "biuf":
        return series.to_numpy(dtype=float)
    present = series.dropna()
    if types.infer_dtype(present) in ("boolean", "empty"):
        return series.to_numpy(dtype=float, na_value=np.nan)
    refuse_numbers_as_text(present.astype(object), name)
    raise ValueError(
        f"Column {name!r} must be numeric, but holds {listing(present.unique(), 3)}. "
        "Convert it, or code a factor with from_formula."
    )


def lookalikes(values: Any, fold_case: bool = True) -> list[Any]:
    """Return the distinct values that differ only in outer spaces, type or case."""
    values = pd.Index(values)
    if values.dtype.kind != "O":
        return []
    keys = values.astype(str).str.strip()
    keys = keys.str.casefold() if fold_case else keys
    alike = keys.duplicated(keep=False)
    return list(values[alike][keys[alike].argsort()])


def distinct_values(values: pd.Series) -> list[Any]:
    """Return the values that occur: in category order if there is one, else sorted."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        return values.cat.remove_unused_categories().cat.categories.tolist()
    found = [
        v.item() if isinstance(v, np.generic) else v
        for v in pd.Index(values.dropna().unique()).tolist()
    ]
    return sorted(found, key=lambda value: (isinstance(value, str), value))


def warn_of_lookalikes(values: list[Any], what: str) -> None:
    if alike := lookalikes(values):
        warn(
            f"The {what} include {listing(alike)}, which differ only in case or outer spaces but "
            "count as different. If they are the same, clean them with .str.strip().str.lower().",
            ValueWarning,
        )
