"""A fit in the words of a journal's Methods section."""

from __future__ import annotations

from typing import Any

import statsmodels

from milr_stats._support import VERSION, listing
from milr_stats.fitting.fit import Fit, fit_of
from milr_stats.frames.bags.clusters import levels_of
from milr_stats.frames.bags.columns import ASSAY
from milr_stats.inference.intervals.coefficients import profiled_names
from milr_stats.likelihood.families import Cox, Ordered
from milr_stats.likelihood.pooling import Aggregate, Rule
from milr_stats.likelihood.pooling.sized import SizedAggregate
from milr_stats.likelihood.units.stages import assay_in_words, has_stages
from milr_stats.prediction.mixed import CrossedPredictor

_RULES = {
    "Geometric": "The bag's linear predictor was the mean of its instances'",
    "NoisyOr": "A bag was taken to be positive if any of its instances was, independently of the "
    "others (the noisy-or rule)",
    "Mean": "The bag's probability was the mean of its instances' (Xu and Frank 2004)",
    "Softmax": "The bag's probability was a softmax-weighted mean of its instances', with "
    "sharpness {rule.alpha:g} (Ray and Craven 2005)",
    "Attention": "The bag's linear predictor was a weighted mean of its instances', with weights "
    "that were log-linear in covariates and estimated with the coefficients (attention pooling; "
    "Ilse et al. 2018)",
}
_INPUTS = {
    "offset": "an offset",
    "exposure": "an exposure",
    "trials": "each bag's number of trials",
    "freq_weights": "frequency weights",
    "var_weights": "variance weights",
    "sampling_weights": "sampling weights",
    "strata": "a baseline hazard for each stratum",
    "entry": "delayed entry",
}
_SANDWICHES = {
    "HC0": "a heteroskedasticity-consistent sandwich (HC0)",
    "HC1": "a heteroskedasticity-consistent sandwich (HC1)",
    "HC3": "a heteroskedasticity-consistent sandwich (HC3)",
    "CR3": "the one-step jackknife (CR3) over {clusters}",
    "survey": "the design-based sandwich over {count:,} sampling units",
}
_TUNED = {
    "min": "chosen by cross-validation",
    "1se": "chosen by cross-validation with the one-standard-error rule",
    "bic": "chosen by BIC",
    None: "fixed in advance",
}


def methods(results: Any) -> str:
    """Return the model, the bags, the rule, the estimator, the covariance and the software."""
    fit = fit_of(results)
    sentences = [
        _model(results, fit),
        *_bags(fit),
        *_rule(fit),
        *_choice(fit),
        *_inputs(fit),
        *_estimator(fit),
        *(_inference(fit) if fit.is_mle else []),
        f"Analyses used milr_stats {VERSION} with statsmodels {statsmodels.__version__}",
    ]
    return " ".join(f"{sentence}." for sentence in sentences)


def _joined(parts: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))


def _model(results: Any, fit: Fit) -> str:
    spec, family, detail = fit.setup.spec, fit.setup.family, ""
    if isinstance(family, Cox):
        name = "Cox proportional hazards regression"
        detail = f", with {family.ties.title()}'s method for ties"
    elif isinstance(family, Ordered):
        name = f"cumulative {family.link} regression"
    elif spec.classes and spec.multinomial:
        name = "multinomial logistic regression"
        detail = f", with {spec.classes.baseline} as the baseline class"
    elif hasattr(results, "family"):
        name, glm = "generalised linear model", results.family
        detail = f" ({type(glm).__name__} family, {type(glm.link).__name__.lower()} link)"
    else:
        name = "logistic regression"
    terms = f"{spec.design.formula}" if spec.design else f"{spec.response} on {listing(spec.names)}"
    return f"We fitted a multiple-instance {name}{detail}: {' '.join(terms.split())}"


def _bags(fit: Fit) -> list[str]:
    moments, data = fit.setup.moments, fit.setup.data_summary
    sizes = " to ".join(dict.fromkeys(f"{n:,}" for n in (data.smallest_bag, data.largest_bag)))
    found = [
        f"The outcome was observed on {moments.n_bags:,} groups (bags) that held "
        f"{moments.n_instances:,} instances, {sizes} each"
    ]
    if data.dropped_rows:
        found.append(
            f"Missing values removed {data.dropped_rows:,} of the rows, and with them "
            f"{data.dropped_bags:,} of the bags"
        )
    return found


def _rule(fit: Fit) -> list[str]:
    rule, moments = fit.setup.rule.as_given, fit.setup.moments
    if moments.n_instances == moments.n_bags:
        return []
    if isinstance(rule, SizedAggregate):
        return [*_pooling(fit, rule.without_size), "Log bag size had a coefficient of its own"]
    return _pooling(fit, rule)


def _choice(fit: Fit) -> list[str]:
    if (choice := fit.setup.choice) is None or fit.setup.moments.mean_size == 1:
        return []
    if choice.reasons:
        return [choice.in_words().removesuffix(".")]
    return ["That rule is the default, which tests at the 0.1% level did not reject"] * fit.is_mle


def _pooling(fit: Fit, rule: Rule) -> list[str]:
    if not isinstance(rule, Aggregate):
        own = _RULES.get(type(rule).__name__, "The instances were pooled by {rule!r}")
        return [own.format(rule=rule)]
    inner = "mean" if rule.normalize else "Σ"
    p = "estimated with the coefficients" if rule.extras else f"fixed at {rule.p:g}"
    units = "" if fit.parameters.size_of_logit == 1 else ", in standard deviations of the outcome,"
    return [
        f"The instances' linear predictors η{units} were pooled by a smooth maximum, "
        f"(1/p) log {inner} exp(pη) (He et al. 2010), with p {p}"
    ]


def _inputs(fit: Fit) -> list[str]:
    spec = fit.setup.spec
    parts = [words for name, words in _INPUTS.items() if name in spec.sources]
    parts += [
        f"the assay's {side} ({assay_in_words(spec.sources[side], 'given by bag')})"
        for side in ASSAY
        if side in spec.sources
    ]
    parts += ["the results of all retests"] * has_stages(spec)
    if names := [level.name for level in levels_of(spec)]:
        parts.append(f"normal random intercepts for {_joined(names)}")
    return [f"The model included {_joined(parts)}"] if parts else []


def _estimator(fit: Fit) -> list[str]:
    if fit.predictor.kernel is not None:
        return [
            "The instances' predictor had a Gaussian-process prior with a squared-exponential "
            f"kernel of length scale {fit.predictor.kernel.length_scale:.3g}, and intervals are "
            "from Laplace's approximation at the posterior mode"
        ]
    if not fit.is_mle:
        penalty = fit.penalty
        return [
            f"The likelihood was maximised under a penalty ({penalty.name}) of strength "
            f"{penalty.alpha:.3g}, {_TUNED[penalty.chosen_by]}, so there are no standard errors"
        ]
    kind = "partial likelihood" if isinstance(fit.setup.family, Cox) else "likelihood"
    found = f"Parameters were estimated by maximum {kind}"
    found += " with Firth's correction" * fit.mle.firth
    if "mixed" in fit.traits:
        crossed = isinstance(fit.predictor, CrossedPredictor)
        by = "Laplace's approximation" if crossed else "adaptive quadrature"
        found += f", integrating over the random intercepts by {by}"
    if fit.ending.separated:
        return [found, "The data showed separation, so some estimates are not finite"]
    return [found, *["The fit did not converge"] * (not fit.ending.converged)]


def _inference(fit: Fit) -> list[str]:
    plain = _plain_covariance(fit)
    if fit.inference == "widened":
        found = [
            "Because such a likelihood can have many local maxima, the covariance was taken as the "
            "mean squared deviation from the estimate of 2,000 Monte Carlo draws from the "
            "integrated likelihood" + (f", scaled to agree with {plain}" if fit.is_robust else "")
        ]
    else:
        found = [f"The covariance was {plain}"]
    if (df := fit.df_of_t) is None:
        reference = "the normal distribution"
    elif "mixed" in fit.traits:
        reference = "Student's t with Satterthwaite's degrees of freedom"
    else:
        reference = f"Student's t with {df:.10g} degrees of freedom"
    found.append(f"Two-sided Wald tests and confidence intervals from it refer to {reference}")
    if names := profiled_names(fit):
        found.append(f"For {_joined(names)}, the profile likelihood was used instead")
    return found


def _plain_covariance(fit: Fit) -> str:
    mle = fit.mle
    if not fit.is_robust:
        return f"the inverse of the {mle.information} information"
    words = _SANDWICHES.get(mle.cov_type, "the cluster-robust sandwich (CR1) over {clusters}")
    strata = f" in {mle.n_strata:,} strata" if mle.n_strata > 1 else ""
    count = mle.n_clusters or 0
    clusters = f"{count:,} clusters"
    if len(mle.ways) > 1:
        clusters = _joined([f"{n:,} clusters of {name}" for name, n in mle.ways]) + ", in two ways"
    if mle.overdispersion is not None:
        strata += f", to allow for overdispersion (Pearson's scale {mle.overdispersion:.2f})"
    return words.format(clusters=clusters, count=count) + strata
