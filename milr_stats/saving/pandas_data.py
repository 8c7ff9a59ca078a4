"""pandas objects taken apart, since their own pickles change between versions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import pandas_dtype


def taken_apart(value: Any) -> tuple[str, dict[str, Any]] | None:
    """Return the tag and fields of a pandas object, or None for any other value."""
    if isinstance(value, pd.DataFrame):
        columns = {at: _values(column) for at, (_, column) in enumerate(value.items())}
        return "frame", {"columns": columns, "index": value.index, "names": value.columns}
    if isinstance(value, pd.Series):
        return "series", {"values": _values(value), "index": value.index, "name": value.name}
    if isinstance(value, pd.RangeIndex):
        return "range", {name: getattr(value, name) for name in ("start", "stop", "step", "name")}
    if isinstance(value, pd.MultiIndex):
        return "multi_index", {"arrays": list(map(value.get_level_values, range(value.nlevels)))}
    if isinstance(value, pd.Index):
        return "index", {"values": _values(value), "name": value.name}
    return _array(value) if isinstance(value, pd.api.extensions.ExtensionArray) else None


def _values(labelled: pd.Series | pd.Index) -> Any:
    return labelled.to_numpy() if isinstance(labelled.dtype, np.dtype) else labelled.array


def _array(array: Any) -> tuple[str, dict[str, Any]]:
    if isinstance(array, pd.Categorical):
        names = ("codes", "categories", "ordered")
        return "categorical", {name: getattr(array, name) for name in names}
    if isinstance(array.dtype, pd.ArrowDtype):
        return "arrow", {"stream": _arrow_stream(array)}
    if isinstance(array.dtype, pd.DatetimeTZDtype):
        zone = str(array.tz) if _has_a_name(array.dtype) else array.tz
        return "zoned", {"utc": np.asarray(array.tz_convert(None)), "zone": zone}
    objects = array.to_numpy(dtype=object, na_value=None)
    dtype = str(array.dtype) if _has_a_name(array.dtype) else "object"
    return "column", {"values": objects, "dtype": dtype}


def _has_a_name(dtype: Any) -> bool:
    """Whether pandas can build the type again from its text."""
    try:
        return str(pandas_dtype(str(dtype))) == str(dtype)
    except (TypeError, ValueError, NotImplementedError):
        return False


def _arrow_stream(array: Any) -> bytes:
    """Arrow's own format is stable, and keeps the types that have parameters."""
    import pyarrow as pa

    table, sink = pa.table({"values": pa.array(array)}), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())


def _from_arrow(stream: bytes) -> Any:
    import pyarrow as pa

    # Before 14.0.1, pyarrow unpickles the description of such a type (CVE-2023-47248).
    if b"arrow.py_extension_type" in stream:
        raise ValueError("an Arrow column has a pickled type")
    values = pa.ipc.open_stream(stream).read_all()["values"]
    values.validate(full=True)
    return pd.arrays.ArrowExtensionArray(values)


def _frame(columns: dict[Any, Any], index: pd.Index, names: Any) -> pd.DataFrame:
    return pd.DataFrame(columns, range(len(index))).set_axis(index).set_axis(names, axis=1)


BUILDERS: dict[str, Callable[..., Any]] = {
    "arrow": _from_arrow,
    "zoned": lambda utc, zone: pd.DatetimeIndex(utc, tz="UTC").tz_convert(zone).array,
    "column": lambda values, dtype: pd.Series(values, dtype=dtype).array,
    "categorical": pd.Categorical.from_codes,
    "range": pd.RangeIndex,
    "index": lambda values, name: pd.Index(values, values.dtype, name=name, tupleize_cols=False),
    "multi_index": pd.MultiIndex.from_arrays,
    "series": lambda values, index, name=None: pd.Series(values, index, values.dtype, name),
    "frame": _frame,
}
