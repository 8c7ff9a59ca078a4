"""The test of the bags' summed counts, of genes or of the levels of a factor."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import special

from milr_stats._support import Array
from milr_stats.inference.screening.design import BagDesign, Untestable
from milr_stats.inference.screening.regression import Contrasts, Regression

#: Fewer features than this say too little of their depth, or of each other's variance.
FEWEST_GENES = 30
# A feature needs the least total, and the ample one if it has less than this share of all counts.
_LEAST_TOTAL, _AMPLE_TOTAL, _RARE_SHARE = 10, 200, 1e-4
# From this mean count on, a ratio has a steady median, and its logarithm a variance near 1 / mean.
_AMPLE_COUNT = 5
# The squared coefficient of variation between bags, until it is estimated, and its range.
_FIRST_DISPERSION, _DISPERSIONS = 0.1, (1e-3, 5.0)
# A feature gets weights of its own if they are below a quarter of the common ones in bags that
# carry a tenth of those. That costs a regression for each, and otherwise changes little.
_LIGHTER, _LIGHTER_SHARE = 0.25, 0.1
# The slope of E log(Y + ½) in log2 E Y is held above the error of its integral.
_LEAST_SLOPE = 1e-3
# A trend is drawn through at most so many groups of features.
_TREND_GROUPS = 20
# Features from which the spread of variances is estimated, and the degrees of freedom it may give.
_FOR_A_SPREAD, _PRIOR_DFS = 300, np.geomspace(0.1, 1000, 200)
# Nodes of the trapezoid rule in log u, for `_mean_log`.
_STEP = 0.6
_NODES = np.exp(np.arange(-9, 25, _STEP))


def size_factors(sums: Array, copies: Array) -> Array:
    """Return each bag's depth by the median of ratios (Anders and Huber 2010), as a total count.

    The ratios are those of the well-expressed genes. A bag too shallow for them keeps its total.
    """
    totals = sums.sum(axis=1)
    if not (filled := totals > 0).any():
        return totals
    weights = copies * filled / (copies @ filled)
    shares = weights / np.where(filled, totals, 1) @ sums
    ample = shares * np.exp(weights[filled] @ np.log(totals[filled])) >= _AMPLE_COUNT
    if ample.sum() < FEWEST_GENES:
        ample = (shares >= np.sort(shares)[-FEWEST_GENES:][0]) & (shares > 0)
    medians = np.median(sums[:, ample] / shares[ample], axis=1)
    deep = (medians > 0) & (totals * np.median(shares[ample]) >= _AMPLE_COUNT)
    if not deep.any():
        return totals
    return np.where(deep, medians / _median(medians[deep] / totals[deep], copies[deep]), totals)


def _median(values: Array, copies: Array) -> float:
    order = np.argsort(values)
    return values[order[np.searchsorted(copies[order].cumsum(), copies.sum() / 2)]]


def steady_total(design: BagDesign, sums: Array) -> Array:
    """Return each bag's count of the majority of levels whose shares change most typically.

    Shares add up to one, so that when one level expands all others fall (Zhou et al. 2022).
    """
    sizes, means = sums.sum(axis=1), np.average(sums, axis=0, weights=design.copies)
    levels = np.flatnonzero(means >= min(_AMPLE_COUNT, np.sort(means)[-3:][0]))
    effects = np.nan_to_num(log_rates(design, sums[:, levels], sizes)[0].effects[:, design.tested])
    distances = np.linalg.norm(effects - np.median(effects, axis=0), axis=1)
    steady = levels[np.argsort(distances, kind="stable")[: len(levels) // 2 + 1]]
    return np.maximum(sums[:, steady].sum(axis=1), 0.5)


def log_rates(design: BagDesign, sums: Array, depths: Array) -> tuple[Contrasts, Array]:
    """Regress log2 of the sums (bags, features) over the depths. Return the mean counts too."""
    copies = design.copies
    depths = depths / np.average(depths, weights=copies)
    totals = copies @ sums
    means = totals / copies.sum()
    # Thousands of genes that are too rare to be found would dilute the false discovery rate.
    rare = min(_AMPLE_COUNT, _RARE_SHARE * _median(sums.sum(axis=1) / depths, copies))
    least = np.clip(rare * copies.sum(), _LEAST_TOTAL, _AMPLE_TOTAL)
    tested = (totals >= least) & (copies @ (sums > 0) > 1)
    found = Contrasts.blank(len(means), len(design.contrasts))
    if not tested.any():
        return found, means

    ample = tested & (means >= min(_AMPLE_COUNT, means[tested].max()))
    excess = _dispersions(design, sums, depths, means, ample)
    for middle, features in _octaves(means, tested):
        dispersion = float(np.clip(_trend(np.log2(means[ample]), excess, middle), *_DISPERSIONS))
        expected, steps = 2**middle * depths, np.log2(means[features]) - middle
        logs = _log_changes(sums.T[features], expected, steps, dispersion)
        regression = Regression(design, _precision(expected, dispersion))
        found.put(features, regression.fit(logs))
        # A gene that is all but off in a donor or a batch says little there, so it is reweighted.
        fitted = expected * np.exp2(
            np.clip(regression.fitted_by_terms(logs) + steps[:, None], -40, 40)
        )
        common = copies * _precision(expected, dispersion)
        lighter = copies * _precision(fitted, dispersion) < _LIGHTER * common
        uneven = (lighter & (expected > _AMPLE_COUNT)) @ common > _LIGHTER_SHARE * common.sum()
        for feature, own in zip(features[uneven, None], fitted[uneven], strict=True):
            logs = _log_changes(sums.T[feature], own, np.zeros(1), dispersion)
            with suppress(Untestable):
                found.put(feature, Regression(design, _precision(own, dispersion)).fit(logs))
    return found, means


def _precision(expected: Array, dispersion: float) -> Array:
    return 1 / (1 / expected + dispersion)


def _log_changes(sums: Array, expected: Array, steps: Array, dispersion: float) -> Array:
    """Return log(sum + ½) as the log2 change from each feature's expectation that it estimates.

    That is 2 to the feature's one of `steps`, times `expected`. In a shallow bag the logarithm is
    biased, which would pass for an effect, and it follows the rate less than fully.
    """
    low, mid, high = (_mean_log(expected * 2**step, dispersion) for step in (-0.5, 0, 0.5))
    steps = steps[:, None]
    centres = mid + steps * (high - low + steps * 2 * (high - 2 * mid + low))
    return (np.log(sums + 0.5) - centres) / np.maximum(high - low, _LEAST_SLOPE)


def _dispersions(
    design: BagDesign, sums: Array, depths: Array, means: Array, ample: Array
) -> Array:
    """Return the residual variance beyond Poisson's of each `ample` feature's log rate."""
    excess = np.zeros(len(means))
    for middle, features in _octaves(means, ample):
        expected, steps = 2**middle * depths, np.log2(means[features]) - middle
        logs = _log_changes(sums.T[features], expected, steps, _FIRST_DISPERSION) * np.log(2)
        regression = Regression(design, _precision(expected, _FIRST_DISPERSION))
        free = design.copies * regression.root**2 * (1 - regression.leverages)
        poisson = free @ (1 / depths) / means[features]
        excess[features] = (regression.residual_squares(logs) - poisson) / free.sum()
    # A few features that are on in some bags and off in others would set the trend.
    return np.minimum(excess[ample], np.quantile(excess[ample], 0.9))


def _octaves(means: Array, chosen: Array) -> Iterator[tuple[float, Array]]:
    """Yield log2 of a mean count, and the features within √2 of it, which share their weights."""
    features = np.flatnonzero(chosen)
    octaves = np.floor(np.log2(means[features]) + 1e-9)
    for octave in np.unique(octaves):
        yield octave + 0.5, features[octaves == octave]


def _mean_log(means: Array, dispersion: float) -> Array:
    """Return E log(Y + ½) for negative binomial Y.

    By Frullani's integral, E log Z is that of (exp(−u) − E exp(−u Z)) / u over u > 0, and the
    generating function gives the last term. Here Z = (Y + ½) / (mean + ½).
    """
    t = _NODES / (means[:, None] + 0.5)
    generating = np.exp(-t / 2 - np.log1p(-dispersion * means[:, None] * np.expm1(-t)) / dispersion)
    return np.log(means + 0.5) + _STEP * (np.exp(-_NODES) - generating).sum(axis=1)


def _trend(x: Array, y: Array, at: Array | float, least: int = FEWEST_GENES) -> Any:
    """Join the means of groups of at `least` so many neighbours by straight lines."""
    count = int(np.clip(len(x) // least, 1, _TREND_GROUPS))
    # Equal values stay together, so that the features' order does not matter.
    edges = np.quantile(x, np.arange(1, count) / count) + 1e-9
    groups = np.unique(np.searchsorted(edges, x), return_inverse=True)[1]
    sizes = np.bincount(groups)
    return np.interp(at, np.bincount(groups, x) / sizes, np.bincount(groups, y) / sizes)


def moderated(found: Contrasts, means: Array) -> Contrasts:
    """Shrink the residual variances towards their trend in the mean count (Smyth 2004)."""
    scale, df = found.scale.copy(), found.df.copy()
    for kind, contrast in np.ndindex(len(scale), scale.shape[2]):
        known = np.isfinite(found.effects[:, contrast] + df[kind, :, contrast])
        if known.sum() >= FEWEST_GENES:
            at = kind, known, contrast
            prior, prior_df = _prior(scale[at], df[at], np.log2(means[known]))
            scale[at] = (prior_df * prior + df[at] * scale[at]) / (prior_df + df[at])
            df[at] += prior_df
    return replace(found, scale=scale, df=df)


def _prior(scale: Array, df: Array, x: Array) -> tuple[Array, Array]:
    """Match the mean and variance of the log variances to those of a scaled F."""

    def shortfall(df: Array) -> Array:
        return np.log(df / 2) - special.digamma(df / 2)

    logs = np.log(np.maximum(scale, 1e-5 * np.median(scale))) + shortfall(df)
    trend = _trend(x, logs, x)
    # Rare genes vary as Poisson's law says, and abundant ones each in its own way.
    sampling = special.polygamma(1, df / 2)
    beyond = _trend(x, (logs - trend) ** 2 - sampling, x, _FOR_A_SPREAD)
    # A spread below its own standard error is no evidence that the variances are all equal.
    count = min(len(x), max(_FOR_A_SPREAD, len(x) / _TREND_GROUPS))
    error = np.sqrt(np.mean(special.polygamma(3, df / 2) + 2 * sampling**2) / count)
    spreads = special.polygamma(1, _PRIOR_DFS / 2)
    prior_df = np.interp(-np.maximum(beyond, error), -spreads, _PRIOR_DFS)
    return np.exp(trend - shortfall(prior_df)), prior_df
