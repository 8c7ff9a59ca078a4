"""What works with what: the one table of tasks against the traits of a model or a fit.

It drives every refusal of a combination, the page docs/combinations.md, and a test of each cell.
A model's parts declare their own traits, and `Setup.traits` and `Fit.traits` gather them.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple


class Unsupported(NotImplementedError, ValueError):
    """A combination that is refused. Callers may catch either of its bases."""


class Trait(NamedTuple):
    """`phrase` ends "… is not available". `refused` maps tasks to the reason and the remedy."""

    phrase: str
    refused: dict[tuple[str, ...], str]


_OR = ("NoisyOr()", "Softmax()")
_OF_PROBABILITIES = (*_OR, "Mean()")
_SCORES = ("score_test()", "method='score'")
_REDRAWN = ("permutation_test()", "lr_test(nrep=)", "A parametric bootstrap")
_EXPECTED = ("information='expected'", "model.information()")
_OF_CLASSES = ("pred_table()", "calibration_test()", "prevalence()")
_OF_RESIDUALS = ("A residual", "pred_table()", "calibration_test()", "get_influence()")
_NOT_DASK = "it needs the bags in one place. Fit a pandas DataFrame instead."
_BIASED = (
    "the penalty biases the estimates, so the usual errors and p-values would be wrong. Use "
    "fit(), or stability_selection()."
)
_CLUSTER_ERRORS = "Leave them out, and fit with cov_type='cluster' and cov_kwds={'groups': ...}."

_NO_PROBABILITIES = {
    _OF_PROBABILITIES: "it pools the instances' probabilities of being positive, and this outcome "
    "has none. Use Aggregate, or Geometric for the mean.",
    ("firth=True",): "the penalty is for two classes. Use fit_regularized().",
    ("stages=",): "stages are results of tests, so they need MILogit or family=Binomial().",
    ("contrast()",): "it has no logit for each class. Use t_test().",
}

TRAITS = {
    "multinomial": Trait(
        "for a multinomial model",
        {
            _OR: "it is for binary models only, as it cannot say which label a bag takes when its "
            "instances belong to several classes. Use Aggregate, Mean or Geometric.",
        },
    ),
    "several logits": Trait(
        "for more than two classes",
        {("firth=True",): "the penalty is for two classes. Use fit_regularized()."},
    ),
    "ordered": Trait("for ordered classes", _NO_PROBABILITIES),
    "numeric": Trait(
        "for a numeric outcome",
        _NO_PROBABILITIES | {_OF_CLASSES: "it has no classes. See plots.calibration()."},
    ),
    "measured": Trait(
        "for a measurement",
        {("McFadden's R-squared",): "it would depend on the response's units. Use kind='cs'."},
    ),
    "estimated alpha": Trait(
        "with dispersion='estimate'",
        {
            ("The score test of alpha = 0",): "zero is the edge of its range. Use "
            "lr_test('alpha = 0').",
            ("var_weights=",): "that needs the counts themselves. Give each bag's total as the "
            "response, with exposure=.",
        },
    ),
    "trials": Trait(
        "with trials",
        {("stages=",): "a retest follows one pool, not a tally. Give each pool a bag of its own."},
    ),
    "cox": Trait(
        "for a proportional hazards model",
        _NO_PROBABILITIES
        | {
            (*_OF_CLASSES, "A plot of fit"): "its outcome is not a class, and its times may be "
            "censored. cross_validate() gives the concordance.",
            ("A Dask frame",): "each bag is compared with all that are still at risk. Fit a "
            "pandas DataFrame instead.",
        },
    ),
    "no odds": Trait(
        "under a link other than the logit",
        {("odds_ratios()", "contrast()"): "the coefficients are not log odds. Use tidy()."},
    ),
    "no rates": Trait(
        "under a link other than the logarithm",
        {("rate_ratios()",): "the coefficients are not logs of rates or means. Use tidy()."},
    ),
    "no hazards": Trait(
        "under a link other than cloglog",
        {("hazard_ratios()",): "the coefficients are not logs of hazards. Use tidy()."},
    ),
    "free p": Trait(
        "with p estimated",
        {
            ("firth=True",): "the penalty is for coefficients alone. Use fit_regularized().",
            ("A Gaussian process",): "it cannot estimate 'p'. Give it as a number.",
        },
    ),
    "attention": Trait(
        "under Attention",
        {
            ("firth=True", "A Gaussian process"): "its penalty is for the coefficients of one "
            "predictor. Use fit_regularized().",
            ("alpha='bic'",): "the two penalties are tuned apart, on folds. Use alpha='cv'.",
            ("A Dask frame",): "the weights' design is learnt in one place. Use a pandas frame.",
        },
    ),
    "survey": Trait(
        "under sampling_weights",
        {
            (*_SCORES, *_REDRAWN, "method='profile'", "covjac", "profile_p()"): "the weighted "
            "likelihood is not the probability of the data. Use the summary's tests and "
            "intervals, and Aggregate(p='estimate') to learn p.",
            ("bic", "alpha='bic'", "A penalised fit's aic"): "the weighted likelihood is not the "
            "probability of the data. Use the aic of fit(), or cross-validation.",
            ("calibration_test()",): "it counts bags as independent. See plots.calibration().",
            ("cov_type='nonrobust'",): "the model-based errors are wrong. Leave cov_type out, "
            "for design-based ones.",
        },
    ),
    "mixed": Trait(
        "with random intercepts",
        {
            ("A multinomial model", "A Cox model", "sampling_weights="): "the integral over "
            f"the effects is for one unweighted predictor of each bag. {_CLUSTER_ERRORS}",
            ("A link with a limited range",): "a normal effect could take the mean out of its "
            "range. Use the Log link.",
            ("A Dask frame",): "a cluster must be in one place. Fit a pandas DataFrame instead.",
            ("A robust cov_type",): "they already allow for the clusters. Leave it out.",
            ("firth=True", "fit_regularized()", "A Gaussian process"): "a penalty would shrink "
            "the slopes and not the effects. Use fit(), or a factor with C().",
            (*_SCORES, *_EXPECTED): "their expected information has no closed form. Use the "
            "likelihood ratio, or the observed information.",
            ("Wald's test of a standard deviation",): "zero is the edge of its range. Use "
            "lr_test('sd(...) = 0').",
            (*_REDRAWN, "get_influence()", "deviance"): "it takes bags as independent, but a "
            "cluster joins several. Use lr_test(), bootstrap(), model.score_obs() or llf.",
            ("fit_reference()",): "statsmodels has no such model. Fit pooling=Geometric().",
            ("screen()",): "its regressions have none. For pairs write 'stim ~ C(donor)'. If the "
            "outcome is the donor's own, pass cov_type='cluster' and cov_kwds={'groups': ...}.",
            ("model.predict()",): "it lacks the effects. Use res.predict().",
        },
    ),
    "crossed": Trait(
        "with crossed random intercepts",
        {
            ("bootstrap()", "model.loglikeobs()", "model.score_obs()", "covjac", "covjhj"): "no "
            "set of bags is independent of the rest. Use conf_int(), lr_test() or llf.",
            ("A fold of single bags",): "held-out bags would share both their clusters with fitted "
            "ones. Name the level that is to be new in groups=, or give folds=.",
        },
    ),
    "stages": Trait(
        "with stages",
        {
            ("A rule other than NoisyOr",): "a pool is truly positive if any of its people is, "
            "and only that rule gives each person a true state. Use pooling=NoisyOr().",
            ("A random intercept",): "Random intercepts would join the units that tests connect. "
            "Use cov_type='cluster' instead.",
            ("A Dask frame",): "tests may connect the partitions. Use a pandas DataFrame.",
            (*_SCORES, *_REDRAWN, *_EXPECTED, "firth=True"): "it needs the protocol that chose "
            "the retests, which the data do not state. Use lr_test(), method='profile' or "
            "bootstrap().",
            (
                *_OF_RESIDUALS,
                "deviance",
                "fit_reference()",
                "screen()",
            ): "it would see the first stage's results "
            "alone. See model.loglikeobs() and instances(), which use all the tests.",
        },
    ),
    "estimated assay": Trait(
        "with an estimated assay",
        {
            ("get_margeff()", "An interval for a pool's reading"): "it would ignore the assay's "
            "error. Use odds_ratios(), prevalence(by=...) or get_prediction(which='true')."
        },
    ),
    "dask": Trait(
        "on Dask data",
        {
            (*_REDRAWN, *_OF_RESIDUALS, "bootstrap()", "alpha='cv'", "cross_validate()"): _NOT_DASK,
            ("A plot of fit", "get_margeff()", "fit_reference()"): _NOT_DASK,
            ("A Gaussian process", "screen()"): _NOT_DASK,
        },
    ),
    "penalised": Trait(
        "after a penalised fit",
        {
            (*_SCORES, *_REDRAWN, "Wald's test", "lr_test()", "anova()", "size_test()"): _BIASED,
            ("A choice of method", "cov_params()", "covjac", "covjhj", "bootstrap()"): _BIASED,
            ("get_prediction()", "get_margeff()", "prevalence()", "get_influence()"): _BIASED,
            ("hazards_test()",): _BIASED,
            ("maxima",): "it searches along a path of penalties. See path and path_params.",
        },
    ),
    "process": Trait(
        "for a Gaussian process",
        {
            ("A table of coefficients", "get_influence()"): "it is penalised, and has no "
            "coefficients. See plots.effect()."
        },
    ),
}

#: For each task, the traits that refuse it, each with its reason and remedy.
REFUSALS: dict[str, dict[str, str]] = {}
for _name, _trait in TRAITS.items():
    for _tasks, _why in _trait.refused.items():
        for _task in _tasks:
            REFUSALS.setdefault(_task, {})[_name] = _why


def refusal(task: str, traits: Collection[str]) -> str | None:
    """Say why a task is not available to what has these traits; None if it is."""
    for name, why in REFUSALS[task].items():
        if name in traits:
            return f"{task} is not available {TRAITS[name].phrase}: {why}"
    return None


def check_task(task: str, traits: Collection[str]) -> None:
    """Refuse a task that one of the traits rules out."""
    if message := refusal(task, traits):
        raise Unsupported(message)
