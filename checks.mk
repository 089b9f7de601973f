# The checks behind docs/guarantees.md. Each is long by default; .ci/run has the quick forms.
#
#   make test-properties   20,000 drawn cases; SEEDS="3 4" repeats a part
#   make test-programs     1,000 random graphs and five whole networks under enable(), against float64
#   make test-size         arrays of more than 2^31 elements, in 16 GB
#   make test-load         10,000 training steps from many threads and devices
#   make test-installs     from a wheel, an sdist and a git URL, with and without nvcc, on four Pythons
#   make test-jax JAX=0.11.2 PYTHON=python3.12   the suite on another JAX; by default the newest
#
# These run the C++ driver in tests/native; ARGS="SEEDS FIRST_SEED BACKEND" passes its arguments.
# CXX picks the compiler. OPTIMIZE=-O0 builds sooner, and so does UNSANITIZED="avx512;wide".
#
#   make sanitize           under ASan and UBSan, with 16-lane tiles and the emulated CUDA kernels
#   make sanitize-threads   parallel_for under TSan
#   make sanitize-races     the CPU kernels under TSan
#   make test-native        as released, with the symbol check and LOOPS=54 generated loops
#   make test-baseline      as released, on an emulated x86-64 CPU without AVX
#   make test-neon          on Arm, emulated unless this is one
#   make test-neon-apple    the same, with Apple silicon's cache sizes

SEEDS ?= 1 2 3 4 5 6 7 8 9 10
JAX ?= newest
OPTIMIZE ?= -O1
UNSANITIZED ?=
ARM_CXX ?= aarch64-linux-gnu-g++
ARM_ROOT ?= /usr/aarch64-linux-gnu

ARCH := $(shell uname -m)
COMPILER := $(notdir $(CXX))
LEVEL := -DCMAKE_CXX_FLAGS_CHECKED="$(OPTIMIZE) $(if $(filter -O0,$(OPTIMIZE)),-DGRADOPS_INLINE=inline)"

# Builds a program of tests/native, given a preset, the program and more options for CMake.
native = $(call cmake_build,$(1),build/$(1)-$(COMPILER),$(2),-DCMAKE_CXX_COMPILER=$(CXX) $(3))

.PHONY: test-properties test-programs test-size test-load test-installs test-jax
.PHONY: sanitize sanitize-threads sanitize-races release-driver test-native test-baseline
.PHONY: test-neon test-neon-apple

# A process for each seed, since JAX keeps much of what it compiles.
test-properties: $(EXTENSION) $(EMULATOR) $(STAMPS)/group-test
	for seed in $(SEEDS); do \
		$(PYTEST) -q -n auto tests/ops/test_properties.py --cases 170 --seed $$seed $(ARGS) || exit; \
	done

test-programs: $(EXTENSION) $(addprefix $(STAMPS)/group-,test bench)
	for seed in $(SEEDS); do \
		$(PYTEST) -q -n auto tests/program/test_random_graphs.py --cases 100 --seed $$seed || exit; \
	done
	$(PYTEST) -q -rP --long tests/benchmarking/test_networks.py

test-size test-load: test-%: $(EXTENSION) $(STAMPS)/group-test
	$(PYTEST) --long tests/*/test_$*.py $(ARGS)

test-installs: $(RUNNABLE) $(STAMPS)/group-test
	SKBUILD_CMAKE_DEFINE=GRADOPS_WERROR=$(GRADOPS_WERROR) $(PYTEST) -m install tests/project/test_installs.py $(ARGS)

# The build still takes its headers from the jaxlib that pyproject.toml pins.
test-jax:
	$(MAKE) test VENV=build/jax-$(JAX) GRADOPS_CUDA=OFF \
		JAX_PACKAGES="$(addsuffix $(if $(filter-out newest,$(JAX)),==$(JAX)),jax jaxlib)"

sanitize: $(STAMPS)/group-native
	$(call native,sanitize,driver,$(LEVEL) -DGRADOPS_UNSANITIZED="$(UNSANITIZED)")
	build/sanitize-$(COMPILER)/driver $(ARGS)

sanitize-threads: $(STAMPS)/group-native
	$(call native,threads,threads,$(LEVEL))
	build/threads-$(COMPILER)/threads $(ARGS)

sanitize-races: $(STAMPS)/group-native
	$(call native,threads,driver,$(LEVEL))
	build/threads-$(COMPILER)/driver $(ARGS)

release-driver: $(STAMPS)/group-native
	$(call native,driver,driver generated_loops)

# Holds generated loops to the interpreter, given the build's folder, its compiler and what runs it.
LOOPS ?= 54
generated_loops = $(3) $(1)/generated_loops $(LOOPS) | \
	$(BIN)/python tests/native/generate_loops.py $(1)/loops.o && \
	$(2) -shared $(1)/loops.o -o $(1)/loops.so && $(3) $(1)/generated_loops $(LOOPS) $(1)/loops.so

test-native: release-driver
	$(call generated_loops,build/driver-$(COMPILER),$(CXX))
	$(if $(filter x86_64,$(ARCH)),$(BIN)/python tests/native/check_symbols.py build/driver-$(COMPILER))
	build/driver-$(COMPILER)/driver $(ARGS)

test-baseline: release-driver
	qemu-x86_64 -cpu Nehalem build/driver-$(COMPILER)/driver $(ARGS)

# Builds for Arm, given a preset, a folder, a target and more options for CMake.
arm_build = $(call cmake_build,$(1),$(2),$(3),$(LEVEL) $(4) -DCMAKE_CXX_COMPILER=$(CXX_FOR_ARM))
CXX_FOR_ARM := $(if $(filter aarch64,$(ARCH)),$(CXX),$(ARM_CXX))
ON_ARM := $(if $(filter aarch64,$(ARCH)),,qemu-aarch64 -cpu max -L $(ARM_ROOT))

# Checks the default instruction set, given the core's ID register and the set.
default_isa = $(subst -cpu max,-cpu max$(COMMA)midr=$(1),$(ON_ARM)) build/$*/driver 0 2>/dev/null | \
	grep -x 'default instruction set: $(2)'
COMMA := ,

# qemu has BFDOT, which the kernels must find when it poses as a Neoverse V1. Then it poses as an
# Apple M2, and as the two kinds of virtual machine on a Mac.
test-neon test-neon-apple: test-%: $(STAMPS)/group-native
	$(call arm_build,$*,build/$*,driver generated_loops)
	$(call generated_loops,build/$*,$(CXX_FOR_ARM),$(ON_ARM))
	$(ON_ARM) build/$*/driver $(ARGS)
	$(if $(ON_ARM),$(call default_isa,0x411fd401,neonbf16))
	$(if $(ON_ARM),for id in 0x611f0330 0x610f0000 0; do $(call default_isa,$$id,neon) || exit; done)
