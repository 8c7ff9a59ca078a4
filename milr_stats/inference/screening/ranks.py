"""Normal scores over the bags, for many features at one time."""

from __future__ import annotations

import numpy as np
from scipy import special

from milr_stats._support import Array

# Levels within so many units in the last place, or about 1e-10 of their size, are tied.
_TIED = 2**19


def normal_scores(levels: Array, copies: Array) -> tuple[Array, Array]:
    """Score each row of positive numbers by mid-rank, and count what lies off its largest tie."""
    count = levels.shape[1]
    # Positive floats sort as their bits do. With each position in the last bits, a plain sort does
    # the work of argsort in a quarter of the time.
    mask = (1 << count.bit_length()) - 1
    keys = levels.view(np.int64) & ~mask | np.arange(count)
    keys.sort()
    order, total = keys & mask, copies.sum()
    is_first = np.ones(keys.shape, dtype=bool)
    np.greater(keys[:, 1:] - keys[:, :-1], max(_TIED, 2 * mask), out=is_first[:, 1:])
    others, scores = np.full(len(keys), total - 1), np.empty(keys.shape)
    if alike := (copies == 1).all():
        by_half_ranks = special.ndtri(np.arange(2 * count) / (2 * count))
        in_order = np.tile(by_half_ranks[1::2], (len(keys), 1))
    else:
        in_order = np.empty(keys.shape)
    if len(uneven := np.flatnonzero(~(is_first.all(axis=1) & alike))):
        starts = np.flatnonzero(is_first[uneven])
        lengths = np.diff(starts, append=count * len(uneven))
        if alike:
            ties, middles = lengths, by_half_ranks[2 * (starts % count) + lengths]
        else:
            weights = copies[order]
            ties = np.add.reduceat(weights.ravel(), starts)
            before = (weights.cumsum(axis=1) - weights).ravel()[starts]
            middles = special.ndtri((before + ties / 2) / total)
        in_order[uneven] = middles.repeat(lengths).reshape(-1, count)
        firsts = starts.searchsorted(count * np.arange(len(uneven)))
        others[uneven] = total - np.maximum.reduceat(ties, firsts)
    order += count * np.arange(len(keys))[:, None]
    scores.ravel()[order] = in_order
    return scores, others
