PYTHON ?= python3
BIN := .venv/bin
LLAMA_BUILD := 9222
VLLM := 0.30.0
# kvpack needs only llama.cpp's core library, which takes far less time to compile.
export CMAKE_ARGS += -DLLAVA_BUILD=OFF -DCMAKE_PROJECT_INCLUDE=$(CURDIR)/.ci/llama-core.cmake

# Compiling all of torch to bytecode takes as long as installing it. Python compiles and keeps what is imported.
export PIP_COMPILE := false
unexport PYTHONDONTWRITEBYTECODE
# Tiny models gain nothing from a second thread, so two processes take one each.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

.PHONY: demo test test-slow test-wheel test-vllm lint install llama

demo: .venv/bin/kvpack
	$(BIN)/kvpack build samples/handbook.txt -m HuggingFaceTB/SmolLM2-360M-Instruct
	$(BIN)/kvpack ask samples/handbook.txt.safetensors "How long are new hires on probation?"

# The few that need a heavy extra are skipped until make install has added it.
test: .venv/can-test
	$(PYTEST) -m "not slow and not real"

# The tests of export need llama-server, from the PATH or from make llama. Without one they are skipped.
test-slow: install
	PATH="$$PATH:$(CURDIR)/.venv-llama/bin" LLAMA_ARG_THREADS=1 $(PYTEST) -m "slow or real"

test-wheel:
	PYTHON=$(PYTHON) .ci/wheel

test-vllm: .venv-vllm/installed
	VLLM_TARGET_DEVICE=cpu .venv-vllm/bin/pytest --quiet tests/engines/test_vllm.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: .venv/installed

llama: .venv-llama/bin/llama-server

.venv/bin/kvpack:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("kvpack needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint requirements.lock --editable .

.venv/can-test: pyproject.toml requirements.lock | .venv/bin/kvpack
	$(BIN)/pip install --quiet --constraint requirements.lock --editable '.[test]'
	touch $@

.venv/installed: .venv/can-test
	$(BIN)/pip install --quiet --constraint requirements.lock --editable '.[dev]'
	touch $@

# vLLM pins libraries of its own. Its C++ and Rust are not compiled: the tests have stand-ins for the few kernels.
.venv-vllm/installed: pyproject.toml
	$(PYTHON) -m venv .venv-vllm
	.venv-vllm/bin/pip install --quiet $$(grep '^torch==' requirements.lock) 'setuptools==77.*' setuptools-rust setuptools-scm wheel numpy
	VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE=$(VLLM) CARGO=false RUSTC=false .venv-vllm/bin/pip install --quiet \
		--no-build-isolation --no-binary vllm vllm==$(VLLM)
	.venv-vllm/bin/pip install --quiet --editable '.[serve]' hypothesis pytest pytest-asyncio
	touch $@

.venv-llama/bin/llama-server:
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv-llama --channel conda-forge 'llama.cpp=$(LLAMA_BUILD)=cpu*'
