"""What every model shares: the way in, and the data that it holds."""

from __future__ import annotations

import sys
from collections import ChainMap
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from statsmodels.base.model import Model

from milr_stats._frames import is_dask
from milr_stats.bags import training
from milr_stats.bags.arguments import Arguments
from milr_stats.bags.partitions import RemoteSample, from_dask
from milr_stats.bags.sample import Census, Sample, Spec
from milr_stats.engine.basis import Basis
from milr_stats.engine.blocks import Block, LocalBlocks
from milr_stats.engine.likelihood import Likelihood
from milr_stats.engine.moments import Moments
from milr_stats.pooling import Aggregate, Rule
from milr_stats.saving.files import Storable

DEFAULT_RULE = Aggregate()


class _Formula(NamedTuple):
    """Takes the place of `endog` on the way from `from_formula` to the constructor."""

    formula: str
    data: Any
    subset: Any
    environment: Mapping[str, Any]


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
        return cls(_Formula(formula, data, subset, environment), None, **kwargs)

    def _enter(self, endog: Any, exog: Any, arguments: Arguments, pooling: Rule) -> None:
        check_rule(pooling, binary=arguments.classes.kind != "multinomial")
        rows: Sample | RemoteSample
        if isinstance(endog, _Formula) and is_dask(endog.data):
            spec, census, rows = from_dask(*endog, arguments)
        elif isinstance(endog, _Formula):
            spec, census, rows = training.from_formula(*endog, arguments)
        elif is_dask(exog):
            raise TypeError("Dask data enter through from_formula.")
        else:
            spec, census, rows = training.from_arrays(endog, exog, arguments)
        check_rule(pooling, spec.classes.binary)
        if arguments.assay and not spec.classes.binary:
            raise ValueError("sensitivity and specificity apply to binary models only.")
        self._hold(spec, census, pooling, rows)

    def _hold(
        self,
        spec: Spec,
        census: Census,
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
        self._spec, self._census, self._rule, self._rows = spec, census, rule, rows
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
            "census": self._census,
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
        return self._rows.fingerprint(self._spec.n_logits + 1)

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
