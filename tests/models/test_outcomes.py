"""Numbers, ordered classes and survival times, against statsmodels and literal likelihoods."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from statsmodels.miscmodels.ordinal_model import OrderedModel

from milr_stats import MIGLM, Aggregate, MILogit, MIOrderedModel, MIPHReg, NoisyOr, Softmax

F, L = sm.families, sm.families.links
# statsmodels doubts the inverse link, which is its own default for a Gamma response.
pytestmark = pytest.mark.filterwarnings("ignore::statsmodels.tools.sm_exceptions.DomainWarning")


def frame(n_bags=150, largest=1):
    rng = np.random.default_rng(3)
    bag = np.arange(n_bags).repeat(rng.integers(1, largest + 1, n_bags))
    x, z, shift = rng.standard_normal((3, len(bag)))
    drive = np.log(np.bincount(bag, np.exp(2 * x - z)) / np.bincount(bag)) / 2
    bags = {
        "y": 3 + drive + rng.normal(0, 0.5, n_bags),
        "size": rng.gamma(10, np.exp(drive / 8) / 10),
        "n": rng.poisson(np.exp(1 + drive / 2)),
        "hit": 1 * (drive + rng.normal(size=n_bags) > 0),
        "grade": np.digitize(2 * drive + rng.logistic(size=n_bags), [-1, 0.5, 2]),
        "days": np.ceil(8 * rng.exponential(np.exp(-drive))),
        "died": 1 * (rng.random(n_bags) < 0.75),
        "arm": np.array(["b", "a", "c"])[np.arange(n_bags) % 3],
        "site": np.arange(n_bags) % 25,
        "w": rng.integers(1, 4, n_bags),
    }
    rows = {"bag": bag, "x": x + 4, "z": z, "shift": shift / 20, "t": np.exp(shift / 5)}
    return pd.DataFrame(rows | {name: values[bag] for name, values in bags.items()})


SINGLE, SEVERAL = frame(), frame(120, 5)


def agree(ours, theirs, *names, rtol=1e-6):
    for name in names:
        assert_allclose(getattr(ours, name), getattr(theirs, name), rtol, 1e-8, err_msg=name)


GLMS = {
    "gaussian": ("y", F.Gaussian),
    "gaussian log": ("size", lambda: F.Gaussian(L.Log())),
    "poisson": ("n", F.Poisson),
    "poisson root": ("n", lambda: F.Poisson(L.Sqrt())),
    "negative binomial": ("n", lambda: F.NegativeBinomial(alpha=0.3)),
    "gamma": ("size", F.Gamma),
    "gamma log": ("size", lambda: F.Gamma(L.Log())),
    "inverse gaussian": ("size", lambda: F.InverseGaussian(L.Log())),
    "logit": ("hit", F.Binomial),
    "probit": ("hit", lambda: F.Binomial(L.Probit())),
    "cloglog": ("hit", lambda: F.Binomial(L.CLogLog())),
}


@pytest.mark.parametrize("name", GLMS)
@pytest.mark.parametrize("loaded", [False, True])
def test_single_instances_give_glm(name, loaded):
    response, family = GLMS[name][0], GLMS[name][1]()
    columns = {"offset": "shift", "freq_weights": "w"} if loaded else {}
    columns |= {"exposure": "t"} if loaded and type(family.link) is L.Log else {}
    formula, values = f"{response} ~ x + z", {k: SINGLE[v] for k, v in columns.items()}
    model = MIGLM.from_formula(formula, SINGLE, bags="bag", family=family, **columns)
    ours = model.fit(cov_type="nonrobust")
    theirs = smf.glm(formula, SINGLE, family=family, **values).fit(
        tol=1e-13, tol_criterion="params"
    )
    agree(ours, theirs, "params", "bse", "pvalues", "scale", "llf", "aic", "df_resid", "df_model")
    agree(ours, theirs, "deviance", "null_deviance", "pearson_chi2")
    assert_allclose(ours.conf_int(), theirs.conf_int(), 1e-6, 1e-7)
    for name in ("mu", "resid_response", "resid_pearson", "resid_deviance"):
        assert_allclose(getattr(ours, name), getattr(theirs, name), 1e-6, 1e-7, err_msg=name)
    assert_allclose(ours.model.fit_reference().params, theirs.params, 1e-3, 1e-4)
    if not loaded:
        agree(ours.get_prediction(), theirs.get_prediction(), "predicted", "se")
        influence = theirs.get_influence(observed=False)
        assert_allclose(ours.get_influence().hat_matrix_diag, influence.hat_matrix_diag, 1e-6)


@pytest.mark.parametrize("name", ["gaussian", "poisson", "gamma log", "probit"])
@pytest.mark.parametrize("cov_type", ["HC0", "cluster"])
def test_robust_errors_are_glms(name, cov_type):
    formula, family = f"{GLMS[name][0]} ~ x + z", GLMS[name][1]()
    options = {"cov_type": cov_type}
    options |= {"cov_kwds": {"groups": SINGLE["site"]}} if cov_type == "cluster" else {}
    model = MIGLM.from_formula(formula, SINGLE, bags="bag", family=family)
    theirs = smf.glm(formula, SINGLE, family=family).fit(tol=1e-13, **options)
    options["cov_type"] = cov_type.replace("cluster", "CR1")
    agree(model.fit(information="observed", **options), theirs, "bse")


def test_a_gaussian_fit_is_ols():
    model = MIGLM.from_formula("y ~ x + z", SINGLE, bags="bag")
    ours, theirs = model.fit(use_t=True), smf.ols("y ~ x + z", SINGLE).fit()
    null = smf.ols("y ~ 1", SINGLE).fit()
    agree(ours, theirs, "params", "bse", "pvalues", "llf", "aic", "bic")
    assert_allclose([ours.prsquared, ours.pseudo_rsquared()], theirs.rsquared)
    assert_allclose([ours.llnull, ours.llr], [null.llf, theirs.compare_lr_test(null)[0]])
    smaller = smf.ols("y ~ x", SINGLE).fit()
    assert_allclose(ours.anova().loc["z", "statistic"], theirs.compare_lr_test(smaller)[0])
    ends = ["obs_ci_lower", "obs_ci_upper"]
    assert_allclose(*(fit.get_prediction().summary_frame(0.1)[ends] for fit in (ours, theirs)))
    lasso = smf.glm("y ~ x + z", SINGLE).fit_regularized(
        alpha=[0, 0.1, 0], cnvrg_tol=1e-12, maxiter=5000
    )
    ours = model.fit_regularized(0.1, standardize=False, unpenalized=["z"])
    assert_allclose(ours.params, lasso.params, atol=1e-3)


@pytest.mark.parametrize("name", ["poisson", "negative binomial", "gamma log", "inverse gaussian"])
def test_an_interval_for_a_new_observation_is_the_familys_own_when_the_mean_is_sure(name):
    response, family = GLMS[name][0], GLMS[name][1]()
    data = SINGLE.assign(w=10**7)
    res = MIGLM.from_formula(
        f"{response} ~ x", data, bags="bag", family=family, freq_weights="w"
    ).fit(cov_type="nonrobust")
    own = family.get_distribution(res.mu.to_numpy()[:, None], res.scale).ppf([0.025, 0.975])
    assert_allclose(res.get_prediction().conf_int(obs=True), own, 1e-6)


@pytest.mark.parametrize("distr", ["logit", "probit"])
def test_single_instances_give_the_ordered_model(distr):
    options = {"bags": "bag", "distr": distr, "offset": "shift", "freq_weights": "w"}
    model = MIOrderedModel.from_formula("grade ~ x + z", SINGLE, **options)
    ours, copies = model.fit(), SINGLE.loc[SINGLE.index.repeat(SINGLE["w"])]
    theirs = OrderedModel(copies["grade"], copies[["x", "z"]], copies["shift"], distr)
    theirs = theirs.fit(theirs.fit(method="bfgs", disp=False).params, method="newton", disp=False)
    assert list(ours.params.index) == list(theirs.params.index)
    agree(ours, theirs, "params", "llf", "aic", "bic", "df_model")
    # Its Hessian is by finite differences.
    agree(ours, theirs, "bse", rtol=1e-5)
    cuts = theirs.model.transform_threshold_params(theirs.params)
    assert_allclose(ours.thresholds, cuts[1:-1], 1e-6)
    for which in ("prob", "cumprob", "linpred"):
        expected = theirs.predict(which=which)
        assert_allclose(ours.predict(which=which).loc[copies["bag"]], expected, 1e-6, 1e-8)
    assert_allclose(ours.resid_prob.loc[copies["bag"]], theirs.resid_prob, atol=1e-6)
    assert_allclose(ours.pred_table(), theirs.pred_table().iloc[:-1, :-1])
    assert_allclose(model.fit_reference().params, ours.params, 1e-4)


def test_the_ordered_null_model_and_sandwich_are_statsmodels():
    ours = MIOrderedModel.from_formula("grade ~ x + z", SINGLE, bags="bag").fit(cov_type="HC0")
    theirs = OrderedModel(SINGLE["grade"], SINGLE[["x", "z"]], distr="logit")
    theirs = theirs.fit(ours.params, method="newton", cov_type="HC0", disp=False)
    agree(ours, theirs, "params", "llnull", "llr", "prsquared")
    agree(ours, theirs, "bse", rtol=1e-5)


@pytest.mark.parametrize("ties", ["breslow", "efron"])
@pytest.mark.parametrize("loaded", [False, True])
def test_single_instances_give_phreg(ties, loaded):
    columns = {"strata": "arm", "offset": "shift"} if loaded else {}
    weights = {"freq_weights": "w"} if loaded else {}
    options = {"bags": "bag", "status": "died", "ties": ties, **columns, **weights}
    model = MIPHReg.from_formula("days ~ x + z", SINGLE, **options)
    ours, copies = model.fit(), SINGLE.loc[SINGLE.index.repeat(SINGLE["w"] if loaded else 1)]
    values = {name: copies[column].to_numpy() for name, column in columns.items()}
    theirs = sm.PHReg(copies["days"], copies[["x", "z"]], copies["died"], ties=ties, **values).fit()
    agree(ours, theirs, "params", "bse", "pvalues", "llf")
    assert_allclose(ours.llnull, theirs.model.loglike(np.zeros(2)))
    assert_allclose(ours.hazard_ratios().iloc[:, 1:3], np.exp(theirs.conf_int()), 1e-6)
    assert_allclose(ours.predict().loc[copies["bag"]], theirs.predict().predicted_values, 1e-6)
    expected = theirs.predict(pred_type="hr").predicted_values
    assert_allclose(ours.predict(pred_type="hr").loc[copies["bag"]], expected, 1e-6)
    assert_allclose(
        ours.get_prediction().se.loc[copies["bag"]], theirs.predict().standard_errors, 1e-6
    )
    assert_allclose(model.fit_reference().params, ours.params, 1e-6)
    assert abs(ours.martingale_residuals.loc[copies["bag"]].sum()) < 1e-8
    if ties == "breslow":
        pairs = zip(ours.baseline_cumulative_hazard, theirs.baseline_cumulative_hazard, strict=True)
        for own, expected in pairs:
            assert_allclose(own[0], expected[0])
            # PHReg leaves out each time's own failures.
            assert_allclose(np.array(own)[1:, :-1], np.array(expected)[1:, 1:], 1e-6)


def test_clustered_cox_errors_are_phregs_times_the_small_sample_factor():
    data = SINGLE.assign(days=SINGLE["days"] + SINGLE["shift"])
    model = MIPHReg.from_formula("days ~ x + z", data, bags="bag", status="died")
    ours = model.fit(cov_type="CR1", cov_kwds={"groups": "site"})
    theirs = sm.PHReg(data["days"], data[["x", "z"]], data["died"]).fit(groups=data["site"])
    assert_allclose(ours.cov_params(), theirs.cov_params() * 25 / 24 * 149 / 148, 1e-6)


def pooled(params, p, normalize, unit=1.0):
    linear = SEVERAL[["x", "z"]].to_numpy() @ params[:2] + SEVERAL["shift"].to_numpy()
    members = SEVERAL["bag"].to_numpy() == np.arange(120)[:, None]
    weights = members / (members.sum(axis=1, keepdims=True) if normalize else 1)
    return unit * np.log(weights @ np.exp(p * linear / unit)) / p


BAGS = SEVERAL.groupby("bag").first()


def literal_gaussian(s, rest):
    return -60 * (np.log(2 * np.pi * np.mean((BAGS["y"].to_numpy() - s - rest[0]) ** 2)) + 1)


def literal_poisson(s, rest):
    return stats.poisson.logpmf(BAGS["n"], np.exp(s + rest[0])).sum()


def literal_ordered(s, rest):
    cuts, y = np.r_[-np.inf, np.cumsum([rest[0], *np.exp(rest[1:3])]), np.inf], BAGS["grade"]
    return np.log(special.expit(cuts[y + 1] - s) - special.expit(cuts[y] - s)).sum()


def literal_cox(s, rest):
    days, died, arm = (np.asarray(BAGS[name]) for name in ("days", "died", "arm"))
    at_risk = (days >= days[:, None]) & (arm == arm[:, None])
    return died @ (s - np.log(at_risk @ np.exp(s)))


@pytest.mark.parametrize("p", [3, "estimate"])
@pytest.mark.parametrize(
    ("kind", "response", "options", "literal"),
    [
        (MIGLM, "y", {}, literal_gaussian),
        (MIGLM, "n", {"family": F.Poisson()}, literal_poisson),
        (MIOrderedModel, "grade", {}, literal_ordered),
        (MIPHReg, "days", {"status": "died", "strata": "arm", "ties": "breslow"}, literal_cox),
    ],
)
def test_bags_give_the_maximum_of_a_literal_likelihood(kind, response, options, literal, p):
    res = kind.from_formula(
        f"{response} ~ x + z", SEVERAL, bags="bag", offset="shift", pooling=Aggregate(p), **options
    ).fit(n_starts=1, inference="wald")
    params = res.params[["x", "z", *res.params.index.drop(["x", "z"])]]
    unit, free = BAGS["y"].std(ddof=0) if response == "y" else 1, p == "estimate"

    def loss(values):
        return -literal(pooled(values, values[-1] if free else p, free, unit), values[2:])

    assert_allclose(-loss(params.to_numpy()), res.llf, 1e-10)
    found = optimize.minimize(loss, 0.9 * params.to_numpy(), jac="3-point", tol=1e-7)
    assert_allclose(params, found.x, 1e-5, 1e-6)


@pytest.mark.parametrize(
    ("p", "unit", "origin"), [(5, 1e-6, 0), (5, 1e9, 0), ("estimate", 1e9, 0), ("estimate", 1, 1e6)]
)
def test_a_gaussian_fit_does_not_depend_on_the_units(p, unit, origin):
    plain, scaled = (
        MIGLM.from_formula("y ~ x + z + shift", data, bags="bag", pooling=Aggregate(p))
        for data in (SEVERAL, SEVERAL.assign(y=unit * SEVERAL["y"] + origin))
    )
    one, other = plain.fit(n_starts=1), scaled.fit(n_starts=1)
    assert other.converged
    assert_allclose(other.params[1:4], unit * one.params[1:4], 1e-6)
    assert_allclose(other.tvalues[1:], one.tvalues[1:], 1e-6)
    assert_allclose([other.prsquared, other.llr], [one.prsquared, one.llr], 1e-6)
    assert_allclose(other.deviance, unit**2 * one.deviance, 1e-6)
    for options in ({"alpha": "cv"}, {"alpha": "bic"}, {"alpha": "cv", "L1_wt": 0}):
        one, other = (m.fit_regularized(n_folds=2, n_alphas=4, **options) for m in (plain, scaled))
        assert_allclose((other.predict() - origin) / unit, one.predict(), 1e-5)


def spoilt(column, value, rows=None):
    data = SEVERAL.astype({column: object if isinstance(value, str) else float})
    data.loc[data["bag"] == 7 if rows is None else rows, column] = value
    return data


LAST = SEVERAL.index == SEVERAL.index[SEVERAL["bag"].duplicated()][0]
COX = {"status": "died"}


@pytest.mark.parametrize(
    ("kind", "response", "data", "options", "message"),
    [
        (MIGLM, "n", spoilt("n", -1), {"family": F.Poisson()}, "-1 in bag 7"),
        (MIGLM, "size", spoilt("size", 0), {"family": F.Gamma()}, "0 in bag 7"),
        (MIGLM, "y", spoilt("y", np.inf), {}, "infinite in bag 7"),
        (MIGLM, "y", spoilt("y", 9, LAST), {}, f"[Bb]ags? {SEVERAL['bag'][LAST].item()}"),
        (MIGLM, "y", SEVERAL.assign(y=2.5), {}, "needs it to vary"),
        (MIGLM, "arm", SEVERAL, {}, "arm"),
        (MIGLM, "y", SEVERAL, {"pooling": NoisyOr()}, "probabilities"),
        (MIGLM, "y", SEVERAL, {"exposure": "t"}, "log or cloglog link"),
        (MIGLM, "y", SEVERAL, {"sensitivity": 0.9}, "binary models only"),
        (MIGLM, "y", SEVERAL, {"family": F.Tweedie()}, "family must be"),
        (MIGLM, "y", SEVERAL, {"family": F.Poisson}, "an instance"),
        (MIGLM, "n", spoilt("t", 0), {"family": F.Poisson(), "exposure": "t"}, "0 in bag 7"),
        (MIOrderedModel, "arm", SEVERAL, {}, "no stated order"),
        (MIOrderedModel, "grade", SEVERAL, {"pooling": Softmax(1)}, "probabilities"),
        (MIPHReg, "days", spoilt("days", -1), COX, "-1 in bag 7"),
        (MIPHReg, "days", spoilt("died", 2), COX, "status is 2 in bag 7"),
        (MIPHReg, "days", SEVERAL.assign(died=0), COX, "no events"),
        (MIPHReg, "days", spoilt("arm", "d", LAST), {"strata": "arm"}, "strata"),
        (MIPHReg, "days", SEVERAL, {"pooling": NoisyOr()}, "probabilities"),
        (MILogit, "y", SEVERAL, {}, "MIGLM"),
        (MIGLM, "y", SINGLE, {"pooling": Aggregate("estimate")}, "nothing to pool"),
    ],
)
def test_bad_outcomes_and_combinations_are_named(kind, response, data, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        kind.from_formula(f"{response} ~ x", data, bags="bag", **options)
