"""The Gaussian-process model and its results."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from milr_stats._compatibility import check_task
from milr_stats._support import Seed, generator
from milr_stats.fitting.fit import Fit
from milr_stats.fitting.records import Smoothing
from milr_stats.fitting.trouble import ending
from milr_stats.fitting.tuning.folds import kept_whole
from milr_stats.fitting.tuning.length_scale import kernel_problem, tune_kernel
from milr_stats.frames.bags.labels import Response
from milr_stats.frames.bags.request import Request
from milr_stats.likelihood.engine.blocks import Block
from milr_stats.likelihood.engine.derivatives import Level
from milr_stats.likelihood.engine.identification import check_dense_size, invert_information
from milr_stats.likelihood.engine.kernel import InducingPoints, KernelMap, check_inducing
from milr_stats.likelihood.pooling import Rule
from milr_stats.likelihood.pooling.rule import is_finite_number
from milr_stats.models.base import DEFAULT_RULE, BagModel, family_of_classes
from milr_stats.models.results import BagResults
from milr_stats.prediction.predictor import Predictor
from milr_stats.report import summary
from milr_stats.report.tables import Summary


class GaussianProcessResults(BagResults, stored_as="GaussianProcessResults"):
    """The posterior mode of a Gaussian process, with Laplace intervals in `get_prediction`.

    Attributes
    ----------
    length_scale : float
        In standard deviations of the columns.
    alpha : float
        The ridge penalty. The function's prior variance is 1 / (alpha × n_bags).
    tuning : DataFrame or None
        The best ``alpha`` and its ``cv_loss`` at each length scale that was tried.
    nobs, llf, llnull, prsquared : float
    converged : bool
    """

    @property
    def length_scale(self) -> float:
        return self._fit.predictor.kernel.length_scale  # type: ignore[union-attr]

    @property
    def alpha(self) -> float:
        return self._fit.smoothing.alpha

    @property
    def tuning(self) -> pd.DataFrame | None:
        return self._fit.smoothing.table

    def _parts(self, with_rows: bool = True) -> dict[str, Any]:
        if not with_rows:
            raise ValueError(
                "A Gaussian process cannot do without its data: it predicts from its inducing "
                "points, which are training rows. Leave remove_data out, and keep the file as "
                "private as the rows; or use MILogit with splines, which needs none."
            )
        return super()._parts(with_rows)

    def summary(self) -> Summary:
        """Summarise the fit, as text, HTML, LaTeX or CSV."""
        return Summary(summary.of_gaussian_process(self))


class MIGaussianProcess(BagModel, stored_as="MIGaussianProcess"):
    """Multiple-instance classification whose instance logit is a smooth function of the row.

    The function has a Gaussian-process prior with a constant mean and a squared-exponential
    kernel on the standardised columns. Inducing points keep the cost linear in instances.

    Parameters
    ----------
    endog, exog, bags, pooling, offset, counts, freq_weights, sensitivity, specificity, missing
        As in `MILogit`. `exog` needs no constant.
    positive : optional
        For two classes, as in `MILogit`.
    baseline : optional
        For two or more classes, as in `MIMNLogit`.
    """

    def __init__(
        self,
        endog: Any,
        exog: Any,
        bags: Any,
        *,
        pooling: Rule = DEFAULT_RULE,
        positive: Any = None,
        baseline: Any = None,
        offset: Any = None,
        counts: Any = None,
        freq_weights: Any = None,
        sensitivity: Any = None,
        specificity: Any = None,
        missing: str | None = None,
    ) -> None:
        response = Response("either", positive, baseline)
        request = Request.to_fit(
            response,
            bags,
            missing,
            offset=offset,
            counts=counts,
            freq_weights=freq_weights,
            sensitivity=sensitivity,
            specificity=specificity,
        )
        self._enter(endog, exog, request, pooling, family_of_classes)
        check_task("A Gaussian process", self._setup.traits & {"mixed"})

    def fit(
        self,
        length_scale: float | str = "cv",
        alpha: float | str = "cv",
        *,
        groups: Any = None,
        n_inducing: int = 200,
        rng: Seed = None,
    ) -> GaussianProcessResults:
        """Find the posterior mode.

        Parameters
        ----------
        length_scale : float or "cv", default "cv"
            The kernel's, in standard deviations of the columns.
        alpha : float or "cv", default "cv"
            The ridge penalty. "cv" chooses by the log loss of held-out bags.
        groups : str or array_like, optional
            Bags that "cv" holds out together, such as a patient's images: a column name, or a
            value for each row or bag.
        n_inducing : int, default 200
            The number of instances that serve as inducing points; at most 5,000.
        rng : int or Generator, optional
            Seeds the inducing points and the folds. None is a fixed seed.

        Returns
        -------
        GaussianProcessResults
        """
        scale, penalty = _setting("length_scale", length_scale), _setting("alpha", alpha)
        setup = self._setup
        setup.check("A Gaussian process")
        whole, moments = Block.of(setup.sample("A Gaussian process")), setup.moments
        check_inducing(n_inducing, moments.n_rows)
        width = min(n_inducing, moments.n_rows) + 1
        check_dense_size(width * setup.spec.n_logits, "Lower n_inducing.")
        if not moments.sd.any():
            raise ValueError("A Gaussian process needs at least one column that varies.")
        draws, rule, family = generator(rng), setup.rule, setup.family
        weighted = np.flatnonzero(whole.outcome.weights > 0)
        live = whole.take(weighted)
        clusters = kept_whole(setup, groups)
        clusters = None if clusters is None else clusters[weighted]
        inducing = InducingPoints.choose(
            live.rows, live.layout, moments.mean, moments.sd, n_inducing, draws
        )
        table = None
        if scale is None or penalty is None:
            table = tune_kernel(live, rule, family, inducing, scale, penalty, draws, clusters)
            scale = float(table["cv_loss"].idxmin())
            penalty = float(table.loc[scale, "alpha"])
        kernel = KernelMap.of(inducing, scale)
        problem = kernel_problem(live, rule, family, kernel)
        found = problem.fit(penalty, draws)
        point = problem.likelihood.evaluate(found.theta, Level.EXPECTED)
        cov = invert_information(point.expected + np.diag(problem.net.at(penalty).l2))
        parameters, variance = problem.likelihood.parameters, 1 / (penalty * moments.nobs)
        fit = Fit(
            setup,
            Predictor(setup.spec, rule, family, parameters, found.theta, cov, kernel, variance),
            ending(setup, "newton", found, point.value),
            Smoothing(penalty, float((cov * point.expected).sum()), table),
        )
        return self._results(GaussianProcessResults, fit)


def _setting(name: str, value: Any) -> float | None:
    if isinstance(value, str) and value == "cv":
        return None
    if not is_finite_number(value) or value <= 0:
        raise ValueError(f"{name} must be a number above zero or 'cv', not {value!r}.")
    return float(value)
