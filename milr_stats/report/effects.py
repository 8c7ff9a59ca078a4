"""Marginal effects as users see them."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from milr_stats._support import check_level
from milr_stats.fitting.fit import Fit
from milr_stats.fitting.trouble import without_errors
from milr_stats.inference.effects.averages import delta_errors
from milr_stats.inference.effects.margins import marginal_effects
from milr_stats.inference.effects.population import population_effects
from milr_stats.inference.widening.draws import Spread
from milr_stats.prediction.mixed import MixedPredictor
from milr_stats.report.tables import Content, Summary


class MarginalEffects:
    """Average effects on the bags' probability or mean, with delta-method errors.

    P-values and intervals are widened if the fit's are, and use t if it does.

    Attributes
    ----------
    margeff, margeff_se, tvalues, pvalues : Series or DataFrame
        By variable or level; with several classes, a column for each.
    """

    # What the pickles of 0.1.0 lack.
    _at, _note = "overall", ""
    _df: float | None = None
    _drawn: Spread | None = None

    def __init__(
        self,
        effects: Any,
        errors: Any,
        response: str,
        at: str = "overall",
        *,
        df: float | None = None,
        drawn: Spread | None = None,
        note: str = "",
    ) -> None:
        self._at, self._note, self._df, self._drawn = at, note, df, drawn
        self.margeff, self.margeff_se, self._response = effects, errors, response
        self.tvalues = effects / errors
        self.pvalues = 0 * effects + 2 * self._reference.sf(np.abs(self.tvalues))
        if drawn is not None:
            widened = drawn.pvalues().reshape(effects.shape, order="F")
            self.pvalues = np.maximum(self.pvalues, widened)

    @property
    def _reference(self) -> Any:
        return stats.norm if self._df is None else stats.t(self._df)

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return a row for each effect (and class), with intervals of level 1 − `alpha`."""
        check_level(alpha)
        reach = self._reference.isf(alpha / 2) * self.margeff_se
        columns = {
            "dy/dx": self.margeff,
            "Std. Err.": self.margeff_se,
            "z": self.tvalues,
            "Pr(>|z|)": self.pvalues,
            "ci_lower": self.margeff - reach,
            "ci_upper": self.margeff + reach,
        }
        frame = pd.DataFrame({k: v if v.ndim == 1 else v.unstack() for k, v in columns.items()})
        if self._drawn is not None:
            frame.iloc[:, -2:] = self._drawn.widen(frame.iloc[:, -2:].to_numpy(), alpha)
        return frame

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return the intervals of `summary_frame`, in the columns 0 and 1."""
        return self.summary_frame(alpha).iloc[:, -2:].set_axis([0, 1], axis=1)

    def summary(self, alpha: float = 0.05) -> Summary:
        """Return the effects as a table for text, HTML, LaTeX or CSV."""
        test = ["z", "P>|z|"] if self._df is None else ["t", "P>|t|"]
        names = ["dy/dx", "std err", *test, f"[{alpha / 2:g}", f"{1 - alpha / 2:g}]"]
        frame = self.summary_frame(alpha).set_axis(names, axis=1)
        parts = {"": frame}
        if self.margeff.ndim == 2:
            parts = {f"{self._response}={label}": frame.loc[label] for label in self.margeff}
        tables = {heading: part.reset_index(drop=True) for heading, part in parts.items()}
        facts = {"Dep. Variable": self._response}, {"At": self._at}
        facts[1]["Inference"] = "Wald" if self._drawn is None else "widened"
        notes = [self._note] if self._note else []
        return Summary(Content("Marginal Effects", *facts, notes, list(self.margeff.index), tables))


def effects_of(fit: Fit, at: str, atexog: Any, dummy: bool) -> MarginalEffects:
    fit = fit.for_errors_of("effects")
    note = without_errors("effects") if fit.ending.separated else ""
    mixed = fit.predictor if isinstance(fit.predictor, MixedPredictor) else None
    find = population_effects if mixed else marginal_effects
    names, table, drawn = find(fit, at=at, atexog=atexog, dummy=dummy)
    parts, df = (table[..., 0], delta_errors(table[..., 1:], fit.predictor.cov)), fit.df_of_t
    if mixed:
        errors, freedom = mixed.errors(table[..., 1:], 0, df is not None)
        parts, df = (parts[0], errors), df and mixed.labelled(freedom, names).to_numpy()
        note += " Effects are averaged over the population of clusters."
    effects, errors = (fit.predictor.labelled(part, names) for part in parts)
    where = at if atexog is None else f"{at}, with atexog"
    if drawn is not None:
        places = fit.predictor.labelled(np.arange(parts[0].size).reshape(parts[0].shape), names)
        drawn = drawn._replace(quantiles=drawn.quantiles[:, places.to_numpy().ravel(order="F")])
    response = fit.setup.spec.response
    return MarginalEffects(effects, errors, response, where, df=df, drawn=drawn, note=note.strip())
