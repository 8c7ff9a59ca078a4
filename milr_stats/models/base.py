"""What every model shares: the way in, and the data that it holds."""

from __future__ import annotations

import sys
from collections import ChainMap
from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from statsmodels.base.model import Model

from milr_stats._compatibility import check_task
from milr_stats.fitting.choice import RuleChoice, sign_of_pools
from milr_stats.fitting.fit import Fit
from milr_stats.fitting.remote import RemoteSample, read_remote
from milr_stats.fitting.setup import Setup
from milr_stats.fitting.trouble import warn_of_trouble
from milr_stats.frames.bags.request import Request
from milr_stats.frames.bags.sample import DataSummary, Sample, Spec
from milr_stats.frames.bags.tables import FormulaData, from_arrays, from_formula
from milr_stats.frames.values import is_dask
from milr_stats.inference.effects.prevalence import warn_of_missing_counts
from milr_stats.likelihood.families import Binomial, Family, Multinomial
from milr_stats.likelihood.pooling import Aggregate, NoisyOr, Rule
from milr_stats.likelihood.pooling.rule import check_rule
from milr_stats.saving.files import Storable

#: This very object, as `pooling`, says that the caller named no rule.
DEFAULT_RULE = Aggregate()


class BagModel(Storable, Model):
    """Base of the models. `endog` has an entry for each bag, `exog` a row for each instance."""

    #: Whether a fit warns of trouble. Cross-validation reports on its folds in one warning.
    _warns = True
    _TAKES_INTERCEPT = True

    @classmethod
    def from_formula(
        cls, formula: str, data: Any, subset: Any = None, *, eval_env: Any = None, **kwargs: Any
    ) -> Self:
        """Create a model from a formula and long data.

        Parameters
        ----------
        formula : str
            A patsy formula. ``y ~ .`` uses every column but the label and those that the
            keywords name.
        data : DataFrame, shape (n_instances, n_columns)
            A pandas, polars or Dask frame with a row for each instance. A bag's label stands on
            all of its rows, or on just one.
        subset : array_like, optional
            A boolean mask of the rows to use, or their index labels.
        eval_env : int or dict, optional
            Where names that are not columns are found: that many frames above the caller, or a
            mapping. The default is the caller's own names.
        **kwargs
            The constructor's keywords. Those that hold data, such as ``bags`` and ``offset``,
            may name columns.

        Returns
        -------
        model
        """
        if eval_env is None or isinstance(eval_env, int):
            depth = eval_env or 0
            frame = sys._getframe(depth + 1)
            eval_env = {} if depth < 0 else ChainMap(frame.f_locals, frame.f_globals)
        environment = getattr(eval_env, "namespace", eval_env)
        # The constructor runs as usual, a subclass's too, and finds the formula waiting.
        model: Any = cls.__new__(cls)
        model._formula_data = FormulaData(formula, data, subset, environment)
        model.__init__(None, None, **kwargs)
        return model

    def _enter(self, endog: Any, exog: Any, request: Request, pooling: Rule, family: Any) -> None:
        """Read the data. `family` is one, or a function that makes it from the `Spec`."""
        check_rule(pooling)
        if isinstance(family, Family):
            family.under(pooling)
        rows: Sample | RemoteSample
        of_rule = getattr(pooling, "formula", None)
        if (given := self.__dict__.pop("_formula_data", None)) is not None:
            if is_dask(given.data):
                check_task("A Dask frame", pooling.traits)
            read = read_remote if is_dask(given.data) else from_formula
            spec, data_summary, rows = read(
                given._replace(intercept=self._TAKES_INTERCEPT, of_rule=of_rule), request
            )
        elif of_rule is not None:
            raise ValueError(
                f"{pooling!r} needs a model made by from_formula. With arrays, Attention() uses "
                "the model's own columns."
            )
        elif is_dask(exog):
            raise TypeError("Dask data enter through from_formula.")
        else:
            spec, data_summary, rows = from_arrays(endog, exog, request)
        family = family if isinstance(family, Family) else family(spec)
        if "sensitivity" in spec.sources and not isinstance(family, Binomial):
            raise ValueError("sensitivity and specificity apply to binary models only.")
        if spec.classes and isinstance(pooling, Aggregate) and data_summary.largest_bag > 1:
            spec.classes.require_baseline()
        if pooling is DEFAULT_RULE:
            self._set_parts(_under_default_rule(spec, data_summary, family, rows))
        else:
            self._set_parts(Setup.of(spec, data_summary, pooling, family, rows))
        if isinstance(pooling, NoisyOr):
            warn_of_missing_counts(self._setup)

    def _set_parts(self, setup: Setup) -> None:
        super().__init__(np.zeros(1), None)
        # statsmodels has set these for a model that counts rows; the properties below take over.
        for name in ("endog", "exog", "k_constant"):
            delattr(self, name)
        self.data.ynames, self.data.xnames = setup.spec.response, list(setup.spec.names)
        self.data.param_names = setup.param_names
        self._setup = setup

    def _parts(self, with_rows: bool = True) -> dict[str, Any]:
        return {"setup": self._setup.stored(with_rows)}

    def _results(self, kind: Callable[..., Any], fit: Fit) -> Any:
        if self._warns:
            warn_of_trouble(fit.ending)
        model = self
        if fit.setup is not self._setup:
            # The fit chose another rule. Its results get a model of their own, with any attributes.
            model = type(self).__new__(type(self))
            model.__dict__ = dict(vars(self))
            model._set_parts(fit.setup)
        return kind(model, fit.inside_bounds())

    @property
    def pooling(self) -> Rule:
        """The rule that turns the instances' predictors into the bag's.

        Where none was named a fit may choose another, which ``res.model.pooling`` then gives.
        """
        return self._setup.rule.as_given

    @property
    def formula(self) -> str | None:
        """The formula, or None for a model made from arrays."""
        design = self._setup.spec.design
        return None if design is None else design.formula

    @property
    def classes(self) -> list[Any] | None:
        """The labels, or None for a numeric response. Of two, the positive one is last."""
        classes = self._setup.spec.classes
        return None if classes is None else list(classes.labels)

    @property
    def baseline(self) -> Any:
        """The label that has no coefficients, or None for a numeric response."""
        return getattr(self._setup.spec.classes, "baseline", None)

    @property
    def nobs(self) -> float:
        """The number of bags, counting frequency weights."""
        return self._setup.nobs

    @property
    def bag_ids(self) -> pd.Index:
        """The bags in order of first appearance, shape (n_bags,)."""
        return self._setup.sample("bag_ids").grouping.ids

    @cached_property
    def endog(self) -> Any:
        """Each bag's number, or position in `classes`, shape (n_bags,); None without rows."""
        rows, classes = self._setup.rows, self._setup.spec.classes
        if not isinstance(rows, Sample):
            return None
        if classes is None or not self._setup.spec.has_codes:
            return rows.labels.copy()
        positions, untested = np.argsort(classes.shown)[rows.labels], rows.labels < 0
        return np.where(untested, np.nan, positions) if untested.any() else positions

    @cached_property
    def exog(self) -> Any:
        """The design, shape (n_instances, n_columns); None without rows in memory."""
        rows = self._setup.rows
        return rows.grouping.ungrouped(rows.model_rows) if isinstance(rows, Sample) else None

    @cached_property
    def k_constant(self) -> int:
        """Whether the design holds a constant, as a column or as a full set of dummies."""
        return self._setup.k_constant


def _under_default_rule(
    spec: Spec, summary: DataSummary, family: Family, rows: Sample | RemoteSample
) -> Setup:
    """Return the model under `NoisyOr` if its bags are tested pools, or else open to choice."""
    if (sign := sign_of_pools(spec, family)) is None:
        setup = Setup.of(spec, summary, Aggregate(), family, rows, RuleChoice())
        sign = sign_of_pools(spec, family, setup.moments.n_rows == setup.moments.n_bags)
        if sign is None:
            return setup
    return Setup.of(spec, summary, NoisyOr(), family, rows, RuleChoice((sign,)))


def family_of_classes(spec: Spec) -> Family:
    """Return the logit family of two classes, or of several."""
    return Multinomial(spec.n_logits + 1) if spec.multinomial else Binomial()
