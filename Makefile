PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q -n auto

.PHONY: demo test lint matrix bench simulate soak

demo: $(VENV)/.demo
	@$(BIN)/sume-transport demo

test: $(VENV)/.dev
	$(PYTEST)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# `make test` runs on httpx 0.28, which Sume's SDK needs. These are the other two.
matrix: $(VENV)/.dev $(VENV)/httpx-0.29
	PYTHONPATH=$(abspath $(VENV))/httpx-0.29 $(PYTEST)
	SUME_TEST_LIBRARY=httpx2 $(PYTEST)

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks

simulate: $(VENV)/.dev
	$(BIN)/python -m tests.simulation 100000

soak: $(VENV)/.dev
	$(BIN)/python -m tests.soak 500

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q --disable-pip-version-check -e '.[otel]'
	@touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q --disable-pip-version-check -e '.[dev]'
	@touch $@ $(VENV)/.demo

$(VENV)/httpx-0.29: | $(BIN)/python
	$(BIN)/python -m pip install -q --disable-pip-version-check --no-deps --target $@ 'httpx==0.29.*'
