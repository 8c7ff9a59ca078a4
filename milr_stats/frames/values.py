"""Users' tables and columns, turned into the few plain types that the rest of the code knows."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types
from statsmodels.tools.sm_exceptions import ValueWarning

from milr_stats._support import Array, listing, warn

_NUMBER_LIKE = re.compile(
    r"[\s$€£<>=≤≥~]*[-+−]?[.,]?\d[\d.,'\s]*([eE][-+]?\d+)?\s*%?\s*"
    r"|\s*(\(\d[\d.,]*\)|\d[\d.,]*-)\s*"  # An accountant's negative numbers.
)
_NUMERIC_KINDS = ("integer", "floating", "mixed-integer-float", "decimal", "empty")
_AS_FACTOR = "Convert it, or code a factor with from_formula."
_IN_DAYS = "by the unit of time that you want, as in values / pandas.Timedelta(days=1)."
#: By pandas' inferred type: what a column that is nearly numeric holds, and how to convert it.
_CONVERSIONS = {
    kind: (held, remedy)
    for kinds, held, remedy in (
        ((*_NUMERIC_KINDS, "boolean"), "categories", "If they are amounts, use .astype(float)."),
        (("timedelta", "timedelta64"), "durations", f"Divide them {_IN_DAYS}"),
        (("date", "datetime", "datetime64"), "dates", f"Subtract a start, and divide {_IN_DAYS}"),
    )
    for kind in kinds
}
# How databases and spreadsheets write a missing value, in lower case.
_MISSING_CODE = (
    r"[\[<(#']?(?:not[ _](?:available|applicable|evaluated|reported|recorded)|n/?a|n\.a\.|nan|null"
    r"|--+|\?+|\.)[\]>)]?|[\[<(](?:unknown|missing|discrepancy|blank)[\]>)]|#(?:value|ref|null)!"
)
# These may be a level, such as the "none" of a treatment, but are never the whole of an id.
_MISSING_ID = _MISSING_CODE + r"|none|unknown|missing|undefined|unassigned|no data|[-–—]"
_COPY_ON_WRITE = int(pd.__version__.partition(".")[0]) >= 3
# Floats tell whole numbers apart only up to here.
_LARGEST_EXACT_INTEGER = 2**53
_HELD_DOUBTS: ContextVar[list[str] | None] = ContextVar("held doubts", default=None)


def doubt(message: str) -> None:
    """Warn about the data, unless the doubts are being held."""
    if (held := _HELD_DOUBTS.get()) is None:
        warn(message, ValueWarning)
    else:
        held.append(message)


@contextmanager
def held_doubts() -> Iterator[list[str]]:
    """Collect doubts, so that a worker can send them to the caller."""
    held: list[str] = []
    token = _HELD_DOUBTS.set(held)
    try:
        yield held
    finally:
        _HELD_DOUBTS.reset(token)


def comes_from(value: Any, *packages: str) -> bool:
    """Whether a value belongs to an optional package, without importing it."""
    return type(value).__module__.partition(".")[0] in packages


def is_dask(value: Any) -> bool:
    return comes_from(value, "dask", "dask_expr")


def to_pandas(value: Any) -> Any:
    """Convert polars and Arrow containers, and leave anything else alone."""
    if not comes_from(value, "polars", "pyarrow"):
        return value
    value = value.collect() if hasattr(value, "collect") else value
    if _was_pandas(value):
        return value.to_pandas(integer_object_nulls=True)
    if hasattr(value, "columns"):
        names = getattr(value, "column_names", value.columns)
        frame = pd.DataFrame({name: to_pandas(value[name]) for name in names}, copy=False)
        return frame[names] if len(names) > frame.shape[1] else frame
    if comes_from(value, "pyarrow"):
        series = value.to_pandas(integer_object_nulls=True)
        # The order of an unordered dictionary is only that of the rows.
        return _sorted_categories(series) if series.dtype == "category" else series
    kind = type(value.dtype).__name__
    if kind in ("Categorical", "Enum"):
        declared = value.dtype.categories.to_list() if kind == "Enum" else None
        values = pd.Categorical(value.cast(str).to_numpy(), declared, ordered=kind == "Enum")
    elif value.dtype.is_integer() and value.null_count() and kind != "Int128":
        values = pd.arrays.IntegerArray(value.fill_null(0).to_numpy(), value.is_null().to_numpy())
    else:
        try:
            return value.to_pandas().rename(value.name or None)
        except ImportError:
            values = value.to_numpy()
    return pd.Series(values, name=value.name or None)


def _was_pandas(value: Any) -> bool:
    """Whether this is an Arrow table that remembers a frame's index and categories."""
    return (
        comes_from(value, "pyarrow")
        and hasattr(value, "schema")
        and bool(value.schema.pandas_metadata)
    )


def _sorted_categories(series: pd.Series) -> pd.Series:
    categories = series.cat.categories
    return series if series.cat.ordered else series.cat.reorder_categories(categories.sort_values())


def own_index(value: Any) -> pd.Index | None:
    """Return the caller's row labels. Arrays, polars and Arrow have none, and go by position."""
    if _was_pandas(value):
        stored = [
            n for n in value.schema.pandas_metadata["index_columns"] if n in value.column_names
        ]
        return value.select(stored).to_pandas().index if stored else None
    if isinstance(value, Mapping) and any(isinstance(v, pd.Series) for v in value.values()):
        return pd.DataFrame(value).index
    return value.index if isinstance(value, pd.Series | pd.DataFrame) else None


def column_names(value: Any, available: Any = ()) -> tuple[Any, ...]:
    """Return the names that an argument gives in place of values, if any.

    A list holds names, rather than ids, if its texts are distinct and some are `available`.
    """
    if np.isscalar(value):
        return (value,)
    if not isinstance(value, list | tuple) or not value or not isinstance(value[0], str):
        return ()
    return (
        tuple(value) if len(set(value)) == len(value) and any(v in available for v in value) else ()
    )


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
        arrow = series.array.__arrow_array__()
        series = (to_pandas(arrow) if arrow.type.ordered else series.astype(object)).rename(
            series.name
        )
        dtype = series.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        return series.cat.set_categories(dtype.categories.drop(_blanks(dtype.categories)))
    kind = types.infer_dtype(series, skipna=True)
    if kind in ("string", "mixed", "mixed-integer") and (blanks := _blanks(series.unique())):
        series = series.mask(series.isin(blanks))
        kind = types.infer_dtype(series, skipna=True)
    complete = not series.isna().any()
    if kind == "boolean":
        return series.astype(bool) if complete else series.astype(object).mask(series.isna())
    if kind == "integer" and complete:
        return series.astype(np.int64)
    if kind == "integer" and series.dropna().abs().gt(_LARGEST_EXACT_INTEGER).any():
        return series.convert_dtypes()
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
        f"or read the file with decimal=',' (if 1,5 is 1.5), thousands=',' (if 1,105 is 1105) or "
        f"na_values=[...].{remedy}"
    )


def numeric(values: Any, name: str, remedy: str = _AS_FACTOR) -> Array:
    """Return a float array with NaN for missing values, or name what is not a number."""
    series = plain(values)
    if series.dtype.kind in "biuf":
        return series.to_numpy(dtype=float)
    present = series.dropna()
    if types.infer_dtype(present) in ("boolean", "empty"):
        return series.to_numpy(dtype=float, na_value=np.nan)
    if (kind := types.infer_dtype(present.astype(object))) in _CONVERSIONS:
        held, conversion = _CONVERSIONS[kind]
        factor = " Or code a factor with from_formula." * (remedy == _AS_FACTOR)
        raise ValueError(f"Column {name!r} must be numeric, but holds {held}. {conversion}{factor}")
    refuse_numbers_as_text(present.astype(object), name)
    raise ValueError(
        f"Column {name!r} must be numeric, but holds {listing(present.unique(), 3)}. {remedy}"
    )


def distinct_values(values: pd.Series) -> list[Any]:
    """Return the values that occur: in category order if there is one, else sorted."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        return values.cat.remove_unused_categories().cat.categories.tolist()
    found = [
        v.item() if isinstance(v, np.generic) else v
        for v in pd.Index(values.dropna().unique()).tolist()
    ]
    return sorted(found, key=lambda value: (isinstance(value, str), value))


def loose_keys(values: Any) -> pd.Index:
    """Spell values without what tells look-alikes apart."""
    is_text = isinstance(getattr(values, "dtype", None), pd.StringDtype)
    keys = pd.Index(values if is_text else [str(value) for value in values], dtype=str)
    # These two run in Python, and do nothing to ASCII that lower() does not.
    if keys.str.contains(r"[^\x00-\x7f]").any():
        keys = keys.str.normalize("NFKC").str.casefold()
    return keys.str.strip().str.lower().str.lstrip("0")


def _missing_codes(values: Any, pattern: str) -> list[str]:
    """Return the texts among distinct values, or in their tuples, that stand for a missing one."""
    index = pd.Index(values, tupleize_cols=False) if isinstance(values, list) else values
    if index.dtype.kind in "biufmM" or not len(index):
        return []
    if isinstance(index, pd.MultiIndex) or all(isinstance(value, tuple) for value in index):
        parts = index if isinstance(index, pd.MultiIndex) else pd.MultiIndex.from_tuples(index)
        levels = parts.remove_unused_levels().levels
        return [code for level in levels for code in _missing_codes(level, _MISSING_CODE)]
    texts = index.dropna().astype(str)
    return texts[texts.str.strip().str.lower().str.fullmatch(f"(?:{pattern})")].tolist()


def warn_of_missing_codes(values: Any, what: str) -> None:
    """Check the distinct levels of a factor for text that stands for a missing value."""
    if codes := _missing_codes(values, _MISSING_CODE):
        doubt(
            f"The {what} include {listing(codes)}, which looks like a missing value but counts as "
            f"a real one. If it is missing, read the file with na_values={codes[:8]!r}; if not, "
            "rename it."
        )


def refuse_missing_codes(values: Any, what: str, ids: bool = False) -> None:
    """Refuse such text among distinct labels or `ids`."""
    if codes := _missing_codes(values, _MISSING_ID if ids else _MISSING_CODE):
        raise ValueError(
            f"The {what} include {listing(codes)}, which looks like a missing value. If it is one, "
            "drop those rows or correct them; if it is real, rename it."
        )


def _lookalikes(values: Any) -> list[Any]:
    """Return the distinct values that share a loose spelling, with those of one side by side."""
    if isinstance(values, pd.MultiIndex):
        loose = [
            pd.factorize(loose_keys(level))[0][codes] if level.dtype.kind == "O" else codes
            for level, codes in zip(values.levels, values.codes, strict=True)
        ]
        keys: pd.Index = pd.MultiIndex.from_arrays(loose)
    else:
        keys = loose_keys(values)
    if not (shared := keys.duplicated(keep=False)).any():
        return []
    spellings = pd.Series(list(values), keys, dtype=object)
    return spellings[shared].sort_index(kind="stable").tolist()


def warn_of_lookalikes(values: Any, what: str) -> None:
    """Check the distinct labels or levels of a factor, where a split shows in the results."""
    if alike := _lookalikes(values):
        doubt(
            f"The {what} include {listing(alike)}, which differ only in case, outer spaces, "
            "leading zeros or Unicode form, but count as different. If they are the same, clean "
            "them, as with .str.strip().str.lower()."
        )


def refuse_lookalikes(values: Any, what: str) -> None:
    """Check distinct ids, where a split would not show in the results."""
    if alike := _lookalikes(values):
        raise ValueError(
            f"The {what} {listing(alike)} differ only in outer spaces, case, leading zeros, type "
            "or Unicode form. If they are the same, make them equal, as with "
            ".astype(str).str.strip().str.lower(); if not, number them with pandas.factorize."
        )
