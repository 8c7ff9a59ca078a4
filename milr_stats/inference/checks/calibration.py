"""Whether the bags' outcomes are as the fit expects. Log probabilities are (J, n_bags)."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy.special import ndtri_exp

from milr_stats._support import Array, check_count
from milr_stats.inference.tests.ratio import ChiSquareTest


@dataclass(frozen=True, repr=False)
class CalibrationTest(ChiSquareTest):
    """A Hosmer–Lemeshow test.

    Attributes
    ----------
    statistic, df, pvalue
    table : DataFrame
        For each group and class, the number of ``bags`` in the group, and how many of them were
        ``observed`` and ``expected`` to be of the class.
    """

    table: pd.DataFrame = field(compare=False)


def _observed(log_p: Array, labels: Array) -> Array:
    return np.arange(len(log_p))[:, None] == labels


def quantile_residuals(log_tails: Array, rng: np.random.Generator) -> Array:
    """Standard normal under the model (Dunn and Smyth 1996), taken from the nearer tail."""
    (below, at, above), uniform = log_tails, rng.random(log_tails.shape[1])
    lower = np.logaddexp(below, at + np.log(uniform))
    upper = np.logaddexp(above, at + np.log1p(-uniform))
    return np.where(lower < upper, 1, -1) * ndtri_exp(np.minimum(lower, upper))


def even_groups(scores: Array, weights: Array, n_groups: int) -> Array:
    """Number groups of about equal weight by rising score; equal scores stay together."""
    _, ranks = np.unique(scores.astype(np.float32), return_inverse=True)
    mass = np.bincount(ranks, weights)
    places = (mass.cumsum() - mass / 2) * n_groups // mass.sum()
    return np.unique(places[ranks], return_inverse=True)[1]


def hosmer_lemeshow(
    log_p: Array,
    labels: Array,
    weights: Array,
    n_groups: int,
    classes: pd.Index,
    ordered: bool = False,
) -> CalibrationTest:
    """Group the bags by the probability of not being baseline."""
    check_count("n_groups", n_groups, least=3)
    live = weights > 0
    log_p, labels, weights = log_p[:, live], labels[live], weights[live]
    groups = even_groups(-log_p[0], weights, n_groups)
    bags = np.bincount(groups, weights)
    if len(bags) < 3:
        raise ValueError("The fit has fewer than three distinct probabilities, too few to test.")
    observed, expected = (
        np.column_stack([np.bincount(groups, weights * row) for row in values])
        for values in (_observed(log_p, labels), np.exp(log_p))
    )
    statistic = ((observed - expected) ** 2 / np.maximum(expected, 1e-300)).sum()
    index = pd.MultiIndex.from_product([range(len(bags)), classes], names=["group", "class"])
    columns = {
        "bags": bags.repeat(len(classes)),
        "observed": observed.ravel(),
        "expected": expected.ravel(),
    }
    # Ordered classes share their slopes, which leaves more (Fagerland and Hosmer 2013).
    df = (len(bags) - 2) * (len(classes) - 1) + ordered * (len(classes) - 2)
    return CalibrationTest(
        "Hosmer–Lemeshow test", float(statistic), df, pd.DataFrame(columns, index)
    )
