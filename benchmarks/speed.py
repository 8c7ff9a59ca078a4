"""Time and memory against other tools. Run it on an idle machine.

Usage: python benchmarks/speed.py [--only CASE ...] [--repeats 5]

The two sides of a ratio take turns, with default settings. Each builds its model and, where it
has any, its standard errors. The figures are medians.
"""

import argparse
import re
import tempfile
import time
import tracemalloc
import warnings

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


def race(ours, theirs, repeats):
    mine, other = np.median([(seconds(ours), seconds(theirs)) for _ in range(repeats)], axis=0)
    return f"{mine:.3g} s", f"{other:.3g} s", f"{mine / other:.2g}×"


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
    ours, times = fitting(MILogit, endog, exog, ids, pooling=NoisyOr()), []
    # In turns, so that a slow spell of the machine falls on both sides.
    for _ in range(repeats):
        printed = weka.run("MILR", (bags, labels), (bags[:2], labels[:2]), [], 3600)
        times.append((seconds(ours), float(re.search(r"build model: ([\d.]+)", printed)[1])))
    mine, other = np.median(times, axis=0)
    table = printed.partition("Coefficients")[2].partition("Odds Ratios")[0]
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
    ours = fitting(MILogit, endog, exog, bags)
    mine, other, _ = race(ours, lambda: Bare(endog, exog).fit(method="bfgs", disp=0).bse, repeats)
    return mine, other, f"{float(other[:-2]) / float(mine[:-2]):.0f}× faster"


def bootstrap(repeats):
    endog, exog, bags = arrays(300, (-2.5, 1.5, -1, 0.5, 0), (2, 12))
    res, plain = MILogit(endog, exog, bags).fit(), fitting(sm.Logit, endog, exog)
    return race(lambda: res.bootstrap(200), lambda: [plain() for _ in range(200)], repeats)


def multinomial(repeats):
    endog, exog, bags = arrays(50_000, FIVE_CLASSES)
    return race(fitting(MIMNLogit, endog, exog, bags), fitting(sm.MNLogit, endog, exog), repeats)


def single_rows(repeats):
    endog, exog, _ = arrays(200_000, FIVE_CLASSES, 1)
    return race(fitting(MIMNLogit, endog, exog), fitting(sm.MNLogit, endog, exog), repeats)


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

    return race(ours, theirs, 1)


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
    return f"{seconds(lambda: MILClassifier().fit(bags, labels)):.0f} s", "", ""


def with_retests(protocol, n_people):
    data, options = protocol(n_people, (-3.5, 0.9, 0.6, 0))
    return fitting(MILogit.from_formula, "label ~ x1 + x2 + x3", data, **options)


def plates(repeats):
    """A hundred plates of 96 wells, against ten."""
    return race(with_retests(retests.plates, 9600), with_retests(retests.plates, 960), repeats)


def dorfman(repeats):
    work = with_retests(retests.dorfman, 100_000)
    return f"{np.median([seconds(work) for _ in range(repeats)]):.3g} s", "", ""


def strata(repeats):
    """A prevalence table of 10,000 strata, each with ten pools of uneven size."""
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"trap": np.arange(100_000) // 10, "size": rng.integers(1, 51, 100_000)})
    data["result"] = rng.binomial(data["size"], 0.003) > 0

    def work():
        pooled_prevalence(data, "result", "size", by="trap")

    return f"{np.median([seconds(work) for _ in range(repeats)]):.3g} s", "", ""


def to_summary(repeats, truth=TRUTH):
    endog, exog, bags = arrays(100_000, truth)
    features, peer = exog[:, 1:].copy(), LogisticRegression(C=np.inf, tol=1e-8)

    def ours():
        return str(MILogit(endog, exog, bags).fit().summary())

    return race(ours, lambda: peer.fit(features, endog), repeats)


def random_slopes(repeats):
    return to_summary(repeats, np.r_[-2.5, np.random.default_rng(0).normal(0, 1 / 3, 20)])


def ridge_of(rows, labels, alpha=0.01, **options):
    endog, bags = labels.repeat(N_TILES), np.arange(len(rows)) // N_TILES

    def work():
        model = MILogit(endog, rows, bags, **options)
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
    """Against the same fit under `Aggregate`."""
    data = slides(100)
    return race(ridge_of(*data, pooling=Attention()), ridge_of(*data), repeats)


def slide_memory(_):
    rows, labels = slides(100)
    peak = peak_bytes(ridge_of(rows, labels))
    return f"{peak / 1e6:.0f} MB", f"{rows.nbytes / 1e6:.0f} MB", f"{peak / rows.nbytes:.2g}×"


def slide_classifier(_):
    (rows, labels), (new, truth), ours = slides(100), slides(100, 1), MILClassifier(progress=False)
    *times, ratio = race(
        lambda: ours.fit(np.split(rows[:, 1:], 100), labels), peer_of(rows, labels), 1
    )
    area = roc_auc_score(truth, ours.decision_function(np.split(new[:, 1:], 100)))
    return *times, f"{ratio}; AUC {area:.2f} on new slides"


def mapped_slides(_):
    """A thousand slides in a file of 3 GB, against a hundred in memory."""
    with tempfile.TemporaryDirectory() as folder:
        path, shape = f"{folder}/slides.npy", (1000 * N_TILES, 1 + WIDTH)
        labels = slides(1000, out=np.lib.format.open_memmap(path, "w+", np.float32, shape))[1]
        work = ridge_of(np.load(path, mmap_mode="r"), labels)
        *times, ratio = race(work, ridge_of(*slides(100)), 1)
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

    return race(fitting(MIOrderedModel, endog, exog, bags), theirs, 1)


def cox(_):
    """One run. Times are whole days, since statsmodels loops over the distinct ones."""
    response, exog, bags = measured()
    rng = np.random.default_rng(1)
    days = np.ceil(3000 * np.exp(-response) * rng.exponential(size=100_000).repeat(10))
    endog, status = np.minimum(days, 1000), 1 * (days <= 1000)
    ours = fitting(MIPHReg, endog, exog, bags, status=status)
    return race(ours, fitting(sm.PHReg, endog, exog, status=status), 1)


def cox_summary(repeats, p=5):
    """Two slopes, on 600 bags of 600 instances. Three in ten times are censored."""
    rng = np.random.default_rng(0)
    exog, bags = rng.standard_normal((360_000, 2)), np.arange(360_000) // 600
    times = rng.exponential(np.exp(-(exog @ [1.0, -0.5]).reshape(600, -1).max(axis=1)))
    endog, status = times[bags], (rng.random(600) < 0.7)[bags]

    def work():
        str(MIPHReg(endog, exog, bags, status=status, pooling=Aggregate(p)).fit().summary())

    return f"{np.median([seconds(work) for _ in range(repeats)]):.3g} s", "", ""


def cox_summary_free_p(repeats):
    return cox_summary(repeats, "estimate")


def random_intercepts(repeats):
    """Two nested levels: 75,000 pools at 3,000 sites, against 7,500 at 300."""
    options = {"bags": None, "counts": "size", "pooling": NoisyOr()}
    large, small = (
        fitting(MILogit.from_formula, villages.FORMULA, villages.pools(n), **options)
        for n in (300, 30)
    )
    return race(large, small, min(repeats, 3))


CASES = [logit, formula, weka_milr, bare, bootstrap, multinomial, single_rows, lasso]
CASES += [more_rows, one_huge_bag, memory, sparse_ridge, classifier]
CASES += [plates, dorfman, strata, random_intercepts]
CASES += [to_summary, random_slopes]
CASES += [slide_ridge, factor_ridge, attention_ridge, slide_memory, slide_classifier, mapped_slides]
CASES += [glm, ordered, cox, cox_summary, cox_summary_free_p]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", help="the names of the cases to run")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    warnings.simplefilter("ignore", FutureWarning)
    warnings.simplefilter("ignore", ConvergenceWarning)
    for case in CASES:
        if not options.only or case.__name__ in options.only:
            print("| " + " | ".join([case.__name__, *case(options.repeats)]) + " |", flush=True)


if __name__ == "__main__":
    main()
