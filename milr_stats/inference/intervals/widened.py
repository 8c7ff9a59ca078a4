"""Whether a fit's covariance is widened, and the covariance that is in force."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy import stats

from milr_stats._support import Array
from milr_stats.fitting.fit import Fit
from milr_stats.frames.bags.sample import Sample
from milr_stats.inference.widening.draws import Draws
from milr_stats.inference.widening.integrated import draw
from milr_stats.inference.widening.roughness import is_rough
from milr_stats.prediction.mixed import MixedPredictor
from milr_stats.prediction.predictor import Predictor


def under_inference(fit: Fit, asked: str, seed: int) -> Fit:
    """Return an unpenalised fit with "auto", "wald" or "widened" inference in force."""
    cov, df = fit.predictor.cov, fit.df_resid_inference
    if fit.is_robust and fit.mle.n_clusters is not None and cov is not None:
        # Few clusters can make a sandwich small by chance, so judge by its upper 95% limit.
        cov = cov * df / stats.chi2.ppf(0.05, df)
    rough = is_rough(fit.likelihood, fit.theta, cov, fit.ending.decisive)
    asked = asked if len(fit.theta) else "wald"
    method = asked if asked != "auto" else "widened" if rough else "wald"
    return fit.with_details(method=method, rough=rough, seed=seed)


def in_force(fit: Fit, method: str | None = None) -> Predictor:
    """Return the predictor with the covariance of a `method` of inference, or of the fit's own.

    Every error, test and interval starts here. `fit.predictor` itself keeps the plain covariance.
    """
    predictor = fit.predictor
    if (method or fit.inference) != "widened":
        return predictor
    if isinstance(predictor, MixedPredictor):
        # The draws integrate over the clusters' variance, which needs no correction for its bias.
        parts = predictor.error_parts
        predictor = replace(predictor, error_parts=replace(parts, factors=parts.factors**0))
    return replace(predictor, cov=fit.remembered("widened", lambda: _widened_covariance(fit)))


def _widened_covariance(fit: Fit) -> Array:
    cov, plain = draws_of(fit).covariance(fit.theta, fit.parameters.is_folded), fit.predictor.cov
    # The draws may have held a parameter at its bound, which does not make it precise.
    held = np.diag(fit.at_bound & fit.parameters.is_of_rule)
    return np.where(held, np.fmax(cov, np.asarray(plain)), cov)


def draws_of(fit: Fit) -> Draws:
    """Return an unpenalised fit's draws from the integrated likelihood."""
    if fit.setup.rows is None:
        fit.setup.sample("Widening")
    # The draws follow the likelihood with any scale maximised out.
    sandwich = fit.profiled_rate * np.asarray(fit.predictor.cov) if fit.is_robust else None
    maxima = [fit.theta, *map(np.array, fit.ending.rivals[:3])]
    rng = np.random.default_rng(fit.mle.seed)
    return draw(fit.likelihood, maxima, sandwich, rng, _weighting_effect(fit))


def _weighting_effect(fit: Fit) -> float:
    """Return Kish's design effect of unequal sampling weights, which a sandwich may well miss."""
    rows = fit.setup.rows
    if not (fit.setup.is_survey and isinstance(rows, Sample)):
        return 1.0
    weights = rows.columns["sampling_weights"]
    copies = rows.columns.get("freq_weights", 1) * (weights > 0)
    return float(np.average((weights / np.average(weights, weights=copies)) ** 2, weights=copies))
