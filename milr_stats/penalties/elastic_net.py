"""The elastic-net penalty, in the solvers' coordinates."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from milr_stats._support import Array
from milr_stats.engine.likelihood import Likelihood
from milr_stats.engine.moments import Moments


@dataclass(frozen=True, eq=False)
class Penalty:
    """Σ l1 |θ| + ½ Σ l2 θ², on the scale of the log-likelihood summed over bags.

    `spread` is a guess at the likelihood's curvature in each parameter. `idle` marks constant
    columns beside an intercept, whose coefficients are zero. `means` are those of the slopes'
    columns, over the bags that are fitted.
    """

    l1: Array
    l2: Array
    spread: Array
    idle: Array
    means: Array

    def value(self, theta: Array) -> float:
        return float(self.l1 @ np.abs(theta) + self.l2 @ theta**2 / 2)

    def violations(self, theta: Array, score: Array) -> Array:
        """Return how far each parameter is from its optimality condition."""
        smooth = score - self.l2 * theta
        at_zero = np.maximum(np.abs(smooth) - self.l1, 0)
        gaps = np.where(theta == 0, at_zero, np.abs(smooth - self.l1 * np.sign(theta)))
        return np.where(self.idle, 0, gaps)


@dataclass(frozen=True, eq=False)
class ElasticNet:
    """A family of penalties, one for each alpha."""

    l1_weight: float
    standardize: bool
    factors: Array
    spread: Array
    idle: Array
    means: Array
    nobs: float

    @classmethod
    def of(
        cls,
        likelihood: Likelihood,
        l1_weight: float,
        standardize: bool,
        moments: Moments | None = None,
    ) -> ElasticNet:
        """`moments` are those of a training fold, when the likelihood is reweighted to one."""
        moments = moments or likelihood.moments
        sd = np.tile(moments.sd, likelihood.n_logits)
        is_slope = likelihood.is_slope
        factors = is_slope * (sd if standardize else 1) / likelihood.scale
        spread = 0.1 * moments.nobs * np.where(sd > 0, sd / likelihood.scale, 1) ** 2
        means = np.tile(moments.mean - likelihood.basis.shift, likelihood.n_logits)
        idle, means = is_slope & (sd == 0), is_slope * means / likelihood.scale
        return cls(l1_weight, standardize, factors, spread, idle, means, moments.nobs)

    def at(self, alpha: float) -> Penalty:
        strength = alpha * self.nobs
        l2 = strength * (1 - self.l1_weight) * self.factors**2
        # Any penalty holds an idle coefficient at zero, and this one is well conditioned.
        l2 = np.where(self.idle, self.nobs, l2)
        l1 = strength * self.l1_weight * self.factors
        return Penalty(l1, l2, self.spread, self.idle, self.means)

    def entry_alpha(self, null_score: Array) -> float:
        """Return the alpha below which a pure lasso leaves the null model."""
        penalised = (self.factors > 0) & ~self.idle
        pulls = np.abs(null_score[penalised]) / self.factors[penalised] / self.nobs
        return float(pulls.max(initial=0)) or 1.0
