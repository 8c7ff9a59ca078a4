"""What a summary says of its method of inference, and of where that may not hold."""

from __future__ import annotations

from milr_stats._compatibility import refusal
from milr_stats._support import listing
from milr_stats.fitting.fit import Fit
from milr_stats.inference.intervals.widened import draws_of
from milr_stats.inference.tests.ratio import either_sign

# Past this share of the variance between chains, each has given hardly more than one draw.
_STUCK = 0.5
# The coverage study goes this far in slopes that vary within bags, and in instances a bag.
_MOST_SLOPES, _LARGEST_BAGS = 10, 200
# Of a fit from release 0.1.0 it is not known whether it is rough. With fewer bags, most are.
_ENOUGH_BAGS = 300


def inference_notes(fit: Fit, method: str) -> list[str]:
    rough, moments = fit.details.rough, fit.setup.moments
    if rough is None:
        pools = moments.n_instances > moments.n_bags and not fit.setup.rule.linear
        rough = pools and fit.setup.nobs < _ENOUGH_BAGS
    if _was_wrong(fit, method):
        return [
            "This fit was saved by release 0.2.0 and keeps its p-values and intervals, which that "
            "release could make far too wide for a fit of this kind. Fit the model again."
        ]
    if method == "score" and rough:
        return ["Score tests of this fit have almost no power; report method='widened'."]
    if method != "widened":
        warning = (
            "The fit leaves in doubt which instances decide their bags, so these p-values may be "
            "far too small and the intervals too short. Refit with inference='widened'."
        )
        return [warning] if rough else []
    notes = [
        "P-values and intervals are widened to allow for the search among key instances, so they "
        "do not follow from std err alone."
    ]
    draws, doubts = draws_of(fit), []
    if not draws.stickiness < _STUCK:
        doubts.append("the draws behind them mixed poorly")
    if draws.n_rough > _MOST_SLOPES:
        doubts.append(f"{draws.n_rough} slopes vary within bags")
    if rough and moments.mean_size > _LARGEST_BAGS:
        doubts.append(f"bags hold {moments.mean_size:.0f} instances on average")
    if doubts:
        notes.append(
            f"Even so they may not hold their level, since {' and '.join(doubts)}. {_remedy(fit)}"
        )
    if fit.memo.get("beaten") and fit.ending.converged:
        notes.append(
            "The likelihood is higher with one coefficient at zero, so this fit is a local "
            "optimum. Refit with a larger n_starts."
        )
    if names := either_sign(fit):
        notes.append(
            f"The data fit {listing(names)} with either sign, so the table cannot say which way it "
            "acts. That it acts at all is plain: see anova()."
        )
    return notes


def _remedy(fit: Fit) -> str:
    """Name a test of one term. A permutation test would confirm any term, if another matters."""
    if refusal("lr_test(nrep=)", fit.traits) or fit.is_robust:
        return "Treat a p-value near the level with caution."
    name = fit.setup.param_names[int(fit.parameters.is_slope.argmax())]
    return (
        f"Confirm a finding with that term's own test, as in lr_test({f'{name} = 0'!r}, nrep=999)."
    )


def _was_wrong(fit: Fit, method: str) -> bool:
    if not fit.details.legacy or "free p" not in fit.traits:
        return False
    return "mixed" in fit.traits or (
        method == "widened" and fit.is_robust and bool(fit.at_bound.any())
    )
