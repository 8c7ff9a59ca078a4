"""The few matrix products that the engine needs, for dense and sparse designs alike."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from scipy import sparse

from milr_stats._support import Array
from milr_stats.bags.layout import Layout

#: A dense 2-D array or a CSR array.
Matrix: TypeAlias = Any

_CHUNK_ROWS = 2048


def dense(matrix: Matrix) -> Array:
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


def row_products(coefficients: Array, design: Matrix) -> Array:
    """Return coefficients @ designᵀ, shape (K, n_rows), without transposing a sparse design."""
    if isinstance(design, np.ndarray):
        return coefficients @ design.T
    return np.ascontiguousarray((design @ coefficients.T).T)


def column_products(weights: Array, design: Matrix) -> Array:
    """Return weights @ design, shape (K, n_columns)."""
    return weights @ design if isinstance(design, np.ndarray) else (design.T @ weights.T).T


def scale_rows(matrix: Matrix, weights: Array) -> Matrix:
    if isinstance(matrix, np.ndarray):
        return matrix * weights[:, None]
    values = matrix.data * weights.repeat(np.diff(matrix.indptr))
    return sparse.csr_array((values, matrix.indices, matrix.indptr), shape=matrix.shape)


def bag_sums(design: Matrix, layout: Layout, weights: Array) -> Matrix:
    """Return each bag's weighted sum of rows, shape (n_bags, n_columns)."""
    if layout.singletons:
        return scale_rows(design, weights)
    parts = (np.ascontiguousarray(weights), np.arange(layout.n_rows), layout.bounds)
    return sparse.csr_array(parts, shape=(layout.n_bags, layout.n_rows)) @ design


def cross_product(left: Matrix, weights: Array, right: Matrix | None = None) -> Array:
    """Return leftᵀ diag(weights) right as a dense array; `right` defaults to `left`."""
    right = left if right is None else right
    if not isinstance(left, np.ndarray):
        return dense(scale_rows(left, weights).T @ right)
    total = np.zeros((left.shape[1], right.shape[1]))
    # In chunks, so that the scaled copy stays in cache even for an enormous bag.
    for first in range(0, len(left), _CHUNK_ROWS):
        rows = slice(first, first + _CHUNK_ROWS)
        total += (left[rows].T * weights[rows]) @ right[rows]
    return total


def side_by_side(matrices: Sequence[Matrix]) -> Matrix:
    if isinstance(matrices[0], np.ndarray):
        return np.hstack(matrices)
    return sparse.hstack(matrices, format="csr")


def stacked(matrices: Sequence[Matrix]) -> Matrix:
    if isinstance(matrices[0], np.ndarray):
        return np.vstack(matrices)
    return sparse.vstack(matrices, format="csr")
