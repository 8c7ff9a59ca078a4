"""The members of a blend: ridge fits over views, rules and penalties, weighted by held-out loss.

With a hundred bags cross-validation cannot tell the best few fits apart, and averaging them
predicts better than picking one.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from milr_stats._support import Array, with_progress
from milr_stats.engine.blocks import Block
from milr_stats.engine.likelihood import Likelihood
from milr_stats.engine.threads import serial_blas
from milr_stats.families import Family
from milr_stats.pooling import Aggregate, Geometric, Rule
from milr_stats.sklearn.blend import Member
from milr_stats.sklearn.views import View
from milr_stats.tuning.path import Penalized
from milr_stats.tuning.ridge import ALPHAS, TUNING_TOL, ridge_losses, tuning_folds

#: From all instances counting equally to one deciding. The first is by far the cheapest.
RULES = (Geometric(), Aggregate(1, normalize=True), Aggregate(5, normalize=True))

# A fit's weight falls by e for each 0.3 / √n of mean log loss: about the noise in a comparison.
_NOISE = 0.3
# A view that trails by this many such units under one rule is not tried with the later ones.
_HOPELESS = 5
_NEGLIGIBLE = 0.05


class Grid(NamedTuple):
    """The family, and the rules and alphas to try with it."""

    family: Family
    rules: Sequence[Rule] = RULES
    alphas: Array = ALPHAS


@serial_blas()
def fit_members(
    blocks: Mapping[View, Block], grid: Grid, rng: np.random.Generator, progress: bool
) -> list[Member]:
    """Tune and fit. Each view's block holds its features, of the same bags."""
    family, rules, alphas = grid
    outcome = next(iter(blocks.values())).outcome
    masks = tuning_folds(outcome.changed(labels=family.class_codes(outcome)), rng)
    noise = _NOISE / np.sqrt(np.sum(masks))
    likelihoods = {view: Likelihood.in_memory(blocks[view], rules[0], family) for view in blocks}

    def problem(view: View, rule: Rule) -> Penalized:
        return Penalized.of(replace(likelihoods[view], rule=rule), 0, standardize=False)

    losses: dict[tuple[View, Rule], Array] = {}
    views = list(blocks)
    for rule in rules:
        for view in with_progress(views, f"Tuning {rule!r}", len(views), progress):
            found = ridge_losses(problem(view, rule), outcome, masks, alphas)
            losses[view, rule] = found if family.categorical else _log_error(found)
        bar = np.min([losses[view, rule] for view in views]) + _HOPELESS * noise
        views = [view for view in views if losses[view, rule].min() <= bar]

    weights = softmax(-np.array(list(losses.values())) / noise)
    weights[weights < _NEGLIGIBLE * weights.max()] = 0
    shared = zip(losses, weights / weights.sum(), strict=True)
    chosen = [(*pair, shares) for pair, shares in shared if shares.any()]
    members = []
    for view, rule, shares in with_progress(chosen, "Refitting", len(chosen), progress):
        refit = problem(view, rule)
        path = refit.follow(alphas[: len(np.trim_zeros(shares, "b"))], TUNING_TOL)
        for alpha, loss, share, step in zip(alphas, losses[view, rule], shares, path, strict=False):
            params = refit.likelihood.parameters.to_params(step.theta).reshape(family.n_logits, -1)
            members += [Member(view, rule, alpha, loss, share, params)] if share else []
    return members


def _log_error(losses: Array) -> Array:
    """Turn the log loss of a normal of variance 1 into log RMSE, which is that at the best one."""
    return np.log(np.maximum(2 * losses - np.log(2 * np.pi), 1e-12)) / 2
