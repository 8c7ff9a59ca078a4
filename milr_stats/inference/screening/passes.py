"""The passes over the features, for as many groups and columns at a time as the memory allows."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from statsmodels.tools.sm_exceptions import MissingDataError

from milr_stats._support import Array, listing
from milr_stats.inference.screening.depth import Sequenced
from milr_stats.inference.screening.features import Factor, Features
from milr_stats.inference.screening.groups import Members
from milr_stats.inference.screening.pooled import Sums
from milr_stats.inference.screening.tester import COLUMNS, Panel, Tester

# The bags' sums may take this many bytes, or so many for each of the features' stored values.
_MEMORY, _BYTES_A_VALUE = 2**26, 1.5


@dataclass(eq=False)
class Passes:
    """Each method returns the `COLUMNS` of each group and feature. `advance` counts features."""

    testers: list[Tester]
    ids: pd.Index
    p: Array
    missing: str | None
    advance: Callable[[float], None]
    #: The names of the features that lack values, in order.
    incomplete: dict[Any, None] = field(default_factory=dict)
    tested_tails: bool = False

    def over_factor(self, factor: Factor) -> Array:
        found, width = [], len(factor.names)
        for tester in self.testers:
            members = tester.members
            codes = factor.codes[members.places]
            absent = members.totals(1.0 * (codes < 0))
            self._note_missing(np.tile(absent[:, None], width), members, factor.names)
            lacking = absent > 0
            known = (codes >= 0) & ~(lacking & (self.missing == "drop_bags"))[members.codes]
            weights = known * (1.0 if members.counts is None else members.counts)
            sums = np.bincount(members.codes * width + codes * known, weights, len(lacking) * width)
            found.append(tester.shares(sums.reshape(-1, width)))
        self.advance(width)
        return np.array(found)

    def over_numbers(
        self, features: Features, cells: Sequenced | None, depths: Array | None
    ) -> Array:
        count, n_groups = len(features.names), len(self.testers)
        found = np.empty((n_groups, count, len(COLUMNS)))
        column_bytes = 8 * (len(self.p) + 2) * max(len(one.members.bags) for one in self.testers)
        room = max(max(_MEMORY, int(_BYTES_A_VALUE * features.n_values)) // column_bytes, 1)
        # Genes share their size factors and variances, so all their sums are needed together.
        for columns in _runs(slice(0, count), count if cells else room):
            width = columns.stop - columns.start
            for groups in _runs(slice(0, n_groups), max(room // width, 1)):
                panels = self._panels(features, columns, self.testers[groups], cells, depths)
                share = len(panels) / n_groups / 2
                self.advance(width * share)
                for some in _runs(columns, room):
                    self._test_tails(features, some, panels)
                    self.advance((some.stop - some.start) * share)
                found[groups, columns] = [panel.rows() for panel in panels]
        return found

    def _panels(
        self,
        features: Features,
        columns: slice,
        testers: list[Tester],
        cells: Sequenced | None,
        depths: Array | None,
    ) -> list[Panel]:
        groups = [
            replace(one.members, places=features.places[one.members.places]) for one in testers
        ]
        batch, names = (
            [Sums(members, columns, cells) for members in groups],
            features.names[columns],
        )
        for slab in features.slabs(columns):
            for sums in batch:
                sums.add(slab)
        panels = []
        for tester, sums in zip(testers, batch, strict=True):
            if (infinite := np.isinf(sums.squares)).any():
                name, bag = self._first(infinite, sums.members, names)
                raise ValueError(
                    f"The feature {name} is infinite in bag {bag}. Give finite numbers, or NaN."
                )
            if sums.missing is not None:
                self._note_missing(sums.missing, sums.members, names)
            sums.settle(whole_bags=self.missing == "drop_bags")
            own = None if depths is None else depths[tester.members.places]
            panels.append(Panel(tester, sums, self.p, own))
        return panels

    def _test_tails(self, features: Features, columns: slice, panels: list[Panel]) -> None:
        batch = {panel: panel.tails(columns) for panel in panels if panel.has_tails}
        for slab in features.slabs(columns) if batch else ():
            for tails in batch.values():
                tails.add(slab)
        for panel, tails in batch.items():
            panel.test_tails(tails)
            self.tested_tails |= panel.tested_tails

    def _note_missing(self, absent: Array, members: Members, names: pd.Index) -> None:
        """`absent` counts each bag's missing values. With no policy, a bag may only go whole."""
        lacking = absent > 0
        refused = lacking & (bool(self.missing) | (absent < members.sizes[:, None]))
        if refused.any() and self.missing not in ("drop", "drop_bags"):
            name, bag = self._first(refused, members, names)
            raise MissingDataError(
                f"The feature {name} has missing values, as in bag {bag}. Fill them in, or pass "
                "missing='drop' or missing='drop_bags'."
            )
        self.incomplete |= dict.fromkeys(names[lacking.any(axis=0)])

    def _first(self, wrong: Array, members: Members, names: pd.Index) -> tuple[str, str]:
        bag, feature = np.unravel_index(wrong.argmax(), wrong.shape)
        return listing([names[feature]]), listing([self.ids[members.bags[bag]]])


def _runs(whole: slice, most: int) -> Iterator[slice]:
    """Split a range into runs of about equal length."""
    count = whole.stop - whole.start
    step = -(-count // -(-count // most))
    for start in range(whole.start, whole.stop, step):
        yield slice(start, min(start + step, whole.stop))
