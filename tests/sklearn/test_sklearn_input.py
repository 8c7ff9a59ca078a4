"""Bags, labels and weights as scikit-learn's tools hand them over."""

import joblib
import numpy as np
import polars as pl
import pytest
from sklearn.model_selection import KFold, cross_val_predict

from milr_stats import Aggregate, datasets, io
from milr_stats.sklearn import MILClassifier

X, Y = io.to_bags(datasets.make_bags(60, [-4, 3, -2], rng=1))


def quick(**options):
    return MILClassifier("linear", pooling=Aggregate(2), **options)


def test_polars_bags_are_matched_by_name():
    frames = [pl.DataFrame(bag, ["a", "b"], orient="row") for bag in X]
    mixed = [frame.select("b", "a") if at % 2 else frame for at, frame in enumerate(frames)]
    fitted, expected = quick().fit(mixed, Y), quick().fit(X, Y).decision_function(X)
    np.testing.assert_allclose(fitted.decision_function(mixed[1:]), expected[1:], atol=1e-6)
    with pytest.raises(ValueError, match="Bag 0 has the columns 'a', 'c'"):
        fitted.predict([frames[0].rename({"b": "c"})])
    with pytest.raises(ValueError, match="list of 2-D arrays"):
        fitted.predict(frames[0])


@pytest.mark.parametrize(("positive", "other"), [(1, 2), ("active", "inert")])
def test_cross_val_predict_keeps_the_positive_class(positive, other):
    options = {"cv": KFold(2), "method": "predict_proba"}
    labels = np.where(Y, positive, other)
    found = cross_val_predict(quick(positive=positive), X, labels, **options)
    np.testing.assert_allclose(found[:, ::-1], cross_val_predict(quick(), X, Y, **options))
    with joblib.parallel_config("threading"), pytest.raises(ValueError, match="recoded"):
        cross_val_predict(quick(positive=positive), X, labels, n_jobs=2, **options)


def test_balanced_classes_count_the_sample_weights():
    weights = np.where(Y, 5, 1) * np.random.default_rng(0).uniform(1, 2, len(Y))
    by_hand = {label: 1 / weights[label == Y].sum() for label in (0, 1)}
    found, expected = (
        quick(class_weight=given).fit(X, Y, weights).decision_function(X)
        for given in ("balanced", by_hand)
    )
    np.testing.assert_allclose(found, expected, atol=1e-8)
    with pytest.raises(ValueError, match="sample_weight has 3 values"):
        quick().fit(X, Y, weights[:3])
