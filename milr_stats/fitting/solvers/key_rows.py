"""The few rows of each bag that carry most of its slope, as a likelihood of their own."""

from __future__ import annotations

from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from milr_stats._support import Array
from milr_stats.frames.bags.layout import Layout
from milr_stats.likelihood.engine.blocks import Block, LocalBlocks
from milr_stats.likelihood.engine.derivatives import Level
from milr_stats.likelihood.engine.likelihood import Likelihood, Point

#: One row in this many is kept. Under Aggregate(5), they hold 99% of a fitted slide's slope.
STRIDE = 16
# Fewer are kept where they would take more bytes than this.
_MOST_BYTES = 200_000_000
# Bags up to this size are kept whole.
_SMALL_BAG = 8


class FullPass(NamedTuple):
    """One pass over all rows at `theta`: the `point`, and by block what rows and bags count for.

    `shares` are the rows' shares of their bag's slope, and `pulls` the sizes of the bags' scores.
    """

    theta: Array
    point: Point
    shares: list[Array]
    pulls: list[Array]

    @classmethod
    def at(cls, likelihood: Likelihood, theta: Array) -> FullPass:
        totals, shares, pulls = zip(*likelihood.per_unit(theta, _of_block), strict=True)
        value, score = (sum(part[at] for part in totals) for at in (0, 1))
        return cls(theta, likelihood.point(theta, value, score), list(shares), list(pulls))


def _of_block(state: Any) -> tuple[Any, Array, Array]:
    layout = state.layout
    slopes = np.abs(state.pooled.slopes).reshape(-1, layout.n_rows).sum(axis=0)
    shares = slopes / layout.expand(layout.sum(slopes) + 1e-300)
    pulls = np.abs(state.terms.residual[: state.n_logits]).sum(axis=0) * state.outcome.weights
    return state.totals(Level.SCORE), shares.astype(np.float32), pulls


class KeyRows:
    """Chooses rows by their shares in the latest passes."""

    # A row that mattered lately may well again; forgetting it at once makes the climb zigzag.
    _MEMORY = 0.3

    def __init__(self, likelihood: Likelihood) -> None:
        assert isinstance(likelihood.blocks, LocalBlocks)
        self._likelihood, self._blocks = likelihood, likelihood.blocks.blocks
        self._priorities = [np.zeros(block.layout.n_rows, np.float32) for block in self._blocks]
        self._least_stride = max(sum(block.rows.nbytes for block in self._blocks) // _MOST_BYTES, 2)
        self._stride = max(STRIDE, self._least_stride)
        self._chosen: list[tuple[Array, Layout]] = []

    def note(self, seen: FullPass) -> None:
        for priority, shares in zip(self._priorities, seen.shares, strict=True):
            np.maximum(self._MEMORY * priority, shares, out=priority)

    def widen(self) -> bool:
        """Keep twice as many rows from now on, if there is room for them."""
        room = self._stride // 2 >= self._least_stride
        self._stride //= 2 if room else 1
        return room

    def choose(self, seen: FullPass) -> float:
        """Choose the rows, and return the part of that pass's score that they account for."""
        self._chosen = list(map(partial(_highest, self._stride), self._blocks, self._priorities))
        parts = zip(self._chosen, seen.shares, seen.pulls, strict=True)
        covered = sum(kept.sum(shares[rows]) @ pulls for (rows, kept), shares, pulls in parts)
        return float(covered / (sum(map(np.sum, seen.pulls)) + 1e-300))

    def likelihood(self, seen: FullPass, averaged: bool) -> Likelihood:
        """With `averaged`, one row a bag is a mean of those left out. That takes half a pass."""
        parts = [
            _reduced(block, *chosen, shares if averaged else None)
            for block, chosen, shares in zip(self._blocks, self._chosen, seen.shares, strict=True)
        ]
        return self._of(parts)

    def sampled(self, seen: FullPass) -> Likelihood:
        """Return the likelihood of rows drawn by their shares, which stand for all the others.

        It has about the curvature of all the rows, even where the weight is spread over many.
        """
        pairs = zip(self._priorities, seen.shares, strict=True)
        return self._of(list(map(partial(_drawn, self._stride), self._blocks, pairs)))

    def _of(self, parts: list[Block]) -> Likelihood:
        blocks = LocalBlocks(parts, self._likelihood.n_logits)
        if self._likelihood.is_divisible:
            blocks = LocalBlocks.split(Block.joined(parts), self._likelihood.n_logits)
        return replace(self._likelihood, blocks=blocks)


def _reduced(block: Block, rows: Array, kept: Layout, shares: Array | None) -> Block:
    """Return the chosen rows. Given their `shares`, each bag's last is a mean of all the others."""
    design, offset = block.rows[rows], None if block.offset is None else block.offset[:, rows]
    if shares is not None:
        layout, lasts = block.layout, kept.bounds[1:] - 1
        # Under the roots of the shares, the mean of normal logits is what they pool to.
        weights = np.sqrt(layout.counted(shares + 1e-30))
        weights[np.delete(rows, lasts)] = 0
        weights /= layout.expand(layout.sum(weights))
        averaging = copy(layout.membership)
        averaging.data = weights.astype(design.dtype)
        design[lasts] = averaging @ block.rows
        if offset is not None:
            offset[:, lasts] = layout.sum(weights * block.offset)
    own = None if block.rule_rows is None else block.rule_rows[rows]
    return Block(design, kept, block.outcome, offset, block.shift, rule_rows=own)


def _drawn(stride: int, block: Block, pair: tuple[Array, Array]) -> Block:
    """Priority sampling (Duffield, Lund and Thorup 2007): a row counts 1 / its chance.

    The random numbers are the same at each call, so the sample changes only as the shares do.
    """
    layout, kept = block.layout, _kept(stride, block)
    shares = np.maximum(*pair).astype(float) + 1e-30
    priorities = shares / (1 - np.random.default_rng(block.first).random(layout.n_rows))
    # Their logarithms span less than 200, so this sorts by bag and then by falling priority.
    order = np.argsort(layout.expand(200.0 * np.arange(layout.n_bags)) - np.log(priorities))
    rows = order[np.arange(kept.n_rows) + kept.expand(layout.bounds[:-1] - kept.bounds[:-1])]
    priorities[rows] = 0
    counts = np.maximum(kept.expand(layout.max(priorities)) / shares[rows], 1)
    counts = counts if layout.counts is None else counts * layout.counts[rows]
    return block.part(Layout(kept.sizes, counts), rows, slice(None))


def _kept(stride: int, block: Block) -> Layout:
    sizes = block.layout.sizes
    sizes = np.maximum(sizes // stride, np.minimum(sizes, _SMALL_BAG))
    return Layout(np.where(block.outcome.weights > 0, sizes, 1))


def _highest(stride: int, block: Block, priority: Array) -> tuple[Array, Layout]:
    """Return each bag's top rows, and then its last, whose count stands for all the others."""
    layout, kept = block.layout, _kept(stride, block)
    # Priorities lie between 0 and 1, so this sorts by bag and then by falling priority.
    order = np.argsort(layout.expand(2.0 * np.arange(layout.n_bags)) - priority)
    places = np.arange(kept.n_rows) + kept.expand(layout.bounds[:-1] - kept.bounds[:-1])
    lasts = kept.bounds[1:] - 1
    places[lasts] = layout.bounds[1:] - 1
    rows = order[places]
    counts = np.ones(len(rows)) if layout.counts is None else layout.counts[rows]
    counts[lasts] += layout.instances - kept.sum(counts)
    return rows, Layout(kept.sizes, counts)
