"""Cells of the coverage study in which no rule is named, and how often each leaves the default.

Usage: python benchmarks/chosen_rule.py [--sets 100] [--jobs -1]
"""

import argparse
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

from milr_stats import Aggregate, Geometric, MILogit
from milr_stats.frames.bags.layout import Layout


@dataclass(frozen=True)
class Unnamed:
    """Binary labels from the general model, fitted with no rule named. Further slopes are zero.

    `p` is 0 for the means, and `of_size` is the coefficient of log size, so the default rule is
    p = 5 with 0.2. With `larger_by`, x1 is a bag's arm, and one arm has so many more instances.
    """

    bags: int
    size: tuple[int, int]
    slopes: tuple[float, ...] = ()
    p: float = 5
    of_size: float = 0.2
    larger_by: int = 0
    k: int = 4
    #: Whether this cell's rates were looked at while the method was being settled.
    developed: bool = True

    def __str__(self) -> str:
        slopes = f"slopes {', '.join(f'{w:g}' for w in self.slopes)}" if self.slopes else "noise"
        notes = [
            "no rule named",
            self.p != 5 and f"p = {self.p:g}",
            self.of_size != 0.2 and f"{self.of_size:g} × log size",
            self.larger_by and f"one arm larger by {self.larger_by}",
        ]
        shape = f"{self.bags} × {self.size[0]}–{self.size[1]} × {self.k}"
        return "; ".join([shape, slopes, *filter(None, notes)])

    @property
    def rows(self) -> float:
        return self.bags * (np.mean(self.size) + self.larger_by / 2)

    def fit(self, rng: np.random.Generator, **options: Any) -> tuple[Any, np.ndarray]:
        """Return a fit of new data, and the true slopes."""
        arm = rng.integers(2, size=self.bags)
        sizes = rng.integers(self.size[0], self.size[1] + 1, self.bags) + self.larger_by * arm
        layout = Layout(sizes)
        x = rng.standard_normal((layout.n_rows, self.k))
        if self.larger_by:
            x[:, 0] = layout.expand(arm)
        truth = np.pad(np.array(self.slopes, float), (0, self.k - len(self.slopes)))
        rule = Aggregate(self.p, normalize=True) if self.p else Geometric()
        logits = rule.values((x @ truth)[None], layout)[0] + self.of_size * np.log(sizes)
        labels = rng.logistic(size=self.bags) < logits - np.median(logits)
        data = pd.DataFrame(x, columns=[f"x{at + 1}" for at in range(self.k)])
        data = data.assign(y=layout.expand(1 * labels), bag=layout.expand(np.arange(self.bags)))
        return MILogit.from_formula("y ~ .", data, bags="bag").fit(**options), truth


CELLS = [
    Unnamed(400, (1, 30), of_size=1.0),
    Unnamed(400, (1, 10), of_size=0.0, larger_by=10),
    Unnamed(300, (2, 12), (1.5, -1.0, 0.5)),
    # In these three the rule changes about half the time.
    Unnamed(400, (1, 30), of_size=0.72),
    Unnamed(400, (1, 20), of_size=0.6, larger_by=2),
    Unnamed(300, (2, 12), (1.5,), p=0, of_size=0.0),
]


def rates(cell, seed):
    """Return whether the rule changed, and the shares of false and of covered slopes."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        res, truth = cell.fit(np.random.default_rng(seed))
        slopes = res.tidy().set_index("term").loc[[f"x{at + 1}" for at in range(cell.k)]]
    covered = (slopes["ci_lower"] <= truth) & (truth <= slopes["ci_upper"])
    false = slopes["pvalue"][truth == 0] < 0.05
    return res.model.pooling != Aggregate(), false.mean(), covered.mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sets", type=int, default=100)
    parser.add_argument("--jobs", type=int, default=-1)
    options = parser.parse_args()
    print("| Bags × sizes × covariates | Rule changed | False slopes | Slopes covered |")
    print("|---|---|---|---|")
    for cell in CELLS:
        found = Parallel(options.jobs)(delayed(rates)(cell, seed) for seed in range(options.sets))
        shares = " | ".join(f"{share:.1%}" for share in np.mean(found, axis=0))
        print(f"| {cell} | {shares} |", flush=True)


if __name__ == "__main__":
    main()
