"""Lists of bags, to and from the long frame."""

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from scipy import sparse

from milr_stats import io

BAGS = [np.array([[1.0, 2], [3, 4]]), np.array([[5.0, 6]])]
LONG = pd.DataFrame({"bag": [0, 0, 1], "label": [1, 1, 0], "x1": [1.0, 3, 5], "x2": [2.0, 4, 6]})


@pytest.mark.parametrize("kind", [np.array, np.ndarray.tolist, sparse.csr_array, pd.DataFrame])
@pytest.mark.parametrize("labels", [[1, 0], np.array([[1], [0]]), pd.Series([1, 0], index=[1, 0])])
def test_from_bags(kind, labels):
    assert_frame_equal(io.from_bags(map(kind, BAGS), labels), LONG)


@pytest.mark.parametrize("labels", [[1, -1], [True, False], ["ill", "well"]])
def test_round_trip(labels):
    bags, back = io.to_bags(io.from_bags(BAGS, labels))
    assert [bag.tolist() for bag in bags] == [bag.tolist() for bag in BAGS]
    assert repr(back.tolist()) == repr(labels)


@pytest.mark.parametrize("labels", [[b"a", b"b"], np.array([b"a", b"b"])])
def test_bytes_become_text(labels):
    assert io.from_bags(BAGS, labels)["label"].tolist() == ["a", "a", "b"]


def test_masked_values_are_missing():
    frame = io.from_bags([np.ma.masked_equal(BAGS[0], 3)], [1])
    np.testing.assert_array_equal(frame["x1"], [1, np.nan])


@pytest.mark.parametrize(
    ("bags", "labels", "message"),
    [
        ([], [], "empty"),
        (BAGS, [1, 1, 0], r"shape \(3,\) for 2 bags"),
        ([BAGS[0], [5, 6]], [1, 0], r"Bag 1 has the shape \(2,\)"),
        ([BAGS[0], np.empty((0, 2))], [1, 0], "Drop an empty bag"),
        ([BAGS[0], [[5]]], [1, 0], "Bag 1 has 1 feature where bag 0 has 2"),
        ([[["a"]]], [1], "Bag 0 is not a table of real numbers"),
        ([BAGS[0] * 1j], [1], "complex"),
        ([LONG[["x1", "x2"]], LONG[["x2", "x1"]]], [1, 0], "same order"),
    ],
)
def test_from_bags_refuses(bags, labels, message):
    with pytest.raises(ValueError, match=message):
        io.from_bags(bags, labels)


def test_swapping_the_two_functions_is_a_type_error():
    with pytest.raises(TypeError, match="not DataFrame"):
        io.from_bags(LONG, [1, 0])
    with pytest.raises(TypeError, match="not list"):
        io.to_bags(BAGS)


def test_to_bags_gathers_rows_in_order_of_first_appearance():
    frame = pd.DataFrame({"id": list("zaz"), "y": [None, "no", "yes"], "u": [1, 2, 3], "v": "-"})
    bags, labels = io.to_bags(frame, bag="id", label="y", features=["u"])
    assert [bag.tolist() for bag in bags] == [[[1], [3]], [[2]]]
    assert labels.tolist() == ["yes", "no"]


def test_to_bags_without_labels():
    bags, labels = io.to_bags(LONG.drop(columns="label"), label=None)
    assert labels is None
    assert [bag.shape for bag in bags] == [(2, 2), (1, 2)]


def test_results_share_no_memory_with_the_input():
    frame = LONG.copy()
    bags, labels = io.to_bags(frame)
    again = io.from_bags(bags, labels)
    bags[0][:], labels[:] = 9, 9
    assert_frame_equal(frame, LONG)
    assert_frame_equal(again, LONG)


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (LONG.assign(label=[1, 0, 0]), "Bag 0 has conflicting labels"),
        (LONG.assign(bag=[0, None, 1]), "index 1 has no bag id"),
        (LONG.assign(x1=list("abc")), "'x1' must be numeric"),
        (LONG.astype({"x1": "category"}), "get_dummies"),
        (LONG.drop(columns="bag"), "no column 'bag'"),
        (LONG.iloc[:0], "0 instances"),
    ],
)
def test_to_bags_refuses(frame, message):
    with pytest.raises(ValueError, match=message):
        io.to_bags(frame)
