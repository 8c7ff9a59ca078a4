"""Inputs that meet: counts with what a formula learns, and a design with every interval."""

import dask.dataframe as dd
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import logit
from statsmodels.tools.sm_exceptions import ValueWarning

from milr_stats import MIGaussianProcess, MILogit, NoisyOr, cross_validate, datasets


@pytest.fixture(scope="module")
def data():
    rows = datasets.make_bags(300, bag_size=(1, 4))
    bag = rows["bag"]
    return rows.assign(n=1 + 3 * (rows["x1"] < 0), w=1.0 + bag % 3, unit=bag % 6, stratum=bag % 2)


def model(terms, rows, **keywords):
    return MILogit.from_formula(f"label ~ {terms}", rows, bags="bag", pooling=NoisyOr(), **keywords)


def expanded(rows):
    return rows.loc[rows.index.repeat(rows["n"])].reset_index(drop=True)


@pytest.mark.parametrize(
    "terms",
    ["center(x1) + standardize(x2)", "bs(x1, df=4)", "I(x1 > x1.median()) + center(bag_size())"],
)
def test_a_formula_learns_from_counts_as_from_the_expanded_frame(data, terms):
    rows = data.sample(frac=1, random_state=0)
    rows.loc[0, "x1"] = np.nan
    with pytest.warns(ValueWarning, match="Dropped"):
        counted = model(terms, rows, counts="n", missing="drop")
    wanted = model(terms, expanded(rows).dropna())
    params = np.linspace(-1, 0.5, len(wanted.exog_names))
    assert_allclose(counted.score(params), wanted.score(params))


def test_partitions_learn_from_counts_too(data):
    counted = model("standardize(x1)", dd.from_pandas(data, 2), counts="n")
    assert_allclose(
        counted.loglike([-2, 1]), model("standardize(x1)", expanded(data)).loglike([-2, 1])
    )


def test_terms_that_cannot_follow_counts_say_so(data):
    with pytest.raises(ValueError, match="whatever its count"):
        model("x1.rank()", data, counts="n")
    with pytest.raises(ValueError, match=r"center\(x1\).*Make it a column"):
        model("center(x1)", data, counts=10**9)


def test_a_gaussian_process_with_counts_is_that_of_the_expanded_frame(data):
    rows = data[data["bag"] < 25]
    counted, wanted = (
        MIGaussianProcess.from_formula("label ~ x1 + x2", frame, bags="bag", counts=counts)
        .fit(1.5, 0.02, n_inducing=500)
        .predict()
        for frame, counts in ((rows, "n"), (expanded(rows), None))
    )
    assert_allclose(counted, wanted, atol=1e-4)


@pytest.mark.parametrize(
    ("weights", "options", "reference"),
    [
        ("w", {"cov_kwds": {"groups": "unit", "strata": "stratum"}}, stats.t(4)),
        (None, {"cov_type": "CR3", "cov_kwds": {"groups": "unit"}}, stats.t(5)),
        (None, {"use_t": True}, stats.norm),
    ],
)
def test_prevalence_and_predictions_have_the_degrees_of_freedom_of_the_design(
    data, weights, options, reference
):
    res = model("x1", data, sampling_weights=weights).fit(inference="wald", **options)
    critical = reference.isf(0.025)
    linear = res.get_prediction(which="linear").summary_frame()
    assert_allclose(linear["ci_upper"] - linear["predicted"], critical * linear["se"])
    share, error, _, upper = res.prevalence()
    assert_allclose(logit(upper) - logit(share), critical * error / (share * (1 - share)))


def test_folds_learn_from_counts_too(data):
    rows = data.sample(frac=1, random_state=0)
    counted, wanted = (
        cross_validate(
            model("I(x1 > x1.median())", frame, counts=counts), folds="stratum"
        ).predictions
        for frame, counts in ((rows, "n"), (expanded(rows), None))
    )
    assert_allclose(counted, wanted, atol=1e-6)


def test_the_bootstrap_keeps_the_strata_whatever_it_resamples(data):
    weighted = model("x1", data.assign(unit=data["unit"] // 2), sampling_weights="w")
    by_unit = weighted.fit(cov_kwds={"groups": "unit", "strata": "stratum"})
    by_bag = weighted.fit(cov_kwds={"strata": "stratum"})
    assert_allclose(by_bag.bootstrap(3, groups="unit").params, by_unit.bootstrap(3).params)
    assert_allclose(by_unit.bootstrap(3, kind="bags").params, by_bag.bootstrap(3).params)
