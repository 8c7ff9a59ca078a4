"""The long frame that every reader returns."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from milr_stats._support import MOST_CELLS, Array, counted, listing
from milr_stats.frames.bags.rows import Grouping, number_ids

#: Hashed features reach 2²⁰. Far beyond that, the columns' names alone take gigabytes.
_MOST_FEATURES = 2**20


def check_size(n_rows: int, n_features: int, cause: str) -> None:
    """Refuse a sparse table before it is made dense."""
    if n_features > _MOST_FEATURES or n_rows * n_features > MOST_CELLS:
        raise ValueError(
            f"{cause} makes a dense frame of {counted(n_rows, 'instance')} by {n_features:,} "
            f"features, past the limit of {_MOST_FEATURES:,} features or {MOST_CELLS:,} cells. "
            "Renumber the features that occur, or give the model a SciPy sparse matrix."
        )


def numbered(matrix: Array) -> pd.DataFrame:
    return pd.DataFrame(matrix, columns=[f"x{at + 1}" for at in range(matrix.shape[1])])


def long_frame(ids: Any, labels: Any, features: pd.DataFrame) -> pd.DataFrame:
    """Put each instance's bag and label in front of its features."""
    names = pd.Index(["bag", "label", *features.columns])
    if names.has_duplicates:
        raise ValueError(
            f"the column names {listing(names[names.duplicated()].unique())} would occur twice. "
            "Give each feature a name of its own, other than 'bag' and 'label'."
        )
    labels = pd.Series(labels).reset_index(drop=True)
    if labels.dtype.kind == "f" and (labels.abs() < 2**53).all() and (labels % 1 == 0).all():
        labels = labels.astype(np.int64)
    front = pd.DataFrame({"bag": pd.Series(ids).reset_index(drop=True), "label": labels})
    return pd.concat([front, features.reset_index(drop=True)], axis=1)


def group(ids: pd.Series) -> Grouping:
    codes, distinct = number_ids(ids)
    if (codes < 0).any():
        raise ValueError(
            f"The instance at index {listing(ids.index[codes < 0], 1)} has no bag id. "
            "Give it one, or drop it."
        )
    return Grouping.of(codes, distinct)


def shared_label(ids: pd.Series, labels: pd.Series) -> pd.Series:
    """Return each instance's bag's label, and refuse a bag whose instances disagree."""
    bags = group(ids)
    return bags.one_per_bag(labels, "labels").iloc[bags.codes]


def bag_label(ids: pd.Series, labels: pd.Series) -> pd.Series:
    """Turn instances' labels into their bags'.

    Binary ones give 1 if any is 1, else NaN if any is, else 0. Others must agree.
    """
    if not is_binary(labels):
        return shared_label(ids, labels)
    bags = group(ids)
    positive = bags.layout.max(bags.grouped((labels == 1).to_numpy()))
    unknown = bags.layout.max(bags.grouped(labels.isna().to_numpy()))
    return pd.Series(np.where(positive, 1.0, np.where(unknown, np.nan, 0.0))[bags.codes])


def is_binary(labels: pd.Series) -> bool:
    """Whether the labels are 0/1 or ±1, which say by themselves that 1 is positive."""
    found = set(labels.dropna())
    return found <= {0, 1} or found <= {-1, 1}
