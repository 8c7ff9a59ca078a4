"""MILSurvival, against the truth, statsmodels and counts of pairs."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.special import softmax
from statsmodels.duration.hazard_regression import PHReg

from milr_stats import Aggregate, Attention, Geometric, NoisyOr
from milr_stats.sklearn import MILSurvival


def outcome(log_hazards, rng):
    times, ends = rng.exponential(np.exp(-log_hazards)), rng.exponential(2.5, len(log_hazards))
    return np.rec.fromarrays([times <= ends, np.minimum(times, ends)], names="event,time")


def shared(n_bags, seed, width=3, size=4, effect=1.0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_bags, 1, width)) + 0.3 * rng.normal(size=(n_bags, size, width))
    log_hazards = effect * X.mean(axis=1).sum(axis=1) / width**0.5
    return X, outcome(log_hazards, rng), log_hazards


def by_pairs(risks, y):
    event, time = y["event"], y["time"]
    outlasts = (time[:, None] < time) | ((time[:, None] == time) & ~event)
    return (np.sign(risks[:, None] - risks)[event[:, None] & outlasts].mean() + 1) / 2


def of_means():
    return MILSurvival("linear", pooling=Geometric())


@pytest.mark.parametrize("effect", [2.5, -2.5])
def test_a_hazard_that_rests_on_one_tile_in_a_hundred_is_found(effect):
    rng, telling = np.random.default_rng(0), np.arange(260) % 2
    X = rng.normal(size=(260, 100, 4)) + 0.3 * rng.normal(size=(260, 1, 4))
    X[telling == 1, 7, :2] += 5
    y = outcome(effect * telling, rng)
    fitted = MILSurvival("linear").fit(X[:60], y[:60])
    assert fitted.score(X[60:], y[60:]) > by_pairs(effect * telling[60:], y[60:]) - 0.03
    assert of_means().fit(X[:60], y[:60]).score(X[60:], y[60:]) < 0.6
    assert (np.argmax(fitted.instance_weights(X[61::2]), axis=1) == 7).mean() > 0.95


def test_it_is_level_with_cox_on_the_means_when_all_tiles_share_the_hazard():
    (X, y, _), (new, later, _) = shared(100, 0), shared(400, 1)
    slopes = PHReg(y["time"], X.mean(axis=1), y["event"]).fit().params
    found = MILSurvival("linear").fit(X, y).score(new, later)
    assert found > by_pairs(new.mean(axis=1) @ slopes, later) - 0.01


def test_with_many_bags_risks_and_curves_are_those_of_cox_with_efrons_ties():
    X, y, _ = shared(1500, 0)
    y["time"] = np.ceil(2 * y["time"])
    rows, age = X.mean(axis=1), 60 + 10 * X[:, :, 0].mean(axis=1)
    slopes = PHReg(y["time"], rows, y["event"], ties="efron").fit().params
    fitted = of_means().fit(X[..., 1:], y, covariates=age)
    risks = fitted.predict(X[..., 1:], age)
    np.testing.assert_allclose(risks, (rows - rows.mean(axis=0)) @ slopes, rtol=0.1, atol=0.1)
    assert fitted.score(X[..., 1:], y, covariates=age) == pytest.approx(by_pairs(risks, y))
    curves = fitted.predict_survival_function(X[..., 1:], age, return_array=True)
    np.testing.assert_array_equal(fitted.unique_times_, np.unique(y["time"]))
    assert curves[:, 0].mean() == pytest.approx(
        1 - (y["event"] & (y["time"] == 1)).mean(), abs=0.03
    )


def test_curves_hold_for_new_bags_though_the_fit_orders_its_own_too_well():
    (new, _, log_hazards), times = shared(500, 9, 100, 1, 3), np.array([1, 2])
    errors = []
    for seed in range(3):
        curves = of_means().fit(*shared(100, seed, 100, 1, 3)[:2]).predict_survival_function(new)
        errors.append(
            [curve(times) for curve in curves] - np.exp(-np.exp(log_hazards)[:, None] * times)
        )
    np.testing.assert_allclose(np.mean(errors, axis=(0, 1)), 0, atol=0.05)


def test_a_curve_is_a_step_function_and_outlives_a_pickle():
    X, y, _ = shared(40, 0)
    fitted = of_means().fit(X, y)
    (curve,) = pickle.loads(pickle.dumps(fitted)).predict_survival_function(X[:1])
    (steps,) = fitted.predict_survival_function(X[:1], return_array=True)
    np.testing.assert_array_equal(curve(curve.x), steps)
    np.testing.assert_array_equal(curve((curve.x[1:] + curve.x[:-1]) / 2), steps[:-1])
    np.testing.assert_array_equal(curve([0, np.inf, np.nan]), [1, steps[-1], np.nan])
    np.testing.assert_array_equal(np.diff(steps, prepend=1) < 0, y["event"][np.argsort(y["time"])])


def test_every_form_of_y_and_any_unit_of_time_give_the_same_risks():
    X, y, _ = shared(40, 0)
    frame, expected = pd.DataFrame(y), of_means().fit(X, y).predict(X)
    for given in (frame, frame[["time", "event"]] * 1, frame.assign(time=1e9 * y["time"] ** 2)):
        np.testing.assert_allclose(of_means().fit(X, given).predict(X), expected, atol=1e-8)


@pytest.mark.parametrize("n_censored", [0, 1])
def test_censoring_may_be_rare(n_censored):
    X, y, _ = shared(40, 0, effect=3)
    y["event"] = np.arange(40) >= n_censored
    assert of_means().fit(X, y, groups=np.arange(40) // 2).score(X, y) > 0.6


def test_a_bag_without_weight_does_not_count():
    (X, y, _), weights = shared(40, 0), np.arange(40) > 0
    other = y.copy()
    other[0] = True, 1e3
    found, expected = (
        of_means().fit(X, given, weights).predict_survival_function(X, return_array=True)
        for given in (y, other)
    )
    np.testing.assert_allclose(found, expected, atol=1e-8)


def test_groups_stop_the_folds_from_rewarding_a_fit_that_knows_the_patient():
    (X, y, _), patient = shared(40, 0, width=40, effect=0), np.arange(160) // 4
    assert of_means().fit(X[patient], y[patient]).members_["cv_loss"][0] < -0.3
    assert of_means().fit(X[patient], y[patient], groups=patient).members_["cv_loss"][0] > -0.1


def test_attention_and_a_kernel():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 5, 2))
    weights = softmax(3 * X[..., 0], axis=1)
    y = outcome(3 * (weights * X[..., 1]).sum(axis=1), rng)
    fitted = MILSurvival("linear", pooling=Attention()).fit(X[:100], y[:100])
    assert np.corrcoef(np.ravel(fitted.instance_weights(X)), weights.ravel())[0, 1] > 0.95
    y = outcome(3 - 2 * np.abs(X[:, 0, 0]), rng)
    curved = MILSurvival("rbf", pooling=Geometric(), n_inducing=20).fit(X[:100, :1], y[:100])
    assert curved.score(X[100:, :1], y[100:]) > 0.68


def test_sparse_counts():
    rng, telling = np.random.default_rng(0), np.arange(160) % 2
    counts = 1.0 * (rng.random((160, 8, 20)) < 0.02)
    counts[:, 0, 0] = 4 * telling
    X, y = list(map(sparse.csr_array, counts)), outcome(3 * telling, rng)
    assert MILSurvival(pooling=Aggregate(1)).fit(X[:80], y[:80]).score(X[80:], y[80:]) > 0.7


def test_bad_outcomes_are_named():
    X, y, _ = shared(10, 0)
    frame = pd.DataFrame(y)
    for given, message in [
        (y["time"], "an event and a time"),
        (y[1:], "9 values for 10 bags"),
        (frame.assign(event=frame["event"] + 1), "Neither .* is an event"),
        (frame.assign(event="dead"), "'event' must be numeric"),
        (frame.assign(time=frame["time"].mask(frame.index == 3)), "Bag 3 has nan for 'time'"),
        (frame.assign(time=-1), "Bag 0 has -1"),
        (frame.assign(event=frame.index == 0), "Fewer than two bags have an event"),
    ]:
        with pytest.raises(ValueError, match=message):
            of_means().fit(X, given)
    with pytest.raises(ValueError, match="Use Aggregate"):
        MILSurvival(pooling=NoisyOr()).fit(X, y)
    with pytest.raises(ValueError, match="no concordance"):
        of_means().fit(X, y).score(X, frame.assign(event=False))
