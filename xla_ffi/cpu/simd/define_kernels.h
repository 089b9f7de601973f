// Ends a kernels.cc: hands this build's kernels to code that is compiled for any CPU.
#pragma once

#include "cpu/runtime/isa.h"
#include "cpu/simd/vectors.h"

// kTable is a variable template of type Table, whose parameter is the element type.
#define GRADOPS_DEFINE_KERNELS(Table, kTable)                                                    \
  namespace gradops {                                                                            \
  template <>                                                                                    \
  const Table& compiled_kernels<Table, Build::GRADOPS_ISA>(Element element) {                    \
    static constexpr Table kTables[] = {GRADOPS_ISA::kTable<float>, GRADOPS_ISA::kTable<double>, \
                                        GRADOPS_ISA::kTable<BFloat16>,                           \
                                        GRADOPS_ISA::kTable<Float16>};                           \
    return kTables[static_cast<int>(element)];                                                   \
  }                                                                                              \
  }
