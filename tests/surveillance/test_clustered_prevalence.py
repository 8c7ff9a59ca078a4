"""The mean prevalence over clusters: against quadrature, in simulation, and at its bounds."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy import optimize, special, stats

from milr_stats import pooled_prevalence
from milr_stats.surveillance import clustered
from milr_stats.surveillance.risks import Risks

ESTIMATES = ["prevalence", "ci_lower", "ci_upper"]
QUANTILES = (np.arange(4000) + 0.5) / 4000


def season(rates, traps=20, pools=4, seed=0):
    rng = np.random.default_rng(seed)
    week, trap, _ = np.indices((len(rates), traps, pools)).reshape(3, -1)
    size = rng.integers(1, 51, len(week))
    load = size * np.array(rates)[week] * rng.lognormal(-0.5, 1, traps)[trap]
    result = rng.exponential(size=len(week)) < load
    return pd.DataFrame({"week": week, "trap": trap, "size": size, "pcr": result})


def of_traps(positives, n_pools, size, **options):
    data = {"x": positives, "trap": range(len(positives))}
    return pooled_prevalence(data, "x", size, n_pools=n_pools, cluster="trap", **options).iloc[0]


@pytest.mark.parametrize("gamma", [False, True])
@pytest.mark.parametrize("assay", [(1, 1), (0.9, 0.98)])
def test_one_law_of_risks_agrees_with_quadrature(monkeypatch, gamma, assay):
    monkeypatch.setattr(clustered, "_RISKS", [Risks(0.8, gamma)])
    monkeypatch.setattr(clustered, "_PRIOR", np.zeros(1))
    positives = np.array([0, 1, 1, 2, 3, 3, 5, 7, 8, 0, 2, 4])
    factors = (stats.gamma(0.8**-2) if gamma else stats.lognorm(0.8)).ppf(QUANTILES)

    def loglike(u):
        clean = np.exp(-25 * np.exp(u) * factors)
        reads = assay[0] * (1 - clean) + (1 - assay[1]) * clean
        return np.log(stats.binom.pmf(positives[:, None], 8, reads).mean(axis=1)).sum()

    peak = optimize.minimize_scalar(lambda u: -loglike(u), bounds=(-7, -2)).x
    level = loglike(peak) - stats.chi2.isf(0.05, 1) / 2 * (1 + 3 / 12)
    ends = [optimize.brentq(lambda u: loglike(u) - level, peak, peak + far) for far in (-2, 2)]
    expected = [-np.expm1(-np.exp(u) * factors).mean() for u in (peak, *ends)]
    options = {"sensitivity": assay[0], "specificity": assay[1], "estimator": "mle"}
    assert_allclose(of_traps(positives, 8, 25, **options)[ESTIMATES], expected, rtol=0.01)


@pytest.mark.parametrize("risks", clustered._RISKS[::4] + clustered._RISKS[-1:])
def test_each_law_has_the_mean_that_is_asked_for(risks):
    grid, means = np.arange(-25, 3.4, 0.1), np.array([1e-6, 1e-3, 0.05, 0.6])
    found = risks.masses(special.logit(means), grid) @ -np.expm1(-np.exp(grid))
    assert_allclose(found, means, rtol=0.002)


def test_it_covers_where_the_plain_interval_fails():
    truth = -np.expm1(-0.02 * stats.lognorm(1, scale=np.exp(-0.5)).ppf(QUANTILES)).mean()
    data = [season([0.02], 60, 8, seed).assign(week=seed) for seed in range(100)]
    data = pd.concat(data, ignore_index=True)
    for cluster, least, most in ((None, 0, 0.4), (["week", "trap"], 0.9, 1)):
        table = pooled_prevalence(data, "pcr", "size", by="week", cluster=cluster)
        assert least <= ((table["ci_lower"] < truth) & (truth < table["ci_upper"])).mean() <= most
    assert table["prevalence"].mean() == pytest.approx(truth, rel=0.06)


@pytest.mark.parametrize("options", [{}, {"sensitivity": 0.9, "specificity": 0.98}, {"alpha": 0.3}])
def test_every_stratum_holds_the_plain_interval(options):
    data = season([0, 0.0005, 0.01, 0.05, 1e6])
    plain = pooled_prevalence(data, "pcr", "size", by="week", **options)
    table = pooled_prevalence(data, "pcr", "size", by="week", cluster="trap", **options)
    assert_frame_equal(table.iloc[:, :3], plain.iloc[:, :3])
    assert (table["ci_lower"] <= plain["ci_lower"]).all()
    assert (table["ci_upper"] >= plain["ci_upper"]).all()
    assert table["prevalence"].between(table["ci_lower"], table["ci_upper"]).all()
    assert table.loc[0, "prevalence"] == 0 and table.loc[0, "ci_upper"] < 0.01
    widths = [t["ci_upper"] - t["ci_lower"] for t in (table, plain)]
    assert_allclose(table["width_ratio"], widths[0] / widths[1])
    assert (table["clusters"] == 20).all()


def test_an_empty_week_borrows_the_spread_of_the_busy_ones():
    def bound(busy):
        data = {"x": [0] * 20 + busy, "trap": [*range(20)] * 2, "week": [0] * 20 + [1] * 20}
        table = pooled_prevalence(data, "x", 25, n_pools=20, by="week", cluster="trap")
        return table.loc[0, "width_ratio"]

    assert bound([8] * 20) < 1.03 and bound([0] * 16 + [15] * 4) > 1.5


def test_tallies_and_order_change_nothing():
    data = season([0.002, 0.02]).assign(size=lambda d: 10 + 20 * (d["size"] > 25))
    expected = pooled_prevalence(data, "pcr", "size", by="week", cluster="trap")
    tally = data.groupby(["week", "trap", "size"])["pcr"].agg(["sum", "count"]).reset_index()
    tally = tally.sample(frac=1, random_state=0).assign(trap=lambda d: "T" + d["trap"].astype(str))
    found = pooled_prevalence(tally, "sum", "size", n_pools="count", by="week", cluster="trap")
    assert_frame_equal(found, expected)


def test_clusters_that_are_known_exactly_give_their_mean():
    risks = stats.lognorm(0.5, scale=0.01).ppf((np.arange(50) + 0.5) / 50)
    found = of_traps(np.round(1e8 * (1 - (1 - risks) ** 10)), 10**8, 10)
    assert found["prevalence"] == pytest.approx(risks.mean(), rel=0.01)
    reach = 1.96 * risks.std() / np.sqrt(50)
    assert (found["ci_upper"] - found["ci_lower"]) / 2 == pytest.approx(reach, rel=0.15)


def test_very_many_clusters_do_not_outrun_the_grid_of_spreads():
    rng = np.random.default_rng(0)
    risks = -np.expm1(-0.006 * rng.lognormal(0, 0.93, 6000))
    found = of_traps(rng.binomial(10, 1 - (1 - risks) ** 25), 10, 25)
    assert found["prevalence"] == pytest.approx(risks.mean(), rel=0.03)
    assert 1.04 < found["ci_upper"] / risks.mean() < 1.12


@pytest.mark.parametrize(
    ("change", "by", "message"),
    [
        (lambda d: d["trap"].mask(d.index == 7), "week", "'trap'.*missing in row 7"),
        (lambda d: 1, "week", "more than one cluster"),
        (lambda d: d["trap"], "trap", "more than one cluster"),
        (lambda d: np.where(d.index % 2, "T1", "T1 "), "week", "outer spaces"),
    ],
)
def test_clusters_that_cannot_serve_are_refused(change, by, message):
    with pytest.raises(ValueError, match=message):
        pooled_prevalence(season([0.01]).assign(trap=change), "pcr", "size", by=by, cluster="trap")
