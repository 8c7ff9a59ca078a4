"""Models whose instance logits are linear in the coefficients."""

from __future__ import annotations

from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from statsmodels.base.model import GenericLikelihoodModel

from milr_stats._support import Array, Seed, check_level, generator, listing
from milr_stats.bags.tables import NewData
from milr_stats.engine.derivatives import Level
from milr_stats.engine.identification import (
    check_dense_size,
    check_identified,
    constant_direction,
)
from milr_stats.inference.sharpness import DEFAULT_GRID, ProfileP, profile_p
from milr_stats.models.base import BagModel
from milr_stats.models.fitting import fit_likelihood, fit_penalized
from milr_stats.models.likelihood_results import LikelihoodResults
from milr_stats.models.penalized_results import PenalizedResults
from milr_stats.models.reference import fit_reference
from milr_stats.pooling import Aggregate
from milr_stats.prediction.predictor import Predictor

# Up to this many columns, a design without an intercept is searched for a hidden constant.
_MOST_SEARCHED = 2_000


class LinearModel(BagModel, GenericLikelihoodModel):
    """Base of `MILogit` and `MIMNLogit`. An observation is a bag."""

    def initialize(self) -> None:
        """Do nothing: the degrees of freedom are worked out on demand."""

    def _parts(self, with_rows: bool = True) -> dict[str, Any]:
        return super()._parts(with_rows) | {"k_constant": self.k_constant}

    def _hold(self, *args: Any, k_constant: int | None = None, **kwargs: Any) -> None:
        super()._hold(*args, **kwargs)
        self.nparams = len(self._spec.param_names)
        if k_constant is not None:
            self.k_constant = k_constant

    @cached_property
    def k_constant(self) -> int:
        """Whether the design holds a constant, as a column or as a full set of dummies."""
        if self._basis.intercept is None and len(self._spec.names) > _MOST_SEARCHED:
            return 0
        return int(constant_direction(self._likelihood) is not None)

    @property
    def df_model(self) -> int:
        """The number of parameters other than intercepts."""
        return self.nparams - self._spec.n_logits * self.k_constant

    @property
    def df_resid(self) -> float:
        """Bags less parameters."""
        return self.nobs - self.nparams

    def _theta(self, params: Any) -> Array:
        """Take flat parameters, or a table of terms by classes, to the solvers' coordinates."""
        spec = self._spec
        if isinstance(params, pd.Series | pd.DataFrame):
            for names in (spec.names, spec.param_names):
                if set(params.index) == set(names):
                    params = params.loc[names]
            if params.ndim == 2 and set(params.columns) == set(spec.classes.others):
                params = params[spec.classes.others]
        values = np.asarray(params, dtype=float)
        if values.shape not in ((self.nparams,), (len(spec.names), spec.n_logits)):
            raise ValueError(
                f"The parameters have shape {values.shape}, but the model has {self.nparams}: "
                f"{listing(spec.param_names)}."
            )
        if not np.isfinite(values).all():
            raise ValueError("The parameters must be finite numbers.")
        return self._basis.to_theta(values.ravel(order="F"))

    def loglike(self, params: Any) -> float:
        """Return the log-likelihood at `params`, shape (n_params,)."""
        return self._likelihood.evaluate(self._theta(params), Level.VALUE).value

    def loglikeobs(self, params: Any) -> Array:
        """Return each bag's log-likelihood times its weight, shape (n_bags,)."""
        return self._sample("loglikeobs").weights * self._likelihood.loglikes(self._theta(params))

    def score(self, params: Any) -> Array:
        """Return the gradient of the log-likelihood, shape (n_params,)."""
        point = self._likelihood.evaluate(self._theta(params), Level.SCORE)
        return self._basis.gradient_in_params(point.score)

    def score_obs(self, params: Any) -> Array:
        """Return each bag's score times its weight, shape (n_bags, n_params)."""
        weights = self._sample("score_obs").weights[:, None]
        return weights * self._basis.gradient_in_params(
            self._likelihood.scores(self._theta(params))
        )

    def hessian(self, params: Any) -> Array:
        """Return the Hessian of the log-likelihood, shape (n_params, n_params)."""
        return -self._basis.information(self._second_order(params, Level.OBSERVED).observed)

    def information(self, params: Any) -> Array:
        """Return the expected information, shape (n_params, n_params)."""
        return self._basis.information(self._second_order(params, Level.EXPECTED).expected)

    def _second_order(self, params: Any, level: Level) -> Any:
        check_dense_size(self.nparams, "Use fewer terms.")
        return self._likelihood.evaluate(self._theta(params), level)

    def hessian_factor(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Refuse: a bag's curvature is not one weight for each row."""
        raise NotImplementedError("A bag's curvature is not one weight a row; use hessian().")

    def expandparams(self, params: Any) -> NoReturn:
        """Refuse: there are no fixed parameters."""
        raise NotImplementedError("The model has no fixed parameters; fix one with an offset.")

    reduceparams = expandparams

    def predict(self, params: Any, exog: Any = None, *, which: str = "mean", **data: Any) -> Any:
        """Predict for each bag at `params`. The other arguments are those of ``res.predict``."""
        predictor = Predictor(self._spec, self._rule, self._basis, self._theta(params))
        return predictor.apply(Predictor.predict, self._rows, NewData(exog, **data), which=which)

    def fit(
        self,
        start_params: Any = None,
        method: str = "newton",
        maxiter: int | None = None,
        *,
        cov_type: str = "nonrobust",
        cov_kwds: dict[str, Any] | None = None,
        use_t: bool = False,
        information: str = "expected",
        n_starts: int | None = None,
        firth: bool = False,
        rng: Seed = None,
        disp: bool = False,
        **options: Any,
    ) -> LikelihoodResults:
        """Fit by maximum likelihood.

        Parameters
        ----------
        start_params : array_like, shape (n_params,), optional
            Climb from here, and from nowhere else unless `n_starts` is given.
        method : str, default "newton"
            "newton" is safeguarded, with continuation and restarts. "qn-simplex" is the solver
            of He et al. (2010). statsmodels' "bfgs", "lbfgs", "cg", "ncg", "nm", "powell",
            "basinhopping" and "minimize" climb from one start.
        maxiter : int, optional
            The most iterations of one climb.
        cov_type : {"nonrobust", "HC0", "HC1", "cluster"}
        cov_kwds : dict, optional
            For "cluster", ``{"groups": ...}``: a column name, or a value for each row or bag.
        use_t : bool, default False
            Refer the coefficients' Wald tests and intervals to t and F. With clusters, these have
            one degree of freedom fewer than there are clusters.
        information : {"expected", "observed"}
            What the covariance inverts. The observed information understates errors at large p.
        n_starts : int, optional
            The number of starts. By default it follows from the rule and the size of the data.
        firth : bool, default False
            Add Jeffreys' penalty, for less bias and finite estimates under separation. Binary
            models only.
        rng : int or Generator, optional
            Seeds the restarts. None is a fixed seed.
        disp : bool, default False
            Print how the fit ended.
        **options
            Tolerances of a `method` other than "newton", such as ``gtol``.

        Returns
        -------
        LikelihoodResults
        """
        start = None if start_params is None else self._theta(start_params)
        results = fit_likelihood(
            self, start, method, maxiter, cov_type, cov_kwds, information, n_starts, firth,
            generator(rng), options,
        )  # fmt: skip
        results.use_t = use_t
        if disp:
            print(f"Converged: {results.converged}. Log-likelihood: {results.llf:.6f}.")
        return results

    def fit_regularized(
        self,
        alpha: float | str = "cv",
        L1_wt: float = 1.0,
        standardize: bool = True,
        *,
        cv_rule: str = "min",
        n_folds: int = 10,
        n_alphas: int = 50,
        start_params: Any = None,
        maxiter: int | None = None,
        n_jobs: int | None = None,
        progress: bool | None = None,
        rng: Seed = None,
    ) -> PenalizedResults:
        """Fit with a ridge, lasso or elastic-net penalty; the intercept is free.

        Minimises −llf / n_bags + alpha ((1 − L1_wt) ‖w‖² / 2 + L1_wt ‖w‖₁).

        Parameters
        ----------
        alpha : float, "cv" or "bic", default "cv"
            The penalty's strength, or how to choose it from a path.
        L1_wt : float, default 1
            1 is the lasso and 0 is ridge.
        standardize : bool, default True
            Penalise the coefficients of columns scaled to unit standard deviation over the
            instances. Results are on the original scale either way.
        cv_rule : {"min", "1se"}
            The alpha of least held-out log loss, or the largest within one standard error of it.
        n_folds : int, default 10
            Stratified folds of whole bags.
        n_alphas : int, default 50
            The length of the path.
        start_params : array_like, shape (n_params,), optional
        maxiter : int, optional
        n_jobs : int, optional
            Processes for the folds, as in joblib. A ridge fit of more than 50 parameters solves
            all its folds together instead.
        progress : bool, optional
            Show a bar; by default only when the folds are slow.
        rng : int or Generator, optional
            Seeds folds and restarts. None is a fixed seed.

        Returns
        -------
        PenalizedResults
        """
        start = None if start_params is None else self._theta(start_params)
        return fit_penalized(
            self, alpha, L1_wt, standardize, cv_rule, n_folds, n_alphas, start, maxiter, n_jobs,
            progress, generator(rng),
        )  # fmt: skip

    def fit_reference(self) -> Any:
        """Fit statsmodels' own `Logit` or `MNLogit` to the bags' mean rows.

        A weighted bag is repeated, an offset is averaged, and an assay's errors are ignored.

        Returns
        -------
        LogitResults or MultinomialResults
            With two more attributes: ``baseline``, and ``classes``, the class of each column of
            ``params``.
        """
        return fit_reference(self._spec, self._sample("fit_reference()"), self._fingerprint)

    def profile_p(self, grid: Any = None, alpha: float = 0.05, rng: Seed = None) -> ProfileP:
        """Profile the likelihood over the sharpness p of the `Aggregate` rule.

        Parameters
        ----------
        grid : array_like, optional
            The values of p to fit; by default twelve from 0.1 to 500.
        alpha : float, default 0.05
            The interval has level 1 − `alpha`.
        rng : int or Generator, optional

        Returns
        -------
        ProfileP
        """
        check_level(alpha)
        if not isinstance(self._rule, Aggregate):
            raise ValueError(f"{self._rule!r} has no p. Make the model with pooling=Aggregate().")
        if self._likelihood.is_linear:
            raise ValueError("Every bag has one instance, so the likelihood does not depend on p.")
        grid = np.unique(np.asarray(DEFAULT_GRID if grid is None else grid, dtype=float))
        if len(grid) < 2 or not (np.isfinite(grid) & (grid > 0)).all():
            raise ValueError("grid must hold at least two finite values of p above zero.")
        check_identified(self._likelihood, self._spec.names)
        return profile_p(self._likelihood, self._rule, grid, alpha, generator(rng))
