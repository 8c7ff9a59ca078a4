"""Prevalence over time or by site."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from milr_stats._support import Array, listing, require
from milr_stats.plots import canvas
from milr_stats.plots.canvas import STYLES, literal
from milr_stats.report.terms import level_in_words
from milr_stats.surveillance.table import ESTIMATES

_DATES, _NUMBERS = ("datetime64", "datetime", "date", "period"), ("integer", "floating")
_TIME = re.compile(r"year|season|quarter|month|week|day|time|period|wk|\b(date|round|visit|yr|doy)")
_LINES = [*STYLES, {"color": "#56B4E9", "marker": "P", "linestyle": (0, (1, 2))}]
# More labelled rows than this fill a page; more markers than this hide their line.
_MOST_ROWS, _MOST_MARKERS = 200, 30
# A bound at this multiple of the largest estimate says little but that its stratum is small.
_FAR = 3


def prevalence(table: Any, *, per: float = 1, x: Any = None, ax: Any = None) -> Any:
    """Plot prevalences with their intervals: as bands over time, or as bars by site.

    If small strata have bounds far above every estimate, the view ends at twice the largest one,
    and a triangle marks each bound beyond it. Lines and bands break where nothing was sampled.

    Parameters
    ----------
    table : DataFrame
        From `pooled_prevalence` or ``results.prevalence(by=...)``, whose ``attrs`` give the
        intervals' level and method.
    per : float, default 1
        The scale, such as 100 for percentages or 1000 for cases per 1,000.
    x : str or False, optional
        The level of the index to run along; the other levels each get a line. By default it is one
        of dates, or of numbers under a name such as "week" or "year". With none such, or with
        False, each stratum gets a row.
    ax : Axes, optional
        By default a new figure, as wide as a journal's column.

    Returns
    -------
    Figure
    """
    stated = getattr(table, "attrs", {})
    table = table.to_frame("all").T if isinstance(table, pd.Series) else table
    if not isinstance(table, pd.DataFrame) or not set(ESTIMATES) <= set(table) or table.empty:
        raise ValueError(
            f"table needs rows with the columns {listing(ESTIMATES)}, as from pooled_prevalence() "
            "or results.prevalence(by=...)."
        )
    title = canvas.per_so_many("Prevalence", per)
    values, level = table[ESTIMATES] * per, _running_level(table.index, x)
    if level is not None:
        ax = _bands(values, level, title, ax)
    elif len(values) > _MOST_ROWS and x is None and (numbered := _levels_of(table.index, _NUMBERS)):
        ax = _bands(values, numbered[-1], title, ax, joined=False)
    else:
        ax = _rows(values, title, ax)
    if {"alpha", "method"} <= set(stated):
        canvas.note(ax, f"{level_in_words(stated['alpha'])} CI, {stated['method']}")
    return ax.figure


def _running_level(index: pd.Index, x: Any) -> int | None:
    if x is False:
        return None
    if x is not None:
        if x not in index.names:
            raise ValueError(f"x={x!r} is not a level of the index: {listing(index.names)}.")
        return list(index.names).index(x)
    # Numbers may as well be ids or places, so only their name can say that they are times.
    named = [at for at in _levels_of(index, _NUMBERS) if _TIME.search(str(index.names[at]).lower())]
    times = _levels_of(index, _DATES) or named
    return max(reversed(times), key=lambda at: len(index.unique(at)), default=None)


def _levels_of(index: pd.Index, kinds: tuple[str, ...]) -> list[int]:
    """Return the levels that hold several values of one of these kinds."""
    levels = (index.unique(at).dropna() for at in range(index.nlevels))
    return [at for at, v in enumerate(levels) if len(v) > 1 and infer_dtype(v) in kinds]


def _view_end(values: pd.DataFrame) -> float:
    """Return where the axis ends. A few tiny strata must not flatten all the others."""
    farthest, scale = values["ci_upper"].max(), values["prevalence"].max()
    scale = scale or values["ci_upper"].median()
    return 1.04 * farthest if farthest <= _FAR * scale else 2 * scale


def _mark_beyond(ax: Any, places: Array, color: str, upward: bool) -> None:
    """Put a triangle on the edge of the view at each of these places."""
    if not len(places):
        return
    edge = np.ones(len(places))
    how = {"color": color, "markersize": 3, "markeredgewidth": 0, "clip_on": False, "gid": "beyond"}
    if upward:
        ax.plot(places, edge, "^", transform=ax.get_xaxis_transform(), **how)
    else:
        ax.plot(edge, places, ">", transform=ax.get_yaxis_transform(), **how)
    canvas.note(ax, "A triangle on the edge marks a bound beyond the view")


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
    ax.set_xlim(0, end := _view_end(values))
    _mark_beyond(ax, places[values["ci_upper"] > end], color, upward=False)
    return ax


def _bands(values: pd.DataFrame, level: int, title: str, ax: Any, joined: bool = True) -> Any:
    values = values[values.index.get_level_values(level).notna()]
    along = values.index.get_level_values(level)
    others = values.index.droplevel(level) if values.index.nlevels > 1 else None
    lines, labels = pd.factorize(
        np.array([""] * len(values) if others is None else _joined(others))
    )
    if len(labels) > len(_LINES):
        raise ValueError(
            f"The table would need {len(labels):,} lines, and a plot can tell {len(_LINES)} "
            "apart. Draw a few at a time on axes of their own, as with table.loc[[...]] and ax=, "
            "or give each stratum a row with x=False."
        )
    legend = 0 if others is None else 0.3 + len(labels) * min(canvas.longest(labels), 20) / 170
    ax = canvas.axes(ax, height=2.7 + legend)
    end = max(_view_end(values), ax.get_ylim()[1] if ax.has_data() else 0)
    places = _places(along, ax)
    longest = _longest_step(places) if joined else 0
    ax.set(xlabel=_names(along), ylabel=title, ylim=(0, end))
    for line, (label, style) in enumerate(zip(labels, _LINES, strict=False)):
        own = np.flatnonzero(lines == line)
        own = own[np.argsort(places[own])]
        gaps = np.flatnonzero(np.diff(places[own].astype(float)) > longest) + 1
        _band(ax, places[own], values.to_numpy()[own], gaps, canvas.wrapped(label, 40), style)
        _mark_beyond(ax, places[own][values["ci_upper"].iloc[own] > end], style["color"], True)
    if others is not None:
        canvas.legend_above(ax, ", ".join(str(name) for name in others.names if name is not None))
    return ax


def _longest_step(places: Array) -> float:
    """Return the distance past which neighbours have a gap between them."""
    steps = np.diff(np.unique(places).astype(float))
    if not len(steps):
        return 0
    usual = np.quantile(steps, 0.5, method="lower")
    # On a schedule one missed turn is a gap. Months differ by up to a tenth.
    scheduled = np.isclose(steps, usual, rtol=0.12, atol=0).mean() >= 0.5
    return usual * (1.5 if scheduled else 4)


def _band(ax: Any, places: Array, values: Array, gaps: Array, label: str, style: dict) -> None:
    """Draw one series, broken before each position in `gaps`."""

    def alone(shown: Array) -> Array:
        padded = np.pad(shown, 1)
        return shown & ~padded[:-2] & ~padded[2:]

    places, color = np.insert(places, gaps, places[gaps]), style["color"]
    centre, lower, upper = np.insert(values, gaps, np.nan, axis=0).T
    # The band of a stratum that reaches far out of view would cover the others, so it has a bar.
    banded = upper <= _FAR / 2 * ax.get_ylim()[1]
    if (barred := (np.isfinite(upper) & ~banded) | alone(banded)).any():
        ax.vlines(places[barred], lower[barred], upper[barred], color, alpha=0.25, linewidth=0.7)
    ax.fill_between(places, lower, upper, banded, color=color, alpha=0.18, linewidth=0)
    marked = alone(np.isfinite(centre))
    marked[:: -(-len(places) // _MOST_MARKERS)] = True
    marks = {"markersize": 3, "markevery": marked, "clip_on": False}
    ax.plot(places, centre, label=label, linewidth=1.2, **marks, **style)


def _places(along: pd.Index, ax: Any) -> Any:
    """Return where these dates, numbers or labels lie, and give the axis fitting ticks."""
    kind = infer_dtype(along)
    if kind in _DATES:
        dates = require("matplotlib.dates", "plots")
        ax.xaxis.set_major_locator(locator := dates.AutoDateLocator(minticks=3, maxticks=7))
        ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
        times = along.to_timestamp() if isinstance(along, pd.PeriodIndex) else pd.to_datetime(along)
        return times.tz_localize(None).to_numpy()
    if kind in _NUMBERS:
        ax.locator_params(axis="x", integer=bool((along.to_numpy() % 1 == 0).all()), nbins=6)
        return along.to_numpy(dtype=float)
    places, labels = pd.factorize(along, sort=True)
    shown = np.arange(0, len(labels), -(-len(labels) // 12))
    names = [canvas.wrapped(name, 20, 2) for name in _joined(labels[shown])]
    ax.set_xticks(shown, names, rotation=45, ha="right", rotation_mode="anchor")
    return places
