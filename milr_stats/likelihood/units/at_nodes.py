"""Derivatives of the bags' log-likelihoods at quadrature nodes.

At a node, a random intercept is one more column, z, whose coefficient is σ. So the plain engine
differentiates copies of the bags, one for each node, weighted by the nodes' posterior weights.
"""

from __future__ import annotations

import numpy as np

from milr_stats._support import Array
from milr_stats.frames.bags.layout import Layout
from milr_stats.likelihood.engine.blocks import Block
from milr_stats.likelihood.engine.derivatives import BlockState, Level
from milr_stats.likelihood.engine.parameters import Values
from milr_stats.likelihood.engine.products import dense
from milr_stats.likelihood.families import Family, Outcome
from milr_stats.likelihood.families.family import Terms
from milr_stats.likelihood.pooling import Geometric, Rule

#: Predictors that are held at a time: few enough to stay in cache.
CELLS = 40_000

Model = tuple[Rule, Family, Values]


def derivatives_at_nodes(
    block: Block, inners: Layout, model: Model, nodes: Array, weights: Array, level: Level
) -> tuple[Array, Array | None]:
    """Return the inner clusters' scores (n_params, Q, n_inners), and the observed information.

    `nodes` is (n_levels, Q, n_inners) and `weights` (Q, n_inners). The information is None unless
    `level` asks for one.
    """
    rule, family, values = model
    places = np.arange(sum(part.size for part in values))
    ends = np.cumsum([part.size for part in values[:-1]])
    of_columns, of_family, of_rule, of_levels = np.split(places, ends)
    if rule.on_probabilities:
        pooled, order = None, np.concatenate([of_columns, of_levels, of_family])
    else:
        # The rule commutes with a shift, so pool once. A bag is then one row: its logit's slopes.
        pooled, pooling = _Pooling(block, *model), np.append(of_columns, of_rule)
        rows = dense(pooled.combined(np.ones((1, inners.n_rows))))[:, pooling]
        offset = family.size_of_logit * pooled.pooled.logits
        block = Block(rows, Layout(np.ones_like(block.layout.sizes)), block.outcome, offset)
        values = values._replace(coefficients=np.zeros((1, len(pooling))))
        rule, order = Geometric(), np.concatenate([pooling, of_levels, of_family])
    coefficients = np.append(values.coefficients, values.unit)[None]
    values = Values(coefficients, values.family, np.empty(0), np.empty(0))

    scores, information = np.empty((len(places), *weights.shape)), np.zeros((len(places),) * 2)
    residuals, step = np.zeros(inners.n_rows), max(1, CELLS // block.layout.n_rows)
    for some in (slice(first, first + step) for first in range(0, len(weights), step)):
        copies = _copies(block, inners.expand(nodes[:, some]), inners.expand(weights[some]))
        state = BlockState(copies, rule, family, values)
        of_bags = dense(state.scores()).T.reshape(len(places), -1, inners.n_rows)
        scores[order, some] = inners.sum(of_bags * block.outcome.weights)
        if level > Level.SCORE:
            information[np.ix_(order, order)] += state.totals(Level.OBSERVED)[3]
            pulls = state.terms.residual[0] * copies.outcome.weights
            residuals += pulls.reshape(-1, inners.n_rows).sum(axis=0)
    if level <= Level.SCORE:
        return scores, None
    return scores, information if pooled is None else information + pooled.curvature(residuals)


def _copies(block: Block, nodes: Array, weights: Array) -> Block:
    """Repeat the bags for each node, with a further column for each level."""
    count, (n_rows, width) = len(weights), block.rows.shape
    rows = np.empty((count, n_rows, width + len(nodes)))
    rows[..., :width] = dense(block.design())
    rows[..., width:] = np.moveaxis(block.layout.expand(nodes), 0, -1)
    outcome = Outcome.joined([block.outcome] * count)
    return Block(
        rows.reshape(count * n_rows, -1),
        Layout.joined([block.layout] * count),
        outcome.changed(weights=(weights * block.outcome.weights).ravel()),
        None if block.offset is None else np.tile(block.offset, count),
    )


class _Pooling(BlockState):
    """The bag logits alone, for a family that has been differentiated elsewhere."""

    def curvature(self, residuals: Array) -> Array:
        """Return −Σ residual × the bag logit's Hessian. The residuals are already weighted."""
        nothing = np.zeros((1, len(residuals)))
        self._terms = Terms(nothing[0], residuals[None], nothing)
        return -self._mean_zero_curvature(residuals[None])
