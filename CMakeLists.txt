# Older releases do not know CUDA C++20. pip fetches a newer one if it must.
cmake_minimum_required(VERSION 3.26...4.0)
project(jax_gradops LANGUAGES CXX)

option(GRADOPS_WERROR "Treat compiler warnings as errors" OFF)
option(GRADOPS_DRIVER "Build the C++ test driver instead of the package" OFF)
option(GRADOPS_DRIVER_WIDE "Give the driver AVX-512's tiles, built for any CPU" OFF)
option(GRADOPS_DRIVER_CUDA "Give the driver the emulated CUDA kernels" OFF)
set(GRADOPS_UNSANITIZED "" CACHE STRING "Instruction sets that sanitizers skip, to build sooner")
option(GRADOPS_EMULATOR "Build the tests' CUDA emulator instead of the package" OFF)
set(GRADOPS_CUDA AUTO CACHE STRING "Build the CUDA extension: ON, OFF, or AUTO for if nvcc is found")
option(GRADOPS_CUDA_UNITY "Compile all CUDA kernels as one file: less work, but for one core" OFF)
option(GRADOPS_CUDA_RELEASE "Build for every GPU from sm_75 to sm_120, with CUDA 12.8 or later" OFF)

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

# Sources are found by where they lie, so a new operator family needs no line here.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}" xla_ffi/*.cc xla_ffi/*.cu)
list(FILTER sources EXCLUDE REGEX "/boundary/|/module[.]cc$")

# Moves the sources that match into a variable.
macro(take_sources variable pattern)
  set(${variable} ${sources})
  list(FILTER ${variable} INCLUDE REGEX "${pattern}")
  list(FILTER sources EXCLUDE REGEX "${pattern}")
endmacro()
take_sources(cpu_kernels "/cpu/(.*/)?kernels[.]cc$")
take_sources(dot_kernel "/bfloat16_dot[.]cc$")
take_sources(cpu_sources "/cpu/")
take_sources(cuda_kernels "[.]cu$")
take_sources(cuda_sources "/cuda/")

# Reading the standard library takes most of a small file's time, so each library compiles as one
# file. The handlers stay apart, since their private names recur.
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
set(handlers ${cpu_sources} ${cuda_sources})
list(FILTER handlers INCLUDE REGEX "/handler[.]cc$")
set_source_files_properties(${handlers} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

# The libraries below hold no XLA and no Python. The backends are object libraries, since a linker
# would leave out of an archive the handlers, which register themselves and have no caller.
add_library(gradops_common STATIC EXCLUDE_FROM_ALL ${sources})
target_link_libraries(gradops_common PUBLIC gradops_options)
add_library(gradops_cpu OBJECT EXCLUDE_FROM_ALL ${cpu_sources})
target_link_libraries(gradops_cpu PUBLIC gradops_common)

# Compiles SOURCES with FLAGS, in a namespace of their own: see xla_ffi/cpu/runtime/isa.h.
function(add_kernels namespace)
  cmake_parse_arguments(PARSE_ARGV 1 own "" "" "SOURCES;FLAGS")
  add_library(kernels_${namespace} OBJECT EXCLUDE_FROM_ALL ${own_SOURCES})
  # Optimising takes most of a release's time here, and separate files keep more cores busy.
  if(NOT CMAKE_BUILD_TYPE STREQUAL Checked)
    set_target_properties(kernels_${namespace} PROPERTIES UNITY_BUILD OFF)
  endif()
  target_link_libraries(kernels_${namespace} PRIVATE gradops_options)
  target_compile_definitions(kernels_${namespace} PRIVATE GRADOPS_ISA=${namespace})
  target_compile_options(kernels_${namespace} PRIVATE -ffp-contract=fast ${own_FLAGS})
  if(namespace IN_LIST GRADOPS_UNSANITIZED)
    target_compile_options(kernels_${namespace} PRIVATE -fno-sanitize=all)
  endif()
  target_sources(gradops_cpu INTERFACE $<TARGET_OBJECTS:kernels_${namespace}>)
endfunction()

# A fused loop must give a value the same bits wherever it is computed again.
set_source_files_properties(xla_ffi/ops/loop/cpu/kernels.cc PROPERTIES COMPILE_OPTIONS -ffp-contract=off)

add_kernels(baseline SOURCES ${cpu_kernels})
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  add_kernels(avx2 SOURCES ${cpu_kernels} FLAGS -mavx2 -mfma -mf16c)
  set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
  add_kernels(avx512 SOURCES ${cpu_kernels} FLAGS ${avx512})
  add_kernels(dot SOURCES ${dot_kernel} FLAGS ${avx512} -mavx512bf16)
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL aarch64 AND CMAKE_SYSTEM_NAME STREQUAL Linux)
  add_kernels(dot SOURCES ${dot_kernel} FLAGS -march=armv8.2-a+bf16)
endif()

if(GRADOPS_DRIVER OR GRADOPS_EMULATOR)
  add_library(gradops_emulated OBJECT EXCLUDE_FROM_ALL
    ${cuda_kernels} ${cuda_sources} tests/emulator/emulator.cc)
  set_source_files_properties(${cuda_kernels} PROPERTIES LANGUAGE CXX)
  target_include_directories(gradops_emulated PUBLIC tests)
  target_compile_definitions(gradops_emulated PUBLIC GRADOPS_CUDA_PLATFORM="emulator/platform.h")
  target_link_libraries(gradops_emulated PUBLIC gradops_common)
  if(APPLE)
    # macOS hides and deprecates ucontext.h, by which the emulator switches between threads.
    set_source_files_properties(tests/emulator/emulator.cc PROPERTIES
      COMPILE_OPTIONS "-D_XOPEN_SOURCE=700;-D_DARWIN_C_SOURCE;-Wno-deprecated-declarations")
  endif()
endif()

if(GRADOPS_DRIVER)
  include(tests/native/programs.cmake)
  return()
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})

# Copies a folder of a Python package into the build. pip gives each build its packages under a new
# path, from which the same sources would be compiled again, even with ccache.
function(copy_from_package package folder)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('${package}').submodule_search_locations[0])"
    OUTPUT_VARIABLE directory OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed)
  if(failed)
    message(FATAL_ERROR "The build needs the Python package ${package}")
  endif()
  execute_process(COMMAND_ERROR_IS_FATAL ANY COMMAND "${CMAKE_COMMAND}" -E
    copy_directory_if_different "${directory}/${folder}" "${PROJECT_BINARY_DIR}/${package}/${folder}")
endfunction()

copy_from_package(jaxlib include)
copy_from_package(nanobind .)
set(nanobind_DIR "${PROJECT_BINARY_DIR}/nanobind/cmake")
find_package(nanobind CONFIG REQUIRED)

if(NOT SKBUILD_PROJECT_VERSION_FULL)
  # Only tests build without the package, and they check no version.
  set(SKBUILD_PROJECT_VERSION_FULL none)
endif()
add_library(gradops_boundary STATIC xla_ffi/boundary/xla_call.cc)
target_include_directories(gradops_boundary SYSTEM PUBLIC "${PROJECT_BINARY_DIR}/jaxlib/include")
target_compile_definitions(gradops_boundary PUBLIC GRADOPS_VERSION="${SKBUILD_PROJECT_VERSION_FULL}")
target_link_libraries(gradops_boundary PUBLIC gradops_common)

function(add_extension name source backend)
  # STABLE_ABI takes effect on Python 3.12 and later.
  nanobind_add_module(${name} STABLE_ABI NB_STATIC NOMINSIZE NB_SUPPRESS_WARNINGS ${source})
  target_link_libraries(${name} PRIVATE ${backend} gradops_boundary)
endfunction()

if(GRADOPS_EMULATOR)
  # With more, building would take longer than all its tests do.
  target_compile_options(gradops_emulated PRIVATE -O1)
  add_extension(_emulator tests/emulator/module.cc gradops_emulated)
  return()
endif()

add_extension(_cpu xla_ffi/cpu/module.cc gradops_cpu)
install(TARGETS _cpu LIBRARY DESTINATION jax_gradops)

include(xla_ffi/cuda/toolkit.cmake)
if(build_cuda)
  enable_language(CUDA)
  find_package(CUDAToolkit REQUIRED)
  add_library(gradops_cuda OBJECT ${cuda_kernels} ${cuda_sources})
  set_target_properties(gradops_cuda PROPERTIES
    CUDA_STANDARD 20 CUDA_VISIBILITY_PRESET hidden CUDA_RUNTIME_LIBRARY Static
    UNITY_BUILD ${GRADOPS_CUDA_UNITY})
  target_compile_definitions(gradops_cuda PRIVATE GRADOPS_CUDA_PLATFORM="cuda/platform.h")
  set(nvcc_warnings -Xcompiler=-Wall,-Wextra)
  if(GRADOPS_WERROR)
    list(APPEND nvcc_warnings --Werror=all-warnings -Xptxas=--warning-as-error)
  endif()
  target_compile_options(gradops_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${nvcc_warnings}>")
  target_link_libraries(gradops_cuda PUBLIC gradops_common CUDA::cudart_static)
  add_extension(_cuda xla_ffi/cuda/module.cc gradops_cuda)
  install(TARGETS _cuda LIBRARY DESTINATION jax_gradops)
endif()
