"""Model-based, sandwich and design-based covariances of `theta`. Counts are of units."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import permutations
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from milr_stats._support import Array, check_choice, listing
from milr_stats.fitting import overdispersion
from milr_stats.fitting.clusters import Clusters, LocalClusters, RemoteClusters, columns_of
from milr_stats.fitting.jackknife import Jackknife
from milr_stats.fitting.records import Inference
from milr_stats.fitting.remote import RemoteSample
from milr_stats.fitting.setup import Setup, clusters_of
from milr_stats.fitting.survey import LONELY, SurveyDesign
from milr_stats.frames.values import column_names
from milr_stats.likelihood.engine.blocks import Block
from milr_stats.likelihood.engine.likelihood import Likelihood
from milr_stats.likelihood.engine.products import cross_product

#: Each kind of covariance, with the `cov_kwds` that it takes.
COV_TYPES = {
    "nonrobust": (),
    "HC0": (),
    "HC1": (),
    "HC3": (),
    "cluster": ("groups", "strata", "lonely"),
    "CR1": ("groups", "strata", "lonely"),
    "CR3": ("groups",),
    "survey": ("groups", "strata", "lonely"),
}
#: With fewer clusters the plain sandwich is too small, and "cluster" means the jackknife.
ENOUGH_CLUSTERS = 50


class Covariance(NamedTuple):
    """A fit's covariance. The other fields are those of `Inference`."""

    matrix: Array
    n_clusters: int | None = None
    in_one_cluster: Array | None = None


@dataclass(frozen=True, eq=False)
class Sandwich:
    """A checked request for a covariance.

    `groups` gives the clusters as the caller did; in memory `clusters` numbers the bags by them.
    Under two-way clustering that is the way with fewer, and the other is `crossed`: numbers, or on
    Dask a name. A survey in memory has a `design`. `ways` and `joined` are those of `Inference`.
    A sandwich that `adapts` becomes HC3 where the counts are overdispersed.
    """

    setup: Setup
    kind: str
    groups: Any = None
    clusters: Array | None = None
    design: SurveyDesign | None = None
    crossed: Any = None
    ways: tuple[tuple[str, int], ...] = ()
    joined: tuple[str, ...] = ()
    adapts: bool = False

    @classmethod
    def of(
        cls, setup: Setup, cov_type: str | None, cov_kwds: dict[str, Any] | None, scale: Any = None
    ) -> Sandwich:
        keywords = {name: value for name, value in (cov_kwds or {}).items() if value is not None}
        kind = _checked_kind(setup, cov_type, keywords)
        overdispersion.check_scale(setup, scale)
        groups, strata = keywords.get("groups"), keywords.get("strata")
        if kind in ("nonrobust", "HC0", "HC1", "HC3"):
            unnamed = cov_type is None and scale is None
            return cls(setup, kind, adapts=unnamed and overdispersion.is_possible(setup))
        columns = {} if groups is None else columns_of(groups, setup)
        if kind == "survey" or strata is not None:
            found = cls(setup, kind, groups, joined=tuple(columns) if len(columns) > 1 else ())
        else:
            found = cls._clustered(setup, kind, columns)
        by_design = _is_design_based(setup, found.kind) and found.crossed is None
        if isinstance(setup.rows, RemoteSample) and strata is None:
            if groups is not None:
                setup.rows.check_column(groups, "groups")
        elif by_design or strata is not None:
            design = SurveyDesign.of(setup, found.groups, strata, keywords.get("lonely"))
            return replace(found, clusters=None if groups is None else design.units, design=design)
        return found

    @classmethod
    def _clustered(cls, setup: Setup, kind: str, columns: dict[str, Any]) -> Sandwich:
        ways = _outermost({name: _clusters(setup, one) for name, one in columns.items()})
        if len(ways) > 2:
            raise ValueError(
                f"groups has {len(ways)} crossed columns, {listing(list(ways))}, and errors can be "
                "clustered in two ways at most. Give two, or join some into one column of ids."
            )
        counts = sorted(
            ((name, len(way.weighted)) for name, way in ways.items()), key=itemgetter(1)
        )
        (name, fewest), *others = counts
        if fewest < 2:
            raise ValueError("Cluster-robust errors need at least two clusters; check the groups.")
        if kind == "cluster" and fewest < ENOUGH_CLUSTERS and not setup.is_survey:
            kind = "CR3"
        codes = {name: getattr(way, "codes", None) for name, way in ways.items()}
        source = columns if isinstance(setup.rows, RemoteSample) else codes
        crossed = source[others[0][0]] if others else None
        shown = tuple(counts) if len(columns) > 1 else ()
        return cls(setup, kind, columns[name], codes[name], crossed=crossed, ways=shown)

    @classmethod
    def of_fit(cls, setup: Setup, details: Inference) -> Sandwich:
        """Return a fit's own, for other scores. Clusters need the rows in memory."""
        clusters = details.clusters
        return cls(
            setup,
            details.cov_type,
            clusters,
            clusters,
            details.design,
            details.crossed,
            details.ways,
            details.joined,
        )

    @property
    def uses_t(self) -> bool:
        """Whether tests refer to t unless the caller says otherwise."""
        by_design = self.setup.is_survey or self.design is not None
        return self.kind in ("HC3", "CR3", "survey") or by_design

    @property
    def n_strata(self) -> int:
        return 1 if self.design is None else self.design.n_strata

    @cached_property
    def _ways(self) -> list[Any]:
        if self.clusters is not None:
            given = self.clusters, self.crossed
            return [LocalClusters(self.setup, one) for one in given if one is not None]
        return [
            _clusters(self.setup, one) for one in (self.groups, self.crossed) if one is not None
        ]

    @cached_property
    def _cells(self) -> Any:
        return self._ways[0].crossed_with(self._ways[1])

    def spread(self, scores: Array) -> Array:
        """Return the variance of the total of any scores, given for one copy of each unit."""
        if self.design is not None:
            return self.design.meat(scores)
        if self.clusters is None:
            sample = self.setup.sample("This")
            copies = sample.columns.get("freq_weights", 1.0)
            return cross_product(scores, _squared(sample.weights, copies))

        def between(clusters: LocalClusters) -> Array:
            totals = clusters.of_units(scores)
            return np.atleast_2d(np.cov(totals, rowvar=False)) * len(totals)

        parts = list(map(between, self._ways))
        return parts[0] if self.crossed is None else _two_way(parts, between(self._cells))

    def estimate(self, likelihood: Likelihood, theta: Array, bread: Array) -> Covariance:
        """Return the covariance of the estimate `theta`, with any correction for leverage."""
        if self.kind == "HC3":
            return Covariance(bread @ overdispersion.meat(likelihood, theta) @ bread)
        if not self._ways or not np.isfinite(bread).all():
            return Covariance(*self.covariance(likelihood, theta, bread))
        jackknife = Jackknife.of(likelihood, theta)
        if self.kind == "CR3":
            parts, directions = zip(*map(jackknife.covariance, self._ways), strict=True)
            cov, count = parts[0], len(self._ways[0].weighted)
            if self.crossed is not None:
                cov = _two_way(parts, self._plain(self._cells, likelihood, theta, bread))
        else:
            cov, count = self.covariance(likelihood, theta, bread)
            directions = tuple(map(jackknife.in_one_cluster, self._ways))
        alone = np.vstack(directions)
        # The model's own variance stands in along those, so that the matrix is not singular there.
        return Covariance(cov + alone.T @ alone, count, alone if len(alone) else None)

    def covariance(self, likelihood: Likelihood, theta: Array, bread: Array) -> tuple[Array, Any]:
        """Return the sandwich, and the number of clusters or sampling units if it has any.

        `theta` need not be a maximum, so nothing corrects for leverage: CR3 is CR1, and HC3 is HC1.
        """
        nobs, n_params = self.setup.nobs, len(theta)
        if self.kind == "nonrobust":
            return bread, None
        if self.design is not None:
            return bread @ self.design.meat(likelihood.scores(theta)) @ bread, self.design.n_units
        if not self._ways:
            meat = bread @ score_products(likelihood, theta, self.setup.is_survey) @ bread
            if self.kind == "survey":
                (sampled,) = likelihood.blocks.sum(_n_sampled)
                return meat * sampled / (sampled - 1), round(nobs)
            return meat * nobs / (nobs - (self.kind != "HC0") * n_params), None
        if (count := len(self._ways[0].weighted)) < 2:
            raise ValueError("Cluster-robust errors need at least two clusters; check the groups.")
        parts = [self._plain(way, likelihood, theta, bread) for way in self._ways]
        if self.crossed is None:
            return parts[0], count
        return _two_way(parts, self._plain(self._cells, likelihood, theta, bread)), count

    def _plain(
        self, clusters: Clusters, likelihood: Likelihood, theta: Array, bread: Array
    ) -> Array:
        """Return CR1."""
        moves, sampled = clusters.scores(likelihood, theta) @ bread, clusters.n_sampled
        factor, nobs = sampled / (sampled - 1), self.setup.nobs
        if not _is_design_based(self.setup, self.kind):
            factor *= (nobs - 1) / (nobs - len(theta))
        return factor * moves.T @ moves


def check_one_way(errors: Sandwich | Inference, task: str, remedy: str) -> None:
    """Refuse a task that takes clusters whole, as it cannot take both of two crossed kinds."""
    if len(errors.ways) > 1:
        names = " and ".join(name for name, _ in errors.ways)
        raise ValueError(f"{task} cannot keep the clusters of both {names} whole. {remedy}")


def _clusters(setup: Setup, groups: Any) -> Clusters:
    if not isinstance(rows := setup.rows, RemoteSample):
        return LocalClusters(setup, clusters_of(setup, groups))
    rows.check_column(groups, "groups")
    return RemoteClusters(rows, column_names(groups, rows.frame.columns))


def _outermost(ways: dict[str, Any]) -> dict[str, Any]:
    """Leave out each way that is nested in another: the cells' term would cancel its own."""
    kept = dict(ways)
    for inner, outer in permutations(reversed(ways), 2):
        if inner in kept and outer in kept:
            cells = kept[inner].crossed_with(kept[outer])
            if len(cells.weighted) == len(kept[inner].weighted):
                del kept[inner]
    return kept


def _two_way(ways: Sequence[Array], cells: Array) -> Array:
    """Return V_a + V_b − V_ab (Cameron, Gelbach and Miller 2011).

    In a direction where that is negative, the cells' own variance V_ab takes its place.
    """
    if not np.isfinite(cells).all():
        return cells
    both = ways[0] + ways[1]
    lengths = np.sqrt(np.maximum(np.diag(both + cells), 1e-300))
    values, vectors = np.linalg.eigh((both + cells) / np.outer(lengths, lengths))
    spanned = values > 1e-12
    inverse = vectors[:, spanned] / np.sqrt(values[spanned]) / lengths[:, None]
    # In units of V_a + V_b + V_ab, where V_ab is s the two-way variance is 1 − 2s.
    shares, axes = np.linalg.eigh(inverse.T @ cells @ inverse)
    negative = shares > 0.5
    directions = (both + cells) @ inverse @ axes[:, negative]
    return both - cells + (directions * (3 * shares[negative] - 1)) @ directions.T


def _n_sampled(block: Block) -> tuple[float]:
    """Count the bags of a survey, those outside its domain too."""
    return (np.sum(block.outcome.columns.get("freq_weights", block.layout.n_bags)),)


def _is_design_based(setup: Setup, kind: str) -> bool:
    return kind == "survey" or (kind in ("cluster", "CR1") and setup.is_survey)


def _checked_kind(setup: Setup, cov_type: str | None, keywords: dict[str, Any]) -> str:
    """Return the name of the covariance in its usual case."""
    asked = cov_type or ("survey" if setup.is_survey else "nonrobust")
    kind = {name.lower(): name for name in COV_TYPES}.get(str(asked).lower(), asked)
    offered = [name for name in COV_TYPES if name != "HC3" or overdispersion.is_possible(setup)]
    check_choice("cov_type", kind, offered)
    if kind in ("cluster", "CR1", "CR3") and "groups" not in keywords:
        raise ValueError(
            f"cov_type={kind!r} needs cov_kwds={{'groups': ...}}: a column name or values."
        )
    if unknown := set(keywords) - set(COV_TYPES[kind]):
        raise ValueError(f"cov_type={kind!r} does not take cov_kwds {sorted(unknown)}.")
    if "lonely" in keywords:
        check_choice("lonely", keywords["lonely"], LONELY)
    setup.check("cov_type='nonrobust'" if kind == "nonrobust" else "A robust cov_type")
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
