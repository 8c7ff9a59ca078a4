"""What the results of every fit can do: predict, check the fit, and be saved."""

from __future__ import annotations

import os
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from statsmodels.base.model import Results

from milr_stats._support import Array, Seed, generator
from milr_stats.fitting.dispersion import reported_loglike
from milr_stats.fitting.fit import Fit
from milr_stats.fitting.records import Ending
from milr_stats.fitting.setup import setup_of
from milr_stats.frames.bags.labels import Classes
from milr_stats.frames.bags.sample import Sample
from milr_stats.frames.bags.tables import NewData
from milr_stats.frames.values import is_dask
from milr_stats.inference.checks import calibration
from milr_stats.inference.intervals.predictions import Prediction, predict
from milr_stats.inference.tests.null_model import null_fit
from milr_stats.likelihood.units.stages import has_stages
from milr_stats.models.base import BagModel
from milr_stats.prediction.instances import instances, uses_labels
from milr_stats.prediction.mixed import MixedPredictor
from milr_stats.prediction.predictor import Predictor
from milr_stats.report.check_notes import with_keys_if_any
from milr_stats.report.methods import methods
from milr_stats.saving import files as saving
from milr_stats.saving.loading import load


class BagResults(saving.Storable, Results):
    """Base of the results. An observation is a bag.

    Attributes
    ----------
    nobs : int
        The number of bags, counting frequency weights.
    llf : float
        The log-likelihood, without any penalty.
    converged : bool
    """

    #: What is computed on demand from the rows, and has to outlive them.
    _LAZY: ClassVar[tuple[str, ...]] = ("llnull",)

    @property
    def _lasting(self) -> tuple[str, ...]:
        return self._LAZY

    def __init__(self, model: BagModel, fit: Fit) -> None:
        self._set_parts(model, fit.predictor, fit.ending, fit.details, {}, fit.memo)
        if not isinstance(fit.setup.rows, Sample):
            # A Dask cluster may have closed by the time that these are asked for.
            self._parts()

    def _set_parts(
        self,
        model: BagModel,
        predictor: Predictor,
        ending: Ending,
        details: Any,
        known: Any,
        memo: Any,
    ) -> None:
        self._fit = Fit(setup_of(model), predictor, ending, details, dict(memo))
        self._spec = predictor.spec
        Results.__init__(
            self, model, self._labelled(predictor.parameters.to_params(predictor.theta))
        )
        self.mle_retvals = {"converged": ending.converged, "iterations": ending.iterations}
        self.__dict__.update(known)

    def _parts(self, with_rows: bool = True) -> dict[str, Any]:
        model, fit = self.model, self._fit
        spec = self._spec if with_rows else self._spec.without_tables()
        return {
            "model": type(model)._restore(**model._parts(with_rows)),
            "predictor": replace(fit.predictor, spec=spec),
            "ending": fit.ending,
            "details": fit.details,
            "known": {name: getattr(self, name) for name in self._lasting},
            "memo": fit.memo,
        }

    def _labelled(self, flat: Array) -> Any:
        return flat

    @property
    def nobs(self) -> float:
        return self.model.nobs

    @property
    def llf(self) -> float:
        return self._fit.ending.llf

    @property
    def converged(self) -> bool:
        return self._fit.ending.converged

    @cached_property
    def llnull(self) -> float:
        """The log-likelihood of intercepts alone, under the same rule, offset and assay."""
        null, found = null_fit(self._fit.setup.likelihood)
        if null.family.dispersion is None:
            return found.value
        return reported_loglike(null, found.theta, null.n_params)

    @property
    def prsquared(self) -> float:
        """McFadden's pseudo R-squared."""
        return 1 - self.llf / self.llnull

    def predict(self, exog: Any = None, *, which: str = "mean", **data: Any) -> Any:
        """Predict for each bag.

        Parameters
        ----------
        exog : DataFrame or array_like, optional
            New data with a row for each instance: a frame after a formula fit, else a design of
            shape (n_instances, n_columns). The default is the fitted data.
        which : {"mean", "linear", "class", "true"}
            The probability or the mean, the pooled predictor, or the likeliest label. With an
            imperfect assay, "true" is the probability of being truly positive.
        **data
            ``bags``, ``offset``, ``counts``, the assay and so on, for the new rows. Each is
            needed only if the fit took it as values and not as a column name.

        Returns
        -------
        Series or DataFrame, shape (n_bags,) or (n_bags, n_classes)
            Indexed by bag id; lazy for a Dask frame. A bag with a missing value gets NaN.
        """
        return self._apply(partial(self._fit.predictor.predict, which=which), NewData(exog, **data))

    def get_prediction(self, exog: Any = None, *, which: str = "mean", **data: Any) -> Prediction:
        """Predict with standard errors and intervals.

        Parameters
        ----------
        exog, **data
            As in `predict`.
        which : {"mean", "linear", "true", "instance"}
            As in `predict`. "instance" gives each instance's own probability, on the data's
            index; those data need no bag ids.

        Returns
        -------
        Prediction
            Its ``summary_frame()`` has a row for each bag, or for each instance.
        """
        self._fit.check("get_prediction()")
        new = NewData(exog, **data, singly=which == "instance")
        fit = self._fit.for_errors_of("predictions")
        return self._apply(partial(predict, fit, which=which), new, lazy=False)

    def instances(self, exog: Any = None, **data: Any) -> pd.DataFrame:
        """Show which instances are responsible for their bags.

        Parameters
        ----------
        exog, **data
            As in `predict`.

        Returns
        -------
        DataFrame, shape (n_instances, ...)
            On the data's index; lazy for a Dask frame. The columns are ``bag``; the instance's
            own ``logit`` and ``prob`` (under another link ``linear``, and for numbers ``mean``);
            ``weight``, its share in the bag; and ``key``, true for each bag's strongest instance
            and any that tie with it. With several classes each has its own, as in
            ``key[crack]``. Under `NoisyOr`, data with labels also get ``posterior``, the
            probability that the instance is positive given its bag's label, and with
            ``stages`` given all the tests. If the interval of an estimated p holds zero, no
            instance is a key, and a warning says so. In a new cluster of random intercepts,
            probabilities and means are integrated over its effect.
        """
        predictor, new = self._fit.predictor, NewData(exog, **data)
        if is_dask(exog) and has_stages(self._spec):
            self._fit.check("A Dask frame")
        task = (
            predictor.instances
            if isinstance(predictor, MixedPredictor)
            else partial(instances, predictor)
        )
        found = self._apply(task, new, with_labels=uses_labels(predictor))
        return with_keys_if_any(self, found)

    @property
    def fittedvalues(self) -> Any:
        """The fitted probabilities or means (not logits), a row for each bag."""
        return self.predict()

    def _apply(self, task: Any, new: NewData, **options: Any) -> Any:
        return self._fit.predictor.apply(task, self._fit.setup.rows, new, **options)

    def _classified(self, task: str) -> tuple[Array, Array, Array, Classes]:
        """Return the fitted bags' log label probabilities, labels and weights, and the classes."""
        self._fit.check(task)
        sample, predictor = self._fit.setup.sample(task), self._fit.predictor
        classes: Any = self._spec.classes
        bags, labels, weights = self._fit.setup.outcome(task).single_trials()
        return predictor.log_probabilities(sample)[:, bags], labels, weights, classes

    def _residuals(self, kind: str) -> Any:
        self._fit.check("A residual")
        fit = self._fit
        found = fit.predictor.family.residuals(kind, *fit.fitted("A residual"))
        ids = self.model.bag_ids
        return (
            pd.Series(found[0], ids) if kind == "deviance" else fit.predictor.labelled(found, ids)
        )

    def pred_table(self, threshold: float | None = None) -> pd.DataFrame:
        """Count the fitted bags by observed class (rows) and predicted class (columns).

        Parameters
        ----------
        threshold : float, optional
            For two classes, the probability above which a bag is positive. By default the
            likeliest class is predicted.
        """
        log_p, labels, weights, classes = self._classified("pred_table()")
        if threshold is not None and len(log_p) > 2:
            raise ValueError("threshold applies to two classes only; leave it out.")
        guesses = log_p.argmax(axis=0) if threshold is None else 1 * (np.exp(log_p[1]) > threshold)
        table = np.zeros((len(log_p),) * 2)
        np.add.at(table, (labels, guesses), weights)
        table = table[np.ix_(classes.shown, classes.shown)]
        return pd.DataFrame(
            table, classes.index.rename("observed"), classes.index.rename("predicted")
        )

    @property
    def resid_response(self) -> Any:
        """Outcome less its mean: a row for each bag, and a column for each of several classes."""
        return self._residuals("response")

    @property
    def resid_pearson(self) -> Any:
        """`resid_response` in standard deviations, for one copy of each bag."""
        return self._residuals("pearson")

    @property
    def resid_dev(self) -> pd.Series:
        """Deviance residuals for one copy of each bag, negative for the baseline class."""
        return self._residuals("deviance")

    def resid_quantile(self, rng: Seed = None) -> pd.Series:
        """Return randomised quantile residuals, shape (n_bags,): normal if the model holds.

        Parameters
        ----------
        rng : int or Generator, optional
            None is a fixed seed.
        """
        self._fit.check("A residual")
        # A stream of its own: data simulated from the same seed would repeat these draws.
        stream = generator(rng).spawn(1)[0]
        tails = self._fit.predictor.family.log_tails(*self._fit.fitted("A residual"))
        return pd.Series(calibration.quantile_residuals(tails, stream), self.model.bag_ids)

    def calibration_test(self, n_groups: int = 10) -> calibration.CalibrationTest:
        """Compare observed with expected labels in groups of bags (Hosmer–Lemeshow).

        Parameters
        ----------
        n_groups : int, default 10
            Groups of about equal size, by fitted probability.
        """
        log_p, labels, weights, classes = self._classified("calibration_test()")
        return calibration.hosmer_lemeshow(
            log_p, labels, weights, n_groups, classes.coded, classes.ordered
        )

    def methods(self) -> str:
        """Return a paragraph for a paper's Methods section, about this fit.

        It gives the model, the bags, the rule, the covariance and the software's version.
        """
        return methods(self)

    def save(self, fname: str | os.PathLike[str], remove_data: bool = False) -> None:
        """Write the results to a file that `milr_stats.load` reads. The results do not change.

        Parameters
        ----------
        fname : path or binary file
            An earlier file stays whole if the save is interrupted.
        remove_data : bool, default False
            Keep no training rows, nor any table that the formula reads: `load` takes those in
            ``eval_env``. Prediction on new data, Wald tests and the summary still work.
        """
        saving.save(self._restore(**self._parts(with_rows=False)) if remove_data else self, fname)

    @classmethod
    def load(cls, fname: str | os.PathLike[str]) -> Any:
        """Read saved results; see `milr_stats.load`."""
        return load(fname)

    def remove_data(self) -> None:
        """Drop the training rows from these results. Other fits of the model keep theirs."""
        self._set_parts(**self._parts(with_rows=False))
