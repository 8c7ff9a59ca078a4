"""What results say of their penalty."""

from __future__ import annotations

import numpy as np
import pandas as pd

from milr_stats._support import Seed, check_count, generator
from milr_stats.fitting.fit import Fit
from milr_stats.fitting.penalized import penalized_problem
from milr_stats.fitting.tuning.path import Penalized
from milr_stats.fitting.tuning.stability import nonzero_in_halves


class OfPenalty:
    """Part of `LikelihoodResults`: what only a fit by `fit_regularized` has."""

    _fit: Fit

    @property
    def alpha(self) -> float:
        """The penalty's strength."""
        return self._fit.penalty.alpha

    @property
    def attention_alpha(self) -> float | None:
        """The penalty's strength on the coefficients of `Attention`; None under other rules."""
        own = self._fit.penalty.attention_alpha or self.alpha
        return own if "attention" in self._fit.traits else None

    @property
    def L1_wt(self) -> float:
        """The share of the penalty that is the lasso's."""
        return self._fit.penalty.l1_weight

    @property
    def path(self) -> pd.DataFrame | None:
        """If alpha was chosen from the data, a row for each alpha that was tried.

        It has ``llf``, ``n_nonzero``, and ``cv_loss`` and ``cv_se``, or ``df`` and ``bic``.
        """
        return None if self._fit.penalty.table is None else self._fit.penalty.table.copy()

    @property
    def path_params(self) -> pd.DataFrame | None:
        """The parameters along that path, shape (n_alphas, n_params)."""
        table, path = self._fit.penalty.table, self._fit.penalty.path
        return (
            None
            if table is None
            else pd.DataFrame(path, table.index, self._fit.setup.param_names, copy=True)
        )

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
            problem_of(self._fit),
            outcome,
            clusters,
            self.alpha,
            nrep,
            generator(rng),
            n_jobs,
            progress,
        )
        by_column = (
            nonzero[:, : self._fit.parameters.n_coefficients]
            .reshape(nrep, self._fit.setup.spec.n_logits, -1)
            .any(axis=1)
        )
        terms = self._fit.setup.spec.term_columns
        starts = np.array([columns.start for columns in terms.values()])
        shares = np.logical_or.reduceat(by_column, starts, axis=1).mean(axis=0)
        return pd.Series(shares, list(terms), name="selected")[
            starts != self._fit.parameters.basis.intercept
        ]


def problem_of(fit: Fit) -> Penalized:
    """Return what a penalised fit minimised, at any alpha."""
    penalty = fit.penalty
    problem = penalized_problem(
        fit.setup, penalty.l1_weight, penalty.standardize, penalty.unpenalized
    )
    return problem.with_attention_alpha(penalty.attention_alpha)
