"""Crossed random intercepts: time beside glmer, growth with the data, and coverage.

Usage: python benchmarks/crossed.py [glmer] [scaling] [coverage] [--sets 120] [--jobs 2]

glmer     Chicago's pools under the cloglog link, which both programs have. It needs MILR_STATS_DATA
          and an Rscript with lme4, on the PATH or as --rscript.
scaling   Simulated seasons of Chicago's size, and with ten times the pools.
coverage  Of 95% intervals, in percent, in seasons with few positive pools. "wet" varies between
          traps, "rain" between weeks and "heat" between pools. A fit that did not converge is
          counted apart. One that warned of Laplace's approximation is included.

Times are processor seconds. Run them on an idle machine, with one BLAS thread.
"""

import argparse
import os
import subprocess
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit, roots_hermitenorm
from statsmodels.genmod import families

from milr_stats import MIGLM, MILogit, NoisyOr

POOLS = {"bags": None, "counts": "size", "pooling": NoisyOr()}
SLOPES = pd.Series({"wet": 0.5, "rain": 0.3, "heat": 0.3})
FORMULA = "result ~ wet + rain + heat + (1 | trap) + (1 | week)"
CHICAGO = ["(1 | trap) + (1 | week)", "factor(year) + (1 | trap) + (1 | year:week)"]
GLMER = """
given <- commandArgs(TRUE)
suppressMessages(library(lme4))
pools <- transform(read.csv(given[1]), year = factor(year), week = factor(week))
formula <- as.formula(paste("result ~ offset(log(size)) +", given[2]))
taken <- system.time(fit <- glmer(formula, pools, binomial("cloglog")))
cat(taken[["user.self"]] + taken[["sys.self"]], format(logLik(fit)[1], digits = 10))
"""


class Season(NamedTuple):
    """Each trap has so many `pools` a week, of 1 to 50. `sds` are the traps' and the weeks'."""

    traps: int
    weeks: int
    pools: int
    intercept: float
    sds: tuple[float, float] = (0.7, 1.0)

    def simulate(self, seed):
        rng, n_pools = np.random.default_rng(seed), self.traps * self.weeks * self.pools
        trap, week = np.divmod(np.arange(n_pools) // self.pools, self.weeks)
        data = pd.DataFrame({"trap": trap, "week": week, "wet": trap % 2})
        data["rain"], data["heat"] = rng.normal(size=self.weeks)[week], rng.normal(size=n_pools)
        data["size"] = rng.integers(1, 51, n_pools)
        effects = rng.normal(0, self.sds[0], self.traps)[trap]
        effects += rng.normal(0, self.sds[1], self.weeks)[week]
        return data.assign(
            result=rng.binomial(data["size"], expit(self.logits(data) + effects)) > 0
        )

    def logits(self, data):
        return self.intercept + data[SLOPES.index].to_numpy() @ SLOPES.to_numpy()

    def prevalence(self, data):
        """Return the mean over the population of traps and weeks."""
        nodes, weights = roots_hermitenorm(60)
        risks = expit(np.add.outer(np.hypot(*self.sds) * nodes, self.logits(data)))
        return np.average(weights @ risks / weights.sum(), weights=data["size"])


FEW_POSITIVES = [
    Season(20, 12, 1, -7.2),
    Season(60, 12, 1, -7.2),
    Season(60, 12, 1, -7.6, (1.5, 1.0)),
    Season(60, 12, 1, -9.0, (2.5, 1.0)),
]


def fitted(data):
    return MILogit.from_formula(FORMULA, data, **POOLS).fit()


def timed(work, repeats=3):
    """Return the median time and the last result."""
    times = []
    for _ in range(repeats):
        start = time.process_time()
        found = work()
        times.append(time.process_time() - start)
    return np.median(times), found


def print_table(rows):
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    for line in lines:
        print("|", " | ".join(str(cell).replace("|", r"\|") for cell in line), "|")
    print(flush=True)


def chicago():
    path = Path(os.environ["MILR_STATS_DATA"]) / "studies" / "chicago_mosquitoes.csv.gz"
    sheet = pd.read_csv(path, parse_dates=["Date"])
    pools = sheet.rename(columns={"Trap": "trap", "NumMosquitos": "size", "WnvPresent": "result"})
    return pools.assign(year=sheet["Date"].dt.year, week=sheet["Date"].dt.isocalendar().week)


def beside_glmer(options):
    pools, rows, family = chicago(), [], families.Binomial(families.links.CLogLog())

    def fit(terms):
        return MIGLM.from_formula(f"result ~ {terms}", pools, family=family, **POOLS).fit()

    with tempfile.TemporaryDirectory() as folder:
        pools.to_csv(sheet := Path(folder) / "pools.csv")
        (script := Path(folder) / "fit.R").write_text(GLMER)
        for in_r in CHICAGO:
            call, terms = [options.rscript, script, sheet, in_r], in_r.replace("factor", "C")
            theirs, llf = map(float, subprocess.check_output(call, text=True).split())
            ours, res = timed(partial(fit, terms))
            rows.append(
                {
                    "Terms": f"`{terms}`",
                    "`fit`": f"{ours:.2f} s",
                    "`glmer`": f"{theirs:.2f} s",
                    "Ratio": f"{ours / theirs:.2f}",
                    "First `summary`": f"{timed(res.summary, 1)[0]:.2f} s",
                    "Difference in `llf`": f"{res.llf - llf:.0e}",
                }
            )
    print_table(rows)


def scaling(options):
    rows, base = [], None
    for shape in [(130, 20, 4), (130, 20, 40), (1300, 20, 4), (130, 200, 4), (412, 63, 4)]:
        data = Season(*shape, -6.5).simulate(0)
        taken, _ = timed(partial(fitted, data), 1 if base else 3)
        base = base or taken
        counts = {"Pools": f"{len(data):,}", "Traps": shape[0], "Weeks": shape[1]}
        rows.append(counts | {"`fit`": f"{taken:.2f} s", "Ratio": f"{taken / base:.1f}"})
    print_table(rows)


def trial(season, seed):
    data = season.simulate(seed)
    found = {"positives": data["result"].sum(), "failed": 1}
    if not found["positives"]:
        return found
    with warnings.catch_warnings(record=True, action="always") as caught:
        res = fitted(data)
        if not res.converged:
            return found
        ends = res.conf_int()
        ends.loc["prevalence"] = res.prevalence()[["ci_lower", "ci_upper"]].to_numpy()
    warned = any("Laplace" in str(one.message) for one in caught)
    truth = {**SLOPES, "sd(trap)": season.sds[0], "sd(week)": season.sds[1]}
    truth["prevalence"] = season.prevalence(data)
    covered = {name: ends.loc[name, 0] <= at <= ends.loc[name, 1] for name, at in truth.items()}
    return found | {"failed": 0, "warned": warned} | covered


def coverage(options):
    rows = []
    with ProcessPoolExecutor(options.jobs) as workers:
        for season in FEW_POSITIVES:
            found = pd.DataFrame(workers.map(partial(trial, season), range(options.sets)))
            cell = {
                "Traps × weeks": f"{season.traps} × {season.weeks}",
                "Deviations": "{:g}, {:g}".format(*season.sds),
                "Median positives": f"{found.pop('positives').median():.0f}",
                "Not converged": found.pop("failed").sum(),
            }
            shares = found.astype(float).mean()
            rows.append(cell | {name: f"{100 * share:.0f}" for name, share in shares.items()})
    print_table(rows)


STUDIES = {"glmer": beside_glmer, "scaling": scaling, "coverage": coverage}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("studies", nargs="*", help=", ".join(STUDIES))
    parser.add_argument("--sets", type=int, default=120)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--rscript", default="Rscript")
    options = parser.parse_args()
    for name in options.studies or STUDIES:
        STUDIES[name](options)
