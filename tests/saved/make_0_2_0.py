"""Everything else that release 0.2.0 let users save. Run on that release, it wrote `0.2.0/`."""

import json
import pickle
import warnings
from pathlib import Path

import numpy as np
from saved import make_v2
from saved.make_0_1_0 import CLUSTERED, listed
from scipy import sparse
from statsmodels.genmod import families

import milr_stats
from milr_stats import (
    MIGLM,
    Aggregate,
    Geometric,
    Mean,
    MIGaussianProcess,
    MILogit,
    MIMNLogit,
    MIOrderedModel,
    MIPHReg,
    NoisyOr,
    Softmax,
    Stage,
)
from milr_stats.sklearn import MILClassifier, MILRegressor

FREE = Aggregate("estimate")
ASSAY = {"pooling": NoisyOr(), "sensitivity": 0.9, "specificity": 0.95}


def frame(n_bags=60):
    data = make_v2.frame(n_bags)
    top = data.groupby("bag")["x1"].transform("max")
    return data.assign(sharp=3 * top + np.sin((data.index // 3) ** 2) / 9, parted=1 * (top > 0.7))


def model(kind, text, **keywords):
    return kind.from_formula(text, frame(), bags="bag", **keywords)


def on_dask():
    import dask.dataframe as dd

    return MIGLM.from_formula("size ~ x1", dd.from_pandas(frame(), 2), bags="bag")


FITS = {
    "widened": lambda: model(MILogit, "y ~ x1 + x2").fit(),
    "classes": lambda: model(MIMNLogit, "kind ~ x1").fit(),
    "bound": lambda: model(MIGLM, "sharp ~ x1", pooling=FREE).fit(),
    "bound-robust": lambda: model(MIGLM, "sharp ~ x1", pooling=FREE).fit(cov_type="HC1"),
    "separated": lambda: model(MILogit, "parted ~ x1").fit(),
    "cloglog": lambda: model(
        MIGLM, "y ~ x1", family=families.Binomial(families.links.CLogLog())
    ).fit(use_t=True, **CLUSTERED),
    "negative-binomial": lambda: model(
        MIGLM, "time ~ x1", family=families.NegativeBinomial(alpha=0.1), exposure="k"
    ).fit(inference="wald"),
    "inverse": lambda: model(
        MIGLM, "size ~ x1", family=families.Gamma(), pooling=Geometric()
    ).fit(),
    "estimated-assay": lambda: model(
        MILogit, "y ~ x1", **ASSAY | {"sensitivity": "estimate"}, stages=[Stage("retest")]
    ).fit(),
    "pools": lambda: model(MILogit, "y ~ x1", **ASSAY).fit(inference="wald"),
    "cox": lambda: model(MIPHReg, "time ~ x1", status="y").fit(**CLUSTERED),
    "mixed-logit": lambda: model(MILogit, "y ~ x1 + (1 | site)").fit(),
    "mixed-ordered": lambda: model(
        MIOrderedModel, "kind ~ x1 + (1 | site)", pooling=Geometric()
    ).fit(),
    "mixed-p": lambda: model(MIGLM, "size ~ x1 + (1 | site)", pooling=FREE).fit(inference="wald"),
    "ridge-ordered": lambda: model(MIOrderedModel, "kind ~ x1").fit_regularized(0.01, 0),
    "ridge-cox": lambda: model(MIPHReg, "time ~ x1", status="y").fit_regularized(0.01, 0),
    "dask": lambda: on_dask().fit(inference="wald"),
}
ESTIMATORS = {
    "classes": lambda: MILClassifier("linear").fit(*listed(40, "kind")),
    "sparse": lambda: MILClassifier(positive=0, class_weight="balanced").fit(
        [sparse.csr_array(np.pad(bag, ((0, 0), (0, 30)))) for bag in listed(40)[0]], listed(40)[1]
    ),
    "regressor": lambda: MILRegressor("linear", pooling=Aggregate(2)).fit(*listed(40)),
}


def predicted(name, **options):
    return lambda fits: fits[name].get_prediction(frame(3), **options)


def in_frame(found):
    return found.summary_frame(0.1).select_dtypes("number")


def in_text(found):
    return [len(found.as_text()), len(found.as_html()), len(found.as_latex()), len(found.as_csv())]


def of_test(found):
    return [found.statistic, found.df, found.pvalue]


#: What a user may have pickled beside the fits, and the numbers that it holds.
OBJECTS = {
    **{
        f"prediction-{name}": (predicted(name), in_frame)
        for name in (
            "widened",
            "classes",
            "bound",
            "cloglog",
            "negative-binomial",
            "inverse",
            "pools",
            "cox",
            "mixed-logit",
            "mixed-ordered",
            "mixed-p",
        )
    },
    "prediction-linear": (predicted("bound", which="linear"), in_frame),
    "prediction-hazard": (predicted("cox", which="mean"), in_frame),
    "prediction-instance": (predicted("widened", which="instance"), in_frame),
    "prediction-kernel": (
        lambda fits: model(MIGaussianProcess, "y ~ x1").fit(1, 0.01, n_inducing=6).get_prediction(),
        in_frame,
    ),
    **{
        f"effects-{name}": (lambda fits, name=name: fits[name].get_margeff(), in_frame)
        for name in ("widened", "classes", "cloglog", "pools", "mixed-logit", "mixed-ordered")
    },
    "test": (lambda fits: fits["widened"].lr_test("x2 = 0"), of_test),
    "test-resampled": (lambda fits: fits["widened"].permutation_test(3), of_test),
    "test-calibration": (lambda fits: fits["widened"].calibration_test(), of_test),
    "test-t": (lambda fits: fits["widened"].t_test("x1 = 0"), lambda found: found.conf_int()),
    "test-terms": (lambda fits: fits["widened"].wald_test_terms(), lambda found: found.pvalues),
    "intervals": (lambda fits: fits["classes"].conf_int(), lambda found: found.to_numpy()),
    "bootstrap": (lambda fits: fits["widened"].bootstrap(5), lambda found: found.conf_int()),
    "influence": (lambda fits: fits["widened"].get_influence(), lambda found: found.dfbetas),
    "folds": (
        lambda fits: milr_stats.cross_validate(fits["cox"].model, n_folds=2),
        lambda found: found.summary()["mean"],
    ),
    "profile": (
        lambda fits: fits["widened"].model.profile_p([1, 3, 9]),
        lambda found: [found.llf, *found.interval],
    ),
    "hazard": (
        lambda fits: fits["cox"].baseline_cumulative_hazard_function,
        lambda found: found[0]([5, 12]),
    ),
    "model": (lambda fits: fits["cox"].model, lambda found: found.loglike([0.1])),
    "reference": (lambda fits: fits["cox"].model.fit_reference(), lambda found: found.llf),
    "summary": (lambda fits: fits["widened"].summary(), in_text),
    "summary2": (lambda fits: fits["classes"].summary2(), in_text),
    "table": (lambda fits: milr_stats.table(fits["widened"], fits["cox"]), in_text),
    "rules": (
        lambda fits: [Aggregate(3, True), FREE, Geometric(), Mean(), NoisyOr(), Softmax(2)],
        lambda found: [len(repr(rule)) for rule in found],
    ),
    "stage": (
        lambda fits: Stage("retest", ["pool", "half"], 0.9, "estimate"),
        lambda found: [len(found.bags), found.sensitivity],
    ),
}


def flat(values):
    return np.asarray(values, dtype=float).ravel().tolist()


def numbers(results):
    """What a fit says of itself and of three bags."""
    found = {"predictions": results.predict(frame(3)), "llf": [results.llf, results.llnull]}
    if hasattr(results, "llr"):
        found |= {"table": results.tidy().loc[:, "coef":], "llr": [results.llr, results.llr_pvalue]}
        if results.converged:
            found["errors"] = in_frame(results.get_prediction(frame(3), which="linear"))
    return {name: flat(part) for name, part in found.items()}


def scores(estimator):
    width = estimator.n_features_in_
    bags = [np.pad(bag, ((0, 0), (0, width - 2))) for bag in listed(10)[0]]
    return flat(np.concatenate(estimator.instance_scores(bags)))


if __name__ == "__main__":
    assert milr_stats.__version__ == "0.2.0"
    warnings.simplefilter("ignore")
    (folder := Path(__file__).parent / "0.2.0").mkdir()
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
