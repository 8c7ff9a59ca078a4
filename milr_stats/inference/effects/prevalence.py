"""The share of a fit's instances that are of each class, in all or by group."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from milr_stats._support import Array, listing
from milr_stats.fitting.fit import Fit
from milr_stats.fitting.setup import Setup
from milr_stats.fitting.solvers.newton import LOOSE, newton
from milr_stats.fitting.solvers.objective import Objective
from milr_stats.frames.bags.clusters import cluster_column, levels_of
from milr_stats.frames.bags.rows import Rows, take_rows
from milr_stats.frames.bags.sample import Sample
from milr_stats.frames.values import doubt, plain
from milr_stats.inference.effects.averages import Average, as_estimand
from milr_stats.inference.intervals.estimand import (
    PROBABILITY,
    Estimand,
    Estimates,
    Profiled,
    critical_value,
    infer,
)
from milr_stats.inference.intervals.profile import COSTLY, SMOOTH, Profile
from milr_stats.likelihood.engine.threads import serial_blas
from milr_stats.likelihood.engine.unit import BAGS
from milr_stats.likelihood.penalties.term import Ridge
from milr_stats.likelihood.pooling import NoisyOr
from milr_stats.likelihood.units.stages import has_stages
from milr_stats.prediction.mixed import MixedPredictor
from milr_stats.prediction.predictor import by_class
from milr_stats.surveillance.table import strata_of

_COLUMNS = ["prevalence", "se", "ci_lower", "ci_upper"]
# Errors of the logit. Past the first, as with 16 positives, the likelihood is too skewed for Wald's
# interval. Past the second, the estimate is on its way to 0 or 1.
_SKEWED, _AT_EDGE = 0.25, 100
# Logits past which an end counts as 0 or 1.
_LIMITS = (-40.0, 30.0)


def warn_of_missing_counts(setup: Setup) -> None:
    """Warn where each row may be a whole pool, though it is taken as one specimen."""
    single = setup.moments.n_instances == setup.moments.n_bags
    if single and "counts" not in setup.spec.sources and not has_stages(setup.spec):
        doubt(
            "Every bag is a single row, and so counts as one specimen. If a row is a pool, give "
            "its size with counts=. If not, counts=1 says so."
        )


def warn_of_the_rule(setup: Setup) -> None:
    """Warn where the data are tests of pools, of which only one rule gives the prevalence."""
    pooled = setup.moments.n_instances > setup.moments.n_bags
    given = [name for name in ("counts", "sensitivity") if name in setup.spec.sources]
    if pooled and given and not isinstance(setup.rule, NoisyOr):
        doubt(
            f"The model has {given[0]}=, as tests of pools do, but under {setup.rule!r} a bag is "
            "not positive just when one of its members is, so this is not their prevalence. Fit "
            "pooling=NoisyOr()."
        )


def prevalence(fit: Fit, by: Any, alpha: float) -> Any:
    """Return the table of `LikelihoodResults.prevalence`."""
    classes: Any = fit.setup.spec.classes
    fit.setup.check_rule_is_known()
    if classes.binary:
        warn_of_missing_counts(fit.setup)
        warn_of_the_rule(fit.setup)
    # With one peak, a profile can start from the estimate, even from one that ran away.
    one_peak = classes.binary and (isinstance(fit.setup.rule, NoisyOr) or fit.likelihood.is_linear)
    fit = fit if one_peak else fit.for_errors_of("prevalences")
    people, index, words = _people(fit, by)
    shares = as_estimand(people.at(fit.theta), means=True)
    logits = infer(fit, shares.linked(PROBABILITY))
    values, errors = shares.values.copy(), logits.errors * PROBABILITY.rate(shares.values)
    skewed, at_edge = _skewed(fit, shares, logits) if one_peak else (np.zeros(0, np.intp),) * 2
    z = critical_value(alpha, logits.df if words is None else None)
    ends = np.reshape([_profile(people, at, z, alpha, at_edge) for at in skewed.tolist()], (-1, 2))
    # The delta method's error vanishes as the estimates run away.
    for at, (lower, upper) in zip(skewed, ends, strict=True):
        if at in at_edge:
            errors[at] = (upper - lower) / z
            values[at] = values[at] if (lower == 0) == (upper == 1) else float(upper == 1)
        elif fit.ending.separated:
            errors[at] = np.fmax(errors[at], (upper - lower) / (2 * z))
    profiled = Profiled(skewed, lambda _: {"ci_lower": ends[:, 0], "ci_upper": ends[:, 1]})
    table = logits.table(alpha, expit, [profiled])
    found = table.assign(prevalence=values, se=errors)[_COLUMNS]
    if classes.binary:
        found = found.set_axis(index)
    else:
        order = (np.arange(len(index))[:, None] * len(classes.shown) + classes.shown).ravel()
        index = classes.index if by is None else by_class(index, classes.index)
        found = found.iloc[order].set_axis(index)
    alone = classes.binary and by is None
    found = found.iloc[0].rename(words) if alone else found.rename_axis(columns=words)
    found.attrs |= {"alpha": alpha, "method": _method(logits, len(skewed))}
    found.attrs |= {} if words is None else {"random_effects": words}
    return found


def _method(logits: Estimates, n_profiled: int) -> str:
    if n_profiled == len(logits.values):
        return "profile likelihood"
    return ("widened" if logits.widened else "Wald") + " or profile likelihood" * (n_profiled > 0)


def _people(fit: Fit, by: Any) -> tuple[Average, pd.Index, str | None]:
    """Return the average over instances, the groups' labels, and how clusters' effects enter.

    A level's own effects are used if every group lies in one of its clusters.
    """
    predictor, groups, index = fit.predictor, None, pd.Index(["all"])
    mixed = isinstance(predictor, MixedPredictor)
    if by is None and not mixed:
        return Average(fit, singly=True), index, None
    sample, words = fit.setup.sample("prevalence(by=...)"), None
    if by is not None:
        groups, index = groups_of(_with_ids(sample, fit) if mixed else sample, by)
    if isinstance(predictor, MixedPredictor):
        clusters = pd.DataFrame(sample.grouping.layout.expand(predictor.positions(sample)).T)
        spanned = clusters.groupby(0 * clusters.index if by is None else groups).nunique().max() > 1
        unknown = np.array(predictor.columns)[spanned].tolist()
        columns = {name: given for name, given in sample.columns.items() if name not in unknown}
        sample = replace(sample, columns=columns)
        words = predictor.treatments(sample)[sample.weights > 0][0]
    return Average.of(fit, sample, singly=True, groups=groups, n_groups=len(index)), index, words


def _with_ids(sample: Sample, fit: Fit) -> Sample:
    """Put the clusters' columns in the frame, which is all of the data that a loaded fit has."""
    frame: Any = sample.frame
    frame = frame.copy(deep=False)
    for level in levels_of(fit.setup.spec):
        ids = sample.columns[cluster_column(level).name]
        several = len(level.columns) > 1
        parts = pd.MultiIndex.from_tuples(ids.categories) if several else ids.categories
        for at, name in enumerate(level.columns):
            frame[name] = parts.get_level_values(at)[ids.codes[sample.grouping.codes]]
    return replace(sample, frame=frame)


def groups_of(sample: Sample, by: Any) -> tuple[Array, pd.Index]:
    """Return each row's group, in bag order, and the groups' labels."""
    keys = list(by) if isinstance(by, list | tuple) and len(by) < len(sample.index) else [by]
    if not keys:
        raise ValueError("by is empty. Name a column, or leave it out.")
    groups, index = strata_of([_on_rows(sample, key) for key in keys])
    return sample.grouping.grouped(groups), index


def _on_rows(sample: Sample, key: Any) -> pd.Series:
    """Return a column, or values for the rows or the bags, on the fitted rows."""
    grouping, source = sample.grouping, sample.source
    if source is not None and (np.isscalar(key) or len(key) == source.n_rows):
        return plain(take_rows(source.match(key, "by"), sample.kept))
    rows = Rows(len(sample.index), sample.index, sample.frame, grouping.codes, grouping.ids)
    if np.isscalar(key) and sample.frame is not None and key not in rows.columns:
        raise ValueError(
            f"The column {listing([key])} was not saved with the fit. Pass by as a Series, indexed "
            "like the data or by bag id."
        )
    return plain(rows.match(key, "by"))


def _skewed(fit: Fit, shares: Estimand, logits: Estimates) -> tuple[Array, Array]:
    """Return the groups that need a profile, and those of them whose estimates are at 0 or 1."""
    known, errors = np.isfinite(shares.values), logits.errors
    if fit.is_robust:
        # A sandwich vanishes where an estimate runs away, so the model's own error must tell.
        gradients = np.asarray(shares.linked(PROBABILITY).gradients)
        errors = np.fmax(errors, np.sqrt(np.abs((gradients @ fit.model_cov * gradients).sum(1))))
    at_edge = known & ~((errors < _AT_EDGE) & (shares.values * (1 - shares.values) > 0))
    # A profile allows for neither the search among key instances nor the number of clusters.
    if "mixed" in fit.traits:
        skewed = at_edge
    else:
        skewed = at_edge | fit.ending.separated | ((errors > _SKEWED) & (not logits.widened))
    return np.flatnonzero(skewed & known), np.flatnonzero(at_edge)


@serial_blas()
def _profile(people: Average, group: int, z: float, alpha: float, at_edge: Array) -> Array:
    """Return the ends that a group's share reaches while the likelihood stays near its maximum."""
    fit, own = people.fit, people.only(group)
    critical, effect = z, fit.design_effects(_logit(own, fit.theta)[1][None]).item()
    if group in at_edge:
        # As in a table: go on until the group's own results have probability α/2, if that is later.
        critical = max(z, np.sqrt(max(2 * (_own_loglike(people, group) - np.log(alpha / 2)), 0)))
        # Such a group says nothing of its own design effect, so it takes the others'.
        if fit.is_robust and people.n_groups > len(at_edge):
            gradients = np.delete(people.at(fit.theta)[:, 2:], at_edge, axis=0)
            effect = float(np.nanmean(fit.design_effects(gradients)))
    ends = _ends(fit.objective, fit.theta, fit.mle.value, own, critical * np.sqrt(effect))
    if "mixed" in fit.traits:
        # Clusters that differ never say more than independent pools would.
        plain = Objective(replace(fit.likelihood, unit=BAGS))
        top = newton(plain, fit.theta[: plain.likelihood.n_params], tol=SMOOTH.tol)
        fixed: Any = fit.predictor
        fixed = replace(fixed.fixed, parameters=plain.likelihood.parameters, theta=top.theta)
        alone = Average(
            replace(fit, predictor=fixed), people.sample, True, people.groups, people.n_groups
        )
        vars(alone.fit)["likelihood"] = plain.likelihood
        other = _ends(plain, top.theta, top.value, alone.only(group), critical)
        ends = np.array([min(ends[0], other[0]), max(ends[1], other[1])])
    return ends


def _logit(average: Average, theta: Array) -> tuple[float, Array]:
    linked = as_estimand(average.at(theta)).linked(PROBABILITY)
    return float(linked.values[0]), np.asarray(linked.gradients)[0]


def _ends(objective: Objective, theta: Array, top: float, own: Average, critical: float) -> Array:
    likelihood, starts, quantity = objective.likelihood, [theta], partial(_logit, own)
    if own.fit.ending.separated and likelihood.is_slope.any():
        # No climb gets back from slopes that ran away, so a second branch starts from tame ones.
        steadied = Objective(likelihood, [Ridge(np.where(likelihood.is_slope, 1.0, 0.01))])
        starts.append(newton(steadied, likelihood.null_start(), tol=LOOSE).theta)
    profile = Profile.of(objective, starts, top, quantity)
    profile.limits = _LIMITS
    if likelihood.unit.sketch() is not None:
        profile.effort = COSTLY._replace(maxiter=25, growth=SMOOTH.growth)
    # The likelihood is flat out to a hundredth of an instance, and steps that grew on the way
    # there would leap far past the end.
    flat = np.log(100 * likelihood.moments.nobs * likelihood.moments.mean_size)
    if abs(profile.origin) < flat:
        return expit(profile.ends(critical))
    side, profile.error = -1 if profile.origin > 0 else 1, 4.0
    return expit(np.sort([-side * np.inf, profile.end(critical, side, -side * flat)]))


def _own_loglike(people: Average, group: int) -> float:
    """Return the log-likelihood of the bags, or tests, that hold any of a group's rows."""
    fit = people.fit
    if people.groups is None:
        return fit.ending.llf
    sample, likelihood = fit.setup.sample("prevalence(by=...)"), fit.likelihood
    bags = np.flatnonzero(sample.grouping.layout.max(people.groups == group) & (sample.weights > 0))
    if "mixed" in fit.traits:
        loglikes = fit.predictor.log_probabilities(sample)[sample.labels[bags], bags]
        return float(sample.weights[bags] @ loglikes)
    unit = likelihood.unit
    units = bags if unit.codes is None else np.unique(unit.codes[bags])
    return float(unit.weights(sample.weights)[units] @ likelihood.loglikes(fit.theta)[units])
