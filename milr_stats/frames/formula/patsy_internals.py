"""All that relies on more of patsy than it documents: its parse tree, transforms and coding."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import patsy
from patsy.infix_parser import Operator
from patsy.parse_formula import parse_formula
from patsy.splines import BS
from patsy.state import Center, Standardize
from statsmodels.tools.sm_exceptions import ValueWarning

from milr_stats._support import Array, warn

#: A node of a parsed formula. `type` is an operator, whose operands are `args`, or a kind of leaf.
Node = Any

#: A row-wise product: each factor's position, with its contrast matrix (None if it is numeric).
Piece = list[tuple[int, Array | None]]


def parse_tree(formula: str) -> Node:
    """Parse a formula, with "|" as an operator that binds less tightly than "+"."""
    return parse_formula(formula, [Operator("|", 2, 50)])


def leaf_code(node: Node) -> str | None:
    """Return a leaf's number or Python code, with patsy's spacing; None for an operator."""
    return None if node.args else node.token.extra


def written(node: Node) -> str:
    """Return the part of the formula that a node came from."""
    return node.origin.relevant_code()


def is_declared_factor(value: Any) -> bool:
    """Whether this is what C() returns, which has no public class."""
    return all(hasattr(value, name) for name in ("data", "contrast", "levels"))


def transform_class(function: Any) -> Any:
    """Return the class behind a stateful transform such as center(), or None."""
    return getattr(function, "__patsy_stateful_transform__", None)


def transform_key(position: int, name: str) -> str:
    """Name the state of a factor's transform, by its position in the code. Files hold these."""
    return f"_patsy_stobj{position}__{name}__"


def learns_in_chunks(function: Any) -> bool:
    """Whether a stateful transform can learn without holding all the values."""
    return issubclass(transform_class(function), Center | Standardize)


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


#: The names that every formula knows.
BUILT_IN: dict[str, Any] = {
    **{name: getattr(patsy.builtins, name) for name in patsy.builtins.__all__},
    **dict.fromkeys(["standardize", "scale"], patsy.stateful_transform(_QuickStandardize)),
    "bs": patsy.stateful_transform(_HeldSpline),
    "np": np,
}


@dataclass(frozen=True, eq=False)
class StandIn:
    """A patsy factor with the name and the width or levels of a real one, but no data."""

    code: str
    width: int
    levels: tuple[Any, ...] | None
    contrast: Any

    origin = None

    def name(self) -> str:
        return self.code

    def memorize_passes_needed(self, state: Any, eval_env: Any) -> int:
        return 0

    def eval(self, state: Any, data: Any) -> Any:
        if self.levels is None:
            return np.zeros((1, self.width))
        return patsy.builtins.C([], self.contrast, self.levels)


def coded_terms(
    terms: Sequence[Sequence[str]], factors: Sequence[StandIn]
) -> Iterator[tuple[str, list[str], list[Piece]]]:
    """Have patsy order the terms and choose contrasts. Yield their names, columns and pieces."""
    positions = {factor.code: at for at, factor in enumerate(factors)}
    wanted = [patsy.Term([factors[positions[code]] for code in term]) for term in terms]
    (info,) = patsy.design_matrix_builders([wanted], lambda: iter([{}]), 0)
    names = info.column_names
    for term, subterms in info.term_codings.items():
        pieces = [
            [
                (positions[f.code], getattr(sub.contrast_matrices.get(f), "matrix", None))
                for f in sub.factors
            ]
            for sub in subterms
        ]
        yield term.name(), names[info.term_slices[term]], pieces
