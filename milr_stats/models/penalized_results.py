"""The results of a penalised fit."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from milr_stats._support import Seed, check_count, generator
from milr_stats.fitting.penalized import penalized_problem
from milr_stats.fitting.tuning.path import Penalized
from milr_stats.fitting.tuning.stability import nonzero_in_halves
from milr_stats.models.coefficients import CoefficientResults
from milr_stats.report import summary
from milr_stats.report.tables import Summary, Summary2


def _refused(name: str) -> Any:
    def method(self: PenalizedResults, *args: Any, **kwargs: Any) -> None:
        """Refuse: a penalised fit has no valid standard errors or tests."""
        self._fit.check(name)

    return method


class PenalizedResults(CoefficientResults, stored_as="PenalizedResults"):
    """The results of `fit_regularized`. They predict, but have no standard errors or tests.

    Attributes
    ----------
    params : Series or DataFrame
        On the columns' original scale. Zeros are exact.
    alpha, L1_wt : float
    path : DataFrame or None
        If alpha was chosen from the data, a row for each alpha: ``llf``, ``n_nonzero``, and
        ``cv_loss`` and ``cv_se``, or ``df`` and ``bic``.
    path_params : DataFrame or None, shape (n_alphas, n_params)
    nobs, llf, llnull, prsquared, aic, bic : float
        The criteria use the effective number of parameters, `df_modelwc`.
    converged : bool
    """

    _LAZY: ClassVar[tuple[str, ...]] = ("llnull", "df_modelwc")

    get_prediction = _refused("get_prediction()")
    bootstrap = _refused("bootstrap()")
    lr_test = _refused("lr_test()")
    score_test = _refused("score_test()")
    anova = _refused("anova()")
    permutation_test = _refused("permutation_test()")
    size_test = _refused("size_test()")
    get_margeff = _refused("get_margeff()")
    get_influence = _refused("get_influence()")
    prevalence = _refused("prevalence()")
    maxima = property(_refused("maxima"))
    covjac = property(_refused("covjac"))
    covjhj = property(_refused("covjhj"))

    def _parts(self, with_rows: bool = True) -> dict[str, Any]:
        parts = super()._parts(with_rows)
        return parts if with_rows else parts | {"details": replace(parts["details"], clusters=None)}

    @property
    def alpha(self) -> float:
        return self._fit.penalty.alpha

    @property
    def attention_alpha(self) -> float | None:
        """The penalty's strength on the coefficients of `Attention`; None under other rules."""
        own = self._fit.penalty.attention_alpha or self.alpha
        return own if "attention" in self._fit.traits else None

    @property
    def L1_wt(self) -> float:
        return self._fit.penalty.l1_weight

    @property
    def path(self) -> pd.DataFrame | None:
        return None if self._fit.penalty.table is None else self._fit.penalty.table.copy()

    @property
    def path_params(self) -> pd.DataFrame | None:
        table, path = self._fit.penalty.table, self._fit.penalty.path
        return (
            None
            if table is None
            else pd.DataFrame(path, table.index, self._fit.setup.param_names, copy=True)
        )

    def _problem(self) -> Penalized:
        details = self._fit.penalty
        problem = penalized_problem(
            self._fit.setup, self.L1_wt, details.standardize, details.unpenalized
        )
        return problem.with_attention_alpha(details.attention_alpha)

    @cached_property
    def df_modelwc(self) -> float:
        """The effective number of parameters: the non-zero ones, discounted for a ridge term."""
        return self._problem().degrees_of_freedom(self.alpha, self._fit.theta)

    def stability_selection(
        self,
        nrep: int = 100,
        *,
        n_jobs: int | None = None,
        progress: bool | None = None,
        rng: Seed = None,
    ) -> pd.Series:
        """Refit at the same alpha on stratified halves of the bags, or of the fit's ``groups``.

        Parameters
        ----------
        nrep : int, default 100
        n_jobs : int, optional
            Processes, as in joblib.
        progress : bool, optional
            Show a bar; by default only in a slow run.
        rng : int or Generator, optional
            None is a fixed seed.

        Returns
        -------
        Series, shape (n_terms,)
            The share of the halves in which any coefficient of each term is non-zero. The
            intercept is left out.
        """
        check_count("nrep", nrep)
        if self.L1_wt == 0 or self.alpha == 0:
            raise ValueError(
                "Only an L1 penalty selects terms; refit with L1_wt and alpha above 0."
            )
        outcome = self._fit.setup.outcome("stability_selection()")
        clusters = self._fit.penalty.clusters
        nonzero = nonzero_in_halves(
            self._problem(), outcome, clusters, self.alpha, nrep, generator(rng), n_jobs, progress
        )
        by_column = (
            nonzero[:, : self._fit.parameters.n_coefficients]
            .reshape(nrep, self._spec.n_logits, -1)
            .any(axis=1)
        )
        terms = self._spec.term_columns
        starts = np.array([columns.start for columns in terms.values()])
        shares = np.logical_or.reduceat(by_column, starts, axis=1).mean(axis=0)
        return pd.Series(shares, list(terms), name="selected")[
            starts != self._fit.parameters.basis.intercept
        ]

    def summary(
        self, yname: str | None = None, xname: Any = None, title: str | None = None
    ) -> Summary:
        """Summarise the fit and its non-zero coefficients, as text, HTML, LaTeX or CSV.

        Parameters
        ----------
        yname, title : str, optional
        xname : list of str, optional
            A name for each column of the design.
        """
        return Summary(summary.of_penalized(self).renamed(yname, xname, title))

    def summary2(
        self,
        yname: str | None = None,
        xname: Any = None,
        title: str | None = None,
        float_format: str = "%.4f",
    ) -> Summary2:
        """Return `summary` in statsmodels' second style, whose ``tables`` are DataFrames."""
        return Summary2(summary.of_penalized(self).renamed(yname, xname, title), float_format)
