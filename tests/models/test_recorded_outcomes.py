"""An estimated alpha, trials, variance weights and delayed entry: against R and literal sums."""

import io
import json
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from statsmodels.tools.numdiff import approx_fprime

import milr_stats
from milr_stats import (
    MIGLM,
    Aggregate,
    Geometric,
    MILogit,
    MIPHReg,
    NoisyOr,
    Stage,
    compare,
    cross_validate,
    plots,
    pooled_prevalence,
)

F, L = sm.families, sm.families.links
FOLDER = Path(__file__).parents[1] / "reference" / "outcomes"
ROWS, R = pd.read_csv(FOLDER / "rows.csv"), json.loads((FOLDER / "expected.json").read_text())
FREE = {"family": F.NegativeBinomial(alpha=1), "dispersion": "estimate"}
COX = {"status": "died", "entry": "entry", "ties": "breslow"}
QUICK = {"n_starts": 1, "inference": "wald"}


def frame(n_bags=90):
    rng = np.random.default_rng(0)
    bag = np.arange(n_bags).repeat(rng.integers(1, 5, n_bags))
    x, z = rng.standard_normal((2, len(bag)))
    s, n = pd.Series(x).groupby(bag).max().to_numpy() / 2, rng.integers(2, 9, n_bags)
    entry = rng.integers(0, 8, n_bags)
    bags = {
        "n": n,
        "k": rng.binomial(n, special.expit(s - 0.5)),
        "count": rng.poisson(np.exp(1 + s) * rng.gamma(2, 0.5, n_bags)),
        "level": s + rng.standard_normal(n_bags) / np.sqrt(n),
        "entry": entry,
        "time": entry + np.ceil(6 * rng.exponential(np.exp(-s))),
        "died": 1 * (rng.random(n_bags) < 0.8),
        "site": np.arange(n_bags) % 10,
        "arm": np.arange(n_bags) % 2,
        "f": rng.integers(1, 3, n_bags),
    }
    return pd.DataFrame({"bag": bag, "x": x, "z": z} | {k: v[bag] for k, v in bags.items()})


DATA = frame()
BAGS = DATA.groupby("bag").first()
MODELS = {
    "alpha": (MIGLM, "count", FREE),
    "trials": (MILogit, "k", {"trials": "n"}),
    "var_weights": (MIGLM, "level", {"var_weights": "n"}),
    "entry": (MIPHReg, "time", COX | {"strata": "arm"}),
}
every_model = pytest.mark.parametrize("name", MODELS)


def model(name, terms="x + z", data=DATA, **more):
    kind, response, keywords = MODELS[name]
    return kind.from_formula(f"{response} ~ {terms}", data, bags="bag", **keywords | more)


def alone(kind, formula, data=ROWS, **keywords):
    return kind.from_formula(formula, data, bags=None, **keywords)


def agree(ours, theirs, *names, rtol=1e-6):
    for name in names:
        assert_allclose(getattr(ours, name), getattr(theirs, name), rtol, 1e-8, err_msg=name)


IN_R = {
    "negative_binomial": (MIGLM, "count", FREE),
    "trials": (MIGLM, "successes", {"family": F.Binomial(), "trials": "trials"}),
    "var_weights": (MIGLM, "mean", {"var_weights": "trials"}),
    "entry_breslow": (MIPHReg, "time", COX),
    "entry_efron": (MIPHReg, "time", COX | {"ties": "efron"}),
}


@pytest.mark.parametrize("name", IN_R)
def test_single_instances_give_the_fits_of_r(name):
    kind, response, keywords = IN_R[name]
    res, wanted = alone(kind, f"{response} ~ x + z", **keywords).fit(), R[name]
    assert_allclose(res.params.drop("alpha", errors="ignore"), wanted["params"], atol=1e-7)
    assert_allclose(res.bse.drop("alpha", errors="ignore"), wanted["bse"], rtol=1e-6)
    for key in {"llf", "deviance", "scale"} & set(wanted):
        assert_allclose(getattr(res, key), wanted[key], rtol=1e-7)
    if "alpha" in wanted:
        assert_allclose([res.params["alpha"], res.family.alpha], wanted["alpha"], rtol=1e-7)


def pooled(eta, p=5):
    return pd.Series(p * eta).groupby(DATA["bag"]).agg(special.logsumexp).to_numpy() / p


def literal(name, params):
    """The log-likelihood as a textbook writes it."""
    x = DATA[["x", "z"]].to_numpy()
    if name == "entry":
        s, b = pooled(x @ params), BAGS
        sets = [
            (b["entry"] < bag.time) & (bag.time <= b["time"]) & (b["arm"] == bag.arm)
            for bag in b.itertuples()
        ]
        return b["died"] @ (s - [special.logsumexp(s[at_risk]) for at_risk in sets])
    eta = params[0] + x @ params[1:3]
    if name == "alpha":
        size = 1 / params[3]
        return stats.nbinom.logpmf(BAGS["count"], size, size / (size + np.exp(pooled(eta)))).sum()
    if name == "trials":
        return stats.binom.logpmf(BAGS["k"], BAGS["n"], special.expit(pooled(eta))).sum()
    errors = BAGS["level"] - pooled(eta, 5 / BAGS["level"].std(ddof=0))
    return stats.norm.logpdf(errors, 0, np.sqrt((BAGS["n"] * errors**2).mean() / BAGS["n"])).sum()


@every_model
def test_bags_reach_the_top_of_the_literal_likelihood(name):
    res = model(name).fit(**QUICK)
    params = res.params.to_numpy()
    assert_allclose(res.llf, literal(name, params), rtol=1e-10)
    slopes = approx_fprime(params, lambda at: literal(name, at), 1e-5, centered=True)
    assert_allclose(slopes, 0, atol=1e-5)


@every_model
def test_the_default_inference_predictions_and_saving(name):
    res, file = model(name).fit(inference="widened"), io.BytesIO()
    assert res.pvalues["x"] < 0.05 < res.pvalues["z"]
    res.save(file, remove_data=True)
    file.seek(0)
    loaded = milr_stats.load(file)
    assert str(loaded.summary()) == str(res.summary())
    table = loaded.get_prediction(DATA[["bag", "x", "z"]]).summary_frame()
    assert_allclose(table["predicted"], res.predict())
    assert (table["ci_lower"] <= table["predicted"]).all()
    assert (table["predicted"] <= table["ci_upper"]).all()
    assert stats.kstest(res.resid_quantile(), "norm").pvalue > 0.01
    assert np.isfinite(cross_validate(res.model, n_folds=2, **QUICK).scores).all(axis=None)


@every_model
def test_the_parametric_bootstrap_surrounds_the_fit(name):
    res = model(name, pooling=Geometric(), freq_weights="f").fit()
    drawn = res.bootstrap(60, kind="parametric", n_jobs=1)
    assert_allclose(drawn.bse, res.bse, rtol=0.3)
    assert (np.abs(drawn.conf_int().mean(axis=1) - res.params) < res.bse).all()


@pytest.mark.parametrize("name", ["alpha", "trials", "var_weights"])
def test_dask_gives_the_same_fit(name):
    lazy = dd.from_pandas(DATA, npartitions=2)
    one, other = (model(name, data=data, pooling=Geometric()).fit() for data in (DATA, lazy))
    agree(one, other, "params", "bse", "llf", "llnull")


@pytest.mark.parametrize("name", ["trials", "var_weights", "entry"])
def test_fits_with_other_columns_are_of_other_data(name):
    other = DATA.assign(n=DATA["n"] + 1, entry=DATA["entry"] - 1)
    full, apart = (model(name, "x + z").fit(**QUICK), model(name, "x", other).fit(**QUICK))
    for task in (compare, type(full).lr_test):
        with pytest.raises(ValueError, match="different data"):
            task(full, apart)


@every_model
def test_the_reference_is_the_fit_of_the_means(name):
    means = model(name, pooling=Geometric())
    res, reference = means.fit(), means.fit_reference()
    agree(res, reference, "params", "llf", rtol=1e-5)
    assert compare(res, reference)["n_params"].nunique() == 1


@pytest.mark.parametrize(
    ("name", "column", "value", "message"),
    [
        ("trials", "k", 20, "Bag 7 has 20 successes in"),
        ("trials", "k", 0.5, "0.5 in bag 7.*proportion"),
        ("trials", "n", 0, "trials is 0 in bag 7"),
        ("var_weights", "n", 0, "var_weights is 0 in bag 7"),
        ("entry", "entry", BAGS["time"][7], "Bag 7 has its entry"),
        ("entry", "entry", BAGS["time"][7] - 1e-13, "Bag 7 has its entry"),
    ],
)
def test_an_impossible_value_is_named_with_its_bag(name, column, value, message):
    with pytest.raises(ValueError, match=message):
        model(name, data=DATA.assign(**{column: DATA[column].mask(DATA["bag"] == 7, value)}))


@pytest.mark.parametrize(
    ("name", "keywords", "message"),
    [
        ("alpha", {"family": F.Poisson()}, "needs family=NegativeBinomial"),
        ("alpha", {"dispersion": 0.5}, "use one of 'estimate'"),
        ("alpha", {"var_weights": "n"}, "exposure="),
        ("alpha", {"trials": "n"}, "needs family=Binomial"),
        ("var_weights", {"family": F.Binomial()}, "trials="),
        ("trials", {"positive": 1}, "leave positive out"),
        ("trials", {"data": DATA.assign(k=0)}, "No trial is a success"),
        ("trials", {"data": DATA.assign(k=DATA["n"])}, "Every trial is a success"),
        ("trials", {"pooling": NoisyOr(), "stages": [Stage("died")]}, "with trials"),
    ],
)
def test_keywords_that_do_not_go_together_are_refused(name, keywords, message):
    with pytest.raises(ValueError, match=message):
        model(name, **keywords)


def test_alpha_has_the_errors_and_null_of_statsmodels_and_a_profile_interval():
    res = alone(MIGLM, "count ~ x + z", **FREE).fit(information="observed")
    theirs = smf.negativebinomial("count ~ x + z", ROWS).fit(method="newton", disp=False)
    agree(res, theirs, "params", "bse", "llf", "llnull", "aic", rtol=1e-5)
    for end in res.conf_int().loc["alpha"]:
        held = smf.glm("count ~ x + z", ROWS, family=F.NegativeBinomial(alpha=end)).fit()
        assert_allclose(2 * (res.llf - held.llf), stats.chi2.isf(0.05, 1), atol=0.02)
    held = smf.glm("count ~ x + z", ROWS, family=res.family).fit(tol=1e-14)
    agree(res, held, "deviance", "null_deviance", "pearson_chi2", "resid_deviance", rtol=1e-5)


def test_counts_without_overdispersion_give_the_poisson_fit():
    data = ROWS.assign(count=np.random.default_rng(0).binomial(6, special.expit(ROWS["x"] / 2)))
    res = alone(MIGLM, "count ~ x", data, **FREE).fit()
    poisson = alone(MIGLM, "count ~ x", data, family=F.Poisson()).fit()
    assert res.converged
    assert res.params["alpha"] == 0 == res.conf_int().loc["alpha", 0]
    assert_allclose([*res.params[:2], *res.bse[:2]], [*poisson.params, *poisson.bse], rtol=1e-7)
    agree(res, poisson, "llf", "deviance", "resid_pearson")
    assert res.lr_test(poisson).pvalue == res.lr_test("alpha = 0").pvalue == 1
    with pytest.raises(NotImplementedError, match="edge of its range"):
        res.score_test("alpha = 0")


def test_alpha_is_tested_at_its_edge_by_half_of_chi_square():
    rng = np.random.default_rng(1)
    data = ROWS.assign(count=rng.poisson(np.exp(1 + ROWS["x"] / 2) * rng.gamma(20, 0.05, 400)))
    res = alone(MIGLM, "count ~ x", data, **FREE).fit()
    for family, share in ((F.Poisson(), 0.5), (F.NegativeBinomial(alpha=0.2), 1)):
        held = alone(MIGLM, "count ~ x", data, family=family).fit()
        assert_allclose(
            res.lr_test(held).pvalue, share * stats.chi2.sf(2 * (res.llf - held.llf), 1)
        )


def test_the_sign_of_the_root_of_alpha_makes_no_second_maximum():
    rng = np.random.default_rng(1)
    counts = rng.poisson(np.exp(1 + pooled(DATA["x"] / 2)) * rng.gamma(5, 0.2, len(BAGS)))
    res = model("alpha", data=DATA.assign(count=counts[DATA["bag"]])).fit(inference="wald")
    assert res.params["alpha"] > 0
    assert (np.diff(res.maxima["llf"]) < -1e-6).all()


@pytest.mark.parametrize(("mean", "alpha"), [(0.1, 3), (5, 20), (1e6, 1e-6), (1e9, 0.3)])
def test_alpha_is_found_at_any_size(mean, alpha):
    rng = np.random.default_rng(2)
    counts = rng.poisson(mean * np.exp(ROWS["x"] / 2) * rng.gamma(1 / alpha, alpha, 400))
    res = alone(MIGLM, "count ~ x", ROWS.assign(count=counts), **FREE).fit()
    fitted = res.fittedvalues.to_numpy()

    def loss(log_alpha):
        return -stats.nbinom.logpmf(
            counts, size := np.exp(-log_alpha), size / (size + fitted)
        ).sum()

    best = optimize.minimize_scalar(loss, bounds=np.log(alpha) + np.array([-3, 3]))
    assert res.converged
    assert_allclose([res.params["alpha"], res.llf], [np.exp(best.x), -best.fun], rtol=1e-3)


def test_the_summary_says_when_a_fixed_alpha_is_too_large():
    res = alone(MIGLM, "count ~ x", family=F.NegativeBinomial(alpha=3)).fit()
    assert "too large. dispersion='estimate'" in " ".join(str(res.summary()).split())


def test_trials_equal_the_expanded_frame():
    copies = [
        DATA[DATA["n"] > at].assign(k=lambda d, at=at: 1 * (d["k"] > at), trial=at)
        for at in range(8)
    ]
    options = {"pooling": NoisyOr(), "sensitivity": 0.9, "specificity": 0.97}
    short = model("trials", **options).fit(**QUICK)
    expanded = pd.concat(copies, ignore_index=True)
    long = MILogit.from_formula("k ~ x + z", expanded, bags=["bag", "trial"], **options)
    folds = {"folds": "arm", **QUICK}
    assert_allclose(
        cross_validate(short.model, **folds).scores, cross_validate(long, **folds).scores
    )
    long = long.fit(**QUICK)
    agree(short, long, "params", "bse", "llr")
    assert_allclose(short.prevalence(), long.prevalence(), rtol=1e-4)
    assert_allclose(short.pred_table(), long.pred_table())
    assert_allclose(short.calibration_test().statistic, long.calibration_test().statistic, 1e-6)
    for plot in (plots.roc, plots.calibration):
        ours, theirs = plot(short, data=DATA), plot(long)
        for one, other in zip(ours.axes[0].lines, theirs.axes[0].lines, strict=True):
            assert_allclose(one.get_xydata(), other.get_xydata(), atol=1e-6)


def test_tallies_of_pools_give_the_prevalence_of_the_table():
    tallies = pd.DataFrame({"size": [5, 10, 25], "pools": [40, 60, 30], "positive": [3, 9, 11]})
    assay = {"sensitivity": 0.95, "specificity": 0.99}
    keywords = {"counts": "size", "trials": "pools", "pooling": NoisyOr(), **assay}
    res = alone(MILogit, "positive ~ 1", tallies, **keywords).fit()
    table = pooled_prevalence(
        tallies, "positive", "size", n_pools="pools", estimator="mle", **assay
    )
    assert_allclose(res.prevalence()["prevalence"], np.ravel(table["prevalence"]), rtol=1e-6)


def test_trials_have_the_residuals_of_glm_and_converge_at_any_number():
    res = alone(MIGLM, "successes ~ x", family=F.Binomial(L.Probit()), trials="trials").fit()
    agree(res, theirs := res.model.fit_reference(), "bse", "deviance", "null_deviance", rtol=1e-5)
    assert_allclose(res.resid_pearson, theirs.resid_pearson, atol=1e-6)
    assert_allclose(res.resid_dev, theirs.resid_deviance, atol=1e-6)
    many = np.random.default_rng(0).binomial(10**10, special.expit(ROWS["x"]))
    res = alone(MILogit, "many ~ x", ROWS.assign(many=many), trials=10**10).fit()
    assert res.converged
    assert_allclose(res.params, [0, 1], atol=1e-5)


@pytest.mark.parametrize(
    ("response", "family"),
    [("cost", F.Gamma), ("cost", F.InverseGaussian), ("I(count / trials)", F.Poisson)],
)
def test_variance_weights_are_those_of_glm(response, family):
    formula, options = f"{response} ~ x", {"family": family(L.Log()), "var_weights": ROWS["trials"]}
    ours = alone(MIGLM, formula, **options).fit(cov_type="nonrobust")
    theirs = smf.glm(formula, ROWS, **options)
    names = ("params", "bse", "scale", "llf", "deviance", "resid_pearson", "resid_deviance")
    agree(ours, theirs.fit(tol=1e-14), *names, rtol=1e-5)


@pytest.mark.parametrize("factor", [1e-12, 1e12])
def test_the_size_of_variance_weights_changes_only_the_scale(factor):
    one = model("var_weights").fit(**QUICK)
    other = model("var_weights", var_weights=factor * DATA["n"]).fit(**QUICK)
    agree(one, other, "params", "bse", "llf", "llr")
    assert_allclose(other.scale, factor * one.scale)


def test_a_new_observation_has_its_own_variance_weight():
    res, new = alone(MIGLM, "mean ~ x", var_weights="trials").fit(), ROWS.head(5)
    wls = smf.wls("mean ~ x", ROWS, weights=ROWS["trials"]).fit()
    for data, weights in ((new, new["trials"]), (new[["x"]], 1)):
        wanted = wls.get_prediction(new, weights=weights).conf_int(obs=True)
        assert_allclose(res.get_prediction(data).conf_int(obs=True), wanted)


def integrated(density, sites, sd):
    """Integrate each site's likelihood over a fine grid of effects."""
    effects = np.linspace(-7, 7, 281)
    logs = pd.DataFrame(density(sd * effects)).groupby(np.asarray(sites)).sum()
    return special.logsumexp(logs + stats.norm.logpdf(effects), axis=1, b=0.05).sum()


@pytest.mark.parametrize("name", ["alpha", "trials", "weighted gamma", "skewed gamma"])
def test_random_intercepts_give_the_direct_integral(name):
    rng, n = np.random.default_rng(1), ROWS[["trials"]].to_numpy()
    s = (0.3 * ROWS["x"] + rng.normal(0, 1, 40)[ROWS["unit"]]).to_numpy()[:, None]
    gamma = {"family": F.Gamma(L.Log())}
    y, keywords = {
        "alpha": (rng.poisson(np.exp(s + 1) * rng.gamma(3, 1 / 3, s.shape)), FREE),
        "trials": (rng.binomial(n, special.expit(s)), {"family": F.Binomial(), "trials": "trials"}),
        "weighted gamma": (rng.gamma(n, np.exp(s) / n), gamma | {"var_weights": "trials"}),
        "skewed gamma": (rng.gamma(0.1, 10 * np.exp(s)), gamma),
    }[name]
    res = alone(MIGLM, "y ~ x + (1 | unit)", ROWS.assign(y=y), **keywords).fit()

    def loglike(params):
        def density(effects):
            eta = params[0] + params[1] * ROWS[["x"]].to_numpy() + effects
            if name == "trials":
                return stats.binom.logpmf(y, n, special.expit(eta))
            shape = (n if name == "weighted gamma" else 1) / params[2]
            if name == "alpha":
                return stats.nbinom.logpmf(y, shape, shape / (shape + np.exp(eta)))
            return stats.gamma.logpdf(y, shape, scale=np.exp(eta) / shape)

        return integrated(density, ROWS["unit"], params[-1])

    params = res.params.to_numpy()
    assert res.converged
    assert_allclose(res.llf, loglike(params), atol=1e-5)
    assert_allclose(approx_fprime(params, loglike, 1e-5, centered=True), 0, atol=1e-3)
    bend = approx_fprime(params, res.model.score, 1e-5, centered=True)
    assert_allclose(res.bse, np.sqrt(np.diag(np.linalg.inv(-bend))), rtol=1e-4)


def test_entry_equals_follow_up_that_is_cut_in_two():
    cut = (ROWS["time"] > 5) & (ROWS["entry"] < 5)
    pieces = [ROWS[cut].assign(time=5, died=0), ROWS.assign(entry=ROWS["entry"].mask(cut, 5))]
    whole, split = (
        alone(MIPHReg, "time ~ x + z", data, strata="stratum", **COX | {"ties": "efron"}).fit(
            cov_type="CR3", cov_kwds={"groups": "unit"}
        )
        for data in (ROWS, pd.concat(pieces, ignore_index=True))
    )
    agree(whole, split, "params", "bse", "llf", "concordance")
    assert_allclose(whole.hazards_test(), split.hazards_test())
    assert_allclose(whole.survival_function(ROWS), split.survival_function(ROWS))
    assert_allclose(whole.martingale_residuals.sum(), 0, atol=1e-10)


def test_concordance_pairs_only_bags_that_had_entered():
    res = alone(MIPHReg, "time ~ x + z", **COX).fit()
    risk, (entry, time, died) = res.predict().to_numpy(), ROWS[["entry", "time", "died"]].T.values
    later = (time > time[:, None]) | ((time == time[:, None]) & (died == 0))
    pairs = (died[:, None] == 1) & later & (entry < time[:, None])
    assert_allclose(res.concordance, (np.sign(risk[:, None] - risk)[pairs].mean() + 1) / 2)


def test_late_bags_of_huge_risk_leave_the_early_risk_sets_intact():
    late = ROWS.assign(entry=ROWS["entry"] + 1000, time=ROWS["time"] + 1000)
    both = pd.concat([ROWS.assign(shift=0), late.assign(shift=200)], ignore_index=True)
    res = alone(MIPHReg, "time ~ x + z", both, offset="shift", **COX).fit()
    assert_allclose(res.params, R["entry_breslow"]["params"], atol=1e-7)


@pytest.mark.parametrize("ties", ["breslow", "efron"])
def test_the_test_of_proportional_hazards_is_that_of_r(ties):
    res = alone(MIPHReg, "time ~ x + z", status="died", ties=ties).fit()
    table = res.hazards_test()
    assert_allclose(table["statistic"], R[f"hazards_{ties}"]["statistic"], rtol=1e-6)
    assert table["df"].to_dict() == {"x": 1, "z": 1, "all": 2}
    assert_allclose(table["pvalue"], stats.chi2.sf(table["statistic"], table["df"]))
    assert_allclose(res.schoenfeld_residuals.sum(), 0, atol=1e-7)
    if ties == "breslow":
        theirs = smf.phreg("time ~ x + z", ROWS, status=ROWS["died"]).fit()
        assert_allclose(res.schoenfeld_residuals, theirs.schoenfeld_residuals, atol=1e-7)


def test_in_bags_it_is_the_score_test_of_coefficients_that_change():
    res = model("entry", entry=None, strata=None).fit(**QUICK)
    time, died, x = BAGS["time"].to_numpy(), BAGS["died"].to_numpy(), DATA[["x", "z"]].to_numpy()
    slopes = approx_fprime(res.params.to_numpy(), lambda w: pooled(x @ w), 1e-6, centered=True)
    risks, score, information, survival = np.exp(res.predict().to_numpy()), 0, 0, 1
    for now in np.unique(time[died == 1]):
        rows, at_risk = np.hstack([slopes, (1 - survival) * slopes]), risks * (time >= now)
        failed = (time == now) & (died == 1)
        score += (rows[failed] - np.average(rows, 0, at_risk)).sum(axis=0)
        information += failed.sum() * np.cov(rows.T, aweights=at_risk, bias=True)
        survival *= 1 - failed.sum() / (time >= now).sum()
    wanted = score @ np.linalg.solve(information, score)
    assert_allclose(res.hazards_test().loc["all", "statistic"], wanted, rtol=1e-5)


def test_it_does_not_count_copies_in_a_cluster_as_evidence():
    data = ROWS.assign(person=np.arange(400))
    once, thrice = (
        alone(MIPHReg, "time ~ x + C(stratum % 3)", rows, status="died", ties="breslow")
        .fit(cov_type="cluster", cov_kwds={"groups": "person"})
        .hazards_test()
        for rows in (data, pd.concat([data] * 3, ignore_index=True))
    )
    assert_allclose(once, thrice)
    assert once["df"].tolist() == [2, 1, 3]


def test_it_allows_for_an_estimated_p_and_needs_covariates():
    table = model("entry", pooling=Aggregate("estimate")).fit(**QUICK).hazards_test()
    assert table["pvalue"].between(0.01, 1).all()
    with pytest.raises(ValueError, match="needs a model with covariates"):
        model("entry", "1").fit().hazards_test()
    with pytest.raises(NotImplementedError, match="after a penalised fit"):
        model("entry").fit_regularized(0.1).hazards_test()
