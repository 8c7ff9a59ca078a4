"""Penalised fits along a falling sequence of alphas, each started from the last."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from milr_stats._support import Array, generator
from milr_stats.fitting.solvers.large_ridge import has_large_bags, is_large
from milr_stats.fitting.solvers.newton import Estimate, newton
from milr_stats.fitting.solvers.objective import Constraint, Objective
from milr_stats.fitting.solvers.proximal import FINAL, MAXITER, NARROW, ROUGH, solve
from milr_stats.fitting.solvers.search import find_maximum
from milr_stats.likelihood.engine.derivatives import Level
from milr_stats.likelihood.engine.identification import invert_information
from milr_stats.likelihood.engine.likelihood import Likelihood
from milr_stats.likelihood.engine.moments import measure
from milr_stats.likelihood.engine.threads import serial_blas
from milr_stats.likelihood.penalties.elastic_net import ElasticNet
from milr_stats.likelihood.penalties.term import Ridge
from milr_stats.likelihood.pooling.sized import as_means

#: Non-zero coefficients up to which the effective degrees of freedom of a ridge term are found.
MOST_TRACED = 3_000
# One round of the search's kinds of restart, of which the first flips every slope's sign.
_SWEEP_STARTS = 5
# A rise of the penalised log-likelihood that is another maximum, and not a rough fit's error.
_HIGHER = 1e-3


@dataclass(frozen=True, eq=False)
class Penalized:
    """A likelihood with a family of penalties."""

    likelihood: Likelihood
    net: ElasticNet

    @classmethod
    def of(
        cls, likelihood: Likelihood, l1_weight: float, standardize: bool, free: Array | None = None
    ) -> Penalized:
        return cls(likelihood, ElasticNet.of(likelihood, l1_weight, standardize, free))

    def free_of_units(self) -> Penalized:
        """Take the L1 weight as given for a predictor in standard deviations of the response.

        The two terms grow differently with the response's units, which no one alpha can undo.
        """
        weight, size = self.net.l1_weight, self.likelihood.family.size_of_logit
        weight = weight * size / (weight * size + (1 - weight))
        return replace(self, net=replace(self.net, l1_weight=weight))

    def reweighted(self, weights: Array) -> Penalized:
        """Return the problem on part of the bags. The columns' scales are learnt there afresh."""
        likelihood = self.likelihood.with_outcome(weights=weights)
        moments = measure(likelihood.blocks, likelihood.family)
        moments = replace(moments, mean=moments.mean + likelihood.basis.shift)
        net = ElasticNet.of(
            likelihood, self.net.l1_weight, self.net.standardize, self.net.free, moments
        )
        return Penalized(likelihood, replace(net, attention_alpha=self.net.attention_alpha))

    def with_attention_alpha(self, alpha: float | None) -> Penalized:
        return replace(self, net=replace(self.net, attention_alpha=alpha))

    def of_means(self) -> Penalized:
        """Return the problem of the bags' means, at which p or the attention is zero."""
        means, net = replace(self.likelihood, rule=as_means(self.likelihood.rule)), self.net
        return Penalized.of(means, net.l1_weight, net.standardize, net.free)

    def null(self) -> Array:
        """Return the fit of the parameters that the penalty leaves alone."""
        likelihood, net = self.likelihood, self.net
        if net.attention.any():
            return np.pad(self.of_means().null(), (0, net.attention.sum()))
        theta, parameters = likelihood.null_start(), likelihood.parameters
        free = (net.factors == 0) & ~net.idle
        if free.any():
            # With no free column, one that is pinned at zero gives the extras a design.
            columns = np.flatnonzero(free[: len(net.free)] | (np.arange(len(net.free)) == 0))
            kept = parameters.each(np.isin(np.arange(len(net.free)), columns), True)
            pinned = np.eye(kept.sum())[~free[kept]]
            constraint = Constraint.of(pinned, np.zeros(len(pinned))) if len(pinned) else None
            alone = Objective(
                likelihood.with_columns(columns), [Ridge(net.floor[kept])], constraint
            )
            theta[kept] = free[kept] * newton(alone, theta[kept], 20).theta
        return theta

    def entry_alpha(self, null: Array) -> float:
        entry = self.net.entry_alpha(self.likelihood.evaluate(null, Level.SCORE).score)
        # A lasso's alpha has the predictor's units, and a ridge's has none.
        return entry * (self.net.mix + (1 - self.net.mix) / self.likelihood.family.size_of_logit)

    def grid(self, count: int) -> Array:
        """Return alphas that run from the null model to a nearly free one."""
        likelihood, mix = self.likelihood, self.net.mix
        entry = self.entry_alpha(self.null())
        wide = likelihood.n_params > likelihood.moments.n_bags / 2
        depth = 1e-4 if not wide else 1e-2 if round(mix, 3) >= 0.5 else 1e-3
        return np.geomspace(entry / max(mix, 1e-3) * (1 + 1e-6), entry * depth, count)

    def follow(
        self, alphas: Iterable[float], tol: float, start: Array | None = None
    ) -> Iterator[Estimate]:
        theta = self.null() if start is None else start
        for alpha in alphas:
            found = solve(self.likelihood, self.net.at(alpha), theta, tol)
            theta = found.theta
            yield found

    def sweep(self, alphas: Array, tol: float) -> list[Estimate]:
        """Follow the path down, and where that is cheap also back up from a searched fit.

        At zero a slope's pull comes from the bags' mean rows, so the way down can take the wrong
        sign, or miss a signal that only key instances carry. Each alpha keeps the higher of its
        two fits, but the first stays the null model, so that this can always be chosen.
        """
        down, likelihood = list(self.follow(alphas, tol)), self.likelihood
        if likelihood.n_params > NARROW or likelihood.is_concave:
            return down
        lightest = self.net.at(alphas[-1])
        smooth = Objective(likelihood, [Ridge(lightest.l2 + lightest.l1 / 10)])
        top = find_maximum(smooth, generator(None), starts=[down[-1].theta], n_starts=_SWEEP_STARTS)
        up = list(self.follow(alphas[:0:-1], tol, top.theta))[::-1]
        pairs = zip(down[1:], up, strict=True)
        return [down[0], *(b if b.value > a.value + _HIGHER else a for a, b in pairs)]

    @serial_blas()
    def fit(
        self,
        alpha: float,
        rng: np.random.Generator,
        maxiter: int = MAXITER,
        start: Array | None = None,
    ) -> Estimate:
        """Fit at one alpha: from `start`, or else by as many routes as are cheap."""
        likelihood, penalty = self.likelihood, self.net.at(alpha)
        starts = [] if start is None else [start]
        if likelihood.n_params <= NARROW:
            smooth = Objective(likelihood, [Ridge(penalty.l2 + penalty.l1 / 10)])
            starts.append(find_maximum(smooth, rng, maxiter=maxiter).theta)
        elif start is None and not likelihood.is_linear and likelihood.rule.easier_rules():
            starts.append(self._through_easier_rules(alpha))
        if start is None and (not starts or penalty.l1.any()):
            starts.insert(0, self.approach(alpha).theta)
        fits = [solve(likelihood, penalty, theta, FINAL, maxiter) for theta in starts]
        return max(fits, key=lambda fit: round(fit.value, 7))

    def _through_easier_rules(self, alpha: float) -> Array:
        """Under a sharp rule the path alone settles early on key instances, and ends lower."""
        likelihood = self.likelihood
        first, *later = (replace(likelihood, rule=rule) for rule in likelihood.rule.easier_rules())
        if has_large_bags(likelihood):
            # A stage costs passes over all the rows, and the first has found the key rows.
            return replace(self, likelihood=first).approach(alpha, 500 * ROUGH).theta
        theta = replace(self, likelihood=first).approach(alpha, 100 * ROUGH).theta
        for stage in later:
            theta = solve(stage, self.net.at(alpha), theta, 100 * ROUGH).theta
        return theta

    def approach(self, alpha: float, tol: float = ROUGH) -> Estimate:
        """Return a rough fit at one alpha, reached in steps from the null model."""
        theta = self.null()
        if not self.net.l1_weight and is_large(self.likelihood):
            # Each step would cost several passes, and whitened columns need no such help.
            return solve(self.likelihood, self.net.at(alpha), theta, tol)
        top = self.entry_alpha(theta) / max(self.net.mix, 0.1)
        steps = top * (0.6 if self.net.l1_weight else 0.2) ** np.arange(1, 25)
        for found in self.follow(steps[steps > alpha], 10 * ROUGH, theta):
            theta = found.theta
        return solve(self.likelihood, self.net.at(alpha), theta, tol)

    def degrees_of_freedom(self, alpha: float, theta: Array) -> float:
        """Count the non-zero coefficients, each discounted for any ridge term's shrinkage."""
        likelihood = self.likelihood
        active = np.flatnonzero((theta != 0) | ((self.net.factors == 0) & ~self.net.idle))
        ridge = (self.net.at(alpha).l2 - self.net.floor)[active]
        if not ridge.any():
            return float(len(active))
        if len(active) > MOST_TRACED:
            return np.nan
        information = likelihood.evaluate_some(theta, active, Level.EXPECTED).expected
        lengths = np.sqrt(np.diag(information) + ridge + 1e-300)
        total = (information + np.diag(ridge)) / lengths / lengths[:, None]
        return float(len(active) - np.diag(invert_information(total)) @ (ridge / lengths**2))
