"""Learning a formula from data: its names, stateful transforms, levels and columns."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import patsy

from milr_stats._frames import distinct_values, refuse_numbers_as_text, warn_of_lookalikes
from milr_stats._support import Array, listing
from milr_stats.formula.design import Design, Term, missing_inputs
from milr_stats.formula.factors import FACTOR_REMEDY, Factor, Value
from milr_stats.formula.namespace import Namespace
from milr_stats.formula.parsing import TermCodes, column_of, names_in, parse_terms, split_response

#: Levels up to which text becomes dummy columns: unasked, and inside C() or as a categorical.
MOST_LEVELS, MOST_DECLARED_LEVELS = 500, 10_000

_PROBE_ROWS = 40

#: Runs update(state, frame) over the chunks of the data, in turn, and returns the last state.
Fold = Callable[[Callable[[Any, pd.DataFrame], Any], Any], Any]


@dataclass(frozen=True, eq=False)
class Sighting:
    """What some rows show of a factor: its width, or the levels that occur."""

    width: int = 0
    seen: pd.Series | None = None
    declared: bool = False
    contrast: Any = None
    levels: Any = None

    @classmethod
    def of(cls, value: Value, code: str) -> Sighting:
        if value.labels is None:
            return cls(width=np.asarray(value.numbers).shape[1])
        seen = value.labels.dropna().drop_duplicates()
        if not value.declared:
            refuse_numbers_as_text(value.labels, code, FACTOR_REMEDY.format(code))
        _check_level_count(len(seen), value.declared, code)
        return cls(0, seen, value.declared, value.contrast, value.levels)

    def merged(self, other: Sighting) -> Sighting:
        if self.seen is None or other.seen is None:
            return self
        return replace(self, seen=pd.concat([self.seen, other.seen]).drop_duplicates())


@dataclass(frozen=True, eq=False)
class Draft:
    """A parsed formula that has not yet seen any rows."""

    formula: str
    response: Factor
    factors: list[Factor]
    terms: list[TermCodes]
    namespace: Namespace

    @classmethod
    def parse(
        cls,
        formula: str,
        columns: pd.Index,
        reserved: Sequence[Any],
        environment: Mapping[str, Any],
    ) -> Draft:
        """`reserved` columns are left out of "."; `environment` holds the caller's names."""
        response, right = split_response(formula)
        terms = parse_terms(right, columns, [*reserved, *names_in(response)[0]])
        namespace = Namespace()

        def factor(code: str) -> Factor:
            read, called = names_in(code)
            outside = [name for name in read if name not in columns]
            if column_of(code) in outside and column_of(code) not in environment:
                raise ValueError(
                    f"The formula uses {column_of(code)!r}, but the columns are {listing(columns)}."
                )
            for name in (*outside, *called):
                if name in environment and environment[name] is not getattr(
                    patsy.builtins, name, None
                ):
                    namespace[name] = _snapshot(environment[name])
            return Factor(code, tuple(name for name in read if name in columns))

        codes = dict.fromkeys(code for term in terms for code in term)
        return cls(formula, factor(response), [factor(code) for code in codes], terms, namespace)

    def is_stateful(self, factor: Factor) -> bool:
        return not factor.is_column and factor.compiled(self.namespace)[2] > 0

    def scan(self, frame: pd.DataFrame) -> tuple[dict[str, Array], dict[str, Value]]:
        """Return the rows that each incomplete factor lacks, and the stateless factors' values."""
        gaps, values = {}, {}
        for factor in self.factors:
            if self.is_stateful(factor):
                missing = missing_inputs(factor, frame)
            else:
                values[factor.code] = factor.evaluate(frame, self.namespace)
                missing = values[factor.code].missing
            if missing.any():
                gaps[factor.code] = missing
        return gaps, values

    def with_states(self, fold: Fold) -> Draft:
        """Let the stateful transforms, such as center() and bs(), learn from all the rows."""
        factors = [self._learn_state(f, fold) if self.is_stateful(f) else f for f in self.factors]
        return replace(self, factors=factors)

    def _learn_state(self, factor: Factor, fold: Fold) -> Factor:
        namespace = self.namespace
        for stage in range(factor.compiled(namespace)[2]):

            def absorb(learner: Factor, frame: pd.DataFrame, stage: int = stage) -> Factor:
                compiled, state, _ = learner.compiled(namespace)
                inputs = learner.inputs(frame)
                learner.guarded(inputs, compiled.memorize_chunk, state, stage, inputs)
                return _remembering(learner, state)

            factor = fold(absorb, factor)
            compiled, state, _ = factor.compiled(namespace)
            compiled.memorize_finish(state, stage)
            factor = _remembering(factor, state)
        return factor

    def is_rowwise(self, factor: Factor, frame: pd.DataFrame, value: Value) -> bool:
        """Whether a few rows on their own get the values that they have among all."""
        count = min(_PROBE_ROWS, len(frame) // 2)
        if factor.is_column or count == 0:
            return True
        try:
            alone = factor.evaluate(frame[list(factor.columns)].iloc[-count:], self.namespace)
        except ValueError:
            if not factor.columns:
                raise
            return False
        if value.labels is not None and alone.labels is not None:
            return alone.labels.tolist() == value.labels.iloc[-count:].tolist()
        whole, part = np.asarray(value.numbers)[-count:], np.asarray(alone.numbers)
        return whole.shape == part.shape and np.allclose(part, whole, 1e-9, 0, equal_nan=True)

    def learn(self, frame: pd.DataFrame, known: dict[str, Value]) -> tuple[Design, list[Array]]:
        """Learn from complete rows, of which `known` holds some values already.

        Returns the design and each factor's coded values.
        """
        draft = self.with_states(lambda update, state: update(state, frame))
        values = [known.get(f.code) or f.evaluate(frame, self.namespace) for f in draft.factors]
        pairs = list(zip(draft.factors, values, strict=True))
        factors = [replace(f, rowwise=draft.is_rowwise(f, frame, value)) for f, value in pairs]
        sightings = [Sighting.of(value, factor.code) for factor, value in pairs]
        design = replace(draft, factors=factors).finish(sightings)
        return design, [f.coded(value) for f, value in zip(design.factors, values, strict=True)]

    def finish(self, sightings: Sequence[Sighting]) -> Design:
        """Have patsy order the terms, choose their contrasts and name the columns."""
        factors: list[Factor] = []
        stand_ins: dict[str, _StandIn] = {}
        for factor, sighting in zip(self.factors, sightings, strict=True):
            factors.append(replace(factor, levels=_levels(sighting, factor.code)))
            stand_ins[factor.code] = _StandIn(factors[-1], len(stand_ins), sighting)
        terms = [patsy.Term([stand_ins[code] for code in term]) for term in self.terms]
        (info,) = patsy.design_matrix_builders([terms], lambda: iter([{}]), 0)
        built = []
        for term, subterms in info.term_codings.items():
            span = info.term_slices[term]
            pieces = [
                [
                    (f.position, getattr(sub.contrast_matrices.get(f), "matrix", None))
                    for f in sub.factors
                ]
                for sub in subterms
            ]
            if span.stop > span.start:
                built.append(Term(term.name(), span.start, span.stop, pieces))
            elif pieces:
                raise ValueError(
                    f"The term {term.name()!r} is constant, since a factor has one level only. "
                    "Remove it from the formula."
                )
        return Design(
            self.formula, self.response, factors, built, info.column_names, self.namespace
        )


def relearnt(design: Design, frame: pd.DataFrame) -> Design:
    """Return the design with the same columns, but transforms learnt from these rows alone."""
    blank = [replace(factor, states={}) for factor in design.factors]
    draft = Draft(design.formula, design.response, blank, [], design.namespace)
    return replace(design, factors=draft.with_states(lambda step, s: step(s, frame)).factors)


class _StandIn:
    """A patsy factor with the name, width and levels of a real one, but no data."""

    origin = None

    def __init__(self, factor: Factor, position: int, sighting: Sighting) -> None:
        self.factor, self.position, self.sighting = factor, position, sighting

    def name(self) -> str:
        return self.factor.code

    def memorize_passes_needed(self, state: Any, eval_env: Any) -> int:
        return 0

    def eval(self, state: Any, data: Any) -> Any:
        if self.factor.levels is None:
            return np.zeros((1, self.sighting.width))
        return patsy.builtins.C([], self.sighting.contrast, self.factor.levels)


def _levels(sighting: Sighting, code: str) -> tuple[Any, ...] | None:
    if sighting.seen is None:
        return None
    if sighting.levels is not None:
        return tuple(sighting.levels)
    _check_level_count(len(sighting.seen), sighting.declared, code)
    levels = [False, True] if sighting.seen.dtype == bool else distinct_values(sighting.seen)
    warn_of_lookalikes(levels, f"levels of {code!r}")
    return tuple(levels)


def _check_level_count(count: int, declared: bool, code: str) -> None:
    limit = MOST_DECLARED_LEVELS if declared else MOST_LEVELS
    if count > limit:
        raise ValueError(
            f"{code!r} has {count:,} levels, more than the limit of {limit:,}, so it is probably "
            f"an id or a measurement. Leave it out.{'' if declared else FACTOR_REMEDY.format(code)}"
        )


def _remembering(factor: Factor, state: dict[str, Any]) -> Factor:
    return replace(factor, states={name: vars(one) for name, one in state["transforms"].items()})


def _snapshot(value: Any) -> Any:
    """Copy containers, so that later edits by the caller do not change the formula."""
    return (
        copy.copy(value) if isinstance(value, list | dict | set | np.ndarray | pd.Series) else value
    )
