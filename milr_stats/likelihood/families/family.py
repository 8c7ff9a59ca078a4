"""What a family owes the likelihood engine.

A family sees a bag's K pooled `logits`, shape (K, n_bags), and the values of its E `extra`
parameters. Derivatives have a row for each of these K + E predictors, for one copy of a bag.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

import numpy as np

from milr_stats._compatibility import check_task
from milr_stats._records import Record
from milr_stats._support import Array
from milr_stats.frames.bags.layout import Layout
from milr_stats.likelihood.families.outcome import Outcome
from milr_stats.likelihood.pooling.extra import Extra
from milr_stats.likelihood.pooling.rule import Pooled, Rule


class ExtraTerms(NamedTuple):
    """The information on a family's extras.

    `cross` (E, n_bags) is that between each extra and the bag logit. `information` (E, E) is that
    among them, summed under the bags' weights, and `excess` is what the observed one adds to it.
    `leverage` takes their covariance to each bag's tr(information × covariance). `cross_excess` is
    what the observed information adds to `cross`.
    """

    cross: Array
    information: Array
    excess: Array
    leverage: Callable[[Array], Array]
    cross_excess: Array | None = None


class Coupling(NamedTuple):
    """For a likelihood that does not add over bags. Both take the logits' Jacobian, a row a bag.

    `information` returns what is to be taken from the information, and `scores` what is to be
    added to each bag's score to make it that bag's influence on the total.
    """

    information: Callable[[Array], Array]
    scores: Callable[[Array], Array]


class Terms(NamedTuple):
    """Each bag's log-likelihood (n_bags,), and its slopes `residual` (K + E, n_bags).

    With one logit, `weight` is the information on it and `excess` what the observed one adds. With
    more, `weight` holds the probabilities P, and both kinds of information are diag(P) − P Pᵀ.
    """

    loglike: Array
    residual: Array
    weight: Array
    excess: Array | None = None
    extra: ExtraTerms | None = None
    coupling: Coupling | None = None


class Linked(NamedTuple):
    """A bag's J means on the scale where intervals are formed, with slopes (J, K + E, n_bags)."""

    values: Array
    slopes: Array


class ResponseSummary(NamedTuple):
    """The fitted responses in brief: the weight of each class, their mean and their spread.

    `size` is the mean number of trials, or the mean variance weight.
    """

    class_totals: Array
    mean: float
    sd: float
    size: float = 1.0


class Family(Record, ABC):
    """Base of the families, which are immutable values."""

    #: What a summary calls the model.
    title: ClassVar[str]
    #: Whether the log-likelihood is a sum of terms that each depend on one bag.
    additive: ClassVar[bool] = True
    #: Whether the design may hold an intercept. If not, a shift of all the logits does not matter.
    takes_intercept: ClassVar[bool] = True
    #: Whether the response is a class.
    categorical: ClassVar[bool] = True

    @property
    def n_logits(self) -> int:
        return 1

    @property
    def n_classes(self) -> int:
        """How many different values `class_codes` can take."""
        return 1

    @property
    def extras(self) -> tuple[Extra, ...]:
        return ()

    @property
    def size_of_logit(self) -> float:
        """The size, in the user's linear predictor, of one logit of the engine."""
        return 1.0

    @property
    def dispersion(self) -> float | None:
        """The scale that divides the deviance, where that is estimated."""
        return None

    @property
    def has_logits(self) -> bool:
        """Whether the linear predictor is a logit of classes."""
        return False

    @property
    def ratio(self) -> str | None:
        """What exp(coefficient) is called, where it means something."""
        return None

    @property
    def traits(self) -> set[str]:
        """What the table of combinations knows of the family."""
        ratios = {"odds_ratio": "odds", "rate_ratio": "rates", "mean_ratio": "rates"}
        shown = None if self.ratio is None else ratios.get(self.ratio, "hazards")
        return {f"no {kind}" for kind in ("odds", "rates", "hazards") if kind != shown}

    @property
    def tasks(self) -> list[str]:
        """The names under which that table may refuse the family itself."""
        return []

    def under(self, rule: Rule) -> Self:
        """Return the family as it works with this rule, or refuse the rule."""
        if rule.on_probabilities:
            check_task(f"{type(rule).__name__}()", self.traits)
        return self

    def fitted_to(self, response: ResponseSummary) -> Self:
        """Return the family with what it takes from the responses before any fit."""
        return self

    def is_like(self, other: Family) -> bool:
        """Whether two families differ only in what they took from the responses."""
        return (
            self.n_logits == other.n_logits
            if self.has_logits and other.has_logits
            else self == other
        )

    def is_concave(self, outcome: Outcome) -> bool:
        """Whether the log-likelihood has a single maximum when the logits are linear."""
        return True

    def class_codes(self, outcome: Outcome) -> Array:
        """Return each bag's class. Folds are stratified by it; an untested bag counts as 0."""
        return np.maximum(outcome.labels, 0)

    def start(self, response: ResponseSummary) -> Array:
        """Return the bag logits (K,) of the null model, roughly."""
        return np.zeros(self.n_logits)

    def common_logit(self, rule: Rule, bag_logits: Array, size: float) -> Array:
        """Return about the logit that `size` equal instances need to give these bag logits."""
        return rule.common_logit(bag_logits, size)

    def pool(self, rule: Rule, logits: Array, layout: Layout) -> Pooled:
        """Apply the rule to the instances' logits."""
        return rule.pool(logits, layout)

    def pool_values(self, rule: Rule, logits: Array, layout: Layout) -> Array:
        """Return the logits of `pool` alone, for instance logits of shape (..., K, n_rows)."""
        return rule.values(logits, layout)

    def as_pooled(self, logits: Array) -> Array:
        """Return the instances' logits as the rule sees them."""
        return logits

    def linear(self, logits: Array) -> tuple[Array, Array | float]:
        """Return bag logits as the user's linear predictor, and its slope in them."""
        return self.size_of_logit * logits, self.size_of_logit

    @abstractmethod
    def loglike(self, logits: Array, outcome: Outcome, extra: Array) -> Array:
        """Return shape (..., n_bags), for `logits` (..., K, n_bags) and `extra` (..., E)."""

    @abstractmethod
    def terms(self, logits: Array, outcome: Outcome, extra: Array) -> Terms:
        """Return the log-likelihood with its derivatives."""

    def linked(self, logits: Array, extra: Array) -> Linked:
        """Return the means on their link scale: one, or one for each of several classes."""
        return Linked(logits, np.ones((1, *logits.shape)))

    @abstractmethod
    def unlinked(self, values: Array, outcome: Outcome | None) -> tuple[Array, Array]:
        """Return the means at values of `linked`, and their slopes. No outcome means no assay."""

    def means(self, logits: Array, outcome: Outcome | None, extra: Array) -> Array:
        """Return the means, shape (..., J, n_bags), for arguments shaped as in `loglike`."""
        return self.unlinked(logits, outcome)[0]

    def log_probabilities(self, logits: Array, outcome: Outcome | None, extra: Array) -> Array:
        """Return the log probability of each class, shape (..., n_classes, n_bags)."""
        raise NotImplementedError

    @abstractmethod
    def residuals(self, kind: str, logits: Array, outcome: Outcome, extra: Array) -> Array:
        """Return "response" or "pearson" residuals (J, n_bags), or "deviance" ones (1, n_bags)."""

    @abstractmethod
    def log_tails(self, logits: Array, outcome: Outcome, extra: Array) -> Array:
        """Return log P of a smaller, the same and a larger response, shape (3, n_bags)."""

    @abstractmethod
    def draw(
        self, logits: Array, outcome: Outcome, extra: Array, rng: np.random.Generator
    ) -> dict[str, Array]:
        """Draw a response for each bag, as keywords of `Outcome.changed`."""
