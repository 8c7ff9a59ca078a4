"""Every cell of the table of combinations, its page, and a sample of the pairs of options."""

import runpy
import warnings
from functools import cache
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pytest
from statsmodels.genmod import families

import milr_stats as mi
from milr_stats._compatibility import REFUSALS, TRAITS, Unsupported, check_task, refusal
from milr_stats.fitting.fit import fit_of

ROOT = Path(__file__).parents[1]
PAIRS = runpy.run_path(ROOT / "benchmarks" / "pairs.py")
DATA = PAIRS["simulate"](PAIRS["Case"]("logit", (), False))[:180].assign(weight=2.0)
RETESTS = PAIRS["RETESTS"]
MEANS = {"pooling": mi.Geometric()}

#: For each trait, a model that has it.
EXAMPLES = {
    "multinomial": {"kind": mi.MIMNLogit},
    "several logits": {"kind": mi.MIMNLogit, "y": "kind"},
    "ordered": {"kind": mi.MIOrderedModel, "y": "grade"},
    "numeric": {"kind": mi.MIGLM, "y": "events", "family": families.Poisson()},
    "measured": {"kind": mi.MIGLM, "y": "length"},
    "estimated alpha": {
        "kind": mi.MIGLM,
        "y": "events",
        "family": families.NegativeBinomial(alpha=1),
        "dispersion": "estimate",
    },
    "trials": {"kind": mi.MIGLM, "y": "grade", "family": families.Binomial(), "trials": 2},
    "cox": {"kind": mi.MIPHReg, "y": "time"},
    "no odds": {"kind": mi.MIGLM, "family": families.Binomial(families.links.CLogLog())},
    "no rates": {"kind": mi.MIGLM, "family": families.Binomial()},
    "no hazards": {"kind": mi.MIGLM, "family": families.Binomial(families.links.Probit())},
    "free p": {"pooling": mi.Aggregate("estimate")},
    "attention": {"pooling": mi.Attention("~ z")},
    "survey": {"sampling_weights": "weight"},
    "mixed": {"kind": mi.MIGLM, "family": families.Binomial(), "term": " + (1 | site)"},
    "crossed": {"term": " + (1 | site) + (1 | frequency)"},
    "stages": {"kind": mi.MIGLM, "family": families.Binomial(), "sensitivity": 0.9, **RETESTS},
    "estimated assay": {"sensitivity": "estimate", **RETESTS},
    "dask": {"dask": True},
    "penalised": {},
    "process": {"kind": mi.MIGaussianProcess},
}


def build(kind=mi.MILogit, y="label", term="", dask=False, x="x", **keywords):
    data = dd.from_pandas(DATA, 1) if dask else DATA
    return kind.from_formula(f"{y} ~ {x}{term}", data, bags="bag", **MEANS | keywords)


@cache
def example(trait):
    model = build(**EXAMPLES[trait])
    if trait == "process":
        return model.fit(1.0, 0.1, n_inducing=5)
    return model.fit_regularized(0.01) if trait == "penalised" else model.fit(inference="wald")


def first_slope(res):
    names = fit_of(res).setup.param_names
    return np.eye(len(names))[[next(at for at, n in enumerate(names) if n.startswith("x"))]]


def process(**keywords):
    return build(**{k: v for k, v in keywords.items() if k != "family"}).fit(1.0, 0.1)


def of_whole_bags(trait):
    """With no term that varies within bags, there can be no attention."""
    return build(**EXAMPLES[trait] | (MEANS if trait == "attention" else {}), x="1")


def changed(**changes):
    return lambda keywords: build(**keywords | changes)


def without_family(kind, y="label"):
    return lambda keywords: build(kind, y, keywords["term"])


#: Tasks that make another model from an example's keywords. The pairs cover those that are allowed.
OF_MODELS = {
    "NoisyOr()": changed(pooling=mi.NoisyOr()),
    "Softmax()": changed(pooling=mi.Softmax(2)),
    "Mean()": changed(pooling=mi.Mean()),
    "A rule other than NoisyOr": changed(pooling=mi.Aggregate()),
    "stages=": changed(stages=[mi.Stage("retest")]),
    "var_weights=": changed(var_weights="weight"),
    "sampling_weights=": changed(sampling_weights="weight"),
    "A Dask frame": changed(dask=True),
    "A random intercept": changed(term=" + (1 | site)"),
    "A multinomial model": without_family(mi.MIMNLogit),
    "A Cox model": without_family(mi.MIPHReg, "time"),
    "A link with a limited range": changed(y="mass", family=families.Gamma()),
    "A Gaussian process": lambda keywords: process(**keywords | {"kind": mi.MIGaussianProcess}),
}
CLUSTERS = {"cov_kwds": {"groups": "site"}, "inference": "wald"}
#: Tasks of a model, through one of its fits.
OF_FITTING = {
    "firth=True": lambda res: res.model.fit(firth=True),
    "information='expected'": lambda res: res.model.fit(information="expected"),
    "cov_type='nonrobust'": lambda res: res.model.fit(cov_type="nonrobust"),
    "A robust cov_type": lambda res: res.model.fit(cov_type="HC0"),
    "fit_regularized()": lambda res: res.model.fit_regularized(0.1),
    "alpha='bic'": lambda res: res.model.fit_regularized("bic", n_alphas=2),
    "alpha='cv'": lambda res: res.model.fit_regularized(n_alphas=2, n_folds=2),
    "A penalised fit's aic": lambda res: res.model.fit_regularized(0.1).aic,
    "fit_reference()": lambda res: res.model.fit_reference(),
    "cross_validate()": lambda res: mi.cross_validate(res.model, n_folds=2),
    "model.information()": lambda res: res.model.information(res.params),
    "screen()": lambda res: mi.screen(of_whole_bags(res.trait), ["x"]),
    "model.predict()": lambda res: res.model.predict(res.params),
}
OF_RESULTS = {
    "score_test()": lambda res: res.score_test(first_slope(res)),
    "method='score'": lambda res: res.tidy(method="score", cols=fit_of(res).setup.param_names[0]),
    "method='profile'": lambda res: res.tidy(0.5, "profile", cols=fit_of(res).setup.param_names[0]),
    "A choice of method": lambda res: res.conf_int(method="widened"),
    "permutation_test()": lambda res: res.permutation_test(1),
    "lr_test(nrep=)": lambda res: res.lr_test(first_slope(res), nrep=1),
    "A parametric bootstrap": lambda res: res.bootstrap(2, "parametric"),
    "Wald's test": lambda res: res.t_test(first_slope(res)),
    "lr_test()": lambda res: res.lr_test(first_slope(res)),
    "bootstrap()": lambda res: res.bootstrap(2),
    "contrast()": lambda res: res.contrast(0, 1),
    "A residual": lambda res: res.resid_response,
    "A plot of fit": mi.plots.calibration,
    "A table of coefficients": mi.table,
    "get_prediction()": lambda res: res.get_prediction(DATA[:3], which="linear"),
    "An interval for a pool's reading": lambda res: res.get_prediction(DATA[:3], which="mean"),
    "McFadden's R-squared": lambda res: res.pseudo_rsquared("mcf"),
    **{
        name: lambda res, name=name: getattr(res, name)
        for name in ("bic", "covjac", "covjhj", "deviance", "maxima")
    },
    **{
        f"{name}()": lambda res, name=name: getattr(res, name)()
        for name in (
            "anova",
            "calibration_test",
            "cov_params",
            "get_influence",
            "get_margeff",
            "hazard_ratios",
            "odds_ratios",
            "pred_table",
            "prevalence",
            "rate_ratios",
        )
    },
}
#: Tasks that need more of a fit than the examples have, and so are only tried where refused.
OF_SOME = {
    "profile_p()": lambda res: res.model.profile_p(),
    "The score test of alpha = 0": lambda res: res.score_test("alpha = 0"),
    "hazards_test()": lambda res: (
        mi.MIPHReg.from_formula("time ~ x", DATA, bags="bag").fit_regularized(0.1).hazards_test()
    ),
    "size_test()": lambda res: res.size_test(),
    "A fold of single bags": lambda res: mi.cross_validate(res.model, n_folds=2),
    "model.loglikeobs()": lambda res: res.model.loglikeobs(res.params),
    "model.score_obs()": lambda res: res.model.score_obs(res.params),
    "Wald's test of a standard deviation": lambda res: res.t_test("sd(site) = 0"),
}


def test_every_task_and_trait_has_an_example():
    assert set(REFUSALS) == {*OF_MODELS, *OF_FITTING, *OF_RESULTS, *OF_SOME}
    assert set(TRAITS) == set(EXAMPLES)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("trait", TRAITS)
def test_each_cell_is_refused_with_its_reason_or_works(trait):
    traits = fit_of(res := example(trait)).traits
    assert trait in traits
    res.trait = trait
    for task in TRAITS[trait].refused:
        for name in set(task) & set(OF_MODELS):
            # A model that has no such keyword refuses it as Python does.
            with pytest.raises((Unsupported, TypeError), match=r"not available|keyword"):
                OF_MODELS[name](EXAMPLES[trait])
    calls = OF_RESULTS | OF_SOME | ({} if trait in ("penalised", "process") else OF_FITTING)
    for name, call in calls.items():
        try:
            if refusal(name, traits) or name not in OF_SOME:
                call(res)
                assert not refusal(name, traits), name
        except AttributeError as error:
            # Only a GLM has a deviance, and a Gaussian process has no coefficients to test.
            assert error.obj is res and (trait == "process" or not hasattr(res, "mu")), name
        except Unsupported as error:
            # A task can be part of another, as a parametric bootstrap is of bootstrap().
            assert str(error) in {refusal(task, traits) for task in REFUSALS}, name
            assert refusal(name, traits) or name in PARTS, name


PARTS = ("A penalised fit's aic", "alpha='bic'", "alpha='cv'")
PARTS += ("cross_validate()", "method='profile'", "An interval for a pool's reading")


def test_a_refusal_is_caught_as_either_kind_of_error():
    for kind in (NotImplementedError, ValueError):
        with pytest.raises(kind, match="not available under sampling_weights"):
            example("survey").score_test("x = 0")


def test_the_page_is_the_table():
    script = runpy.run_path(ROOT / "docs" / "site" / "combinations.py")
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"]()


HARD = (
    # One climb from the estimate misses the best fit without a slope.
    "logit: p estimated + cluster",
    "logit: Attention + widened",
    # The observed information is not positive along p.
    "Poisson: p estimated + random intercepts, at bounds",
)


@pytest.mark.parametrize(
    "case", PAIRS["CASES"][::71] + [case for case in PAIRS["CASES"] if str(case) in HARD], ids=str
)
def test_a_pair_of_options_holds(case):
    with warnings.catch_warnings(action="ignore"):
        assert not PAIRS["faults"](case)


def test_a_refusal_that_the_table_does_not_list_is_a_fault(monkeypatch):
    case = PAIRS["Case"]("logit", ("offset", "use_t"), False)
    monkeypatch.setattr(mi.MILogit, "fit", lambda *_, **__: check_task("firth=True", {"ordered"}))
    assert "an unlisted refusal" in PAIRS["faults"](case)[0]


def test_the_search_finds_the_maximum_that_a_restricted_fit_would_meet():
    case = PAIRS["Case"]("ordered", ("Attention", "cluster"), False)
    res = PAIRS["fitted"](case, PAIRS["simulate"](case))
    assert (res.anova()["statistic"] > 0).all()
    assert res.llf > res.model.fit(n_starts=60).llf - 1e-4
