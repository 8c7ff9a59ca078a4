"""The table that goes into a paper."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from statsmodels.iolib import summary

from milr_stats._support import check_level, counted
from milr_stats.fitting.fit import Fit
from milr_stats.fitting.outline import Outline
from milr_stats.report import terms
from milr_stats.report.inference_notes import inference_notes, profile_notes
from milr_stats.report.tables import Summary, Table
from milr_stats.report.terms import Coefficient, Coefficients, Labels, Row

_NUMBERS = ["coef", "ci_lower", "ci_upper", "pvalue"]


class _Entry(NamedTuple):
    """One fit. `extras` are the parameters after the coefficients, but for thresholds."""

    outline: Outline
    numbers: pd.DataFrame
    extras: dict[str, Coefficient]
    note: str
    has_intervals: bool


class _PaperTable(Summary):
    def __init__(self, body: Table, notes: list[str]) -> None:
        summary.Summary.__init__(self)
        self.tables, self.extra_txt = [body], "\n".join(notes)


def table(
    *results: Any,
    names: Sequence[str] | None = None,
    labels: Labels = None,
    alpha: float = 0.05,
    method: str | None = None,
    intercept: bool = False,
    ratios: bool = True,
    title: str = "",
) -> Summary:
    """Tabulate one fit or several for a paper: ratio, interval and p-value, level by level.

    Parameters
    ----------
    *results
        Of `fit`, `fit_regularized` or `fit_reference`, for any regression model. They need not
        share their data.
    names : list of str, optional
        A heading for each fit; by default several are numbered.
    labels : dict, optional
        What to call terms, levels or single parameters, such as
        ``{"I(age / 10)": "Age, per decade"}``. Terms of different fits share a row if they share
        a label. Names that no fit has are ignored.
    alpha : float, default 0.05
        The intervals have level 1 − `alpha`.
    method : str, optional
        As in ``conf_int``; by default each fit's own inference. A reference fit keeps Wald's.
    intercept : bool, default False
        Show the intercepts too.
    ratios : bool, default True
        Show exp(coefficient) where that is a ratio of odds, hazards, rates or means.
    title : str, optional

    Returns
    -------
    Summary
        It prints, and has ``as_html()``, ``as_latex()`` and ``as_csv()``. The notes give each
        fit's rule, its number of bags, and the method of its intervals.
    """
    check_level(alpha)
    if not results:
        raise ValueError("table() needs at least one fit.")
    if names is None:
        names = [f"({at})" if len(results) > 1 else "" for at in range(1, len(results) + 1)]
    if isinstance(names, str) or len(names) != len(results):
        count = counted(len(results), "name")
        raise ValueError(f"names must be a list of {count}, one for each fit.")

    blocks: list[tuple[str, _Entry, Coefficients]] = []
    extras, notes, label = [], [], terms.labeller(labels)
    for one, name in zip(results, map(str, names), strict=True):
        is_reference = hasattr(one, "_fingerprint")
        entry = _of_reference(one, alpha) if is_reference else _of_fit(one, alpha, method)
        found = terms.estimates(entry.outline, entry.numbers, intercept, labels)
        blocks += [(f"{name} {part.contrast}".strip(), entry, part) for part in found]
        own: dict[Row, Coefficient] = {
            (label(_extra_name(extra), extra), None): value for extra, value in entry.extras.items()
        }
        extras += [Coefficients("", own), *[Coefficients("", {})] * (len(found) - 1)]
        notes.append(f"{name}{': ' if name else ''}{entry.note}")

    rows, extra_rows = (terms.merged_rows(part) for part in ([b[2] for b in blocks], extras))
    every = rows + extra_rows
    firsts = [at == 0 or row[0] != every[at - 1][0] for at, row in enumerate(every)]
    columns = [["", "Term", *(row[0] * first for row, first in zip(every, firsts, strict=True))]]
    if any(level is not None for _, level in rows):
        columns.append(["", "Level", *(level or "" for _, level in every)])
    aligns = "l" * len(columns)
    for (heading, entry, part), shown in zip(blocks, extras, strict=True):
        as_ratio = ratios and entry.outline.ratio is not None
        cells = [
            (heading, "", ""),
            (terms.scale_in_words(entry.outline, ratios), f"{terms.level_in_words(alpha)} CI", "p"),
            *(_cells(part.rows.get(row), as_ratio) for row in rows),
            *(_cells(shown.rows.get(row), False) for row in extra_rows),
        ]
        columns += list(map(list, zip(*cells, strict=True)))[: 3 if entry.has_intervals else 1]
    if extra_rows and ratios and any(entry.outline.ratio for _, entry, _ in blocks):
        notes.append(f"Not ratios, but on their own scale: {', '.join(r for r, _ in extra_rows)}.")
    headed = any(heading for heading, *_ in blocks)
    lines = list(map(list, zip(*columns, strict=True)))[0 if headed else 1 :]
    return _PaperTable(Table(lines, aligns.ljust(len(columns), "r"), title, 1 + headed), notes)


def _of_fit(results: Any, alpha: float, method: str | None) -> _Entry:
    fit = terms.fit_with_coefficients(results)
    parameters, classes, outline = fit.parameters, fit.setup.spec.classes, Outline.of(fit.setup)
    penalised = fit.predictor.cov is None
    numbers = results.tidy(alpha, None if penalised else method)[_NUMBERS]
    skipped = len(parameters.of_family) if classes and classes.ordered else 0
    shown = list(enumerate(parameters.extras, parameters.n_coefficients))[skipped:]
    extras = {extra.name: Coefficient(*numbers.loc[at]) for at, extra in shown}
    numbers = numbers[numbers["coef"] != 0] if penalised else numbers
    return _Entry(outline, numbers, extras, _describe(results, fit, outline, method), not penalised)


def _of_reference(results: Any, alpha: float) -> _Entry:
    """statsmodels' models differ in the shapes of these, but all put the coefficients first."""
    if not hasattr(results, "_outline"):
        raise ValueError("This reference fit is of an earlier release. Call fit_reference() again.")
    outline = Outline(*results._outline)
    coef, pvalues = (np.ravel(values, order="F") for values in (results.params, results.pvalues))
    ends = np.reshape(np.asarray(results.conf_int(alpha)), (-1, 2))
    numbers = pd.DataFrame(np.column_stack([coef, ends, pvalues]), columns=_NUMBERS)
    note = (
        f"{type(results.model).__name__} of {outline.outcome}; the bags' mean rows; "
        f"{outline.size}. Intervals and p-values: Wald."
    )
    note += "" if results.mle_retvals["converged"] else " The fit did not converge."
    return _Entry(outline, numbers, {}, note, True)


def _extra_name(name: str) -> str:
    # Beside a column of p-values, a bare p would puzzle.
    return "p of the rule" if name == "p" else name


def _cells(estimate: Coefficient | None, as_ratio: bool) -> tuple[str, str, str]:
    if estimate is None:
        return "", "", ""
    p = estimate.pvalue
    return *estimate.texts(as_ratio), "" if np.isnan(p) else "<0.001" if p < 0.001 else f"{p:.3f}"


def _describe(results: Any, fit: Fit, outline: Outline, method: str | None) -> str:
    model = type(results.model).__name__
    parts = [f"{model} of {outline.outcome}; {fit.setup.rule!r}; {outline.size}."]
    if (choice := fit.setup.choice) and choice.reasons:
        parts.append(choice.in_words())
    if fit.predictor.cov is None:
        slopes = fit.theta[fit.parameters.is_slope]
        parts.append(
            f"Penalised (alpha = {results.alpha:.3g}), so without intervals; "
            f"{np.count_nonzero(slopes)} of {len(slopes)} slopes are non-zero."
        )
    else:
        parts += ["Firth's estimates."] * fit.mle.firth
        parts.append(f"Intervals and p-values: {terms.method_in_words(fit, method)}.")
        parts += profile_notes(fit, method, "") + inference_notes(fit, method or fit.inference)
    return " ".join([*parts, fit.ending.trouble] if fit.ending.trouble else parts)
