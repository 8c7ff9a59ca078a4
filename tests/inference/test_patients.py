"""With several images a patient, folds and permutations keep the patients whole."""

import io
from collections import Counter

import numpy as np
import pandas as pd
import pytest

from milr_stats import MIGLM, Geometric, MIGaussianProcess, MILogit, cross_validate, load
from milr_stats.fitting.setup import setup_of
from milr_stats.fitting.tuning import folds
from milr_stats.inference.tests.resampled import exchangeable_clusters, permuted_whole
from milr_stats.likelihood.engine.blocks import Block

CLUSTERED = {"cov_type": "cluster", "cov_kwds": {"groups": "patient"}}


def images(n_features, n_patients=50, seed=0):
    """Five images a patient, of two cells each. The noise varies mostly between patients."""
    rng = np.random.default_rng(seed)
    patient = np.arange(n_patients).repeat(10)
    noise = rng.normal(size=(n_patients, n_features))[patient]
    cells = pd.DataFrame(noise + 0.3 * rng.normal(size=noise.shape)).add_prefix("x")
    formula = "y ~ " + " + ".join(cells)
    cells = cells.assign(patient=patient, image=np.arange(len(cells)) // 2, y=patient % 2)
    return formula, cells.sample(frac=1, random_state=0)


def model_of(formula, cells, kind=MILogit):
    return kind.from_formula(formula, cells, bags="image", pooling=Geometric())


def test_a_lasso_with_groups_leaves_the_patients_noise_out():
    model = model_of(*images(60))
    split, whole = (
        model.fit_regularized("cv", n_alphas=10, n_folds=5, groups=g) for g in (None, "patient")
    )
    assert np.count_nonzero(split.params) > 25
    assert np.count_nonzero(whole.params) < 10
    with pytest.raises(ValueError, match="groups= use alpha='cv'"):
        model.fit_regularized("bic", groups="patient")
    with pytest.raises(ValueError, match="only one group"):
        model.fit_regularized("cv", groups="y")


@pytest.fixture
def splits(monkeypatch):
    """Record the sizes of the groups of every split into inner folds."""
    seen, split = [], folds.stratified_folds

    def recorded(labels, n_folds, rng, clusters=None):
        seen.append(None if clusters is None else set(np.bincount(clusters)))
        return split(labels, n_folds, rng, clusters)

    monkeypatch.setattr(folds, "stratified_folds", recorded)
    return seen


@pytest.mark.parametrize("how", [{"groups": "patient"}, CLUSTERED])
@pytest.mark.parametrize(
    ("kind", "options"),
    [(MILogit, {"alpha": "cv", "n_alphas": 3}), (MIGaussianProcess, {"n_inducing": 5})],
)
def test_groups_hold_in_every_inner_split(splits, how, kind, options):
    formula, cells = images(2, 12)
    found = cross_validate(model_of(formula, cells, kind), n_folds=2, **how, **options)
    patients = cells.groupby("image")["patient"].first()
    assert (found.predictions.loc[0, "fold"].groupby(patients).nunique() == 1).all()
    assert splits == [{5}, {5}]


def test_given_folds_must_keep_groups_whole(splits):
    formula, cells = images(2, 12)
    model = model_of(formula, cells)
    cross_validate(model, folds=cells["patient"] // 6, groups="patient", alpha="cv", n_alphas=3)
    assert splits == [{5}, {5}]
    with pytest.raises(ValueError, match="one group in different folds"):
        cross_validate(model, folds=cells["image"] % 2, **CLUSTERED)


def test_stability_selection_halves_the_groups_of_a_saved_fit(splits):
    file = io.BytesIO()
    model_of(*images(2, 12)).fit_regularized(0.05, groups="patient").save(file)
    load(io.BytesIO(file.getvalue())).stability_selection(4)
    assert splits == [{5}, {5}]


def test_whole_patients_are_permuted():
    formula, cells = images(1, 24)
    signal = cells.assign(x0=cells["x0"] + 2 * cells["y"])
    found = model_of(formula, signal).fit(**CLUSTERED).permutation_test(39)
    assert (found.name, found.pvalue) == ("Permutation test of whole groups", 1 / 40)
    # Five images that are alike make the ratio about five times as large as χ² on one df.
    noise = model_of(formula, cells).fit().permutation_test(60, groups="patient")
    assert 3 < noise.replicates.mean() < 8


def test_patients_with_unequal_numbers_of_images_swap_one_label_each():
    formula, cells = images(1, 12)
    cells = cells[cells["image"] % 5 <= cells["patient"] % 4].assign(y=lambda d: d["patient"] / 2)
    setup = setup_of(model_of(formula, cells, MIGLM))
    whole, patients = Block.of(setup.rows), setup.rows.bag_codes("patient", "groups")
    sets, rng = exchangeable_clusters(whole, patients), np.random.default_rng(0)
    moved = permuted_whole(setup.likelihood, whole.outcome, patients, sets, rng)
    (labels,) = moved.blocks.map(lambda block: block.outcome.labels)
    assert (labels != whole.outcome.labels).any()
    pairs = set(zip(patients, labels, strict=True))
    assert Counter(label for _, label in pairs) == Counter(np.arange(12) / 2)


def two_part_model(formula, cells, kind=MILogit, bags=("patient", "image")):
    cells = cells.assign(image=cells["image"] % 5)
    return kind.from_formula(formula, cells, bags=list(bags), pooling=Geometric())


@pytest.mark.parametrize(
    "bags", [("patient", "image"), ("image", "patient"), ("y", "within_arm", "image")]
)
def test_a_patient_named_in_the_bags_stays_whole(bags):
    formula, cells = images(30, 30)
    model = two_part_model(formula, cells.assign(within_arm=cells["patient"] // 2), bags=bags)
    whole, split = (
        cross_validate(model, n_folds=3, groups=groups, alpha=0.01, L1_wt=0).scores["auc"].item()
        for groups in (None, list(bags))
    )
    assert whole < 0.7 < 0.9 < split


def test_such_a_patient_stays_whole_in_every_other_split(splits):
    formula, cells = images(2, 8)
    model = two_part_model(formula, cells)
    model.fit_regularized("cv", n_alphas=3)
    model.fit_regularized(0.05).stability_selection(2)
    two_part_model(formula, cells, MIGaussianProcess).fit(n_inducing=5)
    assert cross_validate(model, alpha="cv", n_alphas=2).predictions["fold"].nunique() == 8
    assert splits == [{5}] * 11
    model.fit_regularized("bic", n_alphas=3)


def test_images_with_labels_of_their_own_are_not_joined(splits):
    formula, cells = images(2, 8)
    two_part_model(formula, cells.assign(y=cells["image"] % 2)).fit_regularized("cv", n_alphas=2)
    assert splits == [None]
