// Instruction sets, and the choice among them.
//
// Every file named kernels.cc is compiled once for each "build": a namespace and compiler flags. An
// instruction set takes its kernels from one build, and may replace single matrix products with its
// own. So one that only adds a dot instruction compiles only the microkernel that uses it.
#pragma once

#include "common/element.h"

namespace gradops {

struct Gemm;

// The namespaces of CMake's add_kernels. Baseline is SSE2 on x86-64 and NEON on Arm. Only tests
// have the last: AVX-512's tiles, made from whatever the host has.
enum class Build { baseline, avx2, avx512, wide };

// A struct of function pointers for one element type, as some kernels.cc defines it with
// GRADOPS_DEFINE_KERNELS.
template <class Table, Build>
const Table& compiled_kernels(Element element);

template <class Table>
const Table& kernels_of([[maybe_unused]] Build build, Element element) {
#if defined(__x86_64__)
  if (build == Build::avx512) return compiled_kernels<Table, Build::avx512>(element);
  if (build == Build::avx2) return compiled_kernels<Table, Build::avx2>(element);
#endif
#ifdef GRADOPS_WIDE_BUILD
  if (build == Build::wide) return compiled_kernels<Table, Build::wide>(element);
#endif
  return compiled_kernels<Table, Build::baseline>(element);
}

struct Isa {
  const char* name;
  Build build;
  Index vector_bytes;
  const Gemm* gemm[kElementCount];  // by the type of the operands
};

// With the build's own matrix products. The host must be able to run it.
Isa isa_of(Build build, const char* name);

// The same, but with another product of bfloat16.
Isa with_dot(Build build, const char* name, const Gemm& bfloat16);

// Those that this host can run, best first.
List<const Isa*> runnable_isas();
const Isa& current_isa();
void select_isa(const Isa& isa);

}  // namespace gradops
