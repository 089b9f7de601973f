cmake_minimum_required(VERSION 3.18...4.0)
project(jax_gradops LANGUAGES CXX)

option(GRADOPS_WERROR "Treat compiler warnings as errors" OFF)
option(GRADOPS_DRIVER "Build the C++ test driver instead of the package" OFF)
option(GRADOPS_DRIVER_WIDE "Give the driver AVX-512's tiles, built for any CPU" OFF)
option(GRADOPS_DRIVER_CUDA "Give the driver the emulated CUDA kernels" OFF)
set(GRADOPS_UNSANITIZED "" CACHE STRING "Instruction sets that sanitizers skip, to build sooner")
option(GRADOPS_EMULATOR "Build the tests' CUDA emulator instead of the package" OFF)
set(GRADOPS_CUDA AUTO CACHE STRING "Build the CUDA extension: ON, OFF, or AUTO for if nvcc is found")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# The kernels unroll by hand; -O3 only makes them larger and slower to build.
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")

add_library(gradops_options INTERFACE)
target_include_directories(gradops_options INTERFACE xla_ffi)
set(warnings -Wall -Wextra $<$<BOOL:${GRADOPS_WERROR}>:-Werror>)
target_compile_options(gradops_options INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:${warnings}>")

# The libraries below hold no XLA and no Python.
file(GLOB common_sources CONFIGURE_DEPENDS xla_ffi/common/*.cc)
add_library(gradops_common STATIC EXCLUDE_FROM_ALL ${common_sources})
target_link_libraries(gradops_common PUBLIC gradops_options)

file(GLOB cpu_sources CONFIGURE_DEPENDS xla_ffi/cpu/*.cc)
list(FILTER cpu_sources EXCLUDE REGEX "/module\\.cc$")
add_library(gradops_cpu STATIC EXCLUDE_FROM_ALL ${cpu_sources})
target_link_libraries(gradops_cpu PUBLIC gradops_common)

file(GLOB cuda_kernels CONFIGURE_DEPENDS xla_ffi/cuda/kernels/*.cu)

# The kernels, once for each instruction set, each in its own namespace.
function(add_kernels namespace name)
  add_library(kernels_${namespace} OBJECT EXCLUDE_FROM_ALL xla_ffi/cpu/kernels/table.cc)
  target_link_libraries(kernels_${namespace} PRIVATE gradops_options)
  target_compile_definitions(kernels_${namespace} PRIVATE
    GRADOPS_ISA=${namespace} GRADOPS_ISA_NAME="${name}")
  target_compile_options(kernels_${namespace} PRIVATE -ffp-contract=fast ${ARGN})
  if(namespace IN_LIST GRADOPS_UNSANITIZED)
    target_compile_options(kernels_${namespace} PRIVATE -fno-sanitize=all)
  endif()
  target_sources(gradops_cpu PRIVATE $<TARGET_OBJECTS:kernels_${namespace}>)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_kernels(baseline neon)
else()
  add_kernels(baseline baseline)
endif()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  add_kernels(avx2 avx2 -mavx2 -mfma -mf16c)
  add_kernels(avx512 avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
endif()

if(GRADOPS_DRIVER OR GRADOPS_EMULATOR)
  add_library(gradops_emulated STATIC EXCLUDE_FROM_ALL
    ${cuda_kernels} xla_ffi/cuda/planning.cc tests/emulator/emulator.cc)
  set_source_files_properties(${cuda_kernels} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS "-xc++")
  target_include_directories(gradops_emulated PUBLIC tests)
  target_compile_definitions(gradops_emulated PUBLIC GRADOPS_CUDA_PLATFORM="emulator/platform.h")
  target_link_libraries(gradops_emulated PUBLIC gradops_common)
endif()

if(GRADOPS_DRIVER)
  find_package(Threads REQUIRED)
  add_executable(threads tests/native/threads.cc
    xla_ffi/cpu/pages.cc xla_ffi/cpu/parallel_for.cc xla_ffi/cpu/scratch.cc)
  target_link_libraries(threads PRIVATE gradops_options Threads::Threads)
  add_executable(driver tests/native/checks.cc tests/native/driver.cc tests/native/mutations.cc)
  target_link_libraries(driver PRIVATE gradops_cpu Threads::Threads)
  # The reference loops are not under test, and would take most of the time.
  set_source_files_properties(tests/native/checks.cc PROPERTIES COMPILE_OPTIONS "-O1;-fno-sanitize=all")
  if(GRADOPS_DRIVER_WIDE)
    add_kernels(wide wide -DGRADOPS_VECTOR_BYTES=64 -DGRADOPS_REGISTERS=32 -Wno-psabi)
    target_compile_definitions(driver PRIVATE GRADOPS_DRIVER_WIDE)
  endif()
  if(GRADOPS_DRIVER_CUDA)
    target_link_libraries(driver PRIVATE gradops_emulated)
    # Unoptimized, it runs for longer than it takes to optimize.
    target_compile_options(gradops_emulated PRIVATE -O1)
    target_compile_definitions(driver PRIVATE GRADOPS_DRIVER_CUDA)
  endif()
  return()
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

function(python_package_dir package variable)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('${package}').submodule_search_locations[0])"
    OUTPUT_VARIABLE directory OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed)
  if(failed)
    message(FATAL_ERROR "The build needs the Python package ${package}")
  endif()
  set(${variable} "${directory}" PARENT_SCOPE)
endfunction()

python_package_dir(jaxlib jaxlib_dir)
python_package_dir(nanobind nanobind_dir)
set(nanobind_DIR "${nanobind_dir}/cmake")
find_package(nanobind CONFIG REQUIRED)

file(STRINGS jax_gradops/_version.py version_line REGEX "^__version__")
string(REGEX MATCH "\"[^\"]+\"" quoted_version "${version_line}")
add_library(gradops_boundary STATIC xla_ffi/boundary/xla_call.cc)
target_include_directories(gradops_boundary SYSTEM PUBLIC "${jaxlib_dir}/include")
target_compile_definitions(gradops_boundary PUBLIC GRADOPS_VERSION=${quoted_version})
target_link_libraries(gradops_boundary PUBLIC gradops_common)

function(add_extension name source backend)
  nanobind_add_module(${name} NB_STATIC NOMINSIZE NB_SUPPRESS_WARNINGS ${source})
  target_link_libraries(${name} PRIVATE ${backend} gradops_boundary)
endfunction()

if(GRADOPS_EMULATOR)
  add_extension(_emulator tests/emulator/module.cc gradops_emulated)
  return()
endif()

add_extension(_cpu xla_ffi/cpu/module.cc gradops_cpu)
install(TARGETS _cpu LIBRARY DESTINATION jax_gradops)

set(build_cuda ${GRADOPS_CUDA})
if(GRADOPS_CUDA STREQUAL AUTO)
  include(CheckLanguage)
  check_language(CUDA)
  set(build_cuda ${CMAKE_CUDA_COMPILER})
endif()
if(build_cuda)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
    # Machine code for both, and PTX for later GPUs.
    set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
  endif()
  enable_language(CUDA)
  find_package(CUDAToolkit 12 REQUIRED)
  add_library(gradops_cuda STATIC ${cuda_kernels} xla_ffi/cuda/planning.cc)
  set_target_properties(gradops_cuda PROPERTIES
    CUDA_STANDARD 20 CUDA_VISIBILITY_PRESET hidden CUDA_RUNTIME_LIBRARY Static)
  target_compile_definitions(gradops_cuda PRIVATE GRADOPS_CUDA_PLATFORM="cuda/platform.h")
  set(nvcc_warnings -Xcompiler=-Wall,-Wextra -Xptxas=--warn-on-spills)
  if(GRADOPS_WERROR)
    list(APPEND nvcc_warnings --Werror=all-warnings -Xptxas=--warning-as-error)
  endif()
  target_compile_options(gradops_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${nvcc_warnings}>")
  target_link_libraries(gradops_cuda PUBLIC gradops_common CUDA::cudart_static)
  add_extension(_cuda xla_ffi/cuda/module.cc gradops_cuda)
  install(TARGETS _cuda LIBRARY DESTINATION jax_gradops)
endif()
