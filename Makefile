PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --constraint constraints.txt

ENGINES ?= vllm sglang llama
ONLY ?=

.PHONY: demo test engines test-engines lint docs

demo: .venv/installed
	$(BIN)/spectre demo

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile

engines: .venv/installed-dev
	$(BIN)/python tests/support/engines/build.py $(ENGINES)

test-engines: engines
	$(BIN)/pytest tests/integrations -m engines -k '$(ONLY)'

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed
	$(BIN)/python -c "from spectre.cli.flags import reference; print(end=reference())" > docs/flags.md

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(PIP) --editable '.[dev]'
	touch $@
