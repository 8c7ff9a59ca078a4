"""Fits to the few columns, or directions, whose extremes tell the bags apart.

At zero, a slope's pull comes from the bags' mean rows, which a few instances in a thousand hardly
move. So a path of penalties can pass by a signal that is plain in each bag's largest values.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import linalg

from milr_stats._support import Array
from milr_stats.fitting.solvers.proximal import solve
from milr_stats.fitting.tuning.path import Penalized
from milr_stats.fitting.tuning.ridge import TUNING_TOL
from milr_stats.frames.bags.layout import Layout
from milr_stats.likelihood.engine.blocks import Block
from milr_stats.likelihood.engine.likelihood import Likelihood
from milr_stats.likelihood.pooling import Rule

#: For columns of unit variance. A heavier penalty would lead back to zero.
ALPHAS = np.array([1e-2, 1e-3])

# In smaller bags one instance moves the mean row enough.
_LEAST_SIZE = 30
_MOST_COLUMNS = 12
# A column is kept if its statistic is this share of the largest.
_SHARE = 0.6
_CHUNK_CELLS = 500_000
# Of the covariance matrices of all the bags.
_MOST_CELLS = 20_000_000


def has_tails(block: Block) -> bool:
    """Whether the rows are dense, and the typical bag is large enough to hide a signal."""
    large = np.median(block.layout.sizes) >= _LEAST_SIZE
    return isinstance(block.rows, np.ndarray) and bool(large)


@dataclass(eq=False)
class Screen:
    """A block, with its `likelihood` under any rule. After the ones come `n_features` features.

    Any later columns are in every fit. A choice of directions, like a fit, sees only the bags that
    have `weights`. It is a matrix (n_features, m) that takes the features to unit variance.
    """

    block: Block
    likelihood: Likelihood
    n_features: int

    def __post_init__(self) -> None:
        self._features = self.block.rows[:, 1 : 1 + self.n_features]
        sd = self.likelihood.moments.sd[1 : 1 + self.n_features]
        self._scale = np.divide(1, sd, out=np.zeros_like(sd), where=sd > 0)
        self._pooled: dict[Rule, Array] = {}

    @property
    def affords_spread(self) -> bool:
        return self.n_features > 1 and self.block.layout.n_bags * self.n_features**2 <= _MOST_CELLS

    def by_columns(self, rule: Rule, weights: Array) -> Array:
        """Choose the columns that, pooled alone, go best with the labels."""
        if rule not in self._pooled:
            parts = [
                _pooled(rule, part.rows[:, 1 : 1 + self.n_features], self._scale, part.layout)
                for part in self.likelihood.blocks.map(replace)
            ]
            self._pooled[rule] = np.concatenate(parts, axis=-1)
        chosen = _strongest(self._evidence(self._pooled[rule], weights))
        return (np.arange(self.n_features)[:, None] == chosen) * self._scale[chosen]

    def by_spread(self, rule: Rule, weights: Array) -> Array:
        """Choose among the directions whose variance within bags changes most with the labels.

        These find instances that stand out a little in each of many columns.
        """
        parts = (
            np.vstack([np.ones_like(weights), self._responses(weights)]) * weights / weights.sum()
        )
        within, *changes = np.tensordot(parts.astype(np.float32), self._covariances, 1).astype(
            float
        )
        # The ridge keeps out what hardly varies within bags.
        within += 1e-3 * np.eye(len(within))
        ends = np.hstack([linalg.eigh(change, within)[1][:, [0, -1]] for change in changes])
        directions = self._scale[:, None] * ends
        pooled = _pooled(rule, self._along(directions), np.ones(ends.shape[1]), self.block.layout)
        return directions[:, _strongest(self._evidence(pooled, weights))]

    def fits(self, rule: Rule, directions: Array, weights: Array) -> tuple[Array, Array]:
        """Return, for each of `ALPHAS`, the block's coefficients and each bag's log-likelihood."""
        rows, end, along = self.block.rows, 1 + self.n_features, self._along(directions)
        narrow = np.hstack([rows[:, :1], along, rows[:, end:]], dtype=float)
        block = replace(
            self.block, rows=narrow, outcome=self.block.outcome.changed(weights=weights)
        )
        likelihood = Likelihood.in_memory(block, rule, self.likelihood.family)
        pooled = _pooled(rule, along, np.ones(along.shape[1]), block.layout)
        theta = _start(likelihood, self._evidence(pooled, weights), weights)
        net = Penalized.of(likelihood, 0, standardize=False).net
        to_block = linalg.block_diag(1, directions.T, np.eye(rows.shape[1] - end))
        coefficients, loglikes = [], []
        for alpha in ALPHAS:
            theta = solve(likelihood, net.at(alpha), theta, TUNING_TOL).theta
            params = likelihood.parameters.to_params(theta).reshape(likelihood.n_logits, -1)
            coefficients.append(params @ to_block)
            loglikes.append(likelihood.loglikes(theta))
        return np.array(coefficients), np.array(loglikes)

    def _along(self, directions: Array) -> Array:
        return self._features @ directions.astype(self._features.dtype)

    @cached_property
    def _covariances(self) -> Array:
        found = np.empty((self.block.layout.n_bags, self.n_features, self.n_features), np.float32)
        for out, bag in zip(
            found, np.split(self._features, self.block.layout.bounds[1:-1]), strict=True
        ):
            deviations = ((bag - bag.mean(axis=0)) * self._scale).astype(np.float32)
            out[:] = deviations.T @ deviations / len(bag)
        return found

    def _responses(self, weights: Array) -> Array:
        labels, n_logits = self.block.outcome.labels, self.likelihood.n_logits
        each = labels[None] if n_logits == 1 else labels == 1 + np.arange(n_logits)[:, None]
        return _standardized(each, weights)

    def _evidence(self, pooled: Array, weights: Array) -> Array:
        """Return the correlation (K, 2, m) of each logit's response with each pooled column."""
        responses = self._responses(weights) * weights / weights.sum()
        return np.einsum("ki,sji->ksj", responses, _standardized(pooled, weights))


def _pooled(rule: Rule, columns: Array, scale: Array, layout: Layout) -> Array:
    """Pool each scaled column alone, with a slope of 1 and of −1; shape (2, m, n_bags)."""
    step, parts = max(1, _CHUNK_CELLS // layout.n_rows), []
    for first in range(0, len(scale), step):
        some = slice(first, first + step)
        logits = np.multiply(columns[:, some].T, scale[some, None], order="C")[:, None]
        parts.append([rule.values(sign * logits, layout)[:, 0] for sign in (1, -1)])
    return np.concatenate(parts, axis=1)


def _strongest(evidence: Array) -> Array:
    strength = evidence.max(axis=(0, 1))
    best = np.argsort(-strength)[:_MOST_COLUMNS]
    return best[strength[best] >= min(_SHARE * strength.max(), strength.max())]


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
