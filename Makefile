PYTHON ?= python3
MODEL ?= hf.co/HuggingFaceTB/SmolLM2-360M-Instruct
PROMPT ?= In two sentences, why is the sky blue?
BIN := .venv/bin
LOCK := requirements-dev.txt
KERNELS := $(wildcard src/stoker/kernels/*.cpp src/stoker/kernels/*.h)
KERNEL_INPUTS := $(KERNELS) src/stoker/kernels/libraries.py
PYTEST := $(BIN)/pytest -n 2 --dist loadfile
# Installing, compiling, type checking and downloading each keep at most one core busy.
IN_PARALLEL := --no-print-directory --jobs 3
# Byte code is written on first import, which spares compiling the many modules that nothing uses.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run check test test-full lint style kernels types downloads reference lock

run: .venv/installed
	$(BIN)/stoker run "$(MODEL)" "$(PROMPT)"

check: lint
	$(PYTEST) --pure -rfE

test:
	$(MAKE) $(IN_PARALLEL) style kernels types downloads
	$(PYTEST)

test-full: lint
	$(MAKE) --no-print-directory .venv/installed-cluster
	$(BIN)/pytest -m "full or not full"

lint:
	$(MAKE) $(IN_PARALLEL) style kernels types

style: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(KERNELS)

kernels: .venv/locked
ifeq ($(shell uname -sm),Linux x86_64)
	PYTHONPATH=src $(BIN)/python -m stoker.kernels.libraries -Wall -Wextra -Werror
endif

types: .venv/locked
	$(BIN)/mypy

# Only a head start: the test that needs a download tries again, and reports a failure.
downloads: .venv/locked
	-PYTHONPATH=src $(BIN)/python -m tests.support.downloads

reference: .venv/installed
	$(BIN)/python -m reference

# Keeps the pins that still fit pyproject.toml. UV_FLAGS=--upgrade renews them all.
lock:
	uv pip compile pyproject.toml --extra dev --universal --python-version 3.11 \
		--quiet --no-header --no-annotate --output-file $(LOCK) $(UV_FLAGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml $(KERNEL_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	$(BIN)/python -m compileall -q src
	touch $@

.venv/locked: $(LOCK) | $(BIN)/pip
	$(BIN)/pip install --quiet --no-deps --no-compile --requirement $(LOCK)
	touch $@

# The lock holds the build's requirements. As a constraint, it fails if pyproject.toml disagrees.
.venv/installed-dev: pyproject.toml .venv/locked
	$(BIN)/pip install --quiet --no-build-isolation --constraint $(LOCK) --editable ".[dev]"
	$(BIN)/python -m compileall -q src
	touch $@ .venv/installed

.venv/installed-cluster: .venv/installed-dev
	$(BIN)/pip install --quiet --no-build-isolation --constraint $(LOCK) --editable ".[cluster]"
	touch $@
