"""Model-based and sandwich covariances of `theta`. Every count is of bags."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import sparse

from milr_stats._support import Array, check_choice
from milr_stats.engine.derivatives import BlockState
from milr_stats.engine.likelihood import Likelihood
from milr_stats.engine.products import cross_product, dense

COV_TYPES = ("nonrobust", "HC0", "HC1", "cluster")


def check_cov_type(cov_type: str, cov_kwds: dict[str, Any] | None) -> str:
    """Validate the request, and return the name in its usual case."""
    cov_type = {name.lower(): name for name in COV_TYPES}.get(str(cov_type).lower(), cov_type)
    check_choice("cov_type", cov_type, COV_TYPES)
    keys = set(cov_kwds or {})
    if cov_type == "cluster" and (cov_kwds or {}).get("groups") is None:
        raise ValueError(
            "cov_type='cluster' needs cov_kwds={'groups': ...}: a column name or values."
        )
    if unknown := keys - ({"groups"} if cov_type == "cluster" else set()):
        raise ValueError(f"cov_type={cov_type!r} does not take cov_kwds {sorted(unknown)}.")
    return cov_type


def score_products(likelihood: Likelihood, theta: Array) -> Array:
    """Return the sum over bags of the score's outer product."""

    def task(state: BlockState) -> tuple[Array]:
        return (cross_product(state.combined(state.terms.residual), state.outcome.weights),)

    return likelihood.sum(theta, task)[0] / np.outer(likelihood.scale, likelihood.scale)


def heteroscedastic(likelihood: Likelihood, theta: Array, bread: Array, corrected: bool) -> Array:
    nobs = likelihood.moments.nobs
    factor = nobs / (nobs - len(theta)) if corrected else 1
    return factor * bread @ score_products(likelihood, theta) @ bread


def cluster_scores(likelihood: Likelihood, theta: Array, clusters: Array, weights: Array) -> Array:
    """Return the score of each cluster that has any weight; `clusters` numbers the bags."""
    totals = sparse.csr_array((weights, (clusters, np.arange(len(clusters)))))
    return dense(totals @ likelihood.scores(theta))[np.bincount(clusters, weights) > 0]


def clustered(scores: Array, bread: Array, nobs: float) -> Array:
    n_clusters, n_params = scores.shape
    if n_clusters < 2:
        raise ValueError("Cluster-robust errors need at least two clusters; check the groups.")
    factor = n_clusters / (n_clusters - 1) * (nobs - 1) / (nobs - n_params)
    return factor * bread @ (scores.T @ scores) @ bread
