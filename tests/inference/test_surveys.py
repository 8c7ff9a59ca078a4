"""Sampling weights, strata, and the jackknife over few clusters."""

import json
import pickle
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats

from milr_stats import MIGLM, Aggregate, MILogit, MIPHReg, NoisyOr, compare, datasets

DESIGN = {"groups": "unit", "strata": "stratum"}


@pytest.fixture(scope="module")
def survey():
    """300 bags in 6 strata, each with units numbered 0 to 3."""
    data = datasets.make_bags(300, bag_size=(1, 4))
    weights = np.random.default_rng(1).uniform(50, 400, 300)
    bag = data["bag"]
    return data.assign(w=weights[bag], stratum=bag % 6, unit=bag // 6 % 4, time=1 + bag % 17)


def model(data, **keywords):
    keywords = {"sampling_weights": "w"} | keywords
    return MILogit.from_formula("label ~ x1 + x2", data, bags="bag", **keywords)


def test_nhanes_matches_svyglm(public_data):
    path = Path(__file__).parents[1] / "reference" / "pooled" / "expected.json"
    (wanted,) = json.loads(path.read_text())["survey"]
    data = pd.read_csv(public_data / "studies" / wanted["data"])
    data["w"] = data.groupby("pool")["WTMEC2YR"].transform("mean")
    res = MILogit.from_formula(
        wanted["formula"], data, bags="pool", pooling=NoisyOr(), sampling_weights="w"
    ).fit(cov_kwds={"groups": "SDMVPSU", "strata": "SDMVSTRA"})
    assert_allclose(res.params, wanted["params"], atol=1e-4)
    assert_allclose(res.bse, wanted["bse"], atol=1e-4)
    assert (res.nobs, res.df_resid_inference) == (2010, 31 - 15)


@pytest.mark.parametrize("keywords", [{}, DESIGN, {"groups": "unit"}, {"strata": "stratum"}])
def test_the_covariance_is_the_sandwich_of_unit_totals(survey, keywords):
    res = model(survey).fit(cov_kwds=keywords, inference="wald")
    bags = survey.groupby("bag").first().assign(alone=range(300), everyone=0)
    keys = [bags[keywords.get("strata", "everyone")], bags[keywords.get("groups", "alone")]]
    totals = pd.DataFrame(res.model.score_obs(res.params)).groupby(keys).sum()
    meat = sum(len(part) * part.cov().to_numpy() for _, part in totals.groupby(level=0))
    bread = np.linalg.inv(res.model.information(res.params))
    assert_allclose(res.cov_params(), bread @ meat @ bread, rtol=1e-8)
    df = len(totals) - keys[0].nunique()
    assert_allclose(res.t_test(np.eye(3)).pvalue, 2 * stats.t.sf(np.abs(res.params / res.bse), df))
    assert res.aic == pytest.approx(2 * np.trace(bread @ meat) - 2 * res.llf)


def test_nothing_depends_on_the_scale_of_the_weights_or_the_order_of_rows(survey):
    moved = survey.assign(w=survey["w"] * 1e-7).sample(frac=1, random_state=0)
    one, other = (model(data).fit(cov_type="cluster", cov_kwds=DESIGN) for data in (survey, moved))
    assert one.nobs == other.nobs == 300
    for name in ("params", "bse", "llf", "aic"):
        assert_allclose(getattr(one, name), getattr(other, name), rtol=1e-7)
    assert_allclose(one.get_margeff().margeff, other.get_margeff().margeff, rtol=1e-6)
    loaded = pickle.loads(pickle.dumps(one))
    assert str(loaded.summary()) == str(one.summary())
    assert "No. Strata" in str(one.summary())


def test_averages_are_weighted(survey):
    res = model(survey, pooling=Aggregate()).fit()
    share = np.average(res.instances()["prob"], weights=survey["w"])
    assert res.prevalence()["prevalence"] == pytest.approx(share)
    fitted, weights = res.predict(), survey.groupby("bag")["w"].first()
    slope = np.average(fitted * (1 - fitted), weights=weights) * res.params["x1"]
    assert res.get_margeff().margeff["x1"] == pytest.approx(slope, rel=1e-6)


@pytest.mark.parametrize("keywords", [{}, DESIGN, {"strata": "stratum"}])
def test_frequencies_repeat_sampled_bags(survey, keywords):
    data = survey.assign(f=survey["bag"] % 5 % 3)
    copies = [data[data["f"] > n].assign(bag=lambda d, n=n: d["bag"] + 1000 * n) for n in range(2)]
    short = model(data, freq_weights="f").fit(cov_kwds=keywords)
    long = model(pd.concat(copies, ignore_index=True)).fit(cov_kwds=keywords)
    assert_allclose(short.bse, long.bse, rtol=1e-7)
    assert short.df_resid_inference == long.df_resid_inference


def test_weights_of_zero_keep_the_design_of_a_domain(survey):
    inside = (survey["unit"] > 0) | (survey["stratum"] > 0)
    res = model(survey.assign(w=survey["w"] * inside)).fit(cov_kwds=DESIGN)
    assert res.df_resid_inference == 23 - 6
    assert_allclose(res.params, model(survey[inside]).fit().params, rtol=1e-7)


@pytest.mark.parametrize("keywords", [{}, {"groups": "stratum"}])
def test_dask_gives_the_same_errors(survey, keywords):
    lazy = model(dd.from_pandas(survey, 3)).fit(cov_kwds=keywords)
    assert_allclose(lazy.bse, model(survey).fit(cov_kwds=keywords).bse, rtol=1e-6)


def test_the_bootstrap_follows_the_design(survey):
    res = MIGLM.from_formula(
        "x3 ~ x1", survey.groupby("bag").first(), bags=None, sampling_weights="w"
    )
    res = res.fit(cov_kwds=DESIGN)
    assert_allclose(res.bootstrap(600).bse, res.bse, rtol=0.15)


def test_what_a_survey_cannot_have_is_named(survey):
    lonely = survey[(survey["stratum"] != 4) | (survey["unit"] == 0)]
    with pytest.raises(ValueError, match="stratum 4 has only one sampling unit"):
        model(lonely).fit(cov_kwds=DESIGN)
    with pytest.raises(ValueError, match="conflicting sampling_weights"):
        model(survey.assign(w=1 + survey["x1"] ** 2))
    with pytest.raises(ValueError, match="Leave cov_type out"):
        model(survey).fit(cov_type="nonrobust")
    with pytest.raises(ValueError, match="sampling_weights="):
        model(survey, sampling_weights=None, freq_weights="w")
    res = model(survey).fit()
    assert list(compare(res)) == ["llf", "n_params", "aic", "converged"]
    for task in (
        lambda: res.bic,
        lambda: res.conf_int(method="profile"),
        lambda: res.score_test("x1 = 0"),
        lambda: res.bootstrap(kind="parametric"),
        lambda: res.model.fit_regularized("bic"),
        res.calibration_test,
    ):
        with pytest.raises(NotImplementedError, match="under sampling_weights"):
            task()


def test_cr3_of_least_squares_is_the_exact_jackknife(survey):
    data = survey.groupby("bag").first()
    res = MIGLM.from_formula("x3 ~ x1 + x2", data, bags=None)
    res = res.fit(cov_type="CR3", cov_kwds={"groups": "time"})
    refits = [
        sm.OLS.from_formula("x3 ~ x1 + x2", data[data["time"] != g]).fit() for g in range(1, 18)
    ]
    moves = np.array([refit.params - res.params for refit in refits])
    assert_allclose(res.cov_params(), 16 / 17 * moves.T @ moves, rtol=1e-8)
    assert_allclose(res.pvalues, 2 * stats.t.sf(np.abs(res.tvalues), 16))


@pytest.mark.parametrize(
    ("kind", "formula"), [(MILogit, "label ~ x1 + x2"), (MIPHReg, "time ~ x1")]
)
def test_cr3_takes_one_scoring_step_without_each_cluster(survey, kind, formula):
    data = survey.assign(
        site=survey["bag"] // 25, time=survey["time"] * np.exp(-2 * survey["label"])
    )

    res = kind.from_formula(formula, data, bags="bag")
    res = res.fit(cov_type="CR3", cov_kwds={"groups": "site"}, inference="wald")
    others = [kind.from_formula(formula, data[data["site"] != g], bags="bag") for g in range(12)]
    moves = np.array(
        [np.linalg.solve(m.information(res.params), m.score(res.params)) for m in others]
    )
    assert_allclose(res.cov_params(), 11 / 12 * moves.T @ moves, rtol=1e-6)


def test_a_sandwich_of_few_units_is_not_trusted_to_show_a_clear_signal():
    data = datasets.make_bags(400).assign(w=1.0, pair=lambda d: d["bag"] // 2)
    data["unit"], data["stratum"] = np.divmod(data["bag"] % 10, 5)
    many, few = (model(data).fit(cov_kwds=design) for design in ({"groups": "pair"}, DESIGN))
    # These errors are no larger than the others, only less sure.
    assert (few.tidy(method="wald")["std_err"] < 1.1 * many.bse.to_numpy()).all()
    assert (many.inference, few.inference) == ("wald", "widened")
    assert "With 10 sampling units" in str(few.summary())
    assert "sampling units" not in str(many.summary())
