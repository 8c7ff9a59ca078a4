"""How the parameter vector is laid out, and its three scales.

The coefficients come first, class by class. The extras of the family, the rule and the unit
follow. Solvers work on `theta`. A linear map takes that to the *linear* scale, where coefficients
are the user's but each extra is still unbounded; intervals are formed there. `params` then holds
each extra as it is reported. Methods act on the last axis.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from milr_stats._records import Record
from milr_stats._support import Array
from milr_stats.likelihood.engine.basis import Basis
from milr_stats.likelihood.pooling.extra import TRANSFORMS, Extra


class Values(NamedTuple):
    """`theta` taken apart: coefficients (..., K, n_columns) of the shifted columns, and extras."""

    coefficients: Array
    family: Array
    rule: Array
    unit: Array


@dataclass(frozen=True, eq=False)
class Parameters(Record):
    """`size_of_logit` is the engine's logit in the units of the user's linear predictor."""

    basis: Basis
    n_logits: int
    of_family: tuple[Extra, ...] = ()
    of_rule: tuple[Extra, ...] = ()
    of_unit: tuple[Extra, ...] = ()
    size_of_logit: float = 1.0

    @cached_property
    def extras(self) -> tuple[Extra, ...]:
        return self.of_family + self.of_rule + self.of_unit

    @property
    def n_coefficients(self) -> int:
        return self.n_logits * len(self.basis.scale)

    def __len__(self) -> int:
        return self.n_coefficients + len(self.extras)

    def position(self, name: str) -> int | None:
        """Return the place of the extra of this name, if there is one."""
        names = [extra.name for extra in self.extras]
        return self.n_coefficients + names.index(name) if name in names else None

    def each(self, by_column: Array, for_extras: Array | Sequence[float] | float) -> Array:
        """Return a value for each parameter, from one for each column of the design."""
        extras = np.broadcast_to(for_extras, len(self.extras)).astype(by_column.dtype)
        return np.concatenate([np.tile(by_column, self.n_logits), extras])

    @cached_property
    def scale(self) -> Array:
        """What `theta` is divided by to give `Values`."""
        return self.each(self.basis.scale, [extra.scale for extra in self.extras])

    @cached_property
    def tails(self) -> Array:
        """What a step in `theta` does to a column's extreme values, against its typical ones."""
        by_column = self.basis.tail * np.ones(len(self.basis.scale))
        return self.each(by_column, [extra.tail for extra in self.extras])

    @cached_property
    def is_slope(self) -> Array:
        """Marks the coefficients other than intercepts."""
        return self.each(np.arange(len(self.basis.scale)) != self.basis.intercept, False)

    @cached_property
    def bounds(self) -> Array:
        """How far from zero each entry of `theta` may go."""
        return self.each(np.full(len(self.basis.scale), np.inf), [e.bound for e in self.extras])

    def transformed_by(self, *transforms: str) -> Array:
        """Mark the extras that have one of these transforms."""
        own = [extra.transform in transforms for extra in self.extras]
        return self.each(np.zeros(len(self.basis.scale), bool), own)

    @cached_property
    def is_folded(self) -> Array:
        """Marks the extras whose sign does not matter, so that zero is the edge of their range."""
        return self.transformed_by("magnitude", "square")

    @cached_property
    def is_of_rule(self) -> Array:
        """Marks the rule's own parameters, but for those `is_of_size`."""
        return self._of_rule(scaled=False)

    @cached_property
    def is_of_size(self) -> Array:
        """Marks a rule's coefficients of log bag size, which behave as a covariate's do."""
        return self._of_rule(scaled=True)

    def _of_rule(self, scaled: bool) -> Array:
        own = [False] * len(self.of_family) + [extra.scaled == scaled for extra in self.of_rule]
        return self.each(np.zeros(len(self.basis.scale), bool), own + [False] * len(self.of_unit))

    @cached_property
    def is_attention(self) -> Array:
        """Marks those of them that are coefficients of the rule's design."""
        return self.is_of_rule & self.transformed_by("identity")

    def inside(self, theta: Array) -> Array:
        """Move the rule's parameters just off their wall, whose curvature is no information."""
        return np.where(self.is_of_rule, np.clip(theta, -self.bounds, self.bounds), theta)

    def values(self, theta: Array) -> Values:
        end = self.n_coefficients
        by_class = theta[..., :end].reshape(*theta.shape[:-1], self.n_logits, len(self.basis.scale))
        rule = end + len(self.of_family)
        unit = rule + len(self.of_rule)
        scale = self.scale[rule:unit]
        extras = theta[..., end:rule], theta[..., rule:unit] / scale, theta[..., unit:]
        return Values(by_class / self.basis.scale, *extras)

    @cached_property
    def _units(self) -> Array:
        scaled = self.each(np.ones(len(self.basis.scale), bool), [e.scaled for e in self.extras])
        own = self.each(np.ones(len(self.basis.scale)), [extra.scale for extra in self.extras])
        return np.where(scaled, self.size_of_logit, 1) / own

    def _mapped(self, method: str, vectors: Array) -> Array:
        """Apply one of the basis's maps to the coefficients, and copy the extras."""
        mapped, end = np.array(vectors, dtype=float), self.n_coefficients
        mapped[..., :end] = getattr(self.basis, method)(mapped[..., :end])
        return mapped

    def _relocated(self, linear: Array, sign: int, transposed: bool = False) -> Array:
        """Let an extra that stands in for the intercept absorb the columns' shift."""
        end, shift = self.n_coefficients, np.ravel(self.basis.shift)
        for at in (end + at for at, extra in enumerate(self.of_family) if extra.location):
            if transposed:
                linear[..., :end] += sign * linear[..., at, None] * shift
            else:
                linear[..., at] += sign * linear[..., :end] @ shift
        return linear

    def to_linear(self, theta: Array) -> Array:
        return self._relocated(self._mapped("to_params", theta), 1) * self._units

    def from_linear(self, linear: Array) -> Array:
        return self._mapped("to_theta", self._relocated(linear / self._units, -1))

    def gradient_in_linear(self, gradient: Array) -> Array:
        """Turn gradients in `theta` into gradients on the linear scale."""
        return self._relocated(self._mapped("gradient_in_params", gradient), -1, True) / self._units

    def gradient_in_theta(self, gradient: Array) -> Array:
        """Turn gradients on the linear scale, such as a constraint's rows, into ones in `theta`."""
        return self._mapped("gradient_in_theta", self._relocated(gradient * self._units, 1, True))

    @cached_property
    def _by_transform(self) -> dict[str, Array]:
        names = {extra.transform for extra in self.extras}
        return {name: np.flatnonzero(self.transformed_by(name)) for name in names}

    def _transformed(self, method: str, linear: Array) -> Array:
        done = np.array(linear, dtype=float)
        for name, at in self._by_transform.items():
            done[..., at] = getattr(TRANSFORMS[name], method)(done[..., at])
        return done

    def reported(self, linear: Array) -> Array:
        return self._transformed("reported", linear)

    def reported_ends(self, ends: Array) -> Array:
        """Return intervals (n_params, 2) as reported. That of a folded one may hold zero."""
        with np.errstate(over="ignore"):
            turned = np.sort(self.reported(ends.T).T, axis=1)
        turned[self.is_folded & (ends[:, 0] < 0) & (ends[:, 1] > 0), 0] = 0
        return turned

    @property
    def can_be_zero(self) -> Array:
        """Marks the parameters that can lie on either side of zero, and so have a test of it."""
        signed = [extra.transform in ("identity", "sinh") for extra in self.extras]
        return self.each(np.ones(len(self.basis.scale), bool), signed)

    def unreported(self, params: Array) -> Array:
        return self._transformed("solved", params)

    def to_params(self, theta: Array) -> Array:
        return self.reported(self.to_linear(theta))

    def to_theta(self, params: Array) -> Array:
        return self.from_linear(self.unreported(params))

    def rates(self, theta: Array) -> Array:
        """Return the slope of each of `params` in its value on the linear scale."""
        rates = self._transformed("slope", self.to_linear(theta))
        rates[..., : self.n_coefficients] = 1
        return rates

    def gradient_in_params(self, gradient: Array, theta: Array) -> Array:
        return self.gradient_in_linear(gradient) / self.rates(theta)

    def linear_covariance(self, cov: Array) -> Array:
        """Turn a covariance of `theta` into one on the linear scale."""
        return self.to_linear(self.to_linear(cov).T)

    def covariance(self, cov: Array, theta: Array) -> Array:
        """Turn a covariance of `theta` into that of `params`, by the delta method."""
        rates = self.rates(theta)
        return self.linear_covariance(cov) * rates * rates[:, None]

    def information(self, information: Array, theta: Array, score: Array | None = None) -> Array:
        """Turn information on `theta` into that on `params`. The observed one needs the `score`."""
        turned = self.gradient_in_params(self.gradient_in_params(information, theta).T, theta)
        if score is None or not self.extras:
            return turned
        # With params = g(t), −∂²ℓ/∂params² gains ℓ_t g″/g′³.
        linear, end = self.to_linear(theta), self.n_coefficients
        bends = self._transformed("bend", linear)
        bends[:end] = 0
        return turned + np.diag(self.gradient_in_linear(score) * bends / self.rates(theta) ** 3)
