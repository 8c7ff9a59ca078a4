"""What a summary says of the attention's coefficients."""

from __future__ import annotations

import numpy as np
import pandas as pd

from milr_stats._support import listing
from milr_stats.fitting.fit import Fit


def attention_notes(fit: Fit, table: pd.DataFrame) -> list[str]:
    own = fit.parameters.is_attention
    if not own.any():
        return []
    notes = [
        "An attention coefficient is the log of the factor on an instance's weight in its bag. To "
        "ask whether any instances count more, call lr_test() with a fit under Geometric()."
    ]
    names = np.array(fit.setup.param_names, dtype=object)
    found = own & (table["pvalue"] < 0.05).to_numpy()
    for side, end, which in ((1, "ci_upper", "highest"), (-1, "ci_lower", "lowest")):
        ran = (fit.at_bound | found & np.isinf(table[end])) & own & (side * fit.theta > 0)
        if ran.any():
            sure = "One" if fit.at_bound[ran].any() else "The data cannot rule out that one"
            notes.append(
                f"{sure} kind of instance takes all the weight: in each bag, those that are "
                f"{which} in the column of {listing(names[ran])}. So that coefficient's interval "
                "is open at one end. The slopes' intervals hold."
            )
    return notes
