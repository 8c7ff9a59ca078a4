"""Running a factor's code, while its transforms and statistics are learnt or recalled."""

from __future__ import annotations

import ast
import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from milr_stats._support import MOST_CELLS, Array
from milr_stats.frames.formula.expressions import SCOPES, Expression, run
from milr_stats.frames.formula.patsy_internals import transform_class

#: Columns up to which one factor is expanded: the levels inside C(), or a spline's basis.
MOST_FACTOR_COLUMNS = 10_000


@dataclass(eq=False)
class Evaluation:
    """One run of an expression, whose tree it rewrites, on `n_rows` rows.

    A transform with no entry in `states` learns from these rows. With `learns`, so does a
    statistic: a part of the code, such as x.max(), whose value is not one for each row.
    `undecided` marks the rows on which a comparison met a missing value.
    """

    expression: Expression
    n_rows: int
    states: dict[str, dict[str, Any]]
    statistics: dict[str, Any]
    learns: bool
    undecided: Array = field(init=False)

    def result(self, inputs: dict[Any, pd.Series], absorbing: str | None = None) -> Any:
        """Run the code; or only show the rows to the transform whose key is `absorbing`."""
        expression = self.expression
        self.undecided = np.zeros(self.n_rows, dtype=bool)
        scope = expression.scope | {"_recall": self._recall, "_compared": self._compared}
        scope |= expression.variables(inputs)
        tree, transforms = expression.tree, expression.transforms()
        for key, call in transforms.items():
            kind = transform_class(scope[ast.unparse(call.func)])
            scope[key] = partial(self._absorb if key == absorbing else self._transform, key, kind)
            call.func = ast.copy_location(ast.Name(key, ast.Load()), call.func)
        with np.errstate(all="ignore"):
            return run(_Hooks(expression).visit(transforms.get(absorbing or "", tree)), scope)

    def _absorb(self, key: str, kind: Any, /, *args: Any, **kwargs: Any) -> None:
        transform = restored(kind, self.states.get(key, {}))
        transform.memorize_chunk(*args, **kwargs)
        self.states[key] = vars(transform)

    def _transform(self, key: str, kind: Any, /, *args: Any, **kwargs: Any) -> Any:
        if key in self.states:
            return restored(kind, self.states[key]).transform(*args, **kwargs)
        if kind.__name__.endswith(("Spline", "CR", "CC", "TE")):
            self._check_basis(args, kwargs)
        transform = kind()
        transform.memorize_chunk(*args, **kwargs)
        transform.memorize_finish()
        self.states[key] = vars(transform)
        return transform.transform(*args, **kwargs)

    def _check_basis(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Refuse a spline that is too wide, from its df or from the bases that te() multiplies."""
        sizes: list[Any] = [*args[1:2], kwargs.get("df"), kwargs.get("degree")]
        width = max(
            math.prod(np.shape(basis)[1] for basis in args if np.ndim(basis) == 2),
            *(size if pd.api.types.is_number(size) else 0 for size in sizes),
        )
        if width > (limit := min(MOST_FACTOR_COLUMNS, MOST_CELLS // self.n_rows)):
            raise ValueError(
                f"its basis would have {width:,} columns, past the limit of {limit:,}. Lower df"
            )

    def _recall(self, source: str, compute: Callable[[], Any]) -> Any:
        if source in self.statistics:
            return self.statistics[source]
        before = dict(self.statistics), self.undecided
        value = compute()
        if self.learns and _is_statistic(value, self.n_rows):
            # What it was computed from, such as the rows in x[g == "a"].mean(), is not kept.
            self.statistics, self.undecided = before[0] | {source: value}, before[1]
        return value

    def _compared(self, value: Any) -> Any:
        if np.shape(value) == (self.n_rows,):
            self.undecided = self.undecided | np.asarray(pd.isna(value))
        return value


def restored(kind: Any, state: dict[str, Any]) -> Any:
    """Return a stateful transform that knows what `state` holds."""
    transform = kind()
    transform.__dict__ = copy.deepcopy(state) or transform.__dict__
    return transform


def _is_statistic(value: Any, n_rows: int) -> bool:
    if isinstance(value, list):
        return len(value) != n_rows and all(map(pd.api.types.is_scalar, value))
    if isinstance(value, np.ndarray | pd.Series | pd.Index):
        return value.ndim <= 1 and value.shape != (n_rows,)
    return pd.api.types.is_scalar(value)


class _Hooks(ast.NodeTransformer):
    """Routes what may be a statistic through _recall, and what is compared through _compared."""

    def __init__(self, expression: Expression) -> None:
        self.expression = expression
        self.watches_comparisons = not expression.asked_about()

    def visit(self, node: Any) -> Any:
        if isinstance(node, SCOPES) or not self.expression.reads_data(node) or _counts_rows(node):
            return node
        self.generic_visit(node)
        if isinstance(node, ast.Compare) and self.watches_comparisons:
            sides: list[ast.expr] = [
                _call("_compared", side) for side in (node.left, *node.comparators)
            ]
            node.left, *node.comparators = sides
        if not self._may_be_statistic(node):
            return node
        later = ast.Lambda(ast.arguments([], [], None, [], [], None, []), node)
        return _call("_recall", ast.Constant(self.expression.source(node)), later)

    def _may_be_statistic(self, node: ast.AST) -> bool:
        if isinstance(node, ast.BinOp):
            names = [side.id for side in (node.left, node.right) if isinstance(side, ast.Name)]
            return not any(name in self.expression.inputs for name in names)
        return isinstance(node, ast.Call | ast.Attribute | ast.Subscript)


def _call(name: str, *args: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(name, ast.Load()), list(args), [])


def _counts_rows(node: ast.AST) -> bool:
    """Whether this is len(x) or the like, which np.zeros(len(x)) needs anew for new rows."""
    match node:
        case ast.Call(func=ast.Name(id="len"), args=[ast.Name()]):
            return True
        case ast.Attribute(ast.Name(), "size") | ast.Subscript(ast.Attribute(ast.Name(), "shape")):
            return True
    return False
