"""Estimates and intervals for all strata at once: bracketed on a grid, then refined.

Under an imperfect assay, pools of several sizes can give a likelihood with more than one peak and
a test that accepts in pieces, so no root is sought blindly. In positions, ∓inf stand for 0 and 1.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import numpy as np
from scipy import special, stats

from milr_stats._support import Array
from milr_stats.surveillance.tallies import GRID, Curves, Tallies

#: A function that is positive on the near side of the point sought.
Margin: TypeAlias = Callable[[Curves], Array]

# Each table over the grid then stays under 30 MB.
_CELLS_PER_BATCH = 20_000
_ROOT_TOLERANCE, _MOST_STEPS = 1e-11, 100
_SIDES = (-1, 1)


def estimate(tallies: Tallies, estimator: str, method: str, alpha: float) -> Array:
    """Return each stratum's prevalence and the ends of its interval, shape (n_strata, 3)."""
    positions = partial(_positions, estimator=estimator, method=method, alpha=alpha)
    return _prevalence(_in_batches(tallies, positions))


def point_estimate(tallies: Tallies, estimator: str) -> Array:
    """Return each stratum's prevalence."""
    return _prevalence(_in_batches(tallies, lambda some: _centre(some, _maximum(some), estimator)))


def likelihood_of_all_infected(tallies: Tallies) -> Array:
    """Return each stratum's likelihood at a prevalence of 1, as a share of its maximum."""

    def share(some: Tallies) -> Array:
        peak = _maximum(some)
        top, end = (some.at(_finite(some, u)).loglike for u in (peak, np.full_like(peak, np.inf)))
        return np.exp(end - top)

    return _in_batches(tallies, share)


def _prevalence(positions: Array) -> Array:
    return -np.expm1(-np.exp(positions))


def _in_batches(tallies: Tallies, compute: Callable[[Tallies], Array]) -> Array:
    tallies, places = tallies.distinct()
    batch = tallies.strata.bounds[:-1] // _CELLS_PER_BATCH
    batches = np.split(np.arange(len(batch)), np.flatnonzero(np.diff(batch)) + 1)
    with np.errstate(all="ignore"):
        return np.concatenate([compute(tallies.take(strata)) for strata in batches])[places]


def _centre(tallies: Tallies, peak: Array, estimator: str) -> Array:
    if estimator == "mle":
        return peak
    return _crossing(tallies, lambda curves: -curves.firth_score, peak, -1)


def _positions(tallies: Tallies, estimator: str, method: str, alpha: float) -> Array:
    peak = _maximum(tallies)
    centre = _centre(tallies, peak, estimator)
    lower, upper = (_end(tallies, peak, side, method, alpha) for side in _SIDES)
    return np.column_stack([centre, np.minimum(lower, centre), np.maximum(upper, centre)])


def _maximum(tallies: Tallies) -> Array:
    """Climb every peak of the likelihood, and return the highest."""
    reach = tallies.reach
    rising = np.pad((tallies.on_grid.score > 0) & reach, [(0, 0), (1, 1)])
    rising[:, 0] = True
    strata, after = np.nonzero(rising[:, :-1] & ~rising[:, 1:])
    peaks = np.where(after == 0, -np.inf, np.inf)
    inner = (after > 0) & (after < reach.sum(axis=1)[strata])
    brackets = GRID[after[inner] - 1], GRID[after[inner]]
    peaks[inner] = _root(tallies.take(strata[inner]), lambda curves: curves.score, *brackets)
    candidates = tallies.take(strata)
    order = np.lexsort((-candidates.at(_finite(candidates, peaks)).loglike, strata))
    return peaks[order[np.unique(strata, return_index=True)[1]]]


def _end(tallies: Tallies, peak: Array, side: int, method: str, alpha: float) -> Array:
    """Return the lower (`side` −1) or upper (1) end of each interval."""
    z = stats.norm.isf(alpha / 2)
    level = tallies.at(_finite(tallies, peak)).loglike - z**2 / 2
    plausible = (tallies.on_grid.loglike >= level[:, None]) & tallies.reach
    if method == "exact":
        end = _clopper_pearson(tallies, side, alpha)
    elif method == "lr":
        end = _likelihood_end(tallies, level, peak, side)
    else:
        margin = partial(_score_margin, z=z, side=side, skew=method == "skew-score")
        start = _outermost(plausible & (margin(tallies.on_grid) >= 0), peak, side)
        end = _crossing(tallies, margin, start, side)

    # Where all pools read alike, the bound is the p at which that has probability α/2.
    alike = np.flatnonzero(
        tallies.strata.sum(tallies.positives if side > 0 else tallies.negatives) == 0
    )
    tail = np.full(len(alike), np.log(alpha / 2))
    end[alike] = _likelihood_end(tallies.take(alike), tail, peak[alike], side)

    # With fewer positives than the assay's errors explain, or more than it can find, a test may
    # reject nearly every p. The likelihood ratio never does, so its interval is the least given.
    odd = np.flatnonzero(np.isinf(peak) | (side * end <= side * peak))
    least = _likelihood_end(tallies.take(odd), level[odd], peak[odd], side)
    end[odd] = side * np.maximum(side * end[odd], side * least)
    return end


def _score_margin(curves: Curves, z: float, side: int, skew: bool) -> Array:
    correction = curves.skewness * (z**2 - 1) / 6 if skew else 0
    return z + side * (curves.standardised_score - correction)


def _likelihood_end(tallies: Tallies, level: Array, peak: Array, side: int) -> Array:
    """Return the last position on this side of `peak` at which the log-likelihood is `level`."""
    above = (tallies.on_grid.loglike >= level[:, None]) & tallies.reach
    start = _outermost(above, peak, side)
    return _crossing(tallies, lambda curves: (curves.loglike.T - level).T, start, side)


def _clopper_pearson(tallies: Tallies, side: int, alpha: float) -> Array:
    """Carry the exact bound on a pool's chance over to p. Each stratum is one cell."""
    size, sensitivity, specificity = tallies.kinds[:, tallies.kind]
    pushing, others = (tallies.positives, tallies.negatives)[::-side]
    tail = np.where(pushing > 0, special.betaincinv(pushing, others + 1, alpha / 2), 0)
    reads_positive = tail if side < 0 else 1 - tail
    truly = np.clip((reads_positive - (1 - specificity)) / (sensitivity + specificity - 1), 0, 1)
    return np.log(-np.log1p(-truly) / size)


def _finite(tallies: Tallies, u: Array) -> Array:
    return np.clip(u, GRID[0], GRID[tallies.reach.sum(axis=1) - 1])


def _outermost(marked: Array, peak: Array, side: int) -> Array:
    """Return the farthest on this side of `peak` and the marked points of the grid."""
    return side * np.maximum(np.where(marked, side * GRID, -np.inf).max(axis=1), side * peak)


def _crossing(tallies: Tallies, margin: Margin, start: Array, side: int) -> Array:
    """Go from `start` to one side, and return the first position at which `margin` is spent."""
    near = _finite(tallies, start)
    spent = (margin(tallies.on_grid) < 0) & tallies.reach & (side * near[:, None] < side * GRID)
    first = np.where(spent, side * GRID, np.inf).min(axis=1)
    moves = margin(tallies.at(near)) > 0
    bracketed = moves & np.isfinite(first)
    far = np.where(bracketed, side * first, near)
    near = side * np.maximum(side * near, side * far - (GRID[1] - GRID[0]))
    roots = _root(tallies, margin, near, far)
    return np.where(bracketed, roots, np.where(moves, side * np.inf, start))


def _root(tallies: Tallies, margin: Margin, old: Array, new: Array) -> Array:
    """Shrink brackets to their roots by false position, with Anderson and Björck's damping."""
    at_old, at_new = margin(tallies.at(old)), margin(tallies.at(new))
    active = old != new
    for _ in range(_MOST_STEPS):
        step = np.where(active, np.nan_to_num(at_new / (at_new - at_old)).clip(0, 1), 0)
        trial = new + step * (old - new)
        active &= np.abs(trial - new) > _ROOT_TOLERANCE
        if not active.any():
            return trial
        at_trial = margin(tallies.at(trial))
        crossed, damping = (at_trial > 0) != (at_new > 0), 1 - at_trial / at_new
        at_old = np.where(crossed, at_new, at_old * np.where(damping > 0, damping, 0.5))
        old, new, at_new = np.where(crossed, new, old), trial, at_trial
    return new
