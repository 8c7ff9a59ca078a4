"""Example data: the Musk molecules, and a simulator."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from milr_stats._support import Seed, check_count, generator
from milr_stats.frames.bags.columns import ASSAY, check_assay
from milr_stats.frames.bags.layout import Layout
from milr_stats.likelihood.families import Binomial, Multinomial, Outcome
from milr_stats.likelihood.pooling import Rule
from milr_stats.likelihood.pooling.rule import check_rule
from milr_stats.models.base import DEFAULT_RULE

__all__ = ["load_musk1", "load_musk2", "make_bags"]


def _load(name: str) -> pd.DataFrame:
    # The folder lies inside an installed package, and beside it in a checkout.
    package = Path(__file__).parent
    folder = package / "data" if (package / "data").is_dir() else package.parent / "data"
    return pd.read_csv(folder / f"{name}.csv.xz")


def load_musk1() -> pd.DataFrame:
    """Return Musk1: 476 conformations of 92 molecules, 47 of which smell of musk.

    From the UCI repository (Dietterich, Lathrop and Lozano-Pérez 1997).

    Returns
    -------
    DataFrame, shape (476, 168)
        A row for each instance: ``bag``, ``label``, and the features ``x1`` to ``x166``.
    """
    return _load("musk1")


def load_musk2() -> pd.DataFrame:
    """Return Musk2: 6,598 conformations of 102 molecules, 39 of which smell of musk.

    Returns
    -------
    DataFrame, shape (6598, 168)
        As in `load_musk1`.
    """
    return _load("musk2")


def make_bags(
    n_bags: int = 100,
    params: Any = (-2.5, 1.5, -1.0, 0.5, 0.0),
    *,
    bag_size: int | tuple[int, int] = (2, 12),
    pooling: Rule = DEFAULT_RULE,
    sensitivity: float = 1.0,
    specificity: float = 1.0,
    rng: Seed = None,
) -> pd.DataFrame:
    """Simulate bags with independent standard normal covariates, and labels drawn from a rule.

    Parameters
    ----------
    n_bags : int, default 100
    params : array_like, shape (n_features + 1,) or (n_features + 1, n_classes − 1)
        The coefficients, the intercept first; a column for each class but the baseline, 0.
    bag_size : int or (int, int), default (2, 12)
        Instances in a bag, or the inclusive range from which that is drawn.
    pooling : rule, default ``Aggregate(p=5)``
    sensitivity, specificity : float, default 1
        The accuracy of the assay that reads binary labels.
    rng : int or Generator, optional
        None is a fixed seed.

    Returns
    -------
    DataFrame, shape (n_instances, n_features + 2)
        ``bag``, ``label``, ``x1``, ``x2`` and so on.
    """
    check_count("n_bags", n_bags)
    smallest, largest = np.broadcast_to(bag_size, 2).tolist()
    check_count("bag_size", smallest)
    check_count("The largest bag_size", largest, least=smallest)
    weights = np.atleast_2d(np.asarray(params, dtype=float).T)
    check_rule(pooling)
    if pooling.extras:
        raise ValueError(f"{pooling!r} cannot simulate; give p as a number.")
    family = Binomial() if len(weights) == 1 else Multinomial(len(weights) + 1).under(pooling)
    assay = []
    if (sensitivity, specificity) != (1, 1):
        if len(weights) > 1:
            raise ValueError("sensitivity and specificity apply to two classes only.")
        assay = [np.full(n_bags, float(side)) for side in (sensitivity, specificity)]
        check_assay(assay[0], assay[1], pd.RangeIndex(n_bags))

    draws = generator(rng)
    layout = Layout(draws.integers(smallest, largest + 1, n_bags))
    features = draws.standard_normal((layout.n_rows, weights.shape[1] - 1))
    logits = pooling.pool(weights[:, :1] + weights[:, 1:] @ features.T, layout).logits
    outcome = Outcome(np.zeros(n_bags), np.ones(n_bags), dict(zip(ASSAY, assay, strict=False)))
    labels = family.draw(logits, outcome, np.empty(0), draws)["labels"]
    frame = pd.DataFrame(features, columns=[f"x{at + 1}" for at in range(features.shape[1])])
    frame.insert(0, "label", layout.expand(labels))
    frame.insert(0, "bag", layout.expand(np.arange(n_bags)))
    return frame
