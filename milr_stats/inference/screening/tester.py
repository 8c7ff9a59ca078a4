"""From a group's pooled features to their rows of the table."""

from __future__ import annotations

from functools import lru_cache, partial

import numpy as np
from scipy import special

from milr_stats._support import Array
from milr_stats.inference.screening.null import BATCH, Errors, Null, Untestable
from milr_stats.inference.screening.pooled import Pools
from milr_stats.inference.screening.ranks import LEAST_BAGS, RankTest, normal_scores
from milr_stats.likelihood.engine.blocks import Block
from milr_stats.likelihood.engine.threads import map_in_order
from milr_stats.likelihood.families import Family

COLUMNS = ["best_p", "z", "pvalue", "pvalue_mean", "n_bags"]
# In the joint test the mean counts as much as this many other values of p.
_WEIGHT_OF_MEAN = 4
# In Cauchy's rule a p-value near one would cancel any other, however small.
_LARGEST_PVALUE = 0.99
# Numbers in one batch of features, when the bags are many.
_CELLS = 100_000


class Tester:
    """Holds a null model for each set of bags and sizes. `obstacles` say why some failed."""

    def __init__(self, means: Block, family: Family, errors: Errors | None, p: Array) -> None:
        self._p, self._n_logits = p, family.n_logits
        self._fitted = lru_cache(256)(partial(_fitted, means, family, errors))
        self.obstacles: set[str] = set()

    def against(self, bags: Array, sizes: Array) -> tuple[Null, RankTest]:
        return self._fitted(bags.tobytes(), sizes.tobytes())

    def run(self, pools: Pools) -> Array:
        """Return the `COLUMNS` of each feature. Those that lack the same values share a null."""
        width = pools.means.shape[1]
        found = np.full((width, len(COLUMNS)), np.nan)
        patterns, kinds = pools.sizes.T, np.zeros(width, dtype=np.intp)
        if pools.missing is not None:
            patterns, kinds = np.unique(patterns, axis=0, return_inverse=True)
        for kind, sizes in enumerate(patterns):
            features, bags = np.flatnonzero(kinds.ravel() == kind), np.flatnonzero(sizes)
            found[features, -1] = len(bags)
            try:
                tests = self.against(pools.members.bags[bags], sizes[bags])
            except Untestable as obstacle:
                self.obstacles.add(obstacle.reason)
                continue
            step = max(min(BATCH // self._n_logits, _CELLS // len(bags)), 1)
            batches = np.split(features, range(step, len(features), step))
            task = partial(self._batch, *tests, pools, bags)
            found[features, :-1] = np.vstack(list(map_in_order(task, batches, threaded=True)))
        return found

    def _batch(
        self, null: Null, test: RankTest, pools: Pools, bags: Array, features: Array
    ) -> Array:
        copies, means = pools.members.copies[bags], pools.means.T[features][:, bags]
        levels = np.vstack([pools.levels(p, bags, features) for p in self._p])
        scores, present = normal_scores(np.ascontiguousarray(levels), copies)
        pvalues, signs, present = np.reshape([*test.run(scores), present], (3, len(self._p), -1))
        # What the terms explain in full has ranks that they do not, but it is no finding.
        is_term = ~test.adds_to_terms(means) & (np.ptp(means, axis=1) > 1e-9)
        pvalues[(present < LEAST_BAGS) | is_term] = np.nan
        of_means = null.pvalues(means)
        of_means[(present[self._p == 0] < LEAST_BAGS).any(axis=0)] = np.nan
        weights = np.where(self._p == 0, _WEIGHT_OF_MEAN, 1)
        joint = _joined(pvalues, weights)
        # Equal ranks give p-values that differ by rounding. Name the p nearest the mean.
        handicaps = ((1 + 1e-8 * np.arange(len(weights))) / weights)[:, None]
        best = np.nan_to_num(pvalues * handicaps, nan=2).argmin(axis=0)
        chosen = best, np.arange(len(features))
        z = -special.ndtri(pvalues[chosen] / 2) * signs[chosen]
        rows = np.column_stack([self._p[best], z, joint, of_means])
        return np.where(np.isnan(joint)[:, None], np.nan, rows)


def _fitted(
    means: Block, family: Family, errors: Errors | None, bags: bytes, sizes: bytes
) -> tuple[Null, RankTest]:
    null = Null.of(means, family, errors, np.frombuffer(bags, np.intp), np.frombuffer(sizes))
    return null, RankTest(null)


def _joined(pvalues: Array, weights: Array) -> Array:
    """Join each column's p-values by Cauchy's rule (Liu and Xie 2020), which bears dependence."""
    terms = 1 / np.tan(np.pi * np.minimum(pvalues, _LARGEST_PVALUE))
    total = weights @ ~np.isnan(terms)
    return (
        np.arctan2(1, weights @ np.nan_to_num(terms) / np.where(total > 0, total, np.nan)) / np.pi
    )
