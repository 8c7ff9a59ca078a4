"""Crossed random intercepts, against lme4, dense algebra and closed forms."""

import json
from io import BytesIO
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats
from scipy.special import expit
from statsmodels.genmod import families
from statsmodels.tools.numdiff import approx_fprime
from statsmodels.tools.sm_exceptions import ConvergenceWarning, PerfectSeparationWarning

from milr_stats import (
    MIGLM,
    Geometric,
    NoisyOr,
    cross_validate,
    load,
)
from milr_stats.fitting.fit import fit_of
from milr_stats.likelihood.units import crossing

REFERENCE = Path(__file__).parents[1] / "reference" / "pooled"
LME4 = json.loads((REFERENCE / "crossed.json").read_text())
SEASON = pd.read_csv(REFERENCE / "crossed.csv")
BOTH = "(1 | trap) + (1 | week)"
Z = np.linspace(-8, 8, 81)
W = stats.norm.pdf(Z) / stats.norm.pdf(Z).sum()


def pools(terms, data=SEASON, **options):
    family = families.Binomial(families.links.CLogLog())
    options |= {"bags": None, "counts": "size", "pooling": NoisyOr(), "family": family}
    return MIGLM.from_formula(f"result ~ {terms}", data, **options)


def levels(terms, data=SEASON):
    return MIGLM.from_formula(f"level ~ {terms}", data, bags=None, pooling=Geometric())


@pytest.fixture(scope="module")
def pooled():
    return pools(f"wet + heat + {BOTH}").fit()


@pytest.fixture(scope="module")
def gaussian():
    return levels(f"wet + heat + {BOTH}").fit()


@pytest.mark.parametrize(("fixture", "entry"), [("pooled", "pools"), ("gaussian", "gaussian")])
def test_a_fit_matches_lme4(request, fixture, entry):
    res, theirs = request.getfixturevalue(fixture), LME4[entry]
    assert res.converged
    assert res.params[:3].tolist() == pytest.approx(list(theirs["params"].values()), abs=1e-5)
    assert res.bse[:3].tolist() == pytest.approx(list(theirs["bse"].values()), abs=1e-5)
    spreads = {name: res.params.get(f"sd({name})", np.sqrt(res.scale)) for name in theirs["sd"]}
    assert spreads == pytest.approx(theirs["sd"], abs=1e-5)
    assert res.llf == pytest.approx(theirs["llf"], abs=1e-6)


def test_gaussian_effects_and_their_errors_are_hendersons(monkeypatch):
    # The inverse is then taken two columns at a time.
    monkeypatch.setattr(crossing, "_INVERSE_ENTRIES", 120)
    data = SEASON[(SEASON["trap"] != 3) | (SEASON["week"] != 5)].sample(frac=0.4, random_state=0)
    res = levels("heat + (1 | week) + (1 | trap)", data).fit(use_t=False)
    index, new = res.random_effects.index, pd.DataFrame({"trap": [3, 7], "week": 5, "heat": 1.0})

    def design(rows):
        return np.column_stack([rows[level] == name for level, name in index]).astype(float)

    def posterior(params):
        spreads = np.where(index.get_level_values("level") == "week", *params[3:])
        cov = np.linalg.inv(design(data).T @ design(data) / params[2] + np.diag(spreads**-2.0))
        misfit = data["level"] - params[0] - params[1] * data["heat"]
        return cov @ design(data).T @ misfit / params[2], cov

    def predicted(params):
        return params[0] + params[1] + design(new) @ posterior(params)[0]

    means, cov = posterior(params := res.params.to_numpy())
    assert index.unique("level").tolist() == ["week", "trap"]
    assert pytest.approx(np.array([means, np.diag(cov) ** 0.5])) == res.random_effects.to_numpy().T
    slopes = approx_fprime(params, predicted, centered=True)
    total = design(new) @ cov @ design(new).T + slopes @ res.cov_params().to_numpy() @ slopes.T
    found = res.get_prediction(new).summary_frame()
    assert found["predicted"].to_numpy() == pytest.approx(predicted(params))
    assert found["se"].to_numpy() == pytest.approx(np.sqrt(np.diag(total)))


def test_either_level_may_be_new(pooled):
    params, effects = pooled.params, pooled.random_effects["mean"]
    trap, week = effects["trap", 2], effects["week", 4]
    of_traps, of_weeks = params["sd(trap)"] * Z, params["sd(week)"] * Z
    for ids, shifts, words in [
        ({"trap": 2, "week": 4}, trap + week + 0 * Z, "own trap, own week"),
        ({"trap": 2, "week": 99}, trap + of_weeks, "own trap, integrated over week"),
        ({"week": 4}, week + of_traps, "integrated over trap, own week"),
        (
            {},
            np.hypot(of_traps, of_weeks) * np.sign(Z),
            "integrated over trap, integrated over week",
        ),
    ]:
        new = pd.DataFrame({"wet": [0], "heat": 0.0, "size": 10, **ids})
        chance = W @ -np.expm1(-10 * np.exp(params["Intercept"] + shifts))
        row = pooled.get_prediction(new).summary_frame().iloc[0]
        assert [pooled.predict(new).item(), row["predicted"]] == pytest.approx([chance] * 2)
        assert row["random_effects"] == words

    table, rows = pooled.prevalence(by="week"), SEASON[SEASON["week"] == 4]
    linear = params["Intercept"] + week + rows[["wet", "heat"]].to_numpy() @ params[1:3]
    risks = W @ -np.expm1(-np.exp(np.add.outer(of_traps, linear)))
    assert table.loc[4, "prevalence"] == pytest.approx(np.average(risks, weights=rows["size"]))
    assert table.columns.name == "integrated over trap, own week"


def test_balanced_tests_are_close_to_those_of_the_analysis_of_variance():
    rng, (trap, week) = np.random.default_rng(0), np.divmod(np.arange(80), 8)
    data = pd.DataFrame({"trap": trap, "week": week, "wet": trap % 2, "rain": week // 4})
    data["level"] = rng.normal(size=10)[trap] + rng.normal(size=8)[week] + rng.normal(size=80) / 2
    res = levels(f"wet + rain + {BOTH}", data).fit()
    for name, level in (("wet", "trap"), ("rain", "week")):
        exact, test = smf.ols(f"level ~ {name}", data.groupby(level).mean()).fit(), res.t_test(name)
        assert test.df_denom == pytest.approx(exact.df_resid)
        assert test.tvalue.item() == pytest.approx(exact.tvalues[name], rel=0.002)


def test_a_spread_is_tested_and_profiled_under_one_approximation(pooled):
    # Quadrature and Laplace's approximation differ, even with the other spread at zero.
    weeks = pools("wet + heat + (1 | week)").fit()
    assert abs(pooled.model.loglike(np.insert(weeks.params, 3, 0)) - weeks.llf) > 0.01
    test = pooled.lr_test("sd(trap) = 0")
    assert test.pvalue == pytest.approx(stats.chi2.sf(test.statistic, 1) / 2, abs=0)
    assert pooled.lr_test(weeks).statistic == pytest.approx(test.statistic)
    plain = pools("wet + heat").fit()
    assert pooled.model.loglike([*plain.params, 0, 0]) == pytest.approx(plain.llf)
    for end in pooled.conf_int().loc["sd(week)"]:
        statistic = pooled.lr_test(f"sd(week) = {end:.10f}").statistic
        assert statistic == pytest.approx(stats.chi2.isf(0.05, 1), abs=1e-3)


def test_no_spread_is_an_answer():
    twins = pd.concat([SEASON[::4].assign(twin=n) for n in range(3)], ignore_index=True)
    res, one = (levels(f"heat + (1 | week){t}", twins).fit() for t in (" + (1 | twin)", ""))
    assert res.converged
    assert res.params.tolist() == pytest.approx([*one.params, 0], abs=1e-6)
    assert res.bse[:4].tolist() == pytest.approx(one.bse.tolist(), rel=1e-4)


def test_a_level_without_positives_is_found_to_separate():
    data = SEASON.assign(rare=(SEASON["result"] == 0) & (SEASON.index % 9 == 0))
    with pytest.warns(PerfectSeparationWarning, match=r"no bound on 'rare\[T.True\]', so"):
        res = pools(f"rare + {BOTH}", data).fit()
    rest = pools(BOTH, data[~data["rare"]]).fit()
    assert res.params.iloc[[0, 2, 3]].tolist() == pytest.approx(rest.params.tolist(), abs=1e-5)


def test_frequencies_repeat_a_bag_in_its_clusters():
    data = SEASON.assign(n=SEASON.index % 3 * (SEASON["trap"] > 0))[::2]
    one = pools(f"wet + {BOTH}", data, freq_weights="n").fit()
    copies = data.loc[data.index.repeat(data["n"])].reset_index()
    other = pools(f"wet + {BOTH}", copies).fit()
    pd.testing.assert_frame_equal(one.tidy(method="wald"), other.tidy(method="wald"), rtol=1e-4)
    pd.testing.assert_frame_equal(one.random_effects, other.random_effects, rtol=1e-4)


def test_the_values_that_widening_draws_are_the_likelihoods(pooled):
    fit = fit_of(pooled)
    thetas = np.random.default_rng(0).multivariate_normal(fit.theta, 4 * fit.predictor.cov, 8)
    thetas[::2, -1] *= -1
    exact = [pooled.model.loglike(fit.parameters.to_params(theta)) for theta in thetas]
    assert fit.likelihood.values(thetas) == pytest.approx(exact, abs=0.01)


def test_a_poor_approximation_warns():
    rng, (trap, week) = np.random.default_rng(3), np.divmod(np.arange(480), 8)
    risk = expit(-9 + rng.normal(0, 2.5, 60)[trap] + rng.normal(0, 0.5, 8)[week])
    data = pd.DataFrame(
        {"trap": trap, "week": week, "size": 25, "result": rng.binomial(25, risk) > 0}
    )
    with pytest.warns(ConvergenceWarning, match=r"Laplace's.*Keep \(1 \| trap\) alone"):
        res = pools(BOTH, data).fit()
    assert res.params["sd(trap)"] > 1.5 * pools("(1 | trap)", data).fit().params["sd(trap)"]


def test_many_traps_in_few_weeks_do_not_warn(recwarn):
    # The error in the intercept's score is large here, but the weeks' effects absorb it.
    rng, (trap, week) = np.random.default_rng(0), np.divmod(np.arange(6000), 6)
    risk = expit(-4 + rng.normal(0, 0.7, 1000)[trap] + rng.normal(size=6)[week])
    data = pd.DataFrame({"trap": trap, "week": week, "size": 25})
    assert pools(BOTH, data.assign(result=rng.binomial(25, risk) > 0)).fit().converged
    assert not recwarn


def test_the_summary_says_what_was_taken_as_crossed(gaussian):
    text = " ".join(str(gaussian.summary()).split())
    traps, weeks = SEASON[["trap", "week"]].nunique()
    assert f"trap ({traps} clusters) and week ({weeks}) were taken as crossed" in text
    assert "(1 | trap/week)" in text
    assert "crossed" not in str(levels("(1 | wet) + (1 | trap)", SEASON[::8]).fit().summary())


@pytest.mark.parametrize("remove_data", [False, True])
def test_saving(pooled, remove_data):
    pooled.save(file := BytesIO(), remove_data)
    loaded, new = load(BytesIO(file.getvalue())), SEASON[::20].assign(week=SEASON["week"] + 3)
    assert str(loaded.summary()) == str(pooled.summary())
    pd.testing.assert_frame_equal(loaded.random_effects, pooled.random_effects)
    frames = (res.get_prediction(new).summary_frame() for res in (loaded, pooled))
    pd.testing.assert_frame_equal(*frames)


def test_folds_hold_out_the_level_that_is_named(gaussian):
    found = cross_validate(gaussian.model, n_folds=2, groups="week").predictions.loc[0]
    held = (found["fold"] == 0).to_numpy()
    assert not set(SEASON["week"][held]) & set(SEASON["week"][~held])
    expected = levels(f"wet + heat + {BOTH}", SEASON[~held]).fit().predict(SEASON[held])
    assert found["predicted"][held].to_numpy() == pytest.approx(expected.to_numpy())


@pytest.mark.parametrize(
    "call",
    [
        lambda res: res.bootstrap(2),
        lambda res: res.model.score_obs(res.params),
        lambda res: res.model.loglikeobs(res.params),
        lambda res: cross_validate(res.model),
    ],
)
def test_what_needs_independent_units_is_refused(gaussian, call):
    with pytest.raises(NotImplementedError, match="not available with crossed random intercepts"):
        call(gaussian)
