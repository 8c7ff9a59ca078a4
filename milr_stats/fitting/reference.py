"""statsmodels' own models on the bags' mean rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from statsmodels.discrete.discrete_model import Logit, MNLogit, NegativeBinomial
from statsmodels.duration.hazard_regression import PHReg
from statsmodels.genmod import families
from statsmodels.genmod.generalized_linear_model import GLM
from statsmodels.miscmodels.ordinal_model import OrderedModel

from milr_stats._support import MOST_CELLS, Array
from milr_stats.fitting.outline import Outline
from milr_stats.fitting.setup import Setup
from milr_stats.likelihood.engine.blocks import Block
from milr_stats.likelihood.engine.identification import check_identified
from milr_stats.likelihood.engine.likelihood import Likelihood
from milr_stats.likelihood.engine.products import dense
from milr_stats.likelihood.families import Outcome
from milr_stats.likelihood.pooling import Geometric

_INSTEAD = "Fit pooling=Geometric() instead, which is the same model."


class MeanRows(NamedTuple):
    """A row for each copy of each bag."""

    endog: pd.Series
    exog: pd.DataFrame
    offset: Array | None
    outcome: Outcome


def fit_reference(setup: Setup, fitter: Callable[[Setup, MeanRows], Any] | None = None) -> Any:
    """Fit by one of the functions below; by default `logit`."""
    setup.check("fit_reference()")
    spec, sample = setup.spec, setup.sample("fit_reference()")
    means = Block.of(sample).mean_rows()
    if (sample.weights % 1).any() or sample.weights.sum() * len(spec.names) > MOST_CELLS / 10:
        raise ValueError(
            "statsmodels' models take no weights, so the reference repeats each bag. That needs "
            f"whole-number freq_weights and at most {MOST_CELLS // 10:,} cells. {_INSTEAD}"
        )
    if not spec.names:
        raise ValueError(f"statsmodels' models need a column, and this one has none. {_INSTEAD}")
    if means.offset is not None and spec.multinomial:
        raise ValueError(f"MNLogit ignores offsets. {_INSTEAD}")
    check_identified(Likelihood.in_memory(means, Geometric(), setup.family), spec.names)
    copies = np.arange(len(sample.labels)).repeat(sample.weights.astype(np.intp))
    ids, outcome = sample.grouping.ids[copies], means.outcome.take(copies)
    rows = MeanRows(
        pd.Series(outcome.labels, ids, name=spec.response),
        pd.DataFrame(dense(means.rows)[copies], ids, spec.names),
        None if means.offset is None else means.offset[0, copies],
        outcome,
    )
    results = (fitter or logit)(setup, rows)
    # On the wrapped object, which is what statsmodels pickles.
    own = vars(getattr(results, "_results", results))
    own.update(_fingerprint=setup.fingerprint, _outline=tuple(Outline.of(setup)))
    own["_strata"] = setup.partition("strata")
    if spec.classes is not None and not spec.classes.ordered:
        own.update(classes=spec.classes.others, baseline=spec.classes.baseline)
    return results


def _as_classes(setup: Setup, endog: pd.Series) -> pd.Series:
    classes: Any = setup.spec.classes
    named = pd.Categorical.from_codes(endog, classes.coded, ordered=classes.ordered)
    return pd.Series(named, endog.index, name=endog.name)


def logit(setup: Setup, rows: MeanRows) -> Any:
    if setup.spec.multinomial:
        return MNLogit(_as_classes(setup, rows.endog), rows.exog).fit(disp=False, maxiter=100)
    if "trials" in rows.outcome.columns:
        return glm(families.Binomial(), setup, rows)
    return Logit(rows.endog, rows.exog, offset=rows.offset).fit(disp=False, maxiter=100)


def glm(family: Any, setup: Setup, rows: MeanRows) -> Any:
    endog, columns = rows.endog, rows.outcome.columns
    if "trials" in columns:
        endog = pd.DataFrame(rows.outcome.tallies()[::-1].T, endog.index, [endog.name, "failures"])
    weights = columns.get("var_weights")
    results = GLM(endog, rows.exog, family, rows.offset, var_weights=weights).fit()
    # What `compare` reads, and GLM's own solver does not record.
    results._results.mle_retvals = {"converged": results.converged}
    return results


def negative_binomial(setup: Setup, rows: MeanRows) -> Any:
    family: Any = setup.family
    if family.link[0] != "Log":
        raise ValueError(f"statsmodels estimates alpha under the log link only. {_INSTEAD}")
    model = NegativeBinomial(rows.endog, rows.exog, offset=rows.offset)
    return model.fit(maxiter=2000, gtol=1e-6, disp=False)


def ordered(setup: Setup, rows: MeanRows) -> Any:
    family: Any = setup.family
    model = OrderedModel(_as_classes(setup, rows.endog), rows.exog, rows.offset, family.link)
    # Its default, Nelder–Mead, stops far from the maximum.
    return model.fit(method="bfgs", maxiter=2000, gtol=1e-6, disp=False)


def proportional_hazards(setup: Setup, rows: MeanRows) -> Any:
    family: Any = setup.family
    status, entry, strata = map(rows.outcome.columns.get, ("status", "entry", "strata"))
    # PHReg has a bag at risk at its very entry, and takes no entry before zero.
    entry = None if entry is None else np.maximum(np.nextafter(entry, np.inf), 0)
    model = PHReg(rows.endog, rows.exog, status, entry, strata, rows.offset, family.ties)
    results = model.fit()
    # PHReg drops its solver's verdict, so judge by what one more Newton step would gain.
    score = model.score(results.params)
    results.mle_retvals = {"converged": bool(score @ results.cov_params() @ score < 1e-8)}
    results.nobs = len(rows.endog)
    return results
