"""What every model shares: the way in, and the data that it holds."""

from __future__ import annotations

import sys
from collections import ChainMap
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from statsmodels.base.model import Model

from milr_stats._frames import is_dask
from milr_stats.bags.request import Request
from milr_stats.bags.sample import DataSummary, Sample, Spec
from milr_stats.bags.tables import FormulaData, from_arrays, from_formula
from milr_stats.engine.basis import Basis
from milr_stats.engine.blocks import Block, LocalBlocks
from milr_stats.engine.likelihood import Likelihood
from milr_stats.engine.moments import Moments
from milr_stats.models.remote import RemoteSample, read_remote
from milr_stats.pooling import Aggregate, Rule
from milr_stats.saving.files import Storable

DEFAULT_RULE = Aggregate()


class BagModel(Storable, Model):
    """Base of the models. `endog` has an entry for each bag, `exog` a row for each instance."""

    #: Whether a fit warns of trouble. Cross-validation reports on its folds in one warning.
    _warns = True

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
            The constructor's keywords. ``bags``, ``offset``, ``freq_weights``, ``sensitivity``
            and ``specificity`` may name columns.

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
        model = cls.__new__(cls)
        vars(model)["_formula_data"] = FormulaData(formula, data, subset, environment)
        cls.__init__(model, None, None, **kwargs)
        return model

    def _enter(self, endog: Any, exog: Any, request: Request, pooling: Rule) -> None:
        """Read the data. A constructor's keywords say which columns its model accepts."""
        check_rule(pooling, binary=request.response.kind != "multinomial")
        rows: Sample | RemoteSample
        if (given := vars(self).pop("_formula_data", None)) is not None:
            read = read_remote if is_dask(given.data) else from_formula
            spec, data_summary, rows = read(given, request)
        elif is_dask(exog):
            raise TypeError("Dask data enter through from_formula.")
        else:
            spec, data_summary, rows = from_arrays(endog, exog, request)
        if spec.design is not None and spec.design.clusters:
            raise NotImplementedError(
                f"{type(self).__name__} does not take random intercepts. For errors that allow "
                "for clusters, fit with cov_type='cluster'."
            )
        check_rule(pooling, spec.classes.binary)
        if "sensitivity" in spec.sources and not spec.classes.binary:
            raise ValueError("sensitivity and specificity apply to binary models only.")
        if any(source.estimated for source in spec.sources.values()):
            raise ValueError("An assay can be estimated only where people are tested again.")
        self._hold(spec, data_summary, pooling, rows)

    def _hold(
        self,
        spec: Spec,
        data_summary: DataSummary,
        rule: Rule,
        rows: Sample | RemoteSample | None,
        basis: Basis | None = None,
        moments: Moments | None = None,
        fingerprint: tuple[int, ...] | None = None,
    ) -> None:
        """Set the model up. The last three come with a saved model, and are else computed."""
        super().__init__(np.zeros(1), None)
        # statsmodels has set these for a model that counts rows; the properties below take over.
        for name in ("endog", "exog", "k_constant"):
            delattr(self, name)
        self.data.ynames, self.data.xnames = spec.response, list(spec.names)
        self.data.param_names = spec.param_names
        self._spec, self._data_summary, self._rule, self._rows = spec, data_summary, rule, rows
        self._saved_fingerprint = fingerprint
        if basis is None or moments is None:
            dense = not isinstance(rows, Sample) or isinstance(rows.exog, np.ndarray)
            self._likelihood = Likelihood.of(self._blocks(), rule, spec.n_logits, centre=dense)
            basis, moments = self._likelihood.basis, self._likelihood.moments
        self._basis, self._moments = basis, moments

    def _parts(self, with_rows: bool = True) -> dict[str, Any]:
        keep = with_rows and isinstance(self._rows, Sample)
        return {
            "spec": self._spec,
            "data_summary": self._data_summary,
            "rule": self._rule,
            "rows": self._rows if keep else None,
            "basis": self._basis,
            "moments": self._moments,
            "fingerprint": None if keep else self._fingerprint,
        }

    def _blocks(self) -> Any:
        if isinstance(self._rows, RemoteSample):
            return self._rows.blocks
        return LocalBlocks.split(Block.of(self._sample("This")), self._spec.n_logits)

    @cached_property
    def _likelihood(self) -> Likelihood:
        return Likelihood.in_basis(self._blocks(), self._rule, self._basis, self._moments)

    def _sample(self, task: str) -> Sample:
        """Return the rows, or say why `task` cannot have them."""
        if isinstance(self._rows, RemoteSample):
            raise NotImplementedError(
                f"{task} is not available on Dask data, since it needs the bags in one place. "
                "Fit a pandas DataFrame instead."
            )
        if self._rows is None:
            raise ValueError(
                f"{task} needs the training data, which were removed or not saved. Refit, or "
                "save an in-memory fit without remove_data."
            )
        return self._rows

    @cached_property
    def _fingerprint(self) -> tuple[int, ...]:
        if self._rows is None:
            return self._saved_fingerprint or ()
        return self._rows.fingerprint(self._spec)

    @property
    def pooling(self) -> Rule:
        """The rule that turns instance logits into bag logits."""
        return self._rule

    @property
    def formula(self) -> str | None:
        """The formula, or None for a model made from arrays."""
        return None if self._spec.design is None else self._spec.design.formula

    @property
    def classes(self) -> list[Any]:
        """The labels. In a binary model the positive one is last."""
        return list(self._spec.classes.labels)

    @property
    def baseline(self) -> Any:
        """The label that has no coefficients."""
        return self._spec.classes.baseline

    @property
    def nobs(self) -> float:
        """The number of bags, counting frequency weights."""
        nobs = self._moments.nobs
        return int(nobs) if nobs.is_integer() else nobs

    @property
    def bag_ids(self) -> pd.Index:
        """The bags in order of first appearance, shape (n_bags,)."""
        return self._sample("bag_ids").grouping.ids

    @cached_property
    def endog(self) -> Any:
        """Each bag's position in `classes`, shape (n_bags,); None without rows in memory."""
        if not isinstance(self._rows, Sample):
            return None
        return np.argsort(self._spec.classes.shown)[self._rows.labels]

    @cached_property
    def exog(self) -> Any:
        """The design, shape (n_instances, n_columns); None without rows in memory."""
        rows = self._rows
        return rows.grouping.ungrouped(rows.exog) if isinstance(rows, Sample) else None

    @cached_property
    def k_constant(self) -> int:
        """Whether the design holds a constant."""
        return int(self._basis.intercept is not None)


def check_rule(rule: Any, binary: bool) -> None:
    if not isinstance(rule, Rule):
        raise TypeError(
            f"pooling must be a rule, such as Aggregate(p=5) or NoisyOr(), not {rule!r}."
        )
    if rule.binary_only and not binary:
        raise ValueError(
            f"{rule!r} is for binary models only: {rule.binary_only}. Use Aggregate, Mean or "
            "Geometric."
        )
