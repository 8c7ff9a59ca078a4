"""The bootstrap. A replicate changes the bags' weights or labels, and shares the rows."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from milr_stats._support import Array, check_level, run_tasks
from milr_stats.engine.blocks import Block
from milr_stats.engine.likelihood import Likelihood
from milr_stats.engine.threads import serial_blas
from milr_stats.families.outcome import Outcome
from milr_stats.inference.refit import Fitted
from milr_stats.solvers.maximum import judged
from milr_stats.solvers.newton import newton
from milr_stats.solvers.search import restart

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


def of_labels(likelihood: Likelihood, outcome: Outcome, theta: Array) -> Resampler:
    logits = likelihood.bag_logits(theta)
    if (outcome.weights == 1).all():
        return lambda rng: likelihood.with_outcome(labels=outcome.draw_labels(logits, rng))
    # Each copy of a weighted bag draws its own label, so the bag stands once for each class.
    counts, probabilities = _counts(outcome.weights), np.exp(outcome.log_probabilities(logits)).T
    spread = replace(
        likelihood, blocks=likelihood.blocks.transform(partial(_per_class, len(logits) + 1))
    )
    return lambda rng: spread.with_outcome(
        weights=rng.multinomial(counts, probabilities).ravel().astype(float)
    )


def _per_class(n_classes: int, block: Block) -> Block:
    bags, labels = np.divmod(np.arange(block.layout.n_bags * n_classes), n_classes)
    copies = block.take(bags)
    return replace(
        copies, outcome=replace(copies.outcome, labels=labels), first=block.first * n_classes
    )


def _counts(weights: Array) -> Array:
    if (weights % 1).any():
        raise ValueError("This bootstrap needs freq_weights that are whole numbers of bags.")
    return weights.astype(np.int64)


@serial_blas()
def replicate(
    fitted: Fitted,
    resampler: Resampler,
    nrep: int,
    n_starts: int,
    rng: np.random.Generator,
    n_jobs: int | None,
    progress: bool | None,
) -> Array:
    """Return the replicates' `params`, shape (nrep, n_params), with NaN for a failed refit."""
    task = partial(_refit, fitted, resampler, n_starts)
    seeds = rng.integers(2**63, size=nrep).tolist()
    thetas = run_tasks(task, seeds, n_jobs=n_jobs, progress=progress, title="Bootstrap")
    return fitted.objective.likelihood.basis.to_params(np.array(thetas))


def _refit(fitted: Fitted, resampler: Resampler, n_starts: int, seed: int) -> Array:
    rng = np.random.default_rng(seed)
    objective = fitted.objective.on(resampler(rng))
    # The error left is about the square of the last step, far below the Monte Carlo error.
    found = newton(objective, fitted.theta, tol=1e-13, last_step=5e-4)
    found = restart(objective, found, n_starts - 1, rng, anchor=fitted.theta)
    return (
        found.theta if judged(objective, found)[0].converged else np.full_like(found.theta, np.nan)
    )
