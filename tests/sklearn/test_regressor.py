"""MILRegressor, and how both estimators deal with large bags."""

import pickle

import numpy as np
import pytest
from scipy import sparse
from sklearn.base import clone, is_regressor
from sklearn.model_selection import cross_val_score

from milr_stats import Aggregate, Geometric, NoisyOr
from milr_stats.sklearn import MILClassifier, MILRegressor, thinning


def simulated(n_bags, seed, pool=np.max, concept=lambda bag: 2 * bag[:, 0] - bag[:, 1]):
    rng = np.random.default_rng(seed)
    X = [rng.normal(size=(size, 2)) for size in rng.integers(3, 9, n_bags)]
    return X, np.array([pool(concept(bag)) for bag in X]) + 0.1 * rng.normal(size=n_bags)


@pytest.mark.parametrize(
    ("pool", "rule"), [(np.max, "Aggregate(p=5"), (np.min, "Lowest(p=5"), (np.mean, "Geometric")]
)
def test_it_finds_which_instances_decide(pool, rule):
    fitted = MILRegressor("linear").fit(*simulated(80, 0, pool))
    assert fitted.score(*simulated(100, 1, pool)) > 0.96
    assert repr(fitted.members_["pooling"][0]).startswith(rule)
    assert fitted.instance_scores([[[1, 0], [0, 1]]])[0] @ [1, -1] == pytest.approx(3, abs=0.3)


def test_it_finds_a_curved_concept():
    def bump(bag):
        return 3 * np.exp(-(bag**2).sum(axis=1))

    train, test = simulated(100, 0, concept=bump), simulated(100, 1, concept=bump)
    assert MILRegressor(n_inducing=25).fit(*train).score(*test) > 0.85
    assert MILRegressor("linear").fit(*train).score(*test) < 0.3


def test_the_units_and_the_sign_of_the_response_do_not_matter():
    X, y = simulated(50, 0)
    expected = MILRegressor("linear").fit(X, y).predict(X)
    for factor, origin in ((1e-9, 0), (-1e6, 1e9)):
        found = MILRegressor("linear").fit(X, factor * y + origin).predict(X)
        np.testing.assert_allclose((found - origin) / factor, expected, atol=1e-6)


def test_noise_is_predicted_by_about_its_mean():
    X, y = simulated(100, 0)[0], np.random.default_rng(5).normal(10, 1, 100)
    found = MILRegressor("linear").fit(X, y).predict(simulated(100, 1)[0])
    assert np.abs(found - y.mean()).mean() < 0.15


def test_it_works_in_scikit_learn_tools_and_is_saved():
    X, y = simulated(60, 0)
    quick = MILRegressor("linear", pooling=Aggregate(5))
    assert is_regressor(clone(quick))
    assert cross_val_score(quick, X, y, cv=2).min() > 0.9
    fitted = MILRegressor("linear").fit(X, -y)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fitted)).predict(X), fitted.predict(X))


def test_a_bag_without_weight_does_not_count():
    X, y = simulated(60, 0, np.mean)
    weights = np.arange(60) > 0
    one, other = (
        MILRegressor("linear", pooling=Geometric()).fit(X, np.where(weights, y, wrong), weights)
        for wrong in (0, 1000)
    )
    np.testing.assert_allclose(one.predict(X), other.predict(X), atol=1e-8)


def test_bad_input_is_named():
    X, y = simulated(10, 0)
    for options, response, message in [
        ({}, np.where(np.arange(10) == 4, np.nan, y), "Bag 4 has the response nan"),
        ({}, np.full(10, 2.5), "Every bag has the response 2.5"),
        ({}, list("abcdefghij"), "must be numeric"),
        ({"pooling": NoisyOr()}, y, "Use Aggregate"),
        ({"pooling": Aggregate("estimate")}, y, "Give p a number"),
    ]:
        with pytest.raises(ValueError, match=message):
            MILRegressor(**options).fit(X, response)


@pytest.fixture
def small_counts_as_large(monkeypatch):
    for name, value in {"_ORDINARY_ROWS": 2000, "_FEW_ROWS": 400, "_FEWEST_PER_BAG": 5}.items():
        monkeypatch.setattr(thinning, name, value)


def slides(n_bags, seed):
    rng = np.random.default_rng(seed)
    X, y = rng.standard_normal((n_bags, 200, 4), np.float32), np.arange(n_bags) % 2
    X[y == 1, :2, 0] += 6
    return list(X), y


@pytest.mark.parametrize("stored", [np.asarray, sparse.csr_array])
def test_sampling_large_bags_keeps_a_rare_signal(small_counts_as_large, stored, capsys):
    X, y = slides(40, 0)
    fitted = MILClassifier(n_inducing=10).fit(list(map(stored, X)), y)
    assert fitted.score(*slides(60, 1)) > 0.95
    assert "Tuning" in capsys.readouterr().err


def test_a_fit_to_samples_is_levelled_for_whole_bags(small_counts_as_large, monkeypatch, capsys):
    monkeypatch.setattr(thinning, "_MANY_ROWS", 1000)
    X = np.random.default_rng(0).normal(size=(100, 200, 1)) + np.linspace(0, 9, 100)[:, None, None]
    y = X.max(axis=(1, 2))
    quick = MILRegressor("linear", pooling=Aggregate(50, normalize=True), progress=False)
    assert abs(quick.fit(X[::2], y[::2]).predict(X[1::2]).mean() - y[1::2].mean()) < 0.2
    assert not capsys.readouterr().err


def test_the_mean_of_a_sampled_bag_is_that_of_all_its_rows(small_counts_as_large, monkeypatch):
    monkeypatch.setattr(thinning, "_MANY_ROWS", 400)
    X = np.random.default_rng(0).normal(size=(60, 100, 2))
    quick, y = MILRegressor("linear", pooling=Geometric(), progress=False), X[..., 0].mean(axis=1)
    assert quick.fit(X[:40], y[:40]).score(X[40:], y[40:]) > 0.999


def test_only_the_largest_bags_are_cut():
    sizes = np.array([3, 900, 10, 500])
    assert [thinning._cap(sizes, total) for total in (8, 213, 1000, 1413)] == [2, 100, 493, 900]
