"""One factor of a formula: evaluated by patsy, remembered as plain data."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import patsy
from patsy.splines import BS
from patsy.state import Standardize
from statsmodels.tools.sm_exceptions import ValueWarning

from milr_stats._frames import plain, refuse_numbers_as_text
from milr_stats._support import Array, listing, warn
from milr_stats.formula.parsing import column_of

FACTOR_REMEDY = " If it is meant as a factor, write C({})."

#: The column in which the reader supplies each row's bag size.
BAG_SIZE = "bag_size()"

_EXTRAPOLATING = ContextVar("extrapolating", default=False)


@contextmanager
def extrapolating() -> Iterator[None]:
    """Let values lie past a spline's boundary knots without a warning."""
    token = _EXTRAPOLATING.set(True)
    try:
        yield
    finally:
        _EXTRAPOLATING.reset(token)


class _HeldSpline(BS):
    """patsy's B-spline basis, which is held level past its boundary knots rather than refused."""

    def transform(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        low, high = self._all_knots[[0, -1]]
        if (np.min(x) < low or np.max(x) > high) and not _EXTRAPOLATING.get():
            warn(
                f"Some values lie outside the range of bs(), {low:g} to {high:g}, and are treated "
                "as its ends. Give bs() a lower_bound and an upper_bound to widen it.",
                ValueWarning,
            )
        return super().transform(np.clip(x, low, high), *args, **kwargs)


class _QuickStandardize(Standardize):
    """patsy's standardize(), learning a chunk at a time rather than a row at a time."""

    current_n: int
    current_mean: Array
    current_M2: Array

    def memorize_chunk(self, x: Any, *args: Any, **kwargs: Any) -> None:
        x = np.asarray(x, dtype=float).reshape(len(x), -1)
        before, mean = self.current_n, x.mean(axis=0)
        known_mean, known_squares = (self.current_mean, self.current_M2) if before else (mean, 0)
        self.current_n = before + len(x)
        share = len(x) / self.current_n
        self.current_mean = known_mean + share * (mean - known_mean)
        between = before * share * (mean - known_mean) ** 2
        self.current_M2 = known_squares + ((x - mean) ** 2).sum(axis=0) + between


_OWN_NAMES = {
    "np": np,
    "bs": patsy.stateful_transform(_HeldSpline),
    **dict.fromkeys(["standardize", "scale"], patsy.stateful_transform(_QuickStandardize)),
}


@dataclass(frozen=True, eq=False)
class Value:
    """A factor on some rows: `numbers` (n_rows, width), or `labels` to be coded."""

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
class Factor:
    """An expression with the columns that it reads and what was learnt from the data.

    `states` holds the attributes of its stateful transforms. `levels` is None for a numeric factor.
    `rowwise` is false when a row's value depends on the other rows, as in I(x - x.mean()).
    """

    code: str
    columns: tuple[Any, ...]
    states: dict[str, dict[str, Any]] = field(default_factory=dict)
    levels: tuple[Any, ...] | None = None
    rowwise: bool = True

    @property
    def is_column(self) -> bool:
        return self.columns == (column_of(self.code),)

    def compiled(self, namespace: Mapping[str, Any]) -> tuple[Any, dict[str, Any], int]:
        """Return patsy's factor, its state, and the passes that it needs to learn."""
        factor, state = patsy.EvalFactor(self.code), {}  # type: ignore[var-annotated]
        passes = factor.memorize_passes_needed(
            state, patsy.EvalEnvironment([{**_OWN_NAMES, **namespace}])
        )
        for name, attributes in self.states.items():
            state["transforms"][name].__dict__ = dict(attributes)
        return factor, state, passes

    def inputs(self, frame: pd.DataFrame) -> dict[Any, pd.Series]:
        return {name: plain(frame[name]) for name in self.columns}

    def raw(self, frame: pd.DataFrame, namespace: Mapping[str, Any]) -> Any:
        inputs = self.inputs(frame)
        if self.is_column:
            return inputs[self.columns[0]]
        factor, state, _ = self.compiled(namespace)
        return self.guarded(inputs, factor.eval, state, inputs)

    def guarded(self, inputs: dict[Any, pd.Series], action: Any, *args: Any) -> Any:
        """Run patsy. When it fails, numbers that arrived as text are the likely cause."""
        try:
            with np.errstate(all="ignore"):
                return action(*args)
        except patsy.PatsyError as error:
            cause = error.__cause__ or error
            if isinstance(cause, Warning):
                raise cause from None
            for name, values in inputs.items():
                if values.dtype.kind == "O" and not isinstance(cause, NameError):
                    refuse_numbers_as_text(values, name)
            hint = (
                " Check its spelling against the columns." if isinstance(cause, NameError) else ""
            )
            raise ValueError(
                f"Cannot evaluate {self.code!r} in the formula: {cause}.{hint}"
            ) from error

    def evaluate(self, frame: pd.DataFrame, namespace: Mapping[str, Any]) -> Value:
        result = self.raw(frame, namespace)
        # What C() returns has no public class.
        boxed = all(hasattr(result, name) for name in ("data", "contrast", "levels"))
        values = result.data if boxed else result
        if np.ndim(values) not in (1, 2) or len(values) != len(frame):
            raise ValueError(
                f"{self.code!r} in the formula does not give one value for each row. Refer to "
                "columns of the data by name."
            )
        if np.ndim(values) == 2:
            return Value(numbers=np.asarray(values, dtype=float))
        series = values if self.is_column else plain(values)
        if boxed:
            return Value(None, series, True, result.contrast, result.levels)
        if series.dtype.kind in "iuf":
            return Value(numbers=series.to_numpy(dtype=float)[:, None])
        if series.dtype.kind in "mMc":
            raise ValueError(
                f"{self.code!r} has the type {series.dtype}. Convert it to a number, such as days "
                f"since the start.{FACTOR_REMEDY.format(self.code)}"
            )
        return Value(labels=series, declared=isinstance(series.dtype, pd.CategoricalDtype))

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
