"""The results of a regression model."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from statsmodels.tools.sm_exceptions import ConvergenceWarning, InvalidTestWarning

from milr_stats._support import (
    Array,
    Seed,
    check_choice,
    check_count,
    check_level,
    generator,
    listing,
    warn,
)
from milr_stats.fitting.covariance import score_products
from milr_stats.fitting.fit import fit_of
from milr_stats.fitting.solvers.objective import Constraint
from milr_stats.inference.checks.influence import Influence, influence
from milr_stats.inference.effects.prevalence import prevalence
from milr_stats.inference.intervals import bootstrap
from milr_stats.inference.intervals.coefficients import (
    METHODS,
    inverted_intervals,
    inverted_pvalues,
    keep_usual_tables,
    percentile_pvalues,
)
from milr_stats.inference.tests import ratio
from milr_stats.inference.tests.chosen_rules import chose_differently, under_one_rule
from milr_stats.inference.tests.maxima import for_ratio_tests
from milr_stats.inference.tests.nesting import embedding, nested_test, nesting_constraint
from milr_stats.inference.tests.null_model import null_fit
from milr_stats.inference.tests.ratio import ChiSquareTest
from milr_stats.inference.tests.refit import constraint_on
from milr_stats.inference.tests.resampled import Repeats, ResampledTest, bootstrap_ratio
from milr_stats.likelihood.engine.derivatives import Level
from milr_stats.likelihood.engine.identification import constant_direction, invert_information
from milr_stats.models.checks import FitChecks
from milr_stats.models.coefficients import CoefficientResults
from milr_stats.models.higher_maximum import at_the_highest_maximum
from milr_stats.models.penalty import OfPenalty
from milr_stats.models.random_effects import OfRandomEffects
from milr_stats.report import summary
from milr_stats.report.effects import MarginalEffects, effects_of
from milr_stats.report.tables import Summary, Summary2


class LikelihoodResults(
    FitChecks, OfPenalty, OfRandomEffects, CoefficientResults, stored_as="LikelihoodResults"
):
    """The results of `fit` or `fit_regularized`. Every count is of bags.

    A penalised fit predicts, but has no standard errors or tests. Under random intercepts, tests
    and intervals allow for the number of clusters, unless `use_t` is false.

    Attributes
    ----------
    params, bse, tvalues, pvalues : Series or DataFrame
        By term; for `MIMNLogit`, terms by non-baseline classes. A penalty's zeros are exact.
    nobs, df_model, df_resid, llf, llnull, llr, llr_pvalue, prsquared, aic, bic : float
    converged : bool
    cov_type, inference : str
    """

    @property
    def _lasting(self) -> tuple[str, ...]:
        own = ("llr", "llr_pvalue", "_size_score") if self._fit.is_mle else ("df_modelwc",)
        return self._LAZY + own

    def _parts(self, with_rows: bool = True) -> dict[str, Any]:
        fit = self._fit
        if fit.is_mle:
            keep_usual_tables(fit, with_rows)
        if with_rows:
            return super()._parts()
        details = (
            replace(fit.mle, clusters=None, crossed=None, design=None)
            if fit.is_mle
            else replace(fit.penalty, clusters=None)
        )
        return super()._parts(with_rows) | {"details": details}

    @property
    def inference(self) -> str:
        """Which covariance is in force: "wald" for the plain one, or "widened"."""
        return self._fit.mle.method

    @property
    def cov_type(self) -> str:
        return self._fit.mle.cov_type

    @property
    def use_t(self) -> bool:
        """Whether Wald tests and intervals of the coefficients use t and F, not z and χ²."""
        return self._fit.df_of_t is not None

    @use_t.setter
    def use_t(self, value: bool) -> None:
        fit = self._fit = self._fit.with_details(use_t=bool(value))
        # Forget the p-values that followed the other choice. A sandwich's need the rows.
        if fit.setup.rows is not None:
            self._fit = replace(fit, memo={k: v for k, v in fit.memo.items() if k[0] != "profile"})
        if fit.setup.rows is not None or not fit.is_robust:
            self.__dict__.pop("llr_pvalue", None)

    @cached_property
    def llr(self) -> float:
        """The likelihood-ratio statistic against the null model; NaN without a constant."""
        fit = for_ratio_tests(self._fit)
        if not fit.setup.has_null_model:
            return np.nan
        if self.df_model and fit.setup.family.dispersion is not None:
            null, found = null_fit(fit.setup.likelihood)
            gain = fit.likelihood.profiled(fit.mle.value) - null.profiled(found.value)
            return max(2 * float(gain), 0.0)
        if not fit.mle.firth or self.df_model == 0:
            return max(2 * (fit.ending.llf - self.llnull), 0.0) if self.df_model else 0.0
        constant = np.array([constant_direction(self._fit.likelihood)])
        slopes = Constraint.of(constant, np.zeros(1)).free.T
        return ratio.plain_ratio(fit, Constraint.of(slopes, np.zeros(len(slopes)))).statistic

    @cached_property
    def llr_pvalue(self) -> float:
        """The p-value of `llr`."""
        test = ChiSquareTest("Likelihood-ratio test", self.llr, int(self.df_model))
        fit = self._fit
        adjusted = self.inference == "widened" or fit.is_robust or "mixed" in fit.traits
        if adjusted and self.llr > 0 and len((slopes := ratio.no_slopes(fit)).values):
            test = ratio.calibrated(fit, test, slopes)
        return test.pvalue

    def conf_int(
        self, alpha: float = 0.05, method: str | None = None, *, cols: Any = None, **options: Any
    ) -> pd.DataFrame:
        """Return confidence intervals for the parameters.

        Parameters
        ----------
        alpha : float, default 0.05
            The level is 1 − `alpha`.
        method : {"wald", "widened", "profile", "score", "bootstrap"}, optional
            By default the fit's `inference`. "profile" and "score" invert the likelihood-ratio
            and the score test, and "bootstrap" gives percentile intervals.
        cols : list of str, optional
            The parameters to cover; by default all.
        **options
            For "bootstrap", the arguments of `bootstrap`.

        Returns
        -------
        DataFrame, shape (n_params, 2)
            An end that the data do not bound is infinite, with a warning.
        """
        table = self._table(alpha, method, cols=cols, tested=False, **options)
        names = pd.Index(self._fit.setup.param_names)[table.index]
        return self._intervals(table[["ci_lower", "ci_upper"]].to_numpy(), names)

    @at_the_highest_maximum
    def _table(
        self,
        alpha: float = 0.05,
        method: str | None = None,
        cols: Any = None,
        *,
        tested: bool = True,
        **options: Any,
    ) -> pd.DataFrame:
        """Unless `tested`, p-values that would take further fits are left out."""
        if not self._fit.is_mle:
            return super()._table(alpha, method, cols, **options)
        check_choice("method", method or self.inference, METHODS)
        if options and method != "bootstrap":
            raise TypeError(
                f"conf_int(method={method or self.inference!r}) does not take {listing(options)}."
            )
        if method in (None, "wald", "widened"):
            return super()._table(alpha, method, cols)
        fit, table = self._fit, super()._table(alpha, "wald", cols)
        positions, pvalues = table.index.to_numpy(), np.full(len(table), np.nan)
        if method == "bootstrap":
            found = self.bootstrap(**options)
            ends = found.conf_int(alpha).to_numpy()[positions]
            pvalues = percentile_pvalues(found.params)
            pvalues = np.where(fit.parameters.can_be_zero, pvalues, np.nan)[positions]
        else:
            fit.check(f"method={method!r}")
            ends = inverted_intervals(fit, method, alpha, positions)
            pvalues = inverted_pvalues(fit, method, positions) if tested else pvalues
        return table.assign(pvalue=pvalues, ci_lower=ends[:, 0], ci_upper=ends[:, 1])

    @at_the_highest_maximum
    def lr_test(
        self,
        restricted: Any,
        nrep: int | None = None,
        *,
        n_jobs: int | None = None,
        progress: bool | None = None,
        rng: Seed = None,
    ) -> ChiSquareTest | ResampledTest:
        """Test against a smaller model by the likelihood ratio.

        Parameters
        ----------
        restricted : LikelihoodResults or str
            A nested fit of the same bags, or hypotheses such as ``"x1 = 0"``.
        nrep : int, optional
            Take the p-value from this many refits to labels drawn from the smaller model.
        n_jobs, progress, rng : optional
            For those refits, as in `bootstrap`.

        Returns
        -------
        ChiSquareTest or ResampledTest
            With ``statistic``, ``df`` and ``pvalue``. Firth's penalty counts only where the model
            is an ordinary logit, and never with `nrep`.
        """
        fit = self._fit
        fit.check("lr_test()")
        if hasattr(restricted, "params"):
            if not (isinstance(restricted, LikelihoodResults) and fit_of(restricted).is_mle):
                raise ValueError(
                    "lr_test() needs another fit() of the same kind of model. A reference or "
                    "penalised fit is not nested in this one; use compare()."
                )
            if chose_differently(fit, fit_of(restricted)):
                fit, constraint = under_one_rule(fit, fit_of(restricted))
            elif nrep is None:
                return nested_test(fit, fit_of(restricted))
            else:
                constraint = nesting_constraint(fit, *embedding(fit, fit_of(restricted)))
        else:
            constraint = constraint_on(self._fit.parameters, *self._constraints(restricted))
        if nrep is None:
            return ratio.constraint_ratio(for_ratio_tests(fit), constraint)
        fit.check("lr_test(nrep=)")
        if fit.is_robust:
            warn(
                f"nrep draws independent labels, and so ignores cov_type={self.cov_type!r}. Leave "
                "nrep out for a test that allows for it.",
                InvalidTestWarning,
            )
        return bootstrap_ratio(fit, constraint, Repeats(nrep, n_jobs, progress, rng))

    @at_the_highest_maximum
    def score_test(self, r_matrix: Any) -> ChiSquareTest:
        """Test linear hypotheses by the score at the restricted fit, with expected information.

        Parameters
        ----------
        r_matrix : str, array_like or tuple
            As in `wald_test`, such as ``"x1 = 0"``.

        Returns
        -------
        ChiSquareTest
        """
        self._fit.check("score_test()")
        constraint = constraint_on(self._fit.parameters, *self._constraints(r_matrix))
        return ratio.score_test(self._fit, constraint)

    @at_the_highest_maximum
    def anova(self) -> pd.DataFrame:
        """Test, by the likelihood ratio, dropping each term's columns while the others stay.

        Returns
        -------
        DataFrame
            ``statistic``, ``df`` and ``pvalue`` for each term but the intercept.
        """
        self._fit.check("anova()")
        fit, rows = for_ratio_tests(self._fit), {}
        for name, matrix in self._term_rows().items():
            if list(self._spec.term_columns.get(name, ())) != [fit.parameters.basis.intercept]:
                constraint = constraint_on(fit.parameters, matrix, np.zeros(len(matrix)))
                test = ratio.constraint_ratio(fit, constraint)
                rows[name] = test.statistic, test.df, test.pvalue
        return pd.DataFrame(rows.values(), list(rows), ["statistic", "df", "pvalue"])

    def bootstrap(
        self,
        nrep: int = 1000,
        kind: str | None = None,
        *,
        groups: Any = None,
        n_starts: int = 1,
        n_jobs: int | None = None,
        progress: bool | None = None,
        rng: Seed = None,
    ) -> bootstrap.BootstrapResults:
        """Refit on resampled data.

        Parameters
        ----------
        nrep : int, default 1000
        kind : {"bags", "clusters", "parametric"}, optional
            Resample bags or clusters, or draw the labels from the fit. The default is "clusters"
            if there are `groups` or the fit was clustered, and else "bags". A survey's units are
            resampled within its strata.
        groups : str or array_like, optional
            The clusters, as in ``cov_kwds``; by default those of the fit.
        n_starts : int, default 1
            Starts for each refit. The first is the estimate itself.
        n_jobs : int, optional
            Processes, as in joblib. The result does not depend on it.
        progress : bool, optional
            Show a bar; by default only in a slow run.
        rng : int or Generator, optional
            None is a fixed seed.

        Returns
        -------
        BootstrapResults
            Failed refits are counted in ``n_failed``, with a warning.
        """
        self._fit.check("bootstrap()")
        check_count("nrep", nrep, least=2)
        check_count("n_starts", n_starts)
        kind, resampler = bootstrap.resampler_of(self._fit, kind, groups)
        params = bootstrap.replicate(
            self._fit, resampler, nrep, n_starts, generator(rng), n_jobs, progress
        )
        found = bootstrap.BootstrapResults(
            pd.DataFrame(params, columns=self._fit.setup.param_names), kind
        )
        if found.n_failed:
            warn(
                f"{found.n_failed} of {nrep} refits separated or did not converge, and are left "
                "out, which understates the spread. Consider conf_int(method='widened').",
                ConvergenceWarning,
            )
        return found

    def get_margeff(
        self, at: str = "overall", method: str = "dydx", atexog: Any = None, *, dummy: bool = False
    ) -> MarginalEffects:
        """Return the average effects on a bag's mean outcome of changing all its instances.

        A numeric variable shifts, through every term that uses it. A factor moves from its
        reference level to each other level. For a survival time, the effects are on the log hazard.

        Parameters
        ----------
        at : {"overall", "mean"}
            "mean" puts every instance at the design's mean row. Bags keep their sizes.
        method : "dydx"
        atexog : dict, optional
            Values to hold on all rows, as in ``{"age": 60}``. A variable's name sets it in every
            term; a position sets that column of the design alone, as in statsmodels.
        dummy : bool, default False
            Also move numeric columns that hold only 0 and 1 from the one to the other.

        Returns
        -------
        MarginalEffects
        """
        self._fit.check("get_margeff()")
        check_choice("method", method, ("dydx",))
        return effects_of(self._fit, at, atexog, dummy)

    def prevalence(self, alpha: float = 0.05, *, by: Any = None) -> Any:
        """Estimate the share of the fitted instances that are positive, under counts and weights.

        Parameters
        ----------
        alpha : float, default 0.05
            The interval has level 1 − `alpha`, given the covariates. It is formed on the logit, or
            from the profile likelihood where positive pools are few.
        by : str, array_like or list of these, optional
            Give a row for each group of instances: the model's mean risk among them. Under random
            intercepts, groups that each lie within one cluster get its own effect; otherwise the
            effects are integrated over. The heading and ``attrs["random_effects"]`` say which.

        Returns
        -------
        Series or DataFrame
            ``prevalence``, ``se``, ``ci_lower`` and ``ci_upper``; with groups or several classes,
            by row. At an estimate of 0 or 1, ``se`` is the one that the interval implies.
        """
        self._fit.check("prevalence()")
        check_level(alpha)
        return prevalence(self._fit, by, alpha)

    def get_influence(self) -> Influence:
        """Return each bag's leverage, Cook's distance and dfbetas."""
        return influence(self._fit)

    @property
    def covjac(self) -> Array:
        """The covariance from the outer products of the bags' scores."""
        fit = self._fit
        fit.check("covjac")
        products = score_products(fit.likelihood, fit.theta)
        return fit.parameters.covariance(invert_information(products), fit.theta)

    @property
    def covjhj(self) -> Array:
        """The sandwich covariance with the Hessian as its bread."""
        self._fit.check("covjhj")
        likelihood, theta = self._fit.likelihood, self._fit.theta
        bread = invert_information(likelihood.evaluate(theta, Level.OBSERVED).observed)
        return likelihood.parameters.covariance(
            bread @ score_products(likelihood, theta, self._fit.setup.is_survey) @ bread, theta
        )

    def summary(
        self,
        yname: str | None = None,
        xname: Any = None,
        title: str | None = None,
        alpha: float = 0.05,
        method: str | None = None,
    ) -> Summary:
        """Summarise the fit, as text, HTML, LaTeX or CSV.

        Parameters
        ----------
        yname, title : str, optional
        xname : list of str, optional
            A name for each column of the design.
        alpha : float, default 0.05
        method : str, optional
            That of the table's intervals and p-values, as in `conf_int`.
        """
        return Summary(summary.of_regression(self, alpha, method).renamed(yname, xname, title))

    def summary2(
        self,
        yname: str | None = None,
        xname: Any = None,
        title: str | None = None,
        alpha: float = 0.05,
        float_format: str = "%.4f",
        method: str | None = None,
    ) -> Summary2:
        """Return `summary` in statsmodels' second style, whose ``tables`` are DataFrames."""
        content = summary.of_regression(self, alpha, method).renamed(yname, xname, title)
        return Summary2(content, float_format)
