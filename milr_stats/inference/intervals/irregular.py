"""The parameters for which Wald's interval cannot serve, and the profiles that take its place.

Each function says which they are in a fit. What it finds is remembered, so that the usual
intervals outlive the rows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import interpolate, special, stats

from milr_stats._records import Record
from milr_stats._support import Array, generator
from milr_stats.fitting.fit import Fit
from milr_stats.fitting.solvers.search import find_maximum
from milr_stats.frames.bags.sample import Sample
from milr_stats.inference.intervals.estimand import Profiled, critical_value, two_sided
from milr_stats.inference.intervals.profile import COSTLY, HURRIED, SMOOTH, Effort, Profile
from milr_stats.inference.tests.maxima import near_rivals
from milr_stats.inference.tests.refit import constraint_on, unit_rows
from milr_stats.likelihood.engine.threads import map_in_order, serial_blas

# With a smaller error in asinh(p) the profile is as good as a parabola, and refits can be spared.
_PRECISE = 0.1
# Places in asinh(p) on each side of zero, and in standard errors from the estimate.
_N_PLACES, _NEARBY = 7, (-3.0, -2.0, -1.0, 1.0, 2.0, 3.0)
# A fall in log-likelihood that no test would accept. The profile is not followed further.
_HOPELESS = 25.0
# With a larger error of an assay's logit, Wald's interval spans odds of 2,500 to 1.
_VAGUE = 2.0
# In the engine's logits: a deviation that is still not ruled out counts as having no bound. Classes
# get there sooner, since a cluster's chances are by then all 0 or 1, which no quadrature settles.
_WIDEST, _WIDEST_OF_CLASSES = 60.0, 10.0
# Rows × parameters × runaways. Each runaway takes some fifty climbs, too many for a
# summary of more than this.
_MOST_WORK = 300_000
# A short search for the test. If it falls short, the p-value of the draws is the larger and counts.
_MOST_STARTS = 4


def irregular(fit: Fit, method: str | None, df_of_p: float | None) -> Iterator[Profiled]:
    """Yield the profiled parameters. Asking for "wald" leaves only p, whose Wald test is void."""
    at, legacy_t = fit.parameters.position("p"), fit.details.legacy and "mixed" in fit.traits
    if at is not None and (curve := fit.remembered("p", partial(_trace_p, fit, at))) is not None:
        names = ("z",) if legacy_t and fit.details.use_t else None
        yield Profiled(np.array([at]), partial(curve.columns, df=df_of_p, names=names))
    if method not in (None, "widened"):
        return
    yield _remembered(fit, "assay", near_perfect(fit), _assay_ends)
    yield _remembered(
        fit, "deviations", np.flatnonzero(fit.with_an_edge & fit.ending.converged), _ends_from_zero
    )
    if fit.ending.separated and (method or fit.inference) == "widened":
        yield _remembered(fit, "runaways", np.array(fit.ending.unbounded), _one_sided)


def _remembered(fit: Fit, kind: str, rows: Array, find: Callable[..., list[float]]) -> Profiled:
    """`find` returns a parameter's ends as reported, perhaps after its p-value."""

    @serial_blas()
    def compute(alpha: float) -> Array:
        return np.array([find(fit, int(at), alpha) for at in rows])

    def columns(alpha: float) -> dict[str, Array]:
        *tested, lower, upper = fit.remembered((kind, alpha), partial(compute, alpha)).T
        test = {"z": np.nan * lower, "pvalue": tested[0]} if tested else {}
        return test | {"ci_lower": lower, "ci_upper": upper}

    return Profiled(rows, columns)


def _along(fit: Fit, at: int, theta: Array, effort: Effort, guided: bool = True) -> Profile:
    """Return the profile of an extra."""
    if fit.setup.rows is None:
        fit.setup.sample(f"The interval of {fit.setup.param_names[at]!r} at another level than 95%")
    row, cov = np.eye(len(theta))[at], fit.predictor.cov if guided else None
    return replace(Profile.along(fit.objective, theta, fit.details.value, row, cov), effort=effort)


@dataclass(frozen=True, eq=False)
class RootCurve(Record, tag="EvidenceOnP"):
    """The root of the likelihood ratio at rising `places` of asinh(p), of which one is zero.

    As p grows the likelihood levels off, so the standard error explodes even where the mean
    (p = 0) is plainly false, and at the bound there is none.
    """

    places: Array
    roots: Array

    def columns(
        self, alpha: float, df: float | None, names: tuple[str, ...] | None
    ) -> dict[str, Array]:
        """Return the signed root and p-value of p = 0, and the ends of all that is not rejected."""
        critical = critical_value(alpha, df)
        inside = np.flatnonzero(self.roots <= critical)
        signed = self.roots * np.sign(self.places - self.places[self.roots.argmin()])
        curve = interpolate.PchipInterpolator(self.places, signed, extrapolate=False)
        lower = -np.inf if inside[0] == 0 else curve.solve(-critical).min()
        upper = np.inf if inside[-1] == len(signed) - 1 else curve.solve(critical).max()
        root = -signed[self.places == 0]
        found = {"z": root, "pvalue": two_sided(root, df)}
        found |= {"ci_lower": np.sinh([lower]), "ci_upper": np.sinh([upper])}
        return {name: found[name] for name in names or found}


@serial_blas()
def _trace_p(fit: Fit, at: int) -> RootCurve | None:
    """Trace the profile of p, unless Wald's inference on it will do."""
    bound, error = fit.parameters.bounds[at], np.sqrt(np.asarray(fit.predictor.cov)[at, at])
    if error < _PRECISE and not fit.at_bound[at]:
        return None
    estimate = np.clip(fit.theta[at], -bound, bound)
    nearby = np.nan_to_num(estimate + error * np.array(_NEARBY))
    grid = bound * np.arange(-_N_PLACES, _N_PLACES + 1) / _N_PLACES
    places = np.unique([*grid, *nearby[np.abs(nearby) < bound], estimate])

    def followed(start: Array) -> Array:
        values = np.full(len(places), -np.inf)
        profile = _along(fit, at, start, SMOOTH._replace(tol=1e-4), guided=False)
        first = int(np.searchsorted(places, profile.origin))
        for steps in (range(first, len(places)), range(first - 1, -1, -1)):
            for step in steps:
                values[step] = value = profile.fit(places[step]).value
                if not value > fit.details.value - _HOPELESS and places[step] != profile.origin:
                    break
        return values

    # The highest maximum at some p may continue the estimate, or the fit of the means.
    starts = [fit.parameters.inside(fit.theta), fit.likelihood.null_start()]
    values = np.fmax(*map_in_order(followed, starts, fit.likelihood.is_one_long_block))
    known = np.isfinite(values)
    heights = fit.likelihood.profiled(values[known])
    # At the bound p's own sandwich means nothing, so the slopes' design effect stands in.
    stuck = fit.at_bound[at] and fit.parameters.is_slope.any()
    rows = np.flatnonzero(fit.parameters.is_slope) if stuck else [at]
    effect = fit.design_effects(unit_rows(rows, len(fit.theta))).mean()
    return RootCurve(places[known], np.sqrt(2 * (heights.max() - heights) / effect))


def open_ended(fit: Fit, alpha: float) -> Array:
    """Mark the coefficients of attention that may be infinite, in the direction of their sign.

    Once a kind of instance has nearly all the weight, the likelihood levels off, and so a parabola
    puts an end where there is none.
    """

    @serial_blas()
    def roots_at_bound() -> Array:
        theta, errors = fit.theta, np.sqrt(np.abs(np.diag(np.asarray(fit.predictor.cov))))
        roots = np.where(fit.at_bound & own, 0, np.inf)
        for at in np.flatnonzero(
            own & ~fit.at_bound & (np.abs(theta) > 1) & (errors > 0.5)
        ).tolist():
            profile = _along(fit, at, theta, HURRIED, guided=False)
            roots[at] = profile.root(np.sign(theta[at]) * fit.parameters.bounds[at])
        return roots / np.sqrt(
            fit.design_effects(np.eye(len(theta))[fit.parameters.is_slope]).mean()
        )

    if not (own := fit.parameters.is_attention).any():
        return own
    return fit.remembered("open ends", roots_at_bound) < critical_value(alpha, fit.df_of_t)


def near_perfect(fit: Fit) -> Array:
    """Return the positions of the assay's parameters that lie at or near one."""
    if (cov := fit.predictor.cov) is None or not fit.ending.converged:
        return np.zeros(0, dtype=np.intp)
    vague = fit.at_bound | (np.diag(cov) > _VAGUE**2)
    return np.flatnonzero(fit.parameters.transformed_by("probability") & vague)


def _assay_ends(fit: Fit, at: int, alpha: float) -> list[float]:
    reach = max(fit.parameters.bounds[at], abs(fit.theta[at]))
    profile = replace(_along(fit, at, fit.theta, SMOOTH, guided=False), limits=(-reach, reach))
    effect = fit.design_effects(unit_rows([at], len(fit.theta))).item()
    ends = profile.ends(critical_value(alpha, None) * np.sqrt(effect))
    return special.expit(np.clip(ends, -reach, reach)).tolist()


def _ends_from_zero(fit: Fit, at: int, alpha: float) -> list[float]:
    """The likelihood is even in such an extra, so its sign can be dropped."""
    theta, parameters = fit.theta, fit.parameters
    size, sign = abs(theta[at]), -1 if theta[at] < 0 else 1
    guided = 0 < np.asarray(fit.predictor.cov)[at, at] < 1 + size**2
    profile = _along(fit, at, theta, COSTLY if "mixed" in fit.traits else SMOOTH, guided)
    widest = max(_WIDEST_OF_CLASSES if fit.setup.family.categorical else _WIDEST, size + 2)
    profile.limits = (0, widest) if sign > 0 else (-widest, 0)
    effect = fit.design_effects(unit_rows([at], len(theta))).item()
    ends = np.sort(sign * profile.ends(critical_value(alpha, None) * np.sqrt(effect)))
    thetas = np.where(np.arange(len(theta)) == at, np.nan_to_num(ends.clip(0))[:, None], theta)
    with np.errstate(over="ignore"):
        return np.where(ends == np.inf, np.inf, parameters.to_params(thetas)[:, at]).tolist()


def _one_sided(fit: Fit, at: int, alpha: float) -> list[float]:
    """Return a runaway's likelihood-ratio p-value and profile interval, with little work.

    The side to which it ran is open. Where the rest would ignore a robust covariance, or cannot be
    had quickly, the row says nothing.
    """
    setup, parameters = fit.setup, fit.parameters
    ends, pvalue = np.tile([-np.inf, np.inf], (len(fit.theta), 1)), np.nan
    work = setup.moments.n_rows * len(fit.theta) * len(fit.ending.unbounded)
    in_memory = isinstance(setup.rows, Sample)
    if in_memory and not fit.is_robust and work < _MOST_WORK:
        row = parameters.gradient_in_theta(unit_rows([at], len(fit.theta)))[0]
        side, length = -1 if row @ fit.theta > 0 else 1, np.linalg.norm(row)
        critical, direction = critical_value(alpha, None), row / length
        pvalue = _pvalue_of_zero(fit, at) if parameters.can_be_zero[at] else np.nan
        if "mixed" not in fit.traits:
            profile = Profile.along(fit.objective, fit.theta, fit.details.value, direction, None)
            profile.effort, rivals = HURRIED, near_rivals(fit, critical**2 / 2)
            profile.visit(rivals @ direction, rivals)
            ends[at, (side + 1) // 2] = length * profile.end(critical, side)
        elif pvalue < alpha:
            # Quadrature would take minutes out there, so the draws alone will place this end.
            ends[at, (side + 1) // 2] = row @ fit.theta
    return [pvalue, *parameters.reported_ends(ends)[at]]


def _pvalue_of_zero(fit: Fit, at: int) -> float:
    zero = constraint_on(fit.parameters, unit_rows([at], len(fit.theta)), np.zeros(1))
    found = find_maximum(
        replace(fit.objective, constraint=zero),
        generator(None),
        starts=[fit.theta, *near_rivals(fit, np.inf)[:_MOST_STARTS]],
        n_starts=1 if "mixed" in fit.traits else _MOST_STARTS,
        maxiter=HURRIED.maxiter,
    )
    top, restricted = fit.likelihood.profiled(np.array([fit.details.value, found.value]))
    return float(stats.chi2.sf(2 * (top - restricted), 1))
