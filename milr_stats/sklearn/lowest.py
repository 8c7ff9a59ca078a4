"""The smooth minimum, for outcomes that a bag's lowest instance decides."""

from __future__ import annotations

from dataclasses import dataclass

from milr_stats._support import Array
from milr_stats.frames.bags.layout import Layout
from milr_stats.likelihood.pooling import Aggregate
from milr_stats.likelihood.pooling.rule import Pooled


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

    def evidence(self, logits: Array) -> Array:
        return super().evidence(-logits)
