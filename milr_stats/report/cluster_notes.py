"""What a summary says of random intercepts."""

from __future__ import annotations

from milr_stats.fitting.fit import Fit
from milr_stats.frames.bags.clusters import levels_of
from milr_stats.prediction.mixed import MixedPredictor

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
