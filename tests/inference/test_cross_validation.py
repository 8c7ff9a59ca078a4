import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from statsmodels.tools.sm_exceptions import ConvergenceWarning

from milr_stats import MIGaussianProcess, MILogit, MIMNLogit, cross_validate, datasets


def test_scores_equal_scikit_learn_on_the_predictions(fit):
    found = cross_validate(fit.model, n_folds=4, n_repeats=2, n_starts=1)
    for repeat, part in found.predictions.groupby("repeat"):
        label, prob = part["label"], part["prob"]
        expected = [
            metrics.accuracy_score(label, part["predicted"]),
            metrics.roc_auc_score(label, prob),
            metrics.log_loss(label, prob),
            metrics.brier_score_loss(label, prob),
        ]
        np.testing.assert_allclose(found.scores.loc[repeat], expected)
        assert np.ptp(part.groupby("fold")["label"].sum()) <= 1
    assert found.scores["log_loss"].nunique() == 2


def test_scores_of_three_classes(multi_fit):
    found = cross_validate(multi_fit.model, n_folds=3, n_starts=1)
    label, prob = found.predictions["label"], found.predictions.filter(like="prob[")
    assert found.scores.loc[0, "log_loss"] == pytest.approx(metrics.log_loss(label, prob))
    assert found.scores.loc[0, "auc"] == pytest.approx(
        metrics.roc_auc_score(label, prob, multi_class="ovr")
    )


@pytest.mark.filterwarnings("ignore:Some values lie outside")
@pytest.mark.parametrize(
    ("kind", "method", "options"),
    [
        (MILogit, "fit", {}),
        (MILogit, "fit_regularized", {"alpha": "cv", "n_alphas": 5}),
        (MIMNLogit, "fit_regularized", {"alpha": 0.02, "L1_wt": 0}),
        (MIGaussianProcess, "fit", {"n_inducing": 15}),
    ],
)
def test_everything_is_learnt_inside_the_fold(binary, kind, method, options):
    formula = "y ~ bs(x1, df=4) + standardize(x2) + C(g)"
    data = binary.assign(fold=binary["bag"].factorize()[0] % 2)
    found = cross_validate(kind.from_formula(formula, data, bags="bag"), folds="fold", **options)
    train = kind.from_formula(formula, data[data["fold"] == 0], bags="bag")
    expected = pd.DataFrame(getattr(train, method)(**options).predict(data[data["fold"] == 1]))
    held_out = found.predictions.loc[0].query("fold == 1")
    np.testing.assert_allclose(held_out.iloc[:, -1], expected.iloc[:, -1], atol=1e-6)


def test_a_cluster_stays_in_one_fold(fit, binary):
    found = cross_validate(fit.model, n_folds=5, groups="site", n_starts=1).predictions.loc[0]
    folds = found["fold"].groupby(binary.groupby("bag")["site"].first())
    assert (folds.nunique() == 1).all()
    assert found["fold"].nunique() == 5


def test_processes_give_the_same_result(binary):
    def doubled(x):
        return 2 * x

    model = MILogit.from_formula("y ~ doubled(center(x1))", binary, bags="bag")
    one, two = (cross_validate(model, n_folds=3, n_jobs=jobs).predictions for jobs in (1, 2))
    pd.testing.assert_frame_equal(one, two)


SCRIPT = """
import multiprocessing  # before SciPy, so that pickle credits expit to this script
import pickle
from scipy.special import expit
from milr_stats import MILogit, cross_validate, datasets

model = MILogit.from_formula("label ~ expit(x1)", datasets.make_bags(60), bags="bag")
for each in (model, pickle.loads(pickle.dumps(model))):
    one, two = (cross_validate(each, n_folds=2, n_jobs=jobs).predictions for jobs in (1, 2))
    assert one.equals(two)
"""


def test_a_scipy_function_in_a_script_reaches_the_workers():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)


def test_failed_folds_are_counted():
    data = datasets.make_bags(40, bag_size=1).assign(label=lambda d: d["x1"] > 0)
    with pytest.warns(ConvergenceWarning, match="4 of 4 folds"):
        found = cross_validate(MILogit.from_formula("label ~ x1", data, bags="bag"), n_folds=4)
    assert found.n_unconverged == 4


def test_a_bag_in_two_folds_is_refused(fit, binary):
    with pytest.raises(ValueError, match="conflicting folds"):
        cross_validate(fit.model, folds=np.arange(len(binary)) % 3)


def test_a_fold_shows_no_progress_bar_of_its_own(binary, monkeypatch):
    hidden = []
    monkeypatch.setattr(
        "milr_stats._support.tqdm",
        lambda items, *_, disable, delay: hidden.append(disable) or items,
    )
    model = MILogit.from_formula("y ~ x1", binary, bags="bag")
    cross_validate(model, n_folds=2, alpha="cv", n_alphas=2, progress=True)
    assert hidden.count(False) == 1 < len(hidden)
