"""Time and memory against other tools. Run it on an idle machine.

Usage: python benchmarks/speed.py [--only CASE ...] [--repeats 5] [--seconds 6]

The two sides of a ratio take turns, with default settings. Each builds its model and, where it
has any, its standard errors. The figures are medians; a case is not repeated once it has taken
--seconds. The default cases take under five minutes, and --only offers further ones.
"""

import argparse
import re
import tempfile
import time
import tracemalloc
import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
import retests
import statsmodels.api as sm
import statsmodels.formula.api as smf
import villages
import weka
from scipy import sparse
from scipy.special import expit, log_expit
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedGroupKFold
from sklearn.preprocessing import scale
from slides import N_TILES, WIDTH, factor_slides, slides
from statsmodels.base.model import GenericLikelihoodModel
from statsmodels.miscmodels.ordinal_model import OrderedModel

from milr_stats import (
    MIGLM,
    Aggregate,
    Attention,
    MILogit,
    MIMNLogit,
    MIOrderedModel,
    MIPHReg,
    NoisyOr,
    datasets,
    io,
    pooled_prevalence,
)
from milr_stats.sklearn import MILClassifier

SLOPES = np.resize([0.6, -0.4, 0.2, 0.0], 20)
TRUTH = np.r_[-2.5, SLOPES]
FIVE_CLASSES = np.vstack([[-2.0] * 4, np.random.default_rng(0).normal(0, 0.4, (10, 4))])


def arrays(n_bags, truth=TRUTH, bag_size=10, **options):
    data = datasets.make_bags(n_bags, truth, bag_size=bag_size, **options)
    exog = np.ascontiguousarray(sm.add_constant(data.iloc[:, 2:].to_numpy()))
    return data["label"].to_numpy(), exog, data["bag"].to_numpy()


def seconds(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


class Repeats(NamedTuple):
    most: int
    seconds: float

    def median(self, timed):
        started, times = time.perf_counter(), [timed()]
        while len(times) < self.most and time.perf_counter() - started < self.seconds:
            times.append(timed())
        return np.median(times, axis=0)


ONCE = Repeats(1, 0)


def race(ours, theirs, repeats):
    mine, other = repeats.median(lambda: (seconds(ours), seconds(theirs)))
    return f"{mine:.3g} s", f"{other:.3g} s", f"{mine / other:.2g}×"


def alone(work, repeats):
    return f"{repeats.median(lambda: seconds(work)):.3g} s", "", ""


def fitting(kind, *data, **options):
    return lambda: kind(*data, **options).fit(disp=False).bse


def peak_bytes(work):
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def logit(repeats):
    endog, exog, bags = arrays(100_000)
    return race(fitting(MILogit, endog, exog, bags), fitting(sm.Logit, endog, exog), repeats)


def formula(repeats):
    data = datasets.make_bags(100_000, TRUTH, bag_size=10).sample(frac=1, random_state=0)
    data["bag"] = "bag " + data["bag"].astype(str)
    data["site"] = np.random.default_rng(0).choice(["north", "south", "east", "west"], len(data))
    text = "label ~ " + " + ".join(data.columns[2:])
    ours = fitting(MILogit.from_formula, text, data, bags="bag")
    return race(ours, fitting(smf.logit, text, data), repeats)


def weka_milr(repeats):
    if not weka.AVAILABLE:
        return "", "Weka is not installed", ""
    endog, exog, ids = arrays(10_000, np.r_[-3.5, SLOPES], pooling=NoisyOr())
    bags, labels = np.split(exog[:, 1:], 10_000), endog[::10]
    ours, printed = fitting(MILogit, endog, exog, ids, pooling=NoisyOr()), []

    def both():
        printed.append(weka.run("MILR", (bags, labels), (bags[:2], labels[:2]), [], 3600))
        return seconds(ours), float(re.search(r"build model: ([\d.]+)", printed[-1])[1])

    mine, other = repeats.median(both)
    table = printed[-1].partition("Coefficients")[2].partition("Odds Ratios")[0]
    *slopes, intercept = (float(line.split()[-1]) for line in table.strip().splitlines()[2:])
    model = MILogit(endog, exog, ids, pooling=NoisyOr())
    lead = model.fit().llf - model.loglike([intercept, *slopes])
    return f"{mine:.3g} s", f"{other:.3g} s", f"{other / mine:.0f}× faster; llf {lead:+.1e}"


class Bare(GenericLikelihoodModel):
    """What a user would write: the log-likelihood alone, for bags of ten."""

    def loglikeobs(self, params):
        logits = 5 * (self.exog @ params).reshape(-1, 10)
        top = logits.max(axis=1)
        pooled = (top + np.log(np.exp(logits - top[:, None]).sum(axis=1))) / 5
        return log_expit((2 * self.endog[::10] - 1) * pooled)


def bare(repeats):
    endog, exog, bags = arrays(10_000)
    ours = fitting(MILogit, endog, exog, bags, pooling=Aggregate())
    mine, other, _ = race(ours, lambda: Bare(endog, exog).fit(method="bfgs", disp=0).bse, repeats)
    return mine, other, f"{float(other[:-2]) / float(mine[:-2]):.0f}× faster"


def bootstrap(repeats):
    endog, exog, bags = arrays(300, (-2.5, 1.5, -1, 0.5, 0), (2, 12))
    res, plain = MILogit(endog, exog, bags).fit(), fitting(sm.Logit, endog, exog)
    return race(lambda: res.bootstrap(200), lambda: [plain() for _ in range(200)], repeats)


def multinomial(repeats):
    endog, exog, bags = arrays(50_000, FIVE_CLASSES)
    ours = fitting(MIMNLogit, endog, exog, bags, baseline=0)
    return race(ours, fitting(sm.MNLogit, endog, exog), repeats)


def single_rows(repeats):
    endog, exog, _ = arrays(200_000, FIVE_CLASSES, 1)
    return race(
        fitting(MIMNLogit, endog, exog, baseline=0), fitting(sm.MNLogit, endog, exog), repeats
    )


def lasso(_):
    """One run: scikit-learn's side is slow. It gets our folds' kind, and our range of penalties."""
    musk = datasets.load_musk2()
    rows, labels, bags = scale(musk.iloc[:, 2:]), musk["label"], musk["bag"]
    found = {}

    def ours():
        model = MILogit(labels.to_numpy(), sm.add_constant(rows), bags.to_numpy())
        found["alphas"] = model.fit_regularized(progress=False).path.index.to_numpy()

    def theirs():
        folds = list(StratifiedGroupKFold(10).split(rows, labels, bags))
        costs = 1 / (found["alphas"] * len(rows))
        LogisticRegressionCV(Cs=costs, cv=folds, l1_ratios=[1], solver="liblinear").fit(
            rows, labels
        )

    return race(ours, theirs, ONCE)


def more_rows(repeats):
    return race(fitting(MILogit, *arrays(1_000_000)), fitting(MILogit, *arrays(100_000)), repeats)


def one_huge_bag(repeats):
    endog, exog, bags = arrays(200_000)
    merged = np.maximum(bags, 99_999)
    huge = fitting(MILogit, np.where(merged == 99_999, 1, endog), exog, merged)
    return race(huge, fitting(MILogit, endog, exog, bags), repeats)


def memory(_):
    endog, exog, bags = arrays(100_000)
    peak = peak_bytes(fitting(MILogit, endog, exog, bags))
    return f"{peak / 1e6:.0f} MB", f"{exog.nbytes / 1e6:.0f} MB", f"{peak / exog.nbytes:.2g}×"


def sparse_ridge(_):
    rng, n_rows, width = np.random.default_rng(0), 1_000_000, 50_000
    columns = np.sort(rng.integers(1, width, (n_rows, 20), dtype=np.int32))
    values = rng.standard_normal(columns.shape)
    columns[:, 0], values[:, 0] = 0, 1
    starts = np.arange(0, values.size + 1, 20, dtype=np.int32)
    exog = sparse.csr_array((values.ravel(), columns.ravel(), starts), (n_rows, width))
    exog.sum_duplicates()
    logits = (exog @ np.r_[-2, rng.normal(0, 0.3, width - 1)]).reshape(-1, 10)
    labels = (rng.random(len(logits)) < expit(logits.max(axis=1))).repeat(10)

    def work():
        assert MILogit(labels, exog, np.arange(n_rows) // 10).fit_regularized(0.1, 0).converged

    started = time.perf_counter()
    peak = exog.data.nbytes + exog.indices.nbytes + peak_bytes(work)
    return f"{peak / 1e9:.2f} GB with the design; {time.perf_counter() - started:.0f} s", "", ""


def classifier(_):
    bags, labels = io.to_bags(datasets.load_musk2())
    return alone(lambda: MILClassifier(progress=False).fit(bags, labels), ONCE)


def with_retests(protocol, n_people):
    data, options = protocol(n_people, (-3.5, 0.9, 0.6, 0))
    return fitting(MILogit.from_formula, "label ~ x1 + x2 + x3", data, **options)


def plates(repeats):
    return race(with_retests(retests.plates, 9600), with_retests(retests.plates, 960), repeats)


def dorfman(repeats):
    work = with_retests(retests.dorfman, 100_000)
    return alone(work, repeats)


def strata(repeats):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"trap": np.arange(100_000) // 10, "size": rng.integers(1, 51, 100_000)})
    data["result"] = rng.binomial(data["size"], 0.003) > 0

    def work():
        pooled_prevalence(data, "result", "size", by="trap")

    return alone(work, repeats)


def to_summary(repeats, truth=TRUTH):
    endog, exog, bags = arrays(100_000, truth)
    features, peer = exog[:, 1:].copy(), LogisticRegression(C=np.inf, tol=1e-8)

    def ours():
        return str(MILogit(endog, exog, bags).fit().summary())

    return race(ours, lambda: peer.fit(features, endog), repeats)


def random_slopes(repeats):
    return to_summary(repeats, np.r_[-2.5, np.random.default_rng(0).normal(0, 1 / 3, 20)])


def ridge_of(rows, labels, alpha=0.01, pooling=None):
    endog, bags = labels.repeat(N_TILES), np.arange(len(rows)) // N_TILES

    def work():
        model = MILogit(endog, rows, bags, pooling=pooling or Aggregate())
        assert model.fit_regularized(alpha, 0, progress=False).converged

    return work


def peer_of(rows, labels, **options):
    features, endog = rows[:, 1:].copy(), labels.repeat(N_TILES)
    return lambda: LogisticRegression(**options).fit(features, endog)


def slide_ridge(repeats):
    data = slides(100)
    return race(ridge_of(*data), peer_of(*data), repeats)


def factor_ridge(repeats):
    data = factor_slides(100)
    return race(ridge_of(*data, alpha=0.1), peer_of(*data, max_iter=10_000), repeats)


def attention_ridge(repeats):
    data = slides(100)
    return race(ridge_of(*data, pooling=Attention()), ridge_of(*data), repeats)


def factor_attention(repeats):
    data = *factor_slides(100), 0.1
    return race(ridge_of(*data, pooling=Attention()), ridge_of(*data), repeats)


def slide_memory(_):
    rows, labels = slides(100)
    peak = peak_bytes(ridge_of(rows, labels))
    return f"{peak / 1e6:.0f} MB", f"{rows.nbytes / 1e6:.0f} MB", f"{peak / rows.nbytes:.2g}×"


def slide_classifier(_):
    (rows, labels), (new, truth), ours = slides(100), slides(100, 1), MILClassifier(progress=False)
    *times, ratio = race(
        lambda: ours.fit(np.split(rows[:, 1:], 100), labels), peer_of(rows, labels), ONCE
    )
    area = roc_auc_score(truth, ours.decision_function(np.split(new[:, 1:], 100)))
    return *times, f"{ratio}; AUC {area:.2f} on new slides"


def mapped_slides(_):
    """A thousand slides in a file of 3 GB, against a hundred in memory."""
    with tempfile.TemporaryDirectory() as folder:
        path, shape = f"{folder}/slides.npy", (1000 * N_TILES, 1 + WIDTH)
        labels = slides(1000, out=np.lib.format.open_memmap(path, "w+", np.float32, shape))[1]
        work = ridge_of(np.load(path, mmap_mode="r"), labels)
        *times, ratio = race(work, ridge_of(*slides(100)), ONCE)
        return *times, f"{ratio}; {peak_bytes(work) / 1e6:.0f} MB extra"


def measured():
    """Return a million rows without a constant, their bags, and a noisy response on each row."""
    rng = np.random.default_rng(0)
    exog = rng.standard_normal((1_000_000, 20))
    response = (exog @ SLOPES).reshape(-1, 10).max(axis=1) + rng.standard_normal(100_000)
    return response.repeat(10), exog, np.arange(len(exog)) // 10


def glm(repeats):
    endog, exog, bags = measured()
    exog = np.ascontiguousarray(sm.add_constant(exog))
    return race(fitting(MIGLM, endog, exog, bags), fitting(sm.GLM, endog, exog), repeats)


def ordered(_):
    """One run: statsmodels' side is slow. It gets BFGS, as its default stops far from the top."""
    response, exog, bags = measured()
    endog = np.digitize(response, [1.5, 2.5, 3.5])

    def theirs():
        return OrderedModel(endog, exog, distr="logit").fit(method="bfgs", disp=False).bse

    return race(fitting(MIOrderedModel, endog, exog, bags), theirs, ONCE)


def cox(_):
    """One run. Times are whole days, since statsmodels loops over the distinct ones."""
    response, exog, bags = measured()
    rng = np.random.default_rng(1)
    days = np.ceil(3000 * np.exp(-response) * rng.exponential(size=100_000).repeat(10))
    endog, status = np.minimum(days, 1000), 1 * (days <= 1000)
    ours = fitting(MIPHReg, endog, exog, bags, status=status)
    return race(ours, fitting(sm.PHReg, endog, exog, status=status), ONCE)


def cox_summary(repeats, p=5):
    """Two slopes, on 600 bags of 600 instances. Three in ten times are censored."""
    rng = np.random.default_rng(0)
    exog, bags = rng.standard_normal((360_000, 2)), np.arange(360_000) // 600
    times = rng.exponential(np.exp(-(exog @ [1.0, -0.5]).reshape(600, -1).max(axis=1)))
    endog, status = times[bags], (rng.random(600) < 0.7)[bags]

    def work():
        str(MIPHReg(endog, exog, bags, status=status, pooling=Aggregate(p)).fit().summary())

    return alone(work, repeats)


def cox_summary_free_p(repeats):
    return cox_summary(repeats, "estimate")


def random_intercepts(repeats):
    options = {"bags": None, "counts": "size", "pooling": NoisyOr()}
    large, small = (
        fitting(MILogit.from_formula, villages.FORMULA, villages.pools(n), **options)
        for n in (300, 30)
    )
    return race(large, small, repeats)


#: Each case's work, and what it is set against.
CASES = {
    logit: ("`MILogit`, 100,000 bags × 10 instances × 20 features", "`Logit`"),
    formula: ("the same by formula, shuffled", "`smf.logit`"),
    memory: ("its peak extra memory, from arrays", "the design"),
    to_summary: ("the same, to a printed `summary()`", "lbfgs, no penalty"),
    random_slopes: ("that, with slopes from N(0, 1/9)", "lbfgs, no penalty"),
    more_rows: ("10 million rows", "our million"),
    weka_milr: ("`NoisyOr`, 10,000 × 10 × 20", "Weka `MILR`"),
    bootstrap: ("200 bootstrap refits of 300 bags", "200 `Logit` fits"),
    multinomial: ("`MIMNLogit`, 5 classes, 500,000 rows", "`MNLogit`"),
    glm: ("Gaussian `MIGLM`, a million rows", "`GLM`"),
    cox_summary: ("`MIPHReg`, 600 × 600 × 2, to `summary()`", ""),
    plates: ("100 plates of 96 wells with retests", "our 10 plates"),
    random_intercepts: ("two nested random intercepts, 75,000 pools", "our 7,500"),
    classifier: ("`MILClassifier()` on Musk2", ""),
    slide_ridge: ("ridge on 100 slides", "lbfgs"),
    attention_ridge: ("the same under `Attention()`", "our `Aggregate`"),
    factor_ridge: ("ridge on 100 factor slides", "lbfgs, converged"),
    factor_attention: ("the same under `Attention()`", "our `Aggregate`"),
    slide_classifier: ("`MILClassifier()` on 100 slides", "lbfgs"),
}
#: These run only if named. The last five take a minute or more each.
FURTHER_CASES = {
    one_huge_bag: ("one bag of a million instances", "our equal bags"),
    single_rows: ("`MIMNLogit(bags=None)`, 200,000 rows", "`MNLogit`"),
    bare: ("`Aggregate`, 10,000 × 10 × 20", "`GenericLikelihoodModel`"),
    cox_summary_free_p: ("`MIPHReg`, 600 × 600 × 2, with p estimated", ""),
    dorfman: ("100,000 people with Dorfman retests", ""),
    strata: ("`pooled_prevalence`, 10,000 strata", ""),
    slide_memory: ("peak extra memory of a ridge on 100 slides", "the data"),
    lasso: ("lasso on Musk2, 50 alphas × 10 folds", "`LogisticRegressionCV`"),
    sparse_ridge: ("ridge, sparse 1,000,000 × 50,000", ""),
    mapped_slides: ("ridge on 1,000 slides, memory-mapped", "our 100"),
    ordered: ("`MIOrderedModel`, a million rows", "`OrderedModel`, BFGS"),
    cox: ("`MIPHReg`, a million rows", "`PHReg`"),
}


def main() -> None:
    rows = CASES | FURTHER_CASES
    named = {case.__name__: case for case in rows}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=named)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=6)
    options = parser.parse_args()
    repeats = Repeats(options.repeats, options.seconds)
    warnings.simplefilter("ignore", FutureWarning)
    warnings.simplefilter("ignore", ConvergenceWarning)
    print("| Work | Against | Ours | Theirs | Ratio |\n|---|---|---|---|---|")
    for case in map(named.get, options.only) if options.only else CASES:
        print("| " + " | ".join([*rows[case], *case(repeats)]) + " |", flush=True)


if __name__ == "__main__":
    main()
