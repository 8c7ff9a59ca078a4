PYTHON ?= python3
VENV ?= .venv

.PHONY: demo test lint docs

demo: $(VENV)/core
	$(VENV)/bin/python examples/musk.py

test: $(VENV)/tools
	$(VENV)/bin/python -m pytest -q -n 2

lint: $(VENV)/tools
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

docs: $(VENV)/docs
	$(VENV)/bin/python docs/site/build.py

$(VENV)/core: setup.cfg pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install -q -e .
	touch $@

$(VENV)/tools: $(VENV)/core
	$(VENV)/bin/python -m pip install -q -e '.[test,lint]'
	touch $@

$(VENV)/docs: $(VENV)/core
	$(VENV)/bin/python -m pip install -q -e '.[docs]'
	touch $@
