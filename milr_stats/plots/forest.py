"""The forest plot of one fit's coefficients, or of several fits'."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from milr_stats._support import Array, require
from milr_stats.fitting.fit import Fit
from milr_stats.fitting.outline import Outline
from milr_stats.plots import canvas
from milr_stats.report import terms
from milr_stats.report.terms import Coefficient, Coefficients, Labels, Row

# A penalised fit may keep hundreds of coefficients; this many fill a page.
_MOST_PENALISED = 40
# The eye follows this many rows across the figure without stripes.
_EASY_ROWS = 12
# Log ratios beyond a millionfold are as good as infinite, and would squash all the others.
_FARTHEST = np.log(1e6)
# Inches: of an average letter, and the least that the bars need.
_LETTER, _BARS = 0.062, 1.35
_LINEAR = "Coefficient"


@dataclass
class _Forest:
    """What some axes show. It stays with them, so that a further fit can share the rows."""

    scale: str
    resizable: bool
    fits: list[tuple[Any, str, Callable[[Labels], list[Coefficients]]]] = field(
        default_factory=list
    )
    labels: dict[str, str] = field(default_factory=dict)
    artists: list[Any] = field(default_factory=list)

    @property
    def of_ratios(self) -> bool:
        return self.scale != _LINEAR

    def series(self) -> list[tuple[str, Coefficients]]:
        """Return each class of each fit, with its entry in the legend."""
        differ, found = len({method for _, method, _ in self.fits}) > 1, []
        for at, (name, method, parts) in enumerate(self.fits, 1):
            name = f"Fit {at}" if name is None and len(self.fits) > 1 else name
            for part in parts(self.labels or None):
                label = ", ".join(str(text) for text in (name, part.contrast) if text)
                found.append((f"{label} ({method})" if differ else label, part))
        return found


def coefficients(
    results: Any,
    *,
    intercept: bool = False,
    ratios: bool = True,
    name: str | None = None,
    labels: Labels = None,
    ax: Any = None,
    **options: Any,
) -> Any:
    """Draw a forest plot: each ratio with its interval on a log axis, and the numbers beside.

    An arrow marks an interval that is infinite or leaves the axis. A penalised fit has no
    intervals, and shows its non-zero coefficients: at most the 40 largest standardised ones.
    Those of `Attention` come last, under a heading: their ratio is that of an instance's weight.

    Parameters
    ----------
    results : results of a regression model
    intercept : bool, default False
        Show the intercepts too.
    ratios : bool, default True
        Show exp(coefficient) where that is a ratio of odds, hazards, rates or means. Otherwise the
        coefficients lie on a linear axis.
    name : str, optional
        The fit's name in the legend.
    labels : dict, optional
        What to call terms, levels or single parameters, as in `table`. They hold for all the fits
        on the axes.
    ax : Axes, optional
        If they hold another fit's forest plot, the two share their rows.
    **options
        Passed to ``results.conf_int``, such as ``alpha`` and ``method``.

    Returns
    -------
    Figure
    """
    fit = terms.fit_with_coefficients(results)
    table = pd.DataFrame({"coef": np.asarray(results.params).ravel(order="F")})
    ends = results.conf_int(**options)
    rows = pd.Index(fit.setup.param_names).get_indexer(ends.index)
    table = table.loc[rows].assign(lower=ends[0].to_numpy(), upper=ends[1].to_numpy())
    if method := terms.method_in_words(fit, options.get("method")):
        method = f"{terms.level_in_words(options.get('alpha', 0.05))} CI, {method}"
    else:
        table, method = _largest(fit, table)
    method += "" if results.converged else "; not converged"
    outline = Outline.of(fit.setup)
    scale = terms.scale_in_words(outline, ratios)
    heading = f"Attention ({'log ' * (scale == _LINEAR)}weight ratio)"
    own = table[fit.parameters.is_attention[table.index]]
    attention = own.set_axis([fit.setup.param_names[at] for at in own.index])

    def parts(labels: Labels) -> list[Coefficients]:
        found = terms.estimates(outline, table, intercept, labels)
        return _with_attention(found, _attention_rows(attention, heading, labels))

    parts(labels)  # refuses unfit labels before anything is drawn

    given, ax = ax is not None, canvas.axes(ax)
    forest = next((line.forest for line in ax.lines if hasattr(line, "forest")), None)
    if forest is None:
        forest = _Forest(scale, resizable=not given)
        ax.set_xscale("log" if forest.of_ratios else "linear")
        ax.axvline(int(forest.of_ratios), **canvas.GUIDE).forest = forest
    elif forest.scale != scale:
        raise ValueError(
            f"These axes show the scale {forest.scale!r}, and this fit has {scale!r}. Draw both "
            "with ratios=False, or on axes of their own."
        )
    forest.fits.append((name, method, parts))
    forest.labels.update({} if labels is None else labels)
    _draw(ax, forest)
    return ax.figure


def _attention_rows(table: pd.DataFrame, heading: str, labels: Labels) -> dict[Row, Coefficient]:
    """`table` is indexed by the parameters' names: attention[kind[T.b]] is shown as "kind (b)"."""
    label = terms.labeller(labels)
    rows: dict[Row, Coefficient] = {}
    for name, *values in table.itertuples():
        column = name.removeprefix("attention[").removesuffix("]")
        shown = label(re.sub(r"\[T\.(.*?)\]", r" (\1)", column), column)
        row: Row = heading, shown if label(name) == name else label(name)
        if row in rows:
            raise ValueError(f"labels gives two rows the name {row[1]!r}; keep them apart.")
        rows[row] = Coefficient(*values)
    return rows


def _with_attention(parts: list[Coefficients], rows: dict[Row, Coefficient]) -> list[Coefficients]:
    """One set of weights serves all the classes, so among several it is a series of its own."""
    if len(parts) == 1:
        return [Coefficients(parts[0].contrast, parts[0].rows | rows)]
    return [*parts, Coefficients("all classes", rows)] if rows else parts


def _largest(fit: Fit, table: pd.DataFrame) -> tuple[pd.DataFrame, str]:
    spreads = fit.parameters.each(fit.setup.moments.sd, 0)
    spreads[fit.parameters.is_attention] = getattr(fit.setup.rule, "sd", 0)
    sizes = table["coef"].abs() * spreads
    table = table[table["coef"] != 0]
    if (count := np.count_nonzero(sizes)) <= _MOST_PENALISED:
        return table, "penalised, no CI"
    dropped = sizes[sizes > 0].nsmallest(count - _MOST_PENALISED).index
    return table.drop(dropped), f"penalised, no CI; the {_MOST_PENALISED} largest of {count}"


def _draw(ax: Any, forest: _Forest) -> None:
    """Draw all the fits afresh, since a new one moves the rows and the limits."""
    while forest.artists:
        forest.artists.pop().remove()
    series = forest.series()
    places, ticks, height = _layout([part for _, part in series])
    limits = _limits([part for _, part in series], forest.of_ratios)
    handles, beside = [], {}
    for at, (label, part) in enumerate(series):
        own = np.array([places[at, row] for row in part.rows])
        handles.append(_draw_series(ax, forest, part, own, limits, canvas.style(at)))
        handles[-1].set_label(canvas.wrapped(label, 40))
        for place, one in zip(own, part.rows.values(), strict=True):
            text = " ".join(one.texts(forest.of_ratios)).strip()
            beside[place] = text.replace("inf", "∞").replace("-", "−")
    forest.artists += canvas.side_column(ax, forest.scale, list(beside), list(beside.values()))

    if len(series) > 1 or len(places) > _EASY_ROWS:
        forest.artists += _stripes(ax, places)
    labels = [label for _, label, _ in ticks]
    ax.set_yticks([place for place, *_ in ticks], labels)
    for text, (*_, is_level) in zip(ax.get_yticklabels(), ticks, strict=True):
        text.set_fontweight("normal" if is_level or not any(t[2] for t in ticks) else "bold")
    ax.tick_params(axis="y", length=0, pad=6)
    ax.spines["left"].set_visible(False)
    methods = {method for _, method, _ in forest.fits}
    stated = canvas.wrapped(f"({methods.pop()})", 34) if len(methods) == 1 else ""
    ax.set(xlabel=f"{forest.scale}\n{stated}".strip(), ylim=(max(height, 1) + 0.2, -0.2))
    ax.set_xlim(np.exp(limits) if forest.of_ratios else limits)
    if forest.of_ratios:
        canvas.ratio_ticks(ax.xaxis)
    else:
        ax.locator_params(axis="x", nbins=4)
    if named := [handle for handle in handles if handle.get_label()]:
        # Above the heading of the numbers, which a long name would run into.
        canvas.legend_above(ax, handles=named, room=36, gap=1.2)
    if not ticks:
        canvas.note(ax, "No coefficient differs from zero.")
    if forest.resizable:
        letters = canvas.longest(labels) + canvas.longest([forest.scale, *beside.values()])
        lines = height + sum(handle.get_label().count("\n") + 1 for handle in named) + bool(named)
        width = max(canvas.WIDTH, _BARS + _LETTER * letters)
        ax.figure.set_size_inches(width, canvas.height_for(max(lines, 2)))


def _layout(
    parts: list[Coefficients],
) -> tuple[dict[Any, float], list[tuple[float, str, bool]], float]:
    """Return the height of each series' rows, the ticks (height, text, is a level), and the end.

    Heights are in lines of text. Each estimate has a line; a shared reference level has one.
    """
    places: dict[tuple[int, Row], float] = {}
    ticks: list[tuple[float, str, bool]] = []
    top, last = 0.0, None
    for row in terms.merged_rows(parts):
        term, level = row
        top += 0.3 * (last is not None and (term != last or len(parts) > 1))
        if level is not None and term != last:
            lines = _lines(heading := canvas.wrapped(term))
            ticks.append((top + lines / 2, heading, False))
            top += lines
        label = canvas.wrapped(term if level is None else level)
        having = [at for at, part in enumerate(parts) if row in part.rows]
        count = 1 if all(parts[at].rows[row].reference for at in having) else len(having)
        lines = max(_lines(label), count)
        for turn, at in enumerate(having):
            places[at, row] = top + lines / 2 + 0.85 * (turn % count - (count - 1) / 2)
        ticks.append((top + lines / 2, label, level is not None))
        top, last = top + lines, term
    return places, ticks, top


def _stripes(ax: Any, places: dict[Any, float]) -> list[Any]:
    """Shade every other row, to show which estimates belong together."""
    rows: dict[Row, list[float]] = {}
    for (_, row), place in places.items():
        rows.setdefault(row, []).append(place)
    shade = {"color": "0.95", "linewidth": 0, "zorder": -1}
    return [ax.axhspan(min(r) - 0.6, max(r) + 0.6, **shade) for r in list(rows.values())[::2]]


def _lines(text: str) -> float:
    return 1 + 0.8 * text.count("\n")


def _limits(parts: list[Coefficients], of_ratios: bool) -> Array:
    """Return limits on the linear scale that hold zero and all that is finite."""
    values = np.array([0.0, *(v for part in parts for e in part.rows.values() for v in e[:3])])
    values = values[np.abs(values) < (_FARTHEST if of_ratios else np.inf)]
    return np.array([values.min(), values.max()]) + np.array([-0.1, 0.1]) * (np.ptp(values) or 1)


def _draw_series(
    ax: Any,
    forest: _Forest,
    part: Coefficients,
    places: Array,
    limits: Array,
    style: dict[str, Any],
) -> Any:
    """Draw one class of one fit, and return the points."""
    values = np.array(list(part.rows.values()), dtype=float).reshape(-1, 5)
    reference, color = values[:, 4] == 1, style["color"]
    inside = np.clip(values[:, :3], *limits)
    shown = np.exp(inside) if forest.of_ratios else inside
    # The bars keep the numbers of conf_int() as their data, on either scale.
    transform = ax.transData
    if forest.of_ratios:
        transforms = require("matplotlib.transforms", "plots")
        exp = require("matplotlib.scale", "plots").InvertedLogTransform(np.e)
        both = transforms.blended_transform_factory(exp, transforms.IdentityTransform())
        transform = both + transform
    segments = np.dstack([inside[:, 1:], np.column_stack([places, places])])
    bars = require("matplotlib.collections", "plots").LineCollection(
        segments[~np.isnan(values[:, 1])], colors=color, linewidths=1.1, transform=transform
    )
    forest.artists.append(ax.add_collection(bars, autolim=False))

    def mark(column: int, chosen: Array, marker: str, **how: Any) -> Any:
        how = {"color": color, "linestyle": "", "markersize": 4, "clip_on": False} | how
        forest.artists += ax.plot(shown[chosen, column], places[chosen], marker=marker, **how)
        forest.artists[-1].set_in_layout(False)
        return forest.artists[-1]

    points = mark(0, ~reference & (values[:, 0] == inside[:, 0]), style["marker"], gid="series")
    mark(0, reference, "o", color="0.4", markerfacecolor="white", markeredgewidth=0.8)
    # A penalised estimate has no ends, but may itself lie off the axis.
    for column in (0, 1, 2):
        for off, arrow in (
            (values[:, column] < limits[0], "<"),
            (values[:, column] > limits[1], ">"),
        ):
            if off.any():
                mark(column, off, arrow, gid="arrow")
    return points
