"""The integrated likelihood, and how it is sampled.

Near zero slopes the likelihood is a field of bumps, and the fit stands on the highest. A narrow
bump has little mass, so integrating over the other slopes corrects for that search. Under a vague
prior on many slopes, though, nearly all the mass lies far out, where the bumps are highest. So each
slope that can cause bumps gets a Cauchy prior about as wide as noise reaches. That would bias the
slope in question towards zero, so its own prior is left flat; see `Draws`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise

import numpy as np
from scipy import linalg

from milr_stats._support import Array
from milr_stats.inference.widening.draws import Draws, mixture_weight
from milr_stats.inference.widening.mixture import Mixture
from milr_stats.inference.widening.roughness import has_clear_slopes, subsample, within_covariance
from milr_stats.inference.widening.sampler import N_CHAINS, run_chains
from milr_stats.likelihood.engine.blocks import Block, LocalBlocks
from milr_stats.likelihood.engine.derivatives import BlockState, Level
from milr_stats.likelihood.engine.identification import invert_information
from milr_stats.likelihood.engine.likelihood import Likelihood
from milr_stats.likelihood.engine.single_precision import SinglePrecision
from milr_stats.likelihood.engine.threads import serial_blas

# That makes 2,000 draws, which give a standard error to about 3%.
_KEPT_STEPS = 10
# The Cauchy scale, in standard errors of a slope whose key instances are known. From 1.4 to 2 the
# level holds; wider scales find more false slopes, and narrower ones are hard to sample.
_SPIKE = 1.6
# The same for a standardised coefficient of attention, of which noise says nothing.
_ATTENTION_SPIKE = 0.5
# The standard deviation of a standardised slope's normal prior, which keeps the density proper.
_VAGUE_SD = 4.0
# That of a parameter that is held in place.
_HELD_SD = 1e-3
# The level's error on this many bags stays below its standard error, however many there are in all.
_LEVEL_BAGS = 24
# The steps of a chain: the fewest that give an interval, and enough for few and for many slopes.
_FEWEST_STEPS, _STEPS, _MORE_STEPS = 8, 20, 50
# Chains are cut short to stay within this many instance logits, about two seconds' work.
_WORK = 6e8
# How far a parabola holds in asinh(p), once the likelihood has levelled off.
_PARABOLA_REACH = 0.5
# The guide follows at most this many axes, as each costs a product with a square matrix.
_AXES = 12


def is_quick(likelihood: Likelihood) -> bool:
    """Whether drawing takes about a second or less."""
    return _work_of_a_step(likelihood) * 3 * _FEWEST_STEPS <= _WORK


def _work_of_a_step(likelihood: Likelihood) -> float:
    # An exponential costs as much as thirty products, and a unit that joins bags pools many times.
    moments, n_params = likelihood.moments, likelihood.n_params
    rows = moments.n_bags if likelihood.rule.linear else moments.n_rows
    passes = 1 if likelihood.unit.codes is None else max(10, likelihood.unit.passes)
    return N_CHAINS * (passes * rows * (likelihood.n_logits + n_params / 30) + n_params**2)


@serial_blas()
def draw(
    likelihood: Likelihood,
    maxima: Sequence[Array],
    sandwich: Array | None,
    rng: np.random.Generator,
    least_dispersion: float = 1.0,
) -> Draws:
    """Sample the integrated likelihood. `maxima` starts with the estimate.

    `sandwich` is the covariance of `theta`, if that is not the model's own. Its design effect is
    taken to be at least `least_dispersion`.
    """
    information = _information(likelihood, maxima[0])
    within = likelihood.parameters.each(np.diag(within_covariance(likelihood)), 0)
    slopes = within > 0 if within.any() else likelihood.is_slope
    # The likelihood levels off in a rule's parameter, so no linear stretch suits it.
    parameters, attention = likelihood.parameters, likelihood.parameters.is_attention
    vague = parameters.is_of_rule & (~attention | (np.diag(np.linalg.inv(information)) > 1))
    regular = ~vague & (np.abs(maxima[0]) < parameters.bounds)
    robust = _Sandwich.of(sandwich, information, slopes, regular, least_dispersion)
    # As with degrees of freedom, each slope that can chase a key instance uses up two bags.
    nobs = likelihood.moments.nobs
    n_rough = np.count_nonzero(within) + attention.sum()
    power = nobs / (nobs + 2 * n_rough) / robust.dispersion
    standard = _standard_slopes(likelihood)
    spike = standard * _spike(likelihood, within, robust.dispersion)
    spike[attention] = _ATTENTION_SPIKE
    # Under weak slopes a bound is one more local maximum. Under clear ones the data put it there.
    held = parameters.is_of_rule & (np.abs(maxima[0]) >= parameters.bounds)
    held &= held.any() and has_clear_slopes(likelihood, maxima[0])
    spike[held] = np.inf
    target = _Target(likelihood, maxima[0], power, spike, prior_sds(likelihood, standard), held)
    peaks = [target.peak(maxima[0], information)]
    peaks += [target.peak(theta, _information(likelihood, theta)) for theta in maxima[1:]]
    most = _STEPS if n_rough <= 5 else _MORE_STEPS
    n_steps = int(np.clip(_WORK / _work_of_a_step(likelihood), _FEWEST_STEPS, most))
    chains = run_chains(target.log_density, target.guide(peaks), n_steps, rng)
    kept = chains[np.linspace(0, len(chains) - 1, _KEPT_STEPS).round().astype(int)]
    thetas = target.to_theta(kept.reshape(-1, likelihood.n_params))
    centre = thetas.mean(axis=0)
    return Draws(centre + (thetas - centre) @ robust.stretch, spike)


def _information(likelihood: Likelihood, theta: Array) -> Array:
    """Return the expected information, made safe to invert once a prior is added."""
    found = np.nan_to_num(likelihood.evaluate(theta, Level.EXPECTED).expected, posinf=0, neginf=0)
    spectrum, axes = linalg.eigh(found)
    return (axes * np.maximum(spectrum, 1e-12 * spectrum[-1])) @ axes.T


def _spike(likelihood: Likelihood, within: Array, dispersion: float) -> Array:
    """Return each standardised slope's Cauchy scale; infinite for what causes no bumps."""
    moments, parameters = likelihood.moments, likelihood.parameters
    (on_level,) = likelihood.sum(likelihood.null_start(), _level_information)
    variance = parameters.each((moments.sd / likelihood.basis.scale) ** 2, 0)
    rough = within > 0
    spike = np.full(len(within), np.inf)
    spike[rough] = np.sqrt(dispersion * variance[rough] / within[rough] / max(1, on_level))
    return _SPIKE * spike


def prior_sds(likelihood: Likelihood, standard: Array | None = None) -> Array:
    """Return the standard deviations of the vague normal prior on `theta`."""
    standard = _standard_slopes(likelihood) if standard is None else standard
    return np.where(likelihood.is_slope, _VAGUE_SD * standard, likelihood.prior()[1])


def _standard_slopes(likelihood: Likelihood) -> Array:
    """Return the `theta` of one logit for each standardised unit of a column.

    A key instance is an extreme one, so the unit is (E d⁴ / 3)^¼ for deviations d from the mean:
    the standard deviation of a normal column, but 0.24 rather than 0.1 for a dummy of 1%.
    Collinear columns need large slopes that cancel, so each grows by its variance inflation.
    """
    moments, basis = likelihood.moments, likelihood.basis
    fourth, mass = likelihood.blocks.sum(partial(_fourth_powers, moments.mean - basis.shift))
    units = np.where(moments.sd > 0, np.maximum(fourth / mass / 3, 0) ** 0.25, basis.scale)
    # The basis scales a heavy-tailed column by its bulk, and any other by more than this unit.
    slopes = np.maximum(basis.scale / units, 1)
    inflation = np.diag(invert_information(likelihood.gram)) * (moments.sd / basis.scale) ** 2
    return likelihood.parameters.each(slopes * np.sqrt(np.maximum(inflation, 1)), 1)


def _fourth_powers(mean: Array, block: Block) -> tuple[Array, float]:
    design, weights = block.design(), block.row_weights()
    if isinstance(design, np.ndarray):
        return weights @ np.square(np.square(design - mean)), weights.sum()
    # Every zero deviates by the mean, and the stored entries make up the difference.
    stored = design.astype(float)
    stored.data = (stored.data - mean[stored.indices]) ** 4 - mean[stored.indices] ** 4
    return weights @ stored + weights.sum() * mean**4, weights.sum()


def _level_information(state: BlockState) -> tuple[float]:
    weight = state.terms.weight
    weight = weight[0] if len(weight) == 1 else (weight * (1 - weight)).mean(axis=0)
    return (float(np.nan_to_num(weight) @ state.outcome.weights),)


@dataclass(frozen=True, eq=False)
class _Sandwich:
    """How the draws come to reflect a robust covariance.

    Dependence raises the bumps as well as the errors, so the log-likelihood is divided by the
    slopes' mean design effect, `dispersion`. Deviations are then multiplied by `stretch`, in the
    directions where the sandwich is wider still. Nothing is ever narrowed.
    """

    dispersion: float
    stretch: Array

    @classmethod
    def of(
        cls, sandwich: Array | None, information: Array, slopes: Array, regular: Array, least: float
    ) -> _Sandwich:
        """Only the `regular` parameters are stretched."""
        stretch = np.eye(len(information))
        if sandwich is None or not np.isfinite(sandwich).all():
            return cls(least, stretch)
        # The ridge leaves a runaway direction, whose sandwich means nothing, as it is. With the
        # other parameters first, the factor's last block is that of the regular ones' margin.
        order, first = np.argsort(regular, kind="stable"), np.count_nonzero(~regular)
        root = linalg.cholesky((information + 1e-8 * stretch)[np.ix_(order, order)])[first:, first:]
        inverse, own = linalg.solve_triangular(root, np.eye(len(root))), np.ix_(regular, regular)
        effects = (np.diag(sandwich[own]) / (inverse**2).sum(axis=1))[slopes[regular]]
        dispersion = max(least, float(effects.mean())) if len(effects) else least
        ratios, axes = linalg.eigh(root @ sandwich[own] @ root.T / dispersion)
        stretch[own] = (inverse @ (axes * np.sqrt(np.maximum(ratios, 1))) @ axes.T @ root).T
        return cls(dispersion, stretch)


@dataclass(frozen=True, eq=False)
class _Target:
    """The likelihood to a `power`, times the prior, in straightened coordinates.

    Larger slopes raise every bag's predictor, so the intercept must fall: in `theta` the mass lies
    on a cone. A *point* has the bags' typical level in the intercept's place. That is a shear, so
    the density needs no Jacobian.
    """

    likelihood: Likelihood
    estimate: Array
    power: float
    spike: Array
    prior_sds: Array
    #: Marks the parameters that stay at their estimates.
    held: Array

    @cached_property
    def _prior(self) -> tuple[Array, Array]:
        means = np.where(self.held, self.estimate, self.likelihood.prior()[0])
        return means, np.where(self.held, _HELD_SD, self.prior_sds)

    @cached_property
    def _all_bags(self) -> SinglePrecision:
        return SinglePrecision(self.likelihood)

    @cached_property
    def _raising(self) -> Array:
        """For each logit, the move of `theta` that raises it by one; zeros if there is none."""
        parameters, basis = self.likelihood.parameters, self.likelihood.basis
        intercept = np.sign(basis.level) * (np.arange(len(basis.scale)) == basis.intercept)
        locations = [[-float(extra.location) for extra in parameters.extras]] * parameters.n_logits
        return np.hstack([np.kron(np.eye(parameters.n_logits), intercept), locations])

    @cached_property
    def _few_bags(self) -> SinglePrecision:
        """Bags at even quantiles of the fitted predictor, so that the data's order is no matter."""
        sample = subsample(self.likelihood)
        blocks, order = sample.blocks.map(replace), sample.bag_logits(self.estimate)[0].argsort()
        mass = np.concatenate([block.outcome.weights for block in blocks])[order].cumsum()
        count = min(_LEVEL_BAGS, 1 + int(mass[-1]) // 3)
        chosen = order[np.searchsorted(mass, (np.arange(count) + 0.499) / count * mass[-1])]
        bounds = np.cumsum([0] + [block.layout.n_bags for block in blocks])
        parts = [
            block.take(chosen[(first <= chosen) & (chosen < last)] - first)
            for block, (first, last) in zip(blocks, pairwise(bounds), strict=True)
        ]
        few = LocalBlocks(parts, sample.n_logits).thinned(1)
        return SinglePrecision(replace(sample, blocks=few))

    def _lift(self, points: Array) -> Array:
        """Return the move of `theta` by which the slopes raise the bags' typical level."""
        if not (self._raising.any() and np.isfinite(self.spike).any()):
            return np.zeros_like(points)
        held = np.where(self._raising.any(axis=0), self._anchor, points)
        return self._few_bags.levels(held) @ self._raising

    @cached_property
    def _anchor(self) -> Array:
        """The intercepts at which levels are measured. They matter if probabilities are pooled."""
        mean, sd = self._prior
        return np.clip(self.estimate, mean - sd, mean + sd)

    def to_theta(self, points: Array) -> Array:
        return points - self._lift(points)

    def log_density(self, points: Array) -> Array:
        thetas, (mean, sd) = self.to_theta(points), self._prior
        loglike = self.likelihood.profiled(self._all_bags.values(thetas))
        vague = (((thetas - mean) / sd) ** 2).sum(axis=1) / 2
        cauchy = np.log(1 + (thetas / self.spike) ** 2).sum(axis=1)
        return self.power * loglike - vague - cauchy + np.log(mixture_weight(thetas, self.spike))

    @cached_property
    def _levelled_off(self) -> Array:
        """Marks a rule's parameter whose error is too large to say where its mass lies."""
        own = self.likelihood.parameters.is_of_rule & ~self.held
        if not own.any():
            return own
        variances = np.diag(np.linalg.inv(_information(self.likelihood, self.estimate)))
        return own & (variances > 4 * _PARABOLA_REACH**2) & (np.abs(self.estimate) > 2)

    def peak(self, theta: Array, information: Array) -> tuple[Array, Array]:
        """Return the mean and covariance of a normal approximation near a maximum, as a point."""
        (mean, sd), information, centre = self._prior, self.power * information, theta
        # Where the likelihood has levelled off in a rule's parameter, a parabola is only local.
        information = information + np.diag(self._levelled_off / _PARABOLA_REACH**2)
        for _ in range(3):
            # Near the centre, the Cauchy prior pulls about as a normal one of this variance.
            cov = np.linalg.inv(information + np.diag(sd**-2 + 1 / (self.spike**2 + centre**2)))
            centre = cov @ (information @ theta + mean / sd**2)
        # The lift is differenced over the peak's own width, since it is rough on a finer scale.
        steps = np.linalg.cholesky((cov + cov.T) / 2).T
        ahead, behind = np.split(self._lift(centre + np.vstack([steps, -steps])), 2)
        steps = steps + (ahead - behind) / 2
        return centre + self._lift(centre[None])[0], steps.T @ steps

    def guide(self, peaks: list[tuple[Array, Array]]) -> Mixture:
        """Cover each peak, the ball around zero slopes, and the axes that lead out of it."""
        (centre, cov), rough = peaks[0], np.isfinite(self.spike)
        shares = [0.3 / len(peaks)] * len(peaks) + [0.15]
        means = [peak[0] for peak in peaks] + [centre]
        covs = [1.2 * peak[1] for peak in peaks] + [_widened(cov, np.where(rough, 1.8, 1.3))]
        if (flat := self._levelled_off).any():
            # The mass lies between the estimate and the prior's mean.
            shares.append(0.5)
            far = np.clip(centre, -2.5 * self._prior[1], 2.5 * self._prior[1])
            means.append(np.where(flat, 0.6 * far, centre))
            covs.append(1.5 * cov * np.outer(~flat, ~flat) + np.diag(flat * (0.3 * far) ** 2))
        # With zero slopes a rule's own parameter has no effect, and so follows its prior.
        free, (mean, sd) = rough | self.likelihood.parameters.is_of_rule, self._prior
        ball = 1.5 * cov * np.outer(~free, ~free) + np.diag(
            free * np.where(rough, self.spike, sd) ** 2
        )
        axes = np.argsort(-np.abs(centre) / self.spike)[: min(rough.sum(), _AXES)]
        shapes = [ball, _widened(ball, np.where(rough, 1.8, 1))]
        shapes += [_widened(ball, np.where(np.arange(len(ball)) == at, 4, 1)) for at in axes]
        shares += [0.15, 0.15] + [0.25 / len(axes) for _ in axes]
        means += [np.where(free, mean, centre)] * len(shapes)
        return Mixture(np.array(shares) / sum(shares), np.array(means), np.array(covs + shapes))


def _widened(cov: Array, factors: Array) -> Array:
    return cov * np.outer(factors, factors)
