"""Which `Unit` a model's likelihood adds over."""

from __future__ import annotations

from milr_stats.frames.bags.clusters import levels_of
from milr_stats.frames.bags.partitions import Partitions
from milr_stats.frames.bags.sample import Sample, Spec
from milr_stats.likelihood.engine.unit import BAGS, Unit
from milr_stats.likelihood.families import Family
from milr_stats.likelihood.pooling import Rule
from milr_stats.likelihood.units.hierarchy import clustered_unit
from milr_stats.likelihood.units.stages import has_stages, staged_unit


def unit_of(spec: Spec, rows: Sample | Partitions, rule: Rule, family: Family) -> Unit:
    """Build the unit for these rows."""
    if has_stages(spec) or any(source.estimated for source in spec.sources.values()):
        return staged_unit(spec, rows)
    return clustered_unit(spec, rows, rule, family) if levels_of(spec) else BAGS
