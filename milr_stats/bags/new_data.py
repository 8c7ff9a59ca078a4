"""New data for prediction. No row is dropped: a bag that lacks a value is marked instead."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from milr_stats._frames import as_frame, to_pandas
from milr_stats._support import Array, listing
from milr_stats.bags.arguments import (
    ASSAY,
    check_assay,
    numbers_on_rows,
    offset_by_class,
    offset_columns,
)
from milr_stats.bags.arrays import as_matrix, missing_rows
from milr_stats.bags.rows import Rows
from milr_stats.bags.sample import Given, Sample, Spec
from milr_stats.bags.selection import group, take_rows
from milr_stats.bags.training import empty_rows, read_labels


@dataclass(frozen=True, eq=False)
class NewData:
    """The data arguments of a prediction, as the caller gave them.

    With `singly`, each row stands alone and needs no bag id.
    """

    exog: Any = None
    bags: Any = None
    offset: Any = None
    sensitivity: Any = None
    specificity: Any = None
    singly: bool = False

    @property
    def has_arguments(self) -> bool:
        given = (self.bags, self.offset, self.sensitivity, self.specificity)
        return any(value is not None for value in given)

    def read(self, spec: Spec, with_labels: bool = False) -> Sample:
        """Validate the data. An assay that cannot be found for them is left out."""
        matrix, rows, used = self._design(spec)
        rows.check_ids(used)
        grouping, _ = group(rows, used)
        gaps = list(missing_rows(matrix, spec.names, rows.labels).values())
        offset = offset_columns(rows, _argument(self.offset, spec.offset, "offset"))
        if offset is not None:
            gaps.append(offset.isna().any(axis=1).to_numpy())

        def in_bag_order(values: Any) -> Any:
            return grouping.grouped(take_rows(values, used))

        def per_bag(values: Any, what: str) -> pd.Series:
            return grouping.one_per_bag(pd.Series(values)[used], what)

        assay = {}
        for name, value in self._assay(spec, rows).items():
            assay[name] = per_bag(numbers_on_rows(rows, value, name, True), name).to_numpy()
        if assay:
            check_assay(assay["sensitivity"], assay["specificity"], grouping.ids)
        labels = np.full(grouping.layout.n_bags, -1)
        labelled = False
        if with_labels and spec.design is not None and _has(rows, spec.design.response.columns):
            labelled = True
            found = per_bag(read_labels(spec.design, rows.frame), "labels")
            labels = spec.classes.encode(found)
            if (strange := found.notna() & (labels < 0)).any():
                raise ValueError(
                    f"{spec.response!r} holds {listing(found[strange].unique())}, but the classes "
                    f"are {listing(spec.classes.labels)}. Correct the labels, or drop the column."
                )
        return Sample(
            exog=in_bag_order(matrix),
            grouping=grouping,
            index=take_rows(rows.labels, used),
            labels=labels,
            weights=np.ones(len(labels)),
            offset=None
            if offset is None
            else in_bag_order(offset_by_class(offset, spec.classes).T).T,
            incomplete=in_bag_order(np.any(gaps, axis=0)) if gaps else None,
            source=rows,
            kept=used,
            labelled=labelled,
            **assay,
        )

    def _design(self, spec: Spec) -> tuple[Any, Rows, Array]:
        bags = None if self.singly else _argument(self.bags, spec.bags, "bags")
        if spec.design is not None:
            frame = as_frame(self.exog)
            spec.design.check_usable(frame)
            if isinstance(bags, str) and bags not in frame.columns:
                raise ValueError(
                    f"The data have no column {bags!r} for bags. Add it or pass bags=. For rows "
                    "on their own, use get_prediction(data, which='instance')."
                )
            rows = Rows.of(len(frame), frame.index, frame, bags)
            used = (
                np.ones(len(frame), dtype=bool) if bags is None else ~empty_rows(frame, rows, False)
            )
            return spec.design.matrix(frame), rows, used
        exog = whole = to_pandas(self.exog)
        if spec.by_name and isinstance(exog, pd.DataFrame):
            exog = exog.rename(columns=str)
            if absent := [name for name in spec.names if name not in exog.columns]:
                raise ValueError(f"The data lack the columns {listing(absent)}, which the fit had.")
            exog = exog[spec.names]
        matrix, frame = as_matrix(exog)
        if matrix.shape[1] != len(spec.names):
            raise ValueError(
                f"exog has {matrix.shape[1]} columns, but the fit had {len(spec.names)}: "
                f"{listing(spec.names)}. No constant is added."
            )
        index, whole = (None, None) if frame is None else (frame.index, pd.DataFrame(whole))
        rows = Rows.of(matrix.shape[0], index, whole, bags)
        return matrix, rows, np.ones(rows.n_rows, dtype=bool)

    def _assay(self, spec: Spec, rows: Rows) -> dict[str, Any]:
        sides = {}
        for name in ASSAY:
            value, given = getattr(self, name), getattr(spec, name) or Given(number=1.0)
            known = given.number is not None or _has(rows, given.columns)
            sides[name] = given.argument if value is None and known else value
        exact = spec.sensitivity is None and self.sensitivity is None and self.specificity is None
        return {} if exact or any(value is None for value in sides.values()) else sides


def _has(rows: Rows, columns: tuple[Any, ...]) -> bool:
    return rows.frame is not None and len(columns) > 0 and all(c in rows.frame for c in columns)


def _argument(value: Any, given: Given | None, name: str) -> Any:
    if value is not None or given is None:
        return value
    if given.argument is None:
        raise ValueError(
            f"The fit was given {name} as values, so the new rows need theirs too: pass {name}=."
        )
    return given.argument
