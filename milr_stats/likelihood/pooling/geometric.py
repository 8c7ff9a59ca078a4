"""The mean of the instances' logits."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from milr_stats._support import Array
from milr_stats.frames.bags.layout import Layout
from milr_stats.likelihood.pooling.rule import Curvature, Pooled, Rule


@dataclass(frozen=True)
class Geometric(Rule):
    """Every instance counts equally: the bag logit is the mean of the instance logits.

    This is a plain logit on each bag's mean row (Xu and Frank 2004).
    """

    linear: ClassVar[bool] = True

    def pool(self, logits: Array, layout: Layout) -> Pooled:
        slopes = np.broadcast_to(layout.counted(layout.expand(1 / layout.instances)), logits.shape)
        return Pooled(layout.mean(logits), slopes, lambda _: Curvature())

    def values(self, logits: Array, layout: Layout) -> Array:
        return layout.mean(logits)

    def evidence(self, logits: Array) -> Array:
        return np.zeros_like(logits)
