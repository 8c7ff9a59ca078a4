"""Model-based and sandwich covariances of `theta`. Every count is of units, as a rule bags."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from milr_stats._support import Array, check_choice
from milr_stats.engine.likelihood import Likelihood
from milr_stats.engine.products import cross_product, dense
from milr_stats.engine.unit import UnitState
from milr_stats.fitting.remote import RemoteSample
from milr_stats.fitting.setup import Setup

COV_TYPES = ("nonrobust", "HC0", "HC1", "cluster")


@dataclass(frozen=True, eq=False)
class Sandwich:
    """A checked request for a covariance. `clusters` numbers the bags by the caller's `groups`."""

    setup: Setup
    kind: str
    groups: Any = None
    clusters: Array | None = None

    @classmethod
    def of(cls, setup: Setup, cov_type: str, cov_kwds: dict[str, Any] | None) -> Sandwich:
        kind = {name.lower(): name for name in COV_TYPES}.get(str(cov_type).lower(), cov_type)
        check_choice("cov_type", kind, COV_TYPES)
        groups = (cov_kwds or {}).get("groups")
        if kind == "cluster" and groups is None:
            raise ValueError(
                "cov_type='cluster' needs cov_kwds={'groups': ...}: a column name or values."
            )
        if unknown := set(cov_kwds or {}) - ({"groups"} if kind == "cluster" else set()):
            raise ValueError(f"cov_type={kind!r} does not take cov_kwds {sorted(unknown)}.")
        if kind in ("HC1", "cluster") and setup.nobs <= len(setup.parameters):
            raise ValueError(f"cov_type={kind!r} needs more bags than parameters.")
        if groups is None:
            return cls(setup, kind)
        if isinstance(setup.rows, RemoteSample):
            setup.rows.check_column(groups, "groups")
            return cls(setup, kind, groups)
        return cls(setup, kind, groups, clusters_of(setup, groups))

    def covariance(self, likelihood: Likelihood, theta: Array, bread: Array) -> tuple[Array, Any]:
        """Return the covariance, and the number of clusters if it has any."""
        nobs, n_params = self.setup.nobs, len(theta)
        if self.kind == "nonrobust":
            return bread, None
        if self.kind != "cluster":
            factor = nobs / (nobs - n_params) if self.kind == "HC1" else 1
            return factor * bread @ score_products(likelihood, theta) @ bread, None
        scores = self._cluster_scores(likelihood, theta)
        if (count := len(scores)) < 2:
            raise ValueError("Cluster-robust errors need at least two clusters; check the groups.")
        factor = count / (count - 1) * (nobs - 1) / (nobs - n_params)
        return factor * bread @ (scores.T @ scores) @ bread, count

    def _cluster_scores(self, likelihood: Likelihood, theta: Array) -> Array:
        """Return the score of each cluster that has any weight."""
        if isinstance(rows := self.setup.rows, RemoteSample):
            return rows.cluster_scores(self.groups, likelihood, theta)
        weights = np.concatenate(likelihood.per_unit(theta, lambda state: state.unit_weights()))
        clusters = likelihood.unit.of_units(np.asarray(self.clusters))
        totals = sparse.csr_array((weights, (clusters, np.arange(len(clusters)))))
        return dense(totals @ likelihood.scores(theta))[np.bincount(clusters, weights) > 0]


def clusters_of(setup: Setup, groups: Any, role: str = "groups") -> Array:
    """Number the bags by the caller's clusters, which must not cut a unit apart."""
    sample, unit = setup.sample("Clustering"), setup.unit
    clusters = sample.bag_codes(groups, role)
    if unit.codes is not None and (cut := unit.of_units(clusters)[unit.codes] != clusters).any():
        raise ValueError(
            f"{role} separates bag {sample.grouping.ids[cut].tolist()[0]!r} from the rest of its "
            f"{unit.noun}. Give {role} that hold each {unit.noun} whole."
        )
    return clusters


def score_products(likelihood: Likelihood, theta: Array) -> Array:
    """Return the sum over units of the score's outer product."""
    return np.sum(likelihood.per_unit(theta, _products), 0) / np.outer(*[likelihood.scale] * 2)


def _products(state: UnitState) -> Array:
    return cross_product(state.scores(), state.unit_weights())
