PYTHON ?= python3
BIN := .venv/bin
LLAMA_BUILD := 9222

.PHONY: demo test test-wheel lint install llama

demo: install
	$(BIN)/kvpack build samples/handbook.txt
	$(BIN)/kvpack ask samples/handbook.txt.safetensors "How many days of paid holiday do staff get?"

# The tests of export need llama-server, from the PATH or from make llama. Without one they are skipped.
# Tiny models gain nothing from a second thread, so two processes take one each.
test: install
	PATH="$$PATH:$(CURDIR)/.venv-llama/bin" OMP_NUM_THREADS=1 LLAMA_ARG_THREADS=1 \
		$(BIN)/pytest --numprocesses 2 --dist worksteal

test-wheel:
	PYTHON=$(PYTHON) .ci/wheel

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: .venv/installed

llama: .venv-llama/bin/llama-server

.venv/installed: pyproject.toml requirements.lock
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("kvpack needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint requirements.lock --editable '.[dev]'
	touch $@

.venv-llama/bin/llama-server:
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv-llama --channel conda-forge 'llama.cpp=$(LLAMA_BUILD)=cpu*'
