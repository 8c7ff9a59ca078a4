"""Records, and the upgrades from one format to the next."""

from dataclasses import dataclass

import pytest

from milr_stats._records import RECORDS, Record
from milr_stats.saving import plain_data, upgrades
from milr_stats.saving.upgrades import mapping, record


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

    monkeypatch.setattr(upgrades, "_all_steps", lambda: {"Inner": [renamed], "Outer": [lifted]})
    saved = record("Outer", parts=[record("Inner", old=7)])
    assert upgrades.upgraded(saved) == record("Outer", first=7)
