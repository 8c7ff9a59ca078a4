"""Prevalence over time or by site."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np
import pandas as pd

from milr_stats._support import listing, require
from milr_stats.plots import canvas
from milr_stats.plots.canvas import STYLES, literal
from milr_stats.report.terms import level_in_words

_COLUMNS = ["prevalence", "ci_lower", "ci_upper"]
# More labelled rows than this fill a page; more markers than this hide their line.
_MOST_ROWS, _MOST_MARKERS = 200, 30


def prevalence(table: Any, *, per: float = 1, x: Any = None, ax: Any = None) -> Any:
    """Plot prevalences with their intervals: as bands over time, or as bars by site.

    Parameters
    ----------
    table : DataFrame
        From `pooled_prevalence` or ``results.prevalence(by=...)``, whose ``attrs`` give the
        intervals' level and method.
    per : float, default 1
        The scale, such as 100 for percentages or 1000 for cases per 1,000.
    x : str, optional
        The level of the index to run along; the other levels each get a line. By default it is the
        last level of dates, else of numbers. With none such, each stratum gets a row.
    ax : Axes, optional
        By default a new figure, as wide as a journal's column.

    Returns
    -------
    Figure
    """
    stated = getattr(table, "attrs", {})
    table = table.to_frame("all").T if isinstance(table, pd.Series) else table
    if not isinstance(table, pd.DataFrame) or not set(_COLUMNS) <= set(table) or table.empty:
        raise ValueError(
            f"table needs rows with the columns {listing(_COLUMNS)}, as from pooled_prevalence() "
            "or results.prevalence(by=...)."
        )
    if not isinstance(per, numbers.Real) or not 0 < float(per) < np.inf:
        raise ValueError(f"per must be a positive number, such as 1000, not {per!r}.")
    title = {1: "Prevalence", 100: "Prevalence (%)"}.get(per, f"Prevalence per {per:,.10g}")
    values, level = table[_COLUMNS] * per, _running_level(table.index, x)
    ax = _rows(values, title, ax) if level is None else _bands(values, level, title, ax)
    if {"alpha", "method"} <= set(stated):
        canvas.note(ax, f"{level_in_words(stated['alpha'])} CI, {stated['method']}")
    return ax.figure


def _running_level(index: pd.Index, x: Any) -> int | None:
    if x is not None:
        if x not in index.names:
            raise ValueError(f"x={x!r} is not a level of the index: {listing(index.names)}.")
        return list(index.names).index(x)
    found = {
        at: pd.api.types.infer_dtype(values)
        for at in reversed(range(index.nlevels))
        if (values := index.get_level_values(at).dropna()).nunique() > 1
    }
    for kinds in (("datetime64", "datetime", "date", "period"), ("integer", "floating")):
        if levels := [at for at, kind in found.items() if kind in kinds]:
            return levels[0]
    return None


def _joined(index: pd.Index) -> list[str]:
    """Write each label on one line."""
    parts = index.to_frame().itertuples(index=False)
    return [", ".join(map(str, part)) for part in parts]


def _names(index: pd.Index) -> str:
    return literal(", ".join(str(name) for name in index.names if name is not None))


def _rows(values: pd.DataFrame, title: str, ax: Any) -> Any:
    if len(values) > _MOST_ROWS:
        raise ValueError(
            f"The table has {len(values):,} strata, and a plot has room for {_MOST_ROWS}. Choose "
            "some, as with table.nlargest(30, 'prevalence')."
        )
    names = [canvas.wrapped(name, 24, 2) for name in _joined(values.index)]
    lines = 1.8 if any("\n" in name for name in names) else 1.1
    ax = canvas.axes(ax, height=canvas.height_for(lines * len(values) + 1))
    places = np.arange(len(values))
    color = STYLES[0]["color"]
    ax.hlines(places, values["ci_lower"], values["ci_upper"], color=color, linewidth=1.2)
    ax.plot(values["prevalence"], places, "o", color=color, markersize=4, clip_on=False)
    ax.set_yticks(places, names)
    ax.set(xlabel=title, ylabel=_names(values.index), ylim=(len(values) - 0.5, -0.5))
    ax.set_xlim(left=0)
    return ax


def _bands(values: pd.DataFrame, level: int, title: str, ax: Any) -> Any:
    values = values[values.index.get_level_values(level).notna()]
    along = values.index.get_level_values(level)
    others = values.index.droplevel(level) if values.index.nlevels > 1 else None
    lines, labels = pd.factorize(
        np.array([""] * len(values) if others is None else _joined(others))
    )
    if len(labels) > len(STYLES):
        raise ValueError(
            f"The table would need {len(labels):,} lines, and a plot can tell {len(STYLES)} "
            "apart. Draw a few at a time on axes of their own, as with table.loc[[...]] and ax=."
        )
    ax = canvas.axes(ax, height=2.5 if others is None else 2.9)
    places = _places(along, ax)
    for line, (label, style) in enumerate(zip(labels, STYLES, strict=False)):
        own = np.flatnonzero(lines == line)
        own = own[np.argsort(places[own])]
        centre, lower, upper = values.to_numpy()[own].T
        if len(own) == 1:
            ax.vlines(places[own], lower, upper, color=style["color"], alpha=0.4)
        ax.fill_between(places[own], lower, upper, color=style["color"], alpha=0.18, linewidth=0)
        marks = {"markersize": 3, "markevery": -(-len(own) // _MOST_MARKERS)}
        ax.plot(
            places[own],
            centre,
            label=canvas.wrapped(label, 40),
            linewidth=1.2,
            clip_on=False,
            **marks,
            **style,
        )
    ax.set(xlabel=_names(along), ylabel=title)
    ax.set_ylim(bottom=0)
    if others is not None:
        canvas.legend_above(ax, ", ".join(str(name) for name in others.names if name is not None))
    return ax


def _places(along: pd.Index, ax: Any) -> Any:
    """Return where these dates, numbers or labels lie, and give the axis fitting ticks."""
    kind = pd.api.types.infer_dtype(along)
    if kind in ("datetime64", "datetime", "date", "period"):
        dates = require("matplotlib.dates", "plots")
        ax.xaxis.set_major_locator(locator := dates.AutoDateLocator(minticks=3, maxticks=7))
        ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
        times = along.to_timestamp() if isinstance(along, pd.PeriodIndex) else pd.to_datetime(along)
        return times.tz_localize(None).to_numpy()
    if kind in ("integer", "floating"):
        ax.locator_params(axis="x", integer=bool((along.to_numpy() % 1 == 0).all()), nbins=6)
        return along.to_numpy(dtype=float)
    places, labels = pd.factorize(along, sort=True)
    shown = np.arange(0, len(labels), -(-len(labels) // 12))
    names = [canvas.wrapped(name, 20, 2) for name in _joined(labels[shown])]
    ax.set_xticks(shown, names, rotation=45, ha="right", rotation_mode="anchor")
    return places
