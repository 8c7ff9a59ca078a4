"""How often does the default fit reach the best of 60 starts?

Usage: python benchmarks/starts.py [--sets 100] [--first-seed 0]
"""

import argparse
import warnings

import numpy as np
from joblib import Parallel, delayed

from milr_stats import Aggregate, MILogit
from milr_stats.datasets import make_bags

TRUTH = np.array([-2.5, 1.5, -1, 0.5, 0])
N_STARTS = 60


def shortfall(p: float, seed: int) -> float:
    """Return how far the default fit's log-likelihood lies below the best start's."""
    data = make_bags(100, TRUTH, pooling=Aggregate(p), rng=seed)
    model = MILogit.from_formula("label ~ .", data, bags="bag", pooling=Aggregate(p))
    noise = np.random.default_rng([1, seed]).standard_normal((N_STARTS, len(TRUTH)))
    # Half of the starts lie around the truth, which a user cannot know; half around zero.
    starts = np.vstack([TRUTH + noise[::2], 2 * noise[1::2]])
    with warnings.catch_warnings(action="ignore"):
        return max(model.fit(start).llf for start in starts) - model.fit().llf


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.sets)
    for p in (5, 50):
        gaps = np.array(Parallel(-1)(delayed(shortfall)(p, seed) for seed in seeds))
        print(
            f"p = {p}: reached in {(gaps < 1e-6).sum()} of {len(gaps)}; worst gap {gaps.max():.3g}"
        )


if __name__ == "__main__":
    main()
