"""What a fit found: coefficients, key instances, and the profile of p."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from milr_stats._support import listing
from milr_stats.fitting.fit import fit_of
from milr_stats.plots.canvas import GUIDE, axes, literal

_DEFAULT_BAGS = 12


def coefficients(results: Any, *, intercept: bool = False, ax: Any = None, **options: Any) -> Any:
    """Plot the coefficients with their intervals; after a penalised fit, the non-zero ones.

    Parameters
    ----------
    results : results of `MILogit` or `MIMNLogit`
    intercept : bool, default False
        Show the intercepts too.
    ax : Axes, optional
    **options
        Passed to ``results.conf_int``, such as ``alpha`` and ``method``.

    Returns
    -------
    Figure
    """
    spec = fit_of(results).setup.spec
    table = results.tidy().set_axis(spec.param_names)
    slopes = np.arange(len(table)) % len(spec.names) != fit_of(results).parameters.basis.intercept
    table = table[(slopes | intercept) & ((table["coef"] != 0) | table["std_err"].notna())]
    table = table[["coef"]].join(results.conf_int(**options), how="inner")
    ax, places = axes(ax, len(table)), np.arange(len(table))
    ax.axvline(0, **GUIDE)
    ax.plot(table["coef"], places, "o", color="C0")
    ends = table[[0, 1]].to_numpy()
    ax.plot(ends[np.isfinite(ends)], np.zeros(np.isfinite(ends).sum()), alpha=0)
    # An unbounded interval runs to the edge of the axes.
    limits = ax.get_xlim()
    ax.hlines(places, *np.clip(ends, *limits).T, color="C0")
    ax.set_yticks(places, [literal(name) for name in table.index])
    ax.set(xlabel="Coefficient on the instance logit", xlim=limits, ylim=(len(table) - 0.5, -0.5))
    return ax.figure


def instances(
    results: Any, bags: Any = None, *, data: Any = None, label: Any = None, ax: Any = None
) -> Any:
    """Plot the instance logits of some bags, with each bag's key instance marked.

    Parameters
    ----------
    results : results of any model
    bags : list, optional
        Bag ids; by default the twelve bags with the strongest instances.
    data : DataFrame, optional
        New data for a formula fit; by default the fitted data.
    label : optional
        With several classes, whose logits to show; by default the first that has any.
    ax : Axes, optional

    Returns
    -------
    Figure
    """
    classes = fit_of(results).setup.spec.classes
    label = classes.others[0] if label is None else label
    if label not in classes.others:
        raise ValueError(f"label must be a non-baseline class: {listing(classes.others)}.")
    suffix = "" if classes.binary else f"[{label}]"
    table = results.instances(data)
    logits, key = table[f"logit{suffix}"].to_numpy(), table[f"key{suffix}"].to_numpy()
    if bags is None:
        bags = table["bag"][key].iloc[np.argsort(-logits[key])[:_DEFAULT_BAGS]]
    bags = pd.Index([bags] if np.isscalar(bags) else list(bags)).unique()
    if not (known := bags.isin(table["bag"])).all():
        raise ValueError(f"There are no bags {listing(bags[~known])} in the data.")
    ax, places = axes(ax, len(bags) + 1), bags.get_indexer(table["bag"])
    others, key = (places >= 0) & ~key, (places >= 0) & key
    ax.axvline(0, **GUIDE)
    ax.scatter(
        logits[others], places[others], s=22, color="0.45", alpha=0.6, label="other instances"
    )
    ax.scatter(logits[key], places[key], s=50, color="C3", marker="D", label="key instance")
    ax.set_yticks(range(len(bags)), [literal(bag) for bag in bags])
    ax.set(
        xlabel=literal(f"Instance logit {suffix}".strip()),
        ylabel="Bag",
        ylim=(len(bags) - 0.5, -0.5),
    )
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
    return ax.figure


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
    ax, table = axes(ax), profile.table
    ax.semilogx(table.index, table["llf"], "o-", markersize=4)
    ax.plot(profile.best_p, profile.llf, "D", color="C3", label=f"best p = {profile.best_p:.3g}")
    drop = stats.chi2.isf(profile.alpha, 1) / 2
    cutoff = profile.llf - drop
    # Hopeless values of p would flatten the part that matters.
    if table["llf"].min() < profile.llf - 8 * drop:
        ax.set_ylim(profile.llf - 8 * drop, profile.llf + drop / 2)
    ax.axhline(cutoff, **GUIDE, label=f"{100 * (1 - profile.alpha):g}% interval: above this line")
    ax.set(xlabel="p", ylabel="Log-likelihood")
    ax.legend()
    return ax.figure
