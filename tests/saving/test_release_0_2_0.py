"""Whatever release 0.2.0 saved or pickled opens, and says what it said then."""

import json
import pickle
from pathlib import Path

import pytest
from numpy.testing import assert_allclose
from saved.make_0_2_0 import ESTIMATORS, FITS, OBJECTS, flat, numbers, scores
from statsmodels.tools.sm_exceptions import ValueWarning

from milr_stats import load

FOLDER = Path(__file__).parents[1] / "saved" / "0.2.0"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())


def unpickled(name):
    return pickle.loads((FOLDER / f"{name}.pkl").read_bytes())


@pytest.mark.parametrize("name", FITS)
@pytest.mark.parametrize("part", ["whole", "light"])
def test_fits_keep_their_numbers(name, part):
    results = load(FOLDER / f"{name}-{part}.pkl")
    for again in (results, pickle.loads(pickle.dumps(results))):
        for key, found in numbers(again).items():
            assert_allclose(found, EXPECTED[name][key], rtol=1e-6, atol=1e-9, err_msg=key)
    assert "Log-Likelihood" in str(results.summary())


@pytest.mark.parametrize("name", ESTIMATORS)
def test_estimators_predict_the_same(name):
    assert_allclose(scores(unpickled(f"estimator-{name}")), EXPECTED[f"estimator-{name}"], 1e-9)


@pytest.mark.parametrize("name", OBJECTS)
def test_other_pickles_open(name):
    found = unpickled(f"object-{name}")
    for again in (found, pickle.loads(pickle.dumps(found))):
        assert_allclose(flat(OBJECTS[name][1](again)), EXPECTED[f"object-{name}"], rtol=1e-9)


def test_a_saved_fit_keeps_its_keys_where_a_new_one_would_mark_none():
    results = load(FOLDER / "mixed-p-whole.pkl")
    with pytest.warns(ValueWarning, match="keys are those"):
        assert results.instances()["key"].sum() == results.nobs
