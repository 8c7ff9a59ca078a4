"""The response: numbers, or classes with an order or a baseline."""

from __future__ import annotations

import numbers
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from milr_stats._records import Record
from milr_stats._support import Array, listing
from milr_stats.frames.bags.columns import DOMAINS, Domain
from milr_stats.frames.bags.rows import Grouping
from milr_stats.frames.values import (
    distinct_values,
    doubt,
    numeric,
    refuse_missing_codes,
    warn_of_lookalikes,
)

MOST_CLASSES = 200
#: Times that differ by less than this share are the same, as in R's `coxph`.
SAME_TIME = 1.5e-8


@dataclass(frozen=True)
class Classes(Record, unsaved=("arbitrary_baseline",)):
    """The labels in the order in which they are shown, and the position of the baseline.

    An `arbitrary_baseline` is one that the caller has not chosen, by name or by an order.
    """

    labels: tuple[Any, ...]
    baseline_at: int
    binary: bool
    ordered: bool = False
    arbitrary_baseline: bool = field(default=False, compare=False)

    @property
    def baseline(self) -> Any:
        return self.labels[self.baseline_at]

    @property
    def others(self) -> list[Any]:
        """The classes that have coefficients."""
        return [label for at, label in enumerate(self.labels) if at != self.baseline_at]

    @property
    def index(self) -> pd.Index:
        return pd.Index(list(self.labels), tupleize_cols=False)

    @property
    def coded(self) -> pd.Index:
        """The labels in the engine's order: the baseline first."""
        return pd.Index([self.baseline, *self.others], tupleize_cols=False)

    @property
    def shown(self) -> Array:
        """The engine's code for each label, in the order in which they are shown."""
        codes = np.arange(len(self.labels))
        return np.insert(codes[1:], self.baseline_at, 0)

    def require_baseline(self) -> None:
        """Refuse an arbitrary baseline, under a rule for which each gives another model."""
        if self.arbitrary_baseline:
            raise ValueError(
                f"Say with baseline= which of the classes {listing(self.labels)} needs no key "
                "instance, such as 'healthy' or 'no defect': under this rule each choice is "
                "another model. If no class is like that, use pooling=Mean() or Geometric()."
            )

    def code(self, label: Any, role: str = "class") -> int:
        return list(self.shown)[_position(list(self.labels), label, role)]

    def encode(self, values: pd.Series) -> Array:
        """Return the engine's codes, with −1 for anything that is no class."""
        codes, distinct = pd.factorize(values)
        known = {label: code for code, label in enumerate(self.coded)}
        return np.array([*(known.get(value, -1) for value in distinct), -1])[codes]


@dataclass(frozen=True)
class Response:
    """What a model takes as its response, and what the caller said about the classes.

    `kind` is "binary", "multinomial", "either" of those, "ordered", or a number in a `domain`:
    "numeric", a "time", or "successes" in trials.
    """

    kind: str
    positive: Any = None
    baseline: Any = None
    domain: Domain = DOMAINS["real"]

    def in_stated_order(self, labels: pd.Series, levels: Any, contrast: Any) -> pd.Series:
        """Honour a response that is written as C(y, contrast, levels)."""
        reference = getattr(contrast, "reference", None)
        if reference is not None and self.kind != "binary" and self.baseline is None:
            raise ValueError(
                f"A contrast does not apply to the response {labels.name!r}. To choose the class "
                f"without coefficients, pass baseline={reference!r}."
            )
        if levels is None:
            return labels
        if (strange := labels.notna() & ~labels.isin(levels)).any():
            raise ValueError(
                f"{labels.name!r} holds {listing(labels[strange].unique())}, which its levels "
                "lack. Add them, or correct the labels."
            )
        return labels.astype(object).astype(pd.CategoricalDtype(list(levels), ordered=True))

    def checked(self, labels: pd.Series, grouping: Grouping) -> pd.Series:
        """Refuse a number that the model cannot have, with its bag."""
        if self.kind not in ("numeric", "time", "successes"):
            return labels
        values = numeric(labels, str(labels.name), self.domain.from_labels)
        self.domain.check(values, repr(labels.name), grouping.ids.__getitem__)
        return pd.Series(np.rint(values) if self.kind == "successes" else values, name=labels.name)

    def learn(self, values: pd.Series) -> Classes | None:
        """Find the classes among the bags' labels."""
        if self.kind in ("numeric", "time"):
            return None
        if self.kind == "successes":
            return Classes((0, 1), 0, True)
        labels, name = distinct_values(values), str(values.name)
        in_numbers = all(isinstance(label, numbers.Real) for label in labels)
        if len(labels) < 2:
            pools = " For a prevalence from pools that all read alike, use pooled_prevalence()."
            raise ValueError(
                f"Every bag has the label {listing(labels)} in {name!r}: there is one class only. "
                f"A fit needs bags of at least two classes.{pools * (self.kind == 'binary')}"
            )
        if self.kind == "binary" and len(labels) > 2 and in_numbers:
            _refuse_proportions(labels, name)
        if len(labels) > MOST_CLASSES:
            raise ValueError(
                f"{name!r} has more classes than the limit of {MOST_CLASSES}, so it is probably "
                "continuous. Use MIGLM for numbers, or group the values, as with pandas.cut."
            )
        if any(isinstance(label, float) and np.isinf(label) for label in labels):
            raise ValueError(f"{name!r} holds an infinite label. Correct it, or drop its bag.")
        if all(isinstance(label, float) and label.is_integer() for label in labels):
            labels = [int(label) for label in labels]
        if self.positive is not None and self.baseline is not None:
            raise ValueError("Give positive= for two classes or baseline= for more, not both.")
        named = (self.positive, self.baseline)
        refuse_missing_codes([one for one in labels if one not in named], f"labels of {name!r}")
        if self.kind == "ordered":
            stated = getattr(values.dtype, "ordered", False)
            if not (stated or in_numbers):
                raise ValueError(
                    f"{name!r} holds {listing(labels)} in no stated order. Give numbers, or "
                    "pandas.Categorical(values, categories=[lowest, ..., highest], ordered=True)."
                )
            _warn_of_odd_classes(values, labels, name)
            return Classes(tuple(labels if stated else sorted(labels)), 0, False, ordered=True)
        several = self.baseline is not None or (len(labels) > 2 and self.positive is None)
        if self.kind == "multinomial" or (self.kind == "either" and several):
            at = 0 if self.baseline is None else _position(labels, self.baseline, "baseline")
            _warn_of_odd_classes(values, labels, name)
            chosen = self.baseline is not None or in_numbers or _declared_first(values, labels[0])
            return Classes(tuple(labels), at, False, arbitrary_baseline=not chosen)
        if len(labels) > 2:
            numerical = in_numbers * (
                " If they count successes, give trials=. For other numbers there are MIGLM and "
                "MIOrderedModel."
            )
            raise ValueError(
                f"{name!r} has {len(labels)} labels ({listing(labels)}), and a binary model needs "
                f"two. Correct the labels, or use MIMNLogit.{numerical}"
            )
        if self.positive is None and set(labels) not in ({0, 1}, {-1, 1}):
            raise ValueError(
                f"{name!r} has the labels {listing(labels)}. The model is not symmetric, so say "
                "with positive= which of the two an instance causes."
            )
        at = _position(labels, 1 if self.positive is None else self.positive, "positive")
        return Classes((labels[1 - at], labels[at]), 0, True)


def _declared_first(values: pd.Series, label: Any) -> bool:
    """Whether the caller put this category first. `astype("category")` merely sorts them."""
    if not isinstance(values.dtype, pd.CategoricalDtype):
        return False
    categories = values.cat.categories
    is_stated = values.cat.ordered or not categories.is_monotonic_increasing
    return bool(is_stated and categories[0] == label)


def _refuse_proportions(labels: list[Any], name: str) -> None:
    if min(labels) >= 0 and max(labels) <= 1:
        raise ValueError(
            f"{name!r} holds proportions ({listing(labels, 4)}), and a binary model needs two "
            "labels. Give the number of successes as the response, and their trials as trials=."
        )


def _warn_of_odd_classes(values: pd.Series, labels: list[Any], name: str) -> None:
    declared = getattr(values.dtype, "categories", ())
    if unused := [label for label in declared if label not in labels]:
        doubt(
            f"No bag has the unused categories {listing(unused)} of {name!r}, so they are dropped."
        )
    warn_of_lookalikes(labels, f"labels of {name!r}")


def _position(labels: list[Any], label: Any, role: str) -> int:
    if label not in labels:
        raise ValueError(f"{role}={label!r} is not among the classes: {listing(labels, 30)}.")
    return labels.index(label)


def check_successes(successes: Array, trials: Array, ids: pd.Index) -> None:
    if (wrong := successes > trials).any():
        at = wrong.argmax()
        raise ValueError(
            f"Bag {listing([ids[at]])} has {successes[at]:.10g} successes in {trials[at]:.10g} "
            "trials. Correct it; trials= counts the successes and the failures together."
        )


def check_entry(entry: Array, times: Array, ids: pd.Index) -> None:
    if (wrong := entry >= times).any():
        at = wrong.argmax()
        raise ValueError(
            f"Bag {listing([ids[at]])} has its entry at {entry[at]:.10g}, which is not before its "
            f"time, {times[at]:.10g}. Put both on one scale, and drop any bag that was never at "
            "risk."
        )


def tied(times: Array) -> Array:
    """Give times that differ only by rounding, as differences of ages do, their least value."""
    distinct, places = np.unique(times.ravel(), return_inverse=True)
    if not len(distinct):
        return times
    # R takes a share of the mean, which would merge the short ones among very skewed times.
    sizes = np.maximum(np.abs(distinct), 1e-4 * np.median(np.abs(distinct)))
    fresh = np.diff(distinct, prepend=-np.inf) > SAME_TIME * sizes
    return distinct[fresh][fresh.cumsum() - 1][places].reshape(times.shape)
