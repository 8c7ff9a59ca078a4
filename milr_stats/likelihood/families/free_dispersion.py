"""The negative binomial, with its alpha as a parameter of the likelihood."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.polynomial import Polynomial

from milr_stats._support import Array
from milr_stats.likelihood.families import deviances
from milr_stats.likelihood.families.family import ExtraTerms, Family, ResponseSummary, Terms
from milr_stats.likelihood.families.glm import COUNTS, Exponential
from milr_stats.likelihood.families.outcome import Outcome
from milr_stats.likelihood.pooling.extra import Extra

# (log(1 + u) − u) / u², exact to rounding for |u| below `_NEAR`.
_SERIES, _NEAR = Polynomial([-((-1) ** n) / (n + 2) for n in range(12)]), 0.03
_SERIES_SLOPE = _SERIES.deriv()
# An alpha below this is zero.
_EDGE = 1e-14


@dataclass(frozen=True)
class FreeDispersion(Exponential):
    """The extra is t, and alpha = t², so that Poisson's alpha of zero is an ordinary maximum.

    The alpha in `distribution` is only where the search starts. As in R's `glm.nb`, the
    information is the expected one on the mean, the observed one on alpha, and none between them.
    """

    @property
    def extras(self) -> tuple[Extra, ...]:
        return (Extra("alpha", "square", (float(np.sqrt(self.distribution[1])),), profiled=True),)

    @property
    def traits(self) -> set[str]:
        return super().traits | {"estimated alpha"}

    def fitted_to(self, response: ResponseSummary) -> Self:
        found = super().fitted_to(response)
        # Half of what the counts show without covariates, but not zero, which is stationary.
        excess = max(response.sd**2 / response.mean - 1, 0.5)
        return replace(found, distribution=("NegativeBinomial", excess / response.mean / 2))

    def is_like(self, other: Family) -> bool:
        counts = isinstance(other, Exponential) and other.distribution[0] in COUNTS
        return counts and self.link == other.link  # type: ignore[attr-defined]

    def at(self, extra: Array) -> Exponential:
        alpha = float(extra.item()) ** 2
        held = ("NegativeBinomial", alpha) if alpha > _EDGE else ("Poisson",)
        return Exponential(held, self.link, 1.0, self.mean, self.sd)

    def loglike(self, logits: Array, outcome: Outcome, extra: Array) -> Array:
        counts, mean, alpha = outcome.labels, self._mean(logits[..., 0, :]), extra**2
        distinct, places, saturated = outcome.derived("distinct counts", _distinct)
        possible = (mean > 0) & (mean < np.inf)
        misfit = deviances.of_counts(counts, np.where(possible, mean, 1), alpha)
        best = (saturated + deviances.overdispersion(distinct, alpha))[..., places]
        return np.where(possible, best - misfit, -np.inf)

    def terms(self, logits: Array, outcome: Outcome, extra: Array) -> Terms:
        (mean,), (rate,) = self.unlinked(logits, outcome)
        t, counts = extra.item(), outcome.labels
        alpha, spread = t**2, 1 + t**2 * mean
        error = (counts - mean) / spread
        residual, weight = error * rate / mean, rate**2 / (mean * spread)
        excess = weight * error * (1 + 2 * alpha * mean) / mean - error * self._bend(logits) / mean

        distinct, places, _ = outcome.derived("distinct counts", _distinct)
        slope, bend = _of_saturated(distinct, alpha)[:, places] - _of_misfit(counts, mean, alpha)
        # −∂²ℓ/∂t² = −4 alpha ℓ″ − 2 ℓ′, and at a maximum one of the two is zero.
        observed = -4 * alpha * bend - 2 * slope
        own = -4 * alpha * bend if alpha > _EDGE else observed
        if not outcome.total(own) > 0:
            # Far from the maximum. The solvers need something positive to steer by.
            own = 4 * alpha * slope**2 if alpha > _EDGE else -own
        information, cross = outcome.total(own).reshape(1, 1), np.zeros((1, len(counts)))
        return Terms(
            self.loglike(logits, outcome, extra),
            np.array([residual, 2 * t * slope]),
            weight[None],
            excess,
            ExtraTerms(
                cross,
                information,
                outcome.total(observed) - information,
                lambda cov: own * cov.item(),
                cross_excess=(2 * t * error * rate / spread)[None],
            ),
        )


def _distinct(outcome: Outcome) -> tuple[Array, Array, Array]:
    distinct, places = np.unique(outcome.labels, return_inverse=True)
    return distinct, places, deviances.saturated_poisson(distinct)


def _of_saturated(counts: Array, alpha: float) -> Array:
    """Return the first two derivatives of `deviances.overdispersion` in alpha."""
    share = 1 / (1 + alpha * counts)
    (first, first_alone), (second, second_alone) = (
        (deviances.stirling(alpha * share, order), deviances.stirling(alpha, order))
        for order in (1, 2)
    )
    slope = first * share**2 - first_alone - counts * share / 2
    bend = second * share**4 - 2 * first * counts * share**3 - second_alone
    return np.array([slope, bend + (counts * share) ** 2 / 2])


def _of_misfit(counts: Array, mean: Array, alpha: float) -> Array:
    """Return those of the half deviance.

    With e = (y − μ) / (1 + alpha μ) and u = alpha e, the first is e² (log(1 + u) − u) / u².
    """
    spread = 1 + alpha * mean
    error, ratio = (counts - mean) / spread, (1 + alpha * counts) / spread
    near = np.abs(u := alpha * error) < _NEAR
    far = np.where(near, 1, u)
    value = np.where(near, _SERIES(u), -deviances.gap(ratio) / far**2)
    rate = np.where(near, _SERIES_SLOPE(u), -(1 / ratio + 2 * value) / far)
    return error**2 * np.array([value, (error * rate - 2 * mean * value) / spread])
