"""A family of measurements whose scale is a parameter of the likelihood."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from milr_stats._support import Array
from milr_stats.likelihood.families.deviances import stirling
from milr_stats.likelihood.families.family import ExtraTerms, ResponseSummary, Terms
from milr_stats.likelihood.families.glm import Exponential, var_weights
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

    def fitted_to(self, response: ResponseSummary) -> Self:
        found = self._held(1.0).fitted_to(response)
        return replace(self, scale=found.scale, mean=found.mean, sd=found.sd)

    def at(self, extra: Array) -> Exponential:
        return self._held(float(np.exp(extra.item())))

    def _normaliser(self, t: Array, outcome: Outcome) -> Array:
        """Return A(t). Gamma's is the Gaussian's, less the rest of Stirling's series."""
        if self.distribution[0] != "Gamma":
            return -t / 2
        return -t / 2 - stirling(np.exp(t) / var_weights(outcome))

    def _normaliser_slopes(self, t: Array, outcome: Outcome) -> tuple[Any, Any]:
        if self.distribution[0] != "Gamma":
            return -0.5, 0.0
        scale = np.exp(t) / var_weights(outcome)
        slope = scale * stirling(scale, 1)
        return -0.5 - slope, -slope - scale**2 * stirling(scale, 2)

    def loglike(self, logits: Array, outcome: Outcome, extra: Array) -> Array:
        constant = self.saturated(outcome) - self._normaliser(np.log(self.scale), outcome)
        misfit = self.deviances(logits, outcome) * np.exp(-extra) / 2
        return constant + self._normaliser(extra, outcome) - misfit

    def terms(self, logits: Array, outcome: Outcome, extra: Array) -> Terms:
        # Whatever depends on the logit is proportional to 1 / scale.
        base, factor = super().terms(logits, outcome, extra), self.scale * np.exp(-extra)
        misfit = self.deviances(logits, outcome) * np.exp(-extra) / 2
        slope, bend = self._normaliser_slopes(extra, outcome)
        residual, own = factor * base.residual, misfit - bend
        information = outcome.total(own).reshape(1, 1)
        return Terms(
            base.loglike,
            np.vstack([residual, slope + misfit]),
            factor * base.weight,
            None if base.excess is None else factor * base.excess,
            ExtraTerms(residual, information, 0 * information, lambda cov: own * cov.item()),
        )
