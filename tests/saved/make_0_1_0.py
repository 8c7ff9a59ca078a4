"""Everything else that release 0.1.0 let users save. Run on that release, it wrote `0.1.0/`."""

import json
import pickle
from pathlib import Path

import numpy as np
from saved.make import behaviour, formula, frame

import milr_stats
from milr_stats import Aggregate, Geometric, MIGaussianProcess, MILogit, MIMNLogit, NoisyOr
from milr_stats.sklearn import MILClassifier

CLUSTERED = {"cov_type": "cluster", "cov_kwds": {"groups": "site"}}


def on_dask():
    import dask.dataframe as dd

    return MILogit.from_formula("y ~ center(x1) + g", dd.from_pandas(frame(100), 2), bags="bag")


FITS = {
    "clustered": lambda: formula(MILogit, "y ~ x1 + x2").fit(use_t=True, **CLUSTERED),
    "robust": lambda: formula(MILogit, "y ~ x1 * g", pooling=Aggregate(3, normalize=True)).fit(
        cov_type="HC1", information="observed"
    ),
    "means": lambda: formula(MIMNLogit, "kind ~ x1", pooling=Geometric(), offset="shift").fit(),
    "positive": lambda: formula(MILogit, "I(kind == 'crack') ~ x1", positive=True).fit(
        method="bfgs"
    ),
    "pools": lambda: formula(
        MILogit, "y ~ x1", pooling=NoisyOr(), sensitivity=0.95, specificity=0.98
    ).fit(),
    "bic": lambda: formula(MILogit, "y ~ x1 + x2 + g").fit_regularized("bic", 0.5, n_alphas=5),
    "kernel-classes": lambda: formula(MIGaussianProcess, "kind ~ x1").fit(1.0, 0.01, n_inducing=6),
    "dask": lambda: on_dask().fit(),
}
CLASSIFIERS = {
    "linear": (lambda: MILClassifier("linear"), "y"),
    "rbf": (lambda: MILClassifier("rbf", n_inducing=8), "y"),
    "auto": (lambda: MILClassifier(n_inducing=6, pooling=Aggregate(2)), "kind"),
}
#: What a user may have pickled beside a fit, and a number that it holds.
OBJECTS = {
    "model": (lambda fit: fit.model, lambda model: model.loglike([0.1, 0.2, 0.3])),
    "reference": (lambda fit: fit.model.fit_reference(), lambda found: found.llf),
    "bootstrap": (lambda fit: fit.bootstrap(5), lambda found: found.bse.sum()),
    "test": (lambda fit: fit.lr_test("x2 = 0"), lambda found: found.pvalue),
    "calibration": (lambda fit: fit.calibration_test(), lambda found: found.pvalue),
    "effects": (lambda fit: fit.get_margeff(), lambda found: found.conf_int().sum().sum()),
    "prediction": (
        lambda fit: fit.get_prediction(frame(3)),
        lambda found: found.summary_frame().sum().sum(),
    ),
    "influence": (lambda fit: fit.get_influence(), lambda found: found.cooks_distance.sum()),
    "profile": (lambda fit: fit.model.profile_p([1, 3, 9]), lambda found: found.llf),
    "folds": (
        lambda fit: milr_stats.cross_validate(fit.model, n_folds=2),
        lambda found: found.summary()["mean"].sum(),
    ),
    "rule": (lambda fit: fit.model.pooling, lambda rule: rule.p),
}


def listed(n_bags, label="y"):
    groups = frame(n_bags).groupby("bag", sort=False)
    return [bag[["x1", "x2"]] for _, bag in groups], groups[label].first().to_numpy()


def numbers(fit):
    found = behaviour(fit)
    if hasattr(fit, "llr"):
        found |= {"pvalues": np.ravel(fit.pvalues).tolist(), "llr_pvalue": fit.llr_pvalue}
        found |= {"conf_int": np.ravel(fit.conf_int().to_numpy()).tolist()}
    return found


def scores(classifier):
    bags = listed(10)[0]
    parts = classifier.predict_proba(bags), np.concatenate(classifier.instance_scores(bags))
    return np.concatenate([np.ravel(part) for part in parts]).tolist()


if __name__ == "__main__":
    assert milr_stats.__version__ == "0.1.0"
    (folder := Path(__file__).parent / "0.1.0").mkdir()
    expected = {}
    for name, make in FITS.items():
        (fit := make()).save(folder / f"{name}-whole.pkl")
        fit.save(folder / f"{name}-light.pkl", remove_data=True)
        expected[name] = numbers(fit)
    for name, (make, label) in CLASSIFIERS.items():
        classifier = make().fit(*listed(40, label))
        (folder / f"classifier-{name}.pkl").write_bytes(pickle.dumps(classifier, 4))
        expected[f"classifier-{name}"] = scores(classifier)
    fit = formula(MILogit, "y ~ x1 + x2").fit()
    for name, (make, read) in OBJECTS.items():
        (folder / f"object-{name}.pkl").write_bytes(pickle.dumps(made := make(fit), 4))
        expected[f"object-{name}"] = float(read(made))
    (folder / "expected.json").write_text(json.dumps(expected))
