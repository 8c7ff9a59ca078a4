"""Predictions for bags from fitted parameters."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from milr_stats._records import Record
from milr_stats._support import Array, check_choice, listing
from milr_stats.frames.bags.columns import ASSAY
from milr_stats.frames.bags.partitions import Partitions, predict_lazily
from milr_stats.frames.bags.sample import Sample, Spec
from milr_stats.frames.bags.tables import NewData
from milr_stats.frames.values import is_dask
from milr_stats.likelihood.engine.blocks import Block, LocalBlocks
from milr_stats.likelihood.engine.derivatives import BlockState
from milr_stats.likelihood.engine.kernel import KernelMap, unexplained_variance
from milr_stats.likelihood.engine.parameters import Parameters, Values
from milr_stats.likelihood.families import Family, Outcome
from milr_stats.likelihood.pooling import Rule


@dataclass(frozen=True, eq=False)
class Predictor(Record):
    """All that prediction needs. `cov` is that of `theta`.

    A Gaussian process has a `kernel`, and the `prior_variance` of its function.
    """

    spec: Spec
    rule: Rule
    family: Family
    parameters: Parameters
    theta: Array
    cov: Array | None = None
    kernel: KernelMap | None = None
    prior_variance: float = 0.0

    @property
    def values(self) -> Values:
        return self.parameters.values(self.theta)

    def apply(
        self,
        task: Callable[[Sample], Any],
        fitted: Sample | Partitions | None,
        new: NewData,
        *,
        with_labels: bool = False,
        lazy: bool = True,
    ) -> Any:
        """Run a task on the `new` data, or on the `fitted` rows without any."""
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
        if not lazy:
            raise NotImplementedError(
                "On Dask data only predict() and instances() are available. Pass a pandas frame."
            )
        return predict_lazily(task, self.spec, new, with_labels)

    def blocks(self, sample: Sample, singly: bool = False, centred: bool = True) -> LocalBlocks:
        """Return blocks that the values apply to, with zeros for what is missing.

        Unless they are `centred`, a model without an intercept gets the user's own rows.
        """
        whole, basis = Block.of(sample), self.parameters.basis
        if sample.incomplete is not None:
            rows = whole.rows.copy()
            np.nan_to_num(rows if isinstance(rows, np.ndarray) else rows.data, copy=False)
            offset = None if whole.offset is None else np.nan_to_num(whole.offset)
            own = None if whole.rule_rows is None else np.nan_to_num(whole.rule_rows)
            whole = replace(whole, rows=rows, offset=offset, rule_rows=own)
        shifted = basis.shift.any() and (centred or self.family.takes_intercept)
        whole = replace(whole.singly() if singly else whole, shift=basis.shift if shifted else None)
        return LocalBlocks.split(whole, self.spec.n_logits)

    def per_bag(
        self,
        sample: Sample,
        task: Callable[[BlockState], Array],
        shape: tuple[int, ...],
        singly: bool = False,
        centred: bool = True,
    ) -> Array:
        """Join a task's results, each of this `shape`, for the bags or for the instances."""

        def run(block: Block) -> Array:
            rows = block.rows if self.kernel is None else self.kernel.features(block.rows)
            with np.errstate(all="ignore"):
                return task(
                    BlockState(replace(block, rows=rows), self.rule, self.family, self.values)
                )

        found = self.blocks(sample, singly, centred).map(run)
        values = np.concatenate([np.empty((0, *shape)), *found])
        if sample.incomplete is not None:
            lacking = sample.incomplete
            values[lacking if singly else sample.grouping.layout.max(lacking)] = np.nan
        return values

    @property
    def centres_means(self) -> bool:
        """Whether a parameter absorbs the columns' shift. A hazard ratio has none that could."""
        return self.family.takes_intercept or bool(self.family.extras)

    def logits(self, sample: Sample, singly: bool = False, centred: bool = True) -> Array:
        """Return the logits, (K, n_bags) or (K, n_rows), with NaN where a value is missing."""
        shape = (self.spec.n_logits,)
        return self.per_bag(sample, lambda state: state.pooled.logits.T, shape, singly, centred).T

    def variances(self, gradients: Array, own_errors: Any, df: float | None) -> tuple[Array, Any]:
        """Return the variances of what has these gradients in `theta`, and the df of their t."""
        return np.einsum("ik,ik->i", gradients @ self.cov, gradients) + own_errors**2, df

    def covariances(self, state: BlockState) -> Array:
        """Return the covariance of each bag's predictors."""
        scale = self.parameters.scale
        covariances = state.covariances(self.cov / np.outer(scale, scale))
        if self.kernel is not None:
            # What the inducing points miss is taken as fully correlated in a bag: an upper bound.
            missed = np.sqrt(unexplained_variance(state.design + self.parameters.basis.shift))
            spread = state.layout.sum(np.abs(state.pooled.slopes) * missed) ** 2
            own = np.arange(state.n_logits)
            spread = spread.sum(axis=1) if state.coupled else spread
            covariances[:, own, own] += self.prior_variance * spread.T
        return covariances

    def outcome(self, sample: Sample, which: str = "mean") -> Outcome | None:
        """Return what says how the bags' labels are read; nothing for their "true" state."""
        if which != "mean":
            return None
        outcome, fitted = Block.of(sample).outcome, self.parameters.to_params(self.theta)
        for side in self.estimated_assay(sample):
            estimate = fitted[self.parameters.position(side)]
            outcome = outcome.changed(**{side: np.full(len(sample.labels), estimate)})
        if len(sample.labels) and set(ASSAY) & set(self.spec.sources) - set(outcome.columns):
            raise ValueError(
                "The fit had an assay for each bag. Pass sensitivity= and specificity= for the new "
                "bags, or ask for which='true', the probability of being truly positive."
            )
        return outcome

    def estimated_assay(self, sample: Sample) -> list[str]:
        """Return the sides of the assay that these bags take from the fitted parameters."""
        sources, given = self.spec.sources, sample.columns
        return [s for s in ASSAY if s in sources and sources[s].estimated and s not in given]

    def log_probabilities(self, sample: Sample) -> Array:
        """Return the log probability of each label, (n_classes, n_bags), the baseline first."""
        logits, outcome = self.logits(sample), self.outcome(sample)
        with np.errstate(invalid="ignore"):
            return self.family.log_probabilities(logits, outcome, self.values.family)

    def labelled(self, means: Array, index: pd.Index) -> Any:
        """Turn a family's rows of means into a Series, or a frame with a column for each class."""
        classes = self.spec.classes
        if classes is None or classes.binary:
            return pd.Series(means[-1], index)
        return pd.DataFrame(means[classes.shown].T, index, classes.index)

    def predict(self, sample: Sample, which: str) -> Any:
        classes, ids, family = self.spec.classes, sample.grouping.ids, self.family
        check_choice("which", which, ("mean", "linear", *(("class", "true") if classes else ())))
        if which == "linear":
            linear = family.linear(self.logits(sample, centred=False))[0]
            if classes and self.spec.multinomial:
                return pd.DataFrame(linear.T, ids, classes.coded[1:])
            return pd.Series(linear[0], ids)
        if classes and which == "class":
            log_p = self.log_probabilities(sample)
            labels, unknown = (
                pd.Series(classes.coded[log_p.argmax(axis=0)], ids),
                np.isnan(log_p[0]),
            )
            return labels.astype(object).mask(unknown) if unknown.any() else labels
        logits, outcome = (
            self.logits(sample, centred=self.centres_means),
            self.outcome(sample, which),
        )
        with np.errstate(invalid="ignore"):
            return self.labelled(family.means(logits, outcome, self.values.family), ids)


def by_class(index: pd.Index, classes: pd.Index) -> pd.MultiIndex:
    """Return the index with each entry repeated for each class."""
    levels = [index.get_level_values(at).repeat(len(classes)) for at in range(index.nlevels)]
    tiled = classes[np.tile(np.arange(len(classes)), len(index))]
    return pd.MultiIndex.from_arrays([*levels, tiled], names=[*index.names, "class"])
