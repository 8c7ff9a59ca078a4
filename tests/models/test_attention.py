"""Attention pooling: against a literal likelihood, and through all that a fit offers."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, sparse, special, stats
from statsmodels.formula.api import ols
from statsmodels.genmod.families import Poisson
from statsmodels.tools.numdiff import approx_fprime

import milr_stats as mi
from milr_stats import MIGLM, Attention, Geometric, MILogit, MIMNLogit, MIOrderedModel, MIPHReg
from milr_stats.fitting.setup import setup_of
from milr_stats.likelihood.engine import blocks
from milr_stats.likelihood.engine.single_precision import SinglePrecision

BY_TYPE = Attention("~ kind + z")
NAMES = ["attention[kind[T.b]]", "attention[z]"]


def pooled(data, slopes, attention):
    scores = np.exp(attention[0] * (data["kind"] == "b") + attention[1] * data["z"]) * data["k"]
    sums = pd.DataFrame(
        {"a": scores, "s": scores * (slopes[0] * data["x"] + slopes[1] * data["age"])}
    )
    sums = sums.groupby(data["bag"]).sum()
    return (sums["s"] / sums["a"]).to_numpy()


def simulate(n_bags=150, attention=(1.5, 0.5), seed=0, slope=2.5):
    rng = np.random.default_rng(seed)
    bag = np.arange(n_bags).repeat(rng.integers(2, 8, n_bags))
    data = pd.DataFrame({"bag": bag, "site": bag % 15, "age": rng.normal(size=n_bags)[bag], "k": 1})
    data = data.assign(x=rng.normal(size=len(bag)), z=rng.normal(size=len(bag)))
    data["kind"] = rng.choice(["a", "b"], len(bag), p=[0.7, 0.3])
    s = pooled(data, (slope, 0.5), attention)
    bags = {
        "y": 1 * (rng.random(n_bags) < special.expit(s)),
        "length": 100 * (s + rng.normal(0, 0.5, n_bags)),
        "events": rng.poisson(np.exp(s / 3)),
        "grade": np.digitize(s + rng.logistic(size=n_bags), [-1, 1]),
        "time": np.ceil(30 * rng.exponential(np.exp(-s / 2))),
    }
    return data.assign(**{name: values[bag] for name, values in bags.items()})


DATA = simulate()
OUTCOMES = {
    "logit": (MILogit, "y", {}),
    "classes": (MIMNLogit, "grade", {}),
    "ordered": (MIOrderedModel, "grade", {}),
    "gaussian": (MIGLM, "length", {}),
    "poisson": (MIGLM, "events", {"family": Poisson()}),
    "cox": (MIPHReg, "time", {"ties": "efron"}),
}


def model(outcome="logit", data=DATA, rule=BY_TYPE, terms="x + age", **keywords):
    kind, response, own = OUTCOMES[outcome]
    return kind.from_formula(
        f"{response} ~ {terms}", data, bags="bag", pooling=rule, **own | keywords
    )


@pytest.fixture(scope="module")
def res():
    return model().fit()


def test_the_fit_is_that_of_a_literal_likelihood():
    data = DATA.assign(k=1 + DATA.index % 3, w=1 + DATA["bag"] % 2)
    bags = data.groupby("bag").first()

    def loss(b):
        s = b[0] + pooled(data, b[1:3], b[3:])
        return -bags["w"].to_numpy() @ (bags["y"].to_numpy() * s - np.logaddexp(0, s))

    found = model(data=data, counts="k", freq_weights="w").fit(inference="wald")
    literal = optimize.minimize(loss, [0, 1, 0, 0, 0], jac="3-point", tol=1e-9)
    assert found.params.index.tolist() == ["Intercept", "x", "age", *NAMES]
    assert_allclose(found.params, literal.x, atol=1e-6)
    assert_allclose(found.llf, -literal.fun, atol=1e-8)


@pytest.mark.parametrize("rule", [BY_TYPE, Attention()], ids=repr)
@pytest.mark.parametrize("outcome", [name for name in OUTCOMES if name != "gaussian"])
def test_derivatives_match_finite_differences(outcome, rule, monkeypatch):
    monkeypatch.setattr(blocks, "_DENSE_ROWS", 200)
    data = DATA.assign(k=1 + DATA.index % 3, z=2 + 3 * DATA["z"], shift=np.sin(DATA.index) / 5)
    mod = model(outcome, data, rule, "x + z + age", counts="k", offset="shift")
    params = np.random.default_rng(0).normal(0, 0.3, mod.nparams)
    assert_allclose(
        mod.score(params), approx_fprime(params, mod.loglike, centered=True), 1e-6, 1e-6
    )
    assert_allclose(mod.score_obs(params).sum(axis=0), mod.score(params), atol=1e-9)
    assert_allclose(
        mod.hessian(params), approx_fprime(params, mod.score, centered=True), 1e-6, 1e-5
    )
    likelihood = setup_of(mod).likelihood
    thetas = np.random.default_rng(1).uniform(-1, 1, (20, mod.nparams))
    assert_allclose(SinglePrecision(likelihood).values(thetas), likelihood.values(thetas), 2e-5)


def test_the_errors_are_those_of_the_expected_information(res):
    res = res.model.fit(inference="wald")

    def logits(b):
        return b[0] + pooled(DATA, b[1:3], b[3:])

    slopes = approx_fprime(res.params.to_numpy(), logits, centered=True)
    p = special.expit(logits(res.params.to_numpy()))
    cov = np.linalg.inv((slopes.T * p * (1 - p)) @ slopes)
    assert_allclose(res.cov_params(), cov, 1e-5, 1e-9)
    errors = np.sqrt(np.diag(slopes @ cov @ slopes.T))
    assert_allclose(res.get_prediction(DATA, which="linear").se, errors, 1e-5)


@pytest.mark.parametrize("outcome", OUTCOMES)
def test_each_outcome_finds_both_blocks_and_outlives_its_rows(outcome):
    found = model(outcome, simulate(300)).fit(cov_type="cluster", cov_kwds={"groups": "site"})
    lower, upper = found.conf_int().loc[NAMES[0]]
    assert 0 < lower < 1.5 < upper
    (light := pickle.loads(pickle.dumps(found))).remove_data()
    assert str(light.summary()) == str(found.summary())
    assert_allclose(light.predict(DATA), found.predict(DATA))
    assert light.model.pooling == BY_TYPE


def test_units_order_and_storage_do_not_matter(res):
    other = DATA.assign(z=2020 + DATA["z"] / 100).sample(frac=1, random_state=0)
    assert_allclose(model(data=other).fit().params / [1, 1, 1, 1, 100], res.params, 1e-6)
    exog = np.column_stack([np.ones(len(DATA)), DATA[["x", "age", "z"]]])
    own = model(rule=Attention(), terms="x + age + z").fit(inference="wald")
    assert own.params.index[4:].tolist() == ["attention[x]", "attention[z]"]
    written = model(rule=Attention("x + z"), terms="x + age + z").fit(inference="wald")
    assert_allclose(written.params, own.params, atol=1e-7)
    for storage in (np.asarray, sparse.csr_array):
        arrays = MILogit(DATA["y"], storage(exog), DATA["bag"], pooling=Attention())
        assert_allclose(arrays.fit(inference="wald").params, own.params, atol=1e-7)


def test_the_ratio_test_against_the_means(res):
    means, smaller = model(rule=Geometric()).fit(), model(rule=Attention("~ kind")).fit()
    test = res.lr_test(means)
    assert (test.df, test.statistic) == (2, pytest.approx(2 * (res.llf - means.llf)))
    assert test.pvalue < 0.01
    assert res.lr_test(smaller).pvalue == pytest.approx(res.pvalues["attention[z]"], rel=1e-4)
    assert res.anova().index[-2:].tolist() == ["attention[kind]", "attention[z]"]
    assert "Attention " in str(res.summary().tables[-1])
    with pytest.raises(ValueError, match="not nested"):
        res.lr_test(model(rule=Attention("~ x")).fit(inference="wald"))


def test_the_key_is_the_heaviest(res):
    scores = np.exp(res.params[NAMES[0]] * (DATA["kind"] == "b") + res.params[NAMES[1]] * DATA["z"])
    found, weights = res.instances(), scores / scores.groupby(DATA["bag"]).transform("sum")
    assert_allclose(found["weight"], weights)
    assert found["key"].equals(weights == weights.groupby(DATA["bag"]).transform("max"))
    new = DATA[:20].assign(z=DATA["z"].mask(DATA.index == 0))
    assert res.predict(new).isna().tolist() == [True] + [False] * (new["bag"].nunique() - 1)


def test_effects_move_the_weights_too(res):
    effects = res.get_margeff().margeff
    moved = [res.predict(DATA.assign(x=DATA["x"] + step)).mean() for step in (-1e-4, 1e-4)]
    assert_allclose(effects["x"], np.diff(moved) / 2e-4, 1e-6)
    # A change of every instance alike leaves their weights as they were.
    assert abs(effects["z"]) < 1e-8
    mi.plots.effect(res, "x", n_points=3).clear()
    mi.plots.instances(res, bags=range(4)).clear()


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_one_kind_of_instance_takes_all_the_weight(seed):
    data = simulate(attention=(40, 0), seed=seed)
    found = model("gaussian", data, Attention("~ kind")).fit()
    assert found.converged and "takes all the weight" in " ".join(str(found.summary()).split())
    ends, (least, most) = found.conf_int().loc[["x", NAMES[0]]].to_numpy()
    # Least squares on the instances that are known to count.
    bags = data.groupby("bag").first().assign(x=pooled(data, (1, 0), (40, 0)))
    assert_allclose(ends, ols("length ~ x + age", bags).fit().conf_int().loc["x"], rtol=0.04)
    assert 1 < least < 10 < most == np.inf and found.pvalues[NAMES[0]] < 1e-4


def test_random_intercepts_without_spread_change_nothing():
    mixed = model(terms="x + age + (1 | site)")
    params = np.array([0.1, 1, 0.3, 0.8, -0.4])
    assert_allclose(mixed.loglike([*params, 0]), model().loglike(params))
    params = np.append(params, 0.5)
    assert_allclose(
        mixed.hessian(params), approx_fprime(params, mixed.score, centered=True), 1e-4, 1e-4
    )


@pytest.mark.parametrize(("alpha", "l1"), [(0.02, 0), ((0.02, 0.004), 0), ((0.01, 0.03), 1)])
def test_a_penalty_acts_on_both_blocks(alpha, l1):
    mod, (first, second) = model(), np.broadcast_to(alpha, 2)
    found, kinds = mod.fit_regularized(alpha, l1), 1.0 * (DATA["kind"] == "b")
    within = [
        (v - v.groupby(DATA["bag"]).transform("mean")).std(ddof=0) for v in (kinds, DATA["z"])
    ]
    sd = np.array([0, *DATA[["x", "age"]].std(ddof=0), *within])
    strength, b = np.repeat([first, second], [3, 2]), found.params.to_numpy()
    pull = strength * ((1 - l1) * sd**2 * b + l1 * sd * np.sign(b))
    assert_allclose((mod.score(b) / mod.nobs)[b != 0], pull[b != 0], atol=1e-7)
    assert found.attention_alpha == second


def test_cross_validation_tunes_the_strengths_apart():
    options = {"alpha": "cv", "L1_wt": 0, "n_alphas": 12}
    heard, equal = (
        model("gaussian", simulate(attention=attention)).fit_regularized(n_folds=3, **options)
        for attention in ((1.5, 1), (0, 0))
    )
    assert heard.attention_alpha < equal.attention_alpha / 10
    assert_allclose(heard.params[NAMES], [1.5, 1], atol=0.3)
    again = heard.model.fit_regularized((heard.alpha, heard.attention_alpha), 0)
    assert_allclose(again.params, heard.params, 1e-4, 1e-4)
    rules = Attention("~ kind + center(z)"), Geometric()
    errors = [mi.cross_validate(model("gaussian", rule=r), n_folds=3).scores["rmse"] for r in rules]
    assert errors[0].item() < 0.8 * errors[1].item()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"rule": Attention("~ kind + age")}, "'age' is constant within every bag"),
        ({"rule": Attention("~ z + I(z + age)")}, "collinear"),
        ({"rule": Attention("y ~ z")}, "has a response"),
        ({"rule": Attention("~ 1")}, "no term"),
        ({"rule": Attention("~ w")}, "'w'"),
        ({"terms": "age"}, "No term of the model varies"),
    ],
)
def test_what_cannot_work_is_named(options, words):
    with pytest.raises(ValueError, match=words):
        model(**options).fit()


@pytest.mark.parametrize(("seed", "size"), [(5, 8), (13, 3), (20, 8)])
def test_the_search_finds_a_sharp_maximum_beyond_a_mild_one(seed, size):
    rng = np.random.default_rng([seed, size])
    x = rng.standard_normal((160, size)) + rng.standard_normal((160, 1))
    rows = np.stack([np.ones_like(x), x, rng.standard_normal(x.shape)], axis=-1)
    s = (special.softmax(50 * x, axis=1) * x).sum(axis=1)
    y = rng.poisson(np.exp(1 + 0.8 * (s - s.mean())))

    def loss(params):
        weights = special.softmax(rows[..., 1:] @ params[3:], axis=1)
        return -stats.poisson.logpmf(y, np.exp((weights * (rows @ params[:3])).sum(axis=1))).sum()

    literal = optimize.minimize(loss, [0.3, 0.8, 0, 20, 0], bounds=[(-40, 40)] * 5)
    data = y.repeat(size), rows.reshape(-1, 3), np.arange(160).repeat(size)
    assert MIGLM(*data, family=Poisson(), pooling=Attention()).fit().llf > -literal.fun - 1e-6
