"""Does MILClassifier() find a few shifted cells among a thousand?

Usage: python benchmarks/rare_cells.py [--seeds 20] [--cases NAME ...]

It is fitted to 60 bags, each with a shift of its own in every feature, and scored on 200 new ones.
"""

import argparse

import numpy as np
from sklearn.metrics import roc_auc_score

from milr_stats.sklearn import MILClassifier

#: The number of features, the cells that move in a positive bag, and how far in which features.
CASES = {
    "plain": (10, 10, [3, 3]),
    "rarer": (10, 3, [3, -3]),
    "commoner": (10, 50, [-2, -2]),
    "wide": (100, 10, [3, 3]),
    "diffuse": (60, 10, [1] * 18),
}


def cells(rng, n_bags, width, count, shift):
    X = rng.normal(size=(n_bags, 1000, width)) + 0.3 * rng.normal(size=(n_bags, 1, width))
    y = np.arange(n_bags) % 2
    X[y == 1, :count, : len(shift)] += shift
    return X, y


def area(case: str, seed: int) -> float:
    rng = np.random.default_rng(seed)
    fitted = MILClassifier(progress=False).fit(*cells(rng, 60, *CASES[case]))
    X, y = cells(rng, 200, *CASES[case])
    return roc_auc_score(y, fitted.decision_function(X))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=CASES)
    options = parser.parse_args()
    for case in options.cases:
        areas = np.array([area(case, seed) for seed in range(options.seeds)])
        print(
            f"| {case} | {(areas >= 0.95).sum()} of {len(areas)} | {areas.min():.3f} |", flush=True
        )


if __name__ == "__main__":
    main()
