"""The record of a rule that the caller did not name, and the choice that needs no fit."""

from __future__ import annotations

from dataclasses import dataclass

from milr_stats._records import Record
from milr_stats.frames.bags.columns import ASSAY
from milr_stats.frames.bags.sample import Spec
from milr_stats.likelihood.families import Binomial, Family
from milr_stats.likelihood.units.stages import has_stages


@dataclass(frozen=True)
class RuleChoice(Record):
    """`reasons` are clauses that say why the rule is not ``Aggregate(p=5)``.

    While there are none it is that rule, and a fit may still replace it.
    """

    reasons: tuple[str, ...] = ()

    def in_words(self) -> str:
        """Return a sentence on why the rule was chosen; empty if it is the default."""
        if not self.reasons:
            return ""
        return f"The rule was chosen from the data: {'; '.join(self.reasons)}."


def sign_of_pools(spec: Spec, family: Family, one_row_each: bool = False) -> str | None:
    """Return a clause that says how the bags show themselves to be tested pools, if they do."""
    if not isinstance(family, Binomial):
        return None
    if has_stages(spec):
        return "the bags are pools whose members were tested again"
    if set(ASSAY) & set(spec.sources):
        return "the bags are pools that an assay tested"
    if one_row_each and "counts" in spec.sources:
        return "each bag is one row with a count, as a tested pool is"
    return None
