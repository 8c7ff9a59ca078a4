"""Marginal effects as users see them."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from milr_stats.fitting.fit import Fit
from milr_stats.fitting.trouble import without_errors
from milr_stats.inference.effects.margins import marginal_effects
from milr_stats.inference.intervals.estimand import Estimates
from milr_stats.report.tables import Content, Summary


class MarginalEffects:
    """Average effects on the bags' probability or mean, with delta-method errors.

    They follow from the fit's covariance, and use t if it does.

    Attributes
    ----------
    margeff, margeff_se, tvalues, pvalues : Series or DataFrame
        By variable or level; with several classes, a column for each.
    """

    def __init__(
        self, estimates: Estimates, effects: Any, response: str, at: str, note: str
    ) -> None:
        """The `estimates` run down each column of the `effects` in turn."""
        self._estimates, self._response, self._at, self._note = estimates, response, at, note
        self.margeff = effects

    @property
    def margeff_se(self) -> Any:
        return self._labelled(self._estimates.errors)

    @property
    def tvalues(self) -> Any:
        return self._labelled(self._estimates.table(0.05)["z"])

    @property
    def pvalues(self) -> Any:
        return self._labelled(self._estimates.table(0.05)["pvalue"])

    def _labelled(self, values: Any) -> Any:
        return 0 * self.margeff + np.reshape(np.asarray(values), self.margeff.shape, order="F")

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return a row for each effect (and class), with intervals of level 1 − `alpha`."""
        table = self._estimates.table(alpha)
        columns = {
            "dy/dx": self.margeff,
            "Std. Err.": self.margeff_se,
            "z": self.tvalues,
            "Pr(>|z|)": self.pvalues,
            **{end: self._labelled(table[end]) for end in ("ci_lower", "ci_upper")},
        }
        return pd.DataFrame({k: v if v.ndim == 1 else v.unstack() for k, v in columns.items()})

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return the intervals of `summary_frame`, in the columns 0 and 1."""
        return self.summary_frame(alpha).iloc[:, -2:].set_axis([0, 1], axis=1)

    def summary(self, alpha: float = 0.05) -> Summary:
        """Return the effects as a table for text, HTML, LaTeX or CSV."""
        test = ["z", "P>|z|"] if self._estimates.df is None else ["t", "P>|t|"]
        names = ["dy/dx", "std err", *test, f"[{alpha / 2:g}", f"{1 - alpha / 2:g}]"]
        frame = self.summary_frame(alpha).set_axis(names, axis=1)
        parts = {"": frame}
        if self.margeff.ndim == 2:
            parts = {f"{self._response}={label}": frame.loc[label] for label in self.margeff}
        tables = {heading: part.reset_index(drop=True) for heading, part in parts.items()}
        facts = {"Dep. Variable": self._response}, {"At": self._at}
        facts[1]["Inference"] = "widened" if self._estimates.widened else "Wald"
        notes = [self._note] if self._note else []
        return Summary(Content("Marginal Effects", *facts, notes, list(self.margeff.index), tables))


def effects_of(fit: Fit, at: str, atexog: Any, dummy: bool) -> MarginalEffects:
    fit = fit.for_errors_of("effects")
    note = without_errors("effects") if fit.ending.separated else ""
    note += " Effects are averaged over the population of clusters." * ("mixed" in fit.traits)
    names, found = marginal_effects(fit, at=at, atexog=atexog, dummy=dummy)
    places = fit.predictor.labelled(np.arange(len(found.values)).reshape(-1, len(names)), names)
    effects = fit.predictor.labelled(found.values.reshape(-1, len(names)), names)
    found = found.take(places.to_numpy().ravel(order="F"))
    where = at if atexog is None else f"{at}, with atexog"
    return MarginalEffects(found, effects, fit.setup.spec.response, where, note.strip())
