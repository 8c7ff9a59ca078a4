"""Cross-validation by bag on five studies with numeric, ordered and survival labels.

Usage: python benchmarks/outcomes.py [--only STUDY...] [--jobs N] [--folds N]

MILR_STATS_DATA names the folder that holds studies/. Features and folds are fixed below, and every
penalty and forest is tuned inside its training fold. --folds runs only the first N of the five.
"""

import argparse
import os
import time
import warnings
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import statsmodels.api as sm
from joblib import Parallel, delayed
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.model_selection import KFold, StratifiedKFold
from statsmodels.miscmodels.ordinal_model import OrderedModel
from threadpoolctl import threadpool_limits

from milr_stats import MIGLM, Aggregate, Attention, Geometric, MIOrderedModel, MIPHReg
from milr_stats.fitting.tuning.concordance import concordance
from milr_stats.fitting.tuning.scoring import numeric_scores, ordinal_scores
from milr_stats.likelihood.families import Outcome

N_FOLDS = 5
#: Tissue is cut into squares of this side, in the file's units, and each square is an instance.
TILE = 100


class Study(NamedTuple):
    """Instances `x`, indexed by bag; each bag's `y`, and for survival its `status`."""

    kind: str
    x: pd.DataFrame
    y: pd.Series
    status: pd.Series | None = None

    def take(self, bags):
        status = None if self.status is None else self.status[bags]
        return Study(self.kind, self.x[self.x.index.isin(bags)], self.y[bags], status)

    def summaries(self, statistics):
        return self.x.groupby(level=0).agg(statistics).loc[self.y.index]


def read(name):
    return pd.read_csv(Path(os.environ["MILR_STATS_DATA"]) / "studies" / f"{name}.csv.gz")


def tiles(cells, image, kind):
    """Return each square's log count of cells and shares of their kinds, less the commonest."""
    where = [cells["patient"], cells[image], cells["x"] // TILE, cells["y"] // TILE]
    counts = pd.get_dummies(cells[kind], prefix="share").groupby(where).sum()
    counts = counts[counts.sum(axis=1) >= 10].droplevel([1, 2, 3])
    shares = counts.div(counts.sum(axis=1), axis=0).drop(columns=counts.sum().idxmax())
    return shares.assign(log_cells=np.log(counts.sum(axis=1)))


def pki():
    data = read("jak1_conformers").set_index("mol")
    return Study("number", data.drop(columns=["pKi", "split"]), data["pKi"].groupby("mol").first())


def stars():
    data = read("reviews_sentences").set_index("review")
    return Study("ordered", data.filter(regex=r"^pc\d"), data["stars"].groupby("review").first())


def grade():
    cells = read("breast_imc_cells")
    grades = cells.groupby("patient")["grade"].first()
    return Study("ordered", tiles(cells, "patient", "cell_type"), grades)


def survival():
    cells = read("lung_vectra_cells")
    patients = cells.groupby("patient")[["days", "died"]].first()
    return Study("time", tiles(cells, "image", "phenotype"), patients["days"], patients["died"])


def kidneys():
    data = read("kidney_glomeruli").set_index("patient")
    levels = data["status"].map({"<30": 0, "30-60": 1, ">60": 2})
    shapes = data.drop(columns=["status", "low", "age", "sex", "cluster"])
    return Study("ordered", shapes, levels.groupby("patient").first())


STUDIES = {study.__name__: study for study in (pki, stars, grade, survival, kidneys)}


# A method takes the training and the test study. It returns the test bags' means, class
# probabilities or log hazard ratios.


def ours(rule, train, test):
    def design(study):
        return sm.add_constant(study.x, has_constant="add") if study.kind == "number" else study.x

    rows = design(train).reset_index(drop=True)
    kind = {"number": MIGLM, "ordered": MIOrderedModel, "time": MIPHReg}[train.kind]
    bags = train.x.index.to_numpy()
    more = {} if train.status is None else {"status": train.status[bags].to_numpy()}
    more |= {} if rule is None else {"pooling": rule}
    model = kind(train.y[bags].to_numpy(), rows, bags, **more)
    res = model.fit_regularized("cv", L1_wt=0, n_folds=5, n_alphas=12, progress=False)
    new = design(test).reset_index(drop=True)
    return res.predict(new, bags=test.x.index.to_numpy()).loc[test.y.index].to_numpy()


def statsmodels_on_means(train, test):
    rows, new = train.summaries("mean"), test.summaries("mean")
    centre, spread = rows.mean(), rows.std()
    rows, new = (((part - centre) / spread).loc[:, spread > 0].to_numpy() for part in (rows, new))
    y = train.y.to_numpy()
    if train.kind == "number":
        return (
            sm.GLM(y, sm.add_constant(rows)).fit().predict(sm.add_constant(new, has_constant="add"))
        )
    if train.kind == "time":
        return new @ sm.PHReg(y, rows, train.status.to_numpy()).fit().params
    return OrderedModel(y, rows, distr="logit").fit(method="bfgs", maxiter=500, disp=0).predict(new)


def forest(train, test):
    """Tune by the out-of-bag error. scikit-learn has no forest for survival times."""
    statistics = ["mean", "min", "max"]
    rows, new = (part.summaries(statistics).to_numpy() for part in (train, test))
    y, ordered = train.y.to_numpy(), train.kind == "ordered"
    kind = RandomForestClassifier if ordered else RandomForestRegressor

    def loss(fitted):
        if not ordered:
            return -fitted.oob_score_
        return score(train, train, fitted.oob_decision_function_)["rps"]

    forests = [
        kind(200, max_features=share, min_samples_leaf=leaf, oob_score=True, random_state=0)
        for share in ("sqrt", 0.3)
        for leaf in (1, 5)
    ]
    best = min((one.fit(rows, y) for one in forests), key=loss)
    return best.predict_proba(new) if ordered else best.predict(new)


UNNAMED, BASELINE = "ridge, no rule named", "ridge, Geometric() (the means)"
METHODS = {
    UNNAMED: partial(ours, None),
    "ridge, Aggregate(p='estimate')": partial(ours, Aggregate("estimate")),
    "ridge, Aggregate(p=5)": partial(ours, Aggregate()),
    "ridge, Attention()": partial(ours, Attention()),
    BASELINE: partial(ours, Geometric()),
    "statsmodels on the means": statsmodels_on_means,
    "random forest on mean, min and max": forest,
}


def score(train, test, predicted):
    """Return the fold's scores; the first is the one on which methods are compared."""
    y, ones = test.y.to_numpy(), np.ones(len(test.y))
    if test.kind == "number":
        return numeric_scores(predicted, y, ones)
    if test.kind == "time":
        outcome = Outcome(y, ones, {"status": test.status.to_numpy(float)})
        return {"concordance": concordance(predicted, outcome)}
    codes = np.searchsorted(np.unique(train.y), y)
    found = ordinal_scores(np.log(np.maximum(predicted.T, 1e-300)), codes, ones)
    return {name: found[name] for name in ("rps", "mae", "kappa")}


def run(study, fold, method):
    strata = study.y if study.status is None else study.status
    folds = (KFold if study.kind == "number" else StratifiedKFold)(
        N_FOLDS, shuffle=True, random_state=0
    )
    train, test = (study.take(study.y.index[at]) for at in list(folds.split(strata, strata))[fold])
    if method.startswith("random forest") and study.kind == "time":
        return None
    start = time.process_time()
    with threadpool_limits(1), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        predicted = METHODS[method](train, test)
    costs = {"warned": int(bool(caught)), "seconds": time.process_time() - start}
    return {"method": method, "fold": fold, **score(train, test, predicted), **costs}


def table(rows):
    """Average the folds. `gap` is to the ridge on the means, with its error over the folds."""
    found = pd.DataFrame([row for row in rows if row]).set_index(["method", "fold"])
    first = found.iloc[:, 0]
    gaps = first.sub(first[BASELINE], level="fold").groupby("method", sort=False)
    by_method = found.groupby("method", sort=False)
    scores = by_method.mean().iloc[:, :-2].assign(gap=gaps.mean(), gap_se=gaps.sem())
    return scores.round(3).join(by_method[["warned", "seconds"]].sum().round(1))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=list(STUDIES), default=list(STUDIES))
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--folds", type=int, choices=range(1, N_FOLDS + 1), default=N_FOLDS)
    options = parser.parse_args()
    for name in options.only:
        study = STUDIES[name]()
        tasks = [(study, fold, method) for fold in range(options.folds) for method in METHODS]
        rows = Parallel(options.jobs)(delayed(run)(*task) for task in tasks)
        print(
            f"\n{name}: {len(study.y)} bags, {len(study.x)} instances, {study.x.shape[1]} features"
        )
        print(table(rows).to_string(), flush=True)


if __name__ == "__main__":
    main()
