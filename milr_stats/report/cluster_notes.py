"""What a summary says of random intercepts."""

from __future__ import annotations

from milr_stats.fitting.fit import Fit
from milr_stats.frames.bags.clusters import levels_of
from milr_stats.prediction.mixed import CrossedPredictor, MixedPredictor

# In the engine's logits. The solver stops far closer to a maximum at zero than this.
_ZERO = 1e-4


def cluster_counts(fit: Fit) -> dict[str, str]:
    if not isinstance(fit.predictor, MixedPredictor):
        return {}
    names = [level.name for level in levels_of(fit.setup.spec)]
    return {f"Clusters of {names[one.place]}": f"{len(one.ids)}" for one in fit.predictor.levels}


def cluster_notes(fit: Fit, method: str) -> list[str]:
    if not isinstance(fit.predictor, MixedPredictor):
        return []
    notes = [
        "Coefficients compare instances whose clusters have the same effect. Test a standard "
        "deviation with lr_test()."
    ]
    if isinstance(fit.predictor, CrossedPredictor):
        one, other = (level.name for level in levels_of(fit.setup.spec))
        first, second = (len(level.ids) for level in fit.predictor.levels)
        notes.append(
            f"{one} ({first} clusters) and {other} ({second}) were taken as crossed, and "
            f"integrated by Laplace's approximation: each {other} has one effect, whatever the "
            f"{one}. If the ids of one start afresh within the other, write (1 | {one}/{other}) "
            f"or (1 | {other}/{one})."
        )
    if fit.details.use_t and method in ("wald", "widened"):
        notes.append(
            "P-values and intervals allow for the number of clusters, so they are wider than std "
            "err alone implies."
        )
    spreads = zip(fit.parameters.of_unit, fit.predictor.values.unit, strict=True)
    return notes + [
        f"{extra.name} is zero: these clusters differ no more than chance would make them."
        for extra, value in spreads
        if abs(value) < _ZERO and fit.ending.converged
    ]
