"""Likelihood-ratio tests that take their p-values from refits to other labels.

The observed statistic goes through the same search as each replicate's. A search that tried harder
on the real labels would find higher maxima there, and so reject too often.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial, reduce

import numpy as np
from statsmodels.tools.sm_exceptions import ConvergenceWarning

from milr_stats._support import Array, Seed, check_count, generator, run_tasks, warn
from milr_stats.fitting.dispersion import at_estimated_scale
from milr_stats.fitting.fit import Fit
from milr_stats.fitting.solvers.newton import Estimate
from milr_stats.fitting.solvers.objective import Constraint, Objective
from milr_stats.fitting.solvers.search import find_maximum
from milr_stats.frames.bags.columns import ASSAY, OF_RESPONSE
from milr_stats.inference.intervals.bootstrap import Resampler, of_labels
from milr_stats.inference.tests.null_model import null_fit
from milr_stats.likelihood.engine.blocks import Block, LocalBlocks
from milr_stats.likelihood.engine.likelihood import Likelihood
from milr_stats.likelihood.engine.threads import serial_blas
from milr_stats.likelihood.families import Outcome

# Bags swap labels within runs of at least this many neighbours in size: enough for the labels to
# mix, and few enough for the sizes to stay close.
_RUN = 10
# Of the rows of all the copies of weighted bags: 80 MB a column.
_MOST_ROWS = 10_000_000
# Statistics this close are equal but for the solver's tolerance.
_TIED = 1e-6
# What a label means nothing without.
_WITH_LABEL = (*OF_RESPONSE, *ASSAY)

#: Takes a likelihood, and a seed for the search, to a test statistic.
Statistic = Callable[[Likelihood, np.random.Generator], float]


@dataclass(frozen=True, eq=False)
class ResampledTest:
    """The outcome of a permutation test or a parametric bootstrap.

    Attributes
    ----------
    name : str
    statistic : float
        Twice the log of the likelihood ratio.
    df : int
        The number of parameters tested.
    pvalue : float
        (1 + replicates that reach `statistic`) / (1 + nrep). A failed refit counts as reaching it.
    replicates : ndarray, shape (nrep,)
        The statistic of each replicate; NaN where the refit failed.
    """

    name: str
    statistic: float
    df: int
    replicates: Array = field(repr=False)

    @property
    def pvalue(self) -> float:
        reached = ~(self.replicates < self.statistic - _TIED)
        return float((1 + reached.sum()) / (1 + len(reached)))

    def __repr__(self) -> str:
        return (
            f"<{self.name}: statistic={self.statistic:.4f}, nrep={len(self.replicates)}, "
            f"pvalue={self.pvalue:.4g}>"
        )


@dataclass(frozen=True)
class Repeats:
    """How many replicates to run, and how."""

    nrep: int
    n_jobs: int | None
    progress: bool | None
    rng: Seed

    def __post_init__(self) -> None:
        check_count("nrep", self.nrep)

    def run(self, statistic: Statistic, resampler: Resampler, title: str) -> Array:
        seeds = generator(self.rng).integers(2**63, size=self.nrep).tolist()
        task = partial(_replicate, statistic, resampler)
        found = run_tasks(task, seeds, n_jobs=self.n_jobs, progress=self.progress, title=title)
        if failed := int(np.isnan(found).sum()):
            warn(
                f"{failed} of {self.nrep} refits failed. They count against the finding, so the "
                "p-value may be too large.",
                ConvergenceWarning,
            )
        return np.array(found)


def _replicate(statistic: Statistic, resampler: Resampler, seed: int) -> float:
    rng = np.random.default_rng(seed)
    return statistic(resampler(rng), rng)


def outcome_to_redraw(fit: Fit, task: str) -> Outcome:
    """Return the outcome of independent bags, or refuse the task."""
    setup = fit.setup
    fit.check(task)
    outcome = setup.outcome(task)
    if (outcome.weights % 1).any():
        raise ValueError(f"{task} needs freq_weights that are whole numbers of bags.")
    return outcome


@serial_blas()
def bootstrap_ratio(fit: Fit, constraint: Constraint, repeats: Repeats) -> ResampledTest:
    """Test a constraint against labels drawn from the fit under it."""
    outcome, likelihood = outcome_to_redraw(fit, "lr_test(nrep=)"), fit.setup.likelihood
    statistic = partial(_constraint_ratio, constraint, fit.mle.n_starts)
    theta = _restricted(constraint, fit.mle.n_starts, likelihood).theta
    truth = at_estimated_scale(likelihood, theta, constraint.free.shape[1])
    return ResampledTest(
        "Bootstrap likelihood-ratio test",
        statistic(likelihood, generator(None)),
        len(constraint.values),
        repeats.run(statistic, of_labels(truth, outcome, theta), "Bootstrap"),
    )


@serial_blas()
def permutation_ratio(fit: Fit, clusters: Array | None, repeats: Repeats) -> ResampledTest:
    """Test all slopes against labels that are permuted among like bags of the same cluster.

    Where the label is the cluster's own, like clusters swap theirs instead.
    """
    setup, task = fit.setup, "permutation_test()"
    outcome, df = outcome_to_redraw(fit, task), len(fit.theta) - setup.n_null_params
    if not setup.has_null_model or not df:
        raise ValueError(f"{task} tests all slopes, so the model needs some, and an intercept.")
    whole, likelihood = Block.of(setup.sample(task)), setup.likelihood
    clusters = np.zeros(whole.layout.n_bags, int) if clusters is None else clusters
    if (outcome.weights != 1).any():
        # A bag of weight k is k bags, whose labels go their own ways.
        if outcome.weights @ whole.layout.sizes > _MOST_ROWS:
            raise ValueError(f"{task} copies weighted bags, and is limited to {_MOST_ROWS:,} rows.")
        copies = np.arange(len(clusters)).repeat(outcome.weights.astype(np.intp))
        whole, clusters = whole.take(copies), clusters[copies]
        whole = replace(whole, outcome=whole.outcome.changed(weights=np.ones(len(copies))))
        blocks = LocalBlocks.split(whole, likelihood.n_logits, likelihood.is_divisible)
        likelihood = likelihood.on(blocks)
    clusters = np.unique(clusters, return_inverse=True)[1]
    if _own_their_labels(clusters, whole.outcome, setup.family.n_classes):
        name, sets = "Permutation test of whole groups", exchangeable_clusters(whole, clusters)
        resampler = partial(permuted_whole, likelihood, whole.outcome, clusters, sets)
    else:
        name, sets = "Permutation test", exchangeable_sets(whole, clusters)
        resampler = partial(permuted, likelihood, whole.outcome, sets)
    if sets.max() + 1 == len(sets):
        raise ValueError(
            "Each bag is alone in its group, so no labels can swap. Give wider groups."
        )
    statistic = partial(_null_ratio, fit.mle.n_starts)
    return ResampledTest(
        name,
        statistic(likelihood, generator(None)),
        df,
        repeats.run(statistic, resampler, "Permutations"),
    )


def _own_their_labels(clusters: Array, outcome: Outcome, n_classes: int) -> bool:
    """Whether each cluster has one label. If they are the classes, a swap only renames them."""
    count = clusters.max() + 1
    cases = _crossed(_crossed(clusters, outcome.labels), outcome.columns.get("status", clusters))
    return bool(n_classes < count < len(clusters) and cases.max() + 1 == count)


def exchangeable_sets(whole: Block, clusters: Array) -> Array:
    """Number the sets of bags whose labels have about the same distribution if no slope acts."""
    sets = _crossed(clusters, whole.outcome.columns.get("strata", 0 * clusters))
    return reduce(_in_runs, _likenesses(whole), sets)


def exchangeable_clusters(whole: Block, clusters: Array) -> Array:
    """Do likewise for clusters, by their bags' means and then by how many bags they have."""
    n_bags = np.bincount(clusters)
    strata = whole.outcome.columns.get("strata", 0 * clusters)
    sets = _crossed(0 * n_bags, np.bincount(clusters, strata) / n_bags)
    means = [(np.bincount(clusters, v) / n_bags).astype(np.float32) for v in _likenesses(whole)]
    return _in_runs(reduce(_in_runs, means, sets), n_bags)


def _likenesses(whole: Block) -> list[Array]:
    """Return what a bag's label may depend on without any slope: assay, offset and size."""
    columns, layout = whole.outcome.columns, whole.layout
    offsets = [] if whole.offset is None else list(layout.mean(whole.offset).astype(np.float32))
    return [*(columns[side] for side in ASSAY if side in columns), *offsets, layout.instances]


def _crossed(codes: Array, values: Array) -> Array:
    """Number the pairs that occur, in order of `codes` and then of `values`."""
    ranks = np.unique(values, return_inverse=True)[1]
    return np.unique(codes.astype(np.int64) * len(values) + ranks, return_inverse=True)[1]


def _in_runs(sets: Array, values: Array) -> Array:
    """Cut each set into runs of `_RUN` or more neighbours in `values`. Ties stay together."""
    cells = _crossed(sets, values)
    owners = np.empty(cells.max() + 1, int)
    owners[cells] = sets
    left, runs, run, held = np.bincount(sets).tolist(), [], 0, 0
    for owner, count in zip(owners.tolist(), np.bincount(cells).tolist(), strict=True):
        runs.append(run)
        held, left[owner] = held + count, left[owner] - count
        if not left[owner] or min(held, left[owner]) >= _RUN:
            run, held = run + 1, 0
    return np.array(runs)[cells]


def permuted(
    likelihood: Likelihood, outcome: Outcome, sets: Array, rng: np.random.Generator
) -> Likelihood:
    """Shuffle labels within sets of bags."""
    return _relabelled(likelihood, outcome, _shuffled(sets, rng))


def permuted_whole(
    likelihood: Likelihood, outcome: Outcome, clusters: Array, sets: Array, rng: np.random.Generator
) -> Likelihood:
    """Shuffle labels within sets of clusters. The bags of one take those of another's in turn."""
    order, n_bags = np.argsort(clusters, kind="stable"), np.bincount(clusters)
    starts, givers = n_bags.cumsum() - n_bags, _shuffled(sets, rng)[clusters]
    turns = np.argsort(order) - starts[clusters]
    return _relabelled(likelihood, outcome, order[starts[givers] + turns % n_bags[givers]])


def _shuffled(sets: Array, rng: np.random.Generator) -> Array:
    donors = np.empty(len(sets), np.intp)
    donors[np.argsort(sets, kind="stable")] = np.lexsort((rng.random(len(sets)), sets))
    return donors


def _relabelled(likelihood: Likelihood, outcome: Outcome, donors: Array) -> Likelihood:
    moved = {n: outcome.columns[n][donors] for n in _WITH_LABEL if n in outcome.columns}
    return likelihood.with_outcome(labels=outcome.labels[donors], **moved)


def _null_ratio(n_starts: int | None, likelihood: Likelihood, rng: np.random.Generator) -> float:
    full = find_maximum(Objective(likelihood), rng, n_starts=n_starts)
    return _twice_gained(likelihood, full, null_fit(likelihood)[1])


def _constraint_ratio(
    constraint: Constraint, n_starts: int | None, likelihood: Likelihood, rng: np.random.Generator
) -> float:
    restricted = _restricted(constraint, n_starts, likelihood)
    full = find_maximum(Objective(likelihood), rng, n_starts=n_starts)
    return _twice_gained(likelihood, full, restricted)


def _restricted(constraint: Constraint, n_starts: int | None, likelihood: Likelihood) -> Estimate:
    # Without a free slope no instance can overtake another, so restarts have nothing to find.
    settled = np.allclose(constraint.free[likelihood.is_slope], 0)
    objective = Objective(likelihood, constraint=constraint)
    return find_maximum(objective, generator(None), n_starts=1 if settled else n_starts)


def _twice_gained(likelihood: Likelihood, full: Estimate, restricted: Estimate) -> float:
    """A fit that separates counts with the height that it reached, which is its supremum."""
    if not np.isfinite([full.value, restricted.value]).all():
        return np.nan
    gain = likelihood.profiled(full.value) - likelihood.profiled(restricted.value)
    return max(2 * float(gain), 0.0)
