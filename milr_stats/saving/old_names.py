"""Where the classes that release 0.1.0 pickled by name live now."""

from __future__ import annotations

import importlib
import sys
from types import ModuleType
from typing import Any

#: The modules that have gone, with the present home of each class that a pickle may ask them for.
OLD_NAMES: dict[str, dict[str, str]] = {
    "estimation": {},
    "estimation.kernel": {
        "InducingPoints": "engine.kernel.InducingPoints",
        "KernelMap": "engine.kernel.KernelMap",
    },
    "models.prediction": {"Prediction": "prediction.intervals.Prediction"},
    "selection": {},
    "selection.blend": {"Blend": "sklearn.blend.Blend", "Member": "sklearn.blend.Member"},
    "selection.views": {
        "Compression": "sklearn.views.Compression",
        "View": "sklearn.views.View",
    },
}


class _Forwarder(ModuleType):
    """Stands in for a module that has gone. It imports nothing until a pickle asks."""

    def __getattr__(self, name: str) -> Any:
        homes = OLD_NAMES[self.__name__.removeprefix("milr_stats.")]
        if name not in homes:
            raise AttributeError(name)
        module, _, attribute = homes[name].rpartition(".")
        return getattr(importlib.import_module(f"milr_stats.{module}"), attribute)


def install() -> None:
    """Let plain `pickle.load` find the old modules."""
    for old in OLD_NAMES:
        sys.modules[f"milr_stats.{old}"] = _Forwarder(f"milr_stats.{old}")
