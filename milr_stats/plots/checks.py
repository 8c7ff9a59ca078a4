"""Whether a fit can be trusted: calibration, ROC and influence."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment

from milr_stats._support import check_count, check_level
from milr_stats.fitting.fit import fit_of
from milr_stats.fitting.tuning.scoring import area_under, roc_curve
from milr_stats.inference.checks.assessment import Assessment, assess
from milr_stats.plots import canvas
from milr_stats.report.terms import level_in_words

# Where the names of influential bags begin, in widths of the axes.
_MARGIN = 1.04


def calibration(
    results: Any,
    n_groups: int = 10,
    *,
    data: Any = None,
    name: str | None = None,
    alpha: float = 0.05,
    ax: Any = None,
    **keywords: Any,
) -> Any:
    """Plot observed against predicted probabilities or means, in groups of bags.

    Parameters
    ----------
    results : results of any model but `MIPHReg`, or CrossValidation
    n_groups : int, default 10
        Groups of about equal size, by prediction.
    data : DataFrame or array_like, optional
        New data, with their outcome. By default the fitted bags are shown, as "in-sample".
    name : str, optional
        The model's name in the legend.
    alpha : float, default 0.05
        The bars have level 1 − `alpha`: Wilson's for a share, and Student's for a mean. They take
        the bags as independent.
    ax : Axes, optional
    **keywords
        For the new data, as in ``predict``; and ``endog``, their outcome after an array fit.

    Returns
    -------
    Figure
    """
    check_count("n_groups", n_groups)
    check_level(alpha)
    found = assess(results, "A calibration plot", data, **keywords)
    ax = canvas.axes(ax, height=3.5 + canvas.LINE * (len(found.pairs) - 1))
    for label in found.pairs:
        fitted, observed, *ends = found.reliability(label, n_groups, alpha)
        style = canvas.next_style(ax)
        ax.vlines(fitted, *ends, color=style["color"], linewidth=0.7, alpha=0.6)
        ax.plot(fitted, observed, label=_entry(found, name, label), lw=1, markersize=3.5, **style)
    if found.is_numeric:
        ax.axline((fitted[0], fitted[0]), slope=1, **canvas.GUIDE)
        response = found.response or "outcome"
        ax.set_xlabel(canvas.wrapped(f"Predicted mean of {response}", 44))
        ax.set_ylabel(canvas.wrapped(f"Observed mean of {response}", 40))
    else:
        ax.axline((0, 0), slope=1, **canvas.GUIDE)
        # A rare outcome would huddle in a corner of the unit square.
        top = min(1.0, 1.05 * max(ax.dataLim.x1, ax.dataLim.y1))
        limits = -0.02 * top, 1.02 * top
        ax.set(xlabel="Predicted probability", ylabel="Observed share of bags")
        ax.set(xlim=limits, ylim=limits)
    method = "Student's t" if found.is_numeric else "Wilson"
    canvas.note(ax, f"Bars: {level_in_words(alpha)} CI, {method}")
    canvas.legend_above(ax)
    return ax.figure


def roc(
    results: Any, *, data: Any = None, name: str | None = None, ax: Any = None, **keywords: Any
) -> Any:
    """Plot the ROC curve; for several classes, that of each against the rest.

    Parameters
    ----------
    results : results of a model of classes, or CrossValidation
        The repeats of a cross-validation are pooled in the curve, and averaged in the AUC.
    data : DataFrame or array_like, optional
        New data, with their labels. By default the fitted bags are shown, as "in-sample", which
        flatters a flexible model.
    name : str, optional
        The model's name in the legend.
    ax : Axes, optional
    **keywords
        For the new data, as in ``predict``; and ``endog``, their labels after an array fit.

    Returns
    -------
    Figure
    """
    found = assess(results, "A ROC curve", data, **keywords)
    if found.is_numeric:
        raise NotImplementedError(
            "A ROC curve is not available for a numeric outcome: it has no classes to tell apart. "
            "See plots.calibration()."
        )
    pairs = {label: pair for label, pair in found.pairs.items() if 0 < pair[1].mean() < 1}
    if not pairs:
        raise ValueError("A ROC curve needs bags of at least two classes.")
    ax = canvas.axes(ax, height=3.4 + canvas.LINE * (len(pairs) - 1))
    ax.plot([0, 1], [0, 1], **canvas.GUIDE)
    repeats = [found.repeats == repeat for repeat in np.unique(found.repeats)]
    for label, (scores, hits) in pairs.items():
        areas = [area_under(*roc_curve(scores[r], hits[r], found.weights[r])) for r in repeats]
        entry = _entry(found, name, label, f": AUC {np.mean(areas):.3f}")
        style = canvas.next_style(ax) | {"marker": ""}
        ax.plot(*roc_curve(scores, hits, found.weights), label=entry, linewidth=1.3, **style)
    ax.set(xlabel="False positive rate", ylabel="True positive rate")
    ax.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    if len(found.pairs) > 1:
        canvas.note(ax, "Each class against the rest")
    canvas.legend_above(ax)
    return ax.figure


def _entry(found: Assessment, name: str | None, label: Any, ending: str = "") -> str:
    """Name a curve. It always says where its predictions come from."""
    if label is not None and found.response:
        label = f"{found.response} = {label}"
    parts = [name, None if name is not None and len(found.pairs) == 1 else label, found.source]
    return canvas.wrapped(", ".join(str(p) for p in parts if p is not None) + ending, 48, 4)


def influence(results: Any, n_named: int = 5, *, ax: Any = None) -> Any:
    """Plot each bag's deviance residual against its leverage; the area is Cook's distance.

    Parameters
    ----------
    results : LikelihoodResults
    n_named : int, default 5
        How many of the most influential bags to name, in the margin.
    ax : Axes, optional

    Returns
    -------
    Figure
    """
    check_count("n_named", n_named, least=0)
    fit_of(results).check("get_influence()")
    found, residuals = results.get_influence(), results.resid_dev.to_numpy()
    leverage, cooks = found.hat_matrix_diag.to_numpy(), found.cooks_distance.to_numpy()
    named = np.argsort(-cooks)[:n_named]
    named = named[np.argsort(residuals[named])]
    ids = found.cooks_distance.index[named]
    names = [
        canvas.wrapped(", ".join(map(str, bag if isinstance(bag, tuple) else [bag])), 20, 2)
        for bag in ids
    ]
    lines = max((name.count("\n") + 1 for name in names), default=1)
    ax = canvas.axes(ax, height=max(2.8, canvas.height_for(lines * len(named))))
    ax.axhline(0, **canvas.GUIDE)
    sizes, many = 3 + 120 * cooks / (np.nanmax(cooks) or 1), len(cooks) > canvas.MOST_VECTORS
    ax.scatter(leverage, residuals, sizes, color=canvas.BLUE, alpha=0.45, lw=0, rasterized=many)
    ax.scatter(leverage[named], residuals[named], sizes[named], "none", edgecolor="black", lw=0.6)
    ax.margins(0.07)

    # In the margin each name has a line of its own, as near its bag's height as the others allow.
    ax.autoscale_view()
    low, high = ax.get_ylim()
    gap, turns = min(0.07 * lines, 0.94 / max(len(named), 1)), np.arange(len(named))
    heights = np.maximum.accumulate((residuals[named] - low) / (high - low) - gap * turns)
    heights = np.minimum(heights, 0.97 - gap * (len(named) - 1)) + gap * turns
    # The leaders of least total length do not cross.
    places = ax.transLimits.transform(np.column_stack([leverage, residuals])[named])
    lengths = np.hypot(_MARGIN - places[:, :1], heights - places[:, 1:])
    heights = heights[linear_sum_assignment(lengths)[1]]
    leader = {"arrowstyle": "-", "color": "0.5", "lw": 0.4, "relpos": (0, 0.5), "shrinkA": 0}
    for at, text, height in zip(named, names, heights, strict=True):
        how = {"textcoords": "axes fraction", "va": "center", "size": canvas.small(ax)}
        how["arrowprops"] = leader | {"shrinkB": np.sqrt(sizes[at]) / 2, "patchA": None}
        ax.annotate(text, (leverage[at], residuals[at]), (_MARGIN, height), gid="name", **how)
    ax.set(xlabel="Leverage", ylabel="Deviance residual")
    ax.locator_params(axis="x", nbins=5)
    canvas.note(ax, f"Area: Cook's distance, at most {np.nanmax(cooks):.2g}")
    return ax.figure
