"""The profile likelihood of any quantity: the highest maximum with that quantity held in place."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy import linalg

from milr_stats._support import Array, generator
from milr_stats.fitting.solvers.newton import MAXITER, Estimate, newton
from milr_stats.fitting.solvers.objective import Constraint, Objective
from milr_stats.fitting.solvers.search import find_maximum
from milr_stats.inference.tests.refit import BEATEN, HURRIED_MAXITER, score_statistic
from milr_stats.likelihood.engine.likelihood import Likelihood, Point
from milr_stats.likelihood.penalties.term import PenaltyTerm

#: Takes `theta` to a smooth quantity and its gradient.
Quantity: TypeAlias = Callable[[Array], tuple[float, Array]]

# Distances are in theta, whose unit moves an influential instance's logit by one.
_FIRST_STEP, _HORIZON = 2.0, 60.0
_MOST_BRANCHES, _MOST_PLACES = 4, 100
# A secant over less than this is mostly the solver's error.
_SHORTEST_SECANT = 0.1
# The score test is tried at up to this many places between the estimate and zero, and out to this
# many standard errors past the estimate and its mirror image.
_SCANNED, _SCANNED_ERRORS = 12, 6
# Of the pull on a quantity that is not linear. It need not hold it exactly: wherever the climb
# ends is a point of the profile.
_PULL = 100.0


class Effort(NamedTuple):
    """How hard to work: each climb's `maxiter` and `tol`, and how `close` a root must come.

    With `searches`, each end is checked for a higher maximum.
    """

    maxiter: int
    tol: float
    close: float
    searches: bool = False
    growth: float = 1.5


EXACT = Effort(MAXITER, 1e-13, 1e-8, searches=True)
#: For a likelihood with one peak.
SMOOTH = Effort(MAXITER, 1e-11, 1e-6)
#: For a curve that is interpolated.
HURRIED = Effort(HURRIED_MAXITER, 1e-4, 1e-3)
#: For quadrature. One more secant step follows the last root, which about squares its error.
COSTLY = Effort(6, 2e-5, 3e-3, growth=3)


@dataclass(frozen=True, eq=False)
class _Pull(PenaltyTerm):
    """−½ `_PULL` (quantity − place)², with Gauss and Newton's curvature."""

    quantity: Quantity
    place: float

    def added_to(self, point: Point, likelihood: Likelihood, theta: Array) -> Point:
        value, gradient = self.quantity(theta)
        gap, bend = value - self.place, _PULL * np.outer(gradient, gradient)
        return Point(
            point.value - _PULL * gap**2 / 2,
            None if point.score is None else point.score - _PULL * gap * gradient,
            *(None if matrix is None else matrix + bend for matrix in point[2:]),
        )


@dataclass(eq=False)
class Profile:
    """Fits with a quantity `held` at one place after another, away from its `origin`.

    Such a fit can have several maxima. Each one that is met is followed as a branch, which maps
    places to `theta`, and the highest counts. `top` is the fit's own maximum, `error` about the
    quantity's, and `drift` how `theta` moves with it. An end at one of the `limits` is open.
    """

    held: Callable[[float], Objective]
    origin: float
    top: float
    branches: list[dict[float, Array]]
    effort: Effort = EXACT
    error: float = 1.0
    drift: Array | float = 0.0
    limits: tuple[float, float] = (-np.inf, np.inf)
    by_score: bool = False
    #: If `held` only pulls a quantity towards a place, that quantity.
    pulled: Quantity | None = None
    #: The highest of the fits so far.
    highest: Estimate | None = field(default=None, init=False)

    @classmethod
    def along(
        cls, objective: Objective, theta: Array, top: float, direction: Array, cov: Array | None
    ) -> Profile:
        """Profile `direction` @ theta, a unit vector. `cov` guides the first steps, if it can."""
        constraint = Constraint.of(direction[None], np.zeros(1))
        sign, origin = float(constraint.fixed[0] @ direction), float(direction @ theta)

        def held(place: float) -> Objective:
            return replace(
                objective, constraint=replace(constraint, values=np.array([sign * place]))
            )

        profile = cls(held, origin, top, [{origin: theta}], drift=direction)
        if cov is not None and (variance := direction @ cov @ direction) > 0:
            profile.error = float(np.sqrt(variance))
            if np.abs(cov @ direction).max() < 100 * variance:
                profile.drift = cov @ direction / variance
        return profile

    @classmethod
    def of(
        cls, objective: Objective, starts: list[Array], top: float, quantity: Quantity
    ) -> Profile:
        """Profile any quantity, from the estimate and any other `starts`."""

        def held(place: float) -> Objective:
            return replace(objective, terms=[*objective.terms, _Pull(quantity, place)])

        (origin, gradient), likelihood = quantity(starts[0]), objective.likelihood
        # The change that moves the quantity's own rows, and the others least.
        inverse = [linalg.pinvh(likelihood.gram)] * likelihood.n_logits
        extras = np.zeros((len(likelihood.parameters.extras),) * 2)
        drift = linalg.block_diag(*inverse, extras) @ gradient
        drift = drift / max(drift @ gradient, 1e-300)
        branches = [{quantity(start)[0]: start} for start in starts]
        return cls(held, origin, top, branches, SMOOTH, drift=drift, pulled=quantity)

    def visit(self, places: Iterable[float], maxima: Iterable[Array]) -> None:
        """Follow the branches through these other maxima too."""
        self.branches += [{float(at): theta} for at, theta in zip(places, maxima, strict=True)]

    def fit(self, place: float) -> Estimate:
        """Return the highest maximum that the branches lead to at a place."""
        objective, ahead = self.held(place), place - self.origin
        fits: list[Estimate] = []
        for branch in self.branches:
            # Another maximum says nothing of the places on the estimate's other side.
            if fits and self.pulled is None and (next(iter(branch)) - self.origin) * ahead < 0:
                continue
            start = self._start(objective, branch, place)
            fits.append(newton(objective, start, self.effort.maxiter, self.effort.tol))
            if np.isfinite(fits[-1].value):
                branch[place] = fits[-1].theta
        best = max(fits, key=lambda found: np.nan_to_num(found.value, nan=-np.inf))
        if self.highest is None or best.value > self.highest.value:
            self.highest = best
        return best

    def _start(self, objective: Objective, branch: dict[float, Array], place: float) -> Array:
        """Extend a branch from the side of its first place, where it has not been lost.

        The drift serves near the estimate. On a ridge that runs to infinity only the branch's own
        secant does, and a start off the ridge can end on a lower plateau.
        """
        first = next(iter(branch))
        behind = [known for known in branch if min(first, place) <= known <= max(first, place)]
        nearest, *others = sorted(behind, key=lambda known: abs(known - place))
        start = branch[nearest] + (place - nearest) * self.drift
        earlier = next((at for at in others if abs(at - nearest) > _SHORTEST_SECANT), None)
        if earlier is None:
            return start
        secant = (branch[nearest] - branch[earlier]) / (nearest - earlier)
        starts = [start, branch[nearest] + (place - nearest) * secant]
        return starts[objective.likelihood.values(np.array(starts)).argmax()]

    def root(self, place: float) -> float:
        """Return the root of the test statistic at a place."""
        return self._root(place)[0]

    def _root(self, place: float) -> tuple[float, float]:
        """Return that root, and how far the quantity is off the place."""
        if place == self.origin:
            return 0.0, 0.0
        found = self.fit(place)
        if self.by_score:
            return float(np.sqrt(score_statistic(found))), 0.0
        gap = 0.0 if self.pulled is None else self.pulled(found.theta)[0] - place
        value = found.value + _PULL * gap**2 / 2
        top, here = self.held(place).likelihood.profiled(np.array([self.top, value]))
        return float(np.sqrt(np.clip(np.nan_to_num(2 * (top - here), nan=1e12), 0, 1e12))), gap

    def crossing(self, critical: float, inside: float, first: float, limit: float) -> float:
        """Return where the test begins to reject, past `inside`; infinite if not by `limit`.

        The search tries `first`, and then takes secant steps that neither leap nor leave what it
        has bracketed.
        """
        side, start, outside = np.sign(limit - inside), inside, None
        last, width = (inside, self.root(inside)), np.inf
        if last[1] > critical:
            return inside
        place = side * min(side * first, side * limit)
        for turn in range(_MOST_PLACES):
            root, gap = self._root(place)
            if root <= critical and place == limit:
                return side * np.inf
            inside, outside = (place, outside) if root <= critical else (inside, place)
            rise = (root - last[1]) / (place - last[0])
            guess = place + (critical - root) / rise if side * rise > 0 else np.nan
            far = start + self.effort.growth * (place - start) if outside is None else outside
            far = side * min(side * far, side * limit)
            between = side * inside <= side * guess <= side * far
            if abs(root - critical) < self.effort.close or abs(far - inside) < 1e-9 * self.error:
                return float((guess if between else place) + gap)
            if outside is not None and turn % 3 == 0:
                # Secant steps crawl where the profile bends sharply, or jumps.
                between, width = between and abs(far - inside) < width / 2, abs(far - inside)
            last = place, root
            place = guess if between else far if outside is None else (inside + far) / 2
        return float(last[0])

    def ends(self, critical: float) -> Array:
        """Return the least and the greatest place that the test accepts."""
        return np.array([self.end(critical, side) for side in (-1, 1)])

    def end(self, critical: float, side: int, start: float | None = None) -> float:
        """Return the last place on one side that the test accepts, as it does any `start`.

        Where the likelihood is not concave, those places may lie in several pieces. The score test
        has so little power that it mostly has one around zero, and the likelihood ratio has one
        around each maximum that comes close to the highest.
        """
        place = self._end_of_piece(critical, side, self.origin if start is None else start)
        if np.isinf(place) or not self._may_branch:
            return place
        for further in self._further_places(critical, side, place):
            if side * further > side * place:
                self._branched(further)
                if self.root(further) <= critical:
                    return self._end_of_piece(critical, side, further)
        return place

    @property
    def _may_branch(self) -> bool:
        return self.effort.searches and not self.held(self.origin).likelihood.is_concave

    @property
    def _stride(self) -> float:
        return max(min(self.error, _FIRST_STEP) / 2, abs(self.origin) / _SCANNED)

    def _end_of_piece(self, critical: float, side: int, start: float) -> float:
        wald = critical * self.error
        horizon = start + side * (_HORIZON + 2 * abs(self.origin) + 10 * min(wald, 1e3))
        limit = float(np.clip(horizon, *self.limits))
        if side * start >= side * limit:
            return side * np.inf
        step = min(wald, _FIRST_STEP) if start == self.origin else self._stride
        for _ in range(_MOST_BRANCHES):
            place = self.crossing(critical, start, start + side * step, limit)
            if np.isinf(place) or not self._may_branch or not self._branched(place):
                break
        return place

    def _branched(self, place: float) -> bool:
        """Search for a higher maximum at a place, and follow it too if there is one."""
        followed, effort = self.fit(place), self.effort
        rival = find_maximum(
            self.held(place), generator(None), starts=[followed.theta], maxiter=effort.maxiter
        )
        if higher := rival.value > followed.value + max(BEATEN, 100 * effort.tol):
            self.branches.append({place: rival.theta})
        return higher

    def _further_places(self, critical: float, side: int, place: float) -> list[float]:
        """Return where another piece may lie, from the outside in."""
        places = {next(iter(branch)) for branch in self.branches[1:]}
        if self.by_score:
            # As far as the estimate's mirror image, on a grid that holds zero.
            last = abs(self.origin) + _SCANNED_ERRORS * min(self.error, _FIRST_STEP)
            steps = np.arange(side * place // self._stride + 1, last // self._stride + 1)
            grid = (side * self._stride * steps).tolist()
            places = {0.0, *(at for at in grid if self.root(at) <= critical)}
        return sorted(places, reverse=side > 0)
