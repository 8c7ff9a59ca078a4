"""The aggregate function: a smooth maximum."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from milr_stats._support import Array
from milr_stats.frames.bags.layout import Layout
from milr_stats.likelihood.pooling.extra import Extra
from milr_stats.likelihood.pooling.free_p import FREE_P, free_values, pool_freely
from milr_stats.likelihood.pooling.rule import Curvature, Pooled, Rule, is_finite_number


@dataclass(frozen=True)
class Aggregate(Rule):
    """One key instance decides: the bag logit is (1/p) log Σ exp(p η), a smooth maximum.

    Parameters
    ----------
    p : float or "estimate", default 5
        Sharpness, above zero. The bag logit exceeds the largest instance logit by at most
        log(bag size) / p. At p = 1 the instances' odds add up. "estimate" fits p with the
        coefficients, in the normalised form: 0 is then the mean, and below 0 the smallest
        instance decides.
    normalize : bool, default False
        Subtract log(bag size) / p, so that size alone does not raise a bag's logit.
    """

    p: Any = 5
    normalize: bool = False

    def __post_init__(self) -> None:
        if not self.extras and (not is_finite_number(self.p) or self.p <= 0):
            raise ValueError(
                f"p must be a finite number above zero, such as 5, or 'estimate', not {self.p!r}."
            )
        if self.normalize not in (True, False):
            raise ValueError(f"normalize must be True or False, not {self.normalize!r}.")
        if self.extras:
            object.__setattr__(self, "normalize", True)

    def __repr__(self) -> str:
        if self.extras:
            return "Aggregate(p='estimate')"
        return f"Aggregate(p={self.p:g}{', normalize=True' if self.normalize else ''})"

    @property
    def extras(self) -> tuple[Extra, ...]:
        return (FREE_P,) if isinstance(self.p, str) and self.p == "estimate" else ()

    @property
    def traits(self) -> set[str]:
        return {"free p"} if self.extras else set()

    def at(self, extra: Array) -> Rule:
        return _AtEstimate(np.sinh(extra[..., None]), True) if self.extras else self

    def pool(self, logits: Array, layout: Layout) -> Pooled:
        log_total, shares = layout.softmax(self.p * logits)
        if self.normalize:
            log_total -= np.log(layout.instances)

        def curvature(multipliers: Array) -> Curvature:
            scaled = self.p * multipliers
            return Curvature(instance=layout.expand(scaled) * shares, bag=-scaled)

        return Pooled(log_total / self.p, shares, curvature)

    def values(self, logits: Array, layout: Layout) -> Array:
        log_total = layout.log_total(self.p * logits)
        return (log_total - np.log(layout.instances) if self.normalize else log_total) / self.p

    def evidence(self, logits: Array) -> Array:
        return self.p * logits

    def easier_rules(self) -> list[Rule]:
        ladder = (1, 3, 10, 30, 100, 300, 1_000, 10_000, 100_000)
        return [] if self.extras else [replace(self, p=p) for p in ladder if p < self.p]

    def common_logit(self, bag_logits: Array, size: float) -> Array:
        return bag_logits if self.normalize else bag_logits - np.log(size) / self.p


@dataclass(frozen=True, eq=False)
class _AtEstimate(Aggregate):
    """``Aggregate("estimate")`` at values of p of any sign, shape (..., 1, 1)."""

    def __post_init__(self) -> None:
        pass

    def pool(self, logits: Array, layout: Layout) -> Pooled:
        return pool_freely(logits, layout, self.p.item())

    def values(self, logits: Array, layout: Layout) -> Array:
        return free_values(logits, layout, self.p)

    def ranking(self, logits: Array) -> Array:
        return -logits if self.p.item() < 0 else logits
