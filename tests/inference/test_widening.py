"""The widened covariance against quadrature, and everything that follows from it."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special, stats
from statsmodels.genmod.families import Poisson
from statsmodels.iolib.summary2 import summary_col
from statsmodels.tools.numdiff import approx_fprime

from milr_stats import (
    MIGLM,
    Aggregate,
    Attention,
    Geometric,
    Mean,
    MILogit,
    MIMNLogit,
    MIOrderedModel,
    MIPHReg,
    NoisyOr,
    Softmax,
    load,
)
from milr_stats.datasets import make_bags
from milr_stats.fitting.fit import fit_of
from milr_stats.fitting.setup import setup_of
from milr_stats.inference.widening.draws import Draws
from milr_stats.inference.widening.mixture import Mixture
from milr_stats.inference.widening.sampler import run_chains
from milr_stats.likelihood.engine.single_precision import SinglePrecision

ENDS = ["ci_lower", "ci_upper"]
NOISE = make_bags(80, [-0.6, 0, 0], bag_size=8, rng=5)


def fitted(data=NOISE, formula="label ~ x1 + x2", kind=MILogit, model=None, **options):
    keywords = {"pooling": Aggregate()} | (model or {})
    return kind.from_formula(formula, data, bags="bag", **keywords).fit(**options)


def words(summary):
    return " ".join(str(summary).split())


@pytest.fixture(scope="module")
def rough():
    return fitted()


@pytest.mark.parametrize(
    ("kind", "keywords"),
    [
        *((MILogit, {"pooling": rule}) for rule in (Aggregate(500), Mean(), Softmax(3))),
        (MILogit, {"pooling": NoisyOr(), "sensitivity": 0.9, "specificity": 0.95}),
        (MIMNLogit, {}),
        (MIMNLogit, {"pooling": Mean()}),
        (MIGLM, {"pooling": Aggregate("estimate")}),
        (MIGLM, {"family": Poisson(), "pooling": Geometric()}),
        (MIOrderedModel, {"distr": "probit"}),
        (MIPHReg, {}),
    ],
)
@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_array])
def test_single_precision_gives_the_likelihood(kind, keywords, storage):
    rng = np.random.default_rng(0)
    bags = np.arange(40).repeat(rng.integers(1, 6, 40))
    exog = rng.standard_normal((len(bags), 3))
    if kind not in (MIOrderedModel, MIPHReg):
        exog[:, 0] = 2
    labels = bags % 2 if kind is MILogit else 1 + bags % 3
    columns = {"counts": rng.integers(1, 4, len(bags)), "freq_weights": 1 + bags % 4}
    if kind is not MIMNLogit:
        columns["offset"] = rng.standard_normal(len(bags))
    likelihood = setup_of(kind(labels, storage(exog), bags, **columns, **keywords)).likelihood
    # The larger ones overflow an exponential in single precision.
    thetas = rng.uniform(-1, 1, (30, likelihood.n_params))
    thetas[20:, likelihood.is_slope] *= 3 if kind is MIGLM else 30
    assert_allclose(SinglePrecision(likelihood).values(thetas), likelihood.values(thetas), 2e-5)


def test_the_sampler_weighs_a_narrow_mode_against_a_wide_one():
    def log_density(points):
        wide = stats.norm.logpdf(points).sum(axis=1) + np.log(0.7)
        return np.logaddexp(wide, stats.norm.logpdf(points, 3, 0.2).sum(axis=1) + np.log(0.3))

    covs = np.array([4, 0.15])[:, None, None] * np.eye(3)
    guide = Mixture(np.array([0.2, 0.8]), np.array([[0.5] * 3, [2.8] * 3]), covs)
    points = run_chains(log_density, guide, 25, np.random.default_rng(0)).reshape(-1, 3)
    narrow = np.abs(points - 3).max(axis=1) < 1
    assert_allclose(narrow.mean(), 0.3, atol=0.04)
    assert_allclose([points[narrow].std(), points[~narrow].std()], [0.2, 1], rtol=0.06)


def test_errors_are_those_of_quadrature(rough):
    x, y = NOISE[["x1", "x2"]].to_numpy(), NOISE.groupby("bag")["label"].first().to_numpy()
    axis, levels = np.linspace(-3.5, 3.5, 85), np.linspace(-1.5, 1.5, 16)
    slopes = np.stack(np.meshgrid(axis, axis, indexing="ij"), axis=-1)
    pooled = special.logsumexp(5 * (slopes @ x.T).reshape(85, 85, 80, 8), axis=-1) / 5
    logits = (pooled - pooled.mean(axis=-1, keepdims=True))[..., None] + levels
    loglike = special.log_expit((2 * y - 1)[:, None] * logits).sum(axis=2) * 80 / 84
    mass = np.exp(loglike).sum(axis=-1) * np.exp(-(slopes**2).sum(axis=-1) / 32)
    cauchy = 1 / (1 + (axis / (1.6 / np.sqrt(80 * y.var()))) ** 2)
    for name, marginal in zip(("x1", "x2"), (mass @ cauchy, cauchy @ mass), strict=True):
        error = np.sqrt(np.average((axis - rough.params[name]) ** 2, weights=marginal))
        assert_allclose(rough.bse[name], error, rtol=0.05)


def test_normal_draws_give_their_covariance_and_their_distance_from_the_estimate():
    cov, shift = np.array([[1, 0.6], [0.6, 4]]), np.array([0.5, -1])
    thetas = np.random.default_rng(0).multivariate_normal(shift, cov, 200_000)
    found = Draws(thetas, np.full(2, np.inf)).covariance(np.zeros(2), np.zeros(2, bool))
    assert_allclose(found, cov + np.outer(shift, shift), atol=0.03)


def test_noise_is_seldom_called_significant():
    fits = [fitted(make_bags(60, [-0.9, 0, 0], bag_size=20, rng=s), n_starts=4) for s in range(30)]
    wald, widened = (
        np.mean([fit.tidy(method=method)["pvalue"][1:] < 0.05 for fit in fits])
        for method in ("wald", None)
    )
    assert widened < 0.09 < 0.2 < wald
    assert np.mean([fit.llr_pvalue < 0.05 for fit in fits]) <= 0.1


def test_auto_decides_from_the_fit(rough):
    clear = make_bags(1000, [-2, 1.5, -1])
    # A strong covariate of the bag says nothing of which instance decides.
    of_bags = make_bags(1000, [0, 2], bag_size=1).loc[np.arange(1000).repeat(5)]
    of_bags["x2"] = np.random.default_rng(1).standard_normal(5000)
    kept = [
        fitted(clear),
        fitted(model={"pooling": Geometric()}),
        fitted(NOISE.assign(bag=range(len(NOISE)))),
        fitted(of_bags, "label ~ x1"),
    ]
    for fit in kept:
        assert fit.inference == "wald"
        assert "widened" not in words(fit.summary())
        assert "widened" not in fit_of(fit).memo
    assert rough.inference == fitted(of_bags).inference == "widened"
    assert fitted(make_bags(3000, [-0.6, 0, 0]), n_starts=1).inference == "widened"
    assert_allclose(kept[0].conf_int(method="widened"), kept[0].conf_int(), atol=0.05)
    with pytest.raises(ValueError, match="inference"):
        fitted(inference="bayes")


def test_auto_widens_beside_a_clear_signal_if_another_maximum_is_as_high():
    half = make_bags(1500, [-3.5, 1.5, 1.5])
    # With each bag's mirror image, the likelihood is exactly even in the slope of x1.
    mirrored = half.assign(bag=half["bag"] + 1500, x1=-half["x1"])
    fit = fitted(pd.concat([half, mirrored], ignore_index=True))
    assert_allclose(fit.maxima["x1"][1], -fit.params["x1"], rtol=1e-4)
    assert fit.tidy(method="wald")["pvalue"][1] < 1e-6
    assert fit.inference == "widened"
    low, high = fit.conf_int().loc["x1"]
    assert low < -abs(fit.params["x1"]) < abs(fit.params["x1"]) < high


def test_every_table_follows_the_method(rough):
    wald, table = fitted(inference="wald"), rough.tidy().set_index("term")
    assert_array_equal(rough.conf_int(method="wald"), wald.conf_int())
    assert_array_equal(rough.conf_int(), wald.conf_int(method="widened"))
    assert_array_equal(rough.tidy(method="wald")["std_err"], wald.bse)
    assert (rough.bse > 1.2 * wald.bse)[1:].all()
    assert (rough.pvalues > wald.pvalues + 0.02).any()
    assert_allclose(rough.conf_int(), table[ENDS])
    assert_allclose(rough.contrast(1, 0), table)
    assert_allclose(rough.summary2().tables[1].iloc[:, 3], rough.pvalues)
    assert_allclose(rough.odds_ratios().iloc[:, 1:], np.exp(table[ENDS]).join(table["pvalue"]))
    assert "Inference: widened" in words(rough.summary())
    assert "Inference: Wald" in words(rough.summary(method="wald"))
    assert "far too small" in words(wald.summary())
    assert "x1" in str(summary_col([rough, wald], stars=True))


@pytest.mark.parametrize("options", [{}, {"cov_type": "CR3", "cov_kwds": {"groups": "site"}}])
def test_pvalues_and_intervals_agree_at_every_level(options):
    data = make_bags(120, [-1.5, 1.5, 0], rng=2).assign(site=lambda d: d["bag"] % 12)
    fit = fitted(data, inference="widened", **options)
    for name, pvalue in fit.pvalues.items():
        for alpha, excluded in ((pvalue * 0.999, False), (min(pvalue * 1.001, 0.99999), True)):
            assert (fit.conf_int(alpha).loc[name].prod() > 0) == excluded


@pytest.mark.parametrize("method", ["profile", "score"])
def test_an_inverted_table_has_the_test_that_it_inverts(method):
    fit = fitted(model={"pooling": Geometric()})
    pvalue = fit.tidy(method=method)["pvalue"][1]
    assert np.abs(fit.conf_int(pvalue, method, cols="x1").to_numpy()).min() < 1e-4


def test_nothing_depends_on_units_order_or_the_scale_of_weights(rough):
    other = NOISE.assign(x1=2020 + 1e-3 * NOISE["x1"]).sample(frac=1, random_state=0)
    assert_allclose(fitted(other).pvalues[1:], rough.pvalues[1:], atol=1e-4)
    weighted = [
        fitted(NOISE.assign(w=scale * (1 + NOISE["bag"] % 3)), model={"sampling_weights": "w"})
        for scale in (1, 1e4)
    ]
    assert_allclose(*(fit.conf_int() for fit in weighted), atol=1e-4)
    assert_array_equal(fitted().conf_int(), rough.conf_int())
    reseeded = fitted(rng=1).conf_int()
    assert 0 < np.abs(reseeded - rough.conf_int()).max().max() < 0.25


def test_copies_of_a_bag_in_its_cluster_add_nothing_to_the_draws(rough):
    copies = pd.concat(
        [NOISE.assign(site=NOISE["bag"], bag=NOISE["bag"] + 80 * c) for c in range(6)]
    )
    robust = fitted(copies, cov_type="cluster", cov_kwds={"groups": "site"})
    assert_allclose(np.diff(robust.conf_int()), np.diff(rough.conf_int()), rtol=0.3)
    assert robust.llr_pvalue > 0.05 > stats.chi2.sf(robust.llr, 2)


def test_draws_follow_a_sandwich_that_is_wide_in_one_direction():
    data = make_bags(600, [0, 0.5, 0], bag_size=1).assign(site=lambda d: d["bag"] % 30)
    data["x2"], data["label"] = data["site"] % 3, data["label"] | (data["site"] % 4 == 0)
    fit = fitted(data, cov_type="cluster", cov_kwds={"groups": "site"})
    assert_allclose((fit.tidy(method="widened")["std_err"] / fit.bse.values)[[0, 2]], 1, atol=0.1)


def test_ratio_tests_agree_with_each_other(rough):
    tests = [rough.lr_test("x2 = 0"), rough.lr_test(fitted(formula="label ~ x1"))]
    assert_allclose([test.pvalue for test in tests], rough.anova().loc["x2", "pvalue"], 1e-5)
    assert_allclose(rough.lr_test("x1 + x2 = 0, x1 = 0").pvalue, rough.llr_pvalue, 1e-5)
    assert rough.llr_pvalue > stats.chi2.sf(rough.llr, 2)


def test_a_surveys_ratio_test_allows_for_its_design():
    data = make_bags(2000, [0, 0.1, 0], bag_size=1).assign(w=lambda d: 1 + 20 * (d["bag"] % 9 == 0))
    fit = fitted(data, model={"sampling_weights": "w"})
    assert_allclose(fit.anova()["pvalue"], fit.pvalues[1:], rtol=0.05)
    assert fit.llr_pvalue > 2 * stats.chi2.sf(fit.llr, 2)


@pytest.mark.parametrize("kind", [MILogit, MIMNLogit, MIOrderedModel, MIGLM])
def test_effects_and_predictions_are_widened(kind):
    data = NOISE.assign(label=NOISE["label"] if kind is MILogit else NOISE["bag"] * 7 % 3)
    wide, wald = (fitted(data, kind=kind, inference=how) for how in ("widened", "wald"))
    new = data.sample(30, random_state=0)
    for frame in (
        lambda fit: fit.get_margeff().summary_frame(),
        lambda fit: fit.get_prediction(new).summary_frame(),
        lambda fit: fit.get_prediction(new, which="instance").summary_frame(),
    ):
        found, plain = frame(wide), frame(wald)
        assert_allclose(found.iloc[:, 0], plain.iloc[:, 0])
        assert 1 < (found.iloc[:, 1] / plain.iloc[:, 1]).mean() < 4


def test_a_prediction_has_the_error_of_the_same_combination_of_parameters(rough):
    new = pd.DataFrame({"bag": [0, 1], "x1": [0, 2], "x2": [0, -1]})
    found, test = rough.get_prediction(new, which="linear"), rough.t_test([[1, 0, 0], [1, 2, -1]])
    assert_allclose(found.se, test.sd)
    assert_allclose(found.conf_int(), test.conf_int())


def test_effects_follow_from_the_covariance_by_the_delta_method(rough):
    def effect(params, step=1e-4):
        up, down = (NOISE.assign(x1=NOISE["x1"] + side * step) for side in (1, -1))
        return (
            (rough.model.predict(params, up) - rough.model.predict(params, down)).mean() / step / 2
        )

    gradient = approx_fprime(rough.params.to_numpy(), effect, 1e-4, centered=True).ravel()
    error = np.sqrt(gradient @ rough.cov_params() @ gradient)
    assert_allclose(rough.get_margeff().margeff_se["x1"], error, rtol=1e-4)


SITES = make_bags(90, [-1, 0.4, 0], bag_size=4, rng=4).assign(
    site=lambda d: d["bag"] % 9,
    w=lambda d: 1 + d["bag"] % 4,
    y=lambda d: 1 + d["label"] + d["bag"] * 7 % 3 // 2,
    g=lambda d: np.array(list("abc"))[d["bag"] // 9 % 3],
)
BY_SITE = {"cov_kwds": {"groups": "site"}}


@pytest.mark.parametrize(
    ("formula", "kind", "model", "options"),
    [
        ("label ~ x1 + x2 + g", MILogit, {}, {}),
        ("label ~ x1 + x2", MILogit, {"pooling": NoisyOr()}, {"cov_type": "HC1", "use_t": True}),
        ("label ~ x1 + x2 + g", MILogit, {}, {"cov_type": "cluster", **BY_SITE}),
        ("label ~ x1 + x2", MILogit, {"sampling_weights": "w"}, BY_SITE),
        ("label ~ x1 + x2 + (1 | site)", MILogit, {}, {}),
        ("y ~ x1 + x2", MIGLM, {"pooling": Aggregate("estimate")}, {}),
        ("y ~ x1 + x2", MIGLM, {"pooling": Attention("~ x2")}, {}),
        ("y ~ x1 + x2", MIMNLogit, {}, {}),
        ("y ~ x1 + x2", MIOrderedModel, {}, {}),
        ("y ~ x1 + x2", MIPHReg, {}, {}),
    ],
)
def test_one_covariance_is_behind_every_number(formula, kind, model, options):
    res = fitted(SITES, formula, kind, model, inference="widened", **options)
    table, names = res.tidy(), res.cov_params().index
    plain = table[~names.isin(table.attrs["profiled"])]
    tests = res.t_test(np.eye(len(table))[plain.index])
    assert_allclose(plain["std_err"], np.sqrt(np.diag(res.cov_params()))[plain.index])
    assert_allclose(plain["std_err"], tests.sd)
    assert_allclose(plain["z"], plain["coef"] / plain["std_err"])
    assert_allclose(plain["pvalue"], tests.pvalue)
    assert_allclose(plain[ENDS], tests.conf_int())
    ratios = res.anova()["pvalue"].drop(table.attrs["profiled"], errors="ignore")
    assert_allclose(ratios, res.wald_test_terms().table["pvalue"][ratios.index].astype(float))
    slopes = np.eye(len(table))[names.str.match("x|g")]
    assert_allclose(res.llr_pvalue, res.wald_test(slopes, scalar=True).pvalue)
    wide, wald = (
        one.get_prediction(SITES[:40]).se
        for one in (res, res.model.fit(inference="wald", **options))
    )
    assert not np.allclose(wide, wald, rtol=0.02)


def test_collinear_columns_are_not_pulled_by_the_vague_prior():
    data = SITES.assign(year=2000 + SITES["site"])
    raw, centred = (fitted(data, f"label ~ x1 + {t} + I({t} ** 2)") for t in ("year", "site"))
    assert not raw.tidy().attrs["profiled"]
    assert_allclose(raw.bse.iloc[[1, 3]], centred.bse.iloc[[1, 3]], rtol=0.15)


def test_the_draws_outlive_the_rows(rough, tmp_path):
    linear = fitted(model={"pooling": Geometric()})
    for fit in (rough, linear):
        fit.save(tmp_path / "fit", remove_data=True)
        loaded = load(tmp_path / "fit")
        assert (loaded.inference, loaded.llr_pvalue) == (fit.inference, fit.llr_pvalue)
        assert_array_equal(loaded.conf_int(0.2, "widened"), fit.conf_int(0.2, "widened"))
        assert_array_equal(*(one.get_prediction(NOISE[:9]).conf_int() for one in (loaded, fit)))


def test_collinear_columns_keep_their_cancellation():
    data = SITES.assign(u=SITES["x1"] + 1e-3 * SITES["x2"])
    collinear, apart = fitted(data, "label ~ x1 + u"), fitted(data, "label ~ x1 + x2")
    assert_allclose(collinear.llf, apart.llf)
    assert_allclose(*(stats.norm.isf(one.llr_pvalue / 2) for one in (collinear, apart)), atol=0.4)
    assert_allclose(*(one.get_prediction().se.mean() for one in (collinear, apart)), rtol=0.25)


def test_the_joint_test_holds_on_skewed_noise():
    rejected = 0
    for seed in range(20):
        data = make_bags(150, [-0.8, 0, 0, 0], bag_size=7, rng=seed)
        skewed = data.assign(**np.exp(data.filter(like="x")))
        rejected += fitted(skewed, "label ~ x1 + x2 + x3", n_starts=4).llr_pvalue < 0.05
    assert rejected <= 2
