"""The sparse algebra of two crossed levels of standard normal effects z.

A bag's instances are shifted by t = σ₁ z₁ + σ₂ z₂, or t = Z Λ z for all bags at once. Levels are in
the formula's order.
"""

from __future__ import annotations

from copy import copy
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from milr_stats._support import Array

# Entries of the inverse that are held at a time.
_INVERSE_ENTRIES = 1_000_000


class Crossing:
    """Which two effects each bag has. `codes` (2, n_bags) number each level's clusters from zero.

    In z, the level with more clusters comes first. Its block of the precision is diagonal, so the
    factor fills in among the other level's clusters alone.
    """

    def __init__(self, codes: Array) -> None:
        self.codes, self.sizes = codes, codes.max(axis=1) + 1
        self.n_effects, self.n_larger = int(self.sizes.sum()), int(self.sizes.max())
        #: The levels as z has them.
        self.order = np.argsort(-self.sizes, kind="stable")
        self._starts = self.n_larger * self.order[:, None]
        #: Each bag's two positions in z, and each effect's level.
        self.places, self.levels = codes + self._starts, self.order.repeat(self.sizes[self.order])
        #: The pairs of clusters that occur, shape (2, n_cells), and each bag's among them.
        keys, self.cell = np.unique(np.ravel_multi_index(codes, self.sizes), return_inverse=True)
        self.cells = np.array(np.unravel_index(keys, self.sizes))

    def pairs(self, codes: Array) -> Array:
        """Return the positions in z of pairs of clusters, with the larger level's first."""
        return (codes + self._starts)[self.order]

    def shifts(self, sds: Array, effects: Array) -> Array:
        """Return Z Λ z, for a vector of effects or for columns of them."""
        return self.design @ (effects.T * sds[self.levels]).T

    @cached_property
    def design(self) -> sparse.csr_array:
        """Z, shape (n_bags, n_effects)."""
        bags = np.tile(np.arange(self.places.shape[1]), 2)
        return sparse.csr_array((np.ones(len(bags)), (bags, self.places.ravel())))

    @cached_property
    def membership(self) -> sparse.csc_array:
        """Zᵀ, which sums over each cluster's bags."""
        return self.design.T

    @cached_property
    def pattern(self) -> sparse.csc_array:
        """The precision's entries, as positions in its diagonal followed by its cells' values."""
        own, pairs = np.arange(self.n_effects), self.pairs(self.cells)
        shared = self.n_effects + np.arange(pairs.shape[1])
        entries = np.hstack([[own, own], pairs, pairs[::-1]]).astype(np.int32)
        return sparse.csc_array((np.concatenate([own, shared, shared]), tuple(entries)))


class Precision:
    """I + Λ Zᵀ W Z Λ, factorised. The `weights` W are each bag's information on its shift."""

    def __init__(self, crossing: Crossing, sds: Array, weights: Array) -> None:
        # Building a sparse array afresh takes longer than factorising a small one.
        self.crossing, matrix = crossing, copy(crossing.pattern)
        self._diagonal = 1 + sds[crossing.levels] ** 2 * (crossing.membership @ weights)
        self._shared = sds.prod() * np.bincount(crossing.cell, weights)
        matrix.data = np.concatenate([self._diagonal, self._shared])[matrix.data]
        # Without pivoting, SuperLU's factors are those of Cholesky but for a scaling.
        try:
            self._factor = splu(matrix, "NATURAL", 0, options={"SymmetricMode": True})
        except RuntimeError as error:
            raise np.linalg.LinAlgError(str(error)) from error

    def solve(self, right: Array) -> Array:
        return self._factor.solve(right)

    def log_determinant(self) -> float:
        """It is not finite unless the matrix is positive definite."""
        return float(np.log(self._factor.U.diagonal()).sum())

    def inverse_at(self, rows: Array, columns: Array) -> Array:
        """Return entries of the inverse, whose `columns` are effects of the smaller level."""
        count, found = self.crossing.n_effects, np.empty(len(rows))
        width = max(1, _INVERSE_ENTRIES // count)
        for first in range(self.crossing.n_larger, count, width):
            if (wanted := (columns >= first) & (columns < first + width)).any():
                solved = self.solve(np.eye(count, min(width, count - first), -first, order="F"))
                found[wanted] = solved[rows[wanted], columns[wanted] - first]
        return found

    def moments(self) -> tuple[Array, Array]:
        """Return each effect's variance, and the covariance of each bag's two effects."""
        crossing = self.crossing
        pairs, smaller = (
            crossing.pairs(crossing.cells),
            np.arange(crossing.n_larger, crossing.n_effects),
        )
        found = self.inverse_at(*np.hstack([[smaller, smaller], pairs]))
        of_smaller, of_cells = np.split(found, [len(smaller)])
        # A row of the precision times that column of its inverse is one.
        rest = 1 - np.bincount(pairs[0], self._shared * of_cells)
        return np.append(rest / self._diagonal[: len(rest)], of_smaller), of_cells[crossing.cell]
