"""Pools from sites in villages, shaped like PoolTestR's example, for timing random intercepts."""

import numpy as np
import pandas as pd
from scipy.special import expit

FORMULA = "result ~ C(region) + year + (1 | village) + (1 | site)"


def pools(n_villages: int) -> pd.DataFrame:
    """Return ten sites a village and 25 pools a site, a row a pool."""
    rng, site = np.random.default_rng(0), np.arange(250 * n_villages) // 25
    data = pd.DataFrame({"site": site, "village": site // 10, "region": site // 10 % 3})
    data["year"], data["size"] = rng.integers(3, size=len(site)), rng.integers(5, 40, len(site))
    effects = rng.normal(0, 0.46, (2, len(site)))
    logits = -5.2 + data["region"] - 0.15 * data["year"] + effects[0, site] + effects[1, site // 10]
    return data.assign(result=rng.binomial(data["size"], expit(logits)) > 0)
