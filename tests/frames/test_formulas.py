"""Formulas: against patsy, and against frames that were prepared by hand."""

import pickle
import time

import dask.dataframe as dd
import numpy as np
import pandas as pd
import patsy
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from statsmodels.tools.sm_exceptions import MissingDataError, ValueWarning

from milr_stats import Geometric, MILogit, MIMNLogit, NoisyOr, cross_validate
from milr_stats.datasets import make_bags
from milr_stats.frames.formula.learning import Draft
from milr_stats.frames.formula.parsing import Cluster
from milr_stats.saving import plain_data


@pytest.fixture
def data():
    frame, rng = make_bags(80, [-1, 0.4, -0.4]), np.random.default_rng(0)
    return frame.assign(year=2000 + frame["bag"] // 20, g=rng.choice(list("abc"), len(frame)))


def model_of(terms, data, names=None, **keywords):
    names = {"pd": pd} | (names or {})
    keywords |= {"bags": "bag", "pooling": Geometric(), "eval_env": names}
    return MILogit.from_formula(f"label ~ {terms}", data, **keywords)


def fit_of(*args, **keywords):
    return model_of(*args, **keywords).fit(n_starts=1)


def design_of(terms, frame, names=None, **options):
    frame = frame.assign(label=0)
    draft = Draft.parse(
        f"label ~ {terms}", frame.columns, [], {"pd": pd} | (names or {}), **options
    )
    return draft.learn(frame, {})[0]


FACTORS = [
    *("x", "z", "k", "g", "h", "b", "Q('a b')", "C(k)", "C(g, Sum)", "C(h, Treatment(1))"),
    *("C(k, Poly)", "C(g, levels=['c', 'a', 'b'])", "I(x > 0)", "I(k**2)", "C(k // 2)"),
    *("np.log(z)", "center(x)", "standardize(z)", "bs(z, df=4)", "cr(x, df=3)", "I(z / z.max())"),
    *("np.where(b, x, 0)", "bs(center(z), df=3)", "I(center(x) * scale(z))", "g.isin(['a'])"),
]


def random_terms(rng, depth):
    if depth == 0 or rng.random() < 0.25:
        return str(rng.choice(FACTORS))
    left, right = random_terms(rng, depth - 1), random_terms(rng, depth - 1)
    forms = ["{} + {}", "({} + {})", "{}:{}", "{} * {}", "({}) / ({})", "({} + {})**2"]
    forms += ["({0} + {1} - ({0}))", "(0 + {}) + {}", "({} - 1 + {})", "{} + (0 + {})"]
    return str(rng.choice(forms)).format(left, right)


@pytest.mark.parametrize("seed", range(60))
def test_generated_designs_equal_patsys(seed):
    rng = np.random.default_rng(seed)
    n = int(rng.integers(30, 60))
    frame = pd.DataFrame(
        {
            "x": rng.normal(size=n),
            "z": rng.uniform(1, 9, n),
            "a b": rng.normal(size=n),
            "k": rng.permutation(np.arange(n) % 4).astype(rng.choice(["int64", "int16"])),
            "g": rng.permutation(np.resize(list("abc"), n)),
            "h": pd.Categorical(rng.permutation(np.resize(["lo", "hi"], n)), ["lo", "hi"]),
            "b": rng.permutation(np.arange(n) % 2 == 0),
        },
        index=rng.permutation(n),
    )
    terms = random_terms(rng, 2) + str(rng.choice(["", "", " - 1", " + 0", " + 1"]))
    wanted, design = patsy.dmatrix(terms, frame), design_of(terms, frame)
    assert design.names == wanted.design_info.column_names, terms
    assert_allclose(design.matrix(frame), wanted, atol=1e-9, err_msg=terms)
    design.check_usable(frame)
    assert_allclose(design.matrix(frame.iloc[:3]), wanted[:3], atol=1e-9, err_msg=terms)


@pytest.mark.parametrize(
    ("terms", "names"),
    [
        ("(0 + x1) + x2", ["x1", "x2"]),
        ("(x1 - 1) + x2", ["x1", "x2"]),
        ("x1 + -1", ["x1"]),
        ("0 + x1 + 1", ["Intercept", "x1"]),
        ("x1 + Q('x1') + `x2`", ["Intercept", "x1", "Q('x2')"]),
    ],
)
def test_intercepts_and_spellings(data, terms, names):
    assert model_of(terms, data).exog_names == names


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("x1 + x2", "must have the form"),
        ("label ~ x1 +", "Cannot read"),
        ("label + x1 ~ x2", "single column"),
        ("label ~ 0", "nothing to fit"),
        ("label ~ x1 - x9", "removes 'x9'"),
        ("label ~ 2 * x1", r"inside I\(\)"),
        ("label ~ x1**x2", "power"),
        ("label ~ (1 + x1):x2", "intercept"),
        ("label ~ np.log(x9)", "spelling"),
        ("label ~ x1.mean()", "one value for each row"),
        ("label ~ bag_size(bag)", "no arguments"),
    ],
)
def test_bad_formulas_are_named(data, formula, message):
    with pytest.raises(ValueError, match=message):
        MILogit.from_formula(formula, data, bags="bag")


def positive(x):
    return np.where(x > 0, 1.0, 0.0)


def filled(x):
    return x.fillna(0)


@pytest.mark.parametrize("convert", [pd.DataFrame.copy, pd.DataFrame.convert_dtypes])
@pytest.mark.parametrize(
    "term",
    [
        "I(x1 > 0)",
        "np.where(x1 > 0, 1, 0)",
        "np.where(g == 'a', 1, 0)",
        "C(x1 > x1.median())",
        "g.isin(['a'])",
        "I(~flag)",
        "positive(x1)",
        "I(x1.fillna(copy) > 0)",
        "center(1.0 * (x1 > 0))",
    ],
)
def test_a_comparison_with_a_missing_value_is_missing(data, term, convert):
    data = data.assign(flag=data["x1"] > 0, copy=data["x1"])
    holes, names = data.index.isin([3, 50]), {"positive": positive}
    messy = convert(data.assign(**{c: data[c].mask(holes) for c in ("x1", "g", "flag", "copy")}))
    with pytest.raises(MissingDataError):
        model_of(term, messy, names)
    with pytest.warns(ValueWarning, match="2 rows"):
        model = model_of(term, messy, names, missing="drop")
    assert_allclose(model.exog, model_of(term, data[~holes], names).exog)
    unknown = model.fit(n_starts=1).predict(messy).isna()
    assert list(unknown.index[unknown]) == list(data["bag"][holes])


@pytest.mark.parametrize(
    "term",
    [
        "x1.fillna(0)",
        "filled(x1)",
        "np.nan_to_num(x1)",
        "x1.replace(np.nan, 0)",
        "np.where(x1.isna(), 0, x1)",
        "np.where(bag > 0, x1, 0)",
        "x1.map(lambda x1: 0 if np.isnan(x1) else x1)",
        "I(center(x1.fillna(0)) + x1.fillna(0).mean())",
    ],
)
def test_a_term_may_provide_for_missing_values(data, term):
    messy = data.assign(x1=data["x1"].mask(data["bag"] == 0))
    model = model_of(term, messy, {"filled": filled}, missing="raise")
    assert_allclose(model.exog[:, 1], messy["x1"].fillna(0), atol=1e-12)


@pytest.mark.parametrize(
    "term",
    [
        "I(year / year.max())",
        "I(x1 - np.mean(x1))",
        "I(x1 - x1.sum() / len(x1))",
        "I(x1 - x1[g == 'a'].median())",
        "I(x1 + np.zeros(len(x1)))",
        "pd.cut(x1, x1.quantile([0, 0.5, 1]), include_lowest=True)",
        "I(x1 * g.map(g.value_counts()))",
        "I(center(x1).max() * center(x2))",
    ],
)
def test_statistics_are_the_fits_own(data, term):
    fit = fit_of(term, data)
    early = data[data["year"] == 2000]
    for kept in (fit, pickle.loads(pickle.dumps(fit))):
        assert_allclose(kept.predict(early), fit.predict().iloc[:20])


def test_statistics_are_learnt_in_each_fold(data):
    data = data.assign(fold=data["bag"] % 2)
    found = cross_validate(model_of("I(x1 > x1.mean())", data), folds="fold", n_starts=1)
    wanted = fit_of("I(x1 > x1.mean())", data[data["fold"] == 0]).predict(data[data["fold"] == 1])
    assert_allclose(found.predictions.query("fold == 1")["prob"], wanted, atol=1e-7)


def test_a_statistic_in_the_response_is_the_fits_own(data):
    formula = "I(bag > bag.median()) ~ x1"
    fit = MILogit.from_formula(formula, data, bags="bag", pooling=NoisyOr()).fit(n_starts=1)
    early = data["bag"] < 10
    pd.testing.assert_frame_equal(fit.instances(data[early]), fit.instances()[early])
    with pytest.raises(ValueError, match="all rows at once"):
        MILogit.from_formula(formula, dd.from_pandas(data, 2), bags="bag")


def test_a_statistic_that_an_old_file_lacks_is_warned_of(data):
    design = design_of("I(year / year.max())", data)
    saved = plain_data.encode(design)
    del saved["factors"][0]["statistics"]
    (old := plain_data.decode(saved)).check_usable(data)
    with pytest.warns(ValueWarning, match="computed afresh"):
        old.matrix(data)


def share_of_most(x):
    return x / x.max()


def winsorized(x):
    return np.minimum(x, np.quantile(x, 0.999))


@pytest.mark.parametrize(
    "term",
    [
        "x1.rank()",
        "np.cumsum(x1)",
        "pd.qcut(x1, 3)",
        "x1.groupby(year).transform('mean')",
        "share_of_most(year)",
        "winsorized(x1)",
    ],
)
def test_a_term_that_depends_on_other_rows_is_refused_on_new_data(data, term):
    fit = fit_of(term, data, {"share_of_most": share_of_most, "winsorized": winsorized})
    with pytest.raises(ValueError, match="all rows at once"):
        fit.predict(data[data["year"] == 2000])


@pytest.mark.parametrize(
    "term", ["I(year - year.min())", "share_of_most(year)", "center(year - year.min())"]
)
def test_partitions_do_not_hide_a_dependence(data, term):
    lazy = dd.from_map(lambda year: data[data["year"] == year], range(2000, 2004))
    with pytest.raises(ValueError, match="all rows at once"):
        model_of(term, lazy, {"share_of_most": share_of_most})


def test_a_term_may_look_within_its_bag(data):
    fit = fit_of("x1.groupby(bag).transform('max')", data)
    assert_allclose(fit.predict(data[data["year"] == 2000]), fit.predict().iloc[:20])


def test_the_callers_functions_get_integers_unless_they_could_overflow(data):
    names = {"digit": lambda a: [int(f"{v}"[-1]) for v in a], "square": lambda a: a * a}
    names["fourth"] = lambda a: names["square"](names["square"](a))
    data = data.assign(a=90_000 + data.index)
    wanted = np.column_stack([data["a"] % 10, data["a"].astype(float) ** 4])
    assert_allclose(design_of("0 + digit(a) + fourth(a)", data, names).matrix(data), wanted)


def test_a_long_sum_in_one_term():
    wide = pd.DataFrame(np.random.default_rng(0).normal(size=(9, 400))).add_prefix("v").copy()
    design = design_of(f"I({' + '.join(wide)})", wide)
    assert_allclose(design.matrix(wide)[:, 1], wide.sum(axis=1))


def test_float32_compares_as_in_pandas_and_integers_do_not_overflow(data):
    dose = np.resize(np.float32([0.5, 0.7, 0.9]), len(data))
    data = data.assign(dose=dose, a=90_000 + data.index)
    terms = "I(dose >= 0.7) + I(a**4) + center(a**4) + I(a & 1) + np.exp(100 * dose)"
    fourth = data["a"].astype(float) ** 4
    wanted = [
        dose > 0.6,
        fourth,
        fourth - fourth.mean(),
        data["a"] % 2,
        np.exp(100 * dose.astype(float)),
    ]
    assert_allclose(model_of(terms, data).exog[:, 1:], np.transpose(wanted), 1e-9)
    fit = fit_of("x1 + np.where(dose >= 0.7, x1, 0)", data)
    loaded = pickle.loads(pickle.dumps(fit))
    assert_allclose(loaded.get_margeff().margeff, fit.get_margeff().margeff)


def test_a_product_with_500_columns():
    wide = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 500))).add_prefix("v").copy()
    design = design_of(".*v0", wide)
    assert len(design.names) == 1000
    assert_allclose(design.matrix(wide)[:, design.names.index("v9:v0")], wide["v9"] * wide["v0"])
    assert design_of(f"({' + '.join(wide)})*v0", wide).names == design.names


def test_awkward_column_names(data):
    data = data.rename(columns={"x1": "dose_µg", "g": "C", "x2": "class"})
    model = model_of("C(C) + center(dose_µg) + class", data)
    assert_allclose(model.exog[:, 3], data["dose_µg"] - data["dose_µg"].mean())


def test_a_polars_series_of_ids_is_no_covariate(data):
    frame = pl.from_pandas(data[["bag", "label", "x1"]])
    model = MILogit.from_formula("label ~ .", frame, bags=frame["bag"])
    assert model.exog_names == ["Intercept", "x1"]


@pytest.mark.parametrize("terms", ["M", "F", "F.x1 + F['x2']", "M[:, 0] + z", "I(M @ np.eye(2))"])
def test_the_callers_matrices_lose_the_same_rows(data, terms):
    mixed = data.sample(frac=1, random_state=0)
    mixed.loc[mixed["bag"] == 5, "label"] = np.nan
    names = {"M": mixed[["x1", "x2"]].to_numpy(), "F": data[["x1", "x2"]], "z": data["x2"]}
    with pytest.warns(ValueWarning, match="Dropped"):
        found = fit_of(terms, mixed[["bag", "label"]], names)
    wanted = fit_of("x1 + x2", data[data["bag"] != 5])
    assert_allclose(found.params, wanted.params, 1e-6)
    assert_allclose(found.get_margeff().margeff, wanted.get_margeff().margeff, 1e-5)
    with pytest.raises(ValueError, match="lack the columns"):
        found.predict(mixed)


def test_later_edits_of_a_table_do_not_reach_the_model(data):
    table = pd.DataFrame({"w": [1.0, 2.0, 4.0]}, list("abc"))
    nested = {"k": [2.0]}
    fit = fit_of(
        "I(x1 * g.map(table['w']) * nested['k'][0])", data, {"table": table, "nested": nested}
    )
    table.loc["a", "w"], nested["k"][0] = 9, 9
    for kept in (fit, pickle.loads(pickle.dumps(fit))):
        assert_allclose(kept.predict(data), fit.predict())


def test_a_number_in_a_hypothesis_is_a_number(data):
    exog = pd.DataFrame({"const": 1.0, 0: data["x1"], 1: data["x2"]})
    fit = MILogit(data["label"], exog, data["bag"]).fit(n_starts=1)
    assert_allclose(fit.t_test("const = 0").effect, fit.params["const"])
    assert_allclose(fit.t_test("Q('0') = 10").tvalue, (fit.params["0"] - 10) / fit.bse["0"])
    with pytest.raises(ValueError, match=r"Q\('1'\)"):
        fit.t_test("1 = 0")


def test_declared_levels_keep_their_order(data):
    kinds = np.array(["burn", "ok", "chip"])[data["bag"] % 3]
    formula = "C(k, levels=['ok', 'burn', 'chip']) ~ x1"
    fit = MIMNLogit.from_formula(formula, data.assign(k=kinds), bags="bag").fit(n_starts=1)
    assert list(fit.params.columns) == ["burn", "chip"]
    with pytest.raises(ValueError, match="baseline='ok'"):
        MIMNLogit.from_formula("C(k, Treatment('ok')) ~ x1", data.assign(k=kinds), bags="bag")

    declared = data.assign(g=pd.Categorical(data["g"], ["c", "", "a", "b"]))
    unknown = dd.from_pandas(declared, 3)
    unknown["g"] = unknown["g"].cat.as_unknown()
    for frame in (declared, unknown):
        assert model_of("g", frame).exog_names == ["Intercept", "g[T.a]", "g[T.b]"]
    by_partition = dd.from_pandas(data.sort_values("g", ascending=False, ignore_index=True), 3)
    names = model_of("g", by_partition.astype({"g": "category"})).exog_names
    assert names == ["Intercept", "g[T.b]", "g[T.c]"]


@pytest.mark.parametrize(
    "terms",
    [
        "C(a % 200) * C(b % 200) * C(c % 200)",
        "C(a % 500) * C(b % 500)",
        "bs(x, df=100000)",
        "cr(x, 100000)",
        "te(bs(x, df=200), bs(a, df=200))",
        "C(a, levels=range(10**9))",
    ],
)
def test_vast_terms_are_refused_from_the_counts(terms):
    rows = np.arange(1500)
    frame = pd.DataFrame({"a": rows, "b": rows // 2, "c": rows // 3, "x": rows / 7})
    start = time.process_time()
    with pytest.raises(ValueError, match="the limit of"):
        design_of(terms, frame)
    assert time.process_time() - start < 2


def test_a_wide_interaction_is_still_allowed():
    rows = np.arange(300)
    frame = pd.DataFrame({"a": rows % 120, "b": rows % 110})
    assert len(design_of("C(a) * C(b)", frame).names) == 120 * 110


def test_bag_size_is_a_column_everywhere(data):
    data = data.sample(frac=1, random_state=0)
    sized = data.assign(n=data.groupby("bag")["x1"].transform("size"))
    found = fit_of("x1 + center(np.log(bag_size()))", data)
    wanted = fit_of("x1 + center(np.log(n))", sized)
    assert_allclose(found.params, wanted.params)
    loaded = pickle.loads(pickle.dumps(found))
    fewer = data.iloc[:200]
    resized = fewer.assign(n=fewer.groupby("bag")["x1"].transform("size"))
    assert_allclose(loaded.predict(fewer), wanted.predict(resized))
    assert_allclose(loaded.get_margeff().margeff, wanted.get_margeff().margeff[["x1"]])
    folds = [cross_validate(fit.model, n_folds=2, n_starts=1) for fit in (loaded, wanted)]
    assert_allclose(folds[0].predictions["prob"], folds[1].predictions["prob"])
    lazy = fit_of("x1 + center(np.log(bag_size()))", dd.from_pandas(data, 2))
    assert_allclose(lazy.params, wanted.params, 1e-6)


@pytest.fixture
def places():
    rows = np.arange(12)
    return pd.DataFrame({"x": rows / 2, "village": rows // 6, "site": rows // 3, "trap": rows})


@pytest.mark.parametrize(
    ("terms", "clusters"),
    [
        ("(1 | site) + . - village", [(("site",), "site")]),
        (". + (1 | village) + (1|site)", [(("village",), "village"), (("site",), "site")]),
        (". + (1 | village/site)", [(("village",), "village"), (("village", "site"), "site")]),
        (". + (1 | village:`site`)", [(("village", "site"), "village:site")]),
    ],
)
def test_random_intercepts_leave_the_terms(places, terms, clusters):
    design = design_of(f"{terms} - trap", places)
    assert design.names == ["Intercept", "x"]
    assert design.clusters == tuple(Cluster(*level) for level in clusters)


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("(x | site)", "random slopes"),
        ("(1 + x | site)", "random slopes"),
        ("(1 | village/site/trap)", "two levels"),
        ("(1 | village) + (1 | site) + (1 | trap)", "two levels"),
        ("x * (1 | site)", "may only add"),
        ("x - (1 | site)", "may only add"),
        ("(1 || site)", "may only add"),
        ("(x > 1) | (x < 0)", r"I\(a \| b\)"),
        ("(1 | village + site)", "grouped by columns"),
        ("(1 | town)", "'town'"),
    ],
)
def test_other_uses_of_a_bar_are_refused(places, terms, message):
    with pytest.raises(ValueError, match=message):
        design_of(terms, places)


def test_a_bar_in_a_call_means_or(places):
    design = design_of("I((x > 4) | (site == 0))", places)
    assert design.clusters == ()
    assert_array_equal(design.matrix(places)[:, 1], (places["x"] > 4) | (places["site"] == 0))


@pytest.mark.parametrize(("terms", "first"), [("g * x1", 1), ("x1:g", 1), ("0 + g", 0)])
def test_the_intercept_can_go_after_the_coding(data, terms, first):
    design, wanted = design_of(terms, data, intercept=False), patsy.dmatrix(terms, data)
    assert design.names == wanted.design_info.column_names[first:]
    assert_allclose(design.matrix(data), wanted[:, first:])


@pytest.mark.parametrize("text", ["y ~ x1 *", "y ~ (x1 + x2", "y ~ x1 ** x2"])
def test_bad_syntax_is_still_patsys_error(binary, text):
    with pytest.raises(patsy.PatsyError):
        MILogit.from_formula(text, binary, bags="bag")
