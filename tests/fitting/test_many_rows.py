"""The short cuts that are taken on many rows change no result."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from milr_stats import Aggregate, MILogit

N_BAGS, SIZE = 12_000, 5
BAGS = np.arange(N_BAGS).repeat(SIZE)


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    exog = np.column_stack([np.ones(len(BAGS)), rng.standard_normal((len(BAGS), 3))])
    logits = (exog @ [-1.5, 1, -0.5, 0.3]).reshape(N_BAGS, SIZE).max(axis=1)
    return 1 * (rng.logistic(size=N_BAGS) < logits)[BAGS], exog


@pytest.mark.parametrize("p", [5, 50])
def test_a_kept_curvature_leads_where_fresh_ones_do(data, p):
    model = MILogit(*data, BAGS, pooling=Aggregate(p))
    res = model.fit(n_starts=1, inference="wald")
    polished = model.fit(res.params, inference="wald")
    assert res.converged
    assert_allclose(res.params, polished.params, atol=1e-7)
    assert_allclose(res.bse, polished.bse, 1e-5)


def test_collinear_columns_are_refused_and_a_rare_difference_is_not(data):
    endog, exog = data
    exog[:, 3] = exog[:, 1] - exog[:, 2]
    with pytest.raises(ValueError, match="collinear"):
        MILogit(endog, exog, BAGS, pooling=Aggregate(5)).fit()
    exog[1:200:2, 3] += 1
    assert MILogit(endog, exog, BAGS, pooling=Aggregate(5)).fit(n_starts=1).converged
