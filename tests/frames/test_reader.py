"""Any frame gives the fit of the same frame cleaned by hand, or an error that names the fault."""

import io
import warnings
from itertools import product

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from statsmodels.tools.sm_exceptions import MissingDataError, ValueWarning

from milr_stats import Geometric, Mean, MILogit, MIMNLogit, datasets, load

FORMULA = "label ~ x1 + x2"


@pytest.fixture(autouse=True)
def one_thread():
    with dask.config.set(scheduler="synchronous"):
        yield


@pytest.fixture
def d():
    data = datasets.make_bags(120)
    bag = data["bag"]
    return data.assign(
        site=(bag % 12).map("s{}".format),
        pool=bag // 12,
        k=np.array(["ok", "burn", "chip"])[np.where(data["label"] == 0, 0, 1 + bag % 2)],
        w=1.0 + bag % 3,
        se=0.9 + bag % 2 / 20,
        o=np.sin(np.arange(len(data))) / 4,
    )


@pytest.fixture
def s(d):
    return d.sample(frac=1, random_state=0)


def model_of(data, formula=FORMULA, bags="bag", kind=MILogit, **keywords):
    # Every rule reads the data alike, and this one needs no baseline.
    keywords |= {"pooling": Mean()} if kind is MIMNLogit else {}
    return kind.from_formula(formula, data, bags=bags, **keywords)


def fit_of(*args, fit=(), **keywords):
    return model_of(*args, **keywords).fit(n_starts=1, **dict(fit))


def clustered(groups):
    return {"cov_type": "cluster", "cov_kwds": {"groups": groups}}


def reloaded(results):
    file = io.BytesIO()
    results.save(file)
    return load(io.BytesIO(file.getvalue()))


def assert_same_likelihood(found, wanted):
    params = np.linspace(-0.7, 0.9, len(wanted.score(np.zeros(wanted.nparams))))
    assert found.nobs == wanted.nobs
    assert_allclose(found.loglike(params), wanted.loglike(params), rtol=1e-11)
    assert_allclose(found.score(params), wanted.score(params), rtol=1e-9)


ORDERS = {"given": lambda d: d, "shuffled": lambda d: d.sample(frac=1, random_state=1)}
INDEXES = {
    "kept": lambda d: d,
    "fresh": lambda d: d.reset_index(drop=True),
    "repeated": lambda d: d.set_axis(np.arange(len(d)) % 7),
    "text": lambda d: d.set_axis([f"r{at}" for at in d.index]),
}
IDS = {
    "whole": lambda d: d,
    "float": lambda d: d.astype({"bag": float}),
    "text": lambda d: d.assign(bag=d["bag"].map("b{}".format)),
    "category": lambda d: d.assign(bag=d["bag"].map("b{}".format).astype("category")),
    "pair": lambda d: d,
}
HOLES = (None, "x1", "label", "o", "w", "se")
POLICIES = (None, "drop", "drop_bags", "raise")
WAYS = ("pandas", "polars", "dask", "arrays", "series")
CASES = list(product(ORDERS, INDEXES, IDS, HOLES, POLICIES, (MILogit, MIMNLogit), WAYS))


def entered(data, way, kind, bags, missing):
    names = {"offset": "o", "freq_weights": "w"} | (
        {"sensitivity": "se"} if kind is MILogit else {}
    )
    if way in ("arrays", "series"):
        get = data.get if way == "series" else lambda name: data[name].to_numpy()
        data = data.assign(one=1.0)
        exog = data[["one", "x1", "x2"]]
        keywords = {key: get(name) for key, name in names.items()}
        exog = exog if way == "series" else exog.to_numpy()
        keywords |= {"pooling": Mean()} if kind is MIMNLogit else {}
        return kind(get("label"), exog, get(bags), missing=missing, **keywords)
    if way == "dask":
        data = dd.from_pandas(data, npartitions=3, sort=False)
    data = pl.from_pandas(data) if way == "polars" else data
    return model_of(data, bags=bags, kind=kind, missing=missing, **names)


@pytest.mark.parametrize("seed", range(4))
def test_any_frame_equals_the_frame_cleaned_by_hand(d, seed):
    for at in np.random.default_rng(seed).choice(len(CASES), 15, replace=False):
        order, index, ids, hole, missing, kind, way = case = CASES[at]
        data = d.assign(label=d["label"] if kind is MILogit else d["k"])
        hole = None if hole == "se" and kind is MIMNLogit else hole
        lost = (data["bag"] == 5) & (hole is not None)
        if hole in ("x1", "o"):
            lost |= ~data["bag"].duplicated() & (data["bag"] == 9)
        clean = data[~(data["bag"].isin(data["bag"][lost]) if missing == "drop_bags" else lost)]
        if hole is not None:
            data[hole] = data[hole].mask(lost)
        data = INDEXES[index](IDS[ids](ORDERS[order](data)))
        arguments = data, way, kind, ["site", "pool"] if ids == "pair" else "bag", missing
        try:
            if (hole is not None and missing == "raise") or (hole in ("x1", "o") and not missing):
                with pytest.raises(MissingDataError):
                    entered(*arguments)
                continue
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                found = entered(*arguments)
            dropped = [f"Dropped {len(d) - len(clean)} rows"] if hole else []
            assert [str(w.message).split(" with")[0] for w in caught] == dropped
            assert_same_likelihood(found, entered(clean, "pandas", kind, "bag", "raise"))
        except BaseException as error:
            error.add_note(str(case))
            raise


def test_a_bag_without_its_label_after_a_left_merge():
    data = datasets.make_bags(300).sample(frac=1, random_state=0)
    with pytest.warns(ValueWarning, match="removed 1 bag"):
        found = model_of(data.assign(label=data["label"].mask(data["bag"] == 5))).fit()
    assert_allclose(found.params, [-2.55, 1.68, -0.99], atol=0.006)


def test_parquet_files_that_dask_fuses(tmp_path):
    data = datasets.make_bags(200).sample(frac=1, random_state=0)
    for at in range(2):
        data.iloc[at::2].to_parquet(tmp_path / f"{at}.parquet")
    lazy, wanted = dd.read_parquet(tmp_path), fit_of(data)
    assert_same_likelihood(model_of(lazy), wanted.model)
    assert_allclose(wanted.predict(lazy).compute().sort_index(), wanted.predict().sort_index())


def test_polars_and_arrow_go_by_position(s):
    exog, wanted = s.assign(one=1.0)[["one", "x1", "x2"]], model_of(s, offset="o")
    for offset in (pl.Series(s["o"]), pa.array(s["o"]), pl.from_pandas(s[["o"]])):
        assert_same_likelihood(model_of(s, offset=offset), wanted)
        for design in (exog, pl.from_pandas(exog), pa.table(exog.to_dict("list"))):
            assert_same_likelihood(MILogit(s["label"], design, s["bag"], offset=offset), wanted)
    assert_same_likelihood(model_of(pl.from_pandas(s), bags=s["bag"], offset=s["o"]), wanted)
    found = wanted.fit()
    assert_allclose(found.predict(s, offset=pl.Series(s["o"])), found.predict())
    table = pl.from_pandas(s[["bag", "label", "x1"]])
    assert model_of(table, "label ~ .", table["bag"]).exog_names == ["Intercept", "x1"]


def test_an_arrow_table_keeps_the_index_that_pandas_stored(s):
    found = fit_of(pa.Table.from_pandas(s[["bag", "label", "x1"]]), "label ~ .")
    assert found.model.exog_names == ["Intercept", "x1"]
    assert found.instances().index.equals(s.index)


def test_polars_without_pyarrow(d, monkeypatch):
    d["x1"] = d["x1"].mask(d["bag"] == 3)
    table = pl.from_pandas(d).with_columns(pl.col("k").cast(pl.Categorical))

    def absent(*args, **kwargs):
        raise ModuleNotFoundError("No module named 'pyarrow'")

    for method in ("to_pandas", "to_arrow"):
        monkeypatch.setattr(pl.Series, method, absent)
        monkeypatch.setattr(pl.DataFrame, method, absent)
    with pytest.warns(ValueWarning, match="removed 1 bag"):
        found = model_of(table, "k ~ x1 + x2", ["site", "pool"], MIMNLogit)
    assert_same_likelihood(found, model_of(d.dropna(), "k ~ x1 + x2", kind=MIMNLogit))


def test_a_bare_array_of_bags_is_ambiguous_unless_they_are_sorted(d):
    wanted = fit_of(d, fit=clustered("site")).bse
    assert_allclose(
        fit_of(d, fit=clustered(d.groupby("bag")["site"].first().to_numpy())).bse, wanted
    )
    d["bag"] = d["bag"].map("b{}".format)
    by_bag = d.groupby("bag")[["site", "se"]].first()
    with pytest.raises(ValueError, match="Series indexed by bag id"):
        fit_of(d, fit=clustered(by_bag["site"].to_numpy()))
    with pytest.raises(ValueError, match="Series indexed by bag id"):
        model_of(d.convert_dtypes().assign(z=pd.NA), sensitivity=by_bag["se"].to_numpy())
    assert_allclose(fit_of(d, fit=clustered(by_bag["site"])).bse, wanted)
    d["bag"] = pd.Categorical(d["bag"].str[1:].astype(int), range(119, -1, -1))
    with pytest.raises(ValueError, match="Series indexed by bag id"):
        fit_of(d, fit=clustered(d.groupby("bag", observed=True)["site"].first().to_numpy()))


def test_later_edits_do_not_reach_a_model(d):
    lazy, offset, ids = dd.from_pandas(d, npartitions=2), np.array(d["o"]), np.array(d["bag"])
    remote, local = model_of(lazy), model_of(d, bags=ids, offset=offset)
    before = remote.fit(**clustered("site"))
    predicted, llf = before.predict().compute(), local.loglike(before.params)
    lazy["x1"], lazy["site"], offset[:], ids[:] = 0.0, "s", 9, 0
    assert_allclose(before.predict().compute(), predicted)
    assert_allclose(remote.fit(**clustered("site")).bse, before.bse)
    assert local.loglike(before.params) == llf


def test_ids_of_several_columns(s):
    pair = ["site", "pool"]
    wanted, found = fit_of(s, fit=clustered("site")), fit_of(s, bags=pair, fit=clustered("site"))
    assert_allclose(found.bse, wanted.bse)
    predicted = found.predict()
    assert predicted.index.equals(pd.MultiIndex.from_frame(s[pair].drop_duplicates()))
    assert_allclose(predicted, wanted.predict())
    for again in (reloaded(found).predict(), reloaded(found).predict(s)):
        pd.testing.assert_series_equal(again, predicted)
    lazy = dd.from_pandas(s, npartitions=3)
    assert_allclose(found.predict(lazy).compute().loc[predicted.index], predicted)
    assert_allclose(
        fit_of(lazy, bags=pair, fit=clustered(pair)).bse, fit_of(s, fit=clustered(pair)).bse
    )
    assert list(found.instances()["bag"]) == list(zip(s["site"], s["pool"], strict=True))
    by_pair = s.groupby(pair)["w"].first()
    assert_same_likelihood(
        model_of(s, bags=pair, freq_weights=by_pair), model_of(s, freq_weights="w")
    )
    assert model_of(s[[*pair, "label", "x1"]], "label ~ .", pair).exog_names == ["Intercept", "x1"]
    with pytest.raises(ValueError, match="no column 'plate'"):
        model_of(s, bags=["site", "plate"])
    with pytest.raises(ValueError, match="no column 'site'"):
        found.predict(s.drop(columns=pair))
    with pytest.raises(ValueError, match="No bag id on 1 row"):
        model_of(s.assign(pool=s["pool"].mask(s.index == 4)), bags=pair)


def test_a_list_of_text_ids_is_not_taken_for_names(d):
    found = fit_of(d, bags=d["bag"].map("b{}".format).tolist())
    with pytest.raises(ValueError, match="pass bags="):
        found.predict(d)


@pytest.mark.parametrize(
    ("one", "other"), [("0", "00"), ("P1", "p1"), ("\u00e9", "e\u0301"), ("s", "s ")]
)
def test_lookalikes(d, one, other):
    def spelt(values):
        return values.map("v{}".format).mask(values == 0, one).mask(values == 1, other)

    def noticed():
        return pytest.raises(ValueError, match="differ only")

    for way in (lambda data: data, lambda data: dd.from_pandas(data, npartitions=5)):
        with noticed():
            model_of(way(d.assign(bag=spelt(d["bag"]))))
        with noticed():
            fit_of(way(d.assign(site=spelt(d["pool"]))), pooling=Geometric(), fit=clustered("site"))
        with noticed():
            model_of(way(d.assign(site=spelt(d["bag"] % 12))), bags=["site", "pool"])
    # Another column tells these apart.
    assert model_of(d.assign(site=spelt(d["bag"] % 12)), bags=["site", "bag"]).nobs == 120
    for formula in ("g ~ x1", "label ~ C(g)"):
        with pytest.warns(ValueWarning, match="differ only"):
            model_of(d.assign(g=spelt(d["bag"] % 3)), formula, kind=MIMNLogit)


def test_huge_ids_with_a_null_stay_apart(d):
    huge = d[["label", "x1", "x2"]].assign(bag=d["bag"] + 2**60, site=d["pool"] + 2**60)
    table = pl.from_pandas(huge)
    table = pl.concat([table, table.clear(1)])
    wanted = fit_of(d, fit=clustered("pool"))
    for data in (table, table.to_arrow()):
        found = fit_of(data, fit=clustered("site"))
        assert list(found.model.bag_ids) == list(huge["bag"].unique())
        assert_allclose(found.bse, wanted.bse)
        assert len(model_of(data, "label ~ C(site)").exog_names) == 10


def test_the_baseline_is_the_declared_or_else_the_sorted_first(d, tmp_path):
    def classes(data, formula="k ~ x1", **keywords):
        return model_of(data, formula, kind=MIMNLogit, **keywords).classes

    declared = ["ok", "chip", "burn"]
    d = d.sort_values("k", ascending=False).reset_index(drop=True)
    table, stated = pl.from_pandas(d), d.assign(k=pd.Categorical(d["k"], declared))
    assert classes(table.with_columns(pl.col("k").cast(pl.Categorical))) == sorted(declared)
    assert classes(table.with_columns(pl.col("k").cast(pl.Categorical)).to_arrow()) == sorted(
        declared
    )
    assert classes(table.with_columns(pl.col("k").cast(pl.Enum(declared)))) == declared
    assert classes(d.assign(k=pd.Categorical(d["k"], ["ok", "", "chip", "burn"]))) == declared
    assert classes(d, f"C(k, levels={declared}) ~ x1") == declared
    lazy = dd.from_pandas(d, npartitions=4)
    assert classes(lazy.astype({"k": "category"})) == sorted(declared)
    dd.from_pandas(stated, npartitions=4).to_parquet(tmp_path)
    assert classes(dd.read_parquet(tmp_path)) == declared
    names = model_of(dd.read_parquet(tmp_path), "pool > 4 ~ k").exog_names
    assert names == ["Intercept", "k[T.chip]", "k[T.burn]"]


def test_thousands_are_named_beside_decimal_commas(d):
    with pytest.raises(ValueError, match=r"decimal=','.*thousands=','"):
        model_of(d.assign(x1=(1105 + d["bag"]).map("{:,}".format)))


def test_bag_size_is_that_of_the_rows_that_stay(s):
    formula = "label ~ x1 + np.log(bag_size()) + center(bag_size())"
    holed = s.assign(x1=s["x1"].mask(np.arange(len(s)) % 9 == 0))
    clean = holed.dropna()
    clean = clean.assign(n=clean.groupby("bag")["bag"].transform("size"))
    wanted = fit_of(clean, formula.replace("bag_size()", "n"))
    for data in (dd.from_pandas(holed, npartitions=3), holed):
        with pytest.warns(ValueWarning, match="Dropped"):
            found = model_of(data, formula, missing="drop")
        assert_same_likelihood(found, wanted.model)
    found, new = reloaded(found.fit(n_starts=1)), clean.drop(columns="n")
    assert_allclose(found.predict(new), wanted.predict(), rtol=1e-6)
    lazily = found.predict(dd.from_pandas(new, npartitions=2)).compute()
    assert_allclose(lazily.sort_index(), wanted.predict().sort_index(), rtol=1e-6)
    alone = [r.get_prediction(clean, which="instance").summary_frame() for r in (found, wanted)]
    assert_allclose(alone[0].iloc[:, 0], alone[1].iloc[:, 0], rtol=1e-6)


def test_bag_size_includes_counts(s):
    formula = "label ~ x1 + np.log(bag_size())"
    s = s.assign(n=np.arange(len(s)) % 4)
    expanded = s.loc[s.index.repeat(s["n"])]
    wanted = fit_of(expanded, formula)
    for data in (dd.from_pandas(s, npartitions=3), s):
        assert_same_likelihood(model := model_of(data, formula, counts="n"), wanted.model)
    assert_allclose(model.predict(wanted.params, s), wanted.predict())


def test_a_response_is_evaluated_on_the_rows_that_stay(d):
    formula = "I(pool > pool.median()) ~ x1"
    clean = d[d["pool"] > 3]
    assert_same_likelihood(model_of(d, formula, subset=d["pool"] > 3), model_of(clean, formula))
    with pytest.warns(ValueWarning, match="Dropped"):
        found = model_of(d.assign(x1=d["x1"].where(d["pool"] > 3)), formula)
    assert_same_likelihood(found, model_of(clean, formula))


def test_a_loaded_fit_knows_its_clusters(d):
    found = fit_of(d, pooling=Geometric(), fit=clustered("site"))
    loaded = reloaded(found)
    assert_allclose(*(r.bootstrap(nrep=8, groups="site").params for r in (loaded, found)))
    with pytest.raises(ValueError, match="'w' was not saved"):
        loaded.bootstrap(nrep=8, groups="w")
    pair = clustered(["site", "pool"])
    assert_allclose(found.model.fit(**pair).bse, reloaded(found).model.fit(**pair).bse)


def test_a_dask_fit_outlives_its_cluster(d):
    from distributed import Client

    wanted = fit_of(d, pooling=Geometric())
    options = {"protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with Client(processes=False, n_workers=1, **options):
        found = fit_of(dd.from_pandas(d, npartitions=2), pooling=Geometric())
    assert "Pseudo" in str(found.summary2())
    assert_allclose([found.prsquared, reloaded(found).prsquared], wanted.prsquared)
    with pytest.raises(RuntimeError, match="cluster"):
        found.conf_int(method="profile")


def test_a_subclass_is_initialised_by_from_formula(d):
    class Noted(MILogit):
        def __init__(self, *args, note, **kwargs):
            super().__init__(*args, **kwargs)
            self.note = note

    assert model_of(d, kind=Noted, note="mine").note == "mine"
