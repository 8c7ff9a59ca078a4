"""Coverage of prevalences, contrasts and the vector index where traps differ; plans against trials.

Usage: python benchmarks/traps.py [survey season hard plans] [--sets 400] [--sd 1] [--pools 10]

A trap's rate is the stratum's times a factor with mean 1: log-normal with `sd` on the log scale, or
gamma with the same variance. Each trap has `pools` pools in a stratum, of 1 to 50. The truth is the
prevalence in the population of traps, which is harder to cover than that of the traps sampled.
Figures are percentages, for 95% intervals. A cell's data sets are the strata of one call.
The estimate and the upper end are medians, as percentages of the truth.

survey  One stratum a set. Contrasts compare surveys of different traps, at two prevalences.
season  Two years and two species, at the same traps with the same factors. The cell's prevalence is
        that of the busiest stratum.
hard    Fixed traps whose catches and risks differ widely. The truth is the prevalence of the catch.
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
    np.kron([0.5, 1], [1, 0.6]),
    pd.MultiIndex.from_product([[1, 2], CATCH.index], names=["year", "species"]),
)
ASSAY = {"sensitivity": 0.9, "specificity": 0.98}
#: Groups of traps, each as (traps, pools at each, pool size, prevalence), and the assay.
HARD = {
    "2 large at 0.15%, 50 small at 2%": ([(2, 20, 50, 0.0015), (50, 1, 5, 0.02)], {}),
    "4 of 36 at 3%": ([(4, 4, 50, 0.03), (32, 4, 50, 0.001)], {}),
    "3 of 30 at 30%": ([(3, 5, 50, 0.3), (27, 5, 50, 0.002)], {}),
    "the same, imperfect assay": ([(3, 5, 50, 0.3), (27, 5, 50, 0.002)], ASSAY),
    "the same, two pools each": ([(3, 2, 50, 0.3), (27, 2, 50, 0.002)], {}),
    "1 of 30 at 30%, two pools each": ([(1, 2, 50, 0.3), (29, 2, 50, 0.002)], {}),
    "all at 0.2%, imperfect assay": ([(30, 5, 50, 0.002)], ASSAY),
    "all at 0.5%, two pools each": ([(30, 2, 50, 0.005)], {}),
    "all at 2%, one pool each": ([(40, 1, 50, 0.02)], {}),
}
PLANS = [
    {"prevalence": 0.002, "size": 25},
    {"prevalence": 0.01, "size": 10, "null": 0.005},
    {"prevalence": 0.02, "size": 50, "null": 0.01},
    {"prevalence": 0.005, "size": 20, **ASSAY},
    {"prevalence": 0.002, "size": 25, "clusters": 10, "sd": 1},
    {"prevalence": 0.02, "size": 25, "null": 0.005, "clusters": 10, "sd": 1},
    {"prevalence": 0.01, "size": 50, "null": 0.005, "clusters": 30, "sd": 1},
    {"prevalence": 0.01, "size": 20, "null": 0.005, "clusters": 100, "sd": 1.5, **ASSAY},
]


@cache
def factors(shape, sd):
    if shape == "gamma":
        return stats.gamma(1 / np.expm1(sd**2), scale=np.expm1(sd**2))
    return stats.lognorm(sd, scale=np.exp(-(sd**2) / 2))


@cache
def quantiles(law):
    return law.ppf((np.arange(100_000) + 0.5) / 100_000)


@cache
def rate_for(prevalence, law):
    """Return the rate at which the mean prevalence over traps is as given."""
    return optimize.brentq(lambda r: -np.expm1(-r * quantiles(law)).mean() - prevalence, 0, 10)


def simulated(truth, law, traps, options, rng):
    """Return a row for each pool of many data sets, which have a stratum for each of `truth`."""
    rates = np.array([rate_for(p, law) for p in truth])
    shape = options.sets, len(truth), traps, options.pools
    at, stratum, trap, _ = np.indices(shape).reshape(4, -1)
    size = rng.integers(1, 51, len(trap))
    load = size * rates[stratum] * law.rvs((options.sets, traps), random_state=rng)[at, trap]
    pcr = rng.exponential(size=len(trap)) < load
    return pd.DataFrame({"set": at, "stratum": stratum, "trap": trap, "size": size, "pcr": pcr})


def tallied(pools, size, risks, assay, rng):
    """Return a tally for each trap of many data sets. `risks` has a row for each set."""
    clean = (1 - risks) ** size
    reads = assay.get("sensitivity", 1) * (1 - clean) + (1 - assay.get("specificity", 1)) * clean
    at, trap = np.indices(risks.shape)
    columns = {"set": at, "trap": trap, "n": pools, "size": size, "pcr": rng.binomial(pools, reads)}
    return pd.DataFrame({k: np.broadcast_to(v, risks.shape).ravel() for k, v in columns.items()})


def by_set(sheet, **options):
    return pooled_prevalence(sheet, "pcr", "size", by="set", **options)


def covered(table, truth):
    if isinstance(truth, pd.Series):
        truth = truth.reindex(table.index.droplevel("set")).to_numpy()
    return 100 * ((table["ci_lower"] <= truth) & (truth <= table["ci_upper"])).mean()


def accuracy(sheet, rates, truth, **options):
    return {
        "plain": covered(by_set(sheet, **options), truth),
        "clustered": covered(rates, truth),
        "estimate": 100 * rates["prevalence"].median() / truth,
        "upper end": 100 * rates["ci_upper"].median() / truth,
    }


def survey(options, rng):
    cells = {}
    for shape, traps in product(SHAPES, TRAPS):
        law = factors(shape, options.sd)
        sheets = {p: simulated([p], law, traps, options, rng) for p in PREVALENCES}
        rates = {p: by_set(sheet, cluster="trap") for p, sheet in sheets.items()}
        for p, q in zip(PREVALENCES, np.roll(PREVALENCES, 1), strict=True):
            both = pd.concat({"p": rates[p], "q": rates[q]}, names=["side"])
            cells[shape, traps, f"{p:.1%}"] = accuracy(sheets[p], rates[p], p) | {
                "difference": covered(prevalence_contrast(both, "side", "q"), p - q),
                "ratio": covered(prevalence_contrast(both, "side", "q", "ratio"), p / q),
            }
    return pd.DataFrame(cells).T.rename_axis(CELL)


def season(options, rng):
    cells = {}
    for shape, traps, p in product(SHAPES, TRAPS, PREVALENCES):
        truth = p * SEASON
        sheet = simulated(truth, factors(shape, options.sd), traps, options, rng)
        rates = pooled_prevalence(sheet, "pcr", "size", by=["set", "stratum"], cluster="trap")
        rates.index = pd.concat(dict.fromkeys(range(options.sets), truth), names=["set"]).index
        index, true_index = vector_index(rates, CATCH), truth.unstack() @ CATCH
        cells[shape, traps, f"{p:.1%}"] = {
            "each stratum": covered(rates, truth),
            "difference": covered(prevalence_contrast(rates, "year"), truth / 2),
            "ratio": covered(prevalence_contrast(rates, "year", kind="ratio"), 2),
            "vector index": covered(index, true_index),
            "its difference": covered(prevalence_contrast(index, "year"), true_index / 2),
            "its ratio": covered(prevalence_contrast(index, "year", kind="ratio"), 2),
        }
    return pd.DataFrame(cells).T.rename_axis(CELL)


def hard(options, rng):
    cells = {}
    for name, (groups, assay) in HARD.items():
        traps, pools, size, risk = map(np.array, zip(*groups, strict=True))
        pools, size, risk = (values.repeat(traps) for values in (pools, size, risk))
        sheet = tallied(pools, size, np.tile(risk, (options.sets, 1)), assay, rng)
        rates = by_set(sheet, n_pools="n", cluster="trap", **assay)
        truth = np.average(risk, weights=pools * size)
        cells[name] = accuracy(sheet, rates, truth, n_pools="n", **assay)
    return pd.DataFrame(cells).T.rename_axis("traps")


def plans(options, rng):
    rows = {}
    for plan in PLANS:
        stated = plan_pools(**plan, power=0.8).iloc[0]
        p, traps = plan["prevalence"], plan.get("clusters", 1)
        assay = {name: plan[name] for name in ASSAY if name in plan}
        risks = np.full((40 * options.sets, 1), p)
        if traps > 1:
            law = factors("log-normal", plan["sd"])
            rates = rate_for(p, law) * law.rvs((8 * options.sets, traps), random_state=rng)
            risks = -np.expm1(-rates)
        sheet = tallied(int(stated["pools"]) // traps, plan["size"], risks, assay, rng)
        found = by_set(sheet, n_pools="n", cluster="trap" if traps > 1 else None, **assay)
        width = (found["ci_upper"] - found["ci_lower"]).mean()
        rows[", ".join(f"{name}={value}" for name, value in plan.items())] = {
            "pools": stated["pools"],
            "power": 100 * stated["power"],
            "simulated": 100 * (found["ci_lower"] > plan.get("null", 0)).mean(),
            "width, % of stated": 100 * width / stated["ci_width"],
        }
    return pd.DataFrame(rows).T.rename_axis("plan")


def markdown(table):
    table = table.round(1).reset_index()
    rows = [table.columns, ["---"] * table.shape[1], *table.itertuples(index=False)]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)


def main() -> None:
    studies = {study.__name__: study for study in (survey, season, hard, plans)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", default=list(studies))
    parser.add_argument("--sets", type=int, default=400)
    parser.add_argument("--sd", type=float, default=1.0)
    parser.add_argument("--pools", type=int, default=10)
    options = parser.parse_args()
    for name in options.studies:
        table = studies[name](options, np.random.default_rng(0))
        print(f"\n{name}\n\n{markdown(table)}", flush=True)
        if name in ("survey", "season"):
            coverage = table.drop(columns=["estimate", "upper end"], errors="ignore")
            print(f"\n{markdown(coverage.agg(['mean', 'min']).rename_axis('cells'))}", flush=True)


if __name__ == "__main__":
    main()
