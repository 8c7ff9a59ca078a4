"""The recursion over connected tests, against a sum over all true states."""

from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import log_expit, logsumexp

from milr_stats.likelihood.units import trellis
from milr_stats.likelihood.units.network import Network
from milr_stats.likelihood.units.trellis import Trellis


def network_of(*stages):
    """Number the tests across the stages; −1 is no test."""
    tests, count = [], 0
    for ids in map(np.asarray, stages):
        used = np.unique(ids[ids >= 0])
        tests.append(np.where(ids >= 0, count + np.searchsorted(used, ids), -1))
        count += len(used)
    return Network(np.array(tests))


def random_case(seed, spread=2.0, n=10):
    """Overlapping tests in up to three units. Some assays are perfect, on one side or both."""
    rng = np.random.default_rng(seed)
    group = rng.integers(0, rng.integers(1, 4), n)
    stages = [
        10 * group + rng.integers(0, rng.integers(1, 6), n) for _ in range(rng.integers(1, 7))
    ]
    network = network_of(stages[0], *(np.where(rng.random(n) < 0.3, -1, s) for s in stages[1:]))
    se, sp = np.minimum(rng.uniform(0.7, 1.2, (2, network.n_tests)), 1)
    truly = network.members @ (rng.random(n) < 0.3) > 0
    reads = rng.random(network.n_tests) < np.where(truly, se, 1 - sp)
    logits = spread * rng.standard_normal(n)
    with np.errstate(divide="ignore"):
        tests = np.log(np.where(reads, [1 - sp, se], [sp, 1 - se]))
    return network, np.hstack([log_expit([-logits, logits]), tests])


def all_states(network):
    people = np.array(list(product([0, 1], repeat=network.n_people)))
    return np.hstack([people, (network.members @ people.T).T > 0])


@pytest.mark.parametrize("seed", range(40))
def test_matches_the_sum_over_all_states(seed, monkeypatch):
    monkeypatch.setattr(trellis, "_SWEEP_PATTERNS", 8 if seed % 3 else 1000)
    network, terms = random_case(seed, spread=1e4 if seed % 4 == 0 else 2)
    rng, states = np.random.default_rng(seed), all_states(network)
    values, weights = rng.standard_normal((*terms.shape, 3)), rng.random(network.units.max() + 1)
    recursion = Trellis.of(network)
    found = recursion.posterior(terms, values, weights)

    columns = np.arange(states.shape[1])
    joint = terms[states, columns].sum(axis=1)
    chance = np.exp(joint - logsumexp(joint))
    assert_allclose(found.loglikes.sum(), logsumexp(joint), rtol=1e-12, atol=1e-12)
    assert_allclose(found.states, [chance @ (1 - states), chance @ states], atol=1e-10)
    scale = np.sqrt(weights)[np.r_[network.units, network.test_units], None]
    sums = (scale * values)[states, columns].sum(axis=1)
    assert_allclose(found.covariance, np.cov(sums.T, aweights=chance, ddof=0), atol=1e-9)

    batch = recursion.loglikes(np.stack([terms, 2 * terms], axis=-1))
    expected = np.column_stack([found.loglikes, recursion.posterior(2 * terms).loglikes])
    assert_allclose(batch, expected, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("seed", range(20))
def test_results_are_contradicted_exactly_when_no_state_gives_them(seed):
    network, rng = random_case(seed)[0], np.random.default_rng(seed)
    reads, sure = rng.random((2, network.n_tests)) < [[0.5], [0.7]]
    truths = all_states(network)[:, network.n_people :]
    possible = (truths == reads)[:, sure].all(axis=1).any()
    assert network.contradicted(sure & reads, sure & ~reads).any() != possible


WELL, LINE = np.arange(96), np.arange(600)


@pytest.mark.parametrize(
    ("stages", "n_units", "most_open"),
    [
        ([LINE // 5, LINE], 120, 1),
        ([LINE // 8, LINE // 4, LINE // 2, LINE], 75, 3),
        ([LINE // 3 ** (6 - depth) for depth in range(6)], 1, 6),
        ([WELL // 12, WELL % 12, WELL], 1, 9),
        ([WELL * 0, WELL % 8, WELL // 8], 1, 10),
        ([LINE // 4, (LINE + 2) // 4], 1, 4),
    ],
    ids=["dorfman", "halving", "deep", "plate", "plate with a master pool", "chain"],
)
def test_few_tests_are_open_whatever_the_order_and_the_ids(stages, n_units, most_open):
    rng = np.random.default_rng(0)
    rows = rng.permutation(len(stages[0]))
    network = network_of(*(rng.permutation(ids.max() + 1)[ids][rows] for ids in stages))
    assert len(network.unit_sizes) == n_units
    assert network.open_tests(network.order).max() <= most_open
