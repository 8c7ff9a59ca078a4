"""The clusters' effects under random intercepts."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import stats

from milr_stats._support import check_choice, check_level
from milr_stats.fitting.fit import fit_of
from milr_stats.frames.bags.clusters import levels_of
from milr_stats.plots import canvas

# More clusters than this are shown by rank, without their names.
_MOST_NAMED = 40


def random_effects(
    results: Any, level: str | None = None, *, alpha: float = 0.05, ax: Any = None
) -> Any:
    """Plot each cluster's effect with its interval, in order of size.

    Parameters
    ----------
    results : MixedResults
        A fit with random intercepts.
    level : str, optional
        Which of two levels to show; by default the inner one.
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
    check_choice("level", level := names[-1] if level is None else level, names)
    table = (table.loc[level] if len(names) > 1 else table).sort_values("mean")
    named, ranks = len(table) <= _MOST_NAMED, np.arange(1, len(table) + 1)
    means, reach = table["mean"].to_numpy(), stats.norm.isf(alpha / 2) * table["sd"].to_numpy()

    ax = canvas.axes(ax, len(table) + 2 if named else None, height=3.5)
    how = {"rasterized": len(table) > canvas.MOST_VECTORS}
    bars = {"color": canvas.BLUE, "linewidth": 1 if named else 0.4, "alpha": 1 if named else 0.4}
    ax.hlines(ranks, means - reach, means + reach, **bars, **how)
    ax.plot(means, ranks, "o", color=canvas.BLUE, markersize=3.5 if named else 1, **how)
    ax.axvline(0, **canvas.GUIDE)
    if named:
        labels = (" / ".join(map(str, i)) if isinstance(i, tuple) else i for i in table.index)
        ax.set_yticks(ranks, [canvas.wrapped(label, 24, 1) for label in labels])
    scale = "logit" if fit.setup.family.has_logits else "linear predictor"
    ax.set_xlabel(f"Effect on the instances' {scale}")
    ax.set_ylabel(canvas.wrapped(level if named else f"Rank of {level}", 34))
    canvas.note(ax, f"Mean and {100 * (1 - alpha):g}% interval, given the estimates")
    return ax.figure
