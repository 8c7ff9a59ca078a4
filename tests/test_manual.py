"""The reference manual leaves out no public name. `make docs` checks that it builds."""

import importlib
import inspect
import re
import runpy
from pathlib import Path

import pytest

import milr_stats

ROOT = Path(__file__).parents[1]
ADAPTERS = ["datasets", "io", "plots", "sklearn"]


@pytest.fixture(scope="module")
def listed():
    """Each object that a page documents, with the members that the page names."""
    pages = runpy.run_path(ROOT / "docs" / "site" / "reference.py")["reference_pages"]()
    index, found = pages.pop("index"), {}
    for path, text in pages.items():
        assert f"~{path}\n" in index
        module, name = re.search(r"currentmodule:: (\S+)\s+\.\. auto\w+:: (\w+)", text).groups()
        found[getattr(importlib.import_module(module), name)] = set(re.findall(r"\w+", text))
    return found


@pytest.mark.parametrize("name", ["milr_stats", *(f"milr_stats.{name}" for name in ADAPTERS)])
def test_every_exported_name_has_a_page_and_a_docstring(listed, name):
    module = importlib.import_module(name)
    for item in (getattr(module, name) for name in module.__all__):
        assert inspect.ismodule(item) or (item in listed and item.__doc__), item


def test_what_a_fit_really_returns_has_a_page(listed, fit):
    returned = [
        fit,
        fit.summary(),
        fit.get_prediction(),
        fit.get_margeff(),
        fit.get_influence(),
        fit.score_test("x1 = 0"),
        fit.calibration_test(),
        fit.bootstrap(3),
        fit.model.fit_regularized(0.1),
        milr_stats.cross_validate(fit.model, n_folds=2),
    ]
    assert [type(value) for value in returned if type(value) not in listed] == []


@pytest.mark.parametrize("owner", [lambda fit: fit, lambda fit: fit.model], ids=["fit", "model"])
def test_every_method_and_property_is_named(listed, fit, owner):
    cls = type(owner(fit))
    members = [name for name in dir(cls) if hasattr(inspect.getattr_static(cls, name), "__get__")]
    assert {name for name in members if not name.startswith("_")} <= listed[cls]


def test_machinery_stays_out(listed):
    assert not {"Layout", "Likelihood", "Pooled", "Sample"} & {item.__name__ for item in listed}
