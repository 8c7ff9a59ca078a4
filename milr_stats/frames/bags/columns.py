"""The inputs that may accompany a design. Each is one declaration in `COLUMNS`."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from milr_stats._records import Record
from milr_stats._support import Array, listing
from milr_stats.frames.values import column_names

ASSAY = ("sensitivity", "specificity")
#: The columns that are part of a bag's response, and go wherever it is moved.
OF_RESPONSE = ("status", "entry", "trials", "var_weights")


class Domain(NamedTuple):
    """The finite numbers that pass `test`, and what to ask for in place of any other.

    `from_labels` is the remedy for a column that holds no numbers.
    """

    test: Callable[[Array], Array]
    wanted: str
    from_labels: str = "Convert it to numbers."

    def check(self, values: Array, name: str, bag_of: Callable[[int], Any]) -> None:
        """Refuse the first value outside, with the bag at its position. NaN passes."""
        with np.errstate(invalid="ignore"):
            wrong = np.isinf(values) | ~(self.test(values) | np.isnan(values))
        if wrong.any():
            # In full, since 3.0000000000000004 is no whole number.
            value = str(float(values[wrong][0])).removesuffix(".0")
            raise ValueError(
                f"{name} is {'infinite' if 'inf' in value else value} in bag "
                f"{listing([bag_of(np.argwhere(wrong)[0, -1])])}. Give {self.wanted}."
            )


DOMAINS = {
    "real": Domain(np.isfinite, "a finite number"),
    "positive": Domain(lambda x: x > 0, "a number above zero"),
    "not negative": Domain(lambda x: x >= 0, "a number that is not negative"),
    "count": Domain(lambda x: (x >= 0) & (x == np.floor(x)), "a whole number that is not negative"),
    "copies": Domain(
        lambda x: (x >= 0) & (x == np.floor(x)),
        "a whole number that is not negative: the copies of that bag. Pass survey or "
        "inverse-probability weights as sampling_weights=",
    ),
    "trials": Domain(lambda x: (x > 0) & (x == np.floor(x)), "a whole number above zero"),
    "successes": Domain(
        lambda x: (x >= 0) & (np.abs(x - np.rint(x)) < 1e-8),
        "the number of successes; for a proportion, that is it times the trials",
    ),
    "0/1": Domain(
        lambda x: (x == 0) | (x == 1),
        "0 or 1, or False or True",
        "Map the label of an event to 1 and that of censoring to 0, as with .map({...}).",
    ),
    "accuracy": Domain(lambda x: (x > 0) & (x <= 1), "a proportion in (0, 1], such as 0.95"),
}


@dataclass(frozen=True)
class Column(Record):
    """A declared input.

    `holds` is a key of `DOMAINS`, for floats with NaN where missing, or "ids", for a Categorical.
    A missing value follows the model's `missing=` policy, is refused, or is kept. New data must
    have the column if the fit had it, may have it, or are not searched for it; with `always`, they
    may bring it to any fit. A column `by_class` has the shape (1 or K, n_rows).
    """

    name: str
    per: Literal["row", "bag"]
    holds: str = "real"
    if_missing: Literal["policy", "refuse", "keep"] = "policy"
    prediction: Literal["needed", "optional", "unused"] = "unused"
    always: bool = False
    by_class: bool = False
    estimable: bool = False


COLUMNS = {
    column.name: column
    for column in (
        Column("offset", "row", prediction="needed", always=True, by_class=True),
        Column("exposure", "row", "positive", prediction="needed"),
        Column("counts", "row", "count", "refuse", "needed", always=True),
        Column("freq_weights", "bag", "copies"),
        Column("sampling_weights", "bag", "not negative"),
        *(Column(n, "bag", "accuracy", "policy", "optional", True, estimable=True) for n in ASSAY),
        Column("trials", "bag", "trials"),
        Column("var_weights", "bag", "positive", prediction="optional"),
        Column("status", "bag", "0/1"),
        Column("entry", "bag"),
        Column("strata", "bag", "ids", prediction="optional"),
    )
}
BAGS = Column("bags", "row", "ids", "refuse", "needed", always=True)


@dataclass(frozen=True)
class Source(Record):
    """How an input was given, and so how to find it for new data.

    It was the names of `columns`, one `number`, a parameter that is `estimated`, or (with none of
    these) values for the fitted rows only.
    """

    columns: tuple[Any, ...] = ()
    number: float | None = None
    estimated: bool = False

    @classmethod
    def of(cls, column: Column, value: Any, available: Any = ()) -> Source:
        """Describe a caller's `value`, beside a frame with the `available` columns."""
        if column.holds != "ids" and isinstance(value, numbers.Real):
            return cls(number=float(value))
        if column.estimable and isinstance(value, str) and value == "estimate":
            if value in available:
                raise ValueError(f"{column.name}='estimate' could mean a column; rename that.")
            return cls(estimated=True)
        return cls(column_names(value, available))

    @property
    def argument(self) -> Any:
        """What to pass for new data, or None if the caller has to say."""
        if not self.columns:
            return "estimate" if self.estimated else self.number
        return self.columns[0] if len(self.columns) == 1 else list(self.columns)


def check_assay(sensitivity: Array, specificity: Array, ids: pd.Index) -> None:
    for name, values in zip(ASSAY, (sensitivity, specificity), strict=True):
        DOMAINS["accuracy"].check(values, name, ids.__getitem__)
    if (useless := sensitivity + specificity <= 1 + 1e-12).any():
        raise ValueError(
            f"sensitivity + specificity must exceed 1, but is "
            f"{(sensitivity + specificity)[useless][0]:g} for bag {listing(ids[useless][:1])}. "
            "Such an assay is no better than chance; check the two values."
        )
