// Makes the handlers callable by XLA. No exception gets past this layer.
#pragma once

#include <map>
#include <string>

#include "common/arithmetic.h"

namespace gradops {

// Target name -> XLA_FFI_Handler*.
std::map<std::string, void*> xla_entry_points();

// Of the XLA headers that this was built with.
std::pair<int, int> ffi_api_version();

// How many calls each kernel has served, keyed "<target>/<kernel>".
std::map<std::string, Index> kernel_runs();

}  // namespace gradops
