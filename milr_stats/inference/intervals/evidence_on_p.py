"""The interval and the test of an estimated p, from its profile likelihood.

Wald's fail here. As p grows the likelihood levels off, so the standard error explodes even where
the mean (p = 0) is plainly false, and at the bound there is none.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy import interpolate, stats

from milr_stats._records import Record
from milr_stats._support import Array
from milr_stats.fitting.fit import Fit
from milr_stats.fitting.solvers.newton import newton
from milr_stats.fitting.solvers.objective import Constraint
from milr_stats.inference.tests.refit import unit_rows
from milr_stats.likelihood.engine.derivatives import Level
from milr_stats.likelihood.engine.identification import invert_information
from milr_stats.likelihood.engine.threads import serial_blas

# With a smaller error in asinh(p) the profile is as good as a parabola, and refits can be spared.
_PRECISE = 0.1
# Places in asinh(p) on each side of zero, and in standard errors from the estimate.
_N_PLACES, _NEARBY = 7, (-3.0, -2.0, -1.0, 1.0, 2.0, 3.0)
# A fall in log-likelihood that no test would accept. The profile is not followed further.
_HOPELESS = 25.0
_TOL = 1e-7


@dataclass(frozen=True, eq=False)
class EvidenceOnP(Record):
    """The root of the likelihood ratio at rising `places` of asinh(p), of which one is zero."""

    places: Array
    roots: Array

    def row(self, alpha: float, df: float | None) -> list[float]:
        """Return the signed root and p-value of p = 0, and the ends of all that is not rejected."""
        reference = stats.norm() if df is None else stats.t(df)
        critical = reference.isf(alpha / 2)
        inside = np.flatnonzero(self.roots <= critical)
        signed = self.roots * np.sign(self.places - self.places[self.roots.argmin()])
        curve = interpolate.PchipInterpolator(self.places, signed, extrapolate=False)
        lower = -np.inf if inside[0] == 0 else curve.solve(-critical).min()
        upper = np.inf if inside[-1] == len(signed) - 1 else curve.solve(critical).max()
        root = -signed[self.places == 0][0]
        return [root, 2 * reference.sf(abs(root)), *np.sinh([lower, upper])]


@serial_blas()
def evidence_on_p(fit: Fit) -> EvidenceOnP | None:
    """Trace the profile, unless there is no estimated p or Wald's inference on it will do."""
    if (at := fit.parameters.position("p")) is None or (cov := fit.predictor.cov) is None:
        return None
    bound, error = fit.parameters.bounds[at], np.sqrt(cov[at, at])
    if error < _PRECISE and not fit.at_bound[at]:
        return None
    estimate = np.clip(fit.theta[at], -bound, bound)
    nearby = np.nan_to_num(estimate + error * np.array(_NEARBY))
    grid = bound * np.arange(-_N_PLACES, _N_PLACES + 1) / _N_PLACES
    places = np.unique([*grid, *nearby[np.abs(nearby) < bound], estimate])
    values = np.full(len(places), -np.inf)
    # The highest maximum at some p may continue the estimate, or the fit of the means.
    for origin, start in ((estimate, fit.theta), (0.0, fit.likelihood.null_start())):
        first = int(np.searchsorted(places, origin))
        for steps in (range(first, len(places)), range(first, -1, -1)):
            theta = start
            for step in steps:
                held = Constraint.of(unit_rows([at], len(theta)), places[[step]])
                found = newton(replace(fit.objective, constraint=held), theta, tol=_TOL)
                theta, values[step] = found.theta, np.fmax(values[step], found.value)
                if not found.value > fit.details.value - _HOPELESS:
                    break
    known = np.isfinite(values)
    heights = fit.likelihood.profiled(values[known])
    ratios = 2 * (heights.max() - heights) / _design_effect(fit, at, error**2)
    return EvidenceOnP(places[known], np.sqrt(ratios))


def _design_effect(fit: Fit, at: int, variance: float) -> float:
    """Return the factor by which robust errors inflate the variance of p (Rao and Scott 1981)."""
    if fit.details.cov_type == "nonrobust":
        return 1.0
    information = fit.likelihood.evaluate(fit.parameters.inside(fit.theta), Level.EXPECTED).expected
    effect = variance / invert_information(information)[at, at]
    return float(np.fmax(effect, 1))
