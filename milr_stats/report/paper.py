"""The table that goes into a paper."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from statsmodels.iolib import summary

from milr_stats._support import check_level, counted
from milr_stats.fitting.fit import Fit
from milr_stats.report import terms
from milr_stats.report.inference_notes import inference_notes
from milr_stats.report.tables import Summary, Table
from milr_stats.report.terms import Estimate, Estimates


class _PaperTable(Summary):
    def __init__(self, body: Table, notes: list[str]) -> None:
        summary.Summary.__init__(self)
        self.tables, self.extra_txt = [body], "\n".join(notes)


def table(
    *results: Any,
    names: Sequence[str] | None = None,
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
        Of `fit` or `fit_regularized`, for any regression model. They need not share their data.
    names : list of str, optional
        A heading for each fit; by default several are numbered.
    alpha : float, default 0.05
        The intervals have level 1 − `alpha`.
    method : str, optional
        As in ``conf_int``; by default each fit's own inference.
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
    fits = [terms.fit_with_coefficients(one) for one in results]
    if names is None:
        names = [f"({at})" if len(fits) > 1 else "" for at in range(1, len(fits) + 1)]
    if isinstance(names, str) or len(names) != len(fits):
        raise ValueError(f"names must be a list of {counted(len(fits), 'name')}, one for each fit.")

    blocks: list[tuple[str, Fit, Estimates]] = []
    extras, notes = [], []
    for one, fit, name in zip(results, fits, map(str, names), strict=True):
        tidy = one.tidy(alpha, None if fit.predictor.cov is None else method)
        numbers = tidy[["coef", "ci_lower", "ci_upper", "pvalue"]]
        found = terms.estimates(fit, numbers, intercept)
        blocks += [(f"{name} {part.contrast}".strip(), fit, part) for part in found]
        extras += [_extras(fit, numbers), *[Estimates("", {})] * (len(found) - 1)]
        notes.append(f"{name}{': ' if name else ''}{_describe(one, fit, method)}")

    rows, extra_rows = (terms.merged_rows(part) for part in ([b[2] for b in blocks], extras))
    every = rows + extra_rows
    firsts = [at == 0 or row[0] != every[at - 1][0] for at, row in enumerate(every)]
    columns = [["", "Term", *(row[0] * first for row, first in zip(every, firsts, strict=True))]]
    if any(level is not None for _, level in rows):
        columns.append(["", "Level", *(level or "" for _, level in every)])
    aligns = "l" * len(columns)
    for (heading, fit, part), own in zip(blocks, extras, strict=True):
        as_ratio = ratios and fit.setup.family.ratio is not None
        cells = [
            (heading, "", ""),
            (terms.scale_in_words(fit, ratios), f"{terms.level_in_words(alpha)} CI", "p"),
            *(_cells(part.rows.get(row), as_ratio) for row in rows),
            *(_cells(own.rows.get(row), False) for row in extra_rows),
        ]
        columns += list(map(list, zip(*cells, strict=True)))[
            : 1 if fit.predictor.cov is None else 3
        ]
    if extra_rows and ratios and any(fit.setup.family.ratio for fit in fits):
        notes.append(f"Not ratios, but on their own scale: {', '.join(r for r, _ in extra_rows)}.")
    headed = any(heading for heading, *_ in blocks)
    lines = list(map(list, zip(*columns, strict=True)))[0 if headed else 1 :]
    return _PaperTable(Table(lines, aligns.ljust(len(columns), "r"), title, 1 + headed), notes)


def _extras(fit: Fit, numbers: Any) -> Estimates:
    """Return the parameters after the coefficients, but for an ordered model's thresholds."""
    parameters, classes = fit.parameters, fit.setup.spec.classes
    skipped = len(parameters.of_family) if classes and classes.ordered else 0
    shown = list(enumerate(parameters.extras, parameters.n_coefficients))[skipped:]
    return Estimates("", {(_extra_name(e.name), None): Estimate(*numbers.loc[a]) for a, e in shown})


def _extra_name(name: str) -> str:
    # Beside a column of p-values, a bare p would puzzle.
    return "p of the rule" if name == "p" else name


def _cells(estimate: Estimate | None, as_ratio: bool) -> tuple[str, str, str]:
    if estimate is None:
        return "", "", ""
    p = estimate.pvalue
    return *estimate.texts(as_ratio), "" if np.isnan(p) else "<0.001" if p < 0.001 else f"{p:.3f}"


def _describe(results: Any, fit: Fit, method: str | None) -> str:
    setup, classes = fit.setup, fit.setup.spec.classes
    outcome = setup.spec.response + (
        f" = {classes.others[0]}" if classes and classes.binary else ""
    )
    n_bags = setup.moments.n_bags
    size = f"{n_bags:,} bags of {setup.moments.n_instances:,} instances"
    if "freq_weights" in setup.spec.sources:
        size += f", standing for {setup.moments.nobs:,.10g} bags"
    parts = [f"{type(results.model).__name__} of {outcome}; {setup.rule!r}; {size}."]
    if fit.predictor.cov is None:
        slopes = fit.theta[fit.parameters.is_slope]
        parts.append(
            f"Penalised (alpha = {results.alpha:.3g}), so without intervals; "
            f"{np.count_nonzero(slopes)} of {len(slopes)} slopes are non-zero."
        )
    else:
        parts += ["Firth's estimates."] * fit.details.firth
        parts.append(f"Intervals and p-values: {terms.method_in_words(fit, method)}.")
        # The first note on widening only explains the standard errors, which are not shown here.
        inference = method or fit.inference
        parts += inference_notes(fit, inference)[inference == "widened" :]
    return " ".join([*parts, fit.ending.trouble] if fit.ending.trouble else parts)
