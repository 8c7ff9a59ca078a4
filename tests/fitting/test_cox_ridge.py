"""The quick routes to a wide ridge give Cox's partial likelihood the plain route's fits."""

import numpy as np

from milr_stats import Aggregate, MIPHReg
from milr_stats.fitting.solvers import large_ridge, proximal
from milr_stats.fitting.tuning import alpha, held_out
from milr_stats.likelihood.engine import blocks


def model(size):
    rng, bags = np.random.default_rng(0), np.arange(40).repeat(size)
    rows = rng.normal(size=(40, 55))[bags] + rng.normal(size=(len(bags), 55))
    times = np.ceil(3 * rng.exponential(np.exp(-rows[::size, 0])))
    known = {"status": bags % 5 > 0, "strata": bags % 2, "entry": 0.5 * (bags % 3 == 0)}
    return MIPHReg(times[bags], rows, bags, ties="efron", pooling=Aggregate(1), **known)


def test_folds_solved_together_keep_their_own_risk_sets(monkeypatch):
    def losses():
        return model(2).fit_regularized("cv", 0, n_folds=3, n_alphas=3).path["cv_loss"]

    together = losses()
    for module in (alpha, held_out):
        monkeypatch.setattr(module, "folds_go_together", lambda _: False)
    np.testing.assert_allclose(together, losses(), rtol=1e-3)


def test_key_rows_lead_to_the_same_maximum(monkeypatch):
    expected, calls = model(70).fit_regularized(3, 0).params, []
    monkeypatch.setattr(blocks, "_LARGE_CELLS", 1000)
    monkeypatch.setattr(
        proximal, "large_ridge", lambda *args: calls.append(args) or large_ridge.large_ridge(*args)
    )
    np.testing.assert_allclose(model(70).fit_regularized(3, 0).params, expected, atol=1e-6)
    assert calls
