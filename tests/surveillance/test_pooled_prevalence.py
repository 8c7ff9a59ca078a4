"""Prevalence tables: against R, against scalar root finding, and on messy spreadsheets."""

import json
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy import optimize, stats
from statsmodels.stats.proportion import proportion_confint
from statsmodels.tools.sm_exceptions import ValueWarning

from milr_stats import plots, pooled_prevalence

EXPECTED = json.loads((Path(__file__).parents[1] / "reference/pooled/expected.json").read_text())
METHODS = ["skew-score", "score", "lr", "exact"]
ENDS = ["ci_lower", "ci_upper"]
ASSAY = {"sensitivity": 0.95, "specificity": 0.98}
Z = stats.norm.isf(0.025)


def tallied(positives, size, n_pools, **options):
    data = {"x": positives, "m": size, "n": n_pools}
    return pooled_prevalence(data, "x", "m", n_pools="n", **options).iloc[0]


def every_count(n_pools, size, **options):
    """A stratum for each number of positives among like pools."""
    data = {"x": np.arange(n_pools + 1)}
    return pooled_prevalence(data, "x", size, n_pools=n_pools, by="x", **options)


@pytest.fixture
def traps():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"site": rng.choice(["east", "north", "west"], 240)})
    data = data.assign(week=rng.integers(20, 26, 240), size=rng.integers(1, 51, 240))
    return data.assign(result=(rng.random(240) > 0.99 ** data["size"]).astype(int))


@pytest.mark.parametrize("entry", EXPECTED["prevalence"])
def test_matches_r(entry):
    tally = entry["positives"], entry["size"], entry["n_pools"]
    for estimator in {"firth", "mle"} & set(entry):
        found = tallied(*tally, estimator=estimator)["prevalence"]
        assert_allclose(found, entry[estimator], rtol=1e-5)
    for method in set(METHODS) & set(entry):
        assert_allclose(tallied(*tally, method=method)[ENDS], entry[method], rtol=1e-4)


@pytest.mark.parametrize("seed", range(4))
def test_an_imperfect_assay_matches_the_definitions(seed):
    rng = np.random.default_rng(seed)
    m, n, (se, sp) = np.array([1, 5, 12, 30]), rng.integers(20, 60, 4), rng.uniform(0.9, 1, 2)

    def chance(p):
        return se - (se + sp - 1) * (1 - p) ** m

    x = rng.binomial(n, chance(0.03))

    def loglike(p):
        return stats.binom.logpmf(x, n, chance(p)).sum()

    def statistics(p, h=1e-5):
        """The score's z, its skewness, and the score less the information times the bias."""
        t, above, below = chance(p), chance(p + h), chance(p - h)
        slope, bend = (above - below) / (2 * h), (above - 2 * t + below) / h**2
        g, variance = slope / (t * (1 - t)), n * t * (1 - t)
        score, info = g @ (x - n * t), variance @ g**2
        skewness = variance * (1 - 2 * t) @ g**3 / info**1.5
        return score / info**0.5, skewness, score + (n * g) @ bend / (2 * info)

    mle = optimize.brentq(lambda p: statistics(p)[0], 1e-3, 0.2)
    roots = {
        "score": lambda p: abs(statistics(p)[0]) - Z,
        "skew-score": lambda p: abs(statistics(p)[0] - statistics(p)[1] * (Z**2 - 1) / 6) - Z,
        "lr": lambda p: 2 * (loglike(mle) - loglike(p)) - Z**2,
    }
    assay = {"sensitivity": se, "specificity": sp}
    for method, root in roots.items():
        found = tallied(x, m, n, estimator="mle", method=method, **assay)
        ends = [optimize.brentq(root, mle, far) for far in (1e-4, 0.15)]
        assert_allclose(found[["prevalence", *ENDS]], [mle, *ends], rtol=1e-6)
    firth = optimize.brentq(lambda p: statistics(p)[2], 1e-3, 0.2)
    assert_allclose(tallied(x, m, n, **assay)["prevalence"], firth, rtol=1e-6)


@pytest.mark.parametrize(("method", "name"), [("score", "wilson"), ("exact", "beta")])
def test_like_pools_carry_over_a_binomial_interval(method, name):
    table = every_count(60, 8, method=method, alpha=0.1, **ASSAY).loc[2:50]
    ends = np.column_stack(proportion_confint(table.index, 60, 0.1, name))
    expected = 1 - (1 - np.clip((ends - 0.02) / 0.93, 0, 1)) ** (1 / 8)
    assert_allclose(table[ENDS], expected, rtol=1e-8)


@pytest.mark.parametrize("positives", [[3, 2], [4, 3]])
def test_the_higher_of_two_peaks_is_found(positives):
    """The large pools say 0.4%; the single specimens say far more, and that the assay failed."""
    grid, m = np.geomspace(1e-4, 0.99, 40_000), np.array([1, 100])
    loglike = stats.binom.logpmf(positives, 10, 0.8 - 0.77 * (1 - grid[:, None]) ** m).sum(axis=1)
    assert (np.diff(np.sign(np.diff(loglike))) < 0).sum() == 2
    kept = grid[loglike >= loglike.max() - Z**2 / 2]
    options = {"sensitivity": 0.8, "specificity": 0.97, "estimator": "mle", "method": "lr"}
    found = tallied(positives, m, 10, **options)[["prevalence", *ENDS]]
    assert_allclose(found, [grid[loglike.argmax()], kept[0], kept[-1]], rtol=1e-3)


@pytest.mark.parametrize("method", METHODS[:3])
def test_empty_and_full_strata_get_the_bound_of_their_probability(method):
    m, n = np.array([5, 20, 50]), np.array([3, 4, 2])
    empty, full = tallied(0 * n, m, n, method=method), tallied(n, m, n, method=method)
    assert empty["prevalence"] == empty["ci_lower"] == 0
    assert_allclose((1 - empty["ci_upper"]) ** (m @ n), 0.025)
    assert full["ci_lower"] < full["prevalence"] < full["ci_upper"] == 1
    assert_allclose(np.prod((1 - (1 - full["ci_lower"]) ** m) ** n), 0.025)
    bound = tallied(0 * n, m, n, method=method, **ASSAY)["ci_upper"]
    assert_allclose(np.prod((0.05 + 0.93 * (1 - bound) ** m) ** n), 0.025)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("n_pools", [1, 100, 1000])
@pytest.mark.parametrize("size", [1, 10])
def test_intervals_have_width_and_rise_with_the_positives(method, n_pools, size):
    table = every_count(n_pools, size, method=method, **ASSAY)
    assert (table["ci_upper"] - table["ci_lower"] > 1e-4).all()
    assert table["prevalence"].between(table["ci_lower"], table["ci_upper"]).all()
    assert (table[ENDS].diff().dropna() >= 0).all().all()


def test_results_that_the_assay_alone_explains():
    assert tallied([2], [10], [100], estimator="mle", **ASSAY)["prevalence"] == 0
    assert tallied([95], [10], [100], estimator="mle", **ASSAY)["prevalence"] == 1
    bound = tallied([3], [10], [1000], **ASSAY)["ci_upper"]
    loglike = stats.binom.logpmf(3, 1000, [0.02, 0.95 - 0.93 * (1 - bound) ** 10])
    assert_allclose(2 * (loglike[0] - loglike[1]), Z**2)


def test_the_default_interval_covers():
    table, p = every_count(25, 20), np.geomspace(0.001, 0.1, 200)[:, None]
    covers = (table["ci_lower"].to_numpy() <= p) & (p <= table["ci_upper"].to_numpy())
    assert (stats.binom.pmf(table.index, 25, 1 - (1 - p) ** 20) * covers).sum(axis=1).mean() > 0.94


def test_very_rare_and_very_large():
    found = tallied([1], [10_000], [1_000_000], estimator="mle")
    assert_allclose(found["prevalence"], -np.expm1(np.log1p(-1e-6) / 10_000), rtol=1e-9)
    assert found["individuals"] == 10**10


def test_a_stratum_does_not_depend_on_the_others(traps):
    traps["se"] = 1 - traps["size"] / 500
    options = {"sensitivity": "se", "specificity": 0.99}
    table = pooled_prevalence(traps, "result", "size", by=["site", "week"], **options)
    assert list(table) == ["pools", "individuals", "positives", "prevalence", *ENDS]
    assert table.index.names == ["site", "week"]
    for key, rows in traps.groupby(["site", "week"]):
        alone = pooled_prevalence(rows, "result", "size", **options)
        assert_allclose(table.loc[key], alone.loc["all"], rtol=1e-9)
        assert table.loc[key, "individuals"] == rows["size"].sum()


def test_many_strata_are_cut_into_batches():
    data = pd.DataFrame({"trap": np.arange(21_000), "x": np.arange(21_000) % 7})
    table = pooled_prevalence(data, "x", 25, n_pools=6, by="trap")
    assert_allclose(table, np.tile(every_count(6, 25), (3000, 1)), rtol=1e-9)


def test_every_coding_of_the_results_agrees(traps):
    clean = pooled_prevalence(traps, "result", "size", by="site")
    text = traps["result"].map({0: "neg", 1: "pos"})
    codings = [(text, "pos"), (text.astype("category"), "pos"), (1 - traps["result"], 0)]
    codings += [(traps["result"].astype(kind), None) for kind in (bool, "boolean", "Int8", float)]
    for result, positive in codings:
        data = traps.assign(result=result).sample(frac=1, random_state=0)
        found = pooled_prevalence(data, "result", "size", by=traps["site"], positive=positive)
        assert_frame_equal(found, clean)
    tallies = traps.assign(result=text).value_counts(["site", "size", "result"]).reset_index()
    found = pooled_prevalence(tallies, "result", "size", n_pools="count", by="site", positive="pos")
    assert_frame_equal(found, clean)
    negative = traps.assign(result="neg")
    assert pooled_prevalence(negative, "result", "size", positive="pos")["positives"].item() == 0


def test_missing_results_are_left_out_and_missing_strata_kept(traps):
    traps["result"] = traps["result"].map({0: "neg", 1: "pos"})
    traps.loc[[3, 4], "result"] = [None, " "]
    traps["size"] = traps["size"].mask(traps.index == 3)
    traps.loc[[7, 8, 9], "site"] = None
    before, options = traps.copy(), {"by": ["site", "week"], "positive": "pos"}
    with pytest.warns(ValueWarning, match="2 rows with a missing 'result': 3, 4"):
        table = pooled_prevalence(traps, "result", "size", **options)
    named = traps.drop([3, 4]).fillna({"site": "zzz"})
    assert_allclose(table, pooled_prevalence(named, "result", "size", **options))
    assert table["pools"][table.index.get_level_values("site").isna()].sum() == 3
    assert_frame_equal(traps, before)


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"m": [5, 0, 5]}, {}, r"size \(column 'm'\) is 0 in row 'b'"),
        ({"m": [5, -2, 2.5]}, {}, "is -2 in row 'b', and is wrong in 1 other row"),
        ({"m": [5, 5, None]}, {}, "is missing in row 'c'"),
        ({"m": [5, 5, np.inf]}, {}, "is inf in row 'c'"),
        ({"m": ["5", "5", "ca. 5"]}, {}, "numbers as text, because of 'ca. 5'"),
        ({"x": [0, 2, 1]}, {}, "n_pools="),
        ({"x": ["neg", "pos", "neg"]}, {}, "positive="),
        ({"x": ["neg", "pos", "?"]}, {"positive": "pos"}, "3 different results"),
        ({"x": ["neg", "pos", "neg"]}, {"positive": "+"}, "not among the results"),
        ({"x": ["Positive"] * 3}, {"positive": "pos"}, "not among the results"),
        ({"x": [None] * 3}, {}, "No pool has a result"),
        ({"x": [0, 4, 1]}, {"n_pools": 3}, "'x' is 4 in row 'b'. That is more"),
        ({"x": [True, False, True]}, {"n_pools": 3}, "positive="),
        ({"m": [5, 6, 5]}, {"method": "exact"}, "differ within stratum 'all'"),
        ({}, {"sensitivity": 95}, "sensitivity is 95"),
        ({}, {"sensitivity": 0.4, "specificity": 0.5}, "no better than chance"),
        ({}, {"by": "site"}, "no column 'site'"),
        ({}, {"by": pd.Series([1, 2, 3])}, "does not match"),
        ({}, {"method": "wald"}, "'skew-score'"),
        ({}, {"alpha": 95}, "alpha"),
    ],
)
def test_bad_input_is_named(columns, options, message):
    data = pd.DataFrame({"x": [0, 1, 0], "m": 5, **columns}, index=list("abc"))
    with pytest.raises(ValueError, match=message):
        pooled_prevalence(data, "x", "m", **options)


@pytest.fixture
def ax():
    return plt.subplots()[1]


def test_plot_draws_a_band_for_each_site_over_time(traps, ax):
    traps["week"] = pd.Period("2024-01-01", "W") + traps["week"]
    table = pooled_prevalence(traps, "result", "size", by=["week", "site"])
    plots.prevalence(table.iloc[::-1], per=1000, ax=ax).canvas.draw()
    assert ax.get_ylabel() == "Prevalence per 1,000"
    for line, band in zip(ax.lines, ax.collections, strict=True):
        own = 1000 * table.xs(line.get_label(), level="site")
        assert_allclose(line.get_ydata(), own["prevalence"])
        assert_allclose(band.get_paths()[0].vertices[:, 1].max(), own["ci_upper"].max())
    assert len({line.get_marker() for line in ax.lines}) == 3


def test_plot_gives_each_site_a_row(traps, ax):
    table = pooled_prevalence(traps.replace("east", "$1^$"), "result", "size", by="site")
    plots.prevalence(table, per=100, ax=ax).canvas.draw()
    assert_allclose(ax.lines[0].get_xdata(), 100 * table["prevalence"])
    assert_allclose(np.array(ax.collections[0].get_segments())[:, :, 0], 100 * table[ENDS])
    with pytest.raises(ValueError, match="ci_lower"):
        plots.prevalence(traps)
    with pytest.raises(ValueError, match="lines"):
        plots.prevalence(pooled_prevalence(traps, "result", "size", by=["size", "week"]))
