"""Moving results to a higher maximum, in the rare case that a later test or profile meets one."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from statsmodels.tools.sm_exceptions import ConvergenceWarning

from milr_stats._support import warn
from milr_stats.inference.tests.refit import HIGHER
from milr_stats.inference.tests.refit_like import refitted_with_inference

Method = TypeVar("Method", bound=Callable[..., Any])


def at_the_highest_maximum(method: Method) -> Method:
    """Have a method of the results start again from any higher maximum that it meets."""

    @wraps(method)
    def repeated(self: Any, *args: Any, **kwargs: Any) -> Any:
        found = method(self, *args, **kwargs)
        if (start := (old := self._fit).memo.pop(HIGHER, None)) is None:
            return found
        fit = refitted_with_inference(old, old.setup, start).inside_bounds()
        for name in {*self._lasting, "normalized_cov_params"} & set(vars(self)):
            delattr(self, name)
        self._set_parts(self.model, fit.predictor, fit.ending, fit.details, {}, {})
        warn(
            f"A further search raised the log-likelihood by {fit.ending.llf - old.ending.llf:.3g}. "
            "These results now hold that maximum, so read their estimates again.",
            ConvergenceWarning,
        )
        return repeated(self, *args, **kwargs)

    return cast(Method, repeated)
