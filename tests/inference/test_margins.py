"""Marginal effects: against statsmodels on single instances, and against predictions on bags."""

import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

from milr_stats import MILogit
from milr_stats.datasets import make_bags


@pytest.fixture
def data():
    frame = make_bags(200).sample(frac=1, random_state=0)
    rng = np.random.default_rng(0)
    return frame.assign(t=rng.integers(2, size=len(frame)), g=rng.choice(list("abc"), len(frame)))


def fit_of(formula, data, **keywords):
    return MILogit.from_formula(formula, data, **{"bags": "bag"} | keywords).fit(n_starts=1)


@pytest.mark.parametrize("at", ["overall", "mean"])
@pytest.mark.parametrize("dummy", [False, True])
@pytest.mark.parametrize("held", [{}, {"x1": 9.0}, {"t": 1, "x2": -0.5}])
def test_at_and_atexog_equal_statsmodels(data, at, dummy, held):
    formula = "label ~ x1 + t + x2"
    plain = smf.logit(formula, data).fit(disp=0)
    by_position = {plain.model.exog_names.index(name): value for name, value in held.items()}
    wanted = plain.get_margeff(at, atexog=by_position or None, dummy=dummy)
    arrays = MILogit(data["label"], sm.add_constant(data[["x1", "t", "x2"]]), None).fit()
    for fit in (fit_of(formula, data, bags=None), arrays):
        for atexog in (held, by_position):
            found = fit.get_margeff(at, atexog=atexog, dummy=dummy)
            assert_allclose(found.margeff, wanted.margeff, atol=1e-8)
            assert_allclose(found.margeff_se, wanted.margeff_se, atol=1e-8)


@pytest.mark.parametrize("dummy", [False, True])
@pytest.mark.parametrize("terms", ["C(t) + x1 + t:x1", "t:x1 + x1 + I(t > 0) + C(t):x2"])
def test_a_column_has_one_effect_through_all_its_terms(data, terms, dummy):
    fit = fit_of(f"label ~ {terms}", data)
    effects = fit.get_margeff(dummy=dummy).margeff.drop(["x1", "x2"], errors="ignore")
    wanted = fit.predict(data.assign(t=1)).mean() - fit.predict(data.assign(t=0)).mean()
    assert_allclose(effects, [wanted])


def test_atexog_sets_a_variable_in_every_term(data):
    fit = fit_of("label ~ g * x1 + I(x1**2) + x2", data.astype({"g": "category"}))
    effects = fit.get_margeff(atexog={"x1": 0.5, "g": "b"}).margeff

    def mean(x1=0.5, g="b"):
        return fit.predict(data.assign(x1=x1, g=g)).mean()

    assert_allclose(effects["x1"], (mean(0.50001) - mean(0.49999)) / 2e-5, 1e-6)
    assert_allclose(effects["g[T.c]"], mean(g="c") - mean(g="a"))


def test_at_the_mean_bags_keep_their_sizes_and_weights_count(data):
    data = data.assign(w=1 + data["bag"] % 3)
    fit = fit_of("label ~ x1 + x2", data, freq_weights="w")
    centre = {name: np.average(data[name], weights=data["w"]) for name in ("x1", "x2")}
    p = fit.predict(data.assign(**centre))
    wanted = np.average(p * (1 - p), weights=1 + p.index % 3) * fit.params[["x1", "x2"]]
    assert_allclose(fit.get_margeff("mean").margeff, wanted, 1e-7)


@pytest.mark.parametrize("term", ["x1", "I(x1 / 3)", "center(x1)"])
def test_effects_do_not_depend_on_the_origin(data, term):
    near, far = (
        fit_of(f"label ~ {term} + x2", data.assign(x1=data["x1"] + shift)).get_margeff()
        for shift in (0, 1e10)
    )
    assert_allclose(far.summary_frame().iloc[:, :2], near.summary_frame().iloc[:, :2], 1e-4)


def test_a_step_in_a_term_is_no_slope(data):
    data = data.assign(x2=data["x2"].round())
    found = fit_of("label ~ x1 + x2 + np.where(x2 >= 1, 1, 0)", data).get_margeff().margeff
    wanted = fit_of("label ~ x1 + x2 + I(x2 >= 1)", data).get_margeff().margeff
    assert_allclose(found["x2"], wanted["x2"], 1e-6)


@pytest.mark.parametrize(
    ("atexog", "message"),
    [
        ({"age": 1}, "'age' is not a variable"),
        ({9: 1}, "9 is not a variable"),
        ({"g": "z"}, "unseen level"),
        ({"x1": np.nan}, "one value"),
        ({"x1": -20}, "not defined"),
        ({1: "a"}, "finite number"),
    ],
)
def test_bad_atexog_is_named(data, atexog, message):
    with pytest.raises(ValueError, match=message):
        fit_of("label ~ g + np.log(x1 + 10)", data).get_margeff(atexog=atexog)


@pytest.mark.parametrize("at", ["overall", "mean"])
def test_counts_give_the_effects_of_repeated_rows(data, at):
    data = data.assign(n=1 + (data["x1"] > 0) + data["t"])
    formula = "label ~ x1 + x2 + np.log(bag_size())"
    found = fit_of(formula, data, counts="n").get_margeff(at)
    wanted = fit_of(formula, data.loc[data.index.repeat(data["n"])]).get_margeff(at)
    assert list(found.margeff.index) == ["x1", "x2"]
    assert_allclose(found.margeff, wanted.margeff, 1e-6)
    assert_allclose(found.margeff_se, wanted.margeff_se, 1e-5)
