"""The small things that users keep beside a fit. A plain pickle of one holds the versioned format.

An object's tag and its attributes are that format, as a Record's tag and fields are.
"""

from __future__ import annotations

import copyreg
from functools import partial
from typing import Any

from milr_stats._records import RECORDS
from milr_stats.inference.checks.calibration import CalibrationTest
from milr_stats.inference.checks.cross_validation import CrossValidation
from milr_stats.inference.checks.influence import Influence
from milr_stats.inference.intervals.bootstrap import BootstrapResults
from milr_stats.inference.intervals.predictions import (
    MixedPrediction,
    ObservationPrediction,
    Prediction,
)
from milr_stats.inference.intervals.sharpness import ProfileP
from milr_stats.inference.tests.ratio import ChiSquareTest
from milr_stats.inference.tests.resampled import ResampledTest
from milr_stats.likelihood.pooling import Rule
from milr_stats.likelihood.units.stages import Stage
from milr_stats.prediction.survival import Baseline
from milr_stats.report.effects import MarginalEffects
from milr_stats.report.paper import _PaperTable
from milr_stats.report.tables import Summary, Summary2, Table
from milr_stats.saving import plain_data
from milr_stats.saving.files import sealed

_BY_TAG: dict[str, type] = {
    "BootstrapResults": BootstrapResults,
    "CalibrationTest": CalibrationTest,
    "ChiSquareTest": ChiSquareTest,
    "CrossValidation": CrossValidation,
    "Influence": Influence,
    "MarginalEffects": MarginalEffects,
    "MixedPrediction": MixedPrediction,
    "ObservationPrediction": ObservationPrediction,
    "PaperTable": _PaperTable,
    "Prediction": Prediction,
    "ProfileP": ProfileP,
    "ResampledTest": ResampledTest,
    "Stage": Stage,
    "Summary": Summary,
    "Summary2": Summary2,
}


def install() -> None:
    """Have `pickle` seal these objects, and the rules. A user's subclass is pickled as usual."""
    for tag, kind in _BY_TAG.items():
        plain_data.OBJECTS[kind] = tag, _of_summary if issubclass(kind, Summary) else vars
        plain_data.BUILDERS[tag] = partial(_restored, kind)
    plain_data.OBJECTS[Table], plain_data.BUILDERS["Table"] = ("Table", _of_table), Table
    rules = [kind for tag, kind in RECORDS.items() if issubclass(kind, Rule) and tag[0] != "_"]
    for kind in (*plain_data.OBJECTS, *rules, Baseline):
        copyreg.pickle(kind, sealed)


def _restored(kind: type, /, **attributes: Any) -> Any:
    restored: Any = object.__new__(kind)
    vars(restored).update(attributes)
    return restored


def _of_summary(summary: Summary) -> dict[str, Any]:
    return vars(summary) | {"tables": list(map(Table.like, summary.tables))}


def _of_table(table: Table) -> dict[str, Any]:
    rows = [list(row) for row in table.data]
    return {"rows": rows, "aligns": table._aligns, "title": table.title, "header": table._header}
