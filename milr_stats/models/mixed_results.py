"""The results of a fit with random intercepts."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from milr_stats._support import Array
from milr_stats.frames.bags.clusters import levels_of
from milr_stats.frames.bags.tables import NewData
from milr_stats.inference.intervals.widened import in_force
from milr_stats.models.glm_results import GLMResults
from milr_stats.models.likelihood_results import LikelihoodResults
from milr_stats.models.ordered_results import OrderedResults
from milr_stats.prediction.instances import uses_labels
from milr_stats.report.check_notes import with_keys_if_any


class MixedResults(LikelihoodResults, stored_as="MixedResults"):
    """The results of `fit` under random intercepts: `LikelihoodResults`, with `random_effects`.

    Unless `use_t` is false, tests and intervals allow for the number of clusters. The interval of
    a standard deviation, such as ``sd(site)``, is from the profile likelihood.
    """

    @property
    def _mixed(self) -> Any:
        return in_force(self._fit)

    @property
    def random_effects(self) -> pd.DataFrame:
        """Each cluster's effect given the data and the estimates: its ``mean`` and ``sd``.

        With two levels, the index has the level's name and then the cluster, and an inner
        cluster's effect is what it adds to the outer one's. Crossed levels have the mode as their
        ``mean``, as in lme4.
        """
        levels, size, parts = levels_of(self._spec), self._mixed.family.size_of_logit, {}
        for level in self._mixed.levels:
            name = levels[level.place].name
            table = pd.DataFrame({"mean": level.mean, "sd": level.sd}, level.ids.rename(name))
            parts[name] = size * table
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

    def _tested(self, r_matrix: Any) -> tuple[Array, Array]:
        matrix, values = self._constraints(r_matrix)
        if (matrix[:, self._fit.with_an_edge].any(axis=1) & (values == 0)).any():
            self._fit.check("Wald's test of a standard deviation")
        return matrix, values

    def t_test(self, r_matrix: Any, cov_p: Any = None, use_t: bool | None = None) -> Any:
        """Test each linear hypothesis on its own, allowing for few clusters; see statsmodels."""
        matrix, values = self._tested(r_matrix)
        found = super().t_test((matrix, values), cov_p, use_t)
        if cov_p is None and (self.use_t if use_t is None else use_t):
            factor, df = self._mixed.error_parts.of_each(self._gradients(matrix))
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
        factor, df = self._mixed.error_parts.of_all(self._gradients(matrix))
        cov = factor * self.cov_params().to_numpy()
        found = super().wald_test((matrix, values), cov, None, *args, **kwargs)
        if found.distribution != "F":
            return found
        return type(found)(F=found.fvalue, df_denom=df, df_num=found.df_num)

    def instances(self, exog: Any = None, **data: Any) -> pd.DataFrame:
        """Show which instances are responsible for their bags; see `LikelihoodResults.instances`.

        In a new cluster, probabilities and means are integrated over its effect.
        """
        new, labelled = NewData(exog, **data), uses_labels(self._mixed)
        return with_keys_if_any(self, self._apply(self._mixed.instances, new, with_labels=labelled))


class MixedGLMResults(MixedResults, GLMResults, stored_as="MixedGLMResults"):
    """The results of `MIGLM.fit` under random intercepts."""


class MixedOrderedResults(MixedResults, OrderedResults, stored_as="MixedOrderedResults"):
    """The results of `MIOrderedModel.fit` under random intercepts."""


#: What stands in for each class of results.
MIXED: dict[Any, Any] = {
    LikelihoodResults: MixedResults,
    GLMResults: MixedGLMResults,
    OrderedResults: MixedOrderedResults,
}
