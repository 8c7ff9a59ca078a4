"""The errors of counts and trials allow for overdispersion where the data show it."""

import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import special, stats
from statsmodels.tools.sm_exceptions import PerfectSeparationWarning

from milr_stats import MIGLM, Geometric

FAMILIES = {
    "Poisson": sm.families.Poisson(),
    "negative binomial": sm.families.NegativeBinomial(alpha=0.1),
    "trials": sm.families.Binomial(),
}


def counts(name, spread, seed=0, n=150, level=1.0):
    """The predictor has a normal error of this `spread`, of which the model knows nothing."""
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"x": rng.normal(size=n), "z": rng.normal(size=n), "row": range(n)})
    linear, data["n"] = level + 0.5 * data["x"] + spread * rng.normal(size=n), 1 + data["row"] % 20
    if name == "trials":
        return data.assign(y=rng.binomial(data["n"], special.expit(linear)))
    frailty = 1 if name == "Poisson" else rng.gamma(10, 0.1, n)
    return data.assign(y=rng.poisson(frailty * np.exp(linear)))


def model_of(name, data, formula="y ~ x + z", **keywords):
    keywords |= {"family": FAMILIES[name], "trials": "n" if name == "trials" else None}
    return MIGLM.from_formula(formula, data, bags="row", pooling=Geometric(), **keywords)


def glm_of(name, data):
    response = np.column_stack([data["y"], data["n"] - data["y"]])
    design = sm.add_constant(data[["x", "z"]])
    return sm.GLM(response if name == "trials" else data["y"], design, FAMILIES[name]).fit(
        tol=1e-13
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_overdispersed_counts_get_hc3_and_say_so(name):
    data = counts(name, 1.0)
    res, theirs = model_of(name, data).fit(), glm_of(name, data)
    scores = theirs.model.score_obs(theirs.params)
    moves = scores / (1 - theirs.get_hat_matrix_diag(observed=False))[:, None] @ theirs.cov_params()
    assert_allclose(res.cov_params(), moves.T @ moves, rtol=1e-5)
    assert_allclose(res.pvalues, 2 * stats.t.sf(np.abs(res.tvalues), 147))
    assert_allclose([res.llf, res.scale], [theirs.llf, theirs.pearson_chi2 / 147], rtol=1e-6)
    res.remove_data()
    text = " ".join(str(pickle.loads(pickle.dumps(res)).summary()).split())
    assert "Overdispersion: allowed for" in text
    assert "Covariance Type: HC3" in text


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("named", [{"scale": 1}, {"cov_type": "nonrobust"}])
def test_the_familys_own_variance_can_be_kept(name, named):
    data = counts(name, 1.0)
    res = model_of(name, data).fit(**named)
    assert (res.cov_type, res.scale) == ("nonrobust", 1)
    assert_allclose(res.bse, glm_of(name, data).bse, rtol=1e-6)


@pytest.mark.parametrize(("name", "level"), [*((name, 1) for name in FAMILIES), ("Poisson", -2.5)])
def test_counts_that_follow_their_family_mostly_keep_its_errors(name, level):
    fits = (model_of(name, counts(name, 0, seed, level=level)).fit() for seed in range(20))
    assert sum(res.cov_type != "nonrobust" for res in fits) <= stats.binom.ppf(0.99, 20, 0.05)


def test_weights_and_dask_give_the_errors_of_the_plain_rows():
    data = counts("Poisson", 1.0).assign(copies=lambda d: 1 + d["row"] % 3)
    repeated = data.loc[data.index.repeat(data["copies"])].reset_index(drop=True)
    plain = model_of("Poisson", repeated.assign(row=repeated.index)).fit()
    for rows in (data, dd.from_pandas(data, npartitions=2)):
        assert_allclose(model_of("Poisson", rows, freq_weights="copies").fit().bse, plain.bse, 1e-6)


def test_no_error_is_smaller_than_the_familys_own():
    # One group has two equal counts, and another a single one, so neither has a residual.
    data = counts("Poisson", 1.0).assign(group=lambda d: np.minimum(d["row"] // 2, 1))
    data.loc[:2, ["y", "group"]] = [[5, 0], [5, 0], [8, 2]]
    res = model_of("Poisson", data, "y ~ 0 + C(group)").fit()
    assert_allclose(res.bse.iloc[[0, 2]] ** 2, [1 / 10, res.scale / 8], rtol=1e-6)


def test_a_group_of_zeros_leaves_the_others_their_errors():
    data = counts("Poisson", 1.0).assign(none=lambda d: 1 * (d["row"] < 10))
    data["y"] *= 1 - data["none"]
    with pytest.warns(PerfectSeparationWarning):
        res = model_of("Poisson", data, "y ~ x + z + none").fit()
    assert_allclose(res.bse[["x", "z"]], model_of("Poisson", data[10:]).fit().bse[1:], rtol=1e-3)
    assert res.bse["none"] > 100


def test_a_new_count_is_given_the_wider_spread():
    model = model_of("Poisson", counts("Poisson", 1.0))
    fresh = counts("Poisson", 1.0, seed=1, n=1000)
    ends = model.fit().get_prediction(fresh).conf_int(obs=True)
    assert fresh["y"].between(ends[0], ends[1]).mean() > 0.93


def test_no_other_scale_can_be_set():
    data = counts("Poisson", 0)
    with pytest.raises(ValueError, match="scale must be 1"):
        model_of("Poisson", data).fit(scale="X2")
    with pytest.raises(ValueError, match="always estimated"):
        MIGLM.from_formula("y ~ x", data, bags=None).fit(scale=1)
