"""A parameter's whole profile likelihood, which gives its test and its interval at any level."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import interpolate

from milr_stats._records import Record
from milr_stats._support import Array
from milr_stats.fitting.fit import Fit
from milr_stats.fitting.solvers.objective import Constraint
from milr_stats.inference.intervals.estimand import critical_value, two_sided
from milr_stats.inference.intervals.profile import COSTLY, HURRIED, Profile
from milr_stats.inference.tests.maxima import for_ratio_tests
from milr_stats.inference.tests.reference_distribution import upper_tail
from milr_stats.inference.tests.refit import met_higher, refit, unit_rows
from milr_stats.inference.widening.roughness import searched_df
from milr_stats.likelihood.engine.threads import map_in_order, serial_blas

# The grid, in asinh of the parameter: its step, and how far it goes past an estimate with no bound.
_STEP, _OVERSHOOT = 0.6, 2.4
# Further places, in standard errors from the estimate, where those are shorter than a step.
_NEARBY = np.array([-3.0, -2.0, -1.0, 1.0, 2.0, 3.0])
# Normal scores. A profile is followed until any test would reject, or from zero until none would.
_REJECTED, _ACCEPTED = 4.5, 1.0
# Along a plateau the likelihood may still creep up by less than this.
_VISIBLE_GAIN = 1e-3


@dataclass(frozen=True, eq=False)
class SignedRoot(Record, tag="EvidenceOnP"):
    """The normal score of the ratio test at rising `places`, of which one is zero.

    The parameter there is `unit` × sinh(place). An end that is not rejected is open.
    """

    places: Array
    roots: Array
    unit: float = 1.0
    widened: bool = False

    @property
    def pvalue(self) -> float:
        """That of zero or, if `widened`, of any likelier value beyond it, as in the interval."""
        sides = self.places * np.sign(self.places[self.roots.argmin()])
        tested = sides <= 0 if self.widened else self.places == 0
        return float(two_sided(self.roots[tested].min(), None))

    def ends(self, alpha: float) -> Array:
        """Return the least and the greatest value that the test accepts."""
        critical, best = critical_value(alpha, None), self.roots.argmin()
        signed = self.roots * np.sign(self.places - self.places[best])
        curve = interpolate.PchipInterpolator(self.places, signed, extrapolate=False)
        lower = curve.solve(-critical).min() if signed[0] < -critical else -np.inf
        upper = curve.solve(critical).max() if signed[-1] > critical else np.inf
        return self.unit * np.sinh([lower, upper])


@serial_blas()
def trace(fit: Fit, at: int, widened: bool) -> SignedRoot:
    """Profile a parameter, by the ratio test that `lr_test` makes of it.

    The highest maximum at a place may continue the estimate or the best fit at zero, so both are
    followed.
    """
    fit, is_p = for_ratio_tests(fit), fit.parameters.transformed_by("sinh")[at]
    row = fit.parameters.gradient_in_theta(unit_rows([at], len(fit.theta)))[0]
    direction, estimate = row / (unit := np.linalg.norm(row)), fit.parameters.inside(fit.theta)
    zero = Constraint.of(direction[None], np.zeros(1))
    at_zero = refit(fit.objective, zero, [estimate], hurried=fit.ending.separated)
    df = 1 + widened * searched_df(fit.likelihood, estimate, direction[None], fit.ending.unbounded)
    tail, profiled = upper_tail(fit, zero, df, at_zero.theta), fit.likelihood.profiled
    # The solvers already see p through asinh.
    to_place, to_theta = (np.positive, np.positive) if is_p else (np.arcsinh, np.sinh)
    origin = to_place(direction @ estimate)
    places = _grid(fit, at, origin, to_place)
    # Where a fit has separated, quadrature would take minutes near its estimate.
    distant = fit.ending.separated and "mixed" in fit.traits

    def scores(values: Array | float, top: float = fit.mle.value) -> Array:
        pvalues = tail(2 * np.maximum(profiled(top) - profiled(values), 0))
        return critical_value(np.maximum(pvalues, 1e-300), None)

    def followed(start: Array) -> tuple[Profile, dict[float, float]]:
        profile = Profile.along(fit.objective, start, fit.mle.value, direction, None)
        profile, values = replace(profile, effort=COSTLY if distant else HURRIED), {}
        first = int(np.abs(places - to_place(profile.origin)).argmin())
        for side, ahead in ((1, places[first + 1 :]), (-1, places[:first][::-1])):
            for place in ahead:
                values[place] = value = profile.fit(to_theta(place)).value
                towards = side * (origin - place) > 0 and start is not estimate
                if scores(value) < _ACCEPTED if towards else not scores(value) < _REJECTED:
                    break
        return profile, values

    def curve() -> SignedRoot:
        best = pd.concat(map(pd.Series, found)).groupby(level=0).max()
        best = best[np.isfinite(best)]
        roots = scores(best.to_numpy(), best.max())
        return SignedRoot(best.index.to_numpy(), roots, float(unit), widened)

    starts = [at_zero.theta] if distant else [at_zero.theta, estimate]
    branches = list(map_in_order(followed, starts, fit.likelihood.is_one_long_block))
    found = [{origin: fit.mle.value}, {0.0: at_zero.value}, *(one for _, one in branches if one)]
    # The usual interval's ends become places too, which spares them the interpolation's error.
    for place in np.arcsinh(curve().ends(0.05) / unit):
        if np.isfinite(place):
            found += [{place: profile.fit(to_theta(place)).value} for profile, _ in branches]
    met = [at_zero, *(profile.highest for profile, _ in branches if profile.highest)]
    highest = max(met, key=lambda one: one.value)
    if (excess := highest.value - fit.mle.value) > _VISIBLE_GAIN:
        met_higher(fit, highest.theta, excess, "")
    return curve()


def _grid(fit: Fit, at: int, origin: float, to_place: np.ufunc) -> Array:
    """Return places that hold zero and the estimate, and end at any bound."""
    bound = to_place(fit.parameters.bounds[at])
    last = bound if np.isfinite(bound) else abs(origin) + _OVERSHOOT
    half = np.linspace(0, last, 1 + int(np.ceil(last / _STEP)))
    error = np.sqrt(abs(np.asarray(fit.predictor.cov)[at, at]))
    nearby = to_place(fit.theta[at] + error * _NEARBY) if fit.parameters.is_of_rule[at] else half
    places = np.concatenate([-half, half, nearby[np.abs(nearby - origin) < _STEP]])
    # The estimate takes the place of its nearest neighbours, and ends the side to which it ran.
    kept = (np.abs(places) <= last) & (np.abs(places - origin) > _STEP / 10)
    if at in fit.ending.unbounded:
        kept &= np.sign(origin) * places < abs(origin)
    return np.unique([*places[kept], 0.0, origin])
