import pickle

import numpy as np
import pandas as pd
import pytest
from models.test_gaussian_process import rings
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from milr_stats import Aggregate, NoisyOr, datasets, io
from milr_stats.sklearn import MILClassifier


def ring_bags(*args):
    return io.to_bags(rings(*args), label="y", features=["x1", "x2"])


@pytest.fixture(scope="module")
def bags():
    return io.to_bags(datasets.make_bags(120, [-4, 3, -2], rng=1))


def test_the_default_finds_a_non_linear_concept_and_its_witnesses():
    fitted = MILClassifier(n_inducing=30).fit(*ring_bags(80, 0))
    X, y = ring_bags(100, 1)
    assert fitted.score(X, y) > 0.95
    assert MILClassifier("linear").fit(*ring_bags(80, 0)).score(X, y) < 0.75
    keys = np.array([scores.argmax() for scores in fitted.instance_scores(X)])
    assert (keys[y == 1] == 2).mean() > 0.95
    assert fitted.members_["weight"].sum() == pytest.approx(1)


def test_it_works_in_scikit_learn_tools(bags):
    quick = MILClassifier("linear", pooling=Aggregate(2))
    assert clone(quick).get_params() == quick.get_params()
    assert cross_val_score(quick, *bags, cv=3, scoring="roc_auc").mean() > 0.8
    doubled = FunctionTransformer(lambda X: [2 * bag for bag in X])
    grid = {"milclassifier__pooling": [Aggregate(2), NoisyOr()]}
    search = GridSearchCV(make_pipeline(doubled, quick), grid, cv=2).fit(*bags)
    assert search.best_score_ > 0.7


def test_outputs_agree_and_survive_a_pickle(bags):
    X, y = bags
    fitted = MILClassifier("rbf", n_inducing=20).fit(X, y)
    proba, scores = fitted.predict_proba(X), fitted.decision_function(X)
    np.testing.assert_allclose(np.log(proba[:, 1] / proba[:, 0]), scores)
    np.testing.assert_array_equal(fitted.predict(X), fitted.classes_[1 * (scores > 0)])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fitted)).predict_proba(X), proba)


def test_text_labels_with_the_positive_one_first(bags):
    X, y = bags
    numbered = MILClassifier("linear", pooling=Aggregate(2)).fit(X, y)
    named = clone(numbered).set_params(positive="active").fit(X, np.where(y, "active", "inert"))
    np.testing.assert_allclose(named.predict_proba(X), numbered.predict_proba(X)[:, ::-1])
    assert (
        MILClassifier("linear").fit(X, np.where(y, "a", "b")).score(X, np.where(y, "a", "b")) > 0.75
    )


def test_three_classes():
    fitted, (X, y) = MILClassifier(n_inducing=25).fit(*ring_bags(75, 2, 3)), ring_bags(60, 3, 3)
    assert fitted.score(X, y) > 0.9
    assert fitted.decision_function(X).shape == (60, 3)
    assert fitted.instance_scores(X)[0].shape == (5, 3)


def test_class_weight_moves_the_threshold(bags):
    X, y = bags
    light, heavy = (MILClassifier("linear", class_weight={0: 1, 1: w}).fit(X, y) for w in (0.2, 5))
    assert heavy.predict(X).mean() > light.predict(X).mean() + 0.2


def test_storage_units_and_column_order_do_not_matter(bags):
    X, y = bags
    expected = MILClassifier("linear").fit(X, y).decision_function(X)
    stored = [sparse.csr_matrix(bag * [1e6, 1e-3]) for bag in X]
    found = MILClassifier("linear").fit(stored, y).decision_function(stored)
    np.testing.assert_allclose(found, expected, atol=1e-4)
    frames = [pd.DataFrame(bag, columns=["a", "b"]) for bag in X]
    found = (
        MILClassifier("linear").fit(frames, y).decision_function([f[["b", "a"]] for f in frames])
    )
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_sparse_counts_with_a_rare_witness():
    rng = np.random.default_rng(0)
    X, y = [1.0 * (rng.random((15, 60)) < 0.02) for _ in range(160)], np.arange(160) % 2
    for bag, label in zip(X, y, strict=True):
        bag[0, rng.choice(6, 3 * label, replace=False)] = 1
    fitted = MILClassifier().fit(X[:80], y[:80])
    assert fitted.score(X[80:], y[80:]) > 0.85


def test_bad_input_names_the_bag(bags):
    X, y = bags
    with pytest.raises(NotFittedError):
        MILClassifier().predict(X)
    for wrong in (np.empty((0, 2)), np.ones((3, 5)), np.ones(2), np.full((2, 2), np.nan)):
        with pytest.raises(ValueError, match="Bag 3 "):
            MILClassifier().fit([*X[:3], wrong, *X[4:]], y)
    with pytest.raises(ValueError, match="one a bag"):
        MILClassifier().fit(X, y[:-1])
