"""What a screen found, beside what the bags' means would have."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from milr_stats._support import Array, check_count, check_level
from milr_stats.inference.screening.regression import SMALLEST
from milr_stats.inference.screening.screen import qvalues
from milr_stats.plots import canvas

_NEEDED = ["best_p", "z", "pvalue", "qvalue", "pvalue_mean"]
# Names that fit beside axes of the usual height.
_LINES = 10
_TAILS = {"color": canvas.ACCENT, "marker": "D", "s": 13}
_MEANS = {"color": canvas.BLUE, "s": 14}
_OTHERS = {"color": "0.65", "s": 6, "zorder": 0.5}


def screen(found: pd.DataFrame, *, alpha: float = 0.05, n_names: int = 8, ax: Any = None) -> Any:
    """Plot each feature's evidence against that of its means, and name the strongest findings.

    Parameters
    ----------
    found : DataFrame
        From `screen`. The means' findings are by Benjamini and Hochberg's rule over its rows.
    alpha : float, default 0.05
        The false discovery rate.
    n_names : int, default 8
        How many findings to name; those that the means miss have first claim to half the places.
    ax : Axes, optional

    Returns
    -------
    Figure
        Beside a name are the direction, and where in a bag the evidence lies.
    """
    tested = _tested(found, _NEEDED, alpha, n_names)
    x = -np.log10(np.maximum(tested["pvalue_mean"].fillna(1).to_numpy(), SMALLEST))
    ours, theirs = _findings(tested, alpha)
    kinds = {
        "missed by the means": (ours & ~theirs, _TAILS),
        "found by both": (ours & theirs, _MEANS),
        "by the means only": (
            theirs & ~ours,
            {"color": "black", "marker": "x", "s": 14, "lw": 0.8},
        ),
        "not found": (~ours & ~theirs, _OTHERS),
    }
    ax = _draw(tested, x, kinds, ours & ~theirs, alpha, n_names, ax)
    ax.axline((0, 0), slope=1, **canvas.GUIDE)
    ax.set(xlabel="Means alone, −log₁₀ p", ylabel="Means and tails, −log₁₀ p")
    return ax.figure


def volcano(found: pd.DataFrame, *, alpha: float = 0.05, n_names: int = 8, ax: Any = None) -> Any:
    """Plot each feature's evidence against its effect, marking what only the tails show.

    Parameters
    ----------
    found : DataFrame
        From `screen`. A finding is in the tails only if its evidence is strongest there, and
        Benjamini and Hochberg's rule over the table's ``pvalue_mean`` would miss it.
    alpha : float, default 0.05
        The false discovery rate.
    n_names : int, default 8
        How many findings to name; those in the tails only have first claim to half the places.
    ax : Axes, optional

    Returns
    -------
    Figure
        The names are captioned as in `screen`.
    """
    tested = _tested(found, [*_NEEDED, "effect"], alpha, n_names)
    ours, theirs = _findings(tested, alpha)
    tails = ours & ~theirs & (tested["best_p"].to_numpy() != 0)
    kinds = {
        "in the tails only": (tails, _TAILS),
        "in the mean": (ours & ~tails, _MEANS),
        "not found": (~ours, _OTHERS),
    }
    ax = _draw(tested, tested["effect"].to_numpy(), kinds, tails, alpha, n_names, ax)
    ax.axvline(0, **canvas.GUIDE)
    effect = found.attrs.get("effect", "effect").replace("log2", "log₂")
    ax.set(xlabel=effect.capitalize(), ylabel="−log₁₀ p")
    return ax.figure


def _tested(found: Any, needed: list[str], alpha: float, n_names: int) -> pd.DataFrame:
    check_level(alpha)
    check_count("n_names", n_names, least=0)
    if not isinstance(found, pd.DataFrame) or not set(needed) <= set(found.columns):
        raise TypeError(f"Pass the table that screen() returns, with the columns {needed}.")
    tested = found[found["pvalue"].notna()]
    if tested.empty:
        raise ValueError("No feature in this table was tested, so there is nothing to draw.")
    return tested


def _findings(tested: pd.DataFrame, alpha: float) -> tuple[Array, Array]:
    """Mark the screen's findings, and those of the means alone."""
    of_means = qvalues(tested["pvalue_mean"].fillna(1).to_numpy())
    return tested["qvalue"].to_numpy() < alpha, of_means < alpha


def _draw(
    tested: pd.DataFrame,
    x: Array,
    kinds: dict[str, tuple[Array, Any]],
    missed: Array,
    alpha: float,
    n_names: int,
    ax: Any,
) -> Any:
    """Draw the evidence of each kind of feature against `x`, and name the strongest findings."""
    y = -np.log10(np.maximum(tested["pvalue"].to_numpy(), SMALLEST))
    named = _strongest(y, tested["qvalue"].to_numpy() < alpha, missed, n_names)
    height = 3.2 + canvas.LINE * max(len(named) - _LINES, 0)
    ax = canvas.axes(ax, height=height, width=canvas.WIDTH + 1.3 * bool(len(named)))
    for label, (own, style) in kinds.items():
        style = {"lw": 0, "rasterized": own.sum() > canvas.MOST_VECTORS} | style
        ax.scatter(x[own], y[own], label=f"{label} ({own.sum():,})", **style)
    for turn, at in enumerate(named):
        place = 1.04, 1 - (turn + 0.5) / max(len(named), _LINES)
        line = {"arrowstyle": "-", "color": "0.75", "lw": 0.4, "relpos": (0, 0.5), "shrinkB": 3}
        ax.annotate(
            _caption(tested.index[at], *tested[["best_p", "z"]].iloc[at]),
            (x[at], y[at]),
            place,
            textcoords="axes fraction",
            arrowprops=line,
            va="center",
            size=canvas.small(ax),
            color=canvas.ACCENT if missed[at] else canvas.BLUE,
            zorder=0.8,
            gid="name",
        )
    canvas.legend_above(ax, room=80)
    note = f"False discovery rate {100 * alpha:g}%."
    if terms := tested.attrs.get("adjusted_for"):
        note += (
            " Adjusted for " + canvas.wrapped(", ".join(terms), 120, 1).replace(r"\$", "$") + "."
        )
    canvas.note(ax, note, 64)
    return ax


def _strongest(evidence: Array, found: Array, missed: Array, count: int) -> Array:
    """Return the positions of the findings to name, strongest first."""
    order = np.argsort(-evidence, kind="stable")
    claims = pd.unique(np.append(order[missed[order]][: -(-count // 2)], order[found[order]]))
    return order[np.isin(order, claims[:count])]


def _caption(name: Any, best_p: float, z: float) -> str:
    name = ": ".join(map(str, name)) if isinstance(name, tuple) else name
    where = "mean" if best_p == 0 else "upper tail" if best_p > 0 else "lower tail"
    return f"{canvas.wrapped(name, 28, 1)} {'↑' if z > 0 else '↓'} {where}"
