"""Fitting the same bags again with a fit's own options, under another rule or from a start."""

from __future__ import annotations

from milr_stats._support import Array, generator
from milr_stats.fitting.covariance import Sandwich
from milr_stats.fitting.fit import Fit
from milr_stats.fitting.mixed import with_random_effects
from milr_stats.fitting.setup import Setup
from milr_stats.fitting.solvers.maximum import Search
from milr_stats.fitting.unpenalized import fit_likelihood
from milr_stats.inference.intervals.widened import under_inference


def refitted(fit: Fit, setup: Setup, start: Array | None = None) -> Fit:
    mle, sandwich = fit.mle, Sandwich.of_fit(setup, fit.mle)
    search = Search(generator(None), start=start, n_starts=mle.n_starts)
    found = fit_likelihood(setup, search, sandwich, mle.information, mle.firth)
    found = with_random_effects(found) if "mixed" in fit.traits else found
    return found.with_details(use_t=mle.use_t, searched_freely=mle.searched_freely)


def refitted_with_inference(fit: Fit, setup: Setup, start: Array | None = None) -> Fit:
    was_automatic = (fit.mle.method == "widened") == fit.mle.rough
    asked = "auto" if was_automatic else fit.mle.method
    return under_inference(refitted(fit, setup, start), asked, fit.mle.seed)
