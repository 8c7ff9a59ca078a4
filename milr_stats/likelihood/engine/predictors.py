"""A block's named designs, and the predictors that their slices of the parameters give."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from milr_stats._support import Array
from milr_stats.likelihood.engine.blocks import Block
from milr_stats.likelihood.engine.parameters import Values
from milr_stats.likelihood.engine.products import Matrix, column_products, row_products
from milr_stats.likelihood.families import Family
from milr_stats.likelihood.pooling import Rule


class Designs(NamedTuple):
    """The `model`'s design, and any of the `rule`'s: the `columns` of a matrix, or all of it."""

    model: Matrix
    rule: Matrix | None = None
    columns: Array | slice = slice(None)

    @classmethod
    def of(cls, block: Block, rule: Rule, model: Matrix | None = None) -> Designs:
        model = block.design() if model is None else model
        if not rule.has_design:
            return cls(model)
        columns = getattr(rule, "columns", None)
        own = model if block.rule_rows is None else block.rule_rows
        return cls(model, own, slice(None) if columns is None else columns)

    def products(self, coefficients: Array, of_rule: Array, multiply: Any) -> tuple[Array, Array]:
        """Return the logits (..., K, n_rows) without an offset, and what the rule is taken `at`."""
        if self.rule is None:
            return multiply(coefficients, self.model), of_rule
        padded = np.zeros((*of_rule.shape[:-1], 1, self.rule.shape[1]), coefficients.dtype)
        padded[..., 0, self.columns] = of_rule
        if self.rule is not self.model:
            return multiply(coefficients, self.model), multiply(padded, self.rule)
        # Large rows are then read once for both.
        both = multiply(np.concatenate([coefficients, padded], axis=-2), self.model)
        return both[..., :-1, :], both[..., -1:, :]

    def totals(self, on_logits: Array, on_scores: Array) -> tuple[Array, Array]:
        """Return weighted sums of each design's rows, for weights (K, n_rows) and (1, n_rows)."""
        if self.rule is not self.model:
            own = column_products(on_scores, self.rule)
            return column_products(on_logits, self.model), own[0, self.columns]
        both = column_products(np.vstack([on_logits, on_scores]), self.model)
        return both[:-1], both[-1, self.columns]


def _multiply(coefficients: Array, design: Matrix) -> Array:
    *batch, width = coefficients.shape
    return row_products(coefficients.reshape(math.prod(batch), width), design).reshape(*batch, -1)


class Predictors(NamedTuple):
    """The instances' `logits`, shape (..., K, n_rows), and the `rule` that is to pool them."""

    logits: Array
    rule: Rule

    @classmethod
    def of(
        cls,
        block: Block,
        rule: Rule,
        family: Family,
        values: Values,
        designs: Designs | None = None,
        multiply: Any = _multiply,
    ) -> Predictors:
        """`values` may be a batch, and `multiply` another way to take them through a design."""
        designs = designs or Designs.of(block, rule)
        logits, extra = designs.products(values.coefficients, values.rule, multiply)
        return cls(_with_offset(logits, block, family.size_of_logit), rule.at(extra))


def linear_predictors(block: Block, design: Matrix, coefficients: Array) -> Array:
    """Return the logits alone, for a binomial model whose rule has no parameters."""
    return _with_offset(_multiply(coefficients, design), block, 1.0)


def _with_offset(logits: Array, block: Block, size_of_logit: float) -> Array:
    if block.offset is None:
        return logits
    return logits + (block.offset / size_of_logit).astype(logits.dtype, copy=False)
