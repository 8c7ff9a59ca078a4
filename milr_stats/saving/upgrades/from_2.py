"""Format 2 kept what inference had worked out in several places. Format 3 has the fit's `memo`."""

from __future__ import annotations

from milr_stats.saving.upgrades import Fields, mapping, record, upgrades

_OF_MODELS = ("GLMResults", "OrderedResults")
RESULTS = (
    *("LikelihoodResults", "PenalizedResults", "MixedResults", "GaussianProcessResults"),
    *(kind + name for kind in ("", "Penalized", "Mixed") for name in _OF_MODELS),
    *("PHRegResults", "PenalizedPHRegResults"),
)


@upgrades(2, "frame")
def _frame(fields: Fields) -> None:
    names = [name for name, _ in fields["columns"]["items"]]
    if names and all(isinstance(name, tuple) for name in names):
        fields["names"] = record("multi_index", arrays=list(zip(*names, strict=True)))
    else:
        fields["names"] = names


@upgrades(2, "MixedPredictor")
def _mixed_predictor(fields: Fields) -> None:
    fields["error_parts"] = fields.pop("strata")


@upgrades(2, *RESULTS)
def _results(fields: Fields) -> None:
    known = dict(fields["known"]["items"])
    memo: dict[object, object] = {}
    if (draws := fields["details"].pop("draws", None)) is not None:
        memo["draws"] = draws
    if "_evidence_on_p" in known:
        memo["p"] = known.pop("_evidence_on_p")
    if "_usual_profiles" in known:
        memo["deviations", 0.05] = known.pop("_usual_profiles")
    for old, kind in (("_one_sided", "runaways"), ("_assay_ends", "assay")):
        by_alpha = known.pop(old, mapping({}))["items"]
        memo |= {(kind, alpha): rows for alpha, rows in by_alpha}
    fields.update(known=mapping(known), memo=mapping(memo))
