"""The methods that check a maximum-likelihood fit: maxima, separation, bag size, permutations."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import pandas as pd

from milr_stats._support import Array, Seed
from milr_stats.fitting.fit import Fit
from milr_stats.fitting.setup import clusters_of
from milr_stats.inference.checks.bag_size import size_score
from milr_stats.inference.intervals.assay import near_perfect, profile_ends
from milr_stats.inference.intervals.one_sided import one_sided_rows
from milr_stats.inference.tests.maxima import maxima_table
from milr_stats.inference.tests.ratio import ChiSquareTest
from milr_stats.inference.tests.resampled import (
    Repeats,
    ResampledTest,
    outcome_to_redraw,
    permutation_ratio,
)


class FitChecks:
    """Part of `LikelihoodResults`."""

    _fit: Fit

    @property
    def maxima(self) -> pd.DataFrame:
        """The distinct maxima that the search met, a row for each, with the estimate first.

        The columns are ``llf`` (after a Firth fit, with the penalty) and the parameters.
        """
        return maxima_table(self._fit)

    @cached_property
    def _size_score(self) -> tuple[float, int, float] | str:
        return size_score(self._fit)

    @cached_property
    def _one_sided(self) -> dict[float, Array]:
        """What is known of the runaways, by alpha. A saved fit holds the usual one at least."""
        fit = self._fit
        wanted = fit.ending.separated and fit.inference == "widened"
        return {0.05: one_sided_rows(fit, 0.05)} if wanted else {}

    def _with_runaways(self, wald: pd.DataFrame, alpha: float) -> pd.DataFrame:
        """Put the likelihood's tests and intervals in place of Wald's, where those mean nothing."""
        if not self._fit.ending.separated:
            return wald
        if alpha not in self._one_sided:
            self._one_sided[alpha] = one_sided_rows(self._fit, alpha)
        rows, table = list(self._fit.ending.unbounded), wald.copy()
        table.loc[rows, ["pvalue", "ci_lower", "ci_upper"]] = self._one_sided[alpha]
        table.loc[rows, "z"] = float("nan")
        return table

    @cached_property
    def _assay_ends(self) -> dict[float, Array]:
        """The intervals of an assay that is near perfect, by alpha; kept as the runaways' are."""
        return {0.05: profile_ends(self._fit, 0.05)} if len(near_perfect(self._fit)) else {}

    def _with_assay_ends(self, wald: pd.DataFrame, alpha: float) -> pd.DataFrame:
        if not len(rows := near_perfect(self._fit)):
            return wald
        if alpha not in self._assay_ends:
            self._assay_ends[alpha] = profile_ends(self._fit, alpha)
        table = wald.copy()
        table.loc[rows, ["ci_lower", "ci_upper"]] = self._assay_ends[alpha]
        return table

    def size_test(self) -> ChiSquareTest:
        """Test log bag size as a further covariate, by its score at this fit.

        A rule fixes how size acts. If it acts otherwise, the slopes bend to imitate it. The test
        counts instances, and follows the fit's `cov_type`.

        Returns
        -------
        ChiSquareTest
            With a degree of freedom for each logit. With clusters, the p-value is from F.

        Raises
        ------
        ValueError
            If there is nothing to test, as when sizes are equal or the model has the term.
        """
        if isinstance(found := self._size_score, str):
            raise ValueError(f"size_test() is not available: {found}.")
        statistic, df, pvalue = found
        return ChiSquareTest("Score test of log bag size", statistic, df, adjusted_pvalue=pvalue)

    def permutation_test(
        self,
        nrep: int = 999,
        groups: Any = None,
        *,
        n_jobs: int | None = None,
        progress: bool | None = None,
        rng: Seed = None,
    ) -> ResampledTest:
        """Test all slopes by refitting to labels that are permuted among the bags.

        Even without slopes a label may depend on its bag's size, offset, assay and stratum. So
        labels move only among bags that are alike in those, and the test asks whether the
        covariates tell anything more.

        Parameters
        ----------
        nrep : int, default 999
            The least p-value is 1 / (nrep + 1).
        groups : str or array_like, optional
            Permute within these, given as in ``cov_kwds``; by default within the fit's clusters.
        n_jobs : int, optional
            Processes, as in joblib. The result does not depend on it.
        progress : bool, optional
            Show a bar; by default only in a slow run.
        rng : int or Generator, optional
            None is a fixed seed.

        Returns
        -------
        ResampledTest
            With ``statistic``, the likelihood ratio against the null model, and ``pvalue``.
        """
        fit, repeats = self._fit, Repeats(nrep, n_jobs, progress, rng)
        outcome_to_redraw(fit, "permutation_test()")
        clusters = fit.details.clusters if groups is None else clusters_of(fit.setup, groups)
        return permutation_ratio(fit, clusters, repeats)
