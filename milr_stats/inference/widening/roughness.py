"""Whether a likelihood is too rough for Wald's intervals, judged from its fit.

It is smooth while the same instances decide their bags, and bumpy where they change places. Only
differences within bags can make them do so.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from milr_stats._support import Array
from milr_stats.likelihood.engine.blocks import Block, LocalBlocks
from milr_stats.likelihood.engine.derivatives import Level
from milr_stats.likelihood.engine.identification import invert_information
from milr_stats.likelihood.engine.likelihood import Likelihood
from milr_stats.likelihood.engine.products import bag_sums, cross_product

# A spread within bags is measured well enough on this many rows, in at least this many bags.
_ROWS, _BAGS = 25_000, 100
# How many times its own error the variance of the predictor within bags must be. Noise reaches
# about 10. The lead of a key instance over the next falls as 1/√log(size), so large bags need more.
_CLEAR, _CLEAR_BY_LOG_SIZE = 20, 12
#: The error of a rule's own parameter, asinh(p), up to which its interval is nearly symmetric.
SETTLED = 0.25
# How far the two kinds of information may differ in a variance, checked up to so many bags.
_MOST_VARIANCE_RATIO, _ENOUGH_BAGS = 1.6, 2000
# On noise, the search adds up to about this to the mean likelihood ratio for each slope.
_SEARCH_DF = 2


def subsample(likelihood: Likelihood) -> Likelihood:
    """Return the likelihood of enough bags to describe the data, held in this process."""
    moments = likelihood.moments
    stride = min(moments.n_rows // _ROWS, moments.n_bags // _BAGS)
    blocks = likelihood.blocks.thinned(stride) if stride > 1 else likelihood.blocks
    return replace(likelihood, blocks=LocalBlocks(blocks.map(replace), likelihood.n_logits))


def within_covariance(likelihood: Likelihood) -> Array:
    """Return the covariance within bags of the columns, on the scale of `theta`."""
    moments, scale = likelihood.moments, likelihood.basis.scale
    if likelihood.is_linear:
        return np.zeros((len(scale),) * 2)
    scatter, mass = subsample(likelihood).blocks.sum(_scatter)
    within = scatter / max(mass, 1e-300) / np.outer(scale, scale)
    # What is left of a column that is constant in each bag is rounding.
    varies = (np.diag(within) > 1e-9 * (moments.sd / scale) ** 2) & (moments.sd > 0)
    return within * np.outer(varies, varies)


def _scatter(block: Block) -> tuple[Array, float]:
    design, layout, weights = block.design(), block.layout, block.row_weights()
    means = bag_sums(design, layout, layout.counted(layout.expand(1 / layout.instances)))
    between = cross_product(means, layout.sum(weights))
    return cross_product(design, weights) - between, float(weights.sum())


def is_rough(likelihood: Likelihood, theta: Array, cov: Array | None, decisive: bool) -> bool:
    """Whether the fit leaves in doubt which instances decide.

    `cov` is that of `theta`, and `decisive` says that no other maximum is nearly as high.
    """
    within, parameters = within_covariance(likelihood), likelihood.parameters
    if not within.any():
        return False
    if not decisive or cov is None or not np.isfinite(cov).all():
        return True
    own = parameters.is_of_rule
    if ((np.diag(cov) > SETTLED**2) | (np.abs(theta) >= parameters.bounds))[own].any():
        return True
    # Under a p that is known to be near zero, the mean, instances do not compete.
    near_the_mean = (np.abs(theta[parameters.transformed_by("sinh")]) < 2 * SETTLED).any()
    if near_the_mean or _exceed_their_errors(likelihood, theta, cov, within):
        return not _has_its_expected_shape(likelihood, theta)
    unit = likelihood.unit
    return unit.codes is None or not all(likelihood.per_unit(theta, unit.reveals_instances))


def _has_its_expected_shape(likelihood: Likelihood, theta: Array) -> bool:
    """Whether the observed information gives about the variances that the expected one does.

    Where they differ, so do the likelihood ratio and Wald's test. Many bags make them agree.
    """
    if likelihood.moments.n_bags > _ENOUGH_BAGS:
        return True
    if not likelihood.unit.has_expected_information:
        # There is nothing to compare with, and attention's likelihood is seldom quadratic.
        return not likelihood.parameters.is_attention.any()
    point = likelihood.evaluate(theta, Level.OBSERVED)
    expected, observed = (np.diag(invert_information(matrix)) for matrix in point[2:])
    return bool((np.abs(np.log(observed / expected)) < np.log(_MOST_VARIANCE_RATIO)).all())


def _exceed_their_errors(likelihood: Likelihood, theta: Array, cov: Array, within: Array) -> bool:
    parameters = likelihood.parameters
    clear = max(_CLEAR, _CLEAR_BY_LOG_SIZE * np.log(likelihood.moments.mean_size))
    return all(
        theta[at] @ within @ theta[at] >= clear * np.sum(within * cov[np.ix_(at, at)])
        for at in np.arange(parameters.n_coefficients).reshape(parameters.n_logits, -1)
    )


def searched_df(likelihood: Likelihood, theta: Array, rows: Array, unbounded: Sequence[int]) -> int:
    """Return the degrees of freedom that a ratio test of `rows` @ theta concedes to the search.

    They are for each slope that varies within bags, and is tested or `unbounded`. A rule's
    parameter lets all such slopes pick other instances, unless they are clear.
    """
    within, parameters = within_covariance(likelihood), likelihood.parameters
    varies = parameters.each(np.diag(within) > 0, False)
    searched = np.vstack([rows, np.eye(len(theta))[list(unbounded)]])[:, varies]
    count = np.linalg.matrix_rank(searched, 1e-6) if varies.any() else 0
    if (np.abs(rows[:, parameters.is_of_rule]) > 1e-6).any():
        count = count if has_clear_slopes(likelihood, theta) else varies.sum()
    return _SEARCH_DF * int(count)


def has_clear_slopes(likelihood: Likelihood, theta: Array) -> bool:
    """Whether the slopes settle which instances decide, whatever the rule's own parameters."""
    information = likelihood.evaluate(likelihood.parameters.inside(theta), Level.EXPECTED).expected
    cov = invert_information(information + np.diag(likelihood.parameters.is_of_rule))
    return _exceed_their_errors(likelihood, theta, cov, within_covariance(likelihood))
