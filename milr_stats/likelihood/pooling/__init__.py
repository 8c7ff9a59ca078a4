"""Pooling rules: instance logits to bag logits, with derivatives in logit space."""

from milr_stats.likelihood.pooling.aggregate import Aggregate
from milr_stats.likelihood.pooling.attention import Attention
from milr_stats.likelihood.pooling.geometric import Geometric
from milr_stats.likelihood.pooling.mean import Mean
from milr_stats.likelihood.pooling.noisy_or import NoisyOr
from milr_stats.likelihood.pooling.rule import Rule
from milr_stats.likelihood.pooling.softmax import Softmax

__all__ = ["Aggregate", "Attention", "Geometric", "Mean", "NoisyOr", "Rule", "Softmax"]
