"""Predictions beside outcomes: of the fitted bags, of new ones, or from cross-validation."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from milr_stats._compatibility import check_task
from milr_stats._support import Array, listing
from milr_stats.fitting.fit import Fit, fit_of
from milr_stats.frames.bags.columns import DOMAINS
from milr_stats.frames.bags.labels import check_successes
from milr_stats.frames.bags.rows import take_rows
from milr_stats.frames.bags.sample import Sample, Spec
from milr_stats.frames.bags.tables import NewData
from milr_stats.frames.values import is_dask, numeric
from milr_stats.inference.checks.calibration import even_groups
from milr_stats.inference.checks.cross_validation import WEIGHTS, CrossValidation

_OF_OUTCOME = ("endog", "trials", *WEIGHTS)


@dataclass(frozen=True, eq=False)
class Assessment:
    """`pairs` maps each class shown, or None for a number, to predicted and observed means.

    A bag stands for `frequencies` bags, and has `weights` in all. Cross-validation lists it in
    each of its `repeats`, and shares both out among those.
    """

    source: str
    response: str | None
    pairs: dict[Any, tuple[Array, Array]]
    weights: Array
    frequencies: Array
    repeats: Array

    @property
    def is_numeric(self) -> bool:
        return None in self.pairs

    def reliability(self, label: Any, n_groups: int, alpha: float) -> tuple[Array, ...]:
        """Return each group's mean prediction, its mean outcome, and the ends of the latter."""
        (predicted, observed), weights = self.pairs[label], self.weights
        groups = even_groups(predicted, weights, n_groups)
        mass = np.bincount(groups, weights)
        fitted, mean = (np.bincount(groups, weights * v) / mass for v in (predicted, observed))
        # Kish's effective size, in which a frequency counts in full.
        n = mass**2 / np.bincount(groups, weights**2 / self.frequencies)
        if self.is_numeric:
            variance = np.bincount(groups, weights * (observed - mean[groups]) ** 2) / mass
            df = np.where(n > 1 + 1e-9, n - 1, np.nan)
            reach = stats.t.isf(alpha / 2, df) * np.sqrt(variance / df)
            return fitted, mean, mean - reach, mean + reach
        # Wilson (1927): the shares that a score test does not reject.
        k = stats.norm.isf(alpha / 2) ** 2 / n
        reach = np.sqrt(k * mean * (1 - mean) + k**2 / 4)
        return fitted, mean, *np.clip((mean + k / 2 + [-reach, reach]) / (1 + k), 0, 1)


def bags_of(fit: Fit, task: str, data: Any, **keywords: Any) -> Sample:
    """Return the fitted bags, or new ones with whatever labels they have."""
    if is_dask(data):
        raise NotImplementedError(f"{task} needs a pandas frame, not a Dask one.")
    if data is not None:
        return NewData(data, **keywords).read(fit.setup.spec, with_labels=True)
    if keywords:
        raise ValueError(f"{listing(keywords)} can only describe new data; pass data= too.")
    return fit.setup.sample(task)


def assess(subject: Any, task: str, data: Any = None, **keywords: Any) -> Assessment:
    """Assess results, or a `CrossValidation`. New arrays have their outcome in ``endog``."""
    if isinstance(subject, CrossValidation):
        if data is not None or keywords:
            raise ValueError("Cross-validation has its own predictions; leave the new data out.")
        return _of_folds(subject.predictions)
    fit = fit_of(subject)
    predictor, spec = fit.predictor, fit.setup.spec
    check_task("A plot of fit", fit.traits if data is None else predictor.family.traits)
    given = {k: keywords.pop(k) for k in _OF_OUTCOME if k in keywords and data is not None}
    sample = bags_of(fit, task, data, **keywords)
    labels, columns = sample.labels, sample.columns
    if data is not None:
        labels, columns = _outcome_of_new(spec, sample, given)

    pairs: dict[Any, tuple[Array, Array]]
    if (classes := spec.classes) is None:
        pairs, known = (
            {None: (predictor.predict(sample, "mean").to_numpy(), labels)},
            ~np.isnan(labels),
        )
    elif not spec.has_codes:
        pairs = {1: (predictor.predict(sample, "mean").to_numpy(), labels)}
        known = labels >= 0
        check_successes(labels, columns["trials"], sample.grouping.ids)
    else:
        p, known = np.exp(predictor.log_probabilities(sample)), labels >= 0
        shown = zip(classes.labels, classes.shown, strict=True)
        pairs = {label: (p[at], labels == at) for label, at in shown if at or not classes.binary}
    source = "in-sample" if data is None else "new data"
    return _of_known(source, spec.response, pairs, known, columns, np.zeros(len(labels)))


def per_bag_input(spec: Spec, sample: Sample, name: str, given: Any = None) -> Array | None:
    """Return a number for each bag that prediction does not need, if it is `given` or at hand."""
    if given is None and name in sample.columns:
        return sample.columns[name]
    if given is None and name in spec.sources and sample.source is not None:
        given = next((c for c in spec.sources[name].columns if c in sample.source.columns), None)
    return None if given is None else numeric(_by_bag(sample, given, name), name)


def _by_bag(sample: Sample, value: Any, role: str) -> pd.Series:
    assert sample.source is not None
    values = take_rows(sample.source.match(value, role, per_bag=True), sample.kept)
    return sample.grouping.one_per_bag(values, role)


def _outcome_of_new(spec: Spec, sample: Sample, given: dict[str, Any]) -> tuple[Array, Any]:
    """Return the labels and weights of new bags."""
    found = {name: per_bag_input(spec, sample, name, given.get(name)) for name in WEIGHTS}
    weights = {name: values for name, values in found.items() if values is not None}
    if any(not (values >= 0).all() for values in weights.values()):
        raise ValueError(f"In the new data, {listing(weights)} must be known and not negative.")
    if "trials" in spec.sources:
        trials = given.get("trials", spec.sources["trials"].number)
        if isinstance(trials, numbers.Real):
            trials = pd.Series(trials, sample.grouping.ids)
        if (trials := per_bag_input(spec, sample, "trials", trials)) is None:
            raise ValueError("The new data have no trials. Add the column, or pass trials=.")
        DOMAINS["trials"].check(trials, "trials", sample.grouping.ids.__getitem__)
        weights["trials"] = trials
    if "endog" in given:
        values = _by_bag(sample, given["endog"], "endog")
        classes = spec.classes if spec.has_codes else None
        return classes.encode(values) if classes else numeric(values, "endog"), weights
    if not sample.labelled:
        raise ValueError(
            f"The new data have no outcome. Add the column {spec.response!r}, or pass endog=."
        )
    return sample.labels, weights


def _of_folds(table: pd.DataFrame) -> Assessment:
    if "status" in table:
        check_task("A plot of fit", {"cox"})
    labels, pairs = table["label"], dict[Any, tuple[Array, Array]]()
    if "trials" in table:
        pairs[1] = table["prob"].to_numpy(), labels.to_numpy()
    elif "prob" in table:
        # The predicted label is the positive one just where that is the likelier.
        hits = (labels == table["predicted"]) == (table["prob"] > 0.5)
        pairs[labels[hits].dropna().iloc[0]] = table["prob"].to_numpy(), hits.to_numpy(bool)
    for column in table.filter(regex=r"^prob\["):
        pairs[column[5:-1]] = table[column].to_numpy(), (labels.map(str) == column[5:-1]).to_numpy()
    pairs = pairs or {None: (table["predicted"].to_numpy(), labels.to_numpy())}
    repeats = table.index.get_level_values(0).to_numpy()
    return _of_known("cross-validated", None, pairs, labels.notna().to_numpy(), table, repeats)


def _of_known(
    source: str, response: str | None, pairs: Any, known: Array, columns: Mapping, repeats: Array
) -> Assessment:
    frequencies, sampling = (np.asarray(columns.get(name, np.ones(len(known)))) for name in WEIGHTS)
    frequencies = frequencies / len(np.unique(repeats))
    if "trials" in columns:
        # A bag stands once for its failures, and once for its successes.
        (predicted, successes), trials = pairs[1], np.asarray(columns["trials"])
        frequencies = (frequencies * [trials - successes, successes]).ravel()
        pairs = {1: (np.tile(predicted, 2), np.repeat([False, True], len(known)))}
        sampling, known, repeats = (np.tile(values, 2) for values in (sampling, known, repeats))
    weights = frequencies * sampling
    kept = known & (weights > 0) & np.isfinite(next(iter(pairs.values()))[0])
    if not kept.any():
        raise ValueError("No bag has both a prediction and an outcome of the kind that was fitted.")
    pairs = {label: (predicted[kept], seen[kept]) for label, (predicted, seen) in pairs.items()}
    return Assessment(source, response, pairs, weights[kept], frequencies[kept], repeats[kept])
