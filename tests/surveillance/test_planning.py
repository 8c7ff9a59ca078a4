"""Plans: against closed forms, and against the tables of the surveys that they describe."""

import numpy as np
import pytest
from scipy import stats
from statsmodels.tools.sm_exceptions import ValueWarning

from milr_stats import plan_pools, pooled_prevalence

ASSAY = {"sensitivity": 0.9, "specificity": 0.98}


@pytest.mark.parametrize("prevalence", [1e-5, 0.002, 0.3])
def test_detection_has_a_closed_form(prevalence):
    plan = plan_pools(prevalence, [1, 7, 50], power=0.95)
    expected = np.ceil(np.log(0.05) / np.log1p(-prevalence) / plan.index)
    assert plan["pools"].tolist() == expected.tolist()
    assert np.allclose(plan["power"], 1 - (1 - prevalence) ** plan["individuals"])


def test_retests_of_positive_pools():
    plan = plan_pools(0.01, [1, 10], pools=50, sensitivity=0.99, specificity=0.99)
    assert plan["tests_per_person"].round(4).tolist() == [1, 0.2037]


@pytest.mark.parametrize("null", [0, 0.005])
def test_the_fewest_pools_whose_tables_reach_the_power(null):
    plan = plan_pools(0.015, 20, power=0.8, null=null, alpha=0.1, **ASSAY).iloc[0]
    n, x = np.tril_indices(int(plan["pools"]) + 1)
    every = {"n": n[1:], "x": x[1:]}
    table = pooled_prevalence(every, "x", 20, n_pools="n", by=["n", "x"], alpha=0.1, **ASSAY)
    chances = stats.binom.pmf(every["x"], every["n"], 0.9 - 0.88 * 0.985**20)
    power = ((table["ci_lower"] > null) * chances).groupby("n").sum()
    width = ((table["ci_upper"] - table["ci_lower"]) * chances).groupby("n").sum()
    assert power.iloc[:-1].max() < 0.8 <= plan["power"] == pytest.approx(power.iloc[-1])
    assert plan["ci_width"] == pytest.approx(width.iloc[-1])
    again = plan_pools(0.015, 20, pools=plan["pools"], null=null, alpha=0.1, **ASSAY)
    assert again.iloc[0].equals(plan)


def test_detection_at_traps_that_differ():
    factors = stats.lognorm(1.5).ppf((np.arange(100_000) + 0.5) / 100_000)
    prevalence = -np.expm1(-0.001 * factors).mean()
    missed = [np.exp(-0.001 * factors * 25 * each).mean() ** 5 for each in (2, 3)]
    plan = plan_pools(prevalence, 25, pools=25, clusters=10, sd=1.5).iloc[0]
    assert plan["power"] == pytest.approx(1 - np.prod(missed), abs=0.02)
    assert plan["tests_per_person"] == pytest.approx(1.04 - np.exp(-0.025 * factors).mean(), 1e-3)


def test_a_clustered_plan_describes_clustered_tables():
    rates = 0.0125 * np.random.default_rng(0).lognormal(size=(1000, 12))
    plan = plan_pools(0.02, 25, power=0.6, null=0.007, clusters=12, sd=1).iloc[0]
    each, spare = divmod(int(plan["pools"]), 12)
    counts = np.random.default_rng(1).binomial(each, -np.expm1(-25 * rates))
    at, trap = np.indices(counts.shape).reshape(2, -1)
    found = pooled_prevalence({"x": counts.ravel()}, "x", 25, n_pools=each, by=at, cluster=trap)
    assert spare == 0 and plan["power"] >= 0.6
    assert (found["ci_lower"] > 0.007).mean() == pytest.approx(plan["power"], abs=0.05)
    width = found["ci_upper"] - found["ci_lower"]
    assert width.mean() == pytest.approx(plan["ci_width"], rel=0.1)


def test_a_plan_for_very_many_clusters():
    plan = plan_pools(1e-4, 5, pools=2000, clusters=2000, sd=0.5).iloc[0]
    assert plan["power"] == pytest.approx(1 - np.exp(-1), abs=0.04)


def test_a_size_that_cannot_reach_the_power_is_blank():
    with pytest.warns(ValueWarning, match="cannot be reached with pools of 5000"):
        plan = plan_pools(0.02, [25, 5000], power=0.8, null=0.01)
    assert plan["pools"].isna().tolist() == [False, True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either"),
        ({"pools": 5, "power": 0.8}, "either"),
        ({"power": 80}, "between 0 and 1"),
        ({"power": 0.8, "null": 0.01}, "cannot be reached"),
        ({"power": 0.8, "null": 0.009, "clusters": 3, "sd": 1}, "cannot be reached.*more clusters"),
        ({"pools": 50, "sd": 1}, "clusters="),
        ({"pools": 5, "clusters": 10}, "at least 10"),
        ({"pools": 10**9}, "at most"),
        ({"pools": 5, "sensitivity": 0.5, "specificity": 0.5}, "exceed 1"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        plan_pools(0.01, 25, **options)
