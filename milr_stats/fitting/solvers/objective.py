"""What a smooth solver maximises: the likelihood, perhaps penalised or constrained."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from milr_stats._support import Array
from milr_stats.likelihood.engine.derivatives import Level
from milr_stats.likelihood.engine.likelihood import Likelihood, Point
from milr_stats.likelihood.penalties.term import PenaltyTerm


@dataclass(frozen=True, eq=False)
class Constraint:
    """The points with `fixed` @ theta = `values`. `fixed` and `free` are orthonormal bases."""

    fixed: Array
    values: Array
    free: Array

    @classmethod
    def of(cls, matrix: Array, values: Array) -> Constraint:
        """Express matrix @ theta = values; redundant rows are dropped."""
        lengths = np.linalg.norm(matrix, axis=1)
        lengths[lengths == 0] = 1
        matrix, values = matrix / lengths[:, None], values / lengths
        left, singular, right = np.linalg.svd(matrix)
        rank = int((singular > 1e-12).sum())
        if not np.allclose(left[:, rank:].T @ values, 0, atol=1e-9 * (1 + np.abs(values).max())):
            raise ValueError("The constraints contradict each other; remove one of them.")
        return cls(right[:rank], left[:, :rank].T @ values / singular[:rank], right[rank:].T)

    def project(self, theta: Array) -> Array:
        return theta + (self.values - self.fixed @ theta) @ self.fixed


@dataclass(frozen=True, eq=False)
class Objective:
    """The log-likelihood plus its `terms`, perhaps under a `constraint`."""

    likelihood: Likelihood
    terms: Sequence[PenaltyTerm] = ()
    constraint: Constraint | None = None

    @property
    def is_bounded(self) -> bool:
        """Whether a penalty keeps the estimates finite."""
        return bool(self.terms)

    def on(self, likelihood: Likelihood) -> Objective:
        return replace(self, likelihood=likelihood)

    def feasible(self, theta: Array) -> Array:
        return theta if self.constraint is None else self.constraint.project(theta)

    def evaluate(self, theta: Array, level: Level) -> Point:
        point = self.likelihood.evaluate(theta, max([level, *(t.needs for t in self.terms)]))
        for term in self.terms:
            point = term.added_to(point, self.likelihood, theta)
        return point
