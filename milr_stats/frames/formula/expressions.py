"""What a factor's Python code shows before it is run: what it reads, and how it uses that."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from itertools import count, takewhile
from typing import Any

import numpy as np
import pandas as pd

from milr_stats.frames.formula.filling import Inputs, fills
from milr_stats.frames.formula.namespace import check_may_run
from milr_stats.frames.formula.patsy_internals import BUILT_IN, transform_class, transform_key
from milr_stats.frames.values import to_pandas

#: The column in which the reader supplies each row's bag size.
BAG_SIZE = "bag_size()"

# Functions and methods that ask whether a value is missing, that fill it in, and that skip it.
_ASKS = {"isna", "isnull", "notna", "notnull", "isnan", "isfinite"}
_FILLS = {"fillna", "nan_to_num", "combine_first", "fmax", "fmin", "nansum", "nanmean", "nanmax"}
_FILLS |= {"nanmin", "nanmedian", "ffill", "bfill", "interpolate", "na", "fill_value"}
_SKIPS = {"mean", "median", "min", "max", "std", "var", "sum", "quantile"}

# Methods whose argument is a table to look values up in, and keywords that take one.
_LOOKUPS = {"map", "isin", "replace"}
_TABLES = {"levels", "knots", "bins", "labels", "categories"}
# Functions whose lists and arrays are settings of a term, such as knots or breaks, and not data.
_TAKE_SETTINGS = {"C", "Poly", "bs", "cr", "cc", "te", "cut", "digitize", "interp", "polyval"}
_TAKE_SETTINGS |= {"quantile", "percentile", "clip", "between"}

_LIBRARIES = ("builtins", "milr_stats", "numpy", "pandas", "patsy", "scipy")

# Besides ufuncs, what is known to work on each row alone: functions, and methods given constants.
_ROWWISE_FUNCTIONS = (np.where, np.clip, np.round, abs, pd.isna, pd.notna)
_ROWWISE_METHODS = _ASKS | {"abs", "between", "clip", "fillna", "isin", "map", "pow", "round"}

# What makes integers large, and what would show that they had been made floats.
_GROWS = {"Mult", "Pow", "pow", "power", "square", "mul", "multiply", "prod"}
_PRINTS = {"str", "string", "format"}

SCOPES = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def _parsed(code: str) -> ast.expr:
    try:
        return ast.parse(code, mode="eval").body
    except SyntaxError as error:
        raise ValueError(
            f"Cannot read {code!r} in the formula. Write a column name that has spaces or signs "
            "as Q('its name')."
        ) from error


def _source(code: str, node: Any) -> str:
    # The code is one line, and ast.get_source_segment is slow on a long one.
    return code.encode()[node.col_offset : node.end_col_offset].decode()


def _quoted_name(node: ast.AST) -> Any:
    match node:
        case ast.Call(func=ast.Name(id="Q"), args=[ast.Constant(value=name)]):
            return name
    return None


@lru_cache(maxsize=4096)
def column_of(code: str) -> Any:
    """Return the name that a factor looks up, or None if it computes something."""
    return code if code.isidentifier() else _quoted_name(_parsed(code))


def run(node: ast.expr, scope: dict[str, Any]) -> Any:
    """Evaluate a part of the caller's own formula."""
    check_may_run()
    return eval(compile(ast.fix_missing_locations(ast.Expression(node)), "formula", "eval"), scope)


class Expression:
    """A factor's code as a `tree`, in which a variable stands for each column that it reads.

    `inputs` maps those variables to a column's name, or to a list of names for a matrix.
    """

    def __init__(self, code: str, columns: Collection[Any], namespace: Mapping[str, Any]) -> None:
        self.code, self._namespace = code, namespace
        finder = _ColumnFinder(code, columns)
        try:
            self.tree: ast.expr = finder.visit(_parsed(code))
        except RecursionError:
            raise ValueError(
                f"The term {code[:40]!r}... is too long. Make it a column of the data."
            ) from None
        self.inputs = finder.inputs
        self.names = {n.id for n in ast.walk(self.tree) if isinstance(n, ast.Name)} - {*self.inputs}
        self.scope = BUILT_IN | {name: namespace[name] for name in self.names if name in namespace}

    def source(self, node: ast.AST) -> str:
        return _source(self.code, node)

    def columns(self, node: ast.AST | None = None) -> list[Any]:
        """Return the columns that a part of the code, or all of it, reads."""
        found = {n.id for n in ast.walk(node or self.tree) if isinstance(n, ast.Name)}
        read = [self.inputs[name] for name in self.inputs if name in found]
        return list(dict.fromkeys(c for r in read for c in (r if isinstance(r, list) else [r])))

    def reads_data(self, node: ast.AST) -> bool:
        return any(getattr(part, "id", None) in self.inputs for part in ast.walk(node))

    def _constant(self, node: ast.expr) -> Any:
        """Return what a name such as np.log stands for, or None if it depends on the data."""
        if isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and not self.reads_data(node):
            # Whatever fails here is reported when the factor is evaluated.
            with suppress(Exception):
                return run(node, dict(self.scope))
        return None

    def transforms(self, node: ast.AST | None = None) -> dict[str, ast.Call]:
        """Return the calls of stateful transforms, by the key of their state, inner ones first."""
        calls = [
            (call.func.id, call)
            for call in ast.walk(node or self.tree)
            if isinstance(call, ast.Call) and isinstance(call.func, ast.Name)
            if transform_class(self.scope.get(call.func.id))
        ]
        calls.sort(key=lambda pair: pair[1].col_offset)
        return dict([(transform_key(at, name), c) for at, (name, c) in enumerate(calls)][::-1])

    def words(self, node: ast.AST | None = None) -> set[str]:
        """Return the names, operations and texts in the code."""
        words: set[Any] = set()
        for part in ast.walk(node or self.tree):
            words |= {getattr(part, field, None) for field in ("id", "attr", "arg")}
            words.add(type(part).__name__)
            if isinstance(part, ast.Constant):
                words.add(str(part.value))
        return words - {None}

    def variables(self, inputs: Inputs) -> dict[str, Any]:
        """Return the value of each variable whose columns are among the `inputs`."""
        return {
            variable: np.column_stack([inputs[n] for n in name])
            if isinstance(name, list)
            else inputs[name]
            for variable, name in self.inputs.items()
            if (name[0] if isinstance(name, list) else name) in inputs
        }

    def calls_own_function(self) -> bool:
        """Whether the code calls a function of the caller's, which cannot be read."""
        return any(self._is_own_call(part) for part in ast.walk(self.tree))

    def _is_own_call(self, node: ast.AST) -> bool:
        """Whether this is f(x) or x.map(f), for such a function."""
        return isinstance(node, ast.Call) and any(
            _is_own(self._constant(part)) for part in (node.func, *node.args)
        )

    def data_names(self) -> set[str]:
        """Return the caller's names that serve otherwise than as settings, such as knots."""
        settings: list[ast.AST] = []
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Call) and _called(node) in _TAKE_SETTINGS:
                settings += [a.value if isinstance(a, ast.Starred) else a for a in node.args]
                settings += [keyword.value for keyword in node.keywords]
        names = [node for node in ast.walk(self.tree) if isinstance(node, ast.Name)]
        return {node.id for node in names if node not in settings} & self.names

    def is_arithmetic(self, node: ast.AST | None = None) -> bool:
        """Whether the code only calculates: it compares nothing, and keeps NaN as NaN."""
        parts = list(ast.walk(node or self.tree))
        called = [self._constant(part.func) for part in parts if isinstance(part, ast.Call)]
        return not any(isinstance(part, ast.Compare) for part in parts) and all(
            (isinstance(f, np.ufunc) and "dd->?" not in f.types)
            or f is BUILT_IN["I"]
            or transform_class(f)
            for f in called
        )

    def needs_floats(self) -> bool:
        """Whether integers could overflow here, and floats would not show in any text."""
        words = self.words()
        return bool(words & _GROWS) and not words & _PRINTS

    def asked_about(self) -> set[Any]:
        """Return the columns that the code tests for missing values."""
        calls = [node for node in ast.walk(self.tree) if isinstance(node, ast.Call)]
        return {name for call in calls if _called(call) in _ASKS for name in self.columns(call)}

    def required(self, inputs: Inputs) -> list[Any]:
        """Return the columns without which a row has no value, since the code does not provide."""
        needed = self._needed(self.tree, inputs) - self.asked_about()
        return [name for name in self.columns() if name in needed]

    def _needed(self, node: ast.AST, inputs: Inputs) -> set[Any]:
        parts = list(ast.iter_child_nodes(node))
        if isinstance(node, ast.Name):
            return set(self.columns(node))
        if isinstance(node, ast.Call):
            if self._provides(node):
                return set()
            if self._constant(node.func) is np.where:
                # A branch matters only where it is taken, and then its NaN comes through.
                branches = [b for b in node.args[1:] if self.is_arithmetic(b)]
                parts = [part for part in parts if part not in branches or self.transforms(part)]
        needed = set().union(*(self._needed(part, inputs) for part in parts))
        if isinstance(node, ast.Call) and self._is_own_call(node):
            own, function = {n: inputs[n] for n in self.columns(node)}, partial(self._value, node)
            return {n for n in needed if not (inputs[n].hasnans and fills(function, own, n))}
        return needed

    def _value(self, node: ast.expr, inputs: Inputs) -> Any:
        return run(node, self.scope | self.variables(inputs))

    def _provides(self, call: ast.Call) -> bool:
        """Whether a call deals with missing values itself."""
        name = _called(call)
        if name in _SKIPS and self.columns(call.func):
            return True
        if name in _LOOKUPS or name == "apply":
            tables = {word for table in call.args for word in self.words(table)}
            return bool(tables & {"nan", "NA", *_ASKS})
        return bool({name, *(keyword.arg for keyword in call.keywords)} & _FILLS)

    def is_rowwise(self, statistics: Mapping[str, Any], node: ast.AST | None = None) -> bool:
        """Whether the code proves that, given its `statistics`, no row depends on another."""
        node = node or self.tree
        if isinstance(node, ast.Name) or not self.reads_data(node):
            return True
        if self.source(node) in statistics:
            return pd.api.types.is_scalar(statistics[self.source(node)])
        parts = list(ast.iter_child_nodes(node))
        if isinstance(node, ast.Call):
            parts = [*node.args, *(keyword.value for keyword in node.keywords)]
            function = self._constant(node.func)
            if isinstance(node.func, ast.Attribute) and self.columns(node.func):
                known = node.func.attr in _ROWWISE_METHODS and not any(map(self.columns, parts))
                known &= "method" not in self.words(node)  # fillna(method="ffill")
                parts = [node.func.value]
            else:
                known = isinstance(function, np.ufunc) and function.signature is None
                known |= any(function is f for f in (*_ROWWISE_FUNCTIONS, *BUILT_IN.values()))
        else:
            known = isinstance(node, ast.BinOp | ast.UnaryOp | ast.Compare | ast.List)
            known &= not isinstance(getattr(node, "op", None), ast.MatMult)
            known &= not any(isinstance(op, ast.In | ast.NotIn) for op in parts)
        for part in parts:
            known = known and self.is_rowwise(statistics, part)
        return known

    def outside_columns(
        self, n_rows: int, node: ast.AST | None = None
    ) -> Iterator[tuple[str, Any]]:
        """Yield the caller's vectors, and the columns of matrices, with a value for each row."""
        node = node or self.tree
        parts = list(ast.iter_child_nodes(node))
        if isinstance(node, ast.keyword) and node.arg in _TABLES:
            return
        if isinstance(node, ast.Call) and _called(node) in _LOOKUPS:
            parts = [node.func]
        if isinstance(node, ast.expr) and (value := self._constant(node)) is not None:
            name = node.id if isinstance(node, ast.Name) else self.source(node)
            # In z.values and z.mean(), the column is z.
            of_vector = _dimensions(self._constant(getattr(node, "value", node)), n_rows) == 1
            if isinstance(node, ast.Name) or not (of_vector or callable(value)):
                if _dimensions(value, n_rows) == 1:
                    yield name, value
                if _dimensions(value, n_rows) == 2:
                    table = value.iloc if isinstance(value, pd.DataFrame) else np.asarray(value)
                    yield from ((f"{name}[{j}]", table[:, j]) for j in range(np.shape(value)[1]))
                return
        for part in parts:
            yield from self.outside_columns(n_rows, part)


def _dimensions(value: Any, n_rows: int) -> int:
    """Return the number of axes of an array with this many rows, and 0 for anything else."""
    value = to_pandas(value) if hasattr(value, "to_pandas") else value
    is_array = isinstance(value, list | np.ndarray | pd.Series | pd.DataFrame | pd.Categorical)
    return np.ndim(value) if is_array and np.shape(value)[:1] == (n_rows,) else 0


def _called(call: ast.Call) -> str | None:
    return getattr(call.func, "attr", getattr(call.func, "id", None))


def _is_own(value: Any) -> bool:
    package = str(getattr(value, "__module__", None) or type(value).__module__).partition(".")[0]
    return callable(value) and package not in _LIBRARIES


class _ColumnFinder(ast.NodeTransformer):
    """Puts a variable in the place of each column: x, Q('x y'), bag_size() or other.z."""

    def __init__(self, code: str, columns: Collection[Any]) -> None:
        self.code, self.columns = code, columns
        self.inputs: dict[str, Any] = {}
        self.bound: set[str] = set()

    def visit(self, node: Any) -> Any:
        if isinstance(node, SCOPES):
            return self._visit_scope(node)
        if (found := self._column(node)) is not None:
            variable = f"_column{len(self.inputs)}"
            self.inputs[variable] = found
            return ast.copy_location(ast.Name(variable, ast.Load()), node)
        if (name := _quoted_name(node)) is not None:
            return ast.copy_location(ast.Name(str(name), ast.Load()), node)
        if isinstance(node, ast.Call) and isinstance(function := node.func, ast.Name):
            # C(g) calls C, even if a column has that name.
            node.func = ast.Constant(None)
            self.generic_visit(node)
            node.func = function
            return node
        return self.generic_visit(node)

    def _visit_scope(self, node: Any) -> Any:
        outer = self.bound
        for loop in getattr(node, "generators", [])[:1]:
            loop.iter = self.visit(loop.iter)
        parts = list(ast.walk(node))
        self.bound = outer | {part.arg for part in parts if isinstance(part, ast.arg)}
        self.bound |= {
            p.id
            for p in parts
            if isinstance(getattr(p, "ctx", None), ast.Store) and isinstance(p, ast.Name)
        }
        self.generic_visit(node)
        self.bound = outer
        return node

    def _column(self, node: ast.AST) -> Any:
        match node:
            case ast.Call(func=ast.Name(id="bag_size")):
                if ast.unparse(node) != BAG_SIZE:
                    raise ValueError(
                        f"bag_size() takes no arguments, but {self.code!r} gives some."
                    )
                return BAG_SIZE
            case ast.Name(id=name) if name not in self.bound and name not in self.inputs:
                # Python rewrites some letters in names, such as the µ of dose_µg.
                spellings = [_source(self.code, node), name]
            case ast.Attribute() | ast.Subscript():
                spellings = [_source(self.code, node)]
            case _ if (quoted := _quoted_name(node)) is not None:
                spellings = [quoted]
            case _:
                return None
        for spelling in spellings:
            if spelling in self.columns:
                return spelling
        matrix = (f"{spellings[-1]}[{j}]" for j in count())
        return list(takewhile(lambda name: name in self.columns, matrix)) or None
