"""An estimated p: the search, its interval and its test."""

import io

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import milr_stats
from milr_stats import MIGLM, Aggregate, Geometric, MILogit, MIMNLogit, MIOrderedModel, MIPHReg

FREE = Aggregate("estimate")
QUICK = {"n_starts": 1, "inference": "wald"}


def bags(p, slope, seed=0, n_bags=150, width=2):
    """Return bags of five, with the pooled predictor `s` and several outcomes of it."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((n_bags, 5, width))
    linear = slope * (x[..., 0] - x[..., 1] / 2)
    s = linear.mean(axis=1) if p == 0 else special.logsumexp(p * linear, axis=1, b=0.2) / p
    latent = s - np.median(s) + rng.logistic(size=n_bags)
    outcomes = {
        "y": s + rng.standard_normal(n_bags),
        "hit": 1 * (latent > 0),
        "grade": np.digitize(latent, [-1, 1]),
        "days": rng.exponential(np.exp(-s)),
        "bag": np.arange(n_bags),
    }
    rows = pd.DataFrame(x.reshape(-1, width)).add_prefix("x")
    return rows.assign(**{name: values.repeat(5) for name, values in outcomes.items()})


RESPONSES = {
    MIGLM: "y",
    MILogit: "hit",
    MIOrderedModel: "grade",
    MIMNLogit: "grade",
    MIPHReg: "days",
}


def model(data, kind=MIGLM, rule=FREE, terms="x0 + x1"):
    return kind.from_formula(f"{RESPONSES[kind]} ~ {terms}", data, bags="bag", pooling=rule)


def words(res):
    return " ".join(str(res.summary()).split())


@pytest.mark.parametrize("kind", RESPONSES)
def test_the_search_finds_the_best_of_many_starts_and_beats_the_means(kind):
    data, rng = bags(-3, 0.7, seed=1, n_bags=100), np.random.default_rng(0)
    free = model(data, kind)
    res, means = free.fit(inference="wald"), model(data, kind, Geometric()).fit()
    assert res.converged
    assert res.llf >= means.llf
    for p in (-20, -1, 1, 20):
        start = np.append(rng.normal(0, 0.7, len(res.params) - 1), p)
        assert free.fit(start, inference="wald").llf < res.llf + 1e-4
    tests = res.lr_test("p = 0"), res.lr_test(means)
    assert_allclose([test.statistic for test in tests], 2 * (res.llf - means.llf), 1e-5)
    assert_allclose([test.pvalue for test in tests], res.pvalues["p"], 1e-4)
    assert_allclose(res.tvalues["p"], np.sign(res.params["p"]) * tests[0].statistic ** 0.5, 1e-4)


@pytest.mark.parametrize("kind", [MIGLM, MIPHReg])
def test_a_vague_p_has_the_interval_of_the_profile_likelihood(kind):
    data = bags(2, 0.8)
    res = model(data, kind).fit(**QUICK)
    assert res.tidy().attrs["profiled"] == ["p"]
    for p in filter(np.isfinite, res.conf_int().loc["p"]):
        held = model(data, kind, Aggregate(p, normalize=True)).fit(**QUICK)
        assert_allclose(2 * (res.llf - held.llf), stats.chi2.isf(0.05, 1), 0.02)


@pytest.mark.parametrize("side", [1, -1])
def test_at_the_bound_the_interval_is_open_and_the_others_hold_p_there(side):
    # Twice the largest less the mean is more extreme than any p.
    data = bags(50, 2)
    data["y"] -= (data["x0"] - data["x1"] / 2).groupby(data["bag"]).transform("mean")
    res = model(data.assign(y=side * data["y"])).fit(n_starts=1)
    assert res.converged
    assert_allclose(res.params["p"], 100 * side, 1e-4)
    near, far = sorted(side * res.conf_int().loc["p"])
    assert 1 < near < 100
    assert far == np.inf
    assert res.pvalues["p"] < 1e-3
    assert f"the {'highest' if side > 0 else 'lowest'} alone may decide" in words(res)
    held = model(data, rule=Aggregate(100, normalize=True)).fit(**QUICK)
    assert_allclose(res.bse["Intercept"], held.bse["Intercept"], rtol=0.1)
    res.save(file := io.BytesIO(), remove_data=True)
    bare = milr_stats.load(io.BytesIO(file.getvalue()))
    assert_allclose(bare.conf_int(0.2), res.conf_int(0.2))


def test_the_summary_says_when_the_data_are_silent_or_point_to_the_mean():
    assert "say nothing of p" in words(model(bags(0, 0)).fit())
    assert "agree with the mean" in words(model(bags(0, 3)).fit(n_starts=1))


@pytest.mark.parametrize("terms", ["1", "age"])
def test_a_flat_p_is_no_separation(terms):
    data = bags(0, 1).assign(age=lambda d: d.groupby("bag")["x0"].transform("mean"))
    res, means = (model(data, MILogit, rule, terms).fit() for rule in (FREE, Geometric()))
    assert res.converged
    assert_allclose([res.params[:-1], res.bse[:-1]], [means.params, means.bse], 1e-6, 1e-9)
    assert list(res.conf_int().loc["p"]) == [-np.inf, np.inf]
    assert "say nothing of p" in words(res)


@pytest.mark.parametrize("p", [0, 10])
def test_under_a_penalty_p_leaves_the_mean_only_if_that_scores_better(p):
    data = bags(p, 2 if p else 0.7, width=15)
    terms = " + ".join(data.filter(like="x"))
    free, means = (
        model(data, MIOrderedModel, rule, terms).fit_regularized(L1_wt=0, n_folds=3, n_alphas=8)
        for rule in (FREE, Geometric())
    )
    if p:
        assert free.params["p"] > 1
        assert free.path["cv_loss"].min() < means.path["cv_loss"].min()
    else:
        assert_allclose(free.predict(), means.predict())
        assert "held at 0" in words(free)
