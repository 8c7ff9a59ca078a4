"""Cells of the coverage study: overdispersed counts, few or crossed clusters, and tied times.

Usage: python benchmarks/dispersion_and_clusters.py [--sets 400] [--only REGEX]

On its own, it sets the default beside the plain option. `coverage.py` runs the default alone.
"""

import argparse
import re
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import special
from statsmodels.genmod.families import NegativeBinomial, Poisson

from milr_stats import MIGLM, Aggregate, MILogit, MIPHReg
from milr_stats.frames.bags.layout import Layout

RULE = Aggregate(5)
#: The variance of the gamma factor on a count's mean, and the correlation of a bag's trials.
ALPHA, CORRELATION = 0.5, 0.15
N_CLUSTERS, N_TRAPS, N_DATES = 8, 20, 15


@dataclass(frozen=True)
class Departure:
    """Bags whose mean follows the model, but not their variance, independence or exact times.

    Slopes past those given are zero. Where there are clusters, the last covariate is theirs.
    """

    outcome: str
    bags: int
    slopes: tuple[float, ...] = (1.0,)
    size: int = 4
    k: int = 3
    #: Whether this cell's rates were looked at while the method was being settled.
    developed: bool = False

    def __str__(self) -> str:
        slopes = f"slopes {', '.join(f'{w:g}' for w in self.slopes)}" if self.slopes else "noise"
        return f"{self.bags} × {self.size} × {self.k}; {slopes}; {self.outcome}"

    @property
    def rows(self) -> float:
        return self.bags * self.size

    def fit(self, rng: np.random.Generator, plain: bool = False) -> tuple[Any, np.ndarray]:
        """Return a fit of new data, by default or under the `plain` option, and the true slopes."""
        layout, ways = Layout(np.full(self.bags, self.size)), self._ways()
        x = rng.standard_normal((layout.n_rows, self.k))
        if ways:
            x[:, -1] = layout.expand(_shared(ways, rng))
        truth = np.pad(self.slopes, (0, self.k - len(self.slopes)))
        pooled = RULE.values(truth[None] @ x.T, layout)[0]
        bags = pd.DataFrame({"bag": np.arange(self.bags)} | ways)
        kind, keywords, options = self._respond(bags, pooled - pooled.mean(), rng, plain)
        names = [f"x{at + 1}" for at in range(self.k)]
        data = bags.iloc[layout.expand(np.arange(self.bags))].reset_index(drop=True)
        data = data.join(pd.DataFrame(x, columns=names))
        formula = f"y ~ {'+'.join(names)}"
        model = kind.from_formula(formula, data, bags="bag", pooling=RULE, **keywords)
        return model.fit(**options), truth

    def _ways(self) -> dict[str, np.ndarray]:
        bags = np.arange(self.bags)
        return {
            f"{N_CLUSTERS} clusters": {"site": bags % N_CLUSTERS},
            "two-way clusters": {"trap": bags % N_TRAPS, "date": bags // N_TRAPS % N_DATES},
        }.get(self.outcome, {})

    def _respond(
        self, bags: pd.DataFrame, s: np.ndarray, rng: np.random.Generator, plain: bool
    ) -> tuple[Any, dict[str, Any], dict[str, Any]]:
        """Give the bags their outcome. Return the model, its keywords, and those of its fit."""
        if ways := self._ways():
            # By a copula, so that each bag on its own still follows the model.
            noise = np.sqrt(0.3) * _shared(ways, rng) + np.sqrt(0.7) * rng.standard_normal(len(s))
            bags["y"] = special.ndtr(noise) < special.expit(s)
            errors = {"cov_type": "CR1" if plain else "cluster", "cov_kwds": {"groups": list(ways)}}
            return MILogit, {}, errors
        scale = {"scale": 1} if plain else {}
        match self.outcome:
            case "overdispersed Poisson" | "alpha too small":
                bags["y"] = rng.poisson(np.exp(s + 1) * rng.gamma(1 / ALPHA, ALPHA, len(s)))
                family = Poisson() if "Poisson" in self.outcome else NegativeBinomial(alpha=0.1)
                return MIGLM, {"family": family}, scale
            case "slightly overdispersed Poisson":
                # The test finds this about half the time.
                bags["y"] = rng.poisson(np.exp(s + 1) * rng.gamma(16, 1 / 16, len(s)))
                return MIGLM, {"family": Poisson()}, scale
            case "overdispersed trials":
                chance, total = special.expit(s), 1 / CORRELATION - 1
                bags["n"] = rng.integers(5, 31, len(s))
                bags["y"] = rng.binomial(bags["n"], rng.beta(total * chance, total * (1 - chance)))
                return MILogit, {"trials": "n"}, scale
            case "Cox, whole years":
                event, censoring = rng.exponential(3 * np.exp(-s)), rng.integers(1, 11, len(s))
                bags["y"], bags["died"] = np.ceil(np.minimum(event, censoring)), event < censoring
                return MIPHReg, {"status": "died"} | ({"ties": "breslow"} if plain else {}), {}
        raise ValueError(f"There is no outcome {self.outcome!r}.")


def _shared(ways: dict[str, np.ndarray], rng: np.random.Generator) -> np.ndarray:
    """Return a standard normal value for each bag, made up of its clusters' effects."""
    effects = [rng.standard_normal(codes.max() + 1)[codes] for codes in ways.values()]
    return np.sum(effects, axis=0) / np.sqrt(len(effects))


CELLS = [
    Departure("overdispersed Poisson", 200),
    Departure("overdispersed Poisson", 200, ()),
    Departure("slightly overdispersed Poisson", 100),
    Departure("overdispersed trials", 200),
    Departure("alpha too small", 200),
    Departure(f"{N_CLUSTERS} clusters", 320),
    Departure("two-way clusters", 300),
    Departure("Cox, whole years", 300),
]


def rates(cell: Departure, n_sets: int, plain: bool) -> str:
    """Return how often the last slope, which is zero, is found, and how the first one fares."""
    found = []
    for seed in range(n_sets):
        res, truth = cell.fit(np.random.default_rng(seed), plain)
        table = res.tidy().set_axis(res.params.index)
        lower, upper = table.loc["x1", ["ci_lower", "ci_upper"]]
        false = table.loc[f"x{cell.k}", "pvalue"] < 0.05
        found.append([100 * false, 100 * (lower <= truth[0] <= upper), res.params["x1"]])
    return "{:.1f} | {:.1f} | {:.2f}".format(*np.mean(found, axis=0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=400)
    parser.add_argument("--only", default="")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    print("| Data | False, % | Covered, % | Mean x1 | Plain: false | covered | mean x1 |")
    print("|---" * 7 + "|")
    for cell in CELLS:
        if re.search(arguments.only, str(cell)):
            both = (rates(cell, arguments.sets, plain) for plain in (False, True))
            print(f"| {cell} | {' | '.join(both)} |", flush=True)


if __name__ == "__main__":
    main()
