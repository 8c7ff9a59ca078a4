"""Models whose instances' predictors are linear in the coefficients."""

from __future__ import annotations

from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, NoReturn

import numpy as np
import pandas as pd
from statsmodels.base.model import GenericLikelihoodModel

from milr_stats._support import Array, Seed, check_choice, check_level, generator, listing
from milr_stats.fitting import mixed
from milr_stats.fitting.covariance import Sandwich
from milr_stats.fitting.dispersion import as_reported
from milr_stats.fitting.fit import Fit
from milr_stats.fitting.penalized import Tuning, fit_penalized, penalized_problem
from milr_stats.fitting.reference import fit_reference
from milr_stats.fitting.setup import Setup
from milr_stats.fitting.solvers.maximum import Search
from milr_stats.fitting.tuning.folds import kept_whole
from milr_stats.fitting.unpenalized import fit_likelihood
from milr_stats.frames.bags.clusters import levels_of
from milr_stats.frames.bags.tables import NewData
from milr_stats.inference.checks.default_rule import fit_under_chosen_rule
from milr_stats.inference.intervals.sharpness import DEFAULT_GRID, ProfileP, profile_p
from milr_stats.inference.intervals.widened import under_inference
from milr_stats.likelihood.engine.derivatives import Level
from milr_stats.likelihood.engine.identification import (
    check_dense_size,
    check_identified,
)
from milr_stats.likelihood.engine.likelihood import Likelihood, Point
from milr_stats.likelihood.pooling import Aggregate
from milr_stats.models.base import BagModel
from milr_stats.models.likelihood_results import LikelihoodResults
from milr_stats.prediction.predictor import Predictor


class LinearModel(BagModel, GenericLikelihoodModel):
    """Base of the regression models. An observation is a bag."""

    _RESULTS: ClassVar[Any] = LikelihoodResults

    def initialize(self) -> None:
        """Do nothing: the degrees of freedom are worked out on demand."""

    def _set_parts(self, setup: Setup) -> None:
        super()._set_parts(setup)
        self.nparams = len(setup.parameters)

    @property
    def df_model(self) -> int:
        """The number of parameters that the model without covariates lacks."""
        return self.nparams - self._setup.n_null_params

    @property
    def df_resid(self) -> float:
        """Bags less parameters."""
        return self.nobs - self.nparams

    @property
    def freq_weights(self) -> Array:
        """Each bag's frequency, shape (n_bags,). statsmodels' sandwich functions read it."""
        sample = self._setup.sample("freq_weights")
        return self._setup.unit.of_units(
            sample.columns.get("freq_weights", np.ones(len(sample.labels)))
        )

    def _theta(self, params: Any) -> Array:
        """Take flat parameters, or a table of terms by classes, to the solvers' coordinates."""
        spec, flat_names = self._setup.spec, self._setup.param_names
        if isinstance(params, pd.Series | pd.DataFrame):
            for names in (spec.names, flat_names):
                if set(params.index) == set(names):
                    params = params.loc[names]
            if (
                params.ndim == 2
                and spec.classes
                and set(params.columns) == set(spec.classes.others)
            ):
                params = params[spec.classes.others]
        values = np.asarray(params, dtype=float)
        tabled = values.shape == (len(spec.names), spec.n_logits)
        if values.size != self.nparams or not (tabled or values.ndim == 1):
            raise ValueError(
                f"The parameters have shape {values.shape}, but the model has {self.nparams}: "
                f"{listing(flat_names)}."
                + " If a fit chose another rule, use res.model."
                * self._setup.rule_is_open
            )
        with np.errstate(all="ignore"):
            theta = self._setup.parameters.to_theta(values.ravel(order="F"))
        if not np.isfinite(theta).all():
            raise ValueError("The parameters must be finite numbers, each inside its range.")
        return theta

    def _at(self, params: Any) -> tuple[Likelihood, Array]:
        """Return the likelihood, with any scale estimated at `params` as in `GLM`, and `theta`."""
        theta = self._theta(params)
        return as_reported(self._setup.likelihood, theta, self.nparams), theta

    def _unit_weights(self, task: str) -> Array:
        weights = self._setup.sample(task).weights
        return self._setup.unit.weights(weights)

    def loglike(self, params: Any) -> float:
        """Return the log-likelihood at `params`, shape (n_params,)."""
        likelihood, theta = self._at(params)
        return likelihood.evaluate(theta, Level.VALUE).value

    def loglikeobs(self, params: Any) -> Array:
        """Return each bag's log-likelihood times its weight, shape (n_bags,)."""
        likelihood, theta = self._at(params)
        return self._unit_weights("loglikeobs") * likelihood.loglikes(theta)

    def score(self, params: Any) -> Array:
        """Return the gradient of the log-likelihood, shape (n_params,)."""
        likelihood, theta = self._at(params)
        score = likelihood.evaluate(theta, Level.SCORE).score
        return likelihood.parameters.gradient_in_params(score, theta)

    def score_obs(self, params: Any) -> Array:
        """Return each bag's score times its weight, shape (n_bags, n_params)."""
        likelihood, theta = self._at(params)
        scores = self._unit_weights("score_obs")[:, None] * likelihood.scores(theta)
        return likelihood.parameters.gradient_in_params(scores, theta)

    def hessian(self, params: Any) -> Array:
        """Return the Hessian of the log-likelihood, shape (n_params, n_params)."""
        point, theta = self._second_order(params, Level.OBSERVED)
        return -self._setup.parameters.information(point.observed, theta, point.score)

    def information(self, params: Any) -> Array:
        """Return the expected information, shape (n_params, n_params)."""
        self._setup.check("model.information()")
        point, theta = self._second_order(params, Level.EXPECTED)
        return self._setup.parameters.information(point.expected, theta)

    def _second_order(self, params: Any, level: Level) -> tuple[Point, Array]:
        check_dense_size(self.nparams, "Use fewer terms.")
        likelihood, theta = self._at(params)
        return likelihood.evaluate(theta, level), theta

    def hessian_factor(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Refuse: a bag's curvature is not one weight for each row."""
        raise NotImplementedError("A bag's curvature is not one weight a row; use hessian().")

    def expandparams(self, params: Any) -> NoReturn:
        """Refuse: there are no fixed parameters."""
        raise NotImplementedError("The model has no fixed parameters; fix one with an offset.")

    reduceparams = expandparams

    def predict(self, params: Any, exog: Any = None, *, which: str = "mean", **data: Any) -> Any:
        """Predict for each bag at `params`. The other arguments are those of ``res.predict``."""
        setup = self._setup
        setup.check("model.predict()")
        predictor = Predictor(
            setup.spec, setup.rule, setup.family, setup.parameters, self._theta(params)
        )
        return predictor.apply(
            partial(predictor.predict, which=which), setup.rows, NewData(exog, **data)
        )

    def fit(
        self,
        start_params: Any = None,
        method: str = "newton",
        maxiter: int | None = None,
        *,
        cov_type: str | None = None,
        cov_kwds: dict[str, Any] | None = None,
        scale: float | None = None,
        use_t: bool | None = None,
        inference: str = "auto",
        information: str | None = None,
        n_starts: int | None = None,
        firth: bool = False,
        rng: Seed = None,
        disp: bool = False,
        **options: Any,
    ) -> LikelihoodResults:
        """Fit by maximum likelihood.

        Where no rule was named and the data reject ``Aggregate(p=5)``, ``params`` gains ``p`` and
        ``log_size``, as far as the data identify them. ``res.model`` is the model that was fitted.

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
        cov_type : {"nonrobust", "HC0", "HC1", "HC3", "cluster", "CR1", "CR3", "survey"}, optional
            The default is "nonrobust"; for counts or trials that are overdispersed, "HC3"; and
            under ``sampling_weights`` the design-based "survey". "cluster" is the sandwich "CR1",
            or with fewer than 50 clusters the one-step jackknife "CR3".
        cov_kwds : dict, optional
            ``{"groups": ...}`` gives the clusters or sampling units, and ``"strata"`` a survey's
            strata: each a column name, or a value for each row or bag. Two columns of groups give
            two-way clustering.
        scale : 1, optional
            For counts and trials, keep the family's own variance, even if they are overdispersed.
        use_t : bool, optional
            Refer tests and intervals to t and F; by default for "CR3", "HC3" and in a survey. With
            clusters, the degrees of freedom are their number less that of the strata.
        inference : {"auto", "wald", "widened"}
            How p-values and intervals are formed. "auto" keeps Wald's where the fit shows that
            they hold, and elsewhere widens them by draws from the integrated likelihood.
        information : {"expected", "observed"}, optional
            What the covariance inverts. The default is the expected information wherever it has a
            closed form, since the observed one understates errors at large p.
        n_starts : int, optional
            The number of starts. By default it follows from the rule and the size of the data.
        firth : bool, default False
            Add Jeffreys' penalty, for less bias and finite estimates under separation. Binary
            models only.
        rng : int or Generator, optional
            Seeds the restarts and the draws. None is a fixed seed.
        disp : bool, default False
            Print how the fit ended.
        **options
            Tolerances of a `method` other than "newton", such as ``gtol``.

        Returns
        -------
        LikelihoodResults
        """
        check_choice("inference", inference, ("auto", "wald", "widened"))
        start = None if start_params is None else self._theta(start_params)
        search = Search(generator(rng), method, start, maxiter, n_starts, options)
        # From a copy, so that the restarts and the draws do not depend on each other.
        seed = int(deepcopy(search.rng).integers(2**31))
        sandwich = Sandwich.of(self._setup, cov_type, cov_kwds, scale)
        is_mixed = bool(levels_of(self._setup.spec))

        def estimate(setup: Setup, search: Search) -> Fit:
            errors = replace(sandwich, setup=setup)
            fit = fit_likelihood(setup, search, errors, information, bool(firth))
            return mixed.with_random_effects(fit) if is_mixed else fit

        fit = fit_under_chosen_rule(estimate, self._setup, search, sandwich)
        limited = any(one is not None for one in (start_params, maxiter, n_starts))
        fit = fit.with_details(searched_freely=method == "newton" and not (limited or firth))
        fit = fit if use_t is None else fit.with_details(use_t=bool(use_t))
        results = self._results(self._RESULTS, under_inference(fit, inference, seed))
        if disp:
            print(f"Converged: {results.converged}. Log-likelihood: {results.llf:.6f}.")
        return results

    def fit_regularized(
        self,
        alpha: float | str | tuple[float, float] = "cv",
        L1_wt: float = 1.0,
        standardize: bool = True,
        *,
        unpenalized: Any = None,
        groups: Any = None,
        cv_rule: str = "min",
        n_folds: int = 10,
        n_alphas: int = 50,
        start_params: Any = None,
        maxiter: int | None = None,
        n_jobs: int | None = None,
        progress: bool | None = None,
        rng: Seed = None,
    ) -> LikelihoodResults:
        """Fit with a ridge, lasso or elastic-net penalty; the intercept is free.

        Minimises −llf / n_bags + alpha ((1 − L1_wt) ‖w‖² / 2 + L1_wt ‖w‖₁).

        Parameters
        ----------
        alpha : float, "cv" or "bic", default "cv"
            The penalty's strength, or how to choose it from a path. Under `Attention` a number
            holds for both blocks, a pair gives the slopes' and then the attention's, and "cv" tunes
            them apart. Where no rule was named, "cv" and "bic" also choose between
            ``Aggregate(p=5)`` and the bags' means.
        L1_wt : float, default 1
            1 is the lasso and 0 is ridge.
        standardize : bool, default True
            Penalise the coefficients of columns scaled to unit standard deviation over the
            instances. Results are on the original scale either way.
        unpenalized : list of str, optional
            Terms, or columns of the design, that the penalty leaves alone.
        groups : str or array_like, optional
            Bags that belong together, such as a patient's images: a column name, or a value for
            each row or bag. The folds keep them whole, as does ``stability_selection()``.
            By default a column of `bags`, such as the patient, if the outcome is that column's.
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
        LikelihoodResults
        """
        self._setup.check("fit_regularized()")
        start = None if start_params is None else self._theta(start_params)
        search = Search(generator(rng), start=start, maxiter=maxiter)
        no_folds = groups is None and isinstance(alpha, str) and alpha == "bic"
        clusters = None if no_folds else kept_whole(self._setup, groups)
        tuning = Tuning(cv_rule, n_folds, n_alphas, n_jobs, progress, clusters)
        problem = penalized_problem(self._setup, L1_wt, standardize, unpenalized)
        fit = fit_penalized(self._setup, problem, alpha, tuning, search)
        return self._results(self._RESULTS, fit)

    def fit_reference(self) -> Any:
        """Fit statsmodels' own `Logit` or `MNLogit` to the bags' mean rows.

        A weighted bag is repeated, an offset is averaged, and an assay's errors are ignored.

        Returns
        -------
        LogitResults or MultinomialResults
            With two more attributes: ``baseline``, and ``classes``, the class of each column of
            ``params``.
        """
        return fit_reference(self._setup)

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
        self._setup.check("profile_p()")
        rule, likelihood = self.pooling, self._setup.likelihood
        if not isinstance(rule, Aggregate):
            raise ValueError(f"{rule!r} has no p. Make the model with pooling=Aggregate().")
        if likelihood.is_linear:
            raise ValueError("Every bag has one instance, so the likelihood does not depend on p.")
        grid = np.unique(np.asarray(DEFAULT_GRID if grid is None else grid, dtype=float))
        if len(grid) < 2 or not (np.isfinite(grid) & (grid > 0)).all():
            raise ValueError("grid must hold at least two finite values of p above zero.")
        check_identified(likelihood, self._setup.spec.names)
        return profile_p(likelihood, rule, grid, alpha, generator(rng))
