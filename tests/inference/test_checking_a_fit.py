"""Maxima, bag size, resampling tests and separation."""

import io

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats
from statsmodels.stats.sandwich_covariance import cov_white_simple
from statsmodels.tools.sm_exceptions import (
    ConvergenceWarning,
    PerfectSeparationWarning,
)

from milr_stats import (
    MIGLM,
    Aggregate,
    Geometric,
    MILogit,
    MIMNLogit,
    MIOrderedModel,
    MIPHReg,
    NoisyOr,
    load,
    plots,
)
from milr_stats.datasets import make_bags
from milr_stats.fitting.setup import setup_of
from milr_stats.inference.tests.resampled import exchangeable_sets, permuted
from milr_stats.likelihood.engine.blocks import Block


def model_of(data, formula="label ~ x1 + x2", kind=MILogit, **options):
    return kind.from_formula(formula, data, bags="bag", **options)


def words(summary):
    return " ".join(str(summary).split())


def without_rows(results):
    results.save(file := io.BytesIO(), remove_data=True)
    file.seek(0)
    return load(file)


def by_size(n_bags=400, seed=0):
    """Labels that depend on size alone, and more steeply than any rule has it."""
    data = make_bags(n_bags, [0, 0, 0], bag_size=(1, 20), rng=seed)
    noise = np.random.default_rng([1, seed]).logistic(size=n_bags)
    return data.assign(label=1 * data["bag"].map(noise < np.log(data.groupby("bag").size()) - 2))


@pytest.fixture(scope="module")
def outcomes():
    """One strong covariate, x1, behind an outcome of each kind."""
    data, rng = make_bags(60, [0, 0, 0], bag_size=(1, 5)), np.random.default_rng(5)
    top = data.groupby("bag")["x1"].max()
    latent = 3 * top + rng.logistic(size=60)
    per_bag = {
        "label": 1 * (latent > 2),
        "grade": pd.qcut(latent, 3, labels=False),
        "y": latent,
        "n": pd.Series(rng.poisson(np.exp(top))),
        "days": rng.exponential(size=60) * np.exp(-2 * top),
        "died": pd.Series(1 * (rng.random(60) < 0.8)),
        "site": pd.Series(np.arange(60) % 3),
        "w": pd.Series(rng.integers(0, 4, 60)),
        "se": pd.Series(np.where(np.arange(60) % 4, 0.99, 0.9)),
    }
    return data.assign(**{name: data["bag"].map(values) for name, values in per_bag.items()})


FAMILIES = {
    "assay": ("label", MILogit, {"sensitivity": "se", "specificity": 0.99}),
    "classes": ("grade", MIMNLogit, {}),
    "ordered": ("grade", MIOrderedModel, {}),
    "gaussian": ("y", MIGLM, {"family": sm.families.Gaussian()}),
    "poisson": ("n", MIGLM, {"family": sm.families.Poisson(), "freq_weights": "w"}),
    "cox": ("days", MIPHReg, {"status": "died", "strata": "site"}),
}


def test_maxima_are_distinct_maxima_and_a_rival_is_named():
    # Each bag holds +x and about −x, so a slope fits with either sign.
    rng = np.random.default_rng(0)
    size = rng.uniform(0.1, 2, 80)
    x = np.ravel([size, -size + 0.02 * rng.standard_normal(80)], "F")
    labels = (rng.logistic(size=80) < 3 * (size - 1)).repeat(2)
    model = MILogit(labels, sm.add_constant(x), np.arange(80).repeat(2))
    found = model.fit()
    table = found.maxima
    assert_array_equal(np.sort(np.sign(table["x1"])), [-1, 1])
    assert_allclose(table.iloc[0], [found.llf, *found.params])
    for llf, *params in table.to_numpy():
        assert_allclose(model.loglike(params), llf)
        assert_allclose(model.score(params), 0, atol=1e-4)
        assert np.linalg.eigvalsh(model.hessian(params)).max() < 0
    light = without_rows(found)
    assert light.maxima.equals(table)
    assert "gives 'x1' the other sign" in words(light.summary())


def test_a_clear_fit_has_no_note(fit):
    assert "Another maximum" not in words(fit.summary())
    assert len(model_of(make_bags(), pooling=Geometric()).fit().maxima) == 1


@pytest.mark.parametrize("cov_type", ["nonrobust", "HC0"])
def test_the_size_test_is_statsmodels_score_test_on_mean_rows(cov_type):
    data = by_size(150)
    bags = data.groupby("bag").mean().assign(size=np.log(data.groupby("bag").size()))
    plain = sm.GLM.from_formula("label ~ x1 + x2", bags, family=sm.families.Binomial())
    wanted = plain.fit(tol=1e-12).score_test(bags[["size"]].to_numpy(), cov_type=cov_type)
    found = model_of(data, pooling=Geometric()).fit(cov_type=cov_type).size_test()
    # statsmodels centres the scores, and divides by n − 1.
    centred = found.statistic * 149 / (150 - found.statistic)
    assert_allclose(found.statistic if cov_type == "nonrobust" else centred, wanted[0], 1e-6)
    assert_allclose(found.pvalue, stats.chi2.sf(found.statistic, 1))


@pytest.mark.parametrize("name", FAMILIES)
def test_the_size_test_follows_its_definition(outcomes, name):
    response, kind, options = FAMILIES[name]
    found = model_of(outcomes, f"{response} ~ x1", kind, **options).fit()
    larger = model_of(outcomes, f"{response} ~ x1 + np.log(bag_size())", kind, **options)
    params = found.params.reindex(larger.fit(n_starts=1).params.index, fill_value=0)
    score = larger.score(params)
    wanted = score @ np.linalg.solve(larger.information(params), score)
    if name == "gaussian":
        # The model's own methods take the scale over n, and a fit over n − 2.
        wanted *= 58 / 60
    assert_allclose(found.size_test().statistic, wanted, 1e-5)


def test_the_size_test_is_saved_or_says_why_there_is_none():
    data = by_size()
    found = model_of(data).fit(inference="wald")
    light = without_rows(found)
    assert light.size_test() == found.size_test()
    mended = model_of(data, "label ~ x1 + np.log2(bag_size())").fit(inference="wald")
    equal = model_of(make_bags(50, bag_size=4)).fit(inference="wald")
    for silent, reason in ((mended, "already"), (equal, "same size")):
        with pytest.raises(ValueError, match=reason):
            silent.size_test()


def test_the_size_test_counts_instances_and_clusters():
    data = make_bags(150)
    data["k"] = 1 + np.arange(len(data)) % 3
    long = data.loc[data.index.repeat(data["k"])].reset_index(drop=True)
    wanted = model_of(long).fit().size_test().statistic
    assert_allclose(model_of(data, counts="k").fit().size_test().statistic, wanted, 1e-6)
    design = sparse.csr_array(sm.add_constant(long[["x1", "x2"]]).to_numpy())
    found = MILogit(long["label"].to_numpy(), design, long["bag"].to_numpy()).fit()
    assert_allclose(found.size_test().statistic, wanted, 1e-6)
    # Four copies of each bag say no more than one.
    copies = pd.concat(long.assign(twin=long["bag"], bag=4 * long["bag"] + c) for c in range(4))
    wanted = model_of(long).fit(cov_type="HC0").size_test().statistic
    for cov_type in ("cluster", "CR3"):
        found = model_of(copies).fit(cov_type=cov_type, cov_kwds={"groups": "twin"}).size_test()
        assert_allclose(found.statistic, wanted, 0.02)


@pytest.mark.parametrize("seed", [35, 49])
def test_a_maximum_of_noise_does_not_pass_for_a_size_effect(seed):
    data = make_bags(80, [-0.7, 0, 0, 0, 0], rng=seed)
    found = model_of(data, "label ~ .").fit()
    larger = model_of(data, "label ~ . + np.log(bag_size())")
    params = np.append(found.params, 0)
    score = larger.score(params)
    assert stats.chi2.sf(score @ np.linalg.solve(larger.information(params), score), 1) < 0.05
    assert found.size_test().pvalue > 0.05


@pytest.mark.parametrize("name", FAMILIES)
def test_resampling_tests_work_for_every_family(outcomes, name):
    response, kind, options = FAMILIES[name]
    full, small = (
        model_of(outcomes, f"{response} ~ {terms}", kind, **options).fit(n_starts=2)
        for terms in ("x1 + x2", "x1")
    )
    permutation = full.permutation_test(5)
    assert_allclose([permutation.statistic, permutation.pvalue], [full.llr, 1 / 6], 1e-6)
    bootstrap = full.lr_test(small, nrep=5)
    assert_allclose(bootstrap.statistic, full.lr_test(small).statistic, atol=1e-6)
    # Labels drawn with x1's effect and without x2's leave x2 little to gain.
    assert 0 < bootstrap.replicates.mean() < 3 * bootstrap.df


def test_permutations_of_a_weighted_table_are_hypergeometric():
    table = np.array([[7, 3], [4, 6]])
    model = MILogit([1, 0, 1, 0], sm.add_constant([1, 1, 0, 0]), None, freq_weights=table.ravel())
    found = model.fit().permutation_test(200, progress=False)
    assert abs(found.pvalue - stats.fisher_exact(table).pvalue) < 0.1


def test_the_bootstrap_of_least_squares_is_the_f_test():
    rng = np.random.default_rng(3)
    exog, y = sm.add_constant(rng.standard_normal((7, 3))), 1e3 * rng.standard_normal(7)
    found = MIGLM(y, exog, None).fit().lr_test("x2 = 0, x3 = 0", nrep=150, progress=False)
    ratios = np.expm1(found.replicates / 7) * 3 / 2
    assert stats.kstest(ratios, stats.f(2, 3).cdf).pvalue > 0.01


def test_a_size_effect_is_not_credited_to_the_slopes():
    found = model_of(by_size(), pooling=Aggregate()).fit(n_starts=1)
    assert stats.chi2.sf(found.llr, 2) < 0.01
    assert found.permutation_test(19, progress=False).pvalue > 0.05


def test_labels_move_within_strata_and_keep_their_status(outcomes):
    setup = setup_of(model_of(outcomes, "days ~ x1", MIPHReg, status="died", strata="site"))
    whole, halves = Block.of(setup.rows), np.arange(60) // 30
    sets = exchangeable_sets(whole, halves)
    (after,) = permuted(setup.likelihood, whole.outcome, sets, np.random.default_rng(0)).blocks.map(
        lambda block: block.outcome
    )
    cases = [
        list(zip(halves, one.columns["strata"], one.labels, one.columns["status"], strict=True))
        for one in (whole.outcome, after)
    ]
    assert cases[0] != cases[1]
    assert sorted(cases[0]) == sorted(cases[1])


def test_resampling_is_seeded_parallel_and_shows_progress(outcomes, capsys):
    found = model_of(outcomes).fit(n_starts=2)
    for test in (found.permutation_test, lambda **how: found.lr_test("x2 = 0", **how)):
        serial = test(nrep=3, progress=True).replicates
        assert "3/3" in capsys.readouterr().err
        assert_allclose(test(nrep=3, n_jobs=2).replicates, serial)
        assert not np.allclose(test(nrep=3, rng=1).replicates, serial)
    assert found.permutation_test(3, groups="label").pvalue == 1


def test_resampling_refuses_with_the_reason(outcomes):
    found = model_of(outcomes).fit()
    surveyed = model_of(outcomes, sampling_weights="se").fit()
    for call, error, reason in (
        (lambda: found.permutation_test(groups="bag"), ValueError, "alone in its group"),
        (lambda: found.permutation_test(10**9), ValueError, "limit"),
        (lambda: found.lr_test("x1 = 0", nrep=0), ValueError, "at least 1"),
        (without_rows(found).permutation_test, ValueError, "training data"),
        (model_of(outcomes, "label ~ 1").fit().permutation_test, ValueError, "all slopes"),
        (surveyed.permutation_test, NotImplementedError, "sampling_weights"),
        (lambda: surveyed.lr_test("x1 = 0", nrep=9), NotImplementedError, "sampling_weights"),
    ):
        with pytest.raises(error, match=reason):
            call()


@pytest.fixture(scope="module")
def cell_types():
    rng = np.random.default_rng(0)
    columns = {"t": rng.choice(list("abcd"), 1000), "label": rng.integers(0, 2, 100).repeat(10)}
    data = pd.DataFrame({"bag": np.arange(100).repeat(10), **columns})
    with pytest.warns(PerfectSeparationWarning, match="Levels 'c', 'd' of 't' never decide a bag"):
        return model_of(data, "label ~ t", pooling=Aggregate()).fit()


def test_nothing_derived_from_a_separated_fit_looks_certain(cell_types):
    with pytest.warns(PerfectSeparationWarning, match="effects have no standard errors"):
        effects = cell_types.get_margeff()
    assert "The fit separated" in words(effects.summary())
    with pytest.warns(PerfectSeparationWarning, match="predictions"):
        predictions = cell_types.get_prediction().summary_frame()
    with pytest.warns(PerfectSeparationWarning, match="prevalences"):
        shares = cell_types.prevalence(by="t")
    with pytest.warns(PerfectSeparationWarning, match="effects"):
        plt.close(plots.effect(cell_types, "t"))
    for table in (effects.summary_frame(), predictions, shares):
        assert table.iloc[:, 0].notna().all()
        assert table.iloc[:, 1:].isna().all(axis=None)
    with pytest.warns(PerfectSeparationWarning, match="never decide"):
        assert cell_types.odds_ratios().loc["t[T.c]", "ci_lower"] == 0


def test_a_runaway_gets_a_one_sided_interval_and_a_test():
    rng = np.random.default_rng(1)
    x, labels = rng.standard_normal(320), np.arange(80) % 2
    # Marked instances look strong, but come in negative bags only.
    marked = (x > 0.5) & (labels.repeat(4) == 0)
    x[::4] += 1.5 * labels
    exog = sm.add_constant(np.column_stack([x, marked]))
    with pytest.warns(PerfectSeparationWarning, match="Level 1 of 'x2' never decides"):
        found = MILogit(labels.repeat(4), exog, np.arange(80).repeat(4)).fit()
    row = found.tidy().iloc[2]
    assert row["ci_lower"] == -np.inf
    with pytest.warns(ConvergenceWarning, match="unbounded"):
        profile = found.conf_int(method="profile", cols=["x2"]).iloc[0, 1]
    assert -np.inf < profile - 1e-3 < row["ci_upper"] < 0
    assert row["pvalue"] < 0.01
    assert_allclose(stats.chi2.sf(found.lr_test(f"x2 = {profile:.9f}").statistic, 1), 0.05, 1e-4)
    assert without_rows(found).tidy().equals(found.tidy())


def test_a_completely_separated_prevalence_has_an_error():
    x = np.linspace(-1, 1, 20)
    with pytest.warns(PerfectSeparationWarning):
        found = MILogit(x > 0, sm.add_constant(x), None, counts=1).fit()
    assert found.prevalence()["se"] > 0.02


def test_the_profile_follows_a_ridge_to_infinity(public_data):
    data = pd.read_csv(public_data / "hivsurv.csv").rename(columns=lambda name: name.rstrip("."))
    assay = {"sensitivity": 0.99, "specificity": 0.95, "pooling": NoisyOr()}
    with pytest.warns(PerfectSeparationWarning):
        found = MILogit.from_formula("groupres ~ AGE + C(EDUC)", data, bags="gnum", **assay).fit()
    with pytest.warns(ConvergenceWarning, match="unbounded"):
        ends = found.conf_int(method="profile", cols=["C(EDUC)[T.2]"])
    assert_array_equal(ends.iloc[0], [-np.inf, np.inf])


def test_the_score_interval_holds_all_that_the_test_accepts():
    found = model_of(make_bags(80, [-1.5, 0.5, -0.3, 0], rng=33), "label ~ .").fit()
    low, high = found.conf_int(method="score", cols=["x1"]).iloc[0]
    assert low < 0 < high
    accepted = [at for at in np.arange(-2, 4, 0.5) if found.score_test(f"x1 = {at}").pvalue > 0.05]
    assert low < min(accepted) <= 0
    assert max(accepted) < high


def test_firths_penalty_does_not_find_effects_in_noise():
    data = make_bags(100, [-1] + [0] * 8)
    models = model_of(data, "label ~ ."), model_of(data, "label ~ x1")
    full, small = (model.fit(firth=True) for model in models)
    plain = [model.fit() for model in models]
    assert_allclose(full.llr, plain[0].llr)
    assert_allclose((test := full.lr_test(small)).statistic, 2 * (plain[0].llf - plain[1].llf))
    assert min(full.llr_pvalue, test.pvalue) > 0.05


def test_firths_search_finds_a_maximum_that_the_plain_likelihood_lacks():
    model = model_of(make_bags(100, [-1] + [0] * 8, rng=12), "label ~ .")
    found = model.fit(firth=True)
    assert found.llf + np.linalg.slogdet(model.information(found.params))[1] / 2 > -46.03


@pytest.mark.parametrize(("alpha", "seed"), [("bic", 0), ("bic", 2), ("cv", 1)])
def test_a_penalised_fit_is_the_one_that_was_chosen(alpha, seed):
    model = model_of(make_bags(150, [-1, 0, 0, 0, 0], bag_size=20, rng=seed), "label ~ .")
    found = model.fit_regularized(alpha, n_alphas=10, n_folds=3)
    chosen = found.path.loc[found.alpha]
    assert np.count_nonzero(found.params.iloc[1:]) == chosen["n_nonzero"]
    assert_allclose(found.llf, chosen["llf"], atol=0.01)


@pytest.mark.parametrize("alpha", ["bic", "cv"])
@pytest.mark.parametrize("seed", [2, 5])
def test_a_path_finds_a_signal_that_the_mean_rows_hide(alpha, seed):
    model = model_of(make_bags(150, [-4.5, 2, 0, 0, 0], bag_size=30, rng=seed), "label ~ .")
    assert 1.5 < model.fit_regularized(alpha, n_alphas=12, n_folds=3).params["x1"] < 2.5


def test_every_instance_that_ties_is_a_key(binary):
    found = model_of(binary, "y ~ g").fit(firth=True).instances()
    best = found["logit"] >= found.groupby("bag")["logit"].transform("max") - 1e-9
    assert_array_equal(found["key"], best)
    assert found.groupby("bag")["key"].sum().max() > 1


def test_effects_follow_use_t(binary):
    options = {"cov_type": "cluster", "cov_kwds": {"groups": "site"}, "inference": "wald"}
    effects = model_of(binary, "y ~ x1 + x2").fit(use_t=True, **options).get_margeff()
    assert_allclose(effects.pvalues, 2 * stats.t.sf(np.abs(effects.tvalues), 24))


def test_whites_covariance_treats_frequencies_as_glm_does():
    rng = np.random.default_rng(0)
    exog, y, counts = (
        sm.add_constant(rng.random(40)),
        rng.integers(0, 2, 40),
        rng.integers(1, 5, 40),
    )
    plain = sm.GLM(y, exog, sm.families.Binomial(), freq_weights=counts).fit(tol=1e-12)
    found = MILogit(y, exog, None, freq_weights=counts).fit()
    assert_allclose(*(cov_white_simple(one, use_correction=False) for one in (found, plain)), 1e-6)
