"""What a summary says of a rival maximum, and of bag size."""

from __future__ import annotations

from typing import Any

import numpy as np

from milr_stats._support import listing
from milr_stats.fitting.fit import Fit, fit_of
from milr_stats.fitting.records import CLOSE
from milr_stats.inference.tests.maxima import near_rivals

_LEVEL = 0.05


def check_notes(results: Any) -> list[str]:
    return [*_rival_notes(fit_of(results)), *_size_notes(results)]


def _rival_notes(fit: Fit) -> list[str]:
    rivals, parameters = near_rivals(fit, CLOSE), fit.parameters
    if not len(rivals):
        return []
    opposed = parameters.to_linear(rivals) * parameters.to_linear(fit.theta) < 0
    opposed &= parameters.is_slope
    if not opposed.any():
        return []
    nearest = opposed.any(axis=1).argmax()
    names = np.array(fit.setup.param_names, dtype=object)[opposed[nearest]]
    return [
        f"Another maximum, only {fit.ending.shortfalls[nearest]:.2f} lower in log-likelihood, "
        f"gives {listing(names)} the other sign; see maxima."
    ]


def _size_notes(results: Any) -> list[str]:
    try:
        pvalue = results.size_test().pvalue
    except ValueError:
        return []
    if not pvalue < _LEVEL:
        return []
    return [
        f"Bag size acts otherwise than the rule assumes (size_test(): p = {pvalue:.2g}), and the "
        "slopes may be bent to imitate it. Add the term np.log(bag_size())."
    ]
