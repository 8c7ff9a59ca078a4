"""Predictions under random intercepts: a known cluster has its own effect, a new one any."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial, reduce
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from scipy.special import logit

from milr_stats._support import Array, check_choice, check_level, counted
from milr_stats.frames.bags.clusters import cluster_column, levels_of
from milr_stats.frames.bags.sample import Sample
from milr_stats.likelihood.engine.blocks import LocalBlocks
from milr_stats.likelihood.engine.derivatives import BlockState
from milr_stats.likelihood.engine.products import dense
from milr_stats.likelihood.families import Binomial, Exponential
from milr_stats.likelihood.units.effects import Effects
from milr_stats.likelihood.units.few_clusters import ErrorParts
from milr_stats.prediction.instances import instances
from milr_stats.prediction.intervals import Prediction, by_class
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
    strata: ErrorParts

    @cached_property
    def fixed(self) -> Predictor:
        """The predictor without any effects, which are passed to it as offsets."""
        return Predictor(**{field.name: getattr(self, field.name) for field in fields(Predictor)})

    @property
    def columns(self) -> list[str]:
        return [cluster_column(levels_of(self.spec)[level.place]).name for level in self.levels]

    def positions(self, sample: Sample) -> Array:
        """Return the place of each bag's cluster among each level's, or −1 for a new one."""
        found = np.full((len(self.levels), len(sample.labels)), -1)
        for row, level, name in zip(found, self.levels, self.columns, strict=True):
            if (ids := sample.columns.get(name)) is not None:
                row[:] = np.append(level.ids.get_indexer(ids.categories), -1)[ids.codes]
        homes = np.append(self.levels[-1].parent, -1)[found[-1]]
        if self.columns[0] in sample.columns:
            # A known id in another outer cluster is another cluster.
            found[-1, homes != found[0]] = -1
        else:
            found[0] = homes
        return found

    def _known(self, positions: Array, name: str) -> Array:
        """Return a field of each bag's innermost known cluster, or zero."""
        values = np.zeros((positions.shape[1], *getattr(self.levels[0], name).shape[1:]))
        for level, at in zip(self.levels, positions, strict=True):
            values[at >= 0] = getattr(level, name)[at[at >= 0]]
        return values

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
        words = [
            ", ".join(
                f"{'own' if depth < known else 'integrated over'} {name}"
                for depth, name in enumerate(names)
            )
            for known in range(len(names) + 1)
        ]
        return np.array(words, dtype=object)[(self.positions(sample) >= 0).sum(axis=0)]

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
        total[..., 1] *= self._known(positions, "total_sd")[:, None]
        return total

    def errors(self, gradients: Array, own: Any, use_t: bool) -> tuple[Array, Array]:
        """Return the errors and degrees of freedom of what also has independent `own` errors."""
        factor, df = self.strata.of_each(gradients) if use_t else (1.0, np.inf)
        shared = factor * np.maximum(((gradients @ self.cov) * gradients).sum(axis=-1), 1e-300)
        with np.errstate(over="ignore"):
            return np.sqrt(shared + own**2), df * (1 + own**2 / shared) ** 2

    def prediction(
        self, sample: Sample, which: str, draws: Any = None, df: float | None = None
    ) -> Prediction:
        """Predict with intervals, which allow for few clusters unless `df` is None."""
        classes, family, grouping = self.spec.classes, self.family, sample.grouping
        check_choice(
            "which", which, ("mean", "linear", "instance", *(("true",) if classes else ()))
        )
        linear, singly = which == "linear", which == "instance"
        found, words = self.estimates(sample, singly, linear), self.treatments(sample)
        if singly:
            found, words = grouping.ungrouped(found), words[grouping.codes]
        index = sample.index if singly else grouping.ids
        if classes and found.shape[1] > 1:
            found, words = found[:, classes.shown], words.repeat(found.shape[1])
            index = by_class(index, classes.index)
        centre, unlink = found[..., 0].ravel(), family.linear
        errors, freedom = self.errors(found[..., 2:], found[..., 1], df is not None)
        errors = errors.ravel()
        if not linear:
            # An integrated probability has no link of its own, so its interval is on the logit.
            scale: Any = family if isinstance(family, Exponential) else Binomial()
            if isinstance(family, Exponential):
                centre = family.glm.link(centre) / family.size_of_logit
            else:
                centre = logit(np.clip(centre, 1e-300, 1 - 1e-16))
            with np.errstate(invalid="ignore"):
                errors = errors / scale.unlinked(centre, None)[1]
            unlink = partial(scale.unlinked, outcome=self.outcome(sample, which))
        return MixedPrediction(centre, errors, index, unlink).described(freedom.ravel(), words)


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


class MixedPrediction(Prediction):
    """Predictions under random intercepts. `se` includes the error of a known cluster's effect.

    Attributes
    ----------
    random_effects : Series
        Whether each row has its cluster's own effect, or is integrated over a new one's.
    """

    def described(self, df: Array, words: Array) -> MixedPrediction:
        self._freedom, self.random_effects = df, pd.Series(words, self._index)
        return self

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return intervals of level 1 − `alpha`, in the columns 0 and 1."""
        check_level(alpha)
        spread = self._spread * stats.t.isf(alpha / 2, self._freedom) / stats.norm.isf(alpha / 2)
        return Prediction(self._centre, spread, self._index, self._unlink).conf_int(alpha)

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return ``predicted``, ``se``, ``ci_lower``, ``ci_upper`` and ``random_effects``."""
        return super().summary_frame(alpha).assign(random_effects=self.random_effects.to_numpy())
