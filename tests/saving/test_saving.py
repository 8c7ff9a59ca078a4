import io
import json
import pickle
import subprocess
import sys
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
from saved.make import KINDS, behaviour
from saving.old_numbers import assert_same_but_for_ties
from scipy.special import expit

import milr_stats
from milr_stats import MILogit, datasets, load
from milr_stats.saving import files as saving

SAVED = Path(__file__).parents[1] / "saved"


@pytest.fixture(scope="module")
def fits():
    return {name: make() for name, make in KINDS.items()}


def test_every_kind_predicts_identically_in_a_fresh_process(fits, tmp_path):
    for name, fit in fits.items():
        fit.save(tmp_path / f"{name}.whole")
        fit.save(tmp_path / f"{name}.light", remove_data=name != "kernel")
        (tmp_path / f"{name}.pickle").write_bytes(pickle.dumps(fit))
        joblib.dump(fit, tmp_path / f"{name}.joblib")
    script = f"""
import pathlib, pickle, joblib, milr_stats
from saved.make import behaviour
folder, readers = pathlib.Path({str(tmp_path)!r}), {{".joblib": joblib.load}}
found = {{p: behaviour(readers.get(p.suffix, milr_stats.load)(p)) for p in folder.iterdir()}}
(folder / "found").write_bytes(pickle.dumps(found))
"""
    subprocess.run([sys.executable, "-W", "error", "-c", script], cwd=SAVED.parent, check=True)
    found = pickle.loads((tmp_path / "found").read_bytes())
    assert len(found) == 4 * len(KINDS)
    for path, seen in found.items():
        assert seen == behaviour(fits[path.stem]), path.name


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("part", ["whole", "light"])
def test_version_1_files_open(name, part):
    fit = load(SAVED / "v1" / f"{name}-{part}.pkl")
    expected = json.loads((SAVED / "v1" / "expected.json").read_text())[name]
    found = behaviour(fit)
    for key in ("predictions", "instances", "errors", "llf"):
        assert_same_but_for_ties(found[key], expected[key], key)
    if part == "whole":
        assert np.sum(fit.pred_table().to_numpy()) == fit.nobs


def test_a_file_names_only_the_stable_function_and_numpy(fits):
    class Strict(pickle.Unpickler):
        def find_class(self, module, name):
            assert module.startswith("numpy") or module == "builtins"
            return super().find_class(module, name)

    for fit in fits.values():
        rebuild, (version, _, payload) = fit.__reduce__()
        assert (rebuild, version) == (milr_stats._rebuild, saving.FORMAT_VERSION)
        assert Strict(io.BytesIO(payload)).load()["@"].endswith("Results")
        assert b"milr_stats." not in pickle.dumps(fit)


def test_a_loaded_fit_can_still_refit(fits):
    fit = fits["formula"]
    loaded = pickle.loads(pickle.dumps(fit))
    np.testing.assert_allclose(loaded.model.fit().params, fit.params)
    pd.testing.assert_frame_equal(loaded.get_margeff().conf_int(), fit.get_margeff().conf_int())
    assert loaded.score_test("center(x2) = 0") == fit.score_test("center(x2) = 0")


def test_the_reference_fit_pickles(fit):
    reference = fit.model.fit_reference()
    loaded = pickle.loads(pickle.dumps(reference))
    assert milr_stats.compare(fit, loaded)["llf"].tolist() == [fit.llf, reference.llf]


def test_the_reference_fit_saves_and_loads(multi_fit, tmp_path):
    reference = multi_fit.model.fit_reference()
    reference.save(tmp_path / "reference")
    assert load(tmp_path / "reference").classes == reference.classes


@pytest.mark.parametrize("arrays", [False, True])
def test_later_edits_to_the_frame_change_nothing(binary, arrays):
    if arrays:
        model = MILogit(binary["y"], binary[["x1", "x2"]], binary["bag"])
    else:
        model = MILogit.from_formula("y ~ center(x1) + g", binary, bags="bag")
    fit = model.fit()
    before = fit.instances()
    binary.loc[:, ["x1", "y"]] = 0
    binary["bag"] = "one"
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(fit)).instances(), before)


def test_without_data_a_file_does_not_grow_and_still_tests(tmp_path):
    sizes, path = [], tmp_path / "fit"
    for n_bags in (300, 9000):
        data = datasets.make_bags(n_bags).assign(site=lambda d: d["bag"] // 3)
        model = MILogit.from_formula("label ~ bs(x1, df=4) + x2", data, bags="bag")
        # A file also lists the other maxima that restarts happen to meet.
        fit = model.fit(
            cov_type="cluster", cov_kwds={"groups": "site"}, n_starts=1, inference="widened"
        )
        fit.save(path, remove_data=True)
        sizes.append(path.stat().st_size)
    assert abs(sizes[1] - sizes[0]) < 50
    loaded = load(path)
    assert loaded.t_test("x2 = 0").pvalue == fit.t_test("x2 = 0").pvalue
    assert fit.model.exog is not None
    with pytest.raises(ValueError, match="removed"):
        loaded.bootstrap()


def test_damage_is_refused(fit, tmp_path):
    fit.save(path := tmp_path / "fit")
    whole = path.read_bytes()
    flipped = whole[:5000] + bytes([whole[5000] ^ 1]) + whole[5001:]
    for content in (b"", whole[:5000], flipped, b"bag,y\n1,0\n", pickle.dumps([1])):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"Cannot load .*fit.*(damaged|not a saved fit)"):
            load(path)


def test_a_newer_version_is_refused(fit, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(saving, "FORMAT_VERSION", 99)
        fit.save(tmp_path / "fit")
    with pytest.raises(ValueError, match=r"version 99.*Upgrade"):
        load(tmp_path / "fit")


def test_an_interrupted_save_leaves_the_earlier_file(fit, multi_fit, tmp_path, monkeypatch):
    def interrupted(stored, file, protocol):
        file.write(b"half")
        raise KeyboardInterrupt

    fit.save(path := tmp_path / "fit")
    monkeypatch.setattr(pickle, "dump", interrupted)
    with pytest.raises(KeyboardInterrupt):
        multi_fit.save(path)
    assert load(path).llf == fit.llf
    assert list(tmp_path.iterdir()) == [path]


def test_a_local_function_is_asked_for_and_an_imported_one_returns(binary, tmp_path):
    def squashed(x):
        return np.tanh(x)

    text, names = "y ~ squashed(x1) + expit(x2**power)", {"squashed": squashed, "power": 2}
    fit = MILogit.from_formula(text, binary, bags="bag", eval_env=names | {"expit": expit}).fit()
    fit.save(path := tmp_path / "fit")
    pd.testing.assert_series_equal(load(path).predict(), fit.predict())
    with pytest.raises(ValueError, match=r"eval_env=\{'squashed': squashed\}"):
        load(path).predict(binary)
    loaded = load(path, eval_env={"squashed": squashed})
    pd.testing.assert_series_equal(loaded.predict(binary), fit.predict())


@pytest.mark.parametrize(
    "convert",
    [
        lambda d: d.convert_dtypes(),
        lambda d: d.convert_dtypes(dtype_backend="pyarrow"),
        lambda d: d.astype({"bag": "category", "g": "category"}),
        lambda d: d.set_index(["site", "bag"], drop=False),
        lambda d: d.set_axis(pd.date_range("2020", periods=len(d), freq="h", tz="UTC")),
        lambda d: d.assign(
            bag=pd.Timestamp("2020") + pd.to_timedelta(d["bag"].factorize()[0], "D")
        ),
        lambda d: d.assign(g=pd.cut(d["x2"], 3)),
    ],
)
def test_unusual_types_round_trip(binary, convert):
    data = convert(binary)
    fit = MILogit.from_formula("y ~ x1 + g", data, bags="bag").fit(n_starts=1)
    loaded = pickle.loads(pickle.dumps(fit))
    pd.testing.assert_frame_equal(loaded.instances(), fit.instances(), check_freq=False)
    pd.testing.assert_series_equal(loaded.predict(data), fit.predict(data))
