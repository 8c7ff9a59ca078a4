"""Which reader a file goes to."""

from __future__ import annotations

import os
from pathlib import Path

import pandas as pd

from milr_stats._support import check_choice, listing
from milr_stats.io._arff import read_arff
from milr_stats.io._matlab import read_matlab
from milr_stats.io._svmlight import read_svmlight
from milr_stats.io._uci import read_uci

_READERS = {"arff": read_arff, "matlab": read_matlab, "svmlight": read_svmlight, "uci": read_uci}
_EXTENSIONS = {
    ".arff": "arff",
    ".mat": "matlab",
    ".svm": "svmlight",
    ".svmlight": "svmlight",
    ".data": "uci",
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
    format : {"arff", "matlab", "svmlight", "uci"}, optional
        By default the extension decides: ``.arff`` is Weka's relational ARFF, ``.mat`` a PRTools
        data set or a cell array, ``.svm`` or ``.svmlight`` has lines of
        ``instance:bag:label index:value ...``, and ``.data`` has lines of
        ``bag,instance,features...,label``.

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
        If the file is malformed or shows signs of being cut off. SVM-light and UCI files state no
        length, so in them a cut exactly at the end of a line leaves no sign.
    OSError
        If the file cannot be opened.

    See Also
    --------
    from_bags, to_bags
    """
    file = Path(path).expanduser()
    if format is not None:
        check_choice("format", format, list(_READERS))
    try:
        format = format or _format_of(file)
        return _READERS[format](file)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"Cannot read {file}: line {line} is not UTF-8 text. Save the file as UTF-8, or "
            f"check that it is a whole, uncompressed file in the format {format!r}."
        ) from error
    except ValueError as error:
        raise ValueError(f"Cannot read {file}: {error}") from error


def _format_of(file: Path) -> str:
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
