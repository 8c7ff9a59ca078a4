"""Weighted least squares of many summaries on one design, with t tests of the outcome.

Each coefficient has two variances, and the larger counts. The classical one is wrong where the
variance differs between bags. The sandwich allows for that, but collapses where a rare feature is
absent from all the bags of a rare outcome.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse, special

from milr_stats._support import Array
from milr_stats.inference.screening.design import (
    EXPLAINED,
    ROUNDING,
    BagDesign,
    Untestable,
    orthonormal,
)

#: The least p-value that is reported.
SMALLEST = 1e-300
# In Cauchy's rule a p-value near one would cancel any other, however small.
_LARGEST_PVALUE = 0.99
# The degrees of freedom pass smoothly to the sandwich's, which hold once it adds this share of the
# variance. A sudden change would make p-values jump where the two variances cross.
_SANDWICH_DECIDES = 1 / 3
# Features whose design-based variances are formed at one time; the cost grows with the square.
_SURVEY_BATCH = 128


@dataclass(frozen=True, eq=False)
class Contrasts:
    """`effects` (features, contrasts). A variance is `unscaled` times a residual `scale`.

    That and its `df` have a first axis, for the classical estimate and the sandwich.
    """

    effects: Array
    unscaled: Array
    scale: Array
    df: Array

    @classmethod
    def blank(cls, *shape: int) -> Contrasts:
        return cls(*np.full((2, *shape), np.nan), *np.full((2, 2, *shape), np.nan))

    def put(self, features: Array, part: Contrasts) -> None:
        for name, values in vars(part).items():
            getattr(self, name)[..., features, :] = values

    def errors(self) -> tuple[Array, Array]:
        """Return the standard errors from the larger variance, and their degrees of freedom."""
        scale = np.fmax(*self.scale)
        share = np.minimum((1 - self.scale[0] / scale) / _SANDWICH_DECIDES, 1)
        df = 1 / ((1 - share) / self.df[0] + share / np.fmin(*self.df))
        return np.sqrt(self.unscaled * scale), df

    def tests(self, design: BagDesign) -> tuple[Array, Array]:
        """Return each feature's p-value, and which contrast is furthest from zero."""
        errors, df = self.errors()
        pvalues = 2 * special.stdtr(df, -np.abs(self.effects) / errors)
        among, reported = pvalues[:, design.tested].T, pvalues[:, design.reported]
        strongest = np.nan_to_num(reported, nan=2).argmin(axis=1) + (design.reported.start or 0)
        return joined(np.maximum(among, SMALLEST), np.ones(len(among))), strongest

    def signed_pvalues(self, design: BagDesign) -> Array:
        """Return the p-values, each with the sign of its effect."""
        pvalues, strongest = self.tests(design)
        return np.copysign(pvalues, self.effects[np.arange(len(pvalues)), strongest])

    def table(self, design: BagDesign) -> Array:
        """Return rows of the p-values, the effects, and the ends of their 95% intervals."""
        pvalues, strongest = self.tests(design)
        at = np.arange(len(pvalues)), strongest
        errors, df = (values[at] for values in self.errors())
        # An effect that was chosen among classes gets Bonferroni's interval.
        reach = -special.stdtrit(df, 0.025 / len(design.contrasts[design.reported])) * errors
        return np.array([pvalues, *(self.effects[at] + side * reach for side in (0, -1, 1))])


def joined(pvalues: Array, weights: Array) -> Array:
    """Join each column's p-values by Cauchy's rule (Liu and Xie 2020), which bears dependence."""
    terms = 1 / np.tan(np.pi * np.minimum(pvalues, _LARGEST_PVALUE))
    total = weights @ ~np.isnan(terms)
    mean = weights @ np.nan_to_num(terms) / np.where(total > 0, total, np.nan)
    alone = np.count_nonzero(~np.isnan(terms), axis=0) == 1
    return np.where(alone, np.fmax.reduce(pvalues), np.arctan2(1, mean) / np.pi)


class Regression:
    """Rows are multiplied by the roots of their weights, which include each bag's `precision`."""

    def __init__(self, design: BagDesign, precision: Array | float = 1.0) -> None:
        self.design, copies = design, design.copies
        self.root = np.sqrt(design.weights * precision)
        terms = orthonormal(design.terms * self.root[:, None], copies)
        outcome = design.outcome * self.root[:, None]
        lengths = np.sqrt(copies @ outcome**2)
        self._own = orthonormal(outcome - terms @ (terms.T * copies @ outcome), copies, lengths)
        if not self._own.size:
            raise Untestable(EXPLAINED)
        self._basis = np.hstack([terms, self._own])
        self.df = copies.sum() - self._basis.shape[1]
        if self.df < 1:
            raise Untestable("there are too few bags for a further term")
        inverse = np.linalg.pinv(forward := self._own.T * copies @ outcome)
        # A class that the terms explain has no contrast of its own.
        estimable = np.isclose(design.contrasts @ inverse @ forward, design.contrasts).all(axis=1)
        self._missing = np.where(estimable, 0, np.nan)
        #: An effect is the sum of the summaries times a column of this, (bags, contrasts).
        self._influence = self._own @ (design.contrasts @ inverse).T
        self._unscaled = copies @ self._influence**2 + self._missing
        self._sandwich = _UnitSandwich(self.design, self._basis, self._influence)
        clustered = self._sandwich.members.shape[0] < len(copies) or self._sandwich.has_copies
        self._shared = (
            _SharedEffect(self._sandwich, self.root, self._basis, self.df) if clustered else None
        )
        if clustered and not (self._sandwich.df >= 1 - ROUNDING).any():
            raise Untestable("there are too few clusters for a further term")

    @property
    def leverages(self) -> Array:
        return (self._basis**2).sum(axis=1)

    def fitted_by_terms(self, summaries: Array) -> Array:
        terms = self._basis[:, : -self._own.shape[1]]
        return summaries * (self.root * self.design.copies) @ terms @ terms.T / self.root

    def residual_squares(self, summaries: Array) -> Array:
        rows, copies = summaries * self.root, self.design.copies
        return rows**2 @ copies - ((rows @ (self._basis * copies[:, None])) ** 2).sum(axis=1)

    def fit(self, summaries: Array) -> Contrasts:
        """Regress each row. One that the terms explain in full gets NaN."""
        copies = self.design.copies
        residuals = (summaries - summaries[:, :1]) * self.root
        total = residuals**2 @ copies
        effects = residuals @ (self._influence * copies[:, None]) + self._missing
        coordinates = residuals @ (self._basis * copies[:, None])
        residuals -= coordinates @ self._basis.T
        squares = residuals**2
        left = squares @ copies
        explained = (coordinates[:, -self._own.shape[1] :] ** 2).sum(axis=1)
        effects[left + explained <= ROUNDING**2 * total] = np.nan

        found = Contrasts.blank(*effects.shape)
        found.effects[:], found.unscaled[:] = effects, self._unscaled
        found.scale[0], found.df[0] = (left / self.df)[:, None], self.df
        if self._shared is not None:
            extra = self._shared.variances(residuals, left, self._unscaled, self._influence)
            found.scale[0], found.df[0] = extra / self._unscaled, self._shared.df
        if self.design.study.robust:
            found.scale[1] = self._sandwich.variances(residuals, squares) / self._unscaled
            found.df[1] = self._sandwich.df
        least = np.maximum(ROUNDING**2 * total / copies.sum(), SMALLEST)[:, None]
        return replace(found, scale=np.maximum(found.scale, least))


class _UnitSandwich:
    """The sandwich over bags or clusters, with the degrees of freedom of Bell and McCaffrey (2002).

    Each unit's term is scaled to be unbiased under equal variances, which for bags gives HC2.
    """

    def __init__(self, design: BagDesign, basis: Array, influence: Array) -> None:
        self._survey, self._influence = design.study.survey, influence
        places, self.copies = np.arange(len(design.bags)), design.copies
        self._units = codes = places
        if self._survey is not None:
            self._units, codes = np.unique(self._survey.units[design.bags], return_inverse=True)
            self.copies = self._survey.copies[self._units]
        #: Sums the bags, with their copies, into one copy of each unit.
        self.members = sparse.csr_array((design.copies / self.copies[codes], (codes, places)))
        self.has_copies = bool((self.members.data > 1).any())
        self._factors, self.df = np.zeros((len(self.copies), influence.shape[1])), np.array([])
        for at, column in enumerate(influence.T):
            # The units' totals have the covariance diag(own) − fitted fittedᵀ.
            own, fitted = self.members @ column**2, self.members @ (basis * column[:, None])
            lost = (fitted**2).sum(axis=1)
            telling = own - lost > ROUNDING * own.max()
            self._factors[telling, at] = own[telling] / (own - lost)[telling]
            factors = self._factors[:, at]
            spread = self.copies @ (factors**2 * own * (own - 2 * lost))
            spread += ((fitted.T * (self.copies * factors) @ fitted) ** 2).sum()
            df = (self.copies @ (own * telling)) ** 2 / spread if telling.any() else np.nan
            self.df = np.append(self.df, df)
        strata = 1 if self._survey is None else len(np.unique(self._survey.strata[self._units]))
        self.most_df = self.copies.sum() - strata
        self.df = np.minimum(self.df, self.most_df)

    def variances(self, residuals: Array, squares: Array) -> Array:
        if self._survey is None:
            return squares @ (self._influence**2 * self._factors * self.copies[:, None])
        pairs = zip(self._influence.T, np.sqrt(self._factors.T), strict=True)
        totals = (self.members @ (residuals * one).T * root[:, None] for one, root in pairs)
        return np.column_stack([self._spread(part) for part in totals])

    def _spread(self, totals: Array) -> Array:
        survey = self._survey
        if survey is None or not survey.strata.any():
            return self.copies @ totals**2
        places = self._units, np.arange(len(totals))
        placer = sparse.csr_array((np.ones(len(totals)), places), (len(survey.copies), len(totals)))
        parts = np.array_split(totals, -(-totals.shape[1] // _SURVEY_BATCH), axis=1)
        return np.concatenate(
            [replace(survey, totals=placer).meat(one).diagonal() for one in parts]
        )


class _SharedEffect:
    """The classical variance when a cluster's bags share an effect, by the method of moments."""

    def __init__(self, units: _UnitSandwich, root: Array, basis: Array, df: float) -> None:
        self._totals, self._df = units.members * root, df
        mass, fitted = self._totals @ root, self._totals @ basis
        lost = (fitted**2).sum(axis=1)
        # With M the residual projection and J the clusters' blocks: tr(MJ) and tr(MJMJ). Both
        # vanish if the terms hold the clusters.
        self._trace = (mass - lost).sum()
        square = mass @ (mass - 2 * lost) + ((fitted.T @ fitted) ** 2).sum()
        beyond, least = square - self._trace**2 / df, ROUNDING * (mass @ mass)
        self._beyond = beyond if beyond > least else np.inf
        #: Satterthwaite's for the clusters' totals, or the sandwich's if those are more.
        self.df = np.maximum(units.df, min(self._trace**2 / max(square, least), units.most_df))

    def variances(self, residuals: Array, left: Array, unscaled: Array, influence: Array) -> Array:
        between = ((self._totals @ residuals.T) ** 2).sum(axis=0)
        shared = np.maximum(between - self._trace * left / self._df, 0) / self._beyond
        own = np.maximum(left - self._trace * shared, 0) / self._df
        loadings = ((self._totals @ influence) ** 2).sum(axis=0)
        return np.outer(own, unscaled) + np.outer(shared, loadings)
