"""Whatever releases 0.2.0 and later saved or pickled opens, and says what it said then."""

import json
import pickle
import pickletools
from functools import cache
from pathlib import Path

import pytest
from numpy.testing import assert_allclose
from saved import make_0_2_0, make_0_3_0
from saved.make_0_2_0 import flat, numbers
from statsmodels.tools.sm_exceptions import ValueWarning

from milr_stats import load

SAVED = Path(__file__).parents[1] / "saved"
RELEASES = {"0.2.0": make_0_2_0, "0.3.0": make_0_3_0}


def each(kind):
    cases = [(release, name) for release, made in RELEASES.items() for name in getattr(made, kind)]
    return pytest.mark.parametrize(("release", "name"), cases)


@cache
def expected(release):
    return json.loads((SAVED / release / "expected.json").read_text())


def unpickled(release, name):
    return pickle.loads((SAVED / release / f"{name}.pkl").read_bytes())


@each("FITS")
@pytest.mark.parametrize("part", ["whole", "light"])
def test_fits_keep_their_numbers(release, name, part):
    results = load(SAVED / release / f"{name}-{part}.pkl")
    for again in (results, pickle.loads(pickle.dumps(results))):
        for key, found in numbers(again).items():
            assert_allclose(found, expected(release)[name][key], 1e-6, 1e-9, err_msg=key)
    assert "Log-Likelihood" in str(results.summary())


@each("ESTIMATORS")
def test_estimators_predict_the_same(release, name):
    found = RELEASES[release].scores(unpickled(release, f"estimator-{name}"))
    assert_allclose(found, expected(release)[f"estimator-{name}"], 1e-9)


@each("OBJECTS")
def test_other_pickles_open(release, name):
    found, read = unpickled(release, f"object-{name}"), RELEASES[release].OBJECTS[name][1]
    for again in (found, pickle.loads(pickle.dumps(found))):
        assert_allclose(flat(read(again)), expected(release)[f"object-{name}"], rtol=1e-9)


@pytest.mark.parametrize("name", make_0_3_0.OBJECTS)
def test_pickles_name_no_module_that_might_move(name):
    texts = [
        text
        for _, text, _ in pickletools.genops((SAVED / "0.3.0" / f"object-{name}.pkl").read_bytes())
        if isinstance(text, str)
    ]
    assert "_rebuild" in texts
    assert not [text for text in texts if text.startswith("milr_stats.")]


def test_a_saved_fit_keeps_its_keys_where_a_new_one_would_mark_none():
    results = load(SAVED / "0.2.0" / "mixed-p-whole.pkl")
    with pytest.warns(ValueWarning, match="keys are those"):
        assert results.instances()["key"].sum() == results.nobs
