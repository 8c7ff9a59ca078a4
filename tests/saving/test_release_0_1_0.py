"""Whatever release 0.1.0 saved or pickled opens, and says what it said then."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from saved.make_0_1_0 import CLASSIFIERS, FITS, OBJECTS, numbers, scores
from saving.old_numbers import assert_same_but_for_ties

from milr_stats import load

FOLDER = Path(__file__).parents[1] / "saved" / "0.1.0"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())


def unpickled(name):
    return pickle.loads((FOLDER / f"{name}.pkl").read_bytes())


@pytest.mark.parametrize("name", FITS)
@pytest.mark.parametrize("part", ["whole", "light"])
def test_fits_keep_their_numbers(name, part):
    found = numbers(results := load(FOLDER / f"{name}-{part}.pkl"))
    # The test of all slopes was not stored, and ignored the sandwich.
    skipped = [
        "summary",
        *["llr_pvalue"] * (getattr(results, "cov_type", "nonrobust") != "nonrobust"),
    ]
    for key, expected in EXPECTED[name].items():
        if key not in skipped:
            assert_same_but_for_ties(found[key], expected, key)


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_classifiers_predict_the_same(name):
    found = scores(unpickled(f"classifier-{name}"))
    np.testing.assert_allclose(found, EXPECTED[f"classifier-{name}"], rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("name", OBJECTS)
def test_other_pickles_open(name):
    found = OBJECTS[name][1](unpickled(f"object-{name}"))
    assert found == pytest.approx(EXPECTED[f"object-{name}"], rel=1e-9)
