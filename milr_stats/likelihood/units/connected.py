"""Groups of people who are connected by tests, as the units of a likelihood.

Were the true states known, the log-likelihood would be a sum of simple terms. Its score is then the
posterior mean of theirs, and the observed information is the posterior mean of theirs less the
posterior covariance of their score (Louis's identity). The trellis supplies those moments.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from scipy import linalg, sparse
from scipy.special import log_expit, logit

from milr_stats._support import Array
from milr_stats.likelihood.engine.blocks import Block
from milr_stats.likelihood.engine.derivatives import Level
from milr_stats.likelihood.engine.parameters import Values
from milr_stats.likelihood.engine.predictors import linear_predictors
from milr_stats.likelihood.engine.products import cross_product, dense
from milr_stats.likelihood.engine.unit import Unit
from milr_stats.likelihood.families.links import LINKS, Link
from milr_stats.likelihood.pooling import Rule
from milr_stats.likelihood.pooling.extra import Extra
from milr_stats.likelihood.units.network import Network
from milr_stats.likelihood.units.trellis import Trellis

# An assay that errs once in a million tests is as good as perfect.
_LOGIT_BOUND = 14.0
# Retests leave one peak unless they are few, so restarts are kept to this much work in all.
_RESTART_PATTERNS = 100_000
# Retests of positive pools leave a fifth or so of the doubt about people, and pools of five alone
# four fifths. Below this share, the likelihood is as smooth as that of a plain logit.
_DOUBT = 0.4
# Terms that are held at a time in a batch of values.
_CELLS = 1_000_000


class Readings:
    """Each test's result, and the accuracy of its assay.

    Both `known` and `estimated` are (2, n_tests): the specificity, which applies to a truly
    negative test, then the sensitivity. `estimated` holds a position among `names`, or −1.
    """

    def __init__(
        self, positive: Array, known: Array, estimated: Array, names: Sequence[str]
    ) -> None:
        self.positive, self.known, self.estimated, self.names = positive, known, estimated, names
        #: 1 where the result would be right, and −1 where it would be wrong.
        self.signs = np.where([~positive, positive], 1.0, -1.0)
        self._logits = logit(known)
        self._known_terms = log_expit(self.signs * self._logits)

    @property
    def extras(self) -> tuple[Extra, ...]:
        # A good assay, and in any case one that is better than chance.
        start = float(logit(max(0.95, 1 - np.nanmin(self.known, initial=1) / 2)))
        return tuple(Extra(n, "probability", (start,), bound=_LOGIT_BOUND) for n in self.names)

    def logits(self, extras: Array) -> Array:
        """Return the accuracies' logits (..., 2, n_tests), for values (..., E) of the estimated."""
        if not self.names:
            return np.broadcast_to(self._logits, (*extras.shape[:-1], *self.known.shape))
        return np.where(self.estimated < 0, self._logits, extras[..., self.estimated])

    def terms(self, extras: Array) -> Array:
        """Return the log probability of each result under each truth, shape (..., 2, n_tests)."""
        logits = self.logits(extras)
        if not self.names:
            return np.broadcast_to(self._known_terms, logits.shape)
        # An assay worse than chance would mirror the model, with health and disease exchanged.
        useful = logits.sum(axis=-2, keepdims=True) > 0
        return np.where(useful, log_expit(self.signs * logits), -np.inf)

    def derivatives(self, extras: Array) -> Array:
        """Return the terms' first and second derivatives in the extras, (2, 2, n_tests, E)."""
        wrong = np.exp(log_expit(-self.signs * self.logits(extras)))
        own = self.estimated[..., None] == np.arange(len(self.names))
        return np.array([self.signs * wrong, -wrong * (1 - wrong)])[..., None] * own


def _people_terms(link: Link, logits: Array, counts: Array | None) -> Array:
    """Return log P(a row is negative) and log P(it is positive), on a new last axis but one."""
    clean, positive = link.log_sf(logits), link.log_cdf(logits)
    if counts is not None:
        # Below exp(−600) the chance of any among k is k times that of one.
        clean = clean * counts
        positive = np.where(positive < -600, positive + np.log(counts), np.log(-np.expm1(clean)))
    return np.stack([clean, positive], axis=-2)


def _people_derivatives(link: Link, logits: Array, counts: Array | None, terms: Array) -> Array:
    """Return the first and second derivatives of the terms a and b, shape (2, 2, n_rows).

    With the hazard h = F′/(1 − F): a′ = −k h and b′ = k h exp(a − b), and (log h)′ = F″/F′ + h.
    """
    log_hazard = link.log_pdf(logits) - link.log_sf(logits)
    growth = link.rate(logits) + np.exp(log_hazard)
    log_total = log_hazard if counts is None else log_hazard + np.log(counts)
    down, up = -np.exp(log_total), np.exp(log_total + terms[0] - terms[1])
    return np.array([[down, up], [down * growth, up * (growth + down - up)]])


class ConnectedTests(Unit):
    """People are the sample's rows, and are independently positive. `labels` are its bags'."""

    noun: ClassVar[str] = "unit"
    has_expected_information: ClassVar[bool] = False

    def __init__(self, network: Network, readings: Readings, labels: Array, bounds: Array) -> None:
        self.network, self.readings, self.trellis = network, readings, Trellis.of(network)
        self.codes, self.extras, self._labels = network.units[bounds[:-1]], readings.extras, labels
        self.most_restarts = int(_RESTART_PATTERNS // network.patterns.sum())
        self.passes = 2 * network.patterns.sum() / network.n_people

    def count(self, weights: Array) -> float:
        return float(self.weights(weights).sum())

    def state(self, block: Block, rule: Rule, family: Any, values: Values) -> ConnectedState:
        return ConnectedState(self, block, LINKS[family.link], values)

    def reveals_instances(self, state: ConnectedState) -> bool:
        return state.doubt_left() < _DOUBT

    def totals_at(self, block: Block, rule: Rule, family: Any, values: Values) -> Array:
        design, weights, totals = block.design(), self.weights_in(block), []
        step = max(1, _CELLS // (self.network.n_people + self.network.n_tests))
        for first in range(0, len(values.unit), step):
            some = slice(first, first + step)
            logits = linear_predictors(block, design, values.coefficients[some, 0])
            people = _people_terms(LINKS[family.link], logits, block.layout.counts)
            terms = np.concatenate([people, self.readings.terms(values.unit[some])], axis=-1)
            loglikes = self.trellis.loglikes(np.moveaxis(terms, 0, -1))
            totals.append(weights[weights > 0] @ loglikes[weights > 0])
        return np.concatenate(totals)

    def weights_in(self, block: Block) -> Array:
        """Return each unit's weight, and make sure that the block is the one it was built for."""
        outcome = block.outcome
        if not np.array_equal(outcome.labels, self._labels):
            raise NotImplementedError(
                "A refit to other results is not available with stages: which tests are run "
                "depends on the earlier results, by a protocol that the data do not state."
            )
        weights = self.weights(outcome.weights)
        if (outcome.weights != weights[self.codes]).any():
            raise ValueError("Pools that tests connect must share their weight, fold and cluster.")
        return weights


class ConnectedState:
    """The units at given values: the coefficients, then the logits of the estimated assay."""

    def __init__(self, unit: ConnectedTests, block: Block, link: Link, values: Values) -> None:
        self._unit, self._link, self._extras = unit, link, values.unit
        self._design, self._counts = block.design(), block.layout.counts
        self._weights = unit.weights_in(block)
        self._logits = linear_predictors(block, self._design, values.coefficients)[0]
        self._people = _people_terms(link, self._logits, self._counts)
        self._terms = np.hstack([self._people, unit.readings.terms(values.unit)])

    def unit_weights(self) -> Array:
        return self._weights

    def loglikes(self) -> Array:
        return self._unit.trellis.loglikes(self._terms[..., None])[:, 0]

    def loglike(self) -> float:
        live = self._weights > 0
        return float(self._weights[live] @ self.loglikes()[live])

    def posteriors(self) -> Array:
        """Return the chance that an instance of each row is positive, given all the tests.

        It is NaN throughout a unit in which a row's predictor is.
        """
        rows = self._unit.trellis.posterior(self._terms).states[1, : len(self._logits)]
        return np.minimum(rows * np.exp(self._link.log_cdf(self._logits) - self._people[1]), 1)

    def doubt_left(self) -> float:
        """Return the share of the variance of the rows' true states that the tests leave."""
        states = self._unit.trellis.posterior(self._terms).states[:, : len(self._logits)]
        weights = self._weights[self._unit.network.units]
        return float(weights @ states.prod(axis=0) / (weights @ np.exp(self._people.sum(axis=0))))

    def _derivatives(self) -> tuple[Array, Array]:
        people = _people_derivatives(self._link, self._logits, self._counts, self._people)
        return people, self._unit.readings.derivatives(self._extras)

    def _means(self, states: Array, people: Array, tests: Array) -> tuple[Array, Array]:
        """Average derivatives over the true states, for each person and for each test."""
        of_people, of_tests = np.split(states, [len(self._logits)], axis=1)
        return (of_people * people).sum(axis=1), (of_tests[..., None] * tests).sum(axis=1)

    def scores(self) -> Array:
        network, states = self._unit.network, self._unit.trellis.posterior(self._terms).states
        (people, _), (tests, _) = self._means(states, *self._derivatives())
        n_units = len(self._weights)
        in_design = dense(_sums(network.units, people, n_units) @ self._design)
        return np.hstack(
            [in_design, _sums(network.test_units, np.ones(len(tests)), n_units) @ tests]
        )

    def totals(self, level: Level) -> tuple[Any, ...]:
        weights, network, live = self._weights, self._unit.network, self._weights > 0
        if level == Level.VALUE:
            return self.loglike(), None, None, None
        people, tests = self._derivatives()
        gradients = None if level == Level.SCORE else self._gradients(people[0], tests[0])
        found = self._unit.trellis.posterior(self._terms, gradients, weights)
        people, tests = self._means(found.states, people, tests)
        people, tests = people * weights[network.units], weights[network.test_units] @ tests
        value = weights[live] @ found.loglikes[live]
        score = np.append(people[0] @ self._design, tests[0])
        if found.covariance is None:
            return value, score, None, None
        complete = linalg.block_diag(cross_product(self._design, -people[1]), np.diag(-tests[1]))
        observed = complete - found.covariance
        return value, score, _made_positive(observed), observed if level == Level.OBSERVED else None

    def _gradients(self, people: Array, tests: Array) -> Array:
        """Return the gradient of each term, shape (2, n_people + n_tests, n_params)."""
        n_people, width = self._design.shape
        gradients = np.zeros((*self._terms.shape, width + len(self._extras)))
        gradients[:, :n_people, :width] = people[..., None] * dense(self._design)
        gradients[:, n_people:, width:] = tests
        return gradients


def _sums(units: Array, factors: Array, n_units: int) -> sparse.csr_array:
    return sparse.csr_array((factors, (units, np.arange(len(units)))), (n_units, len(units)))


def _made_positive(information: Array) -> Array:
    """Turn over the directions that curve upwards, as they may far from a maximum."""
    if not np.isfinite(information).all():
        return information
    size = np.sqrt(np.abs(np.diag(information)) + np.finfo(float).tiny ** 0.5)
    values, vectors = np.linalg.eigh(information / size / size[:, None])
    vectors *= size[:, None]
    return information if values[0] >= 0 else (vectors * np.abs(values)) @ vectors.T
