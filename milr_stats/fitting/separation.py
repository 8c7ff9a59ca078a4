"""Why a fit separated, where the cause is a level of a factor."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from milr_stats._support import Array, listing
from milr_stats.fitting.setup import Setup
from milr_stats.frames.bags.sample import Sample
from milr_stats.likelihood.engine.derivatives import BlockState
from milr_stats.likelihood.engine.likelihood import Likelihood
from milr_stats.likelihood.engine.products import dense

_MOST_NAMED = 5
# A level whose instances have this share of the average one's say has none. The solver stops at
# about 1e-5, since the information goes with the square of the share.
_NO_SAY = 1e-3


def empty_cells(setup: Setup) -> list[str]:
    """Name the factor levels that never occur with some class."""
    design, sample = setup.spec.design, setup.rows
    if design is None or setup.spec.classes is None or not isinstance(sample, Sample):
        return []
    codes, classes = sample.grouping.codes, setup.spec.classes.coded
    bags, labels, weights = setup.outcome("A fit").single_trials()
    by_class = np.zeros((len(sample.labels), len(classes)))
    by_class[bags, labels] = weights
    sentences = []
    for factor in design.factors:
        if factor.levels is not None:
            mass = np.zeros((len(factor.levels), len(classes)))
            np.add.at(mass, design.values(factor, sample.frame), by_class[codes])
            sentences += [
                f"Level {listing([factor.levels[level]])} of {factor.code!r} never occurs with "
                f"the class {listing(classes[mass[level] == 0])}."
                for level in np.flatnonzero((mass == 0).any(axis=1))
            ]
    return sentences[:_MOST_NAMED]


def idle_levels(setup: Setup, theta: Array, unbounded: tuple[int, ...]) -> list[str]:
    """Name the levels whose instances share bags with others, and always give way to them."""
    sample, likelihood = setup.rows, setup.likelihood
    if not isinstance(sample, Sample) or likelihood.is_linear:
        return []
    grouping, classes = sample.grouping, setup.spec.classes
    says = likelihood.per_bag(theta, lambda state: _says(likelihood, state)).T
    scopes = [""]
    if classes and setup.spec.multinomial:
        scopes = [f" for the class {listing([label])}" for label in classes.others]
    sentences = []
    for name, levels, codes in _factors(setup, sample, unbounded):
        counts = np.bincount(codes, minlength=len(levels))
        mixed = codes != codes[np.unique(grouping.codes, return_index=True)[1]][grouping.codes]
        shared = np.bincount(codes, np.isin(grouping.codes, grouping.codes[mixed]), len(levels))
        for scope, say in zip(scopes, says, strict=True):
            totals = np.bincount(codes, grouping.ungrouped(say), len(levels))
            idle = np.flatnonzero((totals < _NO_SAY * counts * say.mean()) & (shared > 0))
            # Under complete separation no instance has any say, and no level is to blame.
            if len(idle) and say.sum() > _NO_SAY:
                named = listing(levels[at] for at in idle)
                subject = f"Level {named} of {name!r} never decides"
                subject = subject if len(idle) == 1 else f"Levels {named} of {name!r} never decide"
                sentences.append(f"{subject} a bag{scope}.")
    return sentences[:_MOST_NAMED]


def _says(likelihood: Likelihood, state: BlockState) -> Array:
    """Return how much each row moves its bag's logits, as far as those are still uncertain."""
    slopes = np.abs(state.pooled.slopes)
    slopes = slopes.sum(axis=0) if state.coupled else slopes
    if likelihood.rule.on_probabilities:
        # An instance that is surely positive has no slope either, but has not given way.
        slopes = np.where(state.instance_logits > 0, 1, slopes)
    if likelihood.unit.codes is None:
        weight = state.terms.weight
        weight = weight * (1 - weight) if state.n_logits > 1 else np.abs(weight)
        slopes = slopes * state.layout.expand(weight * state.outcome.weights)
    return np.nan_to_num(slopes.T)


def _factors(
    setup: Setup, sample: Sample, unbounded: tuple[int, ...]
) -> Iterator[tuple[str, tuple, Array]]:
    """Yield the name, levels and rows' codes of each factor, and of dummies that ran away."""
    design, names = setup.spec.design, setup.spec.names
    for factor in design.factors if design else ():
        if design and factor.levels is not None:
            yield factor.code, tuple(factor.levels), design.values(factor, sample.frame)
    columns = {at % len(names) for at in unbounded if at < setup.parameters.n_coefficients}
    for at in sorted(columns):
        values = sample.grouping.ungrouped(dense(sample.exog[:, [at]])[:, 0])
        if names[at] in setup.spec.term_columns and np.isin(values, (0, 1)).all():
            yield names[at], (0, 1), values.astype(np.intp)
