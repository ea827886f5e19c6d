PYTHON ?= python3
MODEL ?= hf.co/HuggingFaceTB/SmolLM2-360M-Instruct
PROMPT ?= In two sentences, why is the sky blue?
BIN := .venv/bin
KERNELS := $(wildcard src/stoker/kernels/*.cpp src/stoker/kernels/*.h)

.PHONY: run test test-full lint reference

run: .venv/installed
	$(BIN)/stoker run "$(MODEL)" "$(PROMPT)"

test: lint
	$(BIN)/pytest -n 2 --dist loadfile

test-full: lint .venv/installed-cluster
	$(BIN)/pytest -m "full or not full"

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(KERNELS)
ifeq ($(shell uname -sm),Linux x86_64)
	$(BIN)/python -m stoker.kernels.compiling -Wall -Wextra -Werror
endif

reference: .venv/installed
	$(BIN)/python -m reference

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# Installing compiles the kernels. So does `lint`, which the tests depend on.
.venv/installed: pyproject.toml $(KERNELS) src/stoker/kernels/libraries.py | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	$(BIN)/python -m compileall -q src
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@ .venv/installed

.venv/installed-cluster: .venv/installed-dev
	$(BIN)/pip install --quiet --editable ".[cluster]"
	touch $@
