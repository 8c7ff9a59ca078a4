"""The one reader. `read` settles which rows stay; everything is then evaluated on those."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any, Protocol

import numpy as np
import pandas as pd
from statsmodels.tools.sm_exceptions import MissingDataError

from milr_stats._support import Array, counted, listing
from milr_stats.frames.bags.columns import ASSAY, COLUMNS, DOMAINS, Column, Source, check_assay
from milr_stats.frames.bags.labels import MOST_CLASSES, Response, check_entry, check_successes, tied
from milr_stats.frames.bags.request import Request
from milr_stats.frames.bags.rows import Grouping, Rows, check_ids, take_rows
from milr_stats.frames.bags.sample import DataSummary, Sample, Spec
from milr_stats.frames.bags.stages import has_result, spread_results, with_connected
from milr_stats.frames.values import doubt, numeric


class InputTable(Protocol):
    """A way in: its `rows`, a mask of those `offered`, and each row's label if it has any."""

    rows: Rows
    offered: Array
    labels: pd.Series | None

    def gaps(self, reading: Reading) -> dict[str, Array]:
        """Mark, among the reading's rows, where each incomplete covariate is missing."""


@dataclass(frozen=True, eq=False)
class Reading:
    """The rows that are `kept`, with their bags' `labels` and their `columns`.

    A column has a row for each kept row, in the caller's order, or for each bag. The rest says
    what missing values cost a fit, or which rows of new data are `incomplete`.
    """

    rows: Rows
    kept: Array
    grouping: Grouping
    labels: pd.Series | None
    columns: dict[Column, Any]
    incomplete: Array | None = None
    dropped_rows: int = 0
    dropped_bags: int = 0
    shrunk_bags: int = 0
    causes: tuple[str, ...] = ()

    @cached_property
    def index(self) -> pd.Index:
        return take_rows(self.rows.labels, self.kept)

    @property
    def named(self) -> dict[str, Any]:
        return {column.name: values for column, values in self.columns.items()}

    @property
    def counts(self) -> Array | None:
        """How many instances each row stands for, or None if that is always one."""
        counts = self.columns.get(COLUMNS["counts"])
        return None if counts is None or (counts == 1).all() else counts.to_numpy()

    def sizes(self) -> Array:
        """Return the number of instances in each bag, counts included."""
        counts, grouping = self.counts, self.grouping
        if counts is None:
            return grouping.layout.sizes
        return grouping.layout.sum(grouping.grouped(counts))

    def weights(self, name: str) -> Array:
        ones = np.ones(self.grouping.layout.n_bags)
        return np.asarray(self.columns.get(COLUMNS[name], ones))

    def without(self, lost: Array) -> Reading:
        """Leave out the marked ones among these rows."""
        kept = self.kept.copy()
        kept[kept] = ~lost
        bags = pd.unique(self.grouping.codes[~lost])
        columns = {c: v[~lost] if c.per == "row" else v.iloc[bags] for c, v in self.columns.items()}
        labels = None if self.labels is None else self.labels.iloc[bags]
        return Reading(self.rows, kept, self.rows.group(kept), labels, columns)

    def labelled(self, labels: pd.Series, response: Response) -> Reading:
        """Take a fit's labels, and check them against the columns that go with them."""
        labels, columns, ids = (
            response.checked(labels, self.grouping),
            self.columns,
            self.grouping.ids,
        )
        if (trials := columns.get(COLUMNS["trials"])) is not None:
            check_successes(labels.to_numpy(), trials.to_numpy(), ids)
        if response.kind == "time":
            entry = columns.get(COLUMNS["entry"])
            times = tied(np.array([labels] if entry is None else [labels, entry]))
            labels = pd.Series(times[0], name=labels.name)
            if entry is not None:
                check_entry(times[1], times[0], ids)
                columns = columns | {COLUMNS["entry"]: pd.Series(times[1])}
        return replace(self, labels=labels, columns=columns)

    def sample(self, exog: Any, spec: Spec, **held: Any) -> Sample:
        """Join the design, which is in bag order, to the rest."""
        labels = _encoded(self.labels, spec, self.grouping.layout.n_bags)
        weights = self.weights("freq_weights") * self.weights("sampling_weights")
        if spec.classes is not None and spec.has_codes and self.labels is not None:
            # A bag of weight zero may have a label that is no class.
            labels[(labels < 0) & (weights == 0)] = 0
            if (strange := self.labels.notna() & (labels < 0)).any():
                raise ValueError(
                    f"{spec.response!r} holds {listing(self.labels[strange].unique())}, but the "
                    f"classes are {listing(spec.classes.labels)}. Correct the labels, or drop the "
                    "column."
                )
        columns, grouped = {}, self.grouping.grouped
        for column, values in self.columns.items():
            values = _by_class(values, column.name, spec) if column.by_class else values
            values = values.array if column.holds == "ids" else values.to_numpy()
            values = grouped(values) if column.per == "row" else values
            columns[column.name] = values.T
        return Sample(
            exog,
            self.grouping,
            self.index,
            labels,
            weights / spec.mean_weight if "sampling_weights" in columns else weights,
            columns,
            incomplete=None if self.incomplete is None else grouped(self.incomplete),
            labelled=self.labels is not None,
            source=self.rows,
            kept=self.kept,
            **held,
        )


def read(table: InputTable, request: Request) -> Reading:
    """Settle which of a table's rows stay, and check every input on those."""
    rows, used = table.rows, table.offered
    on_rows = {
        column: rows.values(column, value)
        for column, value in request.given.items()
        if not Source.of(column, value).estimated
    }
    if (counts := on_rows.get(COLUMNS["counts"])) is not None:
        used = used & (counts.to_numpy() != 0)
    grouping = rows.group(used)
    if request.bags is not None:
        check_ids(grouping.ids, "bags")
    # A bag's value may stand on just one of its rows, and outlives that row.
    columns = {column: take_rows(values, used) for column, values in on_rows.items()}
    columns |= {c: grouping.one_per_bag(v, c.name) for c, v in columns.items() if c.per == "bag"}
    spread = spread_results({c.name: v for c, v in columns.items()}, take_rows(rows.labels, used))
    columns = {column: spread.get(column.name, values) for column, values in columns.items()}
    labels = None
    if table.labels is not None:
        labels = grouping.one_per_bag(take_rows(table.labels, used), "labels")
    reading = Reading(rows, used, grouping, labels, columns)
    _check_columns(reading, refusing=True)

    gaps = table.gaps(reading)
    subjects = [(c.name, c.per, v) for c, v in columns.items() if c.if_missing == "policy"]
    for name, per, values in subjects:
        if (absent := _absent(values)).any():
            gaps[name] = absent if per == "row" else absent[grouping.codes]
    if labels is not None and request.response is not None and (absent := _absent(labels)).any():
        # A bag without a result stays if a stage has tested some of its people.
        absent = absent & ~np.isin(
            np.arange(len(absent)), grouping.codes[has_result(reading.named)]
        )
        gaps |= {str(labels.name): absent[grouping.codes]} if absent.any() else {}
    if gaps:
        reading = _apply_policy(reading, gaps, request.missing)
    _check_columns(reading, refusing=False)
    if reading.labels is not None and request.response is not None:
        return reading.labelled(reading.labels, request.response)
    return reading


def _absent(values: pd.Series | pd.DataFrame) -> Array:
    absent = values.isna().to_numpy()
    return absent if absent.ndim == 1 else absent.any(axis=1)


def _check_columns(reading: Reading, refusing: bool) -> None:
    """Check the columns that refuse missing values, on which the others rest; or the others."""
    grouping, columns = reading.grouping, reading.columns
    for column, values in columns.items():
        if (column.if_missing == "refuse") != refusing:
            continue

        def bag_of(at: Any, per: str = column.per) -> Any:
            return grouping.ids[grouping.codes[at] if per == "row" else at]

        if refusing and (absent := _absent(values)).any():
            raise ValueError(
                f"{column.name} is missing in bag {listing([bag_of(absent.argmax())])}. Fill it "
                "in, or drop those rows."
            )
        if column.holds == "ids":
            check_ids(values, column.name)
        else:
            DOMAINS[column.holds].check(values.to_numpy().T, column.name, bag_of)
    if not refusing and all(COLUMNS[name] in columns for name in ASSAY):
        sensitivity, specificity = (columns[COLUMNS[name]].to_numpy() for name in ASSAY)
        check_assay(sensitivity, specificity, grouping.ids)


def _apply_policy(reading: Reading, gaps: dict[str, Array], policy: str | None) -> Reading:
    lost, grouping = np.any(list(gaps.values()), axis=0), reading.grouping
    if policy == "mark":
        return replace(reading, incomplete=lost)
    losses = np.bincount(grouping.codes[lost], minlength=grouping.layout.n_bags)
    if policy == "raise":
        raise MissingDataError(
            f"Missing values in {listing(gaps)} affect {counted(lost.sum(), 'row')}, in the bags "
            f"{listing(grouping.ids[losses > 0], 3)}. Fill them in, or pass missing='drop' or "
            "missing='drop_bags'."
        )
    if policy != "drop":
        connected = with_connected(lost, grouping.codes, reading.named)
        if policy is None and (left := connected & ~lost).any():
            raise _would_shrink(gaps, grouping.ids[pd.unique(grouping.codes[left])])
        lost = connected
        losses = np.bincount(grouping.codes[lost], minlength=grouping.layout.n_bags)
    whole = losses == grouping.layout.sizes
    return replace(
        reading.without(lost),
        dropped_rows=int(lost.sum()),
        dropped_bags=int(whole.sum()),
        shrunk_bags=int(((losses > 0) & ~whole).sum()),
        causes=tuple(gaps),
    )


def _would_shrink(gaps: dict[str, Array], bags: pd.Index) -> MissingDataError:
    return MissingDataError(
        f"Missing values in {listing(gaps)} would leave the bags {listing(bags, 3)} with only some "
        "of the instances behind their labels, which biases the fit. Fill the values in; or pass "
        "missing='drop_bags' to leave such bags out, or missing='drop' if the incomplete rows "
        "cannot have affected the labels."
    )


def _encoded(labels: pd.Series | None, spec: Spec, n_bags: int) -> Array:
    if spec.classes is None:
        return np.full(n_bags, np.nan) if labels is None else numeric(labels, spec.response)
    if labels is None:
        return np.full(n_bags, -1)
    if spec.has_codes:
        return spec.classes.encode(labels)
    return np.rint(np.nan_to_num(numeric(labels, spec.response), nan=-1)).astype(np.int64)


def _by_class(values: pd.DataFrame, name: str, spec: Spec) -> pd.DataFrame:
    """Columns that are named after the classes go by name."""
    if values.shape[1] == 1:
        return values
    others = spec.classes.others if spec.classes is not None and spec.multinomial else []
    if values.shape[1] != len(others):
        each = f", or one for each non-baseline class: {listing(others)}" if others else ""
        raise ValueError(f"{name} has {values.shape[1]} columns. Give one{each}.")
    positional = list(values.columns) == list(range(len(others)))
    return values[others] if not positional and set(values.columns) == set(others) else values


def tally(reading: Reading) -> dict[str, Any]:
    """Return what `conclude` needs to know of a reading, which is small enough to travel."""
    frequencies, sampling = reading.weights("freq_weights"), reading.weights("sampling_weights")
    sizes = reading.sizes()
    live = take_rows(reading.labels, frequencies * sampling > 0)
    return {
        "labels": live.drop_duplicates().iloc[: MOST_CLASSES + 1],
        "sizes": [int(sizes.min()), int(sizes.max())] if len(sizes) else [],
        "weights": (frequencies[sampling > 0].sum(), (frequencies * sampling).sum()),
        "dropped": (reading.dropped_rows, reading.dropped_bags, reading.shrunk_bags),
        "causes": reading.causes,
    }


def conclude(
    tallies: Sequence[dict[str, Any]], request: Request, available: Any
) -> tuple[dict[str, Any], DataSummary]:
    """Report on all the readings of a fit. Return the fields of its `Spec` but the design's."""
    parts = {key: [one[key] for one in tallies] for key in tallies[0]}
    rows, bags, shrunk = np.sum(parts["dropped"], axis=0).tolist()
    causes = listing(dict.fromkeys(chain(*parts["causes"])))
    if not (labels := [part for part in parts["labels"] if len(part)]):
        cause = f": all have missing values in {causes}" if rows else ""
        raise ValueError(f"There are no bags to fit{cause}. Check the data, subset and weights.")
    if rows:
        effects = [f"removed {counted(bags, 'bag')}"] if bags else []
        effects += [f"made {counted(shrunk, 'bag')} smaller"] if shrunk else []
        doubt(
            f"Dropped {counted(rows, 'row')} with missing values in {causes}, which "
            f"{' and '.join(effects)}."
        )
    sizes, (n_bags, weight) = list(chain(*parts["sizes"])), np.sum(parts["weights"], axis=0)
    sources, found = request.sources(available), pd.concat(labels)
    learnt = {
        "response": found.name,
        "classes": request.response and request.response.learn(found),
        "bags": sources.pop("bags", None),
        "sources": sources,
        "declared": tuple(column for column in request.given if column not in COLUMNS.values()),
        "mean_weight": float(weight / n_bags),
        "missing": request.missing,
    }
    return learnt, DataSummary(min(sizes), max(sizes), rows, bags)
