"""What all three estimators promise."""

import copy
import io
import pickle

import joblib
import numpy as np
import pandas as pd
import pytest
import sklearn
from scipy import sparse
from scipy.special import expit, softmax
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    KFold,
    cross_val_predict,
    cross_val_score,
    cross_validate,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import milr_stats
from milr_stats import Aggregate, Geometric, NoisyOr
from milr_stats.sklearn import MILClassifier, MILRegressor, MILSurvival
from milr_stats.sklearn.lowest import Lowest

RNG = np.random.default_rng(0)
X = list(RNG.normal(size=(48, 4, 2)))
CLINIC = pd.DataFrame({"age": RNG.normal(60, 10, 48), "male": RNG.random(48) < 0.5})
TRUTH = np.max(X, axis=1)[:, 0] + 0.2 * (CLINIC["age"] - 60)
OUTCOMES = {
    MILClassifier: TRUTH > 1,
    MILRegressor: TRUTH,
    MILSurvival: pd.DataFrame(
        {"died": RNG.random(48) < 0.8, "days": RNG.exponential(np.exp(-2 * TRUTH))}
    ),
}
PAIRS = list(zip(X, CLINIC.to_dict("records"), strict=True))


@pytest.fixture(params=list(OUTCOMES))
def quick(request):
    return request.param("linear", pooling=Geometric())


@pytest.fixture
def y(quick):
    return OUTCOMES[type(quick)]


def predictors(fitted, *args):
    return getattr(fitted, "decision_function", fitted.predict)(*args)


def test_an_unfitted_one_says_so_and_keeps_its_options(quick):
    assert pickle.loads(pickle.dumps(quick)).get_params() == clone(quick).get_params()
    for method in (quick.predict, quick.instance_scores, quick.instance_weights):
        with pytest.raises(NotFittedError):
            method(X)


def test_every_way_of_saving_gives_the_same_estimator(quick, y, tmp_path):
    fitted = quick.set_params(kernel="auto", pooling=Aggregate(2), n_inducing=5).fit(PAIRS, y)
    joblib.dump(fitted, tmp_path / "joblib")
    saved = pickle.dumps(fitted)
    assert b"milr_stats." not in saved
    copies = milr_stats.load(io.BytesIO(saved)), joblib.load(tmp_path / "joblib")
    for loaded in (*copies, copy.deepcopy(fitted)):
        assert type(loaded) is type(fitted)
        pd.testing.assert_frame_equal(loaded.members_, fitted.members_)
        for name in ("predict", "instance_scores", "instance_weights"):
            np.testing.assert_array_equal(*(getattr(one, name)(PAIRS) for one in (loaded, fitted)))


def test_storage_and_units_do_not_matter_and_the_bags_are_left_alone(quick, y):
    stored = [sparse.csr_array(bag * [1e6, 1e-3]) for bag in X]
    before = np.array(X)
    expected = predictors(quick.fit(X, y), X)
    np.testing.assert_allclose(predictors(quick.fit(stored, y), stored), expected, atol=1e-4)
    np.testing.assert_array_equal(X, before)


def test_bags_that_carry_covariates_work_in_every_tool(quick, y):
    by_hand = clone(quick).fit(X[24:], y[24:], covariates=CLINIC[24:])
    expected = by_hand.predict(X[:24], CLINIC[:24])
    score = by_hand.score(X[:24], y[:24], covariates=CLINIC[:24])
    np.testing.assert_array_equal(cross_val_predict(quick, PAIRS, y, cv=KFold(2))[:24], expected)
    named = {MILClassifier: "accuracy", MILRegressor: "r2"}.get(type(quick))
    assert cross_val_score(quick, PAIRS, y, cv=KFold(2), scoring=named)[0] == score > 0.7
    piped = make_pipeline(FunctionTransformer(list), quick)
    grid = {f"{piped.steps[1][0]}__kernel": ["linear"]}
    search = GridSearchCV(piped, grid, scoring=named, cv=KFold(2)).fit(PAIRS, y)
    assert search.cv_results_["split0_test_score"][0] == score
    for rows in (CLINIC.to_numpy(), (row[::-1] for _, row in CLINIC.iterrows())):
        np.testing.assert_array_equal(by_hand.predict(zip(X, rows, strict=True))[:24], expected)


def test_metadata_routing_brings_groups_and_covariates(quick, y):
    patient, cv = np.arange(48) // 2, GroupKFold(2)
    with sklearn.config_context(enable_metadata_routing=True):
        given = {"groups": patient, "covariates": CLINIC}
        found = cross_validate(quick, X, y, cv=cv, params=given, return_estimator=True)
    (train, test), bags = next(cv.split(X, y, patient)), np.array(X)
    quick.fit(bags[train], y.iloc[train], covariates=CLINIC.iloc[train], groups=patient[train])
    pd.testing.assert_frame_equal(found["estimator"][0].members_, quick.members_)
    expected = quick.score(bags[test], y.iloc[test], covariates=CLINIC.iloc[test])
    assert found["test_score"][0] == expected


def test_bad_pairs_are_named():
    quick = MILRegressor("linear", pooling=Geometric())
    for bags, options, message in [
        ([*PAIRS[:3], *X[3:]], {}, "bag 3 without"),
        (PAIRS, {"covariates": CLINIC}, "carry their covariates already"),
        ([*PAIRS[:-1], (X[-1], {"age": 1})], {}, "Bag 47 has a missing .* 'male'"),
        ([(bag, [1] * (1 + (at == 5))) for at, bag in enumerate(X)], {}, "of bag 5"),
    ]:
        with pytest.raises(ValueError, match=message):
            quick.fit(bags, TRUTH, **options)
    assert len(quick.fit(X, TRUTH).predict([([1, 2], [3, 4])])) == 1


def test_pandas_inputs_in_different_orders_are_refused(quick, y):
    shuffled = CLINIC.sample(frac=1, random_state=0)
    given = {"covariates": shuffled, "groups": shuffled["age"], "sample_weight": shuffled["age"]}
    for name, values in given.items():
        with pytest.raises(ValueError, match=f"y and {name} list the bags in different orders"):
            quick.fit(X, y, **{name: values})
    with pytest.raises(ValueError, match="different orders"):
        cross_val_predict(quick, X, y, cv=KFold(2), params={"covariates": shuffled})
    quick.fit(X, y, covariates=CLINIC.rename("slide {}".format))
    with pytest.raises(ValueError, match="y and covariates"):
        quick.score(X, y, covariates=shuffled)
    with pytest.raises(ValueError, match="X and covariates"):
        quick.predict(pd.Series(X), shuffled)


def test_weights_are_equal_under_the_mean_and_add_up_to_one_in_a_blend(quick, y):
    ragged = [bag[: 1 + at % 4] for at, bag in enumerate(X)]
    for bag, weights in zip(ragged, quick.fit(X, y).instance_weights(ragged), strict=True):
        np.testing.assert_allclose(weights, np.full(len(bag), 1 / len(bag)))
    blended = quick.set_params(pooling=None).fit(PAIRS, y).instance_weights(PAIRS)
    np.testing.assert_allclose(np.sum(blended, axis=1), 1)
    assert np.min(blended) > 0


@pytest.mark.parametrize(
    ("rule", "evidence"),
    [
        (Aggregate(2), lambda scores: 2 * scores),
        (Lowest(2), lambda scores: -2 * scores),
        (NoisyOr(), lambda scores: np.log(expit(scores))),
    ],
)
def test_one_members_weights_have_its_rules_closed_form(rule, evidence, monkeypatch):
    monkeypatch.setattr("milr_stats.sklearn.search._LEAST_WEIGHT", 1)
    fitted = MILClassifier("linear", pooling=rule).fit(PAIRS, TRUTH > 1)
    expected = softmax(evidence(np.array(fitted.instance_scores(PAIRS))), axis=1)
    np.testing.assert_allclose(fitted.instance_weights(PAIRS), expected)


@pytest.mark.parametrize("rule", [Aggregate(5), Lowest(5)])
@pytest.mark.parametrize("names", [("normal", "tumour"), ("well", "ill")])
def test_with_text_labels_the_weights_mark_the_predicted_classs_instance(rule, names):
    bags, sick = np.array(X), np.arange(48) % 2
    bags[sick == 1, 2, 0] += 6
    fitted = MILClassifier("linear", pooling=rule).fit(bags, np.take(names, sick))
    assert (np.argmax(fitted.instance_weights(bags[sick == 1]), axis=1) == 2).all()
