"""Attention: the level and coverage of its default inference, and mixmil's simulation.

Usage: python benchmarks/attention.py [--sets 400] [--jobs -1] [--only REGEX]
"""

import argparse
import re
import time
import warnings
import zlib
from typing import NamedTuple

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy import special, stats
from sklearn.metrics import roc_auc_score

from milr_stats import MIGLM, Attention, Geometric, MILogit, MIPHReg


class Cell(NamedTuple):
    """Two slopes and two coefficients of attention, of which the second are zero.

    The attention reads a dummy that marks 30% of the instances and a normal column, or with `own`
    the model's columns.
    """

    bags: int
    size: int
    slope: float = 0
    attention: float = 0
    outcome: str = "binary"
    own: bool = False
    skewed: bool = False

    def __str__(self) -> str:
        signal = f"slope {self.slope:g}, attention {self.attention:g}" if self.slope else "noise"
        notes = [self.outcome != "binary" and self.outcome, self.own and "own columns"]
        notes += [self.skewed and "skewed"]
        return "; ".join([f"{self.bags} × {self.size}", signal, *filter(None, notes)])


CELLS = [
    *(Cell(200, 8, *signal) for signal in ((), (2,), (0.8, 1), (2, 0.5), (2, 2), (2, 30))),
    *(Cell(200, 8, *signal, own=True) for signal in ((), (2,), (1, 0.5), (1.5, 2))),
    Cell(200, 8, own=True, skewed=True),
    Cell(100, 60),
    Cell(100, 60, 5, 2),
    Cell(100, 60, own=True),
    *(Cell(150, 8, *signal, "Gaussian") for signal in ((0, 0), (1, 1.5))),
    *(Cell(150, 8, *signal, "Cox") for signal in ((0, 0), (1, 1.5))),
]


def one_set(cell: Cell, seed: int) -> dict[str, float]:
    rng, shape = np.random.default_rng([zlib.crc32(str(cell).encode()), seed]), cell[:2]
    x1, x2, z2 = rng.standard_normal((3, *shape))
    x1, x2 = (np.exp(x1) / 2, np.exp(x2) / 2) if cell.skewed else (x1, x2)
    z1 = 1.0 * (rng.random(shape) < 0.3)
    weights = special.softmax(cell.attention * (x1 if cell.own else z1), axis=1)
    s = cell.slope * (weights * x1).sum(axis=1)
    s -= s.mean()
    kind, y = {
        "binary": (MILogit, rng.random(cell.bags) < special.expit(s)),
        "Gaussian": (MIGLM, rng.normal(s)),
        "Cox": (MIPHReg, rng.exponential(np.exp(-s))),
    }[cell.outcome]
    data = pd.DataFrame({"x1": x1.ravel(), "x2": x2.ravel(), "z1": z1.ravel(), "z2": z2.ravel()})
    data = data.assign(bag=data.index // cell.size, y=y.repeat(cell.size))
    rule = Attention() if cell.own else Attention("~ z1 + z2")
    with warnings.catch_warnings(action="ignore"):
        res = kind.from_formula("y ~ x1 + x2", data, bags="bag", pooling=rule).fit()
        table, wald = (res.tidy(method=method).iloc[-4:] for method in (None, "wald"))
    truth, found = np.array([cell.slope, 0, cell.attention, 0]), {"Failed fits": not res.converged}
    missed = ((truth < table["ci_lower"]) | (table["ci_upper"] < truth)).to_numpy()
    for block, at in (("slopes", 0), ("attention", 2)):
        found[f"False {block}"] = missed[at : at + 2][truth[at : at + 2] == 0].mean()
        if truth[at]:
            found[f"Covered {block}"] = not missed[at]
            found[f"Power {block}"] = table["pvalue"].iloc[at] < 0.05
    return found | {"False, Wald": (wald["pvalue"][truth == 0] < 0.05).mean()}


def mixmil(seed: int) -> dict[str, float]:
    """1,000 bags to fit and 200 to test, of 50 instances and 30 features; two trials a bag."""
    rng = np.random.default_rng(seed)
    x, (w, gamma) = rng.standard_normal((1200, 50, 30)), rng.standard_normal((2, 30))
    scores = x @ gamma
    weights = special.softmax(scores * np.sqrt(0.8) / scores.std(), axis=1)
    s = (weights * (x @ w)).sum(axis=1)
    s = (s - s.mean()) * np.sqrt(0.5) / s.std() - 1
    y, bags = rng.binomial(2, special.expit(s)).repeat(50), np.arange(1200).repeat(50)
    rows = np.column_stack([np.ones(len(y)), x.reshape(len(y), -1)])
    (train, test), found = np.split(np.arange(len(y)), [50_000]), {}
    for name, rule in (("means", Geometric()), ("attention", Attention())):
        start = time.process_time()
        model = MILogit(y[train], rows[train], bags[train], trials=2, pooling=rule)
        res = model.fit_regularized("cv", 0, n_alphas=15 if name == "means" else 50, progress=False)
        found["CPU seconds"] = time.process_time() - start
        predicted = res.predict(rows[test], bags=bags[test], which="linear")
        found[f"Correlation, {name}"] = stats.spearmanr(predicted, s[1000:]).statistic
    true, fitted = weights[1000:].ravel(), res.instances(rows[test], bags=bags[test])["weight"]
    return found | {"AUC of the weights": roc_auc_score(true > np.quantile(true, 0.9), fitted)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=400)
    parser.add_argument("--jobs", type=int, default=-1)
    parser.add_argument("--only", default="", help="run the cells whose names match this pattern")
    options = parser.parse_args()
    run = Parallel(options.jobs, "multiprocessing")
    columns = [
        f"{what} {block}"
        for what in ("False", "Covered", "Power")
        for block in ("slopes", "attention")
    ]
    columns += ["False, Wald", "Failed fits"]
    print("| Cell |", " | ".join(columns), "|")
    for cell in (cell for cell in CELLS if re.search(options.only, str(cell))):
        rates = pd.DataFrame(
            run(delayed(one_set)(cell, seed) for seed in range(options.sets))
        ).mean()
        cells = (f"{100 * rates[name]:.1f}" if name in rates else "" for name in columns)
        print(f"| {cell} |", " | ".join(cells), "|", flush=True)
    if re.search(options.only, "mixmil"):
        print(pd.DataFrame(run(map(delayed(mixmil), range(10)))).agg(["mean", "sem"]).T.round(3))


if __name__ == "__main__":
    main()
