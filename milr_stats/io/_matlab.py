"""MATLAB files: a PRTools data set, or a cell array with a row for each bag."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.io import loadmat

from milr_stats._support import Array, counted, listing
from milr_stats.io._long import any_positive, is_binary, long_frame, numbered, shared_label
from milr_stats.io._text import as_ids, as_labels

_BY_HAND = "Load it with scipy.io.loadmat and give the bags to milr_stats.io.from_bags."


def read_matlab(file: Path) -> pd.DataFrame:
    variables = _load(file)
    found = [name for name, value in variables.items() if _is_prtools(value) or _is_cells(value)]
    if len(found) > 1:
        raise ValueError(
            f"it holds several data sets, {listing(found)}. Save each to its own file."
        )
    if not found:
        raise ValueError(
            f"it holds {listing(variables) or 'no variables'}, but no PRTools data set and no "
            "cell array with the two columns instances and label. If it is cut off, fetch it "
            f"again. Is it laid out otherwise? {_BY_HAND}"
        )
    value = variables[found[0]]
    return _prtools(value.flat[0]) if _is_prtools(value) else _cells(value)


def _load(file: Path) -> dict[str, Any]:
    with file.open("rb") as stream:
        try:
            contents = loadmat(stream)
        except NotImplementedError as error:
            raise ValueError(
                "it is in MATLAB's 7.3 (HDF5) format. Save it again with save(..., '-v7')."
            ) from error
        # What scipy raises depends on the byte at which a damaged file stops making sense.
        except Exception as error:
            raise ValueError(
                f"it is cut off, damaged or not a MATLAB file ({error}). Fetch or save it again."
            ) from error
    return {name: value for name, value in contents.items() if not name.startswith("__")}


def _fields(value: Any) -> tuple[str, ...]:
    return value.dtype.names or ()


def _is_prtools(value: Any) -> bool:
    return (
        isinstance(value, np.ndarray) and value.size == 1 and {"data", "nlab"} <= {*_fields(value)}
    )


def _is_cells(value: Any) -> bool:
    return (
        isinstance(value, np.ndarray)
        and value.dtype == object
        and value.shape[1:] == (2,)
        and any(cell.dtype.kind in "biuf" for cell in value[:, 0])
    )


def _matrix(value: Any, what: str) -> Array:
    if value.dtype.kind not in "biuf" or value.ndim != 2 or 0 in value.shape:
        raise ValueError(
            f"{what} is empty or is not a matrix of real numbers. It needs a row for each "
            "instance and a column for each feature."
        )
    return (value.toarray() if sparse.issparse(value) else value).astype(float)


def _items(value: Any) -> list[Any]:
    """Flatten a vector, a character matrix (whose rows are padded) or a cell array of them."""
    value = value.toarray() if sparse.issparse(value) else value
    if value.dtype == object:
        return [item for cell in value.flat for item in _items(cell)]
    return [item.strip() if isinstance(item, str) else item for item in value.ravel().tolist()]


def _cells(cells: Array) -> pd.DataFrame:
    bags = [_matrix(cell, f"bag {at}") for at, cell in enumerate(cells[:, 0], 1)]
    given = [_items(cell) for cell in cells[:, 1]]
    for at, (bag, label) in enumerate(zip(bags, given, strict=True), 1):
        if len(label) != 1:
            raise ValueError(f"bag {at} has {counted(len(label), 'label')}, not one. {_BY_HAND}")
        if bag.shape[1] != bags[0].shape[1]:
            raise ValueError(
                f"bag {at} has {counted(bag.shape[1], 'column')} where bag 1 has "
                f"{bags[0].shape[1]}. Give every bag the same features."
            )
    labels = as_labels([label[0] for label in given])
    matrix, owner = np.vstack(bags), np.repeat(np.arange(len(bags)), [len(bag) for bag in bags])
    if matrix.shape[1] > 1 and _holds_labels(matrix[:, -1], owner, labels):
        matrix = matrix[:, :-1]
    return long_frame(owner + 1, labels.iloc[owner], numbered(matrix))


def _holds_labels(last: Array, owner: Array, labels: pd.Series) -> bool:
    """Whether the last column is the instances' labels, which would give the answer away."""
    known = labels.notna().to_numpy()
    values = pd.Series(last)
    if values.isna().all() or not set(values.dropna()) <= {-1, 0, 1, *labels[known]}:
        return False
    top = values.groupby(owner).max()[known]
    if values.nunique() == 1 or (top.to_numpy() == labels[known].to_numpy()).all():
        return True
    if is_binary(labels) and ((top == 1) == (labels[known] == 1)).all():
        return True
    raise ValueError(
        "the bags' last column looks like instance labels but disagrees with the bags' labels, "
        f"so it may be a feature. {_BY_HAND}"
    )


def _prtools(record: Any) -> pd.DataFrame:
    features = numbered(_matrix(record["data"], "the field 'data'"))
    names = _items(record["featlab"]) if "featlab" in _fields(record) else []
    if len(names) == features.shape[1] and all(isinstance(name, str) and name for name in names):
        features.columns = pd.Index(names)
    if "ident" not in _fields(record) or "milbag" not in _fields(record["ident"]):
        raise ValueError(
            "the PRTools data set has no ident.milbag, so it has no bags. Add them in MATLAB "
            "with setident(x, ids, 'milbag')."
        )
    found = _items(record["ident"]["milbag"])
    own = _instance_labels(record)
    for name, count in (("ident.milbag", len(found)), ("nlab", len(own))):
        if count != len(features):
            raise ValueError(
                f"{name} has {counted(count, 'value')} for {counted(len(features), 'instance')}. "
                "Give each instance one."
            )
    ids = as_ids(found) if all(isinstance(bag, str) for bag in found) else pd.Series(found)
    if ids.dtype.kind == "f" and (ids.abs() < 2**53).all() and (ids % 1 == 0).all():
        ids = ids.astype(np.int64)
    combine = any_positive if is_binary(own) else shared_label
    return long_frame(ids, combine(ids, own), features)


def _instance_labels(record: Any) -> pd.Series:
    """Look up nlab, which counts from 1 in the list of class names; 0 is unlabelled."""
    nlab = _matrix(record["nlab"], "the field 'nlab'")
    table = record["lablist"] if "lablist" in _fields(record) else np.empty(0)
    current = 0
    if table.dtype == object and len(table) > 1 and table.shape[1:] == (4,):
        # A row for each labelling, and a last row that says which of them is in use.
        chosen = _items(table[-1, 1])
        if len(chosen) != 1 or chosen[0] not in range(1, min(len(table) - 1, nlab.shape[1]) + 1):
            raise ValueError(f"lablist names no current labelling that nlab has. {_BY_HAND}")
        current = int(chosen[0]) - 1
        table = table[current, 0]
    codes = nlab.ravel() if len(nlab) == 1 and not current else nlab[:, current]
    names = _items(table) or ["negative", "positive"]
    if len(strange := np.setdiff1d(codes, np.arange(len(names) + 1))):
        raise ValueError(
            f"nlab holds {listing(strange)}, but the only classes are {listing(names)}. "
            "List every class in lablist."
        )
    if {str(name).lower() for name in names} <= {"negative", "positive"}:
        names = [int(name.lower() == "positive") for name in names]
    return as_labels(np.array([np.nan, *names], dtype=object)[codes.astype(int)])
