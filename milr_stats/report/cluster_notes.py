"""What a summary says of clusters: those of the errors, and those of random intercepts."""

from __future__ import annotations

from milr_stats._support import listing
from milr_stats.fitting.fit import Fit
from milr_stats.fitting.jackknife import without_clustered_error
from milr_stats.frames.bags.clusters import levels_of
from milr_stats.prediction.mixed import CrossedPredictor, MixedPredictor

# In the engine's logits. The solver stops far closer to a maximum at zero than this.
_ZERO_SD = 1e-4


def cluster_counts(fit: Fit) -> dict[str, str]:
    if not isinstance(fit.predictor, MixedPredictor):
        return {f"Clusters of {name}": f"{count}" for name, count in fit.mle.ways}
    names = [level.name for level in levels_of(fit.setup.spec)]
    return {f"Clusters of {names[one.place]}": f"{len(one.ids)}" for one in fit.predictor.levels}


def cluster_notes(fit: Fit, method: str) -> list[str]:
    if not isinstance(fit.predictor, MixedPredictor):
        return _notes_on_errors(fit)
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
    if fit.mle.use_t and method == "wald":
        notes.append(
            "P-values and intervals allow for the number of clusters, so they are wider than std "
            "err alone implies."
        )
    spreads = zip(fit.parameters.of_unit, fit.predictor.values.unit, strict=True)
    return notes + [
        f"{extra.name} is zero: these clusters differ no more than chance would make them."
        for extra, value in spreads
        if abs(value) < _ZERO_SD and fit.ending.converged
    ]


def _notes_on_errors(fit: Fit) -> list[str]:
    notes, names = [], fit.setup.param_names
    if joined := " and ".join(fit.mle.joined):
        notes.append(f"A cluster is one combination of {joined}; this is not two-way clustering.")
    if lacking := [names[at] for at in without_clustered_error(fit).nonzero()[0]]:
        notes.append(
            f"There is no standard error for {listing(lacking)}: without one cluster the estimate "
            "would not exist, so it cannot be told from that cluster's own effect."
        )
    return notes
