"""Harrell's concordance of risks with survival times."""

from __future__ import annotations

import numpy as np

from milr_stats._support import Array
from milr_stats.likelihood.families.outcome import Outcome
from milr_stats.likelihood.families.risk_sets import events

# Equal bags can get risks that differ in the last digits.
_DIGITS = 11


def concordance(risks: Array, outcome: Outcome) -> float:
    """Return the share of comparable pairs in which the riskier bag fails first; ties count half.

    A pair is comparable if both are of one stratum, and one is seen to outlast the other's
    failure, having entered before it. It weighs the product of the two weights. Without any such
    pair the result is NaN.
    """
    strata = outcome.columns.get("strata", np.zeros(len(risks), dtype=np.intp))
    bags = [strata, outcome.labels, events(outcome), outcome.weights, risks]
    if "entry" in outcome.columns:
        # A negative copy, censored at entry, takes a bag out of the pairs that it came late for.
        copies = [strata, outcome.columns["entry"], 0 * bags[2], -outcome.weights, risks]
        bags = [np.append(*both) for both in zip(bags, copies, strict=True)]
    order = np.lexsort((-bags[2], bags[1], bags[0]))
    strata, times, failed, weights, risks = (values[order] for values in bags)
    spread = (risks - risks.mean()) / (np.ptp(risks) or 1)
    ranks = np.unique(spread.round(_DIGITS), return_inverse=True)[1]
    turns = _runs(strata, times, failed)
    agreeing = pairs = 0.0
    # As in a merge sort: each pair is counted at the highest bit in which its turns differ.
    for bit in range(int(turns[-1]).bit_length()):
        later = (turns >> bit) & 1 == 1
        keys = _runs(strata, turns >> (bit + 1)) * len(ranks) + ranks
        by_key = np.argsort(keys[later])
        outlasting, below = keys[later][by_key], np.append(0, weights[later][by_key].cumsum())
        own = np.flatnonzero(~later & (failed > 0))
        own = own[np.argsort(keys[own])]
        first = keys[own] - ranks[own]
        start, lower, equal, stop = (
            below[np.searchsorted(outlasting, key)]
            for key in (first, keys[own], keys[own] + 1, first + len(ranks))
        )
        agreeing += weights[own] @ ((lower + equal) / 2 - start)
        pairs += weights[own] @ (stop - start)
    return float(agreeing / pairs) if pairs else np.nan


def _runs(*columns: Array) -> Array:
    """Number the runs of equal rows, from zero."""
    return np.append(0, np.any([values[1:] != values[:-1] for values in columns], axis=0).cumsum())
