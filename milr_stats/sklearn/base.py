"""What the estimators share: reading bags, tuning a blend, scoring with it, and being saved."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, column_or_1d

from milr_stats._bag_lists import BagList, read_bags
from milr_stats._records import Record
from milr_stats._support import Array, check_choice, generator
from milr_stats.engine.blocks import Block
from milr_stats.engine.kernel import check_inducing
from milr_stats.families import Family, Outcome
from milr_stats.pooling import Rule
from milr_stats.saving.files import Estimator, sealed
from milr_stats.sklearn.blend import Blend, Member
from milr_stats.sklearn.search import RULES, SPARSE_RULES, fit_members
from milr_stats.sklearn.views import learn_views

# Features with a smaller share of non-zeros are treated as text is.
_SPARSE = 0.1
# Prediction copies runs of whole bags with about this many values: 32 MB.
_RUN_CELLS = 4_000_000


@dataclass(frozen=True, eq=False)
class Learnt(Record, tag="sklearn.Learnt"):
    """All that a fit leaves. `link` is the estimator's own note of how to read the predictors."""

    blend: Blend
    members: list[tuple[str, Rule, float, float, float]]
    columns: list[Any] | None
    sparse: bool
    link: Any

    @classmethod
    def of(cls, members: list[Member], columns: Any, sparse: bool, link: Any) -> Learnt:
        rows = [
            (m.view.name, m.rule, float(m.alpha), float(m.loss), float(m.weight)) for m in members
        ]
        return cls(Blend.of(members), rows, columns, sparse, link)

    def __reduce__(self) -> tuple[Any, ...]:
        return sealed(self)


class BagEstimator(Estimator, BaseEstimator):
    """Base of the estimators, each of which has the four options below."""

    kernel: str
    pooling: Rule | None
    n_inducing: int
    random_state: Any
    _learnt: Learnt

    @property
    def members_(self) -> pd.DataFrame:
        check_is_fitted(self, "_learnt")
        names = ["kernel", "pooling", "alpha", "cv_loss", "weight"]
        table = pd.DataFrame(self._learnt.members, columns=names)
        return table.sort_values("cv_loss", ignore_index=True)

    def _read(self, X: Any, y: Any, sample_weight: Any) -> tuple[BagList, Array, Array]:
        """Check the options and the training data; return bags, outcomes and weights."""
        check_choice("kernel", self.kernel, ("auto", "linear", "rbf"))
        bags = _finite(read_bags(X, reorder=True))
        layout = bags.layout
        check_inducing(self.n_inducing, 0 if self.kernel == "linear" else layout.n_rows)
        y = column_or_1d(y)
        weights = np.ones(len(y)) if sample_weight is None else np.asarray(sample_weight, float)
        weights = np.full(len(y), weights) if weights.ndim == 0 else column_or_1d(weights)
        for name, values in (("y", y), ("sample_weight", weights)):
            if len(values) != layout.n_bags:
                raise ValueError(
                    f"{name} has {len(values)} values for {layout.n_bags} bags; give one a bag."
                )
        if not (np.isfinite(weights) & (weights >= 0)).all() or not weights.any():
            raise ValueError("Weights must be finite and not negative, and not all zero.")
        return bags, y, weights

    def _learn(self, bags: BagList, outcome: Outcome, family: Family, link: Any) -> None:
        layout, rng = bags.layout, generator(self.random_state)
        filled = sum(np.count_nonzero(_values(matrix)) for matrix in bags.matrices)
        is_sparse = bool(filled < _SPARSE * layout.n_rows * bags.n_features)
        rows = bags.stacked(is_sparse)
        views = learn_views(rows, layout, self.kernel, self.n_inducing, rng)
        rules = [self.pooling] if self.pooling else SPARSE_RULES if is_sparse else RULES
        members = fit_members(Block(rows, layout, outcome), family, views, rules, rng)
        self._learnt = Learnt.of(members, bags.columns, is_sparse, link)
        self.n_features_in_ = bags.n_features

    def _predictors(self, X: Any, pooled: bool) -> tuple[Array, Array]:
        """Return the predictors of bags or instances, (K, n), and where each bag's rows end."""
        check_is_fitted(self, "_learnt")
        learnt = self._learnt
        bags = _finite(read_bags(X, learnt.columns, reorder=True))
        if bags.n_features != self.n_features_in_:
            raise ValueError(
                f"X has {bags.n_features} features, but the fit had {self.n_features_in_}."
            )
        found = [
            learnt.blend.predict(run.stacked(learnt.sparse), run.layout if pooled else None)
            for run in _runs(bags)
        ]
        return np.hstack(found), bags.layout.bounds[1:-1]


def _values(matrix: Any) -> Array:
    return matrix.data if sparse.issparse(matrix) else matrix


def _finite(bags: BagList) -> BagList:
    for at, matrix in enumerate(bags.matrices):
        if not np.isfinite(_values(matrix)).all():
            raise ValueError(
                f"Bag {at} has a missing or infinite value; fill it in or drop its row."
            )
    return bags


def _runs(bags: BagList) -> Iterator[BagList]:
    filled = np.cumsum([_values(matrix).size for matrix in bags.matrices])
    cuts = np.flatnonzero(np.diff(filled // _RUN_CELLS)) + 1
    for first, last in pairwise([0, *cuts, len(filled)]):
        yield BagList(bags.matrices[first:last])
