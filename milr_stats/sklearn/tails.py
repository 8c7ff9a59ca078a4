"""Fits to the few columns whose extremes tell the bags apart.

At zero, a slope's pull comes from the bags' mean rows, which a few instances in a thousand hardly
move. So a path of penalties can pass by a signal that is plain in each bag's largest values.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from milr_stats._support import Array
from milr_stats.fitting.solvers.proximal import solve
from milr_stats.fitting.tuning.path import Penalized
from milr_stats.fitting.tuning.ridge import TUNING_TOL
from milr_stats.likelihood.engine.blocks import Block
from milr_stats.likelihood.engine.likelihood import Likelihood
from milr_stats.likelihood.families import Family
from milr_stats.likelihood.pooling import Rule

#: For columns of unit variance. A heavier penalty would lead back to zero.
ALPHAS = np.array([1e-2, 1e-3])

# In smaller bags one instance moves the mean row enough.
_LEAST_SIZE = 30
_MOST_COLUMNS = 12
# A column is kept if its statistic is this share of the largest.
_SHARE = 0.6
_CHUNK_CELLS = 500_000


def has_tails(block: Block) -> bool:
    """Whether the rows are dense, and the typical bag is large enough to hide a signal."""
    return isinstance(block.rows, np.ndarray) and np.median(block.layout.sizes) >= _LEAST_SIZE


@dataclass(frozen=True, eq=False)
class Tails:
    """A block's standardised features, each pooled alone with a slope of 1 and of −1.

    `pooled` is (2, n_features, n_bags). The block's other columns, its first and any after the
    features, are in every fit.
    """

    block: Block
    rule: Rule
    family: Family
    scale: Array
    pooled: Array

    @classmethod
    def of(cls, block: Block, likelihood: Likelihood, rule: Rule, n_features: int) -> Tails:
        """`likelihood` is the block's own, under any rule."""
        sd = likelihood.moments.sd[1 : 1 + n_features]
        scale = np.divide(1, sd, out=np.zeros_like(sd), where=sd > 0)
        pooled = np.concatenate(likelihood.blocks.map(partial(_pooled, rule, scale)), axis=-1)
        return cls(block, rule, likelihood.family, scale, pooled)

    def evidence(self, weights: Array) -> Array:
        """Return the score statistic (K, 2, n_features) of each pooled column, for each logit."""
        labels, n_logits = self.block.outcome.labels, self.family.n_logits
        responses = labels[None] if n_logits == 1 else labels == 1 + np.arange(n_logits)[:, None]
        left, right = (_standardized(values, weights) for values in (responses, self.pooled))
        return np.einsum("ki,sji->ksj", left * weights, right) / np.sqrt(weights.sum())

    def fits(self, weights: Array) -> tuple[Array, Array]:
        """Choose columns and fit them, on bags with these weights.

        Returns, for each of `ALPHAS`, the coefficients (K, n_columns) of all the block's columns,
        and every bag's log-likelihood.
        """
        evidence = self.evidence(weights)
        strength = evidence.max(axis=(0, 1))
        best = np.argsort(-strength)[:_MOST_COLUMNS]
        chosen = best[strength[best] >= min(_SHARE * strength.max(), strength.max())]
        width = self.block.rows.shape[1]
        columns = np.r_[0, 1 + chosen, 1 + len(self.scale) : width]
        scale = np.r_[1, self.scale, np.ones(width - 1 - len(self.scale))][columns]
        outcome = self.block.outcome.changed(weights=weights)
        narrow = replace(self.block, rows=self.block.rows[:, columns] * scale, outcome=outcome)
        likelihood = Likelihood.in_memory(narrow, self.rule, self.family)
        theta = _start(likelihood, evidence[..., chosen], weights)
        net = Penalized.of(likelihood, 0, standardize=False).net
        coefficients, loglikes = np.zeros((len(ALPHAS), likelihood.n_logits, width)), []
        for alpha, row in zip(ALPHAS, coefficients, strict=True):
            theta = solve(likelihood, net.at(alpha), theta, TUNING_TOL).theta
            row[:, columns] = likelihood.parameters.to_params(theta).reshape(len(row), -1) * scale
            loglikes.append(likelihood.loglikes(theta))
        return coefficients, np.array(loglikes)


def _pooled(rule: Rule, scale: Array, block: Block) -> Array:
    step, parts = max(1, _CHUNK_CELLS // block.layout.n_rows), []
    for first in range(0, len(scale), step):
        some = scale[first : first + step, None]
        columns = np.multiply(block.rows[:, 1 + first : 1 + first + len(some)].T, some, order="C")
        parts.append([rule.values(sign * columns[:, None], block.layout)[:, 0] for sign in (1, -1)])
    return np.concatenate(parts, axis=1)


def _standardized(values: Array, weights: Array) -> Array:
    centred = values - np.average(values, -1, weights, keepdims=True)
    return centred / (np.sqrt(np.average(centred**2, -1, weights, keepdims=True)) + 1e-9)


def _start(likelihood: Likelihood, evidence: Array, weights: Array) -> Array:
    """Point each logit along its evidence, at the level of the null model."""
    rising, falling = np.maximum(evidence, 0).swapaxes(0, 1)
    slopes = np.where(rising > falling, rising, -falling)
    slopes /= np.linalg.norm(slopes, axis=1, keepdims=True) + 1e-300
    null = likelihood.null_start()
    theta = null.reshape(len(slopes), -1).copy()
    at = slice(1, 1 + slopes.shape[1])
    theta[:, at] = slopes * likelihood.basis.scale[at]
    lead = likelihood.bag_logits(theta.ravel()) - likelihood.bag_logits(null)
    theta[:, 0] -= np.average(lead, axis=1, weights=weights)
    return theta.ravel()
