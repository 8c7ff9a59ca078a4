"""Solvers, trouble, and what the results of a binary fit offer."""

import warnings

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from statsmodels.base.model import GenericLikelihoodModel, GenericLikelihoodModelResults
from statsmodels.tools.sm_exceptions import ConvergenceWarning, PerfectSeparationWarning
from threadpoolctl import threadpool_limits

from milr_stats import Aggregate, Geometric, MILogit, MIPHReg, datasets


def test_the_classes_are_statsmodels(fit):
    assert isinstance(fit.model, GenericLikelihoodModel)
    assert isinstance(fit, GenericLikelihoodModelResults)
    assert (fit.nobs, fit.df_model, fit.df_resid) == (400, 4, 395)
    assert (fit.model.endog.shape, fit.model.exog.shape) == ((400,), (1819, 5))
    assert_allclose(fit.bic, 5 * np.log(400) - 2 * fit.llf)


@pytest.mark.parametrize(
    "method",
    ["qn-simplex", "bfgs", "lbfgs", "cg", "ncg", "nm", "powell", "basinhopping", "minimize"],
)
def test_other_methods_reach_the_same_maximum(fit, method):
    found = fit.model.fit(method=method)
    assert found.converged
    assert_allclose(found.params, fit.params, atol=1e-3)


@pytest.mark.parametrize("method", ["newton", "bfgs", "qn-simplex"])
def test_stopping_early_warns_and_shows(fit, method):
    with pytest.warns(ConvergenceWarning):
        found = fit.model.fit(np.zeros(5), method, maxiter=1)
    assert not found.converged
    assert "did not converge" in str(found.summary())


def test_separation_warns_and_shows(binary):
    data = binary.assign(x2=binary["y"] + 0.1 * np.sin(binary["x1"]))
    with pytest.warns(PerfectSeparationWarning, match="'x2'.*firth"):
        found = MILogit.from_formula("y ~ x2", data, bags="bag").fit()
    assert not found.converged
    assert "Separation" in str(found.summary())


def test_a_saddle_at_zero_is_left():
    # Every bag holds +x and −x, so the score vanishes at zero, where the likelihood is least.
    size = np.linspace(0.1, 2, 40)
    labels = (size > 0.5) ^ (np.arange(40) % 7 == 0)
    model = MILogit(labels.repeat(2), np.ravel([size, -size], "F"), np.arange(40).repeat(2))
    best = max(model.loglike([w]) for w in np.linspace(0, 5, 501))
    assert model.fit([0.0]).llf >= best > model.loglike([0.0]) + 1


@pytest.mark.parametrize("seed", range(4))
def test_the_default_fit_beats_random_starts(seed):
    data = datasets.make_bags(pooling=Aggregate(50), rng=seed)
    model = MILogit.from_formula("label ~ .", data, bags="bag", pooling=Aggregate(50))
    starts = 2 * np.random.default_rng(seed).standard_normal((10, 5))
    assert model.fit().llf >= max(model.fit(start).llf for start in starts) - 1e-7


def test_fits_repeat_and_leave_global_state_alone(fit):
    filters, state = list(warnings.filters), np.random.get_state()[1].copy()  # noqa: NPY002
    assert_array_equal(fit.model.fit().params, fit.params)
    assert warnings.filters == filters
    assert_array_equal(np.random.get_state()[1], state)  # noqa: NPY002


def test_large_data_reach_the_optimum_whatever_the_order_or_threads(monkeypatch):
    monkeypatch.setattr("milr_stats.likelihood.engine.blocks._THREADED_WORK", 0)
    data = datasets.make_bags(9000, rng=3).sort_values("label", kind="stable")
    rare = data["bag"].drop_duplicates().iloc[[10, 20, 30, -10, -20, -30]]
    data["rare"] = np.where(data["bag"].isin(rare), "yes", "no")
    model = MILogit.from_formula("label ~ .", data, bags="bag")
    found = model.fit()
    assert found.converged
    assert_allclose(found.params, model.fit([-2.5, 0, 1.5, -1, 0.5, 0]).params, atol=1e-7)
    with threadpool_limits(1):
        assert_array_equal(model.fit().params, found.params)


def test_threads_that_share_one_long_block_change_no_number(monkeypatch):
    data = datasets.make_bags(60, bag_size=6, rng=1)
    top = data.groupby("bag")["x1"].transform("max")
    data["time"] = np.random.default_rng(0).exponential(size=60)[data["bag"]] * np.exp(-top)

    def table():
        model = MIPHReg.from_formula("time ~ x1", data, bags="bag", pooling=Aggregate("estimate"))
        return model.fit().tidy().loc[:, "coef":].to_numpy(float)

    in_turn = table()
    monkeypatch.setattr("milr_stats.likelihood.engine.likelihood._LONG_ROWS", 0)
    with threadpool_limits(2):
        abreast = table()
    assert_allclose(abreast, in_turn, rtol=1e-3, atol=1e-6)
    with threadpool_limits(1):
        assert_array_equal(table(), abreast)


def test_large_data_with_several_maxima_are_restarted():
    # The largest radius decides, so that every direction has something to offer.
    rng = np.random.default_rng(37)
    rows, bags = rng.normal(size=(40_000, 3)), np.arange(4000).repeat(10)
    logits = (rows**2).sum(axis=1).reshape(-1, 10).max(axis=1) - 8
    labels = rng.random(4000) < 1 / (1 + np.exp(-logits))
    model = MILogit(labels[bags], np.c_[np.ones(len(rows)), rows], bags, pooling=Aggregate(50))
    assert model.fit().llf >= model.fit([-1.6, 0.4, 0.3, 1.3]).llf - 1e-7


def test_an_outsize_bag_stays_out_of_the_subsample_but_in_the_fit():
    data = datasets.make_bags(12_000, [-1, 1], bag_size=4)
    data.loc[data["bag"] >= 6000, ["bag", "label"]] = 6000, 1
    model = MILogit.from_formula("label ~ x1", data, bags="bag")
    (subsample,) = model._setup.likelihood.blocks.thinned(8).blocks
    assert subsample.layout.n_rows == 6000 * 4 // 8
    assert_allclose(model.score(model.fit().params), 0, atol=1e-6)


def test_predictions_follow_the_definition(binary, fit):
    data = binary.sample(frac=1, random_state=0)
    logits = pd.Series(fit.model.exog @ fit.params, binary.index)[data.index]
    odds = np.exp(5 * logits).groupby(data["bag"], sort=False)
    pd.testing.assert_series_equal(fit.predict(data, which="linear"), np.log(odds.sum()) / 5)
    assert_allclose(fit.predict(data), expit(np.log(odds.sum()) / 5))
    assert_array_equal(fit.predict(data, which="class"), odds.sum() > 1)
    table = fit.instances(data)
    assert list(table.columns) == ["bag", "logit", "prob", "weight", "key"]
    assert table.index.equals(data.index)
    assert_allclose(table["prob"], expit(logits))
    assert_allclose(table["weight"], np.exp(5 * logits) / odds.transform("sum"))
    assert set(table.index[table["key"]]) == set(odds.idxmax())
    assert len(fit.predict(data.iloc[:0])) == len(fit.instances(data.iloc[:0])) == 0


def test_offsets_enter_the_fit_and_predictions(binary, fit):
    data = binary.assign(known=fit.params["x1"] * binary["x1"])
    found = MILogit.from_formula("y ~ C(g) + x2", data, bags="bag", offset="known").fit()
    assert_allclose(found.params, fit.params.drop("x1"))
    assert_allclose(found.predict(data), fit.predict())


def test_geometric_is_the_reference_logit(binary):
    data = binary.assign(w=1 + (binary["site"] < "s05"), o=0.3 * binary["x2"])
    model = MILogit.from_formula(
        "y ~ x1", data, bags="bag", pooling=Geometric(), freq_weights="w", offset="o"
    )
    found, reference = model.fit(), model.fit_reference()
    assert isinstance(reference.model, sm.Logit)
    for name in ("params", "bse", "llf", "aic", "bic"):
        assert_allclose(getattr(found, name), getattr(reference, name))


def test_single_instances_match_logits_other_results(binary):
    exog = sm.add_constant(binary[["x1", "x2"]])
    found, plain = MILogit(binary["y"], exog, None).fit(), sm.Logit(binary["y"], exog).fit(disp=0)
    for name in (
        "llnull",
        "llr",
        "llr_pvalue",
        "prsquared",
        "resid_response",
        "resid_pearson",
        "resid_dev",
    ):
        assert_allclose(getattr(found, name), getattr(plain, name), 1e-6)
    assert_allclose(
        found.get_prediction(exog).summary_frame(), plain.get_prediction(exog).summary_frame()
    )
    assert_allclose(found.pred_table(0.6), plain.pred_table(0.6))
    assert_allclose(
        found.odds_ratios(),
        np.exp(pd.concat([plain.params, plain.conf_int()], axis=1)).assign(pvalue=plain.pvalues),
    )


def test_without_an_intercept_every_parameter_counts(binary):
    found = MILogit.from_formula("y ~ 0 + x1 + x2", binary, bags="bag").fit()
    assert_allclose(found.aic, 4 - 2 * found.llf)
    assert np.isnan(found.llr_pvalue)
    dummies, usual = (
        MILogit.from_formula(f, binary, bags="bag").fit(inference="wald")
        for f in ("y ~ 0 + g", "y ~ g")
    )
    assert_allclose(dummies.llr_pvalue, usual.llr_pvalue)


def test_the_simulator_and_the_musk_data():
    data = datasets.make_bags(4000, bag_size=3, rng=1)
    found = MILogit.from_formula("label ~ .", data, bags="bag").fit()
    assert (np.abs(found.params - [-2.5, 1.5, -1, 0.5, 0]) < 3.5 * found.bse).all()
    for musk, counts in (
        (datasets.load_musk1(), (476, 92, 47)),
        (datasets.load_musk2(), (6598, 102, 39)),
    ):
        labels = musk.groupby("bag")["label"].first()
        assert (len(musk), len(labels), labels.sum()) == counts
        assert list(musk.columns) == ["bag", "label", *(f"x{at}" for at in range(1, 167))]
