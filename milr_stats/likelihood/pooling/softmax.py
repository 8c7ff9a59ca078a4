"""A mean of the instances' probabilities that leans towards the largest."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from milr_stats._support import Array
from milr_stats.frames.bags.layout import Layout
from milr_stats.likelihood.pooling.rule import (
    Curvature,
    Pooled,
    Rule,
    is_finite_number,
    log_probabilities,
)


@dataclass(frozen=True)
class Softmax(Rule):
    """The bag probability is Σ q exp(α q) / Σ exp(α q) (Ray and Craven 2005). Binary only.

    Parameters
    ----------
    alpha : float
        Zero or more. Zero is `Mean`; large values approach the largest probability.
    """

    alpha: float

    on_probabilities: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not is_finite_number(self.alpha) or self.alpha < 0:
            raise ValueError(f"alpha must be a finite number, zero or more, not {self.alpha!r}.")

    def __repr__(self) -> str:
        return f"Softmax(alpha={self.alpha:g})"

    def pool(self, logits: Array, layout: Layout) -> Pooled:
        # Row 0 carries the sum for a negative bag and row 1 that for a positive one; the bag
        # logit is the difference of their logs.
        log_q = log_probabilities(logits)
        miss, hit = np.exp(log_q)
        log_totals, shares = layout.softmax(log_q + self.alpha * hit)
        spread = hit * miss
        rates = np.stack([-hit, miss]) + self.alpha * spread
        pulls = shares * rates

        def curvature(multipliers: Array) -> Curvature:
            bends = shares * (rates**2 + spread * (self.alpha * (miss - hit) - 1))
            on_rows = layout.expand(multipliers)
            return Curvature(
                instance=on_rows * (bends[1] - bends[0]), cross=-on_rows * pulls.mean(axis=0)
            )

        return Pooled(log_totals[1:] - log_totals[:1], pulls[1:] - pulls[:1], curvature)

    def values(self, logits: Array, layout: Layout) -> Array:
        log_q = log_probabilities(logits)
        log_totals = layout.log_total(log_q + self.alpha * np.exp(log_q[..., 1:, :]))
        return log_totals[..., 1:, :] - log_totals[..., :1, :]

    def evidence(self, logits: Array) -> Array:
        log_q = super().evidence(logits)
        return log_q + self.alpha * np.exp(log_q)

    def easier_rules(self) -> list[Rule]:
        return [Softmax(alpha) for alpha in (3, 10, 30, 100) if alpha < self.alpha]
