"""The score test of a column's normal scores, calibrated for few bags and for rare features.

With r the null model's scores and t the normal scores less their fit on its covariates, the score
is U = Σ r t. Its variance Σ W t² is scaled by how much r really varies. Where t is normal and W
even, U² over that is a squared partial correlation, whose beta law holds for any outcome.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np
from scipy import sparse, special

from milr_stats._support import Array
from milr_stats.inference.screening.null import FLAT, Null, Untestable, orthonormal, quadratic

#: A column is tested if so many bags differ from its commonest value.
LEAST_BAGS = 5
#: The least p-value that is reported.
SMALLEST = 1e-300
# Levels within so many units in the last place, or about 1e-10 of their size, are tied.
_TIED = 2**19
# From so many bags on, a curve in log size is allowed for: its bias grows, and its cost shrinks.
_CURVED = 150
# A sandwich collapses when a rare feature meets a rare outcome. It is held above this share of the
# variance under equal correlations within clusters.
_FLOOR = 0.7
# Less skewness than this changes no p-value that matters.
_SKEWED = 0.02


def normal_scores(levels: Array, copies: Array) -> tuple[Array, Array]:
    """Score each row of positive numbers by mid-rank, and count what lies off its largest tie."""
    count = levels.shape[1]
    # Positive floats sort as their bits do. With each position in the last bits, a plain sort does
    # the work of argsort in a quarter of the time.
    mask = (1 << count.bit_length()) - 1
    keys = levels.view(np.int64) & ~mask | np.arange(count)
    keys.sort()
    order, total = keys & mask, copies.sum()
    is_first = np.ones(keys.shape, dtype=bool)
    np.greater(keys[:, 1:] - keys[:, :-1], max(_TIED, 2 * mask), out=is_first[:, 1:])
    others, scores = np.full(len(keys), total - 1), np.empty(keys.shape)
    if alike := (copies == 1).all():
        by_half_ranks = special.ndtri(np.arange(2 * count) / (2 * count))
        in_order = np.tile(by_half_ranks[1::2], (len(keys), 1))
    else:
        in_order = np.empty(keys.shape)
    if len(uneven := np.flatnonzero(~(is_first.all(axis=1) & alike))):
        starts = np.flatnonzero(is_first[uneven])
        lengths = np.diff(starts, append=count * len(uneven))
        if alike:
            ties, middles = lengths, by_half_ranks[2 * (starts % count) + lengths]
        else:
            weights = copies[order]
            ties = np.add.reduceat(weights.ravel(), starts)
            before = (weights.cumsum(axis=1) - weights).ravel()[starts]
            middles = special.ndtri((before + ties / 2) / total)
        in_order[uneven] = middles.repeat(lengths).reshape(-1, count)
        firsts = starts.searchsorted(count * np.arange(len(uneven)))
        others[uneven] = total - np.maximum.reduceat(ties, firsts)
    order += count * np.arange(len(keys))[:, None]
    scores.ravel()[order] = in_order
    return scores, others


class RankTest:
    """Tests against one null model. Its K logits are turned so that their scores are white."""

    def __init__(self, null: Null) -> None:
        self._null, outcome = null, null.block.outcome
        scores, information = null.terms
        self._copies = outcome.weights
        strata = np.unique(outcome.columns.get("strata", 0 * null.bags), return_inverse=True)[1]
        if null.likelihood.family.traits & {"ordered", "cox"}:
            logits = null.likelihood.bag_logits(null.theta)[0]
            information = _smoothed(information.ravel(), logits, strata, self._copies)[
                :, None, None
            ]
        # For several classes this is 1 − Σ P², whichever is the baseline.
        self._own = np.einsum("icc->i", information) + information.sum(axis=(1, 2))
        self._weights = weights = self._copies * self._own
        self._count = outcome.columns.get("freq_weights", np.ones(len(weights))) @ (weights > 0)
        if not null.directions.size:
            raise Untestable("the formula's terms and bag size explain the outcome in full")

        totals = np.bincount(strata, weights)
        shares = weights / np.where(totals > 0, totals, 1)[strata]
        self._strata, self._averager = (
            strata,
            sparse.csr_array((shares, (strata, np.arange(len(strata))))),
        )
        columns, size = null.block.rows, null.log_size - null.log_size[0]
        columns = np.column_stack([columns, size**2 * (self._count >= _CURVED)])
        within = self._centred(columns.T).T
        within *= weights @ within**2 > FLAT * (weights @ columns**2)
        self._basis = orthonormal(within, weights)
        self._df = self._count - np.count_nonzero(totals) - self._basis.shape[1]

        kept = 1 - shares / self._copies - self._own * (self._basis**2).sum(axis=1)
        expected = np.einsum("i,icd->cd", self._copies * kept, information)
        scores = (
            self._residuals(scores.T / np.where(weights > 0, self._own, 1)).T * self._own[:, None]
        )
        turn = null.directions @ _inverse_root(null.directions.T @ expected @ null.directions)
        self._information = (turn.T @ information @ turn * self._copies[:, None, None]).reshape(
            len(kept), -1
        )
        self._turn = turn @ _inverse_root(turn.T @ (scores.T * self._copies) @ scores @ turn)
        self._scores = scores @ self._turn
        df = self._df if null.errors is None else min(self._df, self._robust_df)
        if df < turn.shape[1] + 1:
            raise Untestable("there are too few bags or clusters for a further term")

    def _centred(self, rows: Array) -> Array:
        if self._averager.shape[0] == 1:
            return rows - (rows @ self._averager.data)[:, None]
        return rows - (self._averager @ rows.T).T[:, self._strata]

    def _residuals(self, rows: Array) -> Array:
        rows = self._centred(rows)
        rows -= rows @ (self._basis * self._weights[:, None]) @ self._basis.T
        return rows

    def adds_to_terms(self, columns: Array) -> Array:
        """Mark the rows of `columns` that the null model's terms do not explain in full."""
        return self._residuals(columns) ** 2 @ self._weights > FLAT * (columns**2 @ self._weights)

    def run(self, columns: Array) -> tuple[Array, Array]:
        """Return the p-value of each row of `columns`, and the sign of its strongest effect."""
        rows = self._residuals(columns)
        squares, count = rows**2, self._scores.shape[1]
        score = rows @ (self._scores * self._copies[:, None])
        if self._null.errors is None:
            variance = (squares @ self._information).reshape(-1, count, count)
            share = np.minimum(quadratic(score, variance) / self._df, 1)
            pvalues = special.betainc((self._df - count) / 2, count / 2, 1 - share)
            pvalues = _with_skewness(pvalues, self._skewness(rows, squares, score))
        else:
            pvalues = self._robust(rows, score)
        pvalues[squares @ self._weights < FLAT * self._weights.sum()] = np.nan
        effects = score @ self._turn.T / np.maximum(np.linalg.norm(self._turn, axis=1), SMALLEST)
        strongest = effects[np.arange(len(rows)), np.abs(effects).argmax(axis=1)]
        return np.maximum(pvalues, SMALLEST), np.sign(strongest)

    def _skewness(self, rows: Array, squares: Array, score: Array) -> Array:
        """Return that of U under permutation, or that of a gamma with its kurtosis if greater."""
        weights, along = self._weights / self._weights.sum(), self._scores.T
        with np.errstate(all="ignore"):
            if len(along) > 1:
                along = score / np.linalg.norm(score, axis=1, keepdims=True) @ along
            second, powers = squares @ weights, along**2
            third = (squares * rows) @ weights / second**1.5 * ((powers * along) @ self._copies)
            fourth = squares**2 @ weights / second**2 - 3
            fourth *= powers**2 @ self._copies - 3 / self._count
            return np.sqrt(np.fmax(third**2, fourth / 1.5))

    @cached_property
    def _units(self) -> tuple[sparse.csr_array, Array]:
        """What sums weighted bags into one copy of each sampling unit, and the units' copies."""
        design = self._null.errors.design  # type: ignore[union-attr]
        return design.totals[:, self._null.bags], design.copies

    @cached_property
    def _robust_df(self) -> float:
        """The design's, less as much of the covariates as lies between the units."""
        totals, copies = self._units
        sums, mass = totals @ (self._basis * self._own[:, None]), totals @ self._own
        between = copies @ ((sums**2).sum(axis=1) / np.where(mass > 0, mass, 1))
        return self._null.errors.df(self._null.bags) - between  # type: ignore[union-attr]

    def _robust(self, rows: Array, score: Array) -> Array:
        errors, bags, count = self._null.errors, self._null.bags, score.shape[1]
        assert errors is not None
        sandwich = errors.variances(bags, rows.T[:, :, None] * self._scores[:, None])
        floor = _FLOOR * self._exchangeable(rows)
        statistic = np.fmin(quadratic(score, sandwich), quadratic(score, floor))
        df = self._robust_df
        # Hotelling's form, since the variance is as noisy in every direction.
        statistic *= (df - count + 1) / (count * errors.df(bags))
        return special.fdtrc(count, df - count + 1, statistic)

    def _exchangeable(self, rows: Array) -> Array:
        """Return the variance of U if any two bags of a unit have scores equally correlated."""
        (totals, copies), root = self._units, np.sqrt(self._own)
        singly, sums = copies @ totals.power(2), totals @ self._scores
        alone = (self._scores.T * singly) @ self._scores
        paired = (sums.T * copies) @ sums - alone
        scaled = np.vstack([root, rows * root])
        of_alone = scaled**2 @ singly
        of_paired = copies @ (totals @ scaled.T) ** 2 - of_alone
        variance = np.multiply.outer(of_alone[1:] / of_alone[0], alone)
        if of_paired[0] > FLAT * of_alone[0]:
            variance += np.multiply.outer(of_paired[1:] / of_paired[0], paired)
        return variance


def _smoothed(information: Array, logits: Array, strata: Array, copies: Array) -> Array:
    """Return what a bag's stratum and predictor say of its information.

    That of a grade or a time depends on the outcome itself, which would be noise in the variance.
    """
    weights = copies * (information > 0)
    totals = np.maximum(np.bincount(strata, weights), SMALLEST)

    def means(values: Array) -> Array:
        return (np.bincount(strata, weights * values) / totals)[strata]

    logits = logits - means(logits)
    basis = orthonormal(np.column_stack([logits, logits**2 - means(logits**2)]), weights)
    typical = means(information)
    return np.maximum(typical + basis @ (weights * information @ basis), typical / 10) * (
        weights > 0
    )


def _inverse_root(matrix: Array) -> Array:
    values, vectors = np.linalg.eigh(matrix)
    if not values[0] > FLAT * max(values[-1], 1e-3):
        raise Untestable("the formula's terms and bag size explain the outcome in full")
    return vectors / np.sqrt(values) @ vectors.T


def _with_skewness(pvalues: Array, skewness: Array) -> Array:
    """Refer each normal deviate to a gamma of this skewness instead (Pearson's type III)."""
    skewed = skewness > _SKEWED
    shape = 4 / skewness[skewed] ** 2
    reach = -special.ndtri(np.maximum(pvalues[skewed], SMALLEST) / 2) * np.sqrt(shape)
    lower = special.gammainc(shape, np.maximum(shape - reach, 0))
    pvalues[skewed] = special.gammaincc(shape, shape + reach) + lower
    return pvalues
