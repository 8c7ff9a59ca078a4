"""What the likelihood adds over."""

from __future__ import annotations

from typing import Any, ClassVar, Protocol

import numpy as np

from milr_stats._support import Array
from milr_stats.likelihood.engine.blocks import Block
from milr_stats.likelihood.engine.derivatives import BlockState, Level
from milr_stats.likelihood.engine.parameters import Values
from milr_stats.likelihood.engine.products import Matrix
from milr_stats.likelihood.families import Family
from milr_stats.likelihood.pooling import Rule
from milr_stats.likelihood.pooling.extra import Extra


class UnitState(Protocol):
    """A block's units at given values. Derivatives are in the flattened `Values`."""

    def totals(self, level: Level) -> tuple[Any, ...]:
        """Return the weighted log-likelihood, score, expected and observed information, or None.

        Where the expected information has no closed form, any positive definite matrix of about
        its size will do: the solvers use it to steer, and to find flat directions.
        """

    def loglikes(self) -> Array:
        """Return the log-likelihood of one copy of each unit."""

    def scores(self) -> Matrix:
        """Return the score of one copy of each unit, shape (n_units, n_params)."""

    def unit_weights(self) -> Array:
        """Return `Unit.weights` of the block's."""


class Unit:
    """The plain case, in which each bag stands alone. Other units subclass it.

    A unit that joins bags is built for one sample and is handed all of it as one block, in the
    sample's order, with whatever columns, weights and labels the task at hand has given it.
    """

    #: What a summary calls the units.
    noun: ClassVar[str] = "bag"
    #: The number of each bag's unit, from zero; None where each bag is one.
    codes: Array | None = None
    #: Whether `totals` gives the true expected information. If not, errors use the observed one.
    has_expected_information: ClassVar[bool] = True
    extras: tuple[Extra, ...] = ()
    #: A cap on the search's default restarts, for a unit whose passes are costly.
    most_restarts: float = np.inf
    #: The same for the steps of one climb.
    most_steps: float = np.inf
    #: The cost of one value of the likelihood, in passes of a plain rule over the rows.
    passes: float = 1
    #: The error of the log-likelihood, beyond rounding. A line search allows for it.
    precision: float = 0.0

    def sketch(self) -> Unit | None:
        """Return a cheaper and rougher version on which to search, if there is one."""
        return None

    def count(self, weights: Array) -> float | None:
        """Return `nobs` under these weights of the bags, or None if it counts bags."""
        return None

    def weights(self, of_bags: Array) -> Array:
        """Return how many copies of each unit there are, from the bags' weights."""
        return self.of_units(of_bags)

    def of_units(self, per_bag: Array) -> Array:
        """Return each unit's value of something that its bags share."""
        if self.codes is None:
            return per_bag
        values = np.empty(self.codes.max() + 1, per_bag.dtype)
        values[self.codes] = per_bag
        return values

    def state(self, block: Block, rule: Rule, family: Family, values: Values) -> UnitState:
        return BlockState(block, rule, family, values)

    def reveals_instances(self, state: Any) -> bool:
        """Whether the data all but say which instances are positive, as if they had labels."""
        return False

    def totals_at(self, block: Block, rule: Rule, family: Family, values: Values) -> Array | None:
        """Return the weighted log-likelihood at a batch of values, if there is a quick way."""
        return None


BAGS = Unit()
