"""Float32 rows in place, and ridge fits on the key rows of large bags."""

import tracemalloc

import numpy as np
import pytest
import statsmodels.api as sm
from scipy.special import expit, logsumexp, softmax

from milr_stats import MIGLM, Aggregate, Attention, MILogit, MIMNLogit, MIOrderedModel, NoisyOr
from milr_stats.fitting.solvers import large_ridge
from milr_stats.fitting.solvers.key_rows import FullPass, KeyRows
from milr_stats.frames.bags import arrays
from milr_stats.likelihood.engine import blocks

N_BAGS, SIZE, WIDTH = 30, 200, 60
BAGS = np.arange(N_BAGS * SIZE) // SIZE
LABELS = np.arange(N_BAGS) % 2


@pytest.fixture(autouse=True)
def small_counts_as_large(monkeypatch):
    monkeypatch.setattr(arrays, "_COPY_BYTES", 1000)
    monkeypatch.setattr(blocks, "_LARGE_CELLS", 100_000)
    monkeypatch.setattr(blocks, "_BLOCK_CELLS", 30_000)


@pytest.fixture(scope="module")
def rows():
    rng = np.random.default_rng(0)
    latent = rng.standard_normal((len(BAGS), WIDTH))
    latent[(LABELS[BAGS] == 1) & (np.arange(len(BAGS)) % SIZE < 4), 1] += 6
    found = latent + latent[:, :1] + 5 * (np.arange(WIDTH) == 7)
    found[:, 0], found[:, 2] = 1, 3
    return found.astype(np.float32)


def literal_slope(rows, params, alpha):
    """The gradient of the penalised log-likelihood per bag, in standard units."""
    rows = rows.astype(float)
    logits, sd = 5 * (rows @ params).reshape(N_BAGS, SIZE), rows.std(axis=0)
    pulls = (LABELS - expit(logsumexp(logits, axis=1) / 5))[:, None] * softmax(logits, axis=1)
    gradient = pulls.ravel() @ (rows - rows.mean(axis=0)) / N_BAGS - alpha * sd**2 * params
    return np.append(gradient[sd > 0] / sd[sd > 0], pulls.sum() / N_BAGS)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 3e-6), (float, 1e-9)])
@pytest.mark.parametrize("alpha", [0.003, 0.1, 30])
def test_the_fit_is_a_maximum_for_all_the_rows(rows, dtype, tolerance, alpha):
    model = MILogit(LABELS[BAGS], rows.astype(dtype), BAGS)
    assert large_ridge.is_large(model._setup.likelihood)
    fit = model.fit_regularized(alpha, L1_wt=0)
    assert fit.converged
    assert np.abs(literal_slope(rows, np.asarray(fit.params), alpha)).max() < tolerance * (
        1 + alpha
    )


@pytest.mark.parametrize(
    "build",
    [
        lambda x: MILogit(LABELS[BAGS], x, BAGS, pooling=NoisyOr(), offset=x[:, 5] / 9),
        lambda x: MILogit(LABELS[BAGS], x, BAGS, counts=1 + np.arange(len(x)) % 3),
        lambda x: MILogit(LABELS[BAGS], x, BAGS, freq_weights=BAGS % 3),
        lambda x: MILogit(LABELS[BAGS], x, BAGS, pooling=Aggregate("estimate")),
        lambda x: MILogit(
            LABELS[BAGS],
            x,
            BAGS,
            pooling=Attention(),
            counts=1 + np.arange(len(x)) % 3,
            freq_weights=BAGS % 3,
            offset=x[:, 5] / 9,
        ),
        lambda x: MIMNLogit(
            (LABELS * (1 + np.arange(N_BAGS) // 16))[BAGS], x, BAGS, pooling=Attention(), baseline=0
        ),
        lambda x: MIGLM(1e4 * (LABELS[BAGS] + np.sin(BAGS) / 5), x, BAGS, pooling=Attention()),
        lambda x: MIOrderedModel(LABELS[BAGS] + (BAGS > 20), x[:, 3:], BAGS, pooling=Attention()),
        lambda x: MIMNLogit((LABELS * (1 + np.arange(N_BAGS) // 16))[BAGS], x, BAGS),
        lambda x: MIGLM(1e4 * (LABELS[BAGS] + np.sin(BAGS) / 5), x, BAGS),
        lambda x: MIGLM(3 * LABELS[BAGS] + BAGS % 3, x, BAGS, family=sm.families.Poisson()),
        lambda x: MIOrderedModel(LABELS[BAGS] + (BAGS > 20), x[:, 3:], BAGS),
    ],
)
def test_the_plain_solver_cannot_improve_on_it(rows, build, monkeypatch):
    fit = build(rows).fit_regularized(0.05, L1_wt=0)
    monkeypatch.setattr(blocks, "_LARGE_CELLS", np.inf)
    plain = build(rows.astype(float)).fit_regularized(0.05, L1_wt=0, start_params=fit.params)
    assert fit.converged
    size = np.abs(np.asarray(plain.params)).max()
    np.testing.assert_allclose(fit.params, plain.params, atol=1e-3 * size)


def test_other_fits_of_float32_rows_are_those_of_float64(rows):
    narrow = np.ascontiguousarray(rows[:, [0, 3, 7]])
    one, other = (
        MILogit(LABELS[BAGS], x, BAGS).fit(n_starts=1) for x in (narrow, narrow.astype(float))
    )
    assert one.model.exog.dtype == np.float32
    for read in (
        lambda fit: fit.params,
        lambda fit: fit.bse,
        lambda fit: fit.predict(narrow, bags=BAGS),
        lambda fit: fit.get_margeff().margeff,
    ):
        np.testing.assert_allclose(read(one), read(other), rtol=1e-9)


def test_a_memory_map_is_never_copied(rows, tmp_path):
    np.save(tmp_path / "rows.npy", np.tile(rows, (6, 1)))
    mapped = np.load(tmp_path / "rows.npy", mmap_mode="r")
    bags = np.arange(len(mapped)) // SIZE
    tracemalloc.start()
    fit = MILogit(bags % 2, mapped, bags).fit_regularized(5, L1_wt=0)
    fit.summary(), fit.predict(mapped, bags=bags)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.shares_memory(fit.model.exog, mapped)
    assert peak < 0.6 * mapped.nbytes


def test_cross_validation_scores_as_the_plain_solver_does(rows, monkeypatch):
    def losses():
        model = MILogit(LABELS[BAGS], rows, BAGS, pooling=Aggregate(1, normalize=True))
        return model.fit_regularized(L1_wt=0, n_alphas=4, n_folds=2, progress=False).path

    found = losses()
    monkeypatch.setattr(blocks, "_LARGE_CELLS", np.inf)
    np.testing.assert_allclose(found["cv_loss"].iloc[:3], losses()["cv_loss"].iloc[:3], atol=0.01)


def test_the_null_model_of_many_bags_is_that_of_their_tally():
    rng = np.random.default_rng(0)
    sizes, labels = rng.integers(1, 5, 9000), rng.integers(0, 2, 9000)
    bags = np.arange(9000).repeat(sizes)
    exog = sm.add_constant(rng.normal(size=len(bags)))
    fit = MILogit(labels[bags], exog, bags, pooling=Aggregate(1)).fit(n_starts=1, inference="wald")
    null = sm.Logit(labels, np.ones(9000), offset=np.log(sizes)).fit(disp=False)
    assert fit.llnull == pytest.approx(null.llf, rel=1e-11)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 5e-6), (float, 1e-9)])
def test_attention_reaches_a_maximum_for_all_the_rows_in_few_passes(
    rows, dtype, tolerance, monkeypatch
):
    sizes, results = [], blocks.LocalBlocks._results
    monkeypatch.setattr(
        blocks.LocalBlocks, "_results", lambda b, task: sizes.append(b.n_rows) or results(b, task)
    )
    varying = np.delete(rows, 2, axis=1)
    model = MILogit(LABELS[BAGS], varying.astype(dtype), BAGS, pooling=Attention())
    fit = model.fit_regularized(0.05, L1_wt=0)
    assert fit.converged and sizes.count(len(rows)) < 60

    x = varying[:, 1:].astype(float).reshape(N_BAGS, SIZE, -1)
    (intercept,), w, gamma = np.split(np.asarray(fit.params), [1, WIDTH - 1])
    weights, logits = softmax(x @ gamma, axis=1), intercept + x @ w
    pooled = (weights * logits).sum(axis=1, keepdims=True)
    pulls = (LABELS[:, None] - expit(pooled)) * weights / N_BAGS
    on_w = np.tensordot(pulls, x - x.mean(axis=(0, 1)), 2) - 0.05 * x.var(axis=(0, 1)) * w
    on_gamma = np.tensordot(pulls * (logits - pooled), x, 2) - 0.05 * x.var(axis=1).mean(0) * gamma
    assert np.abs([pulls.sum(), *on_w, *on_gamma]).max() < tolerance


def test_a_sample_of_rows_stands_for_all_of_them(rows):
    likelihood = MILogit(LABELS[BAGS], rows, BAGS, pooling=Aggregate(1))._setup.likelihood
    theta = np.random.default_rng(0).normal(0, 0.2, WIDTH)
    keys, seen = KeyRows(likelihood), FullPass.at(likelihood, theta)
    sample = keys.sampled(seen)
    assert sample.blocks.n_rows < len(rows) / 15
    # The odds of a bag's instances add up, and the sample's sum of them is unbiased.
    ratios = np.exp(sample.bag_logits(theta) - likelihood.bag_logits(theta))
    assert ratios.mean() == pytest.approx(1, abs=0.15)
