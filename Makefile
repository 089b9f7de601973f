# Each target sets up what it needs in .venv, given Python 3.11 or later and a C++ compiler.
#
#   make demo    train a small network
#   make test    run the tests
#   make bench   time real layers beside stock JAX and PyTorch
#   make lint    check formatting, types and warnings
#   make sanitize    run the C++ kernels on random shapes under ASan and UBSan
#   make gpu-check   build, test, sanitize and time on a GPU, with no network: see gpu.mk
#
# PYTHON=python3.12 picks the interpreter for a new .venv; ARGS="..." passes options on.
# GRADOPS_CUDA=ON or OFF forces the CUDA extension; GRADOPS_WERROR=ON makes warnings errors.

PYTHON ?= python3
ARGS ?=
GRADOPS_CUDA ?= AUTO
GRADOPS_WERROR ?= OFF

VENV := .venv
BIN := $(VENV)/bin
STAMPS := $(VENV)/stamps
PIP_INSTALL := $(BIN)/python -m pip install --disable-pip-version-check

EXTENSION_SOURCES := CMakeLists.txt pyproject.toml jax_gradops/_version.py \
	$(shell find xla_ffi -type f)
CXX_FILES := $(shell find xla_ffi tests benchmarks -name '*.cc' -o -name '*.cu' -o -name '*.h')
IN_PARALLEL := --parallel $$(getconf _NPROCESSORS_ONLN)

# A stamp's name holds the options of its build, so that other options build again.
EXTENSION := $(STAMPS)/extension-cuda-$(GRADOPS_CUDA)-werror-$(GRADOPS_WERROR)
EMULATOR := build/emulator/stamp-werror-$(GRADOPS_WERROR)
# With no GPU, any current build can run, and a new one need not wait for nvcc.
HAS_GPU = $(shell nvidia-smi -L 2>/dev/null | grep -c '^GPU')
RUNNABLE := $(if $(filter AUTO-0,$(GRADOPS_CUDA)-$(HAS_GPU)),$(STAMPS)/extension,$(EXTENSION))

# pip's arguments to build the package, given the value of CMake's GRADOPS_CUDA.
editable = --editable . --config-settings=cmake.define.GRADOPS_CUDA=$(1) \
	--config-settings=cmake.define.GRADOPS_WERROR=$(GRADOPS_WERROR)

# Prints the run-time requirements and those of the extra that it is given.
PRINT_REQUIREMENTS := import sys, tomllib; \
	project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
	print(*project["dependencies"], *project["optional-dependencies"][sys.argv[1]], sep="\n")

.PHONY: demo test bench lint sanitize
.NOTPARALLEL:

demo: $(RUNNABLE) $(STAMPS)/extra-demo
	$(BIN)/python examples/train_digits.py $(ARGS)

test: $(EXTENSION) $(EMULATOR) $(addprefix $(STAMPS)/extra-,test bench demo models)
	$(BIN)/python -m pytest -n auto $(ARGS)

bench: $(RUNNABLE) $(STAMPS)/extra-bench
	@$(BIN)/python -m benchmarks $(ARGS)

lint: $(STAMPS)/extra-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run -Werror $(CXX_FILES)
	$(BIN)/mypy
	$(CXX) -std=c++20 -Wall -Wextra -Werror -Ixla_ffi -Itests -fsyntax-only \
		benchmarks/*.cc tests/native/*.cc

SANITIZERS := -O1 -fsanitize=address,undefined -fno-sanitize-recover=all
sanitize: $(STAMPS)/extra-native
	$(BIN)/cmake -S . -B build/sanitize -DGRADOPS_DRIVER=ON -DCMAKE_CXX_FLAGS="$(SANITIZERS)"
	$(BIN)/cmake --build build/sanitize $(IN_PARALLEL)
	build/sanitize/driver $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "Python 3.11 or later is needed: name one, as in PYTHON=python3.11" >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(STAMPS): | $(BIN)/pip
	@mkdir -p $@

$(EXTENSION) $(STAMPS)/extension: $(EXTENSION_SOURCES) | $(STAMPS)
	@echo "Compiling the kernels; this takes a few minutes."
	@rm -f $(STAMPS)/extension*
	$(PIP_INSTALL) $(call editable,$(if $(filter $(EXTENSION),$@),$(GRADOPS_CUDA),OFF))
	@touch $@ $(STAMPS)/extension

$(EMULATOR): $(EXTENSION_SOURCES) $(wildcard tests/emulator/*) $(STAMPS)/extra-native
	@rm -f $(@D)/stamp-*
	$(BIN)/cmake -S . -B $(@D) -DGRADOPS_EMULATOR=ON -DGRADOPS_WERROR=$(GRADOPS_WERROR) \
		-DCMAKE_BUILD_TYPE=Release -DPython_EXECUTABLE="$(abspath $(BIN))/python"
	$(BIN)/cmake --build $(@D) $(IN_PARALLEL)
	@touch $@

# `pip install -e .[extra]` would compile the extension again for each extra.
$(STAMPS)/extra-%: pyproject.toml | $(STAMPS)
	@$(BIN)/python -c '$(PRINT_REQUIREMENTS)' $* > $@.txt
	$(PIP_INSTALL) --requirement $@.txt
	@touch $@

include gpu.mk
