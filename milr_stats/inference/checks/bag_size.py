"""The score test of log bag size as a further covariate. With a clear signal it takes one pass."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy import linalg, sparse, stats

from milr_stats._support import Array
from milr_stats.fitting.covariance import Sandwich
from milr_stats.fitting.fit import Fit
from milr_stats.fitting.solvers.newton import LOOSE, newton
from milr_stats.fitting.solvers.objective import Constraint, Objective
from milr_stats.frames.bags.sample import Sample
from milr_stats.inference.tests.refit_like import refitted
from milr_stats.inference.widening.roughness import within_covariance
from milr_stats.likelihood.engine.blocks import Block, Blocks
from milr_stats.likelihood.engine.derivatives import Level
from milr_stats.likelihood.engine.likelihood import Likelihood
from milr_stats.likelihood.pooling import Aggregate

# Information below this is a direction in which the fit has run away, or else rounding.
_NO_INFORMATION = 1e-8
# On noise the search gains up to about three degrees of freedom a slope. Slopes may be noise unless
# their likelihood ratio is significant at this level even on four.
_DF_A_SLOPE, _PLAUSIBLE = 4, 0.01


def size_score(fit: Fit) -> tuple[float, int, float] | str:
    """Return the statistic, its degrees of freedom and its p-value, or why there is no test.

    A maximum that is only noise brings an effect of size with it, since larger bags have larger
    extremes, and the score there rejects about 14% of the time. So where the slopes may be noise,
    the score has to reject without them too. A fit that has `log_size` tests the rule that it left.
    """
    if obstacle := _obstacle(fit):
        return obstacle
    if fit.parameters.is_of_size.any():
        return size_score(refitted(fit, fit.setup.with_rule(Aggregate(), None)))
    if isinstance(statistic := _statistic(fit, fit.theta), str):
        return statistic
    if (flat := without_competition(fit)) is not None:
        other = _statistic(fit, flat)
        statistic = statistic if isinstance(other, str) else min(statistic, other)
    df = fit.parameters.n_logits
    if fit.mle.n_clusters is None:
        return statistic, df, float(stats.chi2.sf(statistic, df))
    return statistic, df, float(stats.f.sf(statistic / df, df, fit.df_resid_inference))


def without_competition(fit: Fit) -> Array | None:
    """Return the fit in which a bag's instances all have one predictor, if that is plausible."""
    if not fit.mle.rough:
        return None
    likelihood, parameters = fit.likelihood, fit.parameters
    spreads, directions = np.linalg.eigh(within_covariance(likelihood))
    rows = np.kron(np.eye(parameters.n_logits), directions.T[spreads > _NO_INFORMATION])
    if not len(rows):
        return None
    constraint = Constraint.of(np.pad(rows, ((0, 0), (0, len(parameters.extras)))), 0 * rows[:, 0])
    found = newton(Objective(likelihood, constraint=constraint), likelihood.null_start(), tol=LOOSE)
    gain = likelihood.evaluate(fit.theta, Level.VALUE).value - found.value
    return found.theta if stats.chi2.sf(2 * gain, _DF_A_SLOPE * len(rows)) > _PLAUSIBLE else None


def _statistic(fit: Fit, fitted: Array) -> float | str:
    """Return the score statistic at these values of the fit's parameters, under its covariance."""
    width, n_logits = len(fit.setup.spec.names), fit.parameters.n_logits
    ends = width * np.arange(1, n_logits + 1)
    theta, new = np.insert(fitted, ends, 0), np.insert(np.zeros(len(fitted), bool), ends, 1)
    larger = _with_log_size(fit)
    score, information = information_at(larger, theta)
    if not np.isfinite(information).all():
        return "the fit's information is not finite"

    efficient = efficient_rows(information, new)
    score, variance = efficient @ score, efficient @ information @ efficient.T
    if (own := np.diag(information)[new].max()) < _NO_INFORMATION:
        return "the fit leaves no variation for size to explain"
    if np.linalg.eigvalsh(variance)[0] < _NO_INFORMATION * max(own, 1):
        return "the model's terms already hold log bag size"
    if fit.mle.cov_type != "nonrobust":
        meat = Sandwich.of_fit(fit.setup, fit.mle).covariance(larger, theta, np.eye(len(theta)))[0]
        variance = efficient @ meat @ efficient.T
    return float(score @ linalg.pinvh(variance) @ score)


def information_at(likelihood: Likelihood, theta: Array) -> tuple[Array, Array]:
    """Return the score, and the expected information or else the observed."""
    exact = likelihood.unit.has_expected_information
    point = likelihood.evaluate(theta, Level.EXPECTED if exact else Level.OBSERVED)
    return point.score, point.expected if exact else point.observed


def efficient_rows(information: Array, new: Array) -> Array:
    """Return the map from the score U to U_z − I_zθ I_θθ⁻¹ U_θ, for the `new` parameters z.

    That is the efficient score of Neyman's C(α) test, so the others, θ, need not be the maximum.
    """
    rows = np.eye(len(new))[new]
    inverse = linalg.pinvh(information[np.ix_(~new, ~new)], atol=_NO_INFORMATION)
    rows[:, ~new] = -information[np.ix_(new, ~new)] @ inverse
    return rows


def _obstacle(fit: Fit) -> str | None:
    setup, data = fit.setup, fit.setup.data_summary
    if data.smallest_bag == data.largest_bag:
        return "all the bags have the same size"
    if setup.rows is None:
        return "it needs the training data, which were removed or not saved"
    if not fit.ending.converged and not fit.ending.unbounded:
        return "the fit did not converge"
    if setup.nobs <= len(fit.theta) + fit.parameters.n_logits:
        return "there are too few bags for a further term"
    if fit.mle.cov_type in ("cluster", "CR1", "CR3") and not isinstance(setup.rows, Sample):
        return "with clusters it needs a pandas frame, not Dask"
    return None


def _with_log_size(fit: Fit) -> Likelihood:
    """Return the likelihood with one more column, centred if a constant makes up for that."""
    likelihood, basis = fit.likelihood, fit.parameters.basis
    typical = likelihood.moments.mean_size if fit.setup.has_null_model else 1.0
    return replace(
        likelihood,
        blocks=_ChangedOnUse(likelihood.blocks, partial(_widened, typical)),
        basis=replace(basis, scale=np.append(basis.scale, 1), shift=np.append(basis.shift, 0)),
    )


def _widened(typical: float, block: Block) -> Block:
    design, layout = block.design(), block.layout
    column = layout.expand(np.log(layout.instances / typical))[:, None]
    if isinstance(design, np.ndarray):
        return replace(block, rows=np.hstack([design, column]), shift=None)
    return replace(block, rows=sparse.hstack([design, sparse.csr_array(column)], "csr"))


@dataclass(frozen=True)
class _ChangedOnUse:
    """Blocks that are changed one at a time, so that a large design is never copied whole."""

    blocks: Blocks
    change: Callable[[Block], Block]

    def sum(self, task: Callable[[Block], tuple[Any, ...]]) -> tuple[Any, ...]:
        return self.blocks.sum(partial(_in_turn, self.change, task))

    def map(self, task: Callable[[Block], Any]) -> list[Any]:
        return self.blocks.map(partial(_in_turn, self.change, task))

    def transform(self, task: Callable[[Block], Block], keep: bool = False) -> Blocks:
        return replace(self, change=partial(_in_turn, self.change, task))

    def thinned(self, stride: int, divisible: bool = True) -> Blocks:
        return replace(self, blocks=self.blocks.thinned(stride, divisible))


def _in_turn(first: Callable[[Block], Block], second: Callable[[Block], Any], block: Block) -> Any:
    return second(first(block))
