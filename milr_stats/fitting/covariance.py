"""Model-based, sandwich and design-based covariances of `theta`. Counts are of units."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from milr_stats._support import Array, check_choice, listing
from milr_stats.fitting.jackknife import jackknife
from milr_stats.fitting.remote import RemoteSample
from milr_stats.fitting.setup import Setup, clusters_of
from milr_stats.fitting.survey import LONELY, SurveyDesign
from milr_stats.frames.values import doubt
from milr_stats.likelihood.engine.blocks import Block
from milr_stats.likelihood.engine.likelihood import Likelihood
from milr_stats.likelihood.engine.products import cross_product, dense

#: Each kind of covariance, with the `cov_kwds` that it takes.
COV_TYPES = {
    "nonrobust": (),
    "HC0": (),
    "HC1": (),
    "cluster": ("groups", "strata", "lonely"),
    "CR3": ("groups",),
    "survey": ("groups", "strata", "lonely"),
}


@dataclass(frozen=True, eq=False)
class Sandwich:
    """A checked request for a covariance.

    `clusters` numbers the bags by the caller's `groups`. A survey in memory has a `design`.
    """

    setup: Setup
    kind: str
    groups: Any = None
    clusters: Array | None = None
    design: SurveyDesign | None = None

    @classmethod
    def of(cls, setup: Setup, cov_type: str | None, cov_kwds: dict[str, Any] | None) -> Sandwich:
        keywords = {name: value for name, value in (cov_kwds or {}).items() if value is not None}
        kind = _checked_kind(setup, cov_type, keywords)
        groups, strata = keywords.get("groups"), keywords.get("strata")
        if isinstance(setup.rows, RemoteSample) and strata is None and kind != "CR3":
            if groups is not None:
                setup.rows.check_column(groups, "groups")
            return cls(setup, kind, groups)
        if strata is not None or _is_design_based(setup, kind):
            design = SurveyDesign.of(setup, groups, strata, keywords.get("lonely"))
            return cls(setup, kind, groups, None if groups is None else design.units, design)
        return cls(setup, kind, groups, None if groups is None else clusters_of(setup, groups))

    @property
    def uses_t(self) -> bool:
        """Whether tests refer to t unless the caller says otherwise."""
        return self.kind in ("CR3", "survey") or self.setup.is_survey or self.design is not None

    @property
    def n_strata(self) -> int:
        return 1 if self.design is None else self.design.n_strata

    @property
    def joined(self) -> tuple[str, ...]:
        """The names of the columns that make one id of the groups, if there are several."""
        groups = self.groups
        if isinstance(groups, pd.DataFrame | pd.MultiIndex):
            names = list(groups.columns if isinstance(groups, pd.DataFrame) else groups.names)
        elif isinstance(groups, np.ndarray) and groups.ndim == 2:
            names = [f"column {at}" for at in range(groups.shape[1])]
        else:
            # A list that is too short to hold each bag's id holds names.
            short = isinstance(groups, list | tuple) and len(groups) < self.setup.moments.n_bags
            names = list(groups) if short else []
        return tuple(map(str, names)) if len(names) > 1 else ()

    def warn_of_two_ways(self) -> None:
        """statsmodels reads two columns as two-way clusters. As one id, they may join no bags."""
        if not (names := self.joined):
            return
        if isinstance(rows := self.setup.rows, RemoteSample):
            sizes = rows.cluster_sizes(self.groups)
        else:
            sizes = np.bincount(np.asarray(self.clusters))
        if (alone := np.count_nonzero(sizes == 1)) > len(sizes) / 2:
            doubt(
                f"groups joins {listing(names)} into one id, and {alone:,} of those "
                f"{len(sizes):,} clusters hold a single bag, so the errors are hardly clustered. "
                "Two-way clustering is not available: give the one column that matters most."
            )

    def spread(self, scores: Array) -> Array:
        """Return the variance of the total of any scores, given for one copy of each unit."""
        if self.design is not None:
            return self.design.meat(scores)
        if self.clusters is None:
            sample = self.setup.sample("This")
            copies = sample.columns.get("freq_weights", 1.0)
            return cross_product(scores, _squared(sample.weights, copies))
        totals = self._by_cluster(scores)
        return np.atleast_2d(np.cov(totals, rowvar=False)) * len(totals)

    def covariance(self, likelihood: Likelihood, theta: Array, bread: Array) -> tuple[Array, Any]:
        """Return the covariance, and the number of clusters or sampling units if it has any."""
        nobs, n_params = self.setup.nobs, len(theta)
        if self.kind == "nonrobust":
            return bread, None
        if self.design is not None:
            return bread @ self.design.meat(likelihood.scores(theta)) @ bread, self.design.n_units
        if self.kind == "CR3":
            return jackknife(self.setup, likelihood, theta, np.asarray(self.clusters))
        if self.groups is None:
            meat = bread @ score_products(likelihood, theta, self.setup.is_survey) @ bread
            if self.kind == "survey":
                (sampled,) = likelihood.blocks.sum(_n_sampled)
                return meat * sampled / (sampled - 1), round(nobs)
            return meat * nobs / (nobs - (self.kind == "HC1") * n_params), None
        if isinstance(rows := self.setup.rows, RemoteSample):
            scores, sampled = rows.cluster_scores(self.groups, likelihood, theta)
        else:
            scores = self._by_cluster(likelihood.scores(theta))
            sampled = len(scores)
        if (count := len(scores)) < 2:
            raise ValueError("Cluster-robust errors need at least two clusters; check the groups.")
        factor = sampled / (sampled - 1)
        if not _is_design_based(self.setup, self.kind):
            factor *= (nobs - 1) / (nobs - n_params)
        return factor * bread @ (scores.T @ scores) @ bread, count

    def _by_cluster(self, scores: Array) -> Array:
        """Return the total score of each cluster that has any weight."""
        unit = self.setup.unit
        weights = unit.weights(self.setup.sample("Clustering").weights)
        clusters = unit.of_units(np.asarray(self.clusters))
        totals = sparse.csr_array((weights, (clusters, np.arange(len(clusters)))))
        return dense(totals @ scores)[np.bincount(clusters, weights) > 0]


def _n_sampled(block: Block) -> tuple[float]:
    """Count the bags of a survey, those outside its domain too."""
    return (np.sum(block.outcome.columns.get("freq_weights", block.layout.n_bags)),)


def _is_design_based(setup: Setup, kind: str) -> bool:
    return kind == "survey" or (kind == "cluster" and setup.is_survey)


def _checked_kind(setup: Setup, cov_type: str | None, keywords: dict[str, Any]) -> str:
    """Return the name of the covariance in its usual case."""
    asked = cov_type or ("survey" if setup.is_survey else "nonrobust")
    kind = {name.lower(): name for name in COV_TYPES}.get(str(asked).lower(), asked)
    check_choice("cov_type", kind, list(COV_TYPES))
    if kind in ("cluster", "CR3") and "groups" not in keywords:
        raise ValueError(
            f"cov_type={kind!r} needs cov_kwds={{'groups': ...}}: a column name or values."
        )
    if unknown := set(keywords) - set(COV_TYPES[kind]):
        raise ValueError(f"cov_type={kind!r} does not take cov_kwds {sorted(unknown)}.")
    if "lonely" in keywords:
        check_choice("lonely", keywords["lonely"], LONELY)
    setup.check("cov_type='nonrobust'" if kind == "nonrobust" else "A robust cov_type")
    if kind == "CR3":
        setup.check("cov_type='CR3'")
    if kind not in ("nonrobust", "HC0") and setup.nobs <= len(setup.parameters):
        raise ValueError(f"cov_type={kind!r} needs more bags than parameters.")
    return kind


def score_products(likelihood: Likelihood, theta: Array, sampled: bool = False) -> Array:
    """Return the sum over units of the score's outer product.

    A frequency repeats a unit, whereas the weight of one that was `sampled` scales its score.
    """
    total = np.sum(likelihood.per_unit(theta, partial(_products, sampled)), axis=0)
    return total / np.outer(likelihood.scale, likelihood.scale)


def _products(sampled: bool, state: Any) -> Array:
    weights = state.unit_weights()
    if sampled:
        copies = getattr(getattr(state, "outcome", None), "columns", {}).get("freq_weights", 1.0)
        weights = _squared(weights, copies)
    return cross_product(state.scores(), weights)


def _squared(weights: Array, copies: Array | float) -> Array:
    return weights**2 / np.where(weights > 0, copies, 1)
