"""Retests and arrays: against R, against a sum over all true states, and through the results."""

import io
import json
import tracemalloc
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy.special import expit, logit
from statsmodels.tools.numdiff import approx_fprime
from statsmodels.tools.sm_exceptions import ValueWarning

import milr_stats
from milr_stats import MIGLM, Aggregate, MILogit, NoisyOr, Stage, compare, cross_validate
from milr_stats.fitting.setup import setup_of

POOLED = Path(__file__).parents[1] / "reference" / "pooled"
EXPECTED = json.loads((POOLED / "expected.json").read_text())
LINKS = {
    name.lower(): getattr(sm.families.links, name)() for name in ("Logit", "Probit", "CLogLog")
}
POOLS = {
    "result": "pool",
    "half_result": "half",
    "col_result": ["array", "col"],
    "row_result": ["array", "row"],
    "retest": None,
}


def model_of(formula, data, link="logit", **options):
    if link == "logit":
        return MILogit.from_formula(formula, data, pooling=NoisyOr(), **options)
    family = sm.families.Binomial(LINKS[link])
    return MIGLM.from_formula(formula, data, family=family, pooling=NoisyOr(), **options)


@pytest.mark.parametrize("entry", EXPECTED["stages"], ids=lambda e: f"{e['data']} {e['link']}")
def test_stages_match_r(entry):
    assays = entry.get("assay", {"result": ["estimate"] * 2, "retest": [None] * 2})
    (first, (se, sp)), *later = assays.items()
    stages = [Stage(name, POOLS[name], *assay) for name, assay in later]
    options = {"bags": POOLS[first], "sensitivity": se, "specificity": sp, "stages": stages}
    data = pd.read_csv(POOLED / entry["data"]).sample(frac=1, random_state=0)
    res = model_of(entry["formula"], data, entry["link"], **options).fit()
    params, bse = res.params.to_numpy(copy=True), res.bse.to_numpy(copy=True)
    params[3:], bse[3:] = logit(params[3:]), bse[3:] / (params[3:] * (1 - params[3:]))
    assert_allclose(params, entry["params"], atol=1e-4)
    assert_allclose(bse, entry["bse"], rtol=1e-3)
    assert_allclose(res.llf, entry["llf"], atol=1e-6)
    assert res.nobs == data[np.atleast_1d(POOLS[first])[0]].nunique()


@pytest.mark.parametrize("entry", EXPECTED["links"], ids=lambda e: e["link"])
def test_links_match_r(entry, public_data):
    data, (se, sp) = pd.read_csv(public_data / entry["data"]), entry["assay"]["groupres"]
    options = {"bags": "gnum", "sensitivity": se, "specificity": sp}
    res = model_of(entry["formula"], data, entry["link"], **options).fit(
        information="observed", inference="wald"
    )
    assert_matches(res, entry)


@pytest.mark.parametrize("entry", EXPECTED["counts"], ids=lambda e: e["link"])
def test_counts_match_r(entry, public_data):
    data = pd.read_csv(public_data / "studies" / entry["data"])
    options = {"bags": None, "counts": entry["counts"]}
    assert_matches(model_of(entry["formula"], data, entry["link"], **options).fit(), entry)


def assert_matches(res, entry):
    assert_allclose(res.params, entry["params"], atol=1e-4)
    assert_allclose(res.bse, entry["bse"], rtol=1e-3)
    assert_allclose(res.llf, entry["llf"], atol=1e-6)


def overlapping(seed):
    """Twelve rows in two units. One pool has no result, and some rows stand for several people."""
    rng, row = np.random.default_rng(seed), np.arange(12)
    data = pd.DataFrame(
        {"pool": row // 2, "cross": row // 6 * 10 + row % 3, "x": rng.normal(size=12)}
    )
    data["y"] = np.array([1, 0, np.nan, 0, 1, 1])[data["pool"]]
    data["second"] = rng.integers(0, 2, 13)[data["cross"]]
    data["retest"] = np.where(rng.random(12) < 0.5, rng.integers(0, 2, 12), np.nan)
    data["sp"], data["w"] = 0.99 - data["pool"] / 100 * (seed % 2), np.where(row < 6, 2, 3)
    data["k"], data["shift"] = rng.integers(1, 4, 12), rng.normal(size=12)
    return data.sample(frac=1, random_state=seed)


def over_all_states(data, link, params):
    """Return the weighted log-likelihood, and each row's posterior."""
    intercept, slope, se, retest_sp = params
    q = LINKS[link].inverse((intercept + slope * data["x"] + data["shift"]).to_numpy())
    states = np.array(list(product([False, True], repeat=6)))
    loglike, posterior = 0, np.empty(12)
    for weight, unit in data.assign(q=q, place=range(12), own=range(12)).groupby("w"):
        any_case = 1 - (1 - unit["q"].to_numpy()) ** unit["k"].to_numpy()
        joint = np.where(states, any_case, 1 - any_case).prod(axis=1)
        for result, ids in (("y", "pool"), ("second", "cross"), ("retest", "own")):
            for key, test in unit.dropna(subset=result).groupby(ids):
                sp = {"y": test["sp"].iloc[0], "second": 0.9, "retest": retest_sp}[result]
                truly = states[:, unit[ids] == key].any(axis=1)
                reads = np.where(truly, 0.8 if result == "second" else se, 1 - sp)
                joint *= reads if test[result].iloc[0] else 1 - reads
        loglike += weight * np.log(joint.sum())
        posterior[unit["place"]] = joint @ states / joint.sum() * unit["q"] / any_case
    return loglike, posterior


@pytest.mark.parametrize(("seed", "link"), list(enumerate(LINKS)))
def test_everything_at_once_matches_the_sum_over_all_states(seed, link):
    data, params = overlapping(seed), np.array([-1.2, 0.5, 0.9, 0.93])
    stages = [Stage("second", "cross", 0.8, 0.9), Stage("retest", specificity="estimate")]
    options = {"sensitivity": "estimate", "specificity": "sp", "counts": "k", "offset": "shift"}
    model = model_of("y ~ x", data, link, bags="pool", stages=stages, freq_weights="w", **options)
    assert model.data.param_names[2:] == ["sensitivity", "specificity[retest]"]
    assert model.nobs == 5
    assert np.isnan(model.endog).sum() == 1
    loglike, posterior = over_all_states(data, link, params)
    assert_allclose([model.loglike(params), model.loglikeobs(params).sum()], loglike, rtol=1e-12)
    score = approx_fprime(params, model.loglike, centered=True)
    assert_allclose([model.score(params), model.score_obs(params).sum(axis=0)], [score] * 2, 1e-6)
    hessian = approx_fprime(params, model.score, centered=True)
    assert_allclose(model.hessian(params), hessian, rtol=1e-5, atol=1e-6)

    likelihood, points = setup_of(model).likelihood, params * [[1], [0.9], [1.05]]
    values = likelihood.values(likelihood.parameters.to_theta(points))
    assert_allclose(values, [model.loglike(point) for point in points], rtol=1e-12)
    with pytest.warns(Warning, match="did not converge"):
        res = model.fit(params, maxiter=0)
    assert_allclose(res.instances()["posterior"], posterior, rtol=1e-10)
    assert_allclose(res.instances(data)["posterior"], posterior, rtol=1e-10)


@pytest.fixture
def dorfman():
    return pd.read_csv(POOLED / "dorfman.csv").iloc[:1000]


def retested(data, formula="result ~ x + z", **options):
    defaults = {
        "bags": "pool",
        "stages": [Stage("retest")],
        "sensitivity": 0.92,
        "specificity": 0.97,
    }
    return model_of(formula, data, **defaults | options)


@pytest.fixture
def plates():
    data = pd.read_csv(POOLED / "array.csv")
    stages = [Stage("row_result", ["array", "row"]), Stage("retest")]
    data = data[(data["row"] <= 4) & (data["col"] <= 4)]
    return data, {"formula": "col_result ~ x", "bags": ["array", "col"], "stages": stages}


def test_perfect_retests_are_a_logit_of_the_people(dorfman):
    dorfman["result"] = dorfman.groupby("pool")["truth"].transform("max")
    dorfman["retest"] = dorfman["truth"].where(dorfman["result"] == 1)
    model = retested(dorfman, sensitivity=1, specificity=1)
    options = {
        "cov_type": "cluster",
        "cov_kwds": {"groups": dorfman["pool"], "use_correction": False},
    }
    plain = sm.Logit.from_formula("truth ~ x + z", dorfman).fit(disp=0, **options)
    res = model.fit(cov_type="HC0")
    for name in ("params", "bse", "llf", "llnull"):
        assert_allclose(getattr(res, name), getattr(plain, name), rtol=1e-6)
    assert_allclose(res.instances()["posterior"], dorfman["truth"], atol=1e-12)
    margins = (2 * dorfman["truth"] - 1) * 1e4 * dorfman["x"]
    assert_allclose(model.loglike([0, 1e4, 0]), -np.logaddexp(0, -margins).sum())


def test_an_empty_stage_changes_nothing(dorfman):
    res = retested(dorfman.assign(retest=np.nan)).fit(inference="wald")
    plain = retested(dorfman, stages=None).fit(information="observed", inference="wald")
    assert_allclose([*res.params, *res.bse, res.bic], [*plain.params, *plain.bse, plain.bic], 1e-6)
    assert_allclose(res.instances()["posterior"], plain.instances()["posterior"], rtol=1e-6)


def test_every_way_to_give_the_results_agrees(plates):
    data, options = plates
    params, words = [-3, 1], {0: "neg", 1: "pos"}
    expected = retested(data, **options).loglike(params)
    text = data.assign(col_result=data["col_result"].map(words), retest=data["retest"].map(words))
    text = text.fillna({"retest": " "}).astype({"row_result": bool})
    once = data.assign(row_result=data["row_result"].where(data["col"] == 2))
    models = [retested(text, positive="pos", **options), retested(once, **options)]
    stages = [Stage(data["row_result"].to_numpy(), data[["array", "row"]]), Stage(data["retest"])]
    arrays = data["col_result"], sm.add_constant(data["x"]), data[["array", "col"]]
    assay = {"sensitivity": 0.92, "specificity": 0.97}
    models.append(MILogit(*arrays, pooling=NoisyOr(), stages=stages, **assay))
    swapped = [Stage("retest"), Stage("col_result", ["array", "col"])]
    models.append(retested(data, "row_result ~ x", bags=["array", "row"], stages=swapped))
    assert_allclose([model.loglike(params) for model in models], expected)
    dotted = retested(
        data.drop(columns=["id", "z", "truth"]), **options | {"formula": "col_result ~ ."}
    )
    assert dotted.data.param_names == ["Intercept", "x"]


def test_missing_covariates(plates):
    data, options = plates
    lost = data.index[1]
    holed = data.assign(x=data["x"].mask(data.index == lost))
    holed["row_result"] = holed["row_result"].where(holed["col"] == 1)
    for policy, clean in (("drop", data.drop(lost)), ("drop_bags", data[data["array"] > 1])):
        with pytest.warns(ValueWarning, match="Dropped"):
            model = retested(holed, missing=policy, **options)
        assert_allclose(model.loglike([-3, 1]), retested(clean, **options).loglike([-3, 1]))
    res = retested(data, **options).fit()
    assert (res.instances(holed)["posterior"].isna() == (data["array"] == 1)).all()
    assert "posterior" not in res.instances(data[["array", "col", "x"]])


def test_units_are_what_is_counted(plates):
    data, options = plates
    model, n_plates = retested(data, **options), data["array"].nunique()
    res = model.fit(cov_type="HC0", n_starts=1)
    assert (res.nobs, res.df_resid) == (n_plates, n_plates - 2)
    assert_allclose(res.bic, 2 * np.log(n_plates) - 2 * res.llf)
    alone = [retested(data[data["array"] != at], **options) for at in range(1, n_plates + 1)]
    scores = np.array([model.score(res.params) - one.score(res.params) for one in alone])
    bread = np.linalg.inv(model.hessian(res.params))
    assert_allclose(res.cov_params(), bread @ scores.T @ scores @ bread, rtol=1e-7)
    with pytest.raises(ValueError, match="rest of its unit"):
        model.fit(cov_type="cluster", cov_kwds={"groups": "col"})
    with pytest.raises(ValueError, match="different weights"):
        retested(data, freq_weights="col", **options)
    assert f"No. Units: {n_plates}" in " ".join(str(res.summary()).split())


def test_folds_hold_whole_units_and_score_all_their_tests(plates):
    data, options = plates
    found = cross_validate(retested(data, **options), n_folds=2, n_starts=1)
    folds = found.predictions["fold"].groupby("array").agg(["min", "max"])
    assert (folds["min"] == folds["max"]).all()
    side = data["array"].map(folds["min"]) == 0
    one, other = retested(data[side], **options), retested(data[~side], **options)
    loss = -one.loglike(other.fit(n_starts=1).params) - other.loglike(one.fit(n_starts=1).params)
    assert_allclose(found.scores["log_loss"], loss / len(folds), rtol=1e-6)


def test_resamples_and_penalties_use_all_the_tests(dorfman):
    model = retested(dorfman)
    res = model.fit(n_starts=1)
    assert_allclose(res.bootstrap(40, progress=False).params.std(), res.bse, rtol=0.35)
    assert_allclose(model.fit_regularized(1e-9).params, res.params, atol=1e-4)
    assert model.fit_regularized("cv", n_folds=3, n_alphas=4).params["x"] > 0.5
    smaller = retested(dorfman, "result ~ x").fit(n_starts=1)
    assert_allclose(res.lr_test(smaller).statistic, 2 * (res.llf - smaller.llf))
    assert_allclose(res.anova().loc["z", "statistic"], 2 * (res.llf - smaller.llf), rtol=1e-6)


def test_fits_to_other_tests_are_not_compared(dorfman):
    res = retested(dorfman).fit(n_starts=1)
    for other in (
        retested(dorfman, stages=None),
        retested(dorfman.assign(retest=1 - dorfman["retest"])),
    ):
        with pytest.raises(ValueError, match="stages"):
            compare(res, other.fit(n_starts=1))
    other = retested(dorfman, "result ~ x", stages=[Stage("retest", sensitivity=0.8)])
    with pytest.raises(ValueError, match="stages' assays differ"):
        res.lr_test(other.fit(n_starts=1))


def test_an_estimated_assay_is_a_probability_and_is_used():
    data = pd.read_csv(POOLED / "dorfman.csv")
    res = retested(data, sensitivity="estimate", specificity="estimate").fit(n_starts=1)
    ends, (se, sp) = res.conf_int().iloc[3:], res.params.iloc[3:]
    assert ((ends > 0) & (ends < 1)).all().all()
    assert (ends[0] < [se, sp]).all() and (ends[1] > [se, sp]).all()
    truly = res.predict(which="true")
    assert_allclose([res.predict(), res.predict(data)], [se * truly + (1 - sp) * (1 - truly)] * 2)
    known = retested(data, sensitivity=se, specificity=sp).fit(n_starts=1)
    assert_allclose(res.instances()["posterior"], known.instances()["posterior"], atol=1e-6)
    assert res.df_model == 2
    assert_allclose(res.prevalence()["prevalence"], expit(res.instances()["logit"]).mean())
    for task in (res.get_prediction, res.get_margeff):
        with pytest.raises(NotImplementedError, match="estimated assay"):
            task()


@pytest.mark.parametrize("remove_data", [False, True])
def test_saving(plates, remove_data):
    data, options = plates
    res, file = retested(data, sensitivity="estimate", **options).fit(n_starts=1), io.BytesIO()
    res.save(file, remove_data=remove_data)
    file.seek(0)
    loaded = milr_stats.load(file)
    assert str(loaded.summary()) == str(res.summary())
    pd.testing.assert_frame_equal(loaded.instances(data), res.instances())
    if not remove_data:
        assert_allclose(loaded.model.fit(n_starts=1).params, res.params)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stages": None, "sensitivity": "estimate"}, "sensitivity can be estimated only where"),
        ({"stages": [Stage("blank")], "specificity": "estimate"}, "more than once"),
        (
            {"sensitivity": 1, "specificity": 1},
            r"'(result|retest)' of (a row of )?pool \d+ is imposs",
        ),
        ({"stages": [Stage("retest", "z")]}, "conflicting values of stages"),
        ({"stages": [Stage("retest", "blank")]}, "a result but no pool id"),
        ({"stages": [Stage("id")]}, "'id' holds 2, 3"),
        ({"stages": [Stage("retest"), Stage("retest")]}, "twice"),
        ({"stages": [Stage("result", "pool")]}, "twice"),
        ({"stages": [Stage("retest", sensitivity=95)]}, "is 95"),
        ({"stages": [Stage("retest", sensitivity="blank")]}, "sensitivity is missing"),
        ({"stages": [Stage("retest", None, 0.3, 0.6)]}, "no better than chance"),
        ({"stages": [Stage("retst")]}, "no column 'retst'"),
    ],
)
def test_bad_stages_are_named(dorfman, options, message):
    with pytest.raises(ValueError, match=message):
        retested(dorfman.assign(blank=np.nan), **options)


def test_a_positive_retest_in_a_cleared_pool_is_named():
    data = pd.DataFrame({"pool": list("aabbcc"), "y": [1, 1, 0, 0, 0, 0], "r": [1, 0, 0, 0, 0, 1]})
    with pytest.raises(ValueError, match="positive 'r' of a row of pool 'c' is impossible"):
        model_of("y ~ 1", data, bags="pool", stages=[Stage("r")])


def test_a_layout_too_wide_is_refused_before_memory_is_taken():
    well = np.arange(40 * 40)
    data = pd.DataFrame({"row": well // 40, "col": well % 40})
    data = data.assign(result=data["col"] < 2, across=data["row"] < 2)
    tracemalloc.start()
    with pytest.raises(ValueError, match=r"pool 0 keep 41 tests open.*memory"):
        retested(data, "result ~ 1", bags="col", stages=[Stage("across", "row")])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6


def test_what_stages_cannot_have_is_refused(dorfman):
    options = {"bags": "pool", "stages": [Stage("retest")]}
    with pytest.raises(ValueError, match="NoisyOr"):
        MILogit.from_formula("result ~ x", dorfman, pooling=Aggregate(), **options)
    with pytest.raises(ValueError, match="Binomial"):
        MIGLM.from_formula("result ~ x", dorfman, **options)
    with pytest.raises(TypeError, match="Stage"):
        retested(dorfman, stages=["retest"])
    with pytest.raises(NotImplementedError, match="Random intercepts"):
        retested(dorfman.assign(site=dorfman["pool"] // 20), "result ~ x + (1 | site)")
    frame = pytest.importorskip("dask.dataframe").from_pandas(dorfman, npartitions=2)
    with pytest.raises(NotImplementedError, match="Dask"):
        retested(frame)
    res = retested(dorfman).fit(n_starts=1)
    tasks = [res.pred_table, res.calibration_test, res.resid_quantile, res.get_influence]
    tasks += [res.model.fit_reference, lambda: res.resid_pearson, lambda: res.instances(frame)]
    tasks += [lambda: res.bootstrap(5, "parametric"), lambda: res.model.information(res.params)]
    tasks += [lambda: res.model.fit(firth=True), lambda: res.model.fit(information="expected")]
    tasks += [lambda: res.score_test("x = 0"), lambda: res.conf_int(method="score")]
    for task in tasks:
        with pytest.raises((NotImplementedError, ValueError), match=r"stages|unit|independent"):
            task()


def test_inference_widens_only_where_retests_leave_people_in_doubt(dorfman):
    dorfman["noise"] = np.random.default_rng(0).normal(size=len(dorfman))
    assert retested(dorfman, "result ~ noise").fit().inference == "wald"
    few = dorfman.assign(retest=dorfman["retest"].where(dorfman["pool"] < 20))
    res = retested(few, "result ~ noise").fit()
    assert res.inference == "widened"
    assert np.ptp(res.conf_int().loc["noise"]) > np.ptp(res.conf_int(method="wald").loc["noise"])


def test_an_assay_estimated_at_one_has_a_lower_bound(dorfman):
    dorfman["result"] = dorfman.groupby("pool")["truth"].transform("max")
    dorfman["retest"] = dorfman["truth"].where(dorfman["result"] == 1)
    res = retested(dorfman, "result ~ x", sensitivity="estimate").fit(n_starts=1)
    lower, upper = res.conf_int().loc["sensitivity"]
    assert 0.9 < lower < res.params["sensitivity"] <= upper < 1
    at_bound = retested(dorfman, "result ~ x", sensitivity=lower).fit(n_starts=1)
    assert_allclose(2 * (res.llf - at_bound.llf), 3.841459, rtol=1e-3)
    res.remove_data()
    assert "profile likelihood" in " ".join(str(res.summary()).split())


def test_resampled_tests_and_other_checks_do_not_use_the_first_stage_alone(dorfman):
    res = retested(dorfman[dorfman["id"] % 7 > 0]).fit(n_starts=1)
    for task in (lambda: res.permutation_test(nrep=5), lambda: res.lr_test("x = 0", nrep=5)):
        with pytest.raises(NotImplementedError, match=r"stages|unit"):
            task()
