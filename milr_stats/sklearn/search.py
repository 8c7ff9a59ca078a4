"""The members of a blend: ridge fits over views, rules and penalties, weighted by held-out loss.

With a hundred bags cross-validation cannot tell the best few fits apart, and averaging them
predicts better than picking one.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import softmax

from milr_stats._support import Array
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
#: Where the telling features are rare, the mean row is a noisy guide to which fits are good.
SPARSE_RULES = RULES[1:]

# A fit's weight falls by e for each 0.3 / √n of mean log loss: about the noise in a comparison.
_NOISE = 0.3
# A view that trails by this many such units under the first rule is not tried with the others.
_HOPELESS = 5
_NEGLIGIBLE = 0.05


@serial_blas()
def fit_members(
    whole: Block,
    family: Family,
    views: Sequence[View],
    rules: Sequence[Rule],
    rng: np.random.Generator,
) -> list[Member]:
    masks = tuning_folds(whole.outcome, rng)
    noise = _NOISE / np.sqrt(np.sum(masks))
    likelihoods = {
        view: Likelihood.in_memory(replace(whole, rows=view.features(whole.rows)), rules[0], family)
        for view in views
    }

    def problem(view: View, rule: Rule) -> Penalized:
        return Penalized.of(replace(likelihoods[view], rule=rule), 0, standardize=False)

    losses: dict[tuple[View, Rule], Array] = {}
    for rule in rules:
        for view in views:
            losses[view, rule] = ridge_losses(problem(view, rule), whole.outcome, masks, ALPHAS)
        bar = np.min([losses[view, rule] for view in views]) + _HOPELESS * noise
        views = [view for view in views if losses[view, rule].min() <= bar]

    weights = softmax(-np.array(list(losses.values())) / noise)
    weights[weights < _NEGLIGIBLE * weights.max()] = 0
    members = []
    for (view, rule), shares in zip(losses, weights / weights.sum(), strict=True):
        if shares.any():
            refit = problem(view, rule)
            path = refit.follow(ALPHAS[: len(np.trim_zeros(shares, "b"))], TUNING_TOL)
            for alpha, loss, share, found in zip(
                ALPHAS, losses[view, rule], shares, path, strict=False
            ):
                params = refit.likelihood.parameters.to_params(found.theta).reshape(
                    family.n_logits, -1
                )
                members += [Member(view, rule, alpha, loss, share, params)] if share else []
    return members
