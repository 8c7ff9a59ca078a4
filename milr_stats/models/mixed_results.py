"""The results of a fit with random intercepts."""

from __future__ import annotations

from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from scipy import stats

from milr_stats._support import Array, check_level
from milr_stats.frames.bags.clusters import levels_of
from milr_stats.frames.bags.tables import NewData
from milr_stats.inference.effects.population import mixed_prevalence
from milr_stats.inference.intervals.deviations import spread_interval
from milr_stats.models.glm_results import GLMResults
from milr_stats.models.likelihood_results import LikelihoodResults
from milr_stats.models.ordered_results import OrderedResults
from milr_stats.prediction.instances import uses_labels


class MixedResults(LikelihoodResults, stored_as="MixedResults"):
    """The results of `fit` under random intercepts: `LikelihoodResults`, with `random_effects`.

    Unless `use_t` is false, tests and intervals allow for the number of clusters. The interval of
    a standard deviation, such as ``sd(site)``, is from the profile likelihood.
    """

    _LAZY: ClassVar[tuple[str, ...]] = (*LikelihoodResults._LAZY, "_usual_profiles")

    @property
    def _mixed(self) -> Any:
        return self._fit.predictor

    @property
    def random_effects(self) -> pd.DataFrame:
        """Each cluster's effect given the data and the estimates: its ``mean`` and ``sd``.

        With two levels, the index has the level's name and then the cluster, and an inner
        cluster's effect is what it adds to the outer one's.
        """
        levels, unit, parts = levels_of(self._spec), self._mixed.family.size_of_logit, {}
        for level in self._mixed.levels:
            name = levels[level.place].name
            table = pd.DataFrame({"mean": level.mean, "sd": level.sd}, level.ids.rename(name))
            parts[name] = unit * table
        if len(parts) == 1:
            return parts[name]
        names = np.repeat(list(parts), [len(part) for part in parts.values()])
        both = pd.concat(parts.values())
        return both.set_axis(pd.MultiIndex.from_arrays([names, both.index], names=["level", "id"]))

    @property
    def scale(self) -> float:
        """The dispersion, where the family has one to estimate; else one."""
        at = self._fit.parameters.position("scale")
        return 1.0 if at is None else float(self.params.iloc[at])

    def _gradients(self, matrix: Array) -> Array:
        """Return the gradients in `theta` of `matrix` @ params."""
        fit = self._fit
        return fit.parameters.gradient_in_theta(matrix * fit.parameters.rates(fit.theta))

    def _wald(self, alpha: float = 0.05) -> pd.DataFrame:
        table, fit = super()._wald(alpha), self._fit
        if not self.use_t:
            return table
        parameters, linear = fit.parameters, fit.parameters.to_linear(fit.theta)
        errors, df = self._mixed.errors(parameters.gradient_in_theta(np.eye(len(table))), 0, True)
        reach = np.outer(stats.t.isf(alpha / 2, df) * errors, [-1, 1])
        columns = ["pvalue", "ci_lower", "ci_upper"]
        ends = parameters.reported_ends(linear[:, None] + reach)
        found = np.column_stack([2 * stats.t.sf(np.abs(linear) / errors, df), ends])
        table[columns] = np.where(table[columns].isna(), np.nan, found)
        return table

    def _table(self, alpha: float = 0.05, method: str | None = None, **options: Any) -> Any:
        table = super()._table(alpha, method, **options).copy()
        if method in (None, "widened") and self.converged:
            for at in table.index.intersection(self._spreads):
                table.loc[at, ["ci_lower", "ci_upper"]] = self._profile(at, alpha)
        return table

    @property
    def _spreads(self) -> range:
        return range(len(self.params) - len(self._mixed.levels), len(self.params))

    @cached_property
    def _usual_profiles(self) -> Array:
        """The 95% intervals of the deviations, which a summary needs even without the rows."""
        found = [spread_interval(self._fit, at, 0.05) for at in self._spreads if self.converged]
        return np.array(found)

    def _profile(self, at: int, alpha: float) -> Any:
        if alpha == 0.05:
            return self._usual_profiles[self._spreads.index(at)]
        self._fit.setup.sample("A standard deviation's interval at another level than 95%")
        return spread_interval(self._fit, at, alpha)

    @property
    def pvalues(self) -> pd.Series:
        return self._labelled(super()._table()["pvalue"].to_numpy())

    def _tested(self, r_matrix: Any) -> tuple[Array, Array]:
        matrix, values = self._constraints(r_matrix)
        if (matrix[:, self._spreads].any(axis=1) & (values == 0)).any():
            self._fit.check("Wald's test of a standard deviation")
        return matrix, values

    def t_test(self, r_matrix: Any, cov_p: Any = None, use_t: bool | None = None) -> Any:
        """Test each linear hypothesis on its own, allowing for few clusters; see statsmodels."""
        matrix, values = self._tested(r_matrix)
        found = super().t_test((matrix, values), cov_p, use_t)
        if cov_p is None and (self.use_t if use_t is None else use_t):
            factor, df = self._mixed.strata.of_each(self._gradients(matrix))
            root = np.sqrt(factor).reshape(np.shape(found.sd))
            df = df.item() if len(df) == 1 else df
            return type(found)(
                effect=found.effect, t=found.tvalue / root, sd=found.sd * root, df_denom=df
            )
        return found

    def wald_test(
        self, r_matrix: Any, cov_p: Any = None, invcov: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """Test linear hypotheses jointly, allowing for few clusters; see statsmodels."""
        matrix, values = self._tested(r_matrix)
        if cov_p is not None or invcov is not None or not self.use_t:
            return super().wald_test((matrix, values), cov_p, invcov, *args, **kwargs)
        factor, df = self._mixed.strata.of_all(self._gradients(matrix))
        cov = factor * self.cov_params().to_numpy()
        found = super().wald_test((matrix, values), cov, None, *args, **kwargs)
        if found.distribution != "F":
            return found
        return type(found)(F=found.fvalue, df_denom=df, df_num=found.df_num)

    def prevalence(self, alpha: float = 0.05, *, by: Any = None) -> Any:
        """Estimate the share of instances that are positive; see `LikelihoodResults.prevalence`.

        If each group of `by` lies within one cluster, it gets that cluster's own effect. Otherwise
        the effects are integrated over, for the population's prevalence. The result's heading and
        its ``attrs["random_effects"]`` say which.
        """
        self._fit.check("prevalence()")
        check_level(alpha)
        return mixed_prevalence(self._fit.for_errors_of("prevalences"), by, alpha)

    def instances(self, exog: Any = None, **data: Any) -> pd.DataFrame:
        """Show which instances are responsible for their bags; see `LikelihoodResults.instances`.

        In a new cluster, probabilities and means are integrated over its effect.
        """
        new, labelled = NewData(exog, **data), uses_labels(self._mixed)
        return self._apply(self._mixed.instances, new, with_labels=labelled)


class MixedGLMResults(MixedResults, GLMResults, stored_as="MixedGLMResults"):
    """The results of `MIGLM.fit` under random intercepts."""

    _LAZY: ClassVar[tuple[str, ...]] = (*MixedResults._LAZY, "_misfits")


class MixedOrderedResults(MixedResults, OrderedResults, stored_as="MixedOrderedResults"):
    """The results of `MIOrderedModel.fit` under random intercepts."""


#: What stands in for each class of results.
MIXED: dict[Any, Any] = {
    LikelihoodResults: MixedResults,
    GLMResults: MixedGLMResults,
    OrderedResults: MixedOrderedResults,
}
