"""A fit by maximum likelihood, with its covariance."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from milr_stats._support import Array, check_choice
from milr_stats.fitting import overdispersion
from milr_stats.fitting.bounds import held_at_bounds
from milr_stats.fitting.covariance import Sandwich
from milr_stats.fitting.dispersion import at_estimated_scale, reported_loglike
from milr_stats.fitting.fit import Fit
from milr_stats.fitting.records import Inference
from milr_stats.fitting.setup import Setup
from milr_stats.fitting.solvers.maximum import Search, maximize
from milr_stats.fitting.solvers.objective import Objective
from milr_stats.fitting.trouble import BLURRED, ending
from milr_stats.likelihood.engine.derivatives import Level
from milr_stats.likelihood.engine.identification import check_identified, invert_information
from milr_stats.likelihood.engine.likelihood import Likelihood
from milr_stats.likelihood.penalties.jeffreys import Jeffreys
from milr_stats.prediction.predictor import Predictor

# A variance whose root the solver has brought this close to zero is zero.
_ZERO_ROOT = 1e-7
# A total of counts below which rounding is no matter, and the share of a variance that it may move.
_SAFE_TOTAL, _MOST_ROUNDING = 1e6, 0.02


def fit_likelihood(
    setup: Setup, search: Search, sandwich: Sandwich, information: str | None, firth: bool
) -> Fit:
    likelihood, parameters = setup.likelihood, setup.parameters
    information = _kind_of_information(setup, information)
    if firth:
        setup.check("firth=True")
    check_identified(likelihood, setup.spec.names)
    if setup.family.dispersion is not None and setup.nobs <= len(parameters):
        raise ValueError("The scale needs more bags than parameters. Use fewer terms.")

    found, runaway = maximize(Objective(likelihood, [Jeffreys()] * firth), search)
    theta, point, value, llf = found.theta, found.point, found.value, found.value
    theta = np.where(parameters.transformed_by("square") & (np.abs(theta) < _ZERO_ROOT), 0.0, theta)
    fitted = at_estimated_scale(likelihood, theta, len(theta))
    if firth or information == "observed" or fitted is not likelihood or parameters.of_rule:
        point = fitted.evaluate(
            parameters.inside(theta),
            Level.OBSERVED if information == "observed" else Level.EXPECTED,
        )
        value, llf = (value if firth else point.value), point.value
    if fitted is not likelihood:
        llf = reported_loglike(likelihood, theta, len(theta))
    curvature = held_at_bounds(getattr(point, information), parameters, theta)
    bread = invert_information(curvature)
    if sandwich.adapts and overdispersion.is_shown(fitted, theta, bread):
        sandwich = replace(sandwich, kind="HC3")
    scale = overdispersion.pearson_scale(fitted, theta) if sandwich.kind == "HC3" else None
    cov, n_clusters, in_one_cluster = sandwich.estimate(fitted, theta, bread)
    ended = ending(setup, search.method, found, llf, runaway, search.maxiter)
    if not ended.unbounded and _is_blurred(fitted, theta, curvature):
        ended = replace(ended, converged=False, trouble=BLURRED)
    return Fit(
        setup,
        Predictor(setup.spec, setup.rule, fitted.family, parameters, theta, cov),
        ended,
        Inference(
            sandwich.kind,
            information,
            firth,
            value,
            n_clusters,
            sandwich.clusters,
            use_t=sandwich.uses_t,
            n_strata=sandwich.n_strata,
            design=sandwich.design,
            effective_params=float((curvature * cov).sum()) if setup.is_survey else None,
            n_starts=search.n_starts,
            joined=sandwich.joined,
            ways=sandwich.ways,
            crossed=None if sandwich.clusters is None else sandwich.crossed,
            in_one_cluster=in_one_cluster,
            overdispersion=scale,
        ),
    )


def _is_blurred(likelihood: Likelihood, theta: Array, information: Array) -> bool:
    """Whether rounding moves the errors of an integrated likelihood.

    Its information is the difference of two terms that each grow with the counts.
    """
    moments, counted = likelihood.moments, "measured" not in likelihood.family.traits
    if (
        not (likelihood.unit.precision and counted)
        or moments.response_mean * moments.nobs < _SAFE_TOTAL
    ):
        return False
    nearby = (likelihood.evaluate(theta + step, Level.OBSERVED).observed for step in (-1e-9, 1e-9))
    own, *others = (np.diag(invert_information(one)) for one in (information, *nearby))
    return (
        not np.allclose(others, own, rtol=_MOST_ROUNDING, atol=0)
        or np.linalg.eigvalsh(information)[0] < 0
    )


def _kind_of_information(setup: Setup, asked: Any) -> str:
    if asked is None:
        return "expected" if setup.unit.has_expected_information else "observed"
    check_choice("information", asked, ("expected", "observed"))
    if asked == "expected":
        setup.check("information='expected'")
    return asked
