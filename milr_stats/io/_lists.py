"""Lists of bags, to and from the long frame."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from milr_stats._support import Array, counted
from milr_stats.frames.bags.lists import read_bags
from milr_stats.frames.bags.rows import check_ids, factorize_ids
from milr_stats.frames.values import as_frame, column, numeric, plain, to_pandas
from milr_stats.io._long import group, long_frame, numbered


def from_bags(bags: Iterable[Any], labels: Any) -> pd.DataFrame:
    """Stack a list of bags into a frame with a row for each instance.

    Parameters
    ----------
    bags : sequence of n_bags array-likes, each of shape (n_instances_in_bag, n_features)
        Arrays, nested lists, sparse matrices (which become dense), or frames that all have the
        same columns in the same order.
    labels : array-like, shape (n_bags,)
        One label for each bag, matched by position.

    Returns
    -------
    DataFrame, shape (n_instances, 2 + n_features)
        The columns are ``bag`` (the position in `bags`, from 0), ``label``, and the features as
        floats named ``x1``, ``x2`` and so on. It shares no memory with the input.

    See Also
    --------
    to_bags : The reverse.

    Examples
    --------
    >>> from_bags([[[1, 2], [3, 4]], [[5, 6]]], [1, 0])
       bag  label   x1   x2
    0    0      1  1.0  2.0
    1    0      1  3.0  4.0
    2    1      0  5.0  6.0
    """
    listed = read_bags(bags)
    layout = listed.layout
    owner = layout.expand(np.arange(layout.n_bags))
    return long_frame(owner, _labels(labels, layout.n_bags).iloc[owner], numbered(listed.stacked()))


def _labels(labels: Any, n_bags: int) -> pd.Series:
    labels = to_pandas(labels)
    shape = np.shape(labels)
    if shape not in ((n_bags,), (n_bags, 1)):
        raise ValueError(
            f"labels has the shape {shape} for {counted(n_bags, 'bag')}. Give a list with one "
            "label for each bag, not for each instance."
        )
    values = plain(np.asarray(labels)[:, 0] if len(shape) == 2 else labels)
    if any(isinstance(label, bytes) for label in values):
        return pd.Series([v.decode() if isinstance(v, bytes) else v for v in values])
    return values


def to_bags(
    frame: Any,
    *,
    bag: Hashable = "bag",
    label: Hashable | None = "label",
    features: Iterable[Hashable] | None = None,
) -> tuple[list[Array], Array | None]:
    """Split a frame with a row for each instance into a list of bags and their labels.

    Parameters
    ----------
    frame : DataFrame, shape (n_instances, n_columns)
        A bag's rows need not be adjacent.
    bag : column name, default "bag"
        The bag ids.
    label : column name or None, default "label"
        The bag's label, on all or some of its rows. None is for data without labels.
    features : list of column names, optional
        Numeric columns, in the order wanted. By default all but `bag` and `label`.

    Returns
    -------
    bags : list of n_bags float arrays, each of shape (n_instances_in_bag, n_features)
        Copies, in order of first appearance, which is that of ``frame[bag].unique()``.
    labels : ndarray of shape (n_bags,), or None if `label` is None
        One label for each bag.

    See Also
    --------
    from_bags : The reverse.
    """
    frame = to_pandas(frame)
    if not isinstance(frame, pd.DataFrame | Mapping):
        raise TypeError(
            f"frame must be a DataFrame with a row for each instance, not {type(frame).__name__}."
        )
    frame = as_frame(frame)
    ids = column(frame, bag, "bag=")
    labels = None if label is None else plain(column(frame, label, "label="))
    if features is None:
        features = [name for name in frame.columns if name not in (bag, label)]
    names = [features] if isinstance(features, str) else list(features)
    if not names or not len(frame):
        raise ValueError(
            f"The data have {counted(len(frame), 'instance')} and "
            f"{counted(len(names), 'feature')}. Give at least one of each."
        )
    matrix = np.column_stack([_feature(frame, name) for name in names])
    grouping = group(ids)
    check_ids(factorize_ids(grouping.ids.to_series())[1], "bags")
    bags = np.split(grouping.grouped(matrix), grouping.layout.bounds[1:-1])
    return bags, None if labels is None else np.array(grouping.one_per_bag(labels, "labels"))


def _feature(frame: pd.DataFrame, name: Any) -> Array:
    values = column(frame, name, "features=")
    if isinstance(values.dtype, pd.CategoricalDtype):
        raise ValueError(
            f"Column {name!r} is categorical, and an array holds numbers only. Code it with "
            "pandas.get_dummies, or leave it out of features=."
        )
    return numeric(values, name)
