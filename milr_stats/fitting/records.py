"""Plain records of how a fit was made. With a predictor, they are all that results hold."""

from __future__ import annotations

from dataclasses import dataclass

import pandas as pd

from milr_stats._records import Record
from milr_stats._support import Array
from milr_stats.fitting.survey import SurveyDesign

# A maximum this much lower lies about at the edge of a 95% profile interval.
CLOSE = 2.0


@dataclass(frozen=True)
class Ending(Record):
    """How the solver ended. `trouble` is the warning that it gave, if any.

    `unbounded` has the positions of the parameters that ran away. `rivals` has the `theta` of each
    lower maximum that the search met, and `shortfalls` how much lower it is, in rising order.
    """

    method: str
    llf: float
    converged: bool
    iterations: int
    trouble: str | None = None
    unbounded: tuple[int, ...] = ()
    rivals: tuple[tuple[float, ...], ...] = ()
    shortfalls: tuple[float, ...] = ()

    @property
    def separated(self) -> bool:
        return bool(self.unbounded) and not self.converged

    @property
    def decisive(self) -> bool:
        """Whether it reached a maximum, and met no other that is nearly as high."""
        return self.converged and all(shortfall > CLOSE for shortfall in self.shortfalls)


@dataclass(frozen=True, eq=False)
class Inference(Record):
    """`value` is the maximum, with any Firth penalty. `clusters` numbers the bags.

    In a survey the clusters are the sampling units, and `effective_params` is the sum of the design
    effects, which takes the place of the number of parameters in AIC (Lumley and Scott 2015).
    """

    cov_type: str
    information: str
    firth: bool
    value: float
    n_clusters: int | None = None
    clusters: Array | None = None
    use_t: bool = False
    n_strata: int = 1
    design: SurveyDesign | None = None
    effective_params: float | None = None
    #: "wald" or "widened", and whether the plain covariance is in doubt, as it is until judged.
    method: str = "wald"
    rough: bool = True
    #: What seeds the draws.
    seed: int = 0
    #: The caller's, so that a resampling test can search as hard as the fit did.
    n_starts: int | None = None
    #: Whether the search was left to the solver, so that the fit may move to a higher maximum.
    searched_freely: bool = False
    #: The columns that make one id of the clusters, if there are several.
    joined: tuple[str, ...] = ()
    #: Else, of several columns, those that are not nested in another, each with its count.
    ways: tuple[tuple[str, int], ...] = ()
    #: Under two-way clustering `clusters` is the way with fewer, and this is the other.
    crossed: Array | None = None
    #: As rows, the directions of `theta` on which one cluster has all the information.
    in_one_cluster: Array | None = None
    #: Pearson's χ² for each degree of freedom, if the errors of counts allow for overdispersion.
    overdispersion: float | None = None


@dataclass(frozen=True, eq=False)
class Shrinkage(Record):
    """`table` and `path` have a row for each alpha, when alpha was chosen from the data.

    `clusters` numbers the bags by the caller's groups.
    """

    alpha: float
    l1_weight: float
    standardize: bool
    chosen_by: str | None = None
    table: pd.DataFrame | None = None
    path: Array | None = None
    unpenalized: tuple[str, ...] = ()
    clusters: Array | None = None
    #: The strength on the coefficients of `Attention`, unless that is alpha too.
    attention_alpha: float | None = None

    @property
    def name(self) -> str:
        if self.l1_weight in (0, 1):
            return "lasso" if self.l1_weight else "ridge"
        return f"elastic net, L1_wt={self.l1_weight:g}"


@dataclass(frozen=True, eq=False)
class Smoothing(Record):
    """`table` has a row for each length scale that was tried."""

    alpha: float
    effective_df: float
    table: pd.DataFrame | None = None
