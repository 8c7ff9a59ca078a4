"""Where no rule was named: keep ``Aggregate(p=5)``, or move to the general model.

Four tests are made at the fit under that rule, each at the level `LEVEL`: score tests of log size
and of a smaller p, the likelihood ratio of the bags' means, and a test of whether the covariates
predict log size. Each must reject under robust errors too, so that overdispersion or clustering
alone changes no rule.
"""

from __future__ import annotations

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import linalg, stats

from milr_stats._support import Array
from milr_stats.fitting.choice import RuleChoice
from milr_stats.fitting.covariance import Sandwich, score_products
from milr_stats.fitting.fit import Fit
from milr_stats.fitting.setup import Setup
from milr_stats.fitting.solvers.maximum import Search
from milr_stats.fitting.solvers.newton import Estimate
from milr_stats.frames.bags.clusters import cluster_column, levels_of
from milr_stats.frames.bags.sample import Sample
from milr_stats.frames.formula.expressions import BAG_SIZE
from milr_stats.inference.checks.bag_size import efficient_rows, information_at, without_competition
from milr_stats.inference.checks.means import fit_means, lead_is_clear
from milr_stats.inference.checks.size_tie import tie_pvalue
from milr_stats.inference.tests.refit import BEATEN
from milr_stats.likelihood.engine.blocks import LocalBlocks
from milr_stats.likelihood.engine.derivatives import BlockState, Level
from milr_stats.likelihood.engine.likelihood import Likelihood
from milr_stats.likelihood.engine.threads import serial_blas
from milr_stats.likelihood.pooling import Aggregate, Geometric, Rule
from milr_stats.likelihood.pooling.sized import SizedAggregate

Estimator = Callable[[Setup, Search], Fit]

LEVEL = 0.001
# Large data are screened on a subsample of at least so many rows, bags, and bags for a parameter.
# A tie to size that it misses is a correlation under about 0.1, too weak to bias a slope visibly.
_SAMPLE_ROWS, _SAMPLE_BAGS, _BAGS_A_PARAMETER = 10_000, 1000, 20
_SCREENING_LEVEL, _CONFIRMING_LEVEL = 0.01, 0.05
# A parameter is identified if it has this much information, and keeps this share beside the others.
_LEAST_INFORMATION, _LEAST_SHARE = 1e-10, 1e-7


def fit_under_chosen_rule(
    estimate: Estimator, setup: Setup, search: Search, sandwich: Sandwich
) -> Fit:
    """Fit a model by `estimate`; if its rule is open to choice and does not suit, a general one."""
    afresh = replace(search, rng=deepcopy(search.rng), start=None)
    fit = estimate(setup, search)
    # A fit that was cut short says nothing against its rule.
    cut_short = search.method != "newton" or search.maxiter is not None
    if not setup.rule_is_open or (cut_short and not (fit.ending.converged or fit.ending.unbounded)):
        return fit
    evidence = Evidence(fit, sandwich)
    with serial_blas():
        if not (reasons := evidence.reasons()) or (rule := evidence.general_rule()) is None:
            return fit
    setup = setup.with_rule(rule, RuleChoice(reasons))
    general = _near_the_means(estimate, setup, afresh) if evidence.means_are_better else None
    general = general or estimate(setup, afresh)
    # The general model holds both of these, so its maximum is no lower.
    nested = [evidence.embedded(setup.likelihood, of_means) for of_means in (False, True)]
    values = [general.objective.evaluate(t, Level.VALUE).value for t in (general.theta, *nested)]
    if (best := int(np.nanargmax([values[0] + BEATEN, *values[1:]]))) > 0:
        general = estimate(setup, replace(afresh, start=nested[best - 1]))
    return general


def _near_the_means(estimate: Estimator, setup: Setup, search: Search) -> Fit | None:
    """Fit without restarts, if the climbs from the mean and from both extremes all end at |p| < 1.

    The likelihood is nearly concave there, and restarts would take most of the time.
    """
    if search.n_starts is not None or (at := setup.parameters.position("p")) is None:
        return None
    fit = estimate(setup, replace(search, n_starts=1))
    alone = fit.ending.converged and not fit.ending.rivals
    return fit.with_details(n_starts=None) if alone and abs(np.sinh(fit.theta[at])) < 1 else None


@dataclass(frozen=True, eq=False)
class _Scores:
    """The general model's score and information at a point where its rule is the default."""

    likelihood: Likelihood
    theta: Array
    score: Array
    information: Array

    @classmethod
    def at(cls, likelihood: Likelihood, theta: Array) -> _Scores:
        score, information = information_at(likelihood, theta)
        return cls(likelihood, theta, score, np.nan_to_num(information, posinf=0, neginf=0))

    @property
    def of_p(self) -> Array:
        return self.likelihood.parameters.is_of_rule

    @property
    def of_size(self) -> Array:
        return self.likelihood.parameters.is_of_size

    def efficient(self, tested: Array, held: Array) -> Array | None:
        """Return the rows that give efficient scores; None if the data cannot tell `tested`."""
        free = np.flatnonzero(~held)
        rows = np.zeros((tested.sum(), len(tested)))
        rows[:, free] = efficient_rows(self.information[np.ix_(free, free)], tested[free])
        own = np.abs(np.diag(self.information)[tested]).max()
        left = np.abs(linalg.eigvalsh(rows @ self.information @ rows.T)).min()
        return rows if own > _LEAST_INFORMATION and left > _LEAST_SHARE * own else None


@dataclass(frozen=True, eq=False)
class Evidence:
    """What a fit under ``Aggregate(p=5)`` says against that rule. Each part is found on demand."""

    fit: Fit
    sandwich: Sandwich

    def reasons(self) -> tuple[str, ...]:
        """Return a clause for each test that rejects."""
        moments = self.fit.setup.moments
        if moments.n_instances == moments.n_bags or self._spare_bags < 1:
            return ()
        tests = {
            "the bags' means fit better than Aggregate(p=5)": self.means_are_better,
            "a smaller p than 5 fits better": not self.means_are_better and self._p_is_smaller(),
            "bag size acts otherwise than Aggregate(p=5) assumes": self._size_acts_otherwise(),
            "bag size is tied to the covariates": self._size_is_tied(),
        }
        return tuple(reason for reason, rejects in tests.items() if rejects)

    def general_rule(self) -> Rule | None:
        """Return the general model's rule, less what the data cannot identify; None if all."""
        scores = self._scores
        sized = scores.efficient(scores.of_size, scores.of_p) is not None
        p: float | str = 5
        if scores.efficient(scores.of_p, scores.of_size & (not sized)) is not None:
            # Firth's penalty is not defined for p, which is then the better of its two values.
            p = "estimate" if not self.fit.mle.firth else 0 if self.means_are_better else 5
        if sized:
            return SizedAggregate(p)
        return None if p == 5 else Aggregate(p) if p else Geometric()

    def embedded(self, general: Likelihood, of_means: bool = False) -> Array:
        """Return the fit, or that of the means, as a `theta` of the `general` model."""
        theta = self._means[1].theta if of_means else self.fit.theta
        return _with_rule(general, theta, 0 if of_means else 5)

    @property
    def _spare_bags(self) -> float:
        return self.fit.setup.nobs - len(self.fit.theta) - self.fit.parameters.n_logits - 1

    @property
    def _sizes_vary(self) -> bool:
        return self.fit.setup.data_summary.smallest_bag < self.fit.setup.data_summary.largest_bag

    @property
    def _is_mixed(self) -> bool:
        return "mixed" in self.fit.traits

    @cached_property
    def _stride(self) -> int:
        """One bag in so many is screened. Below two, all are tested at once."""
        moments = self.fit.setup.moments
        bags = max(_SAMPLE_BAGS, _BAGS_A_PARAMETER * len(self.fit.theta))
        return 1 if self._is_mixed else min(moments.n_rows // _SAMPLE_ROWS, moments.n_bags // bags)

    @cached_property
    def _sample(self) -> Likelihood:
        """The bags that are screened, each with its cluster."""
        setup, likelihood, clusters = self.fit.setup, self.fit.likelihood, self.sandwich.clusters
        if self._is_mixed:
            columns = setup.sample("A fit").columns
            levels = [columns[cluster_column(level).name].codes for level in levels_of(setup.spec)]
            clusters = max(levels, key=np.max)
        if clusters is not None:
            likelihood = likelihood.with_outcome(cluster=clusters)
        if self._stride < 2:
            return likelihood
        blocks = likelihood.blocks.thinned(self._stride, likelihood.is_divisible).map(replace)
        return replace(likelihood, blocks=LocalBlocks(blocks, likelihood.n_logits))

    def _scores_at(self, likelihood: Likelihood, theta: Array) -> _Scores:
        general = replace(likelihood, rule=self.fit.setup.adapted(SizedAggregate("estimate")))
        return _Scores.at(general, _with_rule(general, theta, 5))

    @cached_property
    def _scores(self) -> _Scores:
        return self._scores_at(self.fit.likelihood, self.fit.theta)

    @cached_property
    def _sample_scores(self) -> _Scores:
        return self._scores_at(self._sample, self.fit.theta)

    @cached_property
    def _if_noise(self) -> Array | None:
        """The fit without slopes that vary within bags, unless those are clearly needed."""
        return without_competition(self.fit)

    @cached_property
    def _means(self) -> tuple[Likelihood, Estimate]:
        return fit_means(self.fit.likelihood)

    @cached_property
    def _overdispersion(self) -> float:
        """How much the bags vary beyond their model, given the effects of a mixed one."""
        fit = self.fit
        terms = fit.predictor.per_bag(fit.setup.sample("A fit"), _squares_and_variances, (2,))
        squares, variances = np.nansum(terms, axis=0)
        return max(float(squares / variances), 1.0)

    @cached_property
    def means_are_better(self) -> bool:
        """The general model fits at least as well as the means, so this bounds its ratio test."""
        fit, likelihood = self.fit, self.fit.likelihood
        if self._stride > 1:
            own = self._sample.evaluate(fit.theta, Level.VALUE).value
            if fit_means(self._sample)[1].value < own:
                return False
        means, found = self._means
        own = likelihood.evaluate(fit.theta, Level.VALUE).value
        ratio = 2 * (likelihood.profiled(found.value) - likelihood.profiled(own))
        critical = stats.chi2.isf(LEVEL, 1 + self._sizes_vary * likelihood.n_logits)
        if not ratio > critical:
            return False
        if self._is_mixed:
            return bool(ratio > critical * self._overdispersion)
        differences = means.loglikes(found.theta) - likelihood.loglikes(fit.theta)
        weights = np.concatenate(likelihood.blocks.map(lambda block: block.outcome.weights))
        return lead_is_clear(differences, weights, self.sandwich, fit.df_resid_inference)

    def _p_is_smaller(self) -> bool:
        """A larger p is not looked for: p = 5 is close enough to the maximum for its intervals."""
        if self._stride > 1:
            some = self._sample_scores
            rows = some.efficient(some.of_p, some.of_size)
            if rows is None or not _rejects_downwards(some, rows, _SCREENING_LEVEL):
                return False
        scores = self._scores
        rows = scores.efficient(scores.of_p, scores.of_size)
        return (
            rows is not None
            and _rejects_downwards(scores, rows, LEVEL)
            and self._robust_pvalue(scores, rows) < 2 * LEVEL
            # Without slopes p has no meaning, and its score no known distribution.
            and self._if_noise is None
        )

    def _size_acts_otherwise(self) -> bool:
        """Slopes that are noise bend to imitate size, and so hide much of its effect.

        Where they may be noise the test is therefore made without them, and has only to be
        confirmed with them.
        """
        if not self._sizes_vary or (self._stride > 1 and not self._size_is_suspect()):
            return False
        if not self._size_rejects(self._scores, _CONFIRMING_LEVEL):
            return False
        noise = self._if_noise
        scores = self._scores if noise is None else self._scores_at(self.fit.likelihood, noise)
        return self._size_rejects(scores, LEVEL)

    def _size_is_suspect(self) -> bool:
        """Screen by the score of all the bags, which is cheap, and the subsample's variance."""
        some = self._sample_scores
        if (rows := some.efficient(some.of_size, some.of_p)) is None:
            return False
        (score,) = self.fit.likelihood.sum(self.fit.theta, _size_score)
        score = score / some.likelihood.scale[some.of_size]
        return _pvalue(score, self._stride * rows @ some.information @ rows.T) < _SCREENING_LEVEL

    def _size_rejects(self, scores: _Scores, level: float) -> bool:
        rows = scores.efficient(scores.of_size, scores.of_p)
        return (
            rows is not None
            and _pvalue(rows @ scores.score, rows @ scores.information @ rows.T) < level
            and self._robust_pvalue(scores, rows) < level
        )

    def _size_is_tied(self) -> bool:
        """A formula with bag size among its terms is tied to it by intent."""
        setup = self.fit.setup
        if not self._sizes_vary or any(BAG_SIZE in str(name) for name in setup.spec.names):
            return False
        if not tie_pvalue(self._sample, setup.is_survey) < LEVEL:
            return False
        return self._scores.efficient(self._scores.of_size, self._scores.of_p) is not None

    def _robust_pvalue(self, scores: _Scores, rows: Array) -> float:
        setup, sandwich = self.fit.setup, self.sandwich
        likelihood, theta = scores.likelihood, scores.theta
        if self._is_mixed:
            variance = self._overdispersion * rows @ scores.information @ rows.T
        elif isinstance(setup.rows, Sample):
            variance = sandwich.spread(likelihood.scores(theta) @ rows.T)
        elif sandwich.groups is None:
            variance = rows @ score_products(likelihood, theta, setup.is_survey) @ rows.T
        else:
            variance = rows @ sandwich.covariance(likelihood, theta, np.eye(len(theta)))[0] @ rows.T
        return _pvalue(rows @ scores.score, variance, self.fit.df_resid_inference)


def _with_rule(general: Likelihood, theta: Array, p: float) -> Array:
    """Insert the rule's parameters that give ``Aggregate(p)``, or at zero the means."""
    parameters = general.parameters
    own = parameters.is_of_rule | parameters.is_of_size
    of_size = 1 / p / getattr(general.rule, "logit_size", 1.0) if p else 0.0
    whole = np.where(parameters.is_of_size, of_size * parameters.scale, np.arcsinh(p))
    whole[~own] = theta
    return whole


def _pvalue(score: Array, variance: Array, df: float | None = None) -> float:
    """Refer a score to χ², or to F with these degrees of freedom in its variance."""
    statistic, count = score @ linalg.pinvh(variance) @ score, len(score)
    return float(
        stats.chi2.sf(statistic, count) if df is None else stats.f.sf(statistic / count, count, df)
    )


def _rejects_downwards(scores: _Scores, rows: Array, level: float) -> bool:
    score = rows @ scores.score
    return score.item() < 0 and _pvalue(score, rows @ scores.information @ rows.T) < 2 * level


def _size_score(state: BlockState) -> tuple[Array]:
    residuals = state.terms.residual[: state.n_logits] * state.outcome.weights
    return (residuals @ np.log(state.layout.instances),)


def _squares_and_variances(state: BlockState) -> Array:
    terms = state.terms
    return (np.array([terms.residual[0] ** 2, terms.weight[0]]) * state.outcome.weights).T
