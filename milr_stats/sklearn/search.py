"""The members of a blend: ridge fits over views, rules and penalties, weighted by held-out loss.

With a hundred bags cross-validation cannot tell the best few fits apart, and averaging them
predicts better than picking one.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from milr_stats._support import Array, with_progress
from milr_stats.fitting.solvers.large_ridge import has_large_bags
from milr_stats.fitting.tuning.path import Penalized
from milr_stats.fitting.tuning.ridge import ALPHAS, TUNING_TOL, ridge_losses, tuning_folds
from milr_stats.likelihood.engine.blocks import Block
from milr_stats.likelihood.engine.likelihood import Likelihood
from milr_stats.likelihood.engine.threads import serial_blas
from milr_stats.likelihood.families import Family
from milr_stats.likelihood.pooling import Aggregate, Geometric, Rule
from milr_stats.sklearn.blend import Member
from milr_stats.sklearn.views import View

#: From all instances counting equally to one deciding. The first is by far the cheapest.
RULES = (Geometric(), Aggregate(1, normalize=True), Aggregate(5, normalize=True))

# A fit's weight falls by e for each 0.3 / √n of mean log loss: about the noise in a comparison.
_NOISE = 0.3
# A view that trails by this many such units under one rule is not tried with the later ones.
_HOPELESS = 5
_NEGLIGIBLE = 0.05
# On many wide rows, a closer fit takes twice the passes and predicts no better.
_LARGE_TOL = 10 * TUNING_TOL


class Grid(NamedTuple):
    """The family, and the rules and alphas to try with it.

    `large_alphas` are for a sharp rule on many wide rows. There a path from a heavy penalty is
    slow, and settles on chance instances before a rare signal can show.
    """

    family: Family
    rules: Sequence[Rule] = RULES
    alphas: Array = ALPHAS
    large_alphas: Array = ALPHAS[[7, 9]]


class _Path(NamedTuple):
    """The alphas that were tried for a view and a rule, and their held-out losses."""

    view: View
    problem: Penalized
    alphas: Array
    tol: float
    losses: Array


@serial_blas()
def fit_members(
    blocks: Mapping[View, Block], grid: Grid, rng: np.random.Generator, progress: bool
) -> list[Member]:
    """Tune and fit. Each view's block holds its features, of the same bags."""
    family, outcome = grid.family, next(iter(blocks.values())).outcome
    masks = tuning_folds(outcome.changed(labels=family.class_codes(outcome)), rng)
    noise = _NOISE / np.sqrt(np.sum(masks))
    likelihoods = {v: Likelihood.in_memory(blocks[v], grid.rules[0], family) for v in blocks}

    def tried(view: View, rule: Rule) -> _Path:
        problem = Penalized.of(replace(likelihoods[view], rule=rule), 0, standardize=False)
        large = view.kernel is None and has_large_bags(problem.likelihood)
        alphas, tol = (grid.large_alphas, _LARGE_TOL) if large else (grid.alphas, TUNING_TOL)
        losses = ridge_losses(problem, outcome, masks, alphas, tol)
        return _Path(
            view, problem, alphas, tol, losses if family.categorical else _log_error(losses)
        )

    paths: list[_Path] = []
    views = list(blocks)
    for rule in grid.rules:
        shown = with_progress(views, f"Tuning {rule!r}", len(views), progress)
        paths += (latest := [tried(view, rule) for view in shown])
        bar = min(path.losses.min() for path in latest) + _HOPELESS * noise
        views = [path.view for path in latest if path.losses.min() <= bar]

    weights = softmax(-np.concatenate([path.losses for path in paths]) / noise)
    weights[weights < _NEGLIGIBLE * weights.max()] = 0
    ends = np.cumsum([len(path.alphas) for path in paths])
    shared = zip(paths, np.split(weights / weights.sum(), ends[:-1]), strict=True)
    chosen = [(path, shares) for path, shares in shared if shares.any()]
    shown = with_progress(chosen, "Refitting", len(chosen), progress)
    return [member for path, shares in shown for member in _refitted(path, shares)]


def _refitted(path: _Path, shares: Array) -> Iterator[Member]:
    likelihood = path.problem.likelihood
    steps = path.problem.follow(path.alphas[: len(np.trim_zeros(shares, "b"))], path.tol)
    for alpha, loss, share, step in zip(path.alphas, path.losses, shares, steps, strict=False):
        if share:
            params = likelihood.parameters.to_params(step.theta).reshape(likelihood.n_logits, -1)
            yield Member(path.view, likelihood.rule, alpha, loss, share, params)


def _log_error(losses: Array) -> Array:
    """Turn the log loss of a normal of variance 1 into log RMSE, which is that at the best one."""
    return np.log(np.maximum(2 * losses - np.log(2 * np.pi), 1e-12)) / 2
