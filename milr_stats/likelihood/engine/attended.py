"""The parameters of `Attention`, from how the columns of its design vary within bags."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from scipy import sparse

from milr_stats._support import Array, listing
from milr_stats.likelihood.engine.blocks import Block
from milr_stats.likelihood.engine.likelihood import Likelihood
from milr_stats.likelihood.engine.products import Matrix, bag_sums, cross_product, dense
from milr_stats.likelihood.pooling.attention import Attention, AttentionOfColumns
from milr_stats.likelihood.pooling.extra import Extra

# At its bound, a coefficient makes two neighbouring values' weights differ by exp(15), three
# million. Those of a continuous column count as this share of a standard deviation apart.
_DECISIVE, _NEAR = 15.0, 0.3
# A column's values are looked at on about this many cells.
_CELLS = 200_000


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
    gaps = _least_gaps(likelihood, moments.reach)
    parameters = []
    for at in range(len(sd)) if columns is None else columns.tolist():
        scale = float(max(sd[at], gaps[at]) or 1)
        bound = _DECISIVE * scale / (max(_NEAR * sd[at], gaps[at]) or 1)
        parameters.append(Extra(f"attention[{names[at]}]", bound=float(bound), scale=scale))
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


def _least_gaps(likelihood: Likelihood, reach: Array) -> Array:
    """Return the least step between a column's values, such as one for a dummy."""
    parts = likelihood.blocks.map(lambda b: b.rows if b.rule_rows is None else b.rule_rows)
    if not isinstance(parts[0], np.ndarray):
        return reach
    stride = 1 + likelihood.moments.n_rows * parts[0].shape[1] // _CELLS
    steps = np.diff(np.sort(np.vstack([part[::stride] for part in parts]), axis=0), axis=0)
    # Steps far below the largest may be rounding.
    gaps = np.where(steps > 1e-6 * steps.max(axis=0), steps, np.inf).min(axis=0).astype(float)
    for at in np.flatnonzero(np.isinf(gaps)):
        gaps[at] = max(np.ptp(part[:, at]) for part in parts)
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
