"""What a likelihood ratio is referred to: χ², or what a design, an edge or few clusters ask."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import linalg, stats

from milr_stats.fitting.fit import Fit
from milr_stats.fitting.solvers.objective import Constraint
from milr_stats.likelihood.engine.identification import invert_information

# A statistic below this is zero, but for the errors of the two maxima.
_NO_GAIN = 1e-6


def ratio_pvalue(fit: Fit, statistic: float, constraint: Constraint, spent: int = 1) -> float:
    """Return the p-value of a likelihood ratio, before any widening.

    The full model has `spent` more parameters, which counts those that the hypothesis leaves idle.
    """
    if fit.setup.is_survey:
        return _by_design(fit, statistic, constraint)
    df, has_edge = len(constraint.values), fit.with_an_edge
    nearest = constraint.values @ constraint.fixed
    pinned = np.abs(constraint.free).sum(axis=1) < 1e-9
    if edges := int((has_edge & pinned & (np.abs(nearest) < 1e-9)).sum()):
        # Half the time such an estimate is zero, and adds nothing (Self and Liang 1987).
        free = np.arange(edges + 1)
        tails = np.nan_to_num(stats.chi2.sf(statistic, df - edges + free))
        return 1.0 if statistic < _NO_GAIN else float(stats.binom.pmf(free, edges, 0.5) @ tails)
    few_clusters = "mixed" in fit.traits and fit.details.use_t
    if not few_clusters or linalg.norm(constraint.fixed[:, ~has_edge]) < 1e-9:
        return float(stats.chi2.sf(statistic, spent))
    # Among n clusters, the ratio is n log(1 + W/n) in Wald's W, whose distribution is known.
    predictor: Any = fit.predictor
    factor, freedom = predictor.error_parts.of_all(constraint.fixed)
    with np.errstate(over="ignore"):
        return float(stats.f.sf(freedom * np.expm1(statistic / factor / freedom) / df, df, freedom))


def _by_design(fit: Fit, statistic: float, constraint: Constraint) -> float:
    """Refer the statistic to Σ λ χ²₁, with λ the design effects, by Satterthwaite's F.

    This is Rao and Scott's second-order correction.
    """
    rows = constraint.fixed
    effects = invert_information(rows @ fit.model_cov @ rows.T) @ rows @ fit.predictor.cov @ rows.T
    total = np.trace(effects)
    with np.errstate(all="ignore"):
        df = total**2 / np.trace(effects @ effects)
        return float(stats.f.sf(statistic / total, df, fit.df_resid_inference))
