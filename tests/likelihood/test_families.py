"""The contract that every family has to meet, under a given and an estimated p."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import sparse
from statsmodels.tools.numdiff import approx_fprime

from milr_stats import (
    MIGLM,
    Aggregate,
    Geometric,
    Mean,
    MILogit,
    MIMNLogit,
    MIOrderedModel,
    MIPHReg,
    NoisyOr,
    Softmax,
)
from milr_stats.fitting.setup import setup_of
from milr_stats.likelihood import families
from milr_stats.likelihood.engine import blocks
from milr_stats.likelihood.engine.derivatives import Level

F, L = sm.families, sm.families.links
#: A model, its response, and its keywords.
MODELS = {
    "logit": (MILogit, "hit", {}),
    "multinomial": (MIMNLogit, "grade", {}),
    "probit": (MIGLM, "hit", {"family": F.Binomial(L.Probit()), "sensitivity": 0.95}),
    "cloglog": (MIGLM, "hit", {"family": F.Binomial(L.CLogLog())}),
    "gaussian": (MIGLM, "size", {}),
    "poisson": (MIGLM, "count", {"family": F.Poisson(), "exposure": "time"}),
    "negative binomial": (MIGLM, "count", {"family": F.NegativeBinomial(alpha=0.5)}),
    "trials": (MILogit, "grade", {"trials": "wells"}),
    "cloglog trials": (MIGLM, "grade", {"family": F.Binomial(L.CLogLog()), "trials": "wells"}),
    "free alpha": (
        MIGLM,
        "burst",
        {"family": F.NegativeBinomial(alpha=1), "dispersion": "estimate"},
    ),
    "weighted gamma": (MIGLM, "size", {"family": F.Gamma(L.Log()), "var_weights": "wells"}),
    "entry": (
        MIPHReg,
        "time",
        {"status": "died", "ties": "efron", "strata": "site", "entry": "start"},
    ),
    "gamma": (MIGLM, "size", {"family": F.Gamma(L.Log())}),
    "gamma inverse": (MIGLM, "size", {"family": F.Gamma()}),
    "ordered": (MIOrderedModel, "grade", {}),
    "ordered probit": (MIOrderedModel, "grade", {"distr": "probit"}),
    "breslow": (MIPHReg, "time", {"status": "died"}),
    "efron": (MIPHReg, "time", {"status": "died", "ties": "efron", "strata": "site"}),
}
CASES = [(name, Aggregate("estimate")) for name in MODELS]
SHORT = ("cloglog trials", "free alpha", "weighted gamma", "entry")
CASES += [(name, Aggregate(2)) for name in MODELS if name not in SHORT]
CASES += [("cloglog trials", NoisyOr())]
CASES += [("gaussian", Geometric()), ("efron", Geometric()), ("multinomial", Mean())]
CASES += [(name, rule) for name in ("probit", "cloglog") for rule in (NoisyOr(), Softmax(2))]
every_case = pytest.mark.parametrize(("name", "rule"), CASES, ids=str)


def frame(n_bags=160):
    rng = np.random.default_rng(0)
    bag = np.arange(n_bags).repeat(rng.integers(1, 5, n_bags))
    x, z = rng.standard_normal((2, len(bag)))
    drive = pd.Series(np.exp(1.5 * (x - z / 2))).groupby(bag).mean().pipe(np.log).to_numpy() / 1.5
    latent = 2 * drive + rng.logistic(size=n_bags)
    bags = {
        "hit": 1 * (latent > 0.5),
        "grade": np.digitize(latent, [-0.5, 1.5]),
        "size": rng.gamma(20, 1 / (20 + 3 * np.minimum(-drive, 4))) / 2,
        "count": rng.poisson(np.exp(1 + drive / 2)),
        "time": np.ceil(4 * rng.exponential(np.exp(-drive))),
        "died": rng.random(n_bags) < 0.8,
        "site": np.arange(n_bags) % 3,
        "w": rng.integers(0, 4, n_bags),
    }
    bags["wells"] = rng.integers(2, 5, n_bags)
    bags["burst"] = rng.poisson(np.exp(1 + drive / 2) * rng.gamma(2, 0.5, n_bags))
    bags["start"] = np.floor(bags["time"] * rng.random(n_bags))
    rows = {"bag": bag, "x": x + 5, "z": z, "k": rng.integers(1, 4, len(bag))}
    return pd.DataFrame(rows | {name: values[bag] for name, values in bags.items()})


def model(name, rule, data=None, **more):
    kind, response, keywords = MODELS[name]
    data = frame() if data is None else data
    return kind.from_formula(
        f"{response} ~ x + z", data, bags="bag", pooling=rule, **keywords, **more
    )


def same_fits(one, other, *names):
    for name in ("params", "bse", "llf", "llnull", *names):
        assert_allclose(
            getattr(one, name), getattr(other, name), rtol=1e-6, atol=1e-7, err_msg=name
        )


def test_every_family_is_under_contract():
    kinds = {type(setup_of(model(name, Aggregate())).family).__name__ for name in MODELS}
    assert kinds >= set(families.__all__) - {"Family", "Outcome"}


@every_case
def test_derivatives_and_batches_match_the_values(name, rule):
    data = frame().assign(shift=lambda d: np.sin(d["z"]) / 20)
    mod = model(name, rule, data, counts="k", freq_weights="w", offset="shift")
    likelihood = setup_of(mod).likelihood
    thetas = likelihood.null_start() + np.random.default_rng(1).normal(0, 0.1, (3, mod.nparams))
    values = [likelihood.evaluate(theta, Level.VALUE).value for theta in thetas]
    assert np.isfinite(values).all()
    assert_allclose(likelihood.values(thetas), values, rtol=1e-5)
    point = likelihood.evaluate(theta := thetas[0], Level.OBSERVED)
    slope = approx_fprime(
        theta, lambda t: likelihood.evaluate(t, Level.VALUE).value, 1e-5, centered=True
    )
    bend = approx_fprime(
        theta, lambda t: likelihood.evaluate(t, Level.SCORE).score, 1e-5, centered=True
    )
    assert_allclose(point.score, slope, rtol=1e-6, atol=1e-6)
    assert_allclose(point.observed, -bend, rtol=1e-6, atol=1e-5)
    assert np.linalg.eigvalsh(point.expected)[0] > 0
    weights = setup_of(mod).rows.weights
    assert_allclose(weights @ likelihood.scores(theta), point.score, atol=1e-8)
    assert_allclose(weights @ likelihood.loglikes(theta), point.value)


@pytest.mark.parametrize("p", [0, 1e-9, -1e-3, 0.019, 0.021, -3, 40])
def test_an_estimated_p_is_smooth_through_zero(p):
    mod = model("ordered", Aggregate("estimate"))
    params = np.array([1.0, -0.5, 4.5, 0.5, p])
    assert_allclose(
        mod.score(params), approx_fprime(params, mod.loglike, 1e-4, centered=True), atol=1e-5
    )
    assert_allclose(
        mod.hessian(params), approx_fprime(params, mod.score, 1e-4, centered=True), 1e-5, 1e-5
    )
    if p == 0:
        assert_allclose(mod.loglike(params), model("ordered", Geometric()).loglike(params[:-1]))


@every_case
def test_counts_and_weights_equal_repeated_rows_and_bags(name, rule):
    data = frame()
    rows = data.loc[data.index.repeat(data["k"])]
    copies = [rows[rows["w"] > n].assign(bag=lambda d, n=n: d["bag"] + 1000 * n) for n in range(3)]
    options = {"cov_type": "HC0", "n_starts": 1}
    short = model(name, rule, counts="k", freq_weights="w").fit(**options)
    long = model(name, rule, pd.concat(copies, ignore_index=True)).fit(**options)
    assert short.converged
    same_fits(short, long, "nobs", "scale", "llr")
    assert_allclose(short.get_margeff().margeff, long.get_margeff().margeff, rtol=1e-5)


@every_case
def test_blocks_row_order_and_saving_change_nothing(name, rule, monkeypatch):
    data = frame()
    whole = model(name, rule).fit(n_starts=1)
    monkeypatch.setattr(blocks, "_DENSE_ROWS", 90)
    same_fits(model(name, rule, data.sample(frac=1, random_state=0)).fit(n_starts=1), whole)
    loaded = pickle.loads(pickle.dumps(whole))
    same_fits(loaded, whole)
    assert_allclose(loaded.predict(data), whole.predict())
    assert_allclose(loaded.get_prediction(data).predicted, np.ravel(whole.predict()))
    with warnings.catch_warnings(record=True) as undecided:
        warnings.filterwarnings("always", "No instance decides")
        keys = loaded.instances(data).filter(like="key")
    assert (keys.groupby(data["bag"]).any() != bool(undecided)).all(axis=None)
    assert str(loaded.summary()) == str(whole.summary())


@pytest.mark.parametrize("name", ["gaussian", "ordered", "breslow"])
def test_a_sparse_design_gives_the_dense_fit(name):
    kind, response, _ = MODELS[name]
    data, rule = frame(), Aggregate("estimate")
    exog = (
        data[["x", "z"]].to_numpy()
        if kind is not MIGLM
        else sm.add_constant(data[["x", "z"]]).to_numpy()
    )
    dense, thin = (
        kind(data[response], m, data["bag"], pooling=rule) for m in (exog, sparse.csr_array(exog))
    )
    same_fits(*(one.fit(n_starts=1, inference="wald") for one in (dense, thin)))
    # Their draws differ, since a sparse design is not centred.
    assert_allclose(*(one.fit(n_starts=1, inference="widened").bse for one in (dense, thin)), 0.1)
    assert_allclose(
        dense.fit_regularized(0.01).params, thin.fit_regularized(0.01).params, atol=1e-5
    )
