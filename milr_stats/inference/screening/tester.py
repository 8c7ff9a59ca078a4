"""From one group's sums and tails to its rows of the table."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache, partial

import numpy as np
from scipy import special

from milr_stats._support import Array
from milr_stats.inference.screening.counts import log_rates, moderated, size_factors, steady_total
from milr_stats.inference.screening.design import BagDesign, Study, Untestable
from milr_stats.inference.screening.groups import Members
from milr_stats.inference.screening.pooled import Sums, Tails, bounded_exp
from milr_stats.inference.screening.ranks import normal_scores
from milr_stats.inference.screening.regression import Contrasts, Regression, joined
from milr_stats.likelihood.engine.threads import map_in_order

COLUMNS = ["best_p", "z", "pvalue", "pvalue_mean", "n_bags", "effect", "ci_lower", "ci_upper"]
# Ranks are tested if so many bags differ from the commonest value; means, or if half do.
_LEAST_BAGS = 5
# With fewer residual degrees of freedom, normal scores are too coarse for t.
_LEAST_DF = 8
# From so many bags on, curves in log size and depth are allowed for: their bias grows with the
# bags, and their cost shrinks.
_CURVED = 150
# Numbers in one batch of features.
_BATCH = 50_000


class Tester:
    """Tests features in one group's bags. `obstacles` say why some could not be tested."""

    def __init__(self, study: Study, members: Members) -> None:
        self.members, self.obstacles = members, set[str]()
        self._design = lru_cache(256)(partial(_design, study, members))

    def design(self, bags: Array | None = None) -> BagDesign:
        return self._design((np.arange(len(self.members.bags)) if bags is None else bags).tobytes())

    def cases(
        self, sizes: Array, features: Array
    ) -> Iterator[tuple[Array, Array, Array, BagDesign]]:
        """Yield features that lack the same values, their bags, those bags' sizes and design."""
        patterns, kinds = sizes.T, np.zeros(len(features), dtype=np.intp)
        if len(patterns) > 1:
            patterns, kinds = np.unique(patterns[features], axis=0, return_inverse=True)
        for kind, pattern in enumerate(patterns):
            bags = np.flatnonzero(pattern)
            try:
                Regression(design := self.design(bags))
            except Untestable as obstacle:
                self.obstacles.add(obstacle.reason)
            else:
                yield features[kinds.ravel() == kind], bags, pattern[bags], design

    def shares(self, sums: Array) -> Array:
        """Return the `COLUMNS` of a factor's levels, from their counts in each bag."""
        sizes, means = sums.sum(axis=1), np.full((4, sums.shape[1]), np.nan)
        for _, bags, _, design in self.cases(sizes[:, None], np.arange(sums.shape[1])):
            counts = sums[bags]
            means = log_rates(design, counts, steady_total(design, counts))[0].table(design)
        return _rows(means, int(np.count_nonzero(sizes)), np.zeros(1), np.empty((0, sums.shape[1])))


class Panel:
    """The tests of settled `sums`. `depths` has one for each instance, if depth is allowed for."""

    def __init__(self, tester: Tester, sums: Sums, p: Array, depths: Array | None) -> None:
        self._tester, self._sums, self._p = tester, sums, p
        members, width = sums.members, len(sums.scale)
        self._sizes = sums.sizes
        self._depths: Array | None = None
        self._factors: Array | None = None
        if depths is not None:
            self._allow_for(depths)
        #: The signed p-values of the ranks at each p, for each feature.
        self._ranks = np.full((len(p) * p.any(), width), np.nan)
        #: Whether the bags are enough for a pass over the tails to be of any use.
        self.has_tails = bool(p.any()) and members.copies.sum() >= _LEAST_DF + 2

    def _allow_for(self, depths: Array) -> None:
        """Find each bag's mean depth, and for counts the factors that even the cells' out."""
        sums, members = self._sums, self._sums.members
        totals = refined = members.totals(depths)
        if sums.cells is not None and not sums.cells.given:
            complete = slice(None) if sums.missing is None else ~sums.missing.any(axis=0)
            if sums.sums[:, complete].size:
                refined = size_factors(sums.sums[:, complete], members.copies)
        self._sizes = sums.sizes * (refined > 0)[:, None]
        if not (filled := refined > 0).any():
            self._depths = np.ones(len(totals))
            return
        self._depths = np.where(filled, refined / members.sizes, 1)
        typical = np.average(np.log(self._depths), weights=members.copies * members.sizes * filled)
        self._depths /= np.exp(typical)
        if sums.cells is not None:
            depths = depths * (refined / np.where(totals > 0, totals, 1))[members.codes]
            self._factors = np.exp(typical) / np.where(depths > 0, depths, np.inf)

    def tails(self, columns: slice) -> Tails:
        return Tails(self._sums, columns, self._p, self._factors)

    def test_tails(self, tails: Tails) -> None:
        own = np.arange(tails.own.start, tails.own.stop)
        for features, bags, sizes, design in self._tester.cases(self._sizes, own):
            logs = np.log([sizes] if self._depths is None else [sizes, self._depths[bags]]).T
            curves = (logs - logs[0]) ** 2 * (design.copies.sum() >= _CURVED)
            try:
                regression = Regression(design.ranked().adjusted_for(np.hstack([logs, curves])))
            except Untestable:  # size or depth tells the outcome, so only the means can
                continue
            if regression.df >= _LEAST_DF:
                task = partial(self._test_ranks, tails, regression, bags, sizes)
                list(map_in_order(task, _batches(features, len(bags)), threaded=True))

    def _means(self, bags: Array, sizes: Array, features: Array) -> Array:
        depths = 1 if self._sums.cells is None or self._depths is None else self._depths[bags]
        return self._sums.sums.T[features][:, bags] / (sizes * depths)

    def _scores_of_means(self, bags: Array, means: Array, features: Array) -> tuple[Array, Array]:
        standard = (means - self._sums.mean[features, None]) * self._sums.scale[features, None]
        levels = np.ascontiguousarray(bounded_exp(standard))
        return normal_scores(levels, self._sums.members.copies[bags])

    def _test_ranks(
        self, tails: Tails, regression: Regression, bags: Array, sizes: Array, features: Array
    ) -> None:
        design = regression.design
        for at, p in enumerate(self._p):
            if p == 0:
                means = self._means(bags, sizes, features)
                scores, present = self._scores_of_means(bags, means, features)
            else:
                levels = np.ascontiguousarray(tails.levels(p, bags, features, sizes))
                scores, present = normal_scores(levels, design.copies)
            pvalues = regression.fit(scores).signed_pvalues(design)
            self._ranks[at, features] = np.where(present >= _LEAST_BAGS, pvalues, np.nan)

    @property
    def tested_tails(self) -> bool:
        return bool(np.isfinite(self._ranks).any())

    def rows(self) -> Array:
        """Return the `COLUMNS` of each feature."""
        width = len(self._sums.scale)
        cases = self._tester.cases(self._sizes, np.arange(width))
        means = np.full((4, width), np.nan)
        test = self._test_measurements if self._sums.cells is None else self._test_counts
        for features, bags, sizes, design in cases:
            means[:, features] = test(features, bags, sizes, design)
        return _rows(means, np.count_nonzero(self._sizes, axis=0), self._p, self._ranks)

    def _test_counts(self, features: Array, bags: Array, sizes: Array, design: BagDesign) -> Array:
        sums = self._sums.sums
        sums = sums if (len(bags), len(features)) == sums.shape else sums[np.ix_(bags, features)]
        assert self._depths is not None
        return moderated(*log_rates(design, sums, sizes * self._depths[bags])).table(design)

    def _test_measurements(
        self, features: Array, bags: Array, sizes: Array, design: BagDesign
    ) -> Array:
        found = Contrasts.blank(len(features), len(design.contrasts))
        if self._depths is not None:
            design = design.adjusted_for(np.log(self._depths[bags]))
        regression, least = Regression(design), min(_LEAST_BAGS, design.copies.sum() // 2)
        for some in _batches(np.arange(len(features)), len(bags)):
            means = self._means(bags, sizes, features[some])
            varies = self._scores_of_means(bags, means, features[some])[1] >= least
            found.put(some[varies], regression.fit(means[varies]))
        return found.table(design)


def _design(study: Study, members: Members, bags: bytes) -> BagDesign:
    some = np.frombuffer(bags, np.intp)
    if not len(some):
        raise Untestable("there are too few bags")
    return BagDesign.of(study, members.bags[some], members.block.take(some))


def _batches(features: Array, n_bags: int) -> list[Array]:
    step = max(_BATCH // n_bags, 1)
    return np.split(features, range(step, len(features), step))


def _rows(means: Array, n_bags: Array | int, p: Array, ranks: Array) -> Array:
    """Join the test of the means, which has half the weight, with the signed p-values of ranks."""
    of_means, effects = means[0], means[1:]
    signed, at, weights = ranks, p[: len(ranks)], np.ones(len(ranks))
    if 0 in p:
        signed = np.vstack([np.copysign(of_means, effects[0]), ranks])
        at, weights = np.append(0, at), np.append(max(len(ranks), 1), weights)
    # What is too rare, or what the terms explain in full, may have ranks, but is no finding.
    pvalues = np.where(np.isnan(of_means), np.nan, np.abs(signed))
    # Equal ranks give p-values that differ by rounding. Name the p nearest the mean.
    handicaps = ((1 + 1e-8 * np.arange(len(weights))) / weights)[:, None]
    best = np.nan_to_num(pvalues * handicaps, nan=2).argmin(axis=0)
    chosen = best, np.arange(len(best))
    z, joint = (
        np.copysign(special.ndtri(pvalues[chosen] / 2), signed[chosen]),
        joined(pvalues, weights),
    )
    best_p = np.where(np.isnan(joint), np.nan, at[best])
    return np.column_stack([best_p, z, joint, of_means, n_bags + 0 * best, *effects])
