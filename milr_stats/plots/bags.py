"""Inside the bags: which instances decide them."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from milr_stats._support import Array, listing, require
from milr_stats.fitting.fit import Fit, fit_of
from milr_stats.frames.bags.rows import Rows, take_rows
from milr_stats.frames.bags.sample import Sample
from milr_stats.frames.values import numeric
from milr_stats.inference.checks.assessment import bags_of, per_bag_input
from milr_stats.plots import canvas
from milr_stats.prediction.instances import instances as instance_table
from milr_stats.report.check_notes import why_no_keys

_DEFAULT_BAGS = 12
# Multiples of the golden ratio spread points evenly, and the same way in every run.
_GOLDEN = (5**0.5 - 1) / 2


def instances(
    results: Any, bags: Any = None, *, data: Any = None, label: Any = None, ax: Any = None
) -> Any:
    """Plot the instances' scores in some bags, with each bag's key instance and its outcome.

    Where several instances tie as the key, their number is written beside them. Where the interval
    of an estimated p holds zero, none is marked, and a note says so.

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
    fit = fit_of(results)
    sample = bags_of(fit, "A plot of instances", data)
    scores, key, title = _scores(fit, sample, label)
    codes, why = sample.grouping.codes, why_no_keys(results)
    if bags is None:
        ranked = np.isfinite(scores) if why else key
        chosen = pd.unique(codes[ranked][np.argsort(-scores[ranked], kind="stable")])
        chosen = chosen[:_DEFAULT_BAGS]
    else:
        chosen = _positions(sample, bags)
    key = key & (why is None)
    names = [canvas.wrapped(_bag_name(sample, at), 20, 2) for at in chosen]
    pitch = 1.2 + 0.5 * any("\n" in name for name in names)
    ax = canvas.axes(ax, height=canvas.height_for(pitch * len(chosen) + 1))
    places = pd.Index(chosen).get_indexer(codes)
    others, key = (places >= 0) & ~key, (places >= 0) & key

    # Crowded bags get smaller points, spread over the height of their row.
    crowd = np.bincount(places[others], minlength=1).max()
    spread = (np.arange(others.sum()) * _GOLDEN % 1 - 0.5) * (0.65 if crowd > 15 else 0)
    how = {"s": np.clip(600 / max(crowd, 1), 1, 14), "color": "0.45", "alpha": 0.55, "lw": 0}
    how["rasterized"] = others.sum() > canvas.MOST_VECTORS
    if fit.setup.family.has_logits:
        ax.axvline(0, **canvas.GUIDE)
    ax.scatter(
        scores[others],
        places[others] + spread,
        label="instances" if why else "other instances",
        **how,
    )
    how = {"s": 22, "color": canvas.ACCENT, "edgecolor": "black", "lw": 0.5, "marker": "D"}
    if not why:
        ax.scatter(scores[key], places[key], label="key instance", **how)
    _say_if_none_decides(ax, fit, why)
    ties = np.bincount(places[key], _counts(sample)[key], len(chosen))
    for place in np.flatnonzero(ties > 1):
        at, text = (scores[key & (places == place)][0], place), f"×{ties[place]:,.0f}"
        how = {"textcoords": "offset points", "va": "center", "size": canvas.small(ax)}
        ax.annotate(text, at, (5, 0), gid="ties", **how)
    ax.margins(x=0.05)
    if (ties > 1).any():
        low, high = ax.get_xlim()
        ax.set_xlim(low, high + 0.15 * (high - low))
        canvas.note(ax, "×n: instances that tie as the key")

    if any(outcomes := [canvas.wrapped(text, 14, 2) for text in _outcomes(fit, sample, chosen)]):
        heading = canvas.wrapped(fit.setup.spec.response, 12, 2)
        canvas.side_column(ax, heading, range(len(chosen)), outcomes)
    if "status" in fit.setup.spec.sources and any(text.endswith("+") for text in outcomes):
        canvas.note(ax, "+: censored")
    ax.set_yticks(range(len(chosen)), names)
    ax.set(xlabel=canvas.wrapped(title, 40), ylabel="Bag", ylim=(len(chosen) - 0.5, -0.5))
    canvas.legend_above(ax, gap=1.2 if any(outcomes) else 0.1)
    ax.get_legend().legend_handles[0].set_sizes([14])
    return ax.figure


def instance_map(
    results: Any,
    bag: Any,
    x: Any = "x",
    y: Any = "y",
    *,
    data: Any = None,
    label: Any = None,
    ax: Any = None,
) -> Any:
    """Plot one bag's instances in space, coloured by their scores, with the key ones ringed.

    Under `Attention` the colour is the instance's weight, since its score does not say how much
    it counted.

    Parameters
    ----------
    results : results of any model
    bag
        The bag's id.
    x, y : str or array_like, default "x" and "y"
        Columns of the data, which need not be in the model; or a value for each row.
    data : DataFrame, optional
        New data for a formula fit; by default the fitted data.
    label : optional
        With several classes, whose logits to show; by default the first that has any.
    ax : Axes, optional

    Returns
    -------
    Figure
        Stronger instances are darker, and lie on top. Both axes have the same scale.
    """
    fit = fit_of(results)
    sample = bags_of(fit, "A map of instances", data)
    scores, key, title = _scores(fit, sample, label, as_weights=fit.setup.rule.has_design)
    (position,) = _positions(sample, [bag])
    rows = np.flatnonzero(sample.grouping.codes == position)
    rows = rows[np.argsort(scores[rows], kind="stable")]
    across, up = _coordinate(sample, x, "x")[rows], _coordinate(sample, y, "y")[rows]
    scores, key = scores[rows], key[rows]
    if not (placed := np.isfinite(across + up + scores)).any():
        raise ValueError(f"No instance of the bag {bag!r} has both a score and a position.")

    aspect = np.ptp(up[placed]) / (np.ptp(across[placed]) or 1)
    ax = canvas.axes(ax, height=0.9 + 2.3 * np.clip(aspect, 0.5, 1.5))
    size, many = np.clip(12_000 / len(rows), 1.5, 40), len(rows) > canvas.MOST_VECTORS
    dots = ax.scatter(across, up, size, scores, cmap="viridis_r", lw=0, rasterized=many)
    few, count = key.sum() <= 10, key.sum()
    ring = {"s": 2 * size + 45, "lw": 1.2} if few else {"s": 2 * size + 2, "lw": 0.4}
    name = "key instance" if count == 1 else f"{count:,} key instances, tied"
    ring |= {"facecolor": "none", "edgecolor": canvas.ACCENT, "label": name}
    if few:  # in grey print the ring alone is as dark as the dots around it
        halo = require("matplotlib.patheffects", "plots").withStroke(linewidth=4, foreground="w")
        ring["path_effects"] = [halo]
    if not (why := why_no_keys(results)):
        ax.scatter(across[key], up[key], rasterized=count > canvas.MOST_VECTORS, **ring)
    _say_if_none_decides(ax, fit, why)
    ax.set_aspect("equal", "datalim")
    names = [canvas.wrapped(v, 40) if isinstance(v, str) else k for k, v in (("x", x), ("y", y))]
    ax.set(xlabel=names[0], ylabel=names[1])
    bar = ax.figure.colorbar(dots, ax=ax, aspect=28, pad=0.03)
    canvas.style_ticks(bar.ax, ax.xaxis.label.get_size())
    bar.set_label(canvas.wrapped(title, 34))
    bar.outline.set_visible(False)
    (outcome,) = _outcomes(fit, sample, np.array([position]))
    heading = f"Bag {_bag_name(sample, position)}"
    canvas.legend_above(ax, heading + f", {fit.setup.spec.response} = {outcome}" * bool(outcome))
    for handle in ax.get_legend().legend_handles:
        handle.set(sizes=[30], linewidth=1)
    if not placed.all():
        canvas.note(ax, f"Not shown, for lack of a position: {np.sum(~placed):,}")
    return ax.figure


def _say_if_none_decides(ax: Any, fit: Fit, why: str | None) -> None:
    if why:
        canvas.note(ax, why)
    elif fit.setup.rule.linear and fit.setup.data_summary.largest_bag > 1:
        canvas.note(ax, "No instance decides under this rule. The highest is marked.")


def _scores(
    fit: Fit, sample: Sample, label: Any, as_weights: bool = False
) -> tuple[Array, Array, str]:
    """Return each row's score, whether it is a key, and what the score is called."""
    spec, family = fit.setup.spec, fit.setup.family
    others = spec.classes.others if spec.classes and family.has_logits else []
    if label is not None and label not in others:
        if not others:
            raise ValueError("This model gives an instance a single score; leave label out.")
        raise ValueError(f"label must be a non-baseline class: {listing(others)}.")
    label = others[0] if others and label is None else label
    suffix = f"[{label}]" if spec.multinomial else ""
    table = instance_table(fit.predictor, sample)
    column, title = ("logit", "logit") if family.has_logits else ("linear", "linear predictor")
    title = f"Instance {title}" + f" of {label}" * spec.multinomial
    if as_weights:
        column, title = "weight", "Instance weight"
    return table[column + suffix].to_numpy(), table[f"key{suffix}"].to_numpy(), title


def _positions(sample: Sample, bags: Any) -> Array:
    ids = sample.grouping.ids
    one = not pd.api.types.is_list_like(bags) or (
        isinstance(bags, tuple) and ids.nlevels > 1 and not any(isinstance(b, tuple) for b in bags)
    )
    wanted = pd.Index([bags] if one else list(bags), tupleize_cols=False).unique()
    positions = ids.to_flat_index().get_indexer(wanted)
    if not len(wanted):
        raise ValueError("bags is empty; name at least one bag.")
    if (positions < 0).any():
        raise ValueError(f"There are no bags {listing(wanted[positions < 0])} in the data.")
    return positions


def _bag_name(sample: Sample, position: int) -> str:
    bag = sample.grouping.ids[position]
    return ", ".join(map(str, bag)) if isinstance(bag, tuple) else str(bag)


def _counts(sample: Sample) -> Array:
    return sample.grouping.ungrouped(sample.columns.get("counts", np.ones(len(sample.index))))


def _outcomes(fit: Fit, sample: Sample, positions: Array) -> list[str]:
    """Write these bags' labels; nothing for an unknown one. A censored time gets a plus."""
    spec, values = fit.setup.spec, sample.labels[positions]
    if spec.classes is not None and not spec.has_codes:
        trials = per_bag_input(spec, sample, "trials")
        ends = [""] * len(values) if trials is None else [f" of {n:g}" for n in trials[positions]]
        return [f"{k}{end}" if k >= 0 else "" for k, end in zip(values, ends, strict=True)]
    if spec.classes is not None:
        return [str(spec.classes.coded[value]) if value >= 0 else "" for value in values]
    status = np.ones(len(values))
    if "status" in spec.sources:
        found = per_bag_input(spec, sample, "status")
        status = np.nan * status if found is None else found[positions]
    pairs = zip(values, status, strict=True)
    return ["" if np.isnan(v + s) else f"{v:.6g}{'' if s else '+'}" for v, s in pairs]


def _coordinate(sample: Sample, value: Any, role: str) -> Array:
    """Return a position for each of the sample's rows."""
    grouping, source = sample.grouping, sample.source
    rows = source or Rows(
        len(sample.index), sample.index, sample.frame, grouping.codes, grouping.ids
    )
    if isinstance(value, str) and value not in rows.columns:
        raise ValueError(
            f"The fit's data have no column {value!r}. Pass {role}= a column's name or a value for "
            "each row, or pass the frame as data=."
        )
    found = rows.match(value, role)
    return numeric(found if source is None else take_rows(found, sample.kept), role)
