# Every target sets up what it needs in $(VENV). Requires Python 3.11+ and a C and C++ compiler.
VENV ?= .venv
PYTHON ?= python3
# uv installs the packages if it is there, unless pip has sources or constraints set, which uv would
# ignore. `UV=uv` or `UV=` decides instead.
UV ?= $(shell uv --version >/dev/null 2>&1 && ! $(BIN)/python -m pip config list 2>/dev/null \
	| grep -E 'index-url|find-links|constraint' >/dev/null && echo uv)
# Further arguments for `pip install`, such as a version of PyTorch or a CMake option.
PIP_ARGS ?=
# Arguments for the demo, pytest or the benchmark: make demo ARGS=~/photos
ARGS ?=
# What `make test` installs. With `dev` it has OpenVINO too, and skips none of the tests on that.
TEST_EXTRAS ?= test,hub

BIN := $(VENV)/bin
# A few tests take minutes, so an idle worker takes over those that wait behind them.
PARALLEL := -n auto --maxprocesses 4 --dist worksteal
C_SOURCES := $(shell find csrc -name '*.[ch]' -o -name '*.cpp')
C_FORMATTED := $(C_SOURCES) $(wildcard tests/support/emulation/*.[ch])

.PHONY: demo test test-all bench lint format

demo: $(VENV)/.installed-demo
	$(BIN)/python examples/demo.py $(ARGS)

test: $(VENV)/.installed-$(TEST_EXTRAS)
	$(BIN)/python -m pytest $(PARALLEL) -m "not slow and not hub" $(ARGS)

# Also the tests that download models, or need OpenVINO or the emulators and compilers in .ci/run.
test-all: $(VENV)/.installed-dev
	$(BIN)/python -m pytest $(PARALLEL) $(ARGS)

bench: $(VENV)/.installed-peers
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
	@$(PYTHON) -m venv $(VENV)

WITH_UV = $(UV) pip install --python $(BIN)/python --reinstall-package qfuse
# A second --quiet hides pip's warnings, of which a mirror can cause one for each package.
WITH_PIP = $(BIN)/python -m pip install --disable-pip-version-check --quiet

# An editable install with some extras, made again when the C sources change.
$(VENV)/.installed-%: pyproject.toml CMakeLists.txt csrc/CMakeLists.txt $(C_SOURCES) | $(BIN)/python
	@echo "Installing qfuse[$*] into $(VENV). The first time takes a few minutes."
	@$(if $(UV),$(WITH_UV),$(WITH_PIP)) --quiet --editable ".[$*]" $(PIP_ARGS)
	@touch $@
