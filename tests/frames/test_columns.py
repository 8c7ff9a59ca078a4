"""Declared columns and kinds of response, through every way in."""

import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from milr_stats.frames.bags.columns import COLUMNS, DOMAINS, Column, Source
from milr_stats.frames.bags.labels import Response
from milr_stats.frames.bags.partitions import from_dask
from milr_stats.frames.bags.request import Request
from milr_stats.frames.bags.tables import FormulaData, NewData, from_arrays, from_formula
from milr_stats.saving import plain_data

RETEST = Column("retest", "row", "0/1", "keep", "optional")
CLINIC = Column("clinic", "bag", "ids", prediction="needed")
NUMERIC = Response("numeric")


@pytest.fixture
def frame():
    """Bags b, a and c, whose rows are mixed."""
    return pd.DataFrame(
        {
            "bag": list("babcac"),
            "y": [2.5, 1.0, 2.5, 7.0, None, 7.0],
            "x": [1.0, 2, 3, 4, 5, 6],
            "offset": [0.1, 0.2, 0.3, 0.4, 0.5, 0.6],
            "exposure": [6, 5, 4, 3, 2, 1],
            "counts": [1, 2, 3, 4, 5, 6],
            "freq_weights": [1, 2, 1, 1, 2, 1],
            "sampling_weights": [10, 20, 10, 30, 20, 30],
            "sensitivity": [0.9, 0.8, 0.9, 0.7, 0.8, 0.7],
            "specificity": 0.99,
            "status": [True, False, True, True, False, True],
            "strata": list("uvuuvu"),
            "entry": [0.5, 0, 0.5, 3, None, 3],
            "var_weights": [4, 8, 4, 2, 8, 2],
            "retest": [1, None, 0, None, None, 1],
            "clinic": list("pqprqr"),
        },
        index=[9, 3, 7, 1, 5, 0],
    )


WANTED = {
    "offset": [[0.1, 0.3, 0.2, 0.5, 0.4, 0.6]],
    "exposure": [6, 4, 5, 2, 3, 1],
    "counts": [1, 3, 2, 5, 4, 6],
    "freq_weights": [1, 2, 1],
    "sampling_weights": [10, 20, 30],
    "sensitivity": [0.9, 0.8, 0.7],
    "specificity": [0.99] * 3,
    "status": [1, 0, 1],
    "strata": list("uvu"),
    "entry": [0.5, 0, 3],
    "var_weights": [4, 8, 2],
    "retest": [1, 0, np.nan, np.nan, np.nan, 1],
    "clinic": list("pqr"),
}


def everything(get=lambda name: name):
    declared = [(column, get(column.name)) for column in (RETEST, CLINIC)]
    # Trials would make the response a count of successes.
    keywords = {name: get(name) for name in COLUMNS if name != "trials"}
    return Request.to_fit(NUMERIC, get("bag"), declared=declared, **keywords)


def read(frame, formula="y ~ x", response=NUMERIC, **keywords):
    request = Request.to_fit(response, "bag", **keywords)
    return from_formula(FormulaData(formula, frame, None, {}), request)


def on_dask(frame, request, formula="y ~ x"):
    lazy = dd.from_pandas(frame.reset_index(drop=True), npartitions=2)
    spec, summary, _, parts = from_dask(FormulaData(formula, lazy, None, {}), request)
    return spec, summary, [s for s in dd.compute(*parts) if s is not None]


def check(columns, names=WANTED):
    assert set(columns) == set(names)
    for name in names:
        assert_array_equal(np.asarray(columns[name]), WANTED[name], err_msg=name)


def test_every_column_through_formulas_arrays_saving_and_new_data(frame):
    spec, summary, sample = from_formula(FormulaData("y ~ .", frame, None, {}), everything())
    assert spec.names == ["Intercept", "x"]
    assert (spec.classes, spec.n_logits) == (None, 1)
    assert (summary.smallest_bag, summary.largest_bag) == (4, 10)
    assert_allclose(sample.labels, [2.5, 1, 7])
    assert_allclose(sample.weights, [0.5, 2, 1.5])
    check(sample.columns)
    check(from_arrays(frame["y"], frame[["x"]], everything(frame.get))[2].columns)
    spec, sample = plain_data.decode(pickle.loads(pickle.dumps(plain_data.encode((spec, sample)))))
    check(sample.columns)
    unused = {"freq_weights", "sampling_weights", "status", "entry"}
    check(NewData(frame).read(spec).columns, set(WANTED) - unused)
    bare = frame.drop(columns=["retest", "strata", "sensitivity", "var_weights"])
    check(NewData(bare).read(spec).columns, {"offset", "exposure", "counts", "clinic"})
    with pytest.raises(ValueError, match="no column 'clinic'"):
        NewData(frame.drop(columns="clinic")).read(spec)
    with pytest.raises(TypeError, match="'status'"):
        NewData(frame, status="status").read(spec)


def test_taken_bags_and_dask_partitions_equal_those_bags_alone(frame):
    whole = from_formula(FormulaData("y ~ x", frame, None, {}), everything())[2]
    _, summary, parts = on_dask(frame, everything())
    assert (summary.smallest_bag, summary.largest_bag) == (4, 10)
    assert sum(len(part.labels) for part in parts) == 3
    for part in parts:
        for at, bag in enumerate(part.grouping.ids):
            one = part.take(np.array([at]))
            other = whole.take(whole.grouping.ids.get_indexer([bag]))
            assert_allclose(one.weights, other.weights)
            order = np.argsort(one.exog[:, 1])
            for name, values in other.columns.items():
                found = np.asarray(one.columns[name])
                found = found[..., order] if found.shape[-1] == 2 else found
                assert_array_equal(found, np.asarray(values))


def test_a_row_of_count_zero_is_absent(frame):
    ghosts = pd.DataFrame({"bag": ["d", "a", None], "y": 9.0, "x": [1, None, np.inf], "counts": 0})
    haunted = pd.concat([ghosts, frame])
    spec, summary, sample = read(haunted, counts="counts")
    assert list(sample.grouping.ids) == list("bac")
    assert (summary.smallest_bag, summary.dropped_rows) == (4, 0)
    assert_array_equal(NewData(haunted).read(spec).exog, sample.exog)
    expanded = read(frame.loc[frame.index.repeat(frame["counts"])])
    assert sample.fingerprint(spec) == expanded[2].fingerprint(expanded[0])


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("counts", -1, "counts is -1 in bag 'c'"),
        ("counts", 2.5, "counts is 2.5 in bag 'c'"),
        ("counts", None, "counts is missing in bag 'c'"),
        ("exposure", 0, "exposure is 0 in bag 'c'"),
        ("offset", np.inf, "offset is infinite in bag 'c'"),
        ("status", 2, "status is 2 in bag 'c'"),
        ("sampling_weights", [1, 2], "Bag 'c' has conflicting sampling_weights"),
        ("sensitivity", 1.5, "sensitivity is 1.5 in bag 'c'"),
    ],
)
def test_bad_values_are_named_with_their_bag(frame, name, value, message):
    frame[name] = frame[name].astype(float)
    frame.loc[frame["bag"] == "c", name] = value
    with pytest.raises(ValueError, match=message):
        read(frame, **{name: name})


def test_keywords(frame):
    with pytest.raises(TypeError, match="'count'"):
        read(frame, count="counts")
    with pytest.raises(ValueError, match="sampling_weights="):
        read(frame, freq_weights=0.5)
    spec, _, sample = read(frame, sensitivity="estimate")
    assert spec.sources == {"sensitivity": Source(estimated=True), "specificity": Source(number=1)}
    assert list(sample.columns) == list(NewData(frame).read(spec).columns) == ["specificity"]


def test_numeric_responses(frame):
    with pytest.raises(ValueError, match=r"'y' is 2.5 in bag 'b'. Give a whole number"):
        read(frame, response=Response("numeric", domain=DOMAINS["count"]))
    with pytest.raises(ValueError, match="Bag 'b' has conflicting labels"):
        read(frame, "x ~ 1")
    with pytest.raises(ValueError, match="must be numeric"):
        read(frame, "clinic ~ x")
    with pytest.raises(ValueError, match="MIGLM"):
        read(frame, response=Response("binary"))


def test_ordered_responses(frame):
    ordered = Response("ordered")
    spec, _, sample = read(frame, response=ordered)
    assert (spec.classes.labels, spec.classes.ordered) == ((1, 2.5, 7), True)
    assert (spec.n_logits, spec.param_names) == (1, ["Intercept", "x"])
    assert list(sample.labels) == [1, 0, 2]
    frame["grade"] = pd.Categorical(frame["clinic"], list("rpq"), ordered=True)
    for formula in ("grade ~ x", "C(clinic, levels=['r', 'p', 'q']) ~ x"):
        assert list(read(frame, formula, ordered)[2].labels) == [1, 2, 0]
        assert on_dask(frame, Request.to_fit(ordered, "bag"), formula)[0].classes.baseline == "r"
    for unordered in (frame, frame.astype({"clinic": "category"})):
        with pytest.raises(ValueError, match=r"no stated order.*ordered=True"):
            read(unordered, "clinic ~ x", ordered)
