"""The log-likelihood at many points at once, without derivatives."""

from __future__ import annotations

import numpy as np

from milr_stats._support import Array
from milr_stats.likelihood.engine.blocks import Block
from milr_stats.likelihood.engine.derivatives import Level
from milr_stats.likelihood.engine.parameters import Values
from milr_stats.likelihood.engine.predictors import Predictors
from milr_stats.likelihood.engine.unit import Unit
from milr_stats.likelihood.families import Family
from milr_stats.likelihood.pooling import Rule

# Instance logits that are held at a time: few enough to stay in cache.
_CELLS = 100_000


def bag_logits(block: Block, rule: Rule, family: Family, values: Values) -> Array:
    """Return the bag logits, shape (M, K, n_bags), at a batch of M values."""
    logits, rule = Predictors.of(block, rule, family, values)
    return family.pool_values(rule, logits, block.layout)


def block_totals(block: Block, rule: Rule, family: Family, unit: Unit, values: Values) -> Array:
    """Return the block's weighted log-likelihood at each of a batch of values."""
    count, n_logits, _ = values.coefficients.shape
    if unit.codes is not None:
        if (found := unit.totals_at(block, rule, family, values)) is not None:
            return found
        states = (
            unit.state(block, rule, family, Values(*one)) for one in zip(*values, strict=True)
        )
        return np.array([state.totals(Level.VALUE)[0] for state in states])
    totals, step = np.empty(count), max(1, _CELLS // (n_logits * block.layout.n_rows))
    for first in range(0, count, step):
        some = Values(*(part[first : first + step] for part in values))
        loglikes = family.loglike(bag_logits(block, rule, family, some), block.outcome, some.family)
        totals[first : first + step] = block.outcome.total(loglikes)
    return totals
