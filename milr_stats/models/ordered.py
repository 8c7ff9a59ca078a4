"""The model of ordered classes."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import numpy as np

from milr_stats._support import Array, check_choice
from milr_stats.fitting import reference
from milr_stats.frames.bags.labels import Response
from milr_stats.frames.bags.request import Request
from milr_stats.frames.bags.sample import Spec
from milr_stats.likelihood.families import Ordered
from milr_stats.likelihood.pooling import Rule
from milr_stats.models.base import DEFAULT_RULE
from milr_stats.models.linear import LinearModel
from milr_stats.models.ordered_results import OrderedResults


class MIOrderedModel(LinearModel, stored_as="MIOrderedModel"):
    """Multiple-instance ordinal regression: each bag has a grade, a rating or a stage.

    Parameters
    ----------
    endog : array_like, shape (n_instances,)
        Each row's bag label: numbers, or an ordered categorical.
    exog : array_like or sparse matrix, shape (n_instances, n_columns)
        Without a constant, since the thresholds take its place. A formula's is dropped.
    bags, pooling, offset, counts, freq_weights, sampling_weights, missing
        As in `MILogit`.
    distr : {"logit", "probit"}

    Notes
    -----
    The thresholds follow the coefficients in ``params``, named and coded as in statsmodels: the
    first as it is, then the logarithm of each gap.
    """

    _TAKES_INTERCEPT = False
    _RESULTS = OrderedResults

    def __init__(
        self,
        endog: Any,
        exog: Any,
        bags: Any,
        *,
        distr: str = "logit",
        pooling: Rule = DEFAULT_RULE,
        offset: Any = None,
        counts: Any = None,
        freq_weights: Any = None,
        sampling_weights: Any = None,
        missing: str | None = None,
    ) -> None:
        check_choice("distr", distr, ("logit", "probit"))

        def family(spec: Spec) -> Ordered:
            labels = spec.classes.labels if spec.classes else ()
            return Ordered(tuple(f"{low}/{high}" for low, high in pairwise(labels)), distr)

        request = Request.to_fit(
            Response("ordered"),
            bags,
            missing,
            offset=offset,
            counts=counts,
            freq_weights=freq_weights,
            sampling_weights=sampling_weights,
        )
        self._enter(endog, exog, request, pooling, family)

    def transform_threshold_params(self, params: Any) -> Array:
        """Return the cuts between the classes, from −∞ to ∞, for all the `params`."""
        parameters = self._setup.parameters
        extras = parameters.to_params(self._theta(params))[parameters.n_coefficients :]
        first, *gaps = extras[: len(parameters.of_family)]
        return np.concatenate([[-np.inf], np.cumsum([first, *np.exp(gaps)]), [np.inf]])

    def fit_reference(self) -> Any:
        """Fit statsmodels' own `OrderedModel` to the bags' mean rows, for use in `compare`.

        A weighted bag is repeated, and an offset is averaged.
        """
        return reference.fit_reference(self._setup, reference.ordered)
