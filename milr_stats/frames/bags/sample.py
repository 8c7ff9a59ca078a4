"""Validated data, as the models hold it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from milr_stats._records import Record
from milr_stats._support import Array, listing
from milr_stats.frames.bags.columns import OF_RESPONSE, Column, Source
from milr_stats.frames.bags.labels import Classes
from milr_stats.frames.bags.rows import Grouping, Rows, check_ids, take_rows
from milr_stats.frames.formula.design import Design
from milr_stats.frames.values import column_names


@dataclass(frozen=True, eq=False)
class Spec(Record):
    """What a model is apart from its rows.

    `classes` is None for a numeric response. `sources` has the columns that were given, of which
    some may have been `declared` at run time. `mean_weight` is that of the sampling weights
    above zero.
    """

    response: str
    classes: Classes | None
    names: list[str]
    design: Design | None
    by_name: bool
    bags: Source | None
    sources: dict[str, Source]
    declared: tuple[Column, ...] = ()
    mean_weight: float = 1.0
    missing: str | None = "drop"

    @property
    def multinomial(self) -> bool:
        """Whether each class but the baseline has coefficients of its own."""
        return self.classes is not None and not (self.classes.binary or self.classes.ordered)

    @property
    def has_codes(self) -> bool:
        """Whether a bag's label is the code of a class, not a number or a count of successes."""
        return self.classes is not None and "trials" not in self.sources

    def without_tables(self) -> Spec:
        """Leave out the caller's tables that the formula reads, as `remove_data` promises."""
        return self if self.design is None else replace(self, design=self.design.without_tables())

    @property
    def n_logits(self) -> int:
        return len(self.classes.others) if self.classes and self.multinomial else 1

    @property
    def param_names(self) -> list[str]:
        if not (self.classes and self.multinomial):
            return list(self.names)
        return [f"{name}[{label}]" for label in self.classes.others for name in self.names]

    @property
    def term_columns(self) -> dict[str, range]:
        """Each term's columns. Without a formula, each column is a term."""
        if self.design is None:
            return {name: range(at, at + 1) for at, name in enumerate(self.names)}
        return {term.name: range(term.start, term.stop) for term in self.design.terms}


@dataclass(frozen=True)
class DataSummary(Record):
    """The bags' sizes, counts included, and what missing values cost."""

    smallest_bag: int
    largest_bag: int
    dropped_rows: int = 0
    dropped_bags: int = 0


@dataclass(frozen=True, eq=False)
class Sample(Record, unsaved=("source", "kept", "owner")):
    """Bags of instances, for a fit or for prediction.

    `exog` is in bag order; `index` and `frame` are in the caller's. Each bag has a label (a class
    code or a number) and a weight in the likelihood. `columns` holds the declared inputs that were
    given, with the rows in bag order, or the bags, on the last axis.
    In new data a label may be −1 or NaN for unknown, `labelled` says whether they had a label
    column, and `incomplete` marks the rows that lack a value.
    `kept` marks, among the rows of `source`, those that are here. The source is not saved, but
    what was `looked_up` in it is. `owner` is the frame that `exog` views: while it is held, pandas
    copies the caller's frame before any edit.
    """

    exog: Any
    grouping: Grouping
    index: pd.Index
    labels: Array
    weights: Array
    columns: dict[str, Any] = field(default_factory=dict)
    frame: pd.DataFrame | None = None
    incomplete: Array | None = None
    labelled: bool = True
    looked_up: dict[tuple[Any, ...], pd.Series] = field(default_factory=dict)
    source: Rows | None = None
    kept: Array | None = None
    owner: Any = None
    #: How many columns at the end of `exog` belong to the rule's design, and not to the model's.
    n_rule_columns: int = 0

    offset = property(lambda self: self.columns.get("offset"))
    sensitivity = property(lambda self: self.columns.get("sensitivity"))
    specificity = property(lambda self: self.columns.get("specificity"))

    @property
    def model_rows(self) -> Any:
        return self.exog[:, : -self.n_rule_columns] if self.n_rule_columns else self.exog

    def take(self, bags: Array) -> Sample:
        """Return the bags at these increasing positions."""
        layout, rows = self.grouping.layout.take(bags)
        places = rows if self.grouping.order is None else self.grouping.order[rows]
        # With as many rows as bags, the two are the same.
        columns = {
            name: values[..., rows if values.shape[-1] == len(self.index) else bags]
            for name, values in self.columns.items()
        }
        return Sample(
            self.exog[rows],
            Grouping(self.grouping.ids[bags], layout, None),
            self.index[places],
            self.labels[bags],
            self.weights[bags],
            columns,
            None if self.frame is None else self.frame.iloc[places],
            n_rule_columns=self.n_rule_columns,
        )

    def fingerprint(self, spec: Spec) -> tuple[int, ...]:
        """Hash each class's bags, with their sizes and weights, regardless of order."""
        ids, layout = self.grouping.ids.to_flat_index(), self.grouping.layout
        counts = self.columns.get("counts")
        sizes = layout.sizes if counts is None else layout.sum(counts).astype(np.int64)
        bags = pd.DataFrame({"id": ids.astype(str), "size": sizes, "weight": self.weights})
        if "sampling_weights" in self.columns:
            # Their mean, by which they were divided, has a rounding error that follows the order.
            bags["weight"] = self.weights.astype(np.float32)
        if not spec.has_codes:
            bags = bags.assign(label=self.labels, status=self.columns.get("status", 1.0))
        bags = bags.assign(**{n: self.columns[n] for n in OF_RESPONSE if n in self.columns})
        hashes = pd.util.hash_pandas_object(bags, index=False).to_numpy()
        if spec.classes is None or not spec.has_codes:
            return (int(hashes.sum()),)
        return tuple(int(hashes[self.labels == at].sum()) for at in range(len(spec.classes.labels)))

    def partitions(self) -> dict[str, int]:
        """Hash how each column of ids groups the bags, regardless of order and of its names."""
        found = {}
        for name, values in self.columns.items():
            if isinstance(values, pd.Categorical) and len(values) == len(self.labels):
                ids = np.asarray(self.grouping.ids.to_flat_index().astype(str), dtype=object)
                totals = np.zeros(len(values.categories) + 1, np.uint64)
                np.add.at(totals, values.codes, pd.util.hash_array(ids))
                found[name] = int(pd.util.hash_array(totals[totals > 0]).sum())
        return found

    def bag_codes(self, value: Any, role: str) -> Array:
        """Number the bags by column names, or by ids given for each row or each bag."""
        return pd.factorize(self.bag_values(value, role), sort=True)[0]

    def bag_values(self, value: Any, role: str) -> pd.Series:
        """Return each bag's id, such as that of its cluster."""
        grouping, source = self.grouping, self.source
        rows = Rows(len(self.index), self.index, self.frame, grouping.codes, grouping.ids)
        names = column_names(value, {*(source or rows).columns, *chain(*self.looked_up)})
        if names in self.looked_up:
            return self.looked_up[names]
        if source is not None and (names or len(value) == source.n_rows):
            ids = take_rows(source.categorical(value, role), self.kept)
        elif source is None and self.frame is not None and set(names) - set(rows.columns):
            raise ValueError(
                f"The column {listing(names)} was not saved with the fit. Pass {role} as a Series "
                "indexed by bag id."
            )
        else:
            if source is not None:
                frame = None if source.frame is None else take_rows(source.frame, self.kept)
                rows = replace(rows, frame=frame, custom_order=source.custom_order)
            ids = rows.categorical(value, role, per_bag=True)
        values = grouping.one_per_bag(ids, role)
        if values.isna().any():
            lacking = grouping.ids[values.isna().to_numpy()]
            raise ValueError(f"The bags {listing(lacking, 3)} have no value in {role}; give one.")
        check_ids(values, role)
        values = values.astype(values.cat.categories.dtype)
        if names:
            self.looked_up[names] = values
        return values
