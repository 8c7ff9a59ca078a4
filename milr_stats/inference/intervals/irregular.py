"""The parameters for which estimate ± t × error cannot serve, and the profiles in its place.

They are those at a bound, and those that run away: the likelihood levels off on one side, so that
the standard error grows faster than the estimate (Hauck and Donner 1977). What is found is
remembered, so that the usual intervals outlive the rows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from scipy import special

from milr_stats._support import Array
from milr_stats.fitting.fit import Fit
from milr_stats.fitting.jackknife import without_clustered_error
from milr_stats.frames.bags.sample import Sample
from milr_stats.inference.intervals.estimand import Profiled, critical_value
from milr_stats.inference.intervals.profile import COSTLY, SMOOTH, Effort, Profile
from milr_stats.inference.intervals.signed_root import SignedRoot, trace
from milr_stats.inference.intervals.widened import in_force
from milr_stats.inference.tests.refit import unit_rows
from milr_stats.inference.widening.integrated import prior_sds
from milr_stats.inference.widening.roughness import SETTLED
from milr_stats.likelihood.engine.threads import serial_blas

# With a larger error of an assay's logit, Wald's interval spans odds of 2,500 to 1.
_VAGUE_ASSAY = 2.0
# In the engine's logits: a deviation that is still not ruled out counts as having no bound. Classes
# get there sooner, since a cluster's chances are by then all 0 or 1, which no quadrature settles.
_WIDEST, _WIDEST_OF_CLASSES = 60.0, 10.0
# Rows × parameters × profiles. Each profile takes some thirty climbs, too many for a summary of
# more than this.
_MOST_WORK = 300_000


def profiled_rows(fit: Fit, method: str | None) -> Iterator[Profiled]:
    """Yield the profiled parameters. Asking for "wald" leaves only p, whose Wald test is void."""
    for at in np.flatnonzero(runaways(fit, method)).tolist():
        yield Profiled(np.array([at]), partial(_of_runaway, fit, at, method))
    if method != "wald":
        yield _remembered(fit, "assay", _near_perfect(fit), _assay_ends)
        deviations = np.flatnonzero(fit.with_an_edge & fit.ending.converged)
        yield _remembered(fit, "deviations", deviations, _ends_from_zero)


def runaways(fit: Fit, method: str | None = None) -> Array:
    """Mark the parameters with a test of zero that is to be the likelihood ratio's."""
    parameters, variances = fit.parameters, np.diag(np.asarray(in_force(fit, method).cov))
    marked = parameters.transformed_by("sinh") & (fit.at_bound | ~(variances < SETTLED**2))
    if method != "wald":
        marked |= fit.at_bound
        marked[list(fit.ending.unbounded) if fit.ending.separated else []] = True
        marked |= _open_ended(fit, method)
    if (method or fit.inference) == "widened":
        marked |= fit.remembered("past the prior", partial(_past_the_prior, fit))
    return marked & parameters.can_be_zero & ~without_clustered_error(fit)


def _open_ended(fit: Fit, method: str | None) -> Array:
    """Mark the coefficients of attention whose 95% profile interval has an open end.

    Once a kind of instance has nearly all the weight, a larger coefficient changes nothing.
    """
    errors = np.sqrt(np.abs(np.diag(np.asarray(fit.predictor.cov))))
    marked = fit.parameters.is_attention & (np.abs(fit.theta) > 1) & (errors > 2 * SETTLED)
    for at in np.flatnonzero(marked).tolist():
        curve = signed_root(fit, at, method)
        marked[at] = curve is not None and np.isinf(curve.ends(0.05)).any()
    return marked


def _past_the_prior(fit: Fit) -> Array:
    """Mark the coefficients that the draws' vague prior moves by more than their standard error.

    A prior of variance v moves an estimate b with error s by about b s² / v.
    """
    parameters, errors = fit.parameters, np.sqrt(np.abs(np.diag(fit.model_cov)))
    marked = np.abs(fit.theta) * errors > prior_sds(fit.likelihood) ** 2
    marked &= parameters.is_slope | parameters.is_attention
    return marked & _is_affordable(fit, marked.sum() + len(fit.ending.unbounded))


def _is_affordable(fit: Fit, n_profiles: int) -> bool:
    work = fit.setup.moments.n_rows * len(fit.theta) * n_profiles
    return isinstance(fit.setup.rows, Sample) and work < _MOST_WORK


def signed_root(fit: Fit, at: int, method: str | None = None) -> SignedRoot | None:
    """Return a runaway's profile, unless it is one of too many, or the rows are gone."""
    widened = (method or fit.inference) == "widened"

    def compute() -> SignedRoot | None:
        of_rule = fit.parameters.is_of_rule[at] and fit.setup.rows is not None
        affordable = of_rule or _is_affordable(fit, len(fit.ending.unbounded))
        return trace(fit, at, widened) if affordable else None

    return fit.remembered(("profile", at, widened), compute)


def _of_runaway(fit: Fit, at: int, method: str | None, alpha: float) -> dict[str, float]:
    if (curve := signed_root(fit, at, method)) is None:
        return {"z": np.nan, "pvalue": np.nan, "ci_lower": -np.inf, "ci_upper": np.inf}
    (lower, upper), pvalue = curve.ends(alpha), curve.pvalue
    z = np.sign(fit.parameters.to_linear(fit.theta)[at]) * critical_value(pvalue, fit.df_of_t)
    return {"z": z, "pvalue": pvalue, "ci_lower": lower, "ci_upper": upper}


def _remembered(fit: Fit, kind: str, rows: Array, find: Callable[..., list[float]]) -> Profiled:
    """`find` returns a parameter's ends as reported."""

    @serial_blas()
    def compute(alpha: float) -> Array:
        return np.array([find(fit, int(at), alpha) for at in rows])

    def columns(alpha: float) -> dict[str, Array]:
        lower, upper = fit.remembered((kind, alpha), partial(compute, alpha)).T
        return {"ci_lower": lower, "ci_upper": upper}

    return Profiled(rows, columns)


def _along(fit: Fit, at: int, effort: Effort, guided: bool) -> Profile:
    """Return the profile of an extra."""
    if fit.setup.rows is None:
        fit.setup.sample(f"The interval of {fit.setup.param_names[at]!r} at another level than 95%")
    row, cov = np.eye(len(fit.theta))[at], fit.predictor.cov if guided else None
    return replace(Profile.along(fit.objective, fit.theta, fit.mle.value, row, cov), effort=effort)


def _near_perfect(fit: Fit) -> Array:
    """Return the positions of the assay's parameters that lie at or near one."""
    vague = fit.at_bound | (np.diag(np.asarray(fit.predictor.cov)) > _VAGUE_ASSAY**2)
    vague &= fit.ending.converged
    return np.flatnonzero(fit.parameters.transformed_by("probability") & vague)


def _critical(fit: Fit, at: int, alpha: float) -> float:
    effect = fit.design_effects(unit_rows([at], len(fit.theta))).item()
    return critical_value(alpha, None) * np.sqrt(effect)


def _assay_ends(fit: Fit, at: int, alpha: float) -> list[float]:
    reach = max(fit.parameters.bounds[at], abs(fit.theta[at]))
    profile = replace(_along(fit, at, SMOOTH, guided=False), limits=(-reach, reach))
    return special.expit(np.clip(profile.ends(_critical(fit, at, alpha)), -reach, reach)).tolist()


def _ends_from_zero(fit: Fit, at: int, alpha: float) -> list[float]:
    """The likelihood is even in such an extra, so its sign can be dropped."""
    theta, parameters = fit.theta, fit.parameters
    size, sign = abs(theta[at]), -1 if theta[at] < 0 else 1
    guided = 0 < np.asarray(fit.predictor.cov)[at, at] < 1 + size**2
    profile = _along(fit, at, COSTLY if "mixed" in fit.traits else SMOOTH, guided)
    widest = max(_WIDEST_OF_CLASSES if fit.setup.family.categorical else _WIDEST, size + 2)
    profile.limits = (0, widest) if sign > 0 else (-widest, 0)
    ends = np.sort(sign * profile.ends(_critical(fit, at, alpha)))
    thetas = np.where(np.arange(len(theta)) == at, np.nan_to_num(ends.clip(0))[:, None], theta)
    with np.errstate(over="ignore"):
        return np.where(ends == np.inf, np.inf, parameters.to_params(thetas)[:, at]).tolist()
