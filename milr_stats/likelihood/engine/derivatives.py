"""One block's log-likelihood and derivatives: logit space first, the design last."""

from __future__ import annotations

from enum import IntEnum
from itertools import combinations_with_replacement
from typing import Any

import numpy as np

from milr_stats._support import Array
from milr_stats.likelihood.engine.blocks import Block
from milr_stats.likelihood.engine.parameters import Values
from milr_stats.likelihood.engine.predictors import Designs, Predictors
from milr_stats.likelihood.engine.products import (
    Matrix,
    bag_sums,
    column_products,
    cross_product,
    dense,
    scale_rows,
    side_by_side,
)
from milr_stats.likelihood.engine.rule_slopes import OfDesign, OfNumber
from milr_stats.likelihood.families.family import Family, Terms
from milr_stats.likelihood.pooling import Geometric, Rule


class Level(IntEnum):
    """How much to compute. Each level includes those below it."""

    VALUE = 0
    SCORE = 1
    EXPECTED = 2
    OBSERVED = 3


class BlockState:
    """A block at given values. Flat vectors are laid out as `Parameters` says.

    The *predictors* of a bag are its K pooled logits, then the family's extras.
    """

    def __init__(self, block: Block, rule: Rule, family: Family, values: Values) -> None:
        self.layout, self.outcome, self.family = block.layout, block.outcome, family
        designs = Designs.of(block, rule)
        self.design, self.extra = designs.model, values.family
        self.n_logits, self.n_columns = values.coefficients.shape
        self.n_params = sum(part.size for part in values)
        end = values.coefficients.size
        self._coefficients, self._extras = slice(end), slice(end, end + len(self.extra))
        self._of_rule = slice(self._extras.stop, self._extras.stop + len(values.rule))
        self.instance_logits, self.rule = Predictors.of(block, rule, family, values, designs)
        # Every rule is the identity on a single instance, and this one is the cheapest.
        alone = self.layout.single_instances
        pooling = Geometric() if alone else self.rule
        self.pooled = family.pool(pooling, self.instance_logits, self.layout)
        kind, extra = OfDesign if rule.has_design else OfNumber, self.pooled.extra
        self._rule_slopes = None if extra is None else kind(extra, designs, self.layout)
        self.coupled = self.pooled.slopes.ndim == 3
        # Not cached_property: in Python 3.11 that takes one lock for all threads.
        self._terms: Terms | None = None
        plain = alone and bool((self.pooled.slopes == 1).all())
        self._jacobians: list[Matrix] = [self.design] * self.n_logits * plain

    @property
    def terms(self) -> Terms:
        self._terms = self._terms or self.family.terms(self.pooled.logits, self.outcome, self.extra)
        return self._terms

    @property
    def jacobians(self) -> list[Matrix]:
        """For each bag logit, its slopes in the coefficients of `span`: a row a bag."""
        self._jacobians = self._jacobians or self.bag_sums(self.pooled.slopes)
        return self._jacobians

    def span(self, logit: int) -> slice:
        """Return the coefficients on which a bag logit depends."""
        return self._coefficients if self.coupled else self._own(logit)

    def _own(self, logit: int) -> slice:
        return slice(logit * self.n_columns, (logit + 1) * self.n_columns)

    def bag_sums(self, weights: Array) -> list[Matrix]:
        """Sum rows within bags, under weights that have the shape of the slopes."""
        if self.coupled:
            sums = [[bag_sums(self.design, self.layout, w) for w in row] for row in weights]
            return [side_by_side(row) for row in sums]
        return [bag_sums(self.design, self.layout, row) for row in weights]

    def _in_extras(self, multipliers: Array) -> Array:
        """Return the part of `combined` that is past the coefficients, transposed."""
        end, own = self._coefficients.stop, multipliers[self.n_logits :]
        slopes = np.zeros((self.n_params - end, self.layout.n_bags))
        slopes[: len(own)] = own
        if self._rule_slopes is not None:
            by_bag, first = self._rule_slopes.by_bag(), self._of_rule.start - end
            on_logits = np.einsum("ci,cim->mi", multipliers[: self.n_logits], by_bag)
            slopes[first : first + len(on_logits)] = on_logits
        return slopes

    def combined(self, multipliers: Array) -> Matrix:
        """Return each bag's gradient of Σ multiplier × predictor, shape (n_bags, n_params).

        Here and below, multipliers that stop after the K logits are zero for the extras.
        """
        parts = [scale_rows(*pair) for pair in zip(self.jacobians, multipliers, strict=False)]
        parts = [sum(parts[1:], parts[0])] if self.coupled else parts
        if self.n_params > self._coefficients.stop:
            parts.append(self._in_extras(multipliers).T)
        return side_by_side(parts)

    def gradient(self, multipliers: Array) -> Array:
        """Return the sum of `combined` over the bags, without forming the Jacobians for it."""
        total, own = np.zeros(self.n_params), multipliers[self.n_logits :]
        total[self._extras.start :][: len(own)] = own.sum(axis=1)
        multipliers, rule = multipliers[: self.n_logits], self._rule_slopes
        if self._jacobians and self._jacobians[0] is not self.design:
            for c, jacobian in enumerate(self._jacobians):
                total[self.span(c)] += multipliers[c] @ jacobian
            if rule is not None:
                total[self._of_rule] = np.einsum("ci,cim->m", multipliers, rule.by_bag())
            return total
        on_rows, slopes = self.layout.expand(multipliers), self.pooled.slopes
        pulls = np.einsum("cj,cdj->dj", on_rows, slopes) if self.coupled else on_rows * slopes
        if rule is None:
            by_class = column_products(pulls, self.design)
        else:
            by_class, total[self._of_rule] = rule.totals(multipliers, pulls)
        total[self._coefficients] = by_class.ravel()
        return total

    def covariances(self, cov: Array) -> Array:
        """Return the delta-method covariance of each bag's predictors, (n_bags, K + E, K + E)."""
        places, ones = np.arange(self.n_params), np.ones((self.layout.n_bags, 1))
        parts = [(dense(rows), places[self.span(c)]) for c, rows in enumerate(self.jacobians)]
        if self._rule_slopes is not None:
            parts = [
                (np.hstack([rows, slopes]), np.append(span, places[self._of_rule]))
                for (rows, span), slopes in zip(parts, self._rule_slopes.by_bag(), strict=True)
            ]
        parts += [(ones, places[[at]]) for at in places[self._extras]]
        out = np.empty((self.layout.n_bags, len(parts), len(parts)))
        for c, d in combinations_with_replacement(range(len(parts)), 2):
            spread = parts[c][0] @ cov[np.ix_(parts[c][1], parts[d][1])]
            out[:, c, d] = out[:, d, c] = np.einsum("ik,ik->i", spread, parts[d][0])
        return out

    def loglikes(self) -> Array:
        return self.terms.loglike

    def unit_weights(self) -> Array:
        return self.outcome.weights

    def scores(self) -> Matrix:
        scores, coupling = self.combined(self.terms.residual), self.terms.coupling
        return scores if coupling is None else dense(scores) + coupling.scores(self._whole())

    def _whole(self) -> Array:
        """Return the slopes of a single bag logit in all the parameters."""
        return dense(self.combined(np.ones((1, self.layout.n_bags))))

    def totals(self, level: Level) -> tuple[Any, ...]:
        """Return the log-likelihood, score, expected and observed information, or None."""
        terms, weights = self.terms, self.outcome.weights
        value = self.outcome.total(terms.loglike)
        if level == Level.VALUE:
            return value, None, None, None
        residuals = terms.residual * weights
        if level == Level.SCORE:
            return value, self.gradient(residuals), None, None
        expected = self._outer_products(terms.weight * weights, with_rule=True)
        if self.n_logits > 1:
            expected -= cross_product(self.combined(terms.weight), weights)
        if terms.coupling is not None:
            expected -= terms.coupling.information(self._whole())
        if terms.extra is not None:
            expected += self._of_extras(terms.extra.cross, terms.extra.information)
        observed = None
        if level == Level.OBSERVED:
            observed = expected - self._mean_zero_curvature(residuals[: self.n_logits])
        return value, self.gradient(residuals), expected, observed

    def _of_extras(self, cross: Array | None, own: Array) -> Array:
        """Return the information that the family's extras share with the logit, and their own."""
        total = np.zeros((self.n_params,) * 2)
        if cross is not None:
            total[self._extras] = [self.gradient(row[None] * self.outcome.weights) for row in cross]
            total = total + total.T
        total[self._extras, self._extras] += own
        return total

    def _outer_products(self, weights: Array | None, with_rule: bool = False) -> Array:
        """Return Σ weight × J Jᵀ over logits and bags. J may include the rule's parameters."""
        total = np.zeros((self.n_params,) * 2)
        if weights is not None:
            for c, jacobian in enumerate(self.jacobians):
                total[self.span(c), self.span(c)] += cross_product(jacobian, weights[c])
            for c, own in enumerate(
                self._rule_slopes.by_bag() if with_rule and self._rule_slopes else ()
            ):
                mixed = (self.jacobians[c].T @ (own * weights[c, :, None])).T
                total[self._of_rule, self.span(c)] += mixed
                total[self.span(c), self._of_rule] += mixed.T
                total[self._of_rule, self._of_rule] += cross_product(own, weights[c])
        return total

    def _mean_zero_curvature(self, residuals: Array) -> Array:
        """Return Σ residual × the bag logit's Hessian, less the family's excess information."""
        instance, bag, cross = self.pooled.curvature(residuals)
        terms, extra = self.terms, self.pooled.extra
        excess = None if terms.excess is None else terms.excess * self.outcome.weights
        if excess is not None and extra is None:
            # One product serves for both.
            bag, excess = (0 if bag is None else bag) - excess, None
        total = self._outer_products(bag)
        if excess is not None:
            total -= self._outer_products(excess, with_rule=True)
        if terms.extra is not None:
            total -= self._of_extras(terms.extra.cross_excess, terms.extra.excess)
        if self._rule_slopes is not None:
            mixed, own = self._rule_slopes.curvature(residuals, self.jacobians)
            total[self._of_rule, self._coefficients] += mixed
            total[self._coefficients, self._of_rule] += mixed.T
            total[self._of_rule, self._of_rule] += own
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
