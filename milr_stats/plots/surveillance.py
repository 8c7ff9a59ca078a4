"""Prevalence and the vector index, over time or by site."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from milr_stats._support import Array, listing, require
from milr_stats.plots import canvas
from milr_stats.plots.canvas import STYLES, literal
from milr_stats.report.prevalence import per_so_many
from milr_stats.report.terms import level_in_words
from milr_stats.surveillance.contrasts import INDEX_ESTIMATES, UNTESTED
from milr_stats.surveillance.dates import as_dates, in_date_order, names_a_time
from milr_stats.surveillance.table import ESTIMATES

_DATES, _NUMBERS = ("datetime64", "datetime", "date", "period"), ("integer", "floating")
_LINES = [*STYLES, {"color": "#56B4E9", "marker": "P", "linestyle": (0, (1, 2))}]
# More labelled rows than this fill a page; more markers than this hide their line.
_MOST_ROWS, _MOST_MARKERS = 200, 30
_MOST_PANELS = 12
_DRAWN = ["estimate", "ci_lower", "ci_upper"]
_MARKS = {
    "beyond": "A triangle on the edge marks a bound beyond the view",
    "untested": "A ring marks an index that leaves out untested species",
}
# A bound at this multiple of the largest estimate says little but that its stratum is small.
_FAR_BOUND = 3


def prevalence(
    table: Any, *, per: float = 1, x: Any = None, panels: Any = None, ax: Any = None
) -> Any:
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
    panels : str, optional
        A level of the index, each of whose values gets a panel with a scale of its own.
    ax : Axes, optional
        By default a new figure, as wide as a journal's column. With `panels`, one for each panel.

    Returns
    -------
    Figure
    """
    sources = "pooled_prevalence() or results.prevalence(by=...)"
    values = _values(table, ESTIMATES, sources)
    title = per_so_many("Prevalence", per)
    values[_DRAWN] *= per
    return _figure(values, table.attrs, title, x, panels, ax)


def vector_index(table: Any, *, x: Any = None, panels: Any = None, ax: Any = None) -> Any:
    """Plot vector indices with their intervals, laid out as by `prevalence`.

    A ring marks an index that leaves out a species that was caught and not tested.

    Parameters
    ----------
    table : DataFrame
        From `milr_stats.vector_index`.
    x, panels, ax : optional
        As in `prevalence`.

    Returns
    -------
    Figure
    """
    values = _values(table, INDEX_ESTIMATES, "vector_index()")
    return _figure(values, table.attrs, "Vector index", x, panels, ax)


def _values(table: Any, columns: list[str], sources: str) -> pd.DataFrame:
    """Check a table, and return the columns `_DRAWN` and the share of the catch left out."""
    table = table.to_frame("all").T if isinstance(table, pd.Series) else table
    if not isinstance(table, pd.DataFrame) or not set(columns) <= set(table) or table.empty:
        raise ValueError(
            f"table needs rows with the columns {listing(columns)}, as from {sources}."
        )
    values = table[columns].set_axis(_DRAWN, axis=1).astype(float)
    return values.assign(**{UNTESTED: table.get(UNTESTED, 0)})


def _figure(values: pd.DataFrame, stated: Any, title: str, x: Any, panels: Any, ax: Any) -> Any:
    names = list(values.index.names)
    if panels is not None and (panels not in names or panels == x or len(names) == 1):
        raise ValueError(
            f"panels={panels!r} must be a level of the index ({listing(names)}), and another must "
            "be left for the axis."
        )
    panel, headings = np.zeros(len(values), dtype=int), [""]
    if panels is not None:
        panel, headings = pd.factorize(np.array(_joined(values.index.get_level_values(panels))))
        headings = [h if h[:1].isalpha() else f"{panels} {h}" for h in headings]
        values = values.droplevel(names.index(panels))
    level, joined = _running_level(values.index, x), True
    if level is None and x is None and np.bincount(panel).max() > _MOST_ROWS:
        level, joined = max(_levels_of(values.index, _NUMBERS), default=None), False
    if level is None:
        axes = _rows(values, panel, title, ax)
    else:
        axes = _bands(values, panel, level, title, ax, joined)
    if panels is not None:
        for own, heading in zip(axes, headings, strict=True):
            own.set_title(
                canvas.wrapped(heading, 44, 1), loc="left", size=canvas.small(own) + 1, pad=4
            )
    marks = {line.get_gid() for own in axes for line in own.lines}
    for mark in filter(marks.__contains__, _MARKS):
        canvas.note(axes[-1], _MARKS[mark])
    if {"alpha", "method"} <= set(stated):
        canvas.note(axes[-1], f"{level_in_words(stated['alpha'])} CI, {stated['method']}")
    return axes[0].figure


def _axes(ax: Any, panel: Array, height: float, extra: float = 0) -> list[Any]:
    """Return axes for each panel. New ones are `height` tall, and the figure `extra` more."""
    number = panel.max() + 1
    if ax is not None:
        if len(axes := list(np.ravel(ax))) != number:
            raise ValueError(f"ax must hold {number} axes, one for each panel, not {len(axes)}.")
        return axes
    if number > _MOST_PANELS:
        raise ValueError(
            f"The table would need {number:,} panels, and a figure has room for {_MOST_PANELS}. "
            "Choose some of its rows, or pass axes for them all with ax=."
        )
    return canvas.panels(number, height, extra)


def _running_level(index: pd.Index, x: Any) -> int | None:
    if x is False:
        return None
    if x is not None:
        if x not in index.names:
            raise ValueError(f"x={x!r} is not a level of the index: {listing(index.names)}.")
        return list(index.names).index(x)
    # Numbers may as well be ids or places, so only their name can say that they are times.
    named = [at for at in _levels_of(index, _NUMBERS) if names_a_time(index.names[at])]
    typed = [
        at
        for at in _levels_of(index, ("string", "categorical"))
        if as_dates(index.unique(at)) is not None
    ]
    times = _levels_of(index, _DATES) or typed or named
    return max(reversed(times), key=lambda at: len(index.unique(at)), default=None)


def _levels_of(index: pd.Index, kinds: tuple[str, ...]) -> list[int]:
    """Return the levels that hold several values of one of these kinds."""
    levels = (index.unique(at).dropna() for at in range(index.nlevels))
    return [at for at, v in enumerate(levels) if len(v) > 1 and infer_dtype(v) in kinds]


def _view_end(values: pd.DataFrame) -> float:
    """Return where the axis ends. A few tiny strata must not flatten all the others."""
    farthest, scale = values["ci_upper"].max(), values["estimate"].max()
    scale = scale or values["ci_upper"].median()
    return 1.04 * farthest if farthest <= _FAR_BOUND * scale else 2 * scale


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


def _mark_untested(ax: Any, x: Array, y: Array, color: str) -> None:
    if len(x):
        how = {"fillstyle": "none", "markersize": 6.5, "markeredgewidth": 0.6, "clip_on": False}
        ax.plot(x, y, "o", color=color, gid="untested", **how)


def _joined(index: pd.Index) -> list[str]:
    """Write each label on one line."""
    parts = index.to_frame().itertuples(index=False)
    return [", ".join(map(str, part)) for part in parts]


def _names(index: pd.Index) -> str:
    return literal(", ".join(str(name) for name in index.names if name is not None))


def _rows(values: pd.DataFrame, panel: Array, title: str, ax: Any) -> list[Any]:
    if (most := np.bincount(panel).max()) > _MOST_ROWS:
        raise ValueError(
            f"The table has {most:,} strata, and a plot has room for {_MOST_ROWS}. Choose some, as "
            "with table.nlargest(30, 'ci_lower')."
        )
    names = np.array([canvas.wrapped(name, 24, 2) for name in _joined(values.index)])
    lines = 1.8 if any("\n" in name for name in names) else 1.1
    axes, color = _axes(ax, panel, canvas.height_for(lines * most + 1)), STYLES[0]["color"]
    for at, ax in enumerate(axes):
        own = values[panel == at]
        places, (centre, lower, upper, untested) = np.arange(len(own)), own.to_numpy().T
        ax.hlines(places, lower, upper, color=color, linewidth=1.2)
        ax.plot(centre, places, "o", color=color, markersize=4, clip_on=False)
        ax.set_yticks(places, names[panel == at])
        ax.set(xlabel=title, ylabel=_names(own.index), ylim=(len(own) - 0.5, -0.5))
        ax.set_xlim(0, end := _view_end(own))
        _mark_beyond(ax, places[upper > end], color, upward=False)
        _mark_untested(ax, centre[untested > 0], places[untested > 0], color)
    return axes


def _bands(
    values: pd.DataFrame, panel: Array, level: int, title: str, ax: Any, joined: bool
) -> list[Any]:
    along = values.index.get_level_values(level)
    if (dates := as_dates(along)) is None:
        dates = pd.Index(in_date_order(along.to_series()))
    along, placed = dates[dates.notna()], dates.notna()
    others = values.index.droplevel(level)[placed] if values.index.nlevels > 1 else None
    lines, labels = pd.factorize(np.array([""] * len(along) if others is None else _joined(others)))
    if len(labels) > len(_LINES):
        raise ValueError(
            f"The table would need {len(labels):,} lines, and a plot can tell {len(_LINES)} "
            "apart. Give a level its own panels with panels=, choose some rows, or give each "
            "stratum a row with x=False."
        )
    legend = 0 if others is None else 0.3 + len(labels) * min(canvas.longest(labels), 20) / 170
    is_new, axes = ax is None, _axes(ax, panel, 1.7 if panel.any() else 2.7, legend)
    if is_new:
        for ax in axes[1:]:
            ax.sharex(axes[0])
    values, panel, handles = values[placed], panel[placed], {}
    for at, ax in enumerate(axes):
        places = _places(along, ax)
        longest = _longest_step(places) if joined else 0
        end = max(_view_end(values[panel == at]), ax.get_ylim()[1] if ax.has_data() else 0)
        ax.set(xlabel=_names(along), ylabel=title, ylim=(0, end if end > 0 else 1))
        for line in np.unique(lines[panel == at]):
            own = np.flatnonzero((lines == line) & (panel == at))
            own, style = own[np.argsort(places[own])], _LINES[line]
            spots, rows = places[own], values.to_numpy()[own]
            gaps = np.flatnonzero(np.diff(spots.astype(float)) > longest) + 1
            handles[line] = _band(
                ax, spots, rows[:, :3], gaps, canvas.wrapped(labels[line], 40), style
            )
            centre, _, upper, untested = rows.T
            _mark_beyond(ax, spots[upper > end], style["color"], upward=True)
            _mark_untested(ax, spots[untested > 0], centre[untested > 0], style["color"])
    if others is not None:
        heading = ", ".join(str(name) for name in others.names if name is not None)
        if len(axes) == 1:
            canvas.legend_above(ax, heading)
        else:
            canvas.legend_above(axes[0], heading, [handles[k] for k in sorted(handles)], gap=2)
    return axes


def _longest_step(places: Array) -> float:
    """Return the distance past which neighbours have a gap between them."""
    steps = np.diff(np.unique(places).astype(float))
    if not len(steps):
        return 0
    usual = np.quantile(steps, 0.5, method="lower")
    # On a schedule one missed turn is a gap. Months differ by up to a tenth.
    scheduled = np.isclose(steps, usual, rtol=0.12, atol=0).mean() >= 0.5
    return usual * (1.5 if scheduled else 4)


def _band(ax: Any, places: Array, values: Array, gaps: Array, label: str, style: dict) -> Any:
    """Draw one series, broken before each position in `gaps`, and return its line."""

    def alone(shown: Array) -> Array:
        padded = np.pad(shown, 1)
        return shown & ~padded[:-2] & ~padded[2:]

    places, color = np.insert(places, gaps, places[gaps]), style["color"]
    centre, lower, upper = np.insert(values, gaps, np.nan, axis=0).T
    # The band of a stratum that reaches far out of view would cover the others, so it has a bar.
    banded = upper <= _FAR_BOUND / 2 * ax.get_ylim()[1]
    if (barred := (np.isfinite(upper) & ~banded) | alone(banded)).any():
        ax.vlines(places[barred], lower[barred], upper[barred], color, alpha=0.25, linewidth=0.7)
    ax.fill_between(places, lower, upper, banded, color=color, alpha=0.18, linewidth=0)
    marked = alone(np.isfinite(centre))
    marked[:: -(-len(places) // _MOST_MARKERS)] = True
    marks = {"markersize": 3, "markevery": marked, "clip_on": False}
    return ax.plot(places, centre, label=label, linewidth=1.2, **marks, **style)[0]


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
