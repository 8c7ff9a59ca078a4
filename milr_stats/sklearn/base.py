"""What the estimators share: reading bags, tuning a blend, scoring with it, and being saved."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, column_or_1d
from statsmodels.tools.sm_exceptions import ConvergenceWarning

from milr_stats._records import Record
from milr_stats._support import Array, check_choice, generator, warn
from milr_stats.fitting.solvers.newton import newton
from milr_stats.fitting.solvers.objective import Objective
from milr_stats.frames.bags.layout import Layout
from milr_stats.frames.bags.lists import BagList, read_bags
from milr_stats.likelihood.engine.blocks import Block
from milr_stats.likelihood.engine.derivatives import Level
from milr_stats.likelihood.engine.kernel import check_inducing
from milr_stats.likelihood.engine.likelihood import Likelihood
from milr_stats.likelihood.engine.products import Matrix
from milr_stats.likelihood.families import Outcome
from milr_stats.likelihood.penalties.term import Ridge
from milr_stats.likelihood.pooling import Geometric, Rule
from milr_stats.likelihood.pooling.rule import check_rule
from milr_stats.saving.files import Estimator, sealed
from milr_stats.sklearn.blend import Blend, Member
from milr_stats.sklearn.folds import Folds
from milr_stats.sklearn.per_bag import (
    Covariates,
    bag_weights,
    check_same_order,
    group_codes,
    unpaired,
)
from milr_stats.sklearn.search import Candidates, broken_promise, fit_members
from milr_stats.sklearn.thinning import Thinned
from milr_stats.sklearn.views import View, learn_views

# Features with a smaller share of non-zeros are treated as text is.
_SPARSE_SHARE = 0.1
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
    level: Array | float = 0.0
    covariates: Covariates | None = None

    @classmethod
    def of(cls, members: list[Member], columns: Any, sparse: bool, link: Any) -> Learnt:
        rows = [
            (m.view.name, m.rule, float(m.alpha), float(m.loss), float(m.weight)) for m in members
        ]
        return cls(Blend.of(members), rows, columns, sparse, link)

    def predictors(self, bags: BagList, covariates: Array | None, pooled: bool = True) -> Array:
        """Return those of the bags or of their instances, shape (K, n)."""
        found = [self.blend.predict(*run, pooled) for run in self._in_runs(bags, covariates)]
        return np.hstack(found) + np.reshape(self.level, (-1, 1))

    def shares(self, bags: BagList, covariates: Array | None) -> Array:
        """Return each instance's share of its bag, shape (n_rows,)."""
        runs = self._in_runs(bags, covariates)
        return np.concatenate([self.blend.shares(*run, self.level) for run in runs])

    def _in_runs(
        self, bags: BagList, covariates: Array | None
    ) -> Iterator[tuple[Matrix, Layout, Array | None]]:
        filled = np.cumsum([_values(matrix).size for matrix in bags.matrices])
        cuts = np.flatnonzero(np.diff(filled // _RUN_CELLS)) + 1
        for first, last in pairwise([0, *cuts, len(filled)]):
            some = BagList(bags.matrices[first:last])
            own = None if covariates is None else covariates[first:last]
            yield some.stacked(self.sparse), some.layout, own

    def __reduce__(self) -> tuple[Any, ...]:
        return sealed(self)


class BagEstimator(Estimator, BaseEstimator):
    """Base of the estimators, each of which has the options below."""

    progress: bool | None = None
    _learnt: Learnt

    # Under metadata routing these arrive unasked, as groups do at a splitter.
    __metadata_request__fit: ClassVar = {"covariates": True, "groups": True}
    __metadata_request__predict: ClassVar = {"covariates": True}
    __metadata_request__score: ClassVar = {"covariates": True}

    def __init__(
        self,
        kernel: str = "auto",
        *,
        pooling: Rule | None = None,
        n_inducing: int = 400,
        random_state: Any = None,
        progress: bool | None = None,
    ) -> None:
        self.kernel = kernel
        self.pooling = pooling
        self.n_inducing = n_inducing
        self.random_state = random_state
        self.progress = progress

    @property
    def members_(self) -> pd.DataFrame:
        check_is_fitted(self, "_learnt")
        names = ["kernel", "pooling", "alpha", "cv_loss", "weight"]
        table = pd.DataFrame(self._learnt.members, columns=names)
        return table.sort_values("cv_loss", ignore_index=True)

    def instance_weights(self, X: Any, covariates: Any = None) -> list[Array]:
        """Return, for each bag, how much each of its instances counted. They add up to one.

        Each member shares a bag out by its rule: equally under the mean, by its weights under
        `Attention`, and mostly to the extreme instances under a smooth maximum or minimum. The
        shares are averaged under the members' weights. Where every class has key instances of its
        own, they are the shares in the case for the predicted class.

        A weight does not say in which direction the instance counted; `instance_scores` does.
        """
        bags, covariates = self._read_new(X, covariates)
        return np.split(self._learnt.shares(bags, covariates), bags.layout.bounds[1:-1])

    def _read(
        self, X: Any, covariates: Any, y: Any, sample_weight: Any
    ) -> tuple[BagList, Any, Array, Array]:
        """Check the options and the training data; return bags, covariates, y and weights."""
        check_choice("kernel", self.kernel, ("auto", "linear", "rbf"))
        if self.pooling is not None:
            check_rule(self.pooling)
            if self.pooling.extras:
                raise ValueError(
                    f"Give p a number in {self.pooling!r}, or leave pooling to be tuned."
                )
            if getattr(self.pooling, "formula", None) is not None:
                raise ValueError("The estimators read no formula; use Attention() without one.")
        X, covariates = unpaired(X, covariates)
        bags, y = _finite(read_bags(X, reorder=True)), column_or_1d(y)
        return bags, covariates, y, bag_weights(sample_weight, y, len(bags.matrices))

    def _learn(
        self,
        bags: BagList,
        outcome: Outcome,
        grid: Candidates,
        link: Any,
        covariates: Any,
        groups: Any,
    ) -> tuple[list[Member], Array]:
        """Tune and keep a blend. Return its members, and the bags' predictors (K, n_bags)."""
        reader = None if covariates is None else Covariates.of(covariates, outcome.weights)
        covariates = None if reader is None else reader(covariates, len(bags.matrices))
        groups = None if groups is None else group_codes(groups, outcome.weights)
        rng = generator(self.random_state)
        filled = sum(np.count_nonzero(_values(matrix)) for matrix in bags.matrices)
        is_sparse = bool(filled < _SPARSE_SHARE * bags.layout.n_rows * bags.n_features)
        few = Thinned.few(bags, rng)
        if self.pooling is not None:
            grid.family.under(self.pooling)
            sharp = not (self.pooling.linear or self.pooling.has_design)
            grid = grid._replace(rules=[self.pooling], tail_rules=[self.pooling] * sharp)
        elif is_sparse and grid.family.categorical:
            # Where the telling features are rare, the mean row is a noisy guide to the good fits.
            grid = grid._replace(rules=[rule for rule in grid.rules if not rule.linear])
        elif not few.is_whole:
            grid = grid._replace(rules=grid.sampled_rules or grid.rules)
        # With more classes or rows, attention would add half to the time.
        cheap = few.is_whole and not is_sparse and grid.family.n_logits <= 2
        grid = grid._replace(attends=cheap and self.pooling is None)
        check_inducing(self.n_inducing, 0 if self.kernel == "linear" else few.layout.n_rows)
        rows = few.rows(is_sparse)
        first, *others = learn_views(rows, few.layout, self.kernel, self.n_inducing, rng)

        def block(view: View, part: Thinned) -> Block:
            if part is few:
                features = few.with_covariates(view.features(rows), covariates)
            else:
                features = part.features(view, is_sparse, covariates)
            return Block(features, part.layout, outcome)

        # One linear view can afford far more rows, and their mean can afford them all.
        enlarged = not few.is_whole and first.kernel is None
        blocks = {first: block(first, Thinned.many(bags, rng) if enlarged else few)}
        blocks |= {view: block(view, few) for view in others}
        means = {first: block(first, few.means())} if enlarged and not first.compression else {}
        progress = not few.is_whole if self.progress is None else self.progress
        folds = Folds.of(grid.family, outcome, groups, rng)
        members = fit_members(blocks, means, grid, folds, progress)
        learnt = replace(Learnt.of(members, bags.columns, is_sparse, link), covariates=reader)
        predictors = learnt.predictors(bags, covariates)
        level, loss = _levelled(predictors, folds, few.is_whole)
        if message := broken_promise(members, loss, folds):
            warn(message, ConvergenceWarning)
        self._learnt, self.n_features_in_ = replace(learnt, level=level), bags.n_features
        return members, predictors + np.reshape(level, (-1, 1))

    def _predictors(self, X: Any, covariates: Any, pooled: bool) -> tuple[Array, Array]:
        """Return the predictors of bags or instances, (K, n), and where each bag's rows end."""
        bags, covariates = self._read_new(X, covariates)
        return self._learnt.predictors(bags, covariates, pooled), bags.layout.bounds[1:-1]

    def _read_new(self, X: Any, covariates: Any) -> tuple[BagList, Array | None]:
        check_is_fitted(self, "_learnt")
        check_same_order(X=X, covariates=covariates)
        learnt, (X, covariates) = self._learnt, unpaired(X, covariates)
        bags = _finite(read_bags(X, learnt.columns, reorder=True))
        if bags.n_features != self.n_features_in_:
            raise ValueError(
                f"X has {bags.n_features} features, but the fit had {self.n_features_in_}."
            )
        if learnt.covariates is not None:
            covariates = learnt.covariates(covariates, len(bags.matrices))
        elif covariates is not None:
            raise ValueError("The fit had no covariates; leave them out, or pass them to fit too.")
        return bags, covariates


def _levelled(predictors: Array, folds: Folds, saw_every_row: bool) -> tuple[Array | float, float]:
    """Return the constant to add to the training bags' predictors, and their mean loss then."""
    family, outcome = folds.family, folds.outcome
    if not family.takes_intercept:
        return -np.average(predictors, 1, outcome.weights), folds.partial_loss(predictors)
    ones = np.ones((len(outcome.labels), 1))
    block = Block(ones, Layout(np.ones(len(ones), np.intp)), outcome, predictors)
    likelihood, theta = Likelihood.in_memory(block, Geometric(), family), np.zeros(family.n_logits)
    level: Array | float = 0.0
    if not saw_every_row:
        # Whole bags have higher maxima than their samples. The penalty keeps the level finite
        # where the training bags are separated.
        theta = newton(Objective(likelihood, [Ridge(np.full(len(theta), 0.1))]), theta).theta
        level = likelihood.parameters.to_params(theta)
    return level, -likelihood.evaluate(theta, Level.VALUE).value / outcome.weights.sum()


def _values(matrix: Any) -> Array:
    return matrix.data if sparse.issparse(matrix) else matrix


def _finite(bags: BagList) -> BagList:
    for at, matrix in enumerate(bags.matrices):
        if not np.isfinite(_values(matrix)).all():
            raise ValueError(
                f"Bag {at} has a missing or infinite value; fill it in or drop its row."
            )
    return bags
