"""The loss of held-out bags along a path of penalties."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import astuple

import numpy as np

from milr_stats._support import Array
from milr_stats.fitting.solvers.large_ridge import is_large
from milr_stats.fitting.solvers.newton import Estimate
from milr_stats.fitting.solvers.proximal import MAXITER, NARROW
from milr_stats.fitting.solvers.quasi_newton import centring, quasi_newton
from milr_stats.fitting.tuning.path import Penalized
from milr_stats.likelihood.engine.derivatives import Level
from milr_stats.likelihood.families.outcome import Outcome
from milr_stats.likelihood.penalties.elastic_net import Penalty


def folds_go_together(problem: Penalized) -> bool:
    """Whether to solve all folds as one problem, which reads the design once for them all."""
    likelihood = problem.likelihood
    by_bags = likelihood.unit.codes is None
    plain = by_bags and not likelihood.parameters.extras and not is_large(likelihood)
    return plain and problem.net.l1_weight == 0 and likelihood.n_params > NARROW


def held_out_fits(
    problem: Penalized,
    outcome: Outcome,
    masks: Sequence[Array],
    alphas: Array,
    tol: float,
    trace: Callable[[Penalized, Array, float], Iterable[Estimate]] = Penalized.follow,
) -> Iterator[tuple[Array, Sequence[Array]]]:
    """Yield, for each alpha, the mean log loss of each mask's bags, and the fits to the others.

    Where the likelihood does not add over bags, their loss is what they add to the others'
    (Verweij and van Houwelingen 1993).
    """
    weights = outcome.weights * ~np.array(masks)
    folds = [problem.reweighted(row) for row in weights]
    path: Iterator[Sequence[Array]]
    if folds_go_together(problem):
        path = _joint_path(problem, folds, weights, alphas, tol)
    else:
        steps = zip(*(trace(fold, alphas, tol) for fold in folds), strict=True)
        path = ([found.theta for found in step] for step in steps)
    held_out = outcome.weights - weights
    for thetas in path:
        parts = zip(folds, held_out, thetas, strict=True)
        losses = np.array([held_out_loss(problem, *part) for part in parts])
        yield losses / held_out.sum(axis=1), thetas


def held_out_loss(problem: Penalized, fold: Penalized, held_out: Array, theta: Array) -> float:
    """Return the total loss of the bags with these `held_out` weights, which the fold lacks."""
    whole = problem.likelihood
    whole = whole.in_place() if is_large(whole) else whole
    if whole.is_divisible:
        return float(-held_out @ np.where(held_out > 0, whole.loglikes(theta), 0))
    others = fold.likelihood.in_place() if is_large(fold.likelihood) else fold.likelihood
    return others.evaluate(theta, Level.VALUE).value - whole.evaluate(theta, Level.VALUE).value


def _joint_path(
    problem: Penalized, folds: list[Penalized], weights: Array, alphas: Array, tol: float
) -> Iterator[list[Array]]:
    likelihood = problem.likelihood
    joint = likelihood.copies(weights)

    def interleaved(parts: Sequence[Array]) -> Array:
        return np.hstack([part.reshape(likelihood.n_logits, -1) for part in parts]).ravel()

    theta = last = interleaved([fold.null() for fold in folds])
    for alpha in alphas:
        parts = zip(*(astuple(fold.net.at(alpha)) for fold in folds), strict=True)
        penalty = Penalty(*map(interleaved, parts))
        centred = centring(likelihood, penalty)
        # Alphas fall by a constant factor, so the last move foretells the next.
        start, last = theta + (theta - last), theta
        theta = quasi_newton(joint, centred, penalty, start, tol, MAXITER).theta
        by_fold = theta.reshape(likelihood.n_logits, len(folds), -1).swapaxes(0, 1)
        yield [part.ravel() for part in by_fold]
