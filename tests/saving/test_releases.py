"""Whatever releases 0.2.0 and later saved or pickled opens, and says what it said then."""

import json
import pickle
import pickletools
from functools import cache
from pathlib import Path

import pytest
from numpy.testing import assert_allclose
from saved import make_0_2_0, make_0_3_0, make_0_4_0
from saved.make_0_2_0 import flat, numbers
from saving.old_numbers import assert_alike_intervals, assert_kept

from milr_stats import load

SAVED = Path(__file__).parents[1] / "saved"
RELEASES = {"0.2.0": make_0_2_0, "0.3.0": make_0_3_0, "0.4.0": make_0_4_0}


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
        found = numbers(again)
        if (release, name) == ("0.2.0", "bound-robust"):
            # That release's intervals for this fit were up to a hundred times too wide.
            del found["errors"]
        assert_kept(again, found, expected(release)[name], 3, exact=release >= "0.4.0")
    assert "Log-Likelihood" in str(results.summary())


@each("ESTIMATORS")
def test_estimators_predict_the_same(release, name):
    found = RELEASES[release].scores(unpickled(release, f"estimator-{name}"))
    assert_allclose(found, expected(release)[f"estimator-{name}"], 1e-9)


@each("OBJECTS")
def test_other_pickles_open(release, name):
    found, read = unpickled(release, f"object-{name}"), RELEASES[release].OBJECTS[name][1]
    for again in (found, pickle.loads(pickle.dumps(found))):
        stored = expected(release)[f"object-{name}"]
        if getattr(getattr(again, "_estimates", None), "widened", False):
            columns = list(again.summary_frame().select_dtypes("number"))
            ends = [columns.index("ci_lower"), columns.index("ci_upper")]
            assert_alike_intervals(flat(read(again)), stored, len(columns), ends)
        else:
            assert_allclose(flat(read(again)), stored, rtol=1e-9)


@pytest.mark.parametrize("name", make_0_3_0.OBJECTS)
def test_pickles_name_no_module_that_might_move(name):
    texts = [
        text
        for _, text, _ in pickletools.genops((SAVED / "0.3.0" / f"object-{name}.pkl").read_bytes())
        if isinstance(text, str)
    ]
    assert "_rebuild" in texts
    assert not [text for text in texts if text.startswith("milr_stats.")]


def test_errors_from_saved_draws_are_those_of_a_new_fit():
    for part in ("whole", "light"):
        old = load(SAVED / "0.3.0" / f"widened-{part}.pkl")
        assert_allclose(old.bse, make_0_3_0.FITS["widened"]().bse, rtol=0.1)
        assert old.llr_pvalue == pytest.approx(old.wald_test("x1 = 0, x2 = 0", scalar=True).pvalue)
