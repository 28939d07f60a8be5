# Every target sets up what it needs in $(VENV). Requires Python 3.11+ and a C and C++ compiler.
VENV ?= .venv
PYTHON ?= python3
# Further arguments for `pip install`, such as a version of PyTorch or a CMake option.
PIP_ARGS ?=
# Arguments for the demo, pytest or the benchmark: make demo ARGS=~/photos
ARGS ?=

BIN := $(VENV)/bin
C_SOURCES := $(shell find csrc -name '*.[ch]' -o -name '*.cpp')
C_FORMATTED := $(C_SOURCES) $(wildcard tests/support/emulation/*.[ch])

.PHONY: demo test test-all bench lint format

demo: $(VENV)/.installed-demo
	$(BIN)/python examples/demo.py $(ARGS)

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n auto --maxprocesses 4 -m "not slow and not hub" $(ARGS)

# Also the tests that download models or need the emulators and cross-compilers in .ci/run.
test-all: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n auto --maxprocesses 4 $(ARGS)

bench: $(VENV)/.installed-bench
	$(BIN)/python -m benchmarks compare $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(C_FORMATTED)
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

format: $(VENV)/.installed-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(C_FORMATTED)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# An editable install with one extra, made again when the C sources change.
$(VENV)/.installed-%: pyproject.toml CMakeLists.txt csrc/CMakeLists.txt $(C_SOURCES) | $(BIN)/python
	$(BIN)/python -m pip install --editable ".[$*]" $(PIP_ARGS)
	@touch $@
