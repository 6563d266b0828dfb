PYTHON ?= python3
BIN := .venv/bin
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: run test test-slow test-properties test-coverage test-engines test-deployment test-processes test-faults test-containers lint format reference constraints reproduce

run: .venv/base
	$(BIN)/fedgen run R=50 --engine ray

test: .venv/dev
	$(BIN)/pytest -n 2 --dist worksteal

test-slow: .venv/dev
	$(BIN)/pytest -m slow -n 2 --dist worksteal

# The two above try 10 random combinations of keys for each property, and this tries 500.
test-properties: .venv/dev
	FEDGEN_COMBINATIONS=500 $(BIN)/pytest tests/properties -m "" -n 2 --dist worksteal -rP --show-capture=stdout

# `test-slow` tries each kind of interval in 10 studies, and this tries it in 300.
test-coverage: .venv/dev
	FEDGEN_STUDIES=300 $(BIN)/pytest tests/intervals -m slow -n 2 --dist worksteal -rA --show-capture=stdout

test-engines: .venv/dev
	$(BIN)/pytest -m engines -n 2 --dist worksteal

# These three need nginx and Docker Compose, but no Docker engine; see CONTRIBUTING.md.
test-deployment: .venv/dev
	$(BIN)/pytest -m deployment -n 2 --dist loadgroup

# CI runs both sets at once, so that neither worker waits for the other's longest test.
test-processes: .venv/dev
	$(BIN)/pytest -m "deployment or engines" -n 2 --dist loadgroup

test-faults: .venv/dev
	$(BIN)/pytest -m faults -s

# This one needs Docker or Podman too.
test-containers: .venv/dev
	$(BIN)/pytest -m containers -s

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

reference: .venv/dev
	$(BIN)/python -m docs.generate

constraints: .venv/dev
	$(BIN)/pip freeze --exclude-editable | grep -viE '^(nvidia|cuda|triton)' > docker/constraints.txt

reproduce: .venv/dev
	$(BIN)/python -m experiments.reproduce docs

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/base: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[dev,torch,onnx,tensorboard]'
	touch $@ .venv/base
