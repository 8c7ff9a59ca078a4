"""Linear hypotheses on named parameters, as in "x1 = 2 * x2"."""

from __future__ import annotations

import re
from typing import Any

import pandas as pd
import patsy

from milr_stats._support import Array, listing

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def linear_hypotheses(hypotheses: Any, names: list[str]) -> tuple[Array, Array]:
    """Return R and q of R params = q, from any form that statsmodels' tests take.

    In text a number is always a number, so a parameter that is named 0 is written Q('0').
    """
    if isinstance(hypotheses, pd.DataFrame) and set(hypotheses.columns) == set(names):
        hypotheses = hypotheses[names]
    first = hypotheses[0] if isinstance(hypotheses, list) and hypotheses else hypotheses
    if isinstance(first, str):
        names = [f"Q({name!r})" if _NUMBER.fullmatch(name) else name for name in names]
    try:
        found = patsy.DesignInfo(names).linear_constraint(hypotheses)
    except (patsy.PatsyError, ValueError) as error:
        raise ValueError(
            f"Cannot read the hypothesis: {error}\nThe parameters are {listing(names, 20)}."
        ) from error
    return found.coefs, found.constants.ravel()
