"""Every pair of options, on every model, at a strong signal and with parameters at their bounds.

Usage: python benchmarks/pairs.py [--jobs -1] [--only REGEX]

A pair is refused just if the table of combinations lists it. Otherwise its fit finds the strong
slope, its table, Wald's tests and anova() agree, and its effects and predictions have finite
intervals. The tests run a sample. To add an option, add a line to OPTIONS, and one to IN_THE_TABLE
if it has a name there.
"""

import argparse
import re
import warnings
import zlib
from collections import Counter
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy import special
from statsmodels.genmod import families

import milr_stats as mi
from milr_stats._compatibility import REFUSALS, Unsupported, refusal

N_BAGS, SIZE, N_SITES = 160, 3, 20
FREE = mi.Aggregate("estimate")
BY_SITE = {"groups": "site"}

#: The class, the response and the keywords of each model.
MODELS = {
    "logit": (mi.MILogit, "label", {}),
    "multinomial": (mi.MIMNLogit, "kind", {}),
    "ordered": (mi.MIOrderedModel, "grade", {}),
    "Gaussian": (mi.MIGLM, "length", {}),
    "Gamma": (mi.MIGLM, "mass", {"family": families.Gamma(families.links.Log())}),
    "Poisson": (mi.MIGLM, "events", {"family": families.Poisson()}),
    "Cox": (mi.MIPHReg, "time", {"status": "died"}),
}


class Option(NamedTuple):
    """Keywords of the model and of its fit, a further term, and the models that have it."""

    model: dict[str, Any] = {}  # noqa: RUF012
    fit: dict[str, Any] = {}  # noqa: RUF012
    term: str = ""
    only: tuple[str, ...] = tuple(MODELS)

    def clashes_with(self, other: "Option") -> bool:
        return bool(self.model.keys() & other.model.keys() or self.fit.keys() & other.fit.keys())


RETESTS = {"pooling": mi.NoisyOr(), "stages": [mi.Stage("retest")], "specificity": 0.98}
OPTIONS = {
    "p estimated": Option({"pooling": FREE}),
    "Geometric": Option({"pooling": mi.Geometric()}),
    "NoisyOr": Option({"pooling": mi.NoisyOr()}),
    "Mean": Option({"pooling": mi.Mean()}),
    "Softmax": Option({"pooling": mi.Softmax(3)}),
    "Attention": Option({"pooling": mi.Attention()}),
    "counts": Option({"counts": "copies"}),
    "offset": Option({"offset": "shift"}),
    "freq_weights": Option({"freq_weights": "frequency"}),
    "sampling_weights": Option({"sampling_weights": "weight"}),
    "assay": Option({"sensitivity": 0.97, "specificity": 0.98}, only=("logit",)),
    "stages": Option(RETESTS | {"sensitivity": 0.97}, only=("logit",)),
    "assay estimated": Option(RETESTS | {"sensitivity": "estimate"}, only=("logit",)),
    "trials": Option({"trials": "wells"}, only=("logit",)),
    "var_weights": Option({"var_weights": "frequency"}, only=("Gaussian", "Gamma", "Poisson")),
    "alpha estimated": Option(
        {"family": families.NegativeBinomial(alpha=1), "dispersion": "estimate"}, only=("Poisson",)
    ),
    "entry": Option({"entry": "enrolled"}, only=("Cox",)),
    "Breslow": Option({"ties": "breslow"}, only=("Cox",)),
    "strata": Option({"strata": "stratum"}, only=("Cox",)),
    "random intercepts": Option(term=" + (1 | site)"),
    "HC1": Option(fit={"cov_type": "HC1"}),
    "cluster": Option(fit={"cov_type": "cluster", "cov_kwds": BY_SITE}),
    "CR3": Option(fit={"cov_type": "CR3", "cov_kwds": BY_SITE}),
    "survey": Option(fit={"cov_type": "survey", "cov_kwds": BY_SITE | {"strata": "stratum"}}),
    "firth": Option(fit={"firth": True}),
    "observed": Option(fit={"information": "observed"}),
    "use_t": Option(fit={"use_t": True}),
    "widened": Option(fit={"inference": "widened"}),
}

ROBUST = ("HC1", "cluster", "CR3", "survey")
#: The tasks and traits of each model and option, stated apart from the code that refuses them.
IN_THE_TABLE = {
    "multinomial": ("multinomial", "several logits", "A multinomial model"),
    "ordered": ("ordered",),
    **dict.fromkeys(("Gaussian", "Gamma", "Poisson"), ("numeric",)),
    "Cox": ("cox", "A Cox model"),
    "p estimated": ("free p",),
    **{rule: (f"{rule}()",) for rule in ("NoisyOr", "Mean", "Softmax")},
    "Attention": ("attention",),
    "sampling_weights": ("survey", "sampling_weights="),
    **dict.fromkeys(("stages", "assay estimated"), ("stages", "stages=")),
    "trials": ("trials",),
    "var_weights": ("var_weights=",),
    "alpha estimated": ("estimated alpha",),
    "random intercepts": ("mixed", "A random intercept"),
    **dict.fromkeys(ROBUST, ("A robust cov_type",)),
    "firth": ("firth=True",),
}


class Case(NamedTuple):
    """`at_bounds`, the largest instance decides, sites are alike and the assay never errs."""

    model: str
    options: tuple[str, str]
    at_bounds: bool

    def __str__(self) -> str:
        return f"{self.model}: {' + '.join(self.options)}{', at bounds' * self.at_bounds}"

    @property
    def refusals(self) -> set[str | None]:
        """The messages with which the table lets it be refused."""
        names = {name for one in (self.model, *self.options) for name in IN_THE_TABLE.get(one, ())}
        return {refusal(task, [trait]) for task in names & set(REFUSALS) for trait in names} - {
            None
        }


CASES = [
    Case(model, (one, other), at_bounds)
    for model in MODELS
    for one, other in combinations([name for name in OPTIONS if model in OPTIONS[name].only], 2)
    if not OPTIONS[one].clashes_with(OPTIONS[other])
    for at_bounds in (False, True)
]


def simulate(case: Case) -> pd.DataFrame:
    # Under Mean the instances' probabilities saturate, so a strong signal needs more bags.
    n_bags = N_BAGS * (2 if "Mean" in case.options else 1)
    rng, bag = np.random.default_rng(zlib.crc32(str(case).encode())), np.arange(n_bags)
    site = bag % N_SITES
    x = rng.standard_normal((n_bags, SIZE)) + rng.standard_normal((n_bags, 1))
    pooled = x.max(axis=1) if case.at_bounds else special.logsumexp(3 * x, axis=1) / 3
    slope = 2 if case.model == "multinomial" else 1.6  # two classes share the positive bags
    s = slope * (pooled - pooled.mean()) + (not case.at_bounds) * rng.normal(0, 0.5, N_SITES)[site]
    time = np.ceil(20 * rng.exponential(np.exp(-s)))
    wells = 1 + bag % 4 * ("trials" in case.options)
    label = rng.binomial(wells, special.expit(s))
    bags = pd.DataFrame(
        {
            "bag": bag,
            "site": site,
            "stratum": site % 2,
            "frequency": 1 + bag % 3 // 2,
            "weight": rng.uniform(1, 3, n_bags),
            "wells": wells,
            "label": label,
            "kind": label * rng.integers(1, 3, n_bags),
            "grade": np.digitize(s + rng.logistic(size=n_bags), [-1, 1]),
            "length": s + rng.normal(0, 0.5, n_bags),
            "mass": rng.gamma(5, np.exp(s / 2) / 5),
            "events": rng.poisson(np.exp(1 + s / 2)),
            "time": np.minimum(time, 80),
            "enrolled": 0.5 * (bag % 2) + 5 * (time > 5) * (rng.random(n_bags) < 0.2),
            "died": 1 * (time <= 80),
        }
    )
    data = bags.loc[bag.repeat(SIZE)].reset_index(drop=True)
    key = (x == x.max(axis=1, keepdims=True)).ravel()
    found = key & (case.at_bounds | (rng.random(len(data)) < 0.9))
    return data.assign(
        x=x.ravel(),
        z=rng.standard_normal(len(data)),
        copies=rng.integers(1, 3, len(data)),
        shift=rng.normal(0, 0.05, len(data)),
        retest=np.where(data["label"], found, np.nan),
    )


def fitted(case: Case, data: pd.DataFrame) -> Any:
    (kind, response, keywords), (one, other) = MODELS[case.model], map(OPTIONS.get, case.options)
    keywords, options = keywords | one.model | other.model, one.fit | other.fit
    if case.at_bounds and "firth" not in options:
        keywords = {"pooling": FREE} | keywords
    formula = f"{response} ~ x + z{one.term}{other.term}"
    return kind.from_formula(formula, data, bags="bag", **keywords).fit(**options)


def faults(case: Case) -> list[str] | None:
    """Return what is wrong with a case, or None if it is refused as the table says."""
    data = simulate(case)
    with warnings.catch_warnings(action="ignore"):
        try:
            res = fitted(case, data)
        except Unsupported as error:
            return None if str(error) in case.refusals else [f"an unlisted refusal: {error}"]
        # The tests come first, since they may move the results to a higher maximum.
        tests, table, text = res.anova()["pvalue"], res.tidy(), str(res.summary())
        which = "true" if "assay estimated" in case.options else "mean"
        others = [res.get_prediction(data[: 3 * SIZE], which=which).conf_int()]
        others += [res.get_margeff().conf_int()] if which == "mean" else []
    slopes, tested = table[table["term"] == "x"], table[table["pvalue"].notna()]
    excludes = tested["ci_lower"] * tested["ci_upper"] > 0
    single = table.drop_duplicates("term", keep=False).set_index("term")["pvalue"]
    single = single.reindex(tests.index).dropna()
    marked = np.isin(res.cov_params().index, table.attrs["profiled"])
    plain = table[table["pvalue"].notna() & ~marked]
    by_t_test = res.t_test(np.eye(len(table))[plain.index]).pvalue if len(plain) else []
    # Wald's test and the likelihood ratio differ a little, and a sandwich parts them further.
    slack = 1e-3 if res.inference == "widened" else 0.1 if res.cov_type == "nonrobust" else 1
    checks = {
        "not refused": not case.refusals,
        "not converged": res.converged,
        "slope missed": (slopes["pvalue"] < 0.01).all() and (slopes["ci_lower"] > 0).all(),
        "anova() misses the slope": tests["x"] < 0.01,
        "a p-value contradicts its interval": (excludes == (tested["pvalue"] < 0.05)).all(),
        "anova() contradicts the table": ((single - tests[single.index]).abs() <= slack).all(),
        "t_test() contradicts the table": np.allclose(by_t_test, plain["pvalue"], 1e-5, 1e-12),
        "an interval leaves out its estimate": table["coef"]
        .between(table["ci_lower"] - 1e-6, table["ci_upper"] + 1e-6)
        .all(),
        "an interval is not finite": all(np.isfinite(one).all(axis=None) for one in others),
        "p is past its bound": (table.loc[table["term"] == "p", "coef"].abs() < 100 + 1e-9).all(),
        "no summary": "Log-Likelihood" in text,
    }
    return [fault for fault, fine in checks.items() if not fine]


def verdict(case: Case) -> str:
    try:
        found = faults(case)
    except Exception as error:
        found = [repr(error)]
    if found:
        print(f"{case}: {'; '.join(found)}", flush=True)
    return "refused" if found is None else "wrong" if found else "right"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=-1)
    parser.add_argument("--only", default="", help="run the cases whose names match this pattern")
    options = parser.parse_args()
    cases = [case for case in CASES if re.search(options.only, str(case))]
    counts = Counter(Parallel(options.jobs, "multiprocessing")(map(delayed(verdict), cases)))
    print(", ".join(f"{counts[kind]} {kind}" for kind in ("right", "refused", "wrong")))
    raise SystemExit(counts["wrong"] > 0)


if __name__ == "__main__":
    main()
