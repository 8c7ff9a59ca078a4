"""Covariances, tests, intervals and the bootstrap."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from statsmodels.tools.numdiff import approx_fprime
from statsmodels.tools.sm_exceptions import (
    ConvergenceWarning,
    PerfectSeparationWarning,
)

from milr_stats import Aggregate, Geometric, Mean, MILogit, MIMNLogit, NoisyOr, Softmax
from milr_stats.datasets import make_bags

FORMULA = "y ~ C(g) + x1 + x2"


def model_of(data, formula=FORMULA, **keywords):
    return MILogit.from_formula(formula, data, bags="bag", **keywords)


def test_hc1_is_corrected_and_other_names_are_refused(fit):
    hc0, hc1 = (fit.model.fit(cov_type=name).cov_params() for name in ("HC0", "HC1"))
    assert_allclose(hc1, hc0 * 400 / 395)
    with pytest.raises(ValueError, match="'HC3' is not available"):
        fit.model.fit(cov_type="HC3")


def test_clusters_by_name_row_or_bag(binary):
    data = binary.sample(frac=1, random_state=0)
    model, by_bag = model_of(data), data.groupby("bag", sort=False)["site"].first()
    given = [
        "site",
        binary["site"],
        data["site"].to_numpy(),
        by_bag.sort_index(),
        by_bag.to_numpy(),
    ]
    first, *others = (model.fit(cov_type="cluster", cov_kwds={"groups": g}).bse for g in given)
    for other in others:
        assert_allclose(other, first)
    with pytest.raises(ValueError, match=r"Bag .* conflicting groups"):
        model.fit(cov_type="cluster", cov_kwds={"groups": "g"})


@pytest.mark.parametrize("use_t", [False, True])
@pytest.mark.parametrize("clustered", [False, True])
def test_t_and_f_have_the_degrees_of_freedom_of_logit(clustered, use_t):
    data = make_bags(120, (0, 1, 0.3), bag_size=1)
    options = {"cov_type": "cluster", "cov_kwds": {"groups": data["bag"] // 15}}
    options = options if clustered else {}
    text, joint = "label ~ x1 + x2", "x1 = 1, x2 = 0"
    expected = sm.Logit.from_formula(text, data).fit(disp=False, use_t=use_t, **options)
    fitted = model_of(data, text).fit(
        use_t=use_t, **options | ({"cov_type": "CR1"} if options else {})
    )
    for found in (fitted, pickle.loads(pickle.dumps(fitted))):
        assert_allclose(found.pvalues, expected.pvalues, rtol=1e-6)
        assert_allclose(found.conf_int(), expected.conf_int(), rtol=1e-6)
        assert_allclose(found.f_test(joint).pvalue, expected.f_test(joint).pvalue, rtol=1e-6)
        assert_allclose(
            found.t_test("x2", use_t=True).pvalue, expected.t_test("x2", use_t=True).pvalue, 1e-6
        )
        terms = [fit.wald_test_terms(scalar=True).table["pvalue"] for fit in (found, expected)]
        assert_allclose(*np.array(terms, float), rtol=1e-6)
        assert ("P>|t|" in str(found.summary())) == use_t


def test_likelihood_ratios_agree(binary, fit):
    small = model_of(binary.iloc[::-1], "y ~ x1 + x2").fit()
    wanted = 2 * (fit.llf - small.llf)
    for test in (
        fit.lr_test(small),
        fit.lr_test("C(g)[T.v] = 0, C(g)[T.w] = 0"),
        fit.anova().loc["C(g)"],
    ):
        assert_allclose(
            [test.statistic, test.df, test.pvalue], [wanted, 2, stats.chi2.sf(wanted, 2)]
        )
    summed = model_of(binary, "y ~ g + I(x1 + x2)").fit()
    assert_allclose(fit.lr_test(summed).statistic, fit.lr_test("x1 = x2").statistic)
    fixed = model_of(binary, "y ~ g + x2", offset="x1").fit()
    assert_allclose(fit.lr_test(fixed).statistic, fit.lr_test("x1 = 1").statistic)


def test_fits_that_are_not_nested_are_refused(binary, fit):
    for other in (
        model_of(binary, "y ~ I(x1**2)").fit(),
        model_of(binary.assign(x1=binary["x1"] ** 3), "y ~ x1").fit(),
        model_of(binary, "y ~ x1", pooling=NoisyOr()).fit(),
        model_of(binary, "y ~ x1", sensitivity=0.9).fit(),
        model_of(binary, "y ~ x1", positive=0).fit(),
        model_of(binary, "y ~ x1", offset=binary["x2"] ** 2).fit(),
        model_of(binary.iloc[1:], "y ~ x1").fit(),
        model_of(binary, "y ~ x1").fit_reference(),
        fit,
    ):
        with pytest.raises(ValueError, match="not nested"):
            fit.lr_test(other)


def test_a_beaten_full_fit_is_called_out(binary, fit):
    with pytest.warns(ConvergenceWarning):
        poor = fit.model.fit(np.zeros(5), maxiter=0)
    small = model_of(binary, "y ~ x1 + x2").fit()
    with pytest.warns(ConvergenceWarning, match="local optimum"):
        assert_allclose(poor.lr_test(small).statistic, fit.lr_test(small).statistic)


def test_score_test_follows_its_definition(binary, fit):
    params = model_of(binary, "y ~ C(g) + x2").fit().params.reindex(fit.params.index, fill_value=0)
    score = fit.model.score(params)
    wanted = score @ np.linalg.solve(fit.model.information(params), score)
    assert_allclose(fit.score_test("x1 = 0").statistic, wanted)


def test_a_robust_score_test_follows_its_definition(binary, fit):
    params = model_of(binary, "y ~ C(g) + x2").fit().params.reindex(fit.params.index, fill_value=0)
    own = np.linalg.inv(fit.model.information(params))[params.index.get_loc("x1")]
    efficient = fit.model.score_obs(params) @ own
    wanted = stats.f.sf(efficient.sum() ** 2 / (efficient**2).sum(), 1, fit.df_resid)
    assert_allclose(fit.model.fit(cov_type="HC0").score_test("x1 = 0").pvalue, wanted, 1e-4)


@pytest.mark.parametrize(("method", "test"), [("profile", "lr_test"), ("score", "score_test")])
def test_interval_ends_are_where_the_test_rejects(fit, multi_fit, method, test):
    for results, name in ((fit, "Intercept"), (fit, "x1"), (multi_fit, "x2[dent]")):
        low, high = results.conf_int(0.1, method, cols=[name]).loc[name]
        assert low < results.conf_int().loc[name].mean() < high
        for end in (low, high):
            assert_allclose(getattr(results, test)(f"{name} = {end:.12f}").pvalue, 0.1, 1e-5)


def test_the_score_interval_of_a_proportion_is_wilsons():
    found = MILogit(np.arange(30) < 4, np.ones(30), None).fit().conf_int(method="score")
    assert_allclose(
        stats.logistic.cdf(found.iloc[0]), sm.stats.proportion_confint(4, 30, method="wilson")
    )


def two_by_two(counts):
    return MILogit([1, 0, 1, 0], sm.add_constant([1, 1, 0, 0]), None, freq_weights=counts)


@pytest.mark.parametrize("method", ["profile", "score"])
def test_an_unbounded_interval_says_so(method):
    with pytest.warns(PerfectSeparationWarning):
        found = two_by_two([9, 0, 4, 7]).fit()
    with pytest.warns(ConvergenceWarning, match="'x1' is unbounded"):
        low, high = found.conf_int(method=method).loc["x1"]
    assert 0 < low < 3
    assert high == np.inf


@pytest.mark.parametrize("counts", [[9, 3, 4, 7], [9, 0, 4, 7]])
def test_firth_adds_a_half_to_each_cell(counts):
    found, (a, b, c, d) = two_by_two(counts).fit(firth=True), np.add(counts, 0.5)
    assert found.converged
    assert_allclose(found.params, np.log([c / d, a * d / (b * c)]))
    assert np.isfinite(found.conf_int(method="profile")).all(axis=None)
    assert_allclose(found.llr, found.lr_test("x1 = 0").statistic)


@pytest.mark.parametrize(
    "rule", [Aggregate(), NoisyOr(), Mean(), Geometric(), Softmax(3)], ids=repr
)
@pytest.mark.parametrize(
    "assay", [{}, {"sensitivity": 0.95, "specificity": 0.9}], ids=["exact", "assay"]
)
def test_firth_maximises_the_jeffreys_objective(binary, rule, assay):
    model = model_of(binary, "y ~ x1 + x2", pooling=rule, **assay)

    def objective(params):
        return model.loglike(params) + np.linalg.slogdet(model.information(params))[1] / 2

    params = model.fit(firth=True).params.to_numpy()
    assert_allclose(approx_fprime(params, objective, centered=True), 0, atol=1e-6)


@pytest.mark.parametrize("kind", ["bags", "parametric"])
def test_bootstrap_errors_are_near_the_asymptotic_ones(binary, multi_fit, kind):
    for results in (model_of(binary, freq_weights=3).fit(), multi_fit):
        found = results.bootstrap(200, kind, progress=False)
        assert found.n_failed == 0
        assert_allclose(found.bse, np.ravel(results.bse, "F"), rtol=0.3)


def test_the_cluster_bootstrap_sees_duplicated_bags(binary, fit):
    data = pd.concat(binary.assign(bag=binary["bag"] + copy, twin=binary["bag"]) for copy in "abcd")
    clustered = model_of(data).fit(cov_type="cluster", cov_kwds={"groups": "twin"})
    assert_allclose(clustered.bootstrap(150, progress=False).bse, fit.bse, rtol=0.3)


def test_the_bootstrap_is_seeded_parallel_and_shows_progress(fit, capsys):
    serial = fit.bootstrap(8, progress=True)
    assert "8/8" in capsys.readouterr().err
    assert_array_equal(fit.bootstrap(8, n_jobs=2).params, serial.params)
    assert not fit.bootstrap(8, rng=1).params.equals(serial.params)
    assert_array_equal(fit.conf_int(method="bootstrap", nrep=8), serial.conf_int())


def test_failed_refits_are_counted():
    with pytest.warns(ConvergenceWarning, match="of 100 refits"):
        found = two_by_two([9, 1, 4, 7]).fit().bootstrap(100)
    # The lone negative bag is left out of about 1/e of the resamples.
    assert 20 < found.n_failed < 55


def test_profile_of_p():
    data = make_bags(1500, (-4, 3, -2), pooling=Aggregate(0.5), rng=1)
    profile = MILogit.from_formula("label ~ .", data, bags="bag").profile_p()
    low, high = profile.interval
    assert low < 0.5 < high < 5
    assert not profile.at_boundary
    at_end = MILogit.from_formula("label ~ .", data, bags="bag", pooling=Aggregate(high)).fit()
    assert_allclose(2 * (profile.llf - at_end.llf), stats.chi2.isf(0.05, 1), 1e-4)
    edge = MIMNLogit.from_formula("label ~ .", data, bags="bag").profile_p([5, 10, 50])
    assert (edge.best_p, edge.at_boundary, edge.interval[0]) == (5, True, 0)
