"""Cox fits to times in whole years, and to risk sets that delayed entry leaves almost empty."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from statsmodels.duration.hazard_regression import PHReg

from milr_stats import Geometric, MIPHReg


def lives(n=400):
    rng = np.random.default_rng(0)
    x = rng.normal(size=n)
    return pd.DataFrame({"x": x, "time": rng.exponential(2 * np.exp(-x)), "entry": 0.0})


def fit(data, **keywords):
    return MIPHReg.from_formula("time ~ x", data, bags=None, pooling=Geometric(), **keywords).fit()


def test_ties_are_efrons_unless_named():
    data = lives().assign(time=lambda d: np.ceil(d["time"]))
    efron, breslow = fit(data), fit(data, ties="breslow")
    for ties, res in (("efron", efron), ("breslow", breslow)):
        assert_allclose(res.params, PHReg(data["time"], data[["x"]], ties=ties).fit().params, 1e-6)
    assert abs(efron.params["x"] - 1) < abs(breslow.params["x"] - 1) / 2


def test_a_death_before_all_other_entries_does_not_move_the_hazards_test():
    others = lives(80).assign(time=lambda d: d["time"] + 2, entry=2.0)
    data = pd.concat([others, pd.DataFrame({"x": [0.3], "time": 1.0, "entry": 0.0}, [80])])
    found = fit(data, entry="entry").hazards_test()
    assert found.notna().all(axis=None)
    assert_allclose(found, fit(others).hazards_test(), rtol=1e-6)


def test_entries_so_late_that_no_risk_set_holds_two_are_refused():
    data = lives(30).assign(time=np.arange(30) + 1.0, entry=np.arange(30) + 0.5)
    with pytest.raises(ValueError, match="another bag is at risk"):
        fit(data, entry="entry")
    # Only the first failure is now compared with others.
    data.loc[[1, 2], ["x", "time", "entry"]] = [[5, 1.1, 0], [-5, 1.1, 0]]
    res = fit(data, entry="entry", status=~data.index.isin([1, 2]))
    with pytest.raises(ValueError, match="two different times at least, each while another"):
        res.hazards_test()
