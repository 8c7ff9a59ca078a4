"""How often `hazards_test()` rejects at 5% in bags whose hazards are proportional.

Usage: python benchmarks/hazards.py [--sets 400]

The cells are written as in coverage.py. A fit that does not converge has no test, and is counted.
"""

import argparse
import warnings
import zlib

import numpy as np
from coverage import Simulated, line

CELLS = [
    Simulated(200, 7, outcome="Cox"),
    Simulated(200, 7, (0.3,), outcome="Cox"),
    Simulated(200, 7, (3, -2), outcome="Cox"),
    Simulated(100, 50, outcome="Cox"),
    Simulated(200, 7, (0.6, -0.3), outcome="Cox", covariates="skewed"),
    Simulated(200, 7, (0.5,), outcome="delayed entry"),
    Simulated(200, 7, (0.9, -0.6), outcome="Cox", estimate_p=True),
    Simulated(300, 5, (1,), outcome="Cox", clusters=30, cov_type="cluster"),
]


def rejections(cell: Simulated, seed: int) -> list[float]:
    """Return the share of the terms that are rejected, and whether all together are."""
    with warnings.catch_warnings(action="ignore"):
        fit, _ = cell.fit(np.random.default_rng([zlib.crc32(str(cell).encode()), seed]))
    if not fit.converged:
        return [np.nan, np.nan]
    *terms, together = fit.hazards_test()["pvalue"] < 0.05
    return [np.mean(terms), together]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=400)
    sets = parser.parse_args().sets
    print(line(["Cell", "Sets", "One term", "All", "Failed fits"]), line(["---"] * 5), sep="\n")
    for cell in CELLS:
        found = np.array([rejections(cell, seed) for seed in range(sets)], dtype=float)
        rates = (f"{100 * rate:.1f}" for rate in np.nanmean(found, axis=0))
        print(line([str(cell), str(sets), *rates, str(np.isnan(found[:, 1]).sum())]), flush=True)


if __name__ == "__main__":
    main()
