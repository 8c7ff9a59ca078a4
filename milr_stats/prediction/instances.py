"""Which instances are responsible for their bags."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from milr_stats._support import Array
from milr_stats.frames.bags.sample import Sample
from milr_stats.frames.bags.stages import stage_names
from milr_stats.likelihood.engine.blocks import Block
from milr_stats.likelihood.pooling import NoisyOr
from milr_stats.likelihood.units.connected import ConnectedState
from milr_stats.likelihood.units.stages import connected_tests, has_stages
from milr_stats.prediction.predictor import Predictor

# Equal rows can get logits that differ in the last digits, by their places in a matrix product.
_TIED = 1e-12


def uses_labels(predictor: Predictor) -> bool:
    return isinstance(predictor.rule, NoisyOr) and predictor.spec.has_codes


def instances(predictor: Predictor, sample: Sample) -> pd.DataFrame:
    spec, family, grouping = predictor.spec, predictor.family, sample.grouping
    layout, extra = Block.of(sample).layout, predictor.values.rule
    if predictor.rule.has_design:
        extra = np.nan_to_num(predictor.per_bag(sample, _scores, (1,), singly=True).T)
    rule = predictor.rule.at(extra)
    shape = (spec.n_logits,)
    logits = predictor.per_bag(sample, lambda state: state.instance_logits.T, shape, True, False).T
    whole = ~layout.expand(layout.max(np.isnan(logits[0])))
    pooled = family.as_pooled(np.nan_to_num(logits))
    ranking = rule.ranking(pooled)
    best = layout.expand(layout.max(ranking))
    tied = ranking >= best - _TIED * (1 + np.abs(best))
    by_class = _own_scores(predictor, logits) | {
        "weight": np.where(whole, layout.softmax(rule.evidence(pooled))[1], np.nan),
        "key": tied & whole,
    }
    suffixes = (
        [f"[{c}]" for c in spec.classes.others] if spec.classes and spec.multinomial else [""]
    )
    columns = {
        name + suffix: grouping.ungrouped(row)
        for name, rows in by_class.items()
        for suffix, row in zip(suffixes, rows, strict=True)
    }
    if has_stages(spec):
        if len(sample.labels) and (sample.labelled or stage_names(sample.columns)):
            with np.errstate(all="ignore"):
                posteriors = state_of_tests(predictor, sample).posteriors()
            columns["posterior"] = grouping.ungrouped(posteriors)
    elif uses_labels(predictor) and sample.labelled:
        log_q = -np.logaddexp(0, -np.where(np.isnan(logits[0]), np.inf, pooled[0]))
        columns["posterior"] = grouping.ungrouped(_posterior(predictor, sample, log_q))
    bags = grouping.ids.to_flat_index()[grouping.codes]
    return pd.DataFrame({"bag": bags.array, **columns}, sample.index)


def _scores(state: Any) -> Array:
    return state.rule.scores.T


def _own_scores(predictor: Predictor, logits: Array) -> dict[str, Array]:
    """Return each instance's linear predictor, and its mean if it would have one on its own."""
    family = predictor.family
    linear = {"logit" if family.has_logits else "linear": family.size_of_logit * logits}
    if not family.takes_intercept:
        return linear
    with np.errstate(all="ignore"):
        alone = family.as_pooled(logits) if family.categorical else logits
        means = family.means(alone, None, predictor.values.family)
    return linear | {"prob" if family.categorical else "mean": means[-len(logits) :]}


def state_of_tests(predictor: Predictor, sample: Sample) -> ConnectedState:
    """Return all the tests of a sample with stages, at the fitted parameters."""
    logits = predictor.per_bag(sample, lambda state: state.instance_logits.T, (1,), singly=True)
    # The logits are known, so they stand in for the design.
    block = replace(Block.of(sample), rows=logits, offset=None)
    values = predictor.values._replace(coefficients=np.ones((1, 1)))
    unit = connected_tests(sample, predictor.spec)
    with np.errstate(all="ignore"):
        return unit.state(block, predictor.rule, predictor.family, values)


def _posterior(predictor: Predictor, sample: Sample, log_q: Array) -> Array:
    """Bayes' rule: a positive instance makes its bag truly positive."""
    labels, layout = sample.labels, sample.grouping.layout
    if "sensitivity" in predictor.spec.sources and sample.sensitivity is None:
        return np.full(layout.n_rows, np.nan)
    sensitivity = 1.0 if sample.sensitivity is None else sample.sensitivity
    log_p = predictor.log_probabilities(sample)
    with np.errstate(divide="ignore"):
        ratio = np.log(np.where(labels == 1, sensitivity, 1 - sensitivity))
    ratio -= np.where(labels == 1, log_p[1], log_p[0])
    return np.exp(np.minimum(log_q + layout.expand(np.where(labels < 0, np.nan, ratio)), 0))
