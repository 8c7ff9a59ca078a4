"""What only the user can know is refused with the choice, by every way in."""

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from statsmodels.tools.sm_exceptions import MissingDataError, ValueWarning

from milr_stats import (
    Aggregate,
    Geometric,
    Mean,
    MIGaussianProcess,
    MILogit,
    MIMNLogit,
    NoisyOr,
    Stage,
    datasets,
    io,
)

WAYS = pytest.mark.parametrize("way", ["formula", "arrays", "dask"])


@pytest.fixture(autouse=True)
def one_thread():
    with dask.config.set(scheduler="synchronous"):
        yield


@pytest.fixture
def d():
    data = datasets.make_bags(40, bag_size=4)
    bag = data["bag"]
    return data.assign(
        one=1.0,
        name=bag.map("b{}".format),
        site=(bag % 8).map("s{}".format),
        kind=np.array(["ok", "burn", "chip"])[bag % 3],
    )


def model_of(data, way="formula", kind=MILogit, y="label", bags="bag", **keywords):
    keywords.setdefault("pooling", Geometric())
    if way == "arrays":
        if isinstance(weights := keywords.get("freq_weights"), str):
            keywords["freq_weights"] = data[weights]
        return kind(data[y], data[["one", "x1"]], data[bags], **keywords)
    data = dd.from_pandas(data, npartitions=2) if way == "dask" else data
    return kind.from_formula(f"{y} ~ x1", data, bags=bags, **keywords)


@WAYS
def test_a_bag_may_go_whole_but_not_shrink(d, way):
    holed = d.assign(x1=d["x1"].mask(d.index == 9))
    with pytest.raises(MissingDataError, match=r"'x1'.*bags 2 .*'drop_bags'.*'drop'"):
        model_of(holed, way)
    for data, missing, clean in (
        (holed, "drop", d.drop(index=9)),
        (holed, "drop_bags", d[d["bag"] != 2]),
        (d.assign(x1=d["x1"].mask(d["bag"] == 2)), None, d[d["bag"] != 2]),
        (holed.assign(label=d["label"].mask(d["bag"] == 2)), None, d[d["bag"] != 2]),
    ):
        with pytest.warns(ValueWarning, match="Dropped"):
            found = model_of(data, way, missing=missing)
        assert_allclose(found.loglike([0.1, 1]), model_of(clean).loglike([0.1, 1]))


def test_a_bag_that_goes_whole_may_not_shrink_another_stages_pool(d):
    data = d.assign(row=d["bag"] // 4 * 4 + d.index % 4, result=1, x1=d["x1"].mask(d["bag"] == 2))
    options = {"pooling": NoisyOr(), "stages": [Stage("result", bags="row")], "sensitivity": 0.9}
    with pytest.raises(MissingDataError, match="bags 0, 1, 3 with"):
        model_of(data, **options)


def test_new_data_lose_no_row(d):
    found = model_of(d).fit().predict(d.assign(x1=d["x1"].mask(d.index == 9)))
    assert list(found.index[found.isna()]) == [2]


@WAYS
@pytest.mark.parametrize("dtype", [object, "category"])
def test_text_classes_need_a_baseline_where_it_changes_the_model(d, way, dtype):
    options = {"data": d.astype({"kind": dtype}), "way": way, "kind": MIMNLogit, "y": "kind"}
    with pytest.raises(ValueError, match=r"baseline=.*'burn', 'chip', 'ok'"):
        model_of(**options, pooling=Aggregate(5))
    assert model_of(**options, pooling=Aggregate(5), baseline="ok").baseline == "ok"
    assert model_of(**options, pooling=Mean()).baseline == "burn"


def test_an_order_or_single_rows_settle_the_baseline(d):
    def baseline(labels, bags="bag", kind=MIMNLogit):
        data = d.assign(kind=labels)
        return model_of(data, kind=kind, y="kind", bags=bags, pooling=Aggregate(5)).baseline

    assert baseline(d["bag"] % 3) == 0
    assert baseline(pd.Categorical(d["kind"], ["ok", "chip", "burn"])) == "ok"
    assert baseline(pd.Categorical(d["kind"], ordered=True)) == "burn"
    assert baseline(d["kind"], bags=None) == "burn"
    with pytest.raises(ValueError, match="baseline="):
        baseline(d["kind"], kind=MIGaussianProcess)
    with pytest.raises(ValueError, match="baseline="), pytest.warns(match="unused"):
        baseline(pd.Categorical(d["kind"], ["sound", "ok", "chip", "burn"]))


@WAYS
def test_fractional_freq_weights_are_pointed_to_sampling_weights(d, way):
    with pytest.raises(ValueError, match=r"is 1\.5 in bag 3.*sampling_weights="):
        model_of(d.assign(w=np.where(d["bag"] == 3, 1.5, 2)), way, freq_weights="w")
    assert model_of(d.assign(w=2.0), way, freq_weights="w").nobs == 80


@pytest.mark.parametrize("code", ["[Not Available]", "#N/A", " n/a", "None", "Unknown", "-", "?"])
def test_a_code_for_missing_is_no_id(d, code):
    coded = d.assign(**{name: d[name].mask(d["bag"] > 36, code) for name in ("name", "site")})
    fit = model_of(d, bags="name").fit()
    for call in (
        lambda: model_of(coded, bags="name"),
        lambda: model_of(coded.astype({"name": "category"}), "arrays", bags="name"),
        lambda: fit.predict(coded),
        lambda: io.to_bags(coded, bag="name", label=None, features=["x1"]),
        lambda: model_of(coded).fit(cov_type="cluster", cov_kwds={"groups": "site"}),
        lambda: MILogit.from_formula("label ~ x1 + (1 | site)", coded, bags="bag"),
    ):
        with pytest.raises(ValueError, match="looks like a missing value"):
            call()
    assert model_of(coded, bags="name", subset=d["bag"] <= 36).nobs == 37


def test_a_code_for_missing_on_dask_in_a_pair_and_as_a_class(d):
    columns = ("name", "site", "kind")
    coded = d.assign(**{c: d[c].mask(d["bag"] > 36, "[Not Available]") for c in columns})
    for call in (
        lambda: model_of(coded, "dask", bags="name"),
        lambda: model_of(coded, "dask").fit(cov_type="cluster", cov_kwds={"groups": "site"}),
        lambda: model_of(coded, bags=["site", "bag"]),
        lambda: model_of(coded, kind=MIMNLogit, y="kind"),
    ):
        with pytest.raises(ValueError, match=r"'\[Not Available\]', which looks like a missing"):
            call()
    assert model_of(d.assign(drug="none"), bags=["bag", "drug"]).nobs == 40
    assert len(model_of(coded, kind=MIMNLogit, y="kind", baseline="[Not Available]").classes) == 4


def test_a_bare_array_in_doubtful_order_is_refused(d):
    by_bag = pd.Series(np.linspace(0.8, 0.99, 40), d["name"].unique()).sort_index()
    options = {"bags": "name", "pooling": NoisyOr()}
    fit = model_of(d, **options).fit(n_starts=1)
    for call in (
        lambda given: model_of(d, **options, sensitivity=given).loglike([0, 1]),
        lambda given: model_of(d, "arrays", **options, sensitivity=given).loglike([0, 1]),
        lambda given: fit.predict(d, sensitivity=given),
    ):
        with pytest.raises(ValueError, match="Series indexed by bag id"):
            call(by_bag.to_numpy())
        assert_allclose(call(by_bag), call(d["name"].map(by_bag).to_numpy()))
        assert_allclose(call(np.full(40, 0.9)), call(0.9))


@pytest.mark.parametrize("negative", ["({:.3f})", "{:.3f}-"])
def test_an_accountants_negative_numbers_are_no_factor(d, negative):
    text = [negative.format(1 - x) if x < 1 else f"{x:.3f}" for x in d["x1"]]
    with pytest.raises(ValueError, match="numbers as text"):
        model_of(d.assign(x1=text))


def term_of(function, data, term="f(x1)", **keywords):
    options = {"bags": "bag", "pooling": Geometric(), "eval_env": {"f": function}}
    return MILogit.from_formula(f"label ~ {term}", data, **options, **keywords)


@pytest.mark.parametrize(
    "fill",
    [
        lambda x: x.fillna(0),
        lambda x: np.tanh(np.nan_to_num(x)),
        lambda x: np.where(pd.isna(x), 3, x),
        lambda x: [1 if v != v else v * v for v in x],
        lambda x: 1.0 * x.isna(),
    ],
)
def test_a_function_that_fills_gaps_does_so_however_it_is_written(d, fill):
    holed = d.assign(x1=d["x1"].mask(d.index % 7 == 0))
    wanted = model_of(d.assign(x1=fill(holed["x1"])))
    for function in (fill, lambda x: fill(x)):
        assert_array_equal(term_of(function, holed).exog, wanted.exog)
    lazily = term_of(function, dd.from_pandas(holed, npartitions=2))
    assert_allclose(lazily.loglike([0, 1]), wanted.loglike([0, 1]))
    assert_allclose(lazily.predict([0, 1], holed[:4]), wanted.predict([0, 1])[:1])


@pytest.mark.parametrize(
    ("term", "function"),
    [
        ("f(x1)", lambda x: np.where(x > 0, x, 0)),
        ("f(x1)", lambda x: np.where(x < 0, -1, np.where(x > 0, 1, 0))),
        ("f(x1)", lambda x: np.select([x < 0, x >= 0], [1, 2])),
        ("f(x1)", lambda x: np.digitize(x.to_numpy(), [0, 1])),
        ("x1.apply(f)", lambda value: max(0, value)),
        ("f(kind)", lambda kind: np.where(kind.str.startswith("o"), 1, 0)),
        ("f(kind, x1)", lambda kind, x: (kind.fillna("ok") == "ok") * (x > 0)),
    ],
)
def test_a_function_that_only_compares_a_gap_has_no_value_there(d, term, function):
    holed = d.assign(**{name: d[name].mask(d.index % 7 == 0) for name in ("x1", "kind")})
    for one in (function, lambda *args: function(*args)):
        with pytest.warns(ValueWarning, match="Dropped 23 rows"):
            found = term_of(one, holed, term, missing="drop")
        assert_array_equal(found.exog, term_of(function, holed.dropna(), term).exog)


def test_a_function_may_fill_in_text(d):
    holed = d.assign(kind=d["kind"].mask(d["kind"] == "ok"))
    found = term_of(lambda kind: kind.fillna("ok"), holed, "f(kind)")
    assert_array_equal(found.exog, term_of(None, d, "kind").exog)


def test_a_term_that_would_ignore_the_counts_is_refused(d):
    d["n"], mean, most = (
        1 + d.index % 3,
        *(f"x1.groupby(bag).transform('{how}')" for how in ("mean", "max")),
    )
    with pytest.raises(ValueError, match="whatever its count"):
        term_of(None, d, mean, counts="n")
    with pytest.raises(ValueError, match="whatever its count"):
        term_of(None, d, mean).predict([0, 1], d, counts="n")
    copies = term_of(None, d.loc[d.index.repeat(d["n"])], most)
    assert_allclose(term_of(None, d, most, counts="n").loglike([0, 1]), copies.loglike([0, 1]))


def test_rows_numbered_afresh_are_not_taken_for_bag_ids():
    data = datasets.make_bags(30).rename(index="cell{}".format)
    with pytest.raises(ValueError, match="row labels or bag ids"):
        MILogit.from_formula(
            "label ~ x1", data, bags="bag", offset=pd.Series(data["x2"].to_numpy())
        )
