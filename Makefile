PYTHON ?= python3
VENV ?= .venv
# Few of the installed modules are ever imported, so each is compiled at its first use, and kept.
INSTALL = $(VENV)/bin/python -m pip install -q --no-compile -e
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint docs

demo: $(VENV)/core
	$(VENV)/bin/python examples/musk.py

test: $(VENV)/tools
	$(VENV)/bin/python -m pytest -q -n 2 --dist worksteal

lint: $(VENV)/tools
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

docs: $(VENV)/docs
	$(VENV)/bin/python docs/site/build.py

$(VENV)/core: setup.cfg pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) .
	touch $@

$(VENV)/tools: $(VENV)/core
	$(INSTALL) '.[test,lint]'
	touch $@

$(VENV)/docs: $(VENV)/core
	$(INSTALL) '.[docs]'
	touch $@
