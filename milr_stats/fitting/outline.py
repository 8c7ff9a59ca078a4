"""A model's coefficients as a reader wants them named."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from milr_stats._support import Array
from milr_stats.fitting.setup import Setup
from milr_stats.frames.bags.sample import Spec
from milr_stats.frames.formula.design import Design, Term
from milr_stats.frames.formula.factors import Factor

#: A factor's plain name, its code in the formula, and what follows it in a product.
Part = tuple[str, str, str]
#: The factors that a row multiplies, its level, and its column. A reference level has no column.
Line = tuple[tuple[Part, ...], str | None, int | None]


class Outline(NamedTuple):
    """Built-in types only, so that statsmodels can pickle it, as a tuple, with a reference fit.

    `contrasts` has a heading for each linear predictor, and `ratio` names exp(coefficient).
    """

    names: list[str]
    lines: list[Line]
    contrasts: list[str]
    intercept: int | None
    ratio: str | None
    outcome: str
    size: str

    @classmethod
    def of(cls, setup: Setup) -> Outline:
        spec, classes, moments = setup.spec, setup.spec.classes, setup.moments
        contrasts = [""]
        if classes and spec.multinomial:
            contrasts = [f"{label} vs {classes.baseline}" for label in classes.others]
        outcome = spec.response + (f" = {classes.others[0]}" if classes and classes.binary else "")
        size = f"{moments.n_bags:,} bags of {moments.n_instances:,} instances"
        if "freq_weights" in spec.sources:
            size += f", standing for {moments.nobs:,.10g} bags"
        names, intercept = list(map(str, spec.names)), setup.parameters.basis.intercept
        return cls(
            names, list(lines(spec)), contrasts, intercept, setup.family.ratio, outcome, size
        )


def lines(spec: Spec) -> Iterator[Line]:
    design = spec.design
    if design is None:
        yield from ((_whole(name), None, at) for at, name in enumerate(spec.names))
        return
    plain = [_plain_name(factor) for factor in design.factors]
    # x and C(x) in one formula must stay apart.
    names = [
        (name if plain.count(name) == 1 else factor.code, factor.code)
        for name, factor in zip(plain, design.factors, strict=True)
    ]
    for term in design.terms:
        (position, coding), *others = term.pieces[0] or [(0, None)]
        if coding is not None and _is_dummies(coding) and not others and len(term.pieces) == 1:
            for level, code in zip(design.factors[position].levels or (), coding, strict=True):
                column = term.start + int(code.argmax()) if code.any() else None
                yield ((*names[position], ""),), str(level), column
        else:
            for at in range(term.start, term.stop):
                yield _product(design, term, at, names), None, at


def _whole(name: str) -> tuple[Part, ...]:
    return ((str(name), str(name), ""),)


def _is_dummies(coding: Array) -> bool:
    counts = coding.sum(axis=0)
    return bool(np.isin(coding, (0, 1)).all() and (counts == 1).all() and coding.sum(1).max() == 1)


def _plain_name(factor: Factor) -> str:
    """Return the column's own name for C(column, ...) and Q("column"), and else the code."""
    for column in map(str, factor.columns):
        bare = rf"(Q\(['\"]{re.escape(column)}['\"]\)|{re.escape(column)})"
        if re.fullmatch(rf"{bare}|C\({bare}(,.*)?\)", factor.code):
            return column
    return factor.code


def _product(
    design: Design, term: Term, column: int, names: list[tuple[str, str]]
) -> tuple[Part, ...]:
    """Split C(g)[T.b]:x into "g (b)" and "x". Contrasts other than dummies keep patsy's suffix."""
    name = design.names[column]
    for piece in filter(None, term.pieces):
        codes = (re.escape(design.factors[position].code) for position, _ in piece)
        if not (match := re.fullmatch(":".join(rf"{c}(\[.*\]|\.\w+|\^\d+)?" for c in codes), name)):
            continue
        parts = []
        for (position, coding), suffix in zip(piece, match.groups(""), strict=True):
            if coding is not None and _is_dummies(coding):
                level = suffix[1:-1]
                suffix = f" ({level if coding.any(axis=1).all() else level.removeprefix('T.')})"
            parts.append((*names[position], suffix))
        return tuple(parts)
    return _whole(name)
