"""What the bags' summaries are regressed on: the formula's terms and the outcome."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from milr_stats._compatibility import Unsupported
from milr_stats._support import Array
from milr_stats.fitting.covariance import Sandwich
from milr_stats.fitting.setup import Setup
from milr_stats.fitting.solvers.newton import newton
from milr_stats.fitting.solvers.objective import Objective
from milr_stats.fitting.survey import SurveyDesign
from milr_stats.frames.bags.layout import Layout
from milr_stats.inference.screening.ranks import normal_scores
from milr_stats.likelihood.engine.blocks import Block, LocalBlocks
from milr_stats.likelihood.engine.likelihood import Likelihood
from milr_stats.likelihood.families import Family
from milr_stats.likelihood.pooling import Geometric

#: Below this share of its length, what is left of a column is rounding.
ROUNDING = 1e-7
EXPLAINED = "the formula's terms explain the outcome in full"


class Untestable(ValueError):
    """These bags leave nothing for a feature to explain."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"screen() has nothing to test: {reason}. Use fewer terms, or more bags.")
        self.reason = reason


@dataclass(frozen=True, eq=False)
class Study:
    """What all groups of bags share. `survey` holds any clusters or strata."""

    setup: Setup
    survey: SurveyDesign | None
    robust: bool

    @classmethod
    def of(cls, setup: Setup, cov_type: str | None, cov_kwds: dict[str, Any] | None) -> Study:
        if not setup.has_null_model:
            raise Unsupported("screen() needs a model with an intercept. Add one.")
        groups: Any = (cov_kwds or {}).get("groups")
        listed = isinstance(groups, list | tuple) and 1 < len(groups) < setup.moments.n_bags
        if listed or isinstance(groups, pd.MultiIndex) or getattr(groups, "shape", ())[1:] > (1,):
            raise Unsupported(
                "screen() clusters by one column. Give the coarser one as groups, and put the "
                "other in the formula with C(), or join the two into one id."
            )
        survey = Sandwich.of(setup, cov_type, cov_kwds).design
        if survey is None and groups is not None:
            survey = SurveyDesign.of(setup, groups, None)
        return cls(setup, survey, cov_type != "nonrobust")


@dataclass(frozen=True, eq=False)
class BagDesign:
    """A row for each of some `bags`, which stands for `copies` of it, each with a sampling weight.

    Each row of `contrasts` combines the coefficients of the `outcome` columns. The `tested` ones
    decide the p-value, and the `reported` ones the effect; they differ only with several classes.
    """

    study: Study
    bags: Array
    terms: Array
    outcome: Array
    contrasts: Array
    tested: slice
    reported: slice
    copies: Array
    weights: Array

    @classmethod
    def of(cls, study: Study, bags: Array, block: Block) -> BagDesign:
        """`block` has the formula's row and the outcome of each of the bags."""
        spec, known = study.setup.spec, block.outcome
        copies = known.columns.get("freq_weights", np.ones(len(bags)))
        if copies.sum() < 3:
            raise Untestable("there are too few bags")
        columns = [block.rows, *(() if block.offset is None else block.offset)]
        if "strata" in known.columns:
            columns.append(pd.get_dummies(known.columns["strata"], dtype=float).to_numpy())
        terms = with_constant(np.column_stack(columns))
        contrasts, tested, reported = np.ones((1, 1)), slice(1), slice(1)
        if not spec.has_codes:
            outcome = _residuals(study.setup.family.under(Geometric()), block, terms)[:, None]
        elif len(classes := np.unique(known.labels)) < 2:
            raise Untestable("the outcome does not vary")
        elif spec.multinomial:
            members = 1.0 * (known.labels[:, None] == classes)
            outcome = members[:, 1:]
            if len(classes) > 2:
                contrasts = _of_classes(known.weights @ members)
                tested, reported = slice(len(classes)), slice(len(classes), None)
        else:
            outcome = 1.0 * known.labels[:, None]
        weights = known.weights / copies
        return cls(study, bags, terms, outcome, contrasts, tested, reported, copies, weights)

    def ranked(self) -> BagDesign:
        """Return the design with normal scores for a numeric outcome, so no few bags decide."""
        if self.study.setup.spec.has_codes:
            return self
        levels = np.exp(self.outcome.T / np.abs(self.outcome).max())
        return replace(self, outcome=normal_scores(levels, self.copies)[0].T)

    def adjusted_for(self, columns: Array) -> BagDesign:
        return replace(self, terms=with_constant(np.column_stack([self.terms, columns])))


def with_constant(columns: Array) -> Array:
    """Return a constant, and the columns that vary, measured from their first row."""
    shifted = columns - columns[0]
    varies = np.abs(shifted).max(axis=0) > 1e-12 * np.abs(columns).max(axis=0)
    return np.column_stack([np.ones(len(columns)), shifted[:, varies]])


def orthonormal(columns: Array, weights: Array, lengths: Array | None = None) -> Array:
    """Return a basis that is orthonormal under the weights. Rounding is judged by `lengths`."""
    columns = columns / (np.sqrt(weights @ columns**2) if lengths is None else lengths)
    _, values, vectors = np.linalg.svd(columns * np.sqrt(weights)[:, None], full_matrices=False)
    return columns @ (vectors[values > ROUNDING].T / values[values > ROUNDING])


def _of_classes(totals: Array) -> Array:
    """Contrast each class with all the others, and then each but the baseline with the baseline."""
    own = np.eye(len(totals))
    others = (1 - own) * totals
    return np.vstack([own - others / others.sum(axis=1, keepdims=True), own[1:]])[:, 1:]


def _residuals(family: Family, block: Block, terms: Array) -> Array:
    """Return the bags' scores in the model without features, in the units of the response.

    A weak effect shifts a feature in proportion to them. For Cox they are martingale residuals.
    """
    known = block.outcome
    weights = known.weights / known.weights.sum()
    whole = orthonormal(terms, weights)
    response = known.labels / known.columns.get("trials", 1)
    spread = np.abs(response - weights @ response).max()
    response = response - whole @ (weights * response @ whole)
    if family.takes_intercept and not np.abs(response).max() > ROUNDING * spread > 0:
        raise Untestable(EXPLAINED if spread else "the outcome does not vary")

    rows = with_constant(block.rows)[:, 1:]
    rows = orthonormal(rows - weights @ rows, weights) if rows.size else rows
    rows = np.hstack([np.ones((len(rows), int(family.takes_intercept))), rows])
    block = replace(block, rows=rows, layout=Layout(np.ones(len(rows), np.intp)))
    try:
        likelihood = Likelihood.of(LocalBlocks([block], 1), Geometric(), family, centre=False)
    except ValueError as error:
        raise Untestable("the outcome does not vary") from error
    theta = likelihood.null_start()
    if len(theta):
        theta = newton(Objective(likelihood), theta).theta
    (found,) = likelihood.per_unit(theta, lambda state: state.terms)  # type: ignore[attr-defined]
    scores = found.residual[0] - whole @ (weights * found.residual[0] @ whole)
    if family.takes_intercept:
        return scores * (weights * scores @ response) / (weights @ scores**2)
    if np.abs(scores).max() < np.sqrt(ROUNDING):
        raise Untestable(EXPLAINED)
    return scores
