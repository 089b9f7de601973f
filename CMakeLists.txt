cmake_minimum_required(VERSION 3.18...4.0)
project(jax_gradops LANGUAGES CXX)

option(GRADOPS_WERROR "Treat compiler warnings as errors" OFF)
option(GRADOPS_DRIVER "Build the C++ test driver instead of the Python extension" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# The kernels unroll by hand; -O3 only makes them larger and slower to build.
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")

add_library(gradops_options INTERFACE)
target_include_directories(gradops_options INTERFACE xla_ffi)
target_compile_options(gradops_options INTERFACE -Wall -Wextra $<$<BOOL:${GRADOPS_WERROR}>:-Werror>)

# Handlers, planners and kernels: no XLA, no Python.
file(GLOB cpu_sources CONFIGURE_DEPENDS xla_ffi/common/*.cc xla_ffi/cpu/*.cc)
set(extension_sources ${cpu_sources})
list(FILTER extension_sources INCLUDE REGEX "/(module|xla_boundary)\\.cc$")
list(REMOVE_ITEM cpu_sources ${extension_sources})
add_library(gradops_cpu STATIC ${cpu_sources})
target_link_libraries(gradops_cpu PUBLIC gradops_options)

# The kernels, once for each instruction set, each in its own namespace.
function(add_kernels namespace name)
  add_library(kernels_${namespace} OBJECT xla_ffi/cpu/kernels/table.cc)
  target_link_libraries(kernels_${namespace} PRIVATE gradops_options)
  target_compile_definitions(kernels_${namespace} PRIVATE
    GRADOPS_ISA=${namespace} GRADOPS_ISA_NAME="${name}")
  target_compile_options(kernels_${namespace} PRIVATE -ffp-contract=fast ${ARGN})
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

if(GRADOPS_DRIVER)
  find_package(Threads REQUIRED)
  add_executable(driver tests/native/checks.cc tests/native/driver.cc)
  target_link_libraries(driver PRIVATE gradops_cpu Threads::Threads)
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

nanobind_add_module(_cpu NB_STATIC NOMINSIZE NB_SUPPRESS_WARNINGS ${extension_sources})
target_include_directories(_cpu SYSTEM PRIVATE "${jaxlib_dir}/include")
target_compile_definitions(_cpu PRIVATE GRADOPS_VERSION="${SKBUILD_PROJECT_VERSION}")
target_link_libraries(_cpu PRIVATE gradops_cpu)
install(TARGETS _cpu LIBRARY DESTINATION jax_gradops)
