"""Batched values in float32, on an indivisible block that is pooled piece by piece."""

import numpy as np
import pytest

from milr_stats import Aggregate, MIPHReg
from milr_stats.likelihood.engine.single_precision import SinglePrecision


@pytest.mark.parametrize("p", [5, 100, "estimate"])
def test_they_match_the_exact_ones_also_where_exponentials_overflow(p):
    rng = np.random.default_rng(0)
    bags = np.arange(40).repeat(rng.integers(1, 1200, 40))
    exog, offset = rng.normal(size=(len(bags), 2)), rng.normal(size=len(bags))
    counts = rng.integers(1, 4, len(bags))
    model = MIPHReg(
        rng.random(40)[bags], exog, bags, pooling=Aggregate(p), offset=offset, counts=counts
    )
    likelihood = model._setup.likelihood
    thetas = rng.uniform(-5, 5, (20, likelihood.n_params))
    found = SinglePrecision(likelihood).values(thetas)
    np.testing.assert_allclose(found, likelihood.values(thetas), atol=5e-3)
