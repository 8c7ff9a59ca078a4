"""The parameters of `Attention`, from how the columns of its design vary within bags."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from scipy import sparse

from milr_stats._support import Array, listing
from milr_stats.frames.bags.layout import Layout
from milr_stats.likelihood.engine.blocks import Block, LocalBlocks
from milr_stats.likelihood.engine.bulk import TIED, Bulk, without_tails
from milr_stats.likelihood.engine.likelihood import Likelihood
from milr_stats.likelihood.engine.products import Matrix, bag_sums, cross_product, dense
from milr_stats.likelihood.pooling.attention import Attention, AttentionOfColumns
from milr_stats.likelihood.pooling.extra import Extra

# At its bound, a coefficient makes two neighbouring values' weights differ by exp(15), three
# million. Those of a continuous column count as at most this share of a standard deviation apart.
_DECISIVE, _NEAR = 15.0, 0.3
# The columns' values are looked at on about this many cells, from at least this many bags.
_SAMPLED_CELLS, _FEWEST_BAGS = 200_000, 8


def with_attention(likelihood: Likelihood, names: Sequence[str]) -> Likelihood:
    """Give the likelihood's `Attention` a parameter for each of the columns that it reads.

    A rule that has them already, as in a fold, keeps its columns and learns their scales afresh.
    """
    rule, moments = likelihood.rule, likelihood.moments
    assert isinstance(rule, Attention)
    of_model = _sd_within(likelihood, own=False)
    varies = of_model > 1e-5 * moments.sd + 1e-13 * np.abs(moments.mean)
    if not isinstance(rule, AttentionOfColumns) and not varies.any():
        raise ValueError(
            "No term of the model varies within bags, so no weights could change a bag's "
            "predictor. Add one that does, or leave pooling out."
        )
    columns, sd = None, of_model * varies
    if rule.formula is None:
        columns = rule.columns if isinstance(rule, AttentionOfColumns) else np.flatnonzero(varies)
    else:
        sd = _sd_within(likelihood, own=True)
    rows, layout = _sorted_within_bags(likelihood, len(sd))
    medians = rows[layout.bounds[:-1] + layout.sizes // 2].repeat(layout.sizes, axis=0)
    typical = without_tails(sd, Bulk.of(rows - medians, sd).sd)
    least, leads = _gaps(rows, layout, sd)
    unseen = np.isnan(least)
    least[unseen] = _whole_gaps(likelihood, unseen & (sd > 0))[unseen]
    scales, gaps = np.maximum(typical, least), np.maximum(np.fmin(_NEAR * typical, leads), least)
    parameters = []
    for at in range(len(sd)) if columns is None else columns.tolist():
        scale = float(scales[at] or 1)
        bound, tail = float(_DECISIVE * scale / (gaps[at] or 1)), float(max(sd[at] / scale, 1))
        parameters.append(Extra(f"attention[{names[at]}]", bound=bound, scale=scale, tail=tail))
    sd = sd if columns is None else sd[columns]
    fitted = AttentionOfColumns(rule.formula, parameters=tuple(parameters), sd=sd, columns=columns)
    return replace(likelihood, rule=fitted)


def _sd_within(likelihood: Likelihood, own: bool) -> Array:
    squares, mass = likelihood.blocks.sum(partial(_squares_within, own))
    return np.sqrt(np.maximum(squares, 0) / mass)


def _squares_within(own: bool, block: Block) -> tuple[Array, float]:
    rows: Matrix = block.rule_rows if own else block.rows
    layout, weights = block.layout, block.row_weights()
    if isinstance(rows, np.ndarray):
        # From each bag's first row, so that what is constant is exactly zero, in any precision.
        rows = rows - rows[layout.bounds[:-1]].repeat(layout.sizes, axis=0)
        shares = layout.counted(layout.expand(1 / layout.instances)).astype(rows.dtype)
        means = (
            sparse.csr_array((shares, layout.membership.indices, layout.membership.indptr)) @ rows
        )
        squares = weights.astype(rows.dtype) @ np.square(rows, out=rows)
    else:
        means = bag_sums(rows, layout, layout.counted(layout.expand(1 / layout.instances)))
        squares = weights @ rows.power(2)
    return squares - layout.sum(weights) @ (means * means), float(weights.sum())


def _rule_rows(block: Block) -> Matrix:
    return block.rows if block.rule_rows is None else block.rule_rows


def _sorted_within_bags(likelihood: Likelihood, width: int) -> tuple[Array, Layout]:
    """Return some bags' rows, with each column in rising order within each bag."""
    assert isinstance(likelihood.blocks, LocalBlocks)
    blocks = likelihood.blocks.blocks
    layout = Layout.joined([block.layout for block in blocks])
    several = np.flatnonzero(layout.sizes > 1)
    stride = min(layout.n_rows * width // _SAMPLED_CELLS, len(several) // _FEWEST_BAGS)
    bags = several[:: max(stride, 1)] if len(several) else np.arange(1)
    some = Layout(np.minimum(layout.sizes[bags], 2 + _SAMPLED_CELLS // (_FEWEST_BAGS * width)))
    places = np.arange(some.n_rows) - some.expand(some.bounds[:-1])
    places = some.expand(layout.bounds[bags]) + places * some.expand(
        layout.sizes[bags] // some.sizes
    )
    firsts = layout.bounds[[block.first for block in blocks]]
    by_block = zip(blocks, firsts, np.split(places, places.searchsorted(firsts[1:])), strict=True)
    rows = np.vstack([dense(_rule_rows(b)[at - first]) for b, first, at in by_block], dtype=float)
    order = rows.argsort(axis=0)
    by_bag = some.expand(np.arange(some.n_bags))[order].argsort(axis=0, kind="stable")
    return np.take_along_axis(rows, np.take_along_axis(order, by_bag, axis=0), axis=0), some


def _gaps(rows: Array, layout: Layout, sd: Array) -> tuple[Array, Array]:
    """Return each column's least step within a bag, and the median lead of a bag's extreme value.

    The lead is that of the highest or of the lowest over the next, whichever is less: a skewed
    column's values crowd at one end. Both are NaN if the column does not vary in these bags.
    """
    steps = np.diff(rows, axis=0, append=rows[-1:]).T
    steps[:, layout.bounds[1:] - 1] = 0
    real = steps > TIED * sd[:, None]
    varies, leads = layout.max(real), []
    for rank in (np.arange(layout.n_rows), np.arange(layout.n_rows)[::-1]):
        ends = rank[layout.max(np.where(real, rank, 0))]
        ordered = np.sort(np.where(varies, np.take_along_axis(steps, ends, axis=1), np.nan))
        leads.append(ordered[np.arange(len(sd)), varies.sum(axis=1) // 2])
    return np.fmin.reduce(np.where(real, steps, np.nan), axis=1), np.minimum(*leads)


def _whole_gaps(likelihood: Likelihood, rare: Array) -> Array:
    """Return the step of each column that varies too rarely to be sampled, such as a dummy's."""
    parts = likelihood.blocks.map(_rule_rows)
    if not isinstance(parts[0], np.ndarray):
        return likelihood.moments.reach
    gaps = np.zeros(len(rare))
    gaps[rare] = np.max([np.ptp(part[:, rare], axis=0) for part in parts], axis=0)
    return gaps


def within_products(likelihood: Likelihood) -> Array:
    """Return the covariance within bags of the columns that the rule reads."""
    columns = getattr(likelihood.rule, "columns", None)
    scatter, mass = likelihood.blocks.sum(_products_within)
    return (scatter if columns is None else scatter[np.ix_(columns, columns)]) / mass


def _products_within(block: Block) -> tuple[Array, float]:
    rows: Matrix = block.design() if block.rule_rows is None else block.rule_rows
    layout, weights = block.layout, block.row_weights()
    means = dense(bag_sums(rows, layout, layout.counted(layout.expand(1 / layout.instances))))
    return cross_product(rows, weights) - cross_product(means, layout.sum(weights)), weights.sum()


def check_attention_identified(likelihood: Likelihood) -> None:
    """Refuse columns of the attention that say the same of the instances in every bag."""
    within, names = within_products(likelihood), [e.name for e in likelihood.rule.extras]
    lengths = np.sqrt(np.maximum(np.diag(within), 1e-300))
    values, vectors = np.linalg.eigh(within / lengths / lengths[:, None])
    if (involved := np.linalg.norm(vectors[:, values < 1e-10], axis=1) > 1e-4).any():
        raise ValueError(
            f"Within bags, {listing(np.array(names, dtype=object)[involved])} are constant or "
            "collinear, so the weights cannot tell them apart. Remove one from the attention's "
            "formula, merge levels, or use fit_regularized()."
        )
