"""The default solver. The likelihood is not concave, so one climb is not enough.

Continuation leads from smoother rules to the model's own, and seeded restarts look for higher
maxima. On large data both happen on a subsample, and the full data are restarted only where the
surface looks rough.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from scipy import linalg

from milr_stats._support import Array, generator
from milr_stats.fitting.solvers.newton import LOOSE, MAXITER, TIGHT, Estimate, approach, newton
from milr_stats.fitting.solvers.objective import Constraint, Objective
from milr_stats.likelihood.engine.threads import map_in_order, serial_blas
from milr_stats.likelihood.penalties.jeffreys import Jeffreys
from milr_stats.likelihood.penalties.term import Ridge

_ROUGH = 0.1
_RESTARTS = 16
_SCOUTING_RESTARTS = 2
# Attention often has a further maximum far out, past a dip. Its largest entry restarts from these.
_SHARP_STARTS = (12.0, 4.0, 36.0)
# Restarts that set out together, whatever the threads, so that their number changes no result.
_ABREAST = 4
_LARGE_ROWS = 30_000
_STRIDE = 8
_BAGS_PER_PARAM = 40
# A weak prior (standard deviation 3 in theta) keeps preliminary fits from running away.
_STEADYING = 0.1
# Maxima whose log-likelihoods on a subsample are this close might swap places on more data.
_CONTENDER_MARGIN = 25.0
# With a maximum only this much lower, there may be others that are higher.
_NEAR_RIVAL = 2.0
# Rows × passes × parameters², past which a search for each term would take over a second.
_MOST_RESTRICTED_WORK = 300_000
# Climbs that end this close, in height and in squared standard errors, met the same maximum.
_SAME = 100 * LOOSE
# The tolerance for a maximum that is only listed: about 1e-5 of a standard error.
_SETTLED = 1e-10
# On many rows, a step this short is not worth a pass to check. It leaves a hundredth of itself.
_LAST_STEP = 1e-6
# The same for a subsample, whose maximum lies about this far from the whole data's.
_ROUGH_STEP = 0.2


@serial_blas()
def find_maximum(
    objective: Objective,
    rng: np.random.Generator,
    *,
    starts: Sequence[Array] = (),
    n_starts: int | None = None,
    maxiter: int = MAXITER,
) -> Estimate:
    """Return the highest maximum found. `starts` are tried beside the solver's own."""
    if (sketch := objective.likelihood.unit.sketch()) is not None:
        rough = objective.on(replace(objective.likelihood, unit=sketch))
        found = find_maximum(rough, rng, starts=starts, n_starts=n_starts, maxiter=maxiter)
        return _refined(objective, found, maxiter)
    moments = objective.likelihood.moments
    guides = _guides(objective, moments.n_bags, moments.n_rows, rng, maxiter)
    climbs = [_climb(objective, guide, maxiter, TIGHT) for guide in guides]
    ends = climbs + [newton(objective, start, maxiter) for start in starts]
    best = replace(max(ends, key=_height), others=tuple(ends))
    if n_starts is None:
        # Where two maxima have turned up, there may well be a third.
        alone = all(_distance(climb, best) < 1 for climb in climbs)
        smooth = moments.n_rows > _LARGE_ROWS and alone and _looks_smooth(best)
        restarts = 0 if smooth or objective.likelihood.is_concave else _default_restarts(objective)
    else:
        restarts = n_starts - 1
    best = restart(objective, best, restarts, rng, maxiter, anchor=guides[0])
    if restarts and (objective.likelihood.parameters.tails > 1).any():
        best = restart(objective, best, restarts, rng, maxiter, guides[0], _across_scales)
    return best


def _refined(objective: Objective, found: Estimate, maxiter: int) -> Estimate:
    """Climb on from a sketch's maximum."""
    start, *places = (_unsigned(objective, one).theta for one in (found, *found.others))
    best = newton(objective, start, maxiter)
    rise = best.value - found.value
    others = (
        replace(other, theta=theta, point=other.point._replace(value=other.value + rise))
        for other, theta in zip(found.others, places, strict=True)
    )
    return replace(best, others=tuple(others))


def warm_start(objective: Objective, maxiter: int = MAXITER, turn: int = 0) -> Array:
    """Follow the rule's easier relatives from the null model, and return where they lead."""
    likelihood = objective.likelihood
    rules = [] if likelihood.is_linear else likelihood.rule.easier_rules()
    stages = [replace(likelihood, rule=rule) for rule in rules] or [likelihood]
    theta = stages[0].null_start(turn)
    for stage in stages:
        theta = _climb(_steadied(objective.on(stage), turn), theta, maxiter, _ROUGH).theta
    return theta


def restart(
    objective: Objective,
    best: Estimate,
    count: int,
    rng: np.random.Generator,
    maxiter: int = MAXITER,
    anchor: Array | None = None,
    draw: Callable[..., Array] | None = None,
) -> Estimate:
    """Climb from `count` perturbations of the best point so far.

    A runaway estimate is a poor place to look around, so `anchor` then stands in for it. `draw`
    is another way to perturb it.
    """
    explorer = replace(objective, terms=[term.hasty() for term in objective.terms])
    explore = partial(newton, explorer, maxiter=maxiter, tol=LOOSE)
    met, abreast = [best, *best.others], _ABREAST if objective.likelihood.is_one_long_block else 1

    def start(attempt: int) -> Array:
        centre = best.theta if best.converged or anchor is None else anchor
        near = (draw or _perturbed)(objective, centre, best.point.expected, attempt, rng)
        if Jeffreys() in objective.terms and attempt % 2:
            # The penalty rewards information, and so raises maxima all around the null model.
            return objective.likelihood.null_start() + rng.standard_normal(len(centre))
        return near

    for first in range(0, count, abreast):
        starts = [start(attempt) for attempt in range(count)[first : first + abreast]]
        for found in map_in_order(explore, starts, threaded=True):
            if _height(found) > _height(best):
                found = newton(objective, found.theta, maxiter)
                best = found if _height(found) > _height(best) + 1e-7 else best
            if found is best or _is_new(found, met):
                met.append(found)
    return replace(best, others=tuple(other for other in met if other is not best))


def further_restarts(
    objective: Objective, best: Estimate, rng: np.random.Generator, maxiter: int
) -> Estimate:
    """Search on, in all directions if a rival is nearly as high, and along attention's ridges."""
    heights = objective.likelihood.profiled(np.array([one.value for one in (best, *best.others)]))
    shortfalls = heights[0] - heights[1:]
    if best.converged and ((shortfalls > _SAME) & (shortfalls < _NEAR_RIVAL)).any():
        best = restart(objective, best, _default_restarts(objective), rng, maxiter, draw=_on_sphere)
    likelihood, parameters = objective.likelihood, objective.likelihood.parameters
    work = likelihood.moments.n_rows * likelihood.unit.passes * len(parameters) ** 2
    if not (best.converged and parameters.is_attention.any() and work < _MOST_RESTRICTED_WORK):
        return best
    # Sharp attention has maxima on narrow ridges, which are often met only with a term at zero.
    for row in np.eye(len(parameters))[parameters.is_slope | parameters.is_attention]:
        restricted = replace(objective, constraint=Constraint.of(row[None], np.zeros(1)))
        start = find_maximum(restricted, generator(None), starts=[best.theta], maxiter=maxiter)
        if (found := newton(objective, start.theta, maxiter)).value > best.value + _SAME:
            best = replace(found, others=(replace(best, others=()), *best.others))
    return best


def rivals(objective: Objective, best: Estimate) -> tuple[Estimate, ...]:
    """Return the distinct maxima among the `others` of a search, the highest first.

    Each is climbed to its top, since a loose climb may have stopped on a shoulder.
    """
    maxima = [_unsigned(objective, best)]
    for other in (_unsigned(objective, other) for other in best.others):
        if other.converged and _is_new(other, maxima):
            found = _unsigned(objective, newton(objective, other.theta, tol=_SETTLED))
            if found.converged and _is_new(found, maxima):
                maxima.append(found)
    return tuple(sorted(maxima[1:], key=_height, reverse=True))


def _unsigned(objective: Objective, found: Estimate) -> Estimate:
    """The sign of a deviation, or of a variance's root, makes no other maximum."""
    folded = objective.likelihood.parameters.is_folded
    return replace(found, theta=np.where(folded, np.abs(found.theta), found.theta))


def _perturbed(
    objective: Objective, theta: Array, information: Array, attempt: int, rng: np.random.Generator
) -> Array:
    """Draw near `theta`, at two spreads.

    Of every four draws, one flips the signs of some slopes, and one sharpens any attention.
    """
    precision = np.nan_to_num(information) + 4 * _STEADYING * np.eye(len(theta))
    noise = linalg.solve_triangular(linalg.cholesky(precision), rng.standard_normal(len(theta)))
    parameters = objective.likelihood.parameters
    if attempt % 4 == 3 and (marks := parameters.is_attention).any():
        near = theta + noise
        stretch = _SHARP_STARTS[attempt // 4 % len(_SHARP_STARTS)] / np.abs(near[marks]).max()
        return parameters.inside(np.where(marks, stretch * near, theta))
    if attempt % 4:
        return theta + (2 if attempt % 2 else 4) * noise
    # A covariate that matters at both extremes has a maximum on each side of zero.
    flipped = objective.likelihood.is_slope & (rng.random(len(theta)) < (0.5 if attempt else 1))
    return np.where(flipped, -theta, theta) + noise


def _on_sphere(
    objective: Objective, theta: Array, information: Array, attempt: int, rng: np.random.Generator
) -> Array:
    """Draw slopes of about this size in any direction, and a rule's parameters over their range."""
    parameters = objective.likelihood.parameters
    direction = parameters.is_slope * rng.standard_normal(len(theta))
    size = rng.uniform(0.8, 1.5) * np.linalg.norm(theta[parameters.is_slope])
    slopes = size * direction / max(np.linalg.norm(direction), 1e-300)
    of_rule = rng.uniform(0, 0.7) * rng.standard_normal(len(theta)) * parameters.bounds
    drawn = np.select([parameters.is_slope, parameters.is_of_rule], [slopes, of_rule], theta)
    return parameters.inside(drawn)


def _across_scales(
    objective: Objective, theta: Array, information: Array, attempt: int, rng: np.random.Generator
) -> Array:
    """Draw the coefficients of heavy-tailed columns afresh: of either sign, and of any order.

    An extreme value can hold such a coefficient in a narrow maximum near zero, whose `information`
    says nothing of the others. Half of the draws set out from the null model.
    """
    likelihood = objective.likelihood
    tails = likelihood.parameters.tails
    heavy = tails > 1
    # Most are of the size that suits the bulk, and the rest lie between that and the tail's.
    sizes = _SHARP_STARTS[0] * (_SHARP_STARTS[0] * tails) ** -(rng.random(len(theta)) ** 2)
    alone = heavy.sum() == 1
    signs = np.where(alone, (-1) ** attempt, rng.choice([-1, 1], len(theta)))
    # Of several such columns, the later draws leave about half as they are.
    redrawn = heavy & ((rng.random(len(theta)) < 0.5) | (attempt < 4) | alone)
    centre = theta if attempt // 2 % 2 else likelihood.null_start()
    return likelihood.parameters.inside(np.where(redrawn, signs * sizes, centre))


def _guides(
    objective: Objective, n_bags: int, n_rows: int, rng: np.random.Generator, maxiter: int
) -> list[Array]:
    """Return start values: from continuation, or the contending maxima of a subsample."""
    likelihood = objective.likelihood
    few = n_rows <= _LARGE_ROWS or n_bags < _STRIDE * _BAGS_PER_PARAM * likelihood.n_params
    if few or likelihood.unit.codes is not None:
        turns = max((len(extra.starts) for extra in likelihood.parameters.extras), default=1)
        warm = partial(warm_start, objective, maxiter)
        return list(map_in_order(warm, range(turns), likelihood.is_one_long_block))
    terms = [term.thinned(_STRIDE) for term in objective.terms]
    thinned = replace(
        likelihood, blocks=likelihood.blocks.thinned(_STRIDE, likelihood.is_divisible)
    )
    sample = _steadied(replace(objective, likelihood=thinned, terms=terms))
    starts = _guides(sample, n_bags // _STRIDE, n_rows // _STRIDE, rng, maxiter)
    # With no contender to be compared with, a subsample's top is worth no pass to check it.
    last_step = _LAST_STEP if len(starts) > 1 or n_rows // _STRIDE <= _LARGE_ROWS else _ROUGH_STEP
    climbs = [_climb(sample, start, maxiter, _ROUGH, last_step) for start in starts]
    if n_rows // _STRIDE <= _LARGE_ROWS and not objective.likelihood.is_concave:
        lead = climbs[0]
        for attempt in range(0, 4 * _SCOUTING_RESTARTS, 4):
            start = _perturbed(sample, lead.theta, lead.point.expected, attempt, rng)
            climbs.append(_climb(sample, start, maxiter, _ROUGH))
        for attempt in range(4 if (likelihood.parameters.tails > 1).any() else 0):
            start = _across_scales(sample, lead.theta, lead.point.expected, attempt, rng)
            climbs.append(_climb(sample, start, maxiter, _ROUGH))
    climbs.sort(key=_height, reverse=True)
    contenders = climbs[:1]
    for climb in climbs[1:]:
        distinct = all(_distance(climb, other) > 10 for other in contenders)
        if distinct and climb.value > climbs[0].value - _CONTENDER_MARGIN:
            contenders.append(climb)
    return [climb.theta for climb in contenders]


def _climb(
    objective: Objective, start: Array, maxiter: int, tol: float, last_step: float = _LAST_STEP
) -> Estimate:
    if objective.likelihood.moments.n_rows <= _LARGE_ROWS:
        return newton(objective, start, maxiter, tol)
    near = approach(objective, start, maxiter)
    return newton(objective, near, maxiter, tol, last_step, frugal=True)


def _distance(one: Estimate, other: Estimate) -> float:
    gap = one.theta - other.theta
    return float(gap @ other.point.expected @ gap)


def _is_new(found: Estimate, known: list[Estimate]) -> bool:
    if not np.isfinite(found.value):
        return False
    return not any(
        abs(found.value - other.value) < _SAME and _distance(found, other) < _SAME
        for other in known
        if np.isfinite(other.value)
    )


def _height(estimate: Estimate) -> float:
    return estimate.value if np.isfinite(estimate.value) else -np.inf


def _steadied(objective: Objective, turn: int = 0) -> Objective:
    """Pull at least weakly towards the null model's start, and drop any other term."""
    likelihood = objective.likelihood
    own = sum(term.strength for term in objective.terms if isinstance(term, Ridge))
    strength = np.maximum(own, np.full(likelihood.n_params, _STEADYING))
    return replace(objective, terms=[Ridge(strength, likelihood.null_start(turn))])


def _looks_smooth(estimate: Estimate) -> bool:
    """Whether every coefficient is pinned down, by a surface close to its expected shape."""
    expected, observed = estimate.point[2:]
    try:
        ratios = linalg.eigvalsh(observed, expected)
        errors = np.sqrt(np.abs(np.diag(np.linalg.inv(expected))))
    except np.linalg.LinAlgError:
        return False
    return bool(estimate.converged and 0.5 < ratios[0] <= ratios[-1] < 2 and errors.max() < 0.3)


def _default_restarts(objective: Objective) -> int:
    """Sharper rules have more maxima, and costly passes buy fewer restarts."""
    likelihood = objective.likelihood
    sharpness = max(1, len(likelihood.rule.easier_rules()) - 1)
    work = likelihood.moments.n_rows * likelihood.n_params**2
    return int(min(np.clip(2e9 // work, 4, _RESTARTS * sharpness), likelihood.unit.most_restarts))
