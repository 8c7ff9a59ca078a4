"""A fit's coefficients as a reader wants them, for the forest plot and the paper's table."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from milr_stats._support import Array
from milr_stats.fitting.fit import Fit, fit_of
from milr_stats.frames.bags.sample import Spec
from milr_stats.frames.formula.design import Design, Term
from milr_stats.frames.formula.factors import Factor

#: A term, and its level if it is a factor.
Row = tuple[str, str | None]
_METHODS = {"wald": "Wald", "profile": "profile likelihood", "bootstrap": "percentile bootstrap"}


class Estimate(NamedTuple):
    """A coefficient on the linear scale. That of a `reference` level is zero by definition."""

    coef: float
    lower: float = np.nan
    upper: float = np.nan
    pvalue: float = np.nan
    reference: bool = False

    def texts(self, as_ratio: bool) -> tuple[str, str]:
        """Write the estimate and its interval, with enough digits to tell them apart."""
        if self.reference:
            return "1" if as_ratio else "0", "(reference)"
        with np.errstate(all="ignore"):
            value, lower, upper = np.exp(self[:3]) if as_ratio else np.array(self[:3])
            span = upper - lower if upper > lower else abs(value - as_ratio)
            digits = int(np.clip(1 - np.floor(np.log10(span)), 2, 6)) if span > 0 else 2

        def text(number: float) -> str:
            if number == 0:
                return "0"
            if abs(number) >= 1e5 or 0 < abs(number) < 10.0**-digits:
                return f"{number:.1e}" if abs(np.log10(abs(number))) > 3 else f"{number:.1g}"
            return f"{number:.{0 if min(abs(number), span) >= 100 else digits}f}"

        return text(value), "" if np.isnan(lower) else f"({text(lower)}, {text(upper)})"


@dataclass(frozen=True)
class Estimates:
    """The coefficients of one linear predictor. With several, `contrast` says which."""

    contrast: str
    rows: dict[Row, Estimate]


def fit_with_coefficients(results: Any) -> Fit:
    fit = fit_of(results)
    fit.check("A table of coefficients")
    return fit


def method_in_words(fit: Fit, method: str | None = None) -> str | None:
    """Say how intervals are formed; None after a penalised fit, which has none."""
    if fit.predictor.cov is None:
        return None
    if fit.predictor.kernel is not None:
        return "Laplace"
    method, cov_type = method or fit.inference, fit.details.cov_type
    robust = cov_type != "nonrobust" and method in ("wald", "widened")
    return _METHODS.get(method, method) + (f", {cov_type} errors" if robust else "")


def level_in_words(alpha: float) -> str:
    return f"{100 * (1 - alpha):.10g}%"


def scale_in_words(fit: Fit, ratios: bool = True) -> str:
    ratio = fit.setup.family.ratio if ratios else None
    return (ratio or "coefficient").replace("_", " ").capitalize()


def estimates(fit: Fit, table: pd.DataFrame, intercept: bool) -> list[Estimates]:
    """Arrange the columns of `Estimate`, which are indexed by position among the parameters.

    What `table` lacks is left out, as is whatever a penalty set to zero.
    """
    spec, found = fit.setup.spec, []
    if fit.predictor.cov is None:
        table = table[table["coef"] != 0]
    known = {at: Estimate(*values) for at, *values in table.itertuples()}
    layout = list(_rows(spec))
    hidden = None if intercept else fit.parameters.basis.intercept
    for logit in range(spec.n_logits):
        start = logit * len(spec.names)
        rows = {
            row: Estimate(0.0, reference=True) if at is None else known[start + at]
            for row, at in layout
            if at is None or (at != hidden and start + at in known)
        }
        estimated = {term for (term, _), one in rows.items() if not one.reference}
        classes = spec.classes if spec.multinomial else None
        contrast = f"{classes.others[logit]} vs {classes.baseline}" if classes else ""
        found.append(Estimates(contrast, {r: e for r, e in rows.items() if r[0] in estimated}))
    return found


def merged_rows(several: Iterable[Estimates]) -> list[Row]:
    """Return every row once, in order of appearance, with each factor's levels together."""
    terms: dict[str, dict[Row, None]] = {}
    for one in several:
        for row in one.rows:
            terms.setdefault(row[0], {})[row] = None
    return [row for rows in terms.values() for row in rows]


def column_labels(spec: Spec) -> list[str]:
    """Name each coefficient on its own, in the order of the parameters."""
    labels = {
        at: term if level is None else f"{term} ({level})" for (term, level), at in _rows(spec)
    }
    classes = (
        [f" [{c}]" for c in spec.classes.others] if spec.classes and spec.multinomial else [""]
    )
    return [labels[at] + suffix for suffix in classes for at in range(len(spec.names))]


def _rows(spec: Spec) -> Iterator[tuple[Row, int | None]]:
    """Yield each row with its column of the design; a reference level has none."""
    design = spec.design
    if design is None:
        yield from (((str(name), None), at) for at, name in enumerate(spec.names))
        return
    plain = [_plain_name(factor) for factor in design.factors]
    # x and C(x) in one formula must stay apart.
    names = [
        name if plain.count(name) == 1 else factor.code
        for name, factor in zip(plain, design.factors, strict=True)
    ]
    for term in design.terms:
        (position, coding), *others = term.pieces[0] or [(0, None)]
        if coding is not None and _is_dummies(coding) and not others and len(term.pieces) == 1:
            for level, code in zip(design.factors[position].levels or (), coding, strict=True):
                column = term.start + int(code.argmax()) if code.any() else None
                yield (names[position], str(level)), column
        else:
            for at in range(term.start, term.stop):
                yield (_product_name(design, term, at, names), None), at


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


def _product_name(design: Design, term: Term, column: int, names: list[str]) -> str:
    """Turn C(g)[T.b]:x into "g (b) × x". Contrasts other than dummies keep patsy's suffix."""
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
            parts.append(names[position] + suffix)
        return " × ".join(parts)
    return name
