"""The prevalence from a regression: by group, and near zero."""

import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats
from scipy.special import expit
from statsmodels.tools.numdiff import approx_fprime
from statsmodels.tools.sm_exceptions import PerfectSeparationWarning, ValueWarning

from milr_stats import Aggregate, MILogit, NoisyOr, pooled_prevalence

ASSAY = {"sensitivity": 0.95, "specificity": 0.98}
VALUES = ["prevalence", "ci_lower", "ci_upper"]
LIKE_A_FIT = {"estimator": "mle", "method": "lr"}


def pooled(formula, data, **options):
    return MILogit.from_formula(formula, data, bags=None, counts="m", pooling=NoisyOr(), **options)


@pytest.fixture
def traps():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"site": rng.choice(list("cab"), 900), "m": rng.integers(1, 40, 900)})
    data = data.assign(x=rng.normal(size=900), w=rng.integers(1, 4, 900))
    return data.assign(y=rng.random(900) > expit(4 - data["x"]) ** data["m"])


@pytest.mark.parametrize("positives", [1, 2, 3, 6, 97])
def test_near_the_edge_the_interval_is_the_likelihood_ratios(positives):
    data = pd.DataFrame({"y": np.arange(100) < positives, "m": 10})
    res = pooled("y ~ 1", data, **ASSAY).fit()
    table = pooled_prevalence(data, "y", "m", **LIKE_A_FIT, **ASSAY)
    assert_allclose(res.prevalence()[VALUES], table.loc["all", VALUES], rtol=1e-5)
    assert ("report prevalence()" in str(res.summary()).replace("\n", " ")) == (
        positives not in (3, 6)
    )


def test_the_profile_frees_the_slopes(traps):
    data = traps.iloc[:40]
    model = pooled("y ~ x", data)
    res = model.fit()

    def deviance(share):
        def loss(slope):
            def gap(intercept):
                return np.average(expit(intercept + slope * data["x"]), weights=data["m"]) - share

            return -model.loglike([optimize.brentq(gap, -30, 5), slope])

        return 2 * (res.llf + optimize.minimize_scalar(loss, bounds=(-1, 4)).fun)

    ends = res.prevalence()[["ci_lower", "ci_upper"]]
    assert_allclose([deviance(end) for end in ends], stats.chi2.isf(0.05, 1), rtol=1e-4)


def test_a_site_without_positives_gets_the_tables_bound(traps):
    data = traps.iloc[:60].assign(y=traps["y"] & (traps["site"] != "b"))
    with pytest.warns(PerfectSeparationWarning):
        res = pooled("y ~ site", data).fit()
    table = pooled_prevalence(data, "y", "m", by="site", **LIKE_A_FIT)
    pd.testing.assert_frame_equal(res.prevalence(by="site")[VALUES], table[VALUES], rtol=1e-4)


def test_clustered_errors_widen_the_profile(traps):
    once = traps.iloc[:15].assign(cluster=range(15))
    res = pooled("y ~ 1", pd.concat([once] * 2, ignore_index=True))
    plain = res.fit().prevalence()
    robust = res.fit(cov_type="CR1", cov_kwds={"groups": "cluster"}).prevalence()
    widths = [found["ci_upper"] - found["ci_lower"] for found in (plain, robust)]
    assert_allclose(widths[1] / widths[0], robust["se"] / plain["se"], rtol=0.05)


def test_groups_weigh_by_counts_and_weights(traps):
    res = pooled("y ~ x", traps, freq_weights="w").fit()
    found, people = res.prevalence(by="site"), traps["m"] * traps["w"]

    def shares(params):
        cases = people * expit(params[0] + params[1] * traps["x"])
        return (cases.groupby(traps["site"]).sum() / people.groupby(traps["site"]).sum()).to_numpy()

    slopes = approx_fprime(res.params.to_numpy(), shares, centered=True)
    assert found.index.tolist() == ["a", "b", "c"]
    assert_allclose(found["prevalence"], shares(res.params.to_numpy()))
    assert_allclose(found["se"], np.sqrt(np.diag(slopes @ res.cov_params() @ slopes.T)), rtol=1e-6)
    assert_allclose(res.prevalence(by=np.zeros(len(traps))).iloc[0], res.prevalence())


def test_groups_may_cut_across_bags_and_classes(multi_fit, multinomial, binary):
    side = (multinomial["x1"] > 0).rename("side")
    found = multi_fit.prevalence(by=side)["prevalence"].unstack()
    assert_allclose(found.sum(axis=1), 1)
    cracks = multi_fit.instances()["prob[crack]"].groupby(side).mean()
    assert_allclose(found["crack"], cracks)
    shuffled = binary.sample(frac=1, random_state=0)
    kept = shuffled["bag"] != shuffled["bag"].iloc[0]
    res = MILogit.from_formula("y ~ x1", shuffled, kept, bags="bag", pooling=Aggregate()).fit()
    means = res.instances()["prob"].groupby([shuffled["site"], shuffled["g"]]).mean()
    pd.testing.assert_series_equal(
        res.prevalence(by=["site", "g"])["prevalence"], means, check_names=False
    )


def test_rows_that_may_be_pools_name_counts(traps):
    with pytest.warns(ValueWarning, match="counts="):
        MILogit.from_formula("y ~ 1", traps, bags=None, pooling=NoisyOr())
    with warnings.catch_warnings(action="error"):
        res = MILogit.from_formula("y ~ 1", traps, bags=None).fit()
        pooled("y ~ 1", traps.assign(m=1)).fit().prevalence()
    with pytest.warns(ValueWarning, match="counts="):
        res.prevalence()


def test_a_fit_to_negative_pools_points_to_the_table(traps):
    with pytest.raises(ValueError, match="pooled_prevalence"):
        pooled("y ~ x", traps.assign(y=0))


def test_a_widened_fit_widens_the_prevalence(binary):
    binary["noise"] = np.random.default_rng(0).normal(size=len(binary))
    some = binary[binary["site"] < "s10"]
    model = MILogit.from_formula("y ~ noise", some, bags="bag", pooling=Aggregate())
    res, wald = model.fit(inference="widened"), model.fit(inference="wald").prevalence(by="g")
    found = res.prevalence(by="g")
    assert_allclose(found["prevalence"], wald["prevalence"])
    assert (found["ci_lower"] <= wald["ci_lower"] + 1e-12).all()
    assert (
        found["ci_upper"] - found["ci_lower"] > wald["ci_upper"] - wald["ci_lower"] + 1e-3
    ).all()
    assert_allclose(res.prevalence(by=0 * binary["noise"]).iloc[0], res.prevalence())
