"""Counts that vary more than their family allows: a test, and errors that allow for it."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from scipy import stats

from milr_stats._support import Array
from milr_stats.fitting.dispersion import pearson_chi2
from milr_stats.fitting.jackknife import inverse_root
from milr_stats.fitting.setup import Setup
from milr_stats.likelihood.engine.derivatives import BlockState, Level
from milr_stats.likelihood.engine.likelihood import Likelihood
from milr_stats.likelihood.engine.products import cross_product
from milr_stats.likelihood.families import Exponential, Trials

#: That of the one-sided test. A false alarm costs little, since the sandwich holds either way.
LEVEL = 0.05
# A bag whose leverage is this close to one is fitted exactly, and has no residual.
_EXACT = 1e-7


def is_possible(setup: Setup) -> bool:
    """Whether the bags are independent counts, whose variance the family ties to their mean."""
    family = setup.family
    counts = isinstance(family, Exponential) and family.dispersion is None and not family.extras
    return (counts or isinstance(family, Trials)) and not setup.traits & {"mixed", "survey"}


def check_scale(setup: Setup, scale: Any) -> None:
    if scale is None:
        return
    if "measured" in setup.traits:
        raise ValueError("A measurement's scale is always estimated. Leave scale out.")
    if not np.isscalar(scale) or scale != 1:
        raise ValueError(
            f"scale must be 1, for the family's own variance, not {scale!r}. Leave it out, and "
            "the errors allow for overdispersion where the data show it."
        )


def pearson_scale(likelihood: Likelihood, theta: Array) -> float:
    return pearson_chi2(likelihood, theta) / max(likelihood.moments.nobs - len(theta), 1)


def is_shown(likelihood: Likelihood, theta: Array, bread: Array) -> bool:
    """Test for overdispersion by its score, adjusted for leverage (Dean 1992).

    With e = y − μ and c = 1 + V″/2, the term e² − V′e − V is uncorrelated with the score of μ, and
    has the variance 2cV². Fitting lowers its mean by cVh, with h the leverage. Divided by 1 + V,
    large counts weigh alike, and rare ones do not spoil Satterthwaite's χ² approximation.
    """
    if likelihood.moments.nobs <= len(theta):
        return False
    task = partial(_excess, _in_values(likelihood, bread))
    excess, mean, variance = likelihood.sum(likelihood.parameters.inside(theta), task)
    if not variance > _EXACT:
        return False
    df = 2 * mean**2 / variance
    return bool(stats.chi2.sf(df * (1 + excess / mean), df) < LEVEL)


def meat(likelihood: Likelihood, theta: Array) -> Array:
    """Return HC3's Σ u uᵀ / (1 − h)², but in no direction less than the information.

    Scaling by Pearson's χ² instead would hold only if the excess were in proportion to the mean.
    """
    theta = likelihood.parameters.inside(theta)
    information = likelihood.evaluate(theta, Level.EXPECTED).expected
    root = inverse_root(information)
    task = partial(
        _products, _in_values(likelihood, root @ root.T), pearson_scale(likelihood, theta)
    )
    products = _in_values(likelihood, *likelihood.sum(theta, task))
    if not np.isfinite(products).all():
        return products
    ratios, axes = np.linalg.eigh(root.T @ products @ root)
    directions = information @ root @ axes
    return products + (directions * np.clip(1 - ratios, 0, 1)) @ directions.T


def _in_values(likelihood: Likelihood, matrix: Array) -> Array:
    """Take a covariance from `theta` to the blocks' coordinates, or an information back."""
    return matrix / np.outer(likelihood.scale, likelihood.scale)


def _leverages(cov: Array, state: BlockState) -> Array:
    return np.clip(state.terms.weight[0] * state.covariances(cov)[:, 0, 0], 0, 1)


def _excess(cov: Array, state: BlockState) -> tuple[Array, ...]:
    family: Any = state.family
    errors, variance, slope, bend = family.count_moments(state.pooled.logits, state.outcome)
    c, leverages, weights = 1 + bend / 2, _leverages(cov, state), variance / (1 + variance)
    excess = (errors**2 - slope * errors - variance * (1 - c * leverages)) / (1 + variance)
    means = weights * c * (1 - leverages)
    return tuple(map(state.outcome.total, (excess, means, 2 * weights * means)))


def _products(cov: Array, scale: float, state: BlockState) -> tuple[Array]:
    left, weights = 1 - _leverages(cov, state), state.outcome.weights
    exact = left < _EXACT
    total = cross_product(state.scores(), weights * ~exact / np.maximum(left, _EXACT) ** 2)
    if exact.any():
        # Such a bag is taken to vary as the others do.
        slopes = state.combined(np.ones((1, len(left))))
        total += cross_product(slopes, weights * exact * scale * state.terms.weight[0])
    return (total,)
