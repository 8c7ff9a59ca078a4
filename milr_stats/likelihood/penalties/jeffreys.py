"""Firth's penalty, ½ log det F, for binary models."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np
from scipy import linalg

from milr_stats._support import Array
from milr_stats.likelihood.engine.derivatives import BlockState, Level
from milr_stats.likelihood.engine.likelihood import Likelihood, Point
from milr_stats.likelihood.engine.products import dense
from milr_stats.likelihood.penalties.term import PenaltyTerm

# The penalty's Hessian costs a gradient for each parameter. Past this many, the solver does
# without it and takes more, cheaper steps to the same answer.
_MOST_DIFFERENCED = 30


@dataclass(frozen=True)
class Jeffreys(PenaltyTerm):
    """It leaves `expected` as the likelihood's, and unless `with_hessian` also `observed`."""

    with_hessian: bool = True
    needs: ClassVar[Level] = Level.EXPECTED

    def hasty(self) -> Jeffreys:
        return Jeffreys(with_hessian=False)

    def added_to(self, point: Point, likelihood: Likelihood, theta: Array) -> Point:
        penalty, gradient = _penalty(likelihood, theta, point.expected)
        observed = point.observed
        if observed is not None and self.with_hessian and len(theta) <= _MOST_DIFFERENCED:
            step = 1e-6
            moved = [
                _penalty(likelihood, trial, likelihood.evaluate(trial, Level.EXPECTED).expected)[1]
                for trial in theta + step * np.eye(len(theta))
            ]
            bend = (np.array(moved) - gradient) / step
            observed = observed - (bend + bend.T) / 2
        return Point(point.value + penalty, point.score + gradient, point.expected, observed)


def _penalty(likelihood: Likelihood, theta: Array, information: Array) -> tuple[float, Array]:
    factor, failed = linalg.lapack.dpotrf(information)
    if failed:
        return -np.inf, np.zeros_like(theta)
    scale = likelihood.scale
    inverse = linalg.lapack.dpotrs(factor, np.eye(len(theta)))[0] / np.outer(scale, scale)
    (gradient,) = likelihood.sum(theta, partial(_block_gradient, inverse=inverse))
    return float(np.log(np.diag(factor)).sum()), gradient / scale


def _block_gradient(state: BlockState, inverse: Array) -> tuple[Array]:
    """Differentiate F = Σ v D Dᵀ through both the weights v and the Jacobian rows D."""
    layout, design = state.layout, state.design
    # D ends with log size where that has a coefficient, and that column moves with no parameter.
    whole = dense(state.combined(np.ones((1, layout.n_bags))))
    solved = whole @ inverse
    leverages = np.einsum("ik,ik->i", solved, whole)
    jacobian, solved = whole[:, : state.n_columns], solved[:, : state.n_columns]
    variances = np.einsum("ik,ik->i", solved, jacobian)
    weights = state.terms.weight * state.outcome.weights
    rate = state.family.weight_rate(state.pooled.logits, state.outcome)  # type: ignore[attr-defined]
    gradient, along_jacobian = (weights * rate * leverages / 2)[0] @ whole, np.zeros_like(weights)
    instance, bag, cross = state.pooled.curvature(weights)
    on_rows = np.zeros(layout.n_rows)
    if instance is not None:
        reach = np.einsum("jk,kj->j", dense(design), layout.expand(solved.T))
        on_rows += instance[0] * reach
        if cross is not None:
            along_jacobian += layout.sum(cross * reach)
            on_rows += cross[0] * layout.expand(variances)
    if bag is not None:
        along_jacobian += bag * variances
    gradient[: state.n_columns] += along_jacobian[0] @ jacobian + on_rows @ design
    return (gradient,)
