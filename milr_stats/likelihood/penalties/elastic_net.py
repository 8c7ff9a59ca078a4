"""The elastic-net penalty, in the solvers' coordinates."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from milr_stats._support import Array
from milr_stats.likelihood.engine.likelihood import Likelihood
from milr_stats.likelihood.engine.moments import Moments


@dataclass(frozen=True, eq=False)
class Penalty:
    """Σ l1 |θ| + ½ Σ l2 θ², on the scale of the log-likelihood summed over bags.

    `curvature` is a guess at the likelihood's in each parameter. `idle` marks constant
    columns beside an intercept, whose coefficients are zero. `means` are those of the slopes'
    columns, over the bags that are fitted.
    """

    l1: Array
    l2: Array
    curvature: Array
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
    """A family of penalties, one for each alpha.

    `free` marks the columns that it leaves alone. `mass` is the number of bags over the family's
    dispersion: as in statsmodels, alpha is set against a log-likelihood whose scale is one.
    `floor` is a ridge that holds at every alpha.

    The coefficients of `attention` have no units. Their strength is `attention_alpha` if that is
    given, against the `nobs` bags, and their L1 weight is the `mix`.
    """

    l1_weight: float
    standardize: bool
    free: Array
    factors: Array
    floor: Array
    curvature: Array
    idle: Array
    means: Array
    mass: float
    attention: Array
    nobs: float
    size_of_logit: float
    attention_alpha: float | None = None

    @classmethod
    def of(
        cls,
        likelihood: Likelihood,
        l1_weight: float,
        standardize: bool,
        free: Array | None = None,
        moments: Moments | None = None,
    ) -> ElasticNet:
        """`moments` are those of a training fold, when the likelihood is reweighted to one."""
        moments, parameters = moments or likelihood.moments, likelihood.parameters
        free = np.zeros(len(moments.sd), dtype=bool) if free is None else free
        sd, is_slope, scale = (
            parameters.each(moments.sd, 1),
            parameters.is_slope,
            parameters.scale,
        )
        penalised = is_slope & ~parameters.each(free, True)
        attention = parameters.is_attention
        sd[attention] = getattr(likelihood.rule, "sd", 1)
        sizes = np.where(attention, 1, penalised * parameters.size_of_logit)
        factors = sizes * (sd if standardize else 1) / scale
        curvature = 0.1 * moments.nobs * np.where(sd > 0, sd / scale, 1) ** 2
        means = is_slope * parameters.each(moments.mean - likelihood.basis.shift, 0) / scale
        idle = (is_slope | attention) & (sd == 0)
        # Any penalty holds an idle coefficient at zero, and this one is well conditioned. The null
        # model says nothing of p, so that keeps its vague prior.
        priors = parameters.each(np.ones_like(moments.sd), [e.prior_sd for e in parameters.extras])
        floor = idle * moments.nobs + (parameters.is_of_rule & ~attention) / priors**2
        mass = moments.nobs / (likelihood.family.dispersion or 1)
        return cls(
            l1_weight,
            standardize,
            free,
            factors,
            floor,
            curvature,
            idle,
            means,
            mass,
            attention,
            moments.nobs,
            parameters.size_of_logit,
        )

    @property
    def mix(self) -> float:
        """The L1 weight that this penalty has in standard deviations of the response."""
        return self.l1_weight / (self.l1_weight + (1 - self.l1_weight) * self.size_of_logit)

    def at(self, alpha: float) -> Penalty:
        own = alpha if self.attention_alpha is None else self.attention_alpha
        strength = np.where(self.attention, own * self.nobs, alpha * self.mass)
        weight = np.where(self.attention, self.mix, self.l1_weight)
        l2 = strength * (1 - weight) * self.factors**2 + self.floor
        l1 = strength * weight * self.factors
        return Penalty(l1, l2, self.curvature, self.idle, self.means)

    def entry_alpha(self, null_score: Array) -> float:
        """Return the alpha below which a pure lasso leaves the null model."""
        penalised = (self.factors > 0) & ~self.idle
        pulls = np.abs(null_score[penalised]) / self.factors[penalised] / self.mass
        return float(pulls.max(initial=0)) or 1.0
