// Where a call runs on the GPU.
#pragma once

#include <string>

#include "common/arrays.h"
#include "common/element.h"

namespace gradops::cuda {

inline constexpr int kWarp = 32;

// Whether a kernel says that it computes in float64, which takes twice the registers.
template <class Kernel>
concept kHoldsDoubles = Kernel::HoldsDoubles::value;

struct Device {
  void* stream;
  Element element;
  // XLA's buffer for partial results. Any size gives right answers: a launch is planned to fit what
  // it gets, so a stored program keeps working when a later release would ask for more.
  void* workspace;
  Index workspace_bytes;
  // A sum over the batch is stored as float32, not rounded to the operands' half type.
  bool wide_sums = false;
};

// Why the device of this ordinal cannot run the kernels; empty if it can.
std::string probe(int device);

}  // namespace gradops::cuda
