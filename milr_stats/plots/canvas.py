"""The plots' style. It is set on each figure, so that matplotlib's own settings stay the user's."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from milr_stats._support import require

#: Inches and points of a single journal column, and the inches that a line of text needs.
WIDTH, FONT, LINE = 3.5, 8, 0.17
#: Colours of Okabe and Ito's palette for colour blindness. Markers and dashes serve grey print.
STYLES: list[dict[str, Any]] = [
    {"color": "#0072B2", "marker": "o", "linestyle": "-"},
    {"color": "#E69F00", "marker": "s", "linestyle": "--"},
    {"color": "#000000", "marker": "^", "linestyle": ":"},
    {"color": "#CC79A7", "marker": "D", "linestyle": "-."},
    {"color": "#009E73", "marker": "v", "linestyle": (0, (6, 1))},
    {"color": "#D55E00", "marker": "X", "linestyle": (0, (3, 1, 1, 1, 1, 1))},
]
BLUE, ACCENT = STYLES[0]["color"], STYLES[-1]["color"]
GUIDE: dict[str, Any] = {"color": "0.6", "linewidth": 0.7, "linestyle": "--", "zorder": 0}
#: Past this many points, a vector file would be slow to open; they are stored as an image.
MOST_VECTORS = 2000
_MARKERS = "os^DvXP"


def axes(ax: Any, rows: int | None = None, *, height: float = 2.8, width: float = WIDTH) -> Any:
    """Return `ax` as it is, or new axes: of this `height`, or as tall as labelled `rows` need."""
    if ax is not None:
        return ax
    size = width, height if rows is None else height_for(rows)
    pyplot = require("matplotlib.pyplot", "plots")
    return _styled(pyplot.subplots(figsize=size, dpi=200, layout="constrained")[1])


def panels(number: int, height: float, extra: float = 0) -> list[Any]:
    """Return new axes of this `height`, in a column or, if many, in two, with `extra` above."""
    columns = 1 if number <= 4 else 2
    rows = -(-number // columns)
    size = WIDTH * columns, min(extra + height * rows, 100)
    figure = require("matplotlib.pyplot", "plots").figure(None, size, 200, layout="constrained")
    return [_styled(figure.add_subplot(rows, columns, at + 1)) for at in range(number)]


def _styled(ax: Any) -> Any:
    ax.spines[["top", "right"]].set_visible(False)
    ax.spines[:].set_linewidth(0.6)
    style_ticks(ax, FONT)
    return ax


def height_for(rows: float) -> float:
    return min(0.8 + LINE * rows, 100)


def style_ticks(ax: Any, size: float) -> None:
    ax.tick_params(which="both", labelsize=size, width=0.6)
    ax.tick_params(length=3)
    for axis in (ax.xaxis, ax.yaxis):
        axis.label.set_size(size)
        axis.offsetText.set_size(size)


def small(ax: Any) -> float:
    """Return the size of legends and notes, which follows that of the axes' labels."""
    return ax.xaxis.label.get_size() - 1


def style(number: int) -> dict[str, Any]:
    """Return the style of a series. Once the colours are used up, they meet other markers."""
    return STYLES[number % len(STYLES)] | {"marker": _MARKERS[number % len(_MARKERS)]}


def next_style(ax: Any) -> dict[str, Any]:
    """Return a style that differs from those of the series already on the axes."""
    return style(sum(line.get_gid() == "series" for line in ax.lines)) | {"gid": "series"}


def literal(value: Any) -> str:
    """Keep a user's name from being read as mathematics, or hidden from a legend."""
    text = str(value).replace("$", r"\$")
    return " " + text if text.startswith("_") else text


def wrapped(value: Any, width: int = 26, most_lines: int = 3) -> str:
    """Break a name into lines. One that is still too long loses its middle, as ends differ most."""
    text, half = str(value), width * most_lines // 2
    if len(text) > 2 * half:
        text = f"{text[: half - 1]}…{text[-half:]}"
    # Identifiers have no spaces, so let them break after an underscore.
    lines = textwrap.wrap(text.replace("_", "_\0 "), width + text[:width].count("_") * 2)
    return literal("\n".join(lines).replace("\0 ", "").replace("\0", ""))


def longest(texts: Iterable[str]) -> int:
    return max((len(line) for text in texts for line in text.split("\n")), default=0)


def legend_above(
    ax: Any, title: Any = None, handles: Any = None, room: int = 50, gap: float = 0.1
) -> None:
    """Put the legend where it covers nothing, in as many columns as fit in `room` letters.

    The `gap` to the axes is in font sizes.
    """
    handles = ax.get_legend_handles_labels()[0] if handles is None else handles
    columns = room // (longest(handle.get_label() for handle in handles) + 7)
    ax.legend(
        handles=handles,
        title=wrapped(title, room) if title else None,
        ncols=max(columns, 1),
        loc="lower center",
        bbox_to_anchor=(0.5, 1),
        borderaxespad=gap,
        **legend_style(ax),
    )


def legend_style(ax: Any) -> dict[str, Any]:
    spacing = {"columnspacing": 1, "handletextpad": 0.5, "labelspacing": 0.3}
    return {"frameon": False, "fontsize": small(ax), "title_fontsize": small(ax), **spacing}


def note(ax: Any, text: str, width: int = 54) -> None:
    """Say something under the axes, below what they already say, unless it is there."""
    text = literal(textwrap.fill(text, width))
    for found in (found for found in ax.texts if found.get_gid() == "note"):
        if text not in found.get_text():
            found.set_text(f"{found.get_text()}\n{text}")
        return
    place = {"xycoords": ax.xaxis.label, "textcoords": "offset points", "ha": "center", "va": "top"}
    ax.annotate(text, (0.5, 0), (0, -4), size=small(ax), color="0.3", gid="note", **place)


def side_column(ax: Any, heading: str, places: Sequence[float], texts: Sequence[str]) -> list[Any]:
    """Write `texts` to the right of the axes at these heights, and return the artists."""
    how = {"xytext": (5, 0), "textcoords": "offset points", "size": small(ax)}
    beside = {"xycoords": ("axes fraction", "data"), "va": "center", "gid": "beside"}
    return [
        ax.annotate(heading, (1, 1), xycoords="axes fraction", va="bottom", weight="bold", **how),
        *(ax.annotate(t, (1, at), **beside, **how) for at, t in zip(places, texts, strict=True)),
    ]


def ratio_ticks(axis: Any) -> None:
    """Mark a logarithmic axis with a few plain numbers, for the range that it has now."""
    ticker = require("matplotlib.ticker", "plots")
    low, high = axis.get_view_interval()
    if high / low < 5:
        locator = ticker.MaxNLocator(4, steps=[1, 2, 5, 10])
    elif high / low < 400:
        steps = (1, 2, 5) if high / low < 40 else (1, 3)
        locator = ticker.LogLocator(subs=steps, numticks=20)
    else:
        # Whole powers of ten, about five of them, in steps that pass through one.
        first, last = np.log10([low, high]) / (stride := np.ceil(np.log10(high / low) / 5))
        locator = ticker.FixedLocator(10 ** (stride * np.arange(np.ceil(first), last)))
    axis.set_major_locator(locator)
    axis.set_major_formatter(_plain_number)
    axis.set_minor_locator(ticker.NullLocator())


def _plain_number(value: float, _: int) -> str:
    if 1e-3 <= value <= 1e3 or value <= 0:
        return f"{value:.6g}"
    digits, power = f"{value:.3e}".split("e")
    return rf"${float(digits):g}\times10^{{{int(power)}}}$".replace(r"$1\times", "$")
