"""Predictions under random intercepts: a known cluster has its own effect, a new one any."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial, reduce
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from milr_stats._support import Array, counted, listing
from milr_stats.frames.bags.clusters import cluster_column, levels_of
from milr_stats.frames.bags.sample import Sample
from milr_stats.likelihood.engine.blocks import LocalBlocks
from milr_stats.likelihood.engine.derivatives import BlockState
from milr_stats.likelihood.engine.products import dense
from milr_stats.likelihood.units.crossing import Crossing, Precision
from milr_stats.likelihood.units.effects import Effects
from milr_stats.likelihood.units.few_clusters import ErrorParts
from milr_stats.prediction.instances import instances
from milr_stats.prediction.predictor import Predictor

# The trapezoid rule on a normal effect, with steps of at most 0.7 deviations and half a logit, is
# good to 1e-8 under every link. A rare outcome tilts the mass by up to σ deviations.
_STEP, _STEP_IN_LOGITS, _REACH = 0.7, 0.5, 6.5
# A fit that ran away gets no more nodes than this deviation needs.
_WIDEST = 12.0


@dataclass(frozen=True, eq=False, kw_only=True)
class MixedPredictor(Predictor):
    """`levels` go from the outside in. `logits` are at zero for any effect that is not known."""

    levels: tuple[Effects, ...]
    error_parts: ErrorParts

    @cached_property
    def fixed(self) -> Predictor:
        """The predictor without any effects, which are passed to it as offsets."""
        return Predictor(**{field.name: getattr(self, field.name) for field in fields(Predictor)})

    @property
    def columns(self) -> list[str]:
        return [cluster_column(levels_of(self.spec)[level.place]).name for level in self.levels]

    def positions(self, sample: Sample) -> Array:
        """Return the place of each bag's cluster among each level's, or −1 for a new one."""
        found = self._looked_up(sample)
        homes = np.append(self.levels[-1].parent, -1)[found[-1]]
        if self.columns[0] in sample.columns:
            # A known id in another outer cluster is another cluster.
            found[-1, homes != found[0]] = -1
        else:
            found[0] = homes
        return found

    def _looked_up(self, sample: Sample) -> Array:
        found = np.full((len(self.levels), len(sample.labels)), -1)
        for row, level, name in zip(found, self.levels, self.columns, strict=True):
            if (ids := sample.columns.get(name)) is not None:
                _check_like_the_fits(level.ids, ids.categories, name)
                row[:] = np.append(level.ids.get_indexer(ids.categories), -1)[ids.codes]
        return found

    def _known(self, positions: Array, name: str) -> Array:
        """Return a field of each bag's innermost known cluster, or zero."""
        values = np.zeros((positions.shape[1], *getattr(self.levels[0], name).shape[1:]))
        for level, at in zip(self.levels, positions, strict=True):
            values[at >= 0] = getattr(level, name)[at[at >= 0]]
        return values

    def _own_errors(self, positions: Array) -> Array:
        """Return the error of each bag's known effects, given the estimates."""
        return self._known(positions, "total_sd")

    def _unknown(self, positions: Array) -> Array:
        """Return the deviation of each level's effect (rows) that each bag integrates over."""
        return (positions < 0) * self.values.unit[[level.place for level in self.levels], None]

    def shifted(self, sample: Sample, shifts: Array) -> Sample:
        offset = self.family.size_of_logit * sample.grouping.layout.expand(shifts)[None]
        offset = offset if sample.offset is None else offset + sample.offset
        return replace(sample, columns=sample.columns | {"offset": offset})

    def blocks(self, sample: Sample, singly: bool = False, centred: bool = True) -> LocalBlocks:
        return super().blocks(self._centred(sample), singly, centred)

    def at_nodes(self, sample: Sample) -> Iterator[tuple[float, float, Sample]]:
        """Yield nodes z of the unknown effects, their weights, and the sample for `fixed` there."""
        positions, nodes = self.positions(sample), np.zeros(1)
        known, spread = self._known(positions, "total"), np.hypot.reduce(self._unknown(positions))
        widest = min(np.abs(spread).max(initial=0) * self.family.size_of_logit, _WIDEST)
        if widest > 0 and not getattr(self.family, "is_least_squares", False):
            step = min(_STEP, _STEP_IN_LOGITS / widest)
            nodes = step * np.arange(-(last := (_REACH + widest) // step), last + 1)
        weights = stats.norm.pdf(nodes)
        for z, weight in zip(nodes, weights / weights.sum(), strict=True):
            yield z, weight, self.shifted(sample, known + np.abs(spread) * z)

    def treatments(self, sample: Sample) -> Array:
        """Say for each bag which effects were its clusters' own, and which were integrated."""
        names = [levels_of(self.spec)[level.place].name for level in self.levels]
        choices = ((f"integrated over {name}", f"own {name}") for name in names)
        words = np.array([", ".join(one) for one in product(*choices)], dtype=object)
        return words.reshape([2] * len(names))[tuple(1 * (self.positions(sample) >= 0))]

    def _noted(self, found: Any, sample: Sample) -> Any:
        counts = pd.Series(self.treatments(sample)).value_counts()
        parts = (f"{words}: {counted(count, 'bag')}" for words, count in counts.items())
        found.attrs["random_effects"] = "; ".join(parts)
        return found

    def log_probabilities(self, sample: Sample) -> Array:
        parts = (np.log(w) + self.fixed.log_probabilities(s) for _, w, s in self.at_nodes(sample))
        with np.errstate(invalid="ignore"):
            return reduce(np.logaddexp, parts)

    def predict(self, sample: Sample, which: str) -> Any:
        if which not in ("mean", "true"):
            return self._noted(super().predict(sample, which), sample)
        found = sum(w * self.fixed.predict(there, which) for _, w, there in self.at_nodes(sample))
        return self._noted(found, sample)

    def instances(self, sample: Sample) -> pd.DataFrame:
        """Return the table of instances, with the probabilities and means integrated."""
        table, layout = instances(self.fixed, self._centred(sample)), sample.grouping.layout
        for name in table.columns.intersection(["prob", "mean", "posterior"]):
            total = mass = np.zeros(len(table))
            for _, weight, there in self.at_nodes(sample):
                values = instances(self.fixed, there)[name].to_numpy()
                if name == "posterior" and np.isfinite(values).any():
                    # The bag's label also bears on its cluster's effect.
                    log_p = self.fixed.log_probabilities(there)
                    chances = np.exp(np.where(sample.labels == 1, log_p[1], log_p[0])) + 1e-200
                    weight = weight * sample.grouping.ungrouped(layout.expand(chances))
                total, mass = total + weight * values, mass + weight
            table[name] = total / mass
        return self._noted(table, sample)

    def _centred(self, sample: Sample) -> Sample:
        return self.shifted(sample, self._known(self.positions(sample), "total"))

    def estimates(self, sample: Sample, singly: bool = False, linear: bool = False) -> Array:
        """Return the true means, or the logits, of bags or instances: shape (n, J, 2 + n_params).

        After each comes its error from that of the known effect, then its gradient in `theta`.
        """
        classes, scale = self.spec.classes, self.parameters.scale
        count = len(classes.labels) if classes and not classes.binary and not linear else 1
        shape, positions = (count, 2 + len(scale)), self.positions(sample)
        positions = sample.grouping.layout.expand(positions) if singly else positions
        task, unknown = partial(_with_slopes, linear), self._unknown(positions)
        # The spread is the hypotenuse of the unknown levels' deviations.
        rates = unknown / np.maximum(np.abs(np.hypot.reduce(unknown)), 1e-300)
        places = [len(scale) - len(self.levels) + level.place for level in self.levels]
        total = np.zeros((positions.shape[1], *shape))
        for z, weight, there in (
            [(0, 1, self._centred(sample))] if linear else self.at_nodes(sample)
        ):
            found = self.fixed.per_bag(there, task, shape, singly, not linear)
            found[..., 2:] /= scale
            found[..., np.add(places, 2)] = z * found[..., [1]] * rates.T[:, None]
            total += weight * found
        total[..., 2:] += total[..., [1]] * self._known(positions, "slopes")[:, None]
        total[..., 1] *= self._own_errors(positions)[:, None]
        return total

    def variances(self, gradients: Array, own_errors: Any, df: float | None) -> tuple[Array, Any]:
        """Unless `df` is None, these allow for the number of clusters."""
        factor, freedom = (1.0, None) if df is None else self.error_parts.of_each(gradients)
        shared = factor * np.maximum(super().variances(gradients, 0.0, df)[0], 1e-300)
        with np.errstate(over="ignore"):
            freedom = None if freedom is None else freedom * (1 + own_errors**2 / shared) ** 2
        return shared + own_errors**2, freedom


@dataclass(frozen=True, eq=False, kw_only=True)
class CrossedPredictor(MixedPredictor):
    """`levels` are in the formula's order, and either may be known without the other.

    `cells` (2, n) are the pairs of clusters that the fit met, and `information` is that on their
    shifts. They give the posterior covariance of any pair.
    """

    cells: Array
    information: Array

    def positions(self, sample: Sample) -> Array:
        return self._looked_up(sample)

    def _known(self, positions: Array, name: str) -> Array:
        """Return the sum of a field over each bag's known clusters."""
        first, second = (
            np.insert(getattr(level, name), 0, 0, axis=0)[at + 1]
            for level, at in zip(self.levels, positions, strict=True)
        )
        return first + second

    def _own_errors(self, positions: Array) -> Array:
        variances = sum(
            np.append(level.sd, 0)[at] ** 2
            for level, at in zip(self.levels, positions, strict=True)
        )
        both, covariances = (positions >= 0).all(axis=0), np.zeros(positions.shape[1])
        if both.any():
            crossing, sds = Crossing(self.cells), self.values.unit
            precision = Precision(crossing, sds, self.information)
            covariances[both] = sds.prod() * precision.inverse_at(
                *crossing.pairs(positions[:, both])
            )
        return np.sqrt(np.maximum(variances + 2 * covariances, 0))


def _with_slopes(linear: bool, state: BlockState) -> Array:
    """Return each bag's means or logit, their slopes in a shift, and those in the values."""
    values, family = state.pooled.logits, state.family
    slopes = np.ones((1, *values.shape))
    if not linear:
        values, slopes = family.linked(values, state.extra)
        values, rates = family.unlinked(values, None)
        slopes = np.nan_to_num(rates[:, None] * slopes)
    shifts = slopes[:, 0] * state.layout.sum(state.pooled.slopes)
    gradients = np.stack([dense(state.combined(row)) for row in slopes], axis=1)
    return np.dstack([values.T, shifts.T, gradients])


def _check_like_the_fits(fitted: pd.Index, new: pd.Index, name: str) -> None:
    """Refuse ids that differ from the fit's in their type alone, and so would count as new."""

    def texts(ids: pd.Index) -> pd.Index:
        parts = ids.map(lambda one: one if isinstance(one, tuple) else (one,)).to_flat_index()
        return pd.Index([" ".join(str(p).removesuffix(".0") for p in one) for one in parts])

    unknown = new[fitted.get_indexer(new) < 0]
    if len(unknown) and (alike := texts(unknown).isin(texts(fitted))).any():
        twin = fitted[texts(fitted) == texts(unknown)[alike][0]]
        raise ValueError(
            f"The {name} hold {listing(unknown[alike][:1])} where the fit had {listing(twin[:1])}, "
            "so they would count as new clusters. Give the ids the fit's type, with astype()."
        )
