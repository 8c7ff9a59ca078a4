"""A learnt formula: from a frame to a design matrix, on the fitted data or on new data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from milr_stats._records import Record
from milr_stats._support import MOST_CELLS, Array, listing
from milr_stats.frames.formula.dependence import holds_on_copies
from milr_stats.frames.formula.expressions import BAG_SIZE, Expression
from milr_stats.frames.formula.factors import Factor
from milr_stats.frames.formula.namespace import Namespace, Unavailable
from milr_stats.frames.formula.parsing import Cluster
from milr_stats.frames.formula.patsy_internals import Piece

_CHUNK_ROWS = 8192


@dataclass(frozen=True, eq=False)
class Term(Record):
    """A term's columns, from `start` to `stop`.

    Each of `pieces` is a row-wise product of factors, given as pairs of a position in the design's
    factors and a contrast matrix (None for a numeric factor).
    """

    name: str
    start: int
    stop: int
    pieces: list[Piece]


@dataclass(frozen=True, eq=False)
class Design(Record):
    """A formula with everything learnt from the data.

    `namespace` holds the caller's names. `clusters` are the levels of random intercepts, in the
    order written; they have no columns in the matrix. The matrix has the model's columns, and
    then those of any `rule_terms`, from the formula of `Attention`.
    """

    formula: str
    response: Factor
    factors: list[Factor]
    terms: list[Term]
    names: list[str]
    namespace: Namespace
    clusters: tuple[Cluster, ...] = ()
    rule_terms: Sequence[Term] = ()
    rule_names: Sequence[str] = ()

    @property
    def all_terms(self) -> list[Term]:
        return [*self.terms, *self.rule_terms]

    @property
    def all_names(self) -> list[str]:
        return [*self.names, *self.rule_names]

    @property
    def columns(self) -> list[Any]:
        """The columns of the data that the right-hand side reads."""
        return list(dict.fromkeys(name for factor in self.factors for name in factor.columns))

    def unavailable(self, factors: Sequence[Factor]) -> dict[str, Unavailable]:
        """Return what these factors use of the caller's, and was not saved."""
        used = (name for f in factors if not f.is_column for name in f.expression({}).names)
        found = {name: self.namespace[name] for name in sorted(used) if name in self.namespace}
        return {name: value for name, value in found.items() if isinstance(value, Unavailable)}

    def without_tables(self) -> Design:
        """Keep of the caller's data only single values, and settings such as a spline's knots."""
        computed = [factor for factor in (self.response, *self.factors) if not factor.is_column]
        as_data = {name for factor in computed for name in factor.expression({}).data_names()}
        tables = [
            name
            for name, value in self.namespace.items()
            if isinstance(value, pd.DataFrame | Mapping)
            or (name in as_data and pd.api.types.is_list_like(value))
        ]
        for factor in computed:
            for code, value in (factor.statistics or {}).items():
                if np.ndim(value) and Expression(code, factor.columns, {}).names & {*tables}:
                    raise ValueError(
                        f"The data cannot be removed, since the formula remembers {code!r}, which "
                        "holds values of your table. Make the term a column of the data."
                    )
        removed = dict.fromkeys(tables, Unavailable("a table of yours"))
        return replace(self, namespace=Namespace(self.namespace | removed))

    def check_usable(self, frame: pd.DataFrame) -> None:
        """Check new data, and that the formula can be applied to it."""
        if absent := [name for name in self.columns if name not in frame and name != BAG_SIZE]:
            raise ValueError(
                f"The data lack the columns {listing(absent)}, which the formula uses."
            )
        for name, value in self.unavailable(self.factors).items():
            raise ValueError(
                f"The formula uses {name!r}, {value.reason}, which was not saved. Supply it: "
                f"milr_stats.load(path, eval_env={{{name!r}: {name}}})."
            )
        if dependent := [factor.code for factor in self.factors if not factor.fits_new_rows]:
            raise ValueError(
                f"{listing(dependent)} depends on all rows at once, so other rows cannot be given "
                "the fit's values. Make it a column of the data, or write it with statistics such "
                "as x.max() and x.quantile(0.9), which are remembered."
            )

    def matrix(self, frame: pd.DataFrame, order: Array | None = None) -> Array:
        """Return the design, with NaN in rows that lack a value."""
        values = [self.values(factor, frame) for factor in self.factors] if len(frame) else []
        # A factor that has no value on any row has no width either.
        if any(one.ndim == 2 and np.isnan(one[0]).all() and np.isnan(one).all() for one in values):
            return np.full((len(frame), len(self.all_names)), np.nan)
        return self.assemble(values, len(frame), order)

    def values(self, factor: Factor, frame: pd.DataFrame) -> Array:
        """Return a factor's numbers or level codes."""
        return factor.coded(factor.evaluate(frame, self.namespace))

    def check_counts(self, frame: pd.DataFrame, counts: Array | None) -> None:
        """Refuse a term that looks at other rows, if it matters that it sees each only once."""
        if counts is None:
            return
        for factor in self.factors:
            if not factor.rowwise and not holds_on_copies(factor, frame, counts, self.namespace):
                raise ValueError(
                    f"{factor.code!r} looks at other rows, and would see each once whatever its "
                    "count. Make it a column of the data, weighted by the counts as you intend."
                )

    def relearnt(self, frame: pd.DataFrame, counts: Array | None) -> Design:
        """Return the design with the same columns, but with what these rows alone teach it."""

        def again(factor: Factor) -> Factor:
            # Other breaks in pd.cut() would make other levels.
            binned = any(isinstance(level, pd.Interval) for level in factor.levels or ())
            if binned or factor.is_column:
                return factor
            blank = replace(factor, states={}, statistics=None)
            rows = factor.instances(frame, counts) if factor.states or factor.statistics else frame
            return blank.evaluate(rows, self.namespace).factor

        return replace(self, factors=[again(factor) for factor in self.factors])

    @property
    def learns(self) -> bool:
        """Whether its values, and not only its levels, depend on the rows that it was fitted to."""
        return any(f.states or f.statistics or not f.rowwise for f in self.factors)

    def assemble(self, values: Sequence[Array], n_rows: int, order: Array | None = None) -> Array:
        """Multiply coded factors out, with the rows in the given order."""
        check_cells(n_rows, len(self.all_names))
        matrix = np.empty((n_rows, len(self.all_names)))
        for first in range(0, n_rows, _CHUNK_ROWS):
            chunk = slice(first, first + _CHUNK_ROWS)
            rows = chunk if order is None else order[chunk]
            for term in self.all_terms:
                pieces = [_product(piece, values, rows) for piece in term.pieces]
                matrix[chunk, term.start : term.stop] = (
                    pieces[0] if len(pieces) == 1 else np.hstack(pieces)
                )
        return matrix


def check_cells(n_rows: int, n_columns: int) -> None:
    if n_rows * n_columns > MOST_CELLS:
        raise ValueError(
            f"The design would have {n_rows:,} rows and {n_columns:,} columns, past the limit of "
            f"{MOST_CELLS:,} cells. Pass a scipy.sparse design, or a Dask DataFrame."
        )


def _product(piece: Piece, values: Sequence[Array], rows: Any) -> Array:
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
