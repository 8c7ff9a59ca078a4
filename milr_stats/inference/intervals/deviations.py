"""Tests and profile intervals under random intercepts, whose deviations may be zero."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import linalg, stats

from milr_stats.fitting.fit import Fit
from milr_stats.fitting.solvers.newton import newton
from milr_stats.fitting.solvers.objective import Constraint
from milr_stats.likelihood.engine.identification import invert_information
from milr_stats.likelihood.engine.threads import serial_blas

# Newton's last step is allowed for by its predicted gain, which is then wrong by about 1e-6.
_NEAR = 1e-4
# In the root of the likelihood ratio. One more Newton step follows, which squares this.
_CLOSE = 3e-3
# In the engine's logits: a deviation that is still not ruled out counts as having no bound. Classes
# get there sooner, since a cluster's chances are by then all 0 or 1, which no quadrature settles.
_HORIZON, _HORIZON_OF_CLASSES = 60.0, 10.0
_MOST_STEPS = 20
# Each climb starts close to its top, and the next goes on from where it stopped.
_CLIMB = 6
# A statistic below this is zero, but for the errors of the two maxima.
_NO_GAIN = 1e-6


@serial_blas()
def spread_interval(fit: Fit, position: int, alpha: float) -> list[float]:
    """Return the profile interval of the deviation at this position, as reported."""
    critical = float(stats.norm.isf(alpha / 2))
    ends = (_end(fit, position, critical, side) for side in (-1, 1))
    return [fit.parameters.size_of_logit * end for end in ends]


def _end(fit: Fit, at: int, critical: float, side: int) -> float:
    """Solve √(2 × fall of the profile) = `critical` by Newton's method, within a bracket."""
    theta, row = fit.theta, np.eye(len(fit.theta))[[at]]
    cov: Any = fit.predictor.cov
    sign, inside, outside = (-1 if theta[at] < 0 else 1), abs(theta[at]), None
    error = np.sqrt(cov[at, at]) if 0 < cov[at, at] < 1 + inside**2 else 1.0
    place, drift = max(inside + side * critical * error, 0), cov[at] / error**2 * (error != 1)
    horizon = max(_HORIZON_OF_CLASSES if fit.setup.family.categorical else _HORIZON, place)
    for _ in range(_MOST_STEPS):
        held = Constraint.of(row, np.array([sign * place]))
        start = theta + (sign * place - theta[at]) * np.nan_to_num(drift)
        found = newton(replace(fit.objective, constraint=held), start, _CLIMB, _NEAR)
        _, score, curvature, _ = found.point
        rest = held.free @ invert_information(held.free.T @ curvature @ held.free) @ held.free.T
        theta, drift = found.theta + rest @ score, row[0] - rest @ curvature[at]
        root = np.sqrt(max(2 * (fit.details.value - found.value) - score @ rest @ score, 0))
        if root <= critical and (place == 0 or place >= horizon):
            return 0.0 if place == 0 else np.inf
        inside, outside = (place, outside) if root <= critical else (inside, place)
        rise = -side * sign * (score @ drift)
        guess = place + side * (critical - root) * root / rise if rise > 0 else np.nan
        if abs(root - critical) < _CLOSE and guess >= 0:
            return float(guess)
        limit = outside if outside is not None else 0.0 if side < 0 else min(3 * place, horizon)
        between = min(inside, limit) < guess < max(inside, limit)
        place = guess if between else limit if outside is None else (inside + outside) / 2
    return float(place)


def ratio_pvalue(fit: Fit, statistic: float, constraint: Constraint) -> float:
    """Return the p-value of a likelihood ratio, allowing for edges and for few clusters."""
    predictor: Any = fit.predictor
    df, count = len(constraint.values), len(fit.parameters.of_unit)
    nearest = (constraint.values @ constraint.fixed)[-count:]
    pinned = np.abs(constraint.free[-count:]).sum(axis=1) < 1e-9
    if edges := int((pinned & (np.abs(nearest) < 1e-9)).sum()):
        # Half the time a deviation's estimate is zero, and adds nothing (Self and Liang 1987).
        free = np.arange(edges + 1)
        tails = np.nan_to_num(stats.chi2.sf(statistic, df - edges + free))
        return 1.0 if statistic < _NO_GAIN else float(stats.binom.pmf(free, edges, 0.5) @ tails)
    if not fit.details.use_t or linalg.norm(constraint.fixed[:, :-count]) < 1e-9:
        return float(stats.chi2.sf(statistic, df))
    # In a stratum of n, the ratio is n log(1 + W/n) in Wald's W, whose distribution is known.
    factor, freedom = predictor.strata.of_all(constraint.fixed)
    with np.errstate(over="ignore"):
        return float(stats.f.sf(freedom * np.expm1(statistic / factor / freedom) / df, df, freedom))
