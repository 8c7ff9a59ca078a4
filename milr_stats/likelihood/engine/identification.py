"""Whether the data determine the coefficients: before the fit, and after it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from scipy import linalg, sparse

from milr_stats._support import Array, listing
from milr_stats.likelihood.engine.attended import check_attention_identified
from milr_stats.likelihood.engine.blocks import Block
from milr_stats.likelihood.engine.likelihood import Likelihood
from milr_stats.likelihood.engine.products import cross_product, dense

#: Parameters up to which an information matrix is formed: 800 MB a copy.
MOST_DENSE_PARAMS = 10_000

# The least eigenvalues of the columns' correlations that are collinear, and surely not.
_COLLINEAR, _CLEAR = 1e-11, 1e-6
_ROWS_PER_COLUMN = 200
# Information this small is a standard error of 10,000 on the logit scale.
_FLAT = 1e-8
# Rounding in a matrix with entries this large is still far below that.
_LARGE_INFORMATION = 1e6
_REMEDY = "or use fit_regularized(), which allows this."


def check_dense_size(n_params: int, remedy: str) -> None:
    if n_params > MOST_DENSE_PARAMS:
        raise ValueError(
            f"The model has {n_params:,} parameters, and an information matrix is limited to "
            f"{MOST_DENSE_PARAMS:,}. {remedy}"
        )


def check_identified(likelihood: Likelihood, names: Sequence[str]) -> None:
    """Refuse a model that maximum likelihood cannot fit, naming the columns at fault."""
    moments, columns = likelihood.moments, np.array(names, dtype=object)
    check_dense_size(likelihood.n_params, "Use fewer terms, or fit_regularized().")
    if likelihood.n_params > moments.nobs:
        raise ValueError(
            f"The model has more parameters ({likelihood.n_params:,}) than bags "
            f"({moments.nobs:,.0f}). Use fewer terms, {_REMEDY}"
        )
    constant = (moments.sd == 0) & likelihood.is_slope[: len(names)]
    where = " in the bags' mean rows" if likelihood.rule.linear else ""
    clear = not constant.any() and _is_clear_from_a_sample(likelihood)
    if not clear:
        constant |= np.diag(likelihood.gram) < 1e-24
    if constant.any():
        raise ValueError(
            f"These columns are constant{where}: {listing(columns[constant])}. "
            f"Remove them, {_REMEDY}"
        )
    if likelihood.rule.has_design:
        check_attention_identified(likelihood)
    if clear:
        return
    gram = likelihood.gram
    if not likelihood.family.takes_intercept:
        between, mass, stratified = likelihood.summands.sum(_stratum_totals)
        means = between / np.sqrt(np.maximum(mass, 1e-300) * mass.sum())[:, None]
        means /= likelihood.basis.scale
        within = gram - means.T @ means
        if stratified and (constant := np.diag(within) < _COLLINEAR * np.diag(gram)).any():
            raise ValueError(
                f"These columns are constant within strata{where}: {listing(columns[constant])}. "
                "The strata's baseline hazards absorb them, so remove them or strata=."
            )
        gram, where = within, f"{where} with {'the strata' if stratified else 'a constant'}"
    values, vectors = np.linalg.eigh(_correlation(gram))
    involved = np.linalg.norm(vectors[:, values < _COLLINEAR], axis=1) > 1e-4
    if involved.any():
        raise ValueError(
            f"The columns {listing(columns[involved])} are collinear{where}. Remove one (or "
            f"center() a variable before taking its powers), {_REMEDY}"
        )


def _is_clear_from_a_sample(likelihood: Likelihood) -> bool:
    """Columns that are far from collinear in some of the rows are not collinear in all."""
    stride = likelihood.moments.n_rows // (_ROWS_PER_COLUMN * len(likelihood.basis.scale) or 1)
    if stride < 50 or likelihood.rule.linear or not likelihood.family.takes_intercept:
        return False
    (gram,) = likelihood.blocks.sum(partial(_sampled_gram, stride))
    return bool((np.linalg.eigvalsh(_correlation(gram)) > _CLEAR).all())


def _sampled_gram(stride: int, block: Block) -> tuple[Array]:
    some = replace(block, rows=block.rows[::stride])
    return (cross_product(some.design(), block.row_weights()[::stride]),)


def constant_direction(likelihood: Likelihood) -> Array | None:
    """Return one class's `theta` that gives every row the logit one, if the design has such."""
    basis = likelihood.basis
    if basis.intercept is not None:
        return np.sign(basis.level) * (np.arange(len(basis.scale)) == basis.intercept)
    # A full set of dummies holds a constant too.
    means = _column_means(likelihood)
    direction = np.linalg.lstsq(likelihood.gram, means, rcond=None)[0]
    return direction if abs(1 - direction @ means) < 1e-10 else None


def _column_means(likelihood: Likelihood) -> Array:
    totals, mass = likelihood.summands.sum(_column_totals)
    return totals / mass / likelihood.basis.scale


def _column_totals(block: Block) -> tuple[Array, float]:
    weights = block.row_weights()
    return weights @ block.design(), weights.sum()


def _stratum_totals(block: Block) -> tuple[Array, Array, bool]:
    """Return each stratum's sum of rows and its weight, and whether there are strata."""
    weights, strata = block.row_weights(), block.outcome.columns.get("strata")
    rows = np.arange(len(weights))
    codes = 0 * rows if strata is None else block.layout.expand(strata)
    members = sparse.csr_array((weights, (codes, rows)))
    return dense(members @ block.design()), members.sum(axis=1), strata is not None


def undetermined(likelihood: Likelihood, information: Array) -> Array:
    """Mark the parameters that move along directions in which the likelihood is flat."""
    if not np.isfinite(information).all():
        return np.ones(len(information), dtype=bool)
    # A rule's parameter is bounded, so it cannot run away, however little the data say of it.
    information = information + np.diag(likelihood.parameters.is_of_rule)
    if (np.linalg.eigvalsh(_balanced(information)[0]) > _FLAT * len(information)).all():
        return np.zeros(len(information), dtype=bool)
    # Relative to the design's own correlations, which are no sign of trouble in the fit.
    parameters, correlation = likelihood.parameters, _correlation(likelihood.gram)
    metric = linalg.block_diag(*[correlation] * parameters.n_logits, np.eye(len(parameters.extras)))
    values, vectors = linalg.eigh(information, metric + _COLLINEAR * np.eye(len(metric)))
    flat = vectors[:, values < _FLAT].T
    sizes = parameters.scale / parameters.size_of_logit
    moves = np.abs(parameters.to_linear(flat) * sizes) if len(flat) else flat
    largest = np.linalg.norm(flat, axis=1, keepdims=True)
    return (moves > 0.01 * largest).any(axis=0)


def invert_information(information: Array) -> Array:
    """Invert; a flat direction gets an enormous variance and leaves the others intact."""
    if not np.isfinite(information).all():
        return np.full_like(information, np.nan)
    balanced, units = _balanced(information)
    values, vectors = np.linalg.eigh(balanced)
    floor = max(1e-16 * values.max(initial=0), 1e-100)
    return (vectors / np.maximum(values, floor)) @ vectors.T / units / units[:, None]


def _balanced(information: Array) -> tuple[Array, Array]:
    """Scale down what extreme values make so large that it would round the rest away."""
    units = np.sqrt(np.maximum(np.diag(information) / _LARGE_INFORMATION, 1))
    return information / units / units[:, None], units


def _correlation(gram: Array) -> Array:
    lengths = np.sqrt(np.maximum(np.diag(gram), 1e-300))
    return gram / lengths / lengths[:, None]
