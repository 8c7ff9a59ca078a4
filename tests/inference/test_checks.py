"""Marginal effects, pooled testing, residuals, influence and plots."""

import itertools

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit, logit

from milr_stats import MILogit, NoisyOr, plots
from milr_stats.datasets import make_bags


def test_marginal_effects_equal_statsmodels_on_single_instances(binary):
    data = binary.assign(g=binary["g"] == "v")
    found = MILogit.from_formula("y ~ g + x1 + x2", data, bags=None).fit().get_margeff()
    wanted = smf.logit("y ~ g + x1 + x2", data).fit(disp=0).get_margeff(dummy=True).summary_frame()
    assert list(found.summary_frame().index) == list(wanted.index)
    assert_allclose(found.summary_frame(), wanted, atol=1e-7)


def test_marginal_effects_move_a_variable_through_every_term(binary):
    formula = "y ~ C(g, Treatment('v')) * x1 + I(x1**2) + np.exp(x2)"
    data = binary.sample(frac=1, random_state=0)
    found = MILogit.from_formula(formula, data, bags="bag", sensitivity=0.9).fit()
    effects = found.get_margeff().margeff

    def mean(**changed):
        return found.predict(data.assign(**changed)).mean()

    for name in ("x1", "x2"):
        wanted = (mean(**{name: data[name] + 1e-5}) - mean(**{name: data[name] - 1e-5})) / 2e-5
        assert_allclose(effects[name], wanted, 1e-5)
    assert_allclose(effects.iloc[:2], [mean(g="u") - mean(g="v"), mean(g="w") - mean(g="v")])


def test_prevalence_of_one_in_100_000_from_pools_of_1000():
    pools = pd.DataFrame({"pool": np.repeat([0, 1], 1000), "y": np.repeat([0, 1], 1000)})
    counts = pd.Series([9900, 100], pd.Index([0, 1], name="pool"))
    model = MILogit.from_formula(
        "y ~ 1", pools, bags="pool", pooling=NoisyOr(), freq_weights=counts
    )
    found = model.fit().prevalence()
    assert_allclose(found["prevalence"], 1 - 0.99**0.001)
    assert_allclose(found["se"], 0.001 * 0.99**-0.999 * np.sqrt(0.01 * 0.99 / 10_000))
    assert found["ci_lower"] < 1e-5 < found["ci_upper"]


def test_the_posterior_equals_an_enumeration(binary):
    data = binary.assign(se=np.where(binary["site"] < "s10", 0.8, 0.95))
    keywords = {"pooling": NoisyOr(), "sensitivity": "se", "specificity": 0.9}
    found = MILogit.from_formula("y ~ x1", data, bags="bag", **keywords).fit()
    table = found.instances(data).join(data[["y", "se"]])
    for _, bag in list(table.groupby("bag"))[::40]:
        states = np.array(list(itertools.product([0, 1], repeat=len(bag))))
        reads_positive = np.where(states.any(axis=1), bag["se"].iloc[0], 0.1)
        joint = np.where(states, bag["prob"], 1 - bag["prob"]).prod(axis=1)
        joint *= reads_positive if bag["y"].iloc[0] else 1 - reads_positive
        assert_allclose(bag["posterior"], joint @ states / joint.sum())
    assert "posterior" not in found.instances(data.drop(columns="y"))
    sensitivity = data.groupby("bag")["se"].first()
    assert_allclose(found.predict(), 0.1 + (sensitivity - 0.1) * found.predict(which="true"))
    with pytest.raises(ValueError, match="sensitivity="):
        found.predict(data.drop(columns="se"))


def test_individuals_get_intervals_without_bag_ids(binary):
    found = MILogit.from_formula("y ~ x1", binary, bags="bag", pooling=NoisyOr()).fit()
    person = found.get_prediction(
        pd.DataFrame({"x1": [2]}, ["Ann"]), which="instance"
    ).summary_frame()
    assert_allclose(
        person.loc["Ann", ["ci_lower", "ci_upper"]], expit(found.t_test([1, 2]).conf_int()[0])
    )


@pytest.mark.parametrize(("sensitivity", "specificity"), [(0.5, 0.5), (95, 0.9), (0.9, np.inf)])
def test_an_impossible_assay_is_refused(binary, sensitivity, specificity):
    with pytest.raises(ValueError, match=r"specificity|sensitivity"):
        MILogit.from_formula(
            "y ~ x1", binary, bags="bag", sensitivity=sensitivity, specificity=specificity
        )


def test_influence_equals_glms_on_single_instances(binary):
    exog = sm.add_constant(binary[["x1", "x2"]])
    found = MILogit(binary["y"], exog, None).fit().get_influence()
    wanted = sm.GLM(binary["y"], exog, sm.families.Binomial()).fit(tol=1e-14).get_influence()
    assert_allclose(found.hat_matrix_diag, wanted.hat_matrix_diag)
    assert_allclose(found.cooks_distance, wanted.cooks_distance[0])
    assert_allclose(found.dfbetas, wanted.dfbetas, atol=1e-9)


def test_influence_foretells_a_refit_without_the_bag(multinomial, multi_fit):
    found = multi_fit.get_influence()
    assert_allclose(found.hat_matrix_diag.sum(), 6)
    bag = found.cooks_distance.idxmax()
    rest = multinomial[multinomial["bag"] != bag]
    refit = (
        type(multi_fit.model).from_formula("y ~ x1 + x2", rest, bags="bag", baseline="none").fit()
    )
    assert (
        np.corrcoef(found.d_params.loc[bag], np.ravel(multi_fit.params - refit.params, "F"))[0, 1]
        > 0.95
    )


def test_residuals(fit, multi_fit):
    for results in (fit, multi_fit):
        assert_allclose((results.resid_dev**2).sum(), -2 * results.llf)
        assert stats.kstest(results.resid_quantile(), "norm").pvalue > 0.01
    assert_allclose(multi_fit.resid_response.sum(axis=1), 0, atol=1e-12)


def test_inherited_attributes_count_bags():
    data = make_bags(200, rng=4).sample(frac=1, random_state=0)
    results = MILogit.from_formula("label ~ x1 + x2", data, bags="bag").fit()
    model, params = results.model, results.params
    ids = data["bag"].unique()
    assert list(model.bag_ids) == list(results.fittedvalues.index) == list(ids)
    odds = np.exp(5 * (model.exog @ params.to_numpy()))
    pooled = pd.Series(odds).groupby(data["bag"].to_numpy()).sum()[ids] ** (1 / 5)
    assert_allclose(results.fittedvalues, pooled / (1 + pooled))
    scores, bread = model.score_obs(params), np.linalg.inv(model.hessian(params))
    assert_allclose(results.covjac, np.linalg.inv(scores.T @ scores))
    assert_allclose(results.covjhj, bread @ scores.T @ scores @ bread)


def test_the_calibration_test_finds_a_wrong_shape():
    data = make_bags(3000, (-1, 2), bag_size=3, rng=2)
    right, wrong = (
        MILogit.from_formula(f, data, bags="bag").fit() for f in ("label ~ x1", "label ~ I(x1**5)")
    )
    test = right.calibration_test()
    assert wrong.calibration_test().pvalue < 1e-6 < 0.01 < test.pvalue
    p = right.predict()
    groups = (
        pd.DataFrame({"p": p, "y": right.model.endog})
        .groupby(pd.qcut(logit(p), 10, labels=False))
        .sum()
    )
    assert_allclose(
        test.statistic,
        ((groups["y"] - groups["p"]) ** 2 / groups["p"] / (1 - groups["p"] / 300)).sum(),
    )
    assert test.df == 8


@pytest.fixture
def ax():
    return plt.subplots()[1]


def test_every_plot_draws_on_its_axes(fit, multi_fit, ax):
    for results in (fit, multi_fit):
        lasso = results.model.fit_regularized("cv", n_alphas=6, n_folds=3)
        drawings = [
            (plot, results)
            for plot in (
                plots.coefficients,
                plots.instances,
                plots.calibration,
                plots.roc,
                plots.influence,
            )
        ]
        drawings += [(plot, lasso) for plot in (plots.coefficients, plots.path, plots.cv_curve)]
        for plot, subject in [*drawings, (plots.profile_p, results.model.profile_p([1, 5]))]:
            ax.clear()
            assert plot(subject, ax=ax) is ax.figure
            assert ax.has_data()
            ax.figure.canvas.draw()


def test_plots_show_the_results_numbers(fit, ax):
    plots.coefficients(fit, ax=ax)
    assert_allclose([line[:, 0] for line in ax.collections[0].get_segments()], fit.conf_int()[1:])
    table = fit.instances().query("key").set_index("bag").loc[["b003", "b007"]]
    marked = plots.instances(fit, ["b003", "b007"]).axes[0].collections[-1]
    assert_allclose(marked.get_offsets()[:, 0], table["logit"])
    with pytest.raises(ValueError, match="'b999'"):
        plots.instances(fit, ["b999"])
