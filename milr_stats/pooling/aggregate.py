"""The aggregate function: a smooth maximum."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from milr_stats._support import Array
from milr_stats.bags.layout import Layout
from milr_stats.pooling.rule import Curvature, Pooled, Rule, is_finite_number


@dataclass(frozen=True)
class Aggregate(Rule):
    """One key instance decides: the bag logit is (1/p) log Σ exp(p η), a smooth maximum.

    Parameters
    ----------
    p : float, default 5
        Sharpness, above zero. The bag logit exceeds the largest instance logit by at most
        log(bag size) / p. At p = 1 the instances' odds add up.
    normalize : bool, default False
        Subtract log(bag size) / p, so that size alone does not raise a bag's logit.
    """

    p: float = 5
    normalize: bool = False

    def __post_init__(self) -> None:
        if not is_finite_number(self.p) or self.p <= 0:
            raise ValueError(f"p must be a finite number above zero, such as 5, not {self.p!r}.")
        if self.normalize not in (True, False):
            raise ValueError(f"normalize must be True or False, not {self.normalize!r}.")

    def __repr__(self) -> str:
        return f"Aggregate(p={self.p:g}{', normalize=True' if self.normalize else ''})"

    def pool(self, logits: Array, layout: Layout) -> Pooled:
        log_total, shares = layout.softmax(self.p * logits)
        if self.normalize:
            log_total -= np.log(layout.sizes)

        def curvature(multipliers: Array) -> Curvature:
            scaled = self.p * multipliers
            return Curvature(instance=layout.expand(scaled) * shares, bag=-scaled)

        return Pooled(log_total / self.p, shares, curvature)

    def evidence(self, logits: Array) -> Array:
        return self.p * logits

    def easier_rules(self) -> list[Rule]:
        ladder = (1, 3, 10, 30, 100, 300, 1_000, 10_000, 100_000)
        return [replace(self, p=p) for p in ladder if p < self.p]

    def common_logit(self, bag_logits: Array, size: float) -> Array:
        return bag_logits if self.normalize else bag_logits - np.log(size) / self.p
