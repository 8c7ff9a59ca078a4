"""What a smooth penalty owes the solvers, and the simplest one."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar

from milr_stats._support import Array
from milr_stats.likelihood.engine.derivatives import Level
from milr_stats.likelihood.engine.likelihood import Likelihood, Point


class PenaltyTerm:
    """Something that is added to the log-likelihood, and keeps the estimates finite."""

    #: The derivatives of the likelihood that even its value needs.
    needs: ClassVar[Level] = Level.VALUE

    def added_to(self, point: Point, likelihood: Likelihood, theta: Array) -> Point:
        raise NotImplementedError

    def hasty(self) -> PenaltyTerm:
        """Return the term without whatever a rough climb would not repay."""
        return self

    def thinned(self, stride: int) -> PenaltyTerm:
        """Return the term that weighs as much beside one bag in `stride`."""
        return self


@dataclass(frozen=True, eq=False)
class Ridge(PenaltyTerm):
    """−½ Σ `strength` (θ − `centre`)²."""

    strength: Array
    centre: Array | float = 0.0

    def added_to(self, point: Point, likelihood: Likelihood, theta: Array) -> Point:
        return point.less_quadratic(self.strength, theta - self.centre)

    def thinned(self, stride: int) -> Ridge:
        return replace(self, strength=self.strength / stride)
