# The C++ test programs, which checks.mk builds and runs.
find_package(Threads REQUIRED)

add_executable(threads tests/native/threads.cc xla_ffi/cpu/runtime/mapped_block.cc
  xla_ffi/cpu/runtime/pages.cc xla_ffi/cpu/runtime/parallel_for.cc xla_ffi/cpu/runtime/scratch.cc
  xla_ffi/cpu/runtime/crew.cc xla_ffi/cpu/runtime/recording.cc xla_ffi/common/call.cc
  xla_ffi/common/check.cc)
target_link_libraries(threads PRIVATE gradops_options Threads::Threads)

add_executable(driver tests/native/checks.cc tests/native/driver.cc tests/native/loop_checks.cc
  tests/native/chain_checks.cc tests/native/resize_checks.cc tests/native/mutations.cc)
target_link_libraries(driver PRIVATE gradops_cpu Threads::Threads)
# Drawing inputs and the reference loops are not under test, and would take most of the time.
set_source_files_properties(tests/native/checks.cc tests/native/loop_checks.cc
  tests/native/generated_loops.cc PROPERTIES COMPILE_OPTIONS "-O1;-fno-sanitize=all")
add_executable(generated_loops tests/native/generated_loops.cc)
target_link_libraries(generated_loops PRIVATE gradops_cpu Threads::Threads ${CMAKE_DL_LIBS})
add_kernels(paired SOURCES ${dot_kernel})

# Reading these takes most of a handler's time to compile. A release's objects come from ccache.
if(CMAKE_BUILD_TYPE STREQUAL Checked)
  target_precompile_headers(gradops_cpu PRIVATE <algorithm> <array> <atomic> <cmath> <deque>
    <functional> <memory> <optional> <span> <sstream> <vector>)
endif()

if(GRADOPS_DRIVER_WIDE)
  add_kernels(wide SOURCES ${cpu_kernels} ${dot_kernel}
    FLAGS -DGRADOPS_VECTOR_BYTES=64 -DGRADOPS_REGISTERS=32 -Wno-psabi)
  target_compile_definitions(gradops_cpu PUBLIC GRADOPS_WIDE_BUILD)
endif()
if(GRADOPS_DRIVER_CUDA)
  target_link_libraries(driver PRIVATE gradops_emulated)
  target_compile_definitions(driver PRIVATE GRADOPS_DRIVER_CUDA)
endif()
