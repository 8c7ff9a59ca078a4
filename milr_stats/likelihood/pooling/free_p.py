"""The normalised aggregate function at any real p, with its derivatives in p."""

from __future__ import annotations

from itertools import accumulate

import numpy as np

from milr_stats._support import Array
from milr_stats.frames.bags.layout import Layout
from milr_stats.likelihood.pooling.extra import Extra
from milr_stats.likelihood.pooling.rule import Curvature, ExtraSlopes, Pooled

#: At this p the rule is within log(bag size) / 100 of the maximum, and data cannot tell more.
LARGEST_P = 100.0
#: The solvers see asinh(p). They start from the mean, and from near the maximum and the minimum.
FREE_P = Extra("p", "sinh", (0.0, 2.0, -2.0), prior_sd=2.0, bound=float(np.arcsinh(LARGEST_P)))

# The closed forms divide by p, up to three times. Below this p they lose digits, so bags in which
# p × deviation is below it too use the series, whose first omitted term is then under 1e-9.
_SERIES_BELOW = 0.02


def pool_freely(logits: Array, layout: Layout, p: float) -> Pooled:
    """Pool by s = (1/p) log mean exp(p η), with derivatives in asinh(p) as well."""
    # Centring saves digits that only a small p would lose.
    mean = layout.mean(logits) if abs(p) < 1 else np.zeros(1)
    deviations = logits - layout.expand(mean) if abs(p) < 1 else logits
    log_total, shares = layout.softmax(p * deviations)
    tilted_mean = layout.sum(shares * deviations)
    tilted = deviations - layout.expand(tilted_mean)
    shifts = shares * tilted
    # With K the cumulant function, s − mean = K(p)/p; differentiate p (s − mean) = K twice.
    with np.errstate(all="ignore"):
        rise = (log_total - np.log(layout.instances)) / p
        slope = (tilted_mean - rise) / p
        bend = (layout.sum(shifts * tilted) - 2 * slope) / p
    if abs(p) < _SERIES_BELOW:
        near = abs(p) * layout.max(np.abs(deviations)) < _SERIES_BELOW
        rise, slope, bend = np.where(near, _series(deviations, layout, p), (rise, slope, bend))

    def curvature(multipliers: Array) -> Curvature:
        return Curvature(instance=layout.expand(p * multipliers) * shares, bag=-p * multipliers)

    rate = np.hypot(1, p)
    in_p = rate * slope, rate**2 * bend + p * slope, rate * shifts
    extra = ExtraSlopes(*(part[None] for part in in_p))
    return Pooled(mean + rise, shares, curvature, extra)


def _series(deviations: Array, layout: Layout, p: float) -> Array:
    """Return K(p)/p = Σ κ_n pⁿ⁻¹ / n! and its first two derivatives, up to κ_5."""
    # Products, since a general power takes forty times as long.
    _, second, third, fourth, fifth = map(layout.mean, accumulate([deviations] * 5, np.multiply))
    terms = [
        second / 2,
        third / 6,
        (fourth - 3 * second**2) / 24,
        fifth / 120 - second * third / 12,
    ]
    series = np.array([np.zeros_like(second), *terms])
    polynomial = np.polynomial.polynomial
    return np.array([polynomial.polyval(p, polynomial.polyder(series, n)) for n in range(3)])


def free_values(logits: Array, layout: Layout, p: Array) -> Array:
    """Return the bag predictors alone, for an array of p that broadcasts against them."""
    # The mean, to within so many variances, without dividing by zero or magnifying rounding.
    least = 1e-3 if logits.dtype == np.float32 else 1e-7
    p = np.where(np.abs(p) < least, least, p)
    return (layout.log_total(p * logits) - np.log(layout.instances, dtype=logits.dtype)) / p
