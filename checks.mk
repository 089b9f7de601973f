# The checks behind docs/guarantees.md. Each is long by default; .ci/run has the quick forms.
#
#   make test-properties   20,000 drawn cases; SEEDS="3 4" repeats a part
#   make test-size         arrays of more than 2^31 elements, in 16 GB
#   make test-load         10,000 training steps from many threads and devices
#   make test-installs     from a wheel, an sdist and a git URL, with and without nvcc
#   make test-jax JAX=0.11.2 PYTHON=python3.12   the suite on another JAX; by default the newest
#
# These run the C++ driver in tests/native; ARGS="SEEDS FIRST_SEED BACKEND" passes its arguments.
# CXX picks the compiler. OPTIMIZE=-O0 builds sooner, and so does UNSANITIZED="avx512;wide".
#
#   make sanitize           under ASan and UBSan, with 16-lane tiles and the emulated CUDA kernels
#   make sanitize-threads   parallel_for under TSan
#   make sanitize-races     the CPU kernels under TSan
#   make test-native        as released, with the symbol check
#   make test-baseline      as released, on an emulated x86-64 CPU without AVX
#   make test-neon          on Arm, emulated unless this is one

SEEDS ?= 1 2 3 4 5 6 7 8 9 10
JAX ?= newest
OPTIMIZE ?= -O1
UNSANITIZED ?=
ARM_CXX ?= aarch64-linux-gnu-g++
ARM_ROOT ?= /usr/aarch64-linux-gnu

ARCH := $(shell uname -m)
COMPILER := $(notdir $(CXX))
# Clang does not define the macro by which scratch knows to poison itself.
ADDRESSES := -fsanitize=address,undefined -fno-sanitize-recover=all \
	$(if $(findstring clang,$(COMPILER)),-D__SANITIZE_ADDRESS__)
THREADS := -DCMAKE_CXX_FLAGS="$(OPTIMIZE) -fsanitize=thread"
FOR_ARM := -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=$(ARM_CXX)

# Builds a program of tests/native, given a folder, the program and options for CMake.
native = $(call cmake_build,build/$(1),$(2),-DGRADOPS_DRIVER=ON -DCMAKE_CXX_COMPILER=$(CXX) $(3))

.PHONY: test-properties test-size test-load test-installs test-jax
.PHONY: sanitize sanitize-threads sanitize-races release-driver test-native test-baseline test-neon

# A process for each seed, since JAX keeps much of what it compiles.
test-properties: $(EXTENSION) $(EMULATOR) $(STAMPS)/extra-test
	for seed in $(SEEDS); do \
		$(PYTEST) -q -n auto tests/test_properties.py --cases 170 --seed $$seed $(ARGS) || exit; \
	done

test-size test-load: test-%: $(EXTENSION) $(STAMPS)/extra-test
	$(PYTEST) --long tests/test_$*.py $(ARGS)

test-installs: $(RUNNABLE) $(STAMPS)/extra-test
	SKBUILD_CMAKE_DEFINE=GRADOPS_WERROR=$(GRADOPS_WERROR) $(PYTEST) -m install tests/test_installs.py $(ARGS)

# The build still takes its headers from the jaxlib that pyproject.toml pins.
test-jax:
	$(MAKE) test VENV=build/jax-$(JAX) GRADOPS_CUDA=OFF \
		JAX_PACKAGES="$(addsuffix $(if $(filter-out newest,$(JAX)),==$(JAX)),jax jaxlib)"

sanitize: $(STAMPS)/extra-native
	$(call native,sanitize-$(COMPILER),driver,-DCMAKE_CXX_FLAGS="$(OPTIMIZE) $(ADDRESSES)" \
		-DGRADOPS_DRIVER_WIDE=ON -DGRADOPS_DRIVER_CUDA=ON -DGRADOPS_UNSANITIZED="$(UNSANITIZED)")
	build/sanitize-$(COMPILER)/driver $(ARGS)

sanitize-threads: $(STAMPS)/extra-native
	$(call native,threads-$(COMPILER),threads,$(THREADS))
	build/threads-$(COMPILER)/threads $(ARGS)

sanitize-races: $(STAMPS)/extra-native
	$(call native,threads-$(COMPILER),driver,$(THREADS))
	build/threads-$(COMPILER)/driver $(ARGS)

release-driver: $(STAMPS)/extra-native
	$(call native,release-$(COMPILER),driver,-DCMAKE_BUILD_TYPE=Release)

test-native: release-driver
	$(if $(filter x86_64,$(ARCH)),$(BIN)/python tests/native/check_symbols.py build/release-$(COMPILER))
	build/release-$(COMPILER)/driver $(ARGS)

test-baseline: release-driver
	qemu-x86_64 -cpu Nehalem build/release-$(COMPILER)/driver $(ARGS)

test-neon: $(STAMPS)/extra-native
	$(call native,neon,driver,-DCMAKE_CXX_FLAGS=$(OPTIMIZE) $(if $(filter aarch64,$(ARCH)),,$(FOR_ARM)))
	$(if $(filter aarch64,$(ARCH)),,qemu-aarch64 -L $(ARM_ROOT)) build/neon/driver $(ARGS)
