"""Which rows and bags enter a fit, and each bag's label, weight and assay."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from statsmodels.tools.sm_exceptions import MissingDataError, ValueWarning

from milr_stats._support import Array, counted, listing, warn
from milr_stats.bags.arguments import (
    ASSAY,
    Arguments,
    check_assay,
    check_weights,
    numbers_on_rows,
    offset_by_class,
    offset_columns,
)
from milr_stats.bags.grouping import Grouping
from milr_stats.bags.labels import Classes
from milr_stats.bags.rows import Rows
from milr_stats.bags.sample import Census, Sample


@dataclass(frozen=True)
class Dropped:
    """What missing values cost: rows in all, whole bags, and bags that only shrank."""

    rows: int = 0
    bags: int = 0
    shrunk: int = 0
    causes: tuple[str, ...] = ()

    def __add__(self, other: Dropped) -> Dropped:
        causes = tuple(dict.fromkeys(self.causes + other.causes))
        return Dropped(
            self.rows + other.rows, self.bags + other.bags, self.shrunk + other.shrunk, causes
        )

    def report(self) -> None:
        if not self.rows:
            return
        effects = [f"removed {counted(self.bags, 'bag')}"] if self.bags else []
        effects += [f"made {counted(self.shrunk, 'bag')} smaller"] if self.shrunk else []
        advice = (
            " A smaller bag may have lost its key instance; missing='drop_bags' removes such bags."
        )
        warn(
            f"Dropped {counted(self.rows, 'row')} with missing values in {listing(self.causes)}, "
            f"which {' and '.join(effects)}.{advice if self.shrunk else ''}",
            ValueWarning,
        )


@dataclass(frozen=True, eq=False)
class Selection:
    """The rows that are `kept`, their grouping, and a row of `per_bag` for each of their bags."""

    rows: Rows
    kept: Array
    grouping: Grouping
    per_bag: pd.DataFrame
    offset: pd.DataFrame | None
    dropped: Dropped

    @property
    def live_labels(self) -> pd.Series:
        """The labels of the bags that have any weight."""
        labels = self.per_bag["labels"]
        return (
            labels[self.per_bag["freq_weights"] > 0] if "freq_weights" in self.per_bag else labels
        )

    def census(self) -> Census:
        sizes = self.grouping.layout.sizes
        return Census(int(sizes.min()), int(sizes.max()), self.dropped.rows, self.dropped.bags)

    def sample(
        self, exog: Any, classes: Classes, frame: pd.DataFrame | None = None, owner: Any = None
    ) -> Sample:
        """`exog` holds the kept rows in bag order, and `frame` holds them in the caller's."""
        per_bag, offset = self.per_bag, None
        if self.offset is not None:
            offset = offset_by_class(
                self.offset.iloc[self.grouping.grouped(np.flatnonzero(self.kept))], classes
            )
        weights = (
            per_bag["freq_weights"].to_numpy()
            if "freq_weights" in per_bag
            else np.ones(len(per_bag))
        )
        return Sample(
            exog=exog,
            grouping=self.grouping,
            index=take_rows(self.rows.labels, self.kept),
            # Only a bag of weight zero can have a label that is no class.
            labels=np.maximum(classes.encode(per_bag["labels"]), 0),
            weights=weights,
            offset=offset,
            frame=frame,
            source=self.rows,
            kept=self.kept,
            owner=owner,
            **{name: per_bag[name].to_numpy() for name in ASSAY if name in per_bag},
        )


def take_rows(values: Any, kept: Array) -> Any:
    return values if kept.all() else values[kept]


def group(rows: Rows, used: Array) -> tuple[Grouping, Array]:
    """Group the rows in use. Also return their bags' positions among all the ids."""
    if used.all():
        return Grouping.of(rows.codes, rows.ids), np.arange(len(rows.ids))
    codes, bags = pd.factorize(rows.codes[used])
    return Grouping.of(codes, rows.ids[bags]), bags


def select(
    rows: Rows, used: Array, labels: pd.Series, gaps: dict[str, Array], arguments: Arguments
) -> Selection:
    """Apply the policy for missing values.

    `labels`, and the masks in `gaps` of where each covariate is missing, cover the rows in `used`.
    """
    rows.check_ids(used)
    grouping, bags = group(rows, used)
    per_bag = pd.DataFrame({"labels": grouping.one_per_bag(labels, "labels")})
    numeric = {"freq_weights": arguments.freq_weights, **arguments.assay}
    for name, value in numeric.items():
        if value is not None:
            on_rows = numbers_on_rows(rows, value, name, per_bag=name in ASSAY)[used]
            per_bag[name] = grouping.one_per_bag(pd.Series(on_rows), name)

    gaps = dict(gaps)
    offset = offset_columns(rows, arguments.offset)
    if offset is not None and (absent := offset.isna().any(axis=1).to_numpy()[used]).any():
        gaps["offset"] = absent
    for name in per_bag.columns[per_bag.isna().any()]:
        gaps[str(labels.name) if name == "labels" else name] = (
            per_bag[name].isna().to_numpy()[grouping.codes]
        )

    kept, dropped = used, Dropped()
    if gaps:
        lost, dropped = _lost_rows(grouping, gaps, arguments.missing)
        kept = used.copy()
        kept[used] = ~lost
        grouping, remaining = group(rows, kept)
        per_bag = per_bag.iloc[pd.Index(bags).get_indexer(remaining)]
    if "freq_weights" in per_bag:
        check_weights(per_bag["freq_weights"].to_numpy(), grouping.ids)
    if arguments.assay:
        sensitivity, specificity = per_bag[list(ASSAY)].to_numpy().T
        check_assay(sensitivity, specificity, grouping.ids)
    return Selection(rows, kept, grouping, per_bag, offset, dropped)


def _lost_rows(grouping: Grouping, gaps: dict[str, Array], policy: str) -> tuple[Array, Dropped]:
    lost, codes = np.any(list(gaps.values()), axis=0), grouping.codes
    losses = np.bincount(codes[lost], minlength=grouping.layout.n_bags)
    if policy == "raise":
        raise MissingDataError(
            f"Missing values in {listing(gaps)} affect {counted(lost.sum(), 'row')}, in the bags "
            f"{listing(grouping.ids[losses > 0], 3)}. Fill them in, or pass missing='drop' or "
            "missing='drop_bags'."
        )
    whole = losses > 0 if policy == "drop_bags" else losses == grouping.layout.sizes
    lost |= whole[codes]
    shrunk = int(((losses > 0) & ~whole).sum())
    return lost, Dropped(int(lost.sum()), int(whole.sum()), shrunk, tuple(gaps))


def check_any_left(n_bags: int, dropped: Dropped) -> None:
    if n_bags == 0:
        cause = f": all have missing values in {listing(dropped.causes)}" if dropped.rows else ""
        raise ValueError(f"There are no bags to fit{cause}. Check the data, subset and weights.")
