"""Links of a probability, in logs. statsmodels' own clip it, which would bend the tails."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import log_ndtr, logit, ndtri

from milr_stats._support import Array
from milr_stats.likelihood.pooling.rule import softplus_excess

# Here 1 − P is exp(−7e10). Further out the logs below would be differences of huge numbers.
_GUMBEL_EDGE = 25.0


class Link(NamedTuple):
    """A distribution function F: log F, log(1 − F), log F′, the slope of log F′, and F⁻¹."""

    log_cdf: Callable[[Array], Array]
    log_sf: Callable[[Array], Array]
    log_pdf: Callable[[Array], Array]
    rate: Callable[[Array], Array]
    quantile: Callable[[Array], Array]

    def mirrored(self) -> Link:
        return Link(
            lambda t: self.log_sf(-t),
            lambda t: self.log_cdf(-t),
            lambda t: self.log_pdf(-t),
            lambda t: -self.rate(-t),
            lambda p: -self.quantile(1 - p),
        )

    def as_logit(self, t: Array) -> tuple[Array, Array, Array]:
        """Return logit F(t), with its first and second derivatives."""
        below, above, density = self.log_cdf(t), self.log_sf(t), self.log_pdf(t)
        falling, rising = np.exp(density - below), np.exp(density - above)
        slope = falling + rising
        return below - above, slope, slope * (self.rate(t) - falling + rising)


def _log_expit(t: Array) -> Array:
    return np.minimum(t, 0) - softplus_excess(t)


def _hazard(t: Array) -> Array:
    return np.exp(np.minimum(t, _GUMBEL_EDGE))


def _cloglog_cdf(t: Array) -> Array:
    # Below −30, F is exp(t) to machine precision.
    return np.where(t < -30, t, np.log(-np.expm1(-_hazard(np.maximum(t, -30)))))


_CLOGLOG = Link(
    _cloglog_cdf,
    lambda t: -_hazard(t),
    lambda t: np.minimum(t, _GUMBEL_EDGE) - _hazard(t),
    lambda t: 1 - _hazard(t),
    lambda p: np.log(-np.log1p(-p)),
)

LINKS = {
    "logit": Link(
        _log_expit,
        lambda t: _log_expit(-t),
        lambda t: _log_expit(t) + _log_expit(-t),
        lambda t: -np.tanh(t / 2),
        logit,
    ),
    "probit": Link(
        log_ndtr,
        lambda t: log_ndtr(-t),
        lambda t: -(t**2 + float(np.log(2 * np.pi))) / 2,
        np.negative,
        ndtri,
    ),
    "cloglog": _CLOGLOG,
    "loglog": _CLOGLOG.mirrored(),
    "cauchy": Link(
        lambda t: np.log(np.arctan2(1, -t) / np.pi),
        lambda t: np.log(np.arctan2(1, t) / np.pi),
        lambda t: -np.log(np.pi * (1 + t**2)),
        lambda t: -2 * t / (1 + t**2),
        lambda p: np.tan(np.pi * (p - 0.5)),
    ),
}
