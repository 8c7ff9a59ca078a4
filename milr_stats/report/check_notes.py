"""What a summary says of a rival maximum, and of key instances where none decides."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from statsmodels.tools.sm_exceptions import ValueWarning

from milr_stats._support import listing, warn
from milr_stats.fitting.fit import Fit, fit_of
from milr_stats.fitting.records import CLOSE
from milr_stats.inference.tests.maxima import near_rivals


def check_notes(results: Any) -> list[str]:
    return _rival_notes(fit_of(results))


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


def why_no_keys(results: Any) -> str | None:
    """Say why no instance is a key, where an estimated p does not tell which end decides."""
    fit = fit_of(results)
    if (at := fit.parameters.position("p")) is None:
        return None
    if fit.predictor.cov is None:
        return None if fit.theta[at] else "No instance decides: p is held at 0, the mean."
    lower, upper = results.tidy()[["ci_lower", "ci_upper"]].iloc[at]
    if not lower <= 0 <= upper:
        return None
    return (
        f"No instance decides, as far as the data tell: the interval of p, {lower:.2g} to "
        f"{upper:.2g}, holds 0, the mean."
    )


def with_keys_if_any(results: Any, instances: pd.DataFrame) -> pd.DataFrame:
    """Return a table of instances; if none decides, with a warning and none marked."""
    if (why := why_no_keys(results)) is None:
        return instances
    warn(
        f"{why} So key is False on every row. To rank instances, give p as a number.", ValueWarning
    )
    keys = [name for name in instances.columns if name.partition("[")[0] == "key"]
    return instances.assign(**dict.fromkeys(keys, False))
