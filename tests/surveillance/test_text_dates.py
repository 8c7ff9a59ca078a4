"""Strata whose dates were typed as text."""

import pandas as pd
import pytest

from milr_stats import pooled_prevalence, prevalence_contrast, vector_index


def table_of(labels, name="date"):
    """Positives rise along `labels`, which the sheet holds in reverse."""
    data = pd.DataFrame({name: labels, "x": range(1, len(labels) + 1), "species": "a"})
    return pooled_prevalence(data.iloc[::-1], "x", 25, n_pools=30, by=[name, "species"])


@pytest.mark.parametrize(
    "labels",
    [
        ["9/30/2024", "10/7/2024", "1/2/2025"],
        ["30/9/2024", "7/10/2024"],
        ["30.09.2024", "07.10.2024"],
        ["9/30/24", "10/7/24"],
        ["2024-9-30", "2024-10-7"],
        ["9/30/2024", "2024-10-07"],
        ["30-Sep-24", "7-Oct-24"],
        ["September 30, 2024", "October 7, 2024"],
        ["9/30/2024 9:00 AM", "9/30/2024 1:00 PM", "10/7/2024 8:00 AM"],
        ["9/30", "10/7"],
        ["July", "August"],
        # Whether days or months come first, the order is the same.
        ["6/3/2024", "6/10/2024"],
    ],
)
def test_they_are_ordered_as_dates_and_keep_their_text(labels):
    table = table_of(labels)
    assert table.sort_index().index.get_level_values(0).tolist() == labels
    assert table["positives"].is_monotonic_increasing
    stored = table.reset_index().astype({"date": str}).set_index(["date", "species"]).sort_index()
    for rates in (table, stored, vector_index(stored, {"a": 10})):
        found = prevalence_contrast(rates, "date")
        assert found.attrs["reference"] == labels[0] and (found["difference"] > 0).all()
    assert prevalence_contrast(table, "date", labels[-1])["difference"].max() < 0


def test_a_slice_keeps_the_order_that_the_whole_column_showed():
    table = table_of(["9/30/2024", "10/7/2024", "11/4/2024"]).iloc[1:]
    assert prevalence_contrast(table, "date").attrs["reference"] == "10/7/2024"


def test_blank_dates_and_unordered_categories():
    table = table_of(pd.Categorical(["9/30/2024", "10/7/2024", None]))
    assert table["positives"].tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["10/7/2024", "11/4/2024"], "ambiguous"),
        (["Dec-23", "Jan-24"], "ambiguous"),
        (["9/23/2024", "9/30/2024", "9/31/2024"], "'9/31/2024' cannot be read"),
        (["9/30/2024", "30/9/2024"], "cannot be read"),
        (["9/30/2024", "2024-09-30"], "one date"),
    ],
)
def test_doubtful_dates_are_refused(labels, message):
    with pytest.raises(ValueError, match=message):
        table_of(labels)
    assert len(table_of(pd.Categorical(labels, labels, ordered=True))) == len(labels)


@pytest.mark.parametrize(
    ("name", "labels"),
    [
        ("trap", ["1-2-10", "2-1-10"]),
        ("age_months", ["0-5", "12-23", "6-11"]),
        ("collector", ["April", "June", "May"]),
    ],
)
def test_other_labels_stay_text(name, labels):
    index = table_of(labels, name).index.get_level_values(0)
    assert index.tolist() == labels and index.dtype != "category"
