"""The mean of the instances' probabilities."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from milr_stats._support import Array
from milr_stats.frames.bags.layout import Layout
from milr_stats.likelihood.pooling.rule import Curvature, Pooled, Rule, log_probabilities
from milr_stats.likelihood.pooling.softmax import Softmax


@dataclass(frozen=True)
class Mean(Rule):
    """The bag's class probabilities are the mean of its instances' (Xu and Frank 2004)."""

    on_probabilities: ClassVar[bool] = True

    def values(self, logits: Array, layout: Layout) -> Array:
        log_totals = layout.log_total(log_probabilities(logits))
        return log_totals[..., 1:, :] - log_totals[..., :1, :]

    def pool(self, logits: Array, layout: Layout) -> Pooled:
        if len(logits) == 1:
            return Softmax(0).pool(logits, layout)
        # s_c = log Σ q_c − log Σ q_0, and the slope of log q_c in logit d is [c = d] − q_d.
        log_q = log_probabilities(logits)
        log_totals, shares = layout.softmax(log_q)
        q = np.exp(log_q[1:])
        own = np.arange(len(logits))
        slopes = (shares[0] - shares[1:, None]) * q
        slopes[own, own] += shares[1:]

        def curvature(multipliers: Array) -> Curvature:
            on_rows = layout.expand(multipliers)
            pulls = on_rows * shares[1:]
            net = pulls - q * (pulls.sum(axis=0) - on_rows.sum(axis=0) * shares[0])
            instance = -net[:, None] * q - q[:, None] * net
            instance[own, own] += net
            bag_probabilities = layout.expand(np.exp(log_totals[1:]) / layout.instances)
            mean_slopes = np.einsum("cj,cdj->dj", bag_probabilities, slopes)
            return Curvature(instance, -multipliers, on_rows[:, None] * mean_slopes)

        return Pooled(log_totals[1:] - log_totals[0], slopes, curvature)
