"""A bag is positive if any of its independent instances is."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from milr_stats._support import Array
from milr_stats.frames.bags.layout import Layout
from milr_stats.likelihood.pooling.rule import Curvature, Pooled, Rule, softplus_excess

# Below this logit the rule adds odds to machine precision, so it commutes with a shift.
_RARE = -60.0


@dataclass(frozen=True)
class NoisyOr(Rule):
    """Independent instances: the bag probability is 1 − Π (1 − q).

    This is the model of pooled testing, and of R's ``milr``. It is binary only.
    """

    on_probabilities: ClassVar[bool] = True

    def values(self, logits: Array, layout: Layout) -> Array:
        _, hazards, lift = _hazards(logits, layout)
        total = layout.sum(layout.counted(hazards))
        return total + np.log(-np.expm1(-total)) - lift

    def pool(self, logits: Array, layout: Layout) -> Pooled:
        # With H = −Σ log(1 − q), s = H + log(1 − exp(−H)), whose slope in a logit is q / π.
        logits, hazards, lift = _hazards(logits, layout)
        total = layout.sum(layout.counted(hazards))
        positive = -np.expm1(-total)
        slopes = layout.counted(np.exp(logits - hazards)) / layout.expand(positive)

        def curvature(multipliers: Array) -> Curvature:
            return Curvature(
                instance=layout.expand(multipliers) * slopes * np.exp(-hazards),
                bag=-multipliers * np.exp(-total),
            )

        return Pooled(total + np.log(positive) - lift, slopes, curvature)

    def common_logit(self, bag_logits: Array, size: float) -> Array:
        return np.log(np.expm1(np.logaddexp(0, bag_logits) / size))


def _hazards(logits: Array, layout: Layout) -> tuple[Array, Array, Array | float]:
    """Return the logits, −log(1 − q), and the lift that was added to each bag's logits."""
    lift: Array | float = 0.0
    if logits.min() < _RARE:
        # Keeps a bag of very unlikely instances from underflowing to probability zero.
        lift = np.maximum(_RARE - layout.max(logits), 0)
        logits = logits + layout.expand(np.asarray(lift))
    return logits, np.maximum(logits, 0) + softplus_excess(logits), lift
