"""The search on heavy-tailed columns, against a literal likelihood climbed from the truth."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import optimize, sparse, special

from milr_stats import Aggregate, Attention, Geometric, MILogit
from milr_stats.fitting.fit import fit_of
from milr_stats.fitting.setup import setup_of

SHAPE = 200, 8
BAGS = np.arange(SHAPE[0]).repeat(SHAPE[1])


def attended(x, z, b):
    return b[0] + b[1] * (special.softmax(b[2] * z, axis=1) * x).sum(axis=1)


def aggregated(x, z, b):
    return b[0] + special.logsumexp(5 * (b[1] * x + b[2] * z), axis=1) / 5


def at_free_p(x, z, b):
    return b[0] + (special.logsumexp(b[3] * (b[1] * x + b[2] * z), axis=1) - np.log(8)) / b[3]


MODELS = {
    attended: ("y ~ x", Attention("~ z"), lambda effect: [0, 2, effect]),
    aggregated: ("y ~ x + z", Aggregate(5), lambda effect: [0, 1, effect]),
    at_free_p: ("y ~ x + z", Aggregate("estimate"), lambda effect: [0, 1, effect, 3]),
}


def simulate(logits, skew, effect, seed):
    """Return the model, the true parameters, and minus the literal log-likelihood."""
    rng, (formula, rule, slopes) = np.random.default_rng(seed), MODELS[logits]
    z = rng.lognormal(0, 2.5, SHAPE) if skew == "lognormal" else rng.standard_normal(SHAPE)
    if skew == "outlier":
        z[0, 0] = 1e6
    x, truth = rng.standard_normal(SHAPE), np.array(slopes(effect), float)
    truth[0] = -np.median(logits(x, z, truth))
    y = rng.random(len(x)) < special.expit(logits(x, z, truth))
    data = pd.DataFrame({"y": 1 * y[BAGS], "x": x.ravel(), "z": z.ravel(), "bag": BAGS})
    model = MILogit.from_formula(formula, data, bags="bag", pooling=rule)
    return model, truth, lambda b: -special.log_expit((2 * y - 1) * logits(x, z, b)).sum()


CASES = [
    *((attended, skew, effect, 0) for skew in ("lognormal", "outlier") for effect in (1, -1)),
    (aggregated, "lognormal", -1, 1),
    (aggregated, "outlier", 1, 0),
    (aggregated, "outlier", -1, 0),
    (at_free_p, "lognormal", -1, 0),
    (at_free_p, "outlier", -1, 0),
]


@pytest.mark.parametrize(("logits", "skew", "effect", "seed"), CASES)
def test_the_search_reaches_the_maximum_near_the_truth(logits, skew, effect, seed):
    model, truth, loss = simulate(logits, skew, effect, seed)
    res = model.fit(inference="wald")
    assert res.converged
    assert res.llf == pytest.approx(-loss(res.params.to_numpy()), abs=1e-6)
    assert res.llf > -optimize.minimize(loss, truth, method="Nelder-Mead").fun - 1e-3


@pytest.mark.parametrize("effect", [1, -1])
def test_either_end_of_a_skewed_column_can_take_all_the_weight(effect):
    rng = np.random.default_rng(0)
    x, z = rng.standard_normal(SHAPE), np.exp(2.5 * rng.standard_normal(SHAPE))
    z[:, 0] = 1000 * z.max(axis=1)
    z[:, 1] = z.min(axis=1) - 0.1
    key = x[:, 0 if effect > 0 else 1]
    y = 1 * (rng.logistic(size=len(x)) < 3 * key)
    data = pd.DataFrame({"y": y[BAGS], "x": x.ravel(), "z": z.ravel(), "bag": BAGS})
    model = MILogit.from_formula("y ~ x", data, bags="bag", pooling=Attention("~ z"))
    res, known = model.fit(inference="wald"), sm.Logit(y, sm.add_constant(key)).fit(disp=False)
    assert res.converged and res.llf > known.llf - 1e-4
    if effect > 0:
        # There the likelihood is level long before the bound.
        far = model.fit([*known.params, 1], inference="wald")
        assert far.converged and fit_of(far).at_bound[-1]
        assert_allclose(far.params[:2], known.params, atol=1e-6)


@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_array])
def test_an_outlier_is_not_taken_for_separation(storage):
    rng = np.random.default_rng(0)
    exog = sm.add_constant(rng.standard_normal((400, 2)))
    y = 1 * (rng.logistic(size=400) < exog @ [0, 1, 1])
    exog[0, 2], y[0] = 9_999_999, 1
    res = MILogit(y, storage(exog), np.arange(400), pooling=Geometric()).fit()
    # That row is fitted exactly, and adds nothing.
    others = sm.Logit(y[1:], exog[1:]).fit(disp=False)
    assert res.converged
    assert_allclose([res.params, res.bse], [others.params, others.bse], 1e-6)


def test_ordinary_columns_have_no_tail():
    rng, n = np.random.default_rng(0), len(BAGS)
    columns = [rng.normal(2020, 1, n), rng.exponential(size=n), rng.poisson(0.05, n)]
    rare = 1.0 * (np.arange(n) % 400 == 0)
    columns += [rare, rare + 1e-16 * rng.standard_normal(n) + np.roll(rare, 1)]
    model = MILogit(BAGS % 2, sm.add_constant(np.transpose(columns)), BAGS, pooling=Attention())
    assert (setup_of(model).parameters.tails == 1).all()
