"""Coverage of the 95% intervals of `pooled_prevalence`, and the bias of its estimators.

Usage: python benchmarks/prevalence.py [--sets 2000] [--estimator firth] [--method skew-score]

Each simulated survey draws its own pool sizes, uniformly from 1 to 50. Surveys in which no pool is
positive, or none negative, stay in. All the surveys of a cell are the strata of one call.
"""

import argparse
from itertools import product

import numpy as np
import pandas as pd

from milr_stats import pooled_prevalence

PREVALENCES = [0.001, 0.003, 0.01, 0.03, 0.1]
POOLS = [5, 10, 25, 100, 500]
ASSAYS = [(1, 1), (0.95, 0.98)]
SIZES = np.arange(1, 51)


def surveys(prevalence: float, n_pools: int, assay: tuple[float, float], sets: int) -> pd.DataFrame:
    """Return a tally for each survey and pool size."""
    rng = np.random.default_rng([n_pools, round(1000 * prevalence)])
    pools = rng.multinomial(n_pools, np.full(len(SIZES), 1 / len(SIZES)), sets)
    clean = (1 - prevalence) ** SIZES
    positives = rng.binomial(pools, assay[0] * (1 - clean) + (1 - assay[1]) * clean)
    survey, size = np.nonzero(pools)
    counts = {"pools": pools[survey, size], "positives": positives[survey, size]}
    return pd.DataFrame({"survey": survey, "size": SIZES[size], **counts})


def study(assay: tuple[float, float], sets: int, **choices: str) -> pd.DataFrame:
    """Return a row for each prevalence and number of pools, in percent."""
    options = {"sensitivity": assay[0], "specificity": assay[1], **choices}
    cells = {}
    for truth, n_pools in product(PREVALENCES, POOLS):
        data = surveys(truth, n_pools, assay, sets)
        table = pooled_prevalence(
            data, "positives", "size", n_pools="pools", by="survey", **options
        )
        covers = (table["ci_lower"] <= truth) & (truth <= table["ci_upper"])
        cells[f"{truth:.1%}", n_pools] = covers.mean(), table["prevalence"].mean() / truth - 1
    table = pd.DataFrame(cells, ["coverage", "bias"]).T
    return 100 * table.rename_axis(["prevalence", "pools"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=2000)
    parser.add_argument("--estimator", default="firth")
    parser.add_argument("--method", default="skew-score")
    options = vars(parser.parse_args())
    for assay in ASSAYS:
        cells = study(assay, **options)
        print(f"\nSensitivity {assay[0]}, specificity {assay[1]}")
        print(cells.unstack(sort=False).round(1).to_string())
        print(f"Coverage: mean {cells['coverage'].mean():.1f}, least {cells['coverage'].min():.1f}")


if __name__ == "__main__":
    main()
