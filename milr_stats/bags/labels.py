"""The classes of the response, and which is the baseline."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from statsmodels.tools.sm_exceptions import ValueWarning

from milr_stats._frames import distinct_values, warn_of_lookalikes
from milr_stats._support import Array, listing, warn

MOST_CLASSES = 200


@dataclass(frozen=True)
class Classes:
    """The labels in the order in which they are shown, and the position of the baseline."""

    labels: tuple[Any, ...]
    baseline_at: int
    binary: bool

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

    def code(self, label: Any, role: str = "class") -> int:
        return list(self.shown)[_position(list(self.labels), label, role)]

    def encode(self, values: pd.Series) -> Array:
        """Return the engine's codes, with −1 for anything that is no class."""
        codes, distinct = pd.factorize(values)
        known = {label: code for code, label in enumerate(self.coded)}
        return np.array([*(known.get(value, -1) for value in distinct), -1])[codes]


@dataclass(frozen=True)
class ClassChoice:
    """What the caller said about the classes. `kind` is "binary", "multinomial" or "either"."""

    kind: str
    positive: Any = None
    baseline: Any = None

    def learn(self, values: pd.Series, name: str) -> Classes:
        """Find the classes among the bags' labels."""
        labels = distinct_values(values)
        if len(labels) < 2:
            raise ValueError(
                f"Every bag has the label {listing(labels)} in {name!r}: there is one class only. "
                "A fit needs bags of at least two classes."
            )
        if len(labels) > MOST_CLASSES:
            raise ValueError(
                f"{name!r} has {len(labels):,} classes, more than the limit of {MOST_CLASSES}, "
                "so it is probably continuous. Group its values, as with pandas.cut."
            )
        if any(isinstance(label, float) and np.isinf(label) for label in labels):
            raise ValueError(f"{name!r} holds an infinite label. Correct it, or drop its bag.")
        if all(isinstance(label, float) and label.is_integer() for label in labels):
            labels = [int(label) for label in labels]
        if self.positive is not None and self.baseline is not None:
            raise ValueError("Give positive= for two classes or baseline= for more, not both.")
        several = self.baseline is not None or (len(labels) > 2 and self.positive is None)
        if self.kind == "multinomial" or (self.kind == "either" and several):
            return self._multinomial(values, labels, name)
        return self._binary(labels, name)

    def _binary(self, labels: list[Any], name: str) -> Classes:
        if len(labels) > 2:
            raise ValueError(
                f"{name!r} has {len(labels)} labels ({listing(labels)}), and a binary model needs "
                "two. Correct the labels, or use MIMNLogit."
            )
        if self.positive is None and set(labels) not in ({0, 1}, {-1, 1}):
            raise ValueError(
                f"{name!r} has the labels {listing(labels)}. The model is not symmetric, so say "
                f"which is the one that an instance causes, as in positive={labels[1]!r}."
            )
        at = _position(labels, 1 if self.positive is None else self.positive, "positive")
        return Classes((labels[1 - at], labels[at]), 0, True)

    def _multinomial(self, values: pd.Series, labels: list[Any], name: str) -> Classes:
        at = 0 if self.baseline is None else _position(labels, self.baseline, "baseline")
        if isinstance(values.dtype, pd.CategoricalDtype) and (
            unused := [label for label in values.cat.categories if label not in labels]
        ):
            warn(
                f"No bag has the unused categories {listing(unused)} of {name!r}, so they are "
                "dropped.",
                ValueWarning,
            )
        warn_of_lookalikes(labels, f"labels of {name!r}")
        return Classes(tuple(labels), at, False)


def _position(labels: list[Any], label: Any, role: str) -> int:
    if label not in labels:
        raise ValueError(f"{role}={label!r} is not among the classes: {listing(labels, 30)}.")
    return labels.index(label)
