"""The one path from a fit to an interval and a p-value.

Whatever is reported, be it a coefficient, a prediction, an effect or a prevalence, is described
as an `Estimand`. `infer` adds what the fit knows of its error, and `Estimates.table` then chooses:

1. Wald's interval, on the t of the fit's unit or design where it has one;
2. in its place a profile's, where the estimand says that Wald's cannot serve;
3. under widened inference, the hull of that and the draws' interval, with the larger p-value.
   A likelihood-ratio test has the last word: nothing is found that it does not find, and Wald's
   test is set aside where it has collapsed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from milr_stats._records import Record
from milr_stats._support import Array, check_level
from milr_stats.fitting.fit import Fit
from milr_stats.inference.intervals.widened import draws_of
from milr_stats.inference.widening.draws import Quantiles

# As an effect grows its standard error can grow faster, and z falls (Hauck and Donner 1977). Wald's
# test has collapsed if the others find an effect at the first level, and it misses that at the
# second or has less than half their z.
_PLAIN, _USUAL = 0.01, 0.05
# A larger z counts as this one, since tests differ widely in p-values too small to matter.
_TINY = 10.0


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
    """Some `rows` of an estimand, and what takes alpha to their own columns of the table."""

    rows: Array
    columns: Callable[[float], dict[str, Array]]


@dataclass(frozen=True, eq=False)
class Estimand:
    """Some quantities, with their `gradients` (n, n_params) in `theta`, on an unbounded scale.

    Where the gradients would be too many to hold, their `variances` stand in. `own_errors` are
    independent of the parameters', as that of a cluster's effect is. `at_draws` takes thetas
    (M, n_params) to the values, in runs of columns (M, some), and `ratio_tests` takes the estimates
    to the likelihood-ratio p-values of zero, with NaN for those that it leaves untested.

    A `linear` estimand is cheap at all the draws; others take every second one. `use_t` alone does
    not change the intervals of `means`.
    """

    values: Array
    gradients: Array | None = None
    variances: Array | None = None
    own_errors: Array | float = 0.0
    at_draws: Callable[[Array], Iterable[Array]] | None = None
    ratio_tests: Callable[[Estimates], Array] | None = None
    profiled: Sequence[Profiled] = ()
    linear: bool = False
    means: bool = False

    def linked(self, span: Range) -> Estimand:
        """Return quantities that lie in a range on the scale where their intervals are formed."""
        rates, at_draws = span.rate(self.values), self.at_draws
        with np.errstate(all="ignore"):
            return replace(
                self,
                values=span.link(self.values),
                gradients=np.asarray(self.gradients) / rates[:, None],
                own_errors=self.own_errors / rates,
                at_draws=at_draws and (lambda thetas: map(span.link, at_draws(thetas))),
            )


def infer(fit: Fit, estimand: Estimand, method: str | None = None) -> Estimates:
    """Join an estimand to the fit's errors, under a `method` of inference or the fit's own."""
    predictor, gradients = fit.predictor, estimand.gradients
    df: Any = _df_of_means(fit) if estimand.means else fit.df_of_t
    drawn, drawn_df, variances = None, df, estimand.variances
    if predictor.cov is None:
        variances = np.full(len(estimand.values), np.nan)
    elif gradients is not None:
        variances, df = predictor.variances(gradients, estimand.own_errors, df)
    if (method or fit.inference) == "widened" and estimand.at_draws is not None:
        draws = draws_of(fit) if estimand.linear else draws_of(fit).halved()
        with np.errstate(all="ignore"):
            runs = [draws.quantiles(values).values for values in estimand.at_draws(draws.thetas)]
        drawn = np.hstack(runs) if runs else None
    errors = np.sqrt(np.maximum(np.asarray(variances), 0))
    found = Estimates(estimand.values, errors, df, drawn, drawn_df, profiled=estimand.profiled)
    if drawn is None or estimand.ratio_tests is None:
        return found
    return replace(found, ratio_pvalues=estimand.ratio_tests(found))


def _df_of_means(fit: Fit) -> float | None:
    """Means follow the tests' t under widening, a design, the jackknife or random intercepts."""
    if fit.df_of_t is None:
        return None
    by_design = fit.details.n_strata > 1 or fit.details.cov_type in ("CR3", "survey")
    follows = by_design or fit.traits & {"survey", "mixed"} or fit.inference == "widened"
    return fit.df_of_t if follows else None


def critical_value(alpha: Any, df: Any) -> Any:
    """Return the standard errors in half an interval: Student's on `df`, or else the normal's."""
    return -(special.ndtri(alpha / 2) if df is None else special.stdtrit(df, alpha / 2))


def two_sided(z: Any, df: Any) -> Any:
    """Return the alpha at which a critical value is |z|."""
    return 2 * (special.ndtr(-np.abs(z)) if df is None else special.stdtr(df, -np.abs(z)))


@dataclass(frozen=True, eq=False)
class Estimates(Record, unsaved=("profiled",)):
    """An estimand with all that is known of its error. `drawn` has the draws' `Quantiles`."""

    values: Array
    errors: Array
    df: Any = None
    drawn: Array | None = None
    drawn_df: float | None = None
    ratio_pvalues: Array | None = None
    profiled: Sequence[Profiled] = ()

    def take(self, rows: Array) -> Estimates:
        """Return these quantities, of which none may be profiled or tested by the ratio."""
        df = self.df[rows] if np.ndim(self.df) else self.df
        drawn = None if self.drawn is None else self.drawn[:, rows]
        return Estimates(self.values[rows], self.errors[rows], df, drawn, self.drawn_df)

    @property
    def wald_pvalues(self) -> Array:
        with np.errstate(all="ignore"):
            return two_sided(self.values / self.errors, self.df)

    @property
    def drawn_pvalues(self) -> Array:
        return Quantiles(np.asarray(self.drawn), self.drawn_df).pvalues()

    def collapsed(self, ratio_pvalues: Array | float) -> Array:
        """Mark where Wald's test misses what the draws and these ratio tests plainly find."""
        others = np.maximum(ratio_pvalues, self.drawn_pvalues)
        scores = critical_value(np.array([self.wald_pvalues, others]), None)
        missed = (self.wald_pvalues > _USUAL) | (2 * scores[0] < np.minimum(scores[1], _TINY))
        return (others < _PLAIN) & missed

    def table(
        self,
        alpha: float,
        reported: Callable[[Array], Array] = np.positive,
        not_widened: Array | None = None,
    ) -> pd.DataFrame:
        """Return ``z``, ``pvalue``, ``ci_lower`` and ``ci_upper``.

        `reported` takes ends (n, 2) back to the quantities' range, in which profiles give theirs.
        """
        check_level(alpha)
        with np.errstate(all="ignore"):
            z, reach = self.values / self.errors, critical_value(alpha, self.df) * self.errors
            pvalues, ends = self.wald_pvalues, self.values[:, None] + np.outer(reach, [-1, 1])
            if self.ratio_pvalues is not None:
                pvalues, ends = self._with_ratio_tests(alpha, pvalues, ends)
            lower, upper = reported(ends).T
            found = {"z": z, "pvalue": pvalues, "ci_lower": lower, "ci_upper": upper}
        for rows, columns in self.profiled:
            for name, values in columns(alpha).items():
                found[name][rows] = values
        if self.drawn is not None:
            with np.errstate(all="ignore"):
                lowest, highest = reported(Quantiles(self.drawn, self.drawn_df).ends(alpha)).T
            widened = {
                "pvalue": np.maximum(pvalues, self.drawn_pvalues),
                "ci_lower": np.minimum(lower, lowest),
                "ci_upper": np.maximum(upper, highest),
            }
            kept = False if not_widened is None else not_widened
            found |= {name: np.where(kept, found[name], new) for name, new in widened.items()}
        return pd.DataFrame(found)

    def _with_ratio_tests(self, alpha: float, pvalues: Array, ends: Array) -> tuple[Array, Array]:
        """Move the end nearer to zero to where the ratio test's root, taken as linear, puts it.

        A second maximum near zero makes that root vanish, so its slope has a floor.
        """
        ratios = np.asarray(self.ratio_pvalues)
        collapsed = self.collapsed(ratios)
        moved = collapsed | ((ratios > alpha) & (pvalues <= alpha))
        root = critical_value(np.maximum(ratios, 1e-300), None)
        near = self.values * (root - critical_value(alpha, None)) / np.maximum(root, 1)
        ends[moved, 1 * (self.values < 0)[moved]] = near[moved]
        return np.where(collapsed | (ratios > pvalues), ratios, pvalues), ends
