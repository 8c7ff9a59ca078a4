"""Results that have labelled coefficients, with statsmodels' Wald inference on them."""

from __future__ import annotations

from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from statsmodels.base.model import GenericLikelihoodModelResults, LikelihoodModelResults
from statsmodels.stats.contrast import MultiCompResult, t_test_multi

from milr_stats._support import Array, check_level, listing
from milr_stats.fitting.jackknife import without_clustered_error
from milr_stats.fitting.trouble import warn_of_trouble
from milr_stats.frames.formula.hypotheses import linear_hypotheses
from milr_stats.inference.intervals.coefficients import (
    contrast_table,
    parameter_table,
    profiled_names,
    standard_errors,
)
from milr_stats.inference.intervals.widened import in_force
from milr_stats.inference.tests.refit import unit_rows
from milr_stats.models.higher_maximum import at_the_highest_maximum
from milr_stats.models.penalty import problem_of
from milr_stats.models.random_effects import few_clusters
from milr_stats.models.results import BagResults


class _StackedIntervals(pd.DataFrame):
    """Intervals that ``summary_col`` can join to tables of terms by classes.

    It stacks those tables into three dimensions and calls ``np.hstack`` on them and this frame.
    """

    def __reduce_ex__(self, protocol: Any) -> Any:
        return pd.DataFrame, (pd.DataFrame(self),)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        def plain(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return type(value)(map(plain, value))
            return pd.DataFrame(value) if isinstance(value, _StackedIntervals) else value

        args = plain(args)
        if function is np.hstack and np.ndim(args[0][0]) == 3:
            args = ([np.reshape(np.asarray(part), (len(self), -1)) for part in args[0]],)
        return function(*args, **{name: plain(value) for name, value in kwargs.items()})


class CoefficientResults(BagResults, GenericLikelihoodModelResults):
    """Base of the results of the regression models.

    Attributes
    ----------
    params, bse, tvalues, pvalues : Series or DataFrame
        By term; for `MIMNLogit`, terms by non-baseline classes.
    """

    @property
    def scale(self) -> float:
        """The dispersion, of a measurement or of overdispersed counts; else one."""
        fit = self._fit
        if (at := fit.parameters.position("scale")) is not None:
            return float(fit.parameters.to_params(fit.theta)[at])
        return fit.predictor.family.dispersion or (fit.is_mle and fit.mle.overdispersion) or 1.0

    def _labelled(self, flat: Array) -> Any:
        spec = self._spec
        if spec.classes is None or not self._is_tabled:
            return pd.Series(flat, self._fit.setup.param_names)
        return pd.DataFrame(flat.reshape(spec.n_logits, -1).T, spec.names, spec.classes.coded[1:])

    @property
    def _is_tabled(self) -> bool:
        """Whether `params` is a table of terms by classes, which has no place for an extra."""
        return self._spec.multinomial and not self._fit.parameters.extras

    @property
    def endog(self) -> Any:
        return self.model.endog

    @property
    def exog(self) -> Any:
        return self.model.exog

    @property
    def df_model(self) -> float:
        """The number of parameters that the model without covariates lacks."""
        return self.df_modelwc - self._fit.setup.n_null_params

    @cached_property
    def df_modelwc(self) -> float:
        """The number of parameters; after a penalty, the non-zero ones, less what a ridge takes."""
        fit = self._fit
        if fit.is_mle:
            return len(fit.theta)
        return problem_of(fit).degrees_of_freedom(fit.penalty.alpha, fit.theta)

    @property
    def df_resid(self) -> float:
        """Bags less parameters."""
        return self.nobs - self.df_modelwc

    @property
    def df_resid_inference(self) -> float:
        """The degrees of freedom of t and F: clusters less strata, or else `df_resid`."""
        return self._fit.df_resid_inference

    @property
    def aic(self) -> float:
        """Akaike's information criterion. In a survey each parameter counts its design effect."""
        if (effective := self._fit.mle.effective_params if self._fit.is_mle else None) is None:
            self._fit.check("A penalised fit's aic")
        return 2 * (self.df_modelwc if effective is None else effective) - 2 * self.llf

    @property
    def bic(self) -> float:
        """The Bayesian information criterion, which counts bags."""
        self._fit.check("bic")
        return float(np.log(self.nobs) * self.df_modelwc - 2 * self.llf)

    @cached_property
    def normalized_cov_params(self) -> Array | None:
        """The covariance of `params` over `scale`."""
        fit = self._fit
        cov = in_force(fit).cov
        return None if cov is None else fit.parameters.covariance(cov, fit.theta) / self.scale

    def _flat(self, task: str | None = None) -> LikelihoodModelResults:
        """Return statsmodels' own results on flat parameters. A `task` needs their covariance."""
        if task is not None:
            self._fit.check(task)
        params = np.asarray(self.params).ravel(order="F")
        flat = LikelihoodModelResults(
            self.model, params, self.normalized_cov_params, self.scale, use_t=self.use_t
        )
        flat.df_resid = self.df_resid_inference if self.use_t or task else np.nan
        return flat

    def _table(
        self, alpha: float = 0.05, method: str | None = None, cols: Any = None, **options: Any
    ) -> pd.DataFrame:
        """Return the table by position, under a `method` of inference or the fit's own."""
        if method not in (None, "wald") or options:
            self._fit.check("A choice of method")
        check_level(alpha)
        return parameter_table(self._fit, alpha, method, self._positions(cols))

    def _positions(self, cols: Any) -> Array:
        names = pd.Index(self._fit.setup.param_names)
        if cols is None:
            return np.arange(len(names))
        wanted = pd.Index([cols] if isinstance(cols, str) else cols)
        if ((positions := names.get_indexer(wanted)) < 0).any():
            raise ValueError(
                f"cols has {listing(wanted[positions < 0])}; use {listing(names, 20)}."
            )
        return positions

    @property
    def bse(self) -> Any:
        return self._labelled(standard_errors(self._fit))

    @at_the_highest_maximum
    def _tests(self) -> pd.DataFrame:
        return parameter_table(self._fit, 0.05, tests_only=True)

    @property
    def tvalues(self) -> Any:
        return self._labelled(self._tests()["z"].to_numpy())

    @property
    def pvalues(self) -> Any:
        return self._labelled(self._tests()["pvalue"].to_numpy())

    def cov_params(self, *args: Any, **kwargs: Any) -> Any:
        """Return the covariance, shape (n_params, n_params). The arguments are statsmodels'."""
        cov, names = (
            self._flat("cov_params()").cov_params(*args, **kwargs),
            self._fit.setup.param_names,
        )
        if args or kwargs:
            return cov
        lacking = without_clustered_error(self._fit)
        return pd.DataFrame(np.where(lacking | lacking[:, None], np.nan, cov), names, names)

    def _intervals(self, ends: Array, names: Any) -> pd.DataFrame:
        return (_StackedIntervals if self._is_tabled else pd.DataFrame)(ends, names)

    def conf_int(self, alpha: float = 0.05, method: str | None = None) -> pd.DataFrame:
        """Return intervals of level 1 − `alpha`, shape (n_params, 2); NaN if penalised."""
        return self._intervals(
            self._table(alpha, method).iloc[:, -2:].to_numpy(), self._fit.setup.param_names
        )

    def _constraints(self, hypotheses: Any) -> tuple[Array, Array]:
        """Return R and q of R params = q."""
        return linear_hypotheses(hypotheses, self._fit.setup.param_names)

    def _tested(self, hypotheses: Any) -> tuple[Array, Array]:
        """Return the same, for Wald's test."""
        matrix, values = self._constraints(hypotheses)
        if (matrix[:, self._fit.with_an_edge].any(axis=1) & (values == 0)).any():
            self._fit.check("Wald's test of a standard deviation")
        return matrix, values

    def t_test(self, r_matrix: Any, cov_p: Any = None, use_t: bool | None = None) -> Any:
        """Test each linear hypothesis, as in ``"x1 = x2"``, on its own; see statsmodels."""
        flat, (matrix, values) = self._flat("Wald's test"), self._tested(r_matrix)
        found = flat.t_test((matrix, values), cov_p, use_t)
        by_t = cov_p is None and (self.use_t if use_t is None else use_t)
        if by_t and (few := few_clusters(self._fit, matrix)):
            factor, df = few[0].of_each(few[1])
            root, df = (
                np.sqrt(factor).reshape(np.shape(found.sd)),
                df.item() if len(df) == 1 else df,
            )
            return type(found)(
                effect=found.effect, t=found.tvalue / root, sd=found.sd * root, df_denom=df
            )
        if cov_p is None and (lacking := without_clustered_error(self._fit, matrix)).any():
            for name in ("sd", "tvalue", "statistic", "pvalue"):
                shown = getattr(found, name)
                setattr(found, name, np.where(lacking.reshape(np.shape(shown)), np.nan, shown))
        return found

    def wald_test(
        self, r_matrix: Any, cov_p: Any = None, invcov: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """Test linear hypotheses, as in ``"x1 = 0, x2 = 0"``, jointly; see statsmodels."""
        flat = self._flat("Wald's test")
        matrix, values = self._tested(r_matrix)
        by_f = cov_p is None and invcov is None and self.use_t
        if by_f and (few := few_clusters(self._fit, matrix)):
            factor, flat.df_resid = few[0].of_all(few[1])
            cov_p = factor * flat.cov_params()
        if invcov is None:
            # statsmodels judges rank in absolute terms, which mixed units would defeat.
            errors = np.sqrt(np.abs(np.diag(flat.cov_params(matrix, cov_p=cov_p))))
            errors[~(errors > 0)] = 1
            matrix, values = matrix / errors[:, None], values / errors
        if cov_p is None and invcov is None and without_clustered_error(self._fit, matrix).any():
            invcov = np.full((len(matrix),) * 2, np.nan)
        return flat.wald_test((matrix, values), cov_p, invcov, *args, **kwargs)

    def _term_rows(self) -> dict[str, Array]:
        """Return the constraint matrix that picks out each term, in all classes."""
        spec = self._spec
        starts = len(spec.names) * np.arange(spec.n_logits)
        places = {name: np.add.outer(starts, at).ravel() for name, at in spec.term_columns.items()}
        places |= self._fit.setup.attention_terms
        return {name: unit_rows(at, len(self._fit.theta)) for name, at in places.items()}

    def wald_test_terms(
        self,
        skip_single: bool = False,
        extra_constraints: Any = None,
        combine_terms: Any = None,
        scalar: bool = True,
    ) -> Any:
        """Test each term, across all classes; the arguments are statsmodels'."""
        self._flat("Wald's test")
        rows = self._term_rows()
        tests = [(name, part) for name, part in rows.items() if len(part) > 1 or not skip_single]
        for text in combine_terms or []:
            tests.append((text, np.vstack([part for name, part in rows.items() if text in name])))
        return super().wald_test_terms(True, [*tests, *(extra_constraints or [])], None, scalar)

    def t_test_pairwise(
        self, term_name: str, method: Any = "hs", alpha: float = 0.05, factor_labels: Any = None
    ) -> MultiCompResult:
        """Compare all pairs of a factor's levels, in each class; the arguments are statsmodels'."""
        spec, design = self._spec, self._spec.design
        factors = {
            term.name: (design.factors[position].levels, coding)
            for term in (design.terms if design else [])
            for position, coding in term.pieces[0]
            if design and len(term.pieces) == len(term.pieces[0]) == 1 and coding is not None
        }
        if term_name not in factors:
            raise ValueError(
                f"{term_name!r} is not a factor's main effect; those are: {listing(factors)}."
            )
        known, coding = factors[term_name]
        levels = list(known or ()) if factor_labels is None else list(factor_labels)
        if len(levels) != len(coding):
            raise ValueError(f"factor_labels must name {len(coding)} levels.")
        first, second = np.triu_indices(len(levels), 1)
        differences = np.kron(np.eye(spec.n_logits), coding[second] - coding[first])
        contrasts = differences @ self._term_rows()[term_name]
        labels = [f"{levels[b]}-{levels[a]}" for a, b in zip(first, second, strict=True)]
        if spec.classes and spec.multinomial:
            labels = [f"{pair}[{label}]" for label in spec.classes.others for pair in labels]
        table = t_test_multi(self, contrasts, method, alpha, contrast_names=labels)
        return MultiCompResult(table, contrasts, term_name, labels, coding)

    def tidy(self, alpha: float = 0.05, method: str | None = None, **options: Any) -> pd.DataFrame:
        """Return the coefficient table, a row for each parameter.

        Parameters
        ----------
        alpha : float, default 0.05
            The intervals have level 1 − `alpha`.
        method : str, optional
        **options
            As in `conf_int`. They decide the intervals and the p-values.

        Returns
        -------
        DataFrame
            ``term``, ``class`` (for `MIMNLogit`), ``coef``, ``std_err``, ``z``, ``pvalue``,
            ``ci_lower`` and ``ci_upper``; the last five are NaN after a penalised fit. With
            `use_t`, ``z`` is the t statistic. ``attrs["profiled"]`` names the parameters whose
            tests and intervals are from the profile likelihood, and not from ``std_err``.
        """
        spec, table = self._spec, self._table(alpha, method, **options)
        if spec.classes and spec.multinomial:
            table.insert(0, "class", pd.Series(spec.classes.coded[1:].repeat(len(spec.names))))
        extras = [extra.name for extra in self._fit.parameters.extras]
        table.insert(0, "term", pd.Series(spec.names * spec.n_logits + extras))
        table.attrs["profiled"] = profiled_names(self._fit, method)
        return table

    def odds_ratios(self, alpha: float = 0.05, **options: Any) -> pd.DataFrame:
        """Return exp(params), the factors on an instance's odds, shape (n_params, 4).

        Parameters
        ----------
        alpha : float, default 0.05
        **options
            As in `conf_int`, such as ``method="wald"``.

        Returns
        -------
        DataFrame
            The columns are ``odds_ratio``, ``ci_lower``, ``ci_upper`` and ``pvalue``.
        """
        self._fit.check("odds_ratios()")
        return self._ratios(alpha, options)

    def _ratios(self, alpha: float, options: dict[str, Any]) -> pd.DataFrame:
        """Return exp(coefficient) under the family's name for it, with intervals."""
        setup = self._fit.setup
        options = {"cols": setup.param_names[: setup.parameters.n_coefficients]} | options
        table = self._table(alpha, **options)
        if self._fit.ending.separated:
            warn_of_trouble(self._fit.ending)
        table = table[table.index < setup.parameters.n_coefficients]
        with np.errstate(over="ignore"):
            ratios = np.exp(table[["coef", "ci_lower", "ci_upper"]]).join(table["pvalue"])
        names = pd.Index(setup.param_names)[table.index]
        return ratios.rename(columns={"coef": setup.family.ratio}).set_axis(names)

    def contrast(self, a: Any, b: Any, alpha: float = 0.05) -> pd.DataFrame:
        """Return the coefficients of an instance's log(P_a / P_b), a row for each term.

        Parameters
        ----------
        a, b
            Two different classes; either may be the baseline.
        alpha : float, default 0.05

        Returns
        -------
        DataFrame
            The numeric columns of `tidy`.
        """
        self._fit.check("contrast()")
        spec = self._spec
        assert spec.classes is not None
        signs = np.eye(spec.n_logits + 1)[[spec.classes.code(a, "a"), spec.classes.code(b, "b")]]
        signs = (signs[0] - signs[1])[1:]
        if not signs.any():
            raise ValueError(f"Both classes are {a!r}; give two different ones.")
        end = self._fit.parameters.n_coefficients
        matrix = np.kron(signs, np.eye(len(spec.names))) @ np.eye(end, len(self._fit.theta))
        return contrast_table(self._fit, matrix, alpha).set_axis(spec.names)

    def get_nlfun(self, fun: Any) -> NoReturn:
        """Refuse, as statsmodels does."""
        raise NotImplementedError("Apply the function to the replicates of bootstrap() instead.")
