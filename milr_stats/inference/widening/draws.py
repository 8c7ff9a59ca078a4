"""Draws of the parameters from the integrated likelihood, and the covariance that they give."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from milr_stats._support import Array

# Enough to settle all but collinear columns, whose variances then share one factor.
_RESCALINGS = 3


class Draws(NamedTuple):
    """Draws `thetas`, shape (M, n_params), of which each parameter takes its own weights.

    A parameter with a finite `spike` has a Cauchy prior of that scale, except where it is the one
    in question: its own prior is then flat. The draws are from the mixture of all these posteriors,
    so that importance weights turn them into any one; `integrated` gives the reasons.
    """

    thetas: Array
    spike: Array

    @property
    def weights(self) -> Array:
        """For each parameter, a column of weights that flatten its own prior and add up to one."""
        own = 1 + (self.thetas / self.spike) ** 2
        weights = own / mixture_weight(self.thetas, self.spike)[:, None]
        return weights / weights.sum(axis=0)

    def covariance(self, estimate: Array, folded: Array) -> Array:
        """Return the draws' mean squared error about the `estimate`, as a matrix.

        With g = draw − estimate, it is the mean of g gᵀ, rescaled so that each parameter j with a
        Cauchy prior has about the variance Σ u_j g_j², under its own weights u_j. The factors act
        on the draws' symmetric whitening: on their own axes, they would undo the cancellation
        between collinear columns.

        Where the likelihood is quadratic this is the inverse information, and where a slope fits
        with either sign it spans both. The sign of a `folded` parameter has no meaning.
        """
        gaps = np.where(folded, np.copysign(self.thetas, estimate), self.thetas) - estimate
        gaps = gaps / (sds := gaps.std(axis=0))
        variances, factors = (self.weights * gaps**2).sum(axis=0), np.ones(len(sds))
        spectrum, axes = np.linalg.eigh(np.atleast_2d(np.corrcoef(gaps.T)))
        root = (axes * np.sqrt(np.maximum(spectrum, 1e-14))) @ axes.T
        white, scaled = np.linalg.solve(root, gaps.T).T, gaps
        for _ in range(_RESCALINGS):
            shortfalls = variances / (scaled**2).mean(axis=0)
            factors *= np.where(np.isfinite(self.spike), np.sqrt(shortfalls), 1)
            scaled = (white * factors) @ root
        return scaled.T @ scaled / len(gaps) * np.outer(sds, sds)


def mixture_weight(thetas: Array, spike: Array) -> Array:
    """Return the sum of the priors that each free one parameter, over the one that frees none."""
    return max(np.isfinite(spike).sum(), 1) + ((thetas / spike) ** 2).sum(axis=1)
