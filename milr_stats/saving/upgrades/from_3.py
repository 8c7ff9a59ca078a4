"""Format 3 kept the draws of a widened fit, and their quantiles. Format 4 has their covariance."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import stats

from milr_stats._support import Array
from milr_stats.inference.widening.draws import Draws
from milr_stats.saving.upgrades import TAG, Fields, mapping, record, upgrades
from milr_stats.saving.upgrades.from_2 import RESULTS

# The normal scores at which quantiles were kept.
_SCORES = np.linspace(-3, 3, 13)
# Format 1 did not record whether the plain covariance was in doubt. With fewer bags, it mostly is.
_ENOUGH_BAGS = 300


@upgrades(3, "Inference")
def _inference(fields: Fields) -> None:
    fields.pop("legacy", None)


@upgrades(3, "Predictor", "MixedPredictor")
def _predictor(fields: Fields) -> None:
    fields.pop("marks_ties", None)


@upgrades(3, "Estimates")
def _estimates(fields: Fields) -> None:
    drawn = fields.pop("drawn")
    del fields["drawn_df"], fields["ratio_pvalues"]
    if drawn is not None:
        fields.update(errors=errors_about(fields["values"], drawn, fields["errors"]), widened=True)


def errors_about(values: Array, quantiles: Array, plain: Array) -> Array:
    """Return the draws' root mean squared error about `values`, from their quantiles (13, n)."""
    shares = stats.norm.pdf(_SCORES) / stats.norm.pdf(_SCORES).sum()
    errors = np.sqrt(shares @ (quantiles - values) ** 2)
    return np.where(np.isfinite(errors), errors, plain)


@upgrades(3, "MarginalEffects")
def _effects(fields: Fields) -> None:
    for name in ("margeff_se", "tvalues", "pvalues"):
        del fields[name]


@upgrades(3, *RESULTS)
def _results(fields: Fields) -> None:
    details, setup = fields["details"], fields["model"]["setup"]
    # Format 4 has one class of results for each model.
    tag = fields[TAG].removeprefix("Penalized").removeprefix("Mixed")
    fields[TAG] = "LikelihoodResults" if tag == "Results" else tag
    if details[TAG] != "Inference":
        return
    if details.get("rough") is None:
        moments = setup["moments"]
        pools = moments["n_instances"] > moments["n_bags"] and setup["rule"][TAG] != "Geometric"
        details["rough"] = bool(pools and moments["n_bags"] < _ENOUGH_BAGS)
    old, known = dict(fields["memo"]["items"]), dict(fields["known"]["items"])
    known.pop("_gain_of_means", None)
    kept = ("assay", "deviations")
    memo: dict[Any, Any] = {
        key: rows for key, rows in old.items() if isinstance(key, tuple) and key[0] in kept
    }
    theta, parameters = fields["predictor"]["theta"], fields["predictor"]["parameters"]
    extras = [
        one for part in ("family", "rule", "unit") for one in parameters.get(f"of_{part}", ())
    ]
    transforms = [""] * (len(theta) - len(extras)) + [one["transform"] for one in extras]
    if (draws := old.get("draws")) is not None:
        folded = np.isin(transforms, ("magnitude", "square"))
        thetas = draws["centre"] + draws["deviations"]
        memo["widened"] = Draws(thetas, draws["spike"]).covariance(theta, folded)
    if setup["rows"] is None:
        memo["past the prior"] = np.zeros(len(theta), dtype=bool)
        for at, curve in _profiles(old, transforms, fields["ending"].get("unbounded", ())).items():
            memo |= {("profile", at, widened): curve for widened in (False, True)}
    # The test of all slopes followed neither the widened covariance nor most sandwiches.
    is_survey = "sampling_weights" in dict(setup["spec"]["sources"]["items"])
    outdated = "widened" in memo and details.get("method") == "widened"
    outdated |= details["cov_type"] != "nonrobust" and not is_survey
    if outdated and (setup["rows"] is not None or _needs_no_rows(setup, old)):
        known.pop("llr_pvalue", None)
    fields.update(memo=mapping(memo), known=mapping(known))


def _needs_no_rows(setup: Fields, memo: dict[Any, Any]) -> bool:
    """Whether the test of all slopes can be made again without the rows."""
    hidden_constant = setup["parameters"]["basis"]["intercept"] is None
    hidden_constant &= bool(dict(setup["known"]["items"]).get("k_constant"))
    return not hidden_constant and ("runaways", 0.05) not in memo


def _profiles(memo: dict[Any, Any], transforms: list[str], unbounded: Any) -> dict[int, Fields]:
    """Return what was traced of p, and a curve through each runaway's p-value and finite end."""
    found = {} if memo.get("p") is None else {transforms.index("sinh"): memo["p"]}
    for at, (pvalue, *ends) in zip(unbounded, memo.get(("runaways", 0.05), ()), strict=False):
        if np.isfinite(pvalue) and np.isfinite(ends).sum() == 1:
            end, side = (ends[0], 1) if np.isfinite(ends[0]) else (ends[1], -1)
            places = np.arcsinh([0, end, side * (100 * abs(end) + 1)])
            roots, order = stats.norm.isf([pvalue / 2, 0.025, 0.5]), places.argsort()
            found[at] = record("EvidenceOnP", places=places[order], roots=roots[order])
    return found
