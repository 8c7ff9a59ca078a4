"""The fit without each cluster, by one scoring step: CR3, and what rests on one cluster alone."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np

from milr_stats._support import Array
from milr_stats.fitting.clusters import Clusters, LocalClusters, information
from milr_stats.fitting.fit import Fit
from milr_stats.likelihood.engine.blocks import Block
from milr_stats.likelihood.engine.derivatives import Level
from milr_stats.likelihood.engine.likelihood import Likelihood, Point
from milr_stats.likelihood.engine.products import cross_product, dense

# A share of an information or a variance that is only rounding.
_ROUNDING = 1e-7
# Where the likelihood does not add over bags, a cluster's share takes a pass over all the data. So
# many of the most influential get one. The rest hold too little for its precise size to matter.
_MOST_PASSES = 200


@dataclass(frozen=True, eq=False)
class Jackknife:
    """The `whole` fit at `theta`. Its information F has the inverse `root` @ `root`.T."""

    likelihood: Likelihood
    theta: Array
    level: Level
    whole: Point
    root: Array

    @classmethod
    def of(cls, likelihood: Likelihood, theta: Array) -> Jackknife:
        parameters = likelihood.parameters
        level = Level.EXPECTED if likelihood.unit.has_expected_information else Level.OBSERVED
        # No cluster moves a parameter off the edge of its range in one step.
        free = ~(parameters.is_folded & (theta == 0)) & (np.abs(theta) < parameters.bounds)
        theta = parameters.inside(theta)
        whole = likelihood.evaluate(theta, level)
        root = np.eye(len(theta))[:, free] @ inverse_root(information(whole)[np.ix_(free, free)])
        return cls(likelihood, theta, level, whole, root)

    def covariance(self, clusters: Clusters) -> tuple[Array, Array]:
        """Return (G − 1)/G × Σ d dᵀ, and `in_one_cluster`.

        Without cluster g the fit moves by d = (F − F_g)⁻¹ u_g.
        """
        count = len(clusters.weighted)
        exact, rest = np.ones(count, dtype=bool), []
        costly = not self.likelihood.is_divisible and count > _MOST_PASSES
        if costly and isinstance(clusters, LocalClusters):
            scores = self.likelihood.scores(self.theta)
            leverages = clusters.of_units(((scores @ self.root) ** 2).sum(axis=1))
            exact[np.argsort(leverages)[:-_MOST_PASSES]] = False
            rest = list(_from_scores(clusters, scores, ~exact))
        moves, alone = self._steps(chain(rest, self._shares(clusters, exact)))
        return (count - 1) / count * moves.T @ moves, alone

    def in_one_cluster(self, clusters: Clusters) -> Array:
        """Return, as rows, the directions of `theta` on which one cluster has all the information.

        That cluster's score is zero along them, so no clustered covariance can see their error.
        Each has a model-based variance of one.
        """
        # Only a cluster whose leverages add up to one can hold a direction, and few do.
        suspects = clusters.totals(self.likelihood, _leverages_in(self.likelihood)) > 0.99
        return self._steps(self._shares(clusters, suspects) if suspects.any() else iter(()))[1]

    def _shares(self, clusters: Clusters, chosen: Array) -> Iterator[tuple[Array, Array]]:
        return clusters.shares(self.likelihood, self.theta, self.whole, self.level, chosen)

    def _steps(self, shares: Iterator[tuple[Array, Array]]) -> tuple[Array, Array]:
        root, moves, alone = self.root, [], [np.empty((0, len(self.theta)))]
        for score, own in shares:
            # In units of the whole information, what the others hold lies between zero and one.
            left, directions = np.linalg.eigh(np.eye(root.shape[1]) - root.T @ own @ root)
            directions, held = root @ directions, left > _ROUNDING
            moves.append(directions[:, held] @ (score @ directions[:, held] / left[held]))
            alone.append(directions.T[np.abs(left) <= _ROUNDING])
        return np.array(moves), np.vstack(alone)


def inverse_root(matrix: Array) -> Array:
    """Return R, with R Rᵀ the inverse of an information. A flat direction spoils no other."""
    values, vectors = np.linalg.eigh(matrix)
    return vectors / np.sqrt(np.maximum(values, max(1e-16 * values.max(initial=0), 1e-100)))


def rests_on_one_cluster(fit: Fit, gradients: Array, share: float = _ROUNDING) -> Array:
    """Mark the gradients in `theta` of which over a `share` of the variance is unclustered."""
    if not fit.is_mle or (directions := fit.mle.in_one_cluster) is None:
        return np.zeros(len(gradients), dtype=bool)
    variances = np.einsum("ik,ik->i", gradients @ fit.predictor.cov, gradients)
    return ((gradients @ directions.T) ** 2).sum(axis=1) > share * variances


def without_clustered_error(fit: Fit, matrix: Array | None = None) -> Array:
    """Mark those among the parameters, or among the rows of `matrix` @ params."""
    matrix = np.eye(len(fit.theta)) if matrix is None else matrix
    return rests_on_one_cluster(fit, fit.parameters.gradient_in_theta(matrix))


def _from_scores(
    clusters: LocalClusters, scores: Array, chosen: Array
) -> Iterator[tuple[Array, Array]]:
    """Yield each cluster's score, with the outer products of its units' as the information."""
    unit = clusters.setup.unit
    copies = unit.weights(clusters.setup.sample("Clustering").weights)
    for units in clusters.members(unit.of_units(clusters.codes), chosen):
        yield copies[units] @ scores[units], (scores[units].T * copies[units]) @ scores[units]


def _leverages_in(likelihood: Likelihood) -> Callable[[Block], Array]:
    """Return the task that sums, by bag, the rows' leverages in the design with a constant."""
    products, totals, mass = likelihood.summands.sum(_row_moments)
    mean, scale = totals / mass, likelihood.basis.scale
    values, vectors = np.linalg.eigh(
        (products / mass - np.outer(mean, mean)) / np.outer(scale, scale)
    )
    varies = values > 1e-12
    root = vectors[:, varies] / np.sqrt(values[varies]) / scale[:, None]
    return partial(_leverages, root, mean @ root, mass)


def _row_moments(block: Block) -> tuple[Array, Array, float]:
    design, weights = block.design(), block.row_weights()
    return cross_product(design, weights), design.T @ weights, float(weights.sum())


def _leverages(root: Array, centre: Array, mass: float, block: Block) -> Array:
    distances = ((dense(block.design() @ root) - centre) ** 2).sum(axis=1)
    return block.layout.sum(block.row_weights() * (1 + distances)) / mass
