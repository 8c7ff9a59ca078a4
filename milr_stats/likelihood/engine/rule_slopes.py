"""Derivatives of the bag logits in a rule's own m parameters: one number, or a design's."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from milr_stats._support import Array
from milr_stats.frames.bags.layout import Layout
from milr_stats.likelihood.engine.predictors import Designs
from milr_stats.likelihood.engine.products import (
    Matrix,
    bag_sums,
    column_products,
    cross_product,
    dense,
    scale_rows,
)
from milr_stats.likelihood.pooling.rule import ExtraSlopes


@dataclass(eq=False)
class OfNumber:
    """For a parameter such as p. Multipliers r have a row for each of the K bag logits."""

    extra: ExtraSlopes
    designs: Designs
    layout: Layout

    def by_bag(self) -> Array:
        """Return each bag logit's slopes, shape (K, n_bags, m)."""
        return np.moveaxis(self.extra.slope, 0, -1)

    def totals(self, multipliers: Array, on_logits: Array) -> tuple[Array, Array]:
        """Return the gradient of Σ r s in the coefficients, from `on_logits`, and in its own."""
        own = (multipliers * self.extra.slope).sum(axis=(1, 2))
        return column_products(on_logits, self.designs.model), own

    def curvature(self, multipliers: Array, jacobians: list[Matrix]) -> tuple[Array, Array]:
        """Return the second derivatives of Σ r s: with the coefficients (m, n), and its own."""
        model = self.designs.model
        mixed = np.zeros((len(self.extra.slope), len(multipliers) * model.shape[1]))
        for row, cross in zip(mixed, self.extra.cross, strict=False):
            row[:] = column_products(self.layout.expand(multipliers) * cross, model).ravel()
        return mixed, np.diag((multipliers * self.extra.bend).sum(axis=(1, 2)))


@dataclass(eq=False)
class OfDesign(OfNumber):
    """For weights a = softmax(Z γ). With g = a (η − s), and bars for sums under a within a bag:

    ∂s/∂γ = G = Σ g z,  ∂²s/∂γ∂w = Σ a z xᵀ − z̄ x̄ᵀ,  ∂²s/∂γ² = Σ g z zᵀ − G z̄ᵀ − z̄ Gᵀ.
    """

    _by_bag: Array | None = None

    def _sums(self, weights: Array) -> Array:
        return dense(bag_sums(self.designs.rule, self.layout, weights)[:, self.designs.columns])

    def by_bag(self) -> Array:
        if self._by_bag is None:
            self._by_bag = np.array([self._sums(row) for row in self.extra.slope])
        return self._by_bag

    def totals(self, multipliers: Array, on_logits: Array) -> tuple[Array, Array]:
        on_scores = (self.layout.expand(multipliers) * self.extra.slope).sum(axis=0, keepdims=True)
        return self.designs.totals(on_logits, on_scores)

    def curvature(self, multipliers: Array, jacobians: list[Matrix]) -> tuple[Array, Array]:
        model, rows, columns = self.designs
        on_rows, (weights,) = self.layout.expand(multipliers), self.extra.cross
        means = self._sums(weights)
        if isinstance(rows, np.ndarray):
            # Centred on z̄ first, or an extreme value's square would round the rest away.
            rows = rows[:, columns] - means.repeat(self.layout.sizes, axis=0)
            means, columns = 0 * means, slice(None)
        mixed = [
            dense(scale_rows(rows, pull * weights).T @ model)[columns] - (means.T * r) @ dense(bar)
            for pull, r, bar in zip(on_rows, multipliers, jacobians, strict=True)
        ]
        own = cross_product(rows, (on_rows * self.extra.slope).sum(axis=0))[columns][:, columns]
        half = np.einsum("ci,cim->mi", multipliers, self.by_bag()) @ means
        return np.hstack(mixed), own - half - half.T
