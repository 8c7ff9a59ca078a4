"""The few matrix products that the engine needs, for dense and sparse designs alike.

Passes over large data use `np.dot` for a small result, as `@` then keeps other threads waiting.
"""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from scipy import sparse

from milr_stats._support import Array
from milr_stats.frames.bags.layout import Layout

#: A dense 2-D array or a CSR array.
Matrix: TypeAlias = Any

_CHUNK_CELLS = 40_000
_MIN_CHUNK_ROWS = 1024
_FEW_VECTORS = 3


class Copies(NamedTuple):
    """A block-diagonal design that repeats one matrix. It serves for values and scores only."""

    design: Matrix
    n_copies: int

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.design.shape
        return self.n_copies * rows, self.n_copies * columns


class InPlace(NamedTuple):
    """The design `rows` − `shift`, never formed. It serves for values and scores only.

    Products are in the rows' own precision, and are summed across blocks in float64.
    """

    rows: Array
    shift: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows.shape


def dense(matrix: Matrix) -> Array:
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


def row_products(coefficients: Array, design: Matrix) -> Array:
    """Return coefficients @ designᵀ, shape (K, n_rows), without transposing a sparse design."""
    if isinstance(design, np.ndarray):
        return coefficients @ design.T
    if isinstance(design, InPlace):
        narrow = coefficients.astype(design.rows.dtype)
        return _times(narrow, design.rows.T) - narrow @ design.shift[:, None]
    if isinstance(design, Copies):
        apart = coefficients.reshape(len(coefficients) * design.n_copies, -1)
        return row_products(apart, design.design).reshape(len(coefficients), -1)
    return np.ascontiguousarray((design @ coefficients.T).T)


def column_products(weights: Array, design: Matrix) -> Array:
    """Return weights @ design, shape (K, n_columns)."""
    if isinstance(design, InPlace):
        # Denormal numbers would slow the product tenfold.
        narrow = np.where(np.abs(weights) > 1e-25, weights, 0).astype(design.rows.dtype)
        totals = narrow.sum(axis=1, dtype=float)[:, None]
        return _times(narrow, design.rows) - totals * design.shift
    if isinstance(design, Copies):
        apart = weights.reshape(len(weights) * design.n_copies, -1)
        return column_products(apart, design.design).reshape(len(weights), -1)
    return weights @ design if isinstance(design, np.ndarray) else (design.T @ weights.T).T


def _times(vectors: Array, matrix: Array) -> Array:
    """Multiply a few vectors one by one: for several, BLAS first copies the matrix."""
    return (vectors[:, None] @ matrix)[:, 0] if len(vectors) <= _FEW_VECTORS else vectors @ matrix


def scale_rows(matrix: Matrix, weights: Array) -> Matrix:
    if isinstance(matrix, np.ndarray):
        return matrix * weights[:, None]
    values = matrix.data * weights.repeat(np.diff(matrix.indptr))
    return sparse.csr_array((values, matrix.indices, matrix.indptr), shape=matrix.shape)


def bag_sums(design: Matrix, layout: Layout, weights: Array) -> Matrix:
    """Return each bag's weighted sum of rows, shape (n_bags, n_columns)."""
    if layout.singletons:
        return scale_rows(design, weights)
    # Building a sparse matrix anew takes longer than a small product does.
    summing = copy(layout.membership)
    summing.data = np.ascontiguousarray(weights, dtype=float)
    return summing @ design


def cross_product(matrix: Matrix, weights: Array) -> Array:
    """Return matrixᵀ diag(weights) matrix as a dense array."""
    if not isinstance(matrix, np.ndarray):
        return dense(scale_rows(matrix, weights).T @ matrix)
    chunk = max(_MIN_CHUNK_ROWS, _CHUNK_CELLS // max(1, matrix.shape[1]))
    # Scaling along the long axis is faster when there are few columns.
    order: Any = "C" if matrix.shape[1] < 10 else "K"
    if len(matrix) <= chunk:
        return np.multiply(matrix.T, weights, order=order) @ matrix
    total = np.zeros((matrix.shape[1],) * 2)
    # In chunks, so that the scaled copy stays in cache even for an enormous bag.
    for first in range(0, len(matrix), chunk):
        rows = slice(first, first + chunk)
        total += np.dot(np.multiply(matrix[rows].T, weights[rows], order=order), matrix[rows])
    return total


def side_by_side(matrices: Sequence[Matrix]) -> Matrix:
    if isinstance(matrices[0], np.ndarray):
        return np.hstack(matrices)
    return sparse.hstack([sparse.csr_array(part) for part in matrices], format="csr")


def stacked(matrices: Sequence[Matrix]) -> Matrix:
    if isinstance(matrices[0], np.ndarray):
        return np.vstack(matrices)
    return sparse.vstack(matrices, format="csr")
