"""The estimators as versioned plain data."""

import copy
import io
import pickle
import subprocess
import sys

import joblib
import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.base import clone

import milr_stats
from milr_stats import Aggregate, Geometric, datasets
from milr_stats.frames.bags.layout import Layout
from milr_stats.sklearn import MILClassifier
from milr_stats.sklearn.blend import Blend, Member
from milr_stats.sklearn.views import learn_views


class Tagged(MILClassifier):
    def __init__(self, note="", kernel="linear"):
        super().__init__(kernel)
        self.note = note


@pytest.fixture(scope="module")
def bags():
    return milr_stats.io.to_bags(datasets.make_bags(60, [-4, 3, -2], rng=1))


@pytest.fixture(scope="module")
def fitted(bags):
    return MILClassifier().fit(*bags)


def test_a_pickle_is_small_and_names_only_the_stable_function(fitted):
    class Strict(pickle.Unpickler):
        def find_class(self, module, name):
            assert module.startswith("numpy") or module == "builtins"
            return super().find_class(module, name)

    rebuild, (_, _, payload), others = fitted.__reduce_ex__(4)
    assert (rebuild, others) == (milr_stats._rebuild, None)
    assert Strict(io.BytesIO(payload)).load()["@"] == "sklearn.MILClassifier"
    assert len(pickle.dumps(fitted)) < 60_000


def test_every_way_of_saving_predicts_the_same(fitted, bags, tmp_path):
    (tmp_path / "pickle").write_bytes(pickle.dumps(fitted))
    joblib.dump(fitted, tmp_path / "joblib")
    copies = [milr_stats.load(tmp_path / "pickle"), joblib.load(tmp_path / "joblib")]
    for loaded in [*copies, copy.deepcopy(fitted)]:
        np.testing.assert_array_equal(loaded.predict_proba(bags[0]), fitted.predict_proba(bags[0]))
        pd.testing.assert_frame_equal(loaded.members_, fitted.members_)
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer).predict([[[9, -9]]]))"
    printed = subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps(fitted))
    assert printed.decode().strip() == str(fitted.predict([[[9, -9]]]))


def test_an_unfitted_estimator_keeps_its_options_and_requests():
    blank = MILClassifier("rbf", pooling=Aggregate(2), class_weight={"a": 2})
    with sklearn.config_context(enable_metadata_routing=True):
        loaded = pickle.loads(pickle.dumps(blank.set_fit_request(sample_weight=True)))
        assert loaded.get_metadata_routing().fit.requests["sample_weight"] is True
    assert loaded.get_params() == clone(blank).get_params()
    assert not hasattr(loaded, "members_")


def test_a_users_subclass_stays_itself(bags):
    mine = Tagged("mine").fit(*bags)
    loaded = milr_stats.load(io.BytesIO(saved := pickle.dumps(mine)))
    assert (type(loaded), loaded.note, clone(loaded).note) == (Tagged, "mine", "mine")
    np.testing.assert_array_equal(loaded.predict_proba(bags[0]), mine.predict_proba(bags[0]))
    assert b"milr_stats." not in saved


def test_folding_the_members_changes_no_prediction():
    rng = np.random.default_rng(0)
    rows, layout = rng.normal(size=(5000, 3)), Layout(np.full(500, 10))
    members = [
        Member(view, rule, 1, 1, rng.random(), rng.normal(size=(2, view.features(rows).shape[1])))
        for view in learn_views(rows, layout, "auto", 20, rng)
        for rule in (Geometric(), Geometric(), Aggregate(2), Aggregate(2))
    ]
    expected = sum(
        m.weight * m.rule.pool(m.coefficients @ m.view.features(rows).T, layout).logits
        for m in members
    )
    blend = Blend.of(members)
    np.testing.assert_allclose(blend.predict(rows, layout), expected, atol=1e-10)
    assert [len(group.weights) for group in blend.groups] == [1, 2] * 4
