"""The bootstrap. A replicate changes the bags' weights or labels, and shares the rows."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from milr_stats._support import Array, check_choice, check_level, run_tasks
from milr_stats.fitting.covariance import check_one_way
from milr_stats.fitting.fit import Fit
from milr_stats.fitting.setup import clusters_of
from milr_stats.fitting.solvers.maximum import checked_for_runaway
from milr_stats.fitting.solvers.newton import newton
from milr_stats.fitting.solvers.objective import Objective
from milr_stats.fitting.solvers.search import restart
from milr_stats.fitting.survey import SurveyDesign
from milr_stats.likelihood.engine.blocks import Block
from milr_stats.likelihood.engine.likelihood import Likelihood
from milr_stats.likelihood.engine.threads import serial_blas
from milr_stats.likelihood.families.outcome import Outcome

_MOST_COPIES = 10_000_000

#: Draws one replicate's likelihood.
Resampler = Callable[[np.random.Generator], Likelihood]


@dataclass(frozen=True, eq=False, repr=False)
class BootstrapResults:
    """Estimates from bootstrap replicates.

    Attributes
    ----------
    params : DataFrame, shape (nrep, n_params)
        A row for each replicate; NaN where the refit failed.
    kind : str
        What was resampled.
    n_failed : int
        Refits that separated or did not converge. The statistics leave them out.
    bse : Series
        The standard deviation of each parameter over the replicates.
    """

    params: pd.DataFrame
    kind: str

    @property
    def n_failed(self) -> int:
        return int(self.params.isna().any(axis=1).sum())

    @property
    def bse(self) -> pd.Series:
        return self.params.std()

    def cov_params(self) -> pd.DataFrame:
        """Return the covariance of the parameters over the replicates."""
        return self.params.cov()

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return percentile intervals of level 1 − `alpha`, shape (n_params, 2)."""
        check_level(alpha)
        return self.params.quantile([alpha / 2, 1 - alpha / 2]).reset_index(drop=True).T

    def __repr__(self) -> str:
        return f"<Bootstrap ({self.kind}): {len(self.params)} replicates, {self.n_failed} failed>"


def resampler_of(fit: Fit, kind: str | None, groups: Any) -> tuple[str, Resampler]:
    """Return the kind of bootstrap that the caller's options mean, and how it draws."""
    setup, design = fit.setup, fit.mle.design
    weights, likelihood = setup.sample("The bootstrap").weights, fit.likelihood
    clusters = fit.mle.clusters if groups is None else clusters_of(setup, groups)
    if groups is None and kind in (None, "clusters"):
        check_one_way(fit.mle, "The bootstrap", "Name one of them as groups=.")
    kind = kind or ("bags" if clusters is None else "clusters")
    check_choice("kind", kind, ("bags", "clusters", "parametric"))
    if (kind == "clusters" and clusters is None) or (kind != "clusters" and groups is not None):
        raise ValueError("kind='clusters' and groups= go together; give both or neither.")
    if kind == "parametric":
        fit.check("A parametric bootstrap")
        return kind, of_labels(likelihood, setup.outcome("The bootstrap"), fit.theta)
    if design is not None:
        if groups is not None or kind == "bags":
            design = design.regrouped(setup, groups)
        return kind, of_design(likelihood, weights, design)
    if (whole := clusters if kind == "clusters" else likelihood.unit.codes) is not None:
        return kind, of_clusters(likelihood, weights, whole)
    if setup.is_survey:
        return kind, of_design(likelihood, weights, SurveyDesign.of(setup, None, None))
    return kind, of_bags(likelihood, weights)


def of_bags(likelihood: Likelihood, weights: Array) -> Resampler:
    total = int(_counts(weights).sum())
    return lambda rng: likelihood.with_outcome(
        weights=rng.multinomial(total, weights / total).astype(float)
    )


def of_clusters(likelihood: Likelihood, weights: Array, clusters: Array) -> Resampler:
    live = np.bincount(clusters, weights) > 0

    def draw(rng: np.random.Generator) -> Likelihood:
        return likelihood.with_outcome(
            weights=weights * rng.multinomial(live.sum(), live / live.sum())[clusters]
        )

    return draw


def of_design(likelihood: Likelihood, weights: Array, design: SurveyDesign) -> Resampler:
    return lambda rng: likelihood.with_outcome(weights=weights * design.resampled(rng))


def of_labels(likelihood: Likelihood, outcome: Outcome, theta: Array) -> Resampler:
    family, extra = likelihood.family, likelihood.parameters.values(theta).family
    logits = likelihood.bag_logits(theta)
    if (outcome.weights == 1).all():
        return lambda rng: likelihood.with_outcome(**family.draw(logits, outcome, extra, rng))
    # Each copy of a weighted bag draws its own label.
    counts = _counts(outcome.weights)
    if not family.categorical or "trials" in outcome.columns:
        if counts.sum() > _MOST_COPIES:
            raise ValueError(f"This bootstrap is limited to {_MOST_COPIES:,} copies of bags.")
        copies = replace(likelihood, blocks=likelihood.blocks.transform(partial(_repeated, counts)))
        alone = outcome.take(np.arange(len(counts)).repeat(counts))
        return of_labels(copies, alone.changed(weights=np.ones(counts.sum())), theta)
    # It is enough that the bag stands once for each class.
    probabilities = np.exp(family.log_probabilities(logits, outcome, extra)).T
    blocks = likelihood.blocks.transform(partial(_per_class, family.n_classes))
    return lambda rng: replace(likelihood, blocks=blocks).with_outcome(
        weights=rng.multinomial(counts, probabilities).ravel().astype(float)
    )


def _repeated(counts: Array, block: Block) -> Block:
    copies = block.take(np.arange(block.layout.n_bags).repeat(counts[block.bags]))
    outcome = copies.outcome.changed(weights=np.ones(copies.layout.n_bags))
    return replace(copies, outcome=outcome, first=int(counts[: block.first].sum()))


def _per_class(n_classes: int, block: Block) -> Block:
    bags, labels = np.divmod(np.arange(block.layout.n_bags * n_classes), n_classes)
    copies = block.take(bags)
    return replace(
        copies, outcome=copies.outcome.changed(labels=labels), first=block.first * n_classes
    )


def _counts(weights: Array) -> Array:
    if (weights % 1).any():
        raise ValueError("This bootstrap needs freq_weights that are whole numbers of bags.")
    return weights.astype(np.int64)


@serial_blas()
def replicate(
    fit: Fit,
    resampler: Resampler,
    nrep: int,
    n_starts: int,
    rng: np.random.Generator,
    n_jobs: int | None,
    progress: bool | None,
) -> Array:
    """Return the replicates' `params`, shape (nrep, n_params), with NaN for a failed refit."""
    task = partial(_refit, fit.objective, fit.theta, resampler, n_starts)
    seeds = rng.integers(2**63, size=nrep).tolist()
    thetas = run_tasks(task, seeds, n_jobs=n_jobs, progress=progress, title="Bootstrap")
    return fit.parameters.to_params(np.array(thetas))


def _refit(whole: Objective, theta: Array, resampler: Resampler, n_starts: int, seed: int) -> Array:
    rng = np.random.default_rng(seed)
    objective = whole.on(resampler(rng))
    # The error left is about the square of the last step, far below the Monte Carlo error.
    found = newton(objective, theta, tol=1e-13, last_step=5e-4)
    found = restart(objective, found, n_starts - 1, rng, anchor=theta)
    return (
        found.theta
        if checked_for_runaway(objective, found)[0].converged
        else np.full_like(found.theta, np.nan)
    )
