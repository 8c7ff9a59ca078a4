"""Who is in which test: the connected groups of people, and an order in which to take them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import permutations

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from milr_stats._support import Array

# Every ranking of the stages is tried up to this many, which makes 24 sorts.
_MOST_PERMUTED = 4


@dataclass(frozen=True, eq=False)
class Network:
    """People and their tests.

    Parameters
    ----------
    tests : ndarray of int, shape (n_stages, n_people)
        Each person's test at each stage, or −1. Tests are numbered from 0 across all stages, and
        each has a member.
    bags : ndarray of int, shape (n_people,), optional
        Groups that each stay in one unit, tested or not.
    """

    tests: Array
    bags: Array | None = None

    @property
    def n_people(self) -> int:
        return self.tests.shape[1]

    @cached_property
    def n_tests(self) -> int:
        return int(self.tests.max(initial=-1)) + 1

    @cached_property
    def members(self) -> sparse.csr_array:
        """Marks each test's people, shape (n_tests, n_people)."""
        stages, people = np.nonzero(self.tests >= 0)
        places = self.tests[stages, people], people
        return sparse.csr_array((np.ones(len(people)), places), (self.n_tests, self.n_people))

    @cached_property
    def shared(self) -> Array:
        """`tests` without those of one person, which need no memory."""
        sizes = np.append(np.diff(self.members.indptr), 0)
        return np.where(sizes[self.tests] > 1, self.tests, -1)

    @cached_property
    def _graph(self) -> sparse.csr_matrix:
        """People, then tests, each joined to its members."""
        return sparse.csr_matrix(sparse.bmat([[None, self.members.T], [self.members, None]]))

    @cached_property
    def units(self) -> Array:
        """Each person's connected group, numbered in order of appearance."""
        if self.bags is not None:
            return Network(np.vstack([self.tests, self.n_tests + self.bags])).units
        return csgraph.connected_components(self._graph, directed=False)[1][: self.n_people]

    @cached_property
    def unit_sizes(self) -> Array:
        return np.bincount(self.units)

    @cached_property
    def test_units(self) -> Array:
        return self.units[self.members.indices[self.members.indptr[:-1]]]

    def spans(self, order: Array) -> tuple[Array, Array]:
        """Return the places in `order` of each test's first and last member."""
        places = np.empty_like(order)
        places[order] = np.arange(len(order))
        places, starts = places[self.members.indices], self.members.indptr[:-1]
        return np.minimum.reduceat(places, starts), np.maximum.reduceat(places, starts)

    def open_tests(self, order: Array) -> Array:
        """Count the tests that are begun and unfinished after each person of `order`."""
        opened, closed = (np.bincount(ends, minlength=len(order)) for ends in self.spans(order))
        return np.cumsum(opened - closed)

    def _patterns(self, order: Array) -> Array:
        # The cap only keeps the count finite; far fewer are refused.
        return np.bincount(self.units[order], np.exp2(np.minimum(self.open_tests(order), 500)))

    @cached_property
    def order(self) -> Array:
        """The people unit by unit, each in the candidate order that keeps fewest tests open."""
        best = np.argsort(self.units, kind="stable")
        least, units = self._patterns(best), self.units[best]
        if (least < 2 * self.unit_sizes).all():
            return best
        for order in self._candidates():
            patterns = self._patterns(order)
            best, least = np.where((patterns < least)[units], order, best), np.fmin(patterns, least)
        return best

    @cached_property
    def patterns(self) -> Array:
        """For each unit, the most patterns of open tests that its recursion can meet in all."""
        return self._patterns(self.order)

    def _candidates(self) -> Iterator[Array]:
        """Yield orders that finish one stage's tests in turn, which suits plates and nested pools.

        Tests are ranked by Cuthill and McKee's search, so that neighbours follow each other
        whatever their ids. That search's own order of the people suits irregular layouts.
        """
        ranks = np.argsort(csgraph.reverse_cuthill_mckee(self._graph, symmetric_mode=True))
        yield np.lexsort((ranks[: self.n_people], self.units))
        keys = [np.append(ranks[self.n_people :], -1)[row] for row in self.shared if row.max() >= 0]
        keys.sort(key=lambda key: -len(np.unique(key)))
        rotations = (keys[at:] + keys[:at] for at in range(len(keys)))
        for ranking in permutations(keys) if len(keys) <= _MOST_PERMUTED else rotations:
            yield np.lexsort((*ranking, self.units))

    def contradicted(self, surely_positive: Array, surely_negative: Array) -> Array:
        """Mark the tests that must hold a positive person, though other tests clear them all."""
        suspects = self.members.T @ surely_negative.astype(float) == 0
        return surely_positive & (self.members @ suspects.astype(float) == 0)
