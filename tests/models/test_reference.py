"""Against an independent transcription of the model, and against R."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from milr_stats import Aggregate, Geometric, Mean, MILogit, MIMNLogit, NoisyOr, Softmax

FOLDER = Path(__file__).parents[1] / "reference"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
PEERS = json.loads((FOLDER / "peers.json").read_text())
RULES = [Aggregate(5), Aggregate(1), Aggregate(2, True), NoisyOr(), Mean(), Geometric(), Softmax(3)]
KEYWORDS = {repr(rule): {"pooling": rule} for rule in RULES} | {
    "NoisyOr(), sensitivity=0.95, specificity=0.9": {
        "pooling": NoisyOr(),
        "sensitivity": 0.95,
        "specificity": 0.9,
    }
}
ERRORS = {
    "bse_expected": {},
    "bse_observed": {"information": "observed"},
    "bse_hc0": {"cov_type": "HC0"},
    "bse_cluster": {"cov_type": "CR1", "cov_kwds": {"groups": "site"}},
}


def model_for(kind, name):
    data, formula = pd.read_csv(FOLDER / f"{kind}.csv"), EXPECTED[kind]["formula"]
    if kind == "binary":
        return MILogit.from_formula(formula, data, bags="bag", **KEYWORDS[name])
    return MIMNLogit.from_formula(formula, data, bags="bag", baseline="none", **KEYWORDS[name])


def close(values, wanted, atol):
    assert_allclose(np.ravel(values, order="F"), wanted, rtol=0, atol=atol)


@pytest.mark.parametrize(("kind", "name"), [(k, n) for k in EXPECTED for n in EXPECTED[k]["fits"]])
def test_expected_values(kind, name):
    model, wanted = model_for(kind, name), EXPECTED[kind]["fits"][name]
    fit = model.fit()
    assert fit.converged
    assert list(fit.conf_int().index) == EXPECTED[kind]["terms"]
    close(fit.params, wanted["params"], 1e-6)
    close([fit.llf, fit.llnull], [wanted["llf"], wanted["llnull"]], 1e-8)
    for key in wanted.keys() & ERRORS.keys():
        close(model.fit(inference="wald", **ERRORS[key]).bse, wanted[key], 1e-6)


@pytest.mark.parametrize(("kind", "name"), [(k, n) for k in EXPECTED for n in PEERS[k]])
def test_r_packages(kind, name):
    fit, wanted = (
        model_for(kind, name).fit(information="observed", inference="wald"),
        PEERS[kind][name],
    )
    close(fit.params, wanted["params"], wanted["atol"])
    close(fit.llf, wanted["llf"], wanted["atol"])
    if "bse_observed" in wanted:
        close(fit.bse, wanted["bse_observed"], wanted["atol"])


@pytest.mark.parametrize("wanted", PEERS["hivsurv"]["fits"], ids=lambda f: str(f["sensitivity"]))
def test_pooled_hiv_survey(public_data, wanted):
    assay = {name: wanted[name] for name in ("sensitivity", "specificity")}
    data, exact = pd.read_csv(public_data / "hivsurv.csv"), wanted["converged"]
    model = MILogit.from_formula(
        PEERS["hivsurv"]["formula"], data, bags="gnum", pooling=NoisyOr(), **assay
    )
    fit = model.fit(information="observed", inference="wald")
    close(fit.params, wanted["gtreg"]["params"], 2e-3)
    close(fit.params, exact["params"], 1e-6)
    close(fit.bse, exact["bse_observed"], 1e-6)
    close([fit.llf, fit.llnull], [exact["llf"], exact["llnull"]], 1e-8)
    for found in (fit.prevalence(), model.fit().prevalence()):
        assert found["ci_lower"] < data["HIV"].mean() < found["ci_upper"] < 0.2
