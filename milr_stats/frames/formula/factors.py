"""One factor of a formula: its code with what it learnt from the data, and its values."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from milr_stats._records import Record
from milr_stats._support import Array, listing
from milr_stats.frames.formula.evaluation import Evaluation, restored
from milr_stats.frames.formula.expressions import Expression, column_of
from milr_stats.frames.formula.patsy_internals import is_declared_factor, transform_class
from milr_stats.frames.values import plain, refuse_numbers_as_text

#: Rows that counts may add to the columns from which a transform learns: 80 MB for each.
MOST_COPIES = 10_000_000

FACTOR_REMEDY = " If it is meant as a factor, write C({})."


@dataclass(frozen=True, eq=False)
class Value:
    """A factor on some rows: `numbers` (n_rows, width), or `labels` to be coded.

    `factor` holds whatever had still to be learnt, as these rows gave it. `declared` labels come
    from a categorical or from C(), whose arguments are `contrast` and `levels`.
    """

    factor: Factor
    numbers: Array | None = None
    labels: pd.Series | None = None
    declared: bool = False
    contrast: Any = None
    levels: Any = None

    @property
    def missing(self) -> Array:
        if self.labels is not None:
            return self.labels.isna().to_numpy()
        return np.isnan(np.asarray(self.numbers)).any(axis=1)


@dataclass(frozen=True, eq=False)
class Factor(Record):
    """An expression with the columns that it reads and what was learnt from the data.

    `states` holds the attributes of its stateful transforms, and `statistics` the value of each
    part such as x.max(): None before they are learnt. `levels` is None for a numeric factor.
    `rowwise` is false if a row still depends on others, as in x.rank(); `bagwise` then says that
    those are rows of its own bag.
    """

    code: str
    columns: tuple[Any, ...]
    states: dict[str, dict[str, Any]] = field(default_factory=dict)
    levels: tuple[Any, ...] | None = None
    rowwise: bool = True
    statistics: dict[str, Any] | None = None
    bagwise: bool = False

    @property
    def is_column(self) -> bool:
        return self.columns == (column_of(self.code),)

    @property
    def fits_new_rows(self) -> bool:
        """Whether other bags can be given values that mean what the fit's did."""
        return self.rowwise or self.bagwise

    def expression(self, namespace: Mapping[str, Any]) -> Expression:
        return Expression(self.code, set(self.columns), namespace)

    def transforms(self, namespace: Mapping[str, Any]) -> dict[str, Any]:
        """Return the stateful transforms that it calls, by key, inner ones first."""
        if self.is_column:
            return {}
        expression = self.expression(namespace)
        calls = expression.transforms()
        return {key: expression.scope[expression.source(c.func)] for key, c in calls.items()}

    def lacking(self, frame: pd.DataFrame, namespace: Mapping[str, Any]) -> Array:
        """Mark the rows that lack a value which the code does not provide for."""
        expression = self.expression(namespace)
        return _lacking(expression, _inputs(expression, frame), len(frame))

    def evaluate(self, frame: pd.DataFrame, namespace: Mapping[str, Any]) -> Value:
        value = self.uncoded(frame, namespace)
        if value.labels is None or value.declared:
            return value
        dtype = value.labels.dtype
        if dtype.kind in "mMc":
            raise ValueError(
                f"{self.code!r} has the type {dtype}. Convert it to a number, such as days "
                f"since the start.{FACTOR_REMEDY.format(self.code)}"
            )
        if dtype.kind in "iuf":
            return Value(value.factor, numbers=value.labels.to_numpy(dtype=float)[:, None])
        return replace(value, declared=isinstance(dtype, pd.CategoricalDtype))

    def uncoded(self, frame: pd.DataFrame, namespace: Mapping[str, Any]) -> Value:
        """Evaluate the code, and leave a single column of any type as `labels`."""
        if self.is_column:
            return Value(replace(self, statistics={}), labels=plain(frame[self.columns[0]]))
        expression, n_rows = self.expression(namespace), len(frame)
        inputs = _inputs(expression, frame)
        present = np.flatnonzero(~_lacking(expression, inputs, n_rows))
        if len(present) == 0:
            return Value(self, labels=pd.Series(np.full(n_rows, np.nan)))
        if len(present) < n_rows:
            inputs = _inputs(expression, frame[list(self.columns)].iloc[present])
        result, run = self._run(inputs, len(present), namespace)
        learnt = replace(self, states=run.states, statistics=run.statistics)
        declared = is_declared_factor(result)
        values = result.data if declared else result
        if not self.columns or np.ndim(values) not in (1, 2) or len(values) != len(present):
            raise ValueError(
                f"{self.code!r} in the formula does not give one value for each row. Refer to "
                "columns of the data by name."
            )
        found: Any = (
            pd.DataFrame(np.asarray(values, float)) if np.ndim(values) == 2 else plain(values)
        )
        if len(present) < n_rows or run.undecided.any():
            found = found.set_axis(present)[~run.undecided].reindex(range(n_rows))
        if found.ndim == 2:
            return Value(learnt, numbers=found.to_numpy())
        options = (result.contrast, result.levels) if declared else ()
        return Value(learnt, None, found, declared, *options)

    def instances(self, frame: pd.DataFrame, counts: Array | None) -> pd.DataFrame:
        """Repeat its own columns by the counts, since patsy's transforms take no weights."""
        if counts is None:
            return frame
        if counts.sum() - len(counts) > MOST_COPIES:
            raise ValueError(
                f"{self.code!r} would learn from {counts.sum():,.0f} instances, and counts may add "
                f"at most {MOST_COPIES:,} to the rows. Make it a column of the data."
            )
        rows = np.arange(len(frame)).repeat(counts.astype(np.intp))
        return frame[list(self.columns)].iloc[rows].reset_index(drop=True)

    def absorbed(self, key: str, namespace: Mapping[str, Any], frame: pd.DataFrame) -> Factor:
        """Show one more chunk of complete rows to the transform with this key."""
        inputs = _inputs(self.expression(namespace), frame)
        return replace(self, states=self._run(inputs, len(frame), namespace, key)[1].states)

    def finished(self, key: str, namespace: Mapping[str, Any]) -> Factor:
        """Tell the transform with this key that it has seen all the chunks."""
        transform = restored(
            transform_class(self.transforms(namespace)[key]), self.states.get(key, {})
        )
        transform.memorize_finish()
        return replace(self, states=self.states | {key: vars(transform)})

    def _run(
        self,
        inputs: dict[Any, pd.Series],
        n_rows: int,
        namespace: Mapping[str, Any],
        absorbing: str | None = None,
    ) -> tuple[Any, Evaluation]:
        def attempt(columns: dict[Any, pd.Series]) -> tuple[Any, Evaluation]:
            known = dict(self.states), dict(self.statistics or {})
            run = Evaluation(self.expression(namespace), n_rows, *known, self.statistics is None)
            return run.result(columns, absorbing), run

        def result_for(columns: dict[Any, pd.Series]) -> Any:
            with suppress(Exception):
                return attempt(inputs | columns)[0]
            return None

        # Integers overflow without a word, so they enter as floats, unless that fails (2 * a & 1)
        # or would show in a level (C(2 * a)).
        integers = {name: values for name, values in inputs.items() if _is_small_integer(values)}
        if integers and (
            (expression := self.expression(namespace)).needs_floats()
            or (expression.calls_own_function() and _overflows(result_for, integers))
        ):
            with suppress(Exception):
                result, run = attempt(inputs | _as_type(integers, float))
                if not _has_levels(result):
                    return result, run
        try:
            return attempt(inputs)
        except (Warning, MemoryError):
            raise
        except Exception as error:
            raise self._explained(error, inputs) from error

    def _explained(self, error: Exception, inputs: dict[Any, pd.Series]) -> ValueError:
        """Name the likely cause: a misspelt name, or numbers that arrived as text."""
        misspelt = isinstance(error, NameError)
        for name, values in inputs.items():
            if values.dtype.kind == "O" and not misspelt:
                refuse_numbers_as_text(values, name)
        hint = " Check its spelling against the columns." if misspelt else ""
        return ValueError(f"Cannot evaluate {self.code!r} in the formula: {error}.{hint}")

    def coded(self, value: Value) -> Array:
        """Return numbers (n_rows, width), or level codes (n_rows,) with −1 for missing."""
        if self.levels is None:
            if value.numbers is not None:
                return value.numbers
            labels = pd.Series(value.labels)
            if labels.isna().all():
                return np.full((len(labels), 1), np.nan)
            refuse_numbers_as_text(labels.astype(object), self.code)
            raise ValueError(
                f"{self.code!r} was numeric in the fit, but here holds "
                f"{listing(labels.dropna().unique(), 3)}. Convert it to numbers."
            )
        codes, found = pd.factorize(value.labels if value.numbers is None else value.numbers[:, 0])
        known = {level: code for code, level in enumerate(self.levels)}
        if unseen := [level for level in found if level not in known]:
            raise ValueError(
                f"{self.code!r} has the unseen level {listing(unseen)}; the model knows "
                f"{listing(self.levels)}. Correct or drop those rows, or refit with that level."
            )
        return np.array([*(known[level] for level in found), -1])[codes]


def _inputs(expression: Expression, frame: pd.DataFrame) -> dict[Any, pd.Series]:
    # A float32 0.7 is at least 0.7 only as long as it stays a float32.
    read = plain if expression.is_arithmetic() else _as_precise_as_given
    return {name: read(frame[name]) for name in expression.columns()}


def _lacking(expression: Expression, inputs: dict[Any, pd.Series], n_rows: int) -> Array:
    gaps = [inputs[name].isna() for name in expression.required(inputs)]
    return np.any([np.zeros(n_rows, dtype=bool), *gaps], axis=0)


def _as_precise_as_given(column: pd.Series) -> pd.Series:
    dtype = getattr(column.dtype, "numpy_dtype", column.dtype)
    return plain(column).astype(dtype) if dtype in (np.float32, np.float16) else plain(column)


def _is_small_integer(values: pd.Series) -> bool:
    """Whether these are integers that floats hold exactly."""
    return values.dtype.kind in "iu" and -(2**53) < values.min() <= values.max() < 2**53


def _as_type(columns: dict[Any, pd.Series], dtype: type) -> dict[Any, pd.Series]:
    return {name: values.astype(dtype) for name, values in columns.items()}


def _overflows(result_for: Callable[[Any], Any], integers: dict[Any, pd.Series]) -> bool:
    """Whether code that cannot be read gives other numbers for floats, and is right to.

    Python's own integers decide: they never overflow, and print as NumPy's do.
    """
    given = result_for(integers)
    return not any(_agree(given, result_for(_as_type(integers, t))) for t in (float, object))


def _agree(one: Any, other: Any) -> bool:
    try:
        one, other = (r.data if is_declared_factor(r) else r for r in (one, other))
        found = np.asarray(one, float), np.asarray(other, float)
        return one is not None and np.allclose(*found, rtol=1e-9, atol=0, equal_nan=True)
    except (TypeError, ValueError, OverflowError):
        return False


def _has_levels(result: Any) -> bool:
    """Whether a result is a factor with levels other than False and True."""
    declared = is_declared_factor(result)
    values = result.data if declared else result
    kind = (values if hasattr(values, "dtype") else np.asarray(values)).dtype.kind
    return result is not None and kind not in ("b" if declared else "biuf")
