"""Ordered classes: P(class ≤ c) = F(cut_c − s), as in statsmodels' `OrderedModel`."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import numpy as np

from milr_stats._support import Array
from milr_stats.likelihood.families.categorical import Categorical, log_of_the_rest
from milr_stats.likelihood.families.family import ExtraTerms, Linked, ResponseSummary, Terms
from milr_stats.likelihood.families.links import LINKS
from milr_stats.likelihood.families.outcome import Outcome
from milr_stats.likelihood.pooling.extra import Extra


@dataclass(frozen=True)
class Ordered(Categorical):
    """The extras, one for each of `names`, are the first cut and the logs of the later gaps.

    As in statsmodels, the information is the observed one in the predictor and the cuts. It is
    never negative, since both links have log-concave densities.
    """

    names: tuple[str, ...]
    link: str = "logit"
    starts: tuple[float, ...] | None = field(default=None, compare=False)

    title: ClassVar[str] = "cumulative-link"
    takes_intercept: ClassVar[bool] = False

    @property
    def n_classes(self) -> int:
        return len(self.names) + 1

    @property
    def extras(self) -> tuple[Extra, ...]:
        first, *gaps = zip(self.names, self.starts or [0.0] * len(self.names), strict=True)
        return (
            Extra(first[0], starts=(first[1],), location=True),
            *(Extra(name, starts=(start,), prior_sd=1.5) for name, start in gaps),
        )

    @property
    def ratio(self) -> str | None:
        return "odds_ratio" if self.link == "logit" else None

    @property
    def traits(self) -> set[str]:
        return super().traits | {"ordered"}

    def fitted_to(self, response: ResponseSummary) -> Self:
        totals = response.class_totals + 0.5
        cuts = LINKS[self.link].quantile(totals.cumsum()[:-1] / totals.sum())
        return replace(self, starts=(float(cuts[0]), *np.log(np.diff(cuts)).tolist()))

    def _between(self, lower: Array, upper: Array) -> Array:
        """Return log(F(upper) − F(lower)), from the nearer tail. Both links are symmetric."""
        log_cdf, far = LINKS[self.link].log_cdf, lower > -upper
        top, bottom = log_cdf(np.where(far, -lower, upper)), log_cdf(np.where(far, -upper, lower))
        return top + np.log(-np.expm1(bottom - top))

    def _over(self, end: Array, log_p: Array) -> tuple[Array, Array]:
        """Return F′/P and F″/P at an end of a class, which are zero at an infinite one."""
        link, finite = LINKS[self.link], np.isfinite(end)
        end = np.where(finite, end, 0)
        density = np.exp(np.where(finite, link.log_pdf(end) - log_p, -np.inf))
        return density, density * link.rate(end)

    def log_probabilities(self, logits: Array, outcome: Outcome | None, extra: Array) -> Array:
        ends = _cuts(extra)[..., None] - logits
        return self._between(ends[..., :-1, :], ends[..., 1:, :])

    def _ends(self, logits: Array, outcome: Outcome, extra: Array) -> tuple[Array, Array]:
        cuts, logits = _cuts(extra), logits[..., 0, :]
        return cuts[..., outcome.labels] - logits, cuts[..., outcome.labels + 1] - logits

    def loglike(self, logits: Array, outcome: Outcome, extra: Array) -> Array:
        return self._between(*self._ends(logits, outcome, extra))

    def terms(self, logits: Array, outcome: Outcome, extra: Array) -> Terms:
        # ℓ = log(F(b) − F(a)) has the slopes −F′(a)/P and F′(b)/P, and both ends fall as s rises.
        lower, upper = self._ends(logits, outcome, extra)
        loglike, labels, weights = self._between(lower, upper), outcome.labels, outcome.weights
        (at_a, bend_a), (at_b, bend_b) = self._over(lower, loglike), self._over(upper, loglike)
        aa, ab, bb = at_a**2 + bend_a, -at_a * at_b, at_b**2 - bend_b
        moves = _cut_slopes(extra)
        move_a, move_b = moves[:, labels], moves[:, labels + 1]
        scores = move_b * at_b - move_a * at_a

        def summed(values: Array, left: Array, right: Array) -> Array:
            return (left * np.bincount(labels, weights * values, self.n_classes)) @ right.T

        def leverage(cov: Array) -> Array:
            ends = moves.T @ cov @ moves
            a, b = labels, labels + 1
            return aa * ends[a, a] + 2 * ab * ends[a, b] + bb * ends[b, b]

        low, high = moves[:, :-1], moves[:, 1:]
        mixed = summed(ab, low, high)
        information = summed(aa, low, low) + summed(bb, high, high) + mixed + mixed.T
        # A gap is the exponential of its parameter, so its second derivative is its first.
        excess = -np.diag(scores @ weights * (np.arange(len(extra)) > 0))
        cross = -move_a * (aa + ab) - move_b * (ab + bb)
        return Terms(
            loglike,
            np.vstack([at_a - at_b, scores]),
            (aa + 2 * ab + bb)[None],
            extra=ExtraTerms(cross, information, excess, leverage),
        )

    def linked(self, logits: Array, extra: Array) -> Linked:
        """Return the logit of each class's probability."""
        ends, moves = _cuts(extra)[:, None] - logits, _cut_slopes(extra).T[:, :, None]
        log_p = self._between(ends[:-1], ends[1:])
        rest = log_of_the_rest(log_p)
        at_a, at_b = (self._over(side, log_p + rest)[0][:, None] for side in (ends[:-1], ends[1:]))
        slopes = np.concatenate([at_a - at_b, moves[1:] * at_b - moves[:-1] * at_a], axis=1)
        return Linked(log_p - rest, slopes)

    def direction(self, log_p: Array, labels: Array) -> Array:
        """Positive where a lower class was likelier than a higher one."""
        sides = np.sign(labels - np.arange(len(log_p))[:, None])
        return np.where((sides * np.exp(log_p)).sum(axis=0) > 0, 1, -1)


def _cuts(extra: Array) -> Array:
    """Return the cuts between −∞ and ∞, shape (..., n_classes + 1)."""
    edge = np.full_like(extra[..., :1], np.inf)
    inner = np.concatenate([extra[..., :1], np.exp(extra[..., 1:])], axis=-1).cumsum(axis=-1)
    return np.concatenate([-edge, inner, edge], axis=-1)


def _cut_slopes(extra: Array) -> Array:
    """Return the slope of each of `_cuts` (columns) in each extra (rows)."""
    rates = np.append(1, np.exp(extra[1:]))
    return np.pad(np.triu(np.ones((len(extra),) * 2)) * rates[:, None], ((0, 0), (1, 1)))
