"""Predictions at a batch of parameters, such as a fit's draws."""

from __future__ import annotations

import numpy as np

from milr_stats._support import Array
from milr_stats.likelihood.engine.batched import bag_logits
from milr_stats.likelihood.engine.blocks import Block
from milr_stats.likelihood.engine.parameters import Values
from milr_stats.likelihood.families import Family
from milr_stats.likelihood.pooling import Rule

# Rows that are held at a time, each with a value for every draw.
_ROWS = 500


def pieces(block: Block) -> list[Block]:
    """Cut a block between bags, into parts that are small enough for a batch of draws."""
    numbers = block.layout.bounds[:-1] // _ROWS
    runs = np.split(np.arange(len(numbers)), np.flatnonzero(np.diff(numbers)) + 1)
    return [block.take(bags) for bags in runs]


def logits_at(rule: Rule, family: Family, values: Values, block: Block) -> Array:
    """Return the bag logits (M, K, n_bags), in batches that fit in memory however large a bag."""
    count = len(values.coefficients)
    step = max(1, count * _ROWS // max(block.layout.n_rows, 1))
    batches = (Values(*(part[at : at + step] for part in values)) for at in range(0, count, step))
    with np.errstate(all="ignore"):
        return np.concatenate([bag_logits(block, rule, family, some) for some in batches])


def class_logits(family: Family, logits: Array, extra: Array) -> Array:
    """Return the logit of each class against the rest, shape (M, n_classes, n_bags)."""
    with np.errstate(all="ignore"):
        # The limits keep the logit of a class that is certain, or impossible, finite.
        log_p = np.clip(family.log_probabilities(logits, None, extra), -1e300, -1e-300)
        return log_p - np.log(-np.expm1(log_p))
