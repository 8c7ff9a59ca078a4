"""Each public study, fitted with no rule or inference option, beside its bags' means.

Usage: python benchmarks/studies.py [--only STUDY...] [--jobs -1] [--folds 5]

MILR_STATS_DATA names the folder that holds studies/. A plain fit is compared by its log-likelihood,
and a tuned ridge by the first score of outcomes.py on held-out bags. A fit is clearly behind if the
means lead by two standard errors of the paired differences, and the script then exits with 1.
"""

import argparse
import os
import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import outcomes
import pandas as pd
from joblib import Parallel, delayed

from milr_stats import MIGLM, Geometric, MILogit, MIOrderedModel, MIPHReg


def read(name):
    return pd.read_csv(Path(os.environ["MILR_STATS_DATA"]) / "studies" / name)


def of_outcomes(name):
    study = outcomes.STUDIES[name]()
    rows = study.x.set_axis([f"x{at}" for at in range(study.x.shape[1])], axis=1)
    if name == "pki":
        # The shape descriptors are too many and too alike for a fit without a penalty.
        rows = rows.iloc[:, :18]
    rows = rows.assign(y=study.y).rename_axis("bag")
    kind = {"number": MIGLM, "ordered": MIOrderedModel, "time": MIPHReg}[study.kind]
    more = {} if study.status is None else {"status": "died"}
    rows = rows.assign(died=study.status) if more else rows
    return partial(kind.from_formula, "y ~ .", rows.reset_index(), bags="bag", **more)


def low_kidneys():
    rows = read("kidney_glomeruli.csv.gz").drop(columns=["status", "age", "sex", "cluster"])
    return partial(MILogit.from_formula, "low ~ .", rows, bags="patient")


def mosquitoes():
    pools = read("chicago_mosquitoes.csv.gz")
    pools["month"] = pd.to_datetime(pools["Date"]).dt.month.clip(6, 9)
    formula = "WnvPresent ~ C(month)"
    return partial(MILogit.from_formula, formula, pools, bags=None, counts="NumMosquitos")


def villages():
    pools = read("pooltestr_example.csv")
    formula = "Result ~ Region + Year"
    return partial(MILogit.from_formula, formula, pools, bags=None, counts="NumInPool")


def cholesterol():
    people = read("nhanes_pooled.csv")
    formula = "result ~ agecat + C(RIAGENDR)"
    return partial(MILogit.from_formula, formula, people, bags="pool")


MODELS = {name: partial(of_outcomes, name) for name in outcomes.STUDIES} | {
    model.__name__: model for model in (low_kidneys, mosquitoes, villages, cholesterol)
}


def plain(name):
    """Return the rule, both log-likelihoods, and the default's lead with its standard error."""
    model = MODELS[name]()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        own, means = model().fit(), model(pooling=Geometric()).fit()
    gaps = own.model.loglikeobs(own.params) - means.model.loglikeobs(means.params)
    rule = f"{own.model.pooling!r}{'' if own.converged else ', not converged'}"
    return (
        name,
        "log-likelihood",
        rule,
        own.llf,
        means.llf,
        gaps.sum(),
        gaps.std() * len(gaps) ** 0.5,
    )


def ridge(name, n_folds):
    """Return the same for the held-out score of a ridge, with a lead above zero for the better."""
    study = outcomes.STUDIES[name]()
    scores = [
        [outcomes.run(study, fold, method) for fold in range(n_folds)]
        for method in (outcomes.UNNAMED, outcomes.BASELINE)
    ]
    own, means = (pd.DataFrame(rows).iloc[:, 2] for rows in scores)
    gaps = (own - means) * (1 if study.kind == "time" else -1)
    return name, f"ridge, {own.name}", "by folds", own.mean(), means.mean(), gaps.mean(), gaps.sem()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--jobs", type=int, default=-1)
    parser.add_argument("--folds", type=int, choices=range(outcomes.N_FOLDS + 1), default=5)
    options = parser.parse_args()
    tuned = [name for name in options.only if name in outcomes.STUDIES and options.folds]
    tasks = [delayed(plain)(name) for name in options.only]
    rows = Parallel(options.jobs)(tasks + [delayed(ridge)(name, options.folds) for name in tuned])
    print("| Study | Score | Rule | No rule named | The means | Lead | Its standard error |")
    print("|---|---|---|---|---|---|---|")
    for name, score, rule, *numbers in rows:
        digits = 1 if score == "log-likelihood" else 3
        figures = " | ".join(f"{number:.{digits}f}" for number in numbers)
        print(f"| {name} | {score} | `{rule}` | {figures} |")
    if behind := [row[0] for row in rows if row[-2] < -2 * np.maximum(row[-1], 1e-6)]:
        sys.exit(f"Clearly behind the means: {', '.join(behind)}.")


if __name__ == "__main__":
    main()
