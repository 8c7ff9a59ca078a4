"""Random intercepts, against reference values, statsmodels, fine grids and closed forms."""

import json
from io import BytesIO
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats
from scipy.special import expit, logsumexp
from statsmodels.genmod import families
from statsmodels.tools.numdiff import approx_fprime
from statsmodels.tools.sm_exceptions import ModelWarning

from milr_stats import (
    MIGLM,
    Aggregate,
    Attention,
    Geometric,
    Mean,
    MIGaussianProcess,
    MILogit,
    MIMNLogit,
    MIOrderedModel,
    MIPHReg,
    NoisyOr,
    Softmax,
    load,
    plots,
)
from milr_stats.fitting.fit import fit_of

EXPECTED = json.loads((Path(__file__).parents[1] / "reference/pooled/expected.json").read_text())
LOG, ASSAY = families.links.Log(), {"sensitivity": 0.9, "specificity": 0.95}
Z = np.linspace(-8, 8, 81)
W = stats.norm.pdf(Z) / stats.norm.pdf(Z).sum()


@pytest.fixture(scope="module")
def data():
    """Six villages of four sites of five bags of two rows, shuffled."""
    rng, bag = np.random.default_rng(1), np.arange(120).repeat(2)
    frame = pd.DataFrame({"bag": bag, "village": bag // 20, "site": bag // 5, "plot": bag // 5 % 4})
    frame["x"], frame["k"] = rng.normal(size=240), rng.integers(1, 4, 240)
    frame["w"] = rng.normal(size=6)[frame["village"]]
    s = frame.groupby("bag")["x"].max() + rng.normal(size=6).repeat(20)
    s += 0.8 * rng.normal(size=24).repeat(5)
    outcomes = {
        "y": 1 * (rng.logistic(size=120) + 0.5 < s),
        "length": 100 * (s + rng.normal(size=120)),
        "grade": np.digitize(s + rng.logistic(size=120), [0, 2]),
        "count": rng.poisson(np.exp(s)),
        "mass": rng.gamma(3, np.exp(s)),
    }
    return frame.join(pd.DataFrame(outcomes), on="bag").sample(frac=1, random_state=0)


def pooled(data, terms, **options):
    options = {"pooling": NoisyOr(), "counts": "k", **ASSAY} | options
    return MILogit.from_formula(f"y ~ {terms}", data, bags="bag", **options)


def measured(data, terms):
    return MIGLM.from_formula(f"length ~ {terms}", data, bags="bag", pooling=Geometric())


@pytest.fixture(scope="module")
def nested(data):
    return pooled(data, "x + (1 | site) + (1 | village)").fit(inference="wald", n_starts=1)


@pytest.fixture(scope="module")
def linear(data):
    return measured(data, "x + (1 | village/plot)").fit()


def reading(rows, params, shifts):
    """The chance that one pool reads positive, at each of the shifts."""
    logits = np.add.outer(shifts, params["Intercept"] + params["x"] * rows["x"].to_numpy())
    return 0.05 + 0.85 * (1 - (expit(-logits) ** rows["k"].to_numpy()).prod(axis=-1))


@pytest.mark.parametrize("entry", EXPECTED["random_intercepts"], ids=["logit", "cloglog", "nested"])
def test_reference_values(entry, public_data):
    link = {"logit": families.links.Logit, "cloglog": families.links.CLogLog}[entry["link"]]()
    res = MIGLM.from_formula(
        entry["formula"],
        pd.read_csv(public_data / "studies" / entry["data"]),
        bags=None,
        counts=entry["counts"],
        pooling=NoisyOr(),
        family=families.Binomial(link),
    ).fit()
    assert res.converged
    if "sd" in entry:
        # lme4's Laplace approximation is only a guide.
        assert res.params.tolist() == pytest.approx(
            [*entry["params"], *entry["sd"].values()], abs=0.01
        )
        assert res.bse[:4].tolist() == pytest.approx(entry["bse"], rel=0.01)
    else:
        assert res.params.tolist() == pytest.approx(entry["params"], abs=1e-5)
        assert res.bse.tolist() == pytest.approx(entry["bse"], abs=1e-5)
        assert res.llf == pytest.approx(entry["llf"], abs=1e-6)


def test_nested_likelihood_and_effects_match_a_fine_grid(data, nested):
    params, total, effects = nested.params, 0, nested.random_effects
    outer, inner = params["sd(village)"] * Z, params["sd(site)"] * Z
    assert min(outer[-1], inner[-1]) > 1
    for village, rows in data.groupby("village"):
        sites = {}
        for (site, _), bag in rows.groupby(["site", "bag"]):
            chance = reading(bag, params, np.add.outer(outer, inner))
            sites[site] = sites.get(site, 1) * (chance if bag["y"].iloc[0] else 1 - chance)
        logs = np.log(W) + sum(np.log(one @ W) for one in sites.values())
        total += logsumexp(logs)
        posterior = np.exp(logs - logsumexp(logs))
        of_site = posterior @ (sites[site] * W / (sites[site] @ W)[:, None])
        for key, weights, u in (
            (("village", village), posterior, outer),
            (("site", site), of_site, inner),
        ):
            moments = [weights @ u, np.sqrt(weights @ u**2 - (weights @ u) ** 2)]
            assert effects.loc[key].tolist() == pytest.approx(moments, abs=1e-5)
    assert nested.llf == pytest.approx(total, abs=1e-6)


MODELS = [
    ("y", MILogit, {"counts": "k"}),
    ("y", MILogit, {"pooling": NoisyOr(), "counts": "k", **ASSAY}),
    ("y", MILogit, {"pooling": Softmax(2), "offset": "w"}),
    ("y", MIGLM, {"pooling": Mean(), "family": families.Binomial(families.links.Probit())}),
    ("length", MIGLM, {"pooling": Aggregate("estimate"), "offset": "w"}),
    ("grade", MIOrderedModel, {}),
    ("count", MIGLM, {"family": families.Poisson(), "exposure": "k"}),
    ("mass", MIGLM, {"family": families.Gamma(LOG)}),
]
MORE_MODELS = [
    ("y", MILogit, {"pooling": Attention("~ k")}),
    ("grade", MIGLM, {"family": families.Binomial(), "trials": 2}),
    ("count", MIGLM, {"family": families.NegativeBinomial(alpha=1), "dispersion": "estimate"}),
]


@pytest.mark.parametrize(
    ("level", "response", "kind", "options"),
    [("site", *one) for one in MODELS] + [("plot", *one) for one in MODELS + MORE_MODELS],
)
def test_derivatives_match_finite_differences(data, level, response, kind, options):
    """Sites are nested in the villages, and plots cross them."""
    formula = f"{response} ~ x + (1 | {level}) + (1 | village)"
    model = kind.from_formula(formula, data[data["plot"] < 2], bags="bag", **options)
    params = np.linspace(0.9, 0.4, model.nparams)
    params *= [40, 80, 2e4, 1, 90, 90] if response == "length" else 1
    steps, score, hessian = 1e-4 * params, model.score(params), model.hessian(params)
    slopes = approx_fprime(params, model.loglike, steps, centered=True)
    assert score * params == pytest.approx(slopes * params, abs=1e-4)
    bends, scale = (
        approx_fprime(params, model.score, steps, centered=True),
        np.outer(params, params),
    )
    assert hessian * scale == pytest.approx(bends * scale, abs=1e-3)
    if level == "site":
        assert model.score_obs(params).sum(axis=0) == pytest.approx(score)


def test_a_gaussian_fit_matches_mixedlm(data, linear):
    bags = data.groupby("bag").mean()
    inner = {"plot": "0 + C(plot)"}
    theirs = smf.mixedlm("length ~ x", bags, "1", inner, groups="village").fit(
        reml=False, gtol=1e-9
    )
    spreads = np.sqrt([theirs.cov_re.iloc[0, 0], *theirs.vcomp])
    assert linear.params.tolist() == pytest.approx(
        [*theirs.fe_params, theirs.scale, *spreads], 1e-4
    )
    assert (linear.llf, linear.scale) == pytest.approx((theirs.llf, theirs.scale), 1e-5)
    assert linear.fittedvalues.sort_index().tolist() == pytest.approx(
        list(theirs.fittedvalues), abs=0.01
    )


def test_a_gamma_fit_at_no_spread_is_scipys_density(data):
    model = MIGLM.from_formula(
        "mass ~ 1 + (1 | site)", data, bags="bag", pooling=Geometric(), family=families.Gamma(LOG)
    )
    mass = data.groupby("bag")["mass"].first()
    expected = stats.gamma.logpdf(mass, 1 / 0.7, scale=0.7 * np.exp(2)).sum()
    assert model.loglike([2, 0.7, 0]) == pytest.approx(expected)


def test_a_balanced_cluster_level_test_is_the_t_test_of_the_means(data):
    res, exact = (
        measured(data, "w + (1 | village)").fit(),
        smf.ols("length ~ w", data.groupby("village").mean()).fit(),
    )
    found = [res.pvalues["w"], res.t_test("w = 0").pvalue, res.f_test("w = 0").pvalue]
    found += [res.lr_test("w = 0").pvalue, res.llr_pvalue, res.get_margeff().pvalues["w"]]
    assert np.hstack(found) == pytest.approx(exact.pvalues["w"], 1e-5)
    assert res.conf_int()[:2].to_numpy() == pytest.approx(exact.conf_int().to_numpy(), 1e-5)
    res.use_t = False
    assert res.pvalues["w"] == pytest.approx(2 * stats.norm.sf(abs(res.tvalues["w"])))


def test_a_known_clusters_error_is_hendersons(data):
    res = measured(data, "1 + (1 | village)").fit()
    noise, spread = res.scale / 20, res.params["sd(village)"] ** 2
    kept = spread / (spread + noise)
    res.use_t = False
    # At the grand mean, the estimate does not move with the variances.
    row = res.get_prediction().summary_frame().iloc[0]
    village = data.loc[data["bag"] == row.name, "village"].iloc[0]
    gap = data.groupby("village")["length"].mean()[village] - res.params["Intercept"]
    slopes = np.array([1 - kept, -gap * kept * (1 - kept) / res.scale, 0])
    slopes[2] = 2 * gap * kept * (1 - kept) / res.params["sd(village)"]
    variance = kept * noise + slopes @ res.cov_params().to_numpy() @ slopes
    assert row["se"] == pytest.approx(np.sqrt(variance), 1e-6)


def test_a_deviations_interval_is_the_profile(linear):
    for name in ("sd(village)", "sd(plot)"):
        for end in linear.conf_int().loc[name]:
            statistic = linear.lr_test(f"{name} = {end:.10f}").statistic
            assert statistic == pytest.approx(stats.chi2.isf(0.05, 1), abs=1e-3)


def test_the_test_of_a_spread_allows_for_the_edge(data, linear):
    one, none = (measured(data, terms).fit() for terms in ("x + (1 | village)", "x"))
    gain = 2 * (linear.llf - one.llf)
    for test in (linear.lr_test(one), linear.lr_test("sd(plot) = 0")):
        assert (test.df, test.pvalue) == pytest.approx((1, stats.chi2.sf(gain, 1) / 2), 1e-5)
    test, gain = linear.lr_test(none), 2 * (linear.llf - none.llf)
    assert test.df == 2
    assert np.log(test.pvalue) == pytest.approx(np.log(stats.chi2.sf(gain, [1, 2]) @ [0.5, 0.25]))
    with pytest.raises(ValueError, match="not nested"):
        linear.lr_test(measured(data, "x + (1 | plot)").fit())


def test_no_spread_is_an_answer(data):
    twins = pd.concat([data.assign(twin=n, bag=data["bag"] + 120 * n) for n in range(3)])
    res, plain = (
        pooled(twins, t).fit(inference="wald", n_starts=1) for t in ("x + (1 | twin)", "x")
    )
    assert res.converged
    assert res.params.tolist() == pytest.approx([*plain.params, 0], abs=1e-6)
    low, high = res.conf_int().loc["sd(twin)"]
    assert low == 0 < high < np.inf
    assert res.lr_test(plain).pvalue == 1
    assert "sd(twin) is zero" in str(res.summary())


def test_a_spread_without_a_bound_stops_soon_and_warns(data):
    model = pooled(data.assign(y=data["site"] % 3 == 0), "1 + (1 | site)", pooling=Geometric())
    with pytest.warns(ModelWarning, match="did not settle|Separation"):
        res = model.fit()
    assert not res.converged
    assert res.mle_retvals["iterations"] <= 25


def test_frequencies_repeat_a_bag_inside_its_cluster(data):
    times = data["bag"] % 3 * (data["village"] > 0)
    copies = pd.concat([data[times > n].assign(bag=data["bag"] + 120 * n) for n in (0, 1)])
    weighted = pooled(data.assign(n=times), "x + (1 | village)", freq_weights="n")
    one, other = (
        m.fit(inference="wald", n_starts=1) for m in (weighted, pooled(copies, "x + (1 | village)"))
    )
    pd.testing.assert_frame_equal(one.tidy(), other.tidy(), rtol=1e-4)


def test_the_bootstrap_repeats_whole_clusters(linear):
    fit, copies = fit_of(linear), np.array([2.0, 0, 1, 3, 0, 0])
    drawn = fit.likelihood.with_outcome(weights=copies[fit.setup.unit.codes])
    expected = fit.likelihood.loglikes(fit.theta) @ copies
    assert drawn.values(fit.theta[None]) == pytest.approx([expected])
    assert linear.bootstrap(4).n_failed == 0


def test_known_clusters_keep_their_effects_and_new_ones_are_integrated(data, nested):
    rows, params, effects = data[data["bag"] == 7], nested.params, nested.random_effects["mean"]
    village, site = effects["village", 0], effects["site", 1]
    both = np.hypot(params["sd(site)"], params["sd(village)"])
    for new, shifts, words in [
        (rows, village + site + 0 * Z, "own village, own site"),
        (rows.drop(columns="village"), village + site + 0 * Z, "own village, own site"),
        (
            rows.assign(site=99),
            village + params["sd(site)"] * Z,
            "own village, integrated over site",
        ),
        (rows.assign(village=99), both * Z, "integrated over village, integrated over site"),
        (rows[["bag", "x", "k", "y"]], both * Z, "integrated over village, integrated over site"),
    ]:
        chances, found = reading(rows, params, shifts), nested.predict(new)
        frame = nested.get_prediction(new).summary_frame()
        assert [found[7], frame.loc[7, "predicted"]] == pytest.approx([W @ chances] * 2, 1e-7)
        assert (found.attrs["random_effects"], frame.loc[7, "random_effects"]) == (
            f"{words}: 1 bag",
            words,
        )
        risks = expit(
            np.add.outer(shifts, params["Intercept"] + params["x"] * rows["x"].to_numpy())
        )
        table = nested.instances(new.assign(y=1))
        assert table["prob"].to_numpy() == pytest.approx(W @ risks)
        assert table["posterior"].to_numpy() == pytest.approx(0.9 * W @ risks / (W @ chances))
    labels = data.groupby("bag")["y"].first()
    assert (nested.resid_response + nested.fittedvalues - labels).abs().max() < 1e-12


def test_prevalence_and_effects_are_the_populations(data, nested):
    def population(params, shift=0):
        logits = params[0] + params[1] * (data["x"].to_numpy() + shift)
        risks = W @ expit(np.add.outer(np.hypot(*params[2:]) * Z, logits))
        return np.average(risks, weights=data["k"])

    found, params = nested.prevalence(), nested.params.to_numpy()
    assert found["prevalence"] == pytest.approx(population(params))
    assert found.name == "integrated over village, integrated over site"
    plain = pooled(data, "x + (1 | site) + (1 | village)").fit(
        params, use_t=False, inference="wald"
    )
    slopes = approx_fprime(params, population, centered=True)
    error = np.sqrt(slopes @ plain.cov_params().to_numpy() @ slopes)
    assert plain.prevalence()["se"] == pytest.approx(error, 1e-5)
    assert found["se"] > error

    own = nested.instances()["prob"] * data["k"]
    table = nested.prevalence(by="site")
    expected = own.groupby(data["site"]).sum() / data.groupby("site")["k"].sum()
    assert table["prevalence"].to_numpy() == pytest.approx(expected.to_numpy())
    assert table.columns.name == "own village, own site"
    assert nested.prevalence(by="village").columns.name == "own village, integrated over site"

    new = data.drop(columns=["village", "site"])
    ahead, behind = (nested.predict(new.assign(x=new["x"] + h)).mean() for h in (1e-4, -1e-4))
    assert nested.get_margeff().margeff["x"] == pytest.approx((ahead - behind) / 2e-4, 1e-5)


def test_an_ordered_fit_is_widened_and_integrates(data):
    res = MIOrderedModel.from_formula("grade ~ x + (1 | village)", data, bags="bag").fit(
        inference="widened", n_starts=2
    )
    assert res.pvalues["x"] >= res.tidy(method="wald")["pvalue"][0]
    new = data.drop(columns="village")
    shifted = np.add.outer(
        res.params["sd(village)"] * Z, res.predict(new, which="linear").to_numpy()
    )
    assert res.predict(new)[0].to_numpy() == pytest.approx(W @ expit(res.params["0/1"] - shifted))


@pytest.mark.parametrize("remove_data", [False, True])
def test_saving(data, linear, remove_data):
    file = BytesIO()
    linear.save(file, remove_data)
    loaded, new = load(BytesIO(file.getvalue())), data.assign(plot=data["plot"] + 1)
    assert str(loaded.summary()) == str(linear.summary())
    pd.testing.assert_frame_equal(loaded.random_effects, linear.random_effects)
    frames = (res.get_prediction(new).summary_frame() for res in (loaded, linear))
    pd.testing.assert_frame_equal(*frames)


def test_a_loaded_fit_has_prevalence_by_cluster(data):
    model = MILogit.from_formula(
        "y ~ w + (1 | village/plot)", data, bags="bag", pooling=Geometric()
    )
    res, file, by = model.fit(), BytesIO(), ["village", "plot"]
    res.save(file)
    pd.testing.assert_frame_equal(
        load(BytesIO(file.getvalue())).prevalence(by=by), res.prevalence(by=by)
    )


def test_the_plot_shows_the_effects_in_order(linear):
    ax = plots.random_effects(linear, "village").axes[0]
    effects = linear.random_effects.loc["village"]["mean"].sort_values()
    assert ax.lines[0].get_xdata() == pytest.approx(effects.to_numpy())
    assert [label.get_text() for label in ax.get_yticklabels()] == list(map(str, effects.index))
    assert len(plots.random_effects(linear).axes[0].get_yticks()) == 24


@pytest.mark.parametrize(
    ("kind", "formula", "options", "words"),
    [
        (MILogit, "y ~ x + (1 | village/site) + (1 | plot)", {}, "two levels"),
        (MILogit, "y ~ x + (x | site)", {}, "random slopes"),
        (MILogit, "y ~ x + (1 | k)", {}, r"Bag \d+ has conflicting clusters"),
        (MILogit, "y ~ x + (1 | site)", {"subset": lambda d: d["site"] == 3}, "single cluster"),
        (MILogit, "y ~ x + (1 | village) + (1 | w)", {}, "same clusters"),
        (MILogit, "y ~ x + (1 | site)", {"sampling_weights": "site"}, "sampling_weights"),
        (MIGLM, "length ~ x + (1 | bag)", {}, "one bag"),
        (
            MIGLM,
            "mass ~ x + (1 | site)",
            {"family": families.Gamma(families.links.InversePower())},
            "Log link",
        ),
        (MIMNLogit, "grade ~ x + (1 | site)", {}, "multinomial"),
        (MIPHReg, "mass ~ x + (1 | site)", {"status": "y"}, "random intercepts"),
        (MIGaussianProcess, "y ~ x + (1 | site)", {}, "Gaussian process"),
    ],
)
def test_models_that_are_refused(data, kind, formula, options, words):
    options = {name: value(data) if name == "subset" else value for name, value in options.items()}
    with pytest.raises((ValueError, NotImplementedError), match=words):
        kind.from_formula(formula, data, bags="bag", **options)


@pytest.mark.parametrize(
    "call",
    [
        lambda res: res.model.fit(firth=True),
        lambda res: res.model.fit(cov_type="HC0"),
        lambda res: res.model.fit_regularized(0.1),
        lambda res: res.model.fit_reference(),
        lambda res: res.model.predict(res.params),
        lambda res: res.score_test("x = 0"),
        lambda res: res.conf_int(method="score"),
        lambda res: res.t_test("sd(site) = 0"),
    ],
)
def test_methods_that_are_refused(nested, call):
    with pytest.raises(NotImplementedError, match="not available with random intercepts"):
        call(nested)
