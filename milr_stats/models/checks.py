"""The methods that check a maximum-likelihood fit: maxima, bag size, permutations."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import pandas as pd

from milr_stats._support import Seed
from milr_stats.fitting.covariance import check_one_way
from milr_stats.fitting.fit import Fit
from milr_stats.fitting.setup import clusters_of
from milr_stats.inference.checks.bag_size import size_score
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
        self._fit.check("maxima")
        return maxima_table(self._fit)

    @cached_property
    def _size_score(self) -> tuple[float, int, float] | str:
        return size_score(self._fit)

    def size_test(self) -> ChiSquareTest:
        """Test log bag size as a further covariate, by its score at this fit.

        A rule fixes how size acts. If it acts otherwise, the slopes bend to imitate it. The test
        counts instances, and follows the fit's `cov_type`. After a fit that chose to add
        ``log_size``, it tests ``Aggregate(p=5)``.

        Returns
        -------
        ChiSquareTest
            With a degree of freedom for each logit. With clusters, the p-value is from F.

        Raises
        ------
        ValueError
            If there is nothing to test, as when sizes are equal or the model has the term.
        """
        self._fit.check("size_test()")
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
            If the label is each group's own, as a patient's is, whole groups swap labels instead.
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
        fit.check("permutation_test()")
        outcome_to_redraw(fit, "permutation_test()")
        if groups is None:
            check_one_way(fit.mle, "permutation_test()", "Name one of them as groups=.")
        clusters = fit.mle.clusters if groups is None else clusters_of(fit.setup, groups)
        return permutation_ratio(fit, clusters, repeats)
