import os
import pickle

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from statsmodels.tools.sm_exceptions import ValueWarning

from milr_stats import Geometric, MILogit, MIMNLogit, NoisyOr, compare, datasets
from milr_stats.likelihood.engine import dask_blocks as remote

# distributed leaves sockets for the garbage collector when a worker dies.
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")
OPTIONS = {"binary": {}, "multinomial": {"baseline": "none"}}
FORMULA = "y ~ standardize(x1) + center(x2) + g"


@pytest.fixture
def client():
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster) as client:
        yield client


@pytest.fixture
def in_process():
    with dask.config.set(scheduler="synchronous"):
        yield


def scattered(data):
    """Partitions that split bags; the second is empty, and only the last has the level "rare"."""
    data = data.sample(frac=1, random_state=0)
    data["g"] = np.where(np.arange(len(data)) >= len(data) - 300, "rare", data.get("g", "a"))
    parts = [data.iloc[:700], data.iloc[:0], data.iloc[700:]]
    return data, dd.from_delayed([dask.delayed(p) for p in parts], data.iloc[:0], verify_meta=False)


def assert_same_fit(one, other):
    for name in ("params", "bse", "llf", "llnull", "nobs"):
        np.testing.assert_allclose(getattr(one, name), getattr(other, name), rtol=0, atol=1e-8)
    assert list(one.params.index) == list(other.params.index)


@pytest.mark.parametrize(("kind", "name"), [(MILogit, "binary"), (MIMNLogit, "multinomial")])
def test_a_cluster_gives_the_fit_in_memory(client, request, kind, name):
    fits = [
        kind.from_formula(FORMULA, data, bags="bag", **OPTIONS[name]).fit(n_starts=1)
        for data in scattered(request.getfixturevalue(name))
    ]
    assert_same_fit(*fits)
    assert str(fits[0].summary()) == str(fits[1].summary())


def test_a_worker_that_dies_in_mid_fit_changes_nothing(client, binary, monkeypatch):
    data, lazy = scattered(binary)
    model, computed, calls = MILogit.from_formula(FORMULA, lazy, bags="bag"), remote.computed, []

    def interrupted(parts):
        calls.append(None)
        if len(calls) == 6:
            holder = max(client.has_what().items(), key=lambda item: len(item[1]))[0]
            os.kill(client.run(os.getpid)[holder], 9)
        return computed(parts)

    monkeypatch.setattr(remote, "computed", interrupted)
    found = model.fit(n_starts=1)
    assert len(calls) > 6
    assert_same_fit(found, MILogit.from_formula(FORMULA, data, bags="bag").fit(n_starts=1))


@pytest.mark.parametrize(
    "options",
    [{"cov_type": "HC1"}, {"cov_type": "cluster", "cov_kwds": {"groups": "site"}}, {"firth": True}],
    ids=["HC1", "cluster", "firth"],
)
def test_robust_errors_weights_offsets_and_an_assay(in_process, binary, options):
    binary = binary.assign(w=1 + binary["bag"].factorize()[0] % 3, shift=binary["x2"] ** 2 / 10)
    keywords = {"freq_weights": "w", "offset": "shift", "sensitivity": 0.95, "pooling": NoisyOr()}
    models = [MILogit.from_formula(FORMULA, d, bags="bag", **keywords) for d in scattered(binary)]
    assert_same_fit(*(model.fit(n_starts=1, **options) for model in models))


def test_tests_and_ridge(in_process, binary):
    found = []
    for data in scattered(binary):
        full, small = (MILogit.from_formula(f, data, bags="bag") for f in ("y ~ x1 + x2", "y ~ x1"))
        big, little = full.fit(n_starts=1), small.fit(n_starts=1)
        wald = big.wald_test("x1 = x2", scalar=True).statistic
        ridge = full.fit_regularized(0.05, L1_wt=0).params
        found.append([wald, big.lr_test(little).statistic, *ridge, *compare(big, little)["bic"]])
    np.testing.assert_allclose(*found, rtol=0, atol=1e-8)


@pytest.mark.parametrize("rule", [Geometric(), NoisyOr()], ids=str)
def test_data_large_enough_to_start_from_a_subsample(in_process, rule):
    data = datasets.make_bags(6000, pooling=rule)
    frames = data, dd.from_pandas(data, npartitions=3)
    assert_same_fit(
        *(MILogit.from_formula("label ~ .", d, bags="bag", pooling=rule).fit() for d in frames)
    )


@pytest.mark.parametrize(("kind", "name"), [(MILogit, "binary"), (MIMNLogit, "multinomial")])
def test_predictions_are_lazy_and_the_same(in_process, request, kind, name):
    data, lazy = scattered(request.getfixturevalue(name))
    fit = kind.from_formula(FORMULA, lazy, bags="bag", **OPTIONS[name]).fit(n_starts=1)
    for method in (fit.predict, fit.instances):
        expected = pd.DataFrame(method(data)).sort_index()
        for found in (method(), method(lazy)):
            assert dask.is_dask_collection(found)
            pd.testing.assert_frame_equal(
                pd.DataFrame(found.compute()).sort_index(),
                expected,
                check_dtype=False,
                check_index_type=False,
            )
    restored = pickle.loads(pickle.dumps(fit))
    np.testing.assert_array_equal(restored.predict(data), fit.predict(data))


def test_missing_values_are_counted_over_all_partitions(in_process, binary):
    binary.loc[[3, 900, 1500], "x1"] = np.nan
    with pytest.warns(ValueWarning, match="Dropped 3 rows"):
        MILogit.from_formula("y ~ x1", scattered(binary)[1], bags="bag", missing="drop")


def test_conflicting_labels_in_different_partitions(in_process, binary):
    extra = binary.iloc[:1].assign(y=1 - binary["y"].iloc[0])
    lazy = dd.from_pandas(pd.concat([binary, extra], ignore_index=True), npartitions=3)
    with pytest.raises(ValueError, match="conflicting labels"):
        MILogit.from_formula("y ~ x1", lazy, bags="bag")


def test_what_is_not_available_says_so(in_process, binary):
    lazy = scattered(binary)[1]
    with pytest.raises(NotImplementedError, match=r"bs\(x1, df=4\)"):
        MILogit.from_formula("y ~ bs(x1, df=4)", lazy, bags="bag")
    with pytest.raises(ValueError, match="all rows at once"):
        MILogit.from_formula("y ~ I(x1 - x1.mean())", lazy, bags="bag")
    fit = MILogit.from_formula("y ~ x1", lazy, bags="bag").fit(n_starts=1)
    model = fit.model
    tasks = (fit.bootstrap, fit.get_influence, fit.get_margeff, fit.get_prediction, fit.pred_table)
    for task in (*tasks, model.fit_regularized, model.fit_reference):
        with pytest.raises(NotImplementedError, match="Dask"):
            task()
