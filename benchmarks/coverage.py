"""The level, coverage and power of the default inference, on a grid of seeded simulations.

Usage: python benchmarks/coverage.py [--sets 400] [--seconds S] [--jobs -1] [--only REGEX] [--list]

Cheap cells run first. Each is kept in benchmarks/results/, so a run can resume, or add data sets;
`--seconds` caps the CPU time of a cell. A whole run writes each cell's rates to docs/coverage.csv,
and prints them by kind of fit. A fit that separates or does not converge stays in, and an interval
that it lacks counts as covering. Cells of public data need MILR_STATS_DATA. To add a cell, add a
line to CELLS.
"""

import argparse
import os
import re
import time
import warnings
import zlib
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import chosen_rule
import dispersion_and_clusters
import numpy as np
import outcomes
import pandas as pd
from joblib import Parallel, delayed
from retests import Retested, dorfman, plates
from scipy import special
from statsmodels.genmod.families import NegativeBinomial, Poisson

from milr_stats import (
    MIGLM,
    Aggregate,
    Attention,
    Geometric,
    Mean,
    MILogit,
    MIMNLogit,
    MIOrderedModel,
    MIPHReg,
    NoisyOr,
    Softmax,
)
from milr_stats.frames.bags.layout import Layout

TABLE = Path(__file__).parents[1] / "docs" / "coverage.csv"
RESULTS = Path(__file__).parent / "results" / "coverage"
DEFAULT_RULE = Aggregate(5)
STANDARD = (1.5, -1.0, 0.5)
#: That of the negative binomial counts.
ALPHA = 0.5
SLOPES = "x|attention"


@dataclass(frozen=True)
class Simulated:
    """Bags whose outcome follows the model that is fitted. Slopes past those given are zero.

    With `clusters`, the bags of a site share half the variance of x1, all of the last covariate,
    and by a copula part of the labels' noise. Each bag on its own still follows the model. With
    a `spread`, they share a random intercept of that deviation in place of the noise.
    """

    bags: int
    size: int | tuple[int, int]
    slopes: tuple[float, ...] = ()
    k: int = 4
    rule: Any = DEFAULT_RULE
    outcome: str = "binary"
    covariates: str = "normal"
    estimate_p: bool = False
    assay: tuple[float, float] | None = None
    clusters: int | None = None
    cov_type: str | None = None
    spread: float | None = None
    #: Whether this cell's rates were looked at while the method was being settled.
    developed: bool = False

    def __str__(self) -> str:
        size = "–".join(map(str, np.atleast_1d(self.size)))
        slopes = f"slopes {', '.join(f'{w:g}' for w in self.slopes)}" if self.slopes else "noise"
        notes = [
            self.outcome != "binary" and self.outcome,
            self.rule != DEFAULT_RULE and repr(self.rule),
            self.estimate_p and "p estimated",
            self.covariates != "normal" and self.covariates,
            self.assay and "assay",
            self.clusters and f"{self.clusters} clusters, {self.cov_type or 'random intercepts'}",
        ]
        return "; ".join([f"{self.bags} × {size} × {self.k}", slopes, *filter(None, notes)])

    @property
    def rows(self) -> float:
        return self.bags * np.mean(self.size)

    def fit(self, rng: np.random.Generator) -> tuple[Any, np.ndarray]:
        """Return a fit of new data, and the true slopes in the order of its table."""
        # A survey samples from a larger population.
        n_bags = self.bags * (2 if self.cov_type == "survey" else 1)
        smallest, largest = np.broadcast_to(self.size, 2)
        layout = Layout(rng.integers(smallest, largest + 1, n_bags))
        site = np.arange(n_bags) % (self.clusters or n_bags)
        x = self._covariates(layout.expand(site), rng)
        truth = np.pad(self.slopes, (0, self.k - len(self.slopes)))[None]
        if self.outcome == "three classes":
            truth = np.vstack([truth, np.roll(truth, 1)])
        rule = Aggregate(self.rule.p, normalize=True) if self.estimate_p else self.rule
        noise = rng.random(n_bags)
        if self.cov_type:
            noise = np.where(rng.random(n_bags) < 0.5, rng.random(n_bags)[site], noise)
        bags = pd.DataFrame({"bag": np.arange(n_bags), "site": site})
        logits = truth @ x.T
        if self.spread:
            logits += layout.expand(rng.normal(0, self.spread, self.clusters)[site])
        kind, keywords = self._respond(bags, _centred(rule, logits, layout), noise, rng)
        options: dict[str, Any] = {}
        if self.cov_type:
            options = {"cov_type": self.cov_type, "cov_kwds": {"groups": "site"}}
        if self.cov_type == "survey":
            # Sampling depends on the label, and in two of five strata it is thinner.
            bags["stratum"] = site % 5
            chance = np.where(bags["y"], 0.9, 0.45) * np.where(bags["stratum"] < 2, 0.5, 1)
            bags["weight"] = np.where(rng.random(n_bags) < chance, 1 / chance, np.nan)
            keywords["sampling_weights"], options["cov_kwds"]["strata"] = "weight", "stratum"
        names = [f"x{at + 1}" for at in range(self.k)]
        data = bags.iloc[layout.expand(np.arange(n_bags))].reset_index(drop=True)
        data = data.join(pd.DataFrame(x, columns=names)).dropna()
        rule = Aggregate("estimate") if self.estimate_p else rule
        model = kind.from_formula(
            f"y ~ {'+'.join(names)}{' + (1 | site)' * bool(self.spread)}",
            data,
            bags="bag",
            pooling=rule,
            **keywords,
        )
        return model.fit(**options), truth.ravel()

    def _covariates(self, site: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        x = rng.standard_normal((len(site), self.k))
        if self.covariates == "correlated":
            x = np.sqrt(0.4) * x + np.sqrt(0.6) * rng.standard_normal((len(x), 1))
        elif self.covariates == "skewed":
            x = (np.exp(x) - np.exp(0.5)) / np.sqrt(np.e * (np.e - 1))
        elif self.covariates == "rare dummies":
            x = 1.0 * (x > special.ndtri(0.97))
        if self.clusters:
            shared = rng.standard_normal((2, self.clusters))[:, site]
            x[:, 0], x[:, -1] = (x[:, 0] + shared[0]) / np.sqrt(2), shared[1]
        return x

    def _respond(
        self, bags: pd.DataFrame, pooled: np.ndarray, noise: np.ndarray, rng: np.random.Generator
    ) -> tuple[Any, dict[str, Any]]:
        """Give the bags their outcome, and return the model with its keywords."""
        s = pooled[0]
        match self.outcome:
            case "binary":
                sensitivity, specificity = self.assay or (1, 1)
                bags["y"] = noise < 1 - specificity + (
                    sensitivity + specificity - 1
                ) * special.expit(s)
                assay = {"sensitivity": sensitivity, "specificity": specificity}
                return MILogit, assay if self.assay else {}
            case "three classes":
                shares = special.softmax(np.vstack([0 * s, pooled]), axis=0)
                bags["y"] = (noise > shares.cumsum(axis=0)[:-1]).sum(axis=0)
                return MIMNLogit, {}
            case "Gaussian":
                bags["y"] = _of_unit_spread(s, special.ndtri(noise))
                return MIGLM, {}
            case "Poisson":
                bags["y"] = rng.poisson(np.exp(s))
                return MIGLM, {"family": Poisson()}
            case "alpha estimated":
                bags["y"] = rng.poisson(np.exp(s + 2) * rng.gamma(1 / ALPHA, ALPHA, len(s)))
                return MIGLM, {"family": NegativeBinomial(alpha=1), "dispersion": "estimate"}
            case "trials":
                bags["n"] = rng.integers(2, 13, len(s))
                bags["y"] = rng.binomial(bags["n"], special.expit(s))
                return MILogit, {"trials": "n"}
            case "variance weights":
                bags["n"] = rng.choice([1, 8], len(s))
                bags["y"] = _of_unit_spread(s, special.ndtri(noise) / np.sqrt(bags["n"].to_numpy()))
                return MIGLM, {"var_weights": "n"}
            case "delayed entry":
                # Bags of higher risk tend to enter later, so ignoring entry would bias the slopes.
                bags["entry"] = rng.exponential(np.exp(s / 2))
                event, censoring = -np.log(noise) / np.exp(s), rng.exponential(3, len(s))
                bags["y"] = bags["entry"] + np.minimum(event, censoring)
                bags["died"] = 1 * (event < censoring)
                return MIPHReg, {"status": "died", "entry": "entry"}
            case "ordered":
                bags["y"] = np.digitize(s + special.logit(noise), [-1.3, -0.3, 0.7])
                return MIOrderedModel, {}
            case "Cox":
                event, censoring = -np.log(noise) / np.exp(s), rng.exponential(3, len(s))
                bags["y"], bags["died"] = np.minimum(event, censoring), 1 * (event < censoring)
                return MIPHReg, {"status": "died"}
        raise ValueError(f"There is no outcome {self.outcome!r}.")


def _of_unit_spread(s: np.ndarray, error: np.ndarray) -> np.ndarray:
    """p acts on η / sd(y), so add as much of the error as makes the sample's sd one."""
    s = s - s.mean()
    return s + error * np.roots([error.var(), 2 * np.mean(s * error), s.var() - 1]).max()


def _centred(rule: Any, logits: np.ndarray, layout: Layout) -> np.ndarray:
    """Pool under the intercept that makes about 43% of binary labels positive."""
    for _ in range(3 if rule.on_probabilities else 1):
        level = rule.values(logits, layout).mean(axis=1)
        size = layout.sizes.mean()
        shift = rule.common_logit(np.array([-0.3]), size) - rule.common_logit(level, size)
        logits = logits + shift[:, None]
    return rule.values(logits, layout)


@dataclass(frozen=True)
class Attended:
    """200 bags of 8, whose weights follow a dummy that marks 30% of the instances.

    A second slope and a second coefficient of attention are zero.
    """

    slope: float
    attention: float
    k = 2
    rows = 1600
    developed = False

    def __str__(self) -> str:
        signal = f"slopes {self.slope:g}; attention {self.attention:g}"
        return f"200 × 8 × 2; {signal if self.slope else 'noise; attention'}"

    def fit(self, rng: np.random.Generator) -> tuple[Any, np.ndarray]:
        data = pd.DataFrame(rng.standard_normal((self.rows, 3)), columns=["x1", "x2", "z2"])
        data = data.assign(bag=data.index // 8, z1=1.0 * (rng.random(self.rows) < 0.3))
        weights = special.softmax(self.attention * data["z1"].to_numpy().reshape(-1, 8), axis=1)
        s = self.slope * (weights * data["x1"].to_numpy().reshape(-1, 8)).sum(axis=1)
        data["y"] = (rng.logistic(size=len(s)) < s).repeat(8)
        rule = Attention("~ z1 + z2")
        model = MILogit.from_formula("y ~ x1 + x2", data, bags="bag", pooling=rule)
        return model.fit(), np.array([self.slope, 0, self.attention, 0])


@dataclass(frozen=True)
class Permuted:
    """A public data set whose bags' labels are shuffled, so that every slope is zero."""

    name: str
    k: int
    developed: bool = False

    def __str__(self) -> str:
        return f"{self.name} × {self.k}; labels permuted"

    @property
    def rows(self) -> float:
        return len(_study(self.name))

    def fit(self, rng: np.random.Generator) -> tuple[Any, np.ndarray]:
        data = _study(self.name)
        labels = rng.permutation(data.groupby("bag")["y"].first())
        formula = "y ~ " + "+".join(f"x{at + 1}" for at in range(self.k))
        data = data.assign(y=labels[data["bag"]])
        model = MILogit.from_formula(formula, data, bags="bag", counts="count")
        return model.fit(), np.zeros(self.k)


@cache
def _study(name: str) -> pd.DataFrame:
    """Return leading components of the sentences, or the commonest types of cell.

    Those are dummies for single cells, and shares for squares of tissue.
    """
    if name == "reviews_sentences":
        data = outcomes.read(name)
        x, bag, label, count = data.filter(regex=r"^pc\d"), data["review"], data["stars"] > 3, 1
    elif name == "breast_imc_cells":
        data = outcomes.read(name)
        common = data["cell_type"].value_counts().index[:10]
        data["cell_type"] = data["cell_type"].where(data["cell_type"].isin(common), 0)
        data = data.value_counts(["patient", "grade", "cell_type"]).reset_index()
        x = pd.get_dummies(data["cell_type"])[common]
        bag, label, count = data["patient"], data["grade"] == 3, data["count"]
    else:
        _, squares, grades, _ = outcomes.grade()
        x = squares[squares.filter(like="share").mean().nlargest(10).index]
        bag, label, count = x.index, grades[x.index].to_numpy() == 3, 1
    x = pd.DataFrame(x.to_numpy(float)).rename(columns=lambda at: f"x{at + 1}")
    return x.assign(bag=pd.factorize(bag)[0], y=label, count=count)


CELLS = [
    Simulated(60, 2),
    Simulated(60, 7),
    Simulated(60, 7, (1.5,), developed=True),
    Simulated(60, 30, k=10, developed=True),
    Simulated(60, 30, (1.5,), k=10, developed=True),
    Simulated(100, (2, 12), STANDARD),
    Simulated(300, 2, (0.3,)),
    Simulated(300, (2, 12), STANDARD),
    Simulated(300, 7),
    Simulated(300, 7, (0.3,), developed=True),
    Simulated(300, 7, (0.6,)),
    Simulated(300, 7, (1,)),
    Simulated(300, 7, k=10, developed=True),
    Simulated(300, 7, (0.6,), k=10, developed=True),
    Simulated(300, 30, developed=True),
    Simulated(300, 30, (0.5,), developed=True),
    Simulated(300, 30, (1,), developed=True),
    Simulated(300, 30, (1.5,)),
    Simulated(1500, 7),
    Simulated(1500, 7, (0.3,)),
    Simulated(1500, (2, 12), STANDARD),
    Simulated(100, 200),
    Simulated(100, 200, (2,)),
    Simulated(60, 1000, k=2),
    Simulated(300, 7, (0.6,), k=20),
    Simulated(80, 7, (8,), k=2),
    Simulated(80, 7, (22,), k=2),
    *(
        Simulated(300, 7, slopes, covariates=kind, developed=(kind == "skewed") != bool(slopes))
        for kind in ("skewed", "correlated")
        for slopes in ((), (0.6, -0.3))
    ),
    Simulated(300, 7, covariates="rare dummies"),
    *(
        Simulated(200, 7, slopes, rule=rule)
        for rule in (Aggregate(50), NoisyOr(), Mean(), Softmax(3), Geometric())
        for slopes in ((), (1,))
    ),
    Simulated(200, 7, (0.5,), rule=NoisyOr(), assay=(0.9, 0.95)),
    *(Simulated(300, 7, slopes, outcome="three classes") for slopes in ((), (0.6,))),
    *(Simulated(300, 2, (1,), k=2, rule=Geometric(), clusters=n, spread=1) for n in (10, 30, 100)),
    *(Simulated(200, 3, (w,), k=2, clusters=10, spread=1) for w in (0.4, 1.5)),
    Simulated(200, 3, k=2, clusters=20, spread=1),
    *(Attended(*signal) for signal in ((0, 0), (2, 0), (0.8, 1), (2, 2), (2, 30))),
    *(Simulated(300, 7, slopes, clusters=60, cov_type="cluster") for slopes in ((), (1,))),
    *(
        Simulated(
            300,
            5,
            (1,),
            clusters=clusters,
            cov_type=cov_type,
            developed=(cov_type, clusters) == ("survey", 10),
        )
        for cov_type in ("CR3", "survey")
        for clusters in (10, 30, 100)
    ),
    *(
        Simulated(
            200,
            7,
            slopes,
            outcome=outcome,
            estimate_p=estimate_p,
            developed=slopes == (0.25,) and not estimate_p,
        )
        for outcome, weak in (("Gaussian", 0.25), ("Poisson", 0.3), ("ordered", 0.5), ("Cox", 0.3))
        for slopes in ((), (weak,), (3 * weak, -2 * weak))
        for estimate_p in (False, True)
    ),
    *(
        Simulated(200, 7, slopes, outcome=outcome)
        for outcome, slope in (
            ("alpha estimated", 0.35),
            ("trials", 0.35),
            ("variance weights", 0.25),
            ("delayed entry", 0.5),
        )
        for slopes in ((), (slope,))
    ),
    *dispersion_and_clusters.CELLS,
    *chosen_rule.CELLS,
    Retested(dorfman, 500),
    Retested(dorfman, 2000, (0.5,)),
    Retested(dorfman, 3000, (1.0, -0.5), estimate_assay=True),
    Retested(plates, 960, (0.5,)),
    Permuted("reviews_sentences", 4),
    Permuted("reviews_sentences", 10),
    Permuted("breast_imc_cells", 4),
    Permuted("breast_imc_cells in squares", 4),
]

#: Percentages. "False" is of the zero slopes, and "covered" of the others.
MEASURES = [
    "False slopes",
    "False, t_test",
    "False, Wald",
    "False, cluster-level",
    "Covered",
    "Covered, Wald",
    "p covered",
    "alpha covered",
    "Power",
    "All slopes rejected",
    "Widened",
    "Rule changed",
]
#: A cell is of the first kind whose pattern its name matches.
KINDS = {
    "real data, labels permuted": "permuted",
    "no rule named": "no rule named",
    "retests": "retests",
    "random intercepts": "random intercepts",
    "clusters and surveys": "clusters",
    "overdispersed": "overdispersed|too small",
    "attention": "attention",
    "p estimated": "p estimated",
    "Cox": "Cox|entry",
    "other outcomes": "Gaussian|Poisson|ordered|classes|alpha est|trials|weights",
    "noisy-or": "NoisyOr",
    "other rules": r"\(",
    "bags of 30 to 1,000": "× (30|200|1000) ×",
    "binary": "",
}
FEWEST_SETS, BATCH = 30, 10


def one_set(cell: Any, seed: int) -> dict[str, float]:
    """Return the measures that apply to this cell, on one data set."""
    start = time.process_time()
    with warnings.catch_warnings(action="ignore"):
        fit, truth = cell.fit(np.random.default_rng([zlib.crc32(str(cell).encode()), seed]))
        tables = {"": fit.tidy(), ", Wald": fit.tidy(method="wald")}
        found = {"All slopes rejected": fit.llr_pvalue < 0.05}
        rows = np.eye(len(tables[""]))[tables[""]["term"].str.match(SLOPES)]
        if (truth == 0).any():
            found["False, t_test"] = np.mean(fit.t_test(rows[truth == 0]).pvalue < 0.05)
    for suffix, table in tables.items():
        slopes = table[table["term"].str.match(SLOPES)]
        missed = ((truth < slopes["ci_lower"]) | (slopes["ci_upper"] < truth)).to_numpy()
        if (truth == 0).any():
            found["False, Wald" if suffix else "False slopes"] = missed[truth == 0].mean()
        if truth.any():
            found["Covered" + suffix] = 1 - missed[truth != 0].mean()
    table = tables[""].drop_duplicates("term").set_index("term")
    if truth.any():
        found["Power"] = table.loc["x1", "pvalue"] < 0.05
    if getattr(cell, "clusters", None):
        found["False, cluster-level"] = table.loc[f"x{cell.k}", "pvalue"] < 0.05
    if isinstance(cell, chosen_rule.Unnamed | Permuted):
        found["Rule changed"] = fit.model.pooling != DEFAULT_RULE
    if getattr(cell, "estimate_p", False) and truth.any():
        low, high = table.loc["p", ["ci_lower", "ci_upper"]]
        found["p covered"] = not (cell.rule.p < low or high < cell.rule.p)
    if "alpha" in table.index:
        low, high = table.loc["alpha", ["ci_lower", "ci_upper"]]
        found["alpha covered"] = not (low > ALPHA or high < ALPHA)
    found |= {"Widened": fit.inference == "widened", "Failed": not fit.converged}
    return found | {"Seconds": time.process_time() - start}


def run(cell: Any, sets: int, seconds: float, jobs: int) -> dict[str, Any]:
    """Return the cell's rates, after running what it lacks of so many data sets or seconds."""
    path = RESULTS / (re.sub(r"[^\w.-]+", "_", str(cell)) + ".csv")
    found = pd.read_csv(path) if path.exists() else pd.DataFrame({"Seconds": []})
    with Parallel(jobs, "multiprocessing") as parallel:
        while len(found) < sets and (len(found) < FEWEST_SETS or found["Seconds"].sum() < seconds):
            seeds = range(len(found), min(len(found) + BATCH, sets))
            more = parallel(delayed(one_set)(cell, seed) for seed in seeds)
            found = pd.concat([found, pd.DataFrame(more, dtype=float)])
            found.to_csv(path, index=False)
    return {
        "Cell": str(cell),
        "Kind": next(kind for kind, pattern in KINDS.items() if re.search(pattern, str(cell))),
        "Developed on": cell.developed,
        "Sets": len(found),
        **{name: 100 * found[name].mean() if name in found else np.nan for name in MEASURES},
        "Failed fits": int(found["Failed"].sum()),
    }


def by_kind(rates: pd.DataFrame) -> None:
    """Print each kind's mean rates over its cells, with the worst cell's in brackets."""
    noise = rates["Covered"].isna()
    rates = rates.assign(**{"False, all slopes": rates["All slopes rejected"].where(noise)})
    worst = {"False slopes": "max", "False, t_test": "max", "False, all slopes": "max"}
    worst |= {"Covered": "min", "False, Wald": "max", "Covered, Wald": "min"}
    print("", line(["Kind of fit", "Cells", *worst]), "|---" * (2 + len(worst)) + "|", sep="\n")
    for kind, own in [*rates.groupby("Kind", sort=False), ("all", rates)]:
        cells = (
            f"{own[name].mean():.1f} ({own[name].agg(how):.0f})" if own[name].count() else ""
            for name, how in worst.items()
        )
        print(line([kind, str(len(own)), *cells]))


def line(cells: Any) -> str:
    return "| " + " | ".join(cells) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=400)
    parser.add_argument("--seconds", type=float, default=np.inf)
    parser.add_argument("--jobs", type=int, default=-1)
    parser.add_argument("--only", default="", help="run the cells whose names match this pattern")
    parser.add_argument("--list", action="store_true", help="print the cells' names and stop")
    options = parser.parse_args()
    cells = [cell for cell in CELLS if re.search(options.only, str(cell))]
    if "MILR_STATS_DATA" not in os.environ:
        cells = [cell for cell in cells if not isinstance(cell, Permuted)]
    if options.list or not cells:
        print(*cells or ["No cell matches."], sep="\n")
        return
    RESULTS.mkdir(parents=True, exist_ok=True)
    rows = {}
    for cell in sorted(cells, key=lambda cell: cell.rows * cell.k):
        rows[cell] = row = run(cell, options.sets, options.seconds, options.jobs)
        shown = (f"{name} {row[name]:.1f}" for name in MEASURES if np.isfinite(row[name]))
        print(f"{cell}, {row['Sets']} sets:", "; ".join(shown), flush=True)
    rates = pd.DataFrame([rows[cell] for cell in cells])
    if len(cells) == len(CELLS):
        rates.round(1).to_csv(TABLE, index=False)
    by_kind(rates)


if __name__ == "__main__":
    main()
