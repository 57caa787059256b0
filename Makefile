PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
CSRC := setup.py $(shell find csrc -type f)

.PHONY: demo test lint check-all bench

demo: $(VENV)/.built
	$(BIN)/cola-kernels train adding

test: $(VENV)/.dev
	$(BIN)/python -m pytest

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

check-all: lint
	$(BIN)/python -m pytest -m ""

bench: $(VENV)/.bench
	$(BIN)/python -m pytest bench

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.built: pyproject.toml constraints.txt $(CSRC) | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

# An extra's packages, and the package itself, in one build.
$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: pyproject.toml constraints.txt $(CSRC) | $(BIN)/python
	$(INSTALL) --editable ".[dev,$*]"
	touch $@ $(VENV)/.built
