"""A model without its statsmodels face: its data, its parts and its coordinates."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from milr_stats._compatibility import Unsupported, check_task
from milr_stats._records import Record
from milr_stats._support import Array, listing
from milr_stats.fitting.choice import RuleChoice
from milr_stats.fitting.remote import RemoteSample
from milr_stats.fitting.units import unit_of
from milr_stats.frames.bags.clusters import are_crossed, levels_of
from milr_stats.frames.bags.columns import ASSAY
from milr_stats.frames.bags.sample import DataSummary, Sample, Spec
from milr_stats.likelihood.engine.attended import with_attention
from milr_stats.likelihood.engine.blocks import Block, LocalBlocks
from milr_stats.likelihood.engine.identification import constant_direction
from milr_stats.likelihood.engine.likelihood import Likelihood, is_divisible
from milr_stats.likelihood.engine.moments import Moments
from milr_stats.likelihood.engine.parameters import Parameters
from milr_stats.likelihood.engine.unit import Unit
from milr_stats.likelihood.families import Family, Outcome
from milr_stats.likelihood.pooling import NoisyOr, Rule
from milr_stats.likelihood.pooling.extra import Extra
from milr_stats.likelihood.pooling.sized import SizedAggregate
from milr_stats.likelihood.units.hierarchy import clustered_family
from milr_stats.likelihood.units.stages import has_stages, stage_fingerprint

# Up to this many columns, a design without an intercept is searched for a hidden constant.
_MOST_SEARCHED = 2_000


@dataclass(frozen=True, eq=False)
class Setup(Record):
    """`rows` is None once they are removed; `known` then holds what was worked out from them.

    `choice` is None where the caller named the rule.
    """

    spec: Spec
    data_summary: DataSummary
    rule: Rule
    family: Family
    parameters: Parameters
    moments: Moments
    rows: Sample | RemoteSample | None
    known: dict[str, Any] = field(default_factory=dict)
    choice: RuleChoice | None = None

    def __post_init__(self) -> None:
        vars(self).update(self.known)

    @classmethod
    def of(
        cls,
        spec: Spec,
        summary: DataSummary,
        rule: Rule,
        family: Family,
        rows: Sample | RemoteSample,
        choice: RuleChoice | None = None,
    ) -> Setup:
        """Measure the rows, and choose coordinates for them."""
        _check_parts(spec, rule, family, rows)
        family = clustered_family(spec, family.under(rule))
        unit = unit_of(spec, rows, rule, family)
        if unit.codes is not None and {"freq_weights", "sampling_weights"} <= set(spec.sources):
            raise ValueError(f"A {unit.noun} takes freq_weights or sampling_weights, not both.")
        dense = not isinstance(rows, Sample) or isinstance(rows.exog, np.ndarray)
        found = Likelihood.of(_blocks(rows, family, unit), rule, family, unit, centre=dense)
        if not family.takes_intercept and (at := found.basis.intercept) is not None:
            raise ValueError(
                f"The column {spec.names[at]!r} is constant, and a {family.title} model has no "
                "intercept. Remove it."
            )
        if (
            "free p" in rule.traits or rule.has_design
        ) and found.moments.n_rows == found.moments.n_bags:
            raise ValueError(
                "Every bag has one row, so there is nothing to pool and the likelihood does not "
                "depend on the rule's parameters. Check bags=, or leave pooling out."
            )
        if rule.has_design:
            found = _with_attention(found, spec)
        setup = cls(spec, summary, found.rule, found.family, found.parameters, found.moments, rows)
        vars(setup).update(likelihood=found)
        return setup.with_rule(found.rule, choice)

    def with_rule(self, rule: Rule, choice: RuleChoice | None) -> Setup:
        """Return the model under a rule that leaves its family, units and coordinates alone."""
        rule = self.adapted(rule)
        parameters = replace(self.parameters, of_rule=rule.extras)
        if taken := [extra.name for extra in parameters.extras if extra.name in self.spec.names]:
            raise ValueError(
                f"Under {rule!r} the model has a parameter {listing(taken)}; rename that column."
            )
        setup = replace(self, rule=rule, parameters=parameters, choice=choice)
        if self.rows is not None:
            likelihood = replace(self.likelihood, rule=rule)
            vars(setup).update(likelihood=likelihood, unit=likelihood.unit)
        return setup

    def adapted(self, rule: Rule) -> Rule:
        """Return the rule with any coefficients of log size named and scaled for these bags."""
        if not isinstance(rule, SizedAggregate):
            return rule
        spec, data = self.spec, self.data_summary
        labels = (
            [f"[{c}]" for c in spec.classes.others] if spec.classes and spec.multinomial else [""]
        )
        # A quarter of its range stands in for the standard deviation of log size.
        spread = float(np.log(data.largest_bag / data.smallest_bag)) / 4 or 1.0
        extras = tuple(Extra(f"log_size{label}", scaled=True, scale=spread) for label in labels)
        return replace(rule, of_size=extras, logit_size=self.family.as_pooled(np.ones(1)).item())

    @property
    def rule_is_open(self) -> bool:
        """Whether the rule is the default, which a fit may replace."""
        return self.choice == RuleChoice()

    def with_rows(self, rows: Sample, spec: Spec | None = None) -> Setup:
        """Return the same model of other bags, or of another design."""
        model = self.data_summary, self.rule, self.family
        return Setup.of(spec or self.spec, *model, rows, self.choice)

    def stored(self, with_rows: bool) -> Setup:
        """Return what can be saved. Rows on Dask workers never are."""
        keep = with_rows and isinstance(self.rows, Sample)
        lasting = ("k_constant", "nobs", *(() if keep else ("fingerprint", "partitions")))
        known = {name: getattr(self, name) for name in lasting}
        spec = self.spec if with_rows else self.spec.without_tables()
        return replace(self, spec=spec, rows=self.rows if keep else None, known=known)

    def sample(self, task: str) -> Sample:
        """Return the rows, or say why `task` cannot have them."""
        if isinstance(self.rows, RemoteSample):
            raise Unsupported(
                f"{task} is not available on Dask data: it needs the bags in one place. "
                "Fit a pandas DataFrame instead."
            )
        if self.rows is None:
            raise ValueError(
                f"{task} needs the training data, which were removed or not saved. Refit, or "
                "save an in-memory fit without remove_data."
            )
        return self.rows

    def outcome(self, task: str) -> Outcome:
        return Block.of(self.sample(task)).outcome

    @cached_property
    def unit(self) -> Unit:
        return unit_of(self.spec, self.rows or self.sample("This"), self.rule, self.family)

    @cached_property
    def likelihood(self) -> Likelihood:
        blocks = _blocks(self.rows or self.sample("This"), self.family, self.unit)
        model = self.rule, self.family, self.parameters.basis, self.moments, self.unit
        return Likelihood(blocks, *model).on(blocks)

    @cached_property
    def fingerprint(self) -> tuple[int, ...]:
        """Hashes that are equal for fits of the same bags."""
        if self.rows is None:
            return ()
        return self.rows.fingerprint(self.spec) + stage_fingerprint(self.rows, self.spec)

    @cached_property
    def partitions(self) -> dict[str, int]:
        """Hashes of the strata and of each level of clusters, where the rows were at hand."""
        return self.rows.partitions() if isinstance(self.rows, Sample) else {}

    def partition(self, name: str) -> int | None:
        """Return one of the `partitions`: zero if there is no such column, and None if unknown."""
        return self.partitions.get(name) if name in self.spec.sources else 0

    @cached_property
    def k_constant(self) -> int:
        """Whether the design holds a constant, as a column or as a full set of dummies."""
        if self.parameters.basis.intercept is not None:
            return 1
        if len(self.spec.names) > _MOST_SEARCHED or not self.family.takes_intercept:
            return 0
        return int(constant_direction(self.likelihood) is not None)

    @cached_property
    def nobs(self) -> float:
        """The number of observations, counting frequency weights."""
        counted = isinstance(self.rows, Sample) and self.unit.count(self.rows.weights)
        nobs = float(counted or self.moments.nobs)
        # Sampling weights are scaled to sum to a whole number, which they do up to rounding.
        return round(nobs) if abs(nobs - round(nobs)) < 1e-9 * nobs else nobs

    @property
    def param_names(self) -> list[str]:
        return [*self.spec.param_names, *(extra.name for extra in self.parameters.extras)]

    @property
    def attention_terms(self) -> dict[str, Array]:
        """The positions among the parameters of each term of the rule's design."""
        design, own = self.spec.design, np.flatnonzero(self.parameters.is_attention)
        if not len(own):
            return {}
        terms, columns = self.spec.term_columns, np.asarray(getattr(self.rule, "columns", ()))
        if design and design.rule_terms:
            terms = {term.name: range(term.start, term.stop) for term in design.rule_terms}
            columns = len(design.names) + np.arange(len(own))
        found = {f"attention[{name}]": own[np.isin(columns, at)] for name, at in terms.items()}
        return {name: at for name, at in found.items() if len(at)}

    @property
    def is_survey(self) -> bool:
        return "sampling_weights" in self.spec.sources

    @property
    def traits(self) -> set[str]:
        """What the table of combinations knows of the model."""
        return _traits(self.spec, self.rule, self.family, self.rows)

    def check(self, task: str) -> None:
        """Refuse a task that the table of combinations rules out for this model."""
        check_task(task, self.traits)

    def check_rule_is_known(self) -> None:
        """Refuse a prevalence that would rest on a rule that only the caller can know."""
        pooled = self.moments.n_instances > self.moments.n_bags
        if pooled and self.choice is not None and not isinstance(self.rule, NoisyOr):
            raise ValueError(
                "prevalence() depends on how the instances make a bag's label, and the model names "
                "no rule. If a bag is positive when any of its members is, as a tested pool is, "
                "make the model with pooling=NoisyOr(). Otherwise name the rule that applies, such "
                "as pooling=Aggregate(p=5)."
            )

    @property
    def has_null_model(self) -> bool:
        """Whether the model holds the one without covariates."""
        return bool(self.k_constant) or not self.family.takes_intercept

    @property
    def n_null_params(self) -> int:
        """The number of parameters that a test of all slopes leaves free."""
        parameters = self.parameters
        others = (
            len(parameters.of_family) + len(parameters.of_unit) + int(parameters.is_of_size.sum())
        )
        return parameters.n_logits * self.k_constant + others


def _traits(spec: Spec, rule: Rule, family: Family, rows: Any) -> set[str]:
    of_data = {
        "survey": "sampling_weights" in spec.sources,
        "mixed": levels_of(spec),
        "crossed": are_crossed(spec, rows),
        "stages": has_stages(spec),
        "estimated assay": any(given.estimated for n, given in spec.sources.items() if n in ASSAY),
        "dask": isinstance(rows, RemoteSample),
    }
    return rule.traits | family.traits | {name for name, holds in of_data.items() if holds}


def _check_parts(spec: Spec, rule: Rule, family: Family, rows: Any) -> None:
    """Refuse a model of which one part rules out another."""
    traits = _traits(spec, rule, family, rows)
    parts = {
        "stages=": "stages" in traits,
        "A random intercept": "mixed" in traits,
        "sampling_weights=": "survey" in traits,
        "A Dask frame": "dask" in traits,
        "A rule other than NoisyOr": not isinstance(rule, NoisyOr),
    }
    for task in (*(part for part, present in parts.items() if present), *family.tasks):
        check_task(task, traits)


def _with_attention(likelihood: Likelihood, spec: Spec) -> Likelihood:
    """Refuse a term of the rule's formula that is constant within every bag, unless in a fold."""
    terms = spec.design.rule_terms if spec.design else ()
    found = with_attention(
        likelihood, spec.design.rule_names if spec.design and terms else spec.names
    )
    varies = np.append(np.ones(len(spec.names), bool), found.rule.sd > 0)  # type: ignore[attr-defined]
    constant = [term.name for term in terms if not varies[term.start : term.stop].any()]
    if constant and not likelihood.rule.extras:
        raise ValueError(
            f"The attention's term {listing(constant)} is constant within every bag, so it cannot "
            "make one instance count for more than another. Move it to the model's formula."
        )
    return found


def _blocks(rows: Sample | RemoteSample, family: Family, unit: Unit) -> Any:
    if isinstance(rows, Sample):
        return LocalBlocks.split(Block.of(rows), family.n_logits, is_divisible(family, unit))
    return rows.blocks


def clusters_of(setup: Setup, groups: Any, role: str = "groups") -> Array:
    """Number the bags by the caller's clusters, which must not cut a unit apart."""
    sample, unit = setup.sample("Clustering"), setup.unit
    clusters = sample.bag_codes(groups, role)
    if unit.codes is not None and (cut := unit.of_units(clusters)[unit.codes] != clusters).any():
        raise ValueError(
            f"{role} separates bag {listing(sample.grouping.ids[cut][:1])} from the rest of its "
            f"{unit.noun}. Give {role} that hold each {unit.noun} whole."
        )
    return clusters


def setup_of(model: Any) -> Setup:
    """Return what lies behind a user's model."""
    if not isinstance(setup := getattr(model, "_setup", None), Setup):
        raise TypeError(f"Pass a model, such as res.model, not a {type(model).__name__}.")
    return setup
