"""The members of a blend: ridge fits over views, rules and penalties, weighted by held-out loss.

With a hundred bags cross-validation cannot tell the best few fits apart, and averaging them
predicts better than picking one.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from milr_stats._support import Array, with_progress
from milr_stats.fitting.solvers.large_ridge import has_large_bags, is_large
from milr_stats.fitting.solvers.proximal import solve
from milr_stats.fitting.tuning.path import Penalized
from milr_stats.fitting.tuning.ridge import ALPHAS, TUNING_TOL, ridge_fits
from milr_stats.likelihood.engine.attended import with_attention
from milr_stats.likelihood.engine.blocks import Block, LocalBlocks
from milr_stats.likelihood.engine.derivatives import Level
from milr_stats.likelihood.engine.likelihood import Likelihood
from milr_stats.likelihood.engine.threads import serial_blas
from milr_stats.likelihood.families import Family
from milr_stats.likelihood.pooling import Aggregate, Geometric, Rule
from milr_stats.likelihood.pooling.attention import Attention, AttentionOfColumns
from milr_stats.sklearn import tails
from milr_stats.sklearn.blend import Member
from milr_stats.sklearn.folds import Folds
from milr_stats.sklearn.lowest import Lowest
from milr_stats.sklearn.views import View

#: From all instances counting equally to one deciding. The first is by far the cheapest.
RULES = (Geometric(), Aggregate(1, normalize=True), Aggregate(5, normalize=True))
#: For an outcome that either end of a bag may decide.
MIRRORED_RULES = (*RULES, Lowest(1, normalize=True), Lowest(5, normalize=True))

# A view that trails by this many times the folds' noise is not tried with the later rules.
_HOPELESS_GAP = 3
# A fit with less than this share of the largest weight is left out.
_LEAST_WEIGHT = 0.05
# A correlation within bags past which attention and scores rank the instances alike.
_SAME_RANKING = 0.9
# A fit's loss on its training bags should be below its folds'; this much above is no accident.
_EXCESS_LOSS = 0.1
# On many wide rows, a closer fit takes twice the passes and predicts no better.
_LARGE_TOL = 10 * TUNING_TOL


class Candidates(NamedTuple):
    """The family, and the rules and alphas to try with it.

    `large_alphas` are for a sharp rule on many wide rows. There a path from a heavy penalty is
    slow, and settles on chance instances before a rare signal can show. `tail_rules` are for
    the fits in `tails`, and `attends` tries `Attention` on the linear view. Any `sampled_rules`
    replace `rules` where large bags are sampled.
    """

    family: Family
    rules: Sequence[Rule] = RULES
    alphas: Array = ALPHAS
    large_alphas: Array = ALPHAS[[7, 9]]
    tail_rules: Sequence[Rule] = (Aggregate(5, normalize=True), Lowest(5, normalize=True))
    attends: bool = False
    sampled_rules: Sequence[Rule] | None = None


class _Path(NamedTuple):
    """The alphas that were tried for a view and a rule, and their held-out losses.

    `refit` gives the coefficients (K, n_columns), on all the bags, at the alpha in a given place,
    and `by_fold` the bags' predictors there under each fold's fit.
    """

    view: View
    rule: Rule
    alphas: Array
    losses: Array
    refit: Callable[[int], Array]
    by_fold: Callable[[int], list[Array]]


@serial_blas()
def fit_members(
    blocks: Mapping[View, Block],
    means: Mapping[View, Block],
    grid: Candidates,
    folds: Folds,
    progress: bool,
) -> list[Member]:
    """Tune and fit. Each view's block holds its features and any covariates, of the same bags.

    Where a block is a sample, `means` may have the whole bags' mean rows, for a linear rule.
    """
    noise = folds.noise
    likelihoods = {view: _likelihood(blocks[view], grid.rules[0], grid.family) for view in blocks}
    of_means = likelihoods | {v: _likelihood(means[v], Geometric(), grid.family) for v in means}

    paths: list[_Path] = []
    views = list(blocks)
    if (first := views[0]).kernel is None and tails.has_tails(blocks[first]):
        # Each fold's training bags, and then all of them.
        training = folds.outcome.weights * ~np.array([*folds.masks, np.zeros_like(folds.masks[0])])
        screen = tails.Screen(blocks[first], likelihoods[first], first.n_features, training)
        for name, choose in screen.choosers.items():
            named = replace(first, name=name)
            paths += [_tail_path(named, rule, screen, choose, folds) for rule in grid.tail_rules]
    for rule in grid.rules:
        shown = with_progress(views, f"Tuning {rule!r}", len(views), progress)
        under = of_means if rule.linear else likelihoods
        latest = [_ridge_path(view, replace(under[view], rule=rule), folds, grid) for view in shown]
        paths += latest
        bar = min(path.losses.min() for path in latest) + _HOPELESS_GAP * noise
        views = [path.view for path in latest if path.losses.min() <= bar]
    if grid.attends and first.kernel is None and _varies_within(blocks[first]):
        attending = replace(likelihoods[first], rule=Attention())
        path = _ridge_path(first, attending, folds, grid)
        leads = path.losses.min() < min(other.losses.min() for other in paths) - noise
        if leads and _heeds_something_else(blocks[first], path.refit(int(path.losses.argmin()))):
            paths.append(path)

    tried = [(path, at) for path in paths for at in range(len(path.alphas))]
    weights = softmax([-path.losses[at] / noise for path, at in tried])
    chosen = np.flatnonzero(weights >= _LEAST_WEIGHT * weights.max())
    members = []
    for place in with_progress(chosen, "Refitting", len(chosen), progress):
        (path, at), share = tried[place], weights[place] / weights[chosen].sum()
        held_out = None if grid.family.additive else folds.out_of_fold(path.by_fold(at))
        tuned = path.view, path.rule, path.alphas[at], path.losses[at]
        members.append(Member(*tuned, share, path.refit(at), held_out))
    return members


def broken_promise(members: Sequence[Member], loss: float, folds: Folds) -> str | None:
    """Say so if the blend's mean log `loss`, on the bags that it has seen, is past its folds'."""
    promised = sum(member.weight * member.loss for member in members)
    if (reached := folds.comparable(np.array(loss))) <= promised + _EXCESS_LOSS + folds.noise:
        return None
    return (
        f"The fit has a loss of {reached:.2f} on its own training bags, where its inner folds "
        f"promised {promised:.2f}, so do not trust members_['cv_loss']. Check it on held-out bags, "
        "and try kernel='linear' or another random_state."
    )


def _likelihood(block: Block, rule: Rule, family: Family) -> Likelihood:
    if family.takes_intercept:
        return Likelihood.in_memory(block, rule, family)
    # The baseline hazard takes the place of the intercept, whose column is made idle.
    if dense := isinstance(block.rows, np.ndarray):
        block.rows[:, 0] = 0
    else:
        block.rows.data[block.rows.indices == 0] = 0
    # The solver for large rows reads them in their own precision. Any other needs float64.
    uncopied = Likelihood.of(LocalBlocks([block], family.n_logits), rule, family, centre=dense)
    if is_large(replace(uncopied, rule=Aggregate())):
        return uncopied
    return Likelihood.in_memory(block, rule, family)


def _ridge_path(view: View, likelihood: Likelihood, folds: Folds, grid: Candidates) -> _Path:
    rule, width = likelihood.rule, len(likelihood.basis.scale)
    if rule.has_design:
        likelihood = with_attention(likelihood, list(map(str, range(width))))
    problem = Penalized.of(likelihood, 0, standardize=False)
    large = view.kernel is None and has_large_bags(likelihood)
    alphas, tol = (grid.large_alphas, _LARGE_TOL) if large else (grid.alphas, TUNING_TOL)
    losses, fits = ridge_fits(problem, folds.outcome, folds.masks, alphas, tol)
    whole = likelihood.in_place() if large else likelihood

    def by_fold(at: int) -> list[Array]:
        return list(map(whole.bag_logits, fits[at]))

    def refit(at: int) -> Array:
        # A path of its own could end at another maximum than those that were scored.
        penalty = problem.net.at(alphas[at])
        start = max(fits[at], key=lambda t: whole.evaluate(t, Level.VALUE).value - penalty.value(t))
        params = likelihood.parameters.to_params(solve(likelihood, penalty, start, tol).theta)
        coefficients, own = np.split(params, [likelihood.parameters.n_coefficients])
        learnt = likelihood.rule
        if isinstance(learnt, AttentionOfColumns) and learnt.columns is not None:
            coefficients = np.append(coefficients, np.bincount(learnt.columns, own, width))
        return coefficients.reshape(-1, width)

    return _Path(view, rule, alphas, folds.comparable(losses), refit, by_fold)


def _varies_within(block: Block) -> bool:
    firsts = block.layout.expand(block.layout.bounds[:-1])
    return bool(np.abs(block.rows - block.rows[firsts]).max() > 1e-3)


def _heeds_something_else(block: Block, coefficients: Array) -> bool:
    """Attention that follows the scores is a sharp rule again, and would only obscure the keys."""
    values, layout = coefficients @ block.rows.T, block.layout
    within = values - layout.expand(layout.sum(values) / layout.sizes)
    products = within @ within.T
    return bool(
        (products[-1] ** 2 < _SAME_RANKING**2 * products[-1, -1] * products.diagonal())[:-1].all()
    )


def _tail_path(
    view: View,
    rule: Rule,
    screen: tails.Screen,
    choose: Callable[[Rule, int], Array],
    folds: Folds,
) -> _Path:
    """Each fold chooses its own directions, so that the choice is scored too."""

    def fits(training: int) -> tails.Fits:
        return screen.fits(rule, choose(rule, training), training)

    scored = [fits(fold) for fold in range(len(folds.masks))]
    total = np.sum([fold.losses for fold in scored], axis=0)
    return _Path(
        view,
        rule,
        tails.ALPHAS,
        folds.comparable(total / folds.held_out_weight),
        refit=lambda at: fits(-1).coefficients[at],
        by_fold=lambda at: [fold.predictors[at] for fold in scored],
    )
