"""From a formula to its terms: patsy's algebra, with ".", random intercepts and any length."""

from __future__ import annotations

import keyword
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import patsy

from milr_stats._records import Record
from milr_stats._support import listing
from milr_stats.frames.formula.expressions import column_of
from milr_stats.frames.formula.patsy_internals import Node, leaf_code, parse_tree, written

_BACKTICKS = re.compile(r"""('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")|`([^`]*)`""")

# Pairs of terms that one product may form. patsy codes some thousands of terms a second.
_MOST_PAIRS = 200_000

_BAR_ADVICE = (
    "A '|' may only add a random intercept, as in 'y ~ x + (1 | site)'. For a logical or, write "
    "I(a | b)."
)

#: The code of each factor in a term. The intercept has none.
TermCodes = tuple[str, ...]

# Terms in order, keyed so that a:b is b:a, and x is Q('x').
_Terms = dict[frozenset[Any], TermCodes]

# Whether an operand of a sum is added, and the operand.
_Summand = tuple[bool, Node]


class FormulaError(patsy.PatsyError, ValueError):
    """A formula that cannot be read. Programs catch it as either of these."""


@dataclass(frozen=True)
class Cluster(Record):
    """A level of random intercepts. In (1 | village/site), a site's `columns` are both."""

    columns: tuple[Any, ...]
    name: str


@dataclass(frozen=True, eq=False)
class Formula:
    """A formula's response, its random intercepts, and what else its right-hand side adds up."""

    response: str
    clusters: tuple[Cluster, ...]
    summands: list[_Summand]

    @classmethod
    def parse(cls, text: str) -> Formula:
        if not isinstance(text, str):
            raise TypeError(
                f"The formula must be text, such as 'y ~ x', not {type(text).__name__}."
            )
        try:
            sides = parse_tree(_BACKTICKS.sub(lambda m: m[1] or f"Q({m[2]!r})", text)).args
        except patsy.PatsyError as error:
            advice = _BAR_ADVICE if "|" in text else "It must have the form 'label ~ terms'."
            raise FormulaError(f"Cannot read the formula: {error}\n{advice}") from error
        if len(sides) != 2 or sides[0].type == "~":
            raise FormulaError(f"The formula {text!r} must have the form 'label ~ terms'.")
        if sides[0].type != "PYTHON_EXPR":
            raise FormulaError(
                f"The response {written(sides[0])!r} must be a single column of labels."
            )
        summands = _summands(sides[1])
        bars = [node for added, node in summands if added and node.type == "|"]
        rest = [(added, node) for added, node in summands if node not in bars]
        return cls(str(leaf_code(sides[0])), _clusters(bars), rest)

    def terms(self, columns: Sequence[Any], reserved: Iterable[Any]) -> list[TermCodes]:
        """Return the terms, in which "." is every column that is not `reserved` or a cluster."""
        grouping = [name for cluster in self.clusters for name in cluster.columns]
        if absent := [name for name in grouping if name not in columns]:
            raise FormulaError(
                f"The random intercepts use {listing(absent)}, but the columns are "
                f"{listing(columns)}."
            )
        taken = {*reserved, *grouping}
        algebra = _Algebra(columns, [name for name in columns if name not in taken])
        intercept, terms = algebra.total(self.summands)
        if intercept is False and not terms:
            raise FormulaError("The formula's terms leave nothing to fit.")
        return [*([] if intercept is False else [()]), *terms.values()]


def _summands(node: Node) -> list[_Summand]:
    """Flatten a sum by a loop, since a long one is a tree too deep for recursion."""
    found = []
    while node.type in ("+", "-") and len(node.args) == 2:
        found.append(_unsigned(node.type == "+", node.args[1]))
        node = node.args[0]
    return [_unsigned(True, node), *found[::-1]]


def _unsigned(added: bool, node: Node) -> _Summand:
    while node.type in ("+", "-") and len(node.args) == 1:
        added, node = added == (node.type == "+"), node.args[0]
    return added, node


@dataclass(frozen=True, eq=False)
class _Algebra:
    """Expands operators as patsy does. `dot` lists the `columns` that "." stands for."""

    columns: Sequence[Any]
    dot: list[Any]

    def total(self, summands: list[_Summand]) -> tuple[bool | None, _Terms]:
        """Return whether a sum adds or removes the intercept (None: neither), and its terms."""
        intercept: bool | None = None
        terms: _Terms = {}
        for place, (added, node) in enumerate(summands):
            if node.type in ("ZERO", "ONE"):
                intercept = added == (node.type == "ONE")
                continue
            is_sum = node.type in ("+", "-")
            inner, found = self.total(_summands(node)) if is_sum else (None, self.product(node))
            if inner or (place == 0 and added):
                intercept = inner and added
            for key, term in found.items():
                if added:
                    terms.setdefault(key, term)
                elif terms.pop(key, None) is None:
                    self._check_removed(leaf_code(node) or "")
        return intercept, terms

    def _check_removed(self, code: str) -> None:
        if code.isidentifier() and code not in self.columns:
            raise FormulaError(
                f"The formula removes {code!r}, but the columns are {listing(self.columns)}."
            )

    def operand(self, node: Node) -> _Terms:
        intercept, terms = self.total(_summands(node))
        if intercept:
            raise FormulaError(f"The intercept in {written(node)!r} cannot be part of a product.")
        return terms

    def product(self, node: Node) -> _Terms:
        if node.type == "PYTHON_EXPR":
            code = str(leaf_code(node))
            return _keyed((one,) for one in (map(_code_for, self.dot) if code == "." else [code]))
        if node.type not in ("*", "/", ":", "**"):
            advice = _BAR_ADVICE if node.type == "|" else "Put arithmetic inside I()."
            raise FormulaError(f"Cannot use {written(node)!r} there in the formula. {advice}")
        left = self.operand(node.args[0])
        if node.type == "**":
            return _power(left, node)
        right = self.operand(node.args[1])
        if node.type == "/":
            # (a + b)/c nests c in a:b.
            whole = _keyed([tuple(code for term in left.values() for code in term)])
            return _joined(left, _crossed(whole, right, node))
        crossed = _crossed(left, right, node)
        return crossed if node.type == ":" else _joined(left, right, crossed)


def _keyed(terms: Iterable[TermCodes]) -> _Terms:
    keyed: _Terms = {}
    for term in terms:
        key = frozenset(code if column_of(code) is None else column_of(code) for code in term)
        keyed.setdefault(key, tuple(dict.fromkeys(term)))
    return keyed


def _joined(*parts: _Terms) -> _Terms:
    return _keyed(term for part in parts for term in part.values())


def _crossed(left: _Terms, right: _Terms, node: Node) -> _Terms:
    if len(left) * len(right) > _MOST_PAIRS:
        raise FormulaError(
            f"{written(node)!r} crosses {len(left):,} terms with {len(right):,}, past the limit "
            f"of {_MOST_PAIRS:,} pairs. Cross fewer, or pass a scipy.sparse design."
        )
    return _keyed(one + other for one in left.values() for other in right.values())


def _power(terms: _Terms, node: Node) -> _Terms:
    exponent = leaf_code(node.args[1]) or ""
    if not exponent.isdigit() or int(exponent) < 1:
        raise FormulaError(f"The power in {written(node)!r} must be 1, 2, 3, ...; or use I().")
    powers = [terms]
    for _ in range(1, min(int(exponent), len(terms))):
        powers.append(_crossed(terms, powers[-1], node))
    return _joined(*powers)


def _code_for(name: Any) -> str:
    bare = isinstance(name, str) and name.isidentifier() and not keyword.iskeyword(name)
    return name if bare else f"Q({name!r})"


def _clusters(bars: list[Node]) -> tuple[Cluster, ...]:
    levels: dict[frozenset[Any], Cluster] = {}
    for bar in bars:
        effect, groups = bar.args
        if effect.type != "ONE":
            raise FormulaError(
                f"{written(bar)!r} asks for random slopes, which are not available. {_BAR_ADVICE}"
            )
        columns: tuple[Any, ...] = ()
        for level in _operands(groups, "/"):
            names = [
                column_of(leaf_code(node) or "") if node.type == "PYTHON_EXPR" else None
                for node in _operands(level, ":")
            ]
            if None in names:
                raise FormulaError(
                    f"A random intercept is grouped by columns, as in (1 | site) or "
                    f"(1 | village/site), not by {written(level)!r}."
                )
            columns = tuple(dict.fromkeys([*columns, *names]))
            levels.setdefault(frozenset(columns), Cluster(columns, ":".join(map(str, names))))
    found = [level.name for level in levels.values()]
    if len(found) > 2 or len(set(found)) < len(found):
        raise FormulaError(
            f"Random intercepts are limited to two levels, nested or crossed, but the "
            f"formula has {listing(found)}. Leave one out, or make it a fixed factor with C()."
        )
    return tuple(levels.values())


def _operands(node: Node, operator: str) -> list[Node]:
    if node.type != operator:
        return [node]
    return [found for side in node.args for found in _operands(side, operator)]
