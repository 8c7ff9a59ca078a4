"""Changed designs: those that a marginal effect compares, and those with a variable held fixed."""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from milr_stats._support import MOST_CELLS, Array, check_choice, listing
from milr_stats.frames.bags.sample import Sample, Spec
from milr_stats.frames.formula.design import Design
from milr_stats.frames.formula.expressions import BAG_SIZE
from milr_stats.frames.values import numeric, plain
from milr_stats.likelihood.engine.basis import Basis
from milr_stats.likelihood.engine.products import dense

# Central differences move a column by this share of its spread: about the cube root of the
# machine's precision, which balances rounding against curvature.
_STEP = 1e-5


class Change(NamedTuple):
    """An effect is (mean under `after` − mean under `before`) / `distance`.

    Both designs are in bag order, and have the basis' shift subtracted already: far from zero, a
    small step would be lost to rounding. So evaluate them in a basis whose shift is zero.
    """

    name: str
    before: Array
    after: Array
    distance: float = 1.0


def changes(
    sample: Sample,
    spec: Spec,
    basis: Basis,
    *,
    at: str = "overall",
    atexog: Any = None,
    dummy: bool = False,
) -> Iterator[Change]:
    """Yield the designs to compare for each effect. The options are those of `get_margeff`."""
    check_choice("at", at, ("overall", "mean"))
    scenario = _Scenario.of(sample, spec, atexog)
    if count := sample.n_rule_columns:
        scales = np.maximum(sample.exog[:, -count:].std(axis=0), 1e-300)
        basis = replace(
            basis, scale=np.append(basis.scale, scales), shift=np.pad(basis.shift, (0, count))
        )
    layout = sample.grouping.layout
    weights = layout.expand(sample.weights) * sample.columns.get("counts", 1)

    def placed(rows: Array) -> Array:
        if at == "overall":
            return rows
        return np.tile(np.average(rows, axis=0, weights=weights), (layout.n_rows, 1))

    if spec.design is None:
        moves = _column_moves(scenario, basis.intercept, dummy)
    else:
        moves = _variable_moves(scenario, spec.design, basis.scale, dummy)
    centre = placed(scenario.pinned(scenario.rows()) - basis.shift)
    for name, *designs in moves:
        if len(designs) == 2:
            # A dummy column goes from 0 to 1 even if atexog holds it, as in statsmodels.
            moved = (designs[0] != designs[1]).any(axis=0)
            before, after = (np.where(moved, d, scenario.pinned(d)) - basis.shift for d in designs)
            yield Change(name, placed(before), placed(after))
        else:
            slopes = placed(designs[0])
            step = _STEP / max(np.abs(slopes / basis.scale).max(), 1e-300)
            yield Change(name, centre - step * slopes, centre + step * slopes, 2 * step)


def design_at(sample: Sample, spec: Spec, values: Mapping[Any, Any]) -> Array:
    """Return the design, in bag order and unshifted, with variables set to `values` on all rows."""
    scenario = _Scenario.of(sample, spec, values)
    return scenario.pinned(scenario.rows())


@dataclass(frozen=True, eq=False)
class _Scenario:
    """The fitted rows, with some `variables` of the data and `columns` of the design held."""

    sample: Sample
    spec: Spec
    variables: dict[Any, Any]
    columns: dict[int, Array]

    @classmethod
    def of(cls, sample: Sample, spec: Spec, held: Any) -> _Scenario:
        n_rows, n_columns = sample.exog.shape
        if spec.design is None and n_rows * n_columns > MOST_CELLS / 10:
            raise ValueError(f"Effects are limited to {MOST_CELLS // 10:,} cells of design.")
        if isinstance(held, np.ndarray) and held.shape[-1:] == (n_columns,):
            held = dict(enumerate(held.T))
        if not isinstance(held, Mapping | pd.Series | None):
            raise TypeError("atexog must map names or column positions to values: {'age': 60}.")
        known = [] if spec.design is None else [c for c in spec.design.columns if c != BAG_SIZE]
        variables, columns = {}, {}
        for key, value in ({} if held is None else held).items():
            if np.shape(value) not in ((), (n_rows,)) or np.any(pd.isna(value)):
                raise ValueError(f"Hold {key!r} at one value, or at one for each fitted row.")
            if isinstance(value, pd.Series) and not value.index.equals(sample.index):
                raise ValueError(f"The index of the values for {key!r} is not the fitted rows'.")
            by_position = isinstance(key, numbers.Integral) and -n_columns <= int(key) < n_columns
            if key in known and not by_position:
                variables[key] = value
            elif by_position or key in spec.names:
                column = np.broadcast_to(pd.to_numeric(value, errors="coerce"), n_rows)
                if not np.isfinite(column).all():
                    raise ValueError(f"The column {key!r} can be held only at a finite number.")
                position = int(key) if by_position else spec.names.index(key)
                columns[position] = sample.grouping.grouped(column)
            else:
                raise ValueError(
                    f"{key!r} is not a variable of the model. Use one of "
                    f"{listing(known or spec.names, 20)}, or a column's position in the design."
                )
        return cls(sample, spec, variables, columns)

    @cached_property
    def frame(self) -> pd.DataFrame:
        return _with(pd.DataFrame(self.sample.frame), self.variables)

    @cached_property
    def coded(self) -> list[Array]:
        """Each factor's values."""
        design = self.spec.design
        assert design is not None
        _check_rowwise([f for f in design.factors if set(f.columns) & set(self.variables)])
        coded = [design.values(factor, self.frame) for factor in design.factors]
        for factor, values in zip(design.factors, coded, strict=True):
            if not np.isfinite(values).all() or (factor.levels is not None and values.min() < 0):
                raise ValueError(f"{factor.code!r} is not defined at {self.variables}.")
        return coded

    def rows(self, factors: Mapping[int, Array] | None = None) -> Array:
        """Return the design, in which the `factors` at some positions have other values."""
        design = self.spec.design
        if design is None or not (factors or self.variables):
            return dense(self.sample.exog)
        coded = [(factors or {}).get(at, values) for at, values in enumerate(self.coded)]
        return design.assemble(coded, len(self.frame), self.sample.grouping.order)

    def pinned(self, rows: Array) -> Array:
        rows = rows.astype(float, copy=bool(self.columns))
        for position, column in self.columns.items():
            rows[:, position] = column
        return rows


#: An effect's name, then the designs before and after a jump, or the design's slopes alone.
_Move = tuple[str, Array, Array] | tuple[str, Array]


def _column_moves(scenario: _Scenario, intercept: int | None, dummy: bool) -> Iterator[_Move]:
    rows = scenario.rows()
    for at, name in enumerate(scenario.spec.names):
        column = np.arange(rows.shape[1]) == at
        if at == intercept:
            continue
        if dummy and np.isin(rows[:, at], (0, 1)).all():
            yield name, np.where(column, 0, rows), np.where(column, 1, rows)
        else:
            yield name, np.broadcast_to(1.0 * column, rows.shape)


def _variable_moves(
    scenario: _Scenario, design: Design, scale: Array, dummy: bool
) -> Iterator[_Move]:
    """Move each variable once, through every term that uses it, in the order of the terms."""
    frame, factors = pd.DataFrame(scenario.sample.frame), design.factors
    _check_rowwise([factor for factor in factors if factor.levels is None])
    in_terms = [at for term in design.all_terms for piece in term.pieces for at, _ in piece]
    positions = list(dict.fromkeys(in_terms))
    data = {name: plain(frame[name]) for name in design.columns if name != BAG_SIZE}
    settings = {at: _settings(design, at, frame) for at in positions}
    # The first factor whose levels are a column's values speaks for that column.
    speaker = {factors[at].columns[0]: at for at in positions[::-1] if settings[at]}
    binary = [name for name in data if dummy and data[name].isin((0, 1)).all()]
    jumping = {*speaker, *binary, BAG_SIZE}

    def rows_with(name: Any, value: Any) -> Array:
        moved = _with(scenario.frame, {name: value})
        # A small shift leaves the level of a factor such as I(x > 0) as it is.
        users = [at for at in positions if name in factors[at].columns]
        users = [at for at in users if name in jumping or factors[at].levels is None]
        _check_rowwise([factors[at] for at in users])
        return scenario.rows({at: design.values(factors[at], moved) for at in users})

    def rows_at_level(at: int, code: int) -> Array:
        if settings[at]:
            return rows_with(factors[at].columns[0], settings[at][code])
        return scenario.rows({at: np.full(len(frame), code)})

    def slopes(name: Any) -> Array:
        low, high = _neighbours(numeric(data[name], name), numeric(scenario.frame[name], name))
        before, after = rows_with(name, low), rows_with(name, high)
        rise = after - before
        # No smooth term moves a tenth of its size in so small a step: np.where(x >= 1, 1, 0) does.
        rise[np.abs(rise) > 0.1 * np.maximum(scale, np.abs(before))] = 0
        # A value that is missing, and that a term fills in, does not move.
        return rise / scenario.sample.grouping.grouped(np.fmax(high - low, 1e-300))[:, None]

    done = {*speaker, BAG_SIZE}
    for at in positions:
        factor = factors[at]
        if factor.levels is not None and (at in speaker.values() or set(factor.columns) - jumping):
            reference = _reference_level(design, at)
            before = rows_at_level(at, reference)
            for code, level in enumerate(factor.levels):
                if code != reference:
                    yield f"{factor.code}[T.{level}]", before, rows_at_level(at, code)
            continue
        for name in (name for name in factor.columns if name not in done):
            done.add(name)
            if name in binary:
                zero, one = np.array([0, 1], dtype=bool if data[name].dtype == bool else int)
                yield str(name), rows_with(name, zero), rows_with(name, one)
            elif data[name].dtype.kind in "iuf":
                yield str(name), slopes(name)


def _with(frame: pd.DataFrame, values: Mapping[Any, Any]) -> pd.DataFrame:
    changed = frame.copy(deep=False)
    for name, value in values.items():
        changed[name] = value
        dtype = frame[name].dtype
        if isinstance(dtype, pd.CategoricalDtype) and changed[name].isin(dtype.categories).all():
            changed[name] = changed[name].astype(dtype)
    return changed


def _settings(design: Design, position: int, frame: pd.DataFrame) -> list[Any]:
    """Return the value of a factor's column for each level, if they pair off one to one."""
    factor = design.factors[position]
    if factor.levels is None or len(factor.columns) != 1 or BAG_SIZE in factor.columns:
        return []
    column = frame[factor.columns[0]]
    first_rows = np.unique(design.values(factor, frame), return_index=True)[1]
    paired = len(first_rows) == len(factor.levels) == column.nunique(dropna=False)
    return list(column.array[first_rows]) if paired and factor.rowwise else []


def _neighbours(observed: Array, values: Array) -> tuple[Array, Array]:
    """Return values a little below and above, but not past the range, where log() may fail."""
    least, most = np.nanmin([observed, values]), np.nanmax([observed, values])
    spread = np.nanstd(observed) or most - least
    # Far from zero the values have fewer digits to spare, and the best step grows.
    step = np.maximum(_STEP * spread, np.cbrt(np.spacing(np.abs(values)) * spread**2))
    step = np.minimum(step, 1e-3 * values) if least > 0 else step
    return np.maximum(values - step, least), np.minimum(values + step, most)


def _check_rowwise(factors: list[Any]) -> None:
    if dependent := [factor.code for factor in factors if not factor.rowwise]:
        raise ValueError(
            f"{listing(dependent)} depends on all rows at once, so a change has no clear effect. "
            "Use center() or standardize(), or make it a column of the data."
        )


def _reference_level(design: Design, position: int) -> int:
    """Return the level that treatment coding leaves out, or else the first."""
    for term in design.all_terms:
        for at, coding in term.pieces[0]:
            if at == position and coding is not None and not coding.any(axis=1).all():
                return int(coding.any(axis=1).argmin())
    return 0
