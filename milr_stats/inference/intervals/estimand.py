"""The one path from a fit to an interval and a p-value.

Whatever is reported, be it a coefficient, a prediction, an effect or a prevalence, is described as
an `Estimand`. `infer` takes its error from the covariance in force, by the delta method, and its
interval is estimate ± t × error. A profile takes that place only at a bound or for a runaway.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from milr_stats._records import Record
from milr_stats._support import Array, check_level
from milr_stats.fitting.fit import Fit
from milr_stats.inference.intervals.widened import in_force


class Range(NamedTuple):
    """What a quantity can be. `link` takes it to the whole line, with the slope 1 / `rate`."""

    link: Callable[[Array], Array]
    unlink: Callable[[Array], Array]
    rate: Callable[[Array], Array]


def _inside(chances: Array) -> Array:
    return np.clip(chances, 1e-300, 1 - 1e-16)


REAL = Range(np.positive, np.positive, np.ones_like)
POSITIVE = Range(np.log, np.exp, np.positive)
PROBABILITY = Range(
    lambda p: special.logit(_inside(p)), special.expit, lambda p: _inside(p) * (1 - _inside(p))
)


class Profiled(NamedTuple):
    """Some `rows` of a table, and what takes alpha to their own values in its columns."""

    rows: Array
    columns: Callable[[float], Mapping[str, Any]]


@dataclass(frozen=True, eq=False)
class Estimand:
    """Some quantities, with their `gradients` (n, n_params) in `theta`, on an unbounded scale.

    Where the gradients would be too many to hold, their `variances` stand in. `own_errors` are
    independent of the parameters', as that of a cluster's effect is. As in statsmodels, `use_t`
    alone does not change the intervals of `means`.
    """

    values: Array
    gradients: Array | None = None
    variances: Array | None = None
    own_errors: Array | float = 0.0
    means: bool = False

    def linked(self, span: Range) -> Estimand:
        """Return quantities that lie in a range on the scale where their intervals are formed."""
        rates = span.rate(self.values)
        with np.errstate(all="ignore"):
            return replace(
                self,
                values=span.link(self.values),
                gradients=np.asarray(self.gradients) / rates[:, None],
                own_errors=self.own_errors / rates,
            )


def infer(fit: Fit, estimand: Estimand, method: str | None = None) -> Estimates:
    """Join an estimand to its errors, under a `method` of inference or the fit's own."""
    predictor, variances = in_force(fit, method), estimand.variances
    df: Any = _df_of_means(fit) if estimand.means else fit.df_of_t
    if predictor.cov is None:
        variances = np.full(len(estimand.values), np.nan)
    elif estimand.gradients is not None:
        variances, df = predictor.variances(estimand.gradients, estimand.own_errors, df)
    errors = np.sqrt(np.maximum(np.asarray(variances), 0))
    return Estimates(estimand.values, errors, df, (method or fit.inference) == "widened")


def _df_of_means(fit: Fit) -> float | None:
    """Means follow the tests' t under widening, a design, the jackknife or random intercepts."""
    if fit.df_of_t is None:
        return None
    by_design = fit.mle.n_strata > 1 or fit.mle.cov_type in ("HC3", "CR3", "survey")
    follows = by_design or fit.traits & {"survey", "mixed"} or fit.inference == "widened"
    return fit.df_of_t if follows else None


def critical_value(alpha: Any, df: Any) -> Any:
    """Return the standard errors in half an interval: Student's on `df`, or else the normal's."""
    return -(special.ndtri(alpha / 2) if df is None else special.stdtrit(df, alpha / 2))


def two_sided(z: Any, df: Any) -> Any:
    """Return the alpha at which a critical value is |z|."""
    return 2 * (special.ndtr(-np.abs(z)) if df is None else special.stdtr(df, -np.abs(z)))


@dataclass(frozen=True, eq=False)
class Estimates(Record):
    """Values with their standard errors, and the `df` of their t: one for all, or one for each."""

    values: Array
    errors: Array
    df: Any = None
    widened: bool = False

    def take(self, rows: Array) -> Estimates:
        df = self.df[rows] if np.ndim(self.df) else self.df
        return replace(self, values=self.values[rows], errors=self.errors[rows], df=df)

    def table(
        self,
        alpha: float,
        reported: Callable[[Array], Array] = np.positive,
        profiled: Sequence[Profiled] = (),
    ) -> pd.DataFrame:
        """Return ``z``, ``pvalue``, ``ci_lower`` and ``ci_upper``.

        `reported` takes ends (n, 2) back to the quantities' range, in which profiles give theirs.
        """
        check_level(alpha)
        with np.errstate(all="ignore"):
            z, reach = self.values / self.errors, critical_value(alpha, self.df) * self.errors
            lower, upper = reported(self.values[:, None] + np.outer(reach, [-1, 1])).T
        found = {"z": z, "pvalue": two_sided(z, self.df), "ci_lower": lower, "ci_upper": upper}
        for rows, columns in profiled:
            for name, values in columns(alpha).items():
                found[name][rows] = values
        return pd.DataFrame(found)
