"""Intervals that invert the likelihood-ratio test or the score test."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import optimize, stats

from milr_stats._support import Array, generator
from milr_stats.engine.identification import invert_information
from milr_stats.engine.threads import serial_blas
from milr_stats.fitting.fit import Fit
from milr_stats.inference.hypotheses import score_statistic
from milr_stats.inference.refit import BEATEN, unit_rows, warn_of_local_optimum
from milr_stats.solvers.newton import Estimate, newton
from milr_stats.solvers.objective import Constraint, Objective
from milr_stats.solvers.search import find_maximum

# Distances are in theta, whose unit moves an influential instance's logit by one.
_FIRST_STEP, _HORIZON, _GROWTH = 2.0, 60.0, 1.5
_MOST_BRANCHES = 4
_TOL = 1e-13


@serial_blas()
def inverted_intervals(fit: Fit, method: str, alpha: float, positions: Sequence[int]) -> Array:
    """Return these parameters' ends on the linear scale, shape (n, 2); an open end is infinite."""
    objective = Objective(fit.likelihood) if method == "score" else fit.objective
    centre = newton(objective, fit.theta)
    critical = float(stats.norm.isf(alpha / 2))
    rows = fit.parameters.gradient_in_theta(unit_rows(positions, len(fit.theta)))
    ends, highest = [], -np.inf
    for row in rows:
        length = np.linalg.norm(row)
        traces = [_Trace(objective, centre, side * row / length, method) for side in (-1, 1)]
        ends.append([-length * traces[0].end(critical), length * traces[1].end(critical)])
        highest = max(highest, *(trace.highest for trace in traces))
    if highest > centre.value + BEATEN and objective.firth == fit.objective.firth:
        warn_of_local_optimum(highest - centre.value, "These intervals surround the lower maximum.")
    return np.array(ends)


class _Trace:
    """Restricted fits as `direction` @ theta rises from the estimate.

    The restricted likelihood can have several maxima. Each one that is met is followed as a
    branch, and the highest counts.
    """

    def __init__(
        self, objective: Objective, centre: Estimate, direction: Array, method: str
    ) -> None:
        self.objective, self.centre, self.method = objective, centre, method
        self.constraint = Constraint.of(direction[None], np.zeros(1))
        self.sign = float(self.constraint.fixed[0] @ direction)
        self.origin = float(direction @ centre.theta)
        spread = invert_information(centre.point.expected) @ direction
        self.se = float(np.sqrt(direction @ spread))
        regular = centre.converged and np.abs(spread).max() < 100 * self.se**2
        self.drift = spread / self.se**2 if regular else direction
        self.branches = [{self.origin: centre.theta}]
        self.highest = -np.inf

    def _at(self, place: float) -> Objective:
        constraint = replace(self.constraint, values=np.array([self.sign * place]))
        return replace(self.objective, constraint=constraint)

    def _fit(self, place: float) -> Estimate:
        fits = []
        for branch in self.branches:
            nearest = min(branch, key=lambda known: abs(known - place))
            start = branch[nearest] + (place - nearest) * self.drift
            fits.append(newton(self._at(place), start, tol=_TOL))
            if np.isfinite(fits[-1].value):
                branch[place] = fits[-1].theta
        return max(fits, key=lambda fit: fit.value)

    def _root_statistic(self, place: float) -> float:
        if place == self.origin:
            return 0.0
        fit = self._fit(place)
        self.highest = max(self.highest, fit.value)
        if self.method == "score":
            return float(np.sqrt(score_statistic(fit)))
        top, here = self.objective.likelihood.profiled(np.array([self.centre.value, fit.value]))
        return float(np.sqrt(np.clip(2 * (top - here), 0, 1e12)))

    def _crossing(self, critical: float) -> float:
        wald = critical * self.se
        horizon = _HORIZON + 2 * abs(self.origin) + (10 * wald if self.centre.converged else 0)
        inside, distance = self.origin, min(wald, _FIRST_STEP)
        while distance < horizon:
            place = self.origin + distance
            if self._root_statistic(place) > critical:
                tol = 1e-8 * min(self.se, 1)
                return optimize.brentq(
                    lambda at: self._root_statistic(at) - critical, inside, place, xtol=tol
                )
            inside, distance = place, _GROWTH * distance
        return np.inf

    def end(self, critical: float) -> float:
        """Return the first place at which the test rejects."""
        for _ in range(_MOST_BRANCHES):
            place = self._crossing(critical)
            if np.isinf(place):
                break
            followed = self._fit(place)
            rival = find_maximum(self._at(place), generator(None), starts=[followed.theta])
            if rival.value <= followed.value + BEATEN:
                break
            self.branches.append({place: rival.theta})
        return place
