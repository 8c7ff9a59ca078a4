"""One block's log-likelihood and derivatives: logit space first, the design last."""

from __future__ import annotations

from enum import IntEnum
from itertools import combinations_with_replacement
from typing import Any

import numpy as np

from milr_stats._support import Array
from milr_stats.engine.blocks import Block
from milr_stats.engine.products import (
    Matrix,
    bag_sums,
    column_products,
    cross_product,
    dense,
    scale_rows,
    side_by_side,
)
from milr_stats.families.outcome import LabelTerms
from milr_stats.pooling import Geometric, Rule


class Level(IntEnum):
    """How much to compute. Each level includes those below it."""

    VALUE = 0
    SCORE = 1
    EXPECTED = 2
    OBSERVED = 3


class BlockState:
    """A block at given coefficients, shape (K, n_columns). Flat vectors go class by class."""

    def __init__(self, block: Block, rule: Rule, coefficients: Array) -> None:
        self.layout, self.outcome = block.layout, block.outcome
        self.design = block.design()
        self.n_logits, self.n_columns = coefficients.shape
        self.instance_logits = block.logits(self.design, coefficients)
        # Every rule is the identity on a single instance, and this one is the cheapest.
        rule = Geometric() if self.layout.singletons else rule
        self.pooled = rule.pool(self.instance_logits, self.layout)
        self.coupled = self.pooled.slopes.ndim == 3
        # Not cached_property: in Python 3.11 that takes one lock for all threads.
        self._terms: LabelTerms | None = None
        self._jacobians: list[Matrix] = [self.design] * self.n_logits * self.layout.singletons

    @property
    def terms(self) -> LabelTerms:
        self._terms = self._terms or self.outcome.terms(self.pooled.logits)
        return self._terms

    @property
    def jacobians(self) -> list[Matrix]:
        """For each bag logit, its slopes in the coefficients of `span`: a row a bag."""
        self._jacobians = self._jacobians or self.bag_sums(self.pooled.slopes)
        return self._jacobians

    def span(self, logit: int) -> slice:
        """Return the coefficients on which a bag logit depends."""
        return slice(None) if self.coupled else self._own(logit)

    def _own(self, logit: int) -> slice:
        return slice(logit * self.n_columns, (logit + 1) * self.n_columns)

    def bag_sums(self, weights: Array) -> list[Matrix]:
        """Sum rows within bags, under weights that have the shape of the slopes."""
        if self.coupled:
            sums = [[bag_sums(self.design, self.layout, w) for w in row] for row in weights]
            return [side_by_side(row) for row in sums]
        return [bag_sums(self.design, self.layout, row) for row in weights]

    def combined(self, multipliers: Array) -> Matrix:
        """Return the gradient of Σ_c multipliers_c s_c for each bag, shape (n_bags, n_params)."""
        parts = [scale_rows(*pair) for pair in zip(self.jacobians, multipliers, strict=True)]
        return sum(parts[1:], parts[0]) if self.coupled else side_by_side(parts)

    def covariances(self, cov: Array) -> Array:
        """Return the delta-method covariance of each bag's logits, shape (n_bags, K, K)."""
        out = np.empty((self.layout.n_bags, self.n_logits, self.n_logits))
        jacobians = [dense(jacobian) for jacobian in self.jacobians]
        for c, d in combinations_with_replacement(range(self.n_logits), 2):
            spread = jacobians[c] @ cov[self.span(c), self.span(d)]
            out[:, c, d] = out[:, d, c] = np.einsum("ik,ik->i", spread, jacobians[d])
        return out

    def gradient(self, multipliers: Array) -> Array:
        """Return the gradient of Σ_i Σ_c multipliers_ci s_ci without forming the Jacobians."""
        on_rows, slopes = self.layout.expand(multipliers), self.pooled.slopes
        pulls = np.einsum("cj,cdj->dj", on_rows, slopes) if self.coupled else on_rows * slopes
        return column_products(pulls, self.design).ravel()

    def totals(self, level: Level) -> tuple[Any, ...]:
        """Return the log-likelihood, score, expected and observed information, or None."""
        weights = self.outcome.weights
        value = self.terms.loglike @ weights
        if level == Level.VALUE:
            return value, None, None, None
        residuals = self.terms.residual * weights
        if level == Level.SCORE:
            return value, self.gradient(residuals), None, None
        score = np.zeros(self.n_logits * self.n_columns)
        for c, jacobian in enumerate(self.jacobians):
            score[self.span(c)] += residuals[c] @ jacobian
        expected = self._outer_products(self.terms.weight * weights)
        if self.n_logits > 1:
            expected -= cross_product(self.combined(self.terms.weight), weights)
        observed = expected - self._bend(residuals) if level == Level.OBSERVED else None
        return value, score, expected, observed

    def _outer_products(self, weights: Array | None) -> Array:
        total = np.zeros((self.n_logits * self.n_columns,) * 2)
        if weights is not None:
            for c, jacobian in enumerate(self.jacobians):
                total[self.span(c), self.span(c)] += cross_product(jacobian, weights[c])
        return total

    def _bend(self, residuals: Array) -> Array:
        """Return the part of the Hessian that has mean zero."""
        instance, bag, cross = self.pooled.curvature(residuals)
        if self.terms.excess is not None:
            bag = (0 if bag is None else bag) - self.terms.excess * self.outcome.weights
        total = self._outer_products(bag)
        if cross is not None:
            for c, sums in enumerate(self.bag_sums(cross)):
                half = dense(self.jacobians[c].T @ sums)
                total[self.span(c), self.span(c)] += half + half.T
        if instance is not None and self.coupled:
            for c, d in combinations_with_replacement(range(self.n_logits), 2):
                part = cross_product(self.design, instance[c, d])
                total[self._own(c), self._own(d)] += part
                if c != d:
                    total[self._own(d), self._own(c)] += part
        elif instance is not None:
            for c, row in enumerate(instance):
                total[self._own(c), self._own(c)] += cross_product(self.design, row)
        return total
