"""Fits to the few columns, or directions, whose extremes tell the bags apart.

At zero, a slope's pull comes from the bags' mean rows, which a few instances in a thousand hardly
move. So a path of penalties can pass by a signal that is plain in each bag's largest values.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from scipy import linalg

from milr_stats._support import Array
from milr_stats.fitting.solvers.proximal import solve
from milr_stats.fitting.tuning.path import Penalized
from milr_stats.fitting.tuning.ridge import TUNING_TOL
from milr_stats.frames.bags.layout import Layout
from milr_stats.likelihood.engine.blocks import Block
from milr_stats.likelihood.engine.derivatives import Level
from milr_stats.likelihood.engine.likelihood import Likelihood
from milr_stats.likelihood.pooling import Rule

#: For columns of unit variance. A heavier penalty would lead back to zero.
ALPHAS = np.array([1e-2, 1e-3])

# In smaller bags one instance moves the mean row enough.
_LEAST_SIZE = 30
_MOST_COLUMNS = 12
# A column is kept if its statistic is this share of the largest.
_LEAST_STRENGTH = 0.6
# Ridges on the correlations within bags. The light one keeps out what hardly varies. The heavy one,
# their mean eigenvalue, keeps to the leading components: among many features, chance changes in the
# minor ones would hide a weak signal.
_LIGHT_RIDGE, _HEAVY_RIDGE = 1e-3, 1.0
_MANY_FEATURES = 50
_CHUNK_CELLS = 500_000
# Cells of the bags' covariance matrices that are held at once, and of a fit's sums of them.
_HELD_CELLS, _MOST_SUMMED_CELLS = 20_000_000, 10_000_000


def has_tails(block: Block) -> bool:
    """Whether the rows are dense, and the typical bag is large enough to hide a signal."""
    large = np.median(block.layout.sizes) >= _LEAST_SIZE
    return isinstance(block.rows, np.ndarray) and bool(large)


class Fits(NamedTuple):
    """At each alpha: the block's coefficients, the left-out bags' loss, and the predictors."""

    coefficients: list[Array]
    losses: list[float]
    predictors: list[Array]


@dataclass(eq=False)
class Screen:
    """A block, with its `likelihood` under any rule. After the ones come `n_features` features.

    Any later columns are in every fit. `weights` has a row for each training set, and a choice of
    directions, like a fit, sees only the bags of the one at the place `training`. The choice is a
    matrix (n_features, m) that takes the features to unit variance.
    """

    block: Block
    likelihood: Likelihood
    n_features: int
    weights: Array

    def __post_init__(self) -> None:
        self._features = self.block.rows[:, 1 : 1 + self.n_features]
        sd = self.likelihood.moments.sd[1 : 1 + self.n_features]
        self._scale = np.divide(1, sd, out=np.zeros_like(sd), where=sd > 0)
        self._pooled: dict[Rule, Array] = {}
        self._eigenvectors: dict[tuple[int, float], Array] = {}

    @property
    def choosers(self) -> dict[str, Callable[[Rule, int], Array]]:
        """The ways to choose directions that suit the block, under their names in `members_`."""
        found: dict[str, Callable[[Rule, int], Array]] = {"screened": self.by_columns}
        cells = (1 + self.likelihood.n_logits) * self.n_features**2
        if self.n_features > 1 and cells <= _MOST_SUMMED_CELLS:
            found["spread"] = partial(self.by_spread, ridge=_LIGHT_RIDGE)
            if self.n_features > _MANY_FEATURES:
                found["leading spread"] = partial(self.by_spread, ridge=_HEAVY_RIDGE)
        return found

    def by_columns(self, rule: Rule, training: int) -> Array:
        """Choose the columns that, pooled alone, go best with the labels."""
        if rule not in self._pooled:
            parts = [
                _pooled(rule, part.rows[:, 1 : 1 + self.n_features], self._scale, part.layout)
                for part in self.likelihood.blocks.map(replace)
            ]
            self._pooled[rule] = np.concatenate(parts, axis=-1)
        chosen = _strongest(self._evidence(self._pooled[rule], self.weights[training]))
        return (np.arange(self.n_features)[:, None] == chosen) * self._scale[chosen]

    def by_spread(self, rule: Rule, training: int, ridge: float) -> Array:
        """Choose among the directions whose variance within bags changes most with the labels.

        These find instances that stand out a little in each of many columns.
        """
        directions, weights = self._spread_directions(training, ridge), self.weights[training]
        along = self._along(directions)
        pooled = _pooled(rule, along, np.ones(along.shape[1]), self.block.layout)
        return directions[:, _strongest(self._evidence(pooled, weights))]

    def fits(self, rule: Rule, directions: Array, training: int) -> Fits:
        """Return, for each of `ALPHAS`, the fit to one training set along these directions."""
        weights = self.weights[training]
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
        whole = likelihood.with_outcome(weights=self.block.outcome.weights)
        coefficients, losses, predictors = [], [], []
        for alpha in ALPHAS:
            theta = solve(likelihood, net.at(alpha), theta, TUNING_TOL).theta
            params = likelihood.parameters.to_params(theta).reshape(likelihood.n_logits, -1)
            coefficients.append(params @ to_block)
            fitted, of_all = (
                part.evaluate(theta, Level.VALUE).value for part in (likelihood, whole)
            )
            losses.append(fitted - of_all)
            predictors.append(likelihood.bag_logits(theta))
        return Fits(coefficients, losses, predictors)

    def _along(self, directions: Array) -> Array:
        return self._features @ directions.astype(self._features.dtype)

    def _spread_directions(self, training: int, ridge: float) -> Array:
        """Return the extreme eigenvectors of each change in the covariance, against its mean."""
        if (training, ridge) not in self._eigenvectors:
            within, *changes = self._covariances[training].astype(float)
            metric = within + ridge * np.eye(len(within))
            ends = np.hstack([linalg.eigh(change, metric)[1][:, [0, -1]] for change in changes])
            ends /= np.sqrt((ends * (within @ ends + _LIGHT_RIDGE * ends)).sum(axis=0))
            self._eigenvectors[training, ridge] = self._scale[:, None] * ends
        return self._eigenvectors[training, ridge]

    @cached_property
    def _covariances(self) -> Array:
        """For each training set, the mean covariance within bags, then its slope in each label."""
        multipliers = np.array(
            [np.vstack([np.ones_like(w), self._responses(w)]) * w / w.sum() for w in self.weights],
            np.float32,
        )
        bags, width = np.split(self._features, self.block.layout.bounds[1:-1]), self.n_features
        total = np.zeros((*multipliers.shape[:-1], width, width), np.float32)
        step = _HELD_CELLS // width**2
        for first in range(0, len(bags), step):
            some = slice(first, first + step)
            covariances = np.empty((len(bags[some]), width, width), np.float32)
            for out, bag in zip(covariances, bags[some], strict=True):
                deviations = ((bag - bag.mean(axis=0)) * self._scale).astype(np.float32)
                out[:] = deviations.T @ deviations / len(bag)
            total += np.tensordot(multipliers[..., some], covariances, 1)
        return total

    def _responses(self, weights: Array) -> Array:
        """Return the standardised residuals of the null model, a row for each logit."""
        outcome, family = self.block.outcome.changed(weights=weights), self.likelihood.family
        labels, n_logits = outcome.labels, family.n_logits
        if not family.additive:
            martingale = family.terms(np.zeros((1, len(labels))), outcome, np.empty(0)).residual
            return _standardized(martingale, weights)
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
    return best[strength[best] >= min(_LEAST_STRENGTH * strength.max(), strength.max())]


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
    if likelihood.family.takes_intercept:
        lead = likelihood.bag_logits(theta.ravel()) - likelihood.bag_logits(null)
        theta[:, 0] -= np.average(lead, axis=1, weights=weights)
    return theta.ravel()
