"""Coverage of 95% intervals for the slopes, on seeded simulations.

Usage: python benchmarks/coverage.py [--sets 1000] [--jobs -1] [--only TEXT]

Finished cells are kept in benchmarks/results/, so a run can resume. A fit that separates or does
not converge stays in: its intervals count as they come out, and the table says how many there were.
"""

import argparse
import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy import special

from milr_stats import Aggregate, MILogit, MIMNLogit, NoisyOr
from milr_stats.datasets import make_bags

RESULTS = Path(__file__).parent / "results" / "coverage"
TRUTH = np.array([-2.5, 1.5, -1, 0.5, 0])
THREE_CLASSES = np.column_stack([TRUTH, [-2.5, -1, 0.5, 1.5, 0]])
RULES = {"p = 50": Aggregate(50), "NoisyOr": NoisyOr()}
SETTINGS = ["p = 5", "p = 50", "NoisyOr", "three classes", "clustered"]
BOOTSTRAP_DRAWS = 39

CELLS = [("p = 5", n, "score") for n in (60, 100)]
CELLS += [(setting, n, "wald") for setting in SETTINGS for n in (60, 100, 300, 1500)]
CELLS += [("clustered", n, "t") for n in (60, 100, 300, 1500)]
CELLS += [("p = 5", n, method) for n in (60, 100) for method in ("bootstrap LR", "profile")]


def clustered(n_bags: int, seed: int) -> pd.DataFrame:
    """Bags in sites of five, which share part of x1 and, by a copula, of the labels' noise.

    Each bag on its own still follows the model, so the true coefficients are unchanged.
    """
    data, rng = make_bags(n_bags, TRUTH, rng=seed), np.random.default_rng([2, seed])
    site = np.arange(n_bags) // 5
    data["site"] = site[data["bag"]]
    data["x1"] = (data["x1"] + rng.standard_normal(site[-1] + 1)[data["site"]]) / np.sqrt(2)
    logits = TRUTH[0] + data[["x1", "x2", "x3", "x4"]] @ TRUTH[1:]
    shared = rng.random(n_bags) < 0.7
    noise = np.where(shared, rng.random(site[-1] + 1)[site], rng.random(n_bags))
    labels = noise < special.expit(np.log(np.exp(5 * logits).groupby(data["bag"]).sum()) / 5)
    return data.assign(label=labels.to_numpy()[data["bag"]])


def bootstrap_covers(data: pd.DataFrame, llf: float, column: int, rng: np.random.Generator) -> bool:
    """Test the true value by a parametric bootstrap of the likelihood ratio.

    The interval that inverts this test covers exactly when it does not reject.
    """
    exog = np.column_stack([np.ones(len(data)), data.iloc[:, 2:]])
    bags, offset = data["bag"].to_numpy(), TRUTH[column] * exog[:, column]

    def restricted(labels: np.ndarray, start: pd.Series | None = None):
        return MILogit(labels, np.delete(exog, column, 1), bags, offset=offset).fit(start)

    null = restricted(data["label"].to_numpy())
    fitted, start = (
        null.predict().to_numpy(),
        np.insert(null.params.to_numpy(), column, TRUTH[column]),
    )
    # A Monte Carlo test at level 2 / 40 can stop once two draws are as extreme as the data.
    as_extreme = 0
    for _ in range(BOOTSTRAP_DRAWS):
        labels = (rng.random(len(fitted)) < fitted)[bags]
        small = restricted(labels, null.params.to_numpy())
        as_extreme += MILogit(labels, exog, bags).fit(start).llf - small.llf >= llf - null.llf
        if as_extreme == 2:
            return True
    return False


def one_set(setting: str, n_bags: int, method: str, seed: int) -> tuple[float, bool, float]:
    """Return the share of slopes that are covered, whether the fit failed, and the median width."""
    rule = RULES.get(setting, Aggregate(5))
    kind, truth = (MIMNLogit, THREE_CLASSES) if setting == "three classes" else (MILogit, TRUTH)
    options = {}
    if setting == "clustered":
        data, options = (
            clustered(n_bags, seed),
            {"cov_type": "cluster", "cov_kwds": {"groups": "site"}},
        )
    else:
        data = make_bags(n_bags, truth, pooling=rule, rng=seed)
    with warnings.catch_warnings(action="ignore"):
        model = kind.from_formula("label ~ x1 + x2 + x3 + x4", data, bags="bag", pooling=rule)
        fit = model.fit(use_t=method == "t", **options)
        # The two slowest methods take one slope in each data set, in turn.
        if method == "bootstrap LR":
            covers = bootstrap_covers(data, fit.llf, 1 + seed % 4, np.random.default_rng([3, seed]))
            return float(covers), not fit.converged, np.nan
        slopes = [name for name in fit.cov_params().index if name.startswith("x")]
        chosen = [seed % 4] if method == "profile" else range(len(slopes))
        how = "wald" if method == "t" else method
        low, high = fit.conf_int(method=how, cols=[slopes[at] for at in chosen]).to_numpy().T
    true = truth[1:].ravel(order="F")[chosen]
    return np.mean((low <= true) & (true <= high)), not fit.converged, np.median(high - low)


def cell(setting: str, n_bags: int, method: str, sets: int, jobs: int) -> dict:
    path = RESULTS / f"{setting} {n_bags} {method} {sets}.json".replace(" ", "_")
    if not path.exists():
        found = Parallel(jobs)(delayed(one_set)(setting, n_bags, method, s) for s in range(sets))
        shares, failed, widths = np.array(found).T
        error = shares.std(ddof=1) / sets**0.5
        row = {
            "Setting": setting,
            "Bags": n_bags,
            "Interval": method,
            "Coverage, %": f"{100 * shares.mean():.1f} ± {100 * error:.1f}",
            "Median width": f"{np.median(widths):.2f}".replace("nan", ""),
            "Failed fits": int(failed.sum()),
        }
        path.write_text(json.dumps(row))
    return json.loads(path.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=1000)
    parser.add_argument("--jobs", type=int, default=-1)
    parser.add_argument("--only", default="", help="run the cells whose description has this text")
    options = parser.parse_args()
    RESULTS.mkdir(parents=True, exist_ok=True)
    for spec in CELLS:
        if options.only in " ".join(map(str, spec)):
            row = cell(*spec, options.sets, options.jobs)
            print("| " + " | ".join(map(str, row.values())) + " |", flush=True)


if __name__ == "__main__":
    main()
