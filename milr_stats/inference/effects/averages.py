"""A fit's means, averaged over bags or instances: what effects, curves and prevalences are of."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
from scipy import sparse

from milr_stats._support import Array
from milr_stats.fitting.fit import Fit
from milr_stats.frames.bags.columns import ASSAY
from milr_stats.frames.bags.sample import Sample
from milr_stats.inference.intervals.estimand import Estimand
from milr_stats.likelihood.engine.blocks import Block, LocalBlocks
from milr_stats.likelihood.engine.derivatives import BlockState
from milr_stats.likelihood.engine.likelihood import Likelihood
from milr_stats.likelihood.engine.products import dense
from milr_stats.likelihood.families import Family, Outcome
from milr_stats.prediction.mixed import MixedPredictor


@dataclass(frozen=True, eq=False)
class Average:
    """The weighted mean of each of a family's J means, in each of G groups.

    It is over a `sample`'s bags, or with `singly` over its instances, each standing alone. Without
    a sample it is over the fitted rows, wherever they are held. `groups` numbers the bags or rows.
    A design that is `centred` has the basis' shift subtracted already.
    """

    fit: Fit
    sample: Sample | None = None
    singly: bool = False
    groups: Array | None = None
    n_groups: int = 1
    centred: bool = False
    family: Family | None = None

    @classmethod
    def of(cls, fit: Fit, sample: Sample | None = None, **options: Any) -> Average:
        mixed = isinstance(fit.predictor, MixedPredictor)
        return (_OverClusters if mixed else Average)(fit, sample, **options)

    @cached_property
    def _likelihood(self) -> Likelihood:
        fit, predictor = self.fit, self.fit.predictor
        if self.sample is None:
            return fit.likelihood.of_instances() if self.singly else fit.likelihood
        blocks = predictor.blocks(self.sample, self.singly)
        if (kernel := predictor.kernel) is not None:
            blocks = blocks.transform(
                lambda block: replace(block, rows=kernel.features(block.rows))
            )
        if self.centred:
            blocks = blocks.transform(lambda block: replace(block, shift=None))
        found = replace(
            fit.likelihood,
            blocks=blocks,
            family=self.family or predictor.family,
            basis=predictor.parameters.basis,
        )
        return found if self.groups is None else found.with_outcome(group=self.groups)

    def only(self, group: int) -> Self:
        """Return the average in one group, which reads only that group's rows."""
        if self.groups is None:
            return self
        parts = self._likelihood.blocks.map(partial(_of_group, group))
        blocks = LocalBlocks([part for part in parts if part.layout.n_rows], 1)
        alone = replace(self, groups=None, n_groups=1)
        vars(alone)["_likelihood"] = replace(self._likelihood, blocks=blocks)
        return alone

    def at(self, theta: Array) -> Array:
        """Return shape (G × J, 2 + n_params): each average, its own error, and its gradient."""
        likelihood = self._likelihood
        totals, gradients, mass = likelihood.sum(theta, partial(_totals, self.n_groups))
        with np.errstate(invalid="ignore"):
            found = (
                np.dstack([totals, 0 * totals, gradients / likelihood.scale]) / mass[:, None, None]
            )
        return found.reshape(-1, found.shape[-1])


def as_estimand(rows: Array, **options: Any) -> Estimand:
    """Return what has the layout of `Average.at`, such as differences of averages."""
    return Estimand(rows[:, 0], rows[:, 2:], own_errors=rows[:, 1], **options)


def _of_group(group: int, block: Block) -> Block:
    own = block.take(np.flatnonzero(block.outcome.columns["group"] == group))
    return replace(own, outcome=replace(own.outcome, columns={}))


def _sums(n_groups: int, outcome: Outcome) -> sparse.csr_array:
    """Return the matrix that takes values of the bags to their weighted sums by group."""
    bags = np.arange(len(outcome.weights))
    places = outcome.columns.get("group", 0 * bags), bags
    return sparse.csr_array((outcome.weights, places), (n_groups, len(bags)))


def _totals(n_groups: int, state: BlockState) -> tuple[Array, Array, Array]:
    """Add up the bags' means, their gradients and their weights, by group."""
    family, weights = state.family, state.outcome.weights
    values, slopes = family.linked(state.pooled.logits, state.extra)
    means, rates = family.unlinked(values, state.outcome)
    if n_groups == 1:
        gradients = [state.gradient(row) for row in (weights * rates)[:, None] * slopes]
        return (means @ weights)[None], np.array([gradients]), weights.sum(keepdims=True)
    sums = _sums(n_groups, state.outcome)
    gradients = [dense(sums @ state.combined(row)) for row in rates[:, None] * slopes]
    return sums @ means.T, np.stack(gradients, axis=1), sums.sum(axis=1)


class _OverClusters(Average):
    """Under random intercepts. It integrates over the effects whose ids the sample lacks."""

    @cached_property
    def _uncentred(self) -> Sample:
        sample = self.sample or self.fit.setup.sample("An average")
        shift = np.pad(self.fit.parameters.basis.shift, (0, sample.n_rule_columns))
        return replace(sample, exog=sample.exog + shift) if self.centred else sample

    def only(self, group: int) -> Self:
        if self.groups is None:
            return self
        # The other rows go into a second group, which is left out.
        return replace(self, groups=1 * (self.groups != group), n_groups=1)

    def at(self, theta: Array) -> Array:
        sample, predictor = self._uncentred, replace(self.fit.predictor, theta=theta)
        assert isinstance(predictor, MixedPredictor)
        found = predictor.estimates(sample, self.singly)
        weights = Block.of(sample).row_weights() if self.singly else sample.weights
        if not self.singly:
            # An assay's reading is linear in the true mean.
            sides = np.broadcast_arrays(*(sample.columns.get(n, 1.0) for n in ASSAY), weights)
            found = found * (sides[0] + sides[1] - 1)[:, None, None]
            found[..., 0] += 1 - sides[1][:, None]
        outcome = Outcome(weights, weights, {} if self.groups is None else {"group": self.groups})
        sums = _sums(self.n_groups + 1, outcome)[: self.n_groups]
        with np.errstate(all="ignore"):
            means = (sums @ found.reshape(len(found), -1)) / sums.sum(axis=1)[:, None]
        return means.reshape(-1, found.shape[-1])


def of_any_cluster(fit: Fit, sample: Sample) -> Sample:
    """Return the sample without its clusters' ids, so that an average is over the population."""
    ids = fit.predictor.columns if isinstance(fit.predictor, MixedPredictor) else []
    return replace(sample, columns={n: v for n, v in sample.columns.items() if n not in ids})
