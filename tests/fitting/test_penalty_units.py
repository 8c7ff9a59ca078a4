"""A tuned elastic net is free of the response's units; a numeric alpha is statsmodels'."""

import numpy as np
import pytest
import statsmodels.api as sm

from milr_stats import MIGLM

RNG = np.random.default_rng(0)
EXOG, BAGS = sm.add_constant(RNG.normal(size=(240, 3))), np.arange(240) // 4
Y = (2 * EXOG[:, 1].reshape(-1, 4).max(axis=1) + RNG.normal(size=60))[BAGS]


@pytest.mark.parametrize(("alpha", "unit"), [("cv", 1e4), ("cv", 1e-5), ("bic", 1e4)])
def test_the_choice_is_the_same_in_any_unit_and_can_be_refitted(alpha, unit):
    plain, scaled = (
        MIGLM(factor * Y, EXOG, BAGS).fit_regularized(alpha, 0.5, n_folds=3, n_alphas=12)
        for factor in (1, unit)
    )
    np.testing.assert_allclose(scaled.params / unit, plain.params, atol=1e-6)
    again = scaled.model.fit_regularized(scaled.alpha, scaled.L1_wt)
    np.testing.assert_allclose(again.params / unit, plain.params, atol=1e-6)


def test_a_numeric_alpha_keeps_the_response_in_its_units():
    ours = MIGLM(50 * Y, EXOG, None).fit_regularized(0.7, 0.5, standardize=False)
    theirs = sm.OLS(50 * Y, EXOG).fit_regularized(alpha=[0, 0.7, 0.7, 0.7], L1_wt=0.5)
    np.testing.assert_allclose(ours.params, theirs.params, atol=1e-4)
