"""Splitting a formula into terms. patsy parses each; this adds "." and any number of terms."""

from __future__ import annotations

import ast
import keyword
import re
from collections.abc import Iterator, Sequence
from typing import Any

import patsy

from milr_stats._support import listing

_QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
_TOKEN = re.compile(rf"{_QUOTED}|.", re.DOTALL)
_DOT = re.compile(rf"""({_QUOTED})|(?<![\w)\]'".])\.(?![\w.])""")
_BACKTICKS = re.compile(rf"({_QUOTED})|`([^`]*)`")

#: The code of each factor in a term. The intercept has none.
TermCodes = tuple[str, ...]


def split_response(formula: str) -> tuple[str, str]:
    """Return the code of the response, and the right-hand side."""
    if not isinstance(formula, str):
        raise TypeError(f"The formula must be text, such as 'y ~ x', not {type(formula).__name__}.")
    formula = _BACKTICKS.sub(lambda found: found[1] or f"Q({found[2]!r})", formula)
    sides = [text.strip() for _, text in _top_level(formula, "~")]
    if len(sides) != 2 or not all(sides):
        raise ValueError(f"The formula {formula!r} must have the form 'label ~ terms'.")
    terms = [term for term in _parse_piece(sides[0]) if term]
    if len(terms) != 1 or len(terms[0]) != 1:
        raise ValueError(f"The response {sides[0]!r} must be a single column of labels.")
    return terms[0][0], sides[1]


def parse_terms(text: str, columns: Sequence[Any], reserved: Sequence[Any]) -> list[TermCodes]:
    """Return the terms of a right-hand side, in which "." is every column not `reserved`."""
    everything = [_code_for(name) for name in columns if name not in reserved]
    terms: dict[frozenset[Any], TermCodes] = {frozenset(): ()}
    negated = False
    for sign, piece in _top_level(text, "+-"):
        negated ^= sign == "-"
        if not (piece := piece.strip()):
            continue
        if piece == "0":
            piece, negated = "1", not negated
        if piece == ".":
            found: list[TermCodes] = [(code,) for code in everything]
        else:
            found = _parse_piece(_DOT.sub(lambda m: m[1] or f"({' + '.join(everything)})", piece))
        for term in found:
            key = frozenset(column_of(code) or code for code in term)
            if not negated:
                terms.setdefault(key, term)
            elif terms.pop(key, None) is None and piece.isidentifier() and piece not in columns:
                raise ValueError(
                    f"The formula removes {piece!r}, but the columns are {listing(columns)}."
                )
        negated = False
    if not piece or not terms:
        raise ValueError(f"The terms {text!r} are incomplete or leave nothing to fit.")
    return list(terms.values())


def _parse_piece(piece: str) -> list[TermCodes]:
    if piece.isidentifier():
        return [(piece,)]
    terms = patsy.ModelDesc.from_formula(f"0 + {piece}").rhs_termlist
    return [tuple(factor.code for factor in term.factors) for term in terms]


def _top_level(text: str, separators: str) -> Iterator[tuple[str, str]]:
    """Yield the pieces between separators outside brackets and quotes, each with the one before."""
    depth, start, before = 0, 0, ""
    for token in _TOKEN.finditer(text):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if depth == 0 and token[0] in separators:
            yield before, text[start : token.start()]
            start, before = token.end(), token[0]
    yield before, text[start:]


def _code_for(name: Any) -> str:
    bare = isinstance(name, str) and name.isidentifier() and not keyword.iskeyword(name)
    return name if bare else f"Q({name!r})"


def _quoted_name(node: ast.AST) -> Any:
    match node:
        case ast.Call(func=ast.Name(id="Q"), args=[ast.Constant(value=name)]):
            return name
    return None


def _tree(code: str) -> ast.expr:
    try:
        return ast.parse(code.strip(), mode="eval").body
    except SyntaxError as error:
        raise ValueError(
            f"Cannot read {code!r} in the formula. Write a column name that has spaces or signs "
            "as Q('its name')."
        ) from error


def column_of(code: str) -> Any:
    """Return the name that a factor looks up, or None if it computes something."""
    return code if code.isidentifier() else _quoted_name(_tree(code))


def names_in(code: str) -> tuple[list[Any], list[str]]:
    """Return the names that a factor reads, and those that it calls."""
    if code.isidentifier():
        return [code], []
    nodes = list(ast.walk(_tree(code)))
    callees = [node.func for node in nodes if isinstance(node, ast.Call)]
    called = [node.id for node in callees if isinstance(node, ast.Name)]
    read = [node.id for node in nodes if isinstance(node, ast.Name) and node not in callees]
    read += [name for node in nodes if (name := _quoted_name(node)) is not None]
    return list(dict.fromkeys(read)), called
