"""How far a smooth quantity can go while the log-likelihood stays near its maximum.

That is its profile interval. It exists even where the estimate runs away, as a prevalence of zero
does on the logit. The likelihood is flat there, so each search starts on the region's rim.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import TypeAlias

import numpy as np
from scipy import linalg, optimize

from milr_stats._support import Array
from milr_stats.fitting.fit import Fit
from milr_stats.fitting.solvers.newton import newton
from milr_stats.fitting.solvers.objective import Objective
from milr_stats.inference.effects.averages import delta_errors
from milr_stats.likelihood.engine.derivatives import Level
from milr_stats.likelihood.engine.identification import invert_information
from milr_stats.likelihood.engine.threads import serial_blas
from milr_stats.likelihood.penalties.term import Ridge

#: Takes `theta` to a logit and its gradient.
Quantity: TypeAlias = Callable[[Array], tuple[float, Array]]

# Logits by which a search moves its quantity; past the last, an end counts as open.
_STEPS = 2.0 ** np.arange(-2, 8)
# Information that stands in along flat directions: steps there are of ten logits.
_FLOOR = 0.01
_MOST_ITERATIONS, _SLACK = 50, 1e-5


class Region:
    """The parameters that a fit's likelihood-ratio tests accept."""

    def __init__(self, fit: Fit) -> None:
        self.fit, self._objective = fit, fit.objective

    @cached_property
    def _anchors(self) -> list[Array]:
        """The estimate, and a tamer point if slopes ran away: no search gets back from there."""
        likelihood = self.fit.likelihood
        if self.fit.ending.converged or not likelihood.is_slope.any():
            return [self.fit.theta]
        steadied = Objective(likelihood, [Ridge(np.where(likelihood.is_slope, 1.0, _FLOOR))])
        return [self.fit.theta, newton(steadied, likelihood.null_start()).theta]

    @cached_property
    def _least_squares(self) -> Array:
        """Takes a mean row to the change that moves such rows' logits, and the others' least."""
        extras = len(self.fit.parameters.extras)
        return linalg.block_diag(linalg.pinvh(self.fit.likelihood.gram), np.eye(extras))

    @cached_property
    def _model_cov(self) -> Array:
        point = self.fit.likelihood.evaluate(self.fit.theta, Level.OBSERVED)
        return invert_information(getattr(point, self.fit.details.information))

    def _design_effect(self, gradient: Array) -> float:
        """Return how much robust errors inflate the quantity's variance; never less than one."""
        if self.fit.details.cov_type == "nonrobust":
            return 1.0
        robust, plain = (
            delta_errors(gradient, c) for c in (self.fit.predictor.cov, self._model_cov)
        )
        return float(np.fmax((robust / max(plain, 1e-300)) ** 2, 1))

    @serial_blas()
    def extremes(self, quantity: Quantity, drop: float) -> Array:
        """Return the quantity's least and greatest value within `drop` of the maximum."""
        centre, gradient = quantity(self.fit.theta)
        level, found = self.fit.details.value - drop * self._design_effect(gradient), [centre]
        for anchor in self._anchors:
            if self._value(anchor) > level:
                found += [self._extreme(quantity, anchor, level, side) for side in (-1, 1)]
        return np.array([min(found), max(found)])

    def _value(self, theta: Array) -> float:
        return float(np.nan_to_num(self._objective.evaluate(theta, Level.VALUE).value, nan=-1e300))

    def _rim(self, inside: Array, outside: Array, level: float) -> Array:
        def margin(share: float) -> float:
            return self._value(inside + share * (outside - inside)) - level

        return inside + optimize.brentq(margin, 0, 1, xtol=1e-10) * (outside - inside)

    def _extreme(self, quantity: Quantity, anchor: Array, level: float, side: int) -> float:
        gradient = quantity(anchor)[1]
        direction = self._least_squares @ gradient
        if not gradient @ direction > 0:
            return side * np.inf
        points = anchor + side * _STEPS[:, None] * direction / (gradient @ direction)
        beyond = next((point for point in points if self._value(point) < level), None)
        if beyond is None:
            return side * np.inf
        start = self._rim(anchor, beyond, level)
        best = self._along_rim(quantity, start, level, side)
        if self._value(best) < level - _SLACK:
            best = self._rim(anchor, best, level)
        return side * max(side * quantity(start)[0], side * quantity(best)[0])

    def _along_rim(self, quantity: Quantity, start: Array, level: float, side: int) -> Array:
        """Improve on a point of the rim, in coordinates that make the likelihood round there."""
        point, gradient = self._objective.evaluate(start, Level.SCORE), quantity(start)[1]
        if (point.score @ gradient) ** 2 > (1 - 1e-12) * (point.score @ point.score) * (
            gradient @ gradient
        ):
            return start
        values, vectors = linalg.eigh(self.fit.likelihood.evaluate(start, Level.EXPECTED).expected)
        axes = vectors / np.sqrt(np.maximum(values, _FLOOR))
        size = -side * np.linalg.norm(gradient @ axes)

        def loss(steps: Array) -> tuple[float, Array]:
            value, slopes = quantity(start + axes @ steps)
            return value / size, slopes @ axes / size

        inside = {
            "type": "ineq",
            "fun": lambda steps: self._value(start + axes @ steps) - level,
            "jac": lambda steps: (
                self._objective.evaluate(start + axes @ steps, Level.SCORE).score @ axes
            ),
        }
        options = {"maxiter": _MOST_ITERATIONS, "ftol": 1e-9}
        found = optimize.minimize(
            loss, 0 * start, jac=True, method="SLSQP", constraints=inside, options=options
        )
        return start + axes @ np.nan_to_num(found.x)
