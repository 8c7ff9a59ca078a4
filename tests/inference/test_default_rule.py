"""The rule when none is named: when it changes, to what, and that it then stays."""

import io
from copy import copy

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import sparse, stats
from statsmodels.tools.numdiff import approx_fprime

from milr_stats import (
    MIGLM,
    Aggregate,
    Geometric,
    MILogit,
    MIMNLogit,
    MIOrderedModel,
    MIPHReg,
    NoisyOr,
    Stage,
    cross_validate,
    datasets,
    load,
    table,
)
from milr_stats.frames.bags.layout import Layout

QUICK = {"inference": "wald", "n_starts": 1}
CHOSEN = "chosen from the data"


def simulated(n_bags=300, sizes=(1, 12), slope=1.5, p=1, of_size=2, larger_by=0, seed=1):
    """Draw every kind of outcome from the general model. x2 and `arm` have no effect."""
    rng = np.random.default_rng(seed)
    arm = rng.integers(2, size=n_bags)
    layout = Layout(rng.integers(sizes[0], sizes[1] + 1, n_bags) + larger_by * arm)
    x = rng.standard_normal((2, layout.n_rows))
    rule = Aggregate(p, normalize=True) if p else Geometric()
    s = rule.values(slope * x[:1], layout)[0] + of_size * np.log(layout.sizes)
    s -= np.median(s)
    site = np.arange(n_bags) % 30
    bags = {
        "bag": np.arange(n_bags),
        "site": site,
        "arm": arm,
        "y": 1 * (rng.logistic(size=n_bags) < s),
        "grade": np.digitize(s + rng.logistic(size=n_bags), [-1, 1]),
        "level": 100 * (s + rng.standard_normal(n_bags)),
        "in_sites": s + rng.standard_normal(n_bags) + 2 * rng.standard_normal(30)[site],
        "count": rng.poisson(np.exp(s)),
        "dispersed": rng.poisson(np.exp(s + 2) * rng.gamma(1, 1, n_bags)),
        "time": rng.exponential(np.exp(-s)),
        "weight": rng.integers(1, 4, n_bags),
    }
    rows = {name: layout.expand(values) for name, values in bags.items()}
    return pd.DataFrame(rows).assign(x1=x[0], x2=x[1], shift=0.1 * x[1] ** 2)


def model_of(data, formula="y ~ x1 + x2", kind=MILogit, **options):
    return kind.from_formula(formula, data, bags="bag", **options)


def words(printed):
    return " ".join(str(printed).split())


@pytest.fixture(scope="module")
def data():
    return simulated()


@pytest.fixture(scope="module")
def general(data):
    return model_of(data).fit(**QUICK)


@pytest.mark.parametrize(
    ("kind", "response", "options", "errors"),
    [
        (MILogit, "y", {"offset": "shift", "freq_weights": "weight"}, {"cov_type": "HC1"}),
        (MILogit, "y", {"sampling_weights": "weight"}, {"cov_kwds": {"groups": "site"}}),
        (MIGLM, "level", {"counts": "weight"}, {"cov_type": "CR3", "cov_kwds": {"groups": "site"}}),
        (MIMNLogit, "grade", {"baseline": 0}, {"information": "observed"}),
        (MIOrderedModel, "grade", {}, {}),
        (MIGLM, "level", {}, {}),
        (MIGLM, "count", {"family": sm.families.Poisson()}, {}),
        (MIGLM, "time", {"family": sm.families.Gamma(sm.families.links.Log())}, {}),
        (MIPHReg, "time", {}, {}),
        (MIGLM, "in_sites", {}, {}),
    ],
)
def test_the_general_model_is_a_free_p_with_log_size_as_a_term(
    data, kind, response, options, errors
):
    formula = f"{response} ~ x1 + x2" + " + (1 | site)" * (response == "in_sites")
    ours = model_of(data, formula, kind, **options).fit(**QUICK, **errors)
    named = model_of(
        data, f"{formula} + np.log(bag_size())", kind, pooling=Aggregate("estimate"), **options
    ).fit(**QUICK, **errors)
    names = [name.replace("np.log(bag_size())", "log_size") for name in named.params.index]
    assert sorted(ours.params.index) == sorted(names)
    assert_allclose(ours.llf, named.llf, atol=1e-6)
    assert_allclose(ours.params[names], named.params, rtol=1e-4, atol=1e-5)
    assert_allclose(ours.bse[names], named.bse, rtol=1e-3)
    new = data[data["bag"] < 20]
    assert_allclose(ours.predict(new), named.predict(new), rtol=1e-4, atol=1e-5)


def test_the_fit_says_what_it_chose_and_leaves_the_model_alone(data):
    model = model_of(data)
    res = model.fit(**QUICK)
    assert list(res.params.index) == ["Intercept", "x1", "x2", "p", "log_size"]
    assert (model.pooling, model.nparams) == (Aggregate(5), 3)
    assert_allclose(res.model.loglike(res.params), res.llf)
    for text in (words(res.summary()), words(table(res))):
        assert all(part in text for part in (CHOSEN, "Aggregate(p='estimate') + log size"))
    with pytest.raises(ValueError, match=r"use res\.model"):
        model.predict(res.params)


def test_a_named_rule_is_obeyed_without_a_note(data):
    for rule in (Aggregate(), model_of(data).pooling):
        res = model_of(data, pooling=rule).fit(**QUICK)
        assert list(res.params.index) == ["Intercept", "x1", "x2"]
    assert not any(part in words(res.summary()) for part in (CHOSEN, "bag_size()", "Geometric"))


def test_the_size_test_is_of_the_rule_that_was_left(data, general):
    assert general.size_test() == model_of(data, pooling=Aggregate()).fit(**QUICK).size_test()


def test_derivatives_of_the_general_model(data):
    model = model_of(data, "grade ~ x1", MIMNLogit, baseline=0).fit(**QUICK).model
    params = np.random.default_rng(0).normal(0, 0.5, model.nparams)
    assert_allclose(model.score(params), approx_fprime(params, model.loglike, centered=True), 1e-5)
    numeric = approx_fprime(params, model.score, centered=True)
    assert_allclose(model.hessian(params), numeric, atol=1e-6)


def test_the_null_model_keeps_log_size(data, general):
    bags = data.groupby("bag")["y"].agg(["first", "size"])
    null = sm.Logit(bags["first"], sm.add_constant(np.log(bags["size"]))).fit(disp=False)
    assert_allclose(general.llnull, null.llf)
    assert general.df_model == 3


def test_data_from_the_default_rule_keep_it():
    slopes = enumerate([0, 0.6, 2] * 7)
    models = [model_of(simulated(slope=w, p=5, of_size=0.2, seed=seed)) for seed, w in slopes]
    assert np.mean([model.fit(**QUICK).model is model for model in models]) >= 0.95


def test_overdispersion_and_clusters_alone_keep_it():
    for seed in range(6):
        data = simulated(slope=0.5, p=5, of_size=0.2, seed=seed)
        model = model_of(data, "dispersed ~ x1 + x2", MIGLM, family=sm.families.Poisson())
        assert model.fit(**QUICK).model is model
        # Each site is forty copies of one bag.
        few = data[data["bag"] < 30]
        model = model_of(pd.concat([few.assign(bag=few["bag"] + 30 * at) for at in range(40)]))
        clustered = model.fit(**QUICK, cov_type="cluster", cov_kwds={"groups": "site"})
        assert clustered.model is model


def test_labels_from_size_alone_give_no_false_slope():
    data = simulated(400, (1, 30), slope=0, of_size=1.2)
    res = model_of(data).fit(**QUICK)
    assert model_of(data, pooling=Aggregate()).fit(inference="wald").pvalues.iloc[1:].min() < 0.001
    assert stats.chi2.sf(res.llr, 2) > 0.05


def test_an_arm_with_larger_bags_is_no_effect():
    data = simulated(400, (1, 10), slope=0, of_size=0, larger_by=20)
    res = model_of(data, "level ~ arm", MIGLM).fit()
    assert "tied to the covariates" in words(res.summary())
    # Nothing varies within a bag, so there is no p, and this is least squares.
    bags = data.groupby("bag").agg(y=("level", "first"), arm=("arm", "first"), n=("y", "size"))
    ols = sm.OLS.from_formula("y ~ arm + np.log(n)", bags).fit()
    assert list(res.params.index) == ["Intercept", "arm", "log_size"]
    assert_allclose([res.params, res.bse], [ols.params, ols.bse], rtol=1e-6)
    assert res.pvalues["arm"] > 0.05


def test_log_size_is_left_out_where_it_cannot_be_told():
    equal = model_of(simulated(sizes=(8, 8), slope=4, p=0))
    given = model_of(simulated(slope=4, p=0), "y ~ x1 + np.log2(bag_size())")
    for model in (equal, given):
        assert model.fit(**QUICK).model.pooling == Aggregate("estimate")


def test_p_is_left_out_of_a_mixed_model_of_whole_bags(data):
    res = model_of(data, "in_sites ~ arm + (1 | site)", MIGLM).fit(**QUICK)
    assert "log_size" in res.params and "p" not in res.params


def test_widening_leaves_a_large_coefficient_of_nearly_equal_sizes_alone():
    data = simulated(200, (30, 33), slope=0, of_size=30)
    res = model_of(data, "y ~ 1").fit(inference="widened")
    assert_allclose(res.conf_int(), res.conf_int(method="wald"), rtol=0.2)


def test_a_softer_maximum_is_found_where_the_means_are_no_better():
    res = model_of(simulated(1500, (8, 8), 2, p=1.2), "level ~ x1", MIGLM).fit(**QUICK)
    assert "smaller p" in words(res.summary())
    assert abs(res.params["p"] / res.model.endog.std() * 100 - 1.2) < 0.3


@pytest.mark.parametrize(
    ("truth", "changes"),
    [
        ({"p": 5, "of_size": 0.2}, False),
        ({"p": 5, "of_size": 0.45}, True),
        ({"p": 0, "sizes": (6, 6)}, True),
        ({"p": 5, "of_size": 0.2, "larger_by": 2}, True),
    ],
)
def test_large_data_are_judged_as_small_ones_are(truth, changes):
    model = model_of(simulated(6000, **truth), "y ~ x1 + arm")
    assert (model.fit(**QUICK).model is not model) == changes


def test_arrays_sparse_rows_and_dask_choose_alike(data, general):
    exog = sm.add_constant(data[["x1", "x2"]].to_numpy())
    for rows in (exog, sparse.csr_array(exog)):
        res = MILogit(data["y"].to_numpy(), rows, data["bag"].to_numpy()).fit(**QUICK)
        assert_allclose(res.params, general.params, rtol=1e-6)
    lazy = model_of(dd.from_pandas(data.set_index("bag", drop=False).rename_axis(None), 2))
    res = lazy.fit(**QUICK, cov_type="cluster", cov_kwds={"groups": "site"})
    assert_allclose(res.params, general.params, rtol=1e-6)


def test_firth_frees_log_size_and_holds_p(data):
    ours = model_of(data).fit(firth=True, **QUICK)
    rule = ours.model.pooling.without_size
    named = model_of(data, "y ~ x1 + x2 + np.log(bag_size())", pooling=rule)
    assert ours.params.index[3:].tolist() == ["log_size"]
    assert_allclose(ours.params, named.fit(firth=True, **QUICK).params, rtol=1e-6)


def test_refits_folds_bootstraps_and_files_keep_the_rule(data, general):
    assert_allclose(general.model.fit(**QUICK).params, general.params)
    assert list(general.bootstrap(3).params) == list(general.params.index)
    # These bags alone would not have left the default.
    few = data[data["bag"] < 60]
    own = model_of(few, pooling=general.model.pooling)
    named = model_of(few, "y ~ x1 + x2 + np.log(bag_size())", pooling=Aggregate("estimate"))
    assert_allclose(*(cross_validate(m, n_folds=2, **QUICK).scores for m in (own, named)), 1e-4)
    summary = str(general.summary())
    for remove_data in (False, True):
        file = io.BytesIO()
        copy(general).save(file, remove_data=remove_data)
        back = load(io.BytesIO(file.getvalue()))
        assert str(back.summary()) == summary
        assert_allclose(back.predict(few), general.predict(few))


def test_a_larger_model_that_left_the_default_tests_its_terms_alone():
    data = simulated(p=5, of_size=0.2, larger_by=8)
    full, restricted = (model_of(data, f).fit(**QUICK) for f in ("y ~ x1 + arm", "y ~ x1"))
    assert "p" in full.params and "p" not in restricted.params
    same_rule = model_of(data, "y ~ x1", pooling=full.model.pooling).fit(**QUICK)
    test = full.lr_test(restricted)
    assert test.df == 1
    assert_allclose(test.statistic, 2 * (full.llf - same_rule.llf), atol=1e-6)


def test_terms_that_imitate_size_are_tested_under_the_general_model():
    data = simulated(400, (1, 30), slope=0, of_size=0.8, seed=0)
    full, restricted = (model_of(data, f).fit(**QUICK) for f in ("y ~ x1 + x2", "y ~ 1"))
    assert "log_size" in restricted.params and "log_size" not in full.params
    named = model_of(data, "y ~ x1 + x2 + np.log(bag_size())", pooling=Aggregate("estimate"))
    test = full.lr_test(restricted)
    assert_allclose(test.statistic, 2 * (named.fit(**QUICK).llf - restricted.llf), atol=1e-4)
    assert test.pvalue >= stats.chi2.sf(test.statistic, 2) > full.llr_pvalue


@pytest.mark.parametrize("alpha", ["cv", "bic"])
@pytest.mark.parametrize("truth", [Geometric(), Aggregate()])
def test_a_tuned_penalty_chooses_between_the_rule_and_the_means(alpha, truth):
    data = datasets.make_bags(300, [-1, 3], bag_size=6, pooling=truth)
    options = {"L1_wt": 0, "n_folds": 4, "n_alphas": 6}
    res = model_of(data, "label ~ x1").fit_regularized(alpha, **options)
    named = model_of(data, "label ~ x1", pooling=truth).fit_regularized(alpha, **options)
    assert res.model.pooling == truth
    assert_allclose(res.params, named.params)
    assert (CHOSEN in words(res.summary())) == (truth == Geometric())


def test_a_penalty_may_hold_p_at_zero_beside_log_size():
    model = model_of(simulated(200, p=0)).fit(**QUICK).model
    res = model.fit_regularized(L1_wt=0, n_folds=3, n_alphas=4)
    assert res.params["p"] == 0 and res.params["log_size"] > 1
    assert_allclose(model.loglike(res.params), res.llf)


def test_pools_get_noisy_or(data):
    pools = data.groupby("bag", as_index=False).agg(y=("y", "first"), n=("y", "size"))
    retested = data.assign(retest=data["y"].where(data["y"] == 1))
    for rows, options in (
        (pools, {"counts": "n"}),
        (pools, {"counts": "n", "kind": MIGLM, "family": sm.families.Binomial()}),
        (data, {"sensitivity": 0.9, "specificity": 0.99}),
        (retested, {"stages": [Stage("retest")]}),
    ):
        assert model_of(rows, "y ~ 1", **options).pooling == NoisyOr()
    assert model_of(data, counts="weight").pooling == Aggregate()
    assert model_of(pools, "y ~ 1", counts="n", pooling=Aggregate()).pooling == Aggregate()


def test_prevalence_needs_a_named_rule_where_it_matters(data, general):
    kept = model_of(simulated(p=5, of_size=0.2)).fit(**QUICK)
    for res in (kept, general):
        with pytest.raises(ValueError, match=r"pooling=NoisyOr\(\)"):
            res.prevalence()
    alone = data.drop_duplicates("bag")
    assert_allclose(model_of(alone).fit().prevalence()["prevalence"], alone["y"].mean())


def test_the_kidneys_are_level_with_their_means(public_data):
    glomeruli = pd.read_csv(public_data / "studies" / "kidney_glomeruli.csv.gz")
    formula = "low ~ " + " + ".join(glomeruli.columns[6:])
    model = MILogit.from_formula(formula, glomeruli, bags="patient")
    assert model.fit(**QUICK).llf >= model.fit_reference().llf


def test_a_ridge_of_the_stars_takes_the_means(public_data):
    sentences = pd.read_csv(public_data / "studies" / "reviews_sentences.csv.gz")
    rows = sentences.filter(regex="^pc|review|stars")
    model = MIGLM.from_formula("stars ~ .", rows, bags="review")
    assert model.fit_regularized(L1_wt=0, n_folds=3, n_alphas=6).model.pooling == Geometric()


def test_real_pools_give_the_prevalence_or_a_refusal(public_data):
    pools = pd.read_csv(public_data / "studies" / "chicago_mosquitoes.csv.gz")
    res = MILogit.from_formula("WnvPresent ~ 1", pools, bags=None, counts="NumMosquitos").fit()
    assert_allclose(res.prevalence()["prevalence"], 0.0043, atol=5e-5)
    assert CHOSEN in words(res.summary())
    people = pd.read_csv(public_data / "hivsurv.csv")
    with pytest.raises(ValueError, match="NoisyOr"):
        MILogit.from_formula("groupres ~ AGE", people, bags="gnum").fit().prevalence()
