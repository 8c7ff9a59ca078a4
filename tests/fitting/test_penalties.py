import numpy as np
import pandas as pd
import pytest
from scipy import optimize, sparse
from sklearn.linear_model import LogisticRegression

from milr_stats import Aggregate, Geometric, Mean, MILogit, MIMNLogit, NoisyOr, Softmax, datasets
from milr_stats.fitting.tuning.folds import weighted_folds
from milr_stats.fitting.tuning.held_out import folds_go_together, held_out_fits
from milr_stats.fitting.tuning.path import Penalized
from milr_stats.likelihood.engine.blocks import Block

TRUTH = np.r_[-2.5, 1.5, -1.5, np.zeros(10)]


def design(data):
    return np.column_stack([np.ones(len(data)), data.filter(like="x")])


def worst_violation(model, fit, exog, standardize=True):
    """The distance from the optimality conditions, from the model's public score."""
    params = np.asarray(fit.params).reshape(exog.shape[1], -1)
    score = model.score(params).reshape(params.shape, order="F") / model.nobs
    scale = np.r_[0, exog[:, 1:].std(axis=0) if standardize else np.ones(len(params) - 1)][:, None]
    smooth = score - fit.alpha * (1 - fit.L1_wt) * scale**2 * params
    bound = fit.alpha * fit.L1_wt * scale
    return np.where(params == 0, abs(smooth) - bound, abs(smooth - bound * np.sign(params))).max()


@pytest.mark.parametrize("l1", [0, 0.5, 1])
@pytest.mark.parametrize("rule", [Aggregate(), NoisyOr(), Mean(), Geometric(), Softmax(3)], ids=str)
def test_optimality_conditions_hold_under_every_rule(rule, l1):
    data = datasets.make_bags(200, TRUTH, rng=1)
    exog = design(data) * np.r_[1, np.geomspace(0.1, 10, 12)]
    model = MILogit(data["label"], exog, data["bag"], pooling=rule)
    fit = model.fit_regularized(0.04, l1)
    assert fit.converged
    assert worst_violation(model, fit, exog) < 1e-6
    assert (fit.params == 0).any() == (l1 > 0)


@pytest.mark.parametrize("l1", [0, 1])
@pytest.mark.parametrize("rule", [Aggregate(), Mean(), Geometric()], ids=str)
def test_optimality_conditions_hold_with_three_classes(rule, l1):
    data = datasets.make_bags(300, np.column_stack([TRUTH, TRUTH[[0, *range(12, 0, -1)]]]), rng=2)
    model = MIMNLogit(data["label"], design(data), data["bag"], pooling=rule)
    fit = model.fit_regularized(0.01, l1, standardize=False)
    assert worst_violation(model, fit, design(data), standardize=False) < 1e-6


@pytest.mark.parametrize(("l1", "alpha"), [(0, 0.05), (1, 0.02), (0.02, 0.01)])
def test_a_wide_sparse_design_equals_the_dense_one(l1, alpha):
    rng = np.random.default_rng(3)
    exog = rng.exponential(size=(480, 900)) * (rng.random((480, 900)) < 0.03)
    exog[:, 0], bags = 1, np.arange(480) // 6
    labels = (bags % 2).astype(int)
    models = [
        MILogit(labels, x, bags, pooling=Aggregate(1)) for x in (exog, sparse.csc_matrix(exog))
    ]
    fits = [model.fit_regularized(alpha, l1) for model in models]
    np.testing.assert_allclose(fits[0].params, fits[1].params, atol=1e-4)
    assert fits[1].converged
    assert worst_violation(models[1], fits[1], exog) < 1e-6


def test_a_sparse_design_is_never_made_dense():
    # Dense, this design would take 160 GB.
    rng, n_rows, width = np.random.default_rng(0), 100_000, 200_000
    columns = np.column_stack([np.zeros(n_rows, int), rng.integers(1, width, (n_rows, 2))])
    exog = sparse.csr_array((np.ones(3 * n_rows), (np.arange(n_rows).repeat(3), columns.ravel())))
    bags = np.arange(n_rows) // 10
    fit = MILogit(bags % 2, exog, bags).fit_regularized(5, L1_wt=0)
    assert fit.converged
    assert fit.llf > fit.llnull
    assert "largest standardised coefficients" in str(fit.summary())


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")
@pytest.mark.parametrize("l1", [0, 0.4, 1])
def test_single_instances_agree_with_scikit_learn(l1):
    data = datasets.make_bags(300, TRUTH / 2, bag_size=1)
    fit = MILogit(data["label"], design(data), None).fit_regularized(0.02, l1, standardize=False)
    peer = LogisticRegression(C=1 / (0.02 * 300), l1_ratio=l1, solver="saga", tol=1e-12)
    # Releases before 1.8 read l1_ratio only under this penalty.
    peer.set_params(
        max_iter=10_000, **{"penalty": "elasticnet"} if hasattr(peer, "penalty") else {}
    )
    peer.fit(design(data)[:, 1:], data["label"])
    np.testing.assert_allclose(fit.params, np.r_[peer.intercept_, peer.coef_[0]], atol=1e-7)


def test_ridge_equals_a_general_optimiser_on_the_stated_objective(binary):
    model = MILogit.from_formula("y ~ x1 + x2", binary, bags="bag")
    scale = np.r_[0, binary[["x1", "x2"]].std(ddof=0)]

    def objective(params):
        return -model.loglike(params) / 400 + 0.05 * np.sum((scale * params) ** 2) / 2

    fit = model.fit_regularized(0.05, L1_wt=0)
    np.testing.assert_allclose(fit.params, optimize.minimize(objective, [-1, 1, 0]).x, atol=1e-4)


@pytest.mark.parametrize("l1", [0, 1])
def test_constant_and_collinear_columns_are_fine(binary, l1):
    data = binary.assign(flat=7.0, zero=0.0, twin=binary["x1"])
    model = MILogit.from_formula("y ~ x1 + twin + flat + zero + x2", data, bags="bag")
    fit = model.fit_regularized(0.01, l1)
    assert fit.converged
    assert fit.params["flat"] == fit.params["zero"] == 0
    if l1:
        plain = MILogit.from_formula("y ~ x1 + x2", data, bags="bag").fit_regularized(0.01)
        np.testing.assert_allclose(fit.predict(), plain.predict(), atol=1e-6)
    else:
        assert fit.params["x1"] == pytest.approx(fit.params["twin"])


def test_weights_equal_repeated_bags(binary):
    weights = 1 + binary["bag"].factorize()[0] % 2
    again = binary[weights == 2].assign(bag=lambda d: d["bag"].astype(str) + " again")
    weighted = MILogit.from_formula("y ~ x1 + x2", binary, bags="bag", freq_weights=weights)
    repeated = MILogit.from_formula("y ~ x1 + x2", pd.concat([binary, again]), bags="bag")
    fits = [model.fit_regularized(0.02, 0.5) for model in (weighted, repeated)]
    np.testing.assert_allclose(fits[0].params, fits[1].params, atol=1e-7)


@pytest.fixture(scope="module")
def model():
    return MILogit.from_formula("label ~ .", datasets.make_bags(250, TRUTH, rng=4), bags="bag")


def test_the_cv_curve_equals_separate_fits_to_the_folds():
    data = datasets.make_bags(150, TRUTH[:6], rng=5)
    model = MILogit.from_formula("label ~ .", data, bags="bag", pooling=Aggregate(1))
    fit = model.fit_regularized("cv", n_folds=3, n_alphas=10, rng=7)
    folds = weighted_folds(model.endog, np.ones(150), 3, np.random.default_rng(7))[data["bag"]]
    loss = 0
    for fold in range(3):
        train, test = (
            MILogit.from_formula("label ~ .", data[rows], bags="bag", pooling=Aggregate(1))
            for rows in (folds != fold, folds == fold)
        )
        loss -= test.loglike(train.fit_regularized(fit.alpha).params) / 150
    assert fit.path.loc[fit.alpha, "cv_loss"] == pytest.approx(loss, abs=1e-4)
    assert fit.alpha == fit.path["cv_loss"].idxmin()


@pytest.mark.parametrize("kind", ["offset and weights", "sparse", "three classes"])
def test_ridge_folds_solved_together_equal_separate_fits(kind):
    truth = np.random.default_rng(0).normal(0, 0.3, (56, 2 if kind == "three classes" else 1))
    data = datasets.make_bags(90, truth, pooling=Mean(), rng=1)
    endog, bags = data["label"].to_numpy(), data["bag"].to_numpy()
    exog = np.column_stack([np.ones(len(data)), data.iloc[:, 2:] + 1])
    exog = sparse.csr_array(exog) if kind == "sparse" else exog
    weights, offset = np.ones(len(data)), np.zeros(len(data))
    if kind == "offset and weights":
        weights, offset = 1.0 + bags % 3, np.sin(np.arange(len(data)))

    def model(weights):
        maker = MIMNLogit if kind == "three classes" else MILogit
        return maker(endog, exog, bags, pooling=Aggregate(1), offset=offset, freq_weights=weights)

    whole, masks = model(weights), [np.arange(90) % 3 == fold for fold in range(3)]
    problem, alphas = Penalized.of(whole._setup.likelihood, 0, True), np.array([3.0, 1.0, 0.3])
    assert folds_go_together(problem)
    *_, (found, _) = held_out_fits(
        problem, Block.of(whole._setup.rows).outcome, masks, alphas, 1e-7
    )
    for mask, loss in zip(masks, found, strict=True):
        train, test = model(weights * ~mask[bags]), model(weights * mask[bags])
        expected = -test.loglike(train.fit_regularized(0.3, L1_wt=0).params) / test.nobs
        assert loss == pytest.approx(expected, abs=1e-5)


def test_a_column_that_hardly_varies_in_a_fold_does_not_stall_the_solver():
    data = datasets.make_bags(80, np.r_[-2, 1, np.zeros(55)], rng=2)
    for bag in range(10):
        data[f"x{bag + 2}"] = (data["bag"] == bag) + 1e-6 * data[f"x{bag + 2}"]
    model = MILogit.from_formula("label ~ .", data, bags="bag", pooling=Aggregate(1))
    fold = Penalized.of(model._setup.likelihood, 0, True).reweighted(1.0 * (np.arange(80) >= 10))
    (found,) = fold.follow([0.1], 1e-5)
    assert found.converged and found.iterations < 100


def test_a_wide_ridge_climbs_higher_than_the_path_of_alphas_alone():
    data = datasets.make_bags(300, np.r_[-2, np.full(150, 0.1)], bag_size=10, rng=0)
    problem = Penalized.of(
        MILogit.from_formula("label ~ .", data, bags="bag")._setup.likelihood, 0, True
    )
    assert problem.fit(0.01, np.random.default_rng(0)).value > problem.approach(0.01).value + 1


def test_the_lasso_path_does_not_crawl_past_saddles():
    model = MILogit.from_formula("label ~ .", datasets.load_musk2(), bags="bag")
    folds = weighted_folds(model.endog, np.ones(102), 10, np.random.default_rng(0))
    problem = Penalized.of(model._setup.likelihood, 1, True)
    path = problem.reweighted(1.0 * (folds != 1)).follow(problem.grid(50), 1e-5)
    assert all(found.converged and found.iterations < 40 for found in path)


def test_choices_of_alpha_find_the_true_terms(model):
    least, sparing = (
        model.fit_regularized(cv_rule=r, n_folds=5, n_alphas=20) for r in ("min", "1se")
    )
    bic = model.fit_regularized("bic", n_alphas=20)
    assert sparing.alpha > least.alpha
    for fit in (sparing, bic):
        assert {"x1", "x2"} <= set(fit.params.index[fit.params != 0])
        assert (fit.params == 0).sum() >= 7
        assert fit.path["n_nonzero"].iloc[0] == 0
        np.testing.assert_allclose(fit.path_params.loc[fit.alpha], fit.params, atol=1e-4)
    assert bic.bic == pytest.approx(np.log(250) * (bic.params != 0).sum() - 2 * bic.llf)


def test_stability_selection_separates_signal_from_noise(model):
    shares = model.fit_regularized(0.04).stability_selection(20)
    assert shares[["x1", "x2"]].min() >= 0.9
    assert shares.drop(["x1", "x2"]).mean() < 0.3


def test_a_penalised_fit_gives_no_p_values(model):
    fit = model.fit_regularized(0.02)
    text = str(fit.summary())
    assert "P>|z|" not in text
    assert "the penalty biases" in text
    assert fit.pvalues.isna().all()
    with pytest.raises(NotImplementedError, match="penalised"):
        fit.wald_test("x1 = 0")


def test_no_penalty_is_maximum_likelihood(model):
    np.testing.assert_allclose(model.fit_regularized(0).params, model.fit().params)


@pytest.mark.parametrize(
    "options", [{"alpha": -1}, {"alpha": "aic"}, {"L1_wt": 2}, {"cv_rule": "2se"}, {"n_folds": 1}]
)
def test_bad_options_are_named(model, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        model.fit_regularized(**options)
