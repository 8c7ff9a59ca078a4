"""The saved form: built-in containers and NumPy arrays, with records tagged by a stable name.

Tags and field names are the file format. To change one, add a step to `upgrades/`.
"""

from __future__ import annotations

import importlib
import numbers
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from milr_stats._records import RECORDS, Record, taken_apart
from milr_stats.frames.bags.sample import Sample
from milr_stats.frames.formula.design import Design
from milr_stats.frames.formula.namespace import Importable, Namespace, Unavailable
from milr_stats.frames.values import plain
from milr_stats.saving import pandas_data
from milr_stats.saving.upgrades import TAG

#: What builds the object of a tag that is no Record's. Models and results add themselves.
BUILDERS: dict[str, Callable[..., Any]] = {
    "Design": lambda namespace, **fields: Design(namespace=Namespace(namespace), **fields),
    "dict": lambda items: dict(items),
    "csr": lambda parts, shape: sparse.csr_array(parts, shape=shape),
    **pandas_data.BUILDERS,
}

#: By the first part of a tag, the optional package whose classes register when it is imported.
OPTIONAL: dict[str, str] = {}

#: The tag of each class that is no Record, and what takes one of its objects to fields.
OBJECTS: dict[type, tuple[str, Callable[[Any], dict[str, Any]]]] = {}


def _tagged(tag: str, /, **fields: Any) -> dict[str, Any]:
    return {TAG: tag, **{name: encode(value) for name, value in fields.items()}}


def encode(value: Any) -> Any:
    if hasattr(value, "_stored_as"):
        return _tagged(value._stored_as, **value._parts())
    if type(value) in OBJECTS:
        tag, fields = OBJECTS[type(value)]
        return _tagged(tag, **fields(value))
    if isinstance(value, Record):
        return _record(value)
    if type(value) in (list, tuple):
        return type(value)(map(encode, value))
    if isinstance(value, dict):
        return _tagged("dict", items=list(value.items()))
    if sparse.issparse(value):
        return _tagged("csr", parts=(value.data, value.indices, value.indptr), shape=value.shape)
    if (parts := pandas_data.taken_apart(value)) is not None:
        return _tagged(parts[0], **parts[1])
    return value


def decode(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(decode, value))
    if isinstance(value, dict):
        return builder(value[TAG])(**{k: decode(v) for k, v in value.items() if k != TAG})
    return value


def builder(tag: str) -> Any:
    """Return what builds the objects that have this tag."""
    if (package := OPTIONAL.get(tag.partition(".")[0])) is not None:
        importlib.import_module(package)
    return BUILDERS.get(tag) or RECORDS[tag]


def _record(record: Any) -> dict[str, Any]:
    tag, fields = taken_apart(record)
    if isinstance(record, Design):
        fields["namespace"] = {name: _portable(value) for name, value in record.namespace.items()}
    if isinstance(record, Sample) and (frame := record.frame) is not None:
        # A formula compares float32 in its own precision, so that stays as it is.
        columns = {k: v.array if v.dtype == np.float32 else plain(v) for k, v in frame.items()}
        fields["frame"] = pd.DataFrame(columns, range(len(frame))).set_axis(frame.index)
    return _tagged(tag, **fields)


def _portable(value: Any) -> Any:
    """Keep a name of the caller's as data, as an import, or as a note of what is missing."""
    if isinstance(value, ModuleType):
        return Importable(value.__name__, None)
    if isinstance(value, Unavailable | Importable) or _is_data(value):
        return value
    name = getattr(value, "__name__", "")
    # A ufunc does not know its module.
    for module in ("numpy", "scipy.special", getattr(value, "__module__", "")):
        # Another script's function of the same name could give other numbers without a word.
        if module != "__main__" and vars(sys.modules.get(module, object)).get(name) is value:
            return Importable(module, name)
    return Unavailable("your own function" if callable(value) else "your own object")


def _is_data(value: Any) -> bool:
    if type(value) in (list, tuple, set, frozenset):
        return all(map(_is_data, value))
    if type(value) is dict:
        return _is_data(list(value.items()))
    kinds = (str, numbers.Number, range, np.generic, np.ndarray, pd.Timestamp)
    tables = (pd.Series, pd.Index, pd.DataFrame)
    return value is None or isinstance(value, kinds + tables)
