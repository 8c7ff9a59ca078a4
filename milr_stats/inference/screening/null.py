"""The model without the features, on a row for each bag, and the plain score test against it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import linalg, stats

from milr_stats._support import Array
from milr_stats.fitting.dispersion import at_estimated_scale
from milr_stats.fitting.solvers.newton import newton
from milr_stats.fitting.solvers.objective import Objective
from milr_stats.fitting.survey import SurveyDesign
from milr_stats.frames.bags.layout import Layout
from milr_stats.likelihood.engine.blocks import Block, LocalBlocks
from milr_stats.likelihood.engine.derivatives import Level
from milr_stats.likelihood.engine.likelihood import Likelihood
from milr_stats.likelihood.families import Family
from milr_stats.likelihood.pooling import Geometric

#: Below this share of its size, what is left of a column or of its information is rounding.
FLAT = 1e-9
#: Coefficients that are tested at one time. The cost of each grows with their number.
BATCH = 128
# A bag with less information than this is explained in full, as by a batch that has no cases.
_EXPLAINED = 1e-7


class Untestable(ValueError):
    """These bags leave nothing for a feature to explain."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"screen() has nothing to test: {reason}. Use fewer terms, or more bags.")
        self.reason = reason


@dataclass(frozen=True, eq=False)
class Errors:
    """Robust errors. Unless the bags are `grouped`, the mean's test is χ² as in statsmodels."""

    design: SurveyDesign
    grouped: bool

    def variances(self, bags: Array, scores: Array) -> Array:
        """Take the scores of some bags (n, B, K) to the covariances of their totals (B, K, K)."""
        found = []
        for part in np.array_split(scores, -(-scores[0].size // BATCH), axis=1):
            padded = np.zeros((len(self.design.units), part[0].size))
            padded[bags] = part.reshape(len(bags), -1)
            meat = self.design.meat(padded).reshape(part.shape[1:] * 2)
            found.append(np.einsum("bcbd->bcd", meat))
        return np.concatenate(found)

    def df(self, bags: Array) -> float:
        """Return the units that hold these bags, less their strata."""
        units = np.unique(self.design.units[bags])
        return float(self.design.copies[units].sum() - len(np.unique(self.design.strata[units])))


@dataclass(frozen=True, eq=False)
class Null:
    """The fit to some `bags`, which are the rows of `block`. `log_size` is among its columns."""

    bags: Array
    block: Block
    log_size: Array
    likelihood: Likelihood
    theta: Array
    errors: Errors | None

    @classmethod
    def of(
        cls, means: Block, family: Family, errors: Errors | None, bags: Array, sizes: Array
    ) -> Null:
        """Fit some of the rows in `means`, with these bag sizes."""
        if len(bags) < 3:
            raise Untestable("there are too few bags")
        block, log_size = means.take(bags), np.log(sizes)
        columns = np.column_stack([block.rows, log_size])
        columns = orthonormal(columns - columns[0], np.full(len(bags), 1 / len(bags)))
        constant = np.ones((len(bags), int(family.takes_intercept)))
        block = replace(block, rows=np.hstack([constant, columns]), layout=Layout(0 * bags + 1))
        try:
            blocks = LocalBlocks([block], family.n_logits)
            likelihood = Likelihood.of(blocks, Geometric(), family, centre=False)
        except ValueError as error:
            raise Untestable("the outcome does not vary") from error
        theta = likelihood.null_start()
        if len(theta):
            theta = newton(Objective(likelihood), theta).theta
        fitted = at_estimated_scale(likelihood, theta, block.rows.shape[1])
        return cls(bags, block, log_size, fitted, theta, errors)

    @cached_property
    def terms(self) -> tuple[Array, Array]:
        """For one copy of each bag, its logits' score (n, K) and information (n, K, K)."""
        (terms,) = self.likelihood.per_unit(self.theta, lambda state: state.terms)  # type: ignore[attr-defined]
        count, weight = self.likelihood.n_logits, terms.weight.T
        information = weight[:, :, None] * np.eye(count)
        if count > 1:
            information -= weight[:, :, None] * weight[:, None]
        telling = np.einsum("icc->i", information) > _EXPLAINED
        return terms.residual[:count].T * telling[:, None], information * telling[:, None, None]

    @cached_property
    def directions(self) -> Array:
        """The combinations of logits (K, df) that can be tested: fewer, if a class is absent."""
        values, vectors = np.linalg.eigh(self.terms[1].sum(axis=0))
        return vectors[:, values > _EXPLAINED * len(self.bags)]

    def pvalues(self, columns: Array) -> Array:
        """Return the p-value of each row of `columns` as one more covariate; NaN if it is none.

        With z the new coefficients, the efficient score is U_z − I_zθ I_θθ⁻¹ U_θ. The information
        is the observed one, as in statsmodels.
        """
        count, n_logits, basis = len(columns), self.likelihood.n_logits, self.likelihood.basis
        larger = replace(
            self.likelihood,
            blocks=LocalBlocks(
                [replace(self.block, rows=np.hstack([self.block.rows, columns.T]))], n_logits
            ),
            basis=replace(
                basis,
                scale=np.append(basis.scale, np.ones(count)),
                shift=np.pad(basis.shift, (0, count)),
            ),
        )
        is_new = larger.parameters.each(np.arange(len(basis.scale) + count) >= len(basis.scale), 0)
        old, new = np.flatnonzero(is_new == 0), np.flatnonzero(is_new).reshape(n_logits, -1).T
        theta = np.zeros(larger.n_params)
        theta[old] = self.theta
        point = larger.evaluate(theta, Level.OBSERVED)
        cross = point.observed[:, old][new]
        shares = cross @ linalg.pinvh(point.observed[np.ix_(old, old)], atol=_EXPLAINED)
        own = point.observed[new[:, :, None], new[:, None]]
        score, variance = (
            point.score[new] - shares @ point.score[old],
            own - shares @ cross.swapaxes(1, 2),
        )
        is_new_term = np.einsum("bcc->b", variance) > FLAT * np.abs(np.einsum("bcc->b", own))
        if self.errors is not None:
            scores = larger.scores(theta)
            efficient = scores[:, new] - np.einsum("ij,bcj->ibc", scores[:, old], shares)
            variance = self.errors.variances(self.bags, efficient)
        turn = self.directions
        statistic, df = quadratic(score @ turn, turn.T @ variance @ turn), turn.shape[1]
        statistic[~is_new_term] = np.nan
        if self.errors is not None and self.errors.grouped:
            return stats.f.sf(statistic / df, df, self.errors.df(self.bags))
        return stats.chi2.sf(statistic, df)


def orthonormal(columns: Array, weights: Array) -> Array:
    """Return a basis of the centred columns that is orthonormal under the weights."""
    lengths = np.sqrt(weights @ columns**2)
    centred = (columns - weights @ columns / weights.sum()) / np.where(lengths > 0, lengths, 1)
    _, values, vectors = np.linalg.svd(centred * np.sqrt(weights)[:, None], full_matrices=False)
    return centred @ (vectors[values > 1e-7].T / values[values > 1e-7])


def quadratic(scores: Array, variances: Array) -> Array:
    """Return uᵀ V⁻¹ u for each of a stack; NaN where V is not positive definite."""
    if scores.shape[1] == 1:
        values, turned = variances[:, 0], scores
    else:
        values, vectors = np.linalg.eigh(variances)
        turned = np.einsum("bc,bcd->bd", scores, vectors)
    return (turned**2 / np.where(values > FLAT * np.abs(values[:, -1:]), values, np.nan)).sum(
        axis=1
    )
