"""A weighted mean of the instances' logits, whose weights have a predictor of their own."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from milr_stats._support import Array
from milr_stats.frames.bags.layout import Layout
from milr_stats.likelihood.pooling.extra import Extra
from milr_stats.likelihood.pooling.rule import Curvature, ExtraSlopes, Pooled, Rule


@dataclass(frozen=True, repr=False)
class Attention(Rule):
    """Some instances count for more: the bag logit is Σ a η, with weights a ∝ exp(z·γ).

    The model's formula says what an instance tells of its bag, and this one says which instances
    have weight (Ilse et al. 2018). At γ = 0 it is `Geometric`. With several classes, one set of
    weights serves them all.

    Parameters
    ----------
    formula : str, optional
        The terms of z, as in ``"~ cell_type + x"``. There is no intercept, and each term must vary
        within bags. By default z is the model's own columns that do, which serves arrays too.

    Notes
    -----
    γ follows the coefficients in ``params``, under names such as ``attention[cell_type[T.b]]``.
    """

    formula: str | None = None
    has_design: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not isinstance(self.formula, str | None):
            raise TypeError(f"formula must be text, such as '~ cell_type', not {self.formula!r}.")

    def __repr__(self) -> str:
        return f"Attention({'' if self.formula is None else repr(self.formula)})"

    @property
    def traits(self) -> set[str]:
        return {"attention"}

    @property
    def as_given(self) -> Rule:
        return Attention(self.formula)

    def at(self, extra: Array) -> Rule:
        """`extra` holds the instances' scores z·γ, shape (..., 1, n_rows)."""
        return _AtScores(scores=extra)

    def pool(self, logits: Array, layout: Layout) -> Pooled:
        return self.at(np.zeros((1, layout.n_rows))).pool(logits, layout)

    def values(self, logits: Array, layout: Layout) -> Array:
        return layout.mean(logits)


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class AttentionOfColumns(Attention):
    """Attention with a parameter for each column of its design, which has this `sd` within bags.

    Without a formula those are the model's `columns` at these positions.
    """

    parameters: tuple[Extra, ...]
    sd: Array
    columns: Array | None = None

    @property
    def extras(self) -> tuple[Extra, ...]:
        return self.parameters


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class _AtScores(Attention):
    scores: Array

    def pool(self, logits: Array, layout: Layout) -> Pooled:
        # s is linear in the logits. Its slope in an instance's score is a (η − s).
        weights = layout.softmax(self.scores)[1]
        pooled = layout.sum(weights * logits)
        pulls = weights * (logits - layout.expand(pooled))
        slopes = np.broadcast_to(weights, logits.shape)
        return Pooled(
            pooled, slopes, lambda _: Curvature(), ExtraSlopes(pulls, np.zeros(1), weights)
        )

    def values(self, logits: Array, layout: Layout) -> Array:
        weights = np.exp(self.scores - layout.expand(layout.log_total(self.scores)))
        return layout.sum(layout.counted(weights) * logits)

    def evidence(self, logits: Array) -> Array:
        return np.broadcast_to(self.scores, logits.shape)

    def ranking(self, logits: Array) -> Array:
        return self.evidence(logits)
