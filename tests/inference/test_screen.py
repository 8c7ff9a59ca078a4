"""The screen against statsmodels and closed forms, and the same under every way of giving data."""

import tracemalloc

import anndata
import dask.array
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import sparse, special, stats
from statsmodels.duration.hazard_regression import PHReg
from statsmodels.genmod import families
from statsmodels.stats.multitest import multipletests
from statsmodels.tools.sm_exceptions import MissingDataError, ValueWarning
from threadpoolctl import threadpool_limits

from milr_stats import MIGLM, MILogit, MIMNLogit, MIOrderedModel, MIPHReg, NoisyOr, plots, screen
from milr_stats.inference.screening import features as reading
from milr_stats.inference.screening import passes, pooled
from milr_stats.inference.screening.ranks import normal_scores

GENES = ["g0", "g1", "g2", "g3"]
LOG = families.links.Log()
OUTCOMES = {
    "binary": ("ill", MILogit, {}),
    "classes": ("grade", MIMNLogit, {}),
    "ordered": ("grade", MIOrderedModel, {}),
    "Gaussian": ("time", MIGLM, {}),
    "Gamma": ("time", MIGLM, {"family": families.Gamma(LOG), "var_weights": "copies"}),
    "Poisson": ("visits", MIGLM, {"family": families.Poisson(), "exposure": "tries"}),
    "trials": ("hits", MILogit, {"trials": "tries"}),
    "dispersion": (
        "visits",
        MIGLM,
        {"family": families.NegativeBinomial(alpha=1), "dispersion": "estimate"},
    ),
    "Cox": ("time", MIPHReg, {"status": "ill", "strata": "half", "entry": "start"}),
}
every_outcome = pytest.mark.parametrize("outcome", OUTCOMES)


def study(n_bags=60, size=12, seed=0):
    rng = np.random.default_rng(seed)
    bags = pd.DataFrame({"bag": range(n_bags), "age": rng.normal(size=n_bags)})
    tries, time = rng.integers(2, 9, n_bags), rng.exponential(size=n_bags)
    bags = bags.assign(
        ill=1 * (rng.logistic(size=n_bags) < bags["age"]),
        grade=rng.integers(3, size=n_bags),
        time=time,
        start=time * rng.random(n_bags) / 2,
        visits=rng.negative_binomial(2, 0.3, n_bags),
        tries=tries,
        hits=rng.binomial(tries, 0.4),
        copies=rng.integers(1, 4, n_bags),
        half=bags["bag"] % 2,
        site=bags["bag"] % 20,
    )
    cells = bags.loc[bags.index.repeat(rng.integers(size // 2, 2 * size, n_bags))]
    genes = rng.poisson([0.1, 0.5, 2, 2], (len(cells), 4)) * [1, 1, 1, -0.37]
    cells = cells.assign(**dict(zip(GENES, genes.T, strict=True)))
    cells["type"] = rng.choice(["B", "T"], len(cells), p=[0.12, 0.88])
    return cells.sample(frac=1, random_state=0).reset_index(drop=True).rename(index="c{}".format)


@pytest.fixture(scope="module")
def cells():
    return study()


def model_of(cells, outcome="binary", terms="age", **more):
    response, kind, options = OUTCOMES[outcome]
    return kind.from_formula(f"{response} ~ {terms}", cells, bags="bag", **options, **more)


def assert_same(
    found, wanted, columns=("best_p", "z", "pvalue", "pvalue_mean", "effect", "ci_upper")
):
    assert_allclose(found[list(columns)], wanted[list(columns)], rtol=1e-6, atol=1e-9)


def by_bag(cells):
    bags = cells.groupby("bag").mean(numeric_only=True)
    return bags.assign(size=np.log(cells.groupby("bag").size()), one=1.0)


@pytest.mark.parametrize("outcome", ["binary", "ordered", "Gaussian"])
def test_the_means_are_regressed_on_the_outcome_as_in_statsmodels(cells, outcome):
    bags, response = by_bag(cells), OUTCOMES[outcome][0]
    plain = screen(model_of(cells, outcome), GENES, cov_type="nonrobust")
    robust = screen(model_of(cells, outcome), GENES)
    x = bags[["one", "age", response]].to_numpy()
    # Bell and McCaffrey's degrees of freedom, from the matrices themselves.
    residual = np.eye(len(x)) - x @ np.linalg.pinv(x)
    loadings = residual * np.linalg.pinv(x)[-1] / np.sqrt(residual.diagonal())
    values = np.linalg.eigvalsh(loadings.T @ loadings)
    for gene in GENES:
        wanted = sm.OLS(bags[gene].to_numpy(), x).fit()
        assert_allclose(
            plain.loc[gene, ["pvalue_mean", "effect", "ci_lower", "ci_upper"]],
            [wanted.pvalues[-1], wanted.params[-1], *wanted.conf_int()[-1]],
        )
        error = max(wanted.bse[-1], wanted.HC2_se[-1])
        share = min(3 * (1 - (wanted.bse[-1] / error) ** 2), 1)
        df = 1 / ((1 - share) / wanted.df_resid + share * (values @ values) / values.sum() ** 2)
        assert_allclose(
            robust["pvalue_mean"][gene], 2 * stats.t.sf(abs(wanted.params[-1]) / error, df)
        )
    assert plain.attrs["effect"] == "difference in means"


@pytest.mark.parametrize("outcome", ["Poisson", "Cox"])
def test_other_outcomes_enter_by_the_residuals_of_statsmodels(cells, outcome):
    bags = by_bag(cells)
    if outcome == "Cox":
        null = PHReg(bags["time"], bags[["age"]], bags["ill"]).fit()
        hazards = np.exp(null.params[0] * bags["age"].to_numpy())
        at_risk = bags["time"].to_numpy()[:, None] >= bags["time"].to_numpy()
        residuals = bags["ill"] - hazards * (at_risk @ (bags["ill"] / (hazards @ at_risk)))
        model, terms = MIPHReg.from_formula("time ~ age", cells, bags="bag", status="ill"), []
    else:
        options = {"family": families.Poisson(), "exposure": bags["tries"]}
        residuals = sm.GLM(bags["visits"], bags[["one", "age"]], **options).fit().resid_response
        model, terms = model_of(cells, outcome), [np.log(bags["tries"])]
    x = np.column_stack([bags[["one", "age"]], *terms, residuals])
    wanted, found = (
        sm.OLS(bags["g1"].to_numpy(), x).fit(),
        screen(model, "g1", cov_type="nonrobust"),
    )
    assert_allclose(found["pvalue_mean"], wanted.pvalues[-1], 1e-5)
    assert np.sign(found["effect"].item()) == np.sign(wanted.params[-1])


@pytest.mark.parametrize("p", [-3, 0.5, 3])
def test_each_tail_is_a_t_test_of_normal_scores_given_size(p):
    data = study(30)
    data["x"] = np.random.default_rng(0).gamma(2, size=len(data)) + 0.2 * data["time"]
    tilted = pd.Series(p * np.exp(p * stats.zscore(data["x"].to_numpy())))
    ranks = tilted.groupby(data["bag"].to_numpy()).mean().rank()
    bags = by_bag(data).assign(t=special.ndtri((ranks - 0.5) / 30))
    residuals = sm.OLS(bags["time"], bags[["one", "age"]]).fit().resid
    bags["time"] = special.ndtri((residuals.rank() - 0.5) / 30)
    wanted = sm.OLS(bags["t"], bags[["one", "age", "size", "time"]]).fit()
    (found,) = screen(model_of(data, "Gaussian"), "x", p=p, cov_type="nonrobust").itertuples()
    assert_allclose(found.pvalue, wanted.pvalues["time"])
    assert (found.best_p, np.sign(found.z)) == (p, np.sign(wanted.params["time"]))


def test_several_classes_report_the_one_furthest_from_the_baseline(cells):
    data = cells.assign(x=cells["g2"] - 2.0 * (cells["grade"] == 2))
    means = by_bag(data).groupby("grade")["x"].mean()
    found = screen(model_of(data, "classes", "1", baseline=0), "x")
    assert_allclose(found["effect"], means[2] - means[0])
    assert found["z"].item() < -5


def test_an_outcome_and_features_that_both_vary_more_in_some_bags():
    rng, bag, rates = np.random.default_rng(0), np.arange(100).repeat(4), []
    spread = np.where(np.arange(100) < 40, 3, 1)
    for _ in range(4):
        data = pd.DataFrame({"bag": bag, "y": (spread * rng.normal(size=100))[bag]})
        x = (spread[:, None] * rng.normal(size=(100, 500)))[bag] + rng.normal(size=(400, 500))
        model = MIGLM.from_formula("y ~ 1", data, bags="bag")
        tables = (screen(model, x, cov_type=kind) for kind in (None, "nonrobust"))
        rates.append([(table[["pvalue", "pvalue_mean"]] < 0.05).mean() for table in tables])
    robust, classical = np.mean(rates, axis=0)
    assert 0.035 < robust.min() < robust.max() < 0.075
    assert classical.min() > 0.12


def test_the_means_of_an_overdispersed_count_hold_their_level():
    data, rng = study(80, 4), np.random.default_rng(0)
    data["visits"] = rng.negative_binomial(1, 0.05, 80)[data["bag"]]
    found = screen(model_of(data, "Poisson"), rng.normal(size=(len(data), 1500)), p=0)
    assert 0.03 < (found["pvalue_mean"] < 0.05).mean() < 0.065


def test_normal_scores_are_those_of_mid_ranks_among_the_copies():
    rng = np.random.default_rng(0)
    levels = np.vstack([rng.integers(1, 6, (3, 40)), rng.random((2, 40))])
    for copies in (np.ones(40, int), rng.integers(1, 4, 40)):
        scores, others = normal_scores(levels * (1 + 1e-14 * rng.random((5, 40))), 1.0 * copies)
        repeated = levels.repeat(copies, axis=1)
        wanted = special.ndtri((stats.rankdata(repeated, axis=1) - 0.5) / copies.sum())
        assert_allclose(scores.repeat(copies, axis=1), wanted, atol=1e-12)
        assert_allclose(others, copies.sum() - stats.mode(repeated, axis=1).count)


@every_outcome
def test_noise_is_rejected_at_about_the_level(outcome):
    rates = []
    for seed in (1, 2, 3):  # the rate depends on where a skewed outcome's extremes fall
        data, rng = study(40, seed=seed), np.random.default_rng(seed)
        noise = np.exp(rng.normal(size=(len(data), 1000)) + 0.3 * data[["age"]].to_numpy())
        found = screen(model_of(data, outcome), noise, progress=False)
        rates.append((found["pvalue"] < 0.05).mean())
    assert 0.03 < np.mean(rates) <= max(rates) < 0.08
    assert_allclose(found["qvalue"], multipletests(found["pvalue"], method="fdr_bh")[1])


@pytest.mark.parametrize("cov_type", [None, "HC0"])
def test_a_rare_feature_of_a_rare_outcome_is_no_finding(cov_type):
    data, rng = study(200, 2).assign(ill=lambda d: d["bag"] < 14), np.random.default_rng(0)
    noise = sparse.csr_array(rng.random((len(data), 4000)) < np.geomspace(0.03, 0.08, 4000))
    found = screen(model_of(data, terms="1"), noise[:, noise.sum(axis=0) > 7], cov_type=cov_type)
    assert (found["pvalue"] < 0.001).mean() < 0.0025


def test_images_of_one_patient_need_clusters():
    data, rng = study(120, 4), np.random.default_rng(0)
    data = data.assign(patient=data["bag"] // 3, ill=data["bag"] // 3 % 2)
    noise = rng.normal(size=(40, 800))[data["patient"]] + rng.normal(size=(len(data), 800))
    model, errors = model_of(data), {"cov_type": "cluster", "cov_kwds": {"groups": "patient"}}
    assert (screen(model, noise)["pvalue"] < 0.05).mean() > 0.15
    rates = (screen(model, noise, **errors)[["pvalue", "pvalue_mean"]] < 0.05).mean()
    assert rates.between(0.025, 0.085).all()


def test_clusters_give_the_t_test_of_patients_or_of_pairs():
    rng, bag = np.random.default_rng(0), np.arange(32).repeat(3)
    data = pd.DataFrame({"bag": bag, "patient": bag // 2, "ill": bag // 2 % 2, "stim": bag % 2})
    data["x"] = rng.normal(size=96) + 2 * rng.normal(size=16)[bag // 2]
    means = data.groupby("bag")["x"].mean().to_numpy().reshape(16, 2)
    between = stats.ttest_ind(*means.mean(axis=1).reshape(8, 2).T).pvalue
    within = stats.ttest_rel(*means.T).pvalue
    errors = {"cov_type": "cluster", "cov_kwds": {"groups": "patient"}}
    for formula, keywords, wanted in (
        ("ill ~ 1", errors, between),
        ("stim ~ 1", errors, within),
        ("stim ~ C(patient)", errors, within),
        ("stim ~ C(patient)", {}, within),
    ):
        found = screen(MILogit.from_formula(formula, data, bags="bag"), "x", **keywords)
        assert_allclose(found["pvalue_mean"], wanted)


def test_a_survey_ignores_the_scale_of_its_weights_and_follows_lonely_strata(cells):
    data = cells.assign(weight=cells["tries"] * 100.0, stratum=np.minimum(cells["site"], 2))
    design = {"cov_kwds": {"groups": "site", "strata": "stratum", "lonely": "adjust"}}
    found = screen(model_of(data, sampling_weights="weight"), GENES, **design)
    assert_same(found, screen(model_of(data, sampling_weights="tries"), GENES, **design))
    assert not np.allclose(found["pvalue"], screen(model_of(data), GENES)["pvalue"], 0.01)


def test_rare_cells_are_found_in_their_own_tail():
    data, rng = study(80, 200), np.random.default_rng(0)
    x = rng.normal(size=(len(data), 3)) + rng.normal(0, 0.25, (80, 3))[data["bag"]]
    rare = rng.random(len(data)) < 0.02
    x += data[["ill"]].to_numpy() * np.column_stack([4 * rare, -4 * rare, 0.5 + 0 * rare])
    found = screen(model_of(data), x)
    assert (found["pvalue"] < 1e-4).all()
    assert (found["pvalue_mean"][:2] > 0.01).all()
    assert found["best_p"][:2].tolist() == [3, -3]
    assert np.sign(found["z"]).tolist() == [1, -1, 1]
    assert found.attrs["adjusted_for"] == ["age", "log bag size"]


def split_entries(matrix):
    """Return CSR that stores each value as two halves."""
    parts = matrix.data.repeat(2) / 2, matrix.indices.repeat(2), 2 * matrix.indptr
    return sparse.csr_array(parts, matrix.shape)


def mapped(values, folder):
    np.save(folder / "x.npy", values)
    return np.load(folder / "x.npy", mmap_mode="r")


def annotated(cells, matrix):
    # anndata writes only the older kind of text.
    index, var = (pd.Index(list(names), dtype=object) for names in (cells.index, GENES))
    return anndata.AnnData(matrix, pd.DataFrame(index=index), pd.DataFrame(index=var))


def on_disk(cells, matrix, folder):
    annotated(cells, matrix).write_h5ad(folder / "x.h5ad")
    return anndata.read_h5ad(folder / "x.h5ad", backed="r")


WAYS = {
    "frame": lambda d, x, _: d[GENES].iloc[::-1],
    "polars": lambda d, x, _: polars.DataFrame(x),
    "units": lambda d, x, _: 1e-6 * (x + 500),
    "offset sparse": lambda d, x, _: sparse.csr_array(x + 100),
    "mapped": lambda d, x, folder: mapped(x, folder),
    "CSR": lambda d, x, _: sparse.csr_matrix(x),
    "CSC": lambda d, x, _: sparse.csc_array(x),
    "COO": lambda d, x, _: sparse.coo_array(x),
    "duplicates": lambda d, x, _: split_entries(sparse.csr_array(x)),
    "AnnData": lambda d, x, _: annotated(d, sparse.csr_matrix(x))[::-1],
    "dense file": lambda d, x, folder: on_disk(d, x, folder),
    "CSR file": lambda d, x, folder: on_disk(d, sparse.csr_matrix(x), folder),
    "CSC file": lambda d, x, folder: on_disk(d, sparse.csc_matrix(x), folder),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("in_order", [False, True])
def test_every_way_of_giving_features_agrees(cells, way, in_order, tmp_path, monkeypatch):
    data = cells.sort_values("bag") if in_order else cells
    by = None if in_order else "type"
    wanted = screen(model_of(data[data["bag"] != 3]), GENES, by)
    model = model_of(data, subset=data["bag"] != 3)
    monkeypatch.setattr(reading, "_SLAB", 1500)
    monkeypatch.setattr(pooled, "_CHUNK", 900)
    monkeypatch.setattr(passes, "_MEMORY", 7_000 + 7_000 * in_order)
    features = WAYS[way](data, data[GENES].to_numpy(), tmp_path)
    wanted[["effect", "ci_upper"]] *= 1e-6 if way == "units" else 1
    assert_same(screen(model, features, by), wanted)
    if "file" in way:
        features.file.close()


def test_by_may_name_a_column_of_the_anndata_alone(cells):
    adata = annotated(cells, cells[GENES].to_numpy())
    adata.obs["kind"] = cells["type"].astype("category")
    model = model_of(cells[cells["bag"] > 4][::-1])
    assert_same(screen(model, adata, "kind"), screen(model, GENES, "type"))


def test_threads_change_nothing(cells, monkeypatch):
    monkeypatch.setattr(pooled, "_CHUNK", 100)
    model, x, found = model_of(cells), sparse.csr_array(np.tile(cells[GENES], 70)), []
    for threads in (1, 2):
        with threadpool_limits(threads):
            found.append(screen(model, x, progress=False))
    pd.testing.assert_frame_equal(*found, check_exact=True)


def test_single_precision_is_read_in_place():
    data = study(20, 1500)
    x = np.random.default_rng(0).standard_normal((len(data), 150), np.float32)
    model, before = model_of(data), x.copy()
    tracemalloc.start()
    found = screen(model, x, progress=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 2
    assert (x == before).all()
    assert_same(found[:5], screen(model, x[:, :5].astype(float)))


@every_outcome
def test_weights_are_copies_of_bags_and_counts_of_rows(cells, outcome):
    data = cells.assign(n=1 + np.arange(len(cells)) % 3).reset_index(drop=True)
    rows = data.loc[data.index.repeat(data["n"])]
    copies = pd.concat(rows[rows["copies"] > k].eval(f"bag = bag + {100 * k}") for k in range(3))
    matrix = sparse.csr_array(data[GENES])
    weighted = model_of(data, outcome, counts="n", freq_weights="copies")
    repeated = model_of(copies, outcome)
    for errors in ({}, {"cov_type": "cluster", "cov_kwds": {"groups": "site"}}):
        assert_same(screen(weighted, matrix, **errors), screen(repeated, GENES, **errors))


@every_outcome
def test_by_screens_each_type_on_its_own_bags(cells, outcome):
    found = screen(model_of(cells, outcome), GENES[1:], by="type")
    assert found.index.names == ["type", "feature"]
    for name, own in cells.groupby("type"):
        assert_same(found.loc[name], screen(model_of(own, outcome), GENES[1:]))
        assert (found.loc[name, "n_bags"] == own["bag"].nunique()).all()
    assert found.loc["B", "n_bags"].max() < 60
    assert_allclose(found["qvalue"], stats.false_discovery_control(found["pvalue"]))


def test_terms_may_vary_by_bag_and_type_and_small_bags_may_be_left_out(cells):
    data = cells.assign(quality=cells.groupby(["bag", "type"])["g0"].transform("mean"))
    found = screen(model_of(data, terms="quality + type"), GENES[1:], by="type", min_cells=3)
    for name, own in data.groupby("type"):
        own = own[own.groupby("bag")["bag"].transform("size") >= 3]
        assert_same(found.loc[name], screen(model_of(own, terms="quality"), GENES[1:]))
        assert (found.loc[name, "n_bags"] == own["bag"].nunique()).all()


def test_a_factor_is_tested_level_by_level(cells):
    found = screen(model_of(cells, missing="drop"), ["g0", "type", "g1"])
    assert found.index.tolist() == ["g0", "type[B]", "type[T]", "g1"]
    assert_same(found.iloc[[0, 3]], screen(model_of(cells), ["g0", "g1"]))
    assert (found["best_p"][1:3] == 0).all()
    known = cells["g2"] > 0
    with pytest.warns(ValueWarning, match="Missing values in 2 features"):
        gappy = screen(model_of(cells), cells["type"].where(known), missing="drop")
    with pytest.warns(ValueWarning, match="by is missing on"):
        by = pd.Series("all", cells.index).where(known)
        some = screen(model_of(cells), "type", by, missing="drop")
    for found in (gappy, some):
        assert_same(found, screen(model_of(cells[known]), "type"))


def test_a_half_missing_factor_of_many_levels_takes_little_memory():
    data, rng = study(20, 900), np.random.default_rng(0)
    clone = pd.Categorical.from_codes(np.arange(len(data)) % 9000, range(9000))
    data["clone"] = pd.Series(clone, data.index).where(rng.random(len(data)) < 0.5)
    model = model_of(data, missing="drop")
    tracemalloc.start()
    with pytest.warns(ValueWarning, match="Missing values"):
        found = screen(model, "clone", progress=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(found) == data["clone"].nunique()
    assert peak < 3e7


@pytest.mark.parametrize("store", [np.asarray, sparse.csr_array])
def test_one_huge_value_does_not_hide_a_finding(store):
    data = study(60, 30)
    x = np.random.default_rng(0).normal(size=(len(data), 1)) + data[["ill"]].to_numpy()
    x[data["bag"].to_numpy().argmin()] = 1e12
    assert screen(model_of(data), store(x))["pvalue"].item() < 1e-5


def test_the_baseline_class_changes_no_pvalue_and_a_type_may_lack_a_class(cells):
    found = [screen(model_of(cells, "classes", baseline=b), GENES) for b in (0, 2)]
    assert_same(*found, ["pvalue", "pvalue_mean"])
    data = cells[(cells["grade"] > 0) | (cells["type"] == "B")]
    lacking = screen(model_of(data, "classes"), GENES[1:], by="type").loc["T"]
    two = data[data["type"] == "T"].eval("ill = grade - 1")
    assert_same(lacking, screen(model_of(two), GENES[1:]), ["pvalue", "pvalue_mean"])


def test_what_cannot_be_tested_is_nan_with_one_warning(cells):
    data = cells.assign(flat=0.1, rare=1.0 * (cells["bag"] < 3), void=np.nan)
    with pytest.warns(ValueWarning, match="4 of 5 features have NaN") as caught:
        found = screen(model_of(data, missing="drop"), ["flat", "rare", "age", "void", "g1"])
    assert [one.filename for one in caught] == [__file__]
    assert found.drop(columns="n_bags")[:4].isna().all(axis=None)
    assert found["qvalue"]["g1"] == found["pvalue"]["g1"]
    with pytest.warns(ValueWarning, match="the outcome does not vary"):
        assert screen(model_of(cells), "g1", by="ill")["pvalue"].isna().all()


def masked(frame):
    return np.ma.array(frame.fillna(-9), mask=frame.isna())


@pytest.mark.parametrize("store", [np.asarray, sparse.csr_array, masked])
def test_missing_values_cost_their_own_feature_only(cells, store):
    lost = (cells["bag"] == 0) | ((cells["bag"] < 9) & (cells["type"] == "B"))
    x = store(cells[["g1", "g2"]].assign(g1=cells["g1"].mask(lost)))
    whole_bags = cells["bag"].isin(cells["bag"][lost])
    for policy, gone in (("drop", lost), ("drop_bags", whole_bags)):
        with pytest.warns(ValueWarning, match="Missing values in 1 feature"):
            found = screen(model_of(cells, missing=policy), x)
        wanted = [screen(model_of(cells[~gone]), "g1"), screen(model_of(cells), "g2")]
        assert_same(found, pd.concat(wanted), ["z", "pvalue", "pvalue_mean", "n_bags"])
    with pytest.raises(MissingDataError, match="feature 0 has missing values"):
        screen(model_of(cells, missing="raise"), x)
    with pytest.raises(MissingDataError, match="feature 0 has missing values"):
        screen(model_of(cells), x)


def test_a_feature_that_a_whole_bag_lacks_needs_no_policy(cells):
    bags = model_of(cells).bag_ids
    unmeasured = cells["g0"].mask(cells[bags.name] == bags[0])
    with pytest.warns(ValueWarning, match="without those bags"):
        assert screen(model_of(cells), unmeasured)["n_bags"].item() == len(bags) - 1


def test_refusals_name_the_cause(cells):
    model, x = model_of(cells), cells[GENES].to_numpy()
    renamed = annotated(cells.rename(index=str.upper), x)
    for call, reason in (
        (lambda: screen(model_of(cells, terms="age + type"), x), "vary within bags: 'type'"),
        (lambda: screen(model_of(cells, terms="age + (1 | site)"), x), r"'stim ~ C\(donor\)'"),
        (lambda: screen(model_of(cells, terms="0 + age"), x), "intercept"),
        (lambda: screen(model_of(cells.eval("age = ill")), x), "explain the outcome in full"),
        (lambda: screen(model, ["g0", "g9"]), "no column 'g9'"),
        (lambda: screen(model, x[1:]), "any that it dropped"),
        (lambda: screen(model, renamed), "cannot be matched"),
        (lambda: screen(model, cells[GENES].astype(str)), "numbers as text"),
        (lambda: screen(model, np.where(x > 4, np.inf, x)), "infinite in bag"),
        (lambda: screen(model, []), "no features"),
        (lambda: screen(model, x, p=[0, np.inf]), "p must hold"),
        (lambda: screen(model, x, cov_type="cluster"), "groups"),
        (lambda: screen(model, x, None, 0, "cluster", {"groups": ["site", "half"]}), "one column"),
        (lambda: screen(model, x, min_cells=99), "No bag has min_cells=99"),
        (lambda: screen(model, x, depth="g3"), "depth is -"),
        (lambda: screen(model, annotated(cells, x), layer="raw"), "no layer 'raw'"),
    ):
        with pytest.raises(ValueError, match=reason):
            call()
    with pytest.raises(TypeError, match="Pass a model"):
        screen(model.fit_regularized(1.0), x)


def test_row_numbers_are_not_taken_for_bag_ids(cells):
    model, fresh = model_of(cells), cells.reset_index(drop=True)
    for features, more in (
        (fresh[GENES], {}),
        (fresh[GENES][:70], {}),
        (GENES, {"by": fresh["type"]}),
        (GENES, {"depth": fresh["g2"]}),
    ):
        with pytest.raises(ValueError, match="does not hold the labels of the model's rows"):
            screen(model, features, **more)
    of_bags = screen(model, by_bag(cells)[GENES][::-1], p=0)
    assert_same(of_bags, screen(model, GENES, p=0))


@pytest.mark.parametrize("names", ["{}", "c{}"])
@pytest.mark.parametrize("key", ["bag", "sample"])
def test_a_merge_that_moves_the_rows_is_refused(names, key):
    # With equal bags in blocks, only the ids themselves tell the two orders apart.
    obs = pd.DataFrame({key: np.arange(20).repeat(5)}).rename(index=names.format)
    clinical = pd.DataFrame({"ill": np.arange(20) % 2, "bag": range(20), key: range(20)})
    adata = anndata.AnnData(np.random.default_rng(0).normal(size=(100, 2)), obs)
    with pytest.raises(ValueError, match=f"disagree on '{key}'"):
        screen(model_of(clinical[::-1].merge(obs), terms="1"), adata)
    model = model_of(obs.merge(clinical[::-1]), terms="1")
    assert_same(screen(model, adata), screen(model, adata.X))


def test_a_view_of_a_file_and_a_lazy_matrix_work_or_say_what_to_do(cells, tmp_path):
    x, chosen = cells[GENES].to_numpy(), (cells["type"] == "T").to_numpy()
    model, adata = model_of(cells[chosen]), on_disk(cells, sparse.csr_matrix(x), tmp_path)
    wanted = screen(model, GENES)
    try:
        found = screen(model, adata[chosen])
    except ValueError as error:
        assert "Pass the whole AnnData" in str(error)
        found = screen(model, adata)
    adata.file.close()
    assert_same(found, wanted)
    with pytest.raises(TypeError, match="to_memory"):
        screen(model, annotated(cells, dask.array.from_array(x)))


def test_the_rule_plays_no_part_and_progress_is_shown(cells, capsys):
    found = screen(model_of(cells, pooling=NoisyOr()), GENES, progress=True)
    assert "100/100" in capsys.readouterr().err
    assert_same(found, screen(model_of(cells), GENES))


def test_the_plot_sets_apart_what_the_means_miss():
    pvalues = {"pvalue": [1e-9, 1e-5, 0.3, 0.5, np.nan], "pvalue_mean": [1e-8, 0.1, 1e-3, 0.6, 1]}
    found = pd.DataFrame(pvalues, ["both", "$rare$", "lost", "none", "flat"])
    found = found.assign(qvalue=found["pvalue"], best_p=[0, 3, 0, 0, 0], z=[-6, 4, 1, 1, 1])
    ax = plots.screen(found).axes[0]
    points = {one.get_label(): one.get_offsets().tolist() for one in ax.collections}
    names = [text.get_text() for text in ax.texts if text.get_gid() == "name"]
    plt.close(ax.figure)
    assert_allclose(points["missed by the means (1)"], [[1, 5]])
    assert_allclose(points["found by both (1)"], [[8, 9]])
    assert names == ["both ↓ mean", r"\$rare\$ ↑ upper tail"]


def test_the_volcano_marks_what_only_the_tails_show():
    pvalues = {"pvalue": [1e-9, 1e-5, 0.5, np.nan], "pvalue_mean": [1e-8, 0.1, 0.6, np.nan]}
    found = pd.DataFrame(pvalues).assign(best_p=[3, 3, 0, 0], z=1, effect=[-2, 0.1, 0, 0])
    found.attrs["effect"] = "log2 fold change"
    ax = plots.volcano(found.assign(qvalue=found["pvalue"])).axes[0]
    points = {one.get_label(): one.get_offsets().tolist() for one in ax.collections}
    plt.close(ax.figure)
    assert_allclose(points["in the tails only (1)"], [[0.1, 5]])
    assert_allclose(points["in the mean (1)"], [[-2, 9]])
    assert ax.get_xlabel() == "Log₂ fold change"
