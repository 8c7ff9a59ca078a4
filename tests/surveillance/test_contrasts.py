"""Contrasts and the vector index: against R, statsmodels and closed forms, on handled tables."""

import io
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from statsmodels.stats.proportion import confint_proportions_2indep
from statsmodels.tools.sm_exceptions import ValueWarning

from milr_stats import pooled_prevalence, prevalence_contrast, vector_index

LEVELS = ["year", "week", "species"]
CATCH = {"pipiens": 442 / 6, "tarsalis": 233 / 6}


def tallied(positives, size, n_pools, by, **options):
    data = {"x": positives, "m": size, "n": n_pools, "species": by}
    return pooled_prevalence(data, "x", "m", n_pools="n", by="species", **options)


@pytest.fixture(scope="module", params=[None, "trap"])
def rates(request):
    cells = pd.MultiIndex.from_product([[2023, 2024], [30, 31, 32], CATCH, range(12)])
    data = cells.to_frame(index=False, name=[*LEVELS, "trap"])
    data["x"] = np.random.default_rng(0).binomial(6, (data["week"] - 30) * data["trap"] / 30)
    return pooled_prevalence(data, "x", 25, n_pools=6, by=LEVELS, cluster=request.param)


def test_difference_agrees_with_pooledbindiff():
    rates = tallied([7, 12, 2, 3], [10, 25] * 2, [60, 40, 50, 45], list("bbaa"))
    found = prevalence_contrast(rates, "species").loc["b"]
    assert found["difference"] == pytest.approx(0.0101928917, abs=1e-8)
    assert_allclose(found[1:], [0.00399102038, 0.0176916991], atol=3e-4)


@pytest.mark.parametrize("counts", [(9, 3), (2, 20)])
def test_single_specimens_give_newcombes_difference(counts):
    rates = tallied(counts, 1, [50, 70], ["b", "a"], method="score")
    expected = confint_proportions_2indep(counts[0], 50, counts[1], 70, method="newcomb")
    assert_allclose(prevalence_contrast(rates, "species").iloc[0, 1:], expected)


@pytest.mark.parametrize("counts", [(9, 3), (1, 20), (8, 0), (0, 8)])
def test_a_ratios_bound_is_where_the_scaled_difference_reaches_zero(counts):
    rates = tallied(counts, 10, 50, ["b", "a"])
    ratio = prevalence_contrast(rates, "species", kind="ratio").iloc[0]
    assert (ratio["ci_lower"] == 0) == (counts[0] == 0)
    assert np.isinf(ratio["ratio"]) == np.isinf(ratio["ci_upper"]) == (counts[1] == 0)
    for end, bound in ratio[1:][lambda ends: np.isfinite(ends) & (ends > 0)].items():
        scaled = rates.mul(pd.Series({"a": bound, "b": 1}), axis=0).rename_axis("species")
        assert prevalence_contrast(scaled, "species").loc["b", end] == pytest.approx(0, abs=1e-12)


def test_a_ratio_of_nothing_to_nothing_is_unknown():
    found = prevalence_contrast(tallied([0, 0], 10, 50, ["b", "a"]), "species", kind="ratio")
    assert_allclose(found.iloc[0], [np.nan, 0, np.inf])


def test_the_index_of_two_species():
    rates = tallied([1, 1], 50, [6, 5], list(CATCH))
    assert vector_index(rates, CATCH).loc["all", "vector_index"] == pytest.approx(0.402, abs=5e-4)
    alone = vector_index(rates, CATCH | {"tarsalis": 0})
    assert_allclose(alone.iloc[0, :3], rates.iloc[0, 3:] * 442 / 6)


def test_species_that_share_clusters_widen_the_index(rates):
    own = rates.loc[2024, 32]
    arms = (own["ci_upper"] - own["prevalence"]) * pd.Series(CATCH)
    arm = vector_index(own, CATCH).eval("ci_upper - vector_index").item()
    if "clusters" in rates:
        assert np.hypot(*arms) < arm < arms.sum()
        for ratio, expected in ((1, np.hypot(*arms)), (1e6, arms.sum())):
            index = vector_index(own.assign(width_ratio=ratio), CATCH)
            assert index.eval("ci_upper - vector_index").item() == pytest.approx(expected)
        assert "conservative" in prevalence_contrast(rates, "year").attrs["note"]
        with pytest.raises(ValueError, match="width_ratio"):
            vector_index(own.iloc[:, :6], CATCH)
    else:
        assert arm == pytest.approx(np.hypot(*arms))


@pytest.mark.parametrize(
    "handle",
    [
        lambda t: t.sample(frac=1, random_state=0),
        lambda t: t.query("week > 30"),
        lambda t: t.reorder_levels(LEVELS[::-1]).iloc[:, ::-1],
        lambda t: pickle.loads(pickle.dumps(t)),
        lambda t: pd.read_csv(io.StringIO(t.to_csv()), index_col=LEVELS),
    ],
)
def test_a_handled_table_gives_the_same_rows(rates, handle):
    catch = pd.Series(np.arange(1.0, len(rates) + 1), rates.index)
    for derive in (lambda t: prevalence_contrast(t, "year"), lambda t: vector_index(t, catch)):
        whole = derive(rates)
        found = derive(handle(rates)).reorder_levels(whole.index.names)
        assert len(found) >= len(whole) * 2 / 3
        assert_frame_equal(found, whole.loc[found.index])


def test_abundance_in_each_form(rates):
    expected = vector_index(rates, CATCH)
    full = pd.Series(rates.index.get_level_values("species").map(CATCH), rates.index)
    for given in (full.swaplevel().iloc[::-1], full.to_frame(), full.to_dict(), full.loc[2023]):
        assert_frame_equal(vector_index(rates, given), expected)
    assert_frame_equal(vector_index(rates.assign(catch=full), "catch"), expected)


@pytest.mark.parametrize("codes", [[0, 1], [1, 2], [7, 31]])
@pytest.mark.parametrize("form", [dict, pd.Series])
def test_species_may_be_integer_codes(codes, form):
    expected = vector_index(tallied([1, 3], 50, 6, list(CATCH)), CATCH)
    rates = tallied([1, 3], 50, 6, codes)
    catch = form(dict(zip(codes, CATCH.values(), strict=True)))
    assert_frame_equal(vector_index(rates, catch), expected)
    if codes[0]:
        with pytest.raises(TypeError, match="indexed by 'species'"):
            vector_index(rates, pd.Series([5.0, 6.0, 7.0]))


def test_a_row_shows_the_share_of_the_catch_that_it_leaves_out(rates):
    with pytest.warns(ValueWarning, match="untested_share"):
        index = vector_index(rates.drop((2023, 31, "tarsalis")), CATCH)
    assert_allclose(index["untested_share"], [0, 233 / 675, 0, 0, 0, 0])
    assert_allclose(prevalence_contrast(index, "year")["untested_share"], [0, 233 / 675, 0])
    assert (vector_index(rates, dict.fromkeys(CATCH, 0)) == 0).all().all()


@pytest.mark.parametrize(("kind", "scale"), [("difference", 40), ("ratio", 1)])
def test_an_index_of_one_species_contrasts_as_its_prevalence(rates, kind, scale):
    index = vector_index(rates, {"pipiens": 40, "tarsalis": 0})
    expected = prevalence_contrast(rates.xs("pipiens", level="species"), "year", kind=kind)
    assert_allclose(prevalence_contrast(index, "year", kind=kind).iloc[:, :3], scale * expected)


def test_blank_labels_match_one_another(rates):
    blank = rates.rename({31: np.nan}, level="week")
    assert_allclose(prevalence_contrast(blank, "year"), prevalence_contrast(rates, "year"))
    catch = pd.Series(2.0, blank.index)
    expected = vector_index(rates, dict.fromkeys(CATCH, 2)).iloc[[0, 2, 1, 3, 5, 4]]
    assert_allclose(vector_index(blank, catch), expected)


def test_what_is_left_out_is_named(rates):
    with pytest.warns(ValueWarning, match="not tested: 'restuans'"):
        vector_index(rates, CATCH | {"restuans": 3, "territans": 0})
    fewer = rates.drop((2023, 31, "tarsalis"))
    with pytest.warns(ValueWarning, match=r"not tested: 'tarsalis'.*\(2023, 31, 'tarsalis'\)"):
        vector_index(fewer, CATCH)
    with pytest.warns(ValueWarning, match=r"1 row with no counterpart.*\(2024, 31, 'tarsalis'\)"):
        assert len(prevalence_contrast(fewer, "year")) == 5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: prevalence_contrast(t.reset_index(), "year"), "set_index"),
        (lambda t: prevalence_contrast(t.droplevel("week"), "year"), "several rows"),
        (lambda t: prevalence_contrast(t, "year", "2023"), "not among.*2023, 2024"),
        (lambda t: prevalence_contrast(t.loc[[2023]], "year"), "nothing to compare"),
        (lambda t: prevalence_contrast(t.iloc[:, :4], "year"), "ci_lower"),
        (lambda t: prevalence_contrast(t.assign(se=1), "year"), "regression"),
        (lambda t: prevalence_contrast(t.eval("prevalence = prevalence * 1000"), "year"), "rescal"),
        (lambda t: vector_index(t, {"pipiens": 3}), "no value for.*tarsalis"),
        (lambda t: vector_index(t, CATCH | {"pipiens": -1}), "negative.*pipiens"),
        (lambda t: vector_index(t.loc[2023], t["pools"]), "no levels but"),
        (lambda t: vector_index(t, t["pools"].droplevel(0)), "several values"),
    ],
)
def test_what_cannot_work_says_why(rates, call, message):
    with pytest.raises(ValueError, match=message):
        call(rates)
