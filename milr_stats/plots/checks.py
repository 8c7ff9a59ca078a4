"""Whether a fit can be trusted: calibration, ROC and influence."""

from __future__ import annotations

from typing import Any

import numpy as np

from milr_stats.inference.calibration import reliability
from milr_stats.plots.canvas import GUIDE, axes, classes_shown, literal
from milr_stats.tuning.scoring import area_under, roc_curve


def calibration(results: Any, n_groups: int = 10, *, ax: Any = None) -> Any:
    """Plot observed against fitted probabilities, in groups of the fitted bags.

    Parameters
    ----------
    results : results of any model
    n_groups : int, default 10
    ax : Axes, optional

    Returns
    -------
    Figure
        The bars show how far chance alone moves a group: two standard errors.
    """
    log_p, labels, weights, _ = results._classified("A calibration plot")
    ax = axes(ax)
    ax.plot([0, 1], [0, 1], **GUIDE)
    for code, label in classes_shown(results):
        fitted, observed, errors = reliability(log_p[code], labels == code, weights, n_groups)
        ax.errorbar(fitted, observed, 2 * errors, fmt="o-", elinewidth=0.8, label=literal(label))
    ax.set(xlabel="Fitted probability", ylabel="Observed share of bags", ylim=(-0.03, 1.03))
    ax.legend(title=literal(results.model.endog_names))
    return ax.figure


def roc(results: Any, *, ax: Any = None) -> Any:
    """Plot the ROC curve of the fitted bags; for several classes, each against the rest.

    The curve is optimistic for a flexible model; `cross_validate` gives an honest area.

    Parameters
    ----------
    results : results of any model
    ax : Axes, optional

    Returns
    -------
    Figure
    """
    log_p, labels, weights, _ = results._classified("A ROC curve")
    ax = axes(ax)
    ax.plot([0, 1], [0, 1], **GUIDE)
    for code, label in classes_shown(results):
        curve = roc_curve(log_p[code], labels == code, weights)
        ax.plot(*curve, label=f"{literal(label)} (AUC {area_under(*curve):.3f})")
    ax.set(xlabel="False positive rate", ylabel="True positive rate")
    ax.legend(title=literal(results.model.endog_names), loc="lower right")
    return ax.figure


def influence(results: Any, n_named: int = 5, *, ax: Any = None) -> Any:
    """Plot each bag's deviance residual against its leverage; the area is Cook's distance.

    Parameters
    ----------
    results : LikelihoodResults
    n_named : int, default 5
        How many of the most influential bags to name.
    ax : Axes, optional

    Returns
    -------
    Figure
    """
    found, residuals = results.get_influence(), results.resid_dev
    leverage, cooks = found.hat_matrix_diag, found.cooks_distance.to_numpy()
    ax = axes(ax)
    ax.axhline(0, **GUIDE)
    ax.scatter(leverage, residuals, s=6 + 250 * cooks / cooks.max(), alpha=0.5)
    for at in np.argsort(-cooks)[:n_named]:
        place = leverage.iloc[at], residuals.iloc[at]
        ax.annotate(literal(leverage.index[at]), place, (8, 4), textcoords="offset points")
    ax.margins(0.1)
    ax.set(xlabel="Leverage", ylabel="Deviance residual")
    return ax.figure
