"""The likelihood-ratio test of one fit against a smaller one of the same bags."""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy import linalg

from milr_stats._support import Array, listing
from milr_stats.fitting.fit import Fit
from milr_stats.fitting.setup import Setup
from milr_stats.fitting.solvers.objective import Constraint
from milr_stats.frames.bags.clusters import cluster_column, levels_of
from milr_stats.frames.bags.columns import ASSAY
from milr_stats.frames.bags.sample import Sample
from milr_stats.inference.tests import ratio
from milr_stats.inference.tests.maxima import for_ratio_tests
from milr_stats.inference.tests.ratio import ChiSquareTest, calibrated
from milr_stats.inference.tests.refit import BEATEN, constraint_on, met_higher
from milr_stats.likelihood.engine.blocks import Block
from milr_stats.likelihood.engine.derivatives import Level
from milr_stats.likelihood.engine.products import dense
from milr_stats.likelihood.pooling import Aggregate, Geometric
from milr_stats.likelihood.pooling.attention import AttentionOfColumns
from milr_stats.likelihood.units.stages import stage_assays
from milr_stats.prediction.mixed import CrossedPredictor

SAME_DATA = (
    "The bags' ids, sizes, labels, trials, entries, weights and stages must agree; missing values "
    "or a subset may have dropped different rows."
)


def nested_test(full: Fit, restricted: Fit) -> ChiSquareTest:
    """Test one fit against another by the likelihood ratio, if they are nested."""
    matrix, origin = embedding(full, restricted)
    full, restricted = for_ratio_tests(full), for_ratio_tests(restricted)
    one_level = len(restricted.parameters.of_unit) == 1
    if matrix.shape[1] > len(restricted.theta) or (
        one_level and isinstance(full.predictor, CrossedPredictor)
    ):
        # The restricted fit's scale did not maximise its likelihood, or its quadrature lacks the
        # error of Laplace's approximation. So it is fitted again.
        return ratio.constraint_ratio(full, nesting_constraint(full, matrix, origin))
    test = _ratio(full, restricted, matrix, origin)
    return calibrated(full, test, nesting_constraint(full, matrix, origin))


def nesting_constraint(full: Fit, matrix: Array, origin: Array) -> Constraint:
    """Return the constraint that holds the full model to an `embedding`."""
    fixed, parameters = linalg.null_space(matrix.T).T, full.parameters
    with np.errstate(divide="ignore"):
        held = np.where(matrix.any(axis=1) & (origin == 0), 0, parameters.unreported(origin))
    return Constraint.of(parameters.gradient_in_theta(fixed), fixed @ held)


def _ratio(full: Fit, restricted: Fit, matrix: Array, origin: Array) -> ChiSquareTest:
    big, df = full.setup, len(full.theta) - len(restricted.theta)
    if full.mle.firth:
        fixed = linalg.null_space(matrix.T).T
        return ratio.plain_ratio(full, constraint_on(big.parameters, fixed, fixed @ origin))
    value = restricted.ending.llf
    if big.rows is None and big.family.dispersion is None:
        if value > full.ending.llf + BEATEN:
            met_higher(full, None, value - full.ending.llf, "The test reports zero.")
        return ChiSquareTest("Likelihood-ratio test", max(2 * (full.ending.llf - value), 0.0), df)
    theta = big.parameters.to_theta(
        matrix @ restricted.parameters.to_params(restricted.theta) + origin
    )
    if big.family.dispersion is not None:
        # Each fit has a scale of its own, so their log-likelihoods cannot be set side by side.
        value = full.likelihood.evaluate(theta, Level.VALUE).value
    return ratio.likelihood_ratio(full, value, theta, df)


def embedding(full: Fit, restricted: Fit) -> tuple[Array, Array]:
    """Return M and m such that the full model at M params + m is the restricted one, or refuse."""
    big, small = full.setup, restricted.setup
    if sorted(big.fingerprint) != sorted(small.fingerprint):
        raise ValueError(f"The fits are not nested: they are of different data. {SAME_DATA}")
    single = big.moments.n_instances == big.moments.n_bags
    spreads = [e for e in big.parameters.of_unit if e.transform == "magnitude"]
    of_rule = _fixed_extras(big, small)
    fixed = of_rule | _fixed_alpha(big, small)
    fixed |= {extra.name: 0.0 for extra in spreads if extra not in small.parameters.of_unit}
    levels = tuple(cluster_column(level).name for level in levels_of(small.spec))
    for differs, reason in (
        (big.fingerprint != small.fingerprint, "their baselines or class orders differ"),
        (
            big.rule.as_given != small.rule.as_given and not (single or of_rule),
            "their pooling rules differ; use compare()",
        ),
        (not big.family.is_like(small.family), "their families or links differ; use compare()"),
        (not _same_assay(big, small), "their assays differ"),
        (stage_assays(big.spec) != stage_assays(small.spec), "their stages' assays differ"),
        (not _same_groups(big, small, ("strata",)), "their strata differ"),
        (not _same_groups(big, small, levels), "their clusters differ"),
        (full.mle.firth != restricted.mle.firth, "only one has Firth's penalty"),
        (
            len(full.theta) <= len(restricted.theta),
            "the restricted fit must have fewer parameters; call full.lr_test(restricted)",
        ),
    ):
        if differs:
            raise ValueError(f"The fits are not nested: {reason}.")
    ours, theirs = ([extra.name for extra in one.parameters.extras] for one in (big, small))
    theirs += ["scale"] * ("scale" in ours and small.family.dispersion is not None)
    if lacking := set(theirs) - set(ours) | set(ours) - set(theirs) - set(fixed):
        raise ValueError(f"The fits are not nested: only one has {listing(sorted(lacking))}.")
    matrix, origin = _coefficient_embedding(big, small)
    kept = np.array([[a == b for b in theirs] for a in ours]).reshape(len(ours), len(theirs))
    return linalg.block_diag(matrix, kept), np.append(origin, [fixed.get(n, 0.0) for n in ours])


def _fixed_extras(big: Setup, small: Setup) -> dict[str, float]:
    """Return the values at which the restricted model holds extras of the full one."""
    ours, rule = big.rule.extras, small.rule
    if rule == Geometric():
        return {extra.name: 0.0 for extra in ours}
    if isinstance(big.rule, AttentionOfColumns) and isinstance(rule, AttentionOfColumns):
        sd, theirs = (
            dict(zip((e.name for e in r.extras), r.sd, strict=True)) for r in (big.rule, rule)
        )
        # Columns are known by their names and their spread within bags.
        same = all(np.isclose(sd.get(name, np.nan), value) for name, value in theirs.items())
        return {extra.name: 0.0 for extra in ours if extra.name not in theirs and same}
    if "free p" in big.rule.traits and isinstance(rule, Aggregate) and not rule.extras:
        return {"p": rule.p} if rule.normalize else {}
    return {}


def _fixed_alpha(big: Setup, small: Setup) -> dict[str, float]:
    """Poisson's family, and a negative binomial of a given alpha, lie within an estimated one."""
    held = getattr(small.family, "distribution", None)
    if big.parameters.position("alpha") is None or small.family.extras or held is None:
        return {}
    return {"alpha": held[1] if held[1:] else 0.0}


def _same_assay(big: Setup, small: Setup) -> bool:
    if isinstance(big.rows, Sample) and isinstance(small.rows, Sample):
        one, other = (setup.outcome("lr_test()").columns for setup in (big, small))
        if all(name in one and name in other for name in ASSAY):
            return all(np.array_equal(np.sort(one[n]), np.sort(other[n])) for n in ASSAY)
    return all(big.spec.sources.get(name) == small.spec.sources.get(name) for name in ASSAY)


def _same_groups(big: Setup, small: Setup, names: tuple[str, ...]) -> bool:
    one, other = ([setup.partition(name) for name in names] for setup in (big, small))
    if None not in one + other:
        return one == other
    return all(big.spec.sources.get(name) == small.spec.sources.get(name) for name in names)


def _signatures(setup: Setup) -> Array:
    moments = setup.moments
    return np.column_stack([moments.mean, moments.sd, moments.case_mean])


def _coefficient_embedding(big: Setup, small: Setup) -> tuple[Array, Array]:
    one, other, names = big.rows, small.rows, small.spec.names
    if isinstance(one, Sample) and isinstance(other, Sample) and _same_rows(one, other):
        columns, origin, outside = _regress(big, one, other)
    else:
        # Without rows to compare, columns are known by their names and moments.
        places = pd.Index(big.spec.names).get_indexer(names)
        ours, theirs = _signatures(big)[places], _signatures(small)
        differ = np.abs(ours - theirs) > 1e-9 * np.abs(theirs).max(axis=1, keepdims=True)
        same_offset = np.allclose(big.moments.offset_mean, small.moments.offset_mean, 1e-9, 1e-12)
        outside = np.append((places < 0) | differ.any(axis=1), not same_offset)
        columns = np.eye(len(big.spec.names))[:, places]
        origin = np.zeros(big.parameters.n_coefficients)
    if outside.any():
        raise ValueError(
            f"The fits are not nested: the full model cannot reproduce "
            f"{listing(np.array([*names, 'the offset'], dtype=object)[outside])}. Use compare()."
        )
    return np.kron(np.eye(big.spec.n_logits), columns), origin


def _same_rows(one: Sample, other: Sample) -> bool:
    return (
        one.index.equals(other.index)
        and one.grouping.ids.equals(other.grouping.ids)
        and np.array_equal(one.grouping.codes, other.grouping.codes)
    )


def _regress(big: Setup, one: Sample, other: Sample) -> tuple[Array, Array, Array]:
    """Express the restricted columns, and the difference in offsets, in the full design's."""
    basis, width = big.parameters.basis, other.model_rows.shape[1]
    gap = np.zeros((big.spec.n_logits, len(one.index)))
    for sign, offset in ((-1, Block.of(one).offset), (1, Block.of(other).offset)):
        gap += 0 if offset is None else sign * offset
    design = (dense(one.model_rows) - (0 if basis.intercept is None else basis.shift)) / basis.scale
    targets = np.column_stack([dense(other.model_rows), gap.T])
    solution = np.linalg.lstsq(design, targets, rcond=None)[0]
    misfit = np.abs(targets - design @ solution).max(axis=0)
    outside = misfit > 1e-7 * np.ptp(targets, axis=0) + 1e-10 * np.abs(targets).max(axis=0)
    params = basis.to_params(solution.T)
    return (
        params[:width].T,
        params[width:].ravel(),
        np.append(outside[:width], outside[width:].any()),
    )
