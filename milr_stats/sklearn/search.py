"""The members of a blend: ridge fits over views, rules and penalties, weighted by held-out loss.

With a hundred bags cross-validation cannot tell the best few fits apart, and averaging them
predicts better than picking one.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from milr_stats._support import Array, with_progress
from milr_stats.fitting.solvers.large_ridge import has_large_bags
from milr_stats.fitting.solvers.proximal import solve
from milr_stats.fitting.tuning.path import Penalized
from milr_stats.fitting.tuning.ridge import ALPHAS, TUNING_TOL, ridge_fits, tuning_folds
from milr_stats.frames.bags.layout import Layout
from milr_stats.likelihood.engine.attended import with_attention
from milr_stats.likelihood.engine.blocks import Block
from milr_stats.likelihood.engine.derivatives import Level
from milr_stats.likelihood.engine.likelihood import Likelihood
from milr_stats.likelihood.engine.threads import serial_blas
from milr_stats.likelihood.families import Family, Outcome
from milr_stats.likelihood.pooling import Aggregate, Geometric, Rule
from milr_stats.likelihood.pooling.attention import Attention, AttentionOfColumns
from milr_stats.likelihood.pooling.rule import Pooled
from milr_stats.sklearn import tails
from milr_stats.sklearn.blend import Member
from milr_stats.sklearn.views import View


@dataclass(frozen=True, repr=False)
class Lowest(Aggregate, tag="sklearn.Lowest"):
    """The mirror image of `Aggregate`: a smooth minimum, so the worst instance decides."""

    def __repr__(self) -> str:
        return super().__repr__().replace("Aggregate", "Lowest")

    def pool(self, logits: Array, layout: Layout) -> Pooled:
        mirrored = super().pool(-logits, layout)
        return Pooled(-mirrored.logits, mirrored.slopes, lambda r: mirrored.curvature(-r))

    def values(self, logits: Array, layout: Layout) -> Array:
        return -super().values(-logits, layout)


#: From all instances counting equally to one deciding. The first is by far the cheapest.
RULES = (Geometric(), Aggregate(1, normalize=True), Aggregate(5, normalize=True))

# A fit's weight falls by e for each 0.5 / √n of mean log loss: about the noise in a comparison.
_NOISE = 0.5
# A view that trails by this many such units under one rule is not tried with the later ones.
_HOPELESS = 3
_NEGLIGIBLE = 0.05
# A correlation within bags past which attention and scores rank the instances alike.
_ALIKE = 0.9
# A fit's loss on its training bags should be below its folds'; this much above is no accident.
_BROKEN = 0.1
# On many wide rows, a closer fit takes twice the passes and predicts no better.
_LARGE_TOL = 10 * TUNING_TOL


class Grid(NamedTuple):
    """The family, and the rules and alphas to try with it.

    `large_alphas` are for a sharp rule on many wide rows. There a path from a heavy penalty is
    slow, and settles on chance instances before a rare signal can show. `tail_rules` are for
    the fits in `tails`, and `attends` tries `Attention` on the linear view.
    """

    family: Family
    rules: Sequence[Rule] = RULES
    alphas: Array = ALPHAS
    large_alphas: Array = ALPHAS[[7, 9]]
    tail_rules: Sequence[Rule] = (Aggregate(5, normalize=True), Lowest(5, normalize=True))
    attends: bool = False


class _Path(NamedTuple):
    """The alphas that were tried for a view and a rule, and their held-out losses.

    `refit` gives the coefficients (K, n_columns), on all the bags, at the alpha in a given place.
    """

    view: View
    rule: Rule
    alphas: Array
    losses: Array
    refit: Callable[[int], Array]


@serial_blas()
def fit_members(
    blocks: Mapping[View, Block],
    grid: Grid,
    groups: Array | None,
    rng: np.random.Generator,
    progress: bool,
) -> list[Member]:
    """Tune and fit. Each view's block holds its features and any covariates, of the same bags."""
    family, outcome = grid.family, next(iter(blocks.values())).outcome
    masks = tuning_folds(outcome.changed(labels=family.class_codes(outcome)), rng, groups)
    noise = _NOISE / np.sqrt(np.sum(masks))
    likelihoods = {v: Likelihood.in_memory(blocks[v], grid.rules[0], family) for v in blocks}

    paths: list[_Path] = []
    views = list(blocks)
    if (first := views[0]).kernel is None and tails.has_tails(blocks[first]):
        screen = tails.Screen(blocks[first], likelihoods[first], first.n_features)
        choosers = {"screened": screen.by_columns}
        choosers |= {"spread": screen.by_spread} if screen.affords_spread else {}
        for name, choose in choosers.items():
            named = replace(first, name=name)
            paths += [_tail_path(named, rule, screen, choose, masks) for rule in grid.tail_rules]
    for rule in grid.rules:
        shown = with_progress(views, f"Tuning {rule!r}", len(views), progress)
        latest = [
            _ridge_path(view, replace(likelihoods[view], rule=rule), outcome, masks, grid)
            for view in shown
        ]
        paths += latest
        bar = min(path.losses.min() for path in latest) + _HOPELESS * noise
        views = [path.view for path in latest if path.losses.min() <= bar]
    if grid.attends and first.kernel is None and _varies_within(blocks[first]):
        attending = replace(likelihoods[first], rule=Attention())
        path = _ridge_path(first, attending, outcome, masks, grid)
        leads = path.losses.min() < min(other.losses.min() for other in paths) - noise
        if leads and _heeds_something_else(blocks[first], path.refit(int(path.losses.argmin()))):
            paths.append(path)

    tried = [(path, at) for path in paths for at in range(len(path.alphas))]
    weights = softmax([-path.losses[at] / noise for path, at in tried])
    chosen = np.flatnonzero(weights >= _NEGLIGIBLE * weights.max())
    members = []
    for place in with_progress(chosen, "Refitting", len(chosen), progress):
        (path, at), share = tried[place], weights[place] / weights[chosen].sum()
        members.append(
            Member(path.view, path.rule, path.alphas[at], path.losses[at], share, path.refit(at))
        )
    return members


def broken_promise(
    members: Sequence[Member], loss: float, family: Family, n_bags: int
) -> str | None:
    """Say so if the blend's mean log `loss`, on the bags that it has seen, is past its folds'."""
    promised = sum(member.weight * member.loss for member in members)
    if (
        reached := _comparable(np.array(loss), family)
    ) <= promised + _BROKEN + _NOISE / n_bags**0.5:
        return None
    return (
        f"The fit has a loss of {reached:.2f} on its own training bags, where its inner folds "
        f"promised {promised:.2f}, so do not trust members_['cv_loss']. Check it on held-out bags, "
        "and try kernel='linear' or another random_state."
    )


def _ridge_path(
    view: View, likelihood: Likelihood, outcome: Outcome, masks: list[Array], grid: Grid
) -> _Path:
    rule, width = likelihood.rule, len(likelihood.basis.scale)
    if rule.has_design:
        likelihood = with_attention(likelihood, list(map(str, range(width))))
    problem = Penalized.of(likelihood, 0, standardize=False)
    large = view.kernel is None and has_large_bags(likelihood)
    alphas, tol = (grid.large_alphas, _LARGE_TOL) if large else (grid.alphas, TUNING_TOL)
    losses, fits = ridge_fits(problem, outcome, masks, alphas, tol)

    def refit(at: int) -> Array:
        # A path of its own could end at another maximum than those that were scored.
        penalty, whole = problem.net.at(alphas[at]), likelihood.in_place() if large else likelihood
        start = max(fits[at], key=lambda t: whole.evaluate(t, Level.VALUE).value - penalty.value(t))
        params = likelihood.parameters.to_params(solve(likelihood, penalty, start, tol).theta)
        coefficients, own = np.split(params, [likelihood.parameters.n_coefficients])
        learnt = likelihood.rule
        if isinstance(learnt, AttentionOfColumns) and learnt.columns is not None:
            coefficients = np.append(coefficients, np.bincount(learnt.columns, own, width))
        return coefficients.reshape(-1, width)

    return _Path(view, rule, alphas, _comparable(losses, grid.family), refit)


def _varies_within(block: Block) -> bool:
    firsts = block.layout.expand(block.layout.bounds[:-1])
    return bool(np.abs(block.rows - block.rows[firsts]).max() > 1e-3)


def _heeds_something_else(block: Block, coefficients: Array) -> bool:
    """Attention that follows the scores is a sharp rule again, and would only obscure the keys."""
    values, layout = coefficients @ block.rows.T, block.layout
    within = values - layout.expand(layout.sum(values) / layout.sizes)
    products = within @ within.T
    return bool((products[-1] ** 2 < _ALIKE**2 * products[-1, -1] * products.diagonal())[:-1].all())


def _tail_path(
    view: View,
    rule: Rule,
    screen: tails.Screen,
    choose: Callable[[Rule, Array], Array],
    masks: list[Array],
) -> _Path:
    """Each fold chooses its own directions, so that the choice is scored too."""

    def fits(weights: Array) -> tuple[Array, Array]:
        return screen.fits(rule, choose(rule, weights), weights)

    weights = screen.block.outcome.weights
    total = sum(fits(weights * ~mask)[1][:, mask] @ weights[mask] for mask in masks)
    losses = _comparable(-total / (masks @ weights).sum(), screen.likelihood.family)
    return _Path(view, rule, tails.ALPHAS, losses, lambda at: fits(weights)[0][at])


def _comparable(losses: Array, family: Family) -> Array:
    """Turn the log loss of a normal of variance 1 into log RMSE, which is that at the best one."""
    if family.categorical:
        return losses
    return np.log(np.maximum(2 * losses - np.log(2 * np.pi), 1e-12)) / 2
