"""The figures of a surveillance report."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from statsmodels.tools.sm_exceptions import ValueWarning

from milr_stats import (
    Aggregate,
    MILogit,
    MIPHReg,
    NoisyOr,
    datasets,
    plots,
    pooled_prevalence,
    vector_index,
)


def table_along(**levels):
    data = pd.DataFrame(levels).assign(x=lambda d: 3 + d.index % 4)
    return pooled_prevalence(data, "x", 25, n_pools=30, by=list(levels))


def pieces(ax):
    """The numbers of strata that the first line joins."""
    blank = np.isnan(ax.lines[0].get_ydata())
    return np.bincount(blank.cumsum()[~blank]).tolist()


@pytest.mark.parametrize("x", [None, False])
def test_a_tiny_stratum_does_not_set_the_scale(x):
    data = {"week": [1, 2, 3], "x": [0, 5, 9], "n": [1, 30, 30], "size": [1, 25, 25]}
    table = pooled_prevalence(data, "x", "size", n_pools="n", by="week")
    ax = plots.prevalence(table, per=1000, x=x).axes[0]
    assert (ax.get_xlim() if x is False else ax.get_ylim()) == (0, 2000 * table["prevalence"].max())
    (marks,) = (line for line in ax.lines if line.get_gid() == "beyond")
    assert marks.get_xydata().tolist() == ([[1, 0]] if x is False else [[1, 1]])


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ([20, 21, 22, 24, 26, 27], [3, 1, 2]),
        (pd.period_range("2020-01", periods=30, freq="M").delete(range(6, 24)), [6, 6]),
        (pd.to_datetime("2020-06-01") + pd.to_timedelta([0, 1, 4, 9, 11, 17, 400], "D"), [6, 1]),
    ],
)
def test_lines_and_bands_break_at_gaps(times, expected):
    ax = plots.prevalence(table_along(week=times)).axes[0]
    ax.figure.canvas.draw()
    assert pieces(ax) == expected
    assert len(ax.collections[-1].get_paths()) == len(expected)


def test_ids_and_places_are_not_taken_for_time():
    table = table_along(trap=[3, 4, 7], latitude=[41.9, 41.7, 42.0])
    for own in (table, table.droplevel(1)):
        ax = plots.prevalence(own).axes[0]
        assert len(ax.get_yticklabels()) == 3 and ax.get_xlabel() == "Prevalence"
    assert plots.prevalence(table.droplevel(0), x="latitude").axes[0].get_xlabel() == "latitude"
    assert set(pieces(plots.prevalence(table_along(trap=range(300))).axes[0])) == {1}
    weeks = table_along(EpiWeek=[1, 2, 3] * 2, year=[1] * 3 + [2] * 3, trap=[8] * 3 + [9] * 3)
    assert plots.prevalence(weeks).axes[0].get_xlabel() == "EpiWeek"


@pytest.fixture
def rates():
    cells = pd.MultiIndex.from_product([[2023, 2024], [30, 31, 32], ["a", "$b^$"]])
    return table_along(**cells.to_frame(name=["year", "week", "species"]).reset_index(drop=True))


def test_each_panel_draws_its_own_rows_in_the_same_styles(rates):
    rates = rates.drop([(2023, week, "$b^$") for week in (30, 31, 32)])
    figure = plots.prevalence(rates, x="week", panels="species", per=1000)
    figure.canvas.draw()
    assert [ax.get_title("left") for ax in figure.axes] == ["a", r"species \$b^\$"]
    for ax, species in zip(figure.axes, ["a", "$b^$"], strict=True):
        own = rates.xs(species, level="species")["prevalence"]
        assert_allclose(np.ravel([line.get_ydata() for line in ax.lines]), 1000 * own)
    assert figure.axes[0].lines[1].get_color() == figure.axes[1].lines[0].get_color()
    assert [text.get_text() for text in figure.axes[0].get_legend().texts] == ["2023", "2024"]


def test_panels_of_rows_and_on_given_axes(rates):
    figure, axes = plt.subplots(1, 2)
    assert plots.prevalence(rates, x=False, panels="year", ax=axes) is figure
    assert_allclose(axes[1].lines[0].get_xdata(), rates.loc[2024, "prevalence"])
    for wrong in (
        {"panels": "site"},
        {"panels": "week", "x": "week"},
        {"panels": "week", "ax": axes},
    ):
        with pytest.raises(ValueError, match="panel"):
            plots.prevalence(rates, **wrong)


def test_the_vector_index_marks_what_it_leaves_out(rates):
    with pytest.warns(ValueWarning, match="not tested"):
        index = vector_index(rates.loc[2024].drop((31, "a")), {"a": 70, "$b^$": 40})
    ax = plots.vector_index(index, x="week").axes[0]
    line, rings = ax.lines
    assert_allclose(line.get_ydata(), index["vector_index"])
    assert rings.get_xdata().tolist() == [31] and "untested" in ax.texts[0].get_text()
    assert ax.get_ylabel() == "Vector index"
    with pytest.raises(ValueError, match="vector_index"):
        plots.vector_index(rates)


@pytest.mark.parametrize("stored", [False, True])
def test_dates_typed_as_text_run_forwards(stored):
    table = table_along(collected=["9/23/2024", "9/30/2024", "10/7/2024"])
    drawn = table.set_axis(table.index.astype(str)).sort_index() if stored else table
    line = plots.prevalence(drawn).axes[0].lines[0]
    assert list(line.get_xdata()) == list(pd.date_range("2024-09-23", periods=3, freq="7D"))
    assert_allclose(line.get_ydata(), table["prevalence"])


def test_many_traps_are_named():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"trap": [f"T{n}" for n in range(136)] * 4, "size": 20})
    data["pcr"] = rng.random(544) < np.tile(rng.beta(1, 2, 136), 4)
    pools = {"bags": None, "counts": "size", "pooling": NoisyOr()}
    res = MILogit.from_formula("pcr ~ 1 + (1 | trap)", data, **pools).fit()
    names = res.random_effects.sort_values("mean").index.tolist()
    ax = plots.random_effects(res).axes[0]
    assert [label.get_text() for label in ax.get_yticklabels()] == names
    small = plots.random_effects(res, ax=plt.subplots()[1]).axes[0]
    assert small.texts[0].get_text().split()[1:] == names[::-1][:5]


def test_the_infection_rate_over_a_season():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"week": np.arange(400) % 5, "size": rng.integers(1, 51, 400)})
    data["pcr"] = rng.binomial(data["size"], 0.003 * 1.8 ** data["week"]) > 0
    res = MILogit.from_formula(
        "pcr ~ week", data, bags=None, counts="size", pooling=NoisyOr()
    ).fit()
    ax = plots.effect(res, "week", which="instance", per=1000).axes[0]
    expected = (
        1000 * res.get_prediction(pd.DataFrame({"week": range(5)}), which="instance").predicted
    )
    assert_allclose(ax.lines[0].get_ydata(), expected)
    assert ax.get_ylabel() == "Prevalence per 1,000" and max(expected) < ax.get_ylim()[1] < 60
    other = MILogit.from_formula(
        "pcr ~ week", data, bags=None, counts="size", pooling=Aggregate()
    ).fit()
    with pytest.warns(UserWarning, match="NoisyOr"):
        plots.effect(other, "week", which="instance")


def test_a_hazard_ratio_has_no_scale():
    data = datasets.make_bags(40).assign(t=lambda d: 1 + d["bag"])
    with pytest.raises(ValueError, match="per"):
        plots.effect(MIPHReg.from_formula("t ~ x1", data, bags="bag").fit(), "x1", per=100)
