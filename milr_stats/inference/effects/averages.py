"""Means averaged over bags, for marginal effects and prevalence."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from milr_stats._support import Array
from milr_stats.fitting.fit import Fit
from milr_stats.frames.bags.clusters import levels_of
from milr_stats.likelihood.engine.blocks import Block
from milr_stats.likelihood.engine.derivatives import BlockState
from milr_stats.likelihood.engine.likelihood import Likelihood
from milr_stats.likelihood.engine.parameters import Values
from milr_stats.likelihood.families import Family
from milr_stats.likelihood.pooling import Rule
from milr_stats.prediction.batches import logits_at, pieces


def average_means(likelihood: Likelihood, theta: Array) -> Array:
    """Return a row for each of the family's means: its average, then the gradient in `theta`."""
    totals, gradients, mass = likelihood.sum(theta, _totals)
    return np.column_stack([totals, gradients / likelihood.scale]) / mass


def _totals(state: BlockState) -> tuple[Array, Array, float]:
    family, weights = state.family, state.outcome.weights
    values, slopes = family.linked(state.pooled.logits, state.extra)
    means, rates = family.unlinked(values, state.outcome)
    gradients = [state.gradient(row) for row in (weights * rates)[:, None] * slopes]
    return means @ weights, np.array(gradients), weights.sum()


def average_means_at(likelihood: Likelihood, thetas: Array) -> Array:
    """Return the averages alone, shape (M, n_means), at each row of `thetas`."""
    model = likelihood.rule, likelihood.family, likelihood.parameters.values(thetas)
    totals, mass = likelihood.summands.sum(partial(_totals_at, *model))
    return totals / mass


def _totals_at(rule: Rule, family: Family, values: Values, block: Block) -> tuple[Array, float]:
    totals: Any = 0.0
    for piece in pieces(block):
        logits = logits_at(piece, rule, family, values)
        totals += piece.outcome.total(family.means(logits, piece.outcome, values.family))
    return totals, block.outcome.weights.sum()


def df_of_means(fit: Fit) -> float | None:
    """Return the degrees of freedom for intervals of predictions and prevalences, if they use t.

    They follow the tests under widening, a design or the jackknife. Otherwise `use_t` is for the
    coefficients alone, and stored fits keep their intervals.
    """
    if fit.df_of_t is None:
        return None
    by_design = fit.setup.is_survey or fit.details.n_strata > 1
    follows = by_design or fit.details.cov_type in ("CR3", "survey") or fit.inference == "widened"
    return fit.df_of_t if follows or levels_of(fit.setup.spec) else None


def delta_errors(gradients: Array, cov: Any) -> Array:
    """Return the standard error of each quantity whose gradient is a row."""
    return np.sqrt(np.maximum(((gradients @ cov) * gradients).sum(axis=-1), 0))
