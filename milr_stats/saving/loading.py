"""Opening a file without trusting it: an unpickler that builds only what the formats need."""

from __future__ import annotations

import importlib
import inspect
import io
import pickle
import sys
from collections.abc import Mapping
from enum import Enum
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from scipy.stats import rv_continuous
from statsmodels.base.data import ModelData
from statsmodels.base.wrapper import ResultsWrapper
from statsmodels.duration.hazard_regression import PHRegResults

from milr_stats.fitting.fit import fit_of
from milr_stats.fitting.setup import setup_of
from milr_stats.frames.formula.namespace import inert_formulas
from milr_stats.likelihood.pooling import Rule
from milr_stats.prediction.survival import Baseline
from milr_stats.saving import plain_data
from milr_stats.saving.allowed import allowed, blank
from milr_stats.saving.files import Estimator, Refused, Storable, unsealed
from milr_stats.saving.upgrades import old_names

# With any of these in its state, statsmodels evaluates a formula as it restores a model's data.
_FORMULA_STATE = {"formula", "model_spec", "restore_model_spec", "restore_design_info"}


def load(path: Any, eval_env: Mapping[str, Any] | None = None) -> Any:
    """Read results written by their ``save`` method, or any of the library's pickled objects.

    Only the types that the saved format needs are built, and nothing that the file names is run or
    imported. A formula is still code, which ``predict`` and other methods evaluate: use the fit
    only if you trust whoever wrote it.

    Parameters
    ----------
    path : path or binary file
    eval_env : dict, optional
        By name, what the formula uses and the file lacks: functions that were defined in a script
        or notebook, and tables that ``remove_data`` left out. Prediction on new data needs them.

    Returns
    -------
    results or estimator
    """
    data = path.read() if hasattr(path, "read") else Path(path).read_bytes()
    try:
        with inert_formulas():
            stored = _unpickled(data)
    except Refused as error:
        raise ValueError(f"Cannot load {path}. {error}") from None
    except Exception as error:
        raise ValueError(
            f"Cannot load {path}. It is damaged, cut off or not a saved fit ({error!r})."
        ) from error
    # What fit_reference() returns is statsmodels' own, and so is its format.
    known = ResultsWrapper | PHRegResults | Estimator | Storable | Rule | Baseline
    if not (isinstance(stored, known) or type(stored) in plain_data.OBJECTS):
        raise ValueError(
            f"Cannot load {path}. It holds a {type(stored).__name__}, not a saved fit."
        )
    if isinstance(stored, Storable) and eval_env:
        model = getattr(stored, "model", stored)
        fitted = [] if model is stored else [fit_of(stored).predictor.spec]
        for spec in (setup_of(model).spec, *fitted):
            if spec.design is not None:
                spec.design.namespace.supply(eval_env)
    return stored


def _unpickled(data: bytes) -> Any:
    return _Unpickler(data).load()


# The unpickler in C has no hook for setting an object's state. joblib extends this one likewise.
class _Unpickler(pickle._Unpickler):
    dispatch: ClassVar[dict[int, Any]] = dict(pickle._Unpickler.dispatch)
    stack: list[Any]

    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data))
        self._named: list[Any] = []

    def find_class(self, module: str, name: str) -> Any:
        if (found := _resolved(module, name)) is None:
            raise _not_needed(f"refers to {module}.{name}")
        self._named.append(found)
        return found

    def _set_state(self) -> None:
        state, target = self.stack.pop(), self.stack[-1]
        if isinstance(target, rv_continuous):
            return
        is_shared = isinstance(target, type | Enum) or inspect.isroutine(target)
        if is_shared or any(target is named for named in self._named):
            raise _not_needed("changes a class, a function or a constant")
        if isinstance(target, ModelData) and _FORMULA_STATE & set(state := dict(state)):
            raise _not_needed("holds a formula that statsmodels would evaluate")
        if hasattr(type(target), "__setstate__"):
            type(target).__setstate__(target, state)
        else:
            vars(target).update(state)
        # A type that hides its objects would have NumPy take the file's bytes for pointers.
        if isinstance(target, np.dtype) and not _is_consistent(target):
            raise _not_needed(f"holds an array of the type {target}")

    dispatch[pickle.BUILD[0]] = _set_state


def _resolved(module: str, name: str) -> Any:
    if (module, name) == ("milr_stats", "_rebuild"):
        return lambda version, digest, payload: unsealed(version, digest, payload, _unpickled)
    if (found := old_names.pickled_by_name(module, name)) is not None:
        return blank(found)
    found = allowed(module, name)
    return _callers_class(module, name) if found is None else found


def _callers_class(module: str, name: str) -> Any:
    """Find an estimator, or an enumeration of labels, among what has been imported already."""
    if module in plain_data.OPTIONAL.values():
        importlib.import_module(module)
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if isinstance(found, type) and issubclass(found, Estimator):
        return blank(found)
    if isinstance(found, type) and issubclass(found, Enum) and len(found):
        return lambda value: found(value)
    return None


def _is_consistent(dtype: np.dtype[Any]) -> bool:
    plain = np.dtype(dtype.str)
    return dtype.names is None and dtype.subdtype is None and dtype.flags == plain.flags


def _not_needed(what: str) -> Refused:
    return Refused(
        f"It {what}, which a saved fit has no need of, and which could run code. If you trust the "
        "file, open it with pickle.load."
    )
