"""The clusters' effects under random intercepts."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import stats

from milr_stats._support import check_choice, check_level
from milr_stats.fitting.fit import fit_of
from milr_stats.frames.bags.clusters import levels_of
from milr_stats.plots import canvas

# Names shrink to this many points. New axes have room for this many; past that, the extremes.
_SMALLEST_FONT, _MOST_NAMED, _EXTREMES = 5, 200, 5


def random_effects(
    results: Any, level: str | None = None, *, alpha: float = 0.05, ax: Any = None
) -> Any:
    """Plot each cluster's effect with its interval, in order of size.

    Up to 200 clusters are named, or as many as `ax` has room for. Among more, the five highest and
    five lowest are.

    Parameters
    ----------
    results : MixedResults
        A fit with random intercepts.
    level : str, optional
        Which of two levels to show; by default the one with more clusters.
    alpha : float, default 0.05
        The bars are normal intervals of level 1 − `alpha`, given the estimates.
    ax : Axes, optional

    Returns
    -------
    Figure
    """
    check_level(alpha)
    fit = fit_of(results)
    if not levels_of(fit.setup.spec):
        raise ValueError("The fit has no random intercepts. Add a term such as (1 | site).")
    table = results.random_effects
    names = [table.index.name] if table.index.name else list(table.index.unique("level"))
    if level is None:
        level = names[0] if len(names) == 1 else max(names[::-1], key=lambda n: len(table.loc[n]))
    check_choice("level", level, names)
    table = (table.loc[level] if len(names) > 1 else table).sort_values("mean")
    ranks = np.arange(1, len(table) + 1)
    means, reach = table["mean"].to_numpy(), stats.norm.isf(alpha / 2) * table["sd"].to_numpy()

    if ax is None:
        named = len(table) <= _MOST_NAMED
        font = float(np.clip(440 / len(table), _SMALLEST_FONT, canvas.FONT))
        line = canvas.LINE if len(table) <= 40 else 1.15 * font / 72
        ax = canvas.axes(None, height=0.8 + line * (len(table) + 2) if named else 3.5)
    else:
        font = min(72 * ax.bbox.height / ax.figure.dpi / len(table), canvas.small(ax) + 1)
        named, font = font >= _SMALLEST_FONT or len(table) <= 40, max(font, _SMALLEST_FONT)
    how = {"rasterized": len(table) > canvas.MOST_VECTORS}
    bars = {"color": canvas.BLUE, "linewidth": 1 if named else 0.4, "alpha": 1 if named else 0.4}
    ax.hlines(ranks, means - reach, means + reach, **bars, **how)
    ax.plot(
        means, ranks, "o", color=canvas.BLUE, markersize=min(font / 2, 3.5) if named else 1, **how
    )
    ax.axvline(0, **canvas.GUIDE)
    ids = (" / ".join(map(str, i)) if isinstance(i, tuple) else i for i in table.index)
    labels = [canvas.wrapped(label, 24, 1) for label in ids]
    if named:
        ax.set_yticks(ranks, labels, size=font)
        ax.set_ylim(0, len(table) + 1)
    else:
        _list_extremes(ax, labels)
    scale = "logit" if fit.setup.family.has_logits else "linear predictor"
    ax.set_xlabel(f"Effect on the instances' {scale}")
    ax.set_ylabel(canvas.wrapped(level if named else f"Rank of {level}", 34))
    canvas.note(ax, f"Mean and {100 * (1 - alpha):g}% interval, given the estimates")
    return ax.figure


def _list_extremes(ax: Any, labels: list[str]) -> None:
    """Name the last and first clusters, in the corners that rising effects leave empty."""
    how = {"transform": ax.transAxes, "size": canvas.small(ax)}
    ax.text(0.02, 1, "\n".join(["Highest:", *labels[::-1][:_EXTREMES]]), va="top", **how)
    ax.text(1, 0.02, "\n".join(["Lowest:", *labels[:_EXTREMES]]), va="bottom", ha="right", **how)
