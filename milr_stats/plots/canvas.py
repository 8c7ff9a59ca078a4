"""What the plots share."""

from __future__ import annotations

from typing import Any

from milr_stats._support import require
from milr_stats.fitting.fit import fit_of

GUIDE: dict[str, Any] = {"color": "0.55", "linewidth": 1, "linestyle": "--", "zorder": 0}


def axes(ax: Any, rows: int | None = None) -> Any:
    """Return `ax`, or new axes that are tall enough for this many labelled `rows`."""
    if ax is not None:
        return ax
    height = 4.2 if rows is None else min(1.4 + 0.28 * rows, 40)
    pyplot = require("matplotlib.pyplot", "plots")
    return pyplot.subplots(figsize=(6.4, height), layout="constrained")[1]


def literal(value: Any) -> str:
    """Keep a user's name from being read as mathematics, or hidden from a legend."""
    text = str(value).replace("$", r"\$")
    return " " + text if text.startswith("_") else text


def classes_shown(results: Any) -> list[tuple[int, Any]]:
    """Return the code and label of the positive class, or of each of several."""
    classes = fit_of(results).setup.spec.classes
    pairs = list(zip(classes.shown, classes.labels, strict=True))
    return pairs[1:] if classes.binary else pairs
