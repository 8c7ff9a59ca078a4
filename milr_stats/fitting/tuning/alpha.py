"""Choosing alpha by cross-validation or BIC."""

from __future__ import annotations

from functools import partial

import numpy as np
import pandas as pd

from milr_stats._support import Array, run_tasks, with_progress
from milr_stats.fitting.solvers.proximal import FINAL, ROUGH
from milr_stats.fitting.tuning.held_out import folds_go_together, held_out_fits
from milr_stats.fitting.tuning.path import MOST_TRACED, Penalized
from milr_stats.likelihood.engine.threads import serial_blas
from milr_stats.likelihood.families.outcome import Outcome


@serial_blas()
def _fold_losses(
    problem: Penalized, outcome: Outcome, alphas: Array, progress: bool | None, masks: list[Array]
) -> Array:
    path = (
        loss for loss, _ in held_out_fits(problem, outcome, masks, alphas, ROUGH, Penalized.sweep)
    )
    return np.transpose(list(with_progress(path, "Alphas", len(alphas), progress)))


@serial_blas()
def trace_path(problem: Penalized, alphas: Array) -> Array:
    """Return `theta` at each alpha."""
    # More digits would double the time of a wide ridge; the chosen fit is refined in any case.
    tol = ROUGH if folds_go_together(problem) or problem.net.attention.any() else 100 * FINAL
    return np.array([found.theta for found in problem.sweep(alphas, tol)])


def bic_columns(problem: Penalized, thetas: Array, table: pd.DataFrame) -> pd.DataFrame:
    df = np.array(
        [problem.degrees_of_freedom(*fit) for fit in zip(table.index, thetas, strict=True)]
    )
    return table.assign(df=df, bic=np.log(problem.likelihood.moments.nobs) * df - 2 * table["llf"])


def check_bic_is_available(problem: Penalized) -> None:
    if problem.net.l1_weight < 1 and problem.likelihood.n_params > MOST_TRACED:
        raise ValueError(
            f"alpha='bic' with a ridge term is limited to {MOST_TRACED:,} parameters. "
            "Use alpha='cv', or L1_wt=1."
        )


def cv_losses(
    problem: Penalized,
    outcome: Outcome,
    masks: list[Array],
    alphas: Array,
    n_jobs: int | None,
    progress: bool | None,
) -> Array:
    """Return the mean log loss of each mask's bags when held out, shape (n_folds, n_alphas)."""
    task = partial(_fold_losses, problem, outcome, alphas)
    if folds_go_together(problem):
        return task(progress, masks)
    apart, task = [[mask] for mask in masks], partial(task, False)
    return np.vstack(run_tasks(task, apart, n_jobs=n_jobs, progress=progress, title="Folds"))


def with_losses(table: pd.DataFrame, losses: Array, mass: Array) -> pd.DataFrame:
    """Add the mean and error of `losses` (n_folds, n_alphas), in folds of this `mass`."""
    mean, error = mean_and_error(losses, mass)
    return table.assign(cv_loss=mean, cv_se=error)


def mean_and_error(losses: Array, mass: Array) -> tuple[Array, Array]:
    """Return the mean over the folds, which are on the first axis, and its standard error."""
    mean = np.average(losses, axis=0, weights=mass)
    variance = np.average((losses - mean) ** 2, axis=0, weights=mass)
    return mean, np.sqrt(variance / (len(mass) - 1))


def chosen_row(table: pd.DataFrame, rule: str) -> int:
    """`rule` is "bic", "min", or "1se" for the largest alpha within one error of the minimum."""
    if rule == "bic":
        return int(table["bic"].argmin())
    best = int(table["cv_loss"].argmin())
    slack = table["cv_se"].iloc[best] if rule == "1se" else 0
    return int((table["cv_loss"] <= table["cv_loss"].iloc[best] + slack).argmax())
