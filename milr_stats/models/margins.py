"""Average marginal effects on the bag probability."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from milr_stats._frames import plain
from milr_stats._support import MOST_CELLS, Array, check_level, listing
from milr_stats.bags.sample import Sample
from milr_stats.engine.likelihood import Likelihood
from milr_stats.engine.moments import Moments
from milr_stats.engine.products import dense
from milr_stats.formula.design import Design
from milr_stats.inference.averages import delta_errors, mean_probabilities
from milr_stats.prediction.predictor import Predictor
from milr_stats.report.tables import Content, Summary

# Central differences move a column by this share of its spread.
_STEP = 1e-5


class MarginalEffects:
    """Average effects on the bag probability, with delta-method errors.

    Attributes
    ----------
    margeff, margeff_se, tvalues, pvalues : Series or DataFrame
        By variable or level; with several classes, a column for each.
    """

    def __init__(self, effects: Any, errors: Any, response: str) -> None:
        self.margeff, self.margeff_se, self._response = effects, errors, response
        self.tvalues = effects / errors
        self.pvalues = 0 * effects + 2 * stats.norm.sf(np.abs(self.tvalues))

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return a row for each effect (and class), with intervals of level 1 − `alpha`."""
        check_level(alpha)
        reach = stats.norm.isf(alpha / 2) * self.margeff_se
        columns = {
            "dy/dx": self.margeff,
            "Std. Err.": self.margeff_se,
            "z": self.tvalues,
            "Pr(>|z|)": self.pvalues,
            "ci_lower": self.margeff - reach,
            "ci_upper": self.margeff + reach,
        }
        return pd.DataFrame({k: v if v.ndim == 1 else v.unstack() for k, v in columns.items()})

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return the intervals of `summary_frame`, in the columns 0 and 1."""
        return self.summary_frame(alpha).iloc[:, -2:].set_axis([0, 1], axis=1)

    def summary(self, alpha: float = 0.05) -> Summary:
        """Return the effects as a table for text, HTML, LaTeX or CSV."""
        names = ["dy/dx", "std err", "z", "P>|z|", f"[{alpha / 2:g}", f"{1 - alpha / 2:g}]"]
        frame = self.summary_frame(alpha).set_axis(names, axis=1)
        parts = {"": frame}
        if self.margeff.ndim == 2:
            parts = {f"{self._response}={label}": frame.loc[label] for label in self.margeff}
        tables = {heading: part.reset_index(drop=True) for heading, part in parts.items()}
        facts = {"Dep. Variable": self._response}, {"At": "overall"}
        return Summary(Content("Marginal Effects", *facts, [], list(self.margeff.index), tables))


class _Change(NamedTuple):
    """An effect: the difference between two designs, over `distance`."""

    name: str
    before: Array
    after: Array
    distance: float = 1.0


def marginal_effects(
    predictor: Predictor, sample: Sample, moments: Moments, dummy: bool
) -> MarginalEffects:
    spec, basis = predictor.spec, predictor.basis

    def mean(rows: Array) -> Array:
        blocks = predictor.blocks(replace(sample, exog=rows))
        likelihood = Likelihood.in_basis(blocks, predictor.rule, basis, moments)
        return mean_probabilities(likelihood, predictor.theta)

    if spec.design is None:
        changes = _of_columns(sample, spec.names, basis.scale, basis.intercept, dummy)
    else:
        changes = _of_variables(sample, spec.design, basis.scale, dummy)
    found = {c.name: (mean(c.after) - mean(c.before)) / c.distance for c in changes}
    if not found:
        raise ValueError("The model has no covariates, and so no marginal effects.")
    table, names = np.stack(list(found.values()), axis=1), pd.Index(list(found))
    parts = table[..., 0], delta_errors(table[..., 1:], predictor.cov)
    effects, errors = (predictor.labelled(part, names) for part in parts)
    return MarginalEffects(effects, errors, spec.response)


def _along(name: str, rows: Array, direction: Array, scale: Array) -> _Change:
    step = _STEP / max(np.abs(direction / scale).max(), 1e-300)
    return _Change(name, rows - step * direction, rows + step * direction, 2 * step)


def _of_columns(
    sample: Sample, names: list[str], scale: Array, intercept: int | None, dummy: bool
) -> Iterator[_Change]:
    if np.prod(sample.exog.shape) > MOST_CELLS / 10:
        raise ValueError(f"Marginal effects are limited to {MOST_CELLS // 10:,} cells of design.")
    rows = dense(sample.exog)
    for at, name in enumerate(names):
        column = np.arange(len(names)) == at
        if at == intercept:
            continue
        if dummy and np.isin(rows[:, at], (0, 1)).all():
            yield _Change(name, np.where(column, 0, rows), np.where(column, 1, rows))
        else:
            yield _along(name, rows, 1.0 * column, scale)


def _of_variables(sample: Sample, design: Design, scale: Array, dummy: bool) -> Iterator[_Change]:
    frame, factors = pd.DataFrame(sample.frame), design.factors
    if dependent := [f.code for f in factors if not f.rowwise and f.levels is None]:
        raise ValueError(
            f"{listing(dependent)} depends on all rows at once, so a shift has no clear effect. "
            "Use center() or standardize(), or make it a column of the data."
        )
    values = [design.values(factor, frame) for factor in factors]

    def matrix(changed: dict[int, Array]) -> Array:
        coded = [changed.get(at, value) for at, value in enumerate(values)]
        return design.assemble(coded, len(frame), sample.grouping.order)

    def with_column(name: Any, column: Array) -> Array:
        moved = frame.copy(deep=False)
        moved[name] = column
        users = [at for at, f in enumerate(factors) if name in f.columns and f.levels is None]
        return matrix({at: design.values(factors[at], moved) for at in users})

    seen = set()
    in_term_order = [at for term in design.terms for piece in term.pieces for at, _ in piece]
    for at in dict.fromkeys(in_term_order):
        factor = factors[at]
        if factor.levels is not None:
            reference = _reference_level(design, at)
            before = matrix({at: np.full(len(frame), reference)})
            for code, level in enumerate(factor.levels):
                if code != reference:
                    after = matrix({at: np.full(len(frame), code)})
                    yield _Change(f"{factor.code}[T.{level}]", before, after)
            continue
        for name in factor.columns:
            column = plain(frame[name]).to_numpy()
            if name in seen or column.dtype.kind not in "iuf":
                continue
            seen.add(name)
            if dummy and np.isin(column, (0, 1)).all():
                yield _Change(
                    str(name), with_column(name, 0 * column), with_column(name, 0 * column + 1)
                )
                continue
            # Within the observed range, outside which log() or bs() may not be defined.
            step = _STEP * column.std()
            step = np.minimum(step, 1e-3 * column) if column.min() > 0 else step
            low, high = (np.clip(column + s * step, column.min(), column.max()) for s in (-1, 1))
            run = sample.grouping.grouped(np.maximum(high - low, 1e-300))[:, None]
            slopes = (with_column(name, high) - with_column(name, low)) / run
            yield _along(str(name), sample.exog, slopes, scale)


def _reference_level(design: Design, position: int) -> int:
    """Return the level that treatment coding leaves out, or else the first."""
    for term in design.terms:
        for at, coding in term.pieces[0]:
            if at == position and coding is not None and not coding.any(axis=1).all():
                return int(coding.any(axis=1).argmin())
    return 0
