"""Which reader a file goes to."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pandas as pd

from milr_stats._support import check_choice, listing
from milr_stats.io._arff import read_arff
from milr_stats.io._comma_separated import read_comma_separated
from milr_stats.io._matlab import read_matlab
from milr_stats.io._svmlight import read_svmlight

_Reader = Callable[[Path], pd.DataFrame]
_READERS: dict[str, _Reader] = {
    "arff": read_arff,
    "matlab": read_matlab,
    "mill": partial(read_comma_separated, layout="mill"),
    "svmlight": read_svmlight,
    "uci": partial(read_comma_separated, layout="uci"),
}
_EXTENSIONS: dict[str, _Reader] = {
    ".arff": read_arff,
    ".mat": read_matlab,
    ".svm": read_svmlight,
    ".svmlight": read_svmlight,
    ".data": read_comma_separated,
}
_FOR_PANDAS = {
    ".csv": "read_csv",
    ".tsv": "read_table",
    ".xls": "read_excel",
    ".xlsx": "read_excel",
    ".xlsm": "read_excel",
    ".parquet": "read_parquet",
    ".pq": "read_parquet",
}
_COMPRESSED = (".gz", ".bz2", ".xz", ".zip", ".zst", ".z")


def read_bags(path: str | os.PathLike[str], format: str | None = None) -> pd.DataFrame:
    """Read a multiple-instance data file into a frame with a row for each instance.

    Parameters
    ----------
    path : str or path-like
        The file. Text formats are read as UTF-8.
    format : {"arff", "matlab", "mill", "svmlight", "uci"}, optional
        By default the extension decides. ``.arff`` is Weka's relational ARFF. ``.mat`` is a PRTools
        data set, a cell array, or the arrays ``features``, ``bag_ids`` and ``labels``. ``.svm`` or
        ``.svmlight`` has lines of ``instance:bag:label index:value ...``. ``.data`` has lines of
        ``bag,instance,features...,label`` ("uci") or ``instance,bag,label,features...`` ("mill"),
        and needs `format` if it fits both.

    Returns
    -------
    DataFrame, shape (n_instances, 2 + n_features)
        The columns are ``bag``, ``label`` (the bag's, on each of its rows) and the features, named
        as in the file or else ``x1``, ``x2`` and so on. Numeric features are floats, nominal ones
        are categorical, and missing values are NaN. Labels are 0 and 1 where the file says which
        class is positive, and otherwise the file's own numbers or text.

    Raises
    ------
    ValueError
        If the file is malformed or shows signs of being cut off. The text formats state no length,
        so a cut at the end of a line, or inside the last number, may leave no sign.
    OSError
        If the file cannot be opened.

    Warns
    -----
    ValueWarning
        If an ARFF header lists bags that have no row, as a fold's does, or has several labels.

    See Also
    --------
    from_bags, to_bags
    """
    file = Path(path).expanduser()
    if format is not None:
        check_choice("format", format, list(_READERS))
    try:
        return (_READERS[format] if format else _reader_of(file))(file)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"Cannot read {file}: line {line} is not UTF-8 text. Save the file as UTF-8, or "
            "check that it is a whole, uncompressed text file."
        ) from error
    except ValueError as error:
        raise ValueError(f"Cannot read {file}: {error}") from error


def _reader_of(file: Path) -> _Reader:
    extension = file.suffix.lower()
    if extension in _EXTENSIONS:
        return _EXTENSIONS[extension]
    inner = Path(file.stem).suffix.lower() if extension in _COMPRESSED else extension
    if inner in _FOR_PANDAS:
        raise ValueError(
            f"CSV, Excel and Parquet files are left to pandas. Use pandas.{_FOR_PANDAS[inner]}; "
            "the models take any frame with a row for each instance and a column of bag ids."
        )
    if extension in _COMPRESSED:
        raise ValueError("it is compressed. Unpack it first.")
    raise ValueError(
        f"the extension {extension!r} is none of {listing(_EXTENSIONS)}. "
        f"Give format= as one of {listing(_READERS)}."
    )
