"""What `fit` takes with a value for each bag, beside the label: covariates and groups."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from milr_stats._records import Record
from milr_stats._support import Array, listing
from milr_stats.frames.values import to_pandas

# The covariates' total variance, against one for the features: a penalty that is heavy enough for
# hundreds of those should still let age count.
_VARIANCE = 10


@dataclass(frozen=True, eq=False)
class Covariates(Record, tag="sklearn.Covariates"):
    """How a fit reads its covariates: their `names` if they had any, and their standardisation."""

    names: list[Any] | None
    mean: Array
    scale: Array

    @classmethod
    def of(cls, given: Any, weights: Array) -> Covariates:
        values, names = _table(given, len(weights), None)
        mean = np.average(values, axis=0, weights=weights)
        variance = np.average((values - mean) ** 2, axis=0, weights=weights)
        varies = np.ptp(values[weights > 0], axis=0) > 0
        scale = varies * np.sqrt(_VARIANCE / np.where(varies, varies.sum() * variance, 1))
        return cls(names, mean, scale)

    def __call__(self, given: Any, n_bags: int) -> Array:
        if given is None:
            raise ValueError("The fit had covariates; pass covariates=, with a row for each bag.")
        values = _table(given, n_bags, self.names)[0]
        if values.shape[1] != len(self.mean):
            raise ValueError(
                f"covariates has {values.shape[1]} columns, but the fit had {len(self.mean)}."
            )
        return (values - self.mean) * self.scale


def _table(given: Any, n_bags: int, names: list[Any] | None) -> tuple[Array, list[Any] | None]:
    """Return floats (n_bags, n_covariates), with a frame's columns in the order of `names`."""
    given = given.toarray() if sparse.issparse(given) else to_pandas(given)
    if not 0 < np.ndim(given) < 3 or len(given) != n_bags or not np.size(given):
        raise ValueError(
            f"covariates has the shape {np.shape(given)}; give a row for each of the {n_bags} bags."
        )
    frame = pd.DataFrame(given)
    if isinstance(given, pd.DataFrame):
        names = list(frame.columns) if names is None else names
        if not frame.columns.is_unique or set(frame.columns) != set(names):
            raise ValueError(
                f"covariates has the columns {listing(frame.columns)}; it needs each of "
                f"{listing(dict.fromkeys(names))} once."
            )
        frame = frame[names]
    return np.column_stack([_numbers(column) for _, column in frame.items()]), names


def _numbers(column: pd.Series) -> Array:
    column = column.infer_objects()
    if column.dtype.kind not in "biuf":
        raise ValueError(
            f"The covariate {column.name!r} is not numeric; code it, as with pandas.get_dummies."
        )
    values = column.to_numpy(dtype=float, na_value=np.nan)
    if len(lacking := np.flatnonzero(~np.isfinite(values))):
        raise ValueError(
            f"Bag {lacking[0]} has a missing or infinite covariate {column.name!r}; fill it in or "
            "drop the bag."
        )
    return values


def group_codes(groups: Any, weights: Array) -> Array:
    """Return an integer for each bag's group."""
    ids = np.asarray(groups, dtype=object)
    if ids.shape not in (weights.shape, (len(weights), 1)):
        raise ValueError(
            f"groups has the shape {ids.shape}; give one id for each of the {len(weights)} bags."
        )
    codes = pd.factorize(ids.ravel())[0]
    if codes.min() < 0:
        raise ValueError(f"Bag {codes.argmin()} has no id in groups; give it one of its own.")
    if not np.ptp(codes[weights > 0]):
        raise ValueError(
            "All the bags are in one group, so none can be held out. Leave groups out."
        )
    return codes
