"""Limits are refused before anything large is made, and the core needs no extras."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from milr_stats import MIGaussianProcess, MILogit


def test_too_many_parameters_for_an_information_matrix():
    exog = sparse.vstack([sparse.identity(50_000)] * 2)
    model = MILogit(np.arange(100_000) % 2, exog, None)
    for task in (model.fit, lambda: model.hessian(np.zeros(50_000))):
        with pytest.raises(ValueError, match="limited to 10,000"):
            task()
    with pytest.raises(ValueError, match="limited to 3,000"):
        model.fit_regularized("bic", L1_wt=0)


def test_too_many_cells_for_a_dense_design():
    rows = np.arange(1_000_000)
    data = pd.DataFrame({"y": rows % 2, "g": rows % 3000, "x": rows})
    with pytest.raises(ValueError, match=r"scipy\.sparse"):
        MILogit.from_formula("y ~ C(g)", data, bags=None)
    with pytest.raises(ValueError, match="n_inducing"):
        MIGaussianProcess.from_formula("y ~ x", data, bags=None).fit(n_inducing=4000)


def test_the_core_works_without_extras_and_each_extra_is_named():
    script = """
import sys
sys.modules.update(dict.fromkeys(["matplotlib", "sklearn", "dask", "polars"]))
import milr_stats as m
fit = m.MILogit.from_formula("label ~ .", m.datasets.make_bags(), bags="bag").fit()
fit.summary(), m.cross_validate(fit.model, n_folds=2, alpha=0.1)
for task in (lambda: m.plots.roc(fit), lambda: __import__("milr_stats.sklearn")):
    try:
        task()
    except ImportError as error:
        print(error)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "milr_stats[plots]" in printed
    assert "milr_stats[sklearn]" in printed
