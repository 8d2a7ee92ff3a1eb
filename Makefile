PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-oldest lint install

demo: install
	$(BIN)/kvpack build samples/handbook.txt
	$(BIN)/kvpack ask samples/handbook.txt.safetensors "How many days of paid holiday do staff get?"

test: install
	$(BIN)/pytest

# The tests of models, generation and stored packs again, on the oldest transformers that kvpack supports.
test-oldest: .venv-oldest/installed
	.venv-oldest/bin/pytest tests/runtime tests/format tests/api/test_ask.py tests/api/test_evaluation.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: .venv/installed

.venv/installed: pyproject.toml requirements.lock
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("kvpack needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint requirements.lock --editable '.[dev]'
	touch $@

.venv-oldest/installed: pyproject.toml requirements.lock
	$(PYTHON) -m venv .venv-oldest
	grep -v -E '^(transformers|huggingface.hub)==' requirements.lock > .venv-oldest/constraints
	.venv-oldest/bin/pip install --quiet --constraint .venv-oldest/constraints --editable '.[lora]' hypothesis pytest transformers==5.17.0
	touch $@
