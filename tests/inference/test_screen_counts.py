"""The screen of sequenced counts and of shares, in the designs that laboratories run."""

import runpy
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, stats

from milr_stats import MILogit, screen
from milr_stats.inference.screening import features as reading
from milr_stats.inference.screening import passes
from milr_stats.inference.screening.counts import _mean_log

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.filterwarnings("ignore:.*features have NaN")


def experiment(sizes, n_genes=300, seed=0, depth=1.0, folds=1.0, paired=False):
    """Every second sample is a case, with this relative `depth` and these `folds`."""
    rng, sample = np.random.default_rng(seed), np.arange(len(sizes)).repeat(sizes)
    cells = pd.DataFrame({"sample": sample, "case": sample % 2, "donor": sample // 2})
    is_case = np.arange(len(sizes)) % 2
    spreads = 0.2 * rng.lognormal(0, 0.3, n_genes)
    rates = rng.lognormal(-1, 1, n_genes) * rng.lognormal(0, spreads, (len(sizes), n_genes))
    rates *= rng.lognormal(0, 0.5 * paired, rates.shape)[np.arange(len(sizes)) // 2]
    rates *= np.where(is_case[:, None], folds, 1) * (depth**is_case)[:, None]
    rates *= rng.lognormal(0, 0.2, (len(sizes), 1))
    return cells, rng.poisson(rates[sample] * rng.lognormal(0, 0.3, (len(sample), 1)))


def model_of(cells, terms="1", **more):
    return MILogit.from_formula(f"case ~ {terms}", cells, bags="sample", **more)


def normalised(counts):
    return 1e4 * counts / counts.sum(axis=1, keepdims=True)


def assert_holds_level(found):
    assert (found["qvalue"] < 0.05).sum() <= 2
    assert (found[["pvalue", "pvalue_mean"]].dropna() < 0.05).mean().between(0.025, 0.075).all()


@pytest.fixture(scope="module")
def shallow():
    cells, counts = experiment([60] * 24, 600, depth=0.6)
    return cells, counts, screen(model_of(cells), counts)


def test_depth_is_allowed_for_unless_the_user_says_not(shallow):
    cells, counts, found = shallow
    assert_holds_level(found)
    assert found.attrs == {
        "adjusted_for": ["sequencing depth", "log bag size"],
        "effect": "log2 fold change",
    }
    assert (screen(model_of(cells), counts, depth=None)["qvalue"] < 0.05).mean() > 0.5


@pytest.mark.parametrize(
    "form",
    [
        lambda x: sparse.csr_matrix(np.log1p(normalised(x)), dtype=np.float32),
        lambda x: sparse.csc_array(np.log2(1 + normalised(x))),
        lambda x: pd.DataFrame(np.log1p(x)),
        normalised,
    ],
)
def test_counts_are_recovered_from_normalised_values(shallow, form, monkeypatch):
    cells, counts, wanted = shallow
    monkeypatch.setattr(reading, "_SLAB", 80_000)
    monkeypatch.setattr(passes, "_MEMORY", 300_000)
    assert_allclose(screen(model_of(cells), form(counts)), wanted, 1e-6, 1e-9)


def test_a_cell_with_no_count_of_one_is_recovered(shallow):
    cells, counts, _ = shallow
    counts = np.where((counts == 1) & (np.arange(len(counts)) % 10 == 0)[:, None], 2, counts)
    counts[::10, 0] = 3
    found = (screen(model_of(cells), x, p=0) for x in (counts, np.log1p(normalised(counts))))
    assert_allclose(*found, 1e-6)


def test_depth_that_cannot_be_undone_is_refused_and_a_layer_serves(shallow):
    cells, counts, wanted = shallow
    obs = cells.rename(index=str)
    adata = anndata.AnnData(stats.zscore(np.log1p(normalised(counts))), obs, layers={"raw": counts})
    adata.var_names = [f"gene{number}" for number in range(600)]
    with pytest.raises(ValueError, match="layer="):
        screen(model_of(obs), adata)
    few = anndata.AnnData(adata.X[:, :5], obs.assign(total_counts=counts.sum(axis=1)))
    for features in (few, np.arcsinh(normalised(counts) / 50)):
        with pytest.raises(ValueError, match="layer="):
            screen(model_of(obs), features)
    found = screen(model_of(obs), adata, layer="raw")
    assert found.index.tolist() == adata.var_names.tolist()
    assert_allclose(found, wanted)
    balanced = model_of(obs.assign(case=obs["donor"] % 2))
    assert screen(balanced, adata).attrs["effect"] == "difference in means"


def test_a_few_columns_have_no_depth_but_may_be_given_one(shallow):
    cells, counts, _ = shallow
    obs = cells.assign(total_counts=counts.sum(axis=1)).rename(index=str)
    model, few = model_of(obs), counts[:, :12]
    assert screen(model, few).attrs["adjusted_for"] == ["log bag size"]
    found = screen(model, few, depth="total_counts")
    assert found["qvalue"].min() > 0.05
    assert abs(found["effect"].mean()) < 0.15
    assert_allclose(screen(model, few, depth=counts.sum(axis=1)), found)
    assert_allclose(screen(model, anndata.AnnData(few, obs)), found)


@pytest.mark.parametrize("sizes", [[100, 120, 150, 110, 90, 140], [100] * 6])
def test_three_pairs_hold_the_level(sizes):
    cells, counts = experiment(sizes, 2000, paired=True)
    rng = np.random.default_rng(0)
    measurements = rng.normal(size=counts.shape) + rng.normal(size=(3, 2000))[cells["donor"]]
    for features in (counts, measurements):
        assert_holds_level(screen(model_of(cells, "C(donor)"), features))


def test_unbalanced_batches_hold_the_level():
    cells, counts = experiment([50] * 16, 1000)
    batch = np.array([0, 0, 0, 1, 0, 1, 0, 1, 1, 1, 0, 1, 0, 0, 1, 1])[cells["sample"]]
    rng = np.random.default_rng(0)
    counts = rng.binomial(counts, rng.uniform(0.3, 1, (2, 1000))[batch])
    assert_holds_level(screen(model_of(cells.assign(batch=batch), "C(batch)"), counts))


def test_four_against_four_find_fourfold_changes_and_their_size():
    folds = np.concatenate([[4] * 30, [0.25] * 30, np.ones(940)])
    cells, counts = experiment([200] * 8, 1000, folds=folds)
    counts[cells["case"] == 0, 0] = 0
    found = screen(model_of(cells), counts)
    assert (found["qvalue"][:60] < 0.05).mean() > 0.9
    assert found["qvalue"][0] < 0.001 < 4 < found["effect"][0]
    assert_allclose([found["effect"][1:30].mean(), found["effect"][30:60].mean()], [2, -2], 0.06)
    covered = (found["ci_lower"] < np.log2(folds)) & (np.log2(folds) < found["ci_upper"])
    assert 0.93 < covered.mean() < 0.97


def test_cases_with_a_third_of_the_cells_lose_no_finding_and_add_none():
    folds = np.concatenate([[3, 1 / 3] * 10, np.ones(580)])
    cells, counts = experiment([90, 30] * 10, 600, folds=folds)
    found = screen(model_of(cells), counts)
    assert (found["qvalue"][:20] < 0.05).mean() >= 0.9
    assert (found["pvalue"][20:] < 0.05).mean() < 0.07
    # The logarithm of a small count is biased, and more so in the smaller bags.
    cells, counts = experiment([9, 3] * 150, 600)
    assert_holds_level(screen(model_of(cells), counts))


def test_the_mean_logarithm_is_that_of_the_negative_binomial():
    means, y = np.array([0.01, 0.7, 5, 300]), np.arange(20_000)[:, None]
    for dispersion in (0.01, 2):
        chances = stats.nbinom.pmf(y, 1 / dispersion, 1 / (1 + dispersion * means))
        assert_allclose(_mean_log(means, dispersion), np.log(y[:, 0] + 0.5) @ chances, atol=1e-5)


def test_a_donor_that_lacks_a_gene_does_not_dilute_its_fold_change():
    cells, counts = experiment([200] * 10, paired=True)
    counts[:, 0] = (cells["donor"] < 2) * (1 + 3 * cells["case"])
    assert_allclose(screen(model_of(cells, "C(donor)"), counts)["effect"][0], 2, 0.25)


def test_weights_are_copies_and_gaps_or_a_huge_count_cost_other_genes_nothing():
    cells, counts = experiment([40] * 14, 100)
    twice = np.flatnonzero(cells["sample"] < 5)
    repeated = model_of(pd.concat([cells, cells.iloc[twice].eval("sample = sample + 20")]))
    weighted = model_of(cells.assign(n=1 + (cells["sample"] < 5)), freq_weights="n")
    tables = screen(weighted, counts), screen(repeated, np.vstack([counts, counts[twice]]))
    assert_allclose(*(table.drop(columns="n_bags") for table in tables), 1e-6)
    wanted = screen(model_of(cells), counts)
    spoilt = counts.astype(float)
    spoilt[0, 0], spoilt[cells["sample"] == 3, 1] = 1e12, np.nan
    with pytest.warns(UserWarning, match="Missing values in 1 feature"):
        found = screen(model_of(cells, missing="drop"), spoilt)
    assert found["pvalue"][:2].notna().all()
    assert found["n_bags"][:3].tolist() == [14, 13, 14]
    assert_allclose(found["effect"][2:], wanted["effect"][2:], atol=0.05)


def test_one_cell_type_of_five_expands_and_only_that_is_found():
    rng, sample, tables = np.random.default_rng(0), np.arange(30).repeat(5), []
    kinds = pd.Categorical(np.tile(range(5), 30))
    cells = pd.DataFrame({"sample": sample, "case": sample % 2, "type": kinds})
    for _ in range(40):
        odds = rng.lognormal(0, 0.3, (30, 5)) * [3, 4, 2, 1, 0.2]
        odds[1::2, 0] *= 4
        cells["n"] = rng.multinomial(300, odds / odds.sum(axis=1, keepdims=True)).ravel()
        tables.append(screen(model_of(cells[cells["n"] > 0], counts="n"), "type"))
    found = pd.concat(tables)
    assert (found["qvalue"]["type[0]"] < 0.001).all()
    assert_allclose(found["effect"]["type[0]"].mean(), 2, 0.08)
    assert (found["pvalue"].drop("type[0]") < 0.05).mean() < 0.08


@pytest.fixture(scope="module")
def benchmark(public_data):
    return runpy.run_path(ROOT / "benchmarks" / "pseudobulk.py")


@pytest.mark.parametrize(
    ("name", "design", "least"),
    [
        ("onek1k_40_donors", "cases at 60% depth", None),
        ("onek1k_40_donors", "the same, log-normalised", None),
        ("onek1k_40_donors", "3% of cells high", 60),
        ("kang_8_donors", "fourfold, at most 4 against 4", 90),
    ],
)
def test_mock_studies_of_real_counts(benchmark, name, design, least):
    rng = np.random.default_rng(0)
    trial = benchmark["mock"](benchmark["read"](name), name, rng)
    for step in benchmark["DESIGNS"][design]:
        trial = step(trial, rng)
    found = benchmark["screened"](trial)
    false, percent = benchmark["scores"](found.index[found["qvalue"] < 0.05], trial.planted)
    assert false <= 2 + 0.1 * len(trial.planted)
    assert least is None or percent >= least


@pytest.mark.parametrize("name", ["kang_3_pairs", "glioblastoma_5_pairs"])
def test_real_pairs_agree_with_edger(benchmark, name):
    wanted = pd.read_csv(ROOT / "tests" / "reference" / "edger.csv", comment="#")
    wanted = wanted[wanted["file"] == name].set_index("gene")
    found = benchmark["screened"](benchmark["real"](benchmark["read"](name), name))
    ours, theirs = found.index[found["qvalue"] < 0.05], wanted.index[wanted["FDR"] < 0.05]
    assert len(ours.intersection(theirs)) > 0.8 * max(len(ours), len(theirs))
    assert found["effect"].corr(wanted["logFC"]) > 0.99
