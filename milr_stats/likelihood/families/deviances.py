"""Half deviances and saturated log-likelihoods that keep their digits.

statsmodels' own clip tiny ratios, and at large counts their rounding hides the last steps of a fit.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.polynomial import Polynomial
from scipy.special import digamma, gammaln, polygamma, xlogy

from milr_stats._support import Array

# Stirling's series, in 1 / x. It is exact to rounding below `_SERIES_WITHIN`.
_SERIES = Polynomial([0, 1 / 12, 0, -1 / 360, 0, 1 / 1260, 0, -1 / 1680, 0, 1 / 1188])
_SERIES_WITHIN = 0.05
_STIRLING = [_SERIES.deriv(order) for order in range(3)]


def gap(ratio: Array) -> Array:
    """Return r − 1 − log r. An error in r moves it only in proportion to r − 1."""
    return ratio - 1 - np.log(ratio)


def of_counts(counts: Array, mean: Array, alpha: Any = None) -> Array:
    """Return the half deviance of Poisson counts, or with `alpha` of negative binomial ones."""
    rest: Any = 0.0
    if alpha is not None:
        ratio = (1 + alpha * counts) / (1 + alpha * mean)
        mean, rest = mean * ratio, gap(ratio) / np.maximum(alpha, 1e-300)
    some = np.where(counts > 0, counts, 1)
    return np.where(counts > 0, counts * gap(mean / some), mean) + rest


def saturated_poisson(counts: Array) -> Array:
    return xlogy(counts, counts) - counts - gammaln(counts + 1)


def overdispersion(counts: Array, alpha: Any) -> Array:
    """Return what a negative binomial's `alpha` adds to `saturated_poisson`."""
    return stirling(alpha / (1 + alpha * counts)) - stirling(alpha) - np.log1p(alpha * counts) / 2


def stirling(inverse: Any, order: int = 0) -> Array:
    """Return log Γ(x) less Stirling's formula, or a derivative of that, in `inverse` = 1 / x."""
    x = 1 / np.maximum(inverse, _SERIES_WITHIN)
    if order == 0:
        far = gammaln(x) - (x - 0.5) * np.log(x) + x - np.log(2 * np.pi) / 2
    else:
        far = -(x**2) * (digamma(x) - np.log(x)) - x / 2
        if order == 2:
            far = x**4 * polygamma(1, x) - x**3 - x**2 / 2 - 2 * x * far
    return np.where(inverse < _SERIES_WITHIN, _STIRLING[order](inverse), far)
