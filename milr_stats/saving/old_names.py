"""The classes that releases 0.1.0 and 0.2.0 pickled by name, and what serves those pickles now."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from milr_stats.frames.bags.columns import ASSAY
from milr_stats.inference.intervals.estimand import Estimates
from milr_stats.inference.intervals.predictions import Unlink
from milr_stats.likelihood.families import Binomial

_BLEND_PART = "sklearn.released.Part"
_PREDICTIONS = "inference.intervals.predictions"
_FOLDS = "inference.checks.cross_validation.CrossValidation"

#: The present home of each class that has moved, whether or not its old module is still there.
OLD_NAMES: dict[str, str] = {
    "estimation.kernel.InducingPoints": _BLEND_PART,
    "estimation.kernel.KernelMap": _BLEND_PART,
    "models.margins.MarginalEffects": "report.effects.MarginalEffects",
    "models.validation.CrossValidation": _FOLDS,
    "models.prediction.Prediction": f"{_PREDICTIONS}.Prediction",
    "prediction.intervals.Prediction": f"{_PREDICTIONS}.Prediction",
    "prediction.mixed.MixedPrediction": f"{_PREDICTIONS}.MixedPrediction",
    "prediction.observations.ObservationPrediction": f"{_PREDICTIONS}.ObservationPrediction",
    "models.report.Summary": "report.tables.Summary",
    "models.report.Summary2": "report.tables.Summary2",
    "models.report.Table": "report.tables.Table",
    "selection.blend.Blend": _BLEND_PART,
    "selection.blend.Member": "sklearn.released.Member",
    "selection.views.Compression": _BLEND_PART,
    "selection.views.View": _BLEND_PART,
    "inference.bootstrap.BootstrapResults": "inference.intervals.bootstrap.BootstrapResults",
    "inference.calibration.CalibrationTest": "inference.checks.calibration.CalibrationTest",
    "inference.cross_validation.CrossValidation": _FOLDS,
    "inference.hypotheses.ChiSquareTest": "inference.tests.ratio.ChiSquareTest",
    "inference.influence.Influence": "inference.checks.influence.Influence",
    "inference.resampled_tests.ResampledTest": "inference.tests.resampled.ResampledTest",
    "inference.sharpness.ProfileP": "inference.intervals.sharpness.ProfileP",
    "widening.draws.Spread": "inference.widening.draws.Quantiles",
} | {
    name: f"likelihood.{name}"
    for name in (
        "families.binomial.Binomial",
        "families.cox.Cox",
        "families.free_scale.FreeScale",
        "families.glm.Exponential",
        "families.multinomial.Multinomial",
        "families.ordered.Ordered",
        "families.outcome.Outcome",
        "pooling.aggregate.Aggregate",
        "pooling.geometric.Geometric",
        "pooling.mean.Mean",
        "pooling.noisy_or.NoisyOr",
        "pooling.softmax.Softmax",
        "units.stages.Stage",
    )
}


def _prediction(state: dict[str, Any]) -> None:
    if "_estimates" in state:
        return
    if "_unlink" not in state:
        floor, span = state.pop("_floor"), state.pop("_span")
        assay = {"sensitivity": floor + span, "specificity": 1 - floor}
        state["_unlink"] = Unlink(Binomial(), state.pop("_linear"), assay)
    elif isinstance(unlink := state["_unlink"], partial):
        columns = getattr(unlink.keywords["outcome"], "columns", {})
        assay = {side: columns[side] for side in ASSAY if side in columns}
        state["_unlink"] = Unlink(unlink.func.__self__, False, assay)  # type: ignore[attr-defined]
    else:
        state["_unlink"] = Unlink(unlink.__self__, linear=True)
    df = state.pop("_freedom", state.pop("_df_of_t", None))
    state["_estimates"] = _estimates(state, state.pop("_centre"), state.pop("_spread"), df)


def _effects(state: dict[str, Any]) -> None:
    if "_estimates" not in state:
        effects, errors = (np.ravel(state[name], order="F") for name in ("margeff", "margeff_se"))
        df = state.pop("_df", None)
        df = np.ravel(df, order="F") if np.ndim(df) else df
        state["_estimates"] = _estimates(state, effects, errors, df)
        state.update({"_at": "overall", "_note": ""} | state)


def _estimates(state: dict[str, Any], values: Any, errors: Any, df: Any) -> Estimates:
    return Estimates(values, errors, df, *state.pop("_drawn", None) or ())


#: By present name, the classes whose attributes have changed, each with a function that edits an
#: unpickled ``__dict__`` in place. It meets a subclass's new pickles too, and must leave those.
CONVERSIONS: dict[str, Callable[[dict[str, Any]], None]] = {
    f"{_PREDICTIONS}.Prediction": _prediction,
    "report.effects.MarginalEffects": _effects,
}


def install() -> None:
    """Let plain `pickle.load` find the old names. Call it once the package is imported."""
    for old in {name.rpartition(".")[0] for name in OLD_NAMES}:
        vars(_module(f"milr_stats.{old}"))["__getattr__"] = partial(_moved, old)
    for name, convert in CONVERSIONS.items():
        _located(name).__setstate__ = _converting(convert)


def _module(name: str) -> ModuleType:
    """Return the module, or an empty one in its place if it has gone."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        _module(name.rpartition(".")[0])
        return sys.modules.setdefault(name, ModuleType(name))


def _moved(module: str, name: str) -> Any:
    if f"{module}.{name}" not in OLD_NAMES:
        raise AttributeError(f"module 'milr_stats.{module}' has no attribute {name!r}")
    return _located(OLD_NAMES[f"{module}.{name}"])


def _located(name: str) -> Any:
    module, _, attribute = name.rpartition(".")
    return getattr(importlib.import_module(f"milr_stats.{module}"), attribute)


def _converting(convert: Callable[[dict[str, Any]], None]) -> Callable[..., None]:
    def set_state(self: Any, state: dict[str, Any]) -> None:
        vars(self).update(state)
        convert(vars(self))

    return set_state
