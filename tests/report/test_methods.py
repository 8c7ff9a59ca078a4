"""The paragraph for a paper says what this fit did, and nothing that it did not."""

import io

import numpy as np
import pytest
from statsmodels.genmod import families

import milr_stats as mi
from milr_stats.datasets import make_bags

DATA = make_bags(150, [-1.5, 1.5], bag_size=(2, 5)).assign(
    site=lambda d: d["bag"] % 10,
    week=lambda d: d["bag"] % 7,
    w=lambda d: 1 + d["bag"] % 3,
    y=lambda d: (1 + d["label"]) * (1 + d["bag"] % 4) ** 2,
)
MEANS, BY_SITE = {"pooling": mi.Geometric()}, {"cov_kwds": {"groups": "site"}}


def model(kind=mi.MILogit, formula="label ~ x1", **keywords):
    return kind.from_formula(formula, DATA, bags="bag", **keywords)


CASES = {
    "default": (
        lambda: model().fit(inference="widened"),
        ["logistic regression: label ~ x1", "150 groups", "2 to 5 each", "p fixed at 5", "draws"],
    ),
    "plain": (lambda: model(**MEANS).fit(), ["the mean of", "inverse of the expected", "normal"]),
    "clusters": (
        lambda: model(**MEANS).fit(cov_type="cluster", **BY_SITE),
        ["(CR3) over 10 clusters", "t with 9 degrees"],
    ),
    "survey": (
        lambda: model(sampling_weights="w", **MEANS).fit(**BY_SITE),
        ["sampling weights", "10 sampling units"],
    ),
    "assay": (lambda: model(sensitivity=0.95).fit(), ["noisy-or", "sensitivity (0.95)", "chosen"]),
    "counts": (
        lambda: model(mi.MIGLM, "y ~ x1", family=families.Poisson(), **MEANS).fit(),
        ["Poisson family, log link", "overdispersion"],
    ),
    "cox": (lambda: model(mi.MIPHReg, "y ~ x1", **MEANS).fit(), ["Efron", "partial likelihood"]),
    "crossed": (
        lambda: model(mi.MIGLM, "y ~ x1 + (1 | site) + (1 | week)", **MEANS).fit(),
        ["intercepts for site and week", "Laplace", "Satterthwaite", "profile likelihood"],
    ),
    "ridge": (lambda: model().fit_regularized(0.1, 0), ["(ridge) of strength 0.1", "no standard"]),
    "process": (lambda: model(mi.MIGaussianProcess).fit(1, 0.1, n_inducing=5), ["length scale 1"]),
}


@pytest.mark.parametrize("name", CASES)
def test_it_describes_the_fit(name):
    fit, phrases = CASES[name]
    text = (res := fit()).methods()
    assert [phrase for phrase in phrases if phrase not in text] == []
    assert f"milr_stats {mi.__version__}" in text and "\n" not in text
    assert ("draws" in text) == (getattr(res, "inference", None) == "widened")
    if name != "process":
        res.save(file := io.BytesIO(), remove_data=True)
        assert mi.load(io.BytesIO(file.getvalue())).methods() == text


def test_it_says_that_the_rule_was_chosen_and_why():
    data = make_bags(400, [0, 0], bag_size=(1, 30))
    size = data.groupby("bag").size()
    data["label"] = data["bag"].map(
        np.random.default_rng(1).logistic(size=400) < 2 * np.log(size) - 5
    )
    res = mi.MILogit.from_formula("label ~ x1", data, bags="bag").fit()
    assert "chosen from the data" in res.methods() and "Log bag size" in res.methods()
    # Size alone is no finding about the slopes.
    assert res.llr_pvalue > 0.05
