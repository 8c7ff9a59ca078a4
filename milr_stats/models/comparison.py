"""Comparing fits of the same bags."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from scipy import linalg

from milr_stats._support import Array, listing
from milr_stats.bags.columns import ASSAY
from milr_stats.bags.sample import Sample
from milr_stats.engine.products import dense
from milr_stats.inference import hypotheses
from milr_stats.inference.hypotheses import ChiSquareTest
from milr_stats.inference.refit import BEATEN, warn_of_local_optimum
from milr_stats.models.coefficients import CoefficientResults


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
    """
    if not results:
        raise ValueError("compare() needs at least one fit.")
    prints = [sorted(_fingerprint(fit)) for fit in results]
    for at, found in enumerate(prints):
        if found != prints[0]:
            raise ValueError(f"Fits 1 and {at + 1} are of different data. {_SAME_DATA}")
    table = pd.DataFrame(
        {
            "llf": [fit.llf for fit in results],
            "n_params": [getattr(fit, "df_modelwc", np.size(fit.params)) for fit in results],
        },
        [_title(fit) for fit in results] if names is None else names,
    )
    table["aic"] = 2 * table["n_params"] - 2 * table["llf"]
    table["bic"] = np.log(results[0].nobs) * table["n_params"] - 2 * table["llf"]
    return table.assign(converged=[bool(fit.mle_retvals["converged"]) for fit in results])


_SAME_DATA = (
    "The bags' ids, sizes, labels and weights must agree; missing values or a subset may have "
    "dropped different rows."
)


def _fingerprint(fit: Any) -> tuple[int, ...]:
    found = (
        fit.model._fingerprint
        if isinstance(fit, CoefficientResults)
        else getattr(fit, "_fingerprint", None)
    )
    if found is None:
        raise TypeError(
            f"Cannot compare a {type(fit).__name__}. Pass results of fit(), fit_regularized() or "
            "fit_reference() of MILogit or MIMNLogit."
        )
    return found


def _title(fit: Any) -> str:
    model = fit.model
    if not isinstance(fit, CoefficientResults):
        return f"{type(model).__name__} on bag means"
    penalty = f", alpha={fit.alpha:.3g}" if hasattr(fit, "alpha") else ""
    return f"{model.pooling!r}{penalty}{f': {model.formula}' if model.formula else ''}"


def nested_test(full: Any, restricted: Any) -> ChiSquareTest:
    """Test one fit against another by the likelihood ratio, if they are nested."""
    if type(restricted) is not type(full):
        raise ValueError(
            "lr_test() needs another fit() of the same kind of model. A reference or penalised "
            "fit is not nested in this one; use compare()."
        )
    big, small = full.model, restricted.model
    if sorted(big._fingerprint) != sorted(small._fingerprint):
        raise ValueError(f"The fits are not nested: they are of different data. {_SAME_DATA}")
    df = big.nparams - small.nparams
    single = big._moments.n_rows == big._moments.n_bags
    for differs, reason in (
        (big._fingerprint != small._fingerprint, "their baselines or class orders differ"),
        (big.pooling != small.pooling and not single, "their pooling rules differ; use compare()"),
        (not _same_assay(big, small), "their assays differ"),
        (full._details.firth != restricted._details.firth, "only one has Firth's penalty"),
        (df <= 0, "the restricted fit must have fewer parameters; call full.lr_test(restricted)"),
    ):
        if differs:
            raise ValueError(f"The fits are not nested: {reason}.")
    matrix, origin = _embedding(big, small)
    if full._details.firth:
        fixed = linalg.null_space(matrix.T).T
        return hypotheses.constraint_ratio(
            full._maximum, full._maximum.constraint(fixed, fixed @ origin)
        )
    if big._rows is None:
        if restricted.llf > full.llf + BEATEN:
            warn_of_local_optimum(restricted.llf - full.llf, "The test reports zero.")
        return ChiSquareTest("Likelihood-ratio test", max(2 * (full.llf - restricted.llf), 0.0), df)
    theta = big._theta(matrix @ restricted._flat().params + origin)
    return hypotheses.likelihood_ratio(full._maximum, restricted.llf, theta, df)


def _same_assay(big: Any, small: Any) -> bool:
    one, other = big._rows, small._rows
    if (
        isinstance(one, Sample)
        and isinstance(other, Sample)
        and one.sensitivity is not None
        and other.sensitivity is not None
    ):
        return all(
            np.array_equal(np.sort(getattr(one, n)), np.sort(getattr(other, n))) for n in ASSAY
        )
    return all(big._spec.sources.get(name) == small._spec.sources.get(name) for name in ASSAY)


def _signatures(model: Any) -> Array:
    moments = model._moments
    return np.column_stack([moments.mean, moments.sd, moments.case_mean])


def _embedding(big: Any, small: Any) -> tuple[Array, Array]:
    """Return M and m such that the full model at M params + m is the restricted one."""
    n_logits, names = big._spec.n_logits, small._spec.names
    one, other = big._rows, small._rows
    if isinstance(one, Sample) and isinstance(other, Sample) and _same_rows(one, other):
        columns, origin, outside = _regress(big, one, other)
    else:
        # Without rows to compare, columns are known by their names and moments.
        places = pd.Index(big._spec.names).get_indexer(names)
        ours, theirs = _signatures(big)[places], _signatures(small)
        differ = np.abs(ours - theirs) > 1e-9 * np.abs(theirs).max(axis=1, keepdims=True)
        same_offset = np.allclose(big._moments.offset_mean, small._moments.offset_mean, 1e-9, 1e-12)
        outside = np.append((places < 0) | differ.any(axis=1), not same_offset)
        columns, origin = np.eye(len(big._spec.names))[:, places], np.zeros(big.nparams)
    if outside.any():
        raise ValueError(
            f"The fits are not nested: the full model cannot reproduce "
            f"{listing(np.array([*names, 'the offset'], dtype=object)[outside])}. Use compare()."
        )
    return np.kron(np.eye(n_logits), columns), origin


def _same_rows(one: Sample, other: Sample) -> bool:
    return (
        one.index.equals(other.index)
        and one.grouping.ids.equals(other.grouping.ids)
        and np.array_equal(one.grouping.codes, other.grouping.codes)
    )


def _regress(big: Any, one: Sample, other: Sample) -> tuple[Array, Array, Array]:
    """Express the restricted columns, and the difference in offsets, in the full design's."""
    basis, width = big._basis, other.exog.shape[1]
    gap = np.zeros((big._spec.n_logits, len(one.index)))
    for sign, offset in ((-1, one.offset), (1, other.offset)):
        gap += 0 if offset is None else sign * offset
    design = (dense(one.exog) - basis.shift) / basis.scale
    targets = np.column_stack([dense(other.exog), gap.T])
    solution = np.linalg.lstsq(design, targets, rcond=None)[0]
    misfit = np.abs(targets - design @ solution).max(axis=0)
    outside = misfit > 1e-7 * np.ptp(targets, axis=0) + 1e-10 * np.abs(targets).max(axis=0)
    params = basis.to_params(solution.T)
    return (
        params[:width].T,
        params[width:].ravel(),
        np.append(outside[:width], outside[width:].any()),
    )
