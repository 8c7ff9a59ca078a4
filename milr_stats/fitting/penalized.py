"""A fit under an elastic-net penalty, whose strength may be chosen from the data."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from milr_stats._support import Array, check_choice, check_count, listing
from milr_stats.fitting.choice import RuleChoice
from milr_stats.fitting.dispersion import at_estimated_scale, reported_loglike
from milr_stats.fitting.fit import Fit
from milr_stats.fitting.records import Shrinkage
from milr_stats.fitting.setup import Setup
from milr_stats.fitting.solvers import proximal
from milr_stats.fitting.solvers.maximum import Search, maximize
from milr_stats.fitting.solvers.objective import Objective
from milr_stats.fitting.trouble import ending
from milr_stats.fitting.tuning import alpha as choice
from milr_stats.fitting.tuning.attention import tune_apart
from milr_stats.fitting.tuning.folds import folds_of_units
from milr_stats.fitting.tuning.held_out import held_out_fits
from milr_stats.fitting.tuning.path import Penalized
from milr_stats.fitting.tuning.ridge import TURNED_UP
from milr_stats.frames.bags.sample import Spec
from milr_stats.likelihood.engine.identification import check_identified
from milr_stats.likelihood.engine.progress import counting_passes
from milr_stats.likelihood.engine.threads import serial_blas
from milr_stats.likelihood.pooling import Geometric
from milr_stats.likelihood.pooling.rule import is_finite_number
from milr_stats.prediction.predictor import Predictor

# The means are first scouted at this many alphas, and get a whole path only if they win.
_SCOUTED_ALPHAS = 13
# The least difference in BIC that is positive evidence (Kass and Raftery 1995).
_BIC_MARGIN = 2.0


@dataclass(frozen=True)
class Tuning:
    """How alpha is chosen from the data, where it is. No fold cuts one of the `clusters`."""

    cv_rule: str
    n_folds: int
    n_alphas: int
    n_jobs: int | None
    progress: bool | None
    clusters: Array | None = None

    def __post_init__(self) -> None:
        check_choice("cv_rule", self.cv_rule, ("min", "1se"))
        check_count("n_alphas", self.n_alphas, least=2)


class ScoredPath(NamedTuple):
    """A problem's `theta` and scores at each alpha. Cross-validation adds each fold's `losses`."""

    problem: Penalized
    thetas: Array
    table: pd.DataFrame
    losses: Array | None = None


def penalized_problem(setup: Setup, l1_weight: float, standardize: bool, terms: Any) -> Penalized:
    """Return the problem in which the `terms`, or columns of the design, are not penalised."""
    if not is_finite_number(l1_weight) or not 0 <= l1_weight <= 1:
        raise ValueError(f"L1_wt must lie between 0 (ridge) and 1 (lasso), not {l1_weight!r}.")
    return Penalized.of(setup.likelihood, l1_weight, bool(standardize), _columns(setup.spec, terms))


def _columns(spec: Spec, terms: Any) -> Array:
    chosen = np.zeros(len(spec.names), dtype=bool)
    known = {name: [at] for at, name in enumerate(spec.names)} | spec.term_columns
    for term in [terms] if isinstance(terms, str) else () if terms is None else terms:
        if term not in known:
            raise ValueError(f"unpenalized has {term!r}; use {listing(spec.term_columns, 20)}.")
        chosen[known[term]] = True
    return chosen


def fit_penalized(
    setup: Setup, problem: Penalized, alpha: Any, tuning: Tuning, search: Search
) -> Fit:
    if isinstance(alpha, tuple | list) and problem.net.attention.any():
        if len(alpha) != 2 or not all(is_finite_number(one) and one > 0 for one in alpha):
            raise ValueError(
                f"alpha={alpha!r} must be two numbers above zero: the slopes' and the attention's."
            )
        alpha, problem = alpha[0], problem.with_attention_alpha(float(alpha[1]))
    problem = problem.free_of_units() if isinstance(alpha, str) else problem
    net = problem.net
    maxiter = proximal.MAXITER if search.maxiter is None else search.maxiter
    chosen_by, table, thetas, runaway = None, None, None, None
    if isinstance(alpha, str):
        check_choice("alpha", alpha, ("cv", "bic"))
        chosen_by = "bic" if alpha == "bic" else tuning.cv_rule
        setup, (best, thetas, table, _) = _best_path(setup, problem, alpha, tuning, search.rng)
        row = choice.chosen_row(table, chosen_by)
        alpha = table.index[row]
        # Only this maximum was scored. A wider search might find another, with other terms.
        penalty = best.net.at(alpha)
        found = proximal.solve(best.likelihood, penalty, thetas[row], proximal.FINAL, maxiter)
        if best.likelihood.n_params == len(setup.parameters):
            problem = best
        else:
            at_p = np.flatnonzero(setup.parameters.is_of_rule)
            found = replace(found, theta=np.insert(found.theta, at_p, 0))
            thetas = np.insert(thetas, at_p, 0, axis=1)
    elif not is_finite_number(alpha) or alpha < 0:
        raise ValueError(f"alpha must be a number, zero or more, 'cv' or 'bic', not {alpha!r}.")
    elif alpha == 0:
        check_identified(setup.likelihood, setup.spec.names)
        found, runaway = maximize(Objective(setup.likelihood), search)
    else:
        with counting_passes(tuning.progress):
            found = problem.fit(alpha, search.rng, maxiter, search.start)

    likelihood, theta = setup.likelihood, found.theta
    spent = 0.0 if setup.family.dispersion is None else problem.degrees_of_freedom(alpha, theta)
    spent = float(np.nan_to_num(spent))
    family = at_estimated_scale(likelihood, theta, spent).family
    path = None if thetas is None else setup.parameters.to_params(thetas)
    free = tuple(np.array(setup.spec.names, dtype=object)[net.free])
    return Fit(
        setup,
        Predictor(setup.spec, setup.rule, family, setup.parameters, theta),
        ending(setup, "proximal", found, reported_loglike(likelihood, theta, spent), runaway),
        Shrinkage(
            float(alpha),
            float(net.l1_weight),
            net.standardize,
            chosen_by,
            table,
            path,
            free,
            tuning.clusters,
            problem.net.attention_alpha,
        ),
    )


def _best_path(
    setup: Setup, problem: Penalized, criterion: str, tuning: Tuning, rng: np.random.Generator
) -> tuple[Setup, ScoredPath]:
    """Score the problem's path; where p is estimated or no rule was named, also that of the means.

    At a given size of the coefficients, extremes differ more between bags than means do. So a
    penalty drives p away from zero whatever the truth, and a free p has to earn its place: by BIC,
    or by a standard error of the held-out loss.
    """
    masks = _held_out_masks(setup, problem, criterion, tuning, rng)
    own = _scored_path(setup, problem, masks, tuning)
    if setup.rule_is_open and not setup.likelihood.is_linear:
        return _rule_or_means(setup, own, masks, tuning)
    if "free p" not in setup.traits:
        return setup, own
    held = _scored_path(setup, problem.of_means(), masks, tuning)
    column = "bic" if criterion == "bic" else "cv_loss"
    best = own.table.iloc[own.table[column].argmin()]
    return setup, own if best[column] + best.get("cv_se", 0) < held.table[column].min() else held


def _rule_or_means(
    setup: Setup, own: ScoredPath, masks: list[Array], tuning: Tuning
) -> tuple[Setup, ScoredPath]:
    """Keep the default rule unless the means beat it, on folds by a paired standard error."""
    problem = own.problem.of_means()
    if own.losses is None:
        means = _scored_path(setup, problem, masks, tuning)
        if not means.table["bic"].min() + _BIC_MARGIN < own.table["bic"].min():
            return setup, own
        reason = "the bags' means had a lower BIC than Aggregate(p=5)"
    else:
        outcome = setup.outcome("alpha='cv'")
        mass = np.array(masks) @ outcome.weights
        alphas = problem.grid(min(tuning.n_alphas, _SCOUTED_ALPHAS))
        losses, least = own.losses[:, own.table["cv_loss"].argmin()], np.inf
        with serial_blas():
            for by_fold, _ in held_out_fits(problem, outcome, masks, alphas, proximal.ROUGH):
                gap, error = choice.mean_and_error(by_fold - losses, mass)
                least = min(least, float(gap))
                if gap < -error or gap > least + TURNED_UP:
                    break
        if not gap < -error:
            return setup, own
        means = _scored_path(setup, problem, masks, tuning)
        reason = "the bags' means predicted held-out bags better than Aggregate(p=5)"
    return setup.with_rule(Geometric(), RuleChoice((reason,))), means


def _held_out_masks(
    setup: Setup, problem: Penalized, criterion: str, tuning: Tuning, rng: np.random.Generator
) -> list[Array]:
    """Mark the bags of each fold. BIC has none."""
    setup.check(f"alpha={criterion!r}")
    if criterion == "bic":
        if tuning.clusters is not None:
            raise ValueError("BIC counts bags as independent, so with groups= use alpha='cv'.")
        choice.check_bic_is_available(problem)
        return []
    outcome = setup.outcome("alpha='cv'")
    folds = folds_of_units(problem.likelihood, outcome, tuning.n_folds, rng, tuning.clusters)
    return [folds == fold for fold in range(folds.max() + 1)]


def _scored_path(
    setup: Setup, problem: Penalized, masks: list[Array], tuning: Tuning
) -> ScoredPath:
    alphas = problem.grid(tuning.n_alphas)
    if not masks:
        thetas, table = _path(problem, tuning, alphas)
        return ScoredPath(problem, thetas, choice.bic_columns(problem, thetas, table))
    outcome = setup.outcome("alpha='cv'")
    if problem.net.attention.any():
        with counting_passes(tuning.progress):
            problem, tried, losses = tune_apart(problem, outcome, masks, alphas)
        alphas = tried.to_numpy()
    else:
        losses = choice.cv_losses(problem, outcome, masks, alphas, tuning.n_jobs, tuning.progress)
    thetas, table = _path(problem, tuning, alphas)
    table = choice.with_losses(table, losses, np.array(masks) @ outcome.weights)
    return ScoredPath(problem, thetas, table, losses)


def _path(problem: Penalized, tuning: Tuning, alphas: Array) -> tuple[Array, pd.DataFrame]:
    likelihood = problem.likelihood
    with counting_passes(tuning.progress):
        thetas = choice.trace_path(problem, alphas)
    counts = np.count_nonzero(thetas[:, likelihood.is_slope], axis=1)
    table = {
        "llf": [reported_loglike(likelihood, theta, 0) for theta in thetas],
        "n_nonzero": counts,
    }
    return thetas, pd.DataFrame(table, pd.Index(alphas, name="alpha"))
