"""MATLAB files: a PRTools data set, a cell array with a row for each bag, or three arrays."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.io import loadmat

from milr_stats._support import Array, counted, listing
from milr_stats.frames.bags.lists import BagList
from milr_stats.io._long import bag_label, check_size, is_binary, long_frame, numbered
from milr_stats.io._text import as_ids, as_labels

_OTHER_LAYOUT_REMEDY = "Load it with scipy.io.loadmat and give the bags to milr_stats.io.from_bags."
_ARRAYS = {"features", "bag_ids", "labels"}


def read_matlab(file: Path) -> pd.DataFrame:
    variables = _load(file)
    found = [name for name, value in variables.items() if _is_prtools(value) or _is_cells(value)]
    if variables.keys() >= _ARRAYS:
        found.append("features")
    if len(found) > 1:
        raise ValueError(
            f"it holds several data sets, {listing(found)}. Save each to its own file."
        )
    if not found:
        raise ValueError(
            f"it holds {listing(variables) or 'no variables'}, but no PRTools data set, no cell "
            "array with the two columns instances and label, and not features, bag_ids and labels. "
            f"If it is cut off, fetch it again. Is it laid out otherwise? {_OTHER_LAYOUT_REMEDY}"
        )
    value = variables[found[0]]
    if _is_prtools(value):
        return _prtools(value.flat[0])
    if _is_cells(value):
        return _cells(value)
    features, labels = numbered(_matrix(value, "'features'")), _items(variables["labels"])
    return _by_instance(features, variables["bag_ids"], as_labels(labels), ("bag_ids", "labels"))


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
    if sparse.issparse(value):
        check_size(value.shape[0], value.shape[1], what)
        value = value.toarray()
    return value.astype(float, copy=False)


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
            raise ValueError(
                f"bag {at} has {counted(len(label), 'label')}, not one. {_OTHER_LAYOUT_REMEDY}"
            )
        if bag.shape[1] != bags[0].shape[1]:
            raise ValueError(
                f"bag {at} has {counted(bag.shape[1], 'column')} where bag 1 has "
                f"{bags[0].shape[1]}. Give every bag the same features."
            )
    labels = as_labels([label[0] for label in given])
    listed = BagList(bags)
    matrix, owner = listed.stacked(), listed.layout.expand(np.arange(len(bags)))
    if matrix.shape[1] > 1 and _holds_labels(matrix[:, -1], owner, labels):
        matrix = matrix[:, :-1]
    return long_frame(owner + 1, labels.iloc[owner], numbered(matrix))


def _holds_labels(last: Array, owner: Array, labels: pd.Series) -> bool:
    """Whether the last column is the instances' labels, which would give the answer away."""
    known = labels.notna().to_numpy()
    values = pd.Series(last)
    if values.isna().all() or not set(values.dropna()) <= {-1, 0, 1, *labels[known]}:
        return False
    if values.nunique() == 1:
        return True
    top, labels = values.groupby(owner).max()[known], labels[known]
    if is_binary(labels):
        top, labels = top.clip(lower=0), labels.clip(lower=0)
    # A few bags may have no instance marked. If most had none, it would be a rare feature.
    unmarked = (top != labels) & (top == 0)
    if ((top == labels) | unmarked).all() and 2 * unmarked.sum() <= (labels != 0).sum():
        return True
    raise ValueError(
        "the bags' last column looks like instance labels but disagrees with the bags' labels, "
        f"so it may be a feature. {_OTHER_LAYOUT_REMEDY}"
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
    ids = record["ident"]["milbag"]
    return _by_instance(features, ids, _instance_labels(record), ("ident.milbag", "nlab"))


def _by_instance(
    features: pd.DataFrame, bag_ids: Any, labels: pd.Series, names: tuple[str, str]
) -> pd.DataFrame:
    """Join a bag id and a label for each instance, which the file calls by `names`."""
    found = _items(bag_ids)
    for name, count in zip(names, (len(found), len(labels)), strict=True):
        if count != len(features):
            raise ValueError(
                f"{name} has {counted(count, 'value')} for {counted(len(features), 'instance')}. "
                "Give each instance one."
            )
    ids = as_ids(found) if all(isinstance(bag, str) for bag in found) else pd.Series(found)
    if ids.dtype.kind == "f" and (ids.abs() < 2**53).all() and (ids % 1 == 0).all():
        ids = ids.astype(np.int64)
    return long_frame(ids, bag_label(ids, labels), features)


def _instance_labels(record: Any) -> pd.Series:
    """Look up nlab, which counts from 1 in the list of class names; 0 is unlabelled."""
    nlab = _matrix(record["nlab"], "the field 'nlab'")
    table = record["lablist"] if "lablist" in _fields(record) else np.empty(0)
    current = 0
    if table.dtype == object and len(table) > 1 and table.shape[1:] == (4,):
        # A row for each labelling, and a last row that says which of them is in use.
        chosen = _items(table[-1, 1])
        if len(chosen) != 1 or chosen[0] not in range(1, min(len(table) - 1, nlab.shape[1]) + 1):
            raise ValueError(
                f"lablist names no current labelling that nlab has. {_OTHER_LAYOUT_REMEDY}"
            )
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
