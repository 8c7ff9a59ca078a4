"""Each example finds what it says that it finds. Running it also writes its page of the manual."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

ROOT = Path(__file__).parents[1]
run = runpy.run_path(ROOT / "docs" / "site" / "example_pages.py")["run"]


def musk(res, held_out, **_):
    assert res.lr_test("pc1 = 0, pc2 = 0, pc3 = 0, pc4 = 0").pvalue < 0.05
    assert held_out.scores["accuracy"].mean() > 0.7


def continuous_label(res, model, hits, **_):
    assert res.conf_int().loc["p", 0] > 0
    assert res.llf > model.fit_reference().llf + 10
    assert_allclose(res.params[["shape", "strain"]], [0.9, -0.5], atol=0.15)
    assert hits.mean() > 0.85


def pooled_survey(res, single, people, found, **_):
    assert (np.abs(res.params - single.params) < 2 * res.bse).all()
    assert res.prevalence()["ci_lower"] < people["hlthp"].mean() < res.prevalence()["ci_upper"]
    assert found > 3 / 8


def several_classes(ours, theirs, res, model, **_):
    assert_allclose(ours.params, theirs.params, atol=1e-6)
    assert res.wald_test("stress[crack] = stress[dent]", scalar=True).pvalue < 0.001
    assert res.llf > model.fit_reference().llf + 10


def single_cells(findings, gene, keys, responds, counts, totals, **_):
    assert sorted(findings.index) == ["gene0", "gene1", "gene2", "gene3"] and gene == "gene3"
    assert responds[keys].mean() > 0.85 and (counts[keys] > 0).all()
    assert np.median(totals[keys]) < np.quantile(totals, 0.6)


def weekly_surveillance(res, report, change, **_):
    assert len(report) == 24 and (change.loc[2025, "difference"] > 0).all()
    assert res.converged and res.conf_int().loc["species[T.tarsalis]", 1] < 0
    lower, upper = res.conf_int().loc["sd(trap)"]
    assert 0 < lower < 0.8 < upper


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.py")), ids=lambda p: p.stem)
def test_an_example_makes_its_finding(path):
    globals()[path.stem](**run(path))
