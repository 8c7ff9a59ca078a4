"""What a pooling rule owes the likelihood engine.

Arrays have a row for each non-baseline class: instance logits are (K, n_rows) and bag logits
(K, n_bags). Every model but the multinomial has K = 1. The code says "logit" for any linear
predictor, whatever the link. A row's slope is that of all the instances that it stands for.
"""

from __future__ import annotations

import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np

from milr_stats._records import Record
from milr_stats._support import Array
from milr_stats.frames.bags.layout import Layout
from milr_stats.likelihood.pooling.extra import Extra


class Curvature(NamedTuple):
    """Second derivatives of Σ_c r_c s_c in a bag's instance logits: diagonal plus low rank.

    With u_c the slopes of bag logit c, they are
    diag(`instance`) + Σ_c `bag`_c u_c u_cᵀ + Σ_c (u_c `cross`_cᵀ + `cross`_c u_cᵀ).
    `instance` and `cross` have the shape of the slopes, `bag` that of the bag logits.
    None stands for zero.
    """

    instance: Array | None = None
    bag: Array | None = None
    cross: Array | None = None


class ExtraSlopes(NamedTuple):
    """Derivatives in a rule's own parameters, one to each entry of the first axis.

    `slope` and `bend` are the first and second of the bag logits, and `cross` that of the slopes,
    which leaves out any last parameters that do not move them.
    For a rule with a design, `slope` is in each instance's score, and `cross` holds the weights.
    """

    slope: Array
    bend: Array
    cross: Array


class Pooled(NamedTuple):
    """Bag logits with their derivatives.

    `slopes` is (K, n_rows) when each class pools only its own logits. Otherwise it is
    (K, K, n_rows), and entry (c, d, j) is the slope of bag logit c in instance j's logit d.
    `curvature` takes the multipliers r, shape (K, n_bags).
    """

    logits: Array
    slopes: Array
    curvature: Callable[[Array], Curvature]
    extra: ExtraSlopes | None = None


class Rule(Record, ABC):
    """Base of the pooling rules, which are immutable values. Its methods are internal."""

    #: Whether the bag logit is the logit of the bag's mean row.
    linear: ClassVar[bool] = False
    #: Whether the rule pools the instances' probabilities. The others commute with a shift.
    on_probabilities: ClassVar[bool] = False
    #: Whether its `extras` are the coefficients of a design, and give each instance a score.
    has_design: ClassVar[bool] = False

    @property
    def extras(self) -> tuple[Extra, ...]:
        """The rule's own parameters, if any are estimated."""
        return ()

    @property
    def traits(self) -> set[str]:
        """What the table of combinations knows of the rule."""
        return set()

    @property
    def as_given(self) -> Rule:
        """The rule without what it took from the data."""
        return self

    def at(self, extra: Array) -> Rule:
        """Return the rule at these values of its `extras`, shape (..., n_extras)."""
        return self

    @abstractmethod
    def pool(self, logits: Array, layout: Layout) -> Pooled:
        """Turn instance logits into bag logits."""

    @abstractmethod
    def values(self, logits: Array, layout: Layout) -> Array:
        """Return the bag logits alone, for instance logits of shape (..., K, n_rows)."""

    def ranking(self, logits: Array) -> Array:
        """Return what is largest on a bag's key instance."""
        return logits if len(logits) == 1 or self.linear else self.evidence(logits)

    def evidence(self, logits: Array) -> Array:
        """Return the log of what each instance contributes to its bag, up to a constant."""
        return log_probabilities(logits)[1:]

    def easier_rules(self) -> list[Rule]:
        """Return smoother rules whose fits, in order, lead to this rule's."""
        return []

    def common_logit(self, bag_logits: Array, size: float) -> Array:
        """Return the logit that `size` equal instances need to give these bag logits."""
        return bag_logits


def check_rule(rule: Any) -> None:
    if not isinstance(rule, Rule):
        raise TypeError(
            f"pooling must be a rule, such as Aggregate(p=5) or NoisyOr(), not {rule!r}."
        )


def log_probabilities(logits: Array) -> Array:
    """Return log class probabilities, shape (..., K + 1, n), with the baseline first."""
    top = np.maximum(logits.max(axis=-2, keepdims=True), 0)
    shifted = np.concatenate([-top, logits - top], axis=-2)
    if logits.shape[-2] == 1:
        # log1p keeps the digits of a probability close to one.
        return shifted - softplus_excess(logits)
    return shifted - np.log(np.exp(shifted).sum(axis=-2, keepdims=True))


def softplus_excess(values: Array) -> Array:
    """Return log(1 + exp(−|x|)), by which log(1 + exp x) exceeds max(x, 0)."""
    small = np.exp(-np.abs(values))
    if small.dtype != np.float32:
        return np.log1p(small)
    # NumPy vectorises log but not log1p. The last term restores what adding one rounded away.
    rounded = 1 + small
    return np.log(rounded) + (small - (rounded - 1))


def is_finite_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
