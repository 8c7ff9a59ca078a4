"""Validated data, as the models hold it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from milr_stats._frames import plain
from milr_stats._support import Array, listing
from milr_stats.bags.grouping import Grouping
from milr_stats.bags.labels import Classes
from milr_stats.bags.rows import Rows
from milr_stats.formula.design import Design


@dataclass(frozen=True)
class Given:
    """How an argument was given, and so how to find it for new data.

    It was the names of `columns`, one `number`, or (with neither) values for the fitted rows only.
    """

    columns: tuple[Any, ...] = ()
    number: float | None = None

    @property
    def argument(self) -> Any:
        """What to pass for new data, or None if the caller has to say."""
        if not self.columns:
            return self.number
        return self.columns[0] if len(self.columns) == 1 else list(self.columns)


@dataclass(frozen=True, eq=False)
class Spec:
    """What a model is apart from its rows. An argument that was not given is None."""

    response: str
    classes: Classes
    names: list[str]
    design: Design | None
    by_name: bool
    bags: Given | None
    offset: Given | None
    sensitivity: Given | None
    specificity: Given | None

    @property
    def n_logits(self) -> int:
        return len(self.classes.labels) - 1

    @property
    def param_names(self) -> list[str]:
        if self.classes.binary:
            return list(self.names)
        return [f"{name}[{label}]" for label in self.classes.others for name in self.names]

    @property
    def term_columns(self) -> dict[str, range]:
        """Each term's columns. Without a formula, each column is a term."""
        if self.design is None:
            return {name: range(at, at + 1) for at, name in enumerate(self.names)}
        return {term.name: range(term.start, term.stop) for term in self.design.terms}


@dataclass(frozen=True)
class Census:
    """Counts for the summary."""

    smallest_bag: int
    largest_bag: int
    dropped_rows: int = 0
    dropped_bags: int = 0


@dataclass(frozen=True, eq=False)
class Sample:
    """Bags of instances, for a fit or for prediction.

    `exog` and `offset` (1 or K, n_rows) are in bag order; `index` and `frame` are in the caller's.
    `labels`, `weights`, `sensitivity` and `specificity` have a value for each bag. In new data a
    label may be −1 for unknown, `labelled` says whether they had a label column, and
    `incomplete` marks the rows that lack a value.
    `kept` marks, among the rows of `source`, those that are here. `owner` is the frame that
    `exog` views: while it is held, pandas copies the caller's frame before any edit.
    """

    exog: Any
    grouping: Grouping
    index: pd.Index
    labels: Array
    weights: Array
    offset: Array | None = None
    sensitivity: Array | None = None
    specificity: Array | None = None
    frame: pd.DataFrame | None = None
    incomplete: Array | None = None
    source: Rows | None = None
    kept: Array | None = None
    owner: Any = None
    labelled: bool = True

    def take(self, bags: Array) -> Sample:
        """Return the bags at these increasing positions."""
        layout, rows = self.grouping.layout.take(bags)
        places = rows if self.grouping.order is None else self.grouping.order[rows]

        def of_bags(values: Array | None) -> Any:
            return None if values is None else values[bags]

        return Sample(
            exog=self.exog[rows],
            grouping=Grouping(self.grouping.ids[bags], layout, None),
            index=self.index[places],
            labels=self.labels[bags],
            weights=self.weights[bags],
            offset=None if self.offset is None else self.offset[:, rows],
            sensitivity=of_bags(self.sensitivity),
            specificity=of_bags(self.specificity),
            frame=None if self.frame is None else self.frame.iloc[places],
        )

    def fingerprint(self, n_classes: int) -> tuple[int, ...]:
        """Hash each class's bags, with their sizes and weights, regardless of order."""
        ids, sizes = self.grouping.ids.to_flat_index(), self.grouping.layout.sizes
        bags = pd.DataFrame({"id": ids.astype(str), "size": sizes, "weight": self.weights})
        hashes = pd.util.hash_pandas_object(bags, index=False).to_numpy()
        return tuple(int(hashes[self.labels == code].sum()) for code in range(n_classes))

    def bag_codes(self, value: Any, role: str) -> Array:
        """Number the bags by a column name, or by values given for each row or each bag."""
        return pd.factorize(self.bag_values(value, role), sort=True)[0]

    def bag_values(self, value: Any, role: str) -> pd.Series:
        grouping = self.grouping
        here = Rows(len(self.index), self.index, self.frame, grouping.codes, grouping.ids)
        if self.source is not None and (np.isscalar(value) or len(value) == self.source.n_rows):
            on_rows = self.source.match(value, role)[self.kept]
        else:
            on_rows = here.match(value, role, bag_order=grouping.ids)
        values = grouping.one_per_bag(plain(on_rows), role)
        if values.isna().any():
            lacking = grouping.ids[values.isna().to_numpy()]
            raise ValueError(f"The bags {listing(lacking, 3)} have no value in {role}; give one.")
        return values
