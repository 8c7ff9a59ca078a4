"""`remove_data` keeps none of the caller's tables, and `load` runs nothing that a file holds."""

import enum
import hashlib
import io
import pickle
import sys
import uuid
from datetime import date
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats
from statsmodels.base.data import PandasData

import milr_stats
from milr_stats import (
    MIGLM,
    Geometric,
    MIGaussianProcess,
    MILogit,
    MIOrderedModel,
    MIPHReg,
    datasets,
    load,
)
from milr_stats.saving import plain_data
from milr_stats.saving.files import FORMAT_VERSION
from milr_stats.saving.upgrades import mapping, record

DATA = datasets.make_bags(40, bag_size=3).assign(count=lambda d: d["bag"] ** 2 % 11 + 1)
AGES = np.random.default_rng(0).uniform(20, 80, 50)
REGISTER = pd.DataFrame({"age": AGES, "diagnosis": "confidential"})


def fit_of(formula, data=DATA, **names):
    options = {"bags": "bag", "pooling": Geometric(), "eval_env": names | {"pd": pd}}
    return MILogit.from_formula(formula, data, **options).fit()


def saved(results, **options):
    results.save(file := io.BytesIO(), **options)
    return file.getvalue()


def opened(content, **options):
    return load(io.BytesIO(content), **options)


@pytest.mark.parametrize(
    ("term", "table"),
    [
        ("bag.map(table['age'])", REGISTER),
        ("bag.map(table)", REGISTER["age"]),
        ("bag.map(table)", REGISTER["age"].to_dict()),
        ("I(table[bag])", AGES),
        ("np.take(table, bag.to_numpy())", AGES.tolist()),
    ],
)
def test_without_data_no_table_of_the_formula_is_kept(term, table):
    def shows_an_age(content):
        return any(AGES[-1:].astype(order).tobytes() in content for order in ("<f8", ">f8"))

    fit = fit_of(f"label ~ x1 + {term}", table=table)
    wanted, light = fit.predict(DATA), saved(fit, remove_data=True)
    assert shows_an_age(saved(fit))
    assert not shows_an_age(light)
    assert b"confidential" not in light
    assert "x1" in str(opened(light).summary())
    with pytest.raises(ValueError, match=r"eval_env=\{'table': table\}"):
        opened(light).predict(DATA)
    assert_allclose(opened(light, eval_env={"table": table}).predict(DATA), wanted)
    fit.remove_data()
    assert not shows_an_age(pickle.dumps(fit))


def test_a_statistic_cannot_carry_a_table_into_the_file():
    fit = fit_of("label ~ bag.map(table['age'] - x1.mean())", table=REGISTER)
    with pytest.raises(ValueError, match="Make the term a column"):
        saved(fit, remove_data=True)


def test_settings_stay_and_a_table_behind_the_response_is_not_needed():
    names = {"knots": np.array([0.0]), "breaks": [-9, 0, 9], "k": 2, "ill": set(range(0, 40, 3))}
    fit = fit_of("bag.isin(ill) ~ bs(x1, knots=knots) + pd.cut(k * x2, breaks)", **names)
    light = opened(saved(fit, remove_data=True))
    assert_allclose(light.predict(DATA), fit.predict())
    assert_allclose(light.instances(DATA)["logit"], fit.instances()["logit"])


def test_a_gaussian_process_cannot_do_without_its_rows(tmp_path):
    model = MIGaussianProcess.from_formula("label ~ x1", DATA, bags="bag", pooling=Geometric())
    fit = model.fit(1, 0.1, n_inducing=5)
    for call in (fit.remove_data, lambda: fit.save(tmp_path / "fit", remove_data=True)):
        with pytest.raises(ValueError, match="inducing points"):
            call()
    assert not list(tmp_path.iterdir())
    assert len(fit.predict()) == 40


class Call:
    """Unpickles as a call, and then takes the state."""

    def __init__(self, function, *args, state=None):
        self.parts = function, args, state

    def __reduce__(self):
        return self.parts


class Blank(Call):
    """Unpickles as an object of a class, with the state."""

    __class__ = property(lambda self: self.parts[0])

    def __reduce_ex__(self, protocol):
        return *object.__new__(self.parts[0]).__reduce_ex__(4)[:2], self.parts[2]


def sealed(value):
    payload = pickle.dumps(value)
    return Call(milr_stats._rebuild, FORMAT_VERSION, hashlib.sha256(payload).digest(), payload)


def touching(mark):
    return Call(Path.touch, mark)


def with_formula(mark):
    state = {"formula": f"x ~ I(x + len([open({str(mark)!r}, 'w').close()]))"}
    state |= {"frame": pd.DataFrame({"x": [1.0]}), "restore_model_spec": True}
    return Blank(PandasData, state=state)


def with_template(mark):
    state = stats.norm.__getstate__()
    state["_parse_arg_template"] += f"\nopen({str(mark)!r}, 'w').close()"
    return Blank(type(stats.norm), state=state)


@pytest.mark.parametrize(
    "make",
    [
        touching,
        lambda mark: f"cbuiltins\ngetattr\n(cpathlib\nPosixPath\n(V{mark}\ntRVtouch\ntR)R.",
        lambda mark: sealed(mapping({"a": touching(mark)})),
        lambda mark: sealed(mapping({"a": np.array([sealed(mapping({1: touching(mark)}))])})),
        lambda mark: Call(pickle.loads, pickle.dumps(touching(mark))),
        with_formula,
        with_template,
    ],
)
def test_a_file_that_would_run_code_is_refused(make, tmp_path):
    made = make(mark := tmp_path / "mark")
    content = made.encode() if isinstance(made, str) else pickle.dumps(made)
    with pytest.raises(ValueError, match="Cannot load"):
        opened(content)
    assert not mark.exists()
    pickle.loads(content)
    assert mark.exists()


def test_a_file_changes_no_class_and_forges_no_array():
    changed = b"\x80\x04cpandas\nSeries\nN}\x8c\x04mark\x88s\x86b."
    with pytest.raises(ValueError, match="changes a class"):
        opened(changed)
    assert not hasattr(pd.Series, "mark")
    hidden = Call(np.dtype, "O8", False, True, state=(3, "|", None, None, None, -1, -1, 0))
    for value in (hidden, Call(np.ndarray, (1,), "O", bytes(8))):
        with pytest.raises(ValueError, match=r"array of the type|damaged"):
            opened(pickle.dumps(value))


def test_a_formula_and_its_imports_wait_for_predict(tmp_path, monkeypatch):
    mark, module = tmp_path / "mark", "helpers_of_a_formula"
    code = f"open({str(mark)!r}, 'w').close()\ndef twice(x): return 2 * x"
    (tmp_path / f"{module}.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    fit = fit_of("label ~ twice(x1)", twice=__import__(module).twice)
    content = saved(fit)
    mark.unlink()
    del sys.modules[module]
    for other in (
        f"c{module}\ntwice\n.".encode(),
        pickle.dumps(sealed(record("import", module=module, name=None))),
    ):
        with pytest.raises(ValueError, match="Cannot load"):
            opened(other)
    loaded = opened(saved(opened(content)))
    assert not mark.exists()
    assert_allclose(loaded.predict(DATA), fit.predict())
    assert mark.exists()
    del sys.modules[module]


def test_no_builder_can_make_a_formula_run(monkeypatch):
    design = fit_of("label ~ np.exp(x1)").model._setup.spec.design
    monkeypatch.setitem(plain_data.BUILDERS, "careless", lambda: design.matrix(DATA))
    with pytest.raises(ValueError, match="may not run"):
        opened(pickle.dumps(sealed(record("careless"))))


class Site(enum.Enum):
    NORTH, SOUTH = 0, 1


@pytest.mark.parametrize(
    "as_id",
    [
        lambda n: uuid.UUID(int=n),
        lambda n: Decimal(n),
        lambda n: Path(f"slides/{n}.h5"),
        lambda n: date.fromordinal(n + 1),
        lambda n: pd.Timestamp(n, unit="D", tz="America/New_York"),
        lambda n: pd.Timestamp(n, unit="D", tz="dateutil/Europe/Paris"),
        lambda n: pd.Period("2020-01", "M") + n,
        lambda n: pd.Interval(n, n + 1),
        lambda n: (Site(n % 2), n),
    ],
)
def test_ids_of_the_usual_types_are_loaded(as_id):
    fit = fit_of("label ~ x1", DATA.assign(bag=[as_id(n) for n in DATA["bag"].tolist()]))
    pd.testing.assert_series_equal(opened(saved(fit)).predict(), fit.predict())


@pytest.mark.parametrize(
    ("kind", "response", "options"),
    [
        (MIGLM, "count", {"family": sm.families.Gamma(sm.families.links.Log())}),
        (MIGLM, "label", {"family": sm.families.Binomial(sm.families.links.Probit())}),
        (
            MIGLM,
            "count",
            {"family": sm.families.NegativeBinomial(alpha=1.0), "dispersion": "estimate"},
        ),
        (MIOrderedModel, "count", {}),
        (MIPHReg, "count", {}),
    ],
)
def test_reference_fits_are_loaded(kind, response, options):
    model = kind.from_formula(f"{response} ~ x1", DATA, bags="bag", pooling=Geometric(), **options)
    content = pickle.dumps(model.fit_reference())
    loaded, reference = opened(content), pickle.loads(content)
    params = np.asarray(reference.params)
    assert_allclose(loaded.params, params)
    assert_allclose(loaded.model.loglike(params), reference.model.loglike(params))


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0", "0.3.0"])
def test_load_opens_the_objects_and_estimators_of_every_release(release):
    # Containers and statsmodels' own tests, which only pickle.load has ever returned.
    others = ("hazard", "intervals", "rules", "test-t", "test-terms")
    paths = (Path(__file__).parents[1] / "saved" / release).glob("*.pkl")
    paths = [p for p in paths if p.stem.startswith(("object", "classifier", "estimator"))]
    paths = [path for path in paths if path.stem.removeprefix("object-") not in others]
    assert len(paths) > 5
    for path in paths:
        found, wanted = load(path), pickle.loads(path.read_bytes())
        assert (type(found), vars(found).keys()) == (type(wanted), vars(wanted).keys()), path.name
