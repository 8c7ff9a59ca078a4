"""Choosing the two strengths of a penalty under `Attention`, by turns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from milr_stats._support import Array
from milr_stats.fitting.solvers.proximal import solve
from milr_stats.fitting.tuning.held_out import held_out_loss
from milr_stats.fitting.tuning.path import Penalized
from milr_stats.likelihood.engine.threads import serial_blas
from milr_stats.likelihood.families import Outcome

#: From weights that are all but equal, to a coefficient of one that costs a bag in 10,000.
_ATTENTION_ALPHAS = 10.0 ** np.arange(0, -4.1, -0.5)
# This leaves a held-out loss wrong by about 1e-4.
_TOL = 1.5e-3
# A search goes on until the loss of a bag has risen by this much.
_TURNED = 2e-3
# The slopes' alphas that are tried, of the grid's, lie at least this factor apart.
_STEP = 1.7


@dataclass(eq=False)
class _Folds:
    """The folds' fits at any two strengths, each started from where the last one ended."""

    problem: Penalized
    outcome: Outcome
    masks: Sequence[Array]
    starts: list[Array] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._folds = [self.problem.reweighted(self.outcome.weights * ~m) for m in self.masks]
        self.starts = [fold.null() for fold in self._folds]
        self.mass = np.array([self.outcome.weights[mask].sum() for mask in self.masks])

    def losses(self, alpha: float, of_attention: float) -> Array:
        self.starts = [
            solve(
                f.likelihood, f.with_attention_alpha(of_attention).net.at(alpha), start, _TOL
            ).theta
            for f, start in zip(self._folds, self.starts, strict=True)
        ]
        parts = zip(self._folds, self.masks, self.starts, strict=True)
        totals = [held_out_loss(self.problem, f, self.outcome.weights * m, t) for f, m, t in parts]
        return np.array(totals) / self.mass

    def descend(self, losses: Callable[[int], Array], places: Sequence[int]) -> dict[int, Array]:
        """Score one place after another while that helps, and end at the best one's fits."""
        found, least, best = {}, np.inf, self.starts
        for place in places:
            found[place] = losses(place)
            if (mean := found[place] @ self.mass / self.mass.sum()) < least:
                least, best = mean, self.starts
            elif mean > least + _TURNED:
                break
        self.starts = best
        return found

    def least(self, found: dict[int, Array]) -> int:
        return min(found, key=lambda place: found[place] @ self.mass)


@serial_blas()
def tune_apart(
    problem: Penalized, outcome: Outcome, masks: Sequence[Array], grid: Array
) -> tuple[Penalized, pd.Index, Array]:
    """Return the problem at the attention's best strength, the slopes' alphas, and their losses.

    The slopes are tuned under equal weights, then the attention, and then the slopes again.
    """
    stride = max(1, round(np.log(_STEP) / np.log(grid[0] / grid[1])))
    alphas, means = grid[::stride], _Folds(problem.of_means(), outcome, masks)
    found = means.descend(lambda at: means.losses(alphas[at], 0), range(len(alphas)))
    # Without slopes the weights have nothing to act on, though the means may have shown none.
    middle = max(means.least(found), len(alphas) * 2 // 5)
    folds = _Folds(problem, outcome, masks)
    found = folds.descend(
        lambda at: folds.losses(alphas[middle], _ATTENTION_ALPHAS[at]),
        range(len(_ATTENTION_ALPHAS)),
    )
    strength, starts = float(_ATTENTION_ALPHAS[folds.least(found)]), folds.starts
    scored: dict[int, Array] = {}
    for places in (range(middle, len(alphas)), range(middle, -1, -1)):
        folds.starts = starts
        scored |= folds.descend(lambda at: folds.losses(alphas[at], strength), places)
    order = sorted(scored)
    losses = np.transpose([scored[at] for at in order])
    return problem.with_attention_alpha(strength), pd.Index(alphas[order], name="alpha"), losses
