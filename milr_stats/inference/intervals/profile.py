"""Intervals that invert the likelihood-ratio test or the score test."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import optimize, stats

from milr_stats._support import Array, generator
from milr_stats.fitting.fit import Fit
from milr_stats.fitting.solvers.newton import MAXITER, Estimate, newton
from milr_stats.fitting.solvers.objective import Constraint, Objective
from milr_stats.fitting.solvers.search import find_maximum
from milr_stats.inference.tests.maxima import near_rivals
from milr_stats.inference.tests.ratio import score_statistic
from milr_stats.inference.tests.refit import BEATEN, unit_rows, warn_of_local_optimum
from milr_stats.likelihood.engine.derivatives import Level
from milr_stats.likelihood.engine.identification import invert_information
from milr_stats.likelihood.engine.threads import serial_blas

# Distances are in theta, whose unit moves an influential instance's logit by one.
_FIRST_STEP, _HORIZON, _GROWTH = 2.0, 60.0, 1.5
_MOST_BRANCHES = 4
# A secant over less than this is mostly the solver's error.
_SHORTEST_SECANT = 0.1
# The score test is tried at up to this many places between the estimate and zero, and out to this
# many standard errors past the estimate and its mirror image.
_SCANNED, _SCANNED_ERRORS = 12, 6
_TOL = 1e-13
# A hurried trace has this many of Newton's steps, a third of them for each search. Climbs to
# infinity use every iteration that they are given, and gain next to nothing in the later ones.
_HURRIED_STEPS, _HURRIED_MAXITER, _HURRIED_TOL = 600, 25, 1e-6


@serial_blas()
def closed_end(fit: Fit, alpha: float, position: int) -> Array:
    """Return a runaway's profile interval on the linear scale, shape (2,), with little work.

    The side to which it ran is open. So is the other, unless a few climbs settle it.
    """
    row = fit.parameters.gradient_in_theta(unit_rows([position], len(fit.theta)))[0]
    side, length = -1 if row @ fit.theta > 0 else 1, np.linalg.norm(row)
    centre = Estimate(fit.theta, fit.objective.evaluate(fit.theta, Level.EXPECTED), False, 0)
    trace = _Trace(fit.objective, centre, side * row / length, "profile", hurried=True)
    critical = float(stats.norm.isf(alpha / 2))
    trace.visit(near_rivals(fit, critical**2 / 2))
    try:
        end = trace.end(critical)
    except _OutOfStepsError:
        end = np.inf
    return np.sort([-side * np.inf, side * length * end])


class _OutOfStepsError(Exception):
    """A hurried trace has taken all its steps."""


@serial_blas()
def inverted_intervals(fit: Fit, method: str, alpha: float, positions: Sequence[int]) -> Array:
    """Return these parameters' ends on the linear scale, shape (n, 2); an open end is infinite."""
    objective = Objective(fit.likelihood, []) if method == "score" else fit.objective
    centre = newton(objective, fit.theta)
    critical = float(stats.norm.isf(alpha / 2))
    rows = fit.parameters.gradient_in_theta(unit_rows(positions, len(fit.theta)))
    ends, highest = [], -np.inf
    for row in rows:
        length = np.linalg.norm(row)
        traces = [_Trace(objective, centre, side * row / length, method) for side in (-1, 1)]
        for trace in traces if method == "profile" else ():
            trace.visit(near_rivals(fit, critical**2 / 2))
        ends.append([-length * traces[0].end(critical), length * traces[1].end(critical)])
        highest = max(highest, *(trace.highest for trace in traces))
    if highest > centre.value + BEATEN and objective.terms == fit.objective.terms:
        warn_of_local_optimum(highest - centre.value, "These intervals surround the lower maximum.")
    return np.array(ends)


class _Trace:
    """Restricted fits as `direction` @ theta rises from the estimate.

    The restricted likelihood can have several maxima. Each one that is met is followed as a
    branch, and the highest counts.
    """

    def __init__(
        self,
        objective: Objective,
        centre: Estimate,
        direction: Array,
        method: str,
        hurried: bool = False,
    ) -> None:
        self.steps_left = _HURRIED_STEPS if hurried else np.inf
        self.maxiter, self.tol = (_HURRIED_MAXITER, _HURRIED_TOL) if hurried else (MAXITER, _TOL)
        self.objective, self.centre, self.method = objective, centre, method
        self.constraint = Constraint.of(direction[None], np.zeros(1))
        self.sign = float(self.constraint.fixed[0] @ direction)
        self.origin = float(direction @ centre.theta)
        spread = invert_information(centre.point.expected) @ direction
        self.se = float(np.sqrt(direction @ spread))
        regular = centre.converged and np.abs(spread).max() < 100 * self.se**2
        self.drift = spread / self.se**2 if regular else direction
        self.branches = [{self.origin: centre.theta}]
        self.landmarks: list[float] = []
        self.highest = -np.inf

    def visit(self, maxima: Array) -> None:
        """Follow the branches through these other maxima too, if they lie ahead."""
        for theta in maxima:
            if (place := self.sign * float(self.constraint.fixed[0] @ theta)) > self.origin:
                self.branches.append({place: theta})
                self.landmarks.append(place)

    def _at(self, place: float) -> Objective:
        constraint = replace(self.constraint, values=np.array([self.sign * place]))
        return replace(self.objective, constraint=constraint)

    def _start(self, branch: dict[float, Array], place: float) -> Array:
        """Extend a branch from the inner side, where it is known not to have been lost.

        The information's drift serves near the estimate. On a ridge that runs to infinity only the
        branch's own secant does, and a start off the ridge can end on a lower plateau.
        """
        inner = [known for known in branch if known <= place] or list(branch)
        nearest = min(inner, key=lambda known: abs(known - place))
        start = branch[nearest] + (place - nearest) * self.drift
        if not (earlier := [known for known in inner if known < nearest - _SHORTEST_SECANT]):
            return start
        secant = (branch[nearest] - branch[max(earlier)]) / (nearest - max(earlier))
        starts = [start, branch[nearest] + (place - nearest) * secant]
        return starts[self.objective.likelihood.values(np.array(starts)).argmax()]

    def _fit(self, place: float) -> Estimate:
        fits = []
        for branch in self.branches:
            if self.steps_left < 0:
                raise _OutOfStepsError
            fits.append(newton(self._at(place), self._start(branch, place), self.maxiter, self.tol))
            self.steps_left -= 1 + fits[-1].iterations
            if np.isfinite(fits[-1].value):
                branch[place] = fits[-1].theta
        return max(fits, key=lambda fit: fit.value)

    def _branched(self, place: float) -> bool:
        """Search for a higher maximum at a place, and follow it too if there is one."""
        followed = self._fit(place)
        rival = find_maximum(
            self._at(place), generator(None), starts=[followed.theta], maxiter=self.maxiter
        )
        self.steps_left -= _HURRIED_STEPS / 3
        if higher := rival.value > followed.value + max(BEATEN, 100 * self.tol):
            self.branches.append({place: rival.theta})
        return higher

    def _root_statistic(self, place: float) -> float:
        if place == self.origin:
            return 0.0
        fit = self._fit(place)
        self.highest = max(self.highest, fit.value)
        if self.method == "score":
            return float(np.sqrt(score_statistic(fit)))
        top, here = self.objective.likelihood.profiled(np.array([self.centre.value, fit.value]))
        return float(np.sqrt(np.clip(2 * (top - here), 0, 1e12)))

    def _crossing(self, critical: float, start: float) -> float:
        """Return the first place past `start`, which is accepted, at which the test rejects."""
        wald = critical * self.se
        horizon = _HORIZON + 2 * abs(self.origin) + (10 * wald if self.centre.converged else 0)
        step = min(wald, _FIRST_STEP) if start == self.origin else self._stride
        inside, distance = start, step
        if self._root_statistic(start) > critical:
            return start
        while distance < horizon:
            place = start + distance
            if self._root_statistic(place) > critical:
                return self._root(critical, inside, place)
            inside, distance = place, _GROWTH * distance
        return np.inf

    def _root(self, critical: float, inside: float, outside: float) -> float:
        # The ends' signs are known. A second fit there might land on another maximum.
        known = {inside: -critical, outside: critical}
        return optimize.brentq(
            lambda at: known.get(at) or self._root_statistic(at) - critical,
            inside,
            outside,
            xtol=max(1e-8, 10 * self.tol) * min(self.se, 1),
        )

    def _end_of_piece(self, critical: float, start: float) -> float:
        for _ in range(_MOST_BRANCHES):
            place = self._crossing(critical, start)
            if np.isinf(place) or not self._branched(place):
                break
        return place

    @property
    def _stride(self) -> float:
        return max(min(self.se, _FIRST_STEP) / 2, abs(self.origin) / _SCANNED)

    def end(self, critical: float) -> float:
        """Return the last place that the test accepts.

        Where the likelihood is not concave, those places may lie in several pieces. The score test
        has so little power that it mostly has one around zero, and the likelihood ratio has one
        around each maximum that comes close to the highest.
        """
        place = self._end_of_piece(critical, self.origin)
        if np.isinf(place) or self.objective.likelihood.is_concave:
            return place
        for further in self._further_places(place, critical):
            if further > place and self._accepts(further, critical):
                return self._end_of_piece(critical, further)
        return place

    def _further_places(self, place: float, critical: float) -> list[float]:
        """Return where another piece may lie, from the outside in."""
        if self.method != "score":
            return sorted(self.landmarks, reverse=True)
        # As far as the estimate's mirror image, on a grid that holds zero.
        last = abs(self.origin) + _SCANNED_ERRORS * min(self.se, _FIRST_STEP)
        grid = self._stride * np.arange(place // self._stride + 1, last // self._stride + 1)
        accepted = [at for at in grid.tolist() if self._root_statistic(at) <= critical]
        return sorted({0.0, *accepted}, reverse=True)

    def _accepts(self, place: float, critical: float) -> bool:
        self._branched(place)
        return self._root_statistic(place) <= critical
