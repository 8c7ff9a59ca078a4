"""Further tests of the same people: from their declaration to the units of a likelihood."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from milr_stats._support import Array, listing
from milr_stats.frames.bags.columns import ASSAY, Column, Source
from milr_stats.frames.bags.sample import Sample, Spec
from milr_stats.frames.bags.stages import stage_names
from milr_stats.likelihood.units.connected import ConnectedTests, Readings
from milr_stats.likelihood.units.network import Network
from milr_stats.likelihood.units.trellis import MOST_PATTERNS, MOST_PATTERNS_IN_ALL


@dataclass(frozen=True, eq=False)
class Stage:
    """A further round of tests on the people of a pooled model, for its ``stages=``.

    Parameters
    ----------
    result : str or array_like
        A column of results, coded like the response. A missing one means not tested. A pool's
        result stands on all of its rows, or on just one.
    bags : str, list of str or array_like, optional
        The ids of this stage's pools, such as ``["plate", "row"]``. They hold across the whole
        data. By default each row is tested on its own.
    sensitivity, specificity : float, str or array_like, optional
        A number, a column, or "estimate" for a parameter of this stage alone. By default they are
        the model's, whether known or estimated.

    Examples
    --------
    >>> halving = [Stage("half_result", bags=["pool", "half"]), Stage("retest", specificity=0.99)]
    """

    result: Any
    bags: Any = None
    sensitivity: Any = None
    specificity: Any = None


def stage_columns(stages: Any) -> list[tuple[Column, Any]]:
    """Declare the inputs of a model's `stages`."""
    stages = [] if stages is None else stages if isinstance(stages, list | tuple) else [stages]
    declared = []
    for at, stage in enumerate(stages):
        if not isinstance(stage, Stage) or stage.result is None:
            raise TypeError(
                f"stages must list Stage objects, as in [Stage('retest')], not {stage!r}."
            )
        if isinstance(stage.result, str) and any(
            stage.result == earlier.result
            for earlier in stages[:at]
            if isinstance(earlier.result, str)
        ):
            raise ValueError(f"stages has the results {stage.result!r} twice; a test counts once.")
        for part, value in vars(stage).items():
            holds, name = "accuracy" if part in ASSAY else "ids", f"stages[{at}].{part}"
            if value is not None:
                column = Column(name, "row", holds, "keep", "optional", estimable=part in ASSAY)
                declared.append((column, value))
    return declared


@dataclass(frozen=True, eq=False)
class Round:
    """The tests of one stage, the model's own bags being the first.

    `tests` is each row's test or −1, and `positive` each test's result. Each side of the `assay` is
    a value for each test, or the name of a parameter. `ids` names the tests, or their bags where a
    test is of one row.
    """

    title: str
    tests: Array
    positive: Array
    assay: tuple[Array | str, ...]
    ids: pd.Index
    pooled: bool = True

    def describe(self, test: int) -> str:
        where = "pool" if self.pooled else "a row of pool"
        return f"{self.title!r} of {where} {listing([self.ids[test]])}"


def rounds(sample: Sample, spec: Spec) -> Iterator[Round]:
    """Yield the tests that a sample records."""
    bags, tested = _bag_of_rows(sample), sample.labels >= 0
    tests = np.where(tested, np.cumsum(tested) - 1, -1)[bags]
    ids = sample.grouping.ids.to_flat_index()
    first = Round(spec.response, tests, sample.labels[tested] == 1, (), ids[tested])
    yield _with_assay(first, "", sample, spec)
    for stage in stage_names(sample.columns):
        results, pools = sample.columns[f"{stage}.result"], sample.columns.get(f"{stage}.bags")
        if pools is None and f"{stage}.bags" in spec.sources:
            raise ValueError(
                f"The data have the results of {stage} but not its pool ids; add them."
            )
        title = _title(spec, stage)
        rows, tests = np.flatnonzero(results.codes >= 0), np.full(len(bags), -1)
        keys = rows if pools is None else pools.codes[rows]
        _, leaders, tests[rows] = np.unique(keys, return_index=True, return_inverse=True)
        rows = rows[leaders]
        positive = _is_positive(pd.Series(results[rows]), spec.classes, title)
        names = ids[bags[rows]] if pools is None else pools.categories[pools.codes[rows]]
        found = Round(title, tests, positive, (), names, pools is not None)
        yield _with_assay(found, f"{stage}.", sample, spec)


def _bag_of_rows(sample: Sample) -> Array:
    return sample.grouping.layout.expand(np.arange(len(sample.labels)))


def _title(spec: Spec, stage: str) -> str:
    return str(next(iter(spec.sources[f"{stage}.result"].columns), stage))


def _estimated(spec: Spec) -> dict[str, str]:
    """Name the parameter of each input that is estimated."""
    names = {side: side for side in ASSAY}
    for stage in stage_names(spec.sources):
        names |= {f"{stage}.{side}": f"{side}[{_title(spec, stage)}]" for side in ASSAY}
    return {k: name for k, name in names.items() if spec.sources.get(k, Source()).estimated}


def _is_positive(results: pd.Series, classes: Any, title: str) -> Array:
    codes = classes.encode(results)
    if (codes >= 0).all():
        return codes == 1
    # Zero and one are clear beside any response but one that gives those numbers other meanings.
    clear = isinstance(classes.others[0], str) or classes.others[0] == 1
    if clear and set(results.unique()) <= {0, 1}:
        return results.to_numpy() == 1
    raise ValueError(
        f"{title!r} holds {listing(results[codes < 0].unique())}, but the results are "
        f"{listing(classes.labels)}. Correct them, and blank those that are inconclusive."
    )


def _with_assay(found: Round, prefix: str, sample: Sample, spec: Spec) -> Round:
    """Fill in each side of the assay: the stage's own if it has one, else the model's."""
    assay: list[Array | str] = []
    for side in ASSAY:
        name = prefix + side if prefix + side in spec.sources else side
        source, values = spec.sources.get(name), sample.columns.get(name)
        if values is None and source is not None and source.estimated:
            assay.append(_estimated(spec)[name])
            continue
        if values is None:
            exact = 1.0 if source is None else source.number or np.nan
            values = np.full(len(found.tests), exact)
        elif name == side:
            values = sample.grouping.layout.expand(values)
        tests = pd.Series(values[found.tests >= 0]).groupby(found.tests[found.tests >= 0])
        if (unclear := (tests.min() != tests.max()).to_numpy()).any():
            raise ValueError(
                f"The {side} is missing, or differs between the rows, for "
                f"{found.describe(unclear.argmax())}. Give each test one in its Stage."
            )
        assay.append(tests.min().to_numpy())
    return replace(found, assay=tuple(assay))


def has_stages(spec: Spec) -> bool:
    return bool(stage_names(spec.sources))


def stage_assays(spec: Spec) -> dict[str, Source]:
    """Return how the stages that have an assay of their own were given it."""
    names = (f"{stage}.{side}" for stage in stage_names(spec.sources) for side in ASSAY)
    return {name: spec.sources[name] for name in names if name in spec.sources}


def stage_fingerprint(rows: Any, spec: Spec) -> tuple[int, ...]:
    """Hash the later tests' results and sizes with their people's bags, regardless of order."""
    if not has_stages(spec):
        return ()
    bags = pd.util.hash_array(rows.grouping.ids.to_flat_index().astype(str).to_numpy(object))
    bags, hashes = rows.grouping.layout.expand(bags), []
    for one in list(rounds(rows, spec))[1:]:
        tests = one.tests[one.tests >= 0]
        marks = (2 * np.bincount(tests) + one.positive)[tests].astype(np.uint64)
        hashes.append(pd.util.hash_array(bags[one.tests >= 0] + marks))
    return (int(np.concatenate(hashes).sum()),)


def assay_in_words(given: Source, otherwise: str) -> str:
    if given.estimated:
        return "estimated"
    return otherwise if given.number is None else f"{given.number:g}"


def stage_notes(spec: Spec) -> list[str]:
    """Return what a summary says of the stages."""
    parts, own = [], stage_assays(spec)
    for stage in stage_names(spec.sources):
        sides = [side for side in ASSAY if f"{stage}.{side}" in own]
        assay = ", ".join(f"{s} {assay_in_words(own[f'{stage}.{s}'], 'by test')}" for s in sides)
        parts.append(_title(spec, stage) + (f" ({assay})" if assay else ""))
    note = f"Further stages: {'; '.join(parts)}. A unit is a group of bags that tests connect."
    return [note] if parts else []


def staged_unit(spec: Spec, rows: Any) -> ConnectedTests:
    """Return the units of a model with stages or an estimated assay, or say why it has none."""
    if not has_stages(spec):
        raise _unrepeated(next(name for name, given in spec.sources.items() if given.estimated))
    if any(
        spec.sources[f"{s}.result"].columns == (spec.response,) for s in stage_names(spec.sources)
    ):
        raise ValueError(f"stages repeats the response {spec.response!r}; no test counts twice.")
    unit = connected_tests(rows, spec)
    network, readings = unit.network, unit.readings
    repeats = network.members @ ((network.tests >= 0).sum(axis=0) - 1) > 0
    repeats &= unit.weights(rows.weights)[network.test_units] > 0
    for name in readings.names:
        if not (repeats & (readings.estimated == readings.names.index(name))).any():
            raise _unrepeated(name)
    return unit


def connected_tests(sample: Sample, spec: Spec) -> ConnectedTests:
    """Check the tests of a sample as a whole, and return its units."""
    found = list(rounds(sample, spec))
    starts = np.cumsum([0, *(len(one.positive) for one in found)])
    tests = [
        np.where(one.tests < 0, -1, one.tests + at) for one, at in zip(found, starts, strict=False)
    ]
    network, readings = (
        Network(np.array(tests), _bag_of_rows(sample)),
        _readings(found, list(_estimated(spec).values())),
    )

    def first_of(marked: Array) -> str:
        stage = np.searchsorted(starts, marked.argmax(), "right") - 1
        return found[stage].describe(marked.argmax() - starts[stage])

    _check_assays(network, readings, first_of)
    _check_width(network, sample)
    unit = ConnectedTests(network, readings, sample.labels, sample.grouping.layout.bounds)
    codes = np.asarray(unit.codes)
    if (uneven := sample.weights != unit.weights(sample.weights)[codes]).any():
        last = np.flatnonzero(codes == codes[uneven.argmax()])[-1]
        pair = sample.grouping.ids[[uneven.argmax(), last]]
        raise ValueError(
            f"The pools {listing(pair)} are connected by tests, but have different weights. The "
            "likelihood adds over connected pools, so give them one weight."
        )
    return unit


def _readings(found: list[Round], names: list[str]) -> Readings:
    known, estimated = [], []
    for one in found:
        shape, sides = one.positive.shape, one.assay[::-1]
        known.append([np.full(shape, np.nan) if isinstance(s, str) else s for s in sides])
        estimated.append(
            [np.full(shape, names.index(s) if isinstance(s, str) else -1) for s in sides]
        )
    positive = np.concatenate([one.positive for one in found])
    return Readings(positive, np.hstack(known), np.hstack(estimated), names)


def _check_assays(network: Network, readings: Readings, first_of: Callable[[Array], str]) -> None:
    (specificity, sensitivity), positive = readings.known, readings.positive
    if (useless := sensitivity + specificity <= 1 + 1e-12).any():
        raise ValueError(
            f"sensitivity + specificity must exceed 1, but does not for {first_of(useless)}. Such "
            "an assay is no better than chance; check the two values."
        )
    impossible = network.contradicted(positive & (specificity == 1), ~positive & (sensitivity == 1))
    if impossible.any():
        others = f" ({impossible.sum():,} such results in all)" if impossible.sum() > 1 else ""
        raise ValueError(
            f"The positive {first_of(impossible)} is impossible{others}: negative tests clear all "
            "whom it tested, and the assay is taken never to err in these ways. Check the results, "
            "and that no rows were dropped, or give a sensitivity or specificity below 1."
        )


def _unrepeated(name: str) -> ValueError:
    return ValueError(
        f"{name} can be estimated only where people are tested more than once: a single result "
        "cannot tell an assay's errors from the prevalence. Add the retests with stages=, or give "
        "a number."
    )


def _check_width(network: Network, sample: Sample) -> None:
    patterns = network.patterns
    if patterns.max() > MOST_PATTERNS:
        own = network.units[network.order] == patterns.argmax()
        first = _bag_of_rows(sample)[network.order[own].min()]
        width = network.open_tests(network.order)[own].max()
        raise ValueError(
            f"The {own.sum():,} people whom tests connect with pool "
            f"{listing([sample.grouping.ids[first]])} keep {width:,} "
            "tests open at once. Their exact likelihood would not fit in memory: it has "
            f"{patterns.max():.2g} patterns, and the limit is {MOST_PATTERNS:.2g}, enough for a "
            "plate of 16 × 24. If ids start afresh on each plate, name both columns, as in "
            "bags=['plate', 'row']; else leave out a stage."
        )
    if patterns.sum() > MOST_PATTERNS_IN_ALL:
        raise ValueError(
            f"The open tests of these {len(patterns):,} units would not fit in memory: they have "
            f"{patterns.sum():.2g} patterns, and the limit is {MOST_PATTERNS_IN_ALL:.2g}. Fit "
            "fewer plates at a time."
        )
