"""Rare instances, row totals, covariates, groups and recoded labels."""

import pickle

import joblib
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.special import softmax
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import KFold, cross_val_predict
from statsmodels.tools.sm_exceptions import ConvergenceWarning

from milr_stats import Aggregate, Attention, Geometric, NoisyOr, datasets, io
from milr_stats.sklearn import MILClassifier, MILRegressor, search, tails, thinning

SHARP = Aggregate(5, normalize=True)


def rare(rng, shift=(3, 3), n_bags=60, size=300, width=8):
    X = rng.normal(size=(n_bags, size, width)) + 0.3 * rng.normal(size=(n_bags, 1, width))
    y = np.arange(n_bags) % 2
    X[y == 1, :3, : len(shift)] += shift
    return X, y


@pytest.fixture
def tails_and_means_alone(monkeypatch):
    """Skip the paths of the sharp rules and of attention, which take most of the time."""
    monkeypatch.setattr(search, "_varies_within", lambda _: False)
    monkeypatch.setattr(
        search.Candidates.__new__,
        "__defaults__",
        ((Geometric(),), *search.Candidates.__new__.__defaults__[1:]),
    )


@pytest.mark.parametrize(
    ("shift", "names"), [((3, 3), (0, 1)), ((3, -3), (1, 0)), ((-3, -3), ("b", "a"))]
)
def test_rare_instances_are_found_in_either_class(tails_and_means_alone, shift, names):
    rng = np.random.default_rng(0)
    (X, y), (new, truth) = rare(rng, shift), rare(rng, shift)
    fitted = MILClassifier("linear").fit(X, np.take(names, y))
    assert fitted.members_["kernel"][0] in ("screened", "spread")
    assert roc_auc_score(np.take(names, truth), fitted.decision_function(new)) > 0.95


def test_instances_that_stand_out_a_little_in_many_columns_are_found(tails_and_means_alone):
    rng = np.random.default_rng(0)
    train, (new, truth) = (rare(rng, [1] * 24, width=24) for _ in range(2))
    fitted = MILClassifier("linear").fit(*train)
    assert fitted.members_["kernel"][0] == "spread"
    assert roc_auc_score(truth, fitted.decision_function(new)) > 0.95


def test_the_spread_does_not_depend_on_how_many_bags_are_held_at_once(
    tails_and_means_alone, monkeypatch
):
    X, y = rare(np.random.default_rng(0), [2] * 8, n_bags=20, size=40)
    expected = MILClassifier("linear").fit(X, y)
    assert "spread" in set(expected.members_["kernel"])
    monkeypatch.setattr(tails, "_HELD_CELLS", 3 * 8**2)
    found = MILClassifier("linear").fit(X, y).decision_function(X)
    np.testing.assert_allclose(found, expected.decision_function(X), atol=1e-3)


def test_a_weak_signal_in_the_leading_components_is_found(tails_and_means_alone):
    rng = np.random.default_rng(0)
    factors, y = rng.normal(size=(100, 60, 2)), np.arange(100) % 2
    factors[y == 1, :2, 0] += 4
    X = factors @ rng.normal(size=(2, 100)) + 0.3 * rng.normal(size=(100, 60, 100))
    losses = MILClassifier("linear").fit(X[:40], y[:40]).members_.groupby("kernel")["cv_loss"].min()
    assert losses["leading spread"] < min(0.3, losses.get("spread", np.inf))


def test_attention_takes_the_weight_where_one_feature_says_which_instances_count():
    X = np.random.default_rng(0).normal(size=(200, 6, 2))
    y = (softmax(2 * X[..., 0], axis=1) * X[..., 1]).sum(axis=1)
    fitted = pickle.loads(pickle.dumps(MILRegressor("linear").fit(X[:80], y[:80])))
    assert fitted.members_["pooling"][0] == Attention()
    np.testing.assert_allclose(fitted.predict(X[80:]), y[80:], atol=0.02)
    np.testing.assert_allclose(fitted.instance_scores(X)[0], X[0, :, 1], atol=0.02)
    np.testing.assert_allclose(fitted.instance_weights(X), softmax(2 * X[..., 0], 1), atol=0.02)
    with pytest.raises(ValueError, match="no formula"):
        MILRegressor(pooling=Attention("~ x")).fit(X, y)


def test_the_choice_of_columns_is_scored_on_bags_that_it_has_not_seen(tails_and_means_alone):
    X, y = rare(np.random.default_rng(0), [0], n_bags=40, size=30, width=200)
    assert MILClassifier("linear").fit(X, y).members_["cv_loss"].min() > 0.6


def test_the_refit_keeps_what_the_folds_found(monkeypatch):
    """Here two folds find the signal, and a path on all the bags does not."""
    monkeypatch.setattr(tails, "has_tails", lambda _: False)
    rng = np.random.default_rng(6)
    X, y = rng.normal(size=(60, 1000, 10)) + 0.3 * rng.normal(size=(60, 1, 10)), np.arange(60) % 2
    X[y == 1, :10, :2] += 3
    fitted = MILClassifier("linear", pooling=Aggregate(1, normalize=True), progress=False).fit(X, y)
    assert roc_auc_score(y, fitted.decision_function(X)) > 0.99
    assert fitted.instance_scores([np.eye(10)])[0].argsort()[-2:].sum() == 1


def test_a_fit_far_worse_than_its_folds_warns(monkeypatch):
    X, y = io.to_bags(datasets.make_bags(60, [-4, 3, -2], rng=1))
    honest = search.fit_members

    def spoilt(*args):
        return [one._replace(coefficients=0 * one.coefficients) for one in honest(*args)]

    monkeypatch.setattr("milr_stats.sklearn.base.fit_members", spoilt)
    with pytest.warns(ConvergenceWarning, match="loss of 0.69 on its own training bags"):
        MILClassifier("linear", pooling=SHARP).fit(X, y)


def wordy(rng, n_bags=60):
    """One row of a positive bag has three times the words, of any kind."""
    rates, y = np.full((n_bags, 15, 1), 0.02), np.arange(n_bags) % 2
    rates[y == 1, 0] *= 3
    return [sparse.csr_array(bag) for bag in rng.poisson(rates, (n_bags, 15, 300))], y


def test_what_sparse_columns_share_is_found_in_any_unit():
    rng = np.random.default_rng(0)
    (X, y), (new, truth) = wordy(rng), wordy(rng)
    fitted = MILClassifier(pooling=SHARP).fit(X, y)
    scores = pickle.loads(pickle.dumps(fitted)).decision_function(new)
    assert roc_auc_score(truth, scores) > 0.9
    small = MILClassifier(pooling=SHARP).fit([bag / 1024 for bag in X], y)
    np.testing.assert_allclose(small.decision_function([b / 1024 for b in new]), scores, atol=0.02)


def aged(n_bags, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_bags, 5, 3))
    C = pd.DataFrame({"age": rng.normal(60, 10, n_bags), "male": rng.random(n_bags) < 0.5})
    return X, C, X[..., 0].max(axis=1) + 0.2 * (C["age"] - 60) - C["male"]


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
@pytest.mark.parametrize("thinned", [False, True])
def test_covariates_get_their_slopes(kernel, thinned, monkeypatch):
    if thinned:
        for name, value in {"_ORDINARY_ROWS": 100, "_FEW_ROWS": 320, "_FEWEST_PER_BAG": 1}.items():
            monkeypatch.setattr(thinning, name, value)
    X, C, y = aged(80, 0)
    fitted = MILRegressor(kernel, pooling=SHARP, n_inducing=15, progress=False)
    fitted = pickle.loads(pickle.dumps(fitted.fit(X, y, covariates=C)))
    changed = C.assign(age=C["age"] + 1)[["male", "age"]]
    rise = fitted.predict(X, covariates=changed) - fitted.predict(X, covariates=C.to_numpy())
    np.testing.assert_allclose(rise, 0.2, atol=0.02)
    new, known, truth = aged(80, 1)
    assert fitted.score(new, truth, covariates=known) > 0.93


@pytest.mark.parametrize("rule", [Geometric(), NoisyOr(), Attention()])
def test_an_instance_scores_as_a_bag_of_its_own_with_its_bags_covariates(rule):
    X, C, y = aged(60, 0)
    fitted = MILClassifier("linear", pooling=rule).fit(X, y > 1, covariates=C["age"])
    firsts = [scores[0] for scores in fitted.instance_scores(X, C["age"])]
    np.testing.assert_allclose(firsts, fitted.decision_function(X[:, :1], C["age"]))
    assert fitted.score(X, y > 1, covariates=C["age"]) > 0.85


def test_bad_covariates_and_groups_are_named():
    (X, C, y), quick = aged(20, 0), MILRegressor("linear", pooling=Geometric())
    for options, message in [
        ({"covariates": C[1:]}, "a row for each of the 20 bags"),
        ({"covariates": C.assign(sex="f")}, "'sex' is not numeric"),
        ({"covariates": C.assign(age=C["age"].mask(C.index == 3))}, "Bag 3 .* 'age'"),
        ({"groups": [1, 2]}, "one id for each of the 20 bags"),
        ({"groups": ["a"] * 19 + [None]}, "Bag 19 has no id"),
        ({"groups": ["a"] * 20}, "one group"),
    ]:
        with pytest.raises(ValueError, match=message):
            quick.fit(X, y, **options)
    with pytest.raises(ValueError, match="had no covariates"):
        quick.fit(X, y).predict(X, C)
    quick.fit(X, y, covariates=C)
    for given, message in [(None, "pass covariates="), (C[["age"]], "'male'"), (y, "1 column")]:
        with pytest.raises(ValueError, match=message):
            quick.predict(X, given)


def patients(seed):
    """Fifty patients with five images each. The features are noise, and mostly the patient's."""
    rng, patient = np.random.default_rng(seed), np.arange(250) // 5
    X = rng.normal(size=(50, 1, 60))[patient] + 0.3 * rng.normal(size=(250, 4, 60))
    return X, patient % 2, patient


def test_groups_hold_in_the_inner_folds():
    (X, y, patient), (new, truth, _) = patients(0), patients(1)
    quick = MILClassifier("linear", pooling=Geometric())
    assert log_loss(truth, quick.fit(X, y).predict_proba(new)) > 1.5
    whole = quick.fit(X, y, groups=[f"p{one}" for one in patient])
    assert log_loss(truth, whole.predict_proba(new)) < 0.8
    regressor = MILRegressor("linear", pooling=Geometric())
    assert regressor.fit(X, y, groups=patient).score(new, truth) > -0.15


@pytest.mark.parametrize("names", [("inert", "active"), (2, 1)])
def test_cross_val_predict_fits_what_fit_does(names):
    X, y = io.to_bags(datasets.make_bags(60, [-4, 3, -2], rng=1))
    y, quick = np.take(names, y.astype(int)), MILClassifier("linear", pooling=Aggregate(2))
    options = {"cv": KFold(2), "method": "predict_proba"}
    by_hand = quick.fit(X[30:], y[30:]).predict_proba(X[:30])
    np.testing.assert_allclose(cross_val_predict(quick, X, y, **options)[:30], by_hand)
    with joblib.parallel_config("threading"):
        with pytest.raises(ValueError, match="recoded the labels"):
            cross_val_predict(quick, X, y, n_jobs=2, **options)
        parallel = cross_val_predict(quick, X, y == names[1], n_jobs=2, **options)
    np.testing.assert_allclose(parallel, cross_val_predict(quick, X, y == names[1], **options))
