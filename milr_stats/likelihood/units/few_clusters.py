"""The allowance that tests and intervals make for a small number of clusters.

What is learnt by comparing G clusters rests on a variance that maximum likelihood understates by
(G − k) / G, and that has G − k degrees of freedom, k being the parameters spent on the comparison.
So the information is split into strata, as in a split-plot analysis of variance: within clusters,
and between those of each level. An estimate mixes the strata's corrections by its shares in them
(Satterthwaite 1946). For balanced, nested Gaussian data the result is the exact t or F test.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from milr_stats._records import Record
from milr_stats._support import Array
from milr_stats.frames.bags.layout import Layout
from milr_stats.likelihood.units.crossing import Crossing, Precision

# A stratum keeps this many degrees of freedom even if the covariates use all of its clusters up.
_LEAST_DF = 0.5
# Stands in for infinitely many, which SciPy's F distribution does not take.
_MOST_DF = 1e7


@dataclass(frozen=True, eq=False)
class ErrorParts(Record, tag="Strata"):
    """Each stratum's part of the covariance of `theta`, its factor on that, and its `df`."""

    parts: Array
    factors: Array
    df: Array

    @classmethod
    def of(
        cls, rows: Array, weights: Array, levels: list[tuple[Layout, float]], nobs: float | None
    ) -> ErrorParts:
        """Analyse the linear model that has the bag logits' slopes as `rows`, (n_params, n_bags).

        `weights` is the bags' information. `levels` has a layout and a deviation for each level,
        from the inside out. `nobs` is None if the variance within clusters is known.
        """
        scatters, sizes = [], [_MOST_DF if nobs is None else nobs]
        for layout, sd in levels:
            totals = layout.sum(weights)
            means = layout.sum(rows * weights) / np.maximum(totals, 1e-300)
            centred = rows - layout.expand(means)
            scatters.append((centred * weights) @ centred.T)
            rows, weights = means, totals / (1 + sd**2 * totals)
            sizes.append(layout.n_bags)
        information = np.array([*scatters, (rows * weights) @ rows.T])
        return cls._of_strata(information, -np.diff(sizes, append=0))

    @classmethod
    def of_crossed(
        cls, rows: Array, weights: Array, crossing: Crossing, sds: Array, nobs: float | None
    ) -> ErrorParts:
        """The same for crossed levels, whose strata share the grand mean."""
        # The information is the sum of squares of the effects that best fit the rows, and of what
        # they leave. A level takes its effects' part, and that of its clusters' means of the rest.
        columns, membership = np.vstack([rows, np.ones(len(weights))]).T, crossing.membership
        pulls = sds[crossing.levels, None] * (membership @ (weights[:, None] * columns))
        effects = Precision(crossing, sds, weights).solve(pulls)
        rest, totals = columns - crossing.shifts(sds, effects), membership @ weights
        scatters, by_size = [], crossing.order[::-1]
        for level in by_size:
            means = membership @ (weights[:, None] * rest) / np.maximum(totals, 1e-300)[:, None]
            rest, own = rest - means[crossing.places[level]], crossing.levels == level
            scatters.append(effects[own].T @ effects[own] + means[own].T * totals[own] @ means[own])
        information = np.array([*scatters, rest.T * weights @ rest])
        shares = information[:2, -1, -1] / max(information[:, -1, -1].sum(), 1e-300)
        between = crossing.sizes[by_size] - 1 + shares
        counts = np.append(between, (_MOST_DF if nobs is None else nobs) - between.sum())
        return cls._of_strata(information[:, :-1, :-1], counts)

    @classmethod
    def _of_strata(cls, information: Array, counts: Array) -> ErrorParts:
        """Each stratum has its part of the `information`, and so many dimensions."""
        cov = np.linalg.pinv(information.sum(axis=0), hermitian=True)
        df = np.maximum(counts - (information * cov).sum(axis=(1, 2)), _LEAST_DF)
        return cls(cov @ information @ cov, np.maximum(counts / df, 1), df)

    def of_each(self, gradients: Array) -> tuple[Array, Array]:
        """Return the factor on the variance, and the df, of what has these gradients in `theta`."""
        return self._mixed(np.array([((gradients @ p) * gradients).sum(-1) for p in self.parts]))

    def of_all(self, gradients: Array) -> tuple[float, float]:
        """Return the same for a joint test of the rows."""
        parts = gradients @ self.parts @ gradients.T
        scale = np.sqrt(np.abs(np.diag(parts.sum(axis=0)))) + 1e-150
        parts = parts / scale / scale[:, None]
        shares = (parts * np.linalg.pinv(parts.sum(axis=0), hermitian=True)).sum(axis=(1, 2))
        factor, df = self._mixed(shares)
        return float(factor), float(df)

    def _mixed(self, variances: Array) -> tuple[Array, Array]:
        variances = np.moveaxis(np.maximum(variances, 0), 0, -1)
        shares = self.factors * variances / np.maximum(variances.sum(-1, keepdims=True), 1e-300)
        factor = np.maximum(shares.sum(axis=-1), 1)
        return factor, factor**2 / np.maximum((shares**2 / self.df).sum(axis=-1), 1 / _MOST_DF)
