"""Learning a formula from data: its names, stateful transforms, levels and columns."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pandas as pd

from milr_stats._support import Array, listing
from milr_stats.frames.formula.dependence import holds_on_parts, is_proven_rowwise, telling_rows
from milr_stats.frames.formula.design import Design, Term, check_cells
from milr_stats.frames.formula.evaluation import MOST_FACTOR_COLUMNS
from milr_stats.frames.formula.expressions import BAG_SIZE, Expression, column_of
from milr_stats.frames.formula.factors import FACTOR_REMEDY, Factor, Value
from milr_stats.frames.formula.namespace import Namespace
from milr_stats.frames.formula.parsing import Cluster, Formula, FormulaError, TermCodes
from milr_stats.frames.formula.patsy_internals import StandIn, coded_terms, learns_in_chunks
from milr_stats.frames.values import (
    distinct_values,
    refuse_numbers_as_text,
    warn_of_lookalikes,
    warn_of_missing_codes,
)

#: Levels up to which text becomes dummy columns unasked.
MOST_LEVELS = 500

#: Columns of one interaction. A wider one has either too many cells, or more columns than rows.
MOST_INTERACTION_COLUMNS = 50_000

#: Runs update(state, frame, counts) over the partitions, in turn, and returns the last state.
Fold = Callable[[Callable[[Any, pd.DataFrame, Any], Any], Any], Any]


@dataclass(frozen=True, eq=False)
class FactorSummary:
    """What some complete rows show of a factor.

    `value` keeps only the distinct labels, or no rows of the numbers. Unless the code proves that
    rows do not affect each other, `examples` holds a few of them to try beside other partitions'.
    """

    value: Value
    n_rows: int
    examples: pd.DataFrame | None = None

    @classmethod
    def of(
        cls, value: Value, frame: pd.DataFrame, namespace: Namespace, bags: Array | None = None
    ) -> FactorSummary:
        factor, examples = value.factor, None
        if not is_proven_rowwise(value, namespace):
            examples = frame[list(factor.columns)].iloc[telling_rows(value, frame)]
            if not holds_on_parts(value, frame, namespace):
                bagwise = bags is not None and holds_on_parts(value, frame, namespace, bags)
                factor = replace(factor, rowwise=False, bagwise=bagwise)
        if value.labels is None:
            numbers = value.numbers if value.numbers is None else value.numbers[:0].copy()
            return cls(Value(factor, numbers), len(frame), examples)
        seen = value.labels.drop_duplicates()
        if seen.isna().any():
            raise ValueError(
                f"{factor.code!r} is missing on further rows once the incomplete ones are left "
                "out. Make it a column of the data."
            )
        if not value.declared:
            refuse_numbers_as_text(value.labels, factor.code, FACTOR_REMEDY.format(factor.code))
        summary = cls(replace(value, factor=factor, labels=seen), len(frame), examples)
        summary.check_level_count()
        return summary

    @classmethod
    def merged(cls, parts: Sequence[FactorSummary]) -> FactorSummary:
        value = parts[0].value
        if value.labels is not None:
            seen = pd.concat([part.value.labels for part in parts]).drop_duplicates()
            value = replace(value, labels=seen)
        examples = [part.examples for part in parts if part.examples is not None]
        n_rows = max(part.n_rows for part in parts)
        return cls(value, n_rows, pd.concat(examples) if examples else None)

    @property
    def width(self) -> int:
        """The number of columns, or of levels."""
        value = self.value
        if value.numbers is not None:
            return value.numbers.shape[1]
        return len(value.labels if value.levels is None else value.levels)  # type: ignore[arg-type]

    def check_level_count(self) -> None:
        code, declared = self.value.factor.code, self.value.declared
        if self.width > (limit := MOST_FACTOR_COLUMNS if declared else MOST_LEVELS):
            raise ValueError(
                f"{code!r} has {self.width:,} levels, more than the limit of {limit:,}, so it is "
                "probably an id or a measurement. Leave it out."
                + ("" if declared else FACTOR_REMEDY.format(code))
            )

    def levels(self) -> tuple[Any, ...] | None:
        value = self.value
        if value.labels is None:
            return None
        self.check_level_count()
        if value.levels is not None:
            return tuple(value.levels)
        levels = [False, True] if value.labels.dtype == bool else distinct_values(value.labels)
        warn_of_lookalikes(levels, f"levels of {value.factor.code!r}")
        warn_of_missing_codes(levels, f"levels of {value.factor.code!r}")
        return tuple(levels)


@dataclass(frozen=True, eq=False)
class Draft:
    """A parsed formula that has yet to learn from rows.

    Without `intercept`, that column is dropped after the factors are coded as if it were there.
    """

    formula: str
    response: Factor
    factors: list[Factor]
    terms: list[TermCodes]
    namespace: Namespace
    clusters: tuple[Cluster, ...]
    intercept: bool
    rule_terms: Sequence[TermCodes] = ()

    @classmethod
    def parse(
        cls,
        formula: str,
        columns: pd.Index,
        reserved: Sequence[Any],
        environment: Mapping[str, Any],
        intercept: bool = True,
        of_rule: str | None = None,
    ) -> Draft:
        """`reserved` columns are left out of "."; `environment` holds the caller's names.

        `of_rule` is the formula of a rule that has a design.
        """
        parsed, names = Formula.parse(formula), set()

        def factor(code: str) -> Factor:
            if (name := column_of(code)) is not None and name in columns:
                return Factor(code, (name,))
            expression = Expression(code, columns, {})
            if name is not None and name not in environment:
                raise ValueError(
                    f"The formula uses {name!r}, but the columns are {listing(columns)}."
                )
            names.update(expression.names)
            return Factor(code, tuple(expression.columns()))

        response = factor(parsed.response)
        if BAG_SIZE in response.columns:
            raise ValueError("bag_size() belongs among the terms, not in the response.")
        terms = parsed.terms(columns, [*reserved, *response.columns, BAG_SIZE])
        taken = [
            *reserved,
            *response.columns,
            BAG_SIZE,
            *(c for one in parsed.clusters for c in one.columns),
        ]
        rule_terms = [] if of_rule is None else _terms_of_rule(of_rule, columns, taken)
        codes = dict.fromkeys(code for term in (*terms, *rule_terms) for code in term)
        factors, namespace = [factor(code) for code in codes], Namespace.of(names, environment)
        return cls(
            formula, response, factors, terms, namespace, parsed.clusters, intercept, rule_terms
        )

    def outside_columns(self, n_rows: int) -> dict[str, Any]:
        """Return the caller's vectors and matrices that the formula uses as columns, by name.

        Add them to the frame and parse again, so that they lose the same rows as the rest.
        """
        computed = [f for f in (self.response, *self.factors) if not f.is_column]
        found = [f.expression(self.namespace).outside_columns(n_rows) for f in computed]
        return {name: values for pairs in found for name, values in pairs}

    def scan(self, frame: pd.DataFrame) -> tuple[dict[str, Array], dict[str, Value]]:
        """Return the rows that each incomplete factor lacks, and the values found on the way."""
        gaps, values = {}, {}
        for factor in self.factors:
            # One NaN among the rows that a transform learns from would spread to all of them.
            if factor.transforms(self.namespace):
                missing = factor.lacking(frame, self.namespace)
            else:
                values[factor.code] = factor.evaluate(frame, self.namespace)
                missing = values[factor.code].missing
            if missing.any():
                gaps[factor.code] = missing
        return gaps, values

    def _values(self, frame: pd.DataFrame, known: Mapping[str, Value]) -> list[Value]:
        return [known.get(f.code) or f.evaluate(frame, self.namespace) for f in self.factors]

    def learn(
        self,
        frame: pd.DataFrame,
        known: Mapping[str, Value],
        bags: Array | None = None,
        counts: Array | None = None,
    ) -> tuple[Design, list[Array]]:
        """Learn from complete rows, for which `known` holds some values already.

        `bags` numbers each row's bag, and `counts` says how many instances it stands for. Returns
        the design and each factor's coded values.
        """
        values, namespace = self._values(frame, known), self.namespace
        for at, factor in enumerate(self.factors):
            if counts is not None and (values[at].factor.states or values[at].factor.statistics):
                learnt = factor.evaluate(factor.instances(frame, counts), namespace).factor
                values[at] = learnt.evaluate(frame, namespace)
        design = self._design([FactorSummary.of(v, frame, namespace, bags) for v in values])
        design.check_counts(frame, counts)
        return design, [f.coded(value) for f, value in zip(design.factors, values, strict=True)]

    def with_states(self, fold: Fold) -> Draft:
        """On partitions, first: let center() and standardize() learn from all the rows."""
        factors, namespace = [], self.namespace
        for factor in self.factors:
            for key, transform in factor.transforms(namespace).items():
                if not learns_in_chunks(transform):
                    raise NotImplementedError(
                        f"{factor.code!r} is not available on Dask data, since it learns from all "
                        "values in one place. center() and standardize() are; or make it columns "
                        "of the frame."
                    )
                factor = fold(partial(_absorbed, key, namespace), factor)
                factor = factor.finished(key, namespace)
            factors.append(factor)
        return replace(self, factors=factors)

    def summaries(self, frame: pd.DataFrame, known: Mapping[str, Value]) -> list[FactorSummary]:
        """On partitions, second: summarise the complete rows of one."""
        found = [FactorSummary.of(v, frame, self.namespace) for v in self._values(frame, known)]
        for factor in (summary.value.factor for summary in found):
            if factor.statistics or not factor.rowwise:
                raise _needs_all_rows(factor)
        return found

    def check_response(self, labels: Value, frame: pd.DataFrame) -> None:
        """Refuse a response that one partition would compute in another way than the next."""
        factor, namespace = labels.factor, self.namespace
        if factor.states or factor.statistics:
            raise _needs_all_rows(factor)
        if not is_proven_rowwise(labels, namespace):
            frame = frame[~labels.missing]
            if not holds_on_parts(factor.evaluate(frame, namespace), frame, namespace):
                raise _needs_all_rows(factor)

    def finish(self, partitions: Sequence[Sequence[FactorSummary]]) -> Design:
        """On partitions, last: join their summaries."""
        merged = [FactorSummary.merged(parts) for parts in zip(*partitions, strict=True)]
        for summary in merged:
            # A column may be constant in each partition, which hides what a function does with it.
            if (rows := summary.examples) is not None:
                value = summary.value.factor.evaluate(rows, self.namespace)
                if not holds_on_parts(value, rows, self.namespace):
                    raise _needs_all_rows(value.factor)
        return self._design(merged)

    def _design(self, summaries: Sequence[FactorSummary]) -> Design:
        factors = [replace(one.value.factor, levels=one.levels()) for one in summaries]
        stand_ins = [
            StandIn(factor.code, one.width, factor.levels, one.value.contrast)
            for factor, one in zip(factors, summaries, strict=True)
        ]
        self._check_size(stand_ins, max((one.n_rows for one in summaries), default=0))
        terms, names = _coded(self.terms, stand_ins, self.intercept, 0)
        of_rule = _coded(self.rule_terms, stand_ins, False, len(names)) if self.rule_terms else ()
        return Design(
            self.formula,
            self.response,
            factors,
            terms,
            names,
            self.namespace,
            self.clusters,
            *of_rule,
        )

    def _check_size(self, factors: Sequence[StandIn], n_rows: int) -> None:
        """Refuse from the counts, before patsy spends minutes on naming millions of columns."""
        least = {f.code: f.width if f.levels is None else len(f.levels) - 1 for f in factors}
        terms = [*self.terms, *self.rule_terms]
        widths = [math.prod(least[code] for code in term) for term in terms]
        for term, width in zip(terms, widths, strict=True):
            if len(term) > 1 and width > MOST_INTERACTION_COLUMNS:
                raise ValueError(
                    f"The term {':'.join(term)!r} would have at least {width:,} columns, past the "
                    f"limit of {MOST_INTERACTION_COLUMNS:,}. Merge levels, or pass a scipy.sparse "
                    "design of the combinations that occur."
                )
        check_cells(n_rows, sum(widths))


def _terms_of_rule(text: str, columns: pd.Index, reserved: Sequence[Any]) -> list[TermCodes]:
    """Factors are coded as beside an intercept, which the weights' sum of one stands for."""
    before, _, after = text.strip().partition("~")
    if after and before:
        raise FormulaError(f"Attention({text!r}) has a response. Write it as '~{after}'.")
    parsed = Formula.parse(f"weights ~ {after or before}")
    if parsed.clusters:
        raise FormulaError(f"Attention({text!r}) cannot have random intercepts; remove them.")
    if not (terms := [term for term in parsed.terms(columns, reserved) if term]):
        raise FormulaError(f"Attention({text!r}) has no term. For equal weights use Geometric().")
    return [(), *terms]


def _coded(
    codes: Sequence[TermCodes], factors: Sequence[StandIn], intercept: bool, first: int
) -> tuple[list[Term], list[str]]:
    """Return the terms and their columns' names. The columns are numbered from `first`."""
    terms, names = [], list[str]()
    for name, columns, pieces in coded_terms(codes, factors):
        if pieces and not columns:
            raise ValueError(
                f"The term {name!r} is constant, since a factor has one level only. Remove it "
                "from the formula."
            )
        if columns and (intercept or pieces != [[]]):
            terms.append(Term(name, first + len(names), first + len(names) + len(columns), pieces))
            names += columns
    return terms, names


def _absorbed(
    key: str, namespace: Namespace, factor: Factor, frame: pd.DataFrame, counts: Array | None
) -> Factor:
    return factor.absorbed(key, namespace, factor.instances(frame, counts))


def _needs_all_rows(factor: Factor) -> ValueError:
    return ValueError(
        f"{factor.code!r} depends on all rows at once, which a partition cannot see. Use center() "
        "or standardize() in a term, or make it a column of the Dask frame."
    )
