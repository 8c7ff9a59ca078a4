"""Whether the bags' mean rows predict log bag size."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy import linalg, sparse, stats

from milr_stats.likelihood.engine.blocks import Block
from milr_stats.likelihood.engine.likelihood import Likelihood
from milr_stats.likelihood.engine.products import cross_product, dense

# An eigenvalue this far below the largest is a combination of columns that no bag varies in.
_ROUNDING = 1e-10


def tie_pvalue(likelihood: Likelihood, is_survey: bool) -> float:
    """Return the p-value of the robust score test of all slopes in that regression.

    The variance must be robust, since a small bag's mean row varies most. If the outcome has a
    column "cluster", the statistic is divided by the largest design effect, and referred to F.
    """
    bags = Block.joined(likelihood.blocks.map(_mean_rows))
    weights, columns = bags.outcome.weights, bags.outcome.columns
    residuals = columns["log_size"] - np.average(columns["log_size"], weights=weights)
    rows, pulls, scale = bags.rows, weights * residuals, likelihood.basis.scale
    centre = weights @ rows / weights.sum()
    copies = columns.get("freq_weights", 1.0) if is_survey else weights
    squares = pulls**2 / np.where(weights > 0, copies, 1)
    # Σ squares (x − centre)(x − centre)ᵀ, without centring rows that may be sparse.
    half = np.outer(squares @ rows - squares.sum() * centre / 2, centre)
    variance = (cross_product(rows, squares) - half - half.T) / np.outer(scale, scale)
    values, vectors = linalg.eigh(variance)
    kept = values > _ROUNDING * max(values.max(initial=0), squares.sum())
    if not (df := kept.sum()):
        return 1.0
    whitening = vectors[:, kept] / np.sqrt(values[kept]) / scale[:, None]
    statistic = ((pulls @ rows @ whitening) ** 2).sum()
    if "cluster" not in columns:
        return float(stats.chi2.sf(statistic, df))
    live = np.flatnonzero(weights > 0)
    clusters = np.unique(columns["cluster"][live], return_inverse=True)[1]
    members = sparse.csr_array((pulls[live], (clusters, live)), (clusters.max() + 1, len(pulls)))
    totals = (dense(members @ rows) - np.outer(members.sum(axis=1), centre)) @ whitening
    effect = max(linalg.norm(totals - totals.mean(axis=0), 2) ** 2, 1)
    return float(stats.f.sf(statistic / effect / df, df, max(len(totals) - 1, 1)))


def _mean_rows(block: Block) -> Block:
    outcome = block.outcome.changed(log_size=np.log(block.layout.instances))
    means = block.mean_rows()
    return replace(means, rows=means.design(), outcome=outcome, offset=None, shift=None)
