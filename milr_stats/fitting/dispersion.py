"""The scale of a family that has one, estimated as statsmodels' `GLM` does."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from milr_stats._support import Array
from milr_stats.likelihood.engine.derivatives import BlockState, Level
from milr_stats.likelihood.engine.likelihood import Likelihood

# A perfect fit keeps this share of the null model's scale, so that nothing divides by zero.
_LEAST_SHARE = 1e-28


def pearson_chi2(likelihood: Likelihood, theta: Array) -> float:
    return float(likelihood.sum(theta, _squares)[0])


def _squares(state: BlockState) -> tuple[Array]:
    residuals = state.family.residuals("pearson", state.pooled.logits, state.outcome, state.extra)
    return (state.outcome.total(residuals[0] ** 2),)


def _rescaled(likelihood: Likelihood, theta: Array, n_spent: float) -> Likelihood:
    family: Any = likelihood.family
    if family.dispersion is None or likelihood.unit.codes is not None:
        return likelihood
    scale = pearson_chi2(likelihood, theta) / max(likelihood.moments.nobs - n_spent, 1)
    return replace(
        likelihood, family=replace(family, scale=max(scale, _LEAST_SHARE * family.scale))
    )


def at_estimated_scale(likelihood: Likelihood, theta: Array, n_params: float) -> Likelihood:
    """Return the likelihood at Pearson's χ² over the residual degrees of freedom."""
    return _rescaled(likelihood, theta, n_params)


def as_reported(likelihood: Likelihood, theta: Array, n_params: float) -> Likelihood:
    """Return the likelihood whose value is `llf`: under least squares, at the best scale."""
    least_squares = getattr(likelihood.family, "is_least_squares", False)
    return _rescaled(likelihood, theta, 0 if least_squares else n_params)


def reported_loglike(likelihood: Likelihood, theta: Array, n_params: float) -> float:
    return as_reported(likelihood, theta, n_params).evaluate(theta, Level.VALUE).value
