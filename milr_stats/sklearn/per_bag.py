"""What `fit` takes with a value for each bag, beside the label: covariates, groups and weights."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.utils.validation import column_or_1d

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
            raise ValueError(
                "The fit had covariates; pass covariates=, with a row for each bag. scikit-learn's "
                "tools pass none when they predict, so there let each bag carry its own: "
                "X = list(zip(bags, covariates.to_dict('records')))."
            )
        values = _table(given, n_bags, self.names)[0]
        if values.shape[1] != len(self.mean):
            raise ValueError(
                f"covariates has {values.shape[1]} columns, but the fit had {len(self.mean)}."
            )
        return (values - self.mean) * self.scale


def check_same_order(**given: Any) -> None:
    """Refuse pandas objects whose indexes disagree on the order of the bags.

    A list of bags has no index, so nothing says which of the two orders is theirs. Within a fold
    the indexes merely overlap.
    """
    indexed = {k: v.index for k, v in given.items() if isinstance(v, pd.Series | pd.DataFrame)}
    for (name, index), (other_name, other) in combinations(indexed.items(), 2):
        ours, theirs = index.tolist(), other.tolist()
        if len(ours) != len(theirs) or index.equals(other) or set(ours).isdisjoint(theirs):
            continue
        if (at := next((at for at, id_ in enumerate(ours) if id_ != theirs[at]), None)) is not None:
            raise ValueError(
                f"{name} and {other_name} list the bags in different orders: bag {at} has the "
                f"index {ours[at]!r} in one and {theirs[at]!r} in the other. Put both in the order "
                f"of the bags, as with {other_name}.loc[{name}.index]; if they are in it already, "
                "use reset_index(drop=True) on both."
            )


def unpaired(X: Any, covariates: Any) -> tuple[Any, Any]:
    """Return the bags and their covariates, which X may hold as pairs (bag, covariates)."""
    if not isinstance(X, list | tuple | Iterator | pd.Series):
        return X, covariates
    items = list(X)
    # A bag may be a tuple of two rows, but a row has one dimension.
    paired = [isinstance(i, tuple | list) and len(i) == 2 and np.ndim(i[0]) == 2 for i in items]
    if not any(paired):
        return items, covariates
    if not all(paired):
        raise ValueError(
            f"Bag {paired.index(True)} comes with covariates and bag {paired.index(False)} without."
            " Make every bag a pair (instances, covariates), or none."
        )
    if covariates is not None:
        raise ValueError("The bags carry their covariates already; leave covariates= out.")
    bags, rows = zip(*items, strict=True)
    named = [isinstance(row, Mapping | pd.Series) for row in rows]
    if all(named):
        return bags, pd.DataFrame([dict(row) for row in rows])
    rows = tuple(np.ravel(np.asarray(row, dtype=object)) for row in rows)
    if odd := [at for at, row in enumerate(rows) if named[at] or len(row) != len(rows[0])]:
        raise ValueError(
            f"The covariates of bag {odd[0]} are not of the same form as the others'. Give each "
            "bag a dict with the same names, or a row of the same length."
        )
    return bags, np.array(rows)


def bag_weights(sample_weight: Any, y: Array, n_bags: int) -> Array:
    """Return a weight for each bag, having checked that `y` too has a value for each."""
    weights = np.ones(len(y)) if sample_weight is None else np.asarray(sample_weight, float)
    weights = np.full(len(y), weights) if weights.ndim == 0 else column_or_1d(weights)
    for name, values in (("y", y), ("sample_weight", weights)):
        if len(values) != n_bags:
            raise ValueError(f"{name} has {len(values)} values for {n_bags} bags; give one a bag.")
    if not (np.isfinite(weights) & (weights >= 0)).all() or not weights.any():
        raise ValueError("Weights must be finite and not negative, and not all zero.")
    return weights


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
    column = column.convert_dtypes() if column.dtype == object else column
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
