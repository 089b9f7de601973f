# Each target sets up what it needs in .venv, given Python 3.11 or later and a C++ compiler.
#
#   make demo    train a small network
#   make test    run the tests
#   make bench   time real layers beside stock JAX and PyTorch
#   make bench-steps, bench-sweep, bench-costs   time whole models, random layers, transformations
#   make bench-applications   time models of keras.applications, on JAX and on PyTorch
#   make bench-programs   time enable() on random programs that are not networks
#   make bench-cores   time steps on this machine's cores, and simulate them on more
#   make bench-fit   fit the rates by which enable() chooses between our kernels and XLA
#   make replay COMMIT=main   show how that commit and the working tree lower programs
#   make bench-against COMMIT=main   time whole steps of that commit and the working tree
#   make examples   run the examples that use Flax; one downloads a model
#   make lint    check formatting, types and warnings
#   make wheel   build a manylinux wheel in dist/: see platforms.mk
#   make sanitize    one of the long checks: see checks.mk
#   make gpu-check   build, test, sanitize and time on a GPU, with no network: see gpu.mk
#
# PYTHON=python3.12 picks the interpreter for a new .venv; ARGS="..." passes options on.
# GRADOPS_CUDA=ON or OFF forces the CUDA extension; GRADOPS_WERROR=ON makes warnings errors.

PYTHON ?= python3
ARGS ?=
GRADOPS_CUDA ?= AUTO
GRADOPS_WERROR ?= OFF
# The dependency groups that `make test` installs. A part of the suite may need fewer.
TEST_GROUPS ?= test bench demo models

VENV := .venv
BIN := $(VENV)/bin
STAMPS := $(VENV)/stamps
PIP_INSTALL := $(BIN)/python -m pip install --disable-pip-version-check $(JAX_PACKAGES)
PYTEST := $(BIN)/python -m pytest

# Several builds compile the same kernels. Without the redirection, make 3.81 would use no shell.
ifneq ($(shell command -v ccache 2>/dev/null),)
export CMAKE_CXX_COMPILER_LAUNCHER ?= ccache
export CMAKE_CUDA_COMPILER_LAUNCHER ?= ccache
export CCACHE_BASEDIR ?= $(CURDIR)
endif

EXTENSION_SOURCES := CMakeLists.txt pyproject.toml jax_gradops/_version.py \
	$(shell find xla_ffi -type f ! -name '*.pyc')
CXX_FILES := $(shell find xla_ffi tests benchmarks -name '*.cc' -o -name '*.cu' -o -name '*.h')

# A stamp's name holds the options of its build, so that other options build again.
EXTENSION := $(STAMPS)/extension-cuda-$(GRADOPS_CUDA)-werror-$(GRADOPS_WERROR)
EMULATOR := build/emulator-$(notdir $(VENV:.%=%))/stamp-werror-$(GRADOPS_WERROR)
# With no GPU, any current build can run, and a new one need not wait for nvcc.
HAS_GPU = $(shell nvidia-smi -L 2>/dev/null | grep -c '^GPU')
RUNNABLE := $(if $(filter AUTO-0,$(GRADOPS_CUDA)-$(HAS_GPU)),$(STAMPS)/extension,$(EXTENSION))

# pip's arguments to build the package, given the value of CMake's GRADOPS_CUDA.
settings = --config-settings=cmake.define.GRADOPS_CUDA=$(1) \
	--config-settings=cmake.define.GRADOPS_WERROR=$(GRADOPS_WERROR)
editable = --editable . $(call settings,$(1))

# Configures and builds, given a preset of CMakePresets.json, a folder, a target and more options.
cmake_build = $(BIN)/cmake --preset $(1) -B $(2) --log-level=WARNING \
	-DGRADOPS_WERROR=$(GRADOPS_WERROR) $(4) && \
	$(BIN)/cmake --build $(2) --target $(3) --parallel $$(getconf _NPROCESSORS_ONLN)

.PHONY: demo test test-setup bench bench-steps bench-sweep bench-costs bench-programs examples lint
.PHONY: bench-applications bench-against bench-cores bench-fit replay
.NOTPARALLEL:
MAKEFLAGS += --no-print-directory

demo: $(RUNNABLE) $(STAMPS)/group-demo
	$(BIN)/python examples/train_digits.py $(ARGS)

test: test-setup
	$(PYTEST) -n auto --dist worksteal $(ARGS)

test-setup: $(addprefix $(STAMPS)/group-,$(TEST_GROUPS)) $(EXTENSION) $(EMULATOR)

bench: $(RUNNABLE) $(STAMPS)/group-bench
	@$(BIN)/python -m benchmarks $(ARGS)

bench-steps bench-applications: $(STAMPS)/group-models
bench-steps bench-applications bench-sweep bench-costs bench-programs bench-cores \
		bench-fit: bench-%: $(RUNNABLE) $(STAMPS)/group-bench
	@$(BIN)/python -m benchmarks.$* $(ARGS)

replay bench-against: $(RUNNABLE) $(STAMPS)/group-bench $(STAMPS)/group-models
	@$(BIN)/python -m benchmarks.$(@:bench-%=%) $(or $(COMMIT),HEAD) $(ARGS)

examples: $(RUNNABLE) $(STAMPS)/group-demo $(STAMPS)/group-models
	$(BIN)/python examples/speed_up_flax.py
	$(BIN)/python examples/dp_sgd.py
	$(BIN)/python examples/saliency.py

lint: $(STAMPS)/group-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run -Werror $(CXX_FILES)
	$(BIN)/mypy
	$(CXX) -std=c++20 -Wall -Wextra -Werror -fsyntax-only benchmarks/*.cc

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

$(EMULATOR): $(EXTENSION_SOURCES) CMakePresets.json $(STAMPS)/group-native \
		$(wildcard tests/emulator/*.cc tests/emulator/*.h tests/native/*.h)
	@rm -f $(@D)/stamp-*
	$(call cmake_build,emulator,$(@D),_emulator,-DPython_EXECUTABLE="$(abspath $(BIN))/python")
	@touch $@

$(STAMPS)/pip: | $(STAMPS)
	$(BIN)/python -m pip install --disable-pip-version-check "pip>=25.1"
	@touch $@

$(STAMPS)/group-%: pyproject.toml $(STAMPS)/pip
	$(PIP_INSTALL) --group $*
	@touch $@

include checks.mk gpu.mk platforms.mk
