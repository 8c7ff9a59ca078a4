"""Generalised linear models of bags."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from statsmodels.genmod import families

from milr_stats._compatibility import check_task
from milr_stats._support import check_choice, listing
from milr_stats.fitting import reference
from milr_stats.frames.bags.columns import DOMAINS
from milr_stats.frames.bags.labels import Response
from milr_stats.frames.bags.request import Request
from milr_stats.likelihood.families import Binomial, Exponential, Trials
from milr_stats.likelihood.families.free_dispersion import FreeDispersion
from milr_stats.likelihood.families.glm import COUNTS, MEASURES
from milr_stats.likelihood.families.links import LINKS
from milr_stats.likelihood.pooling import Rule
from milr_stats.likelihood.units.stages import stage_columns
from milr_stats.models.base import DEFAULT_RULE
from milr_stats.models.glm_results import GLMResults
from milr_stats.models.linear import LinearModel

# statsmodels' links for numbers, each with the attributes that are its arguments.
_LINKS = {"Identity": (), "Log": (), "InversePower": (), "InverseSquared": (), "Sqrt": ()}
_LINKS_WITH_ARGUMENTS = {"Power": ("power",), "NegativeBinomial": ("alpha",)}
_RESPONSES = {"Gaussian": "real", **dict.fromkeys(COUNTS, "not negative")}


class MIGLM(LinearModel, stored_as="MIGLM"):
    """A generalised linear model of each bag's outcome, on its instances' pooled predictors.

    Parameters
    ----------
    endog, exog, bags, pooling, offset, counts, freq_weights, sampling_weights, missing
        As in `MILogit`. For a measurement under any link but the logarithm, p acts on the
        predictor in standard deviations of the response, so its units do not matter.
    family : statsmodels family, default ``Gaussian()``
        `Gaussian`, `Poisson`, `NegativeBinomial`, `Gamma`, `InverseGaussian` or `Binomial`,
        with its link.
    exposure : array_like, shape (n_instances,), optional
        Its logarithm is added to the instances' predictors. It needs the log link.
    dispersion : "estimate", optional
        Make a negative binomial's alpha a parameter, in place of the family's own.
    var_weights : array_like, optional
        What each bag's variance is divided by, such as the number of specimens behind its
        measurement; given as `endog` is.
    positive, trials, sensitivity, specificity, stages
        For the binomial family, as in `MILogit`.
    """

    _RESULTS = GLMResults

    def __init__(
        self,
        endog: Any,
        exog: Any,
        bags: Any,
        *,
        family: Any = None,
        dispersion: str | None = None,
        pooling: Rule = DEFAULT_RULE,
        positive: Any = None,
        offset: Any = None,
        exposure: Any = None,
        counts: Any = None,
        trials: Any = None,
        var_weights: Any = None,
        freq_weights: Any = None,
        sampling_weights: Any = None,
        sensitivity: Any = None,
        specificity: Any = None,
        stages: Any = None,
        missing: str | None = None,
    ) -> None:
        own = _own_family(families.Gaussian() if family is None else family)
        if dispersion is not None:
            own = _with_free_alpha(own, dispersion, var_weights is not None)
        if isinstance(own, Exponential):
            if positive is not None:
                raise ValueError("positive= names a class, so it needs family=Binomial().")
            if trials is not None:
                raise ValueError("trials= goes with successes, so it needs family=Binomial().")
            domain = DOMAINS[_RESPONSES.get(own.distribution[0], "positive")]
            response = Response("numeric", domain=domain)
        else:
            if var_weights is not None:
                raise ValueError(
                    "A binomial family takes no var_weights. Give the number of successes as the "
                    "response, and their trials as trials=."
                )
            own = own if trials is None else Trials(own.link)
            response = Response("binary", positive=positive)
        if exposure is not None and own.ratio not in ("rate_ratio", "mean_ratio", "hazard_ratio"):
            raise ValueError("exposure needs the log or cloglog link. For another, give an offset.")
        request = Request.to_fit(
            response,
            bags,
            missing,
            stage_columns(stages),
            offset=offset,
            exposure=exposure,
            counts=counts,
            trials=trials,
            var_weights=var_weights,
            freq_weights=freq_weights,
            sampling_weights=sampling_weights,
            sensitivity=sensitivity,
            specificity=specificity,
        )
        self._enter(endog, exog, request, pooling, own)

    @property
    def family(self) -> Any:
        """The statsmodels family, with its link."""
        own: Any = self._setup.family
        if isinstance(own, Exponential):
            return own.glm
        links = {
            name.lower(): link for name, link in vars(families.links).items() if name[0].isupper()
        }
        return families.Binomial(links[own.link]())

    def fit_reference(self) -> Any:
        """Fit statsmodels' own `GLM` to the bags' mean rows, for use in `compare`.

        A weighted bag is repeated, and an offset is averaged. An estimated alpha needs
        statsmodels' `NegativeBinomial` instead, which has the log link only.
        """
        if isinstance(self._setup.family, FreeDispersion):
            return reference.fit_reference(self._setup, reference.negative_binomial)
        return reference.fit_reference(self._setup, partial(reference.glm, self.family))


def _with_free_alpha(own: Any, dispersion: str, weighted: bool) -> FreeDispersion:
    check_choice("dispersion", dispersion, ("estimate",))
    if not isinstance(own, Exponential) or own.distribution[0] != "NegativeBinomial":
        raise ValueError(
            "dispersion='estimate' needs family=NegativeBinomial(). A measurement's scale is "
            "always estimated, and the errors of counts and trials allow for overdispersion."
        )
    if weighted:
        check_task("var_weights=", {"estimated alpha"})
    return FreeDispersion(("NegativeBinomial", 1.0), own.link)


def _own_family(family: Any) -> Binomial | Exponential:
    """Translate one of statsmodels' families, which must be its own to be saved by name."""
    name, known = type(family).__name__, (*MEASURES, *COUNTS, "Binomial")
    if name not in known or type(family) is not getattr(families, name):
        raise ValueError(
            f"family must be an instance of one of statsmodels' {listing(known)}, such as "
            f"sm.families.Poisson(), not {family!r}."
        )
    arguments = _LINKS | _LINKS_WITH_ARGUMENTS
    offered = list(LINKS if name == "Binomial" else arguments)
    # The lower-case names are statsmodels' older ones for the same links.
    spelt = {link.lower(): link for link in offered}
    link = spelt.get(type(family.link).__name__.lower().replace("_", ""))
    if link is None or type(family.link).__module__ != families.links.__name__:
        raise ValueError(
            f"The link {type(family.link).__name__} is not available for {name}; use one of "
            f"statsmodels' {listing(offered)}."
        )
    distribution = (name, float(family.alpha)) if name == "NegativeBinomial" else (name,)
    _check_variance(family, type(family)(None, *distribution[1:]))
    if name == "Binomial":
        return Binomial(link)
    values = (float(getattr(family.link, attribute)) for attribute in arguments[link])
    # Under any other link than the logarithm, the predictor has the response's units.
    standardized = name in MEASURES and link != "Log" and (name, link) != ("Gaussian", "Identity")
    return Exponential(distribution, (link, *values), standardized=standardized)


def _check_variance(family: Any, fresh: Any) -> None:
    means = np.array([0.1, 0.3, 0.8])
    if not np.allclose(family.variance(means), fresh.variance(means), rtol=1e-12):
        raise ValueError(
            f"The family's variance is not that of a new {type(family).__name__}, and a fit needs "
            "the family's own likelihood. Make it afresh; cov_type='HC1' allows for any variance."
        )
