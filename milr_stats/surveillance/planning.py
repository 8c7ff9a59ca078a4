"""How many pools a survey needs, judged by the intervals that `pooled_prevalence` would give."""

from __future__ import annotations

import numbers
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import optimize, stats
from statsmodels.tools.sm_exceptions import ValueWarning

from milr_stats._support import Array, check_level, generator, listing, warn
from milr_stats.frames.bags.layout import Layout
from milr_stats.surveillance.clustered import ClusteredStrata
from milr_stats.surveillance.estimates import estimate
from milr_stats.surveillance.tallies import Tallies

_ESTIMATOR, _METHOD = "firth", "skew-score"
_MOST_POOLS, _MOST_CLUSTERS = 10**7, 2000
_LARGEST_SIZE, _LARGEST_SD = 10**6, 2.5
# Surveys are simulated until they hold this many clusters, within these limits.
_SIMULATED_CLUSTERS, _SURVEYS = 400_000, (2000, 4000)
# With this many positive pools, a cluster's own prevalence is known, and only more clusters help.
_AMPLE_POSITIVES = 200


def plan_pools(
    prevalence: float,
    size: Any,
    *,
    pools: int | None = None,
    power: float | None = None,
    null: float = 0,
    sensitivity: float = 1,
    specificity: float = 1,
    alpha: float = 0.05,
    clusters: int | None = None,
    sd: float = 0,
) -> pd.DataFrame:
    """Find the number of pools that gives a power, or the power of a number of pools.

    Power is the chance that the default interval of `pooled_prevalence` lies above `null`.

    Parameters
    ----------
    prevalence : float
        The true prevalence to plan for; with `clusters`, their mean.
    size : int or list of int
        The numbers of individuals in a pool to compare.
    pools : int, optional
        The number of pools, over all clusters. Give either this or `power`.
    power : float, optional
        The power to reach, such as 0.8.
    null : float, default 0
        The prevalence to be shown exceeded. At 0, power is the chance of detecting the infection.
    sensitivity, specificity : float, default 1
        Those of the assay on a pool.
    alpha : float, default 0.05
        The interval has level 1 − `alpha`, so it lies above a true `null` about `alpha` / 2 of the
        time.
    clusters : int, optional
        The number of traps, villages or herds, for an analysis with ``cluster=``. They share the
        pools evenly, and `power` is met with the same number at each.
    sd : float, default 0
        The standard deviation of the clusters' log risk, which is taken as normal.

    Returns
    -------
    DataFrame
        A row for each size: ``pools``, ``individuals``, ``power``, the expected ``ci_width``, and
        ``tests_per_person`` if the members of positive pools are retested singly. A size that
        cannot reach `power` has a warning and blanks; if none can, that is an error.

    Notes
    -----
    Without clusters the figures are exact. With them they come from 2,000 to 4,000 simulated
    surveys, with a fixed seed, and the power is good to about ± 0.02.

    Examples
    --------
    >>> plan_pools(0.001, [10, 50], power=0.95)["pools"].tolist()
    [300, 60]
    """
    check_level(alpha)
    sizes = [_whole("size", one, 1, _LARGEST_SIZE) for one in np.ravel(size).tolist() or [size]]
    _check_number("prevalence", prevalence, lambda p: 1e-9 <= p <= 0.99, "from 1e-9 to 0.99")
    _check_number("null", null, lambda p: 0 <= p < 1, "from 0 to below 1")
    for name, value in (("sensitivity", sensitivity), ("specificity", specificity)):
        _check_number(name, value, lambda p: 0 < p <= 1, "above 0 and at most 1")
    if sensitivity + specificity <= 1 + 1e-12:
        raise ValueError("sensitivity + specificity must exceed 1, or the assay tells nothing.")
    _check_number("sd", sd, lambda s: 0 <= s <= _LARGEST_SD, f"from 0 to {_LARGEST_SD}")
    if clusters is not None:
        clusters = _whole("clusters", clusters, 2, _MOST_CLUSTERS)
    elif sd:
        raise ValueError("sd is the spread between clusters. Give their number too, as clusters=.")
    if (pools is None) == (power is None):
        raise ValueError("Give either pools= or power=, and the other is found.")
    if power is None:
        pools = _whole("pools", pools, clusters or 1, _MOST_POOLS)
    else:
        _check_number("power", power, lambda p: 0 < p < 1, "between 0 and 1")
        if prevalence <= null:
            raise ValueError(
                f"A power of {power:g} cannot be reached: prevalence must be above null={null:g}."
            )

    rows = {}
    for one in sizes:
        given = prevalence, one, sensitivity, specificity, null, alpha
        survey = _Survey(*given) if clusters is None else _ClusteredSurvey(*given, clusters, sd)
        n = pools if power is None else survey.pools_for(power)
        found = [np.nan] * 4 if n is None else [n, n * one, *survey.power_and_width(n)]
        rows[one] = [*found, 1 / one + survey.positive_share() * (one > 1)]
    columns = ["pools", "individuals", "power", "ci_width", "tests_per_person"]
    table = pd.DataFrame.from_dict(rows, "index", columns=columns).rename_axis("size")
    if len(short := table.index[table["pools"].isna()]):
        remedy = "Try more clusters" if clusters else f"The limit is {_MOST_POOLS:,} pools"
        message = (
            f"A power of {power:g} cannot be reached with pools of {listing(short)}. {remedy}. "
            "Smaller pools may help, as one that is nearly always positive tells little."
        )
        if len(short) == len(table):
            raise ValueError(message)
        warn(message, ValueWarning)
    return table


def _check_number(name: str, value: Any, holds: Any, words: str) -> None:
    if not isinstance(value, numbers.Real) or not holds(value):
        raise ValueError(f"{name} must be a number {words}, not {value!r}.")


def _whole(name: str, value: Any, least: int, most: int) -> int:
    """Take floats too, as a row of a plan holds its pools as one."""
    words = f"that is whole, at least {least:,} and at most {most:,}"
    _check_number(name, value, lambda n: least <= n <= most and n % 1 == 0, words)
    return int(value)


@dataclass(frozen=True)
class _Survey:
    """Independent pools of one size, whose number of positives is binomial."""

    prevalence: float
    size: int
    sensitivity: float
    specificity: float
    null: float
    alpha: float

    def _reads_positive(self, rate: Any) -> Any:
        span = self.sensitivity + self.specificity - 1
        return 1 - self.specificity - span * np.expm1(-self.size * rate)

    def _tallies(self, positives: Array, pools: Any) -> Tallies:
        """Return a stratum for each number of positives."""
        ones = np.ones(len(positives), dtype=np.intp)
        kinds = np.array([[self.size], [self.sensitivity], [self.specificity]], dtype=float)
        return Tallies(Layout(ones), 1.0 * positives, 1.0 * (pools - positives), 0 * ones, kinds)

    def _plain(self, positives: Array, pools: Any) -> Array:
        return estimate(self._tallies(positives, pools), _ESTIMATOR, _METHOD, self.alpha)

    def positive_share(self) -> float:
        return self._reads_positive(-np.log1p(-self.prevalence))

    def power_and_width(self, pools: int) -> tuple[float, float]:
        counts = stats.binom(pools, self.positive_share())
        positives = np.arange(counts.ppf(1e-12), counts.isf(1e-12) + 1)
        _, lower, upper = self._plain(positives, pools).T
        chances = counts.pmf(positives)
        return min(chances @ (lower > self.null), 1), chances @ (upper - lower)

    def pools_for(self, power: float) -> int | None:
        def first(candidates: Array) -> int | None:
            pools = np.unique(np.ceil(candidates))
            # The power is reached if the count that is met with that chance clears the null.
            counts = stats.binom.isf(power, pools, self.positive_share())
            lower = self._plain(counts, pools)[:, 1]
            return next(map(int, pools[lower > self.null]), None)

        # Power rises in a sawtooth, so bisection could pass over the first tooth to reach it.
        found = first(np.geomspace(1, _MOST_POOLS, 200))
        found = found and first(np.linspace(found / 2, found, 2000))
        return found and first(np.arange(max(found - 3000, found // 2, 1), found + 1))


@dataclass(frozen=True)
class _ClusteredSurvey(_Survey):
    """Pools at clusters with log-normal risks. Each simulated survey is a stratum on its own."""

    clusters: int
    sd: float

    @cached_property
    def _chances(self) -> Array:
        """For each survey and cluster, the chance of a positive pool.

        Every number of pools meets the same risks, which are evenly spaced quantiles, shuffled.
        """
        surveys = int(np.clip(_SIMULATED_CLUSTERS // self.clusters, *_SURVEYS))
        n_risks = surveys * self.clusters
        factors = np.exp(self.sd * stats.norm.ppf((np.arange(n_risks) + 0.5) / n_risks))
        nodes, weights = np.polynomial.hermite_e.hermegauss(100)

        def excess(log_rate: float) -> float:
            risks = -np.expm1(-np.exp(log_rate + self.sd * nodes))
            return np.average(risks, weights=weights) - self.prevalence

        rates = np.exp(optimize.brentq(excess, -40, 20)) * generator(None).permutation(factors)
        return self._reads_positive(rates).reshape(surveys, self.clusters)

    def positive_share(self) -> float:
        return float(self._chances.mean())

    def power_and_width(self, pools: int) -> tuple[float, float]:
        each, spare = divmod(pools, self.clusters)
        extra = np.arange(self.clusters) < spare
        positives = generator(1).binomial(each + extra, self._chances)
        # A survey's clusters with the same counts share a row.
        codes = np.sort(2 * positives + extra, axis=1)
        is_first = np.diff(codes, axis=1, prepend=-1) > 0
        repeats = np.diff(np.flatnonzero(is_first), append=codes.size)
        rows = self._tallies(codes[is_first] // 2, each + codes[is_first] % 2)
        clusters = ClusteredStrata(Layout(is_first.sum(axis=1), repeats), rows)
        totals, survey = np.unique(positives.sum(axis=1), return_inverse=True)
        plain = self._plain(totals, pools)[survey]
        found = clusters.estimate(plain, _ESTIMATOR, self.alpha).estimates
        return (found[:, 1] > self.null).mean(), (found[:, 2] - found[:, 1]).mean()

    def pools_for(self, power: float) -> int | None:
        def enough(each: int) -> bool:
            return self.power_and_width(each * self.clusters)[0] >= power

        most = min(_AMPLE_POSITIVES / self.positive_share(), _MOST_POOLS // self.clusters)
        short, ample = 0, 1
        while not enough(ample):
            if ample >= int(most):
                return None
            short, ample = ample, min(4 * ample, int(most))
        # The simulation cannot tell closer numbers apart.
        while ample - short > max(1, ample / 50):
            middle = (short + ample) // 2
            short, ample = (short, middle) if enough(middle) else (middle, ample)
        return ample * self.clusters
