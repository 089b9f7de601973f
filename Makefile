# Each target sets up what it needs in .venv, given Python 3.11 or later and a C++ compiler.
#
#   make demo    train a small network
#   make test    run the tests
#   make bench   time real layers beside stock JAX and PyTorch
#   make lint    check formatting, types and warnings
#   make sanitize    run the C++ kernels on random shapes under ASan and UBSan
#
# PYTHON=python3.12 picks the interpreter for a new .venv; ARGS="..." passes options on.

PYTHON ?= python3
ARGS ?=

VENV := .venv
BIN := $(VENV)/bin
STAMPS := $(VENV)/stamps
PIP_INSTALL := $(BIN)/python -m pip install --disable-pip-version-check

EXTENSION_SOURCES := CMakeLists.txt pyproject.toml $(shell find xla_ffi -type f)
CXX_FILES := $(shell find xla_ffi tests benchmarks -name '*.cc' -o -name '*.h')

# Prints the run-time requirements and those of the extra that it is given.
PRINT_REQUIREMENTS := import sys, tomllib; \
	project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
	print(*project["dependencies"], *project["optional-dependencies"][sys.argv[1]], sep="\n")

.PHONY: demo test bench lint sanitize
.NOTPARALLEL:

demo: $(STAMPS)/extension $(STAMPS)/extra-demo
	$(BIN)/python examples/train_digits.py $(ARGS)

test: $(STAMPS)/extension $(STAMPS)/extra-test $(STAMPS)/extra-bench
	$(BIN)/python -m pytest -n auto $(ARGS)

bench: $(STAMPS)/extension $(STAMPS)/extra-bench
	@$(BIN)/python -m benchmarks $(ARGS)

lint: $(STAMPS)/extra-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run -Werror $(CXX_FILES)
	$(BIN)/mypy
	$(CXX) -std=c++20 -Wall -Wextra -Werror -Ixla_ffi -fsyntax-only benchmarks/*.cc tests/native/*.cc

SANITIZERS := -O1 -fsanitize=address,undefined -fno-sanitize-recover=all
sanitize: $(STAMPS)/extra-native
	$(BIN)/cmake -S . -B build/sanitize -DGRADOPS_DRIVER=ON -DCMAKE_CXX_FLAGS="$(SANITIZERS)"
	$(BIN)/cmake --build build/sanitize --parallel $$(getconf _NPROCESSORS_ONLN)
	build/sanitize/driver $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "Python 3.11 or later is needed: name one, as in PYTHON=python3.11" >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(STAMPS): | $(BIN)/pip
	@mkdir -p $@

$(STAMPS)/extension: $(EXTENSION_SOURCES) | $(STAMPS)
	@echo "Compiling the kernels; this takes a few minutes."
	$(PIP_INSTALL) --editable .
	@touch $@

# `pip install -e .[extra]` would compile the extension again for each extra.
$(STAMPS)/extra-%: pyproject.toml | $(STAMPS)
	@$(BIN)/python -c '$(PRINT_REQUIREMENTS)' $* > $@.txt
	$(PIP_INSTALL) --requirement $@.txt
	@touch $@
