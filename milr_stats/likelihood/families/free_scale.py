"""A family of measurements whose scale is a parameter of the likelihood."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import digamma, gammaln, polygamma

from milr_stats._support import Array
from milr_stats.likelihood.families.family import ExtraTerms, Response, Terms
from milr_stats.likelihood.families.glm import Exponential
from milr_stats.likelihood.families.outcome import Outcome
from milr_stats.likelihood.pooling.extra import Extra


@dataclass(frozen=True)
class FreeScale(Exponential):
    """The extra is t = log(scale), and the field `scale` is only where the search starts.

    Under random intercepts the coefficients depend on the scale, so it cannot wait until after the
    fit. With D the deviance, ℓ = c(y) + A(t) − D exp(−t) / 2. The information is the observed one.
    """

    @property
    def dispersion(self) -> None:
        return None

    @property
    def extras(self) -> tuple[Extra, ...]:
        return (Extra("scale", "positive", (float(np.log(self.scale / 2)),)),)

    def _held(self, scale: float) -> Exponential:
        return Exponential(self.distribution, self.link, scale, self.mean, self.sd)

    def fitted_to(self, response: Response) -> Self:
        found = self._held(1.0).fitted_to(response)
        return replace(self, scale=found.scale, mean=found.mean, sd=found.sd)

    def _normaliser(self, t: Array) -> tuple[Array, Array | float, Array | float]:
        """Return A(t) and its first two derivatives."""
        if self.distribution[0] != "Gamma":
            return -t / 2, -0.5, 0.0
        # In the shape k = exp(−t), A = k log k − k − log Γ(k), and d/dt = −k d/dk.
        k = np.exp(-t)
        slope = k * (t + digamma(k))
        return -k * (t + 1) - gammaln(k), slope, k - k**2 * polygamma(1, k) - slope

    def loglike(self, logits: Array, outcome: Outcome, extra: Array) -> Array:
        constant = self.saturated(outcome) - self._normaliser(np.log(self.scale))[0]
        misfit = self.deviances(logits, outcome) * np.exp(-extra) / 2
        return constant + self._normaliser(extra)[0] - misfit

    def terms(self, logits: Array, outcome: Outcome, extra: Array) -> Terms:
        # Whatever depends on the logit is proportional to 1 / scale.
        base, factor = super().terms(logits, outcome, extra), self.scale * np.exp(-extra)
        misfit = self.deviances(logits, outcome) * np.exp(-extra) / 2
        _, slope, bend = self._normaliser(extra)
        residual, own = factor * base.residual, misfit - bend
        information = outcome.total(own).reshape(1, 1)
        return Terms(
            base.loglike,
            np.vstack([residual, slope + misfit]),
            factor * base.weight,
            None if base.excess is None else factor * base.excess,
            ExtraTerms(residual, information, 0 * information, lambda cov: own * cov.item()),
        )

    def _at(self, extra: Array) -> Self:
        return replace(self, scale=float(np.exp(extra.item())))

    def log_tails(self, logits: Array, outcome: Outcome, extra: Array) -> Array:
        return Exponential.log_tails(self._at(extra), logits, outcome, extra)

    def draw(
        self, logits: Array, outcome: Outcome, extra: Array, rng: np.random.Generator
    ) -> dict[str, Array]:
        return Exponential.draw(self._at(extra), logits, outcome, extra, rng)
