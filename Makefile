PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt

.PHONY: serve test lint constraints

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
	$(INSTALL) --editable '.[dev,torch]'
	touch $@ $(VENV)/.serve
