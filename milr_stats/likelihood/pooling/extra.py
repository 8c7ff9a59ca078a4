"""Parameters beside the coefficients, as a rule, a family or a unit declares them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from milr_stats._records import Record
from milr_stats._support import Array


class Transform(NamedTuple):
    """From the solvers' value to the one in `params`, two derivatives, and the way back."""

    reported: Callable[[Array], Array]
    slope: Callable[[Array], Array]
    bend: Callable[[Array], Array]
    solved: Callable[[Array], Array]


TRANSFORMS = {
    "identity": Transform(np.positive, np.ones_like, np.zeros_like, np.positive),
    "probability": Transform(
        expit,
        lambda t: expit(t) * expit(-t),
        lambda t: -expit(t) * expit(-t) * np.tanh(t / 2),
        logit,
    ),
    "positive": Transform(np.exp, np.exp, np.exp, np.log),
    "sinh": Transform(np.sinh, np.cosh, np.sinh, np.arcsinh),
    # For a spread, whose sign does not matter: zero is then an ordinary maximum, not an edge.
    "magnitude": Transform(
        np.abs, lambda t: np.where(t < 0, -1.0, 1.0), np.zeros_like, np.positive
    ),
    # The same for a variance. Its slope at zero is divided by, and so only nearly vanishes.
    "square": Transform(
        np.square, lambda t: np.where(t == 0, 1e-50, 2 * t), lambda t: np.full_like(t, 2), np.sqrt
    ),
}


@dataclass(frozen=True)
class Extra(Record):
    """One further parameter. All its numbers are on the solvers' scale.

    The search tries each of `starts`. `prior_sd` is that of a vague normal prior around the first.
    Past ± `bound` the likelihood is as good as flat, and a steep wall holds the estimate there.
    A `location` moves against the bags' predictors, and so stands in for an intercept.
    `scaled` says that it has the predictors' units, as a coefficient does. A "magnitude", and any
    other that is `profiled`, has a likelihood that is even about zero, the edge of its range.
    """

    name: str
    transform: str = "identity"
    starts: tuple[float, ...] = (0.0,)
    prior_sd: float = 2.5
    bound: float = np.inf
    location: bool = False
    scaled: bool = False
    profiled: bool = False
    #: The solvers see the parameter times this, as they see a coefficient times its scale.
    scale: float = 1.0
    #: For the coefficient of a heavy-tailed column, as in `Basis`.
    tail: float = 1.0
