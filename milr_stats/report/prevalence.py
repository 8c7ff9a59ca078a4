"""A table of prevalences as text for a report."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from milr_stats._support import listing
from milr_stats.frames.values import numeric
from milr_stats.report.latex import latex
from milr_stats.report.tables import inert
from milr_stats.report.terms import level_in_words
from milr_stats.surveillance.table import ESTIMATES

_COUNTS = {"pools": "Pools", "individuals": "Individuals", "positives": "Positive pools"}


class _TextFrame(pd.DataFrame):
    """A frame whose exports keep text as text. pandas' own `to_html` already does."""

    @property
    def _constructor(self) -> type[_TextFrame]:
        return _TextFrame

    def _escaped(self, escape: Callable[[str], str]) -> pd.DataFrame:
        def cell(value: Any) -> Any:
            return escape(value) if isinstance(value, str) else value

        frame = pd.DataFrame(self).map(cell).rename(index=cell, columns=cell)
        frame.index.names = [cell(name) for name in frame.index.names]
        return frame

    def to_csv(self, *args: Any, **options: Any) -> Any:
        """Write CSV. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
        return self._escaped(inert).to_csv(*args, **options)

    def to_excel(self, *args: Any, **options: Any) -> None:  # type: ignore[misc]
        """Write a workbook, with text guarded as in `to_csv`."""
        self._escaped(inert).to_excel(*args, **options)

    def to_latex(self, *args: Any, **options: Any) -> Any:  # type: ignore[misc]
        """Write LaTeX. Text is escaped, unless ``escape=False``."""
        frame = self._escaped(str if options.pop("escape", None) is False else latex)
        return frame.to_latex(*args, escape=False, **options)


def per_so_many(quantity: str, per: Any) -> str:
    """Check a scale such as 1000, and name the quantity on it."""
    if not isinstance(per, numbers.Real) or not 0 < float(per) < np.inf:
        raise ValueError(f"per must be a positive number, such as 1000, not {per!r}.")
    return quantity + {1.0: "", 100.0: " (%)"}.get(float(per), f" per {per:,.10g}")


def prevalence_report(rates: pd.DataFrame, per: float = 1000) -> pd.DataFrame:
    """Format a table of prevalences for a report.

    Parameters
    ----------
    rates : DataFrame
        From `pooled_prevalence`, or some of its rows.
    per : float, default 1000
        The scale, such as 100 for percentages.

    Returns
    -------
    DataFrame
        Text, with a row for each stratum: the pools, individuals and positive pools, the minimum
        infection rate (MIR: positive pools over individuals), and the prevalence with its interval.
        With clusters, also the number of saturated ones. The strata's labels stay text in
        ``to_csv``, ``to_excel``, ``to_clipboard``, ``to_html`` and ``to_latex``.

    Notes
    -----
    Rates are rounded to 0.1 per 1,000, or to their first digit if they are smaller.

    Examples
    --------
    >>> from milr_stats import pooled_prevalence
    >>> rates = pooled_prevalence({"positives": [3]}, "positives", 7, n_pools=24)
    >>> prevalence_report(rates).loc["all"].tolist()
    ['24', '168', '3', '17.9', '18.5 (4.9 to 49.8)']
    """
    needed = [*_COUNTS, *ESTIMATES]
    if not isinstance(rates, pd.DataFrame) or not set(needed) <= set(rates):
        raise ValueError(f"rates needs the columns {listing(needed)}, as from pooled_prevalence().")
    mir_heading, heading = per_so_many("MIR", per), per_so_many("Prevalence", per)
    counts = {name: numeric(rates[name], name) for name in (*_COUNTS, "saturated") if name in rates}
    estimates = np.column_stack([numeric(rates[name], name) for name in ESTIMATES])
    if len(wrong := rates.index[~((estimates >= 0) & (estimates <= 1)).all(axis=1)]):
        raise ValueError(
            f"The prevalence of {listing(wrong, 3)} or its interval is not a proportion. Pass the "
            "table unscaled, and give the scale with per=."
        )

    def rate(share: float) -> str:
        decimals = max(4 - int(np.log10(per)), 0)
        if share > 0:
            decimals = max(decimals, -int(np.floor(np.log10(float(f"{share * per:.1g}")))))
        return f"{share * per:.{decimals}f}"

    level = f"{level_in_words(rates.attrs['alpha'])} " if "alpha" in rates.attrs else ""
    text = {title: [f"{n:.0f}" for n in counts[name]] for name, title in _COUNTS.items()}
    text[mir_heading] = [rate(share) for share in counts["positives"] / counts["individuals"]]
    text[f"{heading} ({level}CI)"] = ["{} ({} to {})".format(*map(rate, row)) for row in estimates]
    if "saturated" in counts:
        text["Saturated clusters"] = [f"{n:.0f}" for n in counts["saturated"]]
    return _TextFrame(text, index=rates.index.copy())
