"""The solvers' coordinates, in which the units of the columns do not matter."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from milr_stats._records import Record
from milr_stats._support import Array


@dataclass(frozen=True, eq=False)
class Basis(Record):
    """Maps the user's `params` to `theta`, the coefficients of (x − shift) / scale.

    The constant column `intercept`, whose value is `level`, absorbs the shift. Methods act on the
    last axis, which holds flat vectors, class by class. A heavy-tailed column is scaled by its
    bulk, and `tail` says how many times further its extreme values reach.
    """

    scale: Array
    shift: Array
    intercept: int | None = None
    level: float = 1.0
    tail: Array | float = 1.0

    def _by_class(self, flat: Array) -> Array:
        flat = np.array(flat, dtype=float)
        width = len(self.scale)
        return flat.reshape(*flat.shape[:-1], flat.shape[-1] // width if width else 1, width)

    def _move_intercept(self, values: Array, sign: int) -> Array:
        if self.intercept is not None:
            values[..., self.intercept] += sign * (values * self.shift).sum(-1) / self.level
        return values

    def _move_slopes(self, values: Array, sign: int) -> Array:
        if self.intercept is not None:
            values += sign * values[..., self.intercept, None] * self.shift / self.level
        return values

    def to_params(self, theta: Array) -> Array:
        return self._move_intercept(self._by_class(theta) / self.scale, -1).reshape(theta.shape)

    def to_theta(self, params: Array) -> Array:
        return (self._move_intercept(self._by_class(params), 1) * self.scale).reshape(params.shape)

    def gradient_in_params(self, gradient: Array) -> Array:
        """Turn gradients in `theta` into gradients in `params`."""
        return self._move_slopes(self._by_class(gradient) * self.scale, 1).reshape(gradient.shape)

    def gradient_in_theta(self, gradient: Array) -> Array:
        """Turn gradients in `params`, such as the rows of a constraint, into ones in `theta`."""
        moved = self._move_slopes(self._by_class(gradient), -1)
        return (moved / self.scale).reshape(gradient.shape)
