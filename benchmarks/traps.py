"""Coverage of prevalences, contrasts and the vector index where traps differ; plans against trials.

Usage: python benchmarks/traps.py [survey] [season] [plans] [--sets 300] [--sd 1] [--pools 10]

A trap's rate is the stratum's times a factor with mean 1: log-normal with `sd` on the log scale, or
gamma with the same variance. Each trap has `pools` pools in a stratum, of 1 to 50. The truth is the
mean prevalence over the population of traps. Figures are percentages, for 95% intervals.

survey  One stratum a table. Contrasts compare surveys of different traps, at two prevalences.
season  Two years, two species and three weeks, at the same traps with the same factors. The cell's
        prevalence is that of the busiest stratum. Coverage is counted in the busiest week.
plans   The power that `plan_pools` states, and the share of simulated surveys that succeed.
"""

import argparse
from functools import cache
from itertools import product

import numpy as np
import pandas as pd
from scipy import optimize, stats

from milr_stats import plan_pools, pooled_prevalence, prevalence_contrast, vector_index

SHAPES, TRAPS, PREVALENCES = ["log-normal", "gamma"], [10, 30, 100], [0.001, 0.005, 0.02]
CELL = ["risks", "traps", "prevalence"]
CATCH = pd.Series({"pipiens": 70.0, "tarsalis": 40.0}).rename_axis("species")
SEASON = pd.Series(
    np.kron([0.5, 1], np.kron([1, 0.6], [0.1, 1, 0.4])),
    pd.MultiIndex.from_product([[1, 2], CATCH.index, [1, 2, 3]], names=["year", "species", "week"]),
)
PLANS = [
    {"prevalence": 0.002, "size": 25},
    {"prevalence": 0.01, "size": 10, "null": 0.005},
    {"prevalence": 0.02, "size": 50, "null": 0.01},
    {"prevalence": 0.005, "size": 20, "sensitivity": 0.9, "specificity": 0.98},
    {"prevalence": 0.002, "size": 25, "clusters": 10, "sd": 1},
    {"prevalence": 0.02, "size": 25, "null": 0.005, "clusters": 10, "sd": 1},
    {"prevalence": 0.01, "size": 50, "null": 0.005, "clusters": 30, "sd": 1},
    {
        "prevalence": 0.01,
        "size": 20,
        "null": 0.005,
        "clusters": 100,
        "sd": 1.5,
        "specificity": 0.99,
    },
]


@cache
def factors(shape, sd):
    if shape == "gamma":
        return stats.gamma(1 / np.expm1(sd**2), scale=np.expm1(sd**2))
    return stats.lognorm(sd, scale=np.exp(-(sd**2) / 2))


@cache
def rate_for(prevalence, law):
    """Return the rate at which the mean prevalence over traps is as given."""
    spread = law.ppf((np.arange(200_000) + 0.5) / 200_000)
    return optimize.brentq(lambda rate: -np.expm1(-rate * spread).mean() - prevalence, 0, 10)


def tables(truth, law, traps, options, rng):
    """Return the clustered tables of many data sets, and the plain ones of the same data."""
    rates = np.array([rate_for(p, law) for p in truth])
    stratum, trap, _ = np.indices((len(truth), traps, options.pools)).reshape(3, -1)
    found, sheets = {}, {}
    for at in range(options.sets):
        size = rng.integers(1, 51, len(trap))
        load = size * rates[stratum] * law.rvs(traps, random_state=rng)[trap]
        sheet = {"stratum": stratum, "trap": trap, "size": size}
        sheet = pd.DataFrame(sheet | {"pcr": rng.exponential(size=len(trap)) < load})
        table = pooled_prevalence(sheet, "pcr", "size", by="stratum", cluster="trap")
        found[at], sheets[at] = table.set_axis(truth.index), sheet[stratum == np.argmax(truth)]
    every = pd.concat(sheets, names=["set"]).reset_index("set")
    return pd.concat(found, names=["set"]), pooled_prevalence(every, "pcr", "size", by="set")


def covered(table, truth):
    if isinstance(truth, pd.Series):
        truth = truth.reindex(table.index.droplevel("set")).to_numpy()
    return 100 * ((table["ci_lower"] <= truth) & (truth <= table["ci_upper"])).mean()


def survey(options, rng):
    cells = {}
    for shape, traps in product(SHAPES, TRAPS):
        law = factors(shape, options.sd)
        found = {p: tables(pd.Series([p]), law, traps, options, rng) for p in PREVALENCES}
        for p, q in zip(PREVALENCES, np.roll(PREVALENCES, 1), strict=True):
            rates, plain = found[p]
            both = pd.concat({"p": rates, "q": found[q][0]}, names=["side"]).droplevel(-1)
            cells[shape, traps, p] = {
                "plain": covered(plain, p),
                "clustered": covered(rates, p),
                "difference": covered(prevalence_contrast(both, "side", "q"), p - q),
                "ratio": covered(prevalence_contrast(both, "side", "q", "ratio"), p / q),
                "bias": 100 * (rates["prevalence"].mean() / p - 1),
            }
    return pd.DataFrame(cells).T.rename_axis(CELL)


def season(options, rng):
    cells = {}
    for shape, traps, p in product(SHAPES, TRAPS, PREVALENCES):
        rates, plain = tables(p * SEASON, factors(shape, options.sd), traps, options, rng)
        rates, truth = rates.xs(2, level="week"), p * SEASON.xs(2, level="week")
        cells[shape, traps, p] = {
            "plain": covered(plain, p),
            "clustered": covered(rates, truth),
            "difference": covered(prevalence_contrast(rates, "year"), truth / 2),
            "ratio": covered(prevalence_contrast(rates, "year", kind="ratio"), 2),
            "index": covered(vector_index(rates, CATCH), truth.unstack() @ CATCH),
        }
    return pd.DataFrame(cells).T.rename_axis(CELL)


def plans(options, rng):
    rows = {}
    for plan in PLANS:
        stated = plan_pools(**plan, power=0.8).iloc[0]
        p, size, traps = plan["prevalence"], plan["size"], plan.get("clusters", 1)
        assay = {name: plan.get(name, 1) for name in ("sensitivity", "specificity")}
        rate = np.full((20_000, 1), -np.log1p(-p))
        if traps > 1:
            law = factors("log-normal", plan["sd"])
            rate = rate_for(p, law) * law.rvs((2 * options.sets, traps), random_state=rng)
        clean, each = np.exp(-size * rate), int(stated["pools"]) // traps
        reads = assay["sensitivity"] * (1 - clean) + (1 - assay["specificity"]) * clean
        counts, how = rng.binomial(each, reads), {"size": size, "n_pools": each, **assay}
        if traps > 1:
            sheets = ({"x": row, "trap": range(traps)} for row in counts)
            found = pd.concat(pooled_prevalence(s, "x", cluster="trap", **how) for s in sheets)
        else:
            found = pooled_prevalence({"x": counts[:, 0]}, "x", by=np.arange(len(counts)), **how)
        rows[", ".join(f"{name}={value}" for name, value in plan.items())] = {
            "pools": stated["pools"],
            "power": 100 * stated["power"],
            "simulated": 100 * (found["ci_lower"] > plan.get("null", 0)).mean(),
            "width / stated": 100
            * (found["ci_upper"] - found["ci_lower"]).mean()
            / stated["ci_width"],
        }
    return pd.DataFrame(rows).T


def main() -> None:
    studies = {study.__name__: study for study in (survey, season, plans)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", default=list(studies))
    parser.add_argument("--sets", type=int, default=300)
    parser.add_argument("--sd", type=float, default=1.0)
    parser.add_argument("--pools", type=int, default=10)
    options = parser.parse_args()
    for name in options.studies:
        table = studies[name](options, np.random.default_rng(0))
        print(f"\n{name}\n{table.round(1).to_string()}", flush=True)
        if name != "plans":
            print(table.agg(["mean", "min", "max"]).round(1).to_string(), flush=True)


if __name__ == "__main__":
    main()
