"""How a penalty, or the rule's p, was chosen."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from milr_stats._support import Array, counted
from milr_stats.fitting.fit import fit_of
from milr_stats.plots import canvas
from milr_stats.report.terms import column_labels, level_in_words

# An end of a path is flat while it stays within this share of the whole movement.
_LEVEL_SHARE = 0.02
# So many alphas on each side of the chosen one are shown in any case.
_AROUND = 2


def path(results: Any, *, ax: Any = None) -> Any:
    """Plot the standardised coefficients against alpha, and name the largest at the chosen one.

    The top axis counts the non-zero slopes. The view leaves out ends at which nothing changes or
    the fit is far worse than none; ``ax.autoscale()`` shows them.

    Parameters
    ----------
    results : PenalizedResults
        From ``fit_regularized(alpha="cv")`` or ``"bic"``.
    ax : Axes, optional

    Returns
    -------
    Figure
    """
    table, fit = _path_table(results), fit_of(results)
    slopes = fit.parameters.is_slope
    scaled = (results.path_params.to_numpy() * fit.parameters.each(fit.setup.moments.sd, 0))[
        :, slopes
    ]
    names = np.array(column_labels(fit.setup.spec))[slopes[: fit.parameters.n_coefficients]]
    chosen = table.index.get_loc(results.alpha)
    sizes = np.abs(scaled[chosen])
    named = np.argsort(-sizes)[: min(len(canvas.STYLES), np.count_nonzero(sizes))]
    labels = [canvas.wrapped(name, 40, 2) for name in names[named]]
    legend_lines = len(labels) * (1 if canvas.longest(labels) > 18 else 0.4)
    ax = canvas.axes(ax, height=2.8 + canvas.LINE * legend_lines)
    others = np.delete(scaled, named, axis=1)
    ax.plot(table.index, others[:, others.any(axis=0)], color="0.8", linewidth=0.5)
    for at, label, style in zip(named, labels, canvas.STYLES, strict=False):
        ax.plot(table.index, scaled[:, at], label=label, linewidth=1.2, **style | {"marker": ""})
    ax.set_ylabel("Coefficient × standard deviation")
    _frame(ax, results, table, _view(table, scaled, chosen), scaled)
    return ax.figure


def cv_curve(results: Any, *, ax: Any = None) -> Any:
    """Plot the held-out loss with its standard error, or BIC, against alpha.

    The top axis and the view are as in `path`.

    Parameters
    ----------
    results : PenalizedResults
        From ``fit_regularized(alpha="cv")`` or ``"bic"``.
    ax : Axes, optional

    Returns
    -------
    Figure
    """
    table = _path_table(results)
    ax, loss, style = canvas.axes(ax, height=2.9), _criterion(table), canvas.STYLES[0]
    ax.plot(table.index, loss, markersize=2.5, linewidth=1, **style)
    ends = loss[:, None]
    if "cv_se" in table:
        ends = ends + np.outer(table["cv_se"], [-1, 1])
        band = {"color": style["color"], "alpha": 0.18, "linewidth": 0}
        ax.fill_between(table.index, *ends.T, label="± 1 standard error", **band)
    held_out = "Held-out log loss" if fit_of(results).setup.spec.classes else "Held-out loss"
    ax.set_ylabel(held_out if "cv_loss" in table else "BIC")
    _frame(
        ax, results, table, _view(table, loss[:, None], table.index.get_loc(results.alpha)), ends
    )
    return ax.figure


def _path_table(results: Any) -> pd.DataFrame:
    if getattr(results, "path", None) is None:
        raise ValueError("These results have no path. Use fit_regularized(alpha='cv' or 'bic').")
    return results.path


def _criterion(table: pd.DataFrame) -> Array:
    return table["cv_loss" if "cv_loss" in table else "bic"].to_numpy()


def _view(table: pd.DataFrame, curves: Array, chosen: int) -> slice:
    """Return the rows worth showing. Alpha falls down the table, from a fit without slopes."""
    loss, rows = _criterion(table), np.arange(len(table))
    gain = max(loss[0] - np.nanmin(loss), table["cv_se"].iloc[0] if "cv_se" in table else 2)
    # A fit that is worse than none by as much as the best is better would dwarf the rest.
    hopeless = ~(loss <= loss[0] + gain) & (rows > chosen + _AROUND)
    curves = curves[: hopeless.argmax() if hopeless.any() else None]
    early, late = (np.abs(curves - curves[end]).max(axis=1, initial=0) for end in (0, -1))
    first = int(np.argmax(early > _LEVEL_SHARE * early.max())) - 1
    last = len(curves) - int(np.argmax(late[::-1] > _LEVEL_SHARE * late.max()))
    return slice(max(min(first, chosen - _AROUND), 0), max(last, chosen + _AROUND) + 1)


def _frame(ax: Any, results: Any, table: pd.DataFrame, view: slice, values: Array) -> None:
    """Mark the chosen alpha, fit the limits to the `view`, and count the terms along the top."""
    counts = table["n_nonzero"]
    chosen = f"chosen: {counted(counts[results.alpha], 'slope')}"
    ax.axvline(results.alpha, **canvas.GUIDE | {"color": "0.3"}, label=chosen)
    ax.set(xscale="log", xlabel="Penalty, alpha")
    alphas, values = table.index[view], values[view][np.isfinite(values[view])]
    ax.set_xlim(alphas.min() / 1.05, alphas.max() * 1.05)
    if values.size and (margin := 0.05 * np.ptp(values)):
        ax.set_ylim(values.min() - margin, values.max() + margin)
    canvas.ratio_ticks(ax.xaxis)
    top = ax.secondary_xaxis("top")
    marked = alphas[:: -(-len(alphas) // 7)]
    top.set_xticks(marked, [str(count) for count in counts[marked]])
    top.minorticks_off()
    canvas.style_ticks(top, canvas.small(ax))
    top.spines["top"].set_linewidth(0.6)
    top.set_xlabel("Non-zero slopes")
    canvas.legend_above(ax, room=54, gap=3.6)


def profile_p(profile: Any, *, ax: Any = None) -> Any:
    """Plot the profile likelihood of p, with the level that bounds its interval.

    Parameters
    ----------
    profile : ProfileP
        From ``model.profile_p()``.
    ax : Axes, optional

    Returns
    -------
    Figure
    """
    if not hasattr(profile, "best_p"):
        raise TypeError(f"Pass what model.profile_p() returns, not a {type(profile).__name__}.")
    ax, table = canvas.axes(ax), profile.table
    ax.semilogx(table.index, table["llf"], markersize=3, linewidth=1, **canvas.STYLES[0])
    best = f"best p = {profile.best_p:.3g}" + ", the end of the grid" * profile.at_boundary
    ax.plot(profile.best_p, profile.llf, "D", color=canvas.ACCENT, markersize=5, label=best)
    drop = stats.chi2.isf(profile.alpha, 1) / 2
    # Hopeless values of p would flatten the part that matters.
    if table["llf"].min() < profile.llf - 8 * drop:
        ax.set_ylim(profile.llf - 8 * drop, profile.llf + drop / 2)
    ends = "{:.3g} to {:.3g}".format(*profile.interval).replace("inf", "∞")
    interval = f"{level_in_words(profile.alpha)} CI, profile likelihood: {ends}"
    ax.axhline(profile.llf - drop, **canvas.GUIDE, label=interval)
    ax.set(xlabel="p", ylabel="Log-likelihood")
    ax.ticklabel_format(axis="y", useOffset=False)
    canvas.ratio_ticks(ax.xaxis)
    canvas.legend_above(ax)
    return ax.figure
