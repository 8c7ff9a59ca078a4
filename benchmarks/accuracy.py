"""Cross-validated accuracy on the field's benchmark sets, with fixed folds.

Usage: python benchmarks/accuracy.py [--repeats N] [--methods TEXT...] [--sets TEXT...] [--table]

MILR_STATS_DATA names the folder that holds benchmarks/; docs/benchmarks.md describes it. Each
finished repeat is kept in benchmarks/results/, so a run can be stopped and resumed.
"""

import argparse
import json
import os
import warnings
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.api as sm
import weka
from joblib import Parallel, delayed
from scipy import sparse
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from threadpoolctl import threadpool_limits

from milr_stats import Aggregate, MILogit, io
from milr_stats.fitting.setup import setup_of
from milr_stats.fitting.solvers.objective import Objective
from milr_stats.fitting.solvers.other_solvers import quasi_newton_simplex
from milr_stats.sklearn import MILClassifier

RESULTS = Path(__file__).parent / "results" / "accuracy"
CLASSIC = ["musk1", "musk2", "elephant", "fox", "tiger"]
#: CPU seconds that Weka gets for one fold. Past that, the data set counts as not finished.
WEKA_CAP = 15


def folder() -> Path:
    return Path(os.environ["MILR_STATS_DATA"]) / "benchmarks"


# A method takes the training (bags, labels) and the test bags. It returns the predicted labels
# and, if it has them, each test bag's key instance.


def classifier(train, test):
    fitted = MILClassifier().fit(*train)
    return fitted.predict(test), [scores.argmax() for scores in fitted.instance_scores(test)]


def long_design(bags, make_sparse):
    rows = sm.add_constant(np.vstack(bags), has_constant="add")
    ids = np.repeat(np.arange(len(bags)), [len(bag) for bag in bags])
    return sparse.csr_array(rows) if make_sparse else rows, ids


def paper(train, test):
    """The paper's solver, run directly: fit() refuses more parameters than bags."""
    bags, labels = train
    make_sparse = np.mean(np.vstack(bags) != 0) < 0.1
    exog, ids = long_design(bags, make_sparse)
    model = MILogit(labels[ids], exog, ids, pooling=Aggregate(5))
    likelihood = setup_of(model).likelihood
    theta, _ = quasi_newton_simplex(Objective(likelihood), np.zeros(likelihood.n_params), 100, 1e-4)
    params, (exog, ids) = likelihood.basis.to_params(theta), long_design(test, make_sparse)
    keys = pd.Series(exog @ params).groupby(ids).agg(np.argmax).tolist()
    return model.predict(params, exog, bags=ids, which="class").to_numpy(), keys


def summaries(train_bags, test_bags, statistics):
    tables = [
        np.array([np.concatenate([f(bag, axis=0) for f in statistics]) for bag in bags])
        for bags in (train_bags, test_bags)
    ]
    return map(StandardScaler().fit(tables[0]).transform, tables)


def logit_on_means(train, test):
    """BFGS, since Newton's method fails where the means separate, as they mostly do."""
    exog, new = (
        sm.add_constant(x, has_constant="add") for x in summaries(train[0], test, [np.mean])
    )
    model = (
        sm.MNLogit(train[1], exog, check_rank=False)
        if train[1].max() > 1
        else sm.Logit(train[1], exog, check_rank=False)
    )
    found = model.fit(method="lbfgs", maxiter=200, disp=False, skip_hessian=True).predict(new)
    return found.argmax(axis=1) if found.ndim == 2 else 1 * (found > 0.5), None


def svm(train, test):
    exog, new = summaries(train[0], test, [np.mean, np.min, np.max])
    grid = {"C": [1, 10, 100], "gamma": np.array([0.1, 0.3, 1]) / exog.shape[1]}
    return GridSearchCV(SVC(), grid, cv=3).fit(exog, train[1]).predict(new), None


def in_weka(name, train, test):
    return weka.predictions(name, train, test, WEKA_CAP), None


#: Each method, its repeats, and whether it runs on the twenty classes of corel20.
METHODS = {
    "MILClassifier()": (classifier, 3, True),
    "Aggregate(p=5), paper's solver": (paper, 3, False),
    "Logit on bag means": (logit_on_means, 10, True),
    "RBF SVM on mean, min, max": (svm, 3, True),
} | {
    f"Weka {name}": (partial(in_weka, name), 1, False)
    for name in ("MILR", "MISVM", "MISMO", "MIEMDD")
    if weka.AVAILABLE
}


@lru_cache(1)
def load(name: str):
    """Return the bags, their labels and folds, and for newsgroups which instances are positive."""
    frame = pd.read_csv(folder() / f"{name}.csv.gz")
    bags, labels = io.to_bags(frame)
    folds = pd.read_csv(folder() / "folds.csv").query("dataset == @name").set_index("bag")
    witnesses = pd.read_csv(folder() / "news_witnesses.csv").query("dataset == @name")["row"]
    marks = pd.Series(frame.index.isin(witnesses)).groupby(frame["bag"], sort=False)
    truth = [mark.to_numpy() for _, mark in marks]
    return bags, labels.astype(int), folds.loc[frame["bag"].unique()], truth


def cpu_seconds() -> float:
    """Count Weka's processes too, and no time spent waiting for a core."""
    return sum(os.times()[:4])


def run_repeat(method: str, name: str, repeat: int, path: Path) -> None:
    bags, labels, folds, truth = load(name)
    fold_of, right, hits, started = folds[f"repeat{repeat}"].to_numpy(), 0, [], cpu_seconds()
    record = {"method": method, "set": name, "repeat": repeat}
    for fold in np.unique(fold_of):
        train, test = np.flatnonzero(fold_of != fold), np.flatnonzero(fold_of == fold)
        try:
            with warnings.catch_warnings(action="ignore"), threadpool_limits(1):
                found, keys = METHODS[method][0](
                    ([bags[at] for at in train], labels[train]), [bags[at] for at in test]
                )
        except TimeoutError:
            break
        right += (found == labels[test]).sum()
        if keys and name.startswith("news"):
            hits += [truth[at][key] for at, key in zip(test, keys, strict=True) if labels[at]]
    else:
        record |= {
            "accuracy": 100 * right / len(labels),
            "seconds": (cpu_seconds() - started) / 10,
        }
        record |= {"key": 100 * np.mean(hits)} if hits else {}
    path.write_text(json.dumps(record))
    print(json.dumps(record), flush=True)


def spread(rows: pd.DataFrame, column: str, n_sets: int) -> str:
    """The mean over data sets, and its standard deviation over the repeats that are complete."""
    by_repeat = rows.groupby("repeat")[column].agg(["mean", "count"])
    if not by_repeat["count"].any():
        return "over cap" if column == "accuracy" and len(rows) else ""
    finished = by_repeat["count"].max()
    means = by_repeat.loc[by_repeat["count"] == finished, "mean"]
    partly = f" ({finished} of {n_sets} sets)" if finished < n_sets else ""
    return f"{means.mean():.1f}{f' ± {means.std():.1f}' if len(means) > 1 else ''}{partly}"


def print_tables() -> None:
    records = pd.DataFrame(json.loads(path.read_text()) for path in RESULTS.glob("*.json"))
    records = records.reindex(columns=["method", "set", "repeat", "accuracy", "key", "seconds"])
    heads = [*CLASSIC, "Five classic", "20 newsgroups", "Key instance", "corel20"]
    table = [["Method", *heads], ["---"] * (len(heads) + 1)]
    for method in METHODS:
        rows = records[records["method"] == method]
        if rows.empty:
            continue
        groups = [
            rows[rows["set"].isin(CLASSIC)],
            rows[rows["set"].str.startswith("news")],
            rows[rows["set"] == "corel20"],
        ]
        cells = [spread(group, "accuracy", n) for group, n in zip(groups, (5, 20, 1), strict=True)]
        cells.insert(2, spread(groups[1], "key", 20))
        by_set = [spread(rows[rows["set"] == name], "accuracy", 1) for name in CLASSIC]
        table.append([method, *by_set, *cells])
    for row in table:
        print("| " + " | ".join(row) + " |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, help="in place of each method's own number")
    parser.add_argument(
        "--methods", nargs="+", default=[""], help="those whose names have this text"
    )
    parser.add_argument("--sets", nargs="+", default=[""], help="those whose names have this text")
    parser.add_argument("--jobs", type=int, default=-1)
    parser.add_argument("--table", action="store_true", help="only print what is finished")
    options = parser.parse_args()
    RESULTS.mkdir(parents=True, exist_ok=True)
    news = sorted(path.name.removesuffix(".csv.gz") for path in folder().glob("news_*.csv.gz"))
    tasks = [
        (
            method,
            name,
            repeat,
            RESULTS / f"{''.join(filter(str.isalnum, method))}-{name}-{repeat}.json",
        )
        for method, (_, repeats, multiclass) in METHODS.items()
        for repeat in range(options.repeats or repeats)
        for name in [*CLASSIC, *news, *["corel20"] * multiclass]
        if any(text in method for text in options.methods)
        and any(text in name for text in options.sets)
    ]
    if not options.table:
        pending = [task for task in tasks if not task[-1].exists()]
        Parallel(options.jobs, "multiprocessing", batch_size=1)(
            delayed(run_repeat)(*task) for task in pending
        )
    print_tables()


if __name__ == "__main__":
    main()
