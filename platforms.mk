# Wheels, and the checks of other platforms: see docs/install.md and guarantees.md. For Linux hosts.
#
#   make wheel            a manylinux wheel in dist/; WHEEL_PYTHON=... picks the interpreter
#   make test-macos       compile the CPU extension's sources for macOS on Arm
#   make test-arm         a part of the suite in an Arm Python, emulated; ARM_TESTS="..." picks it
#   make test-workflows   check the GitHub workflow and cibuildwheel's settings
#
# The last two need micromamba.

DIST ?= dist
# The stable ABI needs Python 3.12 or later. Without one, the wheel is for $(PYTHON) alone.
WHEEL_PYTHON ?= $(shell $(PYTHON) -c 'import sys; assert sys.version_info >= (3, 12); \
	print(sys.executable)' 2>/dev/null || .ci/find-python 3.12 || command -v $(PYTHON))

.PHONY: wheel test-macos test-arm test-workflows

wheel: $(STAMPS)/group-wheel
	rm -rf build/wheel
	$(BIN)/python -m pip --python "$(WHEEL_PYTHON)" wheel --no-deps --wheel-dir build/wheel . \
		$(call settings,$(GRADOPS_CUDA)) --config-settings=cmake.define.GRADOPS_CUDA_RELEASE=ON \
		--config-settings=build-dir=build/wheel
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --wheel-dir "$(DIST)" build/wheel/*.whl

# Prints a value, given a module to import and an expression.
ask = $$($(BIN)/python -c 'import $(1); print($(2))')

# The dot microkernel is not built for macOS. The rest goes in few files, as it does under CMake.
MACOS_SOURCES = $(shell find xla_ffi -name '*.cc' ! -name bfloat16_dot.cc ! -path '*/cuda/*' | sort)
MACOS_APART := %/handler.cc %/module.cc %/xla_call.cc
MACOS_JOINED = $(filter-out $(MACOS_APART),$(MACOS_SOURCES))
# With the last flag libc++ reads a third less, and forgives fewer missing includes.
MACOS_CXX := $(BIN)/python -m ziglang c++ -target aarch64-macos.13.0 -std=c++20 -O0 -g0 \
	-fno-sanitize=all -Wall -Wextra -Werror -Wno-nullability-completeness -Ixla_ffi \
	-D_LIBCPP_REMOVE_TRANSITIVE_INCLUDES -DGRADOPS_INLINE=inline

# Python's headers are the wheel's. Those of Debian's own Python refuse any system but Linux.
test-macos: $(STAMPS)/group-native $(STAMPS)/group-macos
	@mkdir -p build/macos
	@printf '#include <%s>\n' $(filter %/kernels.cc,$(MACOS_JOINED)) > build/macos/kernels.cc
	@printf '#include <%s>\n' $(filter-out %/kernels.cc,$(MACOS_JOINED)) > build/macos/host.cc
	@printf '%s\n' $(filter $(MACOS_APART),$(MACOS_SOURCES)) benchmarks/probe.cc build/macos/*.cc | \
		xargs -n 1 $(MACOS_CXX) -c -o build/macos/last.o -I. \
		-DGRADOPS_ISA=baseline -DGRADOPS_VERSION='"none"' \
		-isystem "$(call ask,jaxlib,jaxlib.__path__[0])/include" \
		-isystem "$(call ask,nanobind,nanobind.include_dir())" \
		-isystem "$$("$(WHEEL_PYTHON)" -c 'import sysconfig; print(sysconfig.get_path("include"))')"

ARM_ENV := $(abspath build/arm-python)
ARM_PYTHON := $(ARM_ENV)/bin/emulated
# The same version as ours, so that our pip can choose and byte-compile its packages.
ARM_VERSION := $(call ask,sysconfig,sysconfig.get_python_version())
ARM_SITE := $(ARM_ENV)/lib/python$(ARM_VERSION)/site-packages
# The recorded programs call every target, and hold results from x86-64.
ARM_TESTS ?= tests/ops/test_stock_faults.py \
	tests/project/test_release.py::test_a_program_gives_its_recorded_results

# With -0, sys.executable is this script, so subprocesses are emulated too.
$(ARM_PYTHON): $(STAMPS)/pip
	rm -rf "$(ARM_ENV)"
	CONDA_OVERRIDE_GLIBC=2.28 micromamba create -q -y -p "$(ARM_ENV)" --platform linux-aarch64 \
		-c conda-forge --no-pyc python=$(ARM_VERSION)
	$(BIN)/python -m pip install --disable-pip-version-check --target "$(ARM_SITE)" \
		--only-binary :all: $(foreach glibc,17 27 28,--platform manylinux_2_$(glibc)_aarch64) \
		--group test nanobind $(addsuffix ==$(OLDEST_JAX),jax jaxlib)
	printf '#!/bin/sh\nexec %s -0 "$$0" "%s" "$$@"\n' "$(ON_ARM)" "$(@D)/python" > $@
	chmod +x $@

# The package runs from a copy, which keeps the Arm extension out of the checkout.
test-arm: $(ARM_PYTHON) $(STAMPS)/group-native
	$(call arm_build,neon,build/arm,_cpu,-DGRADOPS_DRIVER=OFF -DGRADOPS_CUDA=OFF \
		-DPython_EXECUTABLE="$(ARM_PYTHON)" -DPython_INCLUDE_DIR="$(ARM_ENV)/include/python$(ARM_VERSION)" \
		-DSKBUILD_PROJECT_VERSION_FULL=$$(sed -n 's/^__version__ = "\(.*\)"/\1/p' jax_gradops/_version.py))
	rm -rf "$(ARM_SITE)/jax_gradops"
	git ls-files -co --exclude-standard jax_gradops | xargs cp --parents -t "$(ARM_SITE)"
	$(BIN)/cmake --install build/arm --prefix "$(ARM_SITE)"
	PYTHONSAFEPATH=1 "$(ARM_PYTHON)" -m jax_gradops
	PYTHONSAFEPATH=1 "$(ARM_PYTHON)" -m pytest -o pythonpath= $(ARM_TESTS) $(ARGS)

ACTIONLINT := build/actionlint/bin/actionlint

$(ACTIONLINT):
	micromamba create -q -y -p "$(abspath build/actionlint)" -c conda-forge actionlint

test-workflows: $(ACTIONLINT) $(STAMPS)/group-workflows
	$(ACTIONLINT) .github/workflows/*.yml
	$(BIN)/cibuildwheel --print-build-identifiers --platform linux --archs x86_64,aarch64
	$(BIN)/cibuildwheel --print-build-identifiers --platform macos
