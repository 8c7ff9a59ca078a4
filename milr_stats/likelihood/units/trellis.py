"""Exact sums over the true states of people who are connected by tests.

Take a unit's people in turn. All that the past passes on is the *pattern* of open tests that have
a positive member so far. Each pattern has two *moves*, for a negative and a positive person, and a
move settles the truth of the person and of the tests that end there. So the likelihood is a sum
over paths. The patterns of many units lie side by side, so units of any shapes advance together.

If the true states were known, the log-likelihood would be a sum of `terms`, whose shape is
(2, n_people + n_tests): each person's log probability of being negative or positive, then the log
probability of each test's result if it is truly negative or positive.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from milr_stats._support import Array
from milr_stats.likelihood.units.network import Network

#: Patterns in one unit, at some 50 bytes each during a pass, and in all units, at 16 bytes. A plate
#: of 96 wells has 40,000 and one of 384 has 45 million.
MOST_PATTERNS, MOST_PATTERNS_IN_ALL = 2**26, 2**28
# Patterns in one sweep, and cells in one step of a batch: both keep a step in the cache.
_SWEEP_PATTERNS, _BATCH_CELLS = 2**20, 2**17
# Paths below 1e-308 are lost to plain products, which cannot matter to a sum above this.
_SMALLEST_SUM = 1e-280


class Step(NamedTuple):
    """One person of each unit. Both arrays are (2, n_patterns): if negative, and if positive.

    `successors` are places among the next step's patterns; one past those stands for the end.
    """

    moves: Array
    successors: Array


@dataclass(frozen=True, eq=False)
class Sweep:
    """The steps of some units. `settles` marks the flat terms of each move, by row."""

    units: Array
    steps: list[Step]
    settles: sparse.csr_array
    move_units: Array

    def backward(self, terms: Array) -> tuple[Array, list[Array]]:
        """Return the log-likelihoods, and each move's chance given its pattern and all results."""
        weights, ahead, chances = self.settles @ terms, np.zeros(0), []
        for moves, successors in reversed(self.steps):
            paths = weights.take(moves) + np.append(ahead, 0).take(successors)
            # Finite even for a pattern that a perfect assay rules out, whose moves get no chance.
            top = paths.max(axis=0, initial=-1e300)
            paths = np.exp(paths - top)
            total = paths[0] + paths[1]
            ahead = top + np.log(total)
            chances.append(paths / np.maximum(total, 1))
        return ahead, chances[::-1]

    def likelihoods(self, terms: Array) -> Array:
        """Return the likelihoods for each column of flat terms, in plain products."""
        weights, end = np.exp(self.settles @ terms), np.ones((1, terms.shape[1]))
        ahead = end[:0]
        for moves, successors in reversed(self.steps):
            paths = np.vstack([ahead, end]).take(successors, axis=0)
            paths *= weights.take(moves, axis=0)
            ahead = paths[0] + paths[1]
        return ahead

    def forward(self, chances: list[Array]) -> list[Array]:
        """Return the posterior probability that each move is made from each pattern."""
        here: Array = np.ones(len(self.units))
        flows = []
        for step, chance in zip(self.steps, chances, strict=True):
            flows.append(chance * here[: chance.shape[1]])
            here = np.bincount(step.successors.ravel(), flows[-1].ravel())
        return flows

    def states(self, flows: list[Array]) -> Array:
        """Return the posterior probability of each flat term that these units settle."""
        made = np.zeros(self.settles.shape[0])
        for step, flow in zip(self.steps, flows, strict=True):
            first, last = step.moves.min(), step.moves.max()
            made[first : last + 1] = np.bincount(step.moves.ravel() - first, flow.ravel())
        return made @ self.settles

    def covariance(
        self, chances: list[Array], flows: list[Array], values: Array, weights: Array
    ) -> Array:
        """Add, with weights, each unit's posterior covariance of the sum of its terms' `values`.

        Given the results, the path is a Markov chain. Let d be what a positive person adds to the
        expected sum, against a negative one, and r the chance of that. By the law of total variance
        the covariance is the sum over the steps of E[r (1 − r) d dᵀ].
        """
        gains, weights = self.settles @ values, weights[self.move_units]
        total, end = np.zeros((values.shape[1],) * 2), np.zeros((1, values.shape[1]))
        ahead, passes = end[:0], zip(self.steps, chances, flows, strict=True)
        for (moves, successors), chance, flow in reversed(list(passes)):
            sums = np.vstack([ahead, end]).take(successors, axis=0) + gains.take(moves, axis=0)
            gap = sums[1] - sums[0]
            total += (gap.T * (flow[0] * chance[1] * weights.take(moves[0]))) @ gap
            ahead = sums[0] + chance[1][:, None] * gap
        return total


@dataclass(frozen=True, eq=False)
class Trellis:
    """The recursion of every unit in a network."""

    network: Network
    sweeps: list[Sweep]

    @classmethod
    def of(cls, network: Network) -> Trellis:
        """Lay out the patterns. The caller has held `network.patterns` to the limits."""
        longest_first = np.argsort(-network.unit_sizes, kind="stable")
        batch = np.cumsum(network.patterns[longest_first]) // _SWEEP_PATTERNS
        batches, course = (
            np.split(longest_first, np.flatnonzero(np.diff(batch)) + 1),
            _Course(network),
        )
        return cls(network, [course.sweep(units) for units in batches])

    def loglikes(self, terms: Array) -> Array:
        """Return (n_units, n_sets) for terms of shape (2, n_people + n_tests, n_sets)."""
        terms = terms.reshape(-1, terms.shape[-1])
        out = np.empty((len(self.network.unit_sizes), terms.shape[1]))
        for sweep in self.sweeps:
            width = max(1, _BATCH_CELLS // max(step.moves.size for step in sweep.steps))
            parts = np.split(terms, range(width, terms.shape[1], width), axis=1)
            sums = np.hstack([sweep.likelihoods(part) for part in parts])
            with np.errstate(divide="ignore"):
                out[sweep.units] = np.log(sums)
                for column in np.flatnonzero((sums < _SMALLEST_SUM).any(axis=0)):
                    out[sweep.units, column] = sweep.backward(terms[:, column])[0]
        return out

    def posterior(
        self, terms: Array, values: Array | None = None, weights: Array | None = None
    ) -> Posterior:
        """Return the log-likelihoods and the chance of each true state, given all the results.

        With `values`, shape (2, n_people + n_tests, k), also return the posterior covariance of
        their sum over the true states, added over the units under `weights`.
        """
        loglikes, states = np.empty(len(self.network.unit_sizes)), np.zeros(terms.size)
        weights = np.ones_like(loglikes) if weights is None else weights
        covariances = []
        for sweep in self.sweeps:
            with np.errstate(divide="ignore"):
                loglikes[sweep.units], chances = sweep.backward(terms.ravel())
            flows = sweep.forward(chances)
            states += sweep.states(flows)
            if values is not None:
                flat = values.reshape(terms.size, -1)
                covariances.append(sweep.covariance(chances, flows, flat, weights))
        covariance = None if values is None else np.sum(covariances, axis=0)
        return Posterior(loglikes, states.reshape(terms.shape), covariance)


class Posterior(NamedTuple):
    """`states` has the shape of the terms: each person's and test's chance of each true state."""

    loglikes: Array
    states: Array
    covariance: Array | None


class _Course:
    """Where each test opens and closes, for the people in the network's order."""

    def __init__(self, network: Network) -> None:
        self.network, order = network, network.order
        first, last = (np.append(ends, -1) for ends in network.spans(order))
        self.tests, self.shared = network.tests[:, order], network.shared[:, order]
        self.opens = first[self.shared] == np.arange(len(order))
        self.ends = last[self.tests] == np.arange(len(order))
        self.closes = self.ends & (self.shared >= 0)
        # A negative person has a move for each truth of the tests that close: these are its digits.
        self.digits = np.cumsum(self.closes, axis=0) - self.closes
        self.positive_move = 1 << self.closes.sum(axis=0)
        self.starts = np.cumsum(network.unit_sizes) - network.unit_sizes

    def sweep(self, units: Array) -> Sweep:
        """Follow the patterns that can arise in these units, which come longest first."""
        sizes = self.network.unit_sizes[units]
        owners, patterns = np.arange(len(units)), np.zeros(len(units), dtype=np.int64)
        taken, bit_of_test = patterns.copy(), np.zeros(self.network.n_tests + 1, dtype=np.int64)
        steps, visited, n_moves = [], [], 0
        for turn in range(sizes[0]):
            places = self.starts[units[sizes > turn]] + turn
            bits = self._bits(places, taken[: len(places)], bit_of_test)
            closing = bits * self.closes[:, places]
            taken[: len(places)] &= ~closing.sum(axis=0)

            counts = self.positive_move[places] + 1
            first_move = n_moves + np.cumsum(counts) - counts
            moves = np.array([first_move, first_move + counts - 1])[:, owners]
            for stage in np.flatnonzero(closing.any(axis=1)):
                truth = patterns & closing[stage, owners] > 0
                moves[0] += truth << self.digits[stage, places][owners]

            after = np.array([patterns, patterns | bits.sum(axis=0)[owners]]) & taken[owners]
            keys, successors = np.unique((owners << 32 | after).ravel(), return_inverse=True)
            keys = keys[sizes[keys >> 32] > turn + 1]
            successors = np.minimum(successors.reshape(2, -1), len(keys))
            steps.append(Step(moves.astype(np.int32), successors.astype(np.int32)))
            visited.append(places)
            owners, patterns, n_moves = keys >> 32, keys & (2**32 - 1), n_moves + counts.sum()
        return Sweep(units, steps, *self._moves(np.concatenate(visited)))

    def _bits(self, places: Array, taken: Array, bit_of_test: Array) -> Array:
        """Return the bits of these people's tests, a new test taking its unit's lowest free."""
        for tests, opens in zip(self.shared[:, places], self.opens[:, places], strict=True):
            free = ~taken & (taken + 1)
            bit_of_test[tests[opens]] = free[opens]
            taken |= free * opens
        return bit_of_test[self.shared[:, places]]

    def _moves(self, places: Array) -> tuple[sparse.csr_array, Array]:
        """Return the terms that each move of these people settles, and its unit."""
        network, counts = self.network, self.positive_move[places] + 1
        code = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        places = np.repeat(places, counts)
        people, positive = network.order[places], code == self.positive_move[places]
        n_terms = network.n_people + network.n_tests
        stage, move = np.nonzero(self.ends[:, places])
        at = stage, places[move]
        truth = positive[move] | self.closes[at] & (code[move] >> self.digits[at] & 1 > 0)
        rows = np.concatenate([np.arange(len(code)), move])
        terms = [positive * n_terms + people, truth * n_terms + network.n_people + self.tests[at]]
        entries = np.ones(len(rows)), (rows, np.concatenate(terms))
        return sparse.csr_array(entries, (len(code), 2 * n_terms)), network.units[people]
