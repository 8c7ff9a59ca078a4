"""A learnt formula: from a frame to a design matrix, on the fitted data or on new data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from statsmodels.tools.sm_exceptions import ValueWarning

from milr_stats._support import MOST_CELLS, Array, listing, warn
from milr_stats.formula.factors import Factor
from milr_stats.formula.namespace import Namespace, Unavailable

_CHUNK_ROWS = 8192


@dataclass(frozen=True, eq=False)
class Term:
    """A term's columns, from `start` to `stop`.

    Each of `pieces` is a row-wise product of factors, given as pairs of a position in the design's
    factors and a contrast matrix (None for a numeric factor).
    """

    name: str
    start: int
    stop: int
    pieces: list[list[tuple[int, Array | None]]]


@dataclass(frozen=True, eq=False)
class Design:
    """A formula with everything learnt from the data. `namespace` holds the caller's names."""

    formula: str
    response: Factor
    factors: list[Factor]
    terms: list[Term]
    names: list[str]
    namespace: Namespace

    @property
    def columns(self) -> list[Any]:
        """The columns of the data that the right-hand side reads."""
        return list(dict.fromkeys(name for factor in self.factors for name in factor.columns))

    def check_usable(self, frame: pd.DataFrame) -> None:
        """Check new data, and that the formula can be applied to it."""
        if absent := [name for name in self.columns if name not in frame.columns]:
            raise ValueError(
                f"The data lack the columns {listing(absent)}, which the formula uses."
            )
        for name, value in self.namespace.items():
            if isinstance(value, Unavailable):
                raise ValueError(
                    f"The formula uses {name!r}, {value.reason}, which was not saved. Supply it: "
                    f"milr_stats.load(path, eval_env={{{name!r}: {name}}})."
                )
        if dependent := [factor.code for factor in self.factors if not factor.rowwise]:
            warn(
                f"{listing(dependent)} is computed afresh from these rows, so it differs from the "
                "fit. Use center() or standardize(), or make it a column of the data.",
                ValueWarning,
            )

    def matrix(self, frame: pd.DataFrame, order: Array | None = None) -> Array:
        """Return the design, with NaN in rows that lack a value."""
        values = [self.values(factor, frame) for factor in self.factors] if len(frame) else []
        return self.assemble(values, len(frame), order)

    def values(self, factor: Factor, frame: pd.DataFrame) -> Array:
        """Return a factor's numbers or level codes."""
        absent = missing_inputs(factor, frame) if factor.states else np.zeros(1, dtype=bool)
        if not absent.any():
            return factor.coded(factor.evaluate(frame, self.namespace))
        # Stateful transforms do not take missing values.
        if absent.all():
            return (
                np.full((len(frame), 1), np.nan)
                if factor.levels is None
                else np.full(len(frame), -1)
            )
        present = self.values(factor, frame.loc[~absent, list(factor.columns)])
        filled = np.full((len(frame), *present.shape[1:]), np.nan if present.ndim == 2 else -1)
        filled[~absent] = present
        return filled

    def assemble(self, values: Sequence[Array], n_rows: int, order: Array | None = None) -> Array:
        """Multiply coded factors out, with the rows in the given order."""
        if n_rows * len(self.names) > MOST_CELLS:
            raise ValueError(
                f"The design would have {n_rows:,} rows and {len(self.names):,} columns, past the "
                f"limit of {MOST_CELLS:,} cells. Pass a scipy.sparse design, or a Dask DataFrame."
            )
        matrix = np.empty((n_rows, len(self.names)))
        for first in range(0, n_rows, _CHUNK_ROWS):
            chunk = slice(first, first + _CHUNK_ROWS)
            rows = chunk if order is None else order[chunk]
            for term in self.terms:
                pieces = [_product(piece, values, rows) for piece in term.pieces]
                matrix[chunk, term.start : term.stop] = (
                    pieces[0] if len(pieces) == 1 else np.hstack(pieces)
                )
        return matrix


def missing_inputs(factor: Factor, frame: pd.DataFrame) -> Array:
    """Mark the rows on which a column that the factor reads is missing."""
    gaps = [values.isna().to_numpy() for values in factor.inputs(frame).values()]
    return np.any([np.zeros(len(frame), dtype=bool), *gaps], axis=0)


def _product(piece: list[tuple[int, Array | None]], values: Sequence[Array], rows: Any) -> Array:
    product = None
    for position, contrast in piece:
        columns = values[position][rows]
        if contrast is not None:
            columns = np.where(columns[:, None] < 0, np.nan, contrast[columns])
        if product is not None:
            # As in patsy, the first factor's columns vary fastest.
            with np.errstate(invalid="ignore"):
                columns = (columns[:, :, None] * product[:, None, :]).reshape(len(columns), -1)
        product = columns
    return np.ones((1, 1)) if product is None else product
