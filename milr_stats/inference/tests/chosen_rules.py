"""Nested fits of which neither named a rule, and which chose differently."""

from __future__ import annotations

from dataclasses import replace

from milr_stats.fitting.covariance import Sandwich
from milr_stats.fitting.fit import Fit
from milr_stats.fitting.solvers.objective import Constraint
from milr_stats.inference.checks.default_rule import Evidence
from milr_stats.inference.tests.nesting import embedding, nesting_constraint
from milr_stats.inference.tests.refit_like import refitted_with_inference


def chose_differently(one: Fit, other: Fit) -> bool:
    unnamed = one.setup.choice is not None and other.setup.choice is not None
    return unnamed and one.setup.rule != other.setup.rule


def under_one_rule(full: Fit, restricted: Fit) -> tuple[Fit, Constraint]:
    """Return the full model's fit under the general rule, and the constraint that drops its terms.

    The test is then of those terms alone. If only the restricted fit left the default, the further
    terms may be imitating an effect of size, so the default would not do for the full one either.
    """
    if full.setup.rule_is_open:
        full = _generalised(full, restricted)
    setup = restricted.setup.with_rule(full.setup.rule, full.setup.choice)
    # An embedding reads only how many parameters the restricted model has, and not their values.
    shell = replace(restricted.predictor, parameters=setup.parameters)
    shell = replace(shell, theta=0 * setup.parameters.scale)
    return full, nesting_constraint(
        full, *embedding(full, replace(restricted, setup=setup, predictor=shell))
    )


def _generalised(fit: Fit, like: Fit) -> Fit:
    if fit.setup.rows is None:
        fit.setup.sample("A test between fits that chose different rules")
    if (rule := Evidence(fit, Sandwich.of_fit(fit.setup, fit.mle)).general_rule()) is None:
        return fit
    return refitted_with_inference(fit, fit.setup.with_rule(rule, like.setup.choice))
