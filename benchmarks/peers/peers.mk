# Included by the Makefile at the top of the project.
PYTHON ?= python3
PEERS_VENV ?= .venv-peers
PEERS_INSTALL := $(PEERS_VENV)/bin/pip install --quiet --constraint constraints.txt

.PHONY: bench-peers

bench-peers: $(PEERS_VENV)/.installed
	$(PEERS_VENV)/bin/python -m benchmarks.peers $(ARGS)

$(PEERS_VENV)/.installed: pyproject.toml constraints.txt $(wildcard benchmarks/peers/*.txt)
	$(PYTHON) -m venv $(PEERS_VENV)
	$(PEERS_INSTALL) --editable ".[sparse,models]" --requirement benchmarks/peers/requirements.txt
	$(PEERS_INSTALL) --no-deps --requirement benchmarks/peers/requirements-no-deps.txt
	@touch $@
