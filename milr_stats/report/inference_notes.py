"""What a summary says of its method of inference."""

from __future__ import annotations

import numpy as np
import pandas as pd

from milr_stats._support import listing
from milr_stats.fitting.fit import Fit
from milr_stats.inference.intervals.coefficients import profiled_names
from milr_stats.report.tables import MARK


def inference_notes(fit: Fit, method: str) -> list[str]:
    """Say where the caller has chosen a method that does not suit the fit."""
    if method == "widened" or not fit.mle.rough:
        return []
    if method == "score":
        return ["Score tests of this fit have almost no power; report method='widened'."]
    return [
        "The fit leaves in doubt which instances decide their bags, so these p-values may be far "
        "too small and the intervals too short. The default, inference='auto', widens them."
    ]


def profile_notes(fit: Fit, method: str | None, mark: str = f"{MARK} ") -> list[str]:
    """Name the rows of a table that do not follow from their standard errors."""
    names = profiled_names(fit, method)
    note = (
        f"{mark}From the profile likelihood, and not from a standard error, as the estimate may be "
        f"at a bound or have none: {listing(names, 20)}."
    )
    return [note] if len(names) else []


def attention_notes(fit: Fit, table: pd.DataFrame) -> list[str]:
    """Name the coefficients of attention that put all the weight on one kind of instance."""
    names = np.array(fit.setup.param_names, dtype=object)
    found, notes = fit.parameters.is_attention & (table["pvalue"] < 0.05).to_numpy(), []
    for end, which in (("ci_upper", "highest"), ("ci_lower", "lowest")):
        if (ran := found & np.isinf(table[end].to_numpy())).any():
            sure = "One" if fit.at_bound[ran].any() else "The data cannot rule out that one"
            notes.append(
                f"{sure} kind of instance takes all the weight: in each bag, those that are "
                f"{which} in the column of {listing(names[ran])}."
            )
    return notes
