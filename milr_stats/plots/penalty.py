"""How a penalty was chosen."""

from __future__ import annotations

from typing import Any

import numpy as np

from milr_stats.fitting.fit import fit_of
from milr_stats.plots.canvas import GUIDE, axes, literal

_MOST_NAMED = 8


def _path_table(results: Any) -> Any:
    if getattr(results, "path", None) is None:
        raise ValueError("These results have no path. Use fit_regularized(alpha='cv' or 'bic').")
    return results.path


def path(results: Any, *, ax: Any = None) -> Any:
    """Plot the standardised coefficients against alpha, and name the largest at the chosen one.

    Parameters
    ----------
    results : PenalizedResults
        From ``fit_regularized(alpha="cv")`` or ``"bic"``.
    ax : Axes, optional

    Returns
    -------
    Figure
    """
    _path_table(results)
    scaled = results.path_params * np.tile(
        fit_of(results).setup.moments.sd, fit_of(results).setup.spec.n_logits
    )
    scaled = scaled.loc[:, (scaled != 0).any()]
    sizes = scaled.loc[results.alpha].abs()
    named = sizes[sizes > 0].nlargest(_MOST_NAMED).index
    ax = axes(ax)
    ax.semilogx(scaled.index, scaled.drop(columns=named).to_numpy(), color="0.8", linewidth=0.7)
    for name in named:
        ax.plot(scaled.index, scaled[name], label=literal(name))
    ax.axvline(results.alpha, **GUIDE, label="chosen alpha")
    ax.set(xlabel="alpha", ylabel="Coefficient × standard deviation", xscale="log")
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return ax.figure


def cv_curve(results: Any, *, ax: Any = None) -> Any:
    """Plot the held-out log loss with its standard error, or BIC, against alpha.

    Parameters
    ----------
    results : PenalizedResults
        From ``fit_regularized(alpha="cv")`` or ``"bic"``.
    ax : Axes, optional

    Returns
    -------
    Figure
    """
    table, ax = _path_table(results), axes(ax)
    if "cv_loss" in table:
        loss, error = table["cv_loss"], table["cv_se"]
        ax.fill_between(
            table.index, loss - error, loss + error, alpha=0.2, label="± 1 standard error"
        )
    ax.semilogx(table.index, table["cv_loss" if "cv_loss" in table else "bic"], "o-", markersize=3)
    ax.axvline(results.alpha, **GUIDE, label="chosen alpha")
    ax.set(xlabel="alpha", ylabel="Held-out log loss" if "cv_loss" in table else "BIC")
    ax.legend()
    return ax.figure
