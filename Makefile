PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: demo test lint bench

demo: $(VENV)/.base
	@for job in examples/job*.py; do echo "== $$job"; $(BIN)/python $$job || exit 1; done

test: lint
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ARGS)

# NumPy is optional, but torch warns on every start without it.
$(VENV)/.base: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable . numpy
	@touch $@

$(VENV)/.dev: $(VENV)/.base
	$(INSTALL) --editable ".[dev]"
	@touch $@
