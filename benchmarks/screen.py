"""The screen's level, power and speed for each outcome, and its findings on public data.

Usage: python benchmarks/screen.py [level] [clusters] [power] [speed] [findings]
                                   [--repeats N] [--outcomes NAME...]

`findings` needs MILR_STATS_DATA. `speed` needs about 4 GB; time it on an idle machine.
"""

import argparse
import os
import time
import tracemalloc
import warnings
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse, stats
from statsmodels.genmod import families

from milr_stats import MIGLM, MILogit, MIMNLogit, MIOrderedModel, MIPHReg, screen

LOG = families.links.Log()
#: The model of each outcome, and how to draw values of it.
OUTCOMES = {
    "binary": (MILogit, {}, lambda rng, n: np.arange(n) >= n // 2),
    "classes": (MIMNLogit, {}, lambda rng, n: np.digitize(np.arange(n) / n, [0.5, 0.75])),
    "ordered": (MIOrderedModel, {}, lambda rng, n: 4 * np.arange(n) // n),
    "Gaussian": (MIGLM, {}, lambda rng, n: rng.normal(size=n)),
    "Gamma": (MIGLM, {"family": families.Gamma(LOG)}, lambda rng, n: rng.gamma(3, size=n)),
    "Poisson": (MIGLM, {"family": families.Poisson()}, lambda rng, n: rng.poisson(4, n)),
    "neg. binomial": (
        MIGLM,
        {"family": families.NegativeBinomial(alpha=0.25)},
        lambda rng, n: rng.negative_binomial(4, 0.4, n),
    ),
    "Cox": (MIPHReg, {"status": "died"}, lambda rng, n: -rng.exponential(size=n)),
}
N_FEATURES = 1000
#: Data sets for each number of bags. With few bags, the rates differ more from one to the next.
SETS = {20: 5, 100: 2, 500: 1}


def patients(rng, n_bags, size, spread=0.5, larger=1.0):
    """Return a row for each cell. The later half of the bags are the cases."""
    case = np.arange(n_bags) >= n_bags // 2
    sizes = np.ceil(size * larger**case * rng.lognormal(0, spread, n_bags)).astype(int)
    bags = pd.DataFrame({"bag": range(n_bags), "case": case, "age": case + rng.normal(size=n_bags)})
    bags["died"] = rng.random(n_bags) < 0.8
    return bags.loc[bags.index.repeat(sizes)].reset_index(drop=True)


def model_of(outcome, cells, rng, terms="1", owner="bag", **more):
    """Give the cases the higher half of the outcomes, or the shorter half of the times."""
    kind, options, draw = OUTCOMES[outcome]
    count = cells[owner].max() + 1
    values = np.sort(draw(rng, count))
    values = np.concatenate([rng.permutation(half) for half in np.split(values, [count // 2])])
    values = -values if outcome == "Cox" else values
    data = cells.assign(y=values[cells[owner]])
    return kind.from_formula(f"y ~ {terms}", data, bags="bag", **options, **more)


def noise(rng, cells, kind, slope=0.0, owner="bag"):
    """Each bag has a shift of its own in each feature, and `slope` times its age."""
    owners = cells[owner].to_numpy()
    shifts = rng.normal(0, 0.25, (owners.max() + 1, N_FEATURES))[owners]
    shifts += slope * cells[["age"]].to_numpy()
    if kind == "counts":
        return sparse.csr_array(rng.poisson(np.geomspace(0.01, 0.5, N_FEATURES) * np.exp(shifts)))
    values = shifts + rng.standard_normal(shifts.shape)
    return np.exp(values) if kind == "skewed" else values


def print_table(title, table):
    """Print a frame of text as markdown."""
    print(f"\n| {title} | " + " | ".join(map(str, table)) + " |")
    print("|---" * (table.shape[1] + 1) + "|")
    for key, row in table.iterrows():
        name = ", ".join(map(str, key)) if isinstance(key, tuple) else key
        print(f"| {name} | " + " | ".join(row) + " |")


def rejected(found, rows, alpha, digits):
    """Return the percentage of the tested features that are rejected, for each outcome.

    The keys of `found` are the name of a row, an outcome, and whatever is pooled.
    """
    pvalues = pd.concat(found).dropna()
    rates = 100 * (pvalues < alpha).groupby(level=[*rows, 1], sort=False).mean()
    return rates.unstack(sort=False).map(f"{{:.{digits}f}}".format)


def print_levels(title, found):
    both = rejected(found, [0], 0.05, 1) + "/" + rejected(found, [0], 0.001, 2)
    print_table(title, both)


def level(options):
    designs = {"plain": (1, 0, "1"), "more cells": (2, 0, "1"), "covariate": (1, 0.3, "age")}
    found, of_means = {}, {}
    for kind, design, n_bags in product(("skewed", "counts"), designs, SETS):
        larger, slope, terms = designs[design]
        for seed in range(options.repeats * SETS[n_bags]):
            rng = np.random.default_rng([seed, n_bags, len(found)])
            cells = patients(rng, n_bags, 20, larger=larger)
            features = noise(rng, cells, kind, slope)
            for outcome in options.outcomes:
                table = screen(model_of(outcome, cells, rng, terms), features, progress=False)
                key = f"{n_bags} bags", outcome, kind, design, seed
                found[key], of_means[key] = table["pvalue"], table["pvalue_mean"]
    print_levels("Percent rejected at 5%/0.1%", found)
    print_levels("The means alone", of_means)
    print_table("At 5%, unpooled", rejected(found, [0, 2, 3], 0.05, 1))


def clusters(options):
    """Three images of each patient share the outcome and the shifts; or a survey's weights vary."""
    found = {}
    for kind, design, count in product(("skewed", "counts"), ("images", "survey"), (20, 60)):
        for seed in range(options.repeats):
            rng = np.random.default_rng([seed, count])
            cells = patients(rng, count, 60).rename(columns={"bag": "patient"})
            cells["bag"] = 3 * cells["patient"] + rng.integers(3, size=len(cells))
            cells["weight"] = rng.lognormal(0, 0.5, 3 * count)[cells["bag"]]
            cells["stratum"] = cells["patient"] % 2
            features = noise(rng, cells, kind, 0.3, "patient")
            keywords = {"groups": "patient"} | ({"strata": "stratum"} if design == "survey" else {})
            for outcome in options.outcomes:
                extra = {"sampling_weights": "weight"} if design == "survey" else {}
                model = model_of(outcome, cells, rng, "age", "patient", **extra)
                table = screen(
                    model, features, cov_type="cluster", cov_kwds=keywords, progress=False
                )
                found[f"{count} patients", outcome, kind, design, seed] = table["pvalue"]
    print_levels("Clustered, at 5%/0.1%", found)


def power(options):
    """100 bags of about 600 cells, of which a share is shifted in each case."""
    signals = {
        "all cells + 0.2": (1, 0.2),
        "all cells + 0.1": (1, 0.1),
        "1% of cells + 4": (0.01, 4),
        "5% of cells − 2": (0.05, -2),
    }
    found, of_means = {}, {}
    for seed in range(options.repeats):
        rng = np.random.default_rng(seed)
        cells = patients(rng, 100, 600, 0.3)
        plain = noise(rng, cells, "normal")
        models = {outcome: model_of(outcome, cells, rng) for outcome in options.outcomes}
        for signal, (share, shift) in signals.items():
            hit = (rng.random(plain.shape) < share) & cells[["case"]].to_numpy()
            features = plain + shift * hit
            for outcome, model in models.items():
                table = screen(model, features, progress=False)
                key = signal, outcome, seed
                found[key], of_means[key] = table["pvalue"], table["pvalue_mean"]
    both = rejected(of_means, [0], 0.05, 0) + "/" + rejected(found, [0], 0.05, 0)
    print_table("Percent found by the means/the screen", both)


def expression(rng, n_cells, n_features, kind):
    """Return float32 CSR of which 5% is non-zero, in some features far more than in others."""
    rates = rng.lognormal(0, 1, n_features)
    filled = rng.random((2000, n_features)) < 0.05 * rates / rates.mean()
    matrix = sparse.csr_array(filled)[rng.integers(2000, size=n_cells)]
    values = rng.standard_exponential(matrix.nnz, np.float32)
    values += 0.5
    if kind != "measurements":
        np.ceil(values, out=values)
    if kind == "log-normalised":
        totals = np.add.reduceat(values, matrix.indptr[:-1])
        values = np.log1p(values * (1e4 / totals).repeat(np.diff(matrix.indptr)))
    return sparse.csr_array((values, matrix.indices, matrix.indptr), matrix.shape)


def fastest(task):
    times = []
    for _ in range(3):
        start = time.perf_counter()
        task()
        times.append(time.perf_counter() - start)
    return min(times)


def timing(n_cells, n_features, kind, outcome):
    """Return the time in seconds and in products that sum the bags, and the extra memory."""
    rng = np.random.default_rng(0)
    bags, matrix = patients(rng, 200, 1, 0), expression(rng, n_cells, n_features, kind)
    cells = bags.loc[bags.index.repeat(n_cells // 200)].reset_index(drop=True)
    # As it is usually written, with sums in double precision as the screen has them.
    adder = sparse.csr_array((np.ones(n_cells), (cells["bag"], np.arange(n_cells))))
    once = fastest(lambda: adder @ matrix)
    task = partial(screen, model_of(outcome, cells, rng, "age"), matrix, progress=False)
    seconds = fastest(task)
    tracemalloc.start()
    task()
    extra = tracemalloc.get_traced_memory()[1] / (matrix.data.nbytes + matrix.indices.nbytes)
    tracemalloc.stop()
    return f"{seconds:.2f}", f"{seconds / once:.1f}", f"{extra:.2f}"


def speed(options):
    cases = [
        (200_000, 5_000, "counts", "binary"),
        (200_000, 5_000, "counts", "Cox"),
        (200_000, 5_000, "log-normalised", "binary"),
        (200_000, 5_000, "measurements", "binary"),
        (800_000, 5_000, "counts", "binary"),
        (200_000, 20_000, "counts", "binary"),
    ]
    rows = {"{:,} × {:,} {}, {}".format(*case): timing(*case) for case in cases}
    columns = ["Seconds", "Products", "Extra memory / data"]
    print_table("Cells × features, outcome", pd.DataFrame(rows, columns).T)


def findings(options):
    folder = Path(os.environ["MILR_STATS_DATA"])
    kidney = pd.read_csv(folder / "studies" / "kidney_glomeruli.csv.gz")
    breast = pd.read_csv(
        folder / "studies" / "breast_imc_cells.csv.gz", dtype={"cell_type": "category"}
    )
    studies = {
        "kidney": (
            MILogit.from_formula("low ~ age + sex", kidney, bags="patient"),
            kidney.columns[6:],
        ),
        "breast": (
            MIOrderedModel.from_formula("grade ~ age", breast, bags="patient", missing="drop"),
            "cell_type",
        ),
    }
    for name in ("musk1", "musk2", "elephant", "fox", "tiger"):
        data = pd.read_csv(folder / "benchmarks" / f"{name}.csv.gz")
        studies[name] = MILogit.from_formula("label ~ 1", data, bags="bag"), data.filter(like="x")
    rows = {}
    for name, (model, features) in studies.items():
        table = screen(model, features, progress=False).dropna(subset="pvalue")
        ours = table["qvalue"] < 0.05
        means = stats.false_discovery_control(table["pvalue_mean"].fillna(1)) < 0.05
        rows[name] = (
            len(table),
            means.sum(),
            ours.sum(),
            (ours & ~means).sum(),
            (means & ~ours).sum(),
        )
    columns = ["Tested", "Means", "Screen", "Gained", "Lost"]
    print_table("Findings", pd.DataFrame(rows, columns).T.astype(str))


def main():
    studies = {study.__name__: study for study in (level, clusters, power, speed, findings)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("studies", nargs="*", default=list(studies), help=", ".join(studies))
    parser.add_argument("--repeats", type=int, default=1, help="multiplies the number of data sets")
    parser.add_argument("--outcomes", nargs="+", default=list(OUTCOMES), choices=OUTCOMES)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", ".*features have NaN")
    for name in options.studies:
        studies[name](options)


if __name__ == "__main__":
    main()
