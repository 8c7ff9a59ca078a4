"""From a linear model and the caller's options to results."""

from __future__ import annotations

from typing import Any

import numpy as np

from milr_stats._support import Array, check_choice, check_count
from milr_stats.engine.blocks import Block
from milr_stats.engine.derivatives import Level
from milr_stats.engine.identification import check_identified, invert_information
from milr_stats.inference import covariance
from milr_stats.inference.records import Inference, Shrinkage
from milr_stats.models.base import BagModel
from milr_stats.models.likelihood_results import LikelihoodResults
from milr_stats.models.penalized_results import PenalizedResults
from milr_stats.models.remote import RemoteSample
from milr_stats.models.trouble import ending
from milr_stats.pooling.rule import is_finite_number
from milr_stats.prediction.predictor import Predictor
from milr_stats.solvers import proximal
from milr_stats.solvers.maximum import check_method, maximize
from milr_stats.solvers.newton import Estimate
from milr_stats.solvers.objective import Objective
from milr_stats.tuning import alpha as choice
from milr_stats.tuning.folds import weighted_folds
from milr_stats.tuning.path import Penalized


def fit_likelihood(
    model: BagModel,
    start: Array | None,
    method: str,
    maxiter: int | None,
    cov_type: str,
    cov_kwds: dict[str, Any] | None,
    information: str,
    n_starts: int | None,
    firth: bool,
    rng: np.random.Generator,
    options: dict[str, Any],
) -> LikelihoodResults:
    check_method(method, options, maxiter, n_starts)
    check_choice("information", information, ("expected", "observed"))
    cov_type = covariance.check_cov_type(cov_type, cov_kwds)
    likelihood, spec = model._likelihood, model._spec
    if firth and spec.n_logits > 1:
        raise ValueError("firth=True is for two classes. For more, use fit_regularized().")
    check_identified(likelihood, spec.names)
    if cov_type in ("HC1", "cluster") and model.nobs <= likelihood.n_params:
        raise ValueError(f"cov_type={cov_type!r} needs more bags than parameters.")
    groups, clusters = (cov_kwds or {}).get("groups"), None
    if groups is not None and isinstance(model._rows, RemoteSample):
        model._rows.check_column(groups, "groups")
    elif groups is not None:
        clusters = model._sample("Clustering").bag_codes(groups, "groups")

    objective = Objective(likelihood, firth=bool(firth))
    found, runaway = maximize(objective, method, start, maxiter, n_starts, rng, options)
    theta, point = found.theta, found.point
    if firth or information == "observed":
        point = likelihood.evaluate(theta, Level.OBSERVED)
    cov = invert_information(getattr(point, information))
    n_clusters = None
    if cov_type == "cluster":
        scores = _cluster_scores(model, theta, groups, clusters)
        cov, n_clusters = covariance.clustered(scores, cov, model.nobs), len(scores)
    elif cov_type != "nonrobust":
        cov = covariance.heteroscedastic(likelihood, theta, cov, corrected=cov_type == "HC1")
    return LikelihoodResults(
        model,
        Predictor(spec, model.pooling, likelihood.basis, theta, cov),
        ending(model, method, found, point.value, runaway),
        Inference(cov_type, information, bool(firth), found.value, n_clusters, clusters),
    )


def _cluster_scores(model: BagModel, theta: Array, groups: Any, clusters: Array | None) -> Array:
    likelihood = model._likelihood
    if isinstance(model._rows, RemoteSample):
        return model._rows.cluster_scores(groups, likelihood, theta)
    weights = model._sample("Clustering").weights
    return covariance.cluster_scores(likelihood, theta, np.asarray(clusters), weights)


def fit_penalized(
    model: BagModel,
    alpha: Any,
    l1_weight: float,
    standardize: bool,
    cv_rule: str,
    n_folds: int,
    n_alphas: int,
    start: Array | None,
    maxiter: int | None,
    n_jobs: int | None,
    progress: bool | None,
    rng: np.random.Generator,
) -> PenalizedResults:
    if not is_finite_number(l1_weight) or not 0 <= l1_weight <= 1:
        raise ValueError(f"L1_wt must lie between 0 (ridge) and 1 (lasso), not {l1_weight!r}.")
    check_choice("cv_rule", cv_rule, ("min", "1se"))
    check_count("n_alphas", n_alphas, least=2)
    check_method("newton", {}, maxiter, None)
    likelihood, spec = model._likelihood, model._spec
    problem = Penalized.of(likelihood, l1_weight, bool(standardize))
    chosen_by, table, thetas = None, None, None
    if isinstance(alpha, str):
        check_choice("alpha", alpha, ("cv", "bic"))
        chosen_by = "bic" if alpha == "bic" else cv_rule
        if alpha == "bic":
            choice.check_bic_is_available(problem)
            thetas, table = choice.trace_path(problem, problem.grid(n_alphas))
            table = choice.bic_columns(problem, thetas, table)
        else:
            outcome = Block.of(model._sample("alpha='cv'")).outcome
            folds = weighted_folds(outcome.labels, outcome.weights, n_folds, rng)
            thetas, table = choice.trace_path(problem, problem.grid(n_alphas))
            table = choice.cv_columns(problem, outcome, folds, table, n_jobs, progress)
        row = choice.chosen_row(table, chosen_by)
        alpha, start = table.index[row], thetas[row]
    elif not is_finite_number(alpha) or alpha < 0:
        raise ValueError(f"alpha must be a number, zero or more, 'cv' or 'bic', not {alpha!r}.")

    found: Estimate
    runaway = None
    if alpha == 0:
        check_identified(likelihood, spec.names)
        found, runaway = maximize(Objective(likelihood), "newton", start, maxiter, None, rng, {})
    else:
        found = problem.fit(alpha, rng, proximal.MAXITER if maxiter is None else maxiter, start)
    llf = likelihood.evaluate(found.theta, Level.VALUE).value
    path = None if thetas is None else likelihood.basis.to_params(thetas)
    return PenalizedResults(
        model,
        Predictor(spec, model.pooling, likelihood.basis, found.theta),
        ending(model, "proximal", found, llf, runaway),
        Shrinkage(float(alpha), float(l1_weight), bool(standardize), chosen_by, table, path),
    )
