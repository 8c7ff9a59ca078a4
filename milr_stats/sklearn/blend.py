"""A fitted blend: a weighted mean of pooled predictors, with only what prediction needs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from milr_stats._records import Record
from milr_stats._support import Array
from milr_stats.frames.bags.layout import Layout
from milr_stats.likelihood.engine.kernel import InducingPoints
from milr_stats.likelihood.engine.products import Matrix, dense, row_products
from milr_stats.likelihood.pooling import Rule
from milr_stats.sklearn.lowest import Lowest
from milr_stats.sklearn.views import Compression, View

# Rows whose distances to the inducing points are held at once.
_CHUNK_ROWS = 4096


class Member(NamedTuple):
    """One ridge fit. `coefficients` is (K, n): of the view's columns, then any covariates.

    Under `Attention` one more row, here and in a `Group`, gives the instances' scores. A Cox fit
    has the bags' risks from the folds that `held_out` each.
    """

    view: View
    rule: Rule
    alpha: float
    loss: float
    weight: float
    coefficients: Array
    held_out: Array | None = None


@dataclass(frozen=True, eq=False)
class Group(Record, tag="sklearn.Group"):
    """The members that share a view and a rule.

    `coefficients` is (n_members, K, 1 + n_inputs), intercept first. The inputs are the columns,
    perhaps `compressed`, or with a `length_scale` the kernel's value at each inducing point.
    `on_covariates` is (n_members, K, n_covariates).
    """

    compressed: bool
    length_scale: float | None
    rule: Rule
    weights: Array
    coefficients: Array
    on_covariates: Array | None = None

    @classmethod
    def of(cls, members: Sequence[Member]) -> Group:
        view, rule = members[0].view, members[0].rule
        weights = np.array([member.weight for member in members])
        coefficients = np.array([member.coefficients for member in members])
        if rule.linear:
            # Pooling commutes with the mean, so one set of coefficients does for all.
            coefficients = np.average(coefficients, axis=0, weights=weights)[None]
            weights = weights.sum(keepdims=True)
        length_scale = None if view.kernel is None else float(view.kernel.length_scale)
        rest = coefficients[..., 1 + view.n_features :]
        parts = view.on_inputs(coefficients), rest if rest.size else None
        return cls(view.compression is not None, length_scale, rule, weights, *parts)

    def predictors(self, inputs: Matrix) -> Array:
        """Return each member's instance predictors, shape (n_members, K, n_rows)."""
        flat = self.coefficients.reshape(-1, self.coefficients.shape[-1])
        found = flat[:, :1] + row_products(flat[:, 1:], inputs)
        return found.reshape(*self.coefficients.shape[:2], -1)


@dataclass(frozen=True, eq=False)
class Blend(Record, tag="sklearn.Blend"):
    """Groups of members, with the `compression` and `inducing` points that any of them use."""

    groups: list[Group]
    compression: Compression | None
    inducing: InducingPoints | None

    @classmethod
    def of(cls, members: Sequence[Member]) -> Blend:
        alike = defaultdict(list)
        for member in members:
            alike[member.view, member.rule].append(member)
        views = [view for view, _ in alike]
        return cls(
            [Group.of(group) for group in alike.values()],
            next((view.compression for view in views if view.compression), None),
            next((view.kernel.inducing for view in views if view.kernel), None),
        )

    def predict(
        self, rows: Matrix, layout: Layout, covariates: Array | None = None, pooled: bool = True
    ) -> Array:
        """Return the predictors (K, n) of the bags, or else of their instances."""
        total = np.zeros(())
        for weight, rule, found in self._members(rows, layout, covariates):
            total = total + weight * (rule.pool(found, layout).logits if pooled else found)
        return total

    def shares(
        self, rows: Matrix, layout: Layout, covariates: Array | None, level: Array | float
    ) -> Array:
        """Return each instance's share of its bag: the members' shares, under their weights.

        With a predictor for each class, it is the share in the case for the predicted class. A
        minimum can only speak against a class, so there it is the share against the runner-up.
        """
        members = list(self._members(rows, layout, covariates))
        pooled = sum(weight * rule.values(found, layout) for weight, rule, found in members)
        ranked = layout.expand(np.argsort(-pooled - np.reshape(level, (-1, 1)), axis=0)[:2])
        total = np.zeros(layout.n_rows)
        for weight, rule, found in members:
            classes = ranked[-1:] if isinstance(rule, Lowest) else ranked[:1]
            evidence = np.take_along_axis(rule.evidence(found), classes, axis=0)[0]
            total += weight * layout.softmax(evidence)[1]
        return total

    def _members(
        self, rows: Matrix, layout: Layout, covariates: Array | None
    ) -> Iterator[tuple[float, Rule, Array]]:
        """Yield each member's weight, its rule, and its instances' predictors (K, n_rows)."""
        chunks = [
            list(self._predictors(rows[first : first + _CHUNK_ROWS]))
            for first in range(0, rows.shape[0], _CHUNK_ROWS)
        ]
        for group, parts in zip(self.groups, zip(*chunks, strict=True), strict=True):
            members = np.concatenate(parts, axis=-1)
            if covariates is not None:
                members += layout.expand(group.on_covariates @ covariates.T)
            for weight, found in zip(group.weights, members, strict=True):
                if group.rule.has_design:
                    yield weight, group.rule.at(found[-1:]), found[:-1]
                else:
                    yield weight, group.rule, found

    def _predictors(self, rows: Matrix) -> Iterator[Array]:
        compressed = rows if self.compression is None else self.compression(rows)
        if (inducing := self.inducing) is not None:
            scaled = (dense(compressed) - inducing.centre) * inducing.inverse_sd
            distances = inducing.squared_distances(scaled)
        for group in self.groups:
            if group.length_scale is None:
                yield group.predictors(compressed if group.compressed else rows)
            else:
                yield group.predictors(np.exp(distances / (-2 * group.length_scale**2)))
