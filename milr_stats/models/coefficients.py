"""Results that have labelled coefficients, with statsmodels' Wald inference on them."""

from __future__ import annotations

from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from statsmodels.base.model import GenericLikelihoodModelResults, LikelihoodModelResults
from statsmodels.stats.contrast import MultiCompResult, t_test_multi

from milr_stats._support import Array, check_level, listing
from milr_stats.formula.hypotheses import linear_hypotheses
from milr_stats.inference.refit import unit_rows
from milr_stats.models.results import BagResults


class _StackedIntervals(pd.DataFrame):
    """Intervals that ``summary_col`` can join to tables of terms by classes.

    It stacks those tables into three dimensions and calls ``np.hstack`` on them and this frame.
    """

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
    """Base of the results of `MILogit` and `MIMNLogit`.

    Attributes
    ----------
    params, bse, tvalues, pvalues : Series or DataFrame
        By term; for `MIMNLogit`, terms by non-baseline classes.
    """

    scale = 1.0
    _use_t = False

    def _labelled(self, flat: Array) -> Any:
        spec = self._spec
        if spec.classes.binary:
            return pd.Series(flat, spec.names)
        return pd.DataFrame(flat.reshape(spec.n_logits, -1).T, spec.names, spec.classes.coded[1:])

    @property
    def endog(self) -> Any:
        return self.model.endog

    @property
    def exog(self) -> Any:
        return self.model.exog

    @property
    def df_model(self) -> float:
        """The number of parameters other than intercepts."""
        return self.df_modelwc - self._spec.n_logits * self.k_constant

    @property
    def df_modelwc(self) -> float:
        """The number of parameters."""
        return len(self._predictor.theta)

    @property
    def df_resid(self) -> float:
        """Bags less parameters."""
        return self.nobs - self.df_modelwc

    @property
    def df_resid_inference(self) -> float:
        """The degrees of freedom of t and F: clusters less one, or else `df_resid`."""
        n_clusters = getattr(self._details, "n_clusters", None)
        return self.df_resid if n_clusters is None else n_clusters - 1

    @property
    def aic(self) -> float:
        """Akaike's information criterion."""
        return 2 * self.df_modelwc - 2 * self.llf

    @property
    def bic(self) -> float:
        """The Bayesian information criterion, which counts bags."""
        return float(np.log(self.nobs) * self.df_modelwc - 2 * self.llf)

    @cached_property
    def normalized_cov_params(self) -> Array | None:
        cov = self._predictor.cov
        return None if cov is None else self._predictor.basis.covariance(cov)

    def _flat(self, task: str | None = None) -> LikelihoodModelResults:
        """Return statsmodels' own results on flat parameters. A `task` needs their covariance."""
        if task is not None and self._predictor.cov is None:
            self._refuse(task)
        params = np.asarray(self.params).ravel(order="F")
        flat = LikelihoodModelResults(
            self.model, params, self.normalized_cov_params, use_t=self.use_t
        )
        flat.df_resid = self.df_resid_inference if self.use_t or task else np.nan
        return flat

    def _refuse(self, task: str) -> NoReturn:
        raise NotImplementedError(
            f"{task} is not available after a penalised fit: the penalty biases the estimates, so "
            "the usual errors and p-values would be wrong. Use fit(), or stability_selection()."
        )

    @property
    def bse(self) -> Any:
        return self._labelled(self._flat().bse)

    @property
    def tvalues(self) -> Any:
        return self._labelled(self._flat().tvalues)

    @property
    def pvalues(self) -> Any:
        return self._labelled(self._flat().pvalues)

    def cov_params(self, *args: Any, **kwargs: Any) -> Any:
        """Return the covariance, shape (n_params, n_params). The arguments are statsmodels'."""
        cov, names = self._flat("cov_params()").cov_params(*args, **kwargs), self._spec.param_names
        return cov if args or kwargs else pd.DataFrame(cov, names, names)

    def _intervals(self, ends: Array, names: Any) -> pd.DataFrame:
        return (pd.DataFrame if self._spec.classes.binary else _StackedIntervals)(ends, names)

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return Wald intervals of level 1 − `alpha`, shape (n_params, 2); NaN if penalised."""
        check_level(alpha)
        return self._intervals(self._flat().conf_int(alpha), self._spec.param_names)

    def _constraints(self, hypotheses: Any) -> tuple[Array, Array]:
        """Return R and q of R params = q."""
        return linear_hypotheses(hypotheses, self._spec.param_names)

    def t_test(self, r_matrix: Any, cov_p: Any = None, use_t: bool | None = None) -> Any:
        """Test each linear hypothesis, as in ``"x1 = x2"``, on its own; see statsmodels."""
        return self._flat("t_test()").t_test(self._constraints(r_matrix), cov_p, use_t)

    def wald_test(
        self, r_matrix: Any, cov_p: Any = None, invcov: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """Test linear hypotheses, as in ``"x1 = 0, x2 = 0"``, jointly; see statsmodels."""
        flat = self._flat("wald_test()")
        matrix, values = self._constraints(r_matrix)
        if invcov is None:
            # statsmodels judges rank in absolute terms, which mixed units would defeat.
            errors = np.sqrt(np.abs(np.diag(flat.cov_params(matrix, cov_p=cov_p))))
            errors[~(errors > 0)] = 1
            matrix, values = matrix / errors[:, None], values / errors
        return flat.wald_test((matrix, values), cov_p, invcov, *args, **kwargs)

    def _term_rows(self) -> dict[str, Array]:
        """Return the constraint matrix that picks out each term, in all classes."""
        spec = self._spec
        starts = len(spec.names) * np.arange(spec.n_logits)
        return {
            name: unit_rows(np.add.outer(starts, columns).ravel(), len(self._predictor.theta))
            for name, columns in spec.term_columns.items()
        }

    def wald_test_terms(
        self,
        skip_single: bool = False,
        extra_constraints: Any = None,
        combine_terms: Any = None,
        scalar: bool = True,
    ) -> Any:
        """Test each term, across all classes; the arguments are statsmodels'."""
        self._flat("wald_test_terms()")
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
        if not spec.classes.binary:
            labels = [f"{pair}[{label}]" for label in spec.classes.others for pair in labels]
        table = t_test_multi(self, contrasts, method, alpha, contrast_names=labels)
        return MultiCompResult(table, contrasts, term_name, labels, coding)

    def tidy(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return the coefficient table, a row for each parameter.

        Parameters
        ----------
        alpha : float, default 0.05
            The Wald intervals have level 1 − `alpha`.

        Returns
        -------
        DataFrame
            ``term``, ``class`` (for `MIMNLogit`), ``coef``, ``std_err``, ``z``, ``pvalue``,
            ``ci_lower`` and ``ci_upper``; the last five are NaN after a penalised fit. With
            `use_t`, ``z`` is the t statistic.
        """
        spec, table = self._spec, _wald_table(self._flat(), alpha)
        if not spec.classes.binary:
            table.insert(0, "class", spec.classes.coded[1:].repeat(len(spec.names)))
        table.insert(0, "term", spec.names * spec.n_logits)
        return table

    def odds_ratios(self, alpha: float = 0.05, **options: Any) -> pd.DataFrame:
        """Return exp(params), the factors on an instance's odds, shape (n_params, 3).

        Parameters
        ----------
        alpha : float, default 0.05
        **options
            Passed to `conf_int`, such as ``method="score"``.

        Returns
        -------
        DataFrame
            The columns are ``odds_ratio``, ``ci_lower`` and ``ci_upper``.
        """
        table = pd.DataFrame(self.conf_int(alpha, **options)).set_axis(
            ["ci_lower", "ci_upper"], axis=1
        )
        table.insert(0, "odds_ratio", pd.Series(self._flat().params, self._spec.param_names))
        with np.errstate(over="ignore"):
            return np.exp(table)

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
        spec, flat = self._spec, self._flat()
        signs = np.eye(spec.n_logits + 1)[[spec.classes.code(a, "a"), spec.classes.code(b, "b")]]
        signs = (signs[0] - signs[1])[1:]
        if not signs.any():
            raise ValueError(f"Both classes are {a!r}; give two different ones.")
        flat.params = signs @ flat.params.reshape(spec.n_logits, -1)
        if flat.normalized_cov_params is not None:
            matrix = np.kron(signs, np.eye(len(spec.names)))
            flat.normalized_cov_params = flat.cov_params(matrix)
        return _wald_table(flat, alpha).set_axis(spec.names)

    def get_nlfun(self, fun: Any) -> NoReturn:
        """Refuse, as statsmodels does."""
        raise NotImplementedError("Apply the function to the replicates of bootstrap() instead.")


def _wald_table(flat: LikelihoodModelResults, alpha: float) -> pd.DataFrame:
    check_level(alpha)
    values = [flat.params, flat.bse, flat.tvalues, flat.pvalues, *flat.conf_int(alpha).T]
    names = ["coef", "std_err", "z", "pvalue", "ci_lower", "ci_upper"]
    return pd.DataFrame(dict(zip(names, values, strict=True)))
