"""Outcomes, weights and groups as they come: the right number, or the remedy that applies."""

import json
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from statsmodels.genmod.families import varfuncs
from statsmodels.tools.sm_exceptions import ConvergenceWarning, ValueWarning

from milr_stats import MIGLM, Geometric, MILogit, MIOrderedModel, MIPHReg, compare, datasets
from milr_stats.fitting import jackknife
from milr_stats.fitting.solvers import newton
from milr_stats.likelihood.engine.likelihood import Likelihood

F, L = sm.families, sm.families.links
FOLDER = Path(__file__).parents[1] / "reference" / "outcomes"
ROWS, R = pd.read_csv(FOLDER / "rows.csv"), json.loads((FOLDER / "expected.json").read_text())
DESIGN = {"groups": "unit", "strata": "stratum"}


def alone(kind, formula, data=ROWS, **keywords):
    return kind.from_formula(formula, data, bags=None, **keywords)


def cox(formula="time ~ x + z", data=ROWS, **keywords):
    return alone(MIPHReg, formula, data, **{"status": "died"} | keywords)


def agree(ours, theirs, *names, rtol=1e-6):
    for name in names:
        assert_allclose(getattr(ours, name), getattr(theirs, name), rtol, 1e-8, err_msg=name)


def text_of(results):
    return " ".join(str(results.summary()).split())


@pytest.mark.filterwarnings("ignore::statsmodels.tools.sm_exceptions.DomainWarning")
@pytest.mark.parametrize(
    "family", [F.Gamma, F.InverseGaussian, lambda: F.Gamma(L.Identity())], ids=range(3)
)
def test_a_measurement_is_free_of_its_units_under_any_link(family):
    data = datasets.make_bags(100, bag_size=5)
    noise = np.random.default_rng(3).gamma(25, 1 / 25, 100)[data["bag"]]
    data["y"] = noise / (1 + data.groupby("bag")["x1"].transform("max") / 4)
    one, large = (
        MIGLM.from_formula(f"I({unit} * y) ~ x1", data, bags="bag", family=family()).fit()
        for unit in (1, 1000)
    )
    assert_allclose(large.fittedvalues, 1000 * one.fittedvalues, rtol=1e-6)
    assert_allclose(large.tvalues, one.tvalues, rtol=1e-5)
    assert_allclose(one.fittedvalues.mean(), data["y"].mean(), rtol=0.02)


@pytest.mark.parametrize("kind", [F.Poisson, F.Gamma, F.Gaussian, F.Binomial])
def test_a_replaced_variance_is_refused(kind):
    family = kind()
    family.variance = varfuncs.Power(1.5)
    with pytest.raises(ValueError, match="variance is not that of a new"):
        alone(MIGLM, "z ~ x", family=family)


def test_a_domain_is_that_of_r_and_counts_only_its_own_bags():
    res = alone(MIGLM, "y ~ x", sampling_weights=ROWS["w"] * ROWS["domain"]).fit(cov_kwds=DESIGN)
    assert_allclose([res.params, res.bse], [R["domain"]["params"], R["domain"]["bse"]], rtol=1e-7)
    assert res.df_resid_inference == R["domain"]["degf"]
    inside = alone(MIGLM, "y ~ x", ROWS[ROWS["domain"] == 1], sampling_weights="w").fit()
    agree(res, inside, "nobs", "df_resid", "scale", "llf", "llnull")


@pytest.mark.parametrize("keywords", [{}, {"groups": "unit"}])
def test_a_domain_is_the_same_on_dask(keywords):
    data = ROWS.assign(w=ROWS["w"] * ROWS["domain"])
    here, there = (
        alone(MIGLM, "y ~ x", rows, sampling_weights="w").fit(cov_kwds=keywords)
        for rows in (data, dd.from_pandas(data, npartitions=2))
    )
    agree(here, there, "bse", "df_resid_inference", "nobs")


@pytest.mark.parametrize("keywords", [DESIGN, {"groups": "unit"}])
def test_weights_on_one_unit_alone_are_refused(keywords):
    model = alone(MIGLM, "y ~ x", sampling_weights=ROWS["w"] * (ROWS["unit"] == 3))
    with pytest.raises(ValueError, match="Only one sampling unit has any weight"):
        model.fit(cov_kwds=keywords)


@pytest.mark.parametrize("lonely", ["adjust", "certainty"])
def test_lonely_units_are_treated_as_in_r(lonely):
    model, design = alone(MIGLM, "y ~ x", sampling_weights="w"), DESIGN | {"strata": "lone"}
    res, wanted = model.fit(cov_kwds=design | {"lonely": lonely}), R[f"lonely_{lonely}"]
    assert_allclose([res.params, res.bse], [wanted["params"], wanted["bse"]], rtol=1e-7)
    with pytest.raises(ValueError, match=f"only one sampling unit.*'lonely': '{lonely}'"):
        model.fit(cov_kwds=design)
    with pytest.raises(ValueError, match="lonely='remove' is not available"):
        model.fit(cov_kwds=design | {"lonely": "remove"})


@pytest.mark.parametrize("lonely", ["adjust", "certainty"])
def test_the_bootstrap_treats_lonely_units_likewise(lonely):
    data = ROWS.assign(lone=ROWS["unit"].clip(upper=25))
    model = alone(MIGLM, "y ~ x", data, sampling_weights="w")
    res = model.fit(cov_kwds={"groups": "unit", "strata": "lone", "lonely": lonely})
    assert_allclose(res.bootstrap(150, n_jobs=1).bse, res.bse, rtol=0.2)


@pytest.mark.parametrize("weights", [np.arange(400) % 2, 0.5 + 1.5 * (np.arange(400) % 3 == 0)])
def test_efron_takes_no_sampling_weight_for_copies(weights):
    # The second are whole numbers on every bag that failed, once they have a mean of one.
    data = ROWS.assign(w=weights, died=ROWS["died"] * (weights != 0.5)).head(399)
    res = cox(data=data, ties="efron", sampling_weights="w").fit()
    kept = data[data["w"] > 0]
    nudged = kept["w"] * (1 + 1e-9 * np.sin(np.arange(len(kept))))
    agree(res, cox(data=kept, ties="efron", sampling_weights=nudged).fit(), "params", "llf")


def test_efron_refuses_more_failures_than_it_can_hold():
    with pytest.raises(ValueError, match=r"past the limit.*ties='breslow'"):
        cox(ties="efron", freq_weights=1e12)


def test_cox_fits_compare_only_under_the_same_strata():
    data = ROWS.assign(a=np.arange(400) % 2, b=np.arange(400) // 200)
    full = cox(data=data, strata="a").fit()
    renamed = cox("time ~ x", data[::-1], strata=data["a"].map({0: "u", 1: "t"})).fit()
    renamed.remove_data()
    assert len(compare(full, renamed, full.model.fit_reference())) == 3
    for strata in (None, "b"):
        other = cox("time ~ x", data, strata=strata)
        for fit in (other.fit(), other.fit_reference()):
            with pytest.raises(ValueError, match="other strata"):
                compare(full, fit)
        with pytest.raises(ValueError, match="strata differ"):
            full.lr_test(other.fit())


def test_a_random_intercept_costs_a_gaussian_fit_one_parameter():
    plain, mixed = (alone(MIGLM, f"y ~ x{term}").fit() for term in ("", " + (1 | unit)"))
    table = compare(plain, plain.model.fit_reference(), mixed)
    assert table["n_params"].tolist() == [3, 3, 4]
    assert_allclose(table["aic"].iloc[0] - mixed.aic, mixed.lr_test(plain).statistic - 2, atol=1e-5)
    assert_allclose(compare(plain)["aic"], plain.aic)


@pytest.mark.parametrize("terms", ["(1 | village) + (1 | site)", "(1 | site) + (1 | village)"])
def test_sites_numbered_afresh_are_said_to_be_crossed(terms):
    village = np.arange(400) // 40
    data = ROWS.assign(village=village, site=np.arange(400) % (2 + village % 3))
    text = text_of(alone(MIGLM, f"y ~ x + {terms}", data).fit())
    assert "taken as crossed" in text and "site (4" in text and "(1 | village/site)" in text


def test_two_labels_are_both_named_and_neither_is_suggested():
    data = ROWS.assign(result=np.where(ROWS["z"], "Detected", "Not detected"))
    with pytest.raises(ValueError, match=r"'Detected', 'Not detected'.*positive= ") as caught:
        alone(MILogit, "result ~ x", data)
    assert "positive='" not in str(caught.value)


def test_cox_without_covariates_is_the_nelson_aalen_curve():
    res = cox("time ~ 1", ties="breslow").fit(inference="widened")
    at_risk = [(ROWS["time"] >= time).sum() for time in ROWS.loc[ROWS["died"] == 1, "time"]]
    assert_allclose(res.llf, -np.log(at_risk).sum())
    assert_allclose(res.baseline_cumulative_hazard[0][1][-1], np.sum(1 / np.array(at_risk)))
    assert "No. Events" in text_of(res)
    assert (res.get_prediction(ROWS).summary_frame() == 0).all(axis=None)
    full = cox(ties="breslow").fit()
    assert_allclose(full.lr_test(res).statistic, full.llr)


@pytest.mark.parametrize("term", ["", " + (1 | unit)"])
def test_ordered_classes_fit_without_covariates(term):
    data = ROWS.assign(g=np.digitize(ROWS["y"], [-0.5, 0.5]), bag=np.arange(400)).loc[
        [*range(400)] * 2
    ]
    res, full = (
        MIOrderedModel.from_formula(f"g ~ {x}{term}", data, bags="bag").fit() for x in ("1", "x")
    )
    assert_allclose(res.llf, full.llnull, atol=1e-6)
    shares = res.predict().mean()
    assert_allclose(shares.sum() if term else shares, 1 if term else np.bincount(data["g"]) / 800)
    assert np.isfinite(res.get_prediction(data).conf_int()).all(axis=None)
    assert "The thresholds are" in text_of(res)


def test_a_term_that_the_strata_absorb_is_named():
    with pytest.raises(ValueError, match="constant within strata: 'stratum'"):
        cox("time ~ x + stratum", strata="stratum").fit()
    with pytest.raises(ValueError, match=r"'x', 'I\(x \+ stratum\)' are collinear with the strata"):
        cox("time ~ x + z + I(x + stratum)", strata="stratum").fit()


@pytest.mark.parametrize("sign", [1, -1])
def test_a_covariate_far_from_zero_is_named_where_it_matters(sign):
    near, far = cox().fit(), cox("time ~ year + z", ROWS.assign(year=2000 + sign * ROWS["x"])).fit()
    assert_allclose(far.survival_function(), near.survival_function(), atol=1e-9)
    assert "Concordance" in text_of(far)
    for task in (
        lambda: far.baseline_cumulative_hazard,
        lambda: far.baseline_cumulative_hazard_function[0](5),
        lambda: far.predict(which="mean"),
        lambda: far.get_prediction(which="mean").summary_frame(),
    ):
        with pytest.warns(ValueWarning, match="'year' lies near 2000"):
            task()


def test_the_cox_jackknife_takes_a_bounded_number_of_passes(monkeypatch):
    model, passes, reweighted = cox(), [], Likelihood.with_outcome
    options = {"cov_type": "CR3", "cov_kwds": {"groups": np.arange(400) % 300}}
    monkeypatch.setattr(
        Likelihood, "with_outcome", lambda *a, **k: passes.append(1) or reweighted(*a, **k)
    )
    quick = model.fit(**options)
    assert len(passes) == 200
    monkeypatch.setattr(jackknife, "_MOST_PASSES", 300)
    agree(quick, model.fit(**options), "bse", "df_resid_inference", rtol=1e-3)


def test_times_of_zero_are_fitted():
    data = ROWS.assign(time=ROWS["time"] - ROWS["time"].min())
    theirs = smf.phreg("time ~ x + z", data, status=data["died"], ties="efron").fit()
    agree(cox(data=data).fit(), theirs, "params", "bse", "llf")


def test_times_that_differ_by_rounding_are_tied():
    age, exact = 40 + 10 * ROWS["cost"], ROWS.assign(time=ROWS["time"] / 10)
    rough = exact.assign(time=(age + exact["time"]) - age)
    assert rough["time"].nunique() > exact["time"].nunique()
    one, other = (cox(data=data, ties="efron").fit() for data in (exact, rough))
    agree(one, other, "params", "llf", "concordance", rtol=1e-10)
    times = exact["time"].unique()
    assert_allclose(one.survival_function(times=times), other.survival_function(times=times))


def test_very_skewed_times_stay_apart():
    ranks = ROWS["cost"].rank(method="first")
    one, other = (cox(data=ROWS.assign(time=t)).fit() for t in (ranks, np.exp(ranks / 12)))
    agree(one, other, "params", "llf")


@pytest.mark.parametrize(
    "days", [pd.to_timedelta([5], unit="D"), pd.Timedelta(days=5), np.timedelta64(5, "D")]
)
def test_durations_are_no_times_to_predict_at(days):
    res = cox().fit()
    for task in (
        lambda: res.survival_function(times=days),
        lambda: res.predict(which="surv", endog=np.ravel(days)[0]),
        lambda: res.baseline_cumulative_hazard_function[0](days),
    ):
        with pytest.raises(ValueError, match=r"durations.*/ pandas.Timedelta\(days=1\)"):
            task()


@pytest.mark.parametrize(
    ("column", "values", "remedy"),
    [
        ("died", np.where(ROWS["died"], "Dead", "Alive"), "'Alive'.*Map the label of an event"),
        ("died", ROWS["died"].astype("category"), r"\.astype\(float\)"),
        ("time", pd.to_timedelta(ROWS["time"], unit="D"), "durations. Divide"),
        ("entry", pd.to_datetime(ROWS["entry"], unit="D"), "dates. Subtract a start"),
    ],
)
def test_a_column_of_the_wrong_kind_gets_its_own_remedy(column, values, remedy):
    with pytest.raises(ValueError, match=remedy):
        cox(data=ROWS.assign(**{column: values}), entry="entry")


@pytest.mark.parametrize("response", ["I(successes / trials)", "I(1 / (1 + cost))", "successes"])
def test_proportions_and_successes_are_pointed_to_trials(response):
    with pytest.raises(ValueError, match="trials="):
        alone(MIGLM, f"{response} ~ x", family=F.Binomial())


@pytest.mark.parametrize("code", ["[Not Available]", "[Unknown]", "#N/A", "?"])
def test_a_code_for_missing_among_levels_is_doubted(code):
    data = ROWS.assign(stage=np.array(["I", "none", code])[np.arange(400) % 3])
    for formula, keywords in (("time ~ stage", {}), ("time ~ x", {"strata": "stage"})):
        with pytest.warns(ValueWarning, match="looks like a missing value"):
            cox(formula, data, **keywords)
    cox("time ~ stage", data.replace(code, "unknown"))


@pytest.mark.parametrize("sd", [0.5, 1.5])
def test_huge_counts_converge_under_random_intercepts(sd):
    rng = np.random.default_rng(0)
    effects = rng.normal(0, sd, 40)
    data = ROWS.assign(count=rng.poisson(np.exp(12 + 0.3 * ROWS["x"] + effects[ROWS["unit"]])))
    res = alone(MIGLM, "count ~ x + (1 | unit)", data, family=F.Poisson()).fit()
    assert res.converged
    assert_allclose(res.params, [12 + effects.mean(), 0.3, effects.std()], atol=1e-3)
    assert_allclose(res.bse["Intercept"], effects.std() / np.sqrt(40), rtol=1e-3)


def test_counts_whose_rounding_blurs_the_errors_are_named():
    rng = np.random.default_rng(0)
    data = ROWS.assign(count=rng.poisson(np.exp(21 + rng.normal(0, 1.5, 40)[ROWS["unit"]])))
    with pytest.warns(ConvergenceWarning, match="rounding blurs"):
        assert not alone(MIGLM, "count ~ 1 + (1 | unit)", data, family=F.Poisson()).fit().converged


def test_more_iterations_are_advised_only_where_they_ran_out(monkeypatch):
    model = alone(MIGLM, "count ~ x", family=F.Poisson(), pooling=Geometric())
    with pytest.warns(ConvergenceWarning, match="Raise maxiter"):
        model.fit(maxiter=1)
    monkeypatch.setattr(newton, "_line_search", lambda *arguments: None)
    with pytest.warns(ConvergenceWarning, match="More iterations would not help"):
        model.fit()


def test_quantile_residuals_refuse_fractions_of_a_count():
    with pytest.raises(ValueError, match="need whole counts"):
        alone(MIGLM, "cost ~ x", family=F.Poisson()).fit().resid_quantile()
    rates = alone(MIGLM, "I(count / trials) ~ x", family=F.Poisson(), var_weights="trials").fit()
    counts = alone(MIGLM, "count ~ x", family=F.Poisson(), exposure="trials").fit()
    assert_allclose(rates.resid_quantile(), counts.resid_quantile(), atol=1e-6)
