"""Predictions for bags and instances from fitted coefficients."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from milr_stats._frames import is_dask
from milr_stats._support import Array, check_choice, listing
from milr_stats.bags.partitions import Partitions, predict_lazily
from milr_stats.bags.sample import Sample, Spec
from milr_stats.bags.tables import NewData
from milr_stats.engine.basis import Basis
from milr_stats.engine.blocks import Block, LocalBlocks
from milr_stats.engine.derivatives import BlockState
from milr_stats.engine.kernel import KernelMap, unexplained_variance
from milr_stats.families.outcome import label_log_probabilities
from milr_stats.pooling import NoisyOr, Rule
from milr_stats.pooling.rule import log_probabilities
from milr_stats.prediction.intervals import Prediction


@dataclass(frozen=True, eq=False)
class Predictor:
    """All that prediction needs. `cov` is that of `theta`.

    A Gaussian process has a `kernel`, and the `prior_variance` of its function.
    """

    spec: Spec
    rule: Rule
    basis: Basis
    theta: Array
    cov: Array | None = None
    kernel: KernelMap | None = None
    prior_variance: float = 0.0

    def apply(
        self,
        method: Callable[..., Any],
        fitted: Sample | Partitions | None,
        new: NewData,
        **options: Any,
    ) -> Any:
        """Run one of the methods below on the `new` data, or on the `fitted` rows without any."""
        with_labels = method is Predictor.instances and isinstance(self.rule, NoisyOr)
        task = partial(method, self, **options)
        if new.exog is None:
            if any(value is not None for value in new.keywords.values()):
                raise ValueError(
                    f"{listing(new.keywords)} can only describe new data; pass those too."
                )
            if fitted is None:
                raise ValueError("The training data were removed or not saved; pass new data.")
            if isinstance(fitted, Sample):
                return task(fitted)
            new = NewData(fitted.frame)
        if not is_dask(new.exog):
            return task(new.read(self.spec, with_labels))
        if method not in (Predictor.predict, Predictor.instances):
            raise NotImplementedError(
                "On Dask data only predict() and instances() are available. Pass a pandas frame."
            )
        return predict_lazily(task, self.spec, new, with_labels)

    def blocks(self, sample: Sample) -> LocalBlocks:
        """Return the sample's blocks, in which missing values are zeros."""
        whole = Block.of(sample)
        if sample.incomplete is not None:
            rows = whole.rows.copy()
            np.nan_to_num(rows if isinstance(rows, np.ndarray) else rows.data, copy=False)
            offset = None if whole.offset is None else np.nan_to_num(whole.offset)
            whole = replace(whole, rows=rows, offset=offset)
        return LocalBlocks.split(whole, self.spec.n_logits)

    def _per_bag(
        self,
        sample: Sample,
        task: Callable[[BlockState], Array],
        shape: tuple[int, ...],
        singly: bool,
    ) -> Array:
        """Join a task's results, each of this `shape`, for the bags or for the instances."""
        shift = self.basis.shift if self.basis.shift.any() else None

        def run(block: Block) -> Array:
            rows = block.rows if self.kernel is None else self.kernel.features(block.rows)
            block = replace(block.singly() if singly else block, rows=rows, shift=shift)
            return task(BlockState(block, self.rule, self.basis.coefficients(self.theta)))

        values = np.concatenate([np.empty((0, *shape)), *self.blocks(sample).map(run)])
        if sample.incomplete is not None:
            lacking = sample.incomplete
            values[lacking if singly else sample.grouping.layout.max(lacking)] = np.nan
        return values

    def logits(self, sample: Sample, singly: bool = False) -> Array:
        """Return the logits, (K, n_bags) or (K, n_rows), with NaN where a value is missing."""
        shape = (self.spec.n_logits,)
        return self._per_bag(sample, lambda state: state.pooled.logits.T, shape, singly).T

    def _covariances(self, state: BlockState) -> Array:
        scale = np.tile(self.basis.scale, self.spec.n_logits)
        covariances = state.covariances(self.cov / np.outer(scale, scale))
        if self.kernel is not None:
            # What the inducing points miss is taken as fully correlated in a bag: an upper bound.
            missed = np.sqrt(unexplained_variance(state.design + self.basis.shift))
            spread = state.layout.sum(np.abs(state.pooled.slopes) * missed) ** 2
            own = np.arange(state.n_logits)
            spread = spread.sum(axis=1) if state.coupled else spread
            covariances[:, own, own] += self.prior_variance * spread.T
        return covariances

    def _assay(self, sample: Sample) -> tuple[Array | None, Array | None]:
        if "sensitivity" in self.spec.sources and sample.sensitivity is None and len(sample.labels):
            raise ValueError(
                "The fit had an assay for each bag. Pass sensitivity= and specificity= for the new "
                "bags, or ask for which='true', the probability of being truly positive."
            )
        return sample.sensitivity, sample.specificity

    def log_probabilities(self, sample: Sample) -> Array:
        """Return the log probability of each label, shape (K + 1, n_bags), the baseline first."""
        with np.errstate(invalid="ignore"):
            return label_log_probabilities(self.logits(sample), *self._assay(sample))

    def labelled(self, by_class: Array, index: pd.Index) -> Any:
        """Turn rows for the classes, baseline first, into a frame; or the positive's Series."""
        classes = self.spec.classes
        if classes.binary:
            return pd.Series(by_class[1], index)
        return pd.DataFrame(by_class[classes.shown].T, index, classes.index)

    def predict(self, sample: Sample, which: str) -> Any:
        check_choice("which", which, ("mean", "linear", "class", "true"))
        classes, ids = self.spec.classes, sample.grouping.ids
        if which == "linear":
            logits = self.logits(sample)
            if classes.binary:
                return pd.Series(logits[0], ids)
            return pd.DataFrame(logits.T, ids, classes.coded[1:])
        if which == "true":
            return self.labelled(np.exp(log_probabilities(self.logits(sample))), ids)
        log_p = self.log_probabilities(sample)
        if which == "mean":
            return self.labelled(np.exp(log_p), ids)
        labels, unknown = pd.Series(classes.coded[log_p.argmax(axis=0)], ids), np.isnan(log_p[0])
        return labels.astype(object).mask(unknown) if unknown.any() else labels

    def prediction(self, sample: Sample, which: str) -> Prediction:
        check_choice("which", which, ("mean", "linear", "true", "instance"))
        singly, grouping = which == "instance", sample.grouping
        logits = self.logits(sample, singly).T
        cov = self._per_bag(sample, self._covariances, (self.spec.n_logits,) * 2, singly)
        if singly:
            logits, cov = grouping.ungrouped(logits), grouping.ungrouped(cov)
        return Prediction(
            logits,
            cov,
            sample.index if singly else grouping.ids,
            self.spec.classes,
            which == "linear",
            *(self._assay(sample) if which == "mean" else (None, None)),
        )

    def instances(self, sample: Sample) -> pd.DataFrame:
        grouping, classes, rule = sample.grouping, self.spec.classes, self.rule
        layout, logits = grouping.layout, self.logits(sample, singly=True)
        whole = ~layout.expand(layout.max(np.isnan(logits[0])))
        log_q, evidence = log_probabilities(logits), rule.evidence(np.nan_to_num(logits))
        ranking = np.nan_to_num(logits) if rule.linear or len(logits) == 1 else evidence
        by_class = {
            "logit": logits,
            "prob": np.exp(log_q[1:]),
            "weight": np.where(whole, layout.softmax(evidence)[1], np.nan),
            "key": layout.first_max(ranking) & whole,
        }
        columns = {
            name if classes.binary else f"{name}[{label}]": grouping.ungrouped(row)
            for name, rows in by_class.items()
            for label, row in zip(classes.others, rows, strict=True)
        }
        if isinstance(rule, NoisyOr) and sample.labelled:
            columns["posterior"] = grouping.ungrouped(self._posterior(sample, log_q[1]))
        bags = grouping.ids.to_flat_index()[grouping.codes]
        return pd.DataFrame({"bag": bags.array, **columns}, sample.index)

    def _posterior(self, sample: Sample, log_q: Array) -> Array:
        """Bayes' rule: a positive instance makes its bag truly positive."""
        labels, layout = sample.labels, sample.grouping.layout
        if "sensitivity" in self.spec.sources and sample.sensitivity is None:
            return np.full(layout.n_rows, np.nan)
        sensitivity = 1.0 if sample.sensitivity is None else sample.sensitivity
        log_p = self.log_probabilities(sample)
        with np.errstate(divide="ignore"):
            ratio = np.log(np.where(labels == 1, sensitivity, 1 - sensitivity))
        ratio -= np.where(labels == 1, log_p[1], log_p[0])
        return np.exp(np.minimum(log_q + layout.expand(np.where(labels < 0, np.nan, ratio)), 0))
