"""How far a generalised linear fit is from the saturated one."""

from __future__ import annotations

from dataclasses import replace

from milr_stats._support import Array
from milr_stats.fitting.dispersion import pearson_chi2
from milr_stats.fitting.fit import Fit
from milr_stats.inference.tests.null_model import null_fit
from milr_stats.likelihood.engine.derivatives import BlockState
from milr_stats.likelihood.engine.likelihood import Likelihood
from milr_stats.likelihood.families import Exponential, Trials


def misfits(fit: Fit) -> dict[str, float]:
    """Return the deviance, the null model's and Pearson's χ²; none where units join bags."""
    likelihood = fit.likelihood
    if likelihood.unit.codes is not None:
        return {}
    plain, family = fit.setup.likelihood, fit.setup.family
    if isinstance(family, Exponential) and family.extras:
        # Deviances can be set side by side only at one alpha.
        plain = replace(plain, family=family.at(fit.predictor.values.family))
    null, found = null_fit(plain)
    return {
        "deviance": _deviance(likelihood, fit.theta),
        "null_deviance": _deviance(null, found.theta),
        "pearson_chi2": pearson_chi2(likelihood, fit.theta),
    }


def _deviance(likelihood: Likelihood, theta: Array) -> float:
    return float(likelihood.sum(theta, _total)[0])


def _total(state: BlockState) -> tuple[Array]:
    family, logits, outcome = state.family, state.pooled.logits, state.outcome
    if isinstance(family, Exponential):
        return (outcome.total(family.at(state.extra).deviances(logits, outcome)),)
    if isinstance(family, Trials):
        return (outcome.total(family.deviances(logits, outcome)),)
    return (-2 * outcome.total(family.loglike(logits, outcome, state.extra)),)
