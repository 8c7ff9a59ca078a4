"""The predicted outcome along a covariate."""

from __future__ import annotations

from typing import Any

import numpy as np

from milr_stats._support import Array, check_choice, check_count, check_level, listing
from milr_stats.fitting.fit import Fit, fit_of
from milr_stats.frames.bags.columns import ASSAY
from milr_stats.inference.effects.curves import EffectCurves, effect_curves
from milr_stats.inference.effects.prevalence import warn_of_the_rule
from milr_stats.likelihood.pooling import NoisyOr
from milr_stats.plots import canvas
from milr_stats.report.prevalence import per_so_many
from milr_stats.report.terms import level_in_words, method_in_words


def effect(
    results: Any,
    x: Any,
    by: Any = None,
    *,
    which: str = "mean",
    per: float = 1,
    label: Any = None,
    alpha: float = 0.05,
    n_points: int = 21,
    ax: Any = None,
) -> Any:
    """Plot the predicted outcome along a covariate, with its pointwise band.

    At each point, every instance of the fitted bags is given that value, and the bags' predictions
    are averaged. The other covariates and the bags' sizes stay as they are. A survival model shows
    the hazard relative to the median or the first level, and an assay's errors are left out.

    Parameters
    ----------
    results : results of any model
        The band follows their inference. A penalised fit has none.
    x : str
        A variable of the formula, or a column of an array fit. A number runs from its 1st to its
        99th percentile; a factor gets a point and a bar for each level.
    by : str, optional
        Another variable: a curve for each level, or for a number's 10th, 50th and 90th percentile.
    which : {"mean", "instance"}
        "instance" averages over the instances instead, each standing alone. For tests of pools
        under `NoisyOr`, that is the prevalence among individuals.
    per : float, default 1
        The scale, such as 100 for percentages or 1000 for cases per 1,000.
    label : optional
        With several classes, whose probability to show. By default all are, or with `by` the last.
    alpha : float, default 0.05
        The band has level 1 − `alpha`.
    n_points : int, default 21
        Under widened inference each costs a pass over the rows for every draw.
    ax : Axes, optional

    Returns
    -------
    Figure
    """
    check_level(alpha)
    check_count("n_points", n_points, least=2)
    check_choice("which", which, ("mean", "instance"))
    fit, singly = fit_of(results), which == "instance"
    means = _means_shown(fit, label, by is not None)
    title = per_so_many(_outcome(fit, means, singly), per)
    if per != 1 and fit.setup.family.ratio == "hazard_ratio":
        raise ValueError("A hazard ratio has no scale; leave per out.")
    if singly and fit.setup.spec.classes and fit.setup.spec.classes.binary:
        warn_of_the_rule(fit.setup)
    curves = effect_curves(fit, x, by, n_points, alpha, singly)
    if by is None:
        series = [(name, curves.values[0, :, at]) for name, at in means]
    else:
        series = list(zip(map(_text, curves.groups), curves.values[:, :, means[0][1]], strict=True))
    if by is not None and len(series) > len(canvas.STYLES):
        raise ValueError(
            f"{by!r} has {len(series)} levels, and a plot can tell {len(canvas.STYLES)} curves "
            f"apart. Put {by!r} along the axis instead."
        )

    ax = canvas.axes(ax, height=2.9 + 0.4 * (len(series) > 1))
    for turn, (name, values) in enumerate(series):
        name = canvas.wrapped(name, 40, 2) if len(series) > 1 else None
        _draw(ax, curves, per * values, name, 0.6 * ((turn + 0.5) / len(series) - 0.5))
    if curves.is_factor:
        names = [canvas.wrapped(_text(point), 18, 2) for point in curves.points]
        crowded = len(names) * (canvas.longest(names) + 1) > 44
        slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if crowded else {}
        ax.set_xticks(range(len(names)), names, **slant)
        ax.set_xlim(-0.5, len(names) - 0.5)
    else:
        ax.margins(x=0)
        ax.locator_params(axis="x", steps=[1, 2, 5, 10])
    ax.set(xlabel=canvas.wrapped(x, 44), ylabel=canvas.wrapped(title, 34))
    if len(series) > 1:
        canvas.legend_above(ax, fit.setup.spec.response if by is None else by)
    if curves.reference is not None:
        ax.set_yscale("log")
        ax.axhline(1, **canvas.GUIDE)
        canvas.ratio_ticks(ax.yaxis)
        group = "" if by is None else f", {by} = {_text(curves.groups[0])}"
        canvas.note(ax, f"Relative to {x} = {_text(curves.reference)}{group}")
    elif fit.setup.family.categorical:
        ax.set_ylim(0, min(per, ax.get_ylim()[1]))
    method = method_in_words(fit)
    over = (
        "instances, each alone at that value"
        if singly
        else "bags, with the value set on every instance"
    )
    canvas.note(ax, f"Mean over {over}")
    if fit.setup.spec.design and fit.setup.spec.design.clusters:
        canvas.note(ax, "Averaged over the population of clusters")
    canvas.note(ax, f"{level_in_words(alpha)} CI, {method}" if method else "Penalised, no CI")
    if not results.converged:
        canvas.note(ax, "The fit did not converge")
    return ax.figure


def _means_shown(fit: Fit, label: Any, only_one: bool) -> list[tuple[Any, int]]:
    """Return the classes to draw, each with its place among the family's means."""
    classes = fit.setup.spec.classes
    if classes is None or classes.binary:
        own = classes.others[0] if classes else None
        if label is not None and label != own:
            raise ValueError("label chooses among three or more classes; leave it out.")
        return [(own, -1)]
    if label is not None and label not in classes.labels:
        raise ValueError(f"label must be one of the classes {listing(classes.labels)}.")
    labels = [label] if label is not None else classes.others[-1:] if only_one else classes.labels
    return [(one, classes.code(one)) for one in labels]


def _outcome(fit: Fit, means: list[tuple[Any, int]], singly: bool) -> str:
    spec, family = fit.setup.spec, fit.setup.family
    if spec.classes is None:
        return "Hazard ratio" if family.ratio == "hazard_ratio" else f"Mean of {spec.response}"
    if singly and isinstance(fit.setup.rule, NoisyOr):
        return "Prevalence"
    if set(ASSAY) & set(spec.sources):
        return "Probability of being truly positive"
    return "Probability" + f" of {spec.response} = {means[0][0]}" * (len(means) == 1)


def _text(value: Any) -> str:
    return (
        f"{value:.4g}" if isinstance(value, float) and value % 1 else str(value).removesuffix(".0")
    )


def _draw(ax: Any, curves: EffectCurves, values: Array, name: str | None, dodge: float) -> None:
    style, (centre, lower, upper) = canvas.next_style(ax), values.T
    if curves.is_factor:
        places = np.arange(len(centre)) + dodge
        ax.vlines(places, lower, upper, color=style["color"], linewidth=1.1)
        ax.plot(places, centre, label=name, markersize=4, **style | {"linestyle": ""})
    else:
        ax.fill_between(curves.points, lower, upper, color=style["color"], alpha=0.16, linewidth=0)
        ax.plot(curves.points, centre, label=name, linewidth=1.3, **style | {"marker": ""})
