"""Adaptive Gauss–Hermite quadrature over nested normal intercepts, for all clusters at once.

An inner cluster's instances are shifted by t = σ₁ z₁ + σ₂ z₂, with standard normal z. With one
level, each outer cluster is its own only inner one and σ₂ = 0. Arrays have nodes first, then any
batch of parameters, and clusters last.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.special import roots_hermitenorm

from milr_stats._support import Array
from milr_stats.frames.bags.layout import Layout

#: Takes shifts (n, ..., n_inners) to the inner clusters' log-likelihoods, in the same shape.
Curve = Callable[[Array], Array]

# The mode only places the nodes, so differences over this step in the shift will do.
_STEP = 1e-3
# Twice the gain that Newton's step predicts: the mode is then within 0.03 posterior deviations.
_AT_MODE = 1e-3
_MOST_STEPS = 60
# The same for a hasty search, whose last step brings it about as close where the peak is regular.
_NEAR_MODE, _FEW_STEPS = 0.5, 3


class Mode(NamedTuple):
    """Where the integrand peaks, and each inner cluster's information there on its shift."""

    outer: Array
    inner: Array
    information: Array


class Grid(NamedTuple):
    """Nodes with their posterior weights, and each outer cluster's log-likelihood.

    `outer` and its weights are (Q₁, ..., n_outers). `inner` and its weights, which are given the
    outer node, are (Q₂, Q₁, ..., n_inners).
    """

    outer: Array
    inner: Array
    outer_weights: Array
    inner_weights: Array
    loglikes: Array


def find_mode(
    curve: Curve, outers: Layout, sd_outer: Array, sd_inner: Array, hasty: bool = False
) -> Mode:
    """Climb by Newton's method, halving the step of any outer cluster that it would lower."""
    batch = np.shape(sd_outer)[:-1]
    outer, inner = np.zeros((*batch, outers.n_bags)), np.zeros((*batch, outers.n_rows))
    to_outer, to_inner, information = outer, inner, inner
    height, gain = outer - np.inf, outer + np.inf
    for _ in range(_FEW_STEPS if hasty else _MOST_STEPS):
        at_outer, at_inner = outer + to_outer, inner + to_inner
        shift = sd_outer * outers.expand(at_outer) + sd_inner * at_inner
        below, here, above = curve(np.add.outer([-_STEP, 0, _STEP], shift))
        slope = (above - below) / (2 * _STEP)
        bend = np.maximum((2 * here - above - below) / _STEP**2, 0)
        reached = outers.sum(here - at_inner**2 / 2) - at_outer**2 / 2

        # The Hessian is an arrow: eliminate the inner effects, solve for the outer, and substitute.
        pull_outer = sd_outer * outers.sum(slope) - at_outer
        pull_inner = sd_inner * slope - at_inner
        own, link, marginal = _precisions(bend, outers, sd_outer, sd_inner)
        step_outer = (pull_outer - outers.sum(link * pull_inner)) / marginal
        step_inner = pull_inner / own - link * outers.expand(step_outer)
        promise = pull_outer * step_outer + outers.sum(pull_inner * step_inner)

        rose = (reached >= height) & np.isfinite(promise)
        inners = outers.expand(rose)
        height, gain = np.where(rose, reached, height), np.where(rose, promise, gain / 2)
        outer, to_outer = np.where(rose, (at_outer, step_outer), (outer, to_outer / 2))
        inner, to_inner = np.where(inners, (at_inner, step_inner), (inner, to_inner / 2))
        information = np.where(inners, bend, information)
        if ((gain < (_NEAR_MODE if hasty else _AT_MODE)) | np.isinf(gain)).all():
            break
    return Mode(outer + to_outer, inner + to_inner, information)


def _precisions(
    information: Array, outers: Layout, sd_outer: Array, sd_inner: Array
) -> tuple[Array, Array, Array]:
    """Return z₂'s precision given z₁, the fall of its mode as z₁ rises, and z₁'s precision."""
    own = 1 + sd_inner**2 * information
    passed = information / own
    return own, sd_outer * sd_inner * passed, 1 + sd_outer**2 * outers.sum(passed)


def integrate(
    curve: Curve, outers: Layout, sds: tuple[Array, Array], mode: Mode, counts: tuple[int, int]
) -> Grid:
    """Integrate with so many outer and inner nodes, placed by the normal approximation."""
    own, link, marginal = _precisions(mode.information, outers, *sds)
    outer, log_outer = _placed(counts[0], mode.outer, marginal)
    centres = mode.inner - link * outers.expand(outer - mode.outer)
    inner, log_inner = _placed(counts[1], centres, own)
    shifts = sds[0] * outers.expand(outer) + sds[1] * inner
    values = curve(shifts.reshape(-1, *own.shape)).reshape(shifts.shape)
    of_inners, inner_weights = _normalised(values + log_inner)
    loglikes, outer_weights = _normalised(outers.sum(of_inners) + log_outer)
    return Grid(outer, inner, outer_weights, inner_weights, loglikes)


@cache
def _hermite(count: int) -> tuple[Array, Array]:
    """Return nodes x and log weights such that ∫ f(x) dx / √(2π) ≈ Σ weight × f(x)."""
    nodes, weights = roots_hermitenorm(count)
    return nodes, np.log(weights / weights.sum()) + nodes**2 / 2


def _placed(count: int, centre: Array, precision: Array) -> tuple[Array, Array]:
    """Return nodes on a new first axis, and their log weights under the standard normal."""
    nodes, log_weights = (part.reshape(-1, *[1] * centre.ndim) for part in _hermite(count))
    z = centre + nodes / np.sqrt(precision)
    return z, log_weights - (z**2 + np.log(precision)) / 2


def _normalised(logs: Array) -> tuple[Array, Array]:
    """Return the log-sum-exp over the first axis, and each term's share. NaN is impossible."""
    logs = np.fmax(logs, -1e300)
    top = logs.max(axis=0)
    shares = np.exp(logs - top)
    total = shares.sum(axis=0)
    return top + np.log(total), shares / total
