"""The information of a fit in which a rule's parameter stopped at its bound."""

from __future__ import annotations

import numpy as np

from milr_stats._support import Array
from milr_stats.likelihood.engine.parameters import Parameters


def held_at_bounds(information: Array, parameters: Parameters, theta: Array) -> Array:
    """Part the rule's parameters that are at a bound from the others, which take them as known.

    The likelihood is all but flat there, so its curvature would lend the others a spurious error.
    """
    stuck = parameters.is_of_rule & (np.abs(theta) >= parameters.bounds)
    crossed = (stuck | stuck[:, None]) & ~np.eye(len(stuck), dtype=bool)
    return np.where(crossed, 0, information)
