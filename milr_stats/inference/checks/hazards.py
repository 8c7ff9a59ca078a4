"""Whether hazards are proportional: Schoenfeld's residuals, and the test of R's `cox.zph`.

The slopes of a bag's pooled predictor in the coefficients take the place of its covariates.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from scipy import linalg, stats

from milr_stats._support import Array
from milr_stats.fitting.covariance import Sandwich
from milr_stats.fitting.fit import Fit
from milr_stats.likelihood.engine.products import dense
from milr_stats.likelihood.families import Outcome
from milr_stats.likelihood.families.cox import Risks
from milr_stats.likelihood.families.risk_sets import RiskSets

# A share of a term's information, or of a risk set, that is only rounding.
_ROUNDING = 1e-9


def schoenfeld_residuals(fit: Fit) -> pd.DataFrame:
    ids, names = fit.setup.sample("A residual").grouping.ids, fit.setup.spec.names
    risks, rows = _at_fit(fit)
    rows = rows[:, : len(names)]
    residuals = rows - risks.at_failure(risks.means(rows))
    return pd.DataFrame(np.where(risks.failed > 0, residuals, np.nan), ids, names)


def hazards_test(fit: Fit) -> pd.DataFrame:
    """Test, by its score, that each coefficient w is not w + γ g(t), with g from Kaplan–Meier."""
    setup, width = fit.setup, len(fit.setup.spec.names)
    fit.check("hazards_test()")
    outcome = setup.outcome("hazards_test()")
    if not width:
        raise ValueError("hazards_test() needs a model with covariates.")
    if not fit.ending.converged:
        raise ValueError(f"hazards_test() needs a fit that converged. {fit.ending.trouble}")
    risks, rows = _at_fit(fit)
    failures = risks.totals.sum(axis=0)
    rows = rows - np.average(rows, axis=0, weights=outcome.weights)
    rows = (rows / fit.parameters.scale)[:, ~fit.at_bound]
    g = _failed_before(outcome, risks.sets.times[risks.moments])
    if len(np.unique(g[risks.sets.compares[risks.moments]])) < 2:
        raise ValueError(
            "hazards_test() needs failures at two different times at least, each while another "
            "bag is at risk. Check the times, and any entry and strata."
        )
    g = (g - np.average(g, weights=failures))[:, None]

    def scores(by_term: Array) -> Array:
        own = risks.failed * risks.at_failure(by_term) - risks.exposed(by_term)
        return own * rows + risks.from_means(rows, by_term)

    def information(by_term: Array) -> Array:
        mass = outcome.weights * risks.exposed(by_term)[:, 0]
        return (rows.T * mass) @ rows - risks.squared_means(rows, by_term)

    # Take from γ's score what refitting the other parameters would absorb.
    shared, whole = information(g)[:, :width], information(g**2)[:width, :width]
    absorbed = linalg.pinvh(information(np.ones_like(g))) @ shared
    efficient = scores(g)[:, :width] - scores(np.ones_like(g)) @ absorbed
    variance = whole - shared.T @ absorbed
    lengths = np.sqrt(np.maximum(np.diag(whole), 1e-300))
    score, details = outcome.weights @ efficient / lengths, fit.mle
    meat = Sandwich.of_fit(setup, details).spread(efficient) if fit.is_robust else variance
    variance, meat = (matrix / np.outer(lengths, lengths) for matrix in (variance, meat))

    terms = [*setup.spec.term_columns.items(), ("all", range(width))]
    found = [
        _test(fit, score[at], variance[np.ix_(at, at)], meat[np.ix_(at, at)]) for _, at in terms
    ]
    return pd.DataFrame(found, [name for name, _ in terms], ["statistic", "df", "pvalue"])


def _test(fit: Fit, score: Array, information: Array, meat: Array) -> tuple[float, int, float]:
    """Test the directions on which there is information; with clusters, by Hotelling's F."""
    values, vectors = np.linalg.eigh(information)
    vectors = vectors[:, values > _ROUNDING]
    df, clustered = vectors.shape[1], fit.mle.n_clusters is not None
    left = fit.df_resid_inference - df + 1
    if not df or (clustered and left < 1):
        return np.nan, df, np.nan
    score = score @ vectors
    statistic = float(score @ linalg.pinvh(vectors.T @ meat @ vectors) @ score)
    if not clustered:
        return statistic, df, float(stats.chi2.sf(statistic, df))
    return (
        statistic,
        df,
        float(stats.f.sf(statistic * left / df / fit.df_resid_inference, df, left)),
    )


def _at_fit(fit: Fit) -> tuple[Risks, Array]:
    """Return the risk sets' sums, and each bag's slopes in all the parameters."""
    (found,) = fit.likelihood.per_unit(fit.theta, _risks_and_slopes)
    return found


def _risks_and_slopes(state: Any) -> tuple[Risks, Array]:
    slopes = dense(state.combined(np.ones((1, state.layout.n_bags))))
    return state.family.risks(state.pooled.logits, state.outcome), slopes


def _failed_before(outcome: Outcome, times: Array) -> Array:
    """Return one less the Kaplan–Meier curve of all the bags together, just before these times.

    A time at which all who are at risk fail is passed over. Under delayed entry it would end the
    curve before the others had entered.
    """
    sets = RiskSets.of(outcome.changed(strata=np.zeros(len(outcome.labels), dtype=np.intp)))
    at_risk = np.maximum(sets.at_risk(np.ones(len(sets.moment))), 1e-300)
    shares = np.where(at_risk > sets.failures * (1 + _ROUNDING), sets.failures / at_risk, 0)
    curve = np.append(1, np.cumprod(1 - shares[::-1]))
    return 1 - curve[np.searchsorted(sets.times[::-1], times)]
