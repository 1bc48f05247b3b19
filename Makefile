PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALL ?= $(BIN)/python -m pip install -q

.PHONY: run test lint fuzz benchmark

run: .venv/installed
	$(BIN)/python -m torchswarm.train +experiment=scenario1

test: .venv/installed-dev
	$(BIN)/python -m pytest -q -n auto --dist worksteal -r fEs --durations 25

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

fuzz: .venv/installed-dev
	$(BIN)/python -m tests.compiler.fuzzing

.PHONY: docs
docs: .venv/installed-docs
	$(BIN)/zensical build --clean --strict

benchmark: .venv/installed-peers
	$(BIN)/python -m experiments.benchmark

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(INSTALL) -e .
	touch $@

.venv/installed-%: .venv/installed
	$(INSTALL) -e ".[$*]"
	touch $@
