"""Few clusters, two-way clusters, and terms that rest on one cluster."""

import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats
from statsmodels.tools.sm_exceptions import PerfectSeparationWarning

from milr_stats import MIGLM, Aggregate, Geometric, MILogit, MIMNLogit, MIPHReg, cross_validate


def trapped(n_traps=12, n_dates=10, seed=0):
    """A row for each trap and date, which both move x and y. A house is part of a trap's rows."""
    rng = np.random.default_rng(seed)
    trap, date = np.divmod(np.arange(n_traps * n_dates), n_dates)
    x, y = (
        rng.normal(size=n_traps)[trap] + rng.normal(size=n_dates)[date] + rng.normal(size=len(trap))
        for _ in range(2)
    )
    columns = {"trap": trap, "date": date, "house": 2 * trap + date % 2, "row": range(len(x))}
    return pd.DataFrame({"x": x, "y": y, "high": 1 * (y > 0), "treated": 1 * (trap == 3)} | columns)


def fit(data, groups, cov_type="cluster", formula="y ~ x", kind=MIGLM):
    model = kind.from_formula(formula, data, bags="row", pooling=Geometric())
    return model.fit(cov_type=cov_type, cov_kwds={"groups": groups})


def ols(data, groups, formula="y ~ x"):
    codes = data[groups].to_numpy()
    return smf.ols(formula, data).fit(cov_type="cluster", cov_kwds={"groups": codes})


def jackknifed(data, name):
    whole, ids = smf.ols("y ~ x", data).fit().params, data[name].unique()
    moves = np.array([smf.ols("y ~ x", data[data[name] != g]).fit().params - whole for g in ids])
    return (len(ids) - 1) / len(ids) * moves.T @ moves


def text_of(results):
    return " ".join(str(results.summary()).split())


def test_few_clusters_get_the_jackknife_and_t():
    data = trapped(8)
    res = fit(data, "trap")
    assert "Covariance Type: CR3" in text_of(res)
    assert_allclose(res.cov_params(), jackknifed(data, "trap"))
    assert_allclose(res.pvalues, 2 * stats.t.sf(np.abs(res.tvalues), 7))
    assert fit(trapped(49, 2), "trap").cov_type == "CR3"


@pytest.mark.parametrize("groups", ["trap", ["trap", "date"]])
@pytest.mark.parametrize(("cov_type", "size"), [("CR1", 12), ("cluster", 50)])
def test_cr1_and_many_clusters_are_as_in_statsmodels(groups, cov_type, size):
    data = trapped(size + 1, size)
    ours, theirs = fit(data, groups, cov_type), ols(data, groups)
    assert ours.cov_type == cov_type
    assert_allclose(ours.cov_params(), theirs.cov_params())
    assert_allclose(ours.pvalues, theirs.pvalues)


def test_few_crossed_clusters_get_a_jackknife_each():
    data = trapped(8, 6)
    res, cells = fit(data, ["trap", "date"]), ols(data, "row").cov_params()
    assert_allclose(res.cov_params(), jackknifed(data, "trap") + jackknifed(data, "date") - cells)
    assert res.df_resid_inference == 5
    res.remove_data()
    text = text_of(pickle.loads(pickle.dumps(res)))
    assert all(part in text for part in ("CR3, two-way", "of trap: 8", "of date: 6"))


def test_two_ways_may_be_given_as_values():
    data = trapped()
    named, table = fit(data, ["trap", "date"]), data[["trap", "date"]]
    arrays = [table["trap"].to_numpy(), table["date"].to_numpy()]
    for groups in (table, table.to_numpy(), pd.MultiIndex.from_frame(table), arrays):
        assert_allclose(fit(data, groups).bse, named.bse)


def test_a_negative_two_way_variance_gives_way_to_that_of_the_cells():
    data = trapped(6, 6)
    data["y"] = (-1) ** (data["trap"] + data["date"])
    assert ols(data, ["trap", "date"], "y ~ 1").cov_params().iloc[0, 0] < 0
    assert_allclose(fit(data, ["trap", "date"], "CR1", "y ~ 1").bse, ols(data, "row", "y ~ 1").bse)


@pytest.mark.parametrize("groups", [["trap", "house"], ["house", "trap"], ["row", "trap", "house"]])
def test_nested_groups_are_clustered_by_the_outermost(groups):
    data = trapped()
    res = fit(data, groups)
    assert_allclose(res.bse, fit(data, "trap").bse)
    assert "Clusters of trap: 12" in text_of(res)
    assert "two-way" not in text_of(res)


def test_what_cannot_take_crossed_clusters_whole_says_so():
    data = trapped().assign(third=lambda d: d["row"] % 7)
    with pytest.raises(ValueError, match="two ways at most"):
        fit(data, ["trap", "date", "third"])
    res, errors = fit(data, ["trap", "date"]), {"groups": ["trap", "date"]}
    for task in (
        res.bootstrap,
        res.permutation_test,
        lambda: cross_validate(res.model, cov_type="cluster", cov_kwds=errors),
    ):
        with pytest.raises(ValueError, match="both date and trap whole"):
            task()


@pytest.mark.parametrize("cov_type", ["CR1", "CR3", "survey"])
@pytest.mark.parametrize(
    ("kind", "response"), [(MIGLM, "y"), (MIMNLogit, "high"), (MIPHReg, "np.exp(y)")]
)
def test_a_term_of_one_cluster_has_no_error(cov_type, kind, response):
    res = fit(trapped(), "trap", cov_type, f"{response} ~ x + treated", kind)
    table = res.tidy().iloc[:, -6:]
    assert table.iloc[-1].isna().tolist() == [False] + [True] * 5
    assert table.iloc[:-1].notna().all(axis=None)
    assert "no standard error for 'treated" in text_of(pickle.loads(pickle.dumps(res)))


def test_every_test_of_such_a_term_is_nan():
    data = trapped()
    res, theirs = fit(data, "trap", "CR1", "y ~ x + treated"), ols(data, "trap", "y ~ x + treated")
    assert_allclose(res.cov_params().iloc[:2, :2], theirs.cov_params().iloc[:2, :2])
    assert res.cov_params()["treated"].isna().all()
    assert np.isnan(res.t_test("x = 0, treated = x").pvalue).tolist() == [False, True]
    assert np.isnan(res.wald_test("x = 0, treated = 0", scalar=True).pvalue)
    assert res.wald_test_terms().table["pvalue"].isna().tolist() == [False, False, True]


@pytest.mark.parametrize("cov_type", ["CR1", "CR3"])
def test_the_clusters_own_dummies_leave_the_slopes_their_errors(cov_type):
    data = trapped().assign(row=lambda d: d["row"] // 2)
    data["y"] = data.groupby("row")["y"].transform("mean")
    model = MIGLM.from_formula("y ~ C(trap) + x", data, bags="row", pooling=Aggregate(5))
    res = model.fit(cov_type=cov_type, cov_kwds={"groups": "trap"}, inference="wald")
    assert res.bse.dropna().index.tolist() == ["x"]


@pytest.mark.parametrize("cov_type", ["CR1", "CR3"])
def test_a_term_that_separates_leaves_the_others_as_they_were(cov_type):
    data = trapped().assign(rare=lambda d: (d["row"] % 13 == 0) * (1 - d["high"]))
    options = ["trap", "date"], cov_type
    with pytest.warns(PerfectSeparationWarning):
        res = fit(data, *options, "high ~ x + treated + rare", MILogit)
    rest = fit(data[data["rare"] == 0], *options, "high ~ x + treated", MILogit)
    assert np.isnan(res.bse["treated"])
    # The small-sample factor counts the bags that separate.
    assert_allclose(res.bse["x"], rest.bse["x"], rtol=0.02)


def test_a_term_of_two_clusters_keeps_its_error():
    data = trapped().assign(treated=lambda d: 1 * (d["trap"] < 2))
    assert fit(data, "trap", formula="y ~ x + treated").bse.notna().all()


@pytest.mark.parametrize("cov_type", ["cluster", "CR1"])
def test_dask_gives_the_same_errors(cov_type):
    data, options = trapped(), (["trap", "date"], cov_type, "high ~ x + treated")
    lazy = fit(dd.from_pandas(data, npartitions=3), *options, MILogit)
    assert lazy.bse.isna().tolist() == [False, False, True]
    assert_allclose(lazy.bse, fit(data, *options, MILogit).bse, rtol=1e-6)
