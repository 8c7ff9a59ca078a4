"""How often does the default fit reach the best of many starts?

Usage: python benchmarks/starts.py [--sets 100] [--skewed-sets 12] [--first-seed 0] [--jobs -1]
"""

import argparse
import warnings
from itertools import product

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy import special

from milr_stats import Aggregate, Attention, MILogit
from milr_stats.datasets import make_bags

TRUTH = np.array([-2.5, 1.5, -1, 0.5, 0])
N_STARTS = 60
SHAPE = 200, 8
SKEWS = "lognormal", "Cauchy", "outlier"
RULES = Aggregate(5), Aggregate("estimate"), Attention("~ z")


def shortfall(model: MILogit, starts: np.ndarray) -> float:
    """Return how far the default fit's log-likelihood lies below the best start's."""
    with warnings.catch_warnings(action="ignore"):
        best = max(model.fit(start, inference="wald").llf for start in starts)
        return best - model.fit(inference="wald").llf


def standard(p: float, seed: int) -> float:
    data = make_bags(100, TRUTH, pooling=Aggregate(p), rng=seed)
    model = MILogit.from_formula("label ~ .", data, bags="bag", pooling=Aggregate(p))
    noise = np.random.default_rng([1, seed]).standard_normal((N_STARTS, len(TRUTH)))
    # Half of the starts lie around the truth, which a user cannot know; half around zero.
    return shortfall(model, np.vstack([TRUTH + noise[::2], 2 * noise[1::2]]))


def skewed(rule, skew: str, seed: int) -> float:
    """The coefficient of z is ±1 or ±0.1, and the ten starts lie around the truth."""
    rng, effect = np.random.default_rng([2, seed]), (1, -1, 0.1, -0.1)[seed % 4]
    x, z = rng.standard_normal((2, *SHAPE))
    if skew == "outlier":
        z[0, 0] = 10 ** rng.uniform(2, 6)
    else:
        z = np.exp(2.5 * z) if skew == "lognormal" else rng.standard_cauchy(SHAPE)
    if isinstance(rule, Attention):
        logits, slopes = 2 * (special.softmax(effect * z, axis=1) * x).sum(axis=1), [2, effect]
    else:
        logits = special.logsumexp(5 * (x + effect * z), axis=1) / 5
        logits -= rule.normalize * np.log(SHAPE[1]) / 5
        slopes = [1, effect, *[5] * len(rule.extras)]
    truth = np.array([-np.median(logits), *slopes])
    labels = rng.logistic(size=len(logits)) < logits + truth[0]
    data = pd.DataFrame({"x": x.ravel(), "z": z.ravel(), "y": labels.repeat(SHAPE[1])})
    formula = "y ~ x" if isinstance(rule, Attention) else "y ~ x + z"
    model = MILogit.from_formula(
        formula, data.assign(bag=data.index // SHAPE[1]), bags="bag", pooling=rule
    )
    return shortfall(model, truth * rng.lognormal(0, 0.5, (10, len(truth))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=100)
    parser.add_argument("--skewed-sets", type=int, default=12, help="for each kind of skew")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=-1)
    options = parser.parse_args()
    seeds, few = (options.first_seed + np.arange(n) for n in (options.sets, options.skewed_sets))
    studies = {f"normal, p = {p}": [delayed(standard)(p, seed) for seed in seeds] for p in (5, 50)}
    for rule in RULES:
        studies[f"skewed, `{rule!r}`"] = [delayed(skewed)(rule, *of) for of in product(SKEWS, few)]
    print("| Covariates and rule | Reached | Worst shortfall |\n|---|---|---|")
    for name, tasks in studies.items():
        if tasks:
            gaps = np.array(Parallel(options.jobs)(tasks))
            reached = f"{(gaps < 1e-4).sum()} of {len(gaps)}"
            print(f"| {name} | {reached} | {abs(max(gaps.max(), 0)):.2f} |", flush=True)


if __name__ == "__main__":
    main()
