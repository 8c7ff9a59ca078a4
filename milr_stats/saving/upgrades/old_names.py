"""What plain data cannot upgrade: the classes that releases 0.1.0 and 0.2.0 pickled by name.

`load` takes its list of the library's names from here, so a class that moves needs only a row.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
from statsmodels.tools.sm_exceptions import ValueWarning

from milr_stats._support import Array, warn
from milr_stats.frames.bags.columns import ASSAY
from milr_stats.frames.formula.factors import Factor, Value
from milr_stats.inference.intervals.estimand import Estimates
from milr_stats.inference.intervals.predictions import Unlink
from milr_stats.likelihood.families import Binomial
from milr_stats.saving.files import Estimator
from milr_stats.saving.plain_data import BUILDERS, builder
from milr_stats.saving.upgrades.from_3 import errors_about

_BLEND_PART = "saving.upgrades.old_names.BlendPart"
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
    "selection.blend.Member": "saving.upgrades.old_names.OldTuple",
    "selection.views.Compression": _BLEND_PART,
    "selection.views.View": _BLEND_PART,
    "inference.bootstrap.BootstrapResults": "inference.intervals.bootstrap.BootstrapResults",
    "inference.calibration.CalibrationTest": "inference.checks.calibration.CalibrationTest",
    "inference.cross_validation.CrossValidation": _FOLDS,
    "inference.hypotheses.ChiSquareTest": "inference.tests.ratio.ChiSquareTest",
    "inference.influence.Influence": "inference.checks.influence.Influence",
    "inference.resampled_tests.ResampledTest": "inference.tests.resampled.ResampledTest",
    "inference.sharpness.ProfileP": "inference.intervals.sharpness.ProfileP",
    "widening.draws.Spread": "saving.upgrades.old_names.OldTuple",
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

#: The classes that were pickled by the names that they still have.
UNMOVED = {
    "prediction.survival.Baseline",
    "report.effects.MarginalEffects",
    "report.paper._PaperTable",
    "report.tables.Summary",
    "report.tables.Summary2",
    "report.tables.Table",
}


def pickled_by_name(module: str, name: str) -> type | None:
    """Return today's class for a name in such a pickle, or None if none of them has that name."""
    package, _, old = f"{module}.{name}".partition(".")
    if package != "milr_stats" or not (old in OLD_NAMES or old in UNMOVED):
        return None
    return _located(OLD_NAMES.get(old, old))


class BlendPart:
    """Receives the attributes of any of the dataclasses that a blend of 0.1.0 was made of."""


class OldTuple(tuple[Any, ...]):
    """Receives a named tuple: a member of a blend, or the draws' quantiles and their df."""

    def __new__(cls, *fields: Any) -> OldTuple:
        return super().__new__(cls, fields)


def _set_estimator_state(self: Any, state: dict[str, Any]) -> None:
    super(Estimator, self).__setstate__(_classifier(state) if "_blend" in state else state)  # type: ignore[misc]


def _classifier(state: dict[str, Any]) -> dict[str, Any]:
    state = {name: value for name, value in state.items() if name != "members_"}
    members = state.pop("_blend").members
    compression = inducing = None
    for view, *_ in members:
        if (old := view.compression) is not None:
            compression = builder("sklearn.Compression")(old.mean, old.inverse_sd)
        if (old := getattr(view.kernel, "inducing", None)) is not None:
            inducing = builder("InducingPoints")(old.centre, old.inverse_sd, old.points)
    columns, sparse, positive_at = map(state.pop, ("_columns", "_sparse", "_positive_at"))
    learnt = builder("sklearn.Learnt")(
        blend=builder("sklearn.Blend")(list(map(_group, members)), compression, inducing),
        members=[(view.name, rule, *map(float, numbers)) for view, rule, *numbers, _ in members],
        columns=None if columns is None else list(columns),
        sparse=bool(sparse),
        link=positive_at,
    )
    return state | {"_learnt": learnt}


def _group(member: OldTuple) -> Any:
    """Fold the view's scale, or its kernel's projection, into the member's coefficients."""
    view, rule, _, _, weight, coefficients = member
    kernel, slopes = view.kernel, coefficients[:, 1:]
    slopes = slopes * view.scale if kernel is None else slopes @ kernel.projection.T
    return builder("sklearn.Group")(
        compressed=view.compression is not None,
        length_scale=None if kernel is None else float(kernel.length_scale),
        rule=rule,
        weights=np.array([weight]),
        coefficients=np.hstack([coefficients[:, :1], slopes])[None],
    )


@dataclass(frozen=True, eq=False)
class _FactorWithoutStatistics(Factor, tag="FactorWithoutStatistics"):
    """Release 0.1.0 kept no statistics, such as x.max(). Only running the formula would tell."""

    @property
    def fits_new_rows(self) -> bool:
        return True

    def coded(self, value: Value) -> Array:
        if self.statistics is None and (value.factor.statistics or not self.rowwise):
            warn(
                f"{self.code!r} is computed afresh from these rows, so it differs from the fit, "
                "which was saved by version 0.1.0. Fit the model again.",
                ValueWarning,
            )
        return super().coded(value)


def _factor(**fields: Any) -> Factor:
    factor = Factor(**fields)
    is_whole = factor.statistics is not None or factor.is_column
    return factor if is_whole else _FactorWithoutStatistics(**fields)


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
    if (drawn := state.pop("_drawn", None)) is None:
        return Estimates(values, errors, df)
    return Estimates(values, errors_about(values, drawn[0], errors), df, widened=True)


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
    Estimator.__setstate__ = _set_estimator_state  # type: ignore[attr-defined]
    BUILDERS["Factor"] = _factor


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
