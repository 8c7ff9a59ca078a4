"""The arguments that accompany a design: offsets, frequency weights and an assay's accuracy."""

from __future__ import annotations

import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from milr_stats._frames import numeric, to_pandas
from milr_stats._support import Array, check_choice, listing
from milr_stats.bags.labels import ClassChoice, Classes
from milr_stats.bags.rows import Rows
from milr_stats.bags.sample import Given

ASSAY = ("sensitivity", "specificity")


@dataclass(frozen=True, eq=False)
class Arguments:
    """A model's keywords, as the caller gave them."""

    bags: Any
    classes: ClassChoice
    offset: Any = None
    freq_weights: Any = None
    sensitivity: Any = None
    specificity: Any = None
    missing: str = "drop"

    def __post_init__(self) -> None:
        check_choice("missing", self.missing, ("drop", "drop_bags", "raise"))

    @property
    def assay(self) -> dict[str, Any]:
        """Both sides of an imperfect assay, or nothing for exact labels."""
        sides = {name: getattr(self, name) for name in ASSAY}
        sides = {name: 1.0 if value is None else value for name, value in sides.items()}
        return {} if all(_is_number(value) and value == 1 for value in sides.values()) else sides

    def given(self) -> dict[str, Given | None]:
        """How each argument that new data need was given."""
        bags = Given((self.bags,)) if np.isscalar(self.bags) else describe(self.bags)
        assay = {name: describe(self.assay.get(name)) for name in ASSAY}
        return {"bags": bags, "offset": describe(self.offset), **assay}

    def columns(self, available: pd.Index) -> list[Any]:
        """The columns that serve as arguments, whether named or passed as a Series."""
        found = [self.bags] if np.isscalar(self.bags) else []
        for value in (self.bags, self.offset, self.freq_weights, *self.assay.values()):
            found += getattr(describe(value), "columns", ())
            found += list(value.columns) if isinstance(value, pd.DataFrame) else []
            found += [value.name] if isinstance(value, pd.Series) else []
        return [name for name in dict.fromkeys(found) if name in available]


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real)


def describe(value: Any) -> Given | None:
    if value is None:
        return None
    if _is_number(value):
        return Given(number=float(value))
    if _is_list_of_names(value):
        return Given(tuple(value))
    return Given((value,)) if isinstance(value, str) else Given()


def _is_list_of_names(value: Any) -> bool:
    return (
        isinstance(value, list | tuple)
        and len(value) > 0
        and all(isinstance(v, str) for v in value)
    )


def numbers_on_rows(rows: Rows, value: Any, role: str, per_bag: bool = False) -> Array:
    """Return a float for each row, or NaN. With `per_bag`, a plain array may list the bags."""
    if _is_number(value):
        values = np.full(rows.n_rows, float(value))
    else:
        matched = rows.match(value, role, rows.ids if per_bag else None)
        values = numeric(matched, value if isinstance(value, str) else role)
    if np.isinf(values).any():
        where = listing(rows.labels[np.isinf(values)][:3])
        raise ValueError(f"{role} is infinite at index {where}. Correct it, or set it to NaN.")
    return values


def offset_columns(rows: Rows, offset: Any) -> pd.DataFrame | None:
    """Return the offset for each row, in one column or several."""
    offset = to_pandas(offset)
    if offset is None:
        return None
    if _is_list_of_names(offset):
        parts = {name: name for name in offset}
    elif isinstance(offset, pd.DataFrame):
        parts = dict(offset.items())
    elif np.ndim(offset) == 2:
        parts = {f"offset {at}": values for at, values in enumerate(np.asarray(offset).T)}
    else:
        parts = {"offset": offset}
    return pd.DataFrame(
        {name: numbers_on_rows(rows, part, "offset") for name, part in parts.items()}
    )


def offset_by_class(offset: pd.DataFrame, classes: Classes) -> Array:
    """Return shape (1 or K, n_rows). Columns that are named after the classes go by name."""
    others = classes.others
    if offset.shape[1] not in (1, len(others)):
        raise ValueError(
            f"offset has {offset.shape[1]} columns. Give one, or one for each non-baseline "
            f"class: {listing(others)}."
        )
    positional = list(offset.columns) == list(range(len(others)))
    if not positional and set(offset.columns) == set(others):
        offset = offset[others]
    return offset.to_numpy().T


def check_weights(weights: Array, ids: pd.Index) -> None:
    if (weights < 0).any():
        at = weights.argmin()
        raise ValueError(
            f"Bag {listing([ids[at]])} has freq_weights {weights[at]:g}; a frequency cannot "
            "be negative."
        )


def check_assay(sensitivity: Array, specificity: Array, ids: pd.Index) -> None:
    for name, values in zip(ASSAY, (sensitivity, specificity), strict=True):
        if (wrong := ~((values > 0) & (values <= 1))).any():
            raise ValueError(
                f"{name} is {values[wrong][0]:g} for bag {listing(ids[wrong][:1])}. Give a "
                "proportion above 0 and at most 1, such as 0.95."
            )
    if (useless := sensitivity + specificity <= 1 + 1e-12).any():
        raise ValueError(
            f"sensitivity + specificity must exceed 1, but is "
            f"{(sensitivity + specificity)[useless][0]:g} for bag {listing(ids[useless][:1])}. "
            "Such an assay is no better than chance; check the two values."
        )
