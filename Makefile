PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt

.PHONY: serve test lint bench load constraints

# Export the models in the plan, then serve them. Flags go in ARGS, or in BERTH_* variables.
serve: $(VENV)/.serve
	$(BIN)/berth export --plan model_repo/models.toml
	$(BIN)/berth serve $(ARGS)

test: $(VENV)/.dev
	$(BIN)/pytest $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Berth against its peers. It takes about half an hour, on an otherwise idle machine.
bench: $(VENV)/.bench .venv-infinity/.installed
	$(BIN)/python -m load_tests.bench $(ARGS)

# Half a minute of locust against a server of its own, on loopback.
load: $(VENV)/.bench
	$(BIN)/berth export --plan model_repo/models.toml
	$(BIN)/python -m load_tests.run_locust $(ARGS)

# Pin what is installed. Local builds such as torch's +cpu pin as their release.
constraints:
	$(BIN)/python -m pip list --format=freeze --exclude berth-server --exclude pip \
		| sed 's/+.*//' > constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.serve: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[dev,torch,openvino]'
	touch $@ $(VENV)/.serve

$(VENV)/.bench: $(VENV)/.dev
	$(INSTALL) --editable '.[bench]'
	touch $@

# Infinity needs older releases of numpy and transformers than Berth does.
.venv-infinity/.installed:
	$(PYTHON) -m venv .venv-infinity
	.venv-infinity/bin/pip install $$(grep '^torch==' constraints.txt) 'infinity-emb[torch,server,optimum]==0.0.78'
	touch $@
