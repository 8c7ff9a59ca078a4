"""The two kinds of table that `read` takes, for a fit or as new data: arrays, and a formula's."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from milr_stats._support import Array, listing
from milr_stats.frames.bags.arrays import as_matrix, default_names, missing_rows
from milr_stats.frames.bags.clusters import with_clusters
from milr_stats.frames.bags.labels import Response
from milr_stats.frames.bags.reading import Reading, conclude, read, tally
from milr_stats.frames.bags.request import Request
from milr_stats.frames.bags.rows import Rows, take_rows
from milr_stats.frames.bags.sample import DataSummary, Sample, Spec
from milr_stats.frames.formula.design import Design
from milr_stats.frames.formula.expressions import BAG_SIZE
from milr_stats.frames.formula.factors import Value
from milr_stats.frames.formula.learning import Draft
from milr_stats.frames.values import as_frame, own_index, plain, to_pandas


class FormulaData(NamedTuple):
    """The arguments of `from_formula`. `environment` holds the caller's names.

    Without `intercept`, that column is dropped after the factors are coded as if it were there.
    """

    formula: str
    data: Any
    subset: Any
    environment: Mapping[str, Any]
    intercept: bool = True
    of_rule: str | None = None

    def draft(self, columns: pd.Index, reserved: list[Any]) -> Draft:
        return Draft.parse(
            self.formula, columns, reserved, self.environment, self.intercept, self.of_rule
        )


class ArrayTable:
    """A design that is given directly."""

    def __init__(self, matrix: Any, names: list[str], rows: Rows, labels: Any = None) -> None:
        self.matrix, self.rows, self.labels = matrix, rows, labels
        self.offered = np.ones(rows.n_rows, dtype=bool)
        self.missing = missing_rows(matrix, names, rows.labels)

    def gaps(self, reading: Reading) -> dict[str, Array]:
        masks = {name: mask[reading.kept] for name, mask in self.missing.items()}
        return {name: mask for name, mask in masks.items() if mask.any()}

    def exog(self, reading: Reading) -> Any:
        return reading.grouping.grouped(take_rows(self.matrix, reading.kept))


class FormulaTable:
    """A frame under a formula that is a `Draft` in a fit, and a `Design` on new data."""

    def __init__(
        self, formula: Any, frame: pd.DataFrame, rows: Rows, request: Request, labelled: bool = True
    ) -> None:
        self.formula, self.frame, self.rows = formula, frame, rows
        self.response: Any = (
            formula.response.uncoded(frame, formula.namespace) if labelled else None
        )
        self.labels = None if self.response is None else _labels(self.response, request.response)
        # Without ids, an empty row of new data still gets its place in the output.
        unnamed = np.full(len(frame), request.response is not None)
        self.offered = ~_empty_rows(frame, unnamed if request.bags is None else rows.codes < 0)
        self._scanned: tuple[Array | None, dict[str, Value]] = None, {}

    def restrict(self, subset: Any) -> None:
        self.offered &= self.rows.selected(subset)
        if self.labels is not None and self.labels.isna().any():
            # The one row that carries a bag's label may lie outside the subset.
            first = self.labels.groupby(self.rows.codes).transform("first")
            self.labels = self.labels.where(self.labels.notna(), first)

    def relabelled(self, reading: Reading, choice: Any) -> Reading:
        """Evaluate a response such as I(y > y.median()) again, on the rows that stay."""
        response, kept = self.formula.response, reading.kept
        if response.is_column or kept.all() or not kept.any():
            return reading
        again = response.uncoded(self.frame[kept], self.formula.namespace)
        labels = reading.grouping.one_per_bag(_labels(again, choice), "labels")
        if labels.isna().any():
            # Some label stood only on a row that has gone.
            return reading
        self.response = again
        return reading.labelled(labels, choice)

    def inputs(self, reading: Reading) -> pd.DataFrame:
        """Return the reading's rows of the columns that the terms read."""
        names = dict.fromkeys(name for factor in self.formula.factors for name in factor.columns)
        inputs = take_rows(self.frame[[name for name in names if name != BAG_SIZE]], reading.kept)
        if BAG_SIZE not in names:
            return inputs
        return inputs.assign(**{BAG_SIZE: reading.sizes()[reading.grouping.codes].astype(float)})

    def gaps(self, reading: Reading) -> dict[str, Array]:
        if not reading.kept.any():
            return {}
        if isinstance(self.formula, Design):
            self.matrix = self.formula.matrix(self.inputs(reading))
            return missing_rows(self.matrix, self.formula.all_names, reading.index)
        gaps, values = self.formula.scan(self.inputs(reading))
        self._scanned = reading.kept, values
        return gaps

    def known(self, reading: Reading) -> dict[str, Value]:
        """Return the values that the search for gaps found, if its rows all stayed."""
        kept, values = self._scanned
        return values if kept is reading.kept else {}


def from_arrays(endog: Any, exog: Any, request: Request) -> tuple[Spec, DataSummary, Sample]:
    matrix, frame = as_matrix(exog)
    index = own_index(exog)
    if index is None and isinstance(endog, pd.Series) and request.bags is None:
        index = endog.index if len(endog) == matrix.shape[0] else None
    rows = Rows.of(matrix.shape[0], index, None, request.bags)
    labels = plain(rows.match(endog, "endog", per_bag=True))
    labels.name = "y" if labels.name is None else str(labels.name)
    names = default_names(matrix) if frame is None else [str(name) for name in frame.columns]
    table = ArrayTable(matrix, names, rows, labels)
    if table.missing:
        unnamed = (rows.codes < 0) | (request.bags is None)
        suspects = np.flatnonzero(unnamed & labels.isna().to_numpy())
        cells = matrix[suspects] if isinstance(matrix, np.ndarray) else matrix[suspects].toarray()
        # add_constant() puts a one even in an empty row.
        table.offered[suspects] = ~(np.isnan(cells) | (cells == 1)).all(axis=1)
    reading = read(table, request)
    learnt, summary = conclude([tally(reading)], request, ())
    spec = Spec(names=names, design=None, by_name=frame is not None, **learnt)
    return spec, summary, reading.sample(table.exog(reading), spec, owner=frame)


def from_formula(given: FormulaData, request: Request) -> tuple[Spec, DataSummary, Sample]:
    frame = as_frame(given.data)
    rows = Rows.of(len(frame), own_index(given.data), frame, request.bags)
    reserved = request.reserved(frame.columns)
    draft = given.draft(frame.columns, reserved)
    if outside := draft.outside_columns(len(frame)):
        matched = {name: rows.match(values, name).array for name, values in outside.items()}
        frame = pd.concat([frame, pd.DataFrame(matched, frame.index, copy=True)], axis=1)
        draft = given.draft(frame.columns, [*reserved, *outside])
    request = with_clusters(request, draft.clusters)
    table = FormulaTable(draft, frame, rows, request)
    if given.subset is not None:
        table.restrict(given.subset)
    reading = table.relabelled(read(table, request), request.response)
    learnt, summary = conclude([tally(reading)], request, frame.columns)
    inputs = table.inputs(reading)
    design, coded = draft.learn(
        inputs, table.known(reading), reading.grouping.codes, reading.counts
    )
    design = replace(design, response=table.response.factor)
    spec = Spec(names=design.names, design=design, by_name=True, **learnt)
    return (
        spec,
        summary,
        reading.sample(
            assembled(design, reading, coded),
            spec,
            frame=inputs,
            n_rule_columns=len(design.rule_names),
        ),
    )


def assembled(design: Design, reading: Reading, coded: list[Array]) -> Array:
    """Assemble a fit's design in bag order, and refuse anything in it that is not finite."""
    for factor, values in zip(design.factors, coded, strict=True):
        if factor.levels is None and missing_rows(
            values, [factor.code] * values.shape[1], reading.index
        ):
            raise ValueError(
                f"{factor.code!r} is not a number on some rows. Check that its input varies, is "
                "finite and is in range."
            )
    return design.assemble(coded, reading.grouping.layout.n_rows, reading.grouping.order)


class NewData:
    """The data and `keywords` of a prediction. With `singly`, each row stands alone."""

    def __init__(self, exog: Any = None, singly: bool = False, **keywords: Any) -> None:
        self.exog, self.singly, self.keywords = exog, singly, keywords

    def request(self, spec: Spec) -> Request:
        sized = spec.design is not None and BAG_SIZE in spec.design.columns
        available = getattr(self.exog, "columns", ())
        return Request.to_predict(spec, self.keywords, available, self.singly and not sized)

    def read(self, spec: Spec, with_labels: bool = False) -> Sample:
        """Validate the data. No row is dropped: one that lacks a value is marked instead."""
        index, design = own_index(self.exog), spec.design
        data = to_pandas(self.exog) if design is None else as_frame(self.exog)
        request = NewData(data, self.singly, **self.keywords).request(spec)
        if design is None:
            matrix = _matrix_like_the_fits(data, spec)
            frame = data if isinstance(data, pd.DataFrame) else None
            rows = Rows.of(matrix.shape[0], index, frame, request.bags)
            reading = read(arrays := ArrayTable(matrix, spec.names, rows), request)
            return reading.sample(arrays.exog(reading), spec)
        design.check_usable(data)
        if isinstance(request.bags, str) and request.bags not in data.columns:
            raise ValueError(
                f"The data have no column {request.bags!r} for bags. Add it or pass bags=. For "
                "rows on their own, use get_prediction(data, which='instance')."
            )
        needed = design.response.columns
        labelled = with_labels and len(needed) > 0 and all(name in data for name in needed)
        labelled = labelled and not design.unavailable([design.response])
        rows = Rows.of(len(data), index, data, request.bags)
        table = FormulaTable(design, data, rows, request, labelled)
        reading = read(table, request)
        design.check_counts(inputs := table.inputs(reading), reading.counts)
        matrix = table.matrix if reading.kept.any() else np.empty((0, len(design.all_names)))
        return reading.sample(
            reading.grouping.grouped(matrix),
            spec,
            frame=inputs,
            n_rule_columns=len(design.rule_names),
        )


def _matrix_like_the_fits(exog: Any, spec: Spec) -> Any:
    if spec.by_name and isinstance(exog, pd.DataFrame):
        exog = exog.rename(columns=str)
        if absent := [name for name in spec.names if name not in exog.columns]:
            raise ValueError(f"The data lack the columns {listing(absent)}, which the fit had.")
        exog = exog[spec.names]
    matrix = as_matrix(exog)[0]
    if matrix.shape[1] != len(spec.names):
        raise ValueError(
            f"exog has {matrix.shape[1]} columns, but the fit had {len(spec.names)}: "
            f"{listing(spec.names)}. No constant is added."
        )
    return matrix


def _labels(response: Value, choice: Response | None) -> pd.Series:
    code = response.factor.code
    if response.labels is None:
        raise ValueError(f"The response {code!r} must give one label for each row.")
    labels = response.labels.rename(code)
    if response.declared and choice is not None:
        return choice.in_stated_order(labels, response.levels, response.contrast)
    return labels


def _empty_rows(frame: pd.DataFrame, empty: Array) -> Array:
    """Narrow a mask down to the rows that hold nothing at all, as spreadsheets leave them."""
    for name in frame:
        if not empty.any():
            break
        empty[empty] = plain(take_rows(frame[name], empty)).isna().to_numpy()
    return empty
