"""The contract that every pooling rule has to meet."""

import dataclasses

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import sparse
from statsmodels.tools.numdiff import approx_fprime

from milr_stats import Aggregate, Attention, Geometric, Mean, MILogit, MIMNLogit, NoisyOr, Softmax
from milr_stats.likelihood.engine import blocks
from milr_stats.likelihood.pooling import Rule

RULES = [Aggregate(), Aggregate(0.5, normalize=True), NoisyOr(), Mean(), Geometric(), Softmax(3)]
CASES = [(rule, 2) for rule in RULES] + [
    (rule, 3) for rule in RULES if not isinstance(rule, NoisyOr | Softmax)
]
every_case = pytest.mark.parametrize(("rule", "n_classes"), CASES, ids=repr)


def sample(n_classes, seed=0, n_bags=150):
    rng = np.random.default_rng(seed)
    bags = np.repeat(np.arange(n_bags), rng.integers(1, 6, n_bags))
    labels = rng.integers(n_classes, size=n_bags)[bags]
    exog = sm.add_constant(rng.standard_normal((len(bags), 2)) + 0.2 * labels[:, None])
    params = rng.standard_normal(3 * (n_classes - 1))
    return labels, exog, bags, params


def model(rule, labels, exog, bags, **keywords):
    return (MILogit if labels.max() == 1 else MIMNLogit)(
        labels, exog, bags, pooling=rule, **keywords
    )


def test_every_rule_is_under_contract():
    # Attention has parameters of its own, and so a contract of its own in test_attention.py.
    assert {type(rule) for rule in RULES} | {Attention} == set(Rule.__subclasses__())


@every_case
def test_derivatives_match_finite_differences(rule, n_classes):
    labels, exog, bags, params = sample(n_classes)
    assay = {"sensitivity": 0.9, "specificity": 0.8} if n_classes == 2 else {}
    for keywords in ({}, {"offset": np.sin(bags), "freq_weights": 1 + bags % 3, **assay}):
        mod = model(rule, labels, exog + np.array([0, 5, 0]), bags, **keywords)
        assert_allclose(mod.loglikeobs(params).sum(), mod.loglike(params))
        assert_allclose(mod.score_obs(params).sum(axis=0), mod.score(params))
        numeric = approx_fprime(params, mod.loglikeobs, centered=True)
        assert_allclose(mod.score_obs(params), numeric, atol=1e-6)
        assert_allclose(
            mod.hessian(params), approx_fprime(params, mod.score, centered=True), 1e-6, 1e-5
        )


@every_case
def test_information_is_the_variance_of_the_score(rule, n_classes):
    labels, exog, bags, params = sample(n_classes)
    total = 0
    for turn in range(n_classes):
        mod = model(rule, (labels + turn) % n_classes, exog, bags)
        scores = mod.score_obs(params)
        total += (scores.T * np.exp(mod.loglikeobs(params))) @ scores
    assert_allclose(mod.information(params), total, atol=1e-10)


@every_case
def test_extreme_logits_and_a_huge_bag_stay_finite(rule, n_classes):
    bags = np.r_[np.arange(6).repeat(2), np.full(100_000, 6)]
    exog = np.r_[[1, 1, -1, -1, 1, -1] * 2, np.linspace(-1, 1, 100_000)][:, None]
    mod = model(rule, (bags + 1) % n_classes, exog, bags)
    for size in (1e4, -1e4):
        params = size * np.arange(1, n_classes)
        assert -1e10 < mod.loglike(params) < -1e3
        assert np.isfinite(mod.score(params)).all()
        assert np.isfinite(mod.hessian(params)).all()


@pytest.mark.parametrize("rule", RULES, ids=repr)
def test_single_instance_bags_are_logit(rule):
    labels, exog, _, params = sample(2)
    mod, plain = (
        model(rule, labels, exog, np.arange(len(labels))),
        sm.Logit(labels, exog).fit(disp=0),
    )
    fit = mod.fit()
    for name in ("params", "bse", "llf", "aic", "bic", "df_model", "df_resid"):
        assert_allclose(getattr(fit, name), getattr(plain, name), rtol=0, atol=1e-8)
    # One larger bag keeps the engine from taking its shortcut for single instances.
    bags = np.maximum(np.arange(len(labels)), 1)
    mixed = model(rule, labels[bags], exog, bags)
    assert_allclose(mixed.loglikeobs(params)[1:], plain.model.loglikeobs(params)[2:])


@every_case
def test_dense_sparse_and_blocked_input_agree(rule, n_classes, monkeypatch):
    labels, exog, bags, _ = sample(n_classes)
    whole = model(rule, labels, exog, bags).fit(cov_type="HC0", n_starts=1, inference="wald")
    others = [model(rule, labels, sparse.csc_matrix(exog), bags)]
    monkeypatch.setattr(blocks, "_DENSE_ROWS", 60)
    others.append(model(rule, labels, exog, bags))
    for other in others:
        fit = other.fit(cov_type="HC0", n_starts=1, inference="wald")
        assert_allclose(fit.params, whole.params, atol=1e-8)
        assert_allclose(fit.bse, whole.bse, atol=1e-8)
        assert_allclose(fit.predict(), whole.predict(), atol=1e-8)


@every_case
@pytest.mark.parametrize("seed", range(2))
def test_row_order_and_units_do_not_matter(rule, n_classes, seed):
    labels, exog, bags, _ = sample(n_classes, seed)
    order = np.random.default_rng(seed).permutation(len(bags))
    units = np.array([1, 1e8, 1e-6])
    fit = model(rule, labels, exog, bags).fit()
    moved = model(rule, labels[order], (exog * units + [0, 2e11, 0])[order], bags[order]).fit()
    assert_allclose(moved.llf, fit.llf, atol=1e-8)
    assert_allclose((moved.params.T * units).T[1:], fit.params[1:], atol=1e-7)
    assert_allclose(moved.tvalues[1:], fit.tvalues[1:], atol=1e-7)
    slopes = np.eye(3 * (n_classes - 1))[1:3]
    assert_allclose(moved.wald_test(slopes).statistic, fit.wald_test(slopes).statistic, 1e-7)


@every_case
def test_weights_equal_repeated_bags(rule, n_classes):
    labels, exog, bags, _ = sample(n_classes)
    weights = np.random.default_rng(1).integers(0, 4, bags.max() + 1)[bags]
    rows = np.concatenate([np.flatnonzero(weights > copy) for copy in range(3)])
    copies = np.concatenate([1000 * copy + bags[weights > copy] for copy in range(3)])
    weighted = model(rule, labels, exog, bags, freq_weights=weights).fit(cov_type="HC1")
    repeated = model(rule, labels[rows], exog[rows], copies).fit(cov_type="HC1")
    for name in ("params", "bse", "llf", "llnull", "nobs", "bic", "bsejac", "bsejhj"):
        assert_allclose(getattr(weighted, name), getattr(repeated, name), atol=1e-7)
    assert_allclose(weighted.get_margeff().margeff, repeated.get_margeff().margeff, atol=1e-7)
    assert_allclose(weighted.prevalence(), repeated.prevalence(), atol=1e-7)


def test_rules_are_immutable_values():
    assert Aggregate() == Aggregate(p=5.0) != Aggregate(p=5, normalize=True)
    assert len({NoisyOr(), NoisyOr(), Mean()}) == 2
    with pytest.raises(dataclasses.FrozenInstanceError):
        Aggregate().p = 1


@pytest.mark.parametrize("make", [Aggregate, Softmax])
@pytest.mark.parametrize("value", [-1, np.inf, np.nan, "5"])
def test_bad_rule_parameters_are_refused(make, value):
    with pytest.raises(ValueError, match="finite number"):
        make(value)
