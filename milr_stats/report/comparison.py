"""A table of fits to the same bags."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from milr_stats.fitting.fit import fit_of
from milr_stats.inference.tests.nesting import SAME_DATA
from milr_stats.likelihood.families.free_scale import FreeScale
from milr_stats.likelihood.families.glm import MEASURES


def compare(*results: Any, names: Any = None) -> pd.DataFrame:
    """Tabulate the likelihoods and information criteria of fits to the same bags.

    Parameters
    ----------
    *results
        From `fit`, `fit_regularized` or `fit_reference`. The rules and terms may differ.
    names : list of str, optional
        A row label for each fit; by default its model, rule and formula.

    Returns
    -------
    DataFrame
        ``llf``, ``n_params`` (effective, after a penalty), ``aic``, ``bic`` and ``converged``.
        Under ``sampling_weights``, ``aic`` allows for the design and there is no ``bic``.
        Beside a fit with random intercepts, which counts a measurement's scale as a parameter,
        the others count theirs too.
    """
    if not results:
        raise ValueError("compare() needs at least one fit.")
    prints = [sorted(_fingerprint(fit)) for fit in results]
    for at, found in enumerate(prints):
        if found != prints[0]:
            raise ValueError(f"Fits 1 and {at + 1} are of different data. {SAME_DATA}")
        if len({_strata(fit) for fit in results[: at + 1]} - {None}) > 1:
            raise ValueError(
                f"Fit {at + 1} has other strata than the fits before it, so its partial likelihood "
                "is of different risk sets and cannot be compared. Give all the same strata=."
            )
    table = pd.DataFrame(
        {
            "llf": [fit.llf for fit in results],
            "n_params": [getattr(fit, "df_modelwc", np.size(fit.params)) for fit in results],
        },
        [_title(fit) for fit in results] if names is None else names,
    )
    if any(not _is_reference(r) and isinstance(fit_of(r).setup.family, FreeScale) for r in results):
        table["n_params"] += [_leaves_out_scale(fit) for fit in results]
    if any(not _is_reference(fit) and fit_of(fit).setup.is_survey for fit in results):
        # Only AIC has a form that allows for a survey's design.
        table["aic"] = [fit.aic for fit in results]
        return table.assign(converged=[fit.converged for fit in results])
    table["aic"] = 2 * table["n_params"] - 2 * table["llf"]
    table["bic"] = np.log(results[0].nobs) * table["n_params"] - 2 * table["llf"]
    return table.assign(converged=[bool(fit.mle_retvals["converged"]) for fit in results])


def _is_reference(results: Any) -> bool:
    return hasattr(results, "_fingerprint")


def _fingerprint(results: Any) -> tuple[int, ...]:
    if _is_reference(results):
        return results._fingerprint
    if not hasattr(results, "df_modelwc"):
        raise TypeError(
            f"Cannot compare a {type(results).__name__}. Pass results of a regression model's "
            "fit(), fit_regularized() or fit_reference()."
        )
    return fit_of(results).setup.fingerprint


def _strata(results: Any) -> int | None:
    """Return the hash of a fit's strata: zero without any, and None if its file lacks it."""
    if _is_reference(results):
        return getattr(results, "_strata", None)
    return fit_of(results).setup.partition("strata")


def _leaves_out_scale(results: Any) -> bool:
    """Whether a fit estimated a scale that is not among its parameters."""
    if _is_reference(results):
        return type(getattr(results, "family", None)).__name__ in MEASURES
    return fit_of(results).setup.family.dispersion is not None


def _title(results: Any) -> str:
    model = results.model
    if _is_reference(results):
        return f"{type(model).__name__} on bag means"
    penalty = f", alpha={results.alpha:.3g}" if hasattr(results, "alpha") else ""
    return f"{model.pooling!r}{penalty}{f': {model.formula}' if model.formula else ''}"
