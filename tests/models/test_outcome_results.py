"""What the results of numbers, ordered classes and survival times offer, and their scores."""

import io

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from models.test_outcomes import SEVERAL, SINGLE
from numpy.testing import assert_allclose
from sklearn.metrics import cohen_kappa_score

import milr_stats
from milr_stats import MIGLM, Geometric, MIOrderedModel, MIPHReg, compare, cross_validate
from milr_stats.fitting.tuning.concordance import concordance
from milr_stats.likelihood.families import Outcome

QUICK = {"n_starts": 1, "inference": "wald"}
MODELS = {
    "gaussian": (MIGLM, "y", {}),
    "poisson": (MIGLM, "n", {"family": sm.families.Poisson(), "exposure": "t"}),
    "ordered": (MIOrderedModel, "grade", {}),
    "cox": (MIPHReg, "days", {"status": "died", "strata": "arm", "ties": "breslow"}),
}
BAGS = SEVERAL.groupby("bag").first()


def model(name, data=SEVERAL, **more):
    kind, response, options = MODELS[name]
    return kind.from_formula(f"{response} ~ x + z", data, bags="bag", **options | more)


def reloaded(res, **options):
    res.save(file := io.BytesIO(), **options)
    return milr_stats.load(io.BytesIO(file.getvalue()))


@pytest.fixture(scope="module")
def cox():
    return model("cox").fit(**QUICK)


@pytest.mark.parametrize("name", MODELS)
def test_summaries_and_predictions_outlive_the_rows(name):
    for res in (model(name).fit(**QUICK), model(name).fit_regularized(0.01, unpenalized=["z"])):
        bare = reloaded(res, remove_data=True)
        assert type(bare) is type(res)
        assert str(bare.summary()) == str(res.summary())
        assert_allclose(bare.predict(SEVERAL), res.fittedvalues)
    facts = {"gaussian": "Scale", "poisson": "Deviance", "ordered": "thresholds", "cox": "Events"}
    assert facts[name] in str(bare.summary())


@pytest.mark.parametrize("name", MODELS)
def test_the_reference_is_the_geometric_fit(name):
    means = model(name, pooling=Geometric(), offset="shift", freq_weights="w")
    table = compare(reloaded(means.fit_reference()), means.fit())
    assert table["converged"].all()
    assert_allclose(*table[["llf", "n_params", "aic", "bic"]].to_numpy(), 1e-8)


def test_ratios_are_offered_under_their_own_link_only():
    counts, numbers = (model(name).fit(**QUICK) for name in ("poisson", "gaussian"))
    assert_allclose(counts.rate_ratios()["rate_ratio"], np.exp(counts.params))
    for refused in (counts.odds_ratios, counts.hazard_ratios, numbers.rate_ratios):
        with pytest.raises(NotImplementedError, match=r"link|log odds"):
            refused()
    with pytest.raises(NotImplementedError, match="units"):
        numbers.pseudo_rsquared("mcf")


def test_survival_is_breslows_estimate_in_each_stratum(cox):
    risks, times = np.exp(cox.predict()), [0, 2, 2.5, 10, 1e6]
    expected = np.empty((len(times), len(BAGS)))
    for _, own in BAGS.groupby("arm"):
        failures = own["days"][own["died"] == 1].to_numpy()
        jumps = np.array([1 / risks[own.index][own["days"] >= day].sum() for day in failures])
        hazards = [jumps[failures <= time].sum() for time in times]
        expected[:, own.index] = np.exp(-np.outer(hazards, risks[own.index]))
    assert_allclose(cox.survival_function(times=times), expected)
    # New data that have some of the strata only, in another order, and no outcome.
    new = SEVERAL[SEVERAL["arm"] != "b"].drop(columns=["days", "died"])[::-1]
    bare, ids = reloaded(cox, remove_data=True), new["bag"].unique()
    assert_allclose(bare.survival_function(new, times), expected[:, ids])
    assert_allclose(bare.predict(new, pred_type="surv", endog=10), expected[3, ids])
    spent = BAGS["died"] - cox.martingale_residuals
    assert_allclose(cox.predict(which="cumhaz"), spent, atol=1e-12)
    assert_allclose(
        bare.predict(SEVERAL[::-1], which="cumhaz", endog=BAGS["days"])[::-1], spent, atol=1e-12
    )
    assert_allclose(
        bare.baseline_cumulative_hazard_function["b"](10) * risks[0], -np.log(expected[3, 0])
    )


def test_survival_and_effects_do_not_depend_on_the_covariates_origin(cox):
    far = model("cox", SEVERAL.assign(x=SEVERAL["x"] + 2000)).fit(**QUICK)
    assert_allclose(far.survival_function(), cox.survival_function(), 1e-6, 1e-12)
    assert_allclose(far.get_margeff().margeff, cox.params, 1e-6)
    assert_allclose(far.get_margeff().margeff_se, cox.bse, 1e-5)


def test_survival_needs_a_known_stratum_and_a_time(cox):
    for new, options, message in (
        (SEVERAL.drop(columns="arm"), {"endog": 3}, "pass strata="),
        (SEVERAL.assign(arm="d"), {"endog": 3}, "Bag 0 is in the stratum 'd'"),
        (SEVERAL, {}, "pass endog="),
        (SEVERAL, {"endog": SEVERAL["days"]}, "one for each of the 120 bags"),
        (SEVERAL, {"endog": -1}, "negative"),
    ):
        with pytest.raises(ValueError, match=message):
            cox.predict(new, which="surv", **options)
    holed = SEVERAL.assign(x=SEVERAL["x"].mask(SEVERAL["bag"] == 2))
    holed["arm"] = holed["arm"].mask(holed["bag"] == 4)
    assert list(np.flatnonzero(cox.survival_function(holed).isna().all())) == [2, 4]


@pytest.mark.parametrize("seed", range(5))
def test_concordance_counts_every_comparable_pair(seed):
    times, risks, strata, weights, died = np.random.default_rng(seed).integers(
        0, [[15], [6], [1 + seed], [4], [2]], (5, 80)
    )
    later = (times > times[:, None]) | ((times == times[:, None]) & (died == 0))
    pairs = later * (strata == strata[:, None]) * np.outer(weights * died, weights)
    expected = np.average((1 + np.sign(risks[:, None] - risks)) / 2, weights=pairs)
    outcome = Outcome(1.0 * times, 1.0 * weights, {"status": 1.0 * died, "strata": strata})
    assert_allclose(concordance(1.0 * risks, outcome), expected)


FOLDS = SINGLE["bag"] // 50
SPLITS = [(SINGLE[fold != FOLDS], SINGLE[fold == FOLDS]) for fold in range(3)]


def test_numbers_are_cross_validated_as_with_glm():
    family = sm.families.Poisson()
    means = pd.concat(
        smf.glm("n ~ x + z", train, exposure=train["t"], family=family)
        .fit()
        .predict(test, exposure=test["t"])
        for train, test in SPLITS
    )
    found, errors = cross_validate(model("poisson", SINGLE), folds=FOLDS), SINGLE["n"] - means
    assert_allclose(found.predictions["predicted"], means, 1e-6)
    squared, deviance = np.mean(errors**2), family.deviance(SINGLE["n"], means) / 150
    expected = [squared**0.5, errors.abs().mean(), 1 - squared / SINGLE["n"].var(ddof=0), deviance]
    assert_allclose(found.scores.loc[0, ["rmse", "mae", "r2", "deviance"]], expected, 1e-6)


def test_ordered_classes_are_scored_by_how_far_off_they_are():
    found = cross_validate(model("ordered", SINGLE), folds=FOLDS)
    table, labels = found.predictions, SINGLE["grade"].to_numpy()
    below = table.filter(like="prob").cumsum(axis=1).to_numpy()
    expected = [
        np.abs((below >= 0.5).argmax(axis=1) - labels).mean(),
        cohen_kappa_score(labels, table["predicted"], weights="quadratic"),
        ((below - (labels[:, None] <= np.arange(4))) ** 2).sum(axis=1).mean() / 3,
    ]
    assert_allclose(found.scores.loc[0, ["mae", "kappa", "rps"]], expected)


def test_survival_is_cross_validated_by_the_partial_likelihood():
    def phreg(data):
        return sm.PHReg(data["days"], data[["x", "z"]], data["died"], strata=data["bag"] % 3)

    fits = [phreg(train).fit() for train, _ in SPLITS]
    loss = sum(fit.llf - phreg(SINGLE).loglike(fit.params) for fit in fits) / 150
    risks = np.concatenate(
        [test[["x", "z"]] @ fit.params for fit, (_, test) in zip(fits, SPLITS, strict=True)]
    )
    found = cross_validate(model("cox", SINGLE), folds=FOLDS)
    assert_allclose(found.predictions["predicted"], risks, 1e-6)
    columns = {
        "status": SINGLE["died"].to_numpy(),
        "strata": (3 * FOLDS + SINGLE["bag"] % 3).to_numpy(),
    }
    within = concordance(risks, Outcome(SINGLE["days"].to_numpy(), np.ones(150), columns))
    assert_allclose(found.scores.loc[0], [within, loss], 1e-6)


def test_the_ordered_calibration_test_has_the_mean_of_its_degrees_of_freedom():
    rng, tests = np.random.default_rng(0), []
    for _ in range(25):
        x = rng.standard_normal((300, 1))
        grades = np.digitize(x[:, 0] + rng.logistic(size=300), np.linspace(-1.5, 1.5, 6))
        tests.append(MIOrderedModel(grades, x, None).fit(**QUICK).calibration_test(3))
    # The multinomial model's count would be 6.
    assert abs(np.mean([test.statistic for test in tests]) - tests[0].df) < 2


@pytest.mark.parametrize("name", MODELS)
def test_dask_gives_the_fit_in_memory(name):
    dd = pytest.importorskip("dask.dataframe")
    remote = dd.from_pandas(SEVERAL, npartitions=2)
    if name == "cox":
        with pytest.raises(NotImplementedError, match="still at risk"):
            model(name, remote)
        return
    ours, local = (model(name, data).fit(cov_type="HC1", **QUICK) for data in (remote, SEVERAL))
    for fact in ("params", "bse", "llf", "llnull", "prsquared", "scale"):
        assert_allclose(getattr(ours, fact), getattr(local, fact), 1e-6, err_msg=fact)
    assert_allclose(ours.predict().compute().sort_index(), local.predict(), 1e-6)
    assert str(ours.summary()) == str(local.summary())
