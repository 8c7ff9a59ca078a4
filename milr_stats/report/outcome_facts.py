"""What a summary says of the outcome, and of an estimated p."""

from __future__ import annotations

from typing import Any

from milr_stats.fitting.fit import Fit, fit_of
from milr_stats.likelihood.families import Cox, Ordered

# The default p. An interval that reaches it allows that one instance decides.
_DECISIVE_P = 5
# Pearson's χ² for each degree of freedom below which errors are a fifth too large.
_UNDERDISPERSED = 2 / 3


def title(fit: Fit) -> str:
    family = fit.setup.family
    name = "Ordered " + family.link.title() if isinstance(family, Ordered) else family.title.title()
    return f"Multiple-Instance {'Logit' if family.has_logits else name} Results"


def of(results: Any) -> tuple[dict[str, str], dict[str, str], list[str]]:
    """Return what the outcome adds to the left and right columns, and to the notes."""
    left, right, notes = _of_family(results)
    fit = fit_of(results)
    if fit.is_mle and (scale := fit.mle.overdispersion) is not None:
        left["Overdispersion"], right["Scale"] = "allowed for", f"{scale:.5g}"
    left |= _given(fit, trials="Trials", var_weights="Variance weights")
    tuned, at = "penalised" in fit.traits and fit.penalty.chosen_by, fit.parameters.position("p")
    if tuned and at is not None and fit.theta[at] == 0:
        notes.append("p is held at 0, the mean, since a free p did not score clearly better.")
    return left, right, notes


def _given(fit: Fit, **titles: str) -> dict[str, str]:
    """Say how each of these inputs was given, if it was."""
    sources = {title: fit.setup.spec.sources.get(name) for name, title in titles.items()}
    return {
        title: f"{one.number:g}" if one.number is not None else str(one.argument or "by bag")
        for title, one in sources.items()
        if one is not None
    }


def _of_family(results: Any) -> tuple[dict[str, str], dict[str, str], list[str]]:
    fit = fit_of(results)
    family = fit.setup.family
    if isinstance(family, Cox):
        left = {"Ties": family.ties.title()}
        if "strata" in fit.setup.spec.sources:
            left["Baseline hazards"] = f"{len(results._baseline.times)}"
        left |= _given(fit, entry="Entry")
        events = f"{fit.setup.moments.class_totals[1]:.10g}"
        return left, {"No. Events": events, "Concordance": f"{results.concordance:.3f}"}, []
    if isinstance(family, Ordered):
        cuts = ", ".join(f"{cut:.4g}" for cut in results.thresholds)
        note = f"The thresholds are {cuts}. The table has the first, then the log of each gap."
        return {"Link": family.link}, {"No. Classes": f"{family.n_classes}"}, [note]
    return _of_glm(results) if hasattr(results, "family") else ({}, {}, [])


def _of_glm(results: Any) -> tuple[dict[str, str], dict[str, str], list[str]]:
    glm, fit = results.family, fit_of(results)
    left = {"Family": type(glm).__name__, "Link": type(glm.link).__name__}
    if left["Family"] == "NegativeBinomial" and not fit.setup.family.extras:
        left["Family"] += f"({glm.alpha:g})"
    try:
        right = {
            "Deviance": f"{results.deviance:.5g}",
            "Pearson chi2": f"{results.pearson_chi2:.5g}",
        }
    except NotImplementedError:
        return left, {}, []
    if fit.setup.family.dispersion is not None:
        return left, right | {"Scale": f"{results.scale:.5g}"}, []
    ratio = results.pearson_chi2 / max(results.df_resid, 1)
    trusting = fit.is_mle and not fit.is_robust and results.nobs > 50
    if trusting and left["Family"].startswith("NegativeBinomial(") and ratio < _UNDERDISPERSED:
        note = (
            f"The counts vary {ratio:.2f} times as much as this alpha implies, so these errors are "
            "too large. dispersion='estimate' learns alpha from the data."
        )
        return left, right, [note]
    return left, right, []


def notes_on_p(lower: float, upper: float) -> list[str]:
    """Say which way an interval for p points, if there is one."""
    return [_verdict(lower, upper)] if lower <= upper else []


def _verdict(lower: float, upper: float) -> str:
    if lower > 0 or upper < 0:
        sign, side, end = ("above", "highest", upper) if lower > 0 else ("below", "lowest", -lower)
        if end < _DECISIVE_P:
            rest = ", but no one instance decides"
        else:
            rest = f", and the {side} alone may decide"
        return f"p is {sign} zero: a bag's {side} instances count for more than the others{rest}."
    if lower < -_DECISIVE_P and upper > _DECISIVE_P:
        return (
            "The data say nothing of p: they cannot tell the mean of a bag's instances (p = 0) "
            "from the highest or the lowest."
        )
    if upper > _DECISIVE_P or lower < -_DECISIVE_P:
        side = "highest" if upper > _DECISIVE_P else "lowest"
        return f"The data cannot tell the mean of a bag's instances (p = 0) from the {side}."
    return "The data agree with the mean of a bag's instances (p = 0), and no one instance decides."
