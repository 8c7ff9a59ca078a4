"""What release 0.3.0 added to what users save. Run on that release, it wrote `0.3.0/`."""

import json
import pickle
import warnings
from pathlib import Path

import numpy as np
from saved import make_0_2_0
from saved.make_0_1_0 import listed
from saved.make_0_2_0 import flat, in_frame, in_text, model, numbers, predicted
from scipy import sparse
from statsmodels.genmod import families

import milr_stats
from milr_stats import MIGLM, Attention, Geometric, MILogit, MIMNLogit, MIPHReg
from milr_stats.sklearn import MILClassifier, MILRegressor

BY_KIND = Attention("~ g")
AGES = np.linspace(30, 70, 40)[:, None]


def frame():
    data = make_0_2_0.frame()
    return data.assign(
        hits=data["kind"].cat.codes,
        wells=1 + data["w"],
        start=data["time"] * (data["w"] - 1) / 2,
        lone=np.minimum(data.index // 3, 2),
        bursts=data["time"] * data["y"] * data["w"],
    )


def recorded(kind, text, **keywords):
    return kind.from_formula(text, frame(), bags="bag", **keywords)


NEW_FITS = {
    "attention": lambda: model(MILogit, "y ~ x1 + x2", pooling=BY_KIND).fit(),
    "attention-own": lambda: model(MIMNLogit, "kind ~ x1", pooling=Attention()).fit(),
    "attention-ridge": lambda: model(MIGLM, "size ~ x1", pooling=BY_KIND).fit_regularized(0.01, 0),
    "trials": lambda: recorded(MILogit, "hits ~ x1", trials="wells").fit(),
    "dispersion": lambda: recorded(
        MIGLM, "bursts ~ x1", family=families.NegativeBinomial(), dispersion="estimate"
    ).fit(),
    "var-weights": lambda: model(MIGLM, "size ~ x1", var_weights="w").fit(),
    "entry": lambda: recorded(MIPHReg, "time ~ x1", status="y", entry="start").fit(),
    "lonely": lambda: recorded(MILogit, "y ~ x1", pooling=Geometric(), sampling_weights="w").fit(
        cov_type="survey", cov_kwds={"groups": "bag", "strata": "lone", "lonely": "adjust"}
    ),
}
FITS = NEW_FITS | {
    name: make_0_2_0.FITS[name] for name in ("widened", "bound-robust", "cox", "mixed-logit")
}
ESTIMATORS = {
    "covariates": lambda: MILClassifier().fit(*listed(40), covariates=AGES),
    "attention": lambda: MILRegressor("linear", pooling=Attention()).fit(*listed(40)),
    "totals": lambda: MILClassifier("linear").fit(
        [sparse.csr_array(np.pad(abs(bag), ((0, 0), (0, 30)))) for bag in listed(40)[0]],
        listed(40)[1],
    ),
}
OBJECTS = {
    name: make_0_2_0.OBJECTS[name]
    for name in (
        *("prediction-widened", "prediction-cox", "prediction-mixed-logit", "effects-widened"),
        *("test", "bootstrap", "influence", "folds", "profile", "rules", "stage"),
    )
} | {
    "prediction-attention": (predicted("attention"), in_frame),
    "summary": (lambda fits: fits["attention"].summary(), in_text),
    "attention": (lambda fits: BY_KIND, lambda found: len(repr(found))),
}


def scores(estimator):
    width = estimator.n_features_in_
    bags = [np.pad(bag, ((0, 0), (0, width - 2))) for bag in listed(10)[0]]
    ages = None if estimator._learnt.covariates is None else AGES[:10]
    return flat(np.concatenate(estimator.instance_scores(bags, covariates=ages)))


if __name__ == "__main__":
    assert milr_stats.__version__ == "0.3.0"
    warnings.simplefilter("ignore")
    (folder := Path(__file__).parent / "0.3.0").mkdir()
    fits, expected = {name: make() for name, make in FITS.items()}, {}
    for name, fit in fits.items():
        fit.save(folder / f"{name}-whole.pkl")
        fit.save(folder / f"{name}-light.pkl", remove_data=True)
        expected[name] = numbers(fit)
    for name, make in ESTIMATORS.items():
        (folder / f"estimator-{name}.pkl").write_bytes(pickle.dumps(estimator := make(), 4))
        expected[f"estimator-{name}"] = scores(estimator)
    for name, (make, read) in OBJECTS.items():
        (folder / f"object-{name}.pkl").write_bytes(pickle.dumps(made := make(fits), 4))
        expected[f"object-{name}"] = flat(read(made))
    (folder / "expected.json").write_text(json.dumps(expected))
