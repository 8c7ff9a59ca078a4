"""A fit of every kind that format 2 holds. Run as a module, it writes a new version's files."""

import json
import pickle
from pathlib import Path

import numpy as np
import statsmodels.api as sm
from saved import make
from saved.make_0_1_0 import listed

from milr_stats import MIGLM, Aggregate, MILogit, MIOrderedModel, MIPHReg, NoisyOr, Stage
from milr_stats.saving.files import FORMAT_VERSION
from milr_stats.sklearn import MILClassifier, MILRegressor


def frame(n_bags):
    data = make.frame(n_bags)
    row, bag = np.arange(len(data)), np.arange(len(data)) // 3
    size = 3 + data.groupby("bag")["x1"].transform("max") + np.sin(bag**2) + np.sin(bag // 4) / 2
    return data.assign(
        size=size,
        time=np.ceil(40 / size),
        k=1 + row % 4,
        village=bag // 20,
        retest=np.where(data["y"] == 1, data["x1"] + np.cos(row**2) > 0.5, np.nan),
    )


def fit(kind, text, **keywords):
    return kind.from_formula(text, frame(100), bags="bag", **keywords)


KINDS = make.KINDS | {
    "gaussian": lambda: fit(MIGLM, "size ~ x1", pooling=Aggregate("estimate")).fit(),
    "poisson": lambda: fit(
        MIGLM, "time ~ x1 + np.log(bag_size())", family=sm.families.Poisson(), counts="k"
    ).fit(cov_type="CR3", cov_kwds={"groups": "site"}),
    "gamma": lambda: fit(
        MIGLM, "size ~ x1 + x2", family=sm.families.Gamma(sm.families.links.Log())
    ).fit_regularized(0.01, unpenalized=["x1"]),
    "ordered": lambda: fit(MIOrderedModel, "kind ~ I(x1 / x1.max())", distr="probit").fit(),
    "cox": lambda: fit(MIPHReg, "time ~ x1", status="y", strata="w", ties="efron").fit(),
    "stages": lambda: fit(
        MILogit,
        "y ~ x1",
        pooling=NoisyOr(),
        sensitivity=0.9,
        specificity=0.95,
        stages=[Stage("retest")],
    ).fit(),
    "survey": lambda: fit(MILogit, "y ~ x1", sampling_weights="w").fit(
        cov_kwds={"groups": "site", "strata": "village"}
    ),
    "mixed": lambda: fit(MIGLM, "size ~ x1 + (1 | village/site)").fit(),
}
ESTIMATORS = {
    "classifier": lambda: MILClassifier(n_inducing=8).fit(*listed(40)),
    "regressor": lambda: MILRegressor(n_inducing=8).fit(listed(40)[0], np.sin(np.arange(40))),
}


def numbers(results):
    """What a fit says of itself and of ten bags."""
    data = frame(10)
    new = {"exog": data}
    if not results.model.formula:
        new = {"exog": make.design(data), "bags": data["bag"]}
    found = {
        "predictions": results.predict(**new),
        "instances": results.instances(**new).select_dtypes(["number", "bool"]),
        "llf": [results.llf, results.llnull],
    }
    if hasattr(results, "llr"):
        found["table"] = results.tidy().loc[:, "coef":]
        found["errors"] = results.get_prediction(**new).summary_frame().select_dtypes("number")
    return {name: np.asarray(part, dtype=float).ravel().tolist() for name, part in found.items()}


def scores(estimator):
    return np.concatenate(estimator.instance_scores(listed(10)[0])).tolist()


if __name__ == "__main__":
    # An existing folder stops this: released files are never written again.
    (folder := Path(__file__).parent / f"v{FORMAT_VERSION}").mkdir()
    expected = {}
    for name, made in KINDS.items():
        (results := made()).save(folder / f"{name}-whole.pkl")
        results.save(folder / f"{name}-light.pkl", remove_data=True)
        expected[name] = numbers(results)
    for name, made in ESTIMATORS.items():
        (folder / f"{name}.pkl").write_bytes(pickle.dumps(estimator := made(), 4))
        expected[name] = scores(estimator)
    (folder / "expected.json").write_text(json.dumps(expected))
