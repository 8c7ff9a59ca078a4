"""The screen against statsmodels and closed forms, and the same under every way of giving data."""

import tracemalloc

import anndata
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
from statsmodels.miscmodels.ordinal_model import OrderedModel
from statsmodels.stats.multitest import multipletests
from statsmodels.tools.sm_exceptions import MissingDataError, ValueWarning
from threadpoolctl import threadpool_limits

from milr_stats import MIGLM, MILogit, MIMNLogit, MIOrderedModel, MIPHReg, NoisyOr, plots, screen
from milr_stats.inference.screening import features as reading
from milr_stats.inference.screening import pooled
from milr_stats.inference.screening import screen as screening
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


def assert_same(found, wanted, columns=("best_p", "z", "pvalue", "pvalue_mean")):
    assert_allclose(found[list(columns)], wanted[list(columns)], rtol=1e-6, atol=1e-9)


def by_bag(cells):
    bags = cells.groupby("bag").mean(numeric_only=True)
    return bags.assign(size=np.log(cells.groupby("bag").size()), one=1.0)


@pytest.mark.filterwarnings("ignore:score test has not been verified")
@pytest.mark.parametrize("cov_type", [None, "HC0"])
@pytest.mark.parametrize("outcome", ["binary", "Gaussian", "Gamma", "Poisson", "trials"])
def test_the_test_of_the_means_is_statsmodels(cells, outcome, cov_type):
    bags, (response, _, options) = by_bag(cells), OUTCOMES[outcome]
    options = {name: bags[v] if isinstance(v, str) else v for name, v in options.items()}
    y = bags[response]
    if outcome in ("binary", "trials"):
        y = np.column_stack([y, options.pop("trials", 1) - y])
        options["family"] = families.Binomial()
    null = sm.GLM(y, bags[["one", "age", "size"]], **options).fit(tol=1e-13)
    wanted = [null.score_test(bags[[gene]].to_numpy(), cov_type=cov_type)[1] for gene in GENES]
    found = screen(model_of(cells, outcome), GENES, cov_type=cov_type)
    assert_allclose(found["pvalue_mean"], np.ravel(wanted), 1e-5)


@pytest.mark.parametrize("outcome", ["classes", "ordered", "Cox", "dispersion"])
def test_it_is_the_score_test_of_statsmodels_other_likelihoods(cells, outcome):
    bags = by_bag(cells)

    def model(*more):
        x, quietly = bags[["age", "size", *more]], {"disp": False, "maxiter": 500}
        return {
            "classes": lambda: (sm.MNLogit(bags["grade"], x.assign(one=1)[["one", *x]]), quietly),
            "ordered": lambda: (
                OrderedModel(bags["grade"], x, distr="logit"),
                quietly | {"method": "bfgs", "gtol": 1e-8},
            ),
            "Cox": lambda: (PHReg(bags["time"], x, bags["ill"], bags["start"], bags["half"]), {}),
            "dispersion": lambda: (
                sm.NegativeBinomialP(bags["visits"], x.assign(one=1)[["one", *x]]),
                quietly | {"method": "newton"},
            ),
        }[outcome]()

    (null, how), (full, _) = model(), model("g1")
    places = {"classes": [3, 6], "dispersion": [3]}.get(outcome, [2])
    params = np.insert(np.ravel(null.fit(**how).params, "F"), places, 0)
    score = full.score(params)
    wanted = stats.chi2.sf(score @ np.linalg.solve(-full.hessian(params), score), len(places))
    assert_allclose(screen(model_of(cells, outcome), "g1")["pvalue_mean"], wanted, 1e-3)


@pytest.mark.parametrize("p", [-3, 0, 0.5, 3])
def test_under_least_squares_each_p_is_a_t_test_of_normal_scores(p):
    data = study(30)
    data["x"] = np.random.default_rng(0).gamma(2, size=len(data)) + 0.2 * data["time"]
    standard = stats.zscore(data["x"].to_numpy())
    pooled_x = pd.Series(p * np.exp(p * standard) if p else standard).groupby(
        data["bag"].to_numpy()
    )
    bags = by_bag(data).assign(t=special.ndtri((pooled_x.mean().rank() - 0.5) / 30))
    bags["time"] = special.ndtri((bags["time"].rank() - 0.5) / 30)
    data["time"] = data["bag"].map(bags["time"])
    wanted = sm.OLS(bags["time"], bags[["one", "age", "size", "t"]]).fit()
    (found,) = screen(model_of(data, "Gaussian"), "x", p=p).itertuples()
    # The allowance for skewness and kurtosis is all that differs.
    assert_allclose(found.pvalue, wanted.pvalues["t"], 0.05)
    assert (found.best_p, np.sign(found.z)) == (p, np.sign(wanted.params["t"]))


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
    data, rng = study(40, seed=1), np.random.default_rng(1)
    noise = np.exp(rng.normal(size=(len(data), 1000)) + 0.3 * data[["age"]].to_numpy())
    found = screen(model_of(data, outcome), noise, progress=False)
    assert 0.03 < (found["pvalue"] < 0.05).mean() < 0.08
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
    monkeypatch.setattr(screening, "_MEMORY", 12_000 + 9_000 * in_order)
    features = WAYS[way](data, data[GENES].to_numpy(), tmp_path)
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
    for cov_type in (None, "HC1"):
        weighted = model_of(data, outcome, counts="n", freq_weights="copies")
        wanted = screen(model_of(copies, outcome), GENES, cov_type=cov_type)
        assert_same(screen(weighted, matrix, cov_type=cov_type), wanted)


@every_outcome
def test_by_screens_each_type_on_its_own_bags(cells, outcome):
    found = screen(model_of(cells, outcome), GENES[1:], by="type")
    assert found.index.names == ["type", "feature"]
    for name, own in cells.groupby("type"):
        assert_same(found.loc[name], screen(model_of(own, outcome), GENES[1:]))
        assert (found.loc[name, "n_bags"] == own["bag"].nunique()).all()
    assert found.loc["B", "n_bags"].max() < 60
    assert_allclose(found["qvalue"], stats.false_discovery_control(found["pvalue"]))


def test_a_factor_is_tested_level_by_level(cells):
    found = screen(model_of(cells), ["g0", "type", "g1"])
    assert found.index.tolist() == ["g0", "type[B]", "type[T]", "g1"]
    assert_same(found[1:3], screen(model_of(cells), pd.get_dummies(cells["type"])))
    assert (found["best_p"][1:3] == 0).all()
    known = cells["g2"] > 0
    with pytest.warns(ValueWarning, match="Missing values in 2 features"):
        gappy = screen(model_of(cells, missing="drop"), cells["type"].where(known))
    with pytest.warns(ValueWarning, match="by is missing on"):
        some = screen(
            model_of(cells, missing="drop"), "type", by=pd.Series("all", cells.index).where(known)
        )
    for found in (gappy, some):
        assert_same(found, screen(model_of(cells[known]), "type"))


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
        found = screen(model_of(data), ["flat", "rare", "age", "void", "g1"])
    assert [one.filename for one in caught] == [__file__]
    assert found.drop(columns="n_bags")[:4].isna().all(axis=None)
    assert found["qvalue"]["g1"] == found["pvalue"]["g1"]
    with pytest.warns(ValueWarning, match="explain the outcome in full"):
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


def test_refusals_name_the_cause(cells):
    model, x = model_of(cells), cells[GENES].to_numpy()
    renamed = annotated(cells.rename(index=str.upper), x)
    for call, reason in (
        (lambda: screen(model_of(cells, terms="age + type"), x), "vary within bags: 'type'"),
        (lambda: screen(model_of(cells, terms="age + (1 | site)"), x), "random intercepts"),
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
    ):
        with pytest.raises(ValueError, match=reason):
            call()
    with pytest.raises(TypeError, match="Pass a model"):
        screen(model.fit_regularized(1.0), x)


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
