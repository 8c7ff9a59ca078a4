"""The general model: the normalised aggregate function, and a free coefficient for log bag size."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from milr_stats._support import Array
from milr_stats.frames.bags.layout import Layout
from milr_stats.likelihood.pooling.aggregate import Aggregate
from milr_stats.likelihood.pooling.extra import Extra
from milr_stats.likelihood.pooling.geometric import Geometric
from milr_stats.likelihood.pooling.rule import ExtraSlopes, Pooled, Rule


@dataclass(frozen=True, repr=False)
class SizedAggregate(Aggregate):
    """The bag logit (1/p) log mean exp(p η) + γ log n, where p is "estimate" or a number from 0.

    It holds both ``Aggregate(p)``, at γ = 1/p, and `Geometric`, at p = γ = 0. `of_size` has a γ for
    each logit, and `logit_size` is the engine's logit in the units in which the family pools.
    """

    of_size: tuple[Extra, ...] = field(default=(), compare=False)
    logit_size: float = field(default=1.0, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "normalize", True)

    def __repr__(self) -> str:
        return f"{self.without_size!r} + log size"

    @property
    def without_size(self) -> Rule:
        return Geometric() if self.p == 0 else Aggregate(self.p, normalize=True)

    @property
    def extras(self) -> tuple[Extra, ...]:
        return self.without_size.extras + self.of_size

    @property
    def traits(self) -> set[str]:
        return self.without_size.traits

    def at(self, extra: Array) -> Rule:
        n_logits = len(self.of_size)
        return _AtCoefficients(
            pooling=self.without_size.at(extra[..., :-n_logits]),
            coefficients=extra[..., -n_logits:, None],
            logit_size=self.logit_size,
        )

    def easier_rules(self) -> list[Rule]:
        easier = self.without_size.easier_rules()
        return [replace(self, p=rule.p) for rule in easier if isinstance(rule, Aggregate)]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _AtCoefficients(Aggregate):
    """A `SizedAggregate` at values of p and of γ, whose shape is (..., K, 1)."""

    pooling: Rule
    coefficients: Array
    logit_size: float

    def pool(self, logits: Array, layout: Layout) -> Pooled:
        pooled, log_size = self.pooling.pool(logits, layout), self._log_size(layout, float)
        # Each γ moves its own logit alone, and does so linearly.
        slope = np.eye(len(logits))[..., None] * log_size
        extra = ExtraSlopes(slope, np.zeros_like(slope), np.empty((0, *logits.shape)))
        if pooled.extra is not None:
            extra = ExtraSlopes(*map(np.concatenate, zip(pooled.extra, extra, strict=True)))
        return pooled._replace(logits=pooled.logits + self.coefficients * log_size, extra=extra)

    def values(self, logits: Array, layout: Layout) -> Array:
        rise = self.coefficients * self._log_size(layout, logits.dtype)
        return self.pooling.values(logits, layout) + rise

    def _log_size(self, layout: Layout, dtype: np.dtype | type) -> Array:
        return self.logit_size * np.log(layout.instances, dtype=dtype)

    def ranking(self, logits: Array) -> Array:
        return self.pooling.ranking(logits)

    def evidence(self, logits: Array) -> Array:
        return self.pooling.evidence(logits)


def as_means(rule: Rule) -> Rule:
    """Return the rule that averages the instances' logits, and keeps any coefficient of size."""
    return replace(rule, p=0) if isinstance(rule, SizedAggregate) else Geometric()
