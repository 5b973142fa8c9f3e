PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --no-compile --constraint constraints.txt
UV := $(BIN)/python -m uv --quiet --system-certs

# Modules are compiled as they are first imported. Without a cache, each server would do it again.
unexport PYTHONDONTWRITEBYTECODE

ENGINES ?= vllm sglang llama
ONLY ?=

.PHONY: demo test test-long engines test-engines clients test-clients lint docs

demo: .venv/installed
	$(BIN)/spectre demo

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

test-long: .venv/installed-dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m long

engines: .venv/installed-dev
	$(BIN)/python tests/support/engines/build.py $(ENGINES)

test-engines: engines
	$(BIN)/pytest tests/integrations tests/cli tests/models -m engines -k '$(ONLY)'

clients: .clients/python/installed .clients/node/installed .clients/prometheus/installed

test-clients: .venv/installed-dev clients
	$(BIN)/pytest tests/clients tests/fleet -m clients

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed
	$(BIN)/python -c "from spectre.cli.flags import reference; print(end=reference())" > docs/flags.md

.clients/python/installed: tests/clients/requirements.txt | .venv/installed-dev
	$(UV) venv --clear --python $(BIN)/python $(@D)
	$(UV) pip install --python $(@D) --requirement $<
	touch $@

.clients/node/installed: tests/clients/package.json
	mkdir -p $(@D)
	cp $< $(@D)
	npm install --prefix $(@D) --no-audit --no-fund --no-update-notifier
	touch $@

.clients/prometheus/installed:
	mkdir -p $(@D)
	cd $(@D) && apt-get download prometheus && dpkg -x prometheus_*.deb .
	touch $@

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(PIP) --editable '.[dev]'
	touch $@
