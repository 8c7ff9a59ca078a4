"""What a summary says of its method of inference, and of where that may not hold."""

from __future__ import annotations

from milr_stats.fitting.fit import Fit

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
    draws, doubts = fit.draws, []
    if not draws.stickiness < _STUCK:
        doubts.append("the draws behind them mixed poorly")
    if draws.n_rough > _MOST_SLOPES:
        doubts.append(f"{draws.n_rough} slopes vary within bags")
    if rough and moments.mean_size > _LARGEST_BAGS:
        doubts.append(f"bags hold {moments.mean_size:.0f} instances on average")
    if doubts:
        notes.append(
            f"Even so they may not hold their level, since {' and '.join(doubts)}. Confirm a "
            "finding with permutation_test() or lr_test(nrep=)."
        )
    return notes
