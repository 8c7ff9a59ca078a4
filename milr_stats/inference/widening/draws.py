"""Draws of the parameters from the integrated likelihood, and the inference that they give."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import linalg, special, stats

from milr_stats._records import Record
from milr_stats._support import Array

# A quantity's distribution is kept as its quantiles at these normal scores. Beyond the last, two
# thousand draws say nothing, and the tail goes on as a normal one does.
_SCORES = np.linspace(-3, 3, 13)
# Each is the mean of the quantiles at these distances from it, which steadies it.
_BLUR = np.array([-0.2, 0.0, 0.2])
# Quantities that are sorted at a time.
_CHUNK = 256


class Quantiles(NamedTuple):
    """The quantiles (13, n) of n quantities, as a rising function of the normal score.

    An interval and a p-value read the same function in the two directions, so they agree at
    every level. With `df`, scores are referred to Student's t.
    """

    values: Array
    df: float | None = None

    def ends(self, alpha: float) -> Array:
        """Return central intervals of level 1 − `alpha`, shape (n, 2)."""
        score = -(
            special.ndtri(alpha / 2) if self.df is None else special.stdtrit(self.df, alpha / 2)
        )
        # The weight of each quantile in a linear interpolation.
        weights = np.array([np.interp(score, _SCORES, row) for row in np.eye(len(_SCORES))])
        if score > _SCORES[-1]:
            weights[-1] = score / _SCORES[-1]
            weights[len(_SCORES) // 2] = 1 - weights[-1]
        return np.column_stack([weights[::-1] @ self.values, weights @ self.values])

    def scores(self, values: Array | float = 0.0) -> Array:
        """Return the normal score at which each quantity has its value."""
        gaps, each = self.values - values, np.arange(self.values.shape[1])
        below = (gaps < 0).sum(axis=0)
        inside, middle = (below > 0) & (below < len(_SCORES)), len(_SCORES) // 2
        one = np.where(inside, below - 1, middle)
        other = np.minimum(below, len(_SCORES) - 1)
        with np.errstate(divide="ignore", invalid="ignore"):
            share = gaps[one, each] / (gaps[one, each] - gaps[other, each])
            return _SCORES[one] + share * (_SCORES[other] - _SCORES[one])

    def pvalues(self, values: Array | float = 0.0) -> Array:
        """Return the smallest alpha at which each interval leaves out its value."""
        scores = -np.abs(self.scores(values))
        return 2 * (special.ndtr(scores) if self.df is None else special.stdtr(self.df, scores))


@dataclass(frozen=True, eq=False)
class Draws(Record):
    """Draws of `theta`, held as `centre` plus `deviations` (M, n_params) in single precision.

    Each parameter with a finite `spike` has a Cauchy prior of that scale, except where it is the
    one in question: its own prior is then flat. The draws are from the mixture of all these
    posteriors, so that weights turn them into any one; `integrated` gives the reasons.
    `dispersion` is the design effect that divided the log-likelihood, and `stickiness` is near one
    if the chains did not move.
    """

    centre: Array
    deviations: Array
    spike: Array
    dispersion: float
    stickiness: float

    @cached_property
    def thetas(self) -> Array:
        return self.centre + self.deviations

    @property
    def n_rough(self) -> int:
        """The number of coefficients whose columns vary within bags."""
        return int(np.isfinite(self.spike).sum())

    def halved(self) -> Draws:
        """Return every other draw, for quantities that each cost a pass over the rows."""
        return replace(self, deviations=self.deviations[::2])

    @cached_property
    def _regression(self) -> Array:
        """Takes a quantity's values to its slopes in `theta`, by least squares."""
        centred = self.thetas - self.thetas.mean(axis=0)
        sd = np.maximum(centred.std(axis=0), 1e-300)
        return np.linalg.pinv(centred / sd) / sd[:, None]

    def _weights(self, values: Array) -> Array:
        """Return weights (n, M) that flatten the prior along each quantity's own direction."""
        rough = np.isfinite(self.spike)
        slopes = (values - values.mean(axis=1, keepdims=True)) @ self._regression.T
        variances = slopes**2 @ np.where(rough, self.spike, self.thetas.std(axis=0)) ** 2
        along = slopes[:, rough] @ self.thetas[:, rough].T
        own = 1 + along**2 / np.maximum(variances, 1e-300)[:, None]
        return own / mixture_weight(self.thetas, self.spike)

    def quantiles(self, values: Array, df: float | None = None) -> Quantiles:
        """Return the distribution of n quantities, from their `values` (M, n) at `thetas`.

        They should be on a scale without bounds, such as a logit. One that is not finite at every
        draw gets NaN.
        """
        quantiles = np.full((len(_SCORES), values.shape[1]), np.nan)
        known = np.flatnonzero(np.isfinite(values).all(axis=0))
        for first in range(0, len(known), _CHUNK):
            some = known[first : first + _CHUNK]
            rows = np.ascontiguousarray(values[:, some].T, dtype=float)
            quantiles[:, some] = _quantiles(rows, self._weights(rows)).T
        return Quantiles(quantiles, df)

    def joint_pvalue(self, matrix: Array, values: Array, df: float | None = None) -> float:
        """Test `matrix` @ theta = `values`, which has full rank.

        The hypotheses are turned as little as will make them uncorrelated, and their squared normal
        scores are added. Where the likelihood is quadratic, that is Wald's test.
        """
        # Solve for some of the parameters, so that it does not matter how the rows were written.
        pivots = matrix[:, linalg.qr(matrix, mode="r", pivoting=True)[1][: len(matrix)]]
        gaps = np.linalg.solve(pivots, (self.thetas @ matrix.T - values).T).T
        gaps /= gaps.std(axis=0)
        spectrum, axes = linalg.eigh(np.atleast_2d(np.cov(gaps.T)))
        turned = gaps @ (axes / np.sqrt(np.maximum(spectrum, 1e-12))) @ axes.T
        statistic, count = np.sum(self.quantiles(turned).scores() ** 2), len(matrix)
        if df is None:
            return float(stats.chi2.sf(statistic, count))
        return float(stats.f.sf(statistic / count, count, df))


def mixture_weight(thetas: Array, spike: Array) -> Array:
    """Return the sum of the priors that each free one parameter, over the one that frees none."""
    return max(np.isfinite(spike).sum(), 1) + ((thetas / spike) ** 2).sum(axis=1)


def _quantiles(values: Array, weights: Array) -> Array:
    """Return each row's weighted quantiles at `_SCORES`."""
    order, rows = values.argsort(axis=1), np.arange(len(values))[:, None]
    values, weights = (np.take_along_axis(part, order, axis=1) for part in (values, weights))
    shares = (weights.cumsum(axis=1) - weights / 2) / weights.sum(axis=1, keepdims=True)
    levels = np.clip(special.ndtr(_SCORES[:, None] + _BLUR).ravel(), shares[:, :1], shares[:, -1:])
    # Adding its number to each row lets one interpolation serve them all.
    found = np.interp(levels + rows, (shares + rows).ravel(), values.ravel())
    return found.reshape(len(values), len(_SCORES), -1).mean(axis=2)
