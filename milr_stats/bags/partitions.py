"""Dask frames: learning a formula over all partitions, and predicting lazily."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from patsy.state import Center, Standardize

from milr_stats._support import Array, listing, require
from milr_stats.bags.arguments import ASSAY, Arguments, describe
from milr_stats.bags.new_data import NewData
from milr_stats.bags.rows import Rows
from milr_stats.bags.sample import Census, Given, Sample, Spec
from milr_stats.bags.selection import Dropped, Selection, check_any_left
from milr_stats.bags.training import build_checked, select_from_frame
from milr_stats.engine.blocks import Block, LocalBlocks
from milr_stats.engine.dask_blocks import RemoteBlocks, computed, on_each, persisted
from milr_stats.engine.likelihood import Likelihood
from milr_stats.formula.factors import Value
from milr_stats.formula.learning import Draft, Sighting


class _Survey(NamedTuple):
    """What one partition shows."""

    dropped: Dropped
    labels: pd.Series | None = None
    sizes: tuple[int, ...] = ()
    sightings: tuple[Sighting, ...] = ()


@dataclass(frozen=True, eq=False)
class _Reader:
    """Reads a partition of whole bags, on a worker."""

    draft: Draft
    arguments: Arguments
    spec: Any = None

    def select(self, frame: pd.DataFrame) -> tuple[Selection, pd.DataFrame, dict[str, Value]]:
        rows = Rows.of(len(frame), frame.index, frame, self.arguments.bags)
        return select_from_frame(self.draft, frame, rows, None, self.arguments)

    def absorb(self, update: Callable[..., Any], state: Any, frame: pd.DataFrame) -> Any:
        complete = self.select(frame)[1]
        return update(state, complete) if len(complete) else state

    def survey(self, frame: pd.DataFrame) -> _Survey:
        draft, (selection, complete, known) = self.draft, self.select(frame)
        if not len(complete):
            return _Survey(selection.dropped)
        sightings = []
        for factor in draft.factors:
            value = known.get(factor.code) or factor.evaluate(complete, draft.namespace)
            if not draft.is_rowwise(factor, complete, value):
                raise ValueError(
                    f"{factor.code!r} depends on all rows at once, which a partition cannot see. "
                    "Use center() or standardize(), or make it a column of the Dask frame."
                )
            sightings.append(Sighting.of(value, factor.code))
        sizes = selection.grouping.layout.sizes
        labels = selection.live_labels.drop_duplicates().iloc[:1000]
        return _Survey(selection.dropped, labels, (sizes.min(), sizes.max()), tuple(sightings))

    def sample(self, frame: pd.DataFrame) -> Sample | None:
        design, (selection, complete, _) = self.spec.design, self.select(frame)
        if not len(complete):
            return None
        coded = [design.values(factor, complete) for factor in design.factors]
        return selection.sample(build_checked(design, selection, coded), self.spec.classes)

    def blocks(self, frame: pd.DataFrame) -> LocalBlocks:
        sample, n_logits = self.sample(frame), self.spec.n_logits
        return (
            LocalBlocks([], n_logits)
            if sample is None
            else LocalBlocks.split(Block.of(sample), n_logits)
        )

    def fingerprint(self, n_classes: int, frame: pd.DataFrame) -> tuple[int, ...]:
        sample = self.sample(frame)
        return (0,) * n_classes if sample is None else sample.fingerprint(n_classes)

    def cluster_scores(
        self, column: Any, shell: Likelihood, theta: Array, frame: pd.DataFrame
    ) -> pd.DataFrame | None:
        if (sample := self.sample(frame)) is None:
            return None
        blocks = LocalBlocks.split(Block.of(sample), shell.n_logits)
        likelihood = Likelihood.in_basis(blocks, shell.rule, shell.basis, shell.moments)
        scores = pd.DataFrame(likelihood.scores(theta) * sample.weights[:, None])
        clusters, live = sample.bag_values(column, "groups").to_numpy(), sample.weights > 0
        return scores[live].groupby(clusters[live], sort=False).sum()


@dataclass(frozen=True, eq=False)
class RemoteSample:
    """The caller's lazy `frame`, the `columns` that the model reads, and its blocks."""

    frame: Any
    columns: list[Any]
    reader: _Reader
    blocks: RemoteBlocks

    def _partitions(self, *extra: Any) -> list[Any]:
        columns = list(dict.fromkeys([*self.columns, *extra]))
        return _whole_bags(self.frame[columns], self.reader.arguments.bags).to_delayed()

    def fingerprint(self, n_classes: int) -> tuple[int, ...]:
        parts = computed(on_each(partial(self.reader.fingerprint, n_classes), self._partitions()))
        return tuple(sum(hashes) % 2**64 for hashes in zip(*parts, strict=True))

    def check_column(self, name: Any, role: str) -> None:
        _check_column(self.frame, name, role)

    def cluster_scores(self, column: Any, likelihood: Likelihood, theta: Array) -> Array:
        """Return the score of each cluster. A cluster may span partitions."""
        shell = replace(likelihood, blocks=LocalBlocks([], likelihood.n_logits))
        task = partial(self.reader.cluster_scores, column, shell, theta)
        parts = pd.concat(computed(on_each(task, self._partitions(column))))
        return parts.groupby(level=0, sort=False).sum().to_numpy()


def from_dask(
    formula: str, frame: Any, subset: Any, environment: Mapping[str, Any], arguments: Arguments
) -> tuple[Spec, Census, RemoteSample]:
    if subset is not None:
        raise NotImplementedError("subset is not available on Dask data; filter the frame instead.")
    names = ("bags", "offset", "freq_weights", *ASSAY)
    _check_arguments(frame, {name: getattr(arguments, name) for name in names})
    reserved = arguments.columns(frame.columns)
    draft = Draft.parse(formula, frame.columns, reserved, environment)
    _check_transforms(draft)
    read = [name for factor in (draft.response, *draft.factors) for name in factor.columns]
    columns = list(dict.fromkeys([*reserved, *read]))
    narrow = frame[columns]
    gathered = _whole_bags(narrow, arguments.bags)
    parts = gathered.to_delayed() if gathered is narrow else persisted(gathered.to_delayed())

    reader = _Reader(draft, arguments)
    reader = replace(reader, draft=draft.with_states(partial(_fold, reader, parts)))
    surveys = computed(on_each(reader.survey, parts))
    dropped = sum((survey.dropped for survey in surveys), Dropped())
    surveys = [survey for survey in surveys if survey.sizes]
    check_any_left(sum(len(survey.labels) for survey in surveys), dropped)
    dropped.report()
    response = draft.response.code
    classes = arguments.classes.learn(pd.concat([survey.labels for survey in surveys]), response)
    by_factor = zip(*(survey.sightings for survey in surveys), strict=True)
    design = reader.draft.finish([reduce(Sighting.merged, seen) for seen in by_factor])
    spec = Spec(response, classes, design.names, design, True, **arguments.given())
    sizes = [int(size) for survey in surveys for size in survey.sizes]
    reader = replace(reader, spec=spec)
    blocks = RemoteBlocks(persisted(on_each(reader.blocks, parts)))
    census = Census(min(sizes), max(sizes), dropped.rows, dropped.bags)
    return spec, census, RemoteSample(frame, columns, reader, blocks)


def predict_lazily(
    task: Callable[[Sample], Any], spec: Spec, new: NewData, with_labels: bool
) -> Any:
    """Apply `task` to each partition of whole bags."""
    frame = new.exog
    if spec.design is None:
        raise NotImplementedError("Prediction on Dask data needs a model made by from_formula.")
    names = ("bags", "offset", *ASSAY)
    _check_arguments(frame, {name: getattr(new, name) for name in names})
    run = partial(_predict, task, spec, replace(new, exog=None), with_labels)
    meta = run(frame._meta)
    bags = new.bags if new.bags is not None or spec.bags is None else spec.bags.argument
    lazy = _whole_bags(frame, bags).map_partitions(run, meta=meta, enforce_metadata=False)
    return lazy.clear_divisions()


def _predict(
    task: Callable[[Sample], Any], spec: Spec, new: NewData, with_labels: bool, frame: pd.DataFrame
) -> Any:
    return task(replace(new, exog=frame).read(spec, with_labels))


def _fold(reader: _Reader, parts: list[Any], update: Callable[..., Any], state: Any) -> Any:
    delayed = require("dask", "dask").delayed
    step = delayed(partial(reader.absorb, update), name="milr_stats", traverse=False)
    return reduce(step, parts, delayed(state, traverse=False)).compute()


def _whole_bags(frame: Any, bags: Any) -> Any:
    """Shuffle, unless the partitions' ranges of ids show that no bag spans two."""
    if bags is None or frame.npartitions == 1:
        return frame
    if frame.dtypes[bags].kind in "iuf":
        ranges = computed(on_each(_range_of, frame[bags].to_delayed()))
        if all(a[1] < b[0] for a, b in pairwise(sorted(filter(None, ranges)))):
            return frame
    return frame.shuffle(on=bags)


def _range_of(ids: pd.Series) -> tuple[Any, ...]:
    return (ids.min(), ids.max()) if ids.notna().any() else ()


def _check_column(frame: Any, name: Any, role: str) -> None:
    if not np.isscalar(name) or name not in frame.columns:
        raise ValueError(f"On Dask data, {role} must name a column: {listing(frame.columns)}.")


def _check_arguments(frame: Any, arguments: dict[str, Any]) -> None:
    for role, value in arguments.items():
        given = describe(value)
        if value is not None and (role == "bags" or given == Given()):
            _check_column(frame, value, role)
        for name in given.columns if given else ():
            _check_column(frame, name, role)


def _check_transforms(draft: Draft) -> None:
    for factor in filter(draft.is_stateful, draft.factors):
        transforms = factor.compiled(draft.namespace)[1]["transforms"].values()
        if not all(isinstance(transform, Center | Standardize) for transform in transforms):
            raise NotImplementedError(
                f"{factor.code!r} is not available on Dask data, since it learns from all values "
                "in one place. center() and standardize() are; or make it columns of the frame."
            )
