import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from statsmodels.iolib.summary2 import summary_col
from statsmodels.tools.sm_exceptions import PerfectSeparationWarning, ValueWarning

from milr_stats import Aggregate, Geometric, Mean, MILogit, MIMNLogit, NoisyOr, Softmax, compare


def model_of(data, formula="y ~ x1 + x2", **keywords):
    return MIMNLogit.from_formula(formula, data, **{"bags": "bag", "baseline": "none"} | keywords)


@pytest.mark.parametrize("baseline", [0, 6])
def test_anes96_equals_mnlogit(baseline):
    data = sm.datasets.anes96.load_pandas()
    exog = sm.add_constant(data.exog)
    plain = sm.MNLogit((data.endog - baseline) % 7, exog).fit(disp=0)
    model = MIMNLogit(data.endog, exog, baseline=baseline)
    found = model.fit()
    assert list(found.params.columns) == [label for label in range(7) if label != baseline]
    for name in ("params", "bse", "llf", "aic", "bic"):
        assert_allclose(getattr(found, name), getattr(plain, name), rtol=0, atol=1e-8)
    assert_allclose(model.fit_reference().params, plain.params, atol=1e-8)
    effects, wanted = found.get_margeff(), plain.get_margeff()
    assert_allclose(effects.margeff, np.roll(wanted.margeff, baseline, 1), atol=1e-8)
    assert_allclose(effects.margeff_se, np.roll(wanted.margeff_se, baseline, 1), atol=1e-8)


def test_two_classes_equal_milogit(binary, fit):
    found = MIMNLogit.from_formula("y ~ C(g) + x1 + x2", binary, bags="bag").fit()
    assert_allclose(found.params[1], fit.params)
    assert_allclose(found.bse[1], fit.bse)
    assert_allclose(found.predict()[1], fit.predict())
    assert_allclose(
        found.get_prediction().summary_frame().xs(1, level="class"),
        fit.get_prediction().summary_frame(),
    )


def test_labels_stay_on_everything(multinomial, multi_fit):
    assert list(multi_fit.params.columns) == list(multi_fit.pvalues.columns) == ["crack", "dent"]
    probabilities = multi_fit.predict(multinomial)
    assert list(probabilities.columns) == ["crack", "dent", "none"]
    assert (multi_fit.predict(which="class") == probabilities.idxmax(axis=1)).all()
    labels = multinomial.groupby("bag")["y"].first()
    assert_allclose(multi_fit.pred_table(), pd.crosstab(labels, probabilities.idxmax(axis=1)))
    table = multi_fit.instances(multinomial)
    assert set(table.index[table["key[dent]"]]) == set(table.groupby("bag")["logit[dent]"].idxmax())
    assert "y=crack" in str(multi_fit.summary())
    assert_allclose(
        multi_fit.odds_ratios().loc["x1[dent]", "odds_ratio"],
        np.exp(multi_fit.params.loc["x1", "dent"]),
    )
    reference = multi_fit.model.fit_reference()
    assert (reference.classes, reference.baseline) == (["crack", "dent"], "none")
    assert "y=dent" in str(reference.summary())


def test_the_default_baseline_is_the_first(multinomial, multi_fit):
    ordered = multinomial.assign(y=pd.Categorical(multinomial["y"], ["none", "dent", "crack"]))
    gapped = multinomial.assign(y=multinomial["y"].map({"none": 2, "dent": 10, "crack": 35}))
    for data, columns in ((ordered, ["dent", "crack"]), (gapped, [10, 35])):
        found = model_of(data, baseline=None).fit()
        assert list(found.params.columns) == columns
        assert_allclose(found.params, multi_fit.params[["dent", "crack"]])


@pytest.mark.parametrize("rule", [Mean(), Geometric()], ids=repr)
def test_a_contrast_equals_a_change_of_baseline(multinomial, rule):
    one, other = (
        model_of(multinomial, pooling=rule, baseline=b).fit(inference="wald")
        for b in ("none", "dent")
    )
    for label in ("crack", "none"):
        assert_allclose(one.contrast(label, "dent")["coef"], other.params[label], atol=1e-8)
        assert_allclose(one.contrast(label, "dent")["std_err"], other.bse[label], atol=1e-8)


def test_wald_tests(multinomial):
    found = model_of(
        multinomial.assign(g=np.resize(list("abc"), len(multinomial))), "y ~ x1 + g"
    ).fit()
    z = found.contrast("crack", "dent").loc["x1", "z"]
    assert_allclose(found.wald_test("x1[crack] = x1[dent]").statistic, z**2)
    assert_allclose(found.t_test("x1[crack] = x1[dent]").tvalue, z)
    terms = found.wald_test_terms().table
    assert terms.loc["g", "df_constraint"] == 4
    assert_allclose(terms.loc["x1", "statistic"], found.wald_test("x1[crack], x1[dent]").statistic)
    pairs = found.t_test_pairwise("g").result_frame
    assert_allclose(
        pairs.loc["c-b[dent]", "P>|z|"], found.t_test("g[T.c][dent] = g[T.b][dent]").pvalue
    )
    with pytest.raises(ValueError, match=r"x1\[crack\]"):
        found.wald_test("x1 = 0")


def test_summary_col(fit, multi_fit):
    table = summary_col([fit, multi_fit]).tables[0]
    at = list(table.index).index("x1[dent]")
    wanted = [
        f"{multi_fit.params.loc['x1', 'dent']:.4f}",
        f"({multi_fit.bse.loc['x1', 'dent']:.4f})",
    ]
    assert list(table.iloc[at : at + 2, 1]) == wanted


def test_prediction_errors_follow_the_delta_method(multinomial, multi_fit):
    few, flat = multinomial.iloc[:20], multi_fit.params.to_numpy().ravel("F")
    jacobian = sm.tools.numdiff.approx_fprime(
        flat, lambda p: multi_fit.model.predict(p, few).to_numpy().ravel(), centered=True
    )
    wanted = np.sqrt(np.diag(jacobian @ multi_fit.cov_params() @ jacobian.T))
    assert_allclose(multi_fit.get_prediction(few).se, wanted, 1e-6)


def test_compare(multinomial, multi_fit):
    reference = multi_fit.model.fit_reference()
    rows = multinomial.sample(frac=1, random_state=0)
    shuffled = model_of(rows, "y ~ x1", baseline="dent", pooling=Aggregate()).fit()
    table = compare(multi_fit, reference, shuffled)
    assert_allclose(table["bic"], [multi_fit.bic, reference.bic, shuffled.bic])
    assert list(table["n_params"]) == [6, 6, 4]
    relabelled = multinomial.assign(y=multinomial["y"].mask(multinomial["bag"] == "b000", "dent"))
    for other in (multinomial.iloc[1:], relabelled):
        with pytest.raises(ValueError, match="different data"):
            compare(multi_fit, model_of(other).fit_reference())


def test_separation_is_reported(multinomial):
    x = np.random.default_rng(0).standard_normal(200)
    with pytest.warns(PerfectSeparationWarning):
        assert not MIMNLogit(np.digitize(x, [-0.5, 0.5]), sm.add_constant(x)).fit().converged
    even = multinomial["bag"].str[1:].astype(int) % 2 == 0
    data = multinomial.assign(line=np.where(even & (multinomial["y"] != "dent"), "B", "A"))
    with pytest.warns(
        PerfectSeparationWarning, match="Level 'B' of 'line' never occurs with the class 'dent'"
    ):
        assert not model_of(data, "y ~ x1 + line").fit().converged


def test_extreme_predictions_are_finite(multi_fit):
    found = multi_fit.predict(pd.DataFrame({"bag": [1, 2], "x1": [1e5, -1e5], "x2": 0}))
    assert_allclose(found, [[1, 0, 0], [0, 1, 0]], atol=1e-100)


def test_offsets(multinomial, multi_fit):
    moved = model_of(multinomial, offset=0.5 * multinomial["x1"]).fit()
    assert_allclose(moved.params.loc["x1"], multi_fit.params.loc["x1"] - 0.5)
    by_class = pd.DataFrame({"dent": multinomial["x1"], "crack": 2 * multinomial["x1"]})
    for offset in (by_class, by_class.to_numpy()[:, ::-1]):
        moved = model_of(multinomial, offset=offset).fit()
        assert_allclose(moved.params.loc["x1"], multi_fit.params.loc["x1"] - [2, 1])
        assert_allclose(moved.predict(multinomial, offset=offset), multi_fit.predict())


def test_bad_input(multinomial):
    with pytest.raises(ValueError, match="'crack', 'dent', 'none'"):
        model_of(multinomial, baseline="scratch")
    with pytest.raises(ValueError, match="probably continuous"):
        model_of(multinomial, "x1 ~ x2", bags=None, baseline=None)
    for rule in (NoisyOr(), Softmax(1)):
        with pytest.raises(ValueError, match="binary models only"):
            model_of(multinomial, pooling=rule)
    with pytest.warns(ValueWarning, match="'Dent ', 'dent'"):
        model_of(multinomial.assign(y=multinomial["y"].mask(multinomial["bag"] == "b000", "Dent ")))
    with pytest.warns(ValueWarning, match="unused categories 'rust'"):
        model_of(
            multinomial.assign(
                y=pd.Categorical(multinomial["y"], ["rust", "none", "dent", "crack"])
            )
        )
    with pytest.raises(ValueError, match="MIMNLogit"):
        MILogit.from_formula("y ~ x1", multinomial, bags="bag")


def test_the_summary_says_when_the_baseline_changes_the_model(multinomial):
    def says_so(**options):
        fit = MIMNLogit.from_formula("y ~ x1", multinomial, baseline="none", **options).fit()
        return "needs no key instance" in " ".join(str(fit.summary()).split())

    assert says_so(bags="bag")
    assert not says_so(bags="bag", pooling=Geometric())
    assert not says_so()
