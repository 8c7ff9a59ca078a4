"""The prevalence of the catch: against its definition, in simulation, and at its bounds."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy import stats

from milr_stats import pooled_prevalence, prevalence_contrast, vector_index

ESTIMATES = ["prevalence", "ci_lower", "ci_upper"]
QUANTILES = (np.arange(4000) + 0.5) / 4000
ASSAY = {"sensitivity": 0.9, "specificity": 0.98}


def season(rates, traps=20, pools=4, seed=0):
    rng = np.random.default_rng(seed)
    week, trap, _ = np.indices((len(rates), traps, pools)).reshape(3, -1)
    size = rng.integers(1, 51, len(week))
    load = size * np.array(rates)[week] * rng.lognormal(-0.5, 1, traps)[trap]
    result = rng.exponential(size=len(week)) < load
    return pd.DataFrame({"week": week, "trap": trap, "size": size, "pcr": result})


def of_traps(positives, n_pools, size, **options):
    data = {"x": positives, "trap": range(len(positives))}
    return pooled_prevalence(data, "x", size, n_pools=n_pools, cluster="trap", **options).iloc[0]


def surveys(*groups, sets=200, sensitivity=1, specificity=1):
    """Simulate groups of (traps, pools at each, size, risk). Return their table and the truth."""
    traps, *columns = map(np.array, zip(*groups, strict=True))
    n, size, risk = (np.tile(values.repeat(traps), sets) for values in columns)
    reads = sensitivity - (sensitivity + specificity - 1) * (1 - risk) ** size
    at, trap = np.divmod(np.arange(len(n)), traps.sum())
    data = {"x": np.random.default_rng(0).binomial(n, reads), "n": n, "size": size, "set": at}
    assay = {"sensitivity": sensitivity, "specificity": specificity}
    table = pooled_prevalence(data, "x", "size", n_pools="n", by="set", cluster=trap, **assay)
    return table, np.average(risk, weights=n * size)


def coverage(table, truth):
    return ((table["ci_lower"] <= truth) & (truth <= table["ci_upper"])).mean()


@pytest.mark.parametrize("estimator", ["firth", "mle"])
def test_the_estimate_and_interval_match_their_closed_forms(estimator):
    x, n, m = np.array([0, 1, 1, 2, 3, 9, 15, 0, 2, 4, 0, 1]), np.arange(10, 34, 2), 25
    # With pools of one size, Firth's estimate is Burrows's.
    own = 1 - (1 - x / (n + (estimator == "firth") * (m - 1) / (2 * m))) ** (1 / m)
    infected = np.maximum(own * n * m, x)
    residuals = infected - infected.sum() * n / n.sum()
    variance = residuals.var(ddof=1) * 12 * (stats.t.isf(0.025, 11) / stats.norm.isf(0.025)) ** 2
    variance = min(variance, infected @ infected)
    expected = [infected.sum()]
    for level, more in ((0.025, 0), (0.975, residuals.max())):
        mean, spread = infected.sum() + more, variance + more**2
        expected.append(stats.gamma.ppf(level, mean**2 / spread, scale=spread / mean))
    found = of_traps(x, n, m, estimator=estimator)
    assert_allclose(found[ESTIMATES] * found["individuals"], expected)


def test_single_specimens_give_the_corrected_proportion():
    found = of_traps([0, 3, 20, 1], [40, 50, 60, 30], 1, **ASSAY)
    assert found["prevalence"] == pytest.approx((24 / 180 - 0.02) / 0.88)


@pytest.mark.parametrize("small", [5, 25])
def test_traps_count_by_their_catch(small):
    table, truth = surveys((2, 20, 50, 0.0015), (50, 1, small, 0.02))
    assert table["prevalence"].median() == pytest.approx(truth, rel=0.25)
    assert coverage(table, truth) > 0.9
    index = vector_index(table.assign(species="a").set_index("species", append=True), {"a": 40})
    assert index["vector_index"].median() == pytest.approx(40 * truth, rel=0.25)


def test_a_week_in_chicago(public_data):
    data = pd.read_csv(public_data / "studies/chicago_mosquitoes.csv.gz", parse_dates=["Date"])
    by = [data["Date"].dt.year, data["Date"].dt.isocalendar()["week"], "Species"]
    table = pooled_prevalence(data, "WnvPresent", "NumMosquitos", by=by, cluster="Trap")
    week = 1000 * table.loc[(2007, 36, "CULEX PIPIENS")]
    assert week["prevalence"] == pytest.approx(5.6, rel=0.1) and week["ci_upper"] < 12
    assert (table["prevalence"] >= table["positives"] / table["individuals"]).all()


def test_an_outbreak_at_a_few_traps():
    table, truth = surveys((4, 4, 50, 0.03), (32, 4, 50, 0.001))
    assert table["prevalence"].median() == pytest.approx(truth, rel=0.15)
    assert coverage(table, truth) > 0.9
    assert (table["prevalence"] >= table["positives"] / table["individuals"]).all()


@pytest.mark.parametrize("options", [{}, ASSAY])
def test_a_published_week_stays_as_it_was(options):
    data = season([0.001] * 4 + [0, 0.05])
    options = {"by": "week", "cluster": "trap", **options}
    table = pooled_prevalence(data, "pcr", "size", **options)
    for last in (0, 4):
        earlier = pooled_prevalence(data[data["week"] <= last], "pcr", "size", **options)
        assert_frame_equal(earlier, table.loc[:last], rtol=1e-9, atol=0)


@pytest.mark.parametrize("assay", [{}, ASSAY])
@pytest.mark.parametrize("risk", [0.2, 0.9])
def test_the_upper_end_allows_for_saturated_traps(risk, assay):
    table, truth = surveys((3, 5, 50, risk), (27, 5, 50, 0.002), **assay)
    assert coverage(table, truth) > (0.75 if assay and risk > 0.5 else 0.95)
    assert table["saturated"].median() == 3


def test_pairs_of_positive_pools_count_unless_chance_explains_them():
    table, truth = surveys((3, 2, 50, 0.3), (27, 2, 50, 0.002))
    assert coverage(table, truth) > 0.95 and table["saturated"].median() == 3
    table, truth = surveys((30, 2, 50, 0.005))
    # Three strata in four have such a pair. Leaving pairs out of the others' prevalence makes the
    # test err towards a wide interval, about twice as often as its level.
    assert coverage(table, truth) > 0.9 and (table["saturated"] > 0).mean() < 0.15


@pytest.mark.parametrize("others", [2, 30])
@pytest.mark.parametrize("size", [1, 5, 50])
@pytest.mark.parametrize("estimator", ["firth", "mle"])
def test_one_positive_pool_at_a_small_trap_is_one_event(others, size, estimator):
    found = of_traps(
        [1] + [0] * others, [1] + [10] * others, [size] + [50] * others, estimator=estimator
    )
    assert found["saturated"] == 0 and found["width_ratio"] < 1.35
    assert 1 <= found["prevalence"] * found["individuals"] < 1.15


@pytest.mark.parametrize(("group", "assay"), [((40, 1, 50, 0.03), {}), ((30, 5, 50, 0.001), ASSAY)])
def test_like_traps_are_not_biased_by_single_pools_or_false_positives(group, assay):
    table, truth = surveys(group, **assay)
    assert table["prevalence"].mean() == pytest.approx(truth, rel=0.08)
    assert coverage(table, truth) > 0.9


def test_it_covers_the_population_of_traps_where_the_plain_interval_fails():
    factors = stats.lognorm(1, scale=np.exp(-0.5)).ppf(QUANTILES)
    truth = -np.expm1(-np.outer([0.01, 0.02], factors)).mean(axis=1)
    data = [season([0.01, 0.02], 30, 8, seed).assign(set=seed) for seed in range(100)]
    data, by = pd.concat(data, ignore_index=True), ["week", "set"]
    assert coverage(pooled_prevalence(data, "pcr", "size", by=by).loc[1], truth[1]) < 0.5
    table = pooled_prevalence(data, "pcr", "size", by=by, cluster="trap")
    assert coverage(table.loc[1], truth[1]) >= 0.9
    assert coverage(prevalence_contrast(table, "week"), truth[1] - truth[0]) >= 0.9
    assert coverage(prevalence_contrast(table, "week", kind="ratio"), truth[1] / truth[0]) >= 0.9
    assert coverage(vector_index(table, {0: 70, 1: 40}, over="week"), truth @ [70, 40]) >= 0.9


@pytest.mark.parametrize("options", [{}, {"sensitivity": 0.9, "specificity": 0.98}, {"alpha": 0.3}])
def test_every_stratum_holds_the_plain_interval(options):
    data = season([0, 0.0005, 0.01, 0.05, 1e6])
    plain = pooled_prevalence(data, "pcr", "size", by="week", **options)
    table = pooled_prevalence(data, "pcr", "size", by="week", cluster="trap", **options)
    assert_frame_equal(table.iloc[:, :3], plain.iloc[:, :3])
    assert (table["ci_lower"] <= plain["ci_lower"]).all()
    assert (table["ci_upper"] >= plain["ci_upper"]).all()
    assert table["prevalence"].between(table["ci_lower"], table["ci_upper"]).all()
    assert table.loc[0, "prevalence"] == 0 and table.loc[0, "ci_upper"] < 0.01
    widths = [t["ci_upper"] - t["ci_lower"] for t in (table, plain)]
    assert_allclose(table["width_ratio"], widths[0] / widths[1])
    assert (table["clusters"] == 20).all()


def test_tallies_and_order_change_nothing():
    data = season([0.002, 0.02]).assign(size=lambda d: 10 + 20 * (d["size"] > 25))
    expected = pooled_prevalence(data, "pcr", "size", by="week", cluster="trap")
    tally = data.groupby(["week", "trap", "size"])["pcr"].agg(["sum", "count"]).reset_index()
    tally = tally.sample(frac=1, random_state=0).assign(trap=lambda d: "T" + d["trap"].astype(str))
    found = pooled_prevalence(tally, "sum", "size", n_pools="count", by="week", cluster="trap")
    assert_frame_equal(found, expected)


def test_a_stratum_of_one_trap_keeps_the_plain_interval():
    data = season([0.01, 0.01], pools=12).query("week == 0 or trap == 0")
    plain = pooled_prevalence(data, "pcr", "size", by="week")
    table = pooled_prevalence(data, "pcr", "size", by="week", cluster="trap")
    assert_allclose(table.loc[1, ESTIMATES], plain.loc[1, ESTIMATES])


@pytest.mark.parametrize(
    ("change", "by", "message"),
    [
        (lambda d: d["trap"].mask(d.index == 7), "week", "'trap'.*missing in row 7"),
        (lambda d: 1, "week", "more than one cluster"),
        (lambda d: d["trap"], "trap", "more than one cluster"),
        (lambda d: np.where(d.index % 2, "T1", "T1 "), "week", "outer spaces"),
    ],
)
def test_clusters_that_cannot_serve_are_refused(change, by, message):
    with pytest.raises(ValueError, match=message):
        pooled_prevalence(season([0.01]).assign(trap=change), "pcr", "size", by=by, cluster="trap")
