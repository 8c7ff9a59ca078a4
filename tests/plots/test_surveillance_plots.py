"""The figures of a surveillance report."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from milr_stats import MILogit, MIPHReg, NoisyOr, datasets, plots, pooled_prevalence


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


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
    other = MILogit.from_formula("pcr ~ week", data, bags=None, counts="size").fit()
    with pytest.warns(UserWarning, match="NoisyOr"):
        plots.effect(other, "week", which="instance")


def test_a_hazard_ratio_has_no_scale():
    data = datasets.make_bags(40).assign(t=lambda d: 1 + d["bag"])
    with pytest.raises(ValueError, match="per"):
        plots.effect(MIPHReg.from_formula("t ~ x1", data, bags="bag").fit(), "x1", per=100)
