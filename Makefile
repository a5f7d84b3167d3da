PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt
PARALLEL := --numprocesses auto --maxprocesses 4 --dist worksteal

# Python compiles the few modules that are imported, and must keep them for the next process.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test pytest quick lint docs wheel-check git-check programs census notebooks bench

demo: $(VENV)/.base
	@for job in examples/job*.py; do echo "== $$job"; $(BIN)/python $$job || exit 1; done

test: $(VENV)/.dev
	$(MAKE) --no-print-directory --jobs 2 pytest lint docs wheel-check

pytest: $(VENV)/.dev
	$(BIN)/pytest $(PARALLEL) $(ARGS)

# The core, every docstring, and the transforms against a loop of `.backward()`.
QUICK := functx tests/core tests/effects tests/torch_api tests/programs tests/test_package.py tests/test_stored.py \
	tests/test_harness.py tests/test_threads.py tests/test_simulated.py

quick: lint
	$(BIN)/pytest $(PARALLEL) $(QUICK)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.dev
	PATH="$(abspath $(BIN)):$$PATH" NO_MKDOCS_2_WARNING=1 mkdocs build

wheel-check git-check: %-check: $(VENV)/.dev
	.ci/installed $(BIN) $*

SEEDS ?= 1000
programs: $(VENV)/.dev
	FUNCTX_SEEDS=$(SEEDS) $(BIN)/pytest tests/programs $(PARALLEL)

census: $(VENV)/.dev
	$(BIN)/python -m tests.portable.census $(ARGS)

notebooks: $(VENV)/.dev
	$(BIN)/python notebooks/refresh.py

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

include benchmarks/peers/peers.mk
