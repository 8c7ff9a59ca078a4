"""The share of a fit's instances that are of each class, in all or by group."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import expit, logit

from milr_stats._support import Array, listing
from milr_stats.fitting.fit import Fit
from milr_stats.fitting.setup import Setup
from milr_stats.frames.bags.rows import Rows, take_rows
from milr_stats.frames.bags.sample import Sample
from milr_stats.frames.values import doubt, plain
from milr_stats.inference.effects.averages import delta_errors, df_of_means
from milr_stats.inference.intervals.region import Region
from milr_stats.inference.tests.adjustments import spread_of
from milr_stats.likelihood.engine.blocks import Block, LocalBlocks
from milr_stats.likelihood.engine.derivatives import BlockState
from milr_stats.likelihood.engine.likelihood import Likelihood
from milr_stats.likelihood.engine.parameters import Values
from milr_stats.likelihood.engine.products import dense
from milr_stats.likelihood.families import Family, Outcome
from milr_stats.likelihood.pooling import Geometric, NoisyOr
from milr_stats.likelihood.units.stages import has_stages
from milr_stats.prediction.batches import logits_at, pieces
from milr_stats.prediction.intervals import by_class, critical_value
from milr_stats.surveillance.table import strata_of

_COLUMNS = ["prevalence", "se", "ci_lower", "ci_upper"]
# Errors of the logit. Past the first, as with 16 positives, the likelihood is too skewed for Wald's
# interval. Past the second, the estimate is on its way to 0 or 1.
_SKEWED, _AT_EDGE = 0.25, 100


def warn_of_missing_counts(setup: Setup) -> None:
    """Warn where each row may be a whole pool, though it is taken as one specimen."""
    single = setup.moments.n_instances == setup.moments.n_bags
    if single and "counts" not in setup.spec.sources and not has_stages(setup.spec):
        doubt(
            "Every bag is a single row, and so counts as one specimen. If a row is a pool, give "
            "its size with counts=. If not, counts=1 says so."
        )


def prevalence(fit: Fit, by: Any, alpha: float) -> Any:
    """Return the table of `LikelihoodResults.prevalence`."""
    classes: Any = fit.setup.spec.classes
    if classes.binary:
        warn_of_missing_counts(fit.setup)
    profiled = classes.binary and _has_one_peak(fit)
    fit = fit if profiled else fit.for_errors_of("prevalences")
    people = _People.of(fit, by)
    shares, gradients = people.shares(fit.theta)
    errors = delta_errors(gradients, fit.predictor.cov)
    with np.errstate(all="ignore"):
        spread = np.where(shares * (1 - shares) > 0, errors / (shares * (1 - shares)), np.inf)
        reach = critical_value(alpha, df_of_means(fit)) * spread[..., None] * [-1, 1]
        table = np.dstack([shares, errors, expit(logit(shares)[..., None] + reach)])
    method = "Wald"
    if profiled:
        region = Region(fit)
        skewed = ~(spread[:, 0] <= _SKEWED) | fit.ending.separated
        for group in np.flatnonzero(skewed & np.isfinite(shares[:, 0])).tolist():
            table[group, 0] = _profiled(region, people, group, table[group, 0], alpha)
            method = "profile likelihood" if skewed.all() else "Wald or profile likelihood"

    if np.isfinite(errors).any() and (drawn := spread_of(fit, people.logits_at)) is not None:
        ends = drawn.widen(logit(table[..., 2:]).reshape(-1, 2), alpha)
        table[..., 2:] = expit(ends).reshape(*shares.shape, 2)
        method = "widened"

    if classes.binary:
        found = pd.DataFrame(table[:, 0], people.index, _COLUMNS)
        found = found.iloc[0].rename(None) if by is None else found
    else:
        index = classes.index if by is None else by_class(people.index, classes.index)
        found = pd.DataFrame(table[:, classes.shown].reshape(-1, 4), index, _COLUMNS)
    found.attrs |= {"alpha": alpha, "method": method}
    return found


def _has_one_peak(fit: Fit) -> bool:
    """Whether the likelihood is smooth enough for a profile that starts at the estimate."""
    return isinstance(fit.setup.rule, NoisyOr) or fit.likelihood.is_linear


@dataclass(frozen=True, eq=False)
class _People:
    """Each row `alone` in a bag, weighted by its count and its bag's weight.

    `groups` numbers the sample's rows by their places in `index`; None puts them all in one.
    """

    alone: Likelihood
    index: pd.Index
    groups: Array | None = None

    @classmethod
    def of(cls, fit: Fit, by: Any) -> _People:
        if by is None:
            return cls(fit.likelihood.of_instances(), pd.Index(["all"]))
        sample = fit.setup.sample("prevalence(by=...)")
        (groups, index), whole = groups_of(sample, by), Block.of(sample).singly()
        whole = replace(whole, outcome=whole.outcome.changed(group=groups))
        return cls(
            fit.likelihood.on(LocalBlocks.split(whole, fit.setup.spec.n_logits)), index, groups
        )

    def only(self, group: int) -> _People:
        if self.groups is None:
            return self
        parts = self.alone.blocks.map(partial(_of_group, group))
        blocks = LocalBlocks([part for part in parts if part.layout.n_rows], self.alone.n_logits)
        return _People(replace(self.alone, blocks=blocks), self.index[[group]])

    def shares(self, theta: Array) -> tuple[Array, Array]:
        """Return the mean chances (n_groups, J), and their gradients in `theta` on a third axis."""
        totals, gradients, mass = self.alone.sum(theta, partial(_totals, len(self.index)))
        with np.errstate(invalid="ignore"):
            return totals / mass[:, None], gradients / mass[:, None, None] / self.alone.scale

    def logits_at(self, thetas: Array) -> Array:
        """Return the logits of the flattened `shares` at each row of `thetas`."""
        task = partial(
            _totals_at, len(self.index), self.alone.family, self.alone.parameters.values(thetas)
        )
        totals, mass = self.alone.blocks.sum(task)
        shares = (totals / mass[:, None, None]).reshape(-1, len(thetas)).T
        return logit(np.clip(shares, 1e-300, 1 - 1e-15))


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


def _of_group(group: int, block: Block) -> Block:
    own = block.take(np.flatnonzero(block.outcome.columns["group"] == group))
    return replace(own, outcome=replace(own.outcome, columns={}))


def _sums(n_groups: int, outcome: Outcome) -> sparse.csr_array:
    """Return the matrix that takes values of the rows to their weighted sums by group."""
    rows = np.arange(len(outcome.weights))
    places = outcome.columns.get("group", 0 * rows), rows
    return sparse.csr_array((outcome.weights, places), (n_groups, len(rows)))


def _totals_at(n_groups: int, family: Family, values: Values, block: Block) -> tuple[Array, Array]:
    """Add up the chances (n_groups, J, M) at a batch of M values, and the weights."""
    totals: Any = 0.0
    for piece in pieces(block):
        chances = family.means(logits_at(piece, Geometric(), family, values), None, values.family).T
        sums = _sums(n_groups, piece.outcome) @ chances.reshape(len(chances), -1)
        totals += sums.reshape(n_groups, *chances.shape[1:])
    return totals, _sums(n_groups, block.outcome).sum(axis=1)


def _totals(n_groups: int, state: BlockState) -> tuple[Array, Array, Array]:
    """Add up the rows' chances, their gradients and their weights, by group."""
    sums = _sums(n_groups, state.outcome)
    values, slopes = state.family.linked(state.pooled.logits, state.extra)
    chances, rates = state.family.unlinked(values, None)
    gradients = [dense(sums @ state.combined(row)) for row in rates[:, None] * slopes]
    return sums @ chances.T, np.stack(gradients, axis=1), sums.sum(axis=1)


def _profiled(region: Region, people: _People, group: int, wald: Array, alpha: float) -> Array:
    """Return a group's row, with the ends that its share reaches in the likelihood's region."""
    own, (share, error) = people.only(group), wald[:2]
    z = critical_value(alpha, df_of_means(region.fit))

    def on_logit(theta: Array) -> tuple[float, Array]:
        shares, gradients = own.shares(theta)
        share = np.clip(shares.item(), 1e-300, 1 - 1e-15)
        return logit(share), gradients.ravel() / (share * (1 - share))

    drop, at_edge = z**2 / 2, not error < _AT_EDGE * share * (1 - share)
    if at_edge:
        # As in a table: go on until the group's own results have probability α/2, if that is later.
        drop = max(drop, _own_loglike(region.fit, people, group) - np.log(alpha / 2))
    ends = expit(region.extremes(on_logit, drop))
    if at_edge and (open_end := ends == [0, 1]).sum() == 1:
        share = ends[open_end].item()
    if region.fit.ending.separated:
        # The delta method's error vanishes as the estimates run away.
        error = np.fmax(error, np.ptp(ends) / (2 * z))
    return np.array([share, np.ptp(ends) / z if at_edge else error, *ends])


def _own_loglike(fit: Fit, people: _People, group: int) -> float:
    """Return the log-likelihood of the units that hold any of a group's rows."""
    if people.groups is None:
        return fit.ending.llf
    sample, unit = fit.setup.sample("prevalence(by=...)"), fit.setup.unit
    bags = np.flatnonzero(sample.grouping.layout.max(people.groups == group) & (sample.weights > 0))
    units = bags if unit.codes is None else np.unique(unit.codes[bags])
    return float(unit.weights(sample.weights)[units] @ fit.likelihood.loglikes(fit.theta)[units])
