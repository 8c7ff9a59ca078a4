"""MILSurvival() beside a ridge Cox on the bags' means, and its time beside MILClassifier()'s.

Usage: python benchmarks/survival_slides.py [--only slides lung] [--seeds 1] [--jobs 2]

Each fit has one core, and times are CPU seconds. The lung study needs MILR_STATS_DATA.
"""

import argparse
import time
from functools import partial

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from outcomes import read, tiles
from sklearn.model_selection import StratifiedGroupKFold
from slides import factor_slides, slides, survival_times
from threadpoolctl import threadpool_limits

from milr_stats import Geometric, MIPHReg
from milr_stats.fitting.tuning.concordance import concordance
from milr_stats.likelihood.families import Outcome
from milr_stats.sklearn import MILClassifier, MILSurvival

KINDS = {"slides": slides, "factor slides": factor_slides}
N_SLIDES, N_NEW, N_FOLDS = 100, 200, 5
#: The log hazard ratio of a slide that has the telling tiles.
EFFECT = 2.0
#: The tiles that move, how many a slide has, and how far they move.
HAZARDS = {"1% of tiles": {}, "all tiles": {"share": 1.0, "n_tiles": 400, "shift": 0.5}}


def harrell(risks, y):
    return concordance(risks, Outcome(y["time"], np.ones(len(y)), {"status": 1.0 * y["event"]}))


def ridge_on_means(bags, y, new, groups=None):
    """Return the new bags' risks. The penalty is chosen by cross-validation."""
    rows, new_rows = (np.array([bag.mean(axis=0) for bag in some], float) for some in (bags, new))
    options = {"status": y["event"], "ties": "efron", "pooling": Geometric()}
    model = MIPHReg(y["time"], rows, None, **options)
    res = model.fit_regularized("cv", 0, n_folds=5, n_alphas=20, groups=groups, progress=False)
    return new_rows @ np.asarray(res.params)


def seconds(work):
    started = time.process_time()
    work()
    return time.process_time() - started


def simulated(kind, hazard, n_slides, seed):
    rows, labels = KINDS[kind](n_slides, seed, **HAZARDS[hazard])
    y = survival_times(EFFECT * labels, np.random.default_rng(seed))
    return np.split(rows[:, 1:], n_slides), labels, y


def slide_row(kind, hazard, seed):
    """The classifier is timed on the same slides, with the telling ones as its positive class."""
    bags, labels, y = simulated(kind, hazard, N_SLIDES, 2 * seed)
    ours, row = MILSurvival(progress=False), {"Kind": kind, "Hazard rests on": hazard}
    times = {"Seconds": seconds(partial(ours.fit, bags, y))}
    if hazard == "1% of tiles":
        times["Classifier's"] = seconds(partial(MILClassifier(progress=False).fit, bags, labels))
        times["Ratio"] = times["Seconds"] / times["Classifier's"]
    new, truth, later = simulated(kind, hazard, N_NEW, 2 * seed + 1)
    risks = {"`MILSurvival()`": ours.predict(new), "Means": ridge_on_means(bags, y, new)}
    return row | {k: harrell(v, later) for k, v in (risks | {"Truth": 1.0 * truth}).items()} | times


def lung():
    """Return a bag of squares of tissue for each image, with its patient's outcome and id."""
    cells = read("lung_vectra_cells")
    by_image = tiles(cells.assign(patient=cells["image"]), "image", "phenotype").groupby(level=0)
    images = cells.groupby("image").first().loc[list(by_image.groups)]
    y = np.rec.fromarrays([images["died"] == 1, images["days"]], names="event,time")
    return [squares.to_numpy() for _, squares in by_image], y, images["patient"].to_numpy()


def lung_row(study, train, test):
    """Concordance is among the held-out patients, each at the mean risk of their images."""
    bags, y, patients = study
    known, new = ([bags[at] for at in some] for some in (train, test))
    ours = MILSurvival(progress=False).fit(known, y[train], groups=patients[train])
    means = ridge_on_means(known, y[train], new, patients[train])
    _, first, codes = np.unique(patients[test], return_index=True, return_inverse=True)
    return {
        name: harrell(np.bincount(codes, risks) / np.bincount(codes), y[test][first])
        for name, risks in (("`MILSurvival()`", ours.predict(new)), ("Means", means))
    }


def on_one_core(task):
    with threadpool_limits(1):
        return task()


def show(table):
    lines = [list(table.columns), ["---"] * table.shape[1], *table.to_numpy().tolist()]
    print("\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines), end="\n\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=["slides", "lung"], default=["slides", "lung"])
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()

    def run(tasks):
        return pd.DataFrame(Parallel(options.jobs)(map(delayed(on_one_core), tasks)))

    if "slides" in options.only:
        seeds = range(options.seeds)
        rows = run(partial(slide_row, k, h, s) for h in HAZARDS for k in KINDS for s in seeds)
        means = rows.groupby(["Kind", "Hazard rests on"], sort=False).mean()
        digits = dict.fromkeys(means, "{:.2f}") | {"Seconds": "{:.0f}", "Classifier's": "{:.0f}"}
        texts = {name: means[name].map(digits[name].format, "ignore") for name in means}
        show(pd.DataFrame(texts).fillna("").reset_index())
    if "lung" in options.only:
        _, y, patients = study = lung()
        folds = StratifiedGroupKFold(N_FOLDS, shuffle=True, random_state=0)
        rows = run(partial(lung_row, study, *fold) for fold in folds.split(y, y["event"], patients))
        rows["Difference"] = rows.iloc[:, 0] - rows.iloc[:, 1]
        cells = {name: f"{rows[name].mean():.2f} ± {rows[name].sem():.2f}" for name in rows}
        show(pd.DataFrame([{"Study": f"lung, mean ± error of {N_FOLDS} folds"} | cells]))


if __name__ == "__main__":
    main()
