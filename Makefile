PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
OLDEST_TRITON := $(VENV)/triton-3.6
CSRC := setup.py $(shell find csrc -type f)

.PHONY: demo test lint sanitize sanitize-build bench gpu-check
.PHONY: check-all check-matrix check-arm check-install check-oldest check-oldest-triton

demo: $(VENV)/.built
	$(BIN)/python examples/long_delay.py

test: $(VENV)/.dev
	$(BIN)/python -m pytest

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The extension's tests, on a build of it in build/sanitize. ISA is baseline, avx2 or avx512; by default, the widest.
ISA ?= $(shell $(BIN)/python -c "from cola_kernels import cpu; print(cpu.instruction_set())")
sanitize-build: $(VENV)/.dev
	COLA_SANITIZE=$(ISA) $(BIN)/python setup.py --quiet build --force --build-base build/sanitize --build-lib build/sanitize/lib

sanitize: sanitize-build
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1 \
	$(BIN)/python -m pytest --capture=sys --override-ini "pythonpath=build/sanitize/lib ." tests/slp tests/cpu tests/conv/test_engines.py

check-arm:
	PYTHON=$(PYTHON) tests/install/aarch64.sh

check-all: check-matrix check-arm check-oldest-triton lint sanitize check-oldest

check-matrix: $(VENV)/.dev
	$(BIN)/python -m pytest -m ""

check-oldest-triton: $(VENV)/.dev $(OLDEST_TRITON)
	PYTHONPATH=$(OLDEST_TRITON) $(BIN)/python -m pytest -m triton

# Uses what $(PYTHON) already has, since a GPU machine may be offline.
gpu-check:
	PYTHON=$(PYTHON) bench/gpu_check.sh

$(OLDEST_TRITON): | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --target $@ "triton==3.6.*"

check-oldest: $(VENV)/.dev
	PYTHON=$(BIN)/python tests/install/oldest.sh

check-install:
	PYTHON=$(PYTHON) tests/install/check.sh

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
