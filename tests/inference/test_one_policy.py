"""Features that meet: each number comes from one policy, whatever else the fit has."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from statsmodels.genmod import families
from statsmodels.tools.sm_exceptions import (
    ConvergenceWarning,
    PerfectSeparationWarning,
    ValueWarning,
)

from milr_stats import (
    MIGLM,
    Aggregate,
    Geometric,
    MILogit,
    MIOrderedModel,
    NoisyOr,
    Stage,
    pooled_prevalence,
)
from milr_stats.datasets import make_bags

FREE = Aggregate("estimate")
SHARP = make_bags(100, bag_size=5).assign(
    y=lambda d: (
        2 * d.groupby("bag")["x1"].transform("max")
        + np.random.default_rng(3).normal(size=100)[d["bag"]]
    ),
    site=lambda d: d["bag"] % 25,
    w=lambda d: 1 + d["bag"] % 3 / 4,
)


def words(summary):
    return " ".join(str(summary).split())


def without_rows(res):
    (light := pickle.loads(pickle.dumps(res))).remove_data()
    return light


def sharp(**keywords):
    return MIGLM.from_formula("y ~ x1", SHARP, bags="bag", pooling=FREE, **keywords)


@pytest.mark.parametrize(
    ("keywords", "options"),
    [
        ({}, {"cov_type": "HC1"}),
        ({}, {"cov_type": "CR3", "cov_kwds": {"groups": "site"}}),
        ({"sampling_weights": "w"}, {}),
    ],
)
def test_a_robust_fit_with_p_at_its_bound_is_near_the_plain_one(keywords, options):
    plain, robust = sharp().fit(), sharp(**keywords).fit(**options)
    assert robust.params["p"] == pytest.approx(100, abs=1e-10)
    assert robust.pvalues["x1"] < 1e-6
    assert_allclose(robust.conf_int().loc["x1"], plain.conf_int().loc["x1"], atol=0.15)
    assert_allclose(robust.get_margeff().conf_int(), plain.get_margeff().conf_int(), atol=0.15)
    assert robust.conf_int().loc["p", 0] > 1


@pytest.mark.parametrize("inference", ["wald", "widened"])
@pytest.mark.parametrize("options", [{}, {"cov_type": "CR3", "cov_kwds": {"groups": "site"}}])
def test_p_at_its_bound_is_marked_and_leaves_the_other_errors_alone(inference, options):
    res = sharp().fit(inference=inference, **options)
    known = MIGLM.from_formula("y ~ x1", SHARP, bags="bag", pooling=Aggregate(100, True))
    assert_allclose(res.bse[:2], known.fit(inference="wald", **options).bse, rtol=0.15)
    assert res.tidy().attrs["profiled"] == ["p"] and "p †" in str(res.summary())
    assert res.lr_test("p = 0").pvalue == res.pvalues["p"] < 1e-3
    assert "p" in res.summary2().tables[1].index


def test_ratio_and_score_tests_allow_for_clusters():
    rng, rejected = np.random.default_rng(0), []
    for _ in range(40):
        data = pd.DataFrame({"site": np.arange(60).repeat(10), "x": rng.normal(size=60).repeat(10)})
        data["y"] = rng.logistic(size=600) < rng.normal(0, 2, 60).repeat(10)
        model = MILogit.from_formula("y ~ x", data, bags=None)
        res = model.fit(cov_type="cluster", cov_kwds={"groups": "site"})
        assert_allclose([res.llr_pvalue, *res.anova()["pvalue"]], res.pvalues["x"], atol=0.03)
        pvalues = [res.llr_pvalue, res.score_test("x = 0").pvalue, stats.chi2.sf(res.llr, 1)]
        rejected.append(np.less(pvalues, 0.05))
    *robust, naive = np.mean(rejected, axis=0)
    assert max(robust) <= 0.1 < 0.2 < naive
    ends = res.conf_int(res.llr_pvalue, "profile", cols="x")
    assert np.abs(ends.to_numpy()).min() < 1e-5


@pytest.mark.parametrize("options", [{}, {"use_t": True}])
def test_a_widened_fit_finds_what_its_ratio_test_plainly_finds(options):
    data = make_bags(80, [-30, 22], bag_size=7, rng=23)
    res = MILogit.from_formula("label ~ x1", data, bags="bag").fit(**options)
    assert res.tidy(method="wald")["pvalue"][1] > 0.3
    assert res.pvalues["x1"] == pytest.approx(res.llr_pvalue, rel=1e-4)
    assert res.pvalues["x1"] < 1e-8
    assert 0 < res.conf_int().loc["x1", 0] < 22 < res.conf_int().loc["x1", 1]
    pd.testing.assert_frame_equal(without_rows(res).tidy(0.2), res.tidy(0.2))


@pytest.mark.parametrize("seed", range(6))
def test_one_hypothesis_has_one_answer(seed):
    data = make_bags(80, [-1.5, 0.4 * seed, 0.5], bag_size=5, rng=seed)
    res = MILogit.from_formula("label ~ x1 + x2", data, bags="bag").fit(inference="widened")
    assert_allclose(res.anova()["pvalue"], res.pvalues[1:], rtol=1e-4)
    assert res.lr_test("x1 = 0").pvalue == pytest.approx(res.pvalues["x1"], rel=1e-4)


def test_one_answer_for_a_type_of_cell(public_data):
    cells = pd.read_csv(public_data / "studies" / "breast_imc_cells.csv.gz")
    cells = cells.value_counts(["patient", "grade", "age", "cell_type"]).reset_index()
    formula = "grade ~ I(cell_type == 17) + age"
    res = MIOrderedModel.from_formula(formula, cells, bags="patient", counts="count").fit()
    assert_allclose(res.anova()["pvalue"], res.pvalues[:2], rtol=1e-4)


def test_random_intercepts_keep_the_profile_of_p():
    data = make_bags(300).assign(s=lambda d: d["bag"] % 20)
    model = MILogit.from_formula("label ~ x1 + x2 + (1 | s)", data, bags="bag", pooling=FREE)
    res = model.fit(inference="wald")
    lower, upper = res.conf_int().loc["p"]
    assert (lower, upper) == (pytest.approx(0.85, abs=0.025), np.inf)
    pd.testing.assert_frame_equal(without_rows(res).odds_ratios(0.1), res.odds_ratios(0.1))


def test_a_surveys_ratio_test_under_gamma_holds_its_level():
    rng, family, ratios = np.random.default_rng(0), families.Gamma(families.links.Log()), []
    for _ in range(12):
        data = pd.DataFrame({"x": rng.normal(size=1500), "w": rng.uniform(1, 3, 1500)})
        data["y"] = rng.lognormal(0.05 * data["x"], 1.2)
        res = MIGLM.from_formula(
            "y ~ x", data, bags=None, family=family, sampling_weights="w"
        ).fit()
        ratios.append(stats.norm.isf(res.lr_test("x = 0").pvalue / 2) / abs(res.tvalues["x"]))
    # Mixing the deviance's scale with Pearson's made this 1.5.
    assert_allclose(np.median(ratios), 1, atol=0.05)


@pytest.fixture(scope="module")
def weeks():
    rng = np.random.default_rng(1)
    data = pd.DataFrame({"week": np.arange(240) % 4, "trap": np.arange(240) // 4 % 12, "m": 20})
    risk = 0.02 * rng.lognormal(0, 0.7, 12)[data["trap"]]
    return data.assign(pos=1 * (rng.random(240) > (1 - risk) ** 20))


@pytest.mark.parametrize("empty", [0, 2])
@pytest.mark.parametrize(
    ("term", "options"),
    [("", {"cov_type": "CR3", "cov_kwds": {"groups": "trap"}}), (" + (1 | trap)", {})],
)
def test_a_week_without_positives_keeps_the_bound_of_independent_pools(weeks, empty, term, options):
    data = weeks.assign(pos=weeks["pos"] * (weeks["week"] != empty))
    model = MILogit.from_formula(
        f"pos ~ C(week){term}", data, bags=None, counts="m", pooling=NoisyOr()
    )
    with pytest.warns(PerfectSeparationWarning):
        res = model.fit(**options)
    found, table = res.prevalence(by="week"), pooled_prevalence(data, "pos", "m", by="week")
    assert np.isfinite(found).all(axis=None)
    assert 0.9999 < found.loc[empty, "ci_upper"] / table.loc[empty, "ci_upper"] < 3
    others = found.drop(empty) / table.drop(empty)[["prevalence"]].to_numpy()
    assert others["ci_lower"].between(0.2, 0.8).all() and others["ci_upper"].between(1.2, 4).all()


@pytest.mark.parametrize(
    "keywords", [{"counts": "m", "bags": None}, {"bags": "b", "sensitivity": 0.9}]
)
def test_the_prevalence_of_pools_under_another_rule_names_noisy_or(weeks, keywords):
    data = weeks.assign(b=weeks.index).loc[weeks.index.repeat(2)].reset_index(drop=True)
    with pytest.warns(ValueWarning, match="NoisyOr"):
        MILogit.from_formula("pos ~ 1", data, pooling=Aggregate(), **keywords).fit().prevalence()


@pytest.mark.parametrize("change", [str, lambda site: f"{site}.0"])
def test_cluster_ids_of_another_type_are_refused(change):
    res = MIGLM.from_formula("y ~ x1 + (1 | site)", SHARP, bags="bag", pooling=Geometric()).fit()
    with pytest.raises(ValueError, match="where the fit had 0"):
        res.predict(SHARP.assign(site=SHARP["site"].map(change)))
    assert_allclose(res.predict(SHARP.astype({"site": float})), res.fittedvalues)
    assert "integrated" in res.predict(SHARP.assign(site="new")).attrs["random_effects"]


@pytest.mark.filterwarnings("ignore:The .* link function")
def test_a_square_roots_interval_stops_at_zero():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": (x := rng.uniform(0, 1, 60)), "y": rng.poisson((1 + 2 * x) ** 2)})
    family = families.Poisson(families.links.Sqrt())
    res = MIGLM.from_formula("y ~ x", data, bags=None, family=family).fit()
    near = pd.DataFrame({"x": (np.array([0.01, 0.2, 2]) - res.params.iloc[0]) / res.params["x"]})
    ends = res.get_prediction(near).conf_int()
    linear = res.get_prediction(near, which="linear").conf_int()
    assert_allclose(ends, linear.clip(lower=0) ** 2)
    assert (ends[0] == 0).tolist() == [True, True, False]


@pytest.mark.parametrize("light", [False, True])
def test_use_t_refreshes_the_ratio_test(light):
    model = MIGLM.from_formula("x2 ~ site + (1 | site)", SHARP[::5], bags=None)
    res = without_rows(model.fit()) if light else model.fit()
    with_t, res.use_t = res.llr_pvalue, False
    assert res.llr_pvalue == model.fit(use_t=False).llr_pvalue != with_t


def test_a_perfect_assay_is_marked_where_it_is_profiled():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"pool": np.arange(300) // 3, "truth": rng.random(300) < 0.15})
    data["y"] = data.groupby("pool")["truth"].transform("max")
    data["retest"] = data["truth"].astype(float).where(data["y"])
    keywords = {"pooling": NoisyOr(), "stages": [Stage("retest")], "sensitivity": "estimate"}
    res = MILogit.from_formula("y ~ 1", data, bags="pool", **keywords).fit()
    assert "sensitivity †" in words(res.summary())
    assert 0.8 < res.conf_int().loc["sensitivity", 0] < 1
    assert "†" not in words(res.summary(method="wald"))


def test_a_separated_fit_with_random_intercepts_has_one_sided_rows():
    data = make_bags(70, bag_size=5, rng=1).assign(s=lambda d: d["bag"] % 7)
    data["label"] = 1 * (data.groupby("bag")["x1"].transform("max") > 1.1)
    with pytest.warns(PerfectSeparationWarning):
        res = MILogit.from_formula("label ~ x1 + (1 | s)", data, bags="bag").fit()
    lower, upper = res.conf_int().loc["x1"]
    assert res.pvalues["x1"] < 1e-4 and 0 < lower < 20 < upper == np.inf


def test_results_move_to_a_higher_maximum_that_a_test_meets():
    data = make_bags(150, [-1, 0, 0], bag_size=10, rng=1)
    model = MILogit.from_formula("label ~ x1 + x2", data, bags="bag", pooling=Aggregate())
    best = model.fit()
    lower = model.fit(best.maxima.iloc[1, 1:])
    hypothesis = f"x1 = {best.params['x1']:.2f}"
    with pytest.warns(ConvergenceWarning, match="local optimum"):
        lower.lr_test(hypothesis)
    assert lower.llf < best.llf - 0.5
    # As if the solver's own search had ended there.
    lower._fit, stale = lower._fit.with_details(searched_freely=True), lower.llr
    with pytest.warns(ConvergenceWarning, match="now hold that maximum"):
        assert lower.lr_test(hypothesis).statistic < 0.01
    assert_allclose([*lower.params, lower.llr], [*best.params, best.llr], 1e-6)
    assert_allclose(lower.bse, best.bse, rtol=0.1)
    assert lower.llr > stale
