"""statsmodels' families of numbers, with their links."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from scipy import stats
from statsmodels.genmod import families

from milr_stats._support import Array
from milr_stats.frames.bags.layout import Layout
from milr_stats.likelihood.families import deviances
from milr_stats.likelihood.families.family import Family, ResponseSummary, Terms
from milr_stats.likelihood.families.outcome import Outcome
from milr_stats.likelihood.pooling.rule import Pooled, Rule

COUNTS, MEASURES = ("Poisson", "NegativeBinomial"), ("Gaussian", "Gamma", "InverseGaussian")


@dataclass(frozen=True)
class Exponential(Family):
    """A `distribution` and a `link`, each as the name and arguments of statsmodels' class.

    The coefficients do not depend on the `scale`, so it is held fixed in a fit and estimated
    afterwards. Until then it is the null model's. `mean` and `sd` are the responses'. A bag's
    variance is divided by its value in the column "var_weights". If `standardized`, p acts on the
    predictor in the responses' spreads, as it always does under least squares.
    """

    distribution: tuple[Any, ...]
    link: tuple[Any, ...]
    scale: float = 1.0
    mean: float = 1.0
    sd: float = 1.0
    standardized: bool = False

    title: ClassVar[str] = "generalised linear"
    categorical: ClassVar[bool] = False

    @cached_property
    def glm(self) -> Any:
        """statsmodels' own family."""
        link = getattr(families.links, self.link[0])(*self.link[1:])
        return getattr(families, self.distribution[0])(
            link, *self.distribution[1:], check_link=False
        )

    @property
    def is_least_squares(self) -> bool:
        return (self.distribution[0], self.link[0]) == ("Gaussian", "Identity")

    @cached_property
    def size_of_logit(self) -> float:
        """The responses' spread on the link scale, so that no tolerance depends on their units."""
        if self.link[0] == "Log" and self.dispersion is None:
            return 1.0
        return float(self.sd * np.abs(self.glm.link.deriv(np.array([self.mean]))[0]))

    @property
    def _pooled_size(self) -> float:
        """The size of one logit of the engine in what p acts on."""
        return 1.0 if self.is_least_squares or self.standardized else self.size_of_logit

    @property
    def dispersion(self) -> float | None:
        return self.scale if self.distribution[0] in MEASURES else None

    @property
    def ratio(self) -> str | None:
        if self.link[0] != "Log":
            return None
        return "rate_ratio" if self.distribution[0] in COUNTS else "mean_ratio"

    @property
    def traits(self) -> set[str]:
        return super().traits | {"numeric", *["measured"] * (self.distribution[0] in MEASURES)}

    @property
    def tasks(self) -> list[str]:
        unlimited = self.link[0] == "Log" or self.is_least_squares
        return [] if unlimited else ["A link with a limited range"]

    def fitted_to(self, response: ResponseSummary) -> Self:
        if not response.sd > 1e-14 * abs(response.mean):
            raise ValueError(
                f"Every bag has the response {response.mean:g}; a fit needs it to vary."
            )
        with np.errstate(all="ignore"):
            if not np.isfinite(self.glm.link(np.array([response.mean]))) or (
                self.link[0] == "Log" and response.mean <= 0
            ):
                raise ValueError(
                    f"The link {self.link[0]} cannot give the responses' mean, {response.mean:g}. "
                    "Use another link."
                )
        variance = float(self.glm.variance(np.array([response.mean]))[0])
        scale = 1.0 if self.dispersion is None else response.size * response.sd**2 / variance
        return replace(self, scale=scale, mean=response.mean, sd=response.sd)

    def is_like(self, other: Family) -> bool:
        kind = ("distribution", "link", "standardized")
        return all(getattr(self, name) == getattr(other, name, None) for name in kind)

    def at(self, extra: Array) -> Exponential:
        """Return the family without extras, at these values of them."""
        return self

    def is_concave(self, outcome: Outcome) -> bool:
        name, link = self.distribution[0], self.link[0]
        return self.is_least_squares or (link == "Log" and name in (*COUNTS, "Gamma"))

    def class_codes(self, outcome: Outcome) -> Array:
        return np.zeros(len(outcome.labels), dtype=np.intp)

    def start(self, response: ResponseSummary) -> Array:
        return self.glm.link(np.array([response.mean])) / self.size_of_logit

    def common_logit(self, rule: Rule, bag_logits: Array, size: float) -> Array:
        if self.link[0] != "Log" and not self.is_least_squares:
            # Such a link needs a predictor above zero, which the smallest bags must have too.
            return bag_logits
        return rule.common_logit(self.as_pooled(bag_logits), size) / self._pooled_size

    def as_pooled(self, logits: Array) -> Array:
        return logits if self._pooled_size == 1 else self._pooled_size * logits

    def pool_values(self, rule: Rule, logits: Array, layout: Layout) -> Array:
        return rule.values(self.as_pooled(logits), layout) / self._pooled_size

    def pool(self, rule: Rule, logits: Array, layout: Layout) -> Pooled:
        size, inner = self._pooled_size, rule.pool(self.as_pooled(logits), layout)
        if (extra := inner.extra) is not None:
            extra = extra._replace(slope=extra.slope / size, bend=extra.bend / size)
        return Pooled(inner.logits / size, inner.slopes, lambda r: inner.curvature(size * r), extra)

    def unlinked(self, values: Array, outcome: Outcome | None) -> tuple[Array, Array]:
        linear, link = self.size_of_logit * values, self.glm.link
        return link.inverse(linear), self.size_of_logit * link.inverse_deriv(linear)

    def _mean(self, logits: Array) -> Array:
        return self.glm.link.inverse(self.size_of_logit * logits.astype(float, copy=False))

    def _bend(self, logits: Array) -> Array:
        """Return the second derivative of the mean."""
        return self.size_of_logit**2 * self.glm.link.inverse_deriv2(self.size_of_logit * logits)

    def deviances(self, logits: Array, outcome: Outcome) -> Array:
        """Return each bag's deviance; infinite where the family cannot have that mean."""
        mean, y, (name, *alpha) = self._mean(logits[..., 0, :]), outcome.labels, self.distribution
        if name == "Gaussian":
            return _weighted((y - mean) ** 2, outcome)
        possible = (mean > 0) & (mean < np.inf)
        mean = np.where(possible, mean, 1)
        if name == "InverseGaussian":
            found = (y / mean - 1) ** 2 / y
        else:
            half = (
                deviances.gap(y / mean) if name == "Gamma" else deviances.of_counts(y, mean, *alpha)
            )
            found = 2 * half
        return _weighted(np.where(possible, found, np.inf), outcome)

    def saturated(self, outcome: Outcome) -> Array:
        """Return each bag's log-likelihood where its mean is its response."""

        def compute(known: Outcome) -> Array:
            y, (name, *alpha) = known.labels, self.distribution
            if name in COUNTS:
                added = deviances.overdispersion(y, *alpha) if alpha else 0
                return _weighted(deviances.saturated_poisson(y) + added, known)
            scale = self.scale / var_weights(known)
            found = -np.log(2 * np.pi * scale * self.glm.variance(y)) / 2
            return found - deviances.stirling(scale) if name == "Gamma" else found

        return outcome.derived(self, compute)

    def loglike(self, logits: Array, outcome: Outcome, extra: Array) -> Array:
        return self.saturated(outcome) - self.deviances(logits, outcome) / (2 * self.scale)

    def terms(self, logits: Array, outcome: Outcome, extra: Array) -> Terms:
        # ℓ′ = (y − μ) μ′ / φV, so −ℓ″ = μ′² / φV − (y − μ)(μ″ − μ′² V′/V) / φV.
        mean, slope = self.unlinked(logits, outcome)
        variance = self.glm.variance(mean)
        spread = self.scale / var_weights(outcome) * variance
        misfit, excess = (outcome.labels - mean) / spread, None
        if not self.is_least_squares:
            rate = self.glm.variance.deriv(mean[0]) / variance
            excess = misfit * (slope**2 * rate - self._bend(logits))
        weight = slope**2 / spread
        return Terms(self.loglike(logits, outcome, extra), misfit * slope, weight, excess)

    def residuals(self, kind: str, logits: Array, outcome: Outcome, extra: Array) -> Array:
        mean, held = self._mean(logits), self.at(extra)
        errors = outcome.labels - mean
        if kind == "deviance":
            return np.sign(errors) * np.sqrt(held.deviances(logits, outcome))
        if kind == "pearson":
            return errors * np.sqrt(var_weights(outcome) / held.glm.variance(mean))
        return errors

    def count_moments(self, logits: Array, outcome: Outcome) -> tuple[Any, ...]:
        """Return each count less its mean, its variance V, and V′ and V″ in that mean."""
        weights, alpha = var_weights(outcome), sum(self.distribution[1:])
        mean = self._mean(logits[0])
        errors, variance = weights * (outcome.labels - mean), weights * mean * (1 + alpha * mean)
        return errors, variance, 1 + 2 * alpha * mean, 2 * alpha / weights

    def _frozen(self, logits: Array, outcome: Outcome) -> Any:
        """Return SciPy's distribution of each bag's response; of a count, times its weight."""
        mean, weights, (name, *alpha) = (
            self._mean(logits[0]),
            var_weights(outcome),
            self.distribution,
        )
        if name not in COUNTS:
            return self.glm.get_distribution(mean, self.scale / weights)
        if name == "Poisson":
            return stats.poisson(weights * mean)
        return stats.nbinom(weights / alpha[0], 1 / (1 + alpha[0] * mean))

    def log_tails(self, logits: Array, outcome: Outcome, extra: Array) -> Array:
        frozen, y = self.at(extra)._frozen(logits, outcome), outcome.labels
        if self.distribution[0] not in COUNTS:
            return np.array([frozen.logcdf(y), np.full(len(y), -np.inf), frozen.logsf(y)])
        counts = np.rint(totals := _weighted(y, outcome))
        if (broken := ~np.isclose(totals, counts, 1e-12, 1e-8)).any():
            raise ValueError(
                f"Quantile residuals need whole counts, not {totals[broken][0]:g}. Use "
                "resid_pearson; or for rates, fit the counts with exposure=."
            )
        return np.array([frozen.logcdf(counts - 1), frozen.logpmf(counts), frozen.logsf(counts)])

    def draw(
        self, logits: Array, outcome: Outcome, extra: Array, rng: np.random.Generator
    ) -> dict[str, Array]:
        drawn = self.at(extra)._frozen(logits, outcome).rvs(random_state=rng).astype(float)
        return {"labels": drawn / var_weights(outcome) if self.distribution[0] in COUNTS else drawn}


def var_weights(outcome: Outcome) -> Any:
    return outcome.columns.get("var_weights", 1.0)


def _weighted(values: Array, outcome: Outcome) -> Array:
    return values * var_weights(outcome) if "var_weights" in outcome.columns else values
