"""The two ways in to a model: arrays, and a formula with a frame."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from milr_stats._frames import as_frame, plain
from milr_stats._support import Array
from milr_stats.bags.arguments import Arguments
from milr_stats.bags.arrays import as_matrix, default_names, missing_rows
from milr_stats.bags.labels import Classes
from milr_stats.bags.rows import Rows
from milr_stats.bags.sample import Census, Sample, Spec
from milr_stats.bags.selection import Selection, check_any_left, select, take_rows
from milr_stats.formula.design import Design
from milr_stats.formula.factors import Value
from milr_stats.formula.learning import Draft


class Training(NamedTuple):
    spec: Spec
    census: Census
    sample: Sample


def from_arrays(endog: Any, exog: Any, arguments: Arguments) -> Training:
    matrix, frame = as_matrix(exog)
    index = getattr(frame, "index", None)
    if index is None and isinstance(endog, pd.Series) and arguments.bags is None:
        index = endog.index if len(endog) == matrix.shape[0] else None
    rows = Rows.of(matrix.shape[0], index, None, arguments.bags)
    # A plain array of bag labels is clear only when first appearance is also the sorted order.
    in_order = rows.ids if rows.ids.is_monotonic_increasing else None
    labels = plain(rows.match(endog, "endog", in_order))
    labels.name = "y" if labels.name is None else str(labels.name)
    names = default_names(matrix) if frame is None else [str(name) for name in frame.columns]
    gaps = missing_rows(matrix, names, rows.labels)
    used = np.ones(rows.n_rows, dtype=bool)
    if gaps:
        unnamed = (rows.codes < 0) | (arguments.bags is None)
        suspects = np.flatnonzero(unnamed & labels.isna().to_numpy())
        cells = matrix[suspects] if isinstance(matrix, np.ndarray) else matrix[suspects].toarray()
        # add_constant() puts a one even in an empty row.
        used[suspects] = ~(np.isnan(cells) | (cells == 1)).all(axis=1)
        gaps = {name: mask[used] for name, mask in gaps.items() if mask[used].any()}
    selection = select(rows, used, take_rows(labels, used), gaps, arguments)
    classes = _classes(selection, arguments, labels.name)
    kept = selection.grouping.grouped(take_rows(matrix, selection.kept))
    spec = Spec(labels.name, classes, names, None, frame is not None, **arguments.given())
    return Training(spec, selection.census(), selection.sample(kept, classes, None, frame))


def from_formula(
    formula: str, data: Any, subset: Any, environment: Mapping[str, Any], arguments: Arguments
) -> Training:
    frame = as_frame(data)
    reserved = arguments.columns(frame.columns)
    rows = Rows.of(len(frame), frame.index, frame, arguments.bags)
    borrowed = _borrowed_columns(formula, rows, environment)
    frame = frame.assign(**borrowed) if borrowed else frame
    draft = Draft.parse(formula, frame.columns, [*reserved, *borrowed], environment)
    selection, complete, values = select_from_frame(draft, frame, rows, subset, arguments)
    classes = _classes(selection, arguments, draft.response.code)
    design, coded = draft.learn(complete, values)
    exog = build_checked(design, selection, coded)
    spec = Spec(draft.response.code, classes, design.names, design, True, **arguments.given())
    return Training(spec, selection.census(), selection.sample(exog, classes, complete))


def select_from_frame(
    draft: Draft, frame: pd.DataFrame, rows: Rows, subset: Any, arguments: Arguments
) -> tuple[Selection, pd.DataFrame, dict[str, Value]]:
    """Return the selection, its rows of the columns in use, and factor values that still hold."""
    used = ~empty_rows(frame, rows, arguments.bags is None)
    labels = read_labels(draft, frame)
    if subset is not None:
        used &= rows.selected(subset)
        if labels.isna().any():
            # The one row that carries a bag's label may lie outside the subset.
            labels = labels.where(labels.notna(), labels.groupby(rows.codes).transform("first"))
    columns = list(dict.fromkeys(name for factor in draft.factors for name in factor.columns))
    inputs = take_rows(frame[columns], used)
    gaps, values = draft.scan(inputs) if len(inputs) else ({}, {})
    selection = select(rows, used, take_rows(labels, used), gaps, arguments)
    return selection, take_rows(inputs, selection.kept[used]), {} if gaps else values


def read_labels(formula: Draft | Design, frame: pd.DataFrame) -> pd.Series:
    """Evaluate the response. A comparison such as I(y == "a") must not fill in absent labels."""
    response = formula.response
    result = response.raw(frame, formula.namespace)
    result = result.data if hasattr(result, "contrast") else result
    if np.shape(result) != (len(frame),):
        raise ValueError(f"The response {response.code!r} must give one label for each row.")
    labels = plain(result).rename(response.code)
    if response.is_column:
        return labels
    gaps = [values.isna() for values in response.inputs(frame).values()]
    absent = (
        np.any(gaps, axis=0) if gaps and "na(" not in response.code else np.zeros(1, dtype=bool)
    )
    return labels.astype(object).mask(absent) if absent.any() else labels


def empty_rows(frame: pd.DataFrame, rows: Rows, without_ids: bool) -> Array:
    """Mark the rows that hold nothing at all, as spreadsheets leave them."""
    empty = np.ones(len(frame), dtype=bool) if without_ids else rows.codes < 0
    for name in frame:
        if not empty.any():
            break
        empty[empty] = plain(take_rows(frame[name], empty)).isna().to_numpy()
    return empty


def build_checked(design: Design, selection: Selection, coded: list[Array]) -> Array:
    """Assemble the design in bag order, and refuse anything in it that is not finite."""
    grouping = selection.grouping
    index = take_rows(selection.rows.labels, selection.kept)
    for factor, values in zip(design.factors, coded, strict=True):
        if factor.levels is None and missing_rows(values, [factor.code] * values.shape[1], index):
            raise ValueError(
                f"{factor.code!r} is not a number on some rows. Check that its input varies, is "
                "finite and is in range."
            )
    return design.assemble(coded, grouping.layout.n_rows, grouping.order)


def _classes(selection: Selection, arguments: Arguments, response: str) -> Classes:
    check_any_left(len(selection.live_labels), selection.dropped)
    selection.dropped.report()
    return arguments.classes.learn(selection.live_labels, response)


def _borrowed_columns(formula: str, rows: Rows, environment: Mapping[str, Any]) -> dict[str, Any]:
    """Find the caller's variables that the formula uses as columns."""

    borrowed = {}
    for name in set(re.findall(r"\w+", str(formula))).difference(pd.DataFrame(rows.frame).columns):
        value = environment.get(name)
        if isinstance(value, np.ndarray | pd.Series | list) and np.shape(value) == (rows.n_rows,):
            borrowed[name] = rows.match(value, name).array
    return borrowed
