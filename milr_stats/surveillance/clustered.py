"""The mean prevalence over clusters, from a likelihood integrated over how their risks vary.

Pools at the worst clusters are nearly all positive, so the mean depends on a tail that is hardly
seen. A log-normal tail fitted to gamma risks puts it too high, and the reverse too low. The
likelihood is therefore averaged over both shapes and a range of sizes, each weighted by a prior
and by what the other strata say of it. The interval is that of the likelihood ratio.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse, special, stats

from milr_stats._support import Array
from milr_stats.surveillance.estimates import estimate, maximum_likelihood
from milr_stats.surveillance.risks import Risks
from milr_stats.surveillance.tallies import Tallies

_LOG_NORMAL_SDS = np.r_[np.linspace(0.1, 1.5, 12), 1.7, 1.9, 2.2, 2.5]
# The widest gamma risks are hot spots: a few clusters hold nearly all of the infection.
_GAMMA_SDS = np.r_[_LOG_NORMAL_SDS, 3, 3.7, 4.6]
_RISKS = [*map(Risks, _LOG_NORMAL_SDS), *(Risks(sd, gamma=True) for sd in _GAMMA_SDS)]
# Half-normal, with a scale of 2: it matters only where few pools are positive.
_PRIOR = np.concatenate(
    [np.log(np.gradient(sds)) - (sds / 2) ** 2 / 2 for sds in (_LOG_NORMAL_SDS, _GAMMA_SDS)]
)

#: Positive pools fix a cluster's position to within 1 / √(their number). Past this number the grid
#: of positions would miss the peak, so its counts are scaled down, which can only widen the result.
MOST_POSITIVES = 100
# Past this many positive clusters in a stratum, the error would lie in the choice of `_RISKS`, and
# no longer in the sample. Its clusters are then scaled down likewise.
_MOST_CLUSTERS = 1000
_WIDEST_STEP = 0.2
# Set by simulation. At 10 clusters the cutoff is then close to the square of t on 9 degrees.
_SMALL_SAMPLE = 3


@dataclass(frozen=True, eq=False)
class Clusters:
    """Strata whose pools fall into clusters.

    Attributes
    ----------
    whole : Tallies
        The strata's pools, whatever their clusters.
    parts : Tallies
        The pools of one cluster within one stratum, as strata of their own.
    members : sparse array, shape (n_strata, n_parts)
        How often each part occurs in each stratum.
    n_clusters : int
        The number of different clusters.
    sharing : float
        The power, from 0 to 1, with which the other strata's evidence on the risks counts.
    """

    whole: Tallies
    parts: Tallies
    members: Any
    n_clusters: int
    sharing: float

    def estimate(self, estimator: str, method: str, alpha: float) -> tuple[Array, Array]:
        """Return the prevalences with their intervals: over clusters, and as if independent."""
        plain = estimate(self.whole, estimator, method, alpha)
        bounded = (plain[:, 1] > 0) & (plain[:, 2] < 1)
        logits = self._logits(plain)
        loglike = self._integrated(logits, bounded)
        peak, top = _peaks(logits, loglike)

        # The spread is learnt from the clusters, so few of them ask for more, as with Student's t.
        drop = stats.chi2.isf(alpha, 1) / 2 * (1 + _SMALL_SAMPLE / self.n_clusters)
        # Where all pools read alike, the bound is the mean at which that has probability α/2.
        limits = np.sqrt(np.where(bounded, drop, max(drop, -np.log(alpha / 2))))
        roots = np.sign(logits - peak[:, None]) * np.sqrt(top[:, None] - loglike)
        upper = special.expit(_last_within(logits, roots, limits))
        lower = special.expit(-_last_within(-logits[::-1], -roots[:, ::-1], limits))
        lower, upper = np.minimum(lower, plain[:, 1]), np.maximum(upper, plain[:, 2])

        # The estimator's correction is taken over from the plain estimate, as a factor.
        likeliest, centre = maximum_likelihood(self.whole), plain[:, 0].copy()
        inner = np.isfinite(peak) & (likeliest > 0) & (likeliest < 1)
        centre[inner] *= special.expit(peak[inner]) / likeliest[inner]
        return np.column_stack([centre.clip(lower, upper), lower, upper]), plain

    @cached_property
    def _capped(self) -> Tallies:
        parts = self.parts
        excess = np.maximum(parts.strata.sum(parts.positives) / MOST_POSITIVES, 1)
        scale = parts.strata.expand(excess)
        return replace(parts, positives=parts.positives / scale, negatives=parts.negatives / scale)

    @cached_property
    def _weights(self) -> Any:
        positive = self.members @ (self.parts.strata.sum(self.parts.positives) > 0)
        return sparse.diags_array(1 / np.maximum(positive / _MOST_CLUSTERS, 1)) @ self.members

    def _logits(self, plain: Array) -> Array:
        """Return the logits of the means to try: closer where a stratum's peak may be narrow."""
        whole, parts = self.whole, self._capped
        tested = whole.strata.sum((whole.positives + whole.negatives) * whole.kinds[0, whole.kind])
        logits = np.arange(np.log(0.002 / tested.max()), special.logit(0.995), _WIDEST_STEP)
        steps = 1.5 / np.sqrt(self._weights @ parts.strata.sum(parts.positives) + 1)
        narrow = special.logit(plain[steps < _WIDEST_STEP, 0])
        near = (logits > narrow.min(initial=np.inf) - 1) & (
            logits < narrow.max(initial=-np.inf) + 2
        )
        pieces = np.where(near[1:], np.ceil(_WIDEST_STEP / steps.min()), 1)
        places = np.r_[0, pieces.cumsum()]
        return np.interp(np.arange(places[-1] + 1), places, logits)

    def _integrated(self, logits: Array, bounded: Array) -> Array:
        """Return each stratum's log-likelihood at `logits`, averaged over `_RISKS`."""
        grid = np.arange(logits[0] - 2, np.log(30), MOST_POSITIVES**-0.5)
        with np.errstate(divide="ignore"):
            parts, _ = _relative(self._capped.over(grid).loglike)
        curves, tops = zip(
            *(_relative(self._weights @ np.log(parts @ r.masses(logits, grid).T)) for r in _RISKS),
            strict=True,
        )
        evidence = tops + np.log([curve @ np.gradient(logits) for curve in curves])
        # Without a bound on both sides, a stratum's integral would only measure the grid's length.
        evidence[:, ~bounded] = 0
        others = evidence.sum(axis=1, keepdims=True) - evidence
        weights, _ = _relative((_PRIOR[:, None] + self.sharing * others + tops).T)
        return np.log(sum(w[:, None] * curve for w, curve in zip(weights.T, curves, strict=True)))


def _relative(logs: Array) -> tuple[Array, Array]:
    """Return values as shares of their row's largest, and the log of that."""
    top = logs.max(axis=1)
    # The floor keeps products above zero, and out of the slow subnormal range.
    return np.exp(np.maximum(logs - top[:, None], -300)), top


def _peaks(x: Array, values: Array) -> tuple[Array, Array]:
    """Return the place and height of each row's maximum; at an end of `x`, its place is ∓inf."""
    best, height = values.argmax(axis=1), values.max(axis=1)
    place = np.where(best > 0, np.inf, -np.inf)
    inner = (best > 0) & (best < len(x) - 1)
    at = best[inner]
    # A parabola through the best point and its neighbours.
    left, right = x[at - 1] - x[at], x[at + 1] - x[at]
    rise = (values[inner, at - 1] - height[inner]) / left
    fall = (values[inner, at + 1] - height[inner]) / right
    bend = (fall - rise) / (right - left)
    move = (left - rise / bend) / 2
    place[inner] = x[at] + move
    height[inner] -= bend * move**2
    return place, height


def _last_within(x: Array, roots: Array, limits: Array) -> Array:
    """Return where each row of `roots`, which is nearly linear in `x`, last passes its limit."""
    last = len(x) - 1 - (roots <= limits[:, None])[:, ::-1].argmax(axis=1)
    inner, ends = last < len(x) - 1, np.full(len(roots), np.inf)
    at = last[inner]
    near, far = roots[inner, at], roots[inner, at + 1]
    ends[inner] = x[at] + (limits[inner] - near) / (far - near) * (x[at + 1] - x[at])
    return ends
