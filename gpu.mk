# The checks that need a GPU. They use no network, and take JAX with CUDA, PyTorch and the build
# tools from $(PYTHON), whose own environment stays as it is.
#
#   make gpu-check        every stage below; each also runs alone, and builds first if it must
#   make gpu-build        compile both extensions
#   make gpu-verify       run python -m jax_gradops check
#   make gpu-test         run the GPU tests
#   make gpu-sanitize     run some under compute-sanitizer: gpu-memcheck, then gpu-racecheck
#   make gpu-bench        time every stencil and type, in stages such as gpu-bench-pool-bfloat16
#   make gpu-bench-steps  time whole Flax networks under enable() and in stock JAX
#
# A stage is stopped after STAGE_SECONDS, and writes to RESULTS as it goes. A stage of gpu-bench
# leaves out the rows that are there already. These are not part of gpu-check:
#
#   make gpu-bench-others  time the general kernels, in stages such as gpu-bench-dense-float32
#   make gpu-defaults      set the defaults and the docs' tables from RESULTS; needs no GPU
#
# These need nvcc and the network, but no GPU:
#
#   make gpu-analyse       registers, occupancy and instructions per byte, from the machine code
#   make test-h100         hold those to their budgets, and compile programs as XLA does for an H100
#   make test-sm75         compile every kernel for the oldest GPU of a release; needs CUDA 13
#   make test-cuda-builds  compile with the oldest toolkit, and for every GPU of a release
#
# WHEELS=folder supplies packages that $(PYTHON) lacks; GPU_WORKERS=n sets the test processes.

WHEELS ?=
GPU_WORKERS ?= 8
COMPUTE_SANITIZER ?= compute-sanitizer
RESULTS ?= build/gpu/results
# This leaves two of eight minutes for a build.
STAGE_SECONDS ?= 360

GPU_DIR := build/gpu
GPU_VENV := $(GPU_DIR)/venv
GPU_EXTENSION := $(GPU_VENV)/extension-werror-$(GRADOPS_WERROR)
# Otherwise the first process to start JAX takes most of the GPU's memory.
GPU_PYTHON := XLA_PYTHON_CLIENT_PREALLOCATE=false $(GPU_VENV)/bin/python
# The other files import libraries that need not be there.
GPU_TESTS = $(shell grep -l 'mark\.gpu' tests/*/test_*.py)
OFFLINE_INSTALL := $(GPU_PYTHON) -m pip install --disable-pip-version-check --no-index

# line_first is the 1-D layers with channels first. The others are those of the float32 layers.
GPU_STENCILS := depthwise pool line line_first
GPU_OTHERS := $(filter-out $(GPU_STENCILS), \
	$(shell awk -F, 'NR > 1 && !/float/ && !seen[$$2]++ { print $$2 }' benchmarks/layers.csv))
benches = $(foreach dtype,$(2),$(foreach family,$(1),gpu-bench-$(family)-$(dtype)))
GPU_BENCHES := $(call benches,$(GPU_STENCILS) $(GPU_OTHERS),bfloat16 float32 float16)
GPU_STEPS := $(call benches,steps,bfloat16 float32)
LINE_FIRST := line conformer_1d --layout channels_first

# Runs a command as a stage: with a limit and a log, and a line in stages.txt on how it ended.
stage = mkdir -p "$(RESULTS)"; set -o pipefail; \
	timeout --kill-after 10 $(STAGE_SECONDS) env PYTHONUNBUFFERED=1 $(1) 2>&1 | \
	tee -a "$(RESULTS)/$@.log"; status=$$?; \
	echo "$@: exit status $$status after $$SECONDS s" | tee -a "$(RESULTS)/stages.txt"; exit $$status
gpu-verify gpu-test gpu-memcheck gpu-racecheck $(GPU_BENCHES) $(GPU_STEPS): SHELL := bash

# Finds the packages that it is given, in any version, or takes them from WHEELS.
need = $(OFFLINE_INSTALL) --quiet $(if $(WHEELS),--find-links "$(WHEELS)",--no-deps) $(1) || \
	{ echo "$(PYTHON) needs pip and these packages: $(strip $(1)). Name another PYTHON=..., or" \
	"fetch the missing ones with 'pip download --dest DIR' and pass WHEELS=DIR." >&2; exit 1; }
need_program = command -v "$(1)" >/dev/null || \
	{ echo "$(1) was not found: put the CUDA toolkit's bin folder on the PATH." >&2; exit 1; }

.PHONY: gpu-check gpu-build gpu-ready gpu-test gpu-sanitize gpu-memcheck gpu-racecheck gpu-bench
.PHONY: gpu-verify $(GPU_BENCHES) gpu-bench-others $(GPU_STEPS) gpu-bench-steps gpu-defaults
.PHONY: gpu-analyse test-h100 test-sm75 test-cuda-builds always

gpu-check: gpu-build gpu-verify gpu-test gpu-sanitize gpu-bench gpu-bench-steps
gpu-build: $(GPU_EXTENSION)
gpu-sanitize: gpu-memcheck gpu-racecheck
gpu-bench: $(call benches,$(GPU_STENCILS),bfloat16 float32 float16)
gpu-bench-others: $(call benches,$(GPU_OTHERS),bfloat16 float32)
gpu-bench-steps: $(GPU_STEPS)

# Without a GPU or the extension, the tests would skip and pass.
gpu-ready: gpu-build
	@$(GPU_PYTHON) -c 'import jax, jax_gradops._cuda; \
		assert jax.default_backend() == "gpu", jax.devices(); print(jax.devices()[0].device_kind)' || \
		{ echo "JAX in $(PYTHON) has no GPU, or the CUDA extension does not load." >&2; exit 1; }
	@$(call need,pytest pytest-xdist torch tqdm)

gpu-verify: gpu-ready
	@$(call stage,$(GPU_PYTHON) -m jax_gradops check)

gpu-test: gpu-ready
	@$(call stage,$(GPU_PYTHON) -m pytest $(GPU_TESTS) -v -m gpu -n $(GPU_WORKERS) $(ARGS))

# XLA's pool would hide an overrun, and so would an allocation right behind. The API errors left
# out are those of XLA's probing: we check our own launches.
gpu-memcheck gpu-racecheck: gpu-%: gpu-ready
	@$(call need_program,$(COMPUTE_SANITIZER))
	@$(call stage,XLA_PYTHON_CLIENT_ALLOCATOR=platform $(COMPUTE_SANITIZER) --tool $* \
		--error-exitcode 1 --launch-timeout 120 --kernel-name kns=kernel_entry \
		$(if $(filter memcheck,$*),--padding 256 --report-api-errors no) \
		$(GPU_VENV)/bin/python -m pytest $(GPU_TESTS) -v -m sanitize $(ARGS))

$(GPU_BENCHES): gpu-bench-%: gpu-ready
	@$(call stage,$(GPU_PYTHON) -m benchmarks --device gpu --rounds 3 \
		$(subst line_first,$(LINE_FIRST),$(subst -, --dtypes ,$*)) \
		--results "$(RESULTS)/times.csv" $(ARGS))

$(GPU_STEPS): gpu-bench-steps-%: gpu-ready
	@$(call need,flax)
	@$(call stage,$(GPU_PYTHON) -m benchmarks.gpu.steps --dtypes $* $(ARGS))

gpu-defaults: $(RUNNABLE)
	@$(BIN)/python -m benchmarks.gpu.defaults $(wildcard $(RESULTS)/times.csv)

# Where $(PYTHON) finds its packages. Written only when that changes, which starts afresh.
$(GPU_DIR)/borrowed.pth: always
	@mkdir -p $(@D)
	@paths=$$($(PYTHON) -P -c 'import sys; print(*sys.path, sep="\n")') && \
		{ echo "$$paths" | cmp -s - $@ || echo "$$paths" > $@; }

# --system-site-packages would not do: it skips $(PYTHON)'s packages if that is itself a venv.
$(GPU_VENV)/pyvenv.cfg: $(GPU_DIR)/borrowed.pth
	rm -rf $(GPU_VENV) $(GPU_DIR)/cmake
	$(PYTHON) -m venv --without-pip $(GPU_VENV)
	cp $< $(GPU_VENV)/lib/python*/site-packages/

# Without isolation pip ignores the pinned jaxlib, so this builds against the one that will run.
$(GPU_EXTENSION): $(EXTENSION_SOURCES) $(GPU_VENV)/pyvenv.cfg
	@rm -f $(@D)/extension-*
	@$(call need_program,$(or $(CUDACXX),nvcc))
	@$(call need,jax jaxlib scikit-build-core nanobind $(if $(shell command -v cmake),,cmake))
	$(OFFLINE_INSTALL) --no-build-isolation --no-deps $(call editable,ON) \
		--config-settings=build-dir=$(GPU_DIR)/cmake \
		--config-settings=cmake.define.CMAKE_CUDA_FLAGS=-lineinfo
	@touch $@

# XLA's GPU compiler and NVIDIA's disassembler, kept out of .venv, where JAX would look for a GPU.
OLDEST_JAX := $(shell sed -n 's/.*"jaxlib==\([0-9.]*\);.*/\1/p' pyproject.toml | head -n 1)
H100_TOOLS := build/h100-tools-$(OLDEST_JAX)
WITH_H100_TOOLS := JAX_PLATFORMS=cpu PYTHONPATH="$(abspath $(H100_TOOLS))" \
	PATH="$(abspath $(H100_TOOLS))/nvidia/cu13/bin:$$PATH"

$(H100_TOOLS)/stamp: | $(STAMPS)
	$(BIN)/python -m pip install --disable-pip-version-check --no-deps --upgrade --target $(@D) \
		$(addsuffix ==$(OLDEST_JAX),jax-cuda13-plugin jax-cuda13-pjrt) \
		nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm
	@touch $@

gpu-analyse: $(EXTENSION) $(H100_TOOLS)/stamp
	@$(WITH_H100_TOOLS) $(BIN)/python -m benchmarks.gpu.analyse $(ARGS)

test-h100: $(EXTENSION) $(H100_TOOLS)/stamp $(addprefix $(STAMPS)/group-,test bench)
	$(WITH_H100_TOOLS) $(PYTEST) -m h100 $(shell grep -l 'mark\.h100' tests/*/test_*.py) $(ARGS)

# For a build that has only a later GPU's code. Nothing runs it, so it is not optimised.
test-sm75:
	@mkdir -p build
	find xla_ffi -name '*.cu' | sort | sed 's/.*/#include "&"/' > build/sm75.cu
	$(or $(CUDACXX),nvcc) -std=c++20 -I. -Ixla_ffi -DGRADOPS_CUDA_PLATFORM='"cuda/platform.h"' \
		--Werror=all-warnings -Xptxas=--warning-as-error -arch=sm_75 --Ofast-compile=max \
		--cubin build/sm75.cu -o build/sm75.cubin

OLDEST_CUDA := 12.0
OLDEST_TOOLKIT := build/cuda-$(OLDEST_CUDA)

$(OLDEST_TOOLKIT)/bin/nvcc:
	micromamba create -q -y -p $(abspath $(OLDEST_TOOLKIT)) -c conda-forge \
		$(addsuffix =$(OLDEST_CUDA),cuda-nvcc cuda-cudart-static)

# Builds the CUDA extension alone, given a folder and options for CMake.
cuda_build = $(call cmake_build,cuda,$(1),_cuda,-DPython_EXECUTABLE="$(abspath $(BIN))/python" $(2))

test-cuda-builds: $(STAMPS)/group-native $(OLDEST_TOOLKIT)/bin/nvcc
	$(call cuda_build,build/cuda-oldest,-DCMAKE_CUDA_COMPILER=$(abspath $(OLDEST_TOOLKIT))/bin/nvcc)
	$(call cuda_build,build/cuda-release,-DGRADOPS_CUDA_RELEASE=ON)
