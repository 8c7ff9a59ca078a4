"""Retests and arrays: against R, against a sum over all true states, and through the results."""

import json
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy.special import logit

from milr_stats import MIGLM, MILogit, NoisyOr, Stage

POOLED = Path(__file__).parent / "reference" / "pooled"
EXPECTED = json.loads((POOLED / "expected.json").read_text())
LINKS = {
    name.lower(): getattr(sm.families.links, name)() for name in ("Logit", "Probit", "CLogLog")
}
POOLS = {
    "result": "pool",
    "half_result": "half",
    "col_result": ["array", "col"],
    "row_result": ["array", "row"],
    "retest": None,
}


def model_of(formula, data, link="logit", **options):
    if link == "logit":
        return MILogit.from_formula(formula, data, pooling=NoisyOr(), **options)
    family = sm.families.Binomial(LINKS[link])
    return MIGLM.from_formula(formula, data, family=family, pooling=NoisyOr(), **options)


@pytest.mark.parametrize("entry", EXPECTED["stages"], ids=lambda e: f"{e['data']} {e['link']}")
def test_stages_match_r(entry):
    assays = entry.get("assay", {"result": ["estimate"] * 2, "retest": [None] * 2})
    (first, (se, sp)), *later = assays.items()
    stages = [Stage(name, POOLS[name], *assay) for name, assay in later]
    options = {"bags": POOLS[first], "sensitivity": se, "specificity": sp, "stages": stages}
    data = pd.read_csv(POOLED / entry["data"]).sample(frac=1, random_state=0)
    res = model_of(entry["formula"], data, entry["link"], **options).fit()
    params, bse = res.params.to_numpy(copy=True), res.bse.to_numpy(copy=True)
    params[3:], bse[3:] = logit(params[3:]), bse[3:] / (params[3:] * (1 - params[3:]))
    assert_allclose(params, entry["params"], atol=1e-4)
    assert_allclose(bse, entry["bse"], rtol=1e-3)
    assert_allclose(res.llf, entry["llf"], atol=1e-6)
    assert res.nobs == data[np.atleast_1d(POOLS[first])[0]].nunique()
