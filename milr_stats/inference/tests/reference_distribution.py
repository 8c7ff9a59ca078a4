"""What a likelihood ratio or a score statistic is referred to.

It is χ², unless a sandwich, the edge of a parameter's range, few clusters or the search among key
instances asks for another distribution.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from scipy import linalg, stats

from milr_stats._support import Array
from milr_stats.fitting.covariance import Sandwich
from milr_stats.fitting.fit import Fit
from milr_stats.fitting.jackknife import rests_on_one_cluster
from milr_stats.fitting.solvers.objective import Constraint
from milr_stats.frames.bags.sample import Sample
from milr_stats.likelihood.engine.derivatives import Level
from milr_stats.likelihood.engine.identification import invert_information

#: Takes statistics to their p-values.
Tail: TypeAlias = Callable[[Any], Any]

# A statistic below this is zero, but for the errors of the two maxima.
_NO_GAIN = 1e-6


def upper_tail(
    fit: Fit, constraint: Constraint, df: float | None = None, restricted: Array | None = None
) -> Tail:
    """Return the null distribution's tail for a constraint, with `df` if not its number of rows.

    Design effects are taken at the estimate or, where that has no errors, at the `restricted` one.
    """
    if rests_on_one_cluster(fit, constraint.fixed).any():
        return lambda statistic: np.nan * statistic
    count, has_edge = len(constraint.values), fit.with_an_edge
    df = count if df is None else df
    nearest = constraint.values @ constraint.fixed
    pinned = np.abs(constraint.free).sum(axis=1) < 1e-9
    if edges := int((has_edge & pinned & (np.abs(nearest) < 1e-9)).sum()):
        # An edge has no sandwich of its own, so the other parameters' design effect stands in.
        effects = fit.design_effects(np.eye(len(has_edge))[~has_edge])
        return lambda statistic: _at_edges(statistic / max(effects.mean(), 1), df, edges)
    if fit.is_robust:
        effects = _design_effects(fit, constraint.fixed, restricted)
        with np.errstate(all="ignore"):
            # Rao and Scott's second-order correction: Σ λ χ²₁, as Satterthwaite's F.
            mean, evenness = np.trace(effects) / count, np.trace(effects) ** 2 / count
            evenness /= np.trace(effects @ effects)
        freedom = fit.df_resid_inference
        return lambda statistic: stats.f.sf(statistic / mean / df, evenness * df, freedom)
    few_clusters = "mixed" in fit.traits and fit.mle.use_t
    if not few_clusters or linalg.norm(constraint.fixed[:, ~has_edge]) < 1e-9:
        return lambda statistic: stats.chi2.sf(statistic, df)
    predictor: Any = fit.predictor
    factor, freedom = predictor.error_parts.of_all(constraint.fixed)

    def among_few_clusters(statistic: Any) -> Any:
        # Among n clusters, the ratio is n log(1 + W/n) in Wald's W, whose distribution is known.
        with np.errstate(over="ignore"):
            return stats.f.sf(freedom * np.expm1(statistic / factor / freedom) / df, df, freedom)

    return among_few_clusters


def _at_edges(statistic: float, df: float, edges: int) -> float:
    """Half the time an estimate at an edge is zero, and adds nothing (Self and Liang 1987)."""
    free = np.arange(edges + 1)
    tails = np.nan_to_num(stats.chi2.sf(statistic, df - edges + free))
    return 1.0 if statistic < _NO_GAIN else float(stats.binom.pmf(free, edges, 0.5) @ tails)


def _design_effects(fit: Fit, rows: Array, theta: Array | None) -> Array:
    """Return the matrix whose eigenvalues λ are the design effects of `rows` @ theta."""
    plain, robust = fit.model_cov, np.asarray(fit.predictor.cov)
    if theta is not None and isinstance(fit.setup.rows, Sample):
        theta, likelihood = fit.parameters.inside(theta), fit.likelihood
        point = likelihood.evaluate(theta, Level.EXPECTED)
        bread = invert_information(point.expected)
        meat = Sandwich.of_fit(fit.setup, fit.mle).spread(likelihood.scores(theta))
        plain, robust = bread / fit.profiled_rate_at(point.value), bread @ meat @ bread
    return invert_information(rows @ plain @ rows.T) @ rows @ robust @ rows.T
