"""Dask frames: `read` on each partition of whole bags, and a formula learnt over all of them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from milr_stats._support import listing, require
from milr_stats.frames.bags.columns import Source
from milr_stats.frames.bags.reading import Reading, conclude, read, tally
from milr_stats.frames.bags.request import Request
from milr_stats.frames.bags.rows import Rows
from milr_stats.frames.bags.sample import DataSummary, Sample, Spec
from milr_stats.frames.bags.tables import FormulaData, FormulaTable, NewData, assembled
from milr_stats.frames.dask_tasks import computed, on_each, persisted
from milr_stats.frames.formula.expressions import BAG_SIZE
from milr_stats.frames.formula.learning import Draft, FactorSummary
from milr_stats.frames.values import column_names, doubt, held_doubts, loose_keys

# Every partition may raise the same doubt about other ids; a few make the point.
_MOST_DOUBTS = 3


@dataclass(frozen=True, eq=False)
class _Worker:
    """What is done to a partition."""

    draft: Draft
    request: Request

    def read(self, frame: pd.DataFrame) -> tuple[FormulaTable, Reading, list[str]]:
        with held_doubts() as doubts:
            rows = Rows.of(len(frame), frame.index, frame, self.request.bags)
            table = FormulaTable(self.draft, frame, rows, self.request)
            return table, read(table, self.request), doubts

    def absorb(self, update: Callable[..., Any], state: Any, frame: pd.DataFrame) -> Any:
        table, reading, _ = self.read(frame)
        return update(state, table.inputs(reading), reading.counts) if reading.kept.any() else state

    def survey(self, frame: pd.DataFrame) -> tuple[dict[str, Any], list[FactorSummary], list[str]]:
        table, reading, doubts = self.read(frame)
        if not len(inputs := table.inputs(reading)):
            return tally(reading), [], doubts
        self.draft.check_response(table.response, frame)
        return tally(reading), self.draft.summaries(inputs, table.known(reading)), doubts

    def sample(self, spec: Any, frame: pd.DataFrame) -> Sample | None:
        design, (table, reading, _) = spec.design, self.read(frame)
        if not len(inputs := table.inputs(reading)):
            return None
        coded = [design.values(factor, inputs) for factor in design.factors]
        return reading.sample(assembled(design, reading, coded), spec)


@dataclass(frozen=True, eq=False)
class Partitions:
    """A lazy `frame`, the `columns` of it that a model reads, and how it reads them."""

    frame: Any
    columns: list[Any]
    reader: Callable[[pd.DataFrame], Sample | None]
    bags: Any

    def samples(self, *extra: Any) -> list[Any]:
        """Return a lazy `Sample`, or None, for each partition. `extra` columns come along."""
        columns = list(dict.fromkeys([*self.columns, *extra]))
        return on_each(self.reader, _whole_bags(self.frame[columns], self.bags)[0])

    def check_column(self, name: Any, role: str) -> None:
        _check_sources(self.frame, {role: Source(column_names(name, self.frame.columns))})


def from_dask(
    given: FormulaData, request: Request
) -> tuple[Spec, DataSummary, Partitions, list[Any]]:
    """Learn from every partition. The last result is `Partitions.samples()`, at less cost."""
    if given.subset is not None:
        raise NotImplementedError("subset is not available on Dask data; filter the frame instead.")
    # Assigning a column changes a Dask frame in place.
    frame = given.data.copy()
    _check_sources(frame, request.sources(frame.columns))
    reserved = request.reserved(frame.columns)
    draft = given.draft(frame.columns, reserved)
    reserved = [*reserved, *(name for cluster in draft.clusters for name in cluster.columns)]
    used = [n for f in (draft.response, *draft.factors) for n in f.columns if n != BAG_SIZE]
    columns = list(dict.fromkeys([*reserved, *used]))
    frame = _with_known_categories(frame, dict.fromkeys(used))
    parts, shuffled = _whole_bags(frame[columns], request.bags)
    parts = persisted(parts) if shuffled else parts

    draft = draft.with_states(partial(_fold, _Worker(draft, request), parts))
    worker = _Worker(draft, request)
    tallies, summaries, doubts = zip(*computed(on_each(worker.survey, parts)), strict=True)
    for message in list(dict.fromkeys(text for part in doubts for text in part))[:_MOST_DOUBTS]:
        doubt(message)
    learnt, summary = conclude(tallies, request, frame.columns)
    design = draft.finish(list(filter(None, summaries)))
    spec = Spec(names=design.names, design=design, by_name=True, **learnt)
    reader = partial(worker.sample, spec)
    return spec, summary, Partitions(frame, columns, reader, request.bags), on_each(reader, parts)


def predict_lazily(
    task: Callable[[Sample], Any], spec: Spec, new: NewData, with_labels: bool
) -> Any:
    """Apply `task` to each partition of whole bags."""
    if spec.design is None:
        raise NotImplementedError("Prediction on Dask data needs a model made by from_formula.")
    frame, request = new.exog, new.request(spec)
    _check_sources(frame, request.sources(frame.columns))
    run = partial(_predict, task, spec, new.keywords, with_labels)
    meta, parts = run(frame._meta), on_each(run, _whole_bags(frame, request.bags)[0])
    return require("dask.dataframe", "dask").from_delayed(parts, meta, verify_meta=False)


def _predict(
    task: Callable[[Sample], Any], spec: Spec, keywords: Any, with_labels: bool, frame: pd.DataFrame
) -> Any:
    return task(NewData(frame, **keywords).read(spec, with_labels))


def _fold(worker: _Worker, parts: list[Any], update: Callable[..., Any], state: Any) -> Any:
    delayed = require("dask", "dask").delayed
    step = delayed(partial(worker.absorb, update), name="milr_stats", traverse=False)
    return reduce(step, parts, delayed(state, traverse=False)).compute()


def _whole_bags(frame: Any, bags: Any) -> tuple[list[Any], bool]:
    """Return lazy partitions that split no bag, and whether it took a shuffle.

    Dask chooses its partitions anew for each query, so the very ones that are checked are returned.
    """
    parts = frame.to_delayed()
    if bags is None or len(parts) == 1:
        return parts, False
    names = list(column_names(bags, frame.columns))
    for name in (name for name in names if frame.dtypes[name].kind in "iuf"):
        ranges = computed(on_each(partial(_range_of, name), parts))
        if all(a[1] < b[0] for a, b in pairwise(sorted(filter(None, ranges)))):
            return parts, False
    key = "milr_stats bag"
    keyed = frame.map_partitions(_keyed, names, key, meta=frame._meta.assign(**{key: np.uint64(0)}))
    return keyed.shuffle(on=key).drop(columns=key).to_delayed(), True


def _range_of(name: Any, frame: pd.DataFrame) -> tuple[Any, ...]:
    return (frame[name].min(), frame[name].max()) if frame[name].notna().any() else ()


def _keyed(frame: pd.DataFrame, names: list[Any], key: str) -> pd.DataFrame:
    """Hash the ids so that look-alikes meet in one partition, where they can be noticed."""
    keys = {}
    for name in names:
        codes, distinct = pd.factorize(frame[name])
        distinct = pd.Index(np.asarray(distinct)).infer_objects()
        if distinct.dtype.kind in "iuf":
            # Whole numbers are floats in a partition that has an empty row.
            keys[name] = np.append(distinct.to_numpy(float) + 0.0, np.nan)[codes]
        else:
            keys[name] = np.array([*loose_keys(distinct), ""], dtype=object)[codes]
    hashes = pd.util.hash_pandas_object(pd.DataFrame(keys), index=False)
    return frame.assign(**{key: hashes.to_numpy()})


def _with_known_categories(frame: Any, names: Any) -> Any:
    """Settle unknown categories: in their order if all partitions agree on it, else sorted."""
    for name in names:
        if isinstance(frame.dtypes[name], pd.CategoricalDtype) and not frame[name].cat.known:
            found = computed(on_each(_categories_of, frame[name].to_delayed()))
            frame[name] = frame[name].cat.set_categories(reduce(_united, found))
    return frame


def _categories_of(values: pd.Series) -> pd.Index:
    return values.cat.categories


def _united(one: pd.Index, other: pd.Index) -> pd.Index:
    if one.equals(other) or other.empty or one.empty:
        return other if one.empty else one
    return one.union(other, sort=True)


def _check_sources(frame: Any, sources: dict[str, Source]) -> None:
    for role, source in sources.items():
        if source.argument is None or any(name not in frame.columns for name in source.columns):
            raise ValueError(f"On Dask data, {role} must name a column: {listing(frame.columns)}.")
