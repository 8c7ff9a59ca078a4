"""Pooling rules: instance logits to bag logits, with derivatives in logit space."""

from milr_stats.pooling.aggregate import Aggregate
from milr_stats.pooling.geometric import Geometric
from milr_stats.pooling.mean import Mean
from milr_stats.pooling.noisy_or import NoisyOr
from milr_stats.pooling.rule import Rule
from milr_stats.pooling.softmax import Softmax

__all__ = ["Aggregate", "Geometric", "Mean", "NoisyOr", "Rule", "Softmax"]
