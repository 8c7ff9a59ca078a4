"""Whether a fit's inference is widened, and the draws that widen it."""

from __future__ import annotations

import numpy as np
from scipy import stats

from milr_stats.fitting.fit import Fit
from milr_stats.frames.bags.sample import Sample
from milr_stats.inference.widening.draws import Draws
from milr_stats.inference.widening.integrated import draw
from milr_stats.inference.widening.roughness import is_rough


def under_inference(fit: Fit, asked: str, seed: int) -> Fit:
    """Return an unpenalised fit with "auto", "wald" or "widened" inference in force."""
    cov, df = fit.predictor.cov, fit.df_resid_inference
    if fit.is_robust and fit.details.n_clusters is not None and cov is not None:
        # Few clusters can make a sandwich small by chance, so judge by its upper 95% limit.
        cov = cov * df / stats.chi2.ppf(0.05, df)
    rough = is_rough(fit.likelihood, fit.theta, cov, fit.ending.decisive)
    asked = asked if len(fit.theta) else "wald"
    method = asked if asked != "auto" else "widened" if rough else "wald"
    return fit.with_details(method=method, rough=rough, seed=seed)


def draws_of(fit: Fit) -> Draws:
    """Return an unpenalised fit's draws from the integrated likelihood."""

    def compute() -> Draws:
        if fit.setup.rows is None:
            fit.setup.sample("Widening")
        # The draws follow the likelihood with any scale maximised out.
        sandwich = fit.profiled_rate * np.asarray(fit.predictor.cov) if fit.is_robust else None
        rng = np.random.default_rng(fit.details.seed)
        maxima = [fit.theta, *map(np.array, fit.ending.rivals[:3])]
        return draw(fit.likelihood, maxima, sandwich, rng, _weighting_effect(fit))

    return fit.remembered("draws", compute)


def _weighting_effect(fit: Fit) -> float:
    """Return Kish's design effect of unequal sampling weights, which a sandwich may well miss."""
    rows = fit.setup.rows
    if not (fit.setup.is_survey and isinstance(rows, Sample)):
        return 1.0
    weights = rows.columns["sampling_weights"]
    copies = rows.columns.get("freq_weights", 1) * (weights > 0)
    return float(np.average((weights / np.average(weights, weights=copies)) ** 2, weights=copies))
