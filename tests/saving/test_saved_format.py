"""Records, and the upgrades from one format to the next."""

import io
import pickle
import sys
from dataclasses import dataclass
from datetime import timedelta, timezone
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from milr_stats import Aggregate, MILogit, load
from milr_stats._records import RECORDS, Record
from milr_stats.likelihood.pooling import mean
from milr_stats.saving import plain_data, upgrades
from milr_stats.saving.upgrades import mapping, old_names, record


@pytest.fixture
def point():
    @dataclass
    class Point(Record, tag="Spot", unsaved=("cache",)):
        __module__ = "milr_stats.geometry"
        x: object
        cache: object = None

    yield Point
    del RECORDS["Spot"]


def test_a_record_is_saved_under_its_tag_without_its_unsaved_fields(point):
    saved = plain_data.encode(point({"a": point(1)}, cache="large"))
    assert saved == record("Spot", x=mapping({"a": record("Spot", x=1)}))
    assert plain_data.decode(saved) == point({"a": point(1)})


def test_a_users_subclass_is_not_saved_as_the_librarys(point):
    class Spot(point):
        pass

    with pytest.raises(TypeError, match="library's own"):
        plain_data.encode(Spot(1))


def test_a_tag_is_given_once(point):
    with pytest.raises(TypeError, match="Two records"):
        type("Spot", (Record,), {"__module__": "milr_stats.elsewhere"})


def test_upgrades_run_from_the_inside_out(monkeypatch):
    def renamed(fields):
        fields["new"] = fields.pop("old")

    def lifted(fields):
        fields["first"] = fields.pop("parts")[0]["new"]

    monkeypatch.setattr(
        upgrades, "_all_steps", lambda: {(1, "Inner"): [renamed], (1, "Outer"): [lifted]}
    )
    saved = record("Outer", parts=[record("Inner", old=7)])
    assert upgrades.upgraded(saved, 1, 2) == record("Outer", first=7)


def by_name(value):
    """Pickle as the earlier releases did."""
    pickler = pickle.Pickler(file := io.BytesIO(), 0)
    pickler.dispatch_table = {}
    pickler.dump(value)
    return file.getvalue()


@pytest.fixture
def table(monkeypatch):
    """The table of old names, for a test to add rows to."""
    monkeypatch.setattr(old_names, "OLD_NAMES", dict(old_names.OLD_NAMES))
    monkeypatch.setattr(old_names, "CONVERSIONS", {})
    monkeypatch.setattr(mean, "__getattr__", None, raising=False)
    monkeypatch.setattr(Aggregate, "__setstate__", None, raising=False)
    return old_names


@pytest.mark.parametrize("module", ["likelihood.pooling.mean", "gone.altogether"])
def test_a_class_that_moved_and_changed_is_unpickled(table, module):
    old = by_name(Aggregate(3)).replace(b"likelihood.pooling.aggregate", module.encode())
    old = old.replace(b"Vp\n", b"Vpower\n")
    table.OLD_NAMES[f"{module}.Aggregate"] = "likelihood.pooling.aggregate.Aggregate"
    table.CONVERSIONS["likelihood.pooling.aggregate.Aggregate"] = lambda s: s.update(
        p=s.pop("power")
    )
    table.install()
    assert pickle.loads(old) == Aggregate(3)
    assert not hasattr(sys.modules[f"milr_stats.{module}"], "Other")


@pytest.mark.parametrize(
    "index",
    [
        lambda n: pd.Index(
            list(map(str, n)), pd.ArrowDtype(pa.dictionary(pa.int32(), pa.string()))
        ),
        lambda n: pd.Index([Decimal(int(i)) for i in n], pd.ArrowDtype(pa.decimal128(9, 2))),
        lambda n: pd.Index(n.astype(str), pd.ArrowDtype(pa.string())),
        lambda n: pd.to_datetime(n, unit="D", utc=True).tz_convert("dateutil/Europe/Paris"),
        lambda n: pd.to_datetime(n, unit="h", utc=True).tz_convert("America/New_York"),
        lambda n: pd.to_datetime(n, unit="h", utc=True).tz_convert(timezone(timedelta(hours=2))),
        lambda n: pd.to_timedelta(n, unit="s"),
        lambda n: pd.period_range("2020", periods=len(n), freq="D"),
        lambda n: pd.interval_range(0, periods=len(n), closed="left"),
        lambda n: pd.Index([(i, "a") for i in n.tolist()], tupleize_cols=False),
    ],
)
def test_any_index_is_loaded_as_it_was_saved(index):
    series = pd.Series(1.0, index(np.arange(5)).rename("when"))
    frame = series.to_frame("x").assign(copy=series.index)
    loaded = plain_data.decode(pickle.loads(pickle.dumps(plain_data.encode(frame))))
    pd.testing.assert_frame_equal(loaded, frame, check_freq=False)


def test_a_fit_with_an_arrow_index_opens(binary, tmp_path):
    kind = pd.ArrowDtype(pa.decimal128(9, 2))
    data = binary.set_axis(pd.Index(list(map(Decimal, range(len(binary)))), kind))
    fit = MILogit.from_formula("y ~ x1", data, bags="bag").fit(n_starts=1)
    fit.save(tmp_path / "fit")
    pd.testing.assert_frame_equal(load(tmp_path / "fit").instances(), fit.instances())


def test_what_could_not_be_loaded_is_not_saved(fit, tmp_path, monkeypatch):
    monkeypatch.delitem(plain_data.BUILDERS, "dict")
    with pytest.raises(ValueError, match="could not be loaded"):
        fit.save(tmp_path / "fit")
    assert not list(tmp_path.iterdir())
