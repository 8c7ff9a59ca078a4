"""Data as people have it gives the same fit as clean data."""

import numpy as np
import pandas as pd
import patsy
import polars as pl
import pytest
import statsmodels.formula
from numpy.testing import assert_allclose
from statsmodels.tools.sm_exceptions import MissingDataError, ValueWarning

from milr_stats import Geometric, MILogit

FORMULA = "y ~ C(g) + x1 + x2"


def fit_of(data, formula=FORMULA, **keywords):
    return MILogit.from_formula(formula, data, **{"bags": "bag"} | keywords).fit(n_starts=1)


def with_empty_rows(d):
    return d.set_axis(2 * d.index).reindex(range(2 * len(d) + 3))


VARIANTS = {
    "shuffled": lambda d: d.sample(frac=1, random_state=0),
    "integer ids": lambda d: d.assign(bag=d["bag"].str[1:].astype(int) * -7),
    "categorical ids": lambda d: d.assign(
        bag=pd.Categorical(d["bag"], ["no", *d["bag"].unique()[::-1]])
    ),
    "duplicated index": lambda d: d.set_axis([5] * len(d)),
    "text index": lambda d: d.set_axis("row" + d.index.astype(str)),
    "two-level index": lambda d: d.set_index([d["site"], d.index]),
    "signs": lambda d: d.assign(y=2 * d["y"] - 1),
    "bool": lambda d: d.assign(y=d["y"] == 1),
    "float labels": lambda d: d.assign(y=d["y"].astype("float32")),
    "categorical labels": lambda d: d.assign(y=pd.Categorical(d["y"], [1, 0])),
    "nullable": lambda d: d.assign(y=d["y"] == 1).convert_dtypes(),
    "arrow": lambda d: d.convert_dtypes(dtype_backend="pyarrow"),
    "object": lambda d: d.astype(object),
    "polars": pl.from_pandas,
    "unused level": lambda d: d.assign(g=pd.Categorical(d["g"], ["a", "u", "v", "w"])),
    "label on first row": lambda d: d.assign(y=d["y"].mask(d["bag"].duplicated())),
    "bool on first row": lambda d: d.assign(
        y=(d["y"] == 1).astype("boolean").mask(d["bag"].duplicated())
    ),
    "empty rows": with_empty_rows,
    "irrelevant gaps": lambda d: d.assign(site=np.nan),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variant_gives_the_clean_fit(binary, fit, name):
    data = VARIANTS[name](binary)
    found = fit_of(data)
    assert_allclose(found.params, fit.params, atol=1e-9)
    assert_allclose(found.bse, fit.bse, atol=1e-9)
    assert found.nobs == 400
    assert_allclose(np.sort(found.predict(data)), np.sort(fit.predict()), atol=1e-9)


def test_the_callers_frame_is_neither_changed_nor_watched(binary, fit):
    before = binary.copy(deep=True)
    model = MILogit.from_formula(FORMULA, binary, bags="bag")
    pd.testing.assert_frame_equal(binary, before)
    binary.loc[:, ["x1", "y"]] = 0
    assert_allclose(model.fit().get_margeff().margeff, fit.get_margeff().margeff)


def test_subset_selects_the_ids_too(binary):
    data = binary.sample(frac=1, random_state=1)
    mask = data["site"] < "s15"
    wanted = fit_of(data[mask]).params
    for subset in (mask, mask.to_numpy(), data.index[mask]):
        assert_allclose(fit_of(data, subset=subset).params, wanted)
    assert_allclose(fit_of(data, subset=mask, bags=binary["bag"]).params, wanted)


def test_arrays_and_series_by_bag_id(binary, fit):
    exog = patsy.dmatrix("C(g) + x1 + x2", binary, return_type="dataframe")
    by_bag = binary.groupby("bag")["y"].first().iloc[::-1]
    for found in (
        MILogit(binary["y"].to_numpy(), exog.to_numpy(), binary["bag"].tolist()).fit(),
        MILogit(by_bag, exog, binary["bag"], freq_weights=0 * by_bag + 1).fit(),
    ):
        assert_allclose(found.params, fit.params)
        assert_allclose(found.predict(exog, bags=binary["bag"]), fit.predict())
    with pytest.raises(ValueError, match="pass bags="):
        found.predict(exog)


def test_dot_leaves_out_the_arguments(binary):
    data = binary.drop(columns="site").assign(w=2, o=0.1).rename(columns={"x2": "dose (mg)"})
    found = fit_of(data, "y ~ .", freq_weights="w", offset="o")
    assert list(found.params.index) == ["Intercept", "g[T.v]", "g[T.w]", "x1", "Q('dose (mg)')"]
    assert list(fit_of(data, "y ~ . - g - w - o - 1").params.index) == ["x1", "Q('dose (mg)')"]


def test_dot_with_5000_columns():
    values = np.random.default_rng(0).standard_normal((60, 5000))
    data = (
        pd.DataFrame(values)
        .add_prefix("x")
        .copy()
        .assign(bag=np.arange(60) // 2, y=np.arange(60) // 30)
    )
    model = MILogit.from_formula("y ~ .", data, bags="bag")
    assert_allclose(model.exog[:, 1:], values)
    assert model.fit_regularized(1.0, L1_wt=0).converged


@pytest.mark.parametrize(
    "terms",
    [
        "g * x1 + I(x2**2)",
        "0 + g + g:x1",
        "C(g, Sum):C(x1 > 0)",
        "bs(x1, df=4) + standardize(x2) + center(x1 * x2):g",
        "cr(x1, df=3) - 1",
    ],
)
def test_designs_equal_patsys_and_carry_over(binary, terms):
    model = MILogit.from_formula(f"y ~ {terms}", binary, bags="bag", pooling=Geometric())
    wanted = patsy.dmatrix(terms, binary, return_type="dataframe")
    assert model.exog_names == list(wanted.columns)
    assert_allclose(model.exog, wanted, atol=1e-12)
    found, few = model.fit(), binary[binary["bag"] == "b000"]
    assert_allclose(found.predict(few), found.predict()[["b000"]])


def test_the_callers_functions_and_variables(binary, fit):
    factor = 2

    def halved(x):
        return x / factor

    found = MILogit.from_formula("y ~ C(g) + halved(x1) + I(x2 * factor)", binary, bags="bag").fit()
    assert_allclose(found.params.iloc[-2:], fit.params.iloc[-2:] * [2, 0.5])
    assert_allclose(found.predict(binary), fit.predict())
    with pytest.raises(ValueError, match="'formula'"):
        MILogit.from_formula("y ~ formula", binary, bags="bag")


def test_either_formula_engine(binary, fit, monkeypatch):
    pytest.importorskip("formulaic")
    monkeypatch.setattr(statsmodels.formula.options, "formula_engine", "formulaic")
    found = fit_of(binary)
    assert_allclose(found.wald_test("x1 = x2").statistic, fit.wald_test("x1 = x2").statistic)
    assert_allclose(found.t_test("x1 = 1").pvalue, fit.t_test("x1 = 1").pvalue)


def test_other_labels_need_positive(binary, fit):
    data = binary.assign(y=binary["y"].map({0: "inert", 1: "active"}))
    for labels in (data, binary.assign(y=binary["y"] + 1)):
        with pytest.raises(ValueError, match="positive="):
            fit_of(labels)
    found = fit_of(data, positive="active")
    assert_allclose(found.params, fit.params)
    assert set(found.predict(which="class")) == {"inert", "active"}


def test_missing_covariates(binary, fit):
    holed = binary.assign(x1=binary["x1"].mask(binary.index == 1))
    with pytest.warns(ValueWarning, match="1 row .* 'x1', which made 1 bag smaller"):
        found = fit_of(holed, missing="drop")
    assert_allclose(found.params, fit_of(binary.drop(1)).params)
    assert "1 row dropped" in str(found.summary())
    with pytest.warns(ValueWarning, match="removed 1 bag"):
        found = fit_of(holed, missing="drop_bags")
    assert_allclose(found.params, fit_of(binary[binary["bag"] != "b000"]).params)
    with pytest.raises(MissingDataError, match="b000"):
        fit_of(holed, missing="raise")
    for which in ("mean", "linear", "class", "true"):
        assert fit.predict(holed, which=which).isna().tolist() == [True] + [False] * 399
    assert fit.get_prediction(holed).summary_frame().isna().all(axis=1).sum() == 1
    table = fit.instances(holed)
    assert table["logit"].isna().sum() == 1
    assert not table.loc[table["bag"] == "b000", "key"].any()


def edited(column, value, row=0):
    def edit(data):
        kind = object if isinstance(value, str) else data[column].dtype
        return data.assign(**{column: data[column].astype(kind).mask(data.index == row, value)})

    return edit


BAD = {
    "Bag 'b000' has conflicting labels": edited("y", 0, 1),
    "No bag id on 1 row": edited("bag", None, 3),
    "No bag id": edited("bag", " ", 3),
    "one class only": lambda d: d.assign(y=1),
    "3 labels": lambda d: d.assign(y=d["y"].mask(d["bag"] == "b000", 2)),
    "'x1' is infinite": edited("x1", np.inf),
    "'x1' holds numbers as text, because of 'n/a'": edited("x1", "n/a"),
    "'x2' holds numbers as text.*decimal=','": lambda d: d.assign(
        x2=d["x2"].astype(str).str.replace(".", ",")
    ),
    "differ only in outer spaces": edited("bag", "b000 "),
    "no column 'bag'": lambda d: d.drop(columns="bag"),
    "uses 'x2'": lambda d: d.drop(columns="x2"),
    "no bags to fit": lambda d: d.iloc[:0],
}


@pytest.mark.parametrize("message", BAD)
def test_bad_data_are_named(binary, message):
    with pytest.raises(ValueError, match=message):
        MILogit.from_formula(FORMULA, BAD[message](binary), bags="bag")


@pytest.mark.parametrize(
    ("message", "edit"),
    [
        ("'x1', 'x2' are collinear", lambda d: d.assign(x2=3 * d["x1"])),
        ("constant: 'x2'", lambda d: d.assign(x2=0.1)),
        ("more parameters", lambda d: d[d["bag"].isin(d.groupby("y").head(1)["bag"])]),
    ],
)
def test_unidentified_models_point_to_the_penalty(binary, message, edit):
    model = MILogit.from_formula("y ~ x1 + x2", edit(binary), bags="bag")
    with pytest.raises(ValueError, match=f"{message}.*fit_regularized"):
        model.fit()
    assert model.fit_regularized(0.1, L1_wt=0).converged


def test_bad_arguments_are_named(binary, fit):
    with pytest.raises(ValueError, match="unseen level 'z'"):
        fit.predict(binary.assign(g="z"))
    with pytest.raises(TypeError, match="weights"):
        fit_of(binary, weights="x1")
    with pytest.raises(TypeError, match="bags"):
        MILogit.from_formula(FORMULA, binary)
    with pytest.raises(TypeError, match="covtype"):
        fit.model.fit(covtype="HC0")
    with pytest.raises(TypeError, match="must be a rule"):
        fit_of(binary, pooling="max")
    with pytest.raises(ValueError, match="negative"):
        fit_of(binary, freq_weights=-1)
    with pytest.raises(ValueError, match="conflicting freq_weights"):
        fit_of(binary, freq_weights="x1")


def test_new_rows_without_bag_ids_are_pointed_to_instance_predictions(fit, binary):
    with pytest.raises(ValueError, match=r"no column 'bag'.*which='instance'"):
        fit.predict(binary.drop(columns="bag"))
