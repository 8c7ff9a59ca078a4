"""A fit's coefficients as a reader wants them, for the forest plot and the paper's table."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from milr_stats.fitting.fit import Fit, fit_of
from milr_stats.fitting.outline import Line, Outline, lines
from milr_stats.frames.bags.sample import Spec

#: A term, and its level if it is a factor.
Row = tuple[str, str | None]
#: The caller's names for terms, levels and parameters.
Labels = Mapping[str, str] | None
_METHODS = {"wald": "Wald", "profile": "profile likelihood", "bootstrap": "percentile bootstrap"}


class Coefficient(NamedTuple):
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
class Coefficients:
    """The coefficients of one linear predictor. With several, `contrast` says which."""

    contrast: str
    rows: dict[Row, Coefficient]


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
    method, cov_type = method or fit.inference, fit.mle.cov_type
    robust = cov_type != "nonrobust" and method in ("wald", "widened")
    return _METHODS.get(method, method) + (f", {cov_type} errors" if robust else "")


def level_in_words(alpha: float) -> str:
    return f"{100 * (1 - alpha):.10g}%"


def scale_in_words(outline: Outline, ratios: bool = True) -> str:
    ratio = outline.ratio if ratios else None
    return (ratio or "coefficient").replace("_", " ").capitalize()


def estimates(
    outline: Outline, table: pd.DataFrame, intercept: bool, labels: Labels = None
) -> list[Coefficients]:
    """Arrange the columns of `Coefficient`, which are indexed by position among the parameters.

    What `table` lacks is left out.
    """
    known = {at: Coefficient(*values) for at, *values in table.itertuples()}
    layout, found = _rows(outline.lines, outline.names, labels), []
    hidden = None if intercept else outline.intercept
    for logit, contrast in enumerate(outline.contrasts):
        start = logit * len(outline.names)
        rows = {
            row: Coefficient(0.0, reference=True) if at is None else known[start + at]
            for row, at in layout.items()
            if at is None or (at != hidden and start + at in known)
        }
        estimated = {term for (term, _), one in rows.items() if not one.reference}
        found.append(Coefficients(contrast, {r: e for r, e in rows.items() if r[0] in estimated}))
    return found


def merged_rows(several: Iterable[Coefficients]) -> list[Row]:
    """Return every row once, in order of appearance, with each factor's levels together."""
    terms: dict[str, dict[Row, None]] = {}
    for one in several:
        for row in one.rows:
            terms.setdefault(row[0], {})[row] = None
    return [row for rows in terms.values() for row in rows]


def column_labels(spec: Spec) -> list[str]:
    """Name each coefficient on its own, in the order of the parameters."""
    rows = _rows(lines(spec), spec.names, None).items()
    labels = {at: term if level is None else f"{term} ({level})" for (term, level), at in rows}
    classes = (
        [f" [{c}]" for c in spec.classes.others] if spec.classes and spec.multinomial else [""]
    )
    return [labels[at] + suffix for suffix in classes for at in range(len(spec.names))]


def labeller(labels: Labels) -> Callable[..., str]:
    """Return a function of some names: the label of any, however spaced, or else the first."""
    if labels is not None and not isinstance(labels, Mapping | pd.Series):
        raise TypeError("labels must map names to labels, as in {'age': 'Age, years'}.")
    pairs = () if labels is None else labels.items()
    known = {"".join(str(name).split()): str(label) for name, label in pairs}

    def label(*names: str) -> str:
        keys = ("".join(name.split()) for name in names)
        return next((known[key] for key in keys if key in known), names[0])

    return label


def _rows(lines: Iterable[Line], names: list[str], labels: Labels) -> dict[Row, int | None]:
    """Return each row's column of the design; a reference level has none."""
    rows: dict[Row, int | None] = {}
    label = labeller(labels)
    for parts, level, at in lines:
        term = " × ".join(label(name, code) + end for name, code, end in parts)
        column = () if at is None else (str(names[at]),)
        if level is None:
            row: Row = label(term, *column), None
        else:
            row = term, label(level, *column)
        if labels is not None and row in rows:
            raise ValueError(
                f"labels gives two rows the name {row[1] or row[0]!r}; keep them apart."
            )
        rows[row] = at
    return rows
