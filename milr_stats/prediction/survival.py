"""The baseline hazard of a Cox model, and the survival that it gives."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from milr_stats._records import Record
from milr_stats._support import MOST_CELLS, Array, listing
from milr_stats.frames.bags.labels import SAME_TIME
from milr_stats.frames.bags.sample import Sample
from milr_stats.frames.values import numeric
from milr_stats.likelihood.engine.blocks import Block
from milr_stats.prediction.predictor import Predictor


@dataclass(frozen=True, eq=False)
class Baseline(Record):
    """Each stratum's times of failure, and the log cumulative hazard up to and including each.

    It is that of a bag whose linear predictor is zero, which may lie far from any data: hence
    logs. `strata` is None for a fit without any.
    """

    strata: pd.Index | None
    times: list[Array]
    log_hazards: list[Array]

    @classmethod
    def of(cls, predictor: Predictor, sample: Sample) -> Baseline:
        family: Any = predictor.family
        logits = predictor.logits(sample, centred=False)
        sets, logs = family.baseline(logits, Block.of(sample).outcome)
        codes, starts = np.unique(sets.strata, return_index=True)
        moments = np.split(np.arange(len(logs)), starts[1:])
        names = sample.columns["strata"].categories[codes] if "strata" in sample.columns else None
        # In sorted order, as in `PHReg`.
        order = [0] if names is None else pd.factorize(names, sort=True)[0].argsort()
        steps = [moments[at][sets.failures[moments[at]] > 0][::-1] for at in order]
        return cls(
            None if names is None else names[order],
            [sets.times[some] for some in steps],
            [logs[some] for some in steps],
        )

    def log_at(self, stratum: int, times: Any) -> Array:
        """Return a stratum's log cumulative hazard at any times."""
        steps = np.searchsorted(self.times[stratum] * (1 - SAME_TIME), times, side="right")
        logs = np.append(-np.inf, self.log_hazards[stratum])[steps]
        return np.where(np.isnan(times), np.nan, logs)

    def hazards(self, predictor: Predictor, sample: Sample, times: Array) -> Array:
        """Return cumulative hazards (n_bags, n_times), for a row of `times` or one for each bag."""
        logits, strata = predictor.logits(sample, centred=False)[0], self._strata_of(sample)
        if len(logits) * times.shape[1] > MOST_CELLS / 10:
            raise ValueError(
                f"{len(logits):,} bags at {times.shape[1]:,} times are past the limit of "
                f"{MOST_CELLS // 10:,} values. Pass fewer times= or fewer bags."
            )
        logs = np.full((len(logits), times.shape[1]), np.nan)
        for stratum, bags in pd.Series(strata).groupby(strata).indices.items():
            if stratum >= 0:
                logs[bags] = self.log_at(stratum, times if len(times) == 1 else times[bags])
        with np.errstate(over="ignore"):
            return np.exp(logs + logits[:, None])

    def _strata_of(self, sample: Sample) -> Array:
        """Return each bag's position in `strata`; −1 where its stratum is missing."""
        if self.strata is None or not len(sample.labels):
            return np.zeros(len(sample.labels), dtype=np.intp)
        if (given := sample.columns.get("strata")) is None:
            raise ValueError(
                "Each stratum has a baseline hazard of its own, so the new bags need theirs: add "
                "the column, or pass strata=."
            )
        places = np.append(self.strata.get_indexer(given.categories), -1)[given.codes]
        if (unseen := (places < 0) & (given.codes >= 0)).any():
            raise ValueError(
                f"Bag {listing(sample.grouping.ids[unseen][:1])} is in the stratum "
                f"{listing(given[unseen][:1])}, which has no baseline hazard. The fit had "
                f"{listing(self.strata)}."
            )
        return places


def checked_times(times: Any, name: str) -> Array:
    if np.ndim(times) < 2:
        values = numeric(np.atleast_1d(times), name, "Give numbers.")
        if not (values < 0).any():
            return values
    raise ValueError(f"{name} must be a time or a list of times, and none of them negative.")
