"""Two classes, perhaps read through an imperfect assay."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from scipy.special import expit

from milr_stats._support import Array
from milr_stats.frames.bags.layout import Layout
from milr_stats.likelihood.families.categorical import Categorical
from milr_stats.likelihood.families.family import ResponseSummary, Terms
from milr_stats.likelihood.families.links import LINKS, Link
from milr_stats.likelihood.families.outcome import Outcome
from milr_stats.likelihood.pooling.rule import (
    Curvature,
    Pooled,
    Rule,
    log_probabilities,
    softplus_excess,
)


@dataclass(frozen=True)
class Binomial(Categorical):
    """P(label 1) = Se π + (1 − Sp)(1 − π), with the assay from the outcome's columns.

    The `link` gives π from the pooled predictor. Under a rule that pools probabilities it acts
    `on_instances` instead, and the bag's predictor is then the logit of π.
    """

    link: str = "logit"
    on_instances: bool = False

    title: ClassVar[str] = "binomial"

    @property
    def n_classes(self) -> int:
        return 2

    @property
    def has_logits(self) -> bool:
        return self.link == "logit"

    @property
    def ratio(self) -> str | None:
        return {"logit": "odds_ratio", "cloglog": "hazard_ratio"}.get(self.link)

    @property
    def _bag_link(self) -> Link:
        return LINKS["logit" if self.on_instances else self.link]

    def under(self, rule: Rule) -> Self:
        return replace(self, on_instances=rule.on_probabilities and self.link != "logit")

    def is_concave(self, outcome: Outcome) -> bool:
        return _assay(outcome) is None and self.link != "cauchy"

    def start(self, response: ResponseSummary) -> Array:
        totals = response.class_totals + 0.5
        return self._bag_link.quantile(totals[1:] / totals.sum())

    def common_logit(self, rule: Rule, bag_logits: Array, size: float) -> Array:
        logits = rule.common_logit(bag_logits, size)
        return LINKS[self.link].quantile(expit(logits)) if self.on_instances else logits

    def as_pooled(self, logits: Array) -> Array:
        link = LINKS[self.link]
        return link.log_cdf(logits) - link.log_sf(logits) if self.on_instances else logits

    def pool_values(self, rule: Rule, logits: Array, layout: Layout) -> Array:
        return rule.values(self.as_pooled(logits), layout)

    def pool(self, rule: Rule, logits: Array, layout: Layout) -> Pooled:
        if not self.on_instances:
            return rule.pool(logits, layout)
        logits, slope, bend = LINKS[self.link].as_logit(logits)
        inner = rule.pool(logits, layout)

        def curvature(multipliers: Array) -> Curvature:
            # The chain rule through t(η): the slopes u become u t′, and the diagonal gains r u t″.
            instance, bag, cross = inner.curvature(multipliers)
            diagonal = layout.expand(multipliers) * inner.slopes * bend
            diagonal = diagonal if instance is None else diagonal + instance * slope**2
            return Curvature(diagonal, bag, None if cross is None else cross * slope)

        return Pooled(inner.logits, inner.slopes * slope, curvature)

    def linear(self, logits: Array) -> tuple[Array, Array | float]:
        if not self.on_instances:
            return logits, 1.0
        link = LINKS[self.link]
        # A probability of exactly 0 or 1 has an infinite predictor.
        with np.errstate(all="ignore"):
            linear = link.quantile(expit(logits))
            return linear, 1 / link.as_logit(linear)[1]

    def log_probabilities(self, logits: Array, outcome: Outcome | None, extra: Array) -> Array:
        link = self._bag_link
        if link is LINKS["logit"]:
            truth = log_probabilities(logits)
        else:
            truth = np.concatenate([link.log_sf(logits), link.log_cdf(logits)], axis=-2)
        if (assay := _assay(outcome)) is None:
            return truth
        sensitivity, specificity = assay
        with np.errstate(divide="ignore", invalid="ignore"):
            if_negative = np.log([specificity, 1 - specificity]) + truth[..., :1, :]
            if_positive = np.log([1 - sensitivity, sensitivity]) + truth[..., 1:, :]
            return np.logaddexp(if_negative, if_positive)

    def _is_plain(self, outcome: Outcome) -> bool:
        return self._bag_link is LINKS["logit"] and _assay(outcome) is None

    def loglike(self, logits: Array, outcome: Outcome, extra: Array) -> Array:
        if not self._is_plain(outcome):
            return super().loglike(logits, outcome, extra)
        margins = _signs(outcome).astype(logits.dtype) * logits[..., 0, :]
        return np.minimum(margins, 0) - softplus_excess(margins)

    def terms(self, logits: Array, outcome: Outcome, extra: Array) -> Terms:
        signs = _signs(outcome)
        if self._is_plain(outcome):
            margins = signs * logits
            odds = np.exp(-np.abs(margins))
            likelier = 1 / (1 + odds)
            rarer = odds * likelier
            loglike = np.minimum(margins, 0) - np.log1p(odds)
            return Terms(
                loglike[0], signs * np.where(margins > 0, rarer, likelier), rarer * likelier
            )
        # With P the probability of label 1: ℓ′ = ±P′/P(label), E[−ℓ″] = P′² / P(1 − P), and
        # −ℓ″ = ℓ′ (ℓ′ − P″/P′).
        log_p = self.log_probabilities(logits, outcome, extra)
        loglike = np.where(outcome.labels == 1, log_p[1], log_p[0])
        log_slope = self._log_slope(logits, outcome)
        residual = signs * np.exp(log_slope - loglike)
        expected = np.exp(2 * log_slope - log_p.sum(axis=0))
        observed = residual * (residual - self._bag_link.rate(logits))
        return Terms(loglike, residual, expected, observed - expected)

    def _log_slope(self, logits: Array, outcome: Outcome | None) -> Array:
        """Return the log of the slope of P(label 1) in the bag logit."""
        log_slope, assay = self._bag_link.log_pdf(logits), _assay(outcome)
        return log_slope if assay is None else log_slope + np.log(assay[0] + assay[1] - 1)

    def weight_rate(self, logits: Array, outcome: Outcome) -> Array:
        """Return the slope of the log expected information in the bag logit."""
        log_p = self.log_probabilities(logits, outcome, np.empty(0))
        against, towards = np.exp(self._log_slope(logits, outcome) - log_p)
        return against - towards + 2 * self._bag_link.rate(logits)

    def unlinked(self, values: Array, outcome: Outcome | None) -> tuple[Array, Array]:
        truth, assay = np.exp(self._bag_link.log_cdf(values)), _assay(outcome)
        mean = truth if assay is None else 1 - assay[1] + (assay[0] + assay[1] - 1) * truth
        return mean, np.exp(self._log_slope(values, outcome))

    def means(self, logits: Array, outcome: Outcome | None, extra: Array) -> Array:
        return super().means(logits, outcome, extra)[..., 1:, :]

    def residuals(self, kind: str, logits: Array, outcome: Outcome, extra: Array) -> Array:
        return super().residuals(kind, logits, outcome, extra)[-1:]


def _signs(outcome: Outcome) -> Array:
    return outcome.derived("signs", lambda known: 2.0 * known.labels - 1)


def _assay(outcome: Outcome | None) -> Any:
    """Return each bag's sensitivity and specificity, or None for exact labels."""
    columns = {} if outcome is None else outcome.columns
    if "sensitivity" not in columns and "specificity" not in columns:
        return None
    return np.broadcast_arrays(columns.get("sensitivity", 1.0), columns.get("specificity", 1.0))
