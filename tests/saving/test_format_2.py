"""Files of format 2 open, and say what they said when they were written."""

import json
from pathlib import Path

import numpy as np
import pytest
from saved.make_v2 import ESTIMATORS, KINDS, numbers, scores
from saving.old_numbers import assert_kept

from milr_stats import load

FOLDER = Path(__file__).parents[1] / "saved" / "v2"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("part", ["whole", "light"])
def test_fits_keep_their_numbers(name, part):
    results = load(FOLDER / f"{name}-{part}.pkl")
    assert_kept(results, numbers(results), EXPECTED[name], 10)
    assert "Log-Likelihood" in str(results.summary())


@pytest.mark.parametrize("name", ESTIMATORS)
def test_estimators_predict_the_same(name):
    np.testing.assert_allclose(scores(load(FOLDER / f"{name}.pkl")), EXPECTED[name], rtol=1e-9)
